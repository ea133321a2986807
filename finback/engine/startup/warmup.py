"""Made-up steps, to compile every kernel and to measure memory before any request arrives."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from finback.config import PAGE
from finback.engine.messages import MAX_TOP_LOGPROBS
from finback.engine.runner.inputs import GRAPH_PREFILL_PAGES
from finback.engine.runner.runner import Runner
from finback.engine.runner.sampler import SCORED_TOGETHER
from finback.engine.runner.sizes import SIZES, covering
from finback.engine.runner.transfer import Pending
from finback.engine.step import (
    ForwardStep,
    Histories,
    LogitEdits,
    Masks,
    Penalties,
    SampleStep,
    VerifyInputs,
)
from finback.kernels.attention.batch import BatchShape
from finback.kernels.device import compile_only


def run_demanding_step(runner: Runner, layout: BatchShape, logprobs: bool = True) -> Pending:
    """As many samples as there may be, each asking for everything. All use page 0."""
    limits, tokens = runner.limits, layout.tokens
    count = min(tokens, limits.samples)
    samples, zeros, rows = np.arange(count), np.zeros(count, int), min(count, limits.running)
    counts = np.minimum(tokens // rows + (samples[:rows] < tokens % rows), limits.max_length)[::-1]
    ids, pages = np.arange(counts.sum()) % limits.vocab, np.zeros((-(-counts // PAGE)).sum(), int)
    runner.forward(ForwardStep(zeros[:rows], counts, pages, ids, following=ids), layout)
    scored = np.zeros(min(tokens, SCORED_TOGETHER) * logprobs, int)
    ones = np.ones(count)
    places = np.zeros((rows, limits.drafts + 1), int)
    draw = SampleStep(
        rows=samples[:rows],
        at=samples,
        settings=np.zeros((count, 4)),
        keys=np.zeros((count, 2), int),
        logprob_samples=samples[: count * logprobs],
        score_at=scored,
        score_tokens=scored,
        top_logprobs=MAX_TOP_LOGPROBS,
        histories=Histories(
            rows=samples[:rows],
            prompt_lengths=zeros[:rows] + 1,
            prompts=zeros[:rows],
            output_rows=samples[:rows],
            output_tokens=zeros[:rows],
            output_counts=zeros[:rows] + 1,
        ),
        penalties=Penalties(
            rows=samples[:rows],
            first_samples=samples[:rows],
            sample_counts=zeros[:rows] + 1,
            repetition=ones[:rows],
            presence=ones[:rows],
            frequency=ones[:rows],
            confirmed=places,
            drafts=places,
        ),
        additions=LogitEdits(samples, zeros, ones),
        masks=Masks(samples[:1], np.full((1, -(-limits.vocab // 32)), -1)),
        drafting=VerifyInputs(places, places - 1, zeros[:rows], zeros[:rows], []),
    )
    return runner.draw(draw)


def largest_layout(runner: Runner) -> BatchShape:
    return BatchShape(runner.batches.most_tokens, runner.limits.chunk_pages, runner.batches.tiling)


@contextmanager
def _only_distinct_layers(runner: Runner) -> Iterator[None]:
    """Layers with the same config and weight formats use the same kernels."""
    layers = runner.model.layers
    runner.model.layers = list({layer.kernel_key: layer for layer in layers}.values())
    try:
        yield
    finally:
        runner.model.layers = layers


def _run_every_size(runner: Runner, logprobs: bool) -> None:
    with _only_distinct_layers(runner):
        for tokens in covering(SIZES, runner.batches.most_tokens):
            layout = BatchShape(tokens, GRAPH_PREFILL_PAGES, runner.batches.tiling)
            run_demanding_step(runner, layout, logprobs and tokens <= SCORED_TOGETHER)


def compile_kernels(runner: Runner) -> list[Any]:
    """It reads no weight's value, so it can run while they load."""
    with compile_only() as kernels:
        _run_every_size(runner, logprobs=False)  # nothing is sampled, so none can be looked up
    return kernels


def load_kernels(runner: Runner, kernels: list[Any]) -> None:
    """Load our kernels and the libraries' onto the GPU, which a capture must not have to do."""

    def load(kernel: Any) -> None:
        with torch.cuda.device(runner.device):
            kernel[1, 1, 1]  # may build a launcher with the C compiler; launches nothing

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(load, kernels))
    _run_every_size(runner, logprobs=True)

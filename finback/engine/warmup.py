"""Made-up steps, to compile every kernel and to measure memory before any request arrives."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from finback.config import PAGE
from finback.engine.messages import MAX_TOP_LOGPROBS
from finback.engine.runner import GRAPH_PREFILL_PAGES, Runner
from finback.engine.sampler import SCORED_TOGETHER
from finback.engine.sizes import SIZES, covering
from finback.engine.step import Edits, Step
from finback.kernels.batch import Layout
from finback.kernels.device import compile_only


def demanding_step(runner: Runner, tokens: int) -> Step:
    """As many requests as may run, each asking for everything. All use page 0."""
    rows = min(tokens, runner.limits.running)
    counts = np.minimum(
        tokens // rows + (np.arange(rows) < tokens % rows), runner.limits.max_length
    )
    counts, samples, zeros = counts[::-1], np.arange(rows), np.zeros(rows, int)
    scored = np.zeros(min(tokens, SCORED_TOGETHER), int)
    edits = Edits(samples, zeros, np.ones(rows))
    return Step(
        starts=zeros,
        counts=counts,
        pages=np.zeros((-(-counts // PAGE)).sum(), int),
        tokens=np.arange(counts.sum()) % runner.limits.vocab,
        sample_at=counts.cumsum() - 1,
        sample_rows=samples,
        settings=np.zeros((rows, 4)),
        keys=np.zeros((rows, 2), int),
        logprob_samples=samples,
        score_at=scored,
        score_tokens=scored,
        top_logprobs=MAX_TOP_LOGPROBS,
        repetition=edits,
        presence=edits,
        additions=edits,
    )


def largest_layout(runner: Runner) -> Layout:
    return Layout(runner.most_tokens, runner.limits.chunk_pages, runner.tiling)


def _with_distinct_layers(runner: Runner) -> Runner:
    """A runner for the first two and the last layer, between which every kernel occurs."""
    small = copy.copy(runner)
    small.model = copy.copy(runner.model)
    small.model.layers = runner.model.layers[:2] + runner.model.layers[2:][-1:]
    small.allocate_cache(pages=1)
    return small


def _run_every_size(runner: Runner, logprobs: bool) -> None:
    runner = _with_distinct_layers(runner)
    for tokens in covering(SIZES, runner.most_tokens):
        step = demanding_step(runner, tokens)
        if not logprobs or tokens > SCORED_TOGETHER:
            step.logprob_samples = step.score_at = step.score_at[:0]
        runner.launch(step, Layout(tokens, GRAPH_PREFILL_PAGES, runner.tiling))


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

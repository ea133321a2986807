"""Made-up steps, to compile every kernel and to measure memory before any request arrives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from finback.arrays import NOTHING, cdiv
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.messages import MAX_TOP_LOGPROBS
from finback.engine.runner.inputs import GRAPH_PREFILL_PAGES
from finback.engine.runner.runner import Runner
from finback.engine.runner.sampler import PROMPT_LOGPROB_BATCH
from finback.engine.runner.sizes import SIZES, covering
from finback.engine.runner.transfer import PendingOutput
from finback.engine.step import (
    MASK_WORD_BITS,
    NO_DRAFT,
    NUM_SAMPLING_PARAMS,
    ForwardStep,
    Histories,
    LogitEdits,
    Masks,
    Penalties,
    SampleStep,
    VerifyInputs,
)
from finback.kernels.attention.batch import BatchShape
from finback.kernels.device import compile_only, load


def _forward_step(limits: Limits, tokens: int, sequences: int) -> ForwardStep:
    """The tokens are dealt out evenly, and all use page 0."""
    counts = np.full(sequences, tokens // sequences)
    counts[sequences - tokens % sequences :] += 1
    counts = np.minimum(counts, limits.max_length)
    ids = np.arange(counts.sum()) % limits.vocab
    pages = np.zeros(len(limits.windows) * cdiv(counts, PAGE).sum(), int)
    step = ForwardStep(np.zeros_like(counts), counts, pages, ids, next_tokens=ids)
    # Short sequences decode. As prompts, their pages could exceed the shape's `prefill_pages`.
    step.num_decoding = int(np.count_nonzero(counts <= PAGE))
    return step if limits.upper_warmup is None else replace(step, shallow=step)


def _sample_step(limits: Limits, num_samples: int, sequences: int) -> SampleStep:
    """It asks for everything but logprobs."""
    samples = np.arange(num_samples)
    rows = np.arange(sequences)
    zeros = np.zeros(sequences, int)
    ones = np.ones(sequences, int)
    factors = np.ones(sequences)
    columns = np.zeros((sequences, limits.drafts + 1), int)
    return SampleStep(
        rows=rows,
        token_indices=samples,
        sampling_params=np.zeros((num_samples, NUM_SAMPLING_PARAMS)),
        noise_keys=np.zeros((num_samples, 2), int),
        logprob_samples=NOTHING,
        prompt_logprob_indices=NOTHING,
        prompt_logprob_tokens=NOTHING,
        histories=Histories(
            rows=rows,
            prompt_lengths=ones,
            prompts=zeros,
            output_rows=rows,
            output_tokens=zeros,
            output_counts=ones,
        ),
        penalties=Penalties(
            rows=rows,
            first_samples=rows,
            sample_counts=ones,
            repetition=factors,
            presence=factors,
            frequency=factors,
            confirmed=columns,
            drafts=columns,
        ),
        logit_edits=LogitEdits(samples, np.zeros_like(samples), np.ones(num_samples)),
        masks=Masks(samples[:1], np.full((1, cdiv(limits.vocab, MASK_WORD_BITS)), -1)),
        verify=VerifyInputs(
            sample_indices=columns,
            drafts=np.full_like(columns, NO_DRAFT),
            page_offsets=zeros,
            history_lengths=zeros,
            mtp_steps=[],
            draft_batch_size=num_samples,  # a graph is captured for each count of samples
        ),
    )


def run_worst_step(runner: Runner, shape: BatchShape, logprobs: bool = True) -> PendingOutput:
    """A step of this shape with as many samples as there may be, each asking for everything."""
    limits = runner.limits
    num_samples = min(shape.tokens, limits.samples)
    sequences = min(num_samples, limits.running)
    runner.forward(_forward_step(limits, shape.tokens, sequences), shape)
    step = _sample_step(limits, num_samples, sequences)
    if logprobs:
        step.logprob_samples = np.arange(num_samples)
        step.prompt_logprob_indices = np.zeros(min(shape.tokens, PROMPT_LOGPROB_BATCH), int)
        step.prompt_logprob_tokens = step.prompt_logprob_indices
        step.top_logprobs = MAX_TOP_LOGPROBS
    return runner.sample(step)


def _run_plain_sample(runner: Runner, tokens: int) -> None:
    """One that asks for nothing, for which several ranks take other kernels."""
    num_samples = min(tokens, runner.limits.samples)
    step = _sample_step(runner.limits, num_samples, min(num_samples, runner.limits.running))
    with torch.inference_mode():
        runner.sampler(replace(step, histories=None, penalties=None, logit_edits=None, masks=None))


def largest_shape(runner: Runner) -> BatchShape:
    return runner.inputs.shape(runner.inputs.max_tokens, runner.limits.chunk_pages)


@contextmanager
def only_distinct_layers(runner: Runner) -> Iterator[None]:
    """Layers with the same config and weight formats use the same kernels."""
    layers = runner.model.layers
    runner.model.layers = list({layer.kernel_key: layer for layer in layers}.values())
    try:
        yield
    finally:
        runner.model.layers = layers


def _run_every_size(runner: Runner, logprobs: bool) -> None:
    with only_distinct_layers(runner):
        for tokens in covering(SIZES, runner.inputs.max_tokens):
            shape = runner.inputs.shape(tokens, GRAPH_PREFILL_PAGES)
            run_worst_step(runner, shape, logprobs and tokens <= PROMPT_LOGPROB_BATCH)
            _run_plain_sample(runner, tokens)


def compile_kernels(runner: Runner) -> list[Any]:
    """It reads no weight's value, so it can run while they load."""
    with compile_only() as kernels:
        _run_every_size(runner, logprobs=False)  # nothing is sampled, so none can be looked up
    return kernels


def load_kernels(runner: Runner, kernels: list[Any]) -> None:
    """Load our kernels and the libraries' onto the GPU, which a capture must not have to do."""
    load(kernels)
    _run_every_size(runner, logprobs=True)

"""Full-size models on the tuned path err no more than transformers does in the same precision."""

from unittest import mock

import pytest
import torch
import triton

from finback.arrays import starts_of
from finback.kernels import batch
from finback.models import experts
from tests.accuracy import ALLOWED, SMALL_V3, error_ratios, free_gpu_memory, full_size, generate
from tests.offline import start_runner

CASES = {
    "smollm2-bf16": ("SmolLM2-135M-Instruct", {}, "bfloat16"),
    "smollm2-fp16": ("SmolLM2-135M-Instruct", {}, "float16"),
    "v3": ("DeepSeek-V3", SMALL_V3, "bfloat16"),
    "llama-3-8b": ("Meta-Llama-3-8B", {}, "bfloat16"),
    "v2-lite": ("DeepSeek-V2-Lite", {}, "bfloat16"),
}


def with_a_dropped_page(runner):
    """Each sequence reads zeros in place of its second page."""
    plan, spare = batch._plan, runner.cache.shape[2] - 1
    runner.cache[:, :, spare] = 0

    def faulty(sequences, layout):
        pages, counts = sequences.pages.copy(), sequences.page_counts
        pages[starts_of(counts)[counts > 2] + 1] = spare
        return plan(sequences, layout) | {"pages": pages}

    with mock.patch.object(batch, "_plan", faulty):
        return generate(runner)


def without_graphs(runner):
    with mock.patch.dict(runner.graphs.captured, clear=True):
        return generate(runner)


def with_a_wrong_expert(runner):
    """Each token's best expert is replaced by the first that it did not choose."""
    route = experts.route

    def faulty(*arguments):
        ids, weights = route(*arguments)
        chosen = ids[:, :, None] == torch.arange(ids.shape[1], device=ids.device)
        ids[:, 0] = chosen.any(1).int().argmin(1)
        return ids, weights

    with mock.patch.object(experts, "route", faulty):
        return without_graphs(runner)


def refuse_to_compile(**details):
    pytest.fail(f"compiling after start-up: {details['repr']}")


def finback_runs(folder, dtype):
    runner = start_runner(folder, dtype=dtype, max_total_tokens=16384)
    assert runner.graphs.captured
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", refuse_to_compile):
        runs = {"finback": generate(runner), "dropped page": with_a_dropped_page(runner)}
    if isinstance(runner.model.layers[-1].mlp, experts.Experts):
        runs["finback without graphs"] = without_graphs(runner)
        runs["wrong expert"] = with_a_wrong_expert(runner)
    return runs


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_logprobs_agree_with_transformers(case):
    name, overrides, dtype = CASES[case]
    free_gpu_memory()
    with full_size(name, overrides) as folder:
        ratios = error_ratios(folder, dtype, finback_runs(folder, dtype))
    for label, ratio in ratios.items():
        assert (ratio <= ALLOWED).all() == label.startswith("finback"), label

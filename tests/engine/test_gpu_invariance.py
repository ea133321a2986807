"""--enable-deterministic-inference at full size: 200 prompts' logprobs keep every bit."""

import sys
import time

import numpy as np
import pytest

from finback.kernels import device
from tests import invariance
from tests.accuracy import free_gpu_memory, full_size
from tests.checkpoints import random_prompt
from tests.engine.test_gpu_layouts import serving_until
from tests.offline import start_runner

pytestmark = pytest.mark.gpu

FLAG = "--enable-deterministic-inference"
NEW = 12
SIZES = {"context_length": 8192, "max_total_tokens": 2**16, "max_running_requests": 256}
COMMON = random_prompt(1200, vocab=32000)


def prompt_of(seed):
    """Most begin alike. Many end just before a page does, so their answers need another."""
    rng = np.random.default_rng(seed)
    shared = rng.choice([0, 64, 300, 600, 1200])
    length = rng.choice([1, 20, 250, 3000], p=[0.3, 0.4, 0.28, 0.02]) + shared
    length += -(length + rng.integers(1, NEW)) % 64 * (seed % 2)
    return COMMON[:shared] + random_prompt(int(length - shared), seed, 32000)


PROMPTS = list(map(prompt_of, range(200)))
SUBMITS = invariance.submits_of(PROMPTS, NEW)
WAYS = [invariance.together, invariance.in_small_chunks, invariance.retracted, invariance.restored]


@pytest.fixture(scope="module", params=["DeepSeek-V2-Lite", "Meta-Llama-3-8B"])
def folder(request):
    with full_size(request.param, {}) as found:
        yield found


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setattr(device, "batch_invariant", False)  # start-up sets it for the process

    def start_it(**options):
        free_gpu_memory()
        options = {"enable_deterministic_inference": True, **SIZES} | options
        return start_runner(folder, hicache_ratio=1, **options)

    return start_it


def differing(found, wanted):
    return [index for index in wanted if found[index] != wanted[index]]


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_alone_and_in_every_other_way(start, quantization):
    runner = start(quantization=quantization)
    wanted = invariance.alone(runner, SUBMITS)
    found = {way.__name__: way(runner, SUBMITS) for way in WAYS}
    del runner
    drafting = start(quantization=quantization, speculative_algorithm="NGRAM")
    found["drafts"] = invariance.with_drafts(drafting, SUBMITS)
    faults = {way: differing(each, wanted) for way, each in found.items()}
    assert not any(faults.values()), faults


def test_without_the_flag_they_differ(start):
    runner = start(enable_deterministic_inference=False)
    assert differing(invariance.together(runner, SUBMITS), invariance.alone(runner, SUBMITS[:20]))


def test_two_ranks_on_one_card(folder, tmp_path):
    """Each sum waits for both ranks' turns, so few steps are run, and few prompts alone."""

    def ask(indices):
        params = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": [PROMPTS[i] for i in indices], "sampling_params": params}
        replies = server.call("/generate", return_logprob=True, **body)
        logprobs = (reply["meta_info"]["output_token_logprobs"] for reply in replies)
        return dict(zip(indices, logprobs, strict=True))

    flags = f"{FLAG} --tp 2 --port 0 --max-total-tokens 65536 --chunked-prefill-size 2048"
    flags += " --max-running-requests 256 --disable-hierarchical-cache"
    command = [sys.executable, "-m", "tests.one_card", "--model-path", folder, *flags.split()]
    free_gpu_memory()
    with serving_until(time.monotonic() + 500, command, tmp_path / "log") as server:
        server.timeout = 300
        wanted = ask(range(200))
        assert server.post("/flush_cache").is_success
        found = {}
        for indices in ([0], [1], [2], range(199, 150, -1), range(3, 151)):
            found |= ask(indices)
    assert differing(found, wanted) == []

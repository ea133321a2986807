"""DSpark on the tuned path, at the real widths but with few layers and experts."""

from functools import partial
from unittest import mock

import pytest
import torch

from finback.config.windows import WIDE_PAGE
from finback.engine.messages import Sampling, Submit
from finback.kernels import device
from tests.accuracy import ALLOWED, SEED_ALONE, free_gpu_memory, full_size
from tests.checkpoints import random_prompt
from tests.engine.test_gpu_engine import run_without_compiling
from tests.models.test_dspark import DSPARK, all_drafts, run_recording
from tests.models.test_gpu_accuracy import SMALL_V4, SMALL_V41, without_graphs
from tests.offline import pipeline_of, start_runner

pytestmark = pytest.mark.gpu

TAPS = {"dspark_target_layer_ids": [1, 2, 3], "dspark_n_routed_experts": 16}
MODELS = {"DeepSeek-V4-Flash-0731": SMALL_V4 | TAPS, "DeepSeek-V4.1-Flash": SMALL_V41 | TAPS}
PROMPTS = [random_prompt(length) for length in (1, 60, 700)]
NEW = 60


@pytest.fixture(scope="module", params=MODELS)
def folder(request):
    with full_size(request.param, MODELS[request.param]) as found:
        yield found


@pytest.fixture(autouse=True)
def verify_all_drafts(monkeypatch):
    monkeypatch.setattr("finback.engine.scheduler.scheduler.choose_num_drafts", all_drafts)


def start(folder, **options):
    free_gpu_memory()
    sizes = {"max_total_tokens": 64 * WIDE_PAGE, "max_running_requests": 16}
    return start_runner(folder, **DSPARK, **sizes, **options)


def first_draft_logits(folder, dtype):
    """The later drafts' depend on a choice, which rounding may change."""
    runner = start(folder, dtype=dtype, kv_cache_dtype="bfloat16", disable_cuda_graph=True)
    _, drafts = run_recording(pipeline_of(runner), PROMPTS, NEW, stagger=3, temperature=SEED_ALONE)
    return torch.stack([each.logits[0] for each in drafts])


def test_the_kernels_err_no_more_than_the_references(folder):
    found = first_draft_logits(folder, "bfloat16")
    with mock.patch.object(device, "is_gpu", lambda _: False):
        exact = first_draft_logits(folder, "float32")
        rounded = first_draft_logits(folder, "bfloat16")
    assert (found - exact).abs().mean() <= ALLOWED * (rounded - exact).abs().mean()


def all_steps_drafts(runner):
    sample = runner.sample
    pending = []

    def noting(step):
        pending.append(sample(step))
        return pending[-1]

    sampling = Sampling(NEW, temperature=SEED_ALONE)
    arrivals = {3 * i: [Submit(i, prompt, sampling)] for i, prompt in enumerate(PROMPTS)}
    with mock.patch.object(runner, "sample", noting):
        run_without_compiling(runner, arrivals)
    return [each.result().drafts.tolist() for each in pending]


def test_graphs_draft_as_eager_steps_do(folder):
    """With the rounded cache. Both take the same kernels, so no draft may differ."""
    runner = start(folder)
    assert ("drafts", 1) in runner.graphs.captured
    graphed = all_steps_drafts(runner)
    assert len({tuple(step[0]) for step in graphed if step}) > NEW / 2
    assert graphed == without_graphs(runner, partial(all_steps_drafts, runner))

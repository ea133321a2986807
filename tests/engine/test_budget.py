"""Steps are bounded in time. Real models' rooflines judge the steps of a pretend device."""

from functools import partial

import pytest
import torch

from finback.config import ParallelConfig, read_config
from finback.config.roofline import GPUS
from finback.engine.limits import STEP_MULTIPLE
from finback.engine.messages import Sampling, Submit
from finback.engine.scheduler.budget import MAX_OVERHEAD, MIN_STEP_SECONDS
from finback.models.footprint import rank_costs
from tests.checkpoints import CONFIGS
from tests.engine.pretend import alone, engine, prompt_of
from tests.offline import run

CHUNK = 8192


def engine_for(model, tp_size=1):
    costs = rank_costs(read_config(CONFIGS / model), ParallelConfig(tp_size), torch.bfloat16)
    seconds = partial(costs.chunk_seconds, GPUS["h100"])
    return *engine(pages=3000, running=16, chunk=CHUNK, chunk_seconds=seconds), seconds


def chunks_of(step):
    chunks = zip(step.starts.tolist(), step.counts.tolist(), strict=True)
    return [(start, count) for start, count in chunks if count > 1]


@pytest.mark.parametrize("model", ["Meta-Llama-3-8B", "DeepSeek-V2-Lite"])
def test_a_long_prompt_keeps_its_steps_short_and_shares_them(model):
    loop, device, seconds = engine_for(model)
    streams = [Submit(i, prompt_of(i, 20), Sampling(80)) for i in range(3)]
    long = Submit(3, prompt_of(3, 101_111), Sampling(1))
    short = Submit(4, prompt_of(4, 100), Sampling(1))
    results = run(loop, {0: streams, 1: [long], 12: [short]})
    assert results[long.id].tokens == alone(long)[0]
    assert results[short.id].last_step == 14 < results[long.id].last_step

    allowed = max(seconds(0, CHUNK), MIN_STEP_SECONDS)
    *cut, _ = (step for step in device.steps[1:] if chunks_of(step))
    times = [sum(seconds(*chunk) for chunk in chunks_of(step)) for step in cut]
    assert 0.9 * allowed < times[-1] and max(times) <= allowed
    assert all(len(step.tokens) % STEP_MULTIPLE == 0 for step in cut)
    assert len(cut[-1].tokens) < CHUNK / 2
    (shared,) = (time for time, step in zip(times, cut, strict=True) if 100 in step.counts)
    assert 0.45 * allowed < shared < 0.55 * allowed


@pytest.mark.parametrize("model", ["Meta-Llama-3-8B", "DeepSeek-V2-Lite"])
@pytest.mark.parametrize("lengths", [[CHUNK], [3000, 5192], [512] * 16])
def test_fresh_prompts_fill_a_steps_tokens(model, lengths):
    loop, device, _ = engine_for(model)
    run(loop, {0: [Submit(i, prompt_of(i, n), Sampling(1)) for i, n in enumerate(lengths)]})
    assert len(device.steps) == 1


def test_a_long_prefix_is_not_expanded_for_small_chunks():
    loop, device, seconds = engine_for("DeepSeek-V3", tp_size=8)
    run(loop, {0: [Submit(0, prompt_of(0, 150_001), Sampling(1))]})
    *cut, _ = (chunk for step in device.steps for chunk in chunks_of(step))
    overheads = [seconds(start, 0) / seconds(start, count) for start, count in cut]
    assert MAX_OVERHEAD < max(overheads) < 1.1 * MAX_OVERHEAD  # as chunks are rounded down


def test_a_chunk_that_would_be_mostly_overhead_waits_a_step():
    loop, device, _ = engine_for("DeepSeek-V2-Lite")
    history = prompt_of(0, 20_480)
    run(loop, {0: [Submit(0, history, Sampling(1))]})
    device.steps.clear()
    fresh = Submit(1, prompt_of(1, CHUNK - 100), Sampling(1))
    turn = Submit(2, history + prompt_of(2, 900), Sampling(1))
    run(loop, {0: [fresh, turn]})
    assert [chunks_of(step) for step in device.steps] == [[(0, CHUNK - 100)], [(20_480, 900)]]

"""V4.1's prompts skip the layers after the last compressor, and no answer changes."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from finback.config import ModelConfig, read_json
from finback.config.windows import WIDE_PAGE
from finback.engine.messages import Sampling, Submit
from finback.engine.startup.defaults import choose_limits
from tests.checkpoints import random_prompt, read_tensors, write_copy
from tests.models.test_dspark import DSPARK, assert_as_the_reference, run_recording
from tests.models.test_v4 import engine
from tests.models.v41.checkpoint import write_checkpoint
from tests.models.v41.test_v41 import OPTIONS, check
from tests.offline import run

# Without the second Engram there are two upper layers. A narrow window makes each row count.
CHANGES = {"engram_layer_ids": [1], "engram_num_embeddings": [660], "sliding_window": 65}
TAIL_START = WIDE_PAGE - 2 * 64
PROMPT = random_prompt(WIDE_PAGE + 70)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("whole"), dspark=True)


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    tensors = {name: t for name, t in read_tensors(whole).items() if "4.engram" not in name}
    text = read_json(whole / "config.json")["text_config"] | CHANGES
    return write_copy(whole, tmp_path_factory.mktemp("upper"), tensors, {"text_config": text})


def counting(loop):
    """Notes the tokens of each shallow pass."""
    model = loop._device.model
    model.run_shallow = mock.Mock(wraps=model.run_shallow)
    return lambda: sum(len(call.args[0]) for call in model.run_shallow.call_args_list)


def answer(loop, prompt, first_scored=None):
    """The top logprobs of any scored prompt tokens and of three new ones, and the hit."""
    result = run(loop, {0: [Submit(0, prompt, Sampling(3), 5, first_scored)]})[0]
    found = [each.top_values for each in result.prompt_logprobs + result.logprobs]
    return torch.tensor(found), result.cached


@pytest.fixture(scope="module")
def exact(folder):
    """With logprobs for the whole prompt, every token takes every layer."""
    loop = engine(folder)
    skipped = counting(loop)
    found, _ = answer(loop, PROMPT, first_scored=1)
    assert not skipped()
    return found


def assert_exact(found, wanted):
    torch.testing.assert_close(found, wanted[-len(found) :], atol=5e-4, rtol=0)


def test_flash_skips_19_layers_unless_attention_groups_must_keep_step():
    config = OPTIONS.model_config()
    assert (config.num_upper_layers, config.upper_warmup) == (19, 18 * 127)
    assert choose_limits(OPTIONS, config, 0).upper_warmup == 18 * 127
    groups = replace(OPTIONS, dp_size=8, enable_dp_attention=True)
    assert choose_limits(groups, config, 0).upper_warmup is None


def test_the_oracles_answer_beside_decodes(whole):
    loop = engine(whole, chunked_prefill_size=128)
    skipped = counting(loop)
    check(loop, "one token", "past a wide page", stagger=1)
    assert skipped() == 3 * 127


@pytest.mark.parametrize("chunk", [77, 1000])
def test_the_first_token_that_must_be_exact_is(folder, exact, chunk):
    loop = engine(folder, chunked_prefill_size=chunk)
    skipped = counting(loop)
    found, _ = answer(loop, PROMPT, first_scored=WIDE_PAGE + 1)
    assert skipped() == TAIL_START
    assert_exact(found, exact)
    found, cached = answer(loop, PROMPT)
    assert cached == WIDE_PAGE
    assert_exact(found, exact)


def test_a_shorter_warm_up_shows(folder, exact, monkeypatch):
    monkeypatch.setattr(ModelConfig, "upper_warmup", 48)
    found, _ = answer(engine(folder, chunked_prefill_size=100), PROMPT, WIDE_PAGE + 1)
    assert found.isfinite().all()
    with pytest.raises(AssertionError, match="not close"):
        assert_exact(found, exact)


def test_a_window_that_was_skipped_serves_only_a_long_prompt(folder, exact):
    loop = engine(folder, pages=60)
    first, second = (PROMPT + random_prompt(WIDE_PAGE, seed) for seed in range(2))
    answer(loop, first)
    found, cached = answer(loop, second)
    assert cached == WIDE_PAGE
    assert_exact(found, answer(engine(folder), second, first_scored=1)[0])
    found, cached = answer(loop, PROMPT)
    assert cached == 0
    assert_exact(found, exact)


def test_dspark_drafts_as_if_nothing_were_skipped(folder):
    loop = engine(folder, **DSPARK, chunked_prefill_size=200)
    skipped = counting(loop)
    _, drafts = run_recording(loop, [PROMPT], new=2)
    (result,), after_a_hit = run_recording(loop, [PROMPT[: WIDE_PAGE + 1]], new=1)
    assert skipped() and result.cached == WIDE_PAGE
    assert_as_the_reference(folder, drafts + after_a_hit)


def test_a_rounded_cache_has_no_stale_bytes_to_read(folder):
    """The pool begins as NaN, and the tail's first tokens read rows that were skipped."""
    loop = engine(folder, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=TAIL_START)
    runner = loop._device
    loop.scheduler.submit(Submit(0, PROMPT, Sampling(1)))
    loop.advance()
    loop.advance()
    assert runner.hidden[: len(PROMPT) - TAIL_START].isfinite().all() and runner.hidden[0].any()

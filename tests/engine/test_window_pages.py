"""Which pages layers with a sliding window hold and keep cached, on a pretend device."""

import numpy as np
import pytest
import torch

from finback.config import PAGE
from finback.engine.messages import Sampling, Submit
from finback.engine.runner.kv_cache import KVCache
from finback.layers.cache import CacheSpec
from tests.engine.pretend import alone, engine, prompt_of
from tests.offline import run

WINDOW = 20
MIXED = (None, WINDOW)


def cached(loop, prompt, max_tokens=1):
    submit = Submit(0, prompt, Sampling(max_tokens))
    result = run(loop, {0: [submit]})[0]
    assert result.tokens == alone(submit)[0]
    return result.cached


def test_layers_with_different_windows_share_tensors():
    layers = [[CacheSpec("keys", 2, 16, torch.float32, window=w)] for w in MIXED * 3]
    cache = KVCache(layers, num_pages=5, device=torch.device("cpu"))
    assert cache.bytes_per_page == 3 * PAGE * 2 * 16 * 4
    addresses = [layer["keys"].data_ptr() for layer in cache.layers]
    assert addresses[::2] == addresses[1::2] and len(set(addresses)) == 3


@pytest.mark.parametrize("drafts", [(0, False), (3, True)])
def test_a_sequence_can_take_nearly_the_whole_pool(drafts):
    loop, _ = engine(pages=20, chunk=PAGE, windows=MIXED, drafts=drafts)
    longest = loop.scheduler.limits.max_length
    assert longest > 15 * PAGE
    assert cached(loop, prompt_of(0, longest - 150), max_tokens=150) == 0
    assert loop.scheduler.report().load.retractions == 0


def test_with_only_windows_a_sequence_can_outgrow_the_pool():
    loop, _ = engine(pages=4, chunk=PAGE, windows=(WINDOW,), max_length=2000)
    prompt = prompt_of(0, 1000)
    assert [cached(loop, prompt, 70), cached(loop, prompt)] == [0, 960]


def test_the_cache_is_not_filled_with_pages_that_slid_out_of_the_window():
    loop, _ = engine(pages=45, chunk=PAGE, windows=MIXED)
    prompts = [prompt_of(family, 10 * PAGE + 5) for family in range(3)]
    assert [cached(loop, prompt) for prompt in prompts * 2] == [0] * 3 + [10 * PAGE] * 3


def test_a_next_turn_may_drop_the_answer_and_the_prompts_last_tokens():
    loop, _ = engine(pages=16, chunk=PAGE, windows=MIXED)
    prompt = prompt_of(0, 6 * PAGE + 1)
    cached(loop, prompt, max_tokens=5 * PAGE)
    assert cached(loop, prompt[:-3] + prompt_of(1, 30)) == 5 * PAGE


def test_the_window_is_kept_where_prompts_part():
    loop, _ = engine(pages=17, chunk=PAGE, windows=MIXED)
    prompts = [prompt_of(0, 6 * PAGE, own=6 * PAGE + family) for family in range(4)]
    _, second, *later = [cached(loop, prompt) for prompt in prompts]
    assert second < 6 * PAGE and later == [6 * PAGE] * 2


def test_equal_tokens_after_different_ones_are_no_hit():
    loop, _ = engine(windows=(WINDOW,))
    tail = prompt_of(0, 200)
    assert [cached(loop, np.full(PAGE, first).tolist() + tail) for first in (1, 2)] == [0, 0]


def test_the_window_comes_back_from_the_host():
    loop, _ = engine(pages=12, chunk=PAGE, windows=MIXED, host_pages=30, copy_delay=1000)
    prompts = [prompt_of(family, 7 * PAGE + 5) for family in range(3)]
    assert [cached(loop, prompt) for prompt in prompts * 2] == [0] * 3 + [7 * PAGE] * 3


WIDE = {"windows": (None, 128), "page_tokens": 8 * PAGE, "chunk": PAGE}


@pytest.mark.parametrize("drafts", [(0, False), (3, True)])
def test_a_next_turn_hits_the_last_wide_page_of_the_answer(drafts):
    """The pool is so small that no page outlasts its place in the window."""
    loop, _ = engine(pages=13, drafts=drafts, **WIDE)
    first = Submit(0, prompt_of(0, 450), Sampling(500))
    answer = run(loop, {0: [first]})[0].tokens
    assert cached(loop, first.prompt + answer + prompt_of(1, 30)) == 8 * PAGE


def test_wide_pages_and_their_windows_come_back_from_the_host():
    loop, _ = engine(pages=10, host_pages=40, copy_delay=1000, **WIDE)
    prompts = [prompt_of(family, 15 * PAGE) for family in range(3)]
    assert [cached(loop, prompt) for prompt in prompts * 2] == [0] * 3 + [8 * PAGE] * 3

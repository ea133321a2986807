"""Sliding windows and sinks. The pages before a window have been freed, and hold NaN."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from finback.arrays import ragged_range, starts_of
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention import decode, prefill
from finback.kernels.attention.decode_plan import first_pages
from finback.kernels.attention.plan import page_counts
from finback.kernels.attention.tiling import Heads, choose_tiling, fits_prefill_hopper, with_backend
from finback.kernels.quant.weight import FP8
from tests.kernels.compile_for import CARDS
from tests.kernels.inputs import (
    DEVICE,
    DTYPE,
    assert_close,
    exact,
    filled_cache,
    paged,
    plan_of,
    poison,
    randn,
)

HEADS, KV_HEADS, WIDTH, SCALE = 4, 2, 64, 0.2
SIDES = [
    (decode.decode_attention_reference, prefill.prefill_attention_reference),
    (decode.decode_attention_triton, prefill.prefill_attention_triton),
]


def with_pages_freed(step, window, back):
    """Each page before the window of its sequence's first query becomes one that nobody wrote."""
    pages = step.pages.copy()
    freed = ragged_range(starts_of(page_counts(step)), first_pages(step.starts + 1 - back, window))
    pages[freed] = np.setdiff1d(np.arange(len(pages) + 3), pages)[0]
    return replace(step, pages=pages)


def one_query_at_a_time(q, keys, values, plan, window, sinks):
    out = torch.empty_like(q)
    for row, query in enumerate(q):
        length = int(plan.positions[row]) + 1
        tokens = torch.arange(max(length - (window or length), 0), length, device=q.device)
        pages = plan.pages[plan.page_offsets[row] + tokens // PAGE]
        k, v = (
            cache[pages, :, tokens % PAGE].repeat_interleave(HEADS // KV_HEADS, 1)
            for cache in (keys, values)
        )
        weights = (torch.einsum("hd,thd->ht", query, k) * SCALE).exp()
        weights /= weights.sum(1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None])
        out[row] = torch.einsum("ht,thd->hd", weights, v)
    return out


def check(step, window, back=0, cache=DTYPE, sinks=None, value_scale=None):
    """The device moves the tokens `back` from where the host planned them."""
    heads = Heads(HEADS, KV_HEADS, WIDTH, window=window, has_sinks=sinks is not None)
    tiling = choose_tiling(heads, 4, cache.itemsize)
    keys, values = (filled_cache(step, KV_HEADS, WIDTH, cache) for _ in range(2))
    plan = plan_of(with_pages_freed(step, window, back), tiling, padding=0)
    plan.positions.sub_(back)
    q = randn(plan.shape.tokens, HEADS, WIDTH)
    wanted = one_query_at_a_time(*exact(q, keys, values), plan, window, sinks)
    wanted *= 1 if value_scale is None else value_scale
    assert not wanted.isnan().any()
    for decode_attention, prefill_attention in SIDES:
        out = poison(*q.shape)
        decode_attention(q, None, keys, values, out, plan, SCALE, sinks, value_scale)
        if plan.shape.prefill_pages:
            prefill_attention(q, keys, values, None, out, plan, SCALE, sinks, value_scale)
        assert_close(out, wanted)
    return plan


@pytest.mark.parametrize("window", [1, 70, 128, 400])
def test_decode(window):
    lengths = (600, 599, 0, window - 1, window, window + 62, window + 63)
    check(paged([*((n, 1) for n in lengths), (window + 61, 4), (500, 11)], shared=6), window)


@pytest.mark.parametrize("back", [0, 1, 3])
def test_decode_after_rejected_drafts(back):
    """Each window begins just inside a page, or in the one before it once it is moved back."""
    check(paged([(255, 1), (256, 1), (257, 4), (258, 4), (319, 4)]), 128, back)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a tile's unused rows may see no key
@pytest.mark.parametrize("window", [5, 128, 300])
def test_prefill(window):
    check(paged([(400, 1), (191, 33), (450, 130), (0, 200)]), window)


def test_prefill_of_a_window_in_pieces():
    plan = check(paged([(2500, 20)]), 2200)
    assert plan.prefill_splits.num_queries == 20


@pytest.mark.parametrize("window", [None, 128])
def test_an_fp8_cache_with_scaled_values(window):
    value_scale = torch.tensor([0.3], device=DEVICE)
    check(paged([(300, 2), (300, 40)]), window, cache=FP8, value_scale=value_scale)


@pytest.mark.parametrize("window", [None, 128])
def test_sinks_count_once_however_a_context_is_split(window):
    sinks = torch.tensor([-30.0, 2, 6, 9], device=DEVICE)
    step = paged([(2200, 1), (500, 1), (0, 1), (255, 4), (2200, 20), (0, 130)], shared=6)
    plan = check(step, window, sinks=sinks)
    assert plan.decode_splits.num_queries > 0
    assert window or plan.prefill_splits.num_queries > 0
    check(paged([(255, 1), (257, 4)]), window, back=3, sinks=sinks)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 9000), st.integers(1, 400), st.integers(1, 5000))
def test_plans_leave_out_the_pages_before_the_window(start, count, window):
    tiling = choose_tiling(Heads(HEADS, KV_HEADS, WIDTH, window=window))._replace(sms=132)
    plan = plan_of(paged([(start, count)]), tiling)
    spans = plan.items[: plan.item_starts[-1], 3:5].tolist()
    spans += plan.tiles[: plan.num_tiles, 4:6].tolist()
    assert min(spans)[0] == max(start + 1 - window, 0) // PAGE * PAGE
    assert max(end - first for first, end in spans) < window + PAGE + min(count, 128)


@pytest.mark.parametrize("feature", [{"window": 128}, {"has_sinks": True}])
def test_flashinfer_and_hoppers_prefill_are_not_given_what_they_lack(feature, monkeypatch):
    monkeypatch.setattr(device, "card", lambda: CARDS["H100"])
    plain = Heads(HEADS, KV_HEADS, WIDTH)
    tiling = choose_tiling(plain._replace(**feature))
    assert fits_prefill_hopper(plain, WIDTH, WIDTH, rotary_dim=0, item_bytes=2)
    assert not fits_prefill_hopper(tiling.heads, WIDTH, WIDTH, rotary_dim=0, item_bytes=2)
    assert with_backend(tiling, "flashinfer", SCALE, randn(1), 2048, 8).library is None

"""The compressor: every `ratio` tokens are pooled into a row, which is normed, rotated and cached.

    projected  [tokens, 2 * sides * width] in float32: a token's values, then its gates
    rows       [pages, 1, rows a page, width], in the full table
    states     [pages, 1, ring, sides * 2 * width] in float32, in the window's table
    carries    [pages, 1, 1, 2 * width] in float32, there too

Each channel of a row is the mean of its tokens' values, weighted by the softmax of their gates.
Where groups overlap there are two sides: a token's first is for the next group's row, and its
second for its own. A row is rotated at its group's first position.

The softmax is taken online. A pool is its mean so far and the log-sum-exp of its gates, and a
token's state is each side's pool after it. A chunk may end anywhere, so its last states are kept in
a ring, by position, in their tokens' pages. That reaches back past any rejected drafts.

A page's carry is its last group's pool for the next row. With it, a chunk that starts a page needs
no state, as after a prefix hit. Carries are written by a launch of their own, since that hit may be
on a page which this very step fills.

A program takes a chunk's tokens in one page, or in one group if that is longer, one after the
other. So no other touches its ring. It is bound by the latency of those steps.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.plan import CompressedPlan
from finback.kernels.attention.compressed.rows import (
    entry_at,
    layout_of,
    rms_normalized,
    rotate_tail,
    rotate_tail_reference,
    round_key,
    store_row,
    write_rows_reference,
)
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import as_bytes, to_fp8
from finback.kernels.quant.weight import FP8

EMPTY = tl.constexpr(-1e30)  # the log-sum-exp of a pool with no token


class CompressorWeights(NamedTuple):
    gate_bias: Tensor  # [ratio, sides * width] in float32, by a token's place in its group
    norm: Tensor  # [width]
    eps: float
    angles: Tensor


class CompressorCache(NamedTuple):
    rows: Tensor
    states: Tensor
    carries: Tensor | None  # only where groups overlap


def _pools_reference(first: Tensor, tokens: Tensor) -> Tensor:
    """The pool after each of [groups, ratio, 2, width] tokens, from each group's `first` pool."""
    values, gates = torch.cat([first[:, None], tokens], dim=1).double().unbind(2)
    largest = gates.amax(1, keepdim=True)
    weights = (gates - largest).exp()
    totals = weights.cumsum(1).clamp(min=1e-300)
    pools = torch.stack([(weights * values).cumsum(1) / totals, largest + totals.log()], dim=2)
    return pools[:, 1:].float()


def _chunk_states_reference(tokens: Tensor, start: int, before: Tensor, ratio: int) -> Tensor:
    """Each token's state, from the one `before` them. All are [..., sides, 2, width]."""
    count, sides, _, width = tokens.shape
    skipped = start % ratio
    empty = tokens.new_tensor([0, EMPTY.value])[:, None].expand(2, width)
    absent = empty.expand(ratio, sides, 2, width)
    groups = torch.cat([absent[:skipped], tokens, absent[: -(skipped + count) % ratio]])
    groups = groups.unflatten(0, (-1, ratio))
    firsts = empty.repeat(len(groups), 1, 1)
    pools = []
    for side in range(sides):
        if skipped:
            firsts[0] = before[side]
        pools.append(_pools_reference(firsts, groups[:, :, side]))
        # The second side of each group goes on from the first side of the group before it.
        firsts = torch.cat([(before[0] if start else empty)[None], pools[-1][:-1, -1]])
    return torch.stack(pools, dim=2).flatten(0, 1)[skipped : skipped + count]


def compress_reference(
    projected: Tensor, weights: CompressorWeights, cache: CompressorCache,
    batch: Batch, plan: CompressedPlan,
) -> None:  # fmt: skip
    ratio = len(weights.gate_bias)
    width = len(weights.norm)
    ring = cache.states.shape[2]
    window = batch.by_window[plan.tiling.heads.window]
    values, gates = projected.chunk(2, dim=1)
    gates = gates + weights.gate_bias[batch.positions % ratio]
    tokens = torch.stack([each.unflatten(1, (-1, width)) for each in (values, gates)], dim=2)
    firsts = torch.nonzero((plan.chunk_places == 0) & (plan.chunk_rests > 0))[:, 0]
    # By position, since a sequence may hit the pages that another fills in this step.
    for first in firsts[batch.positions[firsts].argsort()].tolist():
        chunk = slice(first, first + int(plan.chunk_rests[first]))
        positions = batch.positions[chunk]
        start = int(positions[0])
        page = batch.pages[window.page_offsets[first] + max(start - 1, 0) // PAGE]
        before = cache.states[page, 0, (start - 1) % ring]
        if cache.carries is not None and start % PAGE == 0:
            before = pad(cache.carries[page, 0, 0], (0, 2 * width))
        states = _chunk_states_reference(tokens[chunk], start, before.view(-1, 2, width), ratio)

        pages = window.slots[chunk] // PAGE
        cache.states[pages[-ring:], 0, positions[-ring:] % ring] = states[-ring:].flatten(1)
        if cache.carries is not None:
            ends_page = positions % PAGE == PAGE - 1
            cache.carries[pages[ends_page], 0, 0] = states[ends_page, 0].flatten(1)
        ends_group = positions % ratio == ratio - 1
        rows = rms_norm(states[ends_group, -1, :1], (width,), weights.norm.float(), weights.eps)
        rows = rotate_tail_reference(rows, weights.angles[positions[ends_group] + 1 - ratio])
        write_rows_reference(cache.rows, batch.slots[chunk][ends_group] // ratio, rows[:, 0])


@triton.jit
def _empty_pool(WIDTH: tl.constexpr) -> tl.tensor:
    return tl.zeros((1, WIDTH), tl.float32), tl.full((1, WIDTH), EMPTY, tl.float32)


@triton.jit
def _load_pool(start: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    places = start + tl.arange(0, WIDTH)[None, :]
    return tl.load(places, exists, 0.0), tl.load(places + WIDTH, exists, EMPTY)


@triton.jit
def _store_pool(start: tl.tensor, mean: tl.tensor, lse: tl.tensor, wanted: tl.tensor) -> None:
    places = start + tl.arange(0, mean.shape[1])[None, :]
    tl.store(places, mean, wanted)
    tl.store(places + mean.shape[1], lse, wanted)


@triton.jit
def _add_token(mean: tl.tensor, lse: tl.tensor, projected: tl.tensor, gate_bias: tl.tensor,
               SIDE: tl.constexpr, SIDES: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The pointers are to the token's own rows."""
    WIDTH: tl.constexpr = mean.shape[1]
    d = SIDE * WIDTH + tl.arange(0, WIDTH)[None, :]
    gate = tl.load(projected + SIDES * WIDTH + d) + tl.load(gate_bias + d)
    largest = tl.maximum(lse, gate)
    old = tl.exp(lse - largest)
    new = tl.exp(gate - largest)
    return (old * mean + new * tl.load(projected + d)) / (old + new), largest + tl.log(old + new)


@triton.jit
def state_at(states: tl.tensor, page: tl.tensor, position: tl.tensor, STATES: tl.constexpr
             ) -> tl.tensor:  # fmt: skip
    RING: tl.constexpr = STATES[1]
    return states + page.to(tl.int64) * STATES[0] + position % RING * STATES[2]


@triton.jit
def _write_carries(projected: tl.tensor, gate_bias: tl.tensor, states: tl.tensor,
                   carries: tl.tensor, positions: tl.tensor, window_slots: tl.tensor,
                   chunk_places: tl.tensor, STATES: tl.constexpr, CARRIES: tl.constexpr,
                   STRIDE: tl.constexpr, RATIO: tl.constexpr, WIDTH: tl.constexpr,
                   PAGE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program for each token. Those that end a page have work."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(window_slots + token)
    position = tl.load(positions + token)
    count = tl.minimum(tl.load(chunk_places + token) + 1, RATIO)  # of its group, in this chunk
    pdl_launch_and_wait(HOPPER)
    if (slot >= 0) & (position % PAGE == PAGE - 1):
        page = slot // PAGE
        before = state_at(states, page, position - count, STATES)
        mean, lse = _load_pool(before, count < RATIO, WIDTH)
        for place in range(RATIO - count, RATIO):
            row = projected + (token + place + 1 - RATIO) * STRIDE
            mean, lse = _add_token(mean, lse, row, gate_bias + place * 2 * WIDTH, 0, 2)
        _store_pool(entry_at(carries, page, CARRIES), mean, lse, True)


@triton.jit
def _compress(projected: tl.tensor, gate_bias: tl.tensor, norm: tl.tensor, angles: tl.tensor,
              rows: tl.tensor, states: tl.tensor, carries: tl.tensor, positions: tl.tensor,
              slots: tl.tensor, window_offsets: tl.tensor, pages: tl.tensor,
              chunk_places: tl.tensor, chunk_rests: tl.tensor,
              ROWS: tl.constexpr, STATES: tl.constexpr, CARRIES: tl.constexpr, EPS: tl.constexpr,
              STRIDE: tl.constexpr, RATIO: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
              ROUNDS_KEYS: tl.constexpr, PAGE: tl.constexpr, HOPPER: tl.constexpr
              ) -> None:  # fmt: skip
    """A program for each token. Those that begin a chunk or a span have work."""
    SPAN: tl.constexpr = max(PAGE, RATIO)
    SIDES: tl.constexpr = 1 if carries is None else 2
    OWN: tl.constexpr = (SIDES - 1) * 2 * WIDTH  # where a state has its own row's pool
    token = tl.program_id(0).to(tl.int64)
    start = tl.load(positions + token)
    rest = tl.load(chunk_rests + token)
    leads = (rest > 0) & ((tl.load(chunk_places + token) == 0) | (start % SPAN == 0))
    page_table = pages + tl.load(window_offsets + token)
    pdl_launch_and_wait(HOPPER)
    if leads:
        d = tl.arange(0, WIDTH)[None, :]
        last = tl.maximum(start - 1, 0)
        last_page = tl.load(page_table + last // PAGE)
        before = state_at(states, last_page, last, STATES)
        mean, lse = _load_pool(before + OWN, start % RATIO != 0, WIDTH)
        next_mean, next_lse = _empty_pool(WIDTH)
        if carries is not None:
            before = tl.where(start % PAGE == 0, entry_at(carries, last_page, CARRIES), before)
            next_mean, next_lse = _load_pool(before, start > 0, WIDTH)
        tl.debug_barrier()  # the ring's entry is about to be reused
        for i in tl.range(tl.minimum(rest, SPAN - start % SPAN), num_stages=4):
            position = start + i
            place = position % RATIO
            source = projected + (token + i) * STRIDE
            bias = gate_bias + place * (SIDES * WIDTH)
            state = state_at(states, tl.load(page_table + position // PAGE), position, STATES)
            is_kept = rest - i <= STATES[1]
            mean = tl.where(place == 0, next_mean, mean)
            lse = tl.where(place == 0, next_lse, lse)
            mean, lse = _add_token(mean, lse, source, bias, SIDES - 1, SIDES)
            _store_pool(state + OWN, mean, lse, is_kept)
            if carries is not None:
                next_lse = tl.where(place == 0, EMPTY, next_lse)
                next_mean, next_lse = _add_token(next_mean, next_lse, source, bias, 0, SIDES)
                _store_pool(state, next_mean, next_lse, is_kept)
            if place == RATIO - 1:
                row = rms_normalized(mean, EPS) * tl.load(norm + d).to(tl.float32)
                row = rotate_tail(row, angles + (position - place) * ROPE, ROPE)
                target = entry_at(rows, tl.load(slots + token + i) // RATIO, ROWS)
                if ROUNDS_KEYS:
                    tl.store(target + d, to_fp8(round_key(row), HOPPER))
                else:
                    store_row(target, row, HOPPER)


def compress_triton(
    projected: Tensor, weights: CompressorWeights, cache: CompressorCache,
    batch: Batch, plan: CompressedPlan,
) -> None:  # fmt: skip
    rows, states, carries = cache
    window = batch.by_window[plan.tiling.heads.window]
    width = len(weights.norm)
    grid = (len(projected),)
    constants = {
        "STATES": layout_of(states), "CARRIES": None if carries is None else layout_of(carries),
        "STRIDE": projected.stride(0), "RATIO": len(weights.gate_bias), "WIDTH": width,
        "PAGE": PAGE, "num_warps": max(width // 128, 1),
    }  # fmt: skip
    if carries is not None:
        device.launch(
            _write_carries, grid, projected, weights.gate_bias, states, carries,
            batch.positions, window.slots, plan.chunk_places, **constants,
        )  # fmt: skip
    device.launch(
        _compress, grid, projected, weights.gate_bias, weights.norm, weights.angles,
        as_bytes(rows), states, carries, batch.positions, batch.slots, window.page_offsets,
        batch.pages, plan.chunk_places, plan.chunk_rests,
        ROWS=layout_of(rows), EPS=weights.eps, ROPE=weights.angles.shape[1],
        ROUNDS_KEYS=rows.dtype == FP8, **constants,
    )  # fmt: skip


def compress(
    projected: Tensor, weights: CompressorWeights, cache: CompressorCache,
    batch: Batch, plan: CompressedPlan,
) -> None:  # fmt: skip
    """Its input is always in float32, so the norm's weight tells the model's type."""
    on_triton = device.runs_triton(projected.device, weights.norm.dtype)
    (compress_triton if on_triton else compress_reference)(projected, weights, cache, batch, plan)

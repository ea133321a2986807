"""DeepSeek-V4.1's compressor: a row for each token or each pair, and an index key from that row.

    projected  [tokens, ratio * width] in float32: a token's values, then for pairs its gates
    pooled     [tokens, width]: the normed row that each token completes, before rope
    raw_keys   [tokens, key width]: a projection of `pooled`
    states     [pages, 1, ring, 2 * width] in float32, in the window's table. Only for pairs

Each channel of a pair's row is the mean of its two values, weighted by the softmax of their gates.
The keys' GEMM lies between the two launches: one pools, and the other rotates and caches.

A chunk may end inside a pair, so its last tokens' projections are kept in a ring, as in `compress`.
The second launch writes them, when the first has read the old ones.

A program takes a token. Both kernels are bound by memory, or by their launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.compress import state_at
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


class SharedCache(NamedTuple):
    rows: Tensor
    keys: Tensor
    states: Tensor | None

    @property
    def ratio(self) -> int:
        return 1 if self.states is None else 2


def _window_slots(batch: Batch, plan: CompressedPlan) -> Tensor:
    return batch.by_window[plan.tiling.heads.window].slots


def _state_layout(states: Tensor | None) -> tuple[int, int, int] | None:
    return None if states is None else layout_of(states)


def pool_rows_reference(
    norm: Tensor, eps: float, projected: Tensor, states: Tensor | None,
    batch: Batch, plan: CompressedPlan,
) -> Tensor:  # fmt: skip
    """A token that completes no row gets zeros."""
    if states is not None:
        slots = _window_slots(batch, plan)
        saved = states[slots // PAGE, 0, (batch.positions - 1) % states.shape[2]]
        before = torch.where((plan.chunk_places == 0)[:, None], saved, projected.roll(1, 0))
        values, gates = torch.stack([before, projected]).chunk(2, dim=2)
        ends_pair = (batch.positions % 2 == 1)[:, None]
        projected = torch.where(ends_pair, (values * gates.softmax(0)).sum(0), 0)
    return rms_norm(projected, norm.shape, norm.float(), eps).to(norm.dtype)


def cache_shared_rows_reference(
    pooled: Tensor, raw_keys: Tensor, projected: Tensor, key_norm: Tensor, eps: float,
    angles: Tensor, cache: SharedCache, batch: Batch, plan: CompressedPlan,
) -> None:  # fmt: skip
    ratio = cache.ratio
    positions = batch.positions
    live = batch.slots >= 0
    completes = live & (positions % ratio == ratio - 1)
    own_angles = angles[positions[completes] + 1 - ratio]
    keys = rms_norm(raw_keys.float(), key_norm.shape, key_norm.float(), eps)
    for target, values in ((cache.rows, pooled.float()), (cache.keys, keys)):
        rotated = rotate_tail_reference(values[completes, None], own_angles)[:, 0]
        write_rows_reference(target, batch.slots[completes] // ratio, rotated, shared=True)
    if cache.states is not None:
        ring = cache.states.shape[2]
        kept = live & ~completes & (plan.chunk_rests <= ring)
        pages = _window_slots(batch, plan)[kept] // PAGE
        cache.states[pages, 0, positions[kept] % ring] = projected[kept]


@triton.jit
def _pool_rows(projected: tl.tensor, norm: tl.tensor, states: tl.tensor, pooled: tl.tensor,
               positions: tl.tensor, window_slots: tl.tensor, chunk_places: tl.tensor,
               STATES: tl.constexpr, EPS: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
               PAGE: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, WIDTH)[None, :]
    own = projected + token * STRIDE
    pdl_launch_and_wait(HOPPER)
    row = tl.load(own + d)
    if states is not None:
        position = tl.load(positions + token)
        ends_pair = position % 2 == 1  # padding is at position 0
        page = tl.load(window_slots + token) // PAGE  # a pair never straddles two
        saved = state_at(states, page, position - 1, STATES)
        before = tl.where(tl.load(chunk_places + token) == 0, saved, own - STRIDE)
        share = tl.sigmoid(tl.load(own + WIDTH + d) - tl.load(before + WIDTH + d, ends_pair, 0.0))
        mean = share * row + (1 - share) * tl.load(before + d, ends_pair, 0.0)
        row = tl.where(ends_pair, mean, 0.0)
    row = rms_normalized(row, EPS) * tl.load(norm + d).to(tl.float32)
    tl.store(pooled + token * WIDTH + d, row)


@triton.jit
def _cache_shared_rows(pooled: tl.tensor, raw_keys: tl.tensor, projected: tl.tensor,
                       key_norm: tl.tensor, angles: tl.tensor, rows: tl.tensor, keys: tl.tensor,
                       states: tl.tensor, positions: tl.tensor, slots: tl.tensor,
                       window_slots: tl.tensor, chunk_rests: tl.tensor, ROWS: tl.constexpr,
                       KEYS: tl.constexpr, STATES: tl.constexpr, EPS: tl.constexpr,
                       STRIDE: tl.constexpr, RATIO: tl.constexpr, WIDTH: tl.constexpr,
                       ROPE: tl.constexpr, ROUNDS_KEYS: tl.constexpr, PAGE: tl.constexpr,
                       HOPPER: tl.constexpr) -> None:  # fmt: skip
    KEY_WIDTH: tl.constexpr = KEYS[2]
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    position = tl.load(positions + token)
    pdl_launch_and_wait(HOPPER)
    if (slot >= 0) & (position % RATIO == RATIO - 1):
        own_angles = angles + (position + 1 - RATIO) * ROPE
        row = tl.load(pooled + token * WIDTH + tl.arange(0, WIDTH)[None, :]).to(tl.float32)
        row = rotate_tail(row, own_angles, ROPE)
        store_row(entry_at(rows, slot // RATIO, ROWS), row, HOPPER, SHARED=True)

        d = tl.arange(0, KEY_WIDTH)[None, :]
        key = rms_normalized(tl.load(raw_keys + token * KEY_WIDTH + d).to(tl.float32), EPS)
        key = rotate_tail(key * tl.load(key_norm + d).to(tl.float32), own_angles, ROPE)
        places = entry_at(keys, slot // RATIO, KEYS) + d
        tl.store(places, to_fp8(round_key(key, False), HOPPER) if ROUNDS_KEYS else key)
    elif states is not None:  # noqa: SIM102 (this one is decided when it is compiled)
        if (slot >= 0) & (tl.load(chunk_rests + token) <= STATES[1]):
            state = state_at(states, tl.load(window_slots + token) // PAGE, position, STATES)
            both = tl.arange(0, 2 * WIDTH)
            tl.store(state + both, tl.load(projected + token * STRIDE + both))


def pool_rows_triton(
    norm: Tensor, eps: float, projected: Tensor, states: Tensor | None,
    batch: Batch, plan: CompressedPlan,
) -> Tensor:  # fmt: skip
    pooled = norm.new_empty(len(projected), len(norm))
    device.launch(
        _pool_rows, (len(projected),), projected, norm, states, pooled,
        batch.positions, _window_slots(batch, plan), plan.chunk_places,
        STATES=_state_layout(states), EPS=eps, STRIDE=projected.stride(0), WIDTH=len(norm),
        PAGE=PAGE,
    )  # fmt: skip
    return pooled


def cache_shared_rows_triton(
    pooled: Tensor, raw_keys: Tensor, projected: Tensor, key_norm: Tensor, eps: float,
    angles: Tensor, cache: SharedCache, batch: Batch, plan: CompressedPlan,
) -> None:  # fmt: skip
    rows, keys, states = cache
    device.launch(
        _cache_shared_rows, (len(pooled),), pooled, raw_keys, projected, key_norm, angles,
        rows, as_bytes(keys), states,
        batch.positions, batch.slots, _window_slots(batch, plan), plan.chunk_rests,
        ROWS=layout_of(rows), KEYS=layout_of(keys), STATES=_state_layout(states), EPS=eps,
        STRIDE=projected.stride(0), RATIO=cache.ratio, WIDTH=pooled.shape[1],
        ROPE=angles.shape[1], ROUNDS_KEYS=keys.dtype == FP8, PAGE=PAGE,
    )  # fmt: skip


pool_rows = device.dispatch(pool_rows_triton, pool_rows_reference)
cache_shared_rows = device.dispatch(cache_shared_rows_triton, cache_shared_rows_reference)

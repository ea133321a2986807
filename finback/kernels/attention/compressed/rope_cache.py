"""The window's inputs: a step's rows are normed, rotated and cached, and its queries prepared.

    q   [tokens, heads, width]: each head is rotated in place, in V4 after a norm with no weight
    kv  [tokens, width]

Each value is read and written once, so the kernel is bound by memory, or by its launch.
"""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.attention.compressed.rows import (
    entry_at,
    layout_of,
    rms_normalized,
    rotate_tail,
    rotate_tail_reference,
    store_row,
    write_rows_reference,
)
from finback.kernels.device import pdl_launch_and_wait

BLOCK_HEADS = 8


def rope_and_cache_rows_reference(
    q: Tensor, kv: Tensor, norm_weight: Tensor, eps: float,
    angles: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, norms_q: bool = True,
) -> None:  # fmt: skip
    heads = rms_norm(q.float(), q.shape[2:], None, eps) if norms_q else q.float()
    q.copy_(rotate_tail_reference(heads, angles[positions]))
    rows = rms_norm(kv[:, None].float(), kv.shape[1:], norm_weight.float(), eps)
    live = slots >= 0
    write_rows_reference(
        cache, slots[live], rotate_tail_reference(rows, angles[positions])[live, 0]
    )


@triton.jit
def _rope_and_cache_rows(q: tl.tensor, kv: tl.tensor, norm_weight: tl.tensor, angles: tl.tensor,
                         positions: tl.tensor, slots: tl.tensor, cache: tl.tensor,
                         LAYOUT: tl.constexpr, EPS: tl.constexpr, KV_STRIDE: tl.constexpr,
                         HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
                         NORMS_Q: tl.constexpr, BLOCK_H: tl.constexpr, HOPPER: tl.constexpr
                         ) -> None:  # fmt: skip
    """Grid: tokens, then a token's row and each block of its heads."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    angles += tl.load(positions + token) * ROPE
    d = tl.arange(0, WIDTH)[None, :]
    pdl_launch_and_wait(HOPPER)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        places = q + (token * HEADS + head) * WIDTH + d
        heads = tl.load(places, head < HEADS, 0.0).to(tl.float32)
        if NORMS_Q:
            heads = rms_normalized(heads, EPS)
        tl.store(places, rotate_tail(heads, angles, ROPE), head < HEADS)
    elif slot >= 0:
        row = rms_normalized(tl.load(kv + token * KV_STRIDE + d).to(tl.float32), EPS)
        row = rotate_tail(row * tl.load(norm_weight + d).to(tl.float32), angles, ROPE)
        store_row(entry_at(cache, slot, LAYOUT), row, HOPPER)


def rope_and_cache_rows_triton(
    q: Tensor, kv: Tensor, norm_weight: Tensor, eps: float,
    angles: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, norms_q: bool = True,
) -> None:  # fmt: skip
    tokens, heads, width = q.shape
    device.launch(
        _rope_and_cache_rows, (tokens, 1 + cdiv(heads, BLOCK_HEADS)),
        q, kv, norm_weight, angles, positions, slots, cache,
        LAYOUT=layout_of(cache), EPS=eps, KV_STRIDE=kv.stride(0), HEADS=heads, WIDTH=width,
        ROPE=angles.shape[1], NORMS_Q=norms_q, BLOCK_H=BLOCK_HEADS,
    )  # fmt: skip


rope_and_cache_rows = device.dispatch(rope_and_cache_rows_triton, rope_and_cache_rows_reference)

"""The indexer's inputs: a step's keys are normed, rotated and cached, and its queries rotated.

    q            [rows, heads, width]: only of the tokens that this rank chooses for
    key_weights  [tokens, width + heads]: a token's key, then its query's weight for each head
    norm         [2 * width] in float32: a LayerNorm's weight, then its bias
    cache        [pages, 1, PAGE, width]

Rope turns the first values of a head. Keys are normed, so an FP8 cache holds them with no scale.
Hopper multiplies those as they are, and its queries are then quantised too. A head's scale is
positive, so it passes through the ReLU and joins the head's weight.

Each value is written once, so the kernel is bound by memory, or by its launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import layer_norm

from finback.kernels import device
from finback.kernels.attention.rope_cache import rotate_reference, write_reference
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import MAX_VALUE, MIN_AMAX, as_bytes, store_cached
from finback.kernels.quant.weight import FP8

NORM_EPS = tl.constexpr(1e-6)


class IndexQueries(NamedTuple):
    q: Tensor  # [rows, heads, width]
    weights: Tensor  # [rows, heads] in float32

    @staticmethod
    def empty(q: Tensor, in_fp8: bool) -> "IndexQueries":
        weights = q.new_empty(q.shape[:2], dtype=torch.float32)
        return IndexQueries(q.new_empty(q.shape, dtype=FP8 if in_fp8 else q.dtype), weights)


def index_rope_and_cache_reference(
    q: Tensor, key_weights: Tensor, norm: Tensor, angles: Tensor,
    positions: Tensor, slots: Tensor, cache: Tensor, tokens: range, interleaved: bool,
) -> IndexQueries:  # fmt: skip
    """`tokens` are those of `q`'s rows."""

    def rotated(x: Tensor, where: Tensor) -> Tensor:
        turning, rest = x.tensor_split([angles.shape[1]], dim=2)
        return torch.cat([rotate_reference(turning, angles[where], interleaved), rest], dim=2)

    width = q.shape[2]
    keys, weights = key_weights.float().tensor_split([width], dim=1)
    norm_weight, norm_bias = norm.chunk(2)
    keys = layer_norm(keys, (width,), norm_weight, norm_bias, NORM_EPS.value)
    write_reference(cache, slots, rotated(keys[:, None], positions).to(q.dtype))
    own = slice(tokens.start, tokens.stop, tokens.step)
    return IndexQueries(rotated(q, positions[own]), weights[own])


@triton.jit
def _rotation(angles: tl.tensor, WIDTH: tl.constexpr, ROPE: tl.constexpr,
              INTERLEAVED: tl.constexpr) -> tl.tensor:  # fmt: skip
    """For each of a head's values: its partner's place, its own factor, and its partner's."""
    GAP: tl.constexpr = 1 if INTERLEAVED else ROPE // 2
    i = tl.arange(0, WIDTH)
    pair = i // 2 if INTERLEAVED else i % GAP
    cos = tl.load(angles + pair, i < ROPE, 1.0)
    sin = tl.load(angles + ROPE // 2 + pair, i < ROPE, 0.0)
    return i ^ GAP, cos, tl.where((i & GAP) == 0, -sin, sin)


@triton.jit
def _index_rope_and_cache(q: tl.tensor, key_weights: tl.tensor, norm: tl.tensor, angles: tl.tensor,
                          positions: tl.tensor, slots: tl.tensor, cache: tl.tensor,
                          out_q: tl.tensor, out_weights: tl.tensor,
                          FIRST_TOKEN: tl.constexpr, TOKEN_STEP: tl.constexpr,
                          HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
                          INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr,
                          HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token)
    i = tl.arange(0, WIDTH)
    partner, cos, sin = _rotation(angles + position * ROPE, WIDTH, ROPE, INTERLEAVED)
    pdl_launch_and_wait(HOPPER)

    source = key_weights + token * (WIDTH + HEADS)
    key = tl.load(source + i).to(tl.float32)
    mean = tl.sum(key) / WIDTH
    key -= mean
    inverse_std = tl.rsqrt(tl.sum(key * key) / WIDTH + NORM_EPS)
    key = key * inverse_std * tl.load(norm + i) + tl.load(norm + WIDTH + i)
    other = tl.load(source + partner).to(tl.float32) - mean
    other = other * inverse_std * tl.load(norm + partner) + tl.load(norm + WIDTH + partner)
    store_cached(cache + slot * WIDTH + i, key * cos + other * sin, slot >= 0, HOPPER)

    if token % TOKEN_STEP == FIRST_TOKEN:
        head = tl.arange(0, BLOCK_H)
        live = (head < HEADS)[:, None]
        places = token // TOKEN_STEP * HEADS + head
        starts = places[:, None] * WIDTH
        query = tl.load(q + starts + i[None, :], live, 0.0) * cos[None, :]
        query += tl.load(q + starts + partner[None, :], live, 0.0) * sin[None, :]
        weights = tl.load(source + WIDTH + head, head < HEADS).to(tl.float32)
        if out_q.dtype.element_ty == tl.uint8:
            scale = tl.maximum(tl.max(tl.abs(query), 1), MIN_AMAX) / MAX_VALUE
            query *= (1 / scale)[:, None]
            weights *= scale
        store_cached(out_q + starts + i[None, :], query, live, HOPPER)
        tl.store(out_weights + places, weights, head < HEADS)


def index_rope_and_cache_triton(
    q: Tensor, key_weights: Tensor, norm: Tensor, angles: Tensor,
    positions: Tensor, slots: Tensor, cache: Tensor, tokens: range, interleaved: bool,
) -> IndexQueries:  # fmt: skip
    _, heads, width = q.shape
    out = IndexQueries.empty(q, in_fp8=cache.dtype == FP8 and device.card().multiplies_fp8)
    device.launch(
        _index_rope_and_cache, (len(key_weights),),
        q, key_weights, norm, angles, positions, slots, as_bytes(cache),
        as_bytes(out.q), out.weights,
        FIRST_TOKEN=tokens.start, TOKEN_STEP=tokens.step, HEADS=heads, WIDTH=width,
        ROPE=angles.shape[1], INTERLEAVED=interleaved, BLOCK_H=triton.next_power_of_2(heads),
        num_warps=8,
    )  # fmt: skip
    return out


index_rope_and_cache = device.dispatch(index_rope_and_cache_triton, index_rope_and_cache_reference)

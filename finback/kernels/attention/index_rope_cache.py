"""The indexer's inputs: a step's keys are normed, rotated and cached, and its queries rotated.

    q             [rows, heads, width]: only of the tokens that this rank chooses for
    keys          [tokens, width]
    head_weights  [tokens, heads]
    norm          [2 * width] in float32: a LayerNorm's weight, then its bias
    cache         [pages, 1, PAGE, width]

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

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.attention.rope_cache import rotate_reference, write_reference
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import MAX_VALUE, MIN_AMAX, as_bytes, store_cached
from finback.kernels.quant.weight import FP8

NORM_EPS = tl.constexpr(1e-6)
BLOCK_HEADS = 8


class IndexQueries(NamedTuple):
    q: Tensor  # [rows, heads, width]
    weights: Tensor  # [rows, heads] in float32

    @staticmethod
    def empty(q: Tensor, in_fp8: bool) -> "IndexQueries":
        weights = q.new_empty(q.shape[:2], dtype=torch.float32)
        return IndexQueries(q.new_empty(q.shape, dtype=FP8 if in_fp8 else q.dtype), weights)


def index_rope_and_cache_reference(
    q: Tensor, keys: Tensor, head_weights: Tensor, norm: Tensor, angles: Tensor,
    positions: Tensor, slots: Tensor, cache: Tensor, tokens: range, interleaved: bool,
) -> IndexQueries:  # fmt: skip
    """`tokens` are those of `q`'s rows."""

    def rotated(x: Tensor, where: Tensor) -> Tensor:
        turning, rest = x.tensor_split([angles.shape[1]], dim=2)
        return torch.cat([rotate_reference(turning, angles[where], interleaved), rest], dim=2)

    norm_weight, norm_bias = norm.chunk(2)
    keys = layer_norm(keys.float(), keys.shape[1:], norm_weight, norm_bias, NORM_EPS.value)
    write_reference(cache, slots, rotated(keys[:, None], positions).to(q.dtype))
    own = slice(tokens.start, tokens.stop, tokens.step)
    return IndexQueries(rotated(q, positions[own]), head_weights[own].float())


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
def _cache_key(source: tl.tensor, norm: tl.tensor, place: tl.tensor, live: tl.tensor,
               partner: tl.tensor, cos: tl.tensor, sin: tl.tensor, HOPPER: tl.constexpr
               ) -> None:  # fmt: skip
    WIDTH: tl.constexpr = partner.numel
    i = tl.arange(0, WIDTH)
    gain = tl.load(norm + i) * cos
    other_gain = tl.load(norm + partner) * sin
    bias = tl.load(norm + WIDTH + i) * cos + tl.load(norm + WIDTH + partner) * sin
    pdl_launch_and_wait(HOPPER)
    key = tl.load(source + i).to(tl.float32)
    other = tl.load(source + partner).to(tl.float32)
    mean = tl.sum(key) / WIDTH
    key -= mean
    inverse_std = tl.rsqrt(tl.sum(key * key) / WIDTH + NORM_EPS)
    rotated = (key * gain + (other - mean) * other_gain) * inverse_std + bias
    store_cached(place + i, rotated, live, HOPPER)


@triton.jit(do_not_specialize=["tokens"])
def _index_rope_and_cache(q: tl.tensor, keys: tl.tensor, head_weights: tl.tensor, norm: tl.tensor,
                          angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
                          cache: tl.tensor, out_q: tl.tensor, out_weights: tl.tensor,
                          tokens: tl.tensor, KEY_STRIDE: tl.constexpr, WEIGHTS_STRIDE: tl.constexpr,
                          FIRST_TOKEN: tl.constexpr, TOKEN_STEP: tl.constexpr,
                          HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
                          INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr,
                          HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program for each token's key, then one for each block of a row's heads."""
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    block = tl.program_id(0) - tokens
    row = (block // HEAD_BLOCKS).to(tl.int64)
    token = tl.where(block < 0, tl.program_id(0), FIRST_TOKEN + row * TOKEN_STEP)
    angles += tl.load(positions + token) * ROPE
    partner, cos, sin = _rotation(angles, WIDTH, ROPE, INTERLEAVED)
    if block < 0:
        slot = tl.load(slots + token).to(tl.int64)
        source = keys + token * KEY_STRIDE
        _cache_key(source, norm, cache + slot * WIDTH, slot >= 0, partner, cos, sin, HOPPER)
    else:
        head = block % HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)
        live = (head < HEADS)[:, None]
        starts = (row * HEADS + head)[:, None] * WIDTH
        places = starts + tl.arange(0, WIDTH)[None, :]
        pdl_launch_and_wait(HOPPER)
        query = tl.load(q + places, live, 0.0) * cos[None, :]
        query += tl.load(q + starts + partner[None, :], live, 0.0) * sin[None, :]
        weights = tl.load(head_weights + token * WEIGHTS_STRIDE + head, head < HEADS).to(tl.float32)
        if out_q.dtype.element_ty == tl.uint8:
            scale = tl.maximum(tl.max(tl.abs(query), 1), MIN_AMAX) / MAX_VALUE
            query *= (1 / scale)[:, None]
            weights *= scale
        store_cached(out_q + places, query, live, HOPPER)
        tl.store(out_weights + row * HEADS + head, weights, head < HEADS)


def index_rope_and_cache_triton(
    q: Tensor, keys: Tensor, head_weights: Tensor, norm: Tensor, angles: Tensor,
    positions: Tensor, slots: Tensor, cache: Tensor, tokens: range, interleaved: bool,
) -> IndexQueries:  # fmt: skip
    rows, heads, width = q.shape
    out = IndexQueries.empty(q, in_fp8=cache.dtype == FP8 and device.card().multiplies_fp8)
    device.launch(
        _index_rope_and_cache, (len(keys) + rows * cdiv(heads, BLOCK_HEADS),),
        q, keys, head_weights, norm, angles, positions, slots, as_bytes(cache),
        as_bytes(out.q), out.weights, len(keys),
        KEY_STRIDE=keys.stride(0), WEIGHTS_STRIDE=head_weights.stride(0),
        FIRST_TOKEN=tokens.start, TOKEN_STEP=tokens.step, HEADS=heads, WIDTH=width,
        ROPE=angles.shape[1], INTERLEAVED=interleaved, BLOCK_H=BLOCK_HEADS,
    )  # fmt: skip
    return out


index_rope_and_cache = device.dispatch(index_rope_and_cache_triton, index_rope_and_cache_reference)

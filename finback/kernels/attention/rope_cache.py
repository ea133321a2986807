"""Rotary embedding (RoPE), fused with the write of new keys and values to their cache slots.

A cache is [pages, heads, PAGE, width]. `angles` is [positions, rotary_dim]: cosines, then sines.
Queries are rotated in place. A slot of -1 marks padding, which writes nothing.

Each value is read and written once, so the kernels are bound by memory, or by their launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.norm import rms_norm_reference
from finback.kernels.quant.fp8 import as_bytes, saturate_to_fp8, store_cached
from finback.kernels.quant.weight import FP8

BLOCK_HEADS = 16


class QKNorm(NamedTuple):
    """An RMS norm over each head of the queries and the keys, before they are rotated."""

    weight: Tensor  # [2 * width]: the queries', then the keys'
    eps: float


class KVScales(NamedTuple):
    """What an FP8 cache's keys and values are divided by. Each is [1], in float32.

    The queries are multiplied by the keys' scale, so attention has only the values' to undo.
    """

    keys: Tensor
    values: Tensor


def rotate_reference(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    return torch.stack(pair, dim=-1 if interleaved else -2).flatten(-2).to(x.dtype)


def write_reference(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    live = slots >= 0
    rows = as_bytes(saturate_to_fp8(rows[live])) if cache.dtype == FP8 else rows[live]
    as_bytes(cache)[slots[live] // PAGE, :, slots[live] % PAGE] = rows


def rope_and_cache_reference(
    qkv: Tensor, angles: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor,
    norm: QKNorm | None = None, scales: KVScales | None = None,
) -> None:  # fmt: skip
    """Llama's form: of a head's first `rotary_dim` values, i pairs with i + rotary_dim / 2.

    `qkv` is [tokens, all heads, width].
    """
    kv_heads = keys.shape[1]
    qk = qkv[:, :-kv_heads]
    if norm:
        for x, weight in zip(qk.tensor_split([-kv_heads], 1), norm.weight.chunk(2), strict=True):
            x.copy_(rms_norm_reference(x.flatten(0, 1), weight, norm.eps).view(x.shape))
    rotated = qk[..., : angles.shape[1]]
    rotated.copy_(rotate_reference(rotated, angles[positions], interleaved=False))
    if scales:
        qk[:, :-kv_heads] *= scales.keys
        qk[:, -kv_heads:] /= scales.keys
        qkv[:, -kv_heads:] /= scales.values
    write_reference(keys, slots, qk[:, -kv_heads:])
    write_reference(values, slots, qkv[:, -kv_heads:])


@triton.jit
def load_angles(angles: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    cosines = angles + position * WIDTH + tl.arange(0, WIDTH // 2)[None, :]
    return tl.load(cosines), tl.load(cosines + WIDTH // 2)


@triton.jit
def _load_pairs(angles: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr, ROPE: tl.constexpr
                ) -> tl.tensor:  # fmt: skip
    """For each pair of a head's values: the first, the way to the second, a cosine and a sine.

    The values past ROPE are paired too, and turn by an angle of 0.
    """
    i = tl.arange(0, WIDTH // 2)[None, :]
    if ROPE == WIDTH:
        cos, sin = load_angles(angles, position, WIDTH)
        return i, WIDTH // 2, cos, sin
    else:
        turns = i < ROPE // 2
        cos = tl.load(angles + position * ROPE + i, turns, 1.0)
        sin = tl.load(angles + position * ROPE + ROPE // 2 + i, turns, 0.0)
        gap = tl.where(turns, ROPE // 2, (WIDTH - ROPE) // 2)
        return i + tl.where(turns, 0, ROPE // 2), gap, cos, sin


@triton.jit
def _store_pairs(target: tl.tensor, gap: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor,
                 HOPPER: tl.constexpr) -> None:  # fmt: skip
    store_cached(target, a, mask, HOPPER)
    store_cached(target + gap, b, mask, HOPPER)


@triton.jit
def _block_of_heads(BLOCK_H: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]


@triton.jit
def _rope_and_cache(qkv: tl.tensor, angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
                    keys: tl.tensor, values: tl.tensor, norm_weight: tl.tensor,
                    key_scale: tl.tensor, value_scale: tl.tensor, EPS: tl.constexpr,
                    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr,
                    ROPE: tl.constexpr, PAGE: tl.constexpr, BLOCK_H: tl.constexpr,
                    HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes BLOCK_H of a token's heads, which are queries, then keys, then values."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    i, gap, cos, sin = _load_pairs(angles, tl.load(positions + token), WIDTH, ROPE)
    if norm_weight is not None:
        is_query = _block_of_heads(BLOCK_H) < HEADS
        head_weight = norm_weight + tl.where(is_query, 0, WIDTH)
        a_weight = tl.load(head_weight + i)
        b_weight = tl.load(head_weight + gap + i)
    pdl_launch_and_wait(HOPPER)
    head = _block_of_heads(BLOCK_H)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    live = (head < HEADS + 2 * KV_HEADS) & (slot >= 0)
    a = tl.load(source + i, live)
    b = tl.load(source + gap + i, live)
    tl.debug_barrier()  # small tiles are held twice over, and the rotation is in place
    is_value = head >= HEADS + KV_HEADS
    if norm_weight is not None:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / WIDTH + EPS)
        a = tl.where(is_value, a, a * inverse_rms * a_weight)
        b = tl.where(is_value, b, b * inverse_rms * b_weight)
    new_a = tl.where(is_value, a, a * cos - b * sin)
    new_b = tl.where(is_value, b, b * cos + a * sin)
    if key_scale is not None:
        divisor = tl.where(is_value, tl.load(value_scale), tl.load(key_scale))
        factor = tl.where(head < HEADS, divisor, 1 / divisor)
        new_a *= factor
        new_b *= factor
    cached = ((slot // PAGE * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + slot % PAGE) * WIDTH
    _store_pairs(source + i, gap, new_a, new_b, live & (head < HEADS), HOPPER)
    _store_pairs(keys + cached + i, gap, new_a, new_b, live & (head >= HEADS) & ~is_value, HOPPER)
    _store_pairs(values + cached + i, gap, new_a, new_b, live & is_value, HOPPER)


def rope_and_cache_triton(
    qkv: Tensor, angles: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor,
    norm: QKNorm | None = None, scales: KVScales | None = None,
) -> None:  # fmt: skip
    norm_weight, eps = norm or (None, None)
    tokens, all_heads, width = qkv.shape
    kv_heads = keys.shape[1]
    device.launch(
        _rope_and_cache, (tokens, cdiv(all_heads, BLOCK_HEADS)),
        qkv, angles, positions, slots, as_bytes(keys), as_bytes(values),
        norm_weight, *(scales or (None, None)), EPS=eps,
        HEADS=all_heads - 2 * kv_heads, KV_HEADS=kv_heads, WIDTH=width, ROPE=angles.shape[1],
        PAGE=PAGE, BLOCK_H=BLOCK_HEADS,
    )  # fmt: skip


rope_and_cache = device.dispatch(rope_and_cache_triton, rope_and_cache_reference)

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


def rope_and_cache_latent_reference(
    q_rope: Tensor, kv: Tensor, norm_weight: Tensor, eps: float,
    angles: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
) -> None:  # fmt: skip
    """DeepSeek's form, which pairs neighbours. `kv` is the latent, to be normed, then the key."""
    rank = len(norm_weight)
    q_rope.copy_(rotate_reference(q_rope, angles[positions], interleaved=True))
    latent = rms_norm_reference(kv[:, :rank], norm_weight, eps)
    k_rope = rotate_reference(kv[:, None, rank:], angles[positions], interleaved=True)
    write_reference(cache, slots, torch.cat([latent[:, None], k_rope], -1))


@triton.jit
def _load_angles(angles: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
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
        cos, sin = _load_angles(angles, position, WIDTH)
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


@triton.jit
def _rotate_interleaved(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)


@triton.jit
def _rope_and_cache_latent(q_rope: tl.tensor, kv: tl.tensor, norm_weight: tl.tensor,
                           angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
                           cache: tl.tensor, EPS: tl.constexpr, Q_STRIDE: tl.constexpr,
                           Q_HEAD_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
                           HEADS: tl.constexpr, RANK: tl.constexpr, ROPE: tl.constexpr,
                           BLOCK_H: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    cos, sin = _load_angles(angles, tl.load(positions + token), ROPE)
    head = tl.arange(0, BLOCK_H)[:, None]
    i = tl.arange(0, ROPE)[None, :]
    r = tl.arange(0, RANK)
    weight = tl.load(norm_weight + r).to(tl.float32)
    pdl_launch_and_wait(HOPPER)
    q_places = q_rope + token * Q_STRIDE + head * Q_HEAD_STRIDE + i
    q = tl.load(q_places, head < HEADS)
    k_rope = tl.load(kv + token * KV_STRIDE + RANK + i)
    latent = tl.load(kv + token * KV_STRIDE + r).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPS) * weight
    tl.debug_barrier()  # small tiles are held twice over, and the rotation is in place
    tl.store(q_places, _rotate_interleaved(q, cos, sin), head < HEADS)
    row = cache + slot * (RANK + ROPE)
    store_cached(row + r, latent, slot >= 0, HOPPER)
    store_cached(row + RANK + i, _rotate_interleaved(k_rope, cos, sin), slot >= 0, HOPPER)


def rope_and_cache_latent_triton(
    q_rope: Tensor, kv: Tensor, norm_weight: Tensor, eps: float,
    angles: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
) -> None:  # fmt: skip
    tokens, heads, rotary_dim = q_rope.shape
    device.launch(
        _rope_and_cache_latent, (tokens,),
        q_rope, kv, norm_weight, angles, positions, slots, as_bytes(cache),
        EPS=eps, Q_STRIDE=q_rope.stride(0), Q_HEAD_STRIDE=q_rope.stride(1), KV_STRIDE=kv.stride(0),
        HEADS=heads, RANK=len(norm_weight), ROPE=rotary_dim, BLOCK_H=triton.next_power_of_2(heads),
    )  # fmt: skip


rope_and_cache = device.dispatch(rope_and_cache_triton, rope_and_cache_reference)
rope_and_cache_latent = device.dispatch(
    rope_and_cache_latent_triton, rope_and_cache_latent_reference
)

"""Rotary embedding, fused with the write of new keys and values to their cache slots.

A cache is [pages, heads, PAGE, width]. `angles` is [positions, width]: cosines, then sines.
Queries are rotated in place. A slot of -1 marks padding, which writes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.config import PAGE
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.norm import rms_norm_reference
from finback.kernels.quant.fp8 import as_bytes, saturate_to_fp8, store_cached
from finback.kernels.quant.weight import FP8


def _rotate(x: Tensor, angles: Tensor, adjacent: bool) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    return torch.stack(pair, dim=-1 if adjacent else -2).flatten(-2).to(x.dtype)


def _write(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    live = slots >= 0
    rows = as_bytes(saturate_to_fp8(rows[live])) if cache.dtype == FP8 else rows[live]
    as_bytes(cache)[slots[live] // PAGE, :, slots[live] % PAGE] = rows


def rope_and_cache_reference(
    qkv: Tensor, angles: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> None:
    """Llama's form, which pairs i with i + width / 2. `qkv` is [tokens, all heads, width]."""
    kv_heads = keys.shape[1]
    qk, v = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    qk.copy_(_rotate(qk, angles[positions], adjacent=False))
    _write(keys, slots, qk[:, -kv_heads:])
    _write(values, slots, v)


def rope_and_cache_latent_reference(
    q_rope: Tensor, kv: Tensor, gain: Tensor, eps: float,
    angles: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
) -> None:  # fmt: skip
    """DeepSeek's form, which pairs neighbours. `kv` is the latent, to be normed, then the key."""
    latent, k_rope = kv[:, : len(gain)], kv[:, None, len(gain) :]
    q_rope.copy_(_rotate(q_rope, angles[positions], adjacent=True))
    k_rope = _rotate(k_rope, angles[positions], adjacent=True)
    _write(cache, slots, torch.cat([rms_norm_reference(latent, gain, eps)[:, None], k_rope], -1))


@triton.jit
def _load_angles(angles: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    cosines = angles + position * WIDTH + tl.arange(0, WIDTH // 2)[None, :]
    return tl.load(cosines), tl.load(cosines + WIDTH // 2)


@triton.jit
def _rope_and_cache(qkv: tl.tensor, angles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
                    keys: tl.tensor, values: tl.tensor, HEADS: tl.constexpr,
                    KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
                    BLOCK_H: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    cos, sin = _load_angles(angles, tl.load(positions + token), WIDTH)
    pdl_launch_and_wait(HOPPER)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    i = tl.arange(0, WIDTH // 2)[None, :]
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    live = (head < HEADS + 2 * KV_HEADS) & (slot >= 0)
    a, b = tl.load(source + i, live), tl.load(source + WIDTH // 2 + i, live)
    tl.debug_barrier()  # small tiles are held twice over, and the rotation is in place
    is_value = head >= HEADS + KV_HEADS
    a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)
    cached = ((slot // PAGE * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + slot % PAGE) * WIDTH
    _store_halves(source + i, a, b, live & (head < HEADS), HOPPER)
    _store_halves(keys + cached + i, a, b, live & (head >= HEADS) & ~is_value, HOPPER)
    _store_halves(values + cached + i, a, b, live & is_value, HOPPER)


@triton.jit
def _store_halves(target: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor,
                  HOPPER: tl.constexpr) -> None:  # fmt: skip
    store_cached(target, a, mask, HOPPER)
    store_cached(target + a.shape[1], b, mask, HOPPER)


def rope_and_cache_triton(
    qkv: Tensor, angles: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor
) -> None:
    (tokens, all_heads, width), kv_heads, block = qkv.shape, keys.shape[1], 16
    sizes = (all_heads - 2 * kv_heads, kv_heads, width, PAGE, block)
    grid = (tokens, triton.cdiv(all_heads, block))
    caches = map(as_bytes, (keys, values))
    device.launch(_rope_and_cache, grid, qkv, angles, positions, slots, *caches, *sizes)


@triton.jit
def _rotate_adjacent(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), x.shape)


@triton.jit
def _rope_and_cache_latent(q_rope: tl.tensor, kv: tl.tensor, gain: tl.tensor, angles: tl.tensor,
                           positions: tl.tensor, slots: tl.tensor, cache: tl.tensor,
                           EPS: tl.constexpr, Q_ROW: tl.constexpr, Q_HEAD: tl.constexpr,
                           KV_ROW: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr,
                           ROPE: tl.constexpr, BLOCK_H: tl.constexpr, HOPPER: tl.constexpr
                           ) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    cos, sin = _load_angles(angles, tl.load(positions + token), ROPE)
    head, i, r = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, ROPE)[None, :], tl.arange(0, RANK)
    gains = tl.load(gain + r).to(tl.float32)
    pdl_launch_and_wait(HOPPER)
    queries = q_rope + token * Q_ROW + head * Q_HEAD + i
    q = tl.load(queries, head < HEADS)
    key = tl.load(kv + token * KV_ROW + RANK + i)
    latent = tl.load(kv + token * KV_ROW + r).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPS) * gains
    tl.debug_barrier()  # small tiles are held twice over, and the rotation is in place
    tl.store(queries, _rotate_adjacent(q, cos, sin), head < HEADS)
    row = cache + slot * (RANK + ROPE)
    store_cached(row + r, latent, slot >= 0, HOPPER)
    store_cached(row + RANK + i, _rotate_adjacent(key, cos, sin), slot >= 0, HOPPER)


def rope_and_cache_latent_triton(
    q_rope: Tensor, kv: Tensor, gain: Tensor, eps: float,
    angles: Tensor, positions: Tensor, slots: Tensor, cache: Tensor,
) -> None:  # fmt: skip
    tokens, heads, rope = q_rope.shape
    tensors = (q_rope, kv, gain, angles, positions, slots, as_bytes(cache))
    sizes = (*q_rope.stride()[:2], kv.stride(0), heads, len(gain), rope)
    block = triton.next_power_of_2(heads)
    device.launch(_rope_and_cache_latent, (tokens,), *tensors, eps, *sizes, block)


rope_and_cache = device.dispatch(rope_and_cache_triton, rope_and_cache_reference)
rope_and_cache_latent = device.dispatch(
    rope_and_cache_latent_triton, rope_and_cache_latent_reference
)

"""What MLA does between its projections and its attention.

    q       [tokens, heads, qk_nope_head_dim + rotary_dim]
    kv      [tokens, kv_lora_rank + rotary_dim]
    w_uk    [heads, qk_nope_head_dim, kv_lora_rank]

It rotates the queries in place, and caches each token's normed latent and rotated key, as
`rope_cache` does for GQA. It also absorbs W_UK into the decodes' queries. That needs nothing from
the rest, so in a small step, where the time is the launch's, one launch does both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.attention.rope_cache import load_angles, rotate_reference, write_reference
from finback.kernels.attention.tiling import MAX_FUSED_INPUT_TOKENS
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gemm.per_head import (
    head_block,
    head_layout,
    head_linear_reference,
    head_linear_triton,
)
from finback.kernels.gemm.tiling import choose_per_head_tile
from finback.kernels.norm import rms_norm_reference
from finback.kernels.quant.fp8 import as_bytes, store_cached


def mla_inputs_reference(
    q: Tensor, kv: Tensor, norm_weight: Tensor, eps: float, angles: Tensor, positions: Tensor,
    slots: Tensor, cache: Tensor, w_uk: Tensor, num_decodes: Tensor,
) -> Tensor:  # fmt: skip
    """Returns [tokens, heads, kv_lora_rank], of which the first `num_decodes` rows are set."""
    _, width, rank = w_uk.shape
    q_nope, q_rope = q.tensor_split([width], dim=2)
    q_rope.copy_(rotate_reference(q_rope, angles[positions], interleaved=True))
    latent = rms_norm_reference(kv[:, :rank], norm_weight, eps)
    k_rope = rotate_reference(kv[:, None, rank:], angles[positions], interleaved=True)
    write_reference(cache, slots, torch.cat([latent[:, None], k_rope], -1))
    q_latent = q.new_empty(*q.shape[:2], rank)
    head_linear_reference(q_nope, w_uk.mT, q_latent, num_decodes)
    return q_latent


@triton.jit
def _rotate_interleaved(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x.to(tl.float32), (x.shape[0], x.shape[1] // 2, 2)))
    # Explicit FMAs, so that the kernels for small and large steps round alike.
    return tl.reshape(tl.join(tl.fma(a, cos, -b * sin), tl.fma(b, cos, a * sin)), x.shape)


@triton.jit
def _mla_inputs(q: tl.tensor, kv: tl.tensor, norm_weight: tl.tensor, angles: tl.tensor,
                positions: tl.tensor, slots: tl.tensor, cache: tl.tensor, w_uk: tl.tensor,
                q_latent: tl.tensor, num_decodes: tl.tensor, L: tl.constexpr, EPS: tl.constexpr,
                KV_STRIDE: tl.constexpr, ROPE: tl.constexpr, BLOCK_H: tl.constexpr,
                BLOCKS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
                BLOCK_K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: BLOCKS programs for each head's W_UK, or none, and then one for each token."""
    RANK: tl.constexpr = L.n
    program = tl.program_id(0)
    if BLOCKS and program < BLOCKS * L.heads:
        head_block(q, w_uk, q_latent, num_decodes, L, program % BLOCKS, program // BLOCKS, 0,
                   BLOCK_M, BLOCK_N, BLOCK_K, HOPPER)  # fmt: skip
    else:
        token = (program - BLOCKS * L.heads).to(tl.int64)
        slot = tl.load(slots + token).to(tl.int64)
        cos, sin = load_angles(angles, tl.load(positions + token), ROPE)
        head = tl.arange(0, BLOCK_H)[:, None]
        i = tl.arange(0, ROPE)[None, :]
        r = tl.arange(0, RANK)
        weight = tl.load(norm_weight + r).to(tl.float32)
        pdl_launch_and_wait(HOPPER)
        q_places = q + token * L.x_stride + head * L.x_head_stride + L.k + i
        q_rope = tl.load(q_places, head < L.heads)
        k_rope = tl.load(kv + token * KV_STRIDE + RANK + i)
        latent = tl.load(kv + token * KV_STRIDE + r).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPS) * weight
        tl.debug_barrier()  # small tiles are held twice over, and the rotation is in place
        tl.store(q_places, _rotate_interleaved(q_rope, cos, sin), head < L.heads)
        row = cache + slot * (RANK + ROPE)
        store_cached(row + r, latent, slot >= 0, HOPPER)
        store_cached(row + RANK + i, _rotate_interleaved(k_rope, cos, sin), slot >= 0, HOPPER)


def mla_inputs_triton(
    q: Tensor, kv: Tensor, norm_weight: Tensor, eps: float, angles: Tensor, positions: Tensor,
    slots: Tensor, cache: Tensor, w_uk: Tensor, num_decodes: Tensor,
) -> Tensor:  # fmt: skip
    heads, width, rank = w_uk.shape
    q_latent = q.new_empty(len(q), heads, rank)
    is_fused = len(q) <= MAX_FUSED_INPUT_TOKENS
    tile = choose_per_head_tile(MAX_FUSED_INPUT_TOKENS, width)
    blocks = cdiv(rank, tile.n) if is_fused else 0
    device.launch(
        _mla_inputs, (blocks * heads + len(q),),
        q, kv, norm_weight, angles, positions, slots, as_bytes(cache), w_uk, q_latent, num_decodes,
        L=head_layout(q, w_uk.mT), EPS=eps, KV_STRIDE=kv.stride(0), ROPE=angles.shape[1],
        BLOCK_H=triton.next_power_of_2(heads), BLOCKS=blocks, **tile.options(),
    )  # fmt: skip
    if not is_fused:
        head_linear_triton(q[..., :width], w_uk.mT, q_latent, num_decodes)
    return q_latent


mla_inputs = device.dispatch(mla_inputs_triton, mla_inputs_reference)

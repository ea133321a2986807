"""Absorbed MLA: attend in the latent space, and project the result back.

    q_latent  [tokens, heads, kv_lora_rank], from `mla_inputs`
    q_rope    [tokens, heads, rotary_dim]
    cache     [pages, 1, PAGE, kv_lora_rank + rotary_dim]
    w_uv      [heads, v_head_dim, kv_lora_rank]
    out       [tokens, heads, v_head_dim]

`layers.mla` explains why decodes take this form. `decode` has the attention itself.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.attention.decode import (
    attend_split_kv,
    decode_attention_reference,
    decode_attention_triton,
)
from finback.kernels.attention.plan import AttentionPlan
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents
from finback.kernels.gemm.per_head import head_linear_reference, head_linear_triton

# More and smaller programs would slow the later kernels.
BLOCK_N = tl.constexpr(64)  # rows of a program's weight
BLOCK_P = tl.constexpr(32)  # partial results in one iteration


def mla_decode_reference(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, w_uv: Tensor,
    out: Tensor, plan: AttentionPlan, scale: float,
) -> None:  # fmt: skip
    """Fill the first `plan.num_decodes` rows of `out`."""
    o_latent = torch.empty_like(q_latent)
    decode_attention_reference(q_latent, q_rope, cache, None, o_latent, plan, scale)
    head_linear_reference(o_latent, w_uv, out, plan.num_decodes)


@triton.jit
def _merge_and_project(partials: tl.tensor, partial_lse: tl.tensor, o_latent: tl.tensor,
                       w_uv: tl.tensor, out: tl.tensor, partial_starts: tl.tensor,
                       num_decodes: tl.tensor, W_HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr,
                       N: tl.constexpr, K: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """`merge` and `head_linear` in one launch: each partial result is projected, then weighted."""
    pdl_launch_dependents(HOPPER)
    head = tl.program_id(1)
    token = tl.program_id(2)
    k = tl.arange(0, K)[None, :]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w = tl.load(w_uv + head * W_HEAD_STRIDE + n[:, None] % N * K + k)
    first = tl.load(partial_starts + token)
    live = token < tl.load(num_decodes)
    num_partials = tl.load(partial_starts + token + 1, live, 0) - first
    # A query that was not split has its one result in `o_latent`.
    rows = tl.where(num_partials > 0, partials + first * HEADS * K, o_latent + token * HEADS * K)
    rows += head * K
    pdl_launch_and_wait(HOPPER)

    row_max = -float("inf")
    row_sum = 0.0
    acc = tl.zeros((BLOCK_N,), tl.float32)
    end = tl.where(live, tl.maximum(num_partials, 1), 0)
    for start in tl.range(0, end, BLOCK_P, num_stages=2):
        partial = start + tl.arange(0, BLOCK_P)
        x = tl.load(rows + partial[:, None] * HEADS * K + k, partial[:, None] < end, 0.0)
        lse = tl.load(partial_lse + (first + partial) * HEADS + head, partial < num_partials, 0.0)
        lse = tl.where(partial < end, lse, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(lse))
        weights = tl.exp2(lse - new_max)
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights)
        acc = acc * rescale + tl.sum(tl.dot(w, tl.trans(x)) * weights[None, :], 1)
    tl.store(out + (token * HEADS + head) * N + n, acc / tl.maximum(row_sum, 1.0), live & (n < N))


def mla_decode_triton(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, w_uv: Tensor,
    out: Tensor, plan: AttentionPlan, scale: float,
) -> None:  # fmt: skip
    tokens, heads, v_head_dim = out.shape
    o_latent = torch.empty_like(q_latent)
    if not plan.shape.tiling.fuses_merge(tokens):
        decode_attention_triton(q_latent, q_rope, cache, None, o_latent, plan, scale)
        head_linear_triton(o_latent, w_uv, out, plan.num_decodes)
        return
    partials = attend_split_kv(q_latent, q_rope, cache, None, o_latent, plan, scale)
    device.launch(
        _merge_and_project, (cdiv(v_head_dim, BLOCK_N.value), heads, tokens),
        *partials, o_latent, w_uv, out, plan.decode_splits.starts, plan.num_decodes,
        W_HEAD_STRIDE=w_uv.stride(0), HEADS=heads, N=v_head_dim, K=w_uv.shape[2],
    )  # fmt: skip


mla_decode = device.dispatch(mla_decode_triton, mla_decode_reference)

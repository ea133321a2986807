"""MLA's decode: bring the query to the latent's space, attend there, and bring the result back.

`up` is each head's projection from the latent: its key's rows, then its value's.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.decode import (
    attend_in_parts,
    decode_attention_reference,
    decode_attention_triton,
)
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents
from finback.kernels.gemm.per_head import head_linear_reference, head_linear_triton

# Of tokens times heads. Several programs merge each head's parts, which pays only while SMs idle.
FEW_HEADS = 32
# Of a program's weight, and of one of its rounds. More and smaller programs slow the later kernels.
ROWS, PARTS = map(tl.constexpr, (64, 32))


def latent_decode_reference(
    q: Tensor, q_rope: Tensor, cache: Tensor, up: Tensor, out: Tensor, batch: Batch, scale: float
) -> None:
    """Fill the first `batch.decodes` rows of `out`."""
    q_latent, mixed = q.new_empty(2, *q.shape[:2], up.shape[2])
    head_linear_reference(q, up[:, : q.shape[2]].mT, q_latent, batch.decodes)
    decode_attention_reference(q_latent, q_rope, cache, None, mixed, batch, scale)
    head_linear_reference(mixed, up[:, q.shape[2] :], out, batch.decodes)


@triton.jit
def _merge_up(parts: tl.tensor, part_sums: tl.tensor, mixed: tl.tensor, weight: tl.tensor,
              out: tl.tensor, part_starts: tl.tensor, count: tl.tensor, W_HEAD: tl.constexpr,
              HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, HOPPER: tl.constexpr
              ) -> None:  # fmt: skip
    """`merge` and `head_linear` in one launch: each part is brought back, then weighted."""
    pdl_launch_dependents(HOPPER)
    head, token, k = tl.program_id(1), tl.program_id(2), tl.arange(0, K)[None, :]
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    w = tl.load(weight + head * W_HEAD + n[:, None] % N * K + k)
    first, live = tl.load(part_starts + token), token < tl.load(count)
    size = tl.load(part_starts + token + 1, live, 0) - first
    # A query that was not cut has its one result in `mixed`.
    rows = tl.where(size > 0, parts + first * HEADS * K, mixed + token * HEADS * K) + head * K
    pdl_launch_and_wait(HOPPER)
    top, total, acc = -float("inf"), 0.0, tl.zeros((ROWS,), tl.float32)
    end = tl.where(live, tl.maximum(size, 1), 0)
    for start in tl.range(0, end, PARTS, num_stages=2):
        part = start + tl.arange(0, PARTS)
        x = tl.load(rows + part[:, None] * HEADS * K + k, part[:, None] < end, 0.0)
        sums = tl.load(part_sums + (first + part) * HEADS + head, part < size, 0.0)
        sums = tl.where(part < end, sums, -float("inf"))
        new_top = tl.maximum(top, tl.max(sums))
        weights, fade = tl.exp2(sums - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights)
        acc = acc * fade + tl.sum(tl.dot(w, tl.trans(x)) * weights[None, :], 1)
    tl.store(out + (token * HEADS + head) * N + n, acc / tl.maximum(total, 1.0), live & (n < N))


def latent_decode_triton(
    q: Tensor, q_rope: Tensor, cache: Tensor, up: Tensor, out: Tensor, batch: Batch, scale: float
) -> None:
    (tokens, heads, width), value_up = out.shape, up[:, q.shape[2] :]
    q_latent, mixed = q.new_empty(2, tokens, heads, up.shape[2])
    head_linear_triton(q, up[:, : q.shape[2]].mT, q_latent, batch.decodes)
    if tokens * heads > FEW_HEADS or batch.other_decode:
        decode_attention_triton(q_latent, q_rope, cache, None, mixed, batch, scale)
        head_linear_triton(mixed, value_up, out, batch.decodes)
        return
    parts = attend_in_parts(q_latent, q_rope, cache, None, mixed, batch, scale)
    device.launch(
        _merge_up, (triton.cdiv(width, ROWS.value), heads, tokens), *parts, mixed, value_up, out,
        batch.decode_parts.starts, batch.decodes, up.stride(0), heads, width, up.shape[2],
    )  # fmt: skip


latent_decode = device.dispatch(latent_decode_triton, latent_decode_reference)

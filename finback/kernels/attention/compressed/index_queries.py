"""The indexer's queries: rotated and, if its keys are rounded, rounded as those are.

    q             [rows, heads, width]: only of the tokens that this rank chooses for
    head_weights  [tokens, heads] in float32

Hopper multiplies rounded keys in FP8. A head is then scaled by a power of two, so that E4M3 holds
it exactly, and the scale joins the head's weight. The kernel is bound by memory, or by its launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.attention.compressed.rows import (
    MIN_KEY_AMAX,
    rotate_tail,
    rotate_tail_reference,
    round_key,
    round_key_reference,
    scale_to_fit,
)
from finback.kernels.attention.index_rope_cache import IndexQueries
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.fp8 import MAX_VALUE, as_bytes, store_cached

BLOCK_HEADS = 4


def index_queries_reference(
    q: Tensor, head_weights: Tensor, angles: Tensor, positions: Tensor, tokens: range, rounds: bool,
    turns: bool = True,
) -> IndexQueries:  # fmt: skip
    """`tokens` are those of `q`'s rows. With `turns`, rounding begins with a Hadamard matrix."""
    own = slice(tokens.start, tokens.stop, tokens.step)
    rotated = rotate_tail_reference(q.float(), angles[positions[own]])
    rotated = round_key_reference(rotated, turns) if rounds else rotated
    return IndexQueries(rotated.to(q.dtype), head_weights[own])


@triton.jit
def _index_queries(q: tl.tensor, head_weights: tl.tensor, angles: tl.tensor, positions: tl.tensor,
                   out_q: tl.tensor, out_weights: tl.tensor, FIRST_TOKEN: tl.constexpr,
                   TOKEN_STEP: tl.constexpr, WEIGHTS_STRIDE: tl.constexpr, HEADS: tl.constexpr,
                   WIDTH: tl.constexpr, ROPE: tl.constexpr, ROUNDS: tl.constexpr,
                   TURNS: tl.constexpr, BLOCK_H: tl.constexpr, HOPPER: tl.constexpr
                   ) -> None:  # fmt: skip
    """Grid: rows, then blocks of heads."""
    row = tl.program_id(0).to(tl.int64)
    token = FIRST_TOKEN + row * TOKEN_STEP
    angles += tl.load(positions + token) * ROPE
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    live = head < HEADS
    places = (row * HEADS + head)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    pdl_launch_and_wait(HOPPER)
    query = rotate_tail(tl.load(q + places, live[:, None], 0.0).to(tl.float32), angles, ROPE)
    weights = tl.load(head_weights + token * WEIGHTS_STRIDE + head, live)
    if ROUNDS:
        query = round_key(query, TURNS)
    if out_q.dtype.element_ty == tl.uint8:
        query, scales = scale_to_fit(query, MAX_VALUE, MIN_KEY_AMAX)
        weights *= scales
    store_cached(out_q + places, query, live[:, None], HOPPER)
    tl.store(out_weights + row * HEADS + head, weights, live)


def index_queries_triton(
    q: Tensor, head_weights: Tensor, angles: Tensor, positions: Tensor, tokens: range, rounds: bool,
    turns: bool = True,
) -> IndexQueries:  # fmt: skip
    rows, heads, width = q.shape
    out = IndexQueries.empty(q, in_fp8=rounds and device.card().multiplies_fp8)
    device.launch(
        _index_queries, (rows, cdiv(heads, BLOCK_HEADS)),
        q, head_weights, angles, positions, as_bytes(out.q), out.weights,
        FIRST_TOKEN=tokens.start, TOKEN_STEP=tokens.step, WEIGHTS_STRIDE=head_weights.stride(0),
        HEADS=heads, WIDTH=width, ROPE=angles.shape[1], ROUNDS=rounds, TURNS=turns,
        BLOCK_H=BLOCK_HEADS,
    )  # fmt: skip
    return out


index_queries = device.dispatch(index_queries_triton, index_queries_reference)

"""The experts of a token or two as `vector` products, where tiles would leave SMs idle.

The gated product lets the second start only once the routing is known. So the second reads the
routing before it waits, and loads its rows meanwhile.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents, pdl_wait
from finback.kernels.gemm.gemv import (
    Share,
    hold,
    multiply,
    vector_arguments,
    vector_block,
    vector_options,
)
from finback.kernels.quant.weight import Weight

SHARE = Share(registers=80, runs=4)  # more than a dense product's, as finding an expert takes time

Projections = tuple[Weight, Weight]  # gate and up, then down


@triton.jit
def _routing(ids: tl.tensor, PAIRS: tl.constexpr, BINS: tl.constexpr, GATED: tl.constexpr,
             HOPPER: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Each pair's expert, and how many pairs up to it have theirs here."""
    if GATED:
        pdl_wait(HOPPER)
        pdl_launch_dependents(HOPPER)
    place = tl.arange(0, BINS)
    # Until a program has waited, its L1 may still hold an earlier layer's routing.
    experts = tl.load(ids + place, place < PAIRS, -1, cache_modifier="" if GATED else ".cg")
    return experts, tl.cumsum((experts >= 0).to(tl.int32))


@triton.jit
def _pair_at(experts: tl.tensor, here: tl.tensor, turn: tl.tensor) -> tl.tensor:
    pair = tl.sum((here <= turn).to(tl.int32))
    return pair, tl.sum(tl.where(tl.arange(0, here.numel) == pair, experts, 0))


@triton.jit
def _each_pair(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, w: tl.tensor,
               scales: tl.tensor, gains: tl.tensor, FORM: tl.constexpr, block: tl.tensor,
               PAIRS: tl.constexpr, BINS: tl.constexpr, PER_TOKEN: tl.constexpr, N: tl.constexpr,
               ROWS: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Without `weights`: from tokens to pairs, gated. With: from those to the pairs' outputs."""
    GATED: tl.constexpr = weights is None
    experts, here = _routing(ids, PAIRS, BINS, GATED, HOPPER)
    for turn in tl.range(tl.program_id(1), tl.max(here), tl.num_programs(1), disable_licm=True):
        pair, expert = _pair_at(experts, here, turn)
        source = x + (pair // PER_TOKEN if GATED else pair) * FORM.depth
        factor = 1.0 if GATED else tl.load(weights + pair, cache_modifier=".cg")
        vector_block(source, None, factor, out + pair * N, w, scales, gains, FORM,
                     expert * N * (1 + GATED), block, N, GATED, ROWS, LANES, HOPPER)  # fmt: skip


@triton.jit
def _pairs(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, w: tl.tensor,
           scales: tl.tensor, gains: tl.tensor, FORM: tl.constexpr, PAIRS: tl.constexpr,
           BINS: tl.constexpr, PER_TOKEN: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr,
           LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    _each_pair(x, ids, weights, out, w, scales, gains, FORM, tl.program_id(0), PAIRS, BINS,
               PER_TOKEN, N, ROWS, LANES, HOPPER)  # fmt: skip
    if tl.program_id(0) == 0:
        pdl_launch_and_wait(HOPPER)


def pair_products(
    x: Tensor, bank: Weight, out: Tensor, weights: Tensor | None, ids: Tensor, spread: int
) -> None:
    """Each pair by itself. The grid fits the expected share of them, and takes turns at more."""
    (pairs, width), gated = out.shape, weights is None
    rows, together = width * (1 + gated), triton.cdiv(pairs, spread)
    options = vector_options(bank, rows * together, gated, SHARE)
    device.launch(
        _pairs, (triton.cdiv(rows, options["ROWS"]), together), x, ids, weights, out,
        *vector_arguments(bank), pairs, triton.next_power_of_2(pairs), ids.shape[1], width,
        num_stages=1, **options,
    )  # fmt: skip


@triton.jit
def _token_up(x: tl.tensor, ids: tl.tensor, out: tl.tensor, w: tl.tensor, scales: tl.tensor,
              gains: tl.tensor, FORM: tl.constexpr, shared_w: tl.tensor, shared_scales: tl.tensor,
              shared_gains: tl.tensor, SHARED: tl.constexpr, PAIRS: tl.constexpr,
              BINS: tl.constexpr, N: tl.constexpr, SHARED_N: tl.constexpr, ROWS: tl.constexpr,
              LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """The first programs take the shared MLP, whose rows need not wait for the routing."""
    block = tl.program_id(0) - (2 * SHARED_N + ROWS - 1) // ROWS
    if block >= 0:
        _each_pair(x, ids, None, out, w, scales, gains, FORM, block, PAIRS, BINS, PAIRS, N, ROWS,
                   LANES, HOPPER)  # fmt: skip
    elif tl.program_id(1) == 0:
        vector_block(x, None, 1.0, out + PAIRS * N, shared_w, shared_scales, shared_gains, SHARED,
                     0, tl.program_id(0), SHARED_N, True, ROWS, LANES, HOPPER)  # fmt: skip


@triton.jit
def _token_down(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, w: tl.tensor,
                scales: tl.tensor, gains: tl.tensor, FORM: tl.constexpr, shared_w: tl.tensor,
                shared_scales: tl.tensor, shared_gains: tl.tensor, SHARED: tl.constexpr,
                PAIRS: tl.constexpr, BINS: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr,
                LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program adds up its rows over every expert that is here."""
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, total = tl.minimum(n, N - 1), tl.zeros((ROWS,), tl.float32)
    shared = hold(shared_w, shared_scales, shared_gains, rows, SHARED, False, LANES)
    experts, here = _routing(ids, PAIRS, BINS, False, HOPPER)
    for turn in tl.range(tl.max(here), disable_licm=True):
        pair, expert = _pair_at(experts, here, turn)
        factor = tl.load(weights + pair, cache_modifier=".cg")
        held = hold(w, scales, gains, expert * N + rows, FORM, False, LANES)
        total += factor * multiply(x + pair * FORM.depth, held, FORM, False, LANES, HOPPER)
    total += multiply(x + PAIRS * FORM.depth, shared, SHARED, False, LANES, HOPPER)
    tl.store(out + n, total, n < N)


def token_experts_triton(
    x: Tensor, routed: Projections, shared: Projections, ids: Tensor, weights: Tensor, spread: int
) -> Tensor:
    (gate_up, down), (shared_gate_up, shared_down) = routed, shared
    pairs, width, inners = ids.numel(), x.shape[1], (down.depth, shared_down.depth)
    hidden, out = x.new_empty(pairs * down.depth + shared_down.depth), x.new_empty(1, width)
    sizes, together = (pairs, triton.next_power_of_2(pairs)), triton.cdiv(pairs, spread)
    options = vector_options(gate_up, 2 * down.depth * together, True, SHARE)
    blocks = sum(triton.cdiv(2 * inner, options["ROWS"]) for inner in inners)
    device.launch(
        _token_up, (blocks, together), x, ids, hidden, *vector_arguments(gate_up),
        *vector_arguments(shared_gate_up), *sizes, *inners, num_stages=1, **options,
    )  # fmt: skip
    options = vector_options(down, width, False, SHARE)
    device.launch(
        _token_down, (triton.cdiv(width, options["ROWS"]),), hidden, ids, weights, out,
        *vector_arguments(down), *vector_arguments(shared_down), *sizes, width,
        num_stages=1, **options,
    )  # fmt: skip
    return out

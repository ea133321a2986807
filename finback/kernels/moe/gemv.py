"""The experts of a token or two as GEMVs, where a grouped GEMM's tiles would leave SMs idle.

The time is that of reading the chosen experts. The gated projection lets the down projection start
only once the routing is known. So that one reads the routing before it waits, and loads its rows
meanwhile. `experts` gives the shapes.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.config.mlp import ClampedSwiGLU
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait, pdl_launch_dependents, pdl_wait
from finback.kernels.gemm.gemv import dot_rows, gemv_arguments, gemv_block, load_rows
from finback.kernels.gemm.linear import Projections
from finback.kernels.gemm.tiling import choose_gemv_tile
from finback.kernels.moe.tiling import GEMV_SHARE
from finback.kernels.quant.weight import Weight


@triton.jit
def _load_routing(ids: tl.tensor, PAIRS: tl.constexpr, BLOCK_P: tl.constexpr, HOPPER: tl.constexpr,
                  GATED: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Each pair's expert, and how many of the pairs up to it have a local one."""
    if GATED:
        pdl_wait(HOPPER)
        pdl_launch_dependents(HOPPER)
    pair = tl.arange(0, BLOCK_P)
    # Until a program has waited, its L1 may still hold an earlier layer's routing.
    experts = tl.load(ids + pair, pair < PAIRS, -1, cache_modifier="" if GATED else ".cg")
    return experts, tl.cumsum((experts >= 0).to(tl.int32))


@triton.jit
def _local_pair(experts: tl.tensor, num_local: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The pair that is number `index` among the local ones, and its expert."""
    pair = tl.sum((num_local <= index).to(tl.int32))
    return pair, tl.sum(tl.where(tl.arange(0, num_local.numel) == pair, experts, 0))


@triton.jit
def _pairs_block(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor,
                 w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
                 block: tl.tensor, PAIRS: tl.constexpr, BLOCK_P: tl.constexpr,
                 PAIRS_PER_TOKEN: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr,
                 LANES: tl.constexpr, HOPPER: tl.constexpr, bias: tl.tensor = None,
                 CLAMPED: tl.constexpr = None) -> None:  # fmt: skip
    """Without `weights`: from tokens to pairs, gated. With: from those to the pairs' outputs."""
    GATED: tl.constexpr = weights is None
    EXPERT_ROWS: tl.constexpr = 2 * N if GATED else N
    experts, num_local = _load_routing(ids, PAIRS, BLOCK_P, HOPPER, GATED)
    for i in tl.range(tl.program_id(1), tl.max(num_local), tl.num_programs(1), disable_licm=True):
        pair, expert = _local_pair(experts, num_local, i)
        source = x + (pair // PAIRS_PER_TOKEN if GATED else pair) * W.k
        weight = 1.0 if GATED else tl.load(weights + pair, cache_modifier=".cg")
        gemv_block(source, out + pair * N, w, scales, channel_scales, W, block, N, GATED, ROWS,
                   LANES, HOPPER, first_row=expert * EXPERT_ROWS, factor=weight, bias=bias,
                   CLAMPED=CLAMPED)  # fmt: skip


@triton.jit
def _pair_gemv(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor,
               w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
               bias: tl.tensor, CLAMPED: tl.constexpr, PAIRS: tl.constexpr, BLOCK_P: tl.constexpr,
               PAIRS_PER_TOKEN: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr,
               LANES: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: blocks of weight rows, then programs that take the local pairs in turn."""
    _pairs_block(x, ids, weights, out, w, scales, channel_scales, W, tl.program_id(0), PAIRS,
                 BLOCK_P, PAIRS_PER_TOKEN, N, ROWS, LANES, HOPPER, bias, CLAMPED)  # fmt: skip
    if tl.program_id(0) == 0:
        pdl_launch_and_wait(HOPPER)


def pair_gemv(
    x: Tensor, bank: Weight, out: Tensor, weights: Tensor | None, ids: Tensor, ep_size: int,
    bias: Tensor | None, clamped: ClampedSwiGLU | None,
) -> None:  # fmt: skip
    """One projection, of each pair by itself. The grid fits the expected share of the pairs."""
    pairs, width = out.shape
    gated = weights is None
    expert_rows = 2 * width if gated else width
    expected_pairs = cdiv(pairs, ep_size)
    tile = choose_gemv_tile(bank, expert_rows * expected_pairs, gated, GEMV_SHARE)
    device.launch(
        _pair_gemv, (cdiv(expert_rows, tile.rows), expected_pairs),
        x, ids, weights, out, *gemv_arguments(bank), bias, CLAMPED=clamped,
        PAIRS=pairs, BLOCK_P=triton.next_power_of_2(pairs), PAIRS_PER_TOKEN=ids.shape[1], N=width,
        num_stages=1, **tile.options(),
    )  # fmt: skip


@triton.jit
def _token_up(x: tl.tensor, ids: tl.tensor, out: tl.tensor,
              w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
              shared_w: tl.tensor, shared_scales: tl.tensor, shared_channel_scales: tl.tensor,
              SHARED_W: tl.constexpr, PAIRS: tl.constexpr, BLOCK_P: tl.constexpr,
              N: tl.constexpr, SHARED_N: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
              HOPPER: tl.constexpr) -> None:  # fmt: skip
    """The first programs take the shared MLP, whose rows need not wait for the routing."""
    SHARED_BLOCKS: tl.constexpr = (2 * SHARED_N + ROWS - 1) // ROWS
    block = tl.program_id(0) - SHARED_BLOCKS
    if block >= 0:
        _pairs_block(
            x, ids, None, out, w, scales, channel_scales, W, block, PAIRS, BLOCK_P,
            PAIRS_PER_TOKEN=PAIRS, N=N, ROWS=ROWS, LANES=LANES, HOPPER=HOPPER,
        )  # fmt: skip
    elif tl.program_id(1) == 0:
        gemv_block(
            x, out + PAIRS * N, shared_w, shared_scales, shared_channel_scales, SHARED_W,
            tl.program_id(0), N=SHARED_N, GATED=True, ROWS=ROWS, LANES=LANES, HOPPER=HOPPER,
        )  # fmt: skip


@triton.jit
def _token_down(x: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor,
                w: tl.tensor, scales: tl.tensor, channel_scales: tl.tensor, W: tl.constexpr,
                shared_w: tl.tensor, shared_scales: tl.tensor, shared_channel_scales: tl.tensor,
                SHARED_W: tl.constexpr, PAIRS: tl.constexpr, BLOCK_P: tl.constexpr,
                N: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, HOPPER: tl.constexpr
                ) -> None:  # fmt: skip
    """A program adds up its rows over every local expert, and then the shared MLP."""
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(n, N - 1)
    total = tl.zeros((ROWS,), tl.float32)
    shared = load_rows(shared_w, shared_scales, shared_channel_scales, SHARED_W, rows, LANES)
    experts, num_local = _load_routing(ids, PAIRS, BLOCK_P, HOPPER, GATED=False)
    for i in tl.range(tl.max(num_local), disable_licm=True):
        pair, expert = _local_pair(experts, num_local, i)
        weight = tl.load(weights + pair, cache_modifier=".cg")
        loaded = load_rows(w, scales, channel_scales, W, expert * N + rows, LANES)
        total += weight * dot_rows(x + pair * W.k, loaded, W, LANES, HOPPER)
    total += dot_rows(x + PAIRS * W.k, shared, SHARED_W, LANES, HOPPER)
    tl.store(out + n, total, n < N)


def token_experts_triton(
    x: Tensor, routed: Projections, shared: Projections, ids: Tensor, weights: Tensor, ep_size: int
) -> Tensor:
    """One token's experts, its shared MLP and their sum, in two launches."""
    gate_up, down = routed
    shared_gate_up, shared_down = shared
    pairs = ids.numel()
    block_pairs = triton.next_power_of_2(pairs)
    expected_pairs = cdiv(pairs, ep_size)

    hidden = x.new_empty(pairs * down.k + shared_down.k)  # the pairs', then the shared MLP's
    tile = choose_gemv_tile(gate_up, 2 * down.k * expected_pairs, gated=True, share=GEMV_SHARE)
    blocks = cdiv(2 * shared_down.k, tile.rows) + cdiv(2 * down.k, tile.rows)
    device.launch(
        _token_up, (blocks, expected_pairs),
        x, ids, hidden, *gemv_arguments(gate_up), *gemv_arguments(shared_gate_up),
        PAIRS=pairs, BLOCK_P=block_pairs, N=down.k, SHARED_N=shared_down.k,
        num_stages=1, **tile.options(),
    )  # fmt: skip

    width = x.shape[1]
    out = x.new_empty(1, width)
    tile = choose_gemv_tile(down, width, gated=False, share=GEMV_SHARE)
    device.launch(
        _token_down, (cdiv(width, tile.rows),),
        hidden, ids, weights, out, *gemv_arguments(down), *gemv_arguments(shared_down),
        PAIRS=pairs, BLOCK_P=block_pairs, N=width, num_stages=1, **tile.options(),
    )  # fmt: skip
    return out

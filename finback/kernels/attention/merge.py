"""The second half of split-KV attention: a query's partial results become one.

Each piece of a context gives a normalised result and its log-sum-exp (lse), in base 2. The whole
result is their mean, weighted by exp2(lse). There is little to read, so the time is the launch's.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.attention.partials import Partials
from finback.kernels.attention.plan import SplitKV
from finback.kernels.attention.tiling import choose_merge_tile
from finback.kernels.device import pdl_launch_and_wait


@triton.jit(do_not_specialize=["heads"])
def _merge(partials: tl.tensor, partial_lse: tl.tensor, out: tl.tensor,
           partial_starts: tl.tensor, queries: tl.tensor, num_queries: tl.tensor, heads: tl.tensor,
           OUT_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
           BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, THREAD_COLUMNS: tl.constexpr,
           UNROLL: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes BLOCK of a query's heads * WIDTH columns."""
    THREADS: tl.constexpr = BLOCK // THREAD_COLUMNS
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = column < heads * WIDTH
    count = tl.load(num_queries)
    thread_column = tl.program_id(0) * BLOCK + THREAD_COLUMNS * tl.arange(0, THREADS)
    head = tl.minimum(thread_column // WIDTH, heads - 1)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        query = tl.load(queries + index)
        first = tl.load(partial_starts + query)
        end = tl.load(partial_starts + query + 1)
        pdl_launch_and_wait(HOPPER)
        row_max = tl.full(head.shape, -float("inf"), tl.float32)
        row_sum = tl.zeros(head.shape, tl.float32)
        acc = tl.zeros((THREADS, THREAD_COLUMNS), tl.float32)
        for start in range(first, end, UNROLL * BLOCK_P):
            lses = ()  # type: tuple
            xs = ()  # type: tuple
            for i in tl.static_range(UNROLL):
                partial = start + i * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
                live = partial < end
                lses += (tl.load(partial_lse + partial * heads + head, live, -float("inf")),)
                xs += (tl.load(partials + partial * heads * WIDTH + column, live & inside, 0.0),)
            for i in tl.static_range(UNROLL):
                new_max = tl.maximum(row_max, tl.max(lses[i], 0))
                weights = tl.exp2(lses[i] - new_max)
                rescale = tl.exp2(row_max - new_max)
                row_max = new_max
                x = tl.reshape(xs[i], (BLOCK_P, THREADS, THREAD_COLUMNS))
                # Explicit FMAs, so that the rounding does not depend on UNROLL.
                row_sum = tl.fma(row_sum, rescale, tl.sum(weights, 0))
                acc = tl.fma(acc, rescale[:, None], tl.sum(x * weights[:, :, None], 0))
        result = tl.reshape(acc / row_sum[:, None], (BLOCK,))
        tl.store(out + query.to(tl.int64) * OUT_STRIDE + column, result, inside)
    if tl.program_id(1) == 0:
        pdl_launch_and_wait(HOPPER)


def merge_partials(partials: Partials, out: Tensor, splits: SplitKV) -> None:
    """Fill the rows of `out`, [tokens, heads, width], whose queries were split."""
    tokens, heads, width = out.shape
    tile = choose_merge_tile(tokens)
    blocks = cdiv(heads * width, tile.columns)
    grid = (blocks, min(tokens, cdiv(16 * device.card().sms, blocks)))
    device.launch(
        _merge, grid, *partials, out, *splits, heads,
        OUT_STRIDE=out.stride(0), WIDTH=width, BLOCK_P=tile.partials, BLOCK=tile.columns,
        THREAD_COLUMNS=tile.thread_columns, UNROLL=tile.unroll, num_warps=tile.warps, num_stages=1,
        maxnreg=255 if tile.unroll > 8 else None,  # or ptxas would serialise the loads
    )  # fmt: skip

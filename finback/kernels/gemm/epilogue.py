"""What follows a GEMM's mainloop: the split-K reduction, the bias, the activation and the store.

A gated GEMM has 2 N weight rows, the gate's and then the up projection's, and N outputs.
"""

import triton
import triton.language as tl

from finback.kernels.activation import gated_activation


@triton.jit
def weight_rows(n: tl.tensor, N: tl.constexpr, GATED: tl.constexpr = False) -> tl.tensor:
    """The weight rows behind a tile's columns. Gate and up rows alternate, for `epilogue`."""
    return tl.minimum(n // 2, N - 1) + n % 2 * N if GATED else tl.minimum(n, N - 1)


@triton.jit
def load_bias(bias: tl.tensor, block: tl.tensor, N: tl.constexpr, GATED: tl.constexpr,
              BLOCK_N: tl.constexpr) -> tl.tensor:  # fmt: skip
    """For a block of a tile's columns."""
    n = weight_rows(block * BLOCK_N + tl.arange(0, BLOCK_N), N, GATED)
    return tl.load(bias + n)


@triton.jit
def split_k_reduce(acc: tl.tensor, live: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
                   tile: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr
                   ) -> tl.tensor:  # fmt: skip
    """The last of a tile's programs gets their sum, in a fixed order. The rest get no live row."""
    if SPLITS > 1:
        m = tl.arange(0, acc.shape[0])[:, None]
        n = tl.arange(0, acc.shape[1])[None, :]
        places = partials + tile * SPLITS * acc.numel + m * acc.shape[1] + n
        tl.store(places + split * acc.numel, acc, live[:, None])
        tl.debug_barrier()
        is_last = tl.atomic_add(arrivals + tile, 1) == SPLITS - 1
        tl.store(arrivals + tile, 0, is_last)
        live &= is_last
        acc = tl.zeros(acc.shape, tl.float32)
        for each in tl.static_range(SPLITS):
            acc += tl.load(places + each * acc.numel, live[:, None], 0.0, cache_modifier=".cg")
    return acc, live


@triton.jit
def epilogue(out_rows: tl.tensor, live: tl.tensor, acc: tl.tensor, block: tl.tensor,
             N: tl.constexpr, GATED: tl.constexpr = False, KEEP_IN_L2: tl.constexpr = False,
             CLAMPED: tl.constexpr = None) -> None:  # fmt: skip
    """Store a block of outputs. Without KEEP_IN_L2, the weights that stream by push them out."""
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        acc = gated_activation(gate, up, CLAMPED)
    n = block * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    POLICY: tl.constexpr = "evict_last" if KEEP_IN_L2 else ""
    tl.store(out_rows[:, None] + n, acc, live[:, None] & (n < N), eviction_policy=POLICY)

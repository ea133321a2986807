"""What follows a GEMM's mainloop."""

import triton
import triton.language as tl


@triton.jit
def weight_rows(n: tl.tensor, N: tl.constexpr, GATED: tl.constexpr = False) -> tl.tensor:
    """The weight rows behind a tile's columns. Gate and up rows alternate, for `epilogue`."""
    return tl.minimum(n // 2, N - 1) + n % 2 * N if GATED else tl.minimum(n, N - 1)


@triton.jit
def split_k_reduce(acc: tl.tensor, live: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
                tile: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The last of a tile's programs gets their sum, in a fixed order. The rest get no live row."""
    if SPLITS > 1:
        m, n = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
        places = partials + tile * SPLITS * acc.numel + m * acc.shape[1] + n
        tl.store(places + split * acc.numel, acc, live[:, None])
        tl.debug_barrier()
        last = tl.atomic_add(arrivals + tile, 1) == SPLITS - 1
        tl.store(arrivals + tile, 0, last)
        live &= last
        acc = tl.zeros(acc.shape, tl.float32)
        for each in tl.static_range(SPLITS):
            acc += tl.load(places + each * acc.numel, live[:, None], 0.0, cache_modifier=".cg")
    return acc, live


@triton.jit
def epilogue(out_rows: tl.tensor, live: tl.tensor, acc: tl.tensor, block: tl.tensor,
           N: tl.constexpr, GATED: tl.constexpr = False, KEEP: tl.constexpr = False
           ) -> None:  # fmt: skip
    """Store a block of outputs: silu(gate) * up if they are gated.

    KEEP asks L2 to hold them, where the weights that stream through would push them out.
    """
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        acc = gate * tl.sigmoid(gate) * up
    n = block * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    POLICY: tl.constexpr = "evict_last" if KEEP else ""
    tl.store(out_rows[:, None] + n, acc, live[:, None] & (n < N), eviction_policy=POLICY)

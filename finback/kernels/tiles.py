"""The tile of a matrix product, shared by the dense, expert and latent-expansion kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from finback.kernels import device


class Tile(NamedTuple):
    m: int  # tokens
    n: int  # weight rows
    k: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        """Launch options, with as many of the stages as the card's shared memory holds."""
        stage_bytes = 2 * (self.m + self.n) * self.k
        stages = min(self.stages, device.card().shared_bytes // stage_bytes)
        sizes = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return sizes | {"num_warps": self.warps, "num_stages": stages}


@triton.jit
def weight_rows(block: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, GATED: tl.constexpr
                ) -> tl.tensor:  # fmt: skip
    """The weight rows behind a block of outputs. Gate and up rows alternate, for `finish`."""
    n = block * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:
        return tl.minimum(n // 2, N - 1) + n % 2 * N
    else:
        return tl.minimum(n, N - 1)


@triton.jit
def product(x_rows: tl.tensor, live: tl.tensor, w_rows: tl.tensor, K: tl.constexpr,
            W_STEP: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:  # fmt: skip
    """x @ w.T in float32, from pointers to the starts of their rows."""
    # Hopper's matrix instruction is 64 rows tall, so few tokens go on its short side.
    SWAP: tl.constexpr = x_rows.shape[0] < 64 and x_rows.shape[0] < w_rows.shape[0]
    k = tl.arange(0, BLOCK_K)[None, :]
    xs, ws = x_rows[:, None] + k, w_rows[:, None] + k * W_STEP
    acc = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    if SWAP:
        acc = tl.trans(acc)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            x, w = tl.load(xs, live[:, None], 0.0), tl.load(ws)
        else:
            inside = k < K - start
            x, w = tl.load(xs, live[:, None] & inside, 0.0), tl.load(ws, inside, 0.0)
        acc = tl.dot(w, tl.trans(x), acc) if SWAP else tl.dot(x, tl.trans(w), acc)
        xs += BLOCK_K
        ws += BLOCK_K * W_STEP
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def finish(out_rows: tl.tensor, live: tl.tensor, acc: tl.tensor, block: tl.tensor,
           N: tl.constexpr, GATED: tl.constexpr) -> None:  # fmt: skip
    """Store a block of outputs: silu(gate) * up if they are gated."""
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        acc = gate * tl.sigmoid(gate) * up
    n = block * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    tl.store(out_rows[:, None] + n, acc, live[:, None] & (n < N))

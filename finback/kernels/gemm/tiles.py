"""The tile of a matrix product, shared by the dense, expert and latent-expansion kernels."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import INTERPRETED
from finback.kernels.quant.fp8 import act_quant_group, from_fp8
from finback.kernels.quant.weight import RUN, Weight


class Tile(NamedTuple):
    m: int  # tokens
    n: int  # weight rows
    k: int
    warps: int
    stages: int
    splits: int = 1  # programs that share its depth
    repeat: int = 1  # tiles side by side that one program takes
    tail: int = 0  # the height that it shrinks to if no more tokens are left
    ahead: int = 0  # the rounds by which `_read_ahead` leads
    registers: int | None = None  # the most that a thread may use

    def options(self, weight: Weight | None = None) -> dict[str, int | None]:
        """Launch options, with as many of the stages as the card's shared memory holds."""
        x_bytes, w_bytes = 2.0, 2.0
        if weight:
            x_bytes = 1 if act_quant_group(weight) else 2
            w_bytes = sum(each.nbytes for each in weight.tensors) / (weight.rows * weight.depth)
        room, depth = device.card().shared_bytes, self.k
        if weight and self.repeat > 1:  # a stage is a whole tile, and the output passes beside it
            room, depth = room - 2 * self.m * self.n, weight.depth
            if act_quant_group(weight):  # x is held throughout, and only its scales are staged
                room, x_bytes = room - self.m * depth, 4 / RUN
        stage_bytes = int((self.m * x_bytes + self.n * w_bytes) * depth)
        stages = min(self.stages, room // stage_bytes)
        sizes = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        if weight:  # named in the loop, they also cover the loads of scales
            sizes["STAGES"] = stages
        return {**sizes, "num_warps": self.warps, "num_stages": stages, "maxnreg": self.registers}

    def split(self, tiles: int, depth: int, per_sm: int = 1) -> "Tile":
        """Cut the depth so that `tiles` of these give each SM about `per_sm` programs."""
        most = min(per_sm * device.card().sms // tiles, depth // (2 * self.k), 8)
        even = (n for n in range(2, most + 1) if depth % (n * self.k) == 0)
        return self._replace(splits=max(even, default=1))

    def meeting(self, tiles: int, like: Tensor) -> tuple[Tensor | None, Tensor | None, int]:
        """The arguments of `join_splits`."""
        if self.splits == 1:
            return None, None, 1
        partials = like.new_empty(tiles, self.splits, self.m, self.n, dtype=torch.float32)
        return partials, _arrivals(like.device), self.splits


@cache
def _arrivals(where: torch.device) -> Tensor:
    """A counter for each tile. Every launch leaves them at zero."""
    return torch.zeros(2**14, dtype=torch.int32, device=where)


@triton.jit
def weight_rows(n: tl.tensor, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight rows behind a tile's columns. Gate and up rows alternate, for `finish`."""
    return tl.minimum(n // 2, N - 1) + n % 2 * N if GATED else tl.minimum(n, N - 1)


@triton.jit
def wait_wgmma(acc: tl.tensor) -> tl.tensor:
    """End a loop's round only when its product has. One whose left operand is in registers must.

    Triton 3.6 lets the next round overwrite them: github.com/triton-lang/triton/issues/9433.
    """
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def _read_ahead(w_rows: tl.tensor, start: tl.tensor, K: tl.constexpr, ROUND: tl.constexpr) -> None:
    """Fetch two rounds of each row together: memory is slower for 128 bytes of a row than for 256.

    `start` must be the round that is about to be loaded. Any later one costs more than it gains.
    """
    tl.static_assert(ROUND * w_rows.dtype.element_ty.primitive_bitwidth == 128 * 8)
    wanted = (start % (2 * ROUND) == 0) & (start + 2 * ROUND <= K)
    tl.inline_asm_elementwise(
        """{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; mov.u32 $0, 0;
        @wanted prefetch.global.L2 [$1]; @wanted prefetch.global.L2 [$1 + 128]; }""",
        "=r,l,r", [w_rows + start, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def product(x_rows: tl.tensor, live: tl.tensor, w_rows: tl.tensor, K: tl.constexpr,
            W_STEP: tl.constexpr, BLOCK_K: tl.constexpr, HOPPER: tl.constexpr = False,
            UNROLL: tl.constexpr = 1, AHEAD: tl.constexpr = 0) -> tl.tensor:  # fmt: skip
    """x @ w.T in float32, from pointers to the starts of their rows. `x` may be FP8 bytes."""
    # Hopper's matrix instruction is 64 rows tall, so few tokens go on its short side.
    SWAP: tl.constexpr = x_rows.shape[0] < 64 and x_rows.shape[0] < w_rows.shape[0]
    k = tl.arange(0, BLOCK_K)[None, :]
    xs, ws = x_rows[:, None] + k, w_rows[:, None] + k * W_STEP
    acc = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    if SWAP:
        acc = tl.trans(acc)
    for start in tl.range(0, K, BLOCK_K, loop_unroll_factor=UNROLL):
        if K % BLOCK_K == 0:
            x, w = tl.load(xs, live[:, None], 0.0), tl.load(ws)
        else:
            inside = k < K - start
            x, w = tl.load(xs, live[:, None] & inside, 0.0), tl.load(ws, inside, 0.0)
        if AHEAD:
            _read_ahead(w_rows, start + AHEAD * BLOCK_K, K, BLOCK_K)
        x = from_fp8(x, w.dtype, HOPPER)
        acc = tl.dot(w, tl.trans(x), acc) if SWAP else tl.dot(x, tl.trans(w), acc)
        if xs.dtype.element_ty == tl.uint8:
            acc = wait_wgmma(acc)
        xs += BLOCK_K
        ws += BLOCK_K * W_STEP
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def join_splits(acc: tl.tensor, live: tl.tensor, partials: tl.tensor, arrivals: tl.tensor,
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
def finish(out_rows: tl.tensor, live: tl.tensor, acc: tl.tensor, block: tl.tensor,
           N: tl.constexpr, GATED: tl.constexpr, KEEP: tl.constexpr = False) -> None:  # fmt: skip
    """Store a block of outputs: silu(gate) * up if they are gated.

    KEEP asks L2 to hold them, where the weights that stream through would push them out.
    """
    if GATED:
        gate, up = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
        acc = gate * tl.sigmoid(gate) * up
    n = block * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    POLICY: tl.constexpr = "evict_last" if KEEP else ""
    tl.store(out_rows[:, None] + n, acc, live[:, None] & (n < N), eviction_policy=POLICY)

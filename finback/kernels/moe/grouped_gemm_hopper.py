"""The grouped product on Hopper for 16-bit experts with hundreds of pairs each, in Gluon.

Arithmetic binds, and a program for each tile would leave the tensor cores idle while it starts
and stores. So each SM runs one program, and they take turns at the tiles of 128 pairs by 256 weight
rows. One warpgroup only fetches, and runs ahead from a tile into the next. Two more each multiply
64 of the pairs. A tile's weight rows are two halves: the gate's and up's, or else neighbours.

With FP8 blocks it gains nothing over `grouped`, so only 16-bit weights come here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.gluon_compat import barrier, load_box, load_rows
from finback.kernels.quant.weight import Kind, Weight

LEAST_PAIRS = 384  # for each expert. A layer took 4% longer at 250, and 8% less at 1,000
PAIRS, HALF, DEPTH, STAGES = map(gl.constexpr, (64, 128, 64, 4))
FETCHER = gl.constexpr(2)  # the warpgroups that multiply are 0 and 1
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
STORE = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)


@dataclass(frozen=True)
class Shape:
    experts: int
    per_token: int
    width: int  # of the output
    depth: int
    rounds: int  # for each tile
    gated: bool


class Operands(NamedTuple):
    """As for the kernel in `grouped`."""

    x: gl.tensor
    w: gl.tensor
    out: gl.tensor
    weights: gl.tensor
    lists: gl.tensor
    counts: gl.tensor
    tokens: gl.tensor


class Ring(NamedTuple):
    """Shared memory for the rounds in flight, and each one's two barriers."""

    x: gl.tensor
    w: gl.tensor
    full: gl.tensor
    free: gl.tensor


class Tile(NamedTuple):
    pairs: gl.tensor  # where its own begin in the lists
    place: gl.tensor  # of its first pair among all
    left: gl.tensor  # pairs from there to its expert's last
    column: gl.tensor  # its first in the output
    row: gl.tensor  # its first in the weight
    begun: gl.tensor  # the program's rounds before it


@gluon.jit
def _fetch(tile: gl.tensor, ring: gl.tensor, given: gl.tensor, S: gl.constexpr) -> None:
    m = gl.arange(0, 2 * PAIRS, gl.SliceLayout(1, COPY))
    k = gl.arange(0, DEPTH, gl.SliceLayout(0, COPY))[None, :]
    source = gl.load(tile.pairs + m, m < tile.left, 0) // S.per_token if S.gated else tile.place + m
    xs = given.x + source.to(gl.int64)[:, None] * S.depth + k
    for number in range(S.rounds):
        start, turn, live = number * DEPTH, tile.begun + number, (m < tile.left)[:, None]
        if gl.constexpr(S.depth) % DEPTH:
            live &= k < S.depth - start
        full, halves = ring.full.index(turn % STAGES), ring.w.index(turn % STAGES)
        mbarrier.wait(ring.free.index(turn % STAGES), turn // STAGES & 1 ^ 1)
        load_rows(ring.x.index(turn % STAGES), xs + start, live)
        async_copy.mbarrier_arrive(full)
        barrier()  # every thread's copies must count before the one arrival that follows
        mbarrier.expect(full, 2 * given.w.block_type.nbytes)
        second = tile.row + (S.width if S.gated else HALF)
        load_box(given.w, [tile.row, start], full, halves.slice(0, HALF))
        load_box(given.w, [second, start], full, halves.slice(HALF, HALF))


@gluon.jit
def _halves(tile: gl.tensor, ring: gl.tensor, PART: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    acc = gl.zeros([PAIRS, 2 * HALF], gl.float32, SUMS)
    for turn in range(tile.begun, tile.begun + S.rounds):
        mbarrier.wait(ring.full.index(turn % STAGES), turn // STAGES & 1)
        x, w = ring.x.index(turn % STAGES).slice(PART * PAIRS, PAIRS), ring.w.index(turn % STAGES)
        acc = warpgroup_mma(x, w.permute((1, 0)), acc, is_async=True)
        acc = warpgroup_mma_wait(1, deps=[acc])  # for the round before this one
        mbarrier.arrive(ring.free.index((turn + STAGES - 1) % STAGES), pred=turn > tile.begun)
    acc = warpgroup_mma_wait(0, deps=[acc])
    mbarrier.arrive(ring.free.index((tile.begun + S.rounds - 1) % STAGES))
    return gl.split(gl.permute(gl.reshape(acc, (PAIRS, 2, HALF)), (0, 2, 1)))


@gluon.jit
def _store(out: gl.tensor, target: gl.tensor, column: gl.tensor, y: gl.tensor, S: gl.constexpr
           ) -> None:  # fmt: skip
    """Rows whose `target` is negative are left out."""
    target = gl.convert_layout(target, gl.SliceLayout(1, STORE)).to(gl.int64)[:, None]
    n = column + gl.arange(0, HALF, gl.SliceLayout(0, STORE))[None, :]
    y = gl.convert_layout(y.to(out.dtype.element_ty), STORE)
    gl.store(out + target * S.width + n, y, (target >= 0) & (n < S.width))


@gluon.jit
def _multiply(tile: gl.tensor, ring: gl.tensor, given: gl.tensor, PART: gl.constexpr,
              S: gl.constexpr) -> None:  # fmt: skip
    m = PART * PAIRS + gl.arange(0, PAIRS, gl.SliceLayout(1, SUMS))
    if S.gated:
        gate, up = _halves(tile, ring, PART, S)
        places = gl.where(m < tile.left, tile.place + m, -1)
        _store(given.out, places, tile.column, gate * up / (1 + gl.exp(-gate)), S)
    else:
        pair = gl.load(tile.pairs + m, m < tile.left, -1)
        weight = gl.load(given.weights + pair, m < tile.left, 0.0)
        halves = _halves(tile, ring, PART, S)
        weight = gl.convert_layout(weight, gl.SliceLayout(1, halves[0].type.layout))[:, None]
        for half in gl.static_range(2):
            _store(given.out, pair, tile.column + half * HALF, halves[half] * weight, S)


@gluon.jit
def _work(ring: gl.tensor, given: gl.tensor, PART: gl.constexpr, S: gl.constexpr) -> None:
    """One warpgroup's part in each of the program's tiles."""
    WIDTH: gl.constexpr = HALF if S.gated else 2 * HALF
    BLOCKS: gl.constexpr = (WIDTH - 1 + S.width) // WIDTH
    number, place, begun = gl.program_id(0), 0, 0
    for expert in range(S.experts):
        size = gl.load(given.counts + expert)
        tiles = gl.cdiv(size, 2 * PAIRS) * BLOCKS
        while number < tiles:
            first, column = number // BLOCKS * 2 * PAIRS, number % BLOCKS * WIDTH
            pairs = given.lists + expert * given.tokens + first
            row = expert * S.width * (1 + S.gated) + column
            tile = Tile(pairs, place + first, size - first, column, row, begun)
            if PART == FETCHER:
                _fetch(tile, ring, given, S)
            elif tile.left > PART * PAIRS:
                _multiply(tile, ring, given, PART, S)
            else:
                for turn in range(begun, begun + S.rounds):
                    mbarrier.wait(ring.full.index(turn % STAGES), turn // STAGES & 1)
                    mbarrier.arrive(ring.free.index(turn % STAGES))
            number, begun = number + gl.num_programs(0), begun + S.rounds
        number, place = number - tiles, place + size


@gluon.jit(do_not_specialize=["tokens"])
def _busy(x: gl.tensor, w: gl.tensor, out: gl.tensor, weights: gl.tensor, lists: gl.tensor,
          counts: gl.tensor, tokens: gl.tensor, S: gl.constexpr, HOPPER: gl.constexpr
          ) -> None:  # fmt: skip
    ring = Ring(
        gl.allocate_shared_memory(w.dtype, [STAGES, 2 * PAIRS, DEPTH], w.layout),
        gl.allocate_shared_memory(w.dtype, [STAGES, 2 * HALF, DEPTH], w.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.free.index(stage), count=2)
    fence_async_shared()
    pdl_launch_and_wait(HOPPER)
    given = Operands(x, w, out, weights, lists, counts, tokens)
    gl.warp_specialize(
        [(_work, (ring, given, FETCHER, S)), (_work, (ring, given, gl.constexpr(0), S)),
         (_work, (ring, given, gl.constexpr(1), S))],
        worker_num_warps=[4, 4], worker_num_regs=[232, 232],
    )  # fmt: skip


def are_busy(pairs: int, experts: int, *banks: Weight) -> bool:
    copiable = all(bank.kind == Kind.PLAIN and bank.depth % 16 == 0 for bank in banks)
    return device.card().hopper and copiable and pairs >= LEAST_PAIRS * experts


def busy_product(
    x: Tensor, bank: Weight, out: Tensor, weights: Tensor | None, lists: Tensor, counts: Tensor
) -> None:
    (experts, tokens), rounds = lists.shape, triton.cdiv(bank.depth, DEPTH.value)
    w = TensorDescriptor.from_tensor(bank.data, [HALF.value, DEPTH.value], SHARED)
    shape = Shape(experts, len(out) // tokens, out.shape[1], bank.depth, rounds, weights is None)
    arguments = (x, w, out, weights, lists, counts, tokens, shape)
    device.launch(_busy, (device.card().sms,), *arguments, maxnreg=168)  # a third of an SM's

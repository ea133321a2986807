"""The rules that choose a dense GEMM's kernel and tile, from its shape, its format and the card."""

from typing import Literal, NamedTuple

import torch
import triton
from torch.torch_version import TorchVersion

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.quant.fp8 import act_quant_group
from finback.kernels.quant.weight import RUN, Kind, Weight

FEW_TOKENS = 32  # up to here a GEMM only streams its weight, which our kernel does faster
# Beyond it, a 4-bit weight is unpacked once for cuBLAS, where our kernel does so for every tile.
MAX_PACKED_TOKENS = 2048
LOAD_COST = 48  # of one value, in multiply-adds; an estimate, not a timing
# cuBLAS has taken a scale for each block of FP8 weights since CUDA 12.9.
CUBLAS_SCALES_BLOCKS = TorchVersion(torch.version.cuda or "0") >= "12.9"

GEMV_MAX_K = 2**15
GEMV_LOAD = 8  # adjacent values that a thread loads at once
# A tensor core's tile: the most lanes in a packed row, and a program's rows times its lanes.
GEMV_PACKED_LANES = 16
GEMV_PACKED_PIECES = 64
REGISTER_FILE_BYTES = 24e6  # of weight that the card's registers hold at one time

SKINNY_TOKENS = 8  # a tensor core's narrowest tile
SKINNY_WEIGHT_BYTES = 16e6  # half of the card's registers
SKINNY_PROGRAM_BYTES = 2**17  # half of an SM's


class Tile(NamedTuple):
    """One program's share of a GEMM, and how it is launched."""

    m: int  # tokens
    n: int  # weight rows
    k: int  # inputs in one iteration of the mainloop
    warps: int
    stages: int
    splits: int = 1  # split-K: programs that share its inputs
    # For experts:
    repeat: int = 1  # tiles side by side that one program takes
    tail: int = 0  # the height that it shrinks to if no more tokens are left
    unroll: int = 1  # blocks of k that an iteration takes
    prefetch: int = 0  # iterations by which weights are fetched into L2 ahead of their load
    registers: int | None = None  # the most that a thread may use

    def options(self, weight: Weight | None = None) -> dict[str, int | None]:
        """Launch options, with as many of the stages as the card's shared memory holds."""
        stages = min(self.stages, self._stages_that_fit(weight))
        sizes = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        if weight:  # named in the loop, they also cover the loads of scales
            sizes["STAGES"] = stages
        return {**sizes, "num_warps": self.warps, "num_stages": stages, "maxnreg": self.registers}

    def _stages_that_fit(self, weight: Weight | None) -> int:
        free_bytes = device.card().shared_bytes
        if not weight:
            return free_bytes // (2 * (self.m + self.n) * self.k)
        x_bytes: float = 1 if act_quant_group(weight) else 2
        w_bytes = sum(each.nbytes for each in weight.tensors) / (weight.rows * weight.k)
        stage_k = self.k * self.unroll
        if self.repeat > 1:  # a stage is a whole tile, and the output passes beside it
            stage_k = weight.k
            free_bytes -= 2 * self.m * self.n
            if act_quant_group(weight):  # x is held throughout, and only its scales are staged
                free_bytes -= self.m * weight.k
                x_bytes = 4 / RUN
        return free_bytes // int((self.m * x_bytes + self.n * w_bytes) * stage_k)

    def split_k(self, tiles: int, k: int, programs_per_sm: int = 1) -> "Tile":
        """Cut `k` so that `tiles` of these give each SM about so many programs."""
        max_splits = min(programs_per_sm * device.card().sms // tiles, k // (2 * self.k), 8)
        even_splits = (n for n in range(2, max_splits + 1) if k % (n * self.k) == 0)
        return self._replace(splits=max(even_splits, default=1))


class GemvTile(NamedTuple):
    """One program's share of a GEMV."""

    rows: int
    lanes: int  # that each row's inputs are dealt out to
    warps: int

    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "LANES": self.lanes, "num_warps": self.warps}


class SkinnyTile(NamedTuple):
    """One program's share of a skinny GEMM."""

    rows: int
    warps: int  # that share each row's inputs

    def options(self) -> dict[str, int]:
        sizes = {"BLOCK_M": SKINNY_TOKENS, "ROWS": self.rows, "WARPS": self.warps}
        # Without `maxnreg`, ptxas saves registers by serialising the loads of x.
        return {**sizes, "num_warps": self.warps, "maxnreg": 255}


class ThreadShare(NamedTuple):
    """About how much of a weight a GEMV's thread takes."""

    registers: int  # of an unpacked one that is too large to be held whole
    runs: int  # of a packed one. Each needs some 20 registers, with its scales and the token


DENSE_SHARE = ThreadShare(registers=20, runs=2)

DenseChoice = GemvTile | SkinnyTile | Tile | Literal["cublas"]


def choose_dense(tokens: int, dtype: torch.dtype, weight: Weight, gated: bool) -> DenseChoice:
    """The kernel for x @ weight.T, told by its tile."""
    if device.batch_invariant:
        if _suits_unsplit_cublas(tokens, weight):
            return "cublas"
        return _invariant_tile(tokens, weight)
    if gated and (tile := _one_wave_tile(tokens, weight)):
        return tile
    if _suits_cublas(tokens, dtype, weight):
        return "cublas"
    if tokens == 1 and suits_gemv(weight):
        return choose_gemv_tile(weight, weight.rows, gated, DENSE_SHARE)
    return _skinny_tile(tokens, weight) or _dense_tile(tokens, weight)


def _skinny_tile(tokens: int, weight: Weight) -> SkinnyTile | None:
    """For a weight that the card's registers hold, and that tensor cores take as it is."""
    is_direct = weight.kind == Kind.PLAIN or act_quant_group(weight)
    fits = weight.data.nbytes <= SKINNY_WEIGHT_BYTES
    if tokens > SKINNY_TOKENS or weight.k % RUN or not (is_direct and fits):
        return None
    row_bytes = weight.k * weight.data.itemsize
    max_rows = SKINNY_PROGRAM_BYTES // row_bytes
    if max_rows < 8:
        return None
    # A tensor core takes 16 rows. With 8, twice as many SMs have work.
    rows = 16 if max_rows >= 16 and weight.rows >= 8 * device.card().sms else 8
    warps = min(triton.next_power_of_2(cdiv(row_bytes, 512)), 8)
    return SkinnyTile(rows, warps)


def _suits_unsplit_cublas(tokens: int, weight: Weight) -> bool:
    """Without split-K, cuBLAS's 16-bit kernels for Hopper sum in the same order as ours.

    Start-up forbids it to split. It is then faster only where its tiles keep the SMs busy.
    """
    card = device.card()
    if weight.rows >= 4096:  # so many rows give cuBLAS enough tiles even for a few tokens
        fills_card = tokens > 16
    else:
        fills_card = tokens * weight.rows >= 128 * 128 * card.sms // 3
    return card.hopper and weight.kind == Kind.PLAIN and fills_card


def may_fuse_activation(weight: Weight) -> bool:
    """A fused activation takes the gate and up in FP32, where cuBLAS rounds them to 16 bits.

    So with batch invariance, a weight that may go to cuBLAS is never fused at any size.
    """
    return not (device.batch_invariant and weight.kind == Kind.PLAIN)


def _invariant_tile(tokens: int, weight: Weight) -> Tile:
    """Tensor cores add a row's products in the order of k, whatever the tile's height and width.

    The GEMV and split-K each have an order of their own, so neither is used.
    """
    tile = _dense_tile(tokens, weight)
    if weight.kind != Kind.PLAIN:  # a narrower tile takes mma.sync, whose FP8 sums differ
        return tile._replace(splits=1)
    if tile.splits > 1:  # narrower tiles fill the card in the splits' place
        return tile._replace(n=32 if tile.splits < 4 else 16, k=2 * tile.k, splits=1)
    return _quickest_tile(tokens, weight) if tokens > 64 else tile


def _quickest_tile(tokens: int, weight: Weight) -> Tile:
    """For a 16-bit weight. Small tiles load more for each product, but leave fewer SMs idle."""

    def cost(tile: Tile) -> int:
        waves = cdiv(cdiv(tokens, tile.m) * cdiv(weight.rows, tile.n), device.card().sms)
        return waves * (tile.m * tile.n + LOAD_COST * (tile.m + tile.n))

    tiles = (
        compute_bound_tile(weight, 128),
        Tile(128, 128, 64, warps=8, stages=4),
        Tile(64, 128, 64, warps=4, stages=6),
        Tile(64, 64, 128, warps=4, stages=6),
    )
    return min(tiles, key=cost)


def _one_wave_tile(tokens: int, weight: Weight) -> Tile | None:
    """For a 16-bit weight whose tiles all run at once, about two to an SM.

    It is then read as fast as cuBLAS reads it, and the activation needs no launch of its own.
    These tiles were timed on an H200, with Llama-3-8B's 28,672 rows.
    """
    card = device.card()
    if not card.hopper or weight.kind != Kind.PLAIN or not FEW_TOKENS < tokens <= 128:
        return None
    if not 1.4 * card.sms <= cdiv(weight.rows, 128) <= 2 * card.sms:
        return None
    if tokens <= 64:
        return Tile(64, 128, 64, warps=4, stages=4)
    return Tile(128, 128, 64, warps=8, stages=3)


def _suits_cublas(tokens: int, dtype: torch.dtype, weight: Weight) -> bool:
    if weight.is_packed:
        return tokens > MAX_PACKED_TOKENS
    if not act_quant_group(weight):
        return weight.kind == Kind.PLAIN and tokens > FEW_TOKENS
    # In FP8 it takes tiles of 128 x 128 and never splits them, so small GEMMs leave SMs idle.
    if tokens <= 2 * FEW_TOKENS or tokens * weight.rows < 128 * 128 * device.card().sms // 4:
        return False
    if dtype != torch.bfloat16 or tokens % 4 or weight.rows % 16 or weight.k % 16:
        return False
    if weight.kind == Kind.FP8_ROWS:
        return True
    # It reads a row of block scales four at a time.
    return CUBLAS_SCALES_BLOCKS and weight.scale_rows == RUN and weight.k % (4 * RUN) == 0


def suits_gemv(weight: Weight) -> bool:
    return weight.k % 16 == 0 and weight.k <= GEMV_MAX_K and not device.batch_invariant


def choose_gemv_tile(weight: Weight, rows: int, gated: bool, share: ThreadShare) -> GemvTile:
    """For a launch that reads `rows` of the weight's rows."""
    if weight.is_packed:
        lanes = min(triton.next_power_of_2(cdiv(weight.k, share.runs * RUN)), GEMV_PACKED_LANES)
        return GemvTile(GEMV_PACKED_PIECES // lanes, lanes, warps=4)
    item_bytes = weight.data.itemsize
    loads = weight.k // GEMV_LOAD  # of one row
    # A lane takes about four loads, or adding the lanes up would cost more than they do.
    lanes = min(max(triton.next_power_of_2(loads) // 4, 8), 128 if loads <= 1024 else 256)
    threads = max(lanes, 128)
    fits_whole = rows * weight.k * item_bytes <= REGISTER_FILE_BYTES
    program_bytes = 4 * threads * (40 if fits_whole else share.registers)
    row_bytes = cdiv(loads, lanes) * lanes * GEMV_LOAD * item_bytes
    max_rows = min(program_bytes // row_bytes, rows // device.card().sms)
    max_rows = max(max_rows, 2 if gated else 1)
    return GemvTile(1 << (max_rows.bit_length() - 1), lanes, warps=threads // 32)


def block_k(weight: Weight, wanted: int) -> int:
    """An iteration takes one block's scales, and whole runs of packed weights."""
    if weight.kind == Kind.FP8_BLOCKS:
        return RUN
    if weight.kind == Kind.FP8_ROWS and device.batch_invariant:  # each iteration has its own sum
        return RUN
    if weight.is_packed:
        return wanted if wanted > RUN and weight.k % wanted == 0 else RUN
    return wanted


def compute_bound_tile(weight: Weight, tokens: int) -> Tile:
    if weight.kind == Kind.PLAIN:
        if tokens == 64:
            return Tile(64, 128, 64, warps=4, stages=3)
        return Tile(128, 256 if device.card().hopper else 128, 64, warps=8, stages=4)
    if act_quant_group(weight):
        return Tile(tokens, 128, 128, warps=tokens // 16, stages=4)
    if weight.kind == Kind.FP8_BLOCKS:  # it needs two accumulators
        return Tile(64, 128, 128, warps=8, stages=3)
    return Tile(tokens, 128, 128, warps=8, stages=3)


def _dense_tile(tokens: int, weight: Weight) -> Tile:
    card = device.card()
    outputs = tokens * weight.rows
    if tokens > 64 and outputs >= 2**13 * card.sms:
        # Unpacking a weight is spread over more tokens, once the SMs are all busy.
        is_tall = weight.is_packed and card.hopper and outputs >= 2**16 * card.sms
        return compute_bound_tile(weight, 256 if is_tall else 128)
    m = min(max(triton.next_power_of_2(tokens), 16), 64)
    k = block_k(weight, 128 if weight.kind == Kind.PLAIN or tokens > 32 else 256)
    tile = Tile(m, 64, k, warps=4, stages=4)
    tiles = cdiv(weight.rows, tile.n) * triton.next_power_of_2(cdiv(tokens, tile.m))
    if weight.is_packed:  # bound by unpacking, so each SM needs several programs to keep it busy
        return tile._replace(stages=3).split_k(tiles, weight.k, programs_per_sm=4)
    # Kernels that start early land on whichever SMs have room, often two on one. So unless there
    # are programs enough to even that out, each asks for most of an SM's shared memory.
    if tiles < 2 * card.sms:
        tile = tile._replace(stages=8)
    # The reduction costs a microsecond, which a short mainloop wins back only if the GEMM is tiny.
    leaves_sms_idle = tiles * (2 if weight.k > 2048 else 16) <= card.sms
    return tile.split_k(tiles, weight.k) if leaves_sms_idle else tile


def choose_per_head_tile(tokens: int, k: int) -> Tile:
    if tokens <= 16:
        k = min(triton.next_power_of_2(k), 512)
        return Tile(16, 128 if k <= 128 else 16, k, warps=4, stages=1)
    if tokens <= 256:
        return Tile(64, 64, 128, warps=4, stages=4)
    if k > 128:
        return Tile(128, 128, 64, warps=8, stages=4)
    return Tile(64, 128, 64, warps=4, stages=3)

"""The rules that choose the experts' kernels and tiles, from the load, the format and the card.

`pairs` counts those that a rank can expect: with expert parallelism, its share of all.
"""

from typing import Literal, NamedTuple

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.gemm.linear import Projections
from finback.kernels.gemm.tiling import ThreadShare, Tile, block_k, compute_bound_tile, suits_gemv
from finback.kernels.quant.fp8 import WHOLE_ROW, act_quant_group
from finback.kernels.quant.weight import RUN, Kind, Weight

MAX_GEMV_TOKENS = 2  # so few rarely meet at a routed expert, so each pair can read its own
MAX_UNSORTED_TOKENS = 8  # one tile has a row for each
# For each expert.
MIN_PERSISTENT_PAIRS = 64
MAX_OVERLAPPED_PAIRS = 384  # beyond it, counting the written rows costs more than the overlap gains
SHORT_K = 384  # as in the down projection of V2's experts at TP 4. V3's is 256 at TP 8
GEMV_SHARE = ThreadShare(registers=80, runs=4)  # above a dense one, as finding an expert takes time

Kernel = Literal["gemv", "grouped", "grouped_hopper"]


class ExpertsChoice(NamedTuple):
    """How a layer's experts run."""

    gated: Kernel
    down: Kernel
    sorts: bool = False  # whether pairs are listed by expert first
    overlaps: bool = False  # whether `down` may start on the experts whose rows are written


def _gemv_is_faster(pairs: int, banks: Projections) -> bool:
    """It is if tiles of 64 weight rows would leave SMs idle. Unpacking needs more on each."""
    _, down = banks
    tiles = pairs * 2 * down.k // 64
    return tiles < (3 if down.is_packed else 2) * device.card().sms and all(map(suits_gemv, banks))


def _persistent_choice(
    pairs: int, experts: int, banks: Projections, has_biases: bool
) -> ExpertsChoice | None:
    """For experts that suit Hopper's persistent kernel, in one projection or both."""
    _, down = banks
    tma_can_copy = all(bank.k % 16 == 0 for bank in banks)
    if not (device.card().hopper and tma_can_copy and pairs >= MIN_PERSISTENT_PAIRS * experts):
        return None
    if all(bank.kind == Kind.PLAIN for bank in banks):
        overlaps = pairs <= MAX_OVERLAPPED_PAIRS * experts
        return ExpertsChoice("grouped_hopper", "grouped_hopper", sorts=True, overlaps=overlaps)
    # It never promotes its accumulator to FP32, so in FP8 only a short sum is accurate.
    is_short_fp8 = down.kind == Kind.FP8_ROWS and down.k <= SHORT_K
    if is_short_fp8 and not (has_biases or device.batch_invariant):
        return ExpertsChoice("grouped", "grouped_hopper", sorts=True)
    return None


def choose_experts(
    tokens: int, pairs: int, experts: int, banks: Projections, ep_size: int = 1,
    has_biases: bool = False,
) -> ExpertsChoice:  # fmt: skip
    _, down = banks
    if tokens <= MAX_GEMV_TOKENS and _gemv_is_faster(pairs, banks):
        return ExpertsChoice("gemv", "gemv")
    # Without a sort every pair gets programs, even if it is another rank's.
    if tokens <= (MAX_UNSORTED_TOKENS if ep_size == 1 else MAX_GEMV_TOKENS):
        return ExpertsChoice("grouped", "grouped")
    if persistent := _persistent_choice(pairs, experts, banks, has_biases):
        return persistent
    # A kernel that quantises between the two projections waits for the whole of the first.
    return ExpertsChoice("grouped", "grouped", sorts=True, overlaps=not act_quant_group(down))


def fuses_shared_mlp(
    tokens: int, top_k: int, ep_size: int, routed: Projections, shared: Projections
) -> bool:
    """Whether to run `token_experts`. It takes the experts in turn, so most must be elsewhere."""
    if tokens > 1 or ep_size == 1:
        return False
    alike = all(a.kind == b.kind and suits_gemv(b) for a, b in zip(routed, shared, strict=True))
    return alike and _gemv_is_faster(top_k // ep_size, routed)


def _nearly_divides(block: int, k: int) -> bool:
    """Whether the last block wastes little. Of 2,880 inputs, blocks of 256 or 512 waste a 15th."""
    return -k % block <= k // 15


def _memory_bound_tile(pairs: int, experts: int, bank: Weight, ep_size: int) -> Tile | None:
    """For experts with so few pairs that nothing counts but reading their weights."""
    is_short = bank.k <= SHORT_K
    is_plain = bank.kind == Kind.PLAIN
    takes_256 = bank.k % 256 == 0 and block_k(bank, 256) == 256
    long_blocks = act_quant_group(bank) == WHOLE_ROW and not is_short and takes_256
    if pairs > (16 if is_short or is_plain or long_blocks else 8) * experts:
        return None
    m = 16 if pairs <= 8 * experts else 32
    if bank.is_packed:
        if pairs <= 2 * experts and _nearly_divides(512, bank.k):
            return Tile(8, 64, 512, warps=4, stages=3)
        k = 256 if _nearly_divides(256, bank.k) else RUN
        # With 128 registers four programs fit on an SM, and with 168 three. A ragged last block
        # inside the loop that expert parallelism adds would spill with the fewer.
        is_ragged = k > RUN and bank.k % k
        registers = 168 if is_ragged and ep_size > 1 else 128
        return Tile(m, 64, k, warps=4, stages=3, registers=registers)
    tail = 16 if m > 16 else 0
    if is_plain:
        k = 64 if bank.k % 128 else 128
        return Tile(m, 64, k, warps=4, stages=3 if tail else 4, tail=tail)
    if long_blocks:
        return Tile(m, 64, 256, warps=4, stages=3, tail=tail)
    if pairs <= experts and not is_short and bank.k % 256 == 0:
        # With only a program or two on an SM, an iteration's latency is the limit, not memory.
        return Tile(m, 64, 128, warps=4, stages=6, unroll=2)
    return Tile(m, 64, 128, warps=4, stages=6, tail=tail)


def _tall_tile(pairs: int, experts: int, bank: Weight) -> Tile:
    if bank.is_packed and device.card().hopper:
        # Two programs fit on an SM, so one unpacks its weights while the other multiplies.
        return Tile(64, 128, RUN, warps=8, stages=3, registers=128)
    is_plain = bank.kind == Kind.PLAIN
    tile = compute_bound_tile(bank, 64 if pairs <= (80 if is_plain else 64) * experts else 128)
    if not is_plain:
        return tile._replace(tail=32) if act_quant_group(bank) and tile.m == 128 else tile
    # Where an expert has several tiles, all but one find its weights in L2 anyway.
    prefetches = device.card().hopper and pairs <= 128 * experts
    return tile._replace(tail=tile.m // 2, prefetch=tile.stages - 1 if prefetches else 0)


def choose_expert_tile(pairs: int, experts: int, bank: Weight, ep_size: int) -> Tile:
    """For `grouped_gemm`: tall enough that most experts' weights are read once."""
    memory_bound = _memory_bound_tile(pairs, experts, bank, ep_size)
    tile = memory_bound or _tall_tile(pairs, experts, bank)
    is_hopper_packed = bank.is_packed and device.card().hopper
    if bank.k > SHORT_K or not (memory_bound or act_quant_group(bank) or is_hopper_packed):
        return tile
    # A mainloop this short is over before its loads have got going, so a program takes several.
    blocks = cdiv(bank.rows // experts, tile.n)
    max_repeat = min(min(pairs, experts) * blocks // (8 * device.card().sms), 16)
    repeat = max((n for n in range(1, max_repeat + 1) if blocks % n == 0), default=1)
    if is_hopper_packed and not memory_bound:
        return tile._replace(repeat=repeat, stages=2, registers=None)
    return tile._replace(repeat=repeat, stages=3)

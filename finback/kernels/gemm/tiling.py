"""The rules that choose a product's tile, from its shape, its format and the card."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from finback.kernels import device
from finback.kernels.quant.fp8 import WHOLE, act_quant_group
from finback.kernels.quant.weight import RUN, Kind, Weight

SHALLOW = 384  # as deep as the last product of V2's experts at TP 4. V3's is 256 at TP 8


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
        """The arguments of `split_k_reduce`."""
        if self.splits == 1:
            return None, None, 1
        partials = like.new_empty(tiles, self.splits, self.m, self.n, dtype=torch.float32)
        return partials, _arrivals(like.device), self.splits


@cache
def _arrivals(where: torch.device) -> Tensor:
    """A counter for each tile. Every launch leaves them at zero."""
    return torch.zeros(2**14, dtype=torch.int32, device=where)


def _round_depth(weight: Weight, wanted: int) -> int:
    """A round takes one block's scales, and whole runs of packed weights."""
    if weight.kind == Kind.FP8_BLOCKS:
        return RUN
    if weight.kind >= Kind.INT4:
        return wanted if wanted > RUN and weight.depth % wanted == 0 else RUN
    return wanted


def _large_tile(weight: Weight, tokens: int) -> Tile:
    if weight.kind == Kind.PLAIN:
        if tokens == 64:
            return Tile(64, 128, 64, warps=4, stages=3)
        return Tile(128, 256 if device.card().hopper else 128, 64, warps=8, stages=4)
    if act_quant_group(weight):
        return Tile(tokens, 128, 128, warps=tokens // 16, stages=4)
    if weight.kind == Kind.FP8_BLOCKS:  # it needs two accumulators
        return Tile(64, 128, 128, warps=8, stages=3)
    return Tile(tokens, 128, 128, warps=8, stages=3)


def dense_tile(tokens: int, weight: Weight) -> Tile:
    card, packed = device.card(), weight.kind >= Kind.INT4
    if tokens > 64 and tokens * weight.rows >= 2**13 * card.sms:
        # Unpacking a weight is spread over more tokens, once the SMs are all busy.
        tall = packed and card.hopper and tokens * weight.rows >= 2**16 * card.sms
        return _large_tile(weight, 256 if tall else 128)
    depth = _round_depth(weight, 128 if weight.kind == Kind.PLAIN or tokens > 32 else 256)
    tile = Tile(min(max(triton.next_power_of_2(tokens), 16), 64), 64, depth, warps=4, stages=4)
    blocks = triton.cdiv(weight.rows, tile.n) * triton.next_power_of_2(triton.cdiv(tokens, tile.m))
    if packed:  # bound by unpacking, so each SM needs several programs to keep it busy
        return tile._replace(stages=3).split(blocks, weight.depth, per_sm=4)
    # Kernels that start early land on whichever SMs have room, often two on one. So unless there
    # are programs enough to even that out, each asks for most of an SM's shared memory.
    tile = tile if blocks >= 2 * card.sms else tile._replace(stages=8)
    # Joining splits costs a microsecond, which a shallow product wins back only if it is tiny.
    few = blocks * (2 if weight.depth > 2048 else 16) <= card.sms
    return tile.split(blocks, weight.depth) if few else tile


def _tile_for_few(pairs: int, experts: int, bank: Weight) -> Tile | None:
    """For experts with so few pairs that nothing counts but reading their weights."""
    shallow, plain = bank.depth <= SHALLOW, bank.kind == Kind.PLAIN
    long_rounds = act_quant_group(bank) == WHOLE and not shallow and bank.depth % 256 == 0
    if pairs > (16 if shallow or plain or long_rounds else 8) * experts:
        return None
    height = 16 if pairs <= 8 * experts else 32
    if bank.kind >= Kind.INT4:
        if pairs <= 2 * experts and bank.depth % 512 == 0:
            return Tile(8, 64, 512, warps=4, stages=3)
        # With no more registers, four programs fit on an SM.
        return Tile(height, 64, _round_depth(bank, 256), warps=4, stages=3, registers=128)
    tail = 16 if height > 16 else 0
    if plain:
        depth = 64 if bank.depth % 128 else 128
        return Tile(height, 64, depth, warps=4, stages=3 if tail else 4, tail=tail)
    depth, stages = (256, 3) if long_rounds else (128, 6)
    return Tile(height, 64, depth, warps=4, stages=stages, tail=tail)


def _tile_for_many(pairs: int, experts: int, bank: Weight) -> Tile:
    plain = bank.kind == Kind.PLAIN
    tile = _large_tile(bank, 64 if pairs <= (80 if plain else 64) * experts else 128)
    if not plain:
        return tile._replace(tail=32) if act_quant_group(bank) and tile.m == 128 else tile
    # Where an expert has several tiles, all but one find its weights in L2 anyway.
    reads_ahead = device.card().hopper and pairs <= 128 * experts
    return tile._replace(tail=tile.m // 2, ahead=tile.stages - 1 if reads_ahead else 0)


def expert_tile(pairs: int, experts: int, bank: Weight) -> Tile:
    """Tall enough that most experts' weights are read once."""
    few = _tile_for_few(pairs, experts, bank)
    tile = few or _tile_for_many(pairs, experts, bank)
    if bank.depth > SHALLOW or not (few or act_quant_group(bank)):
        return tile
    # A tile this shallow is over before its loads have got going, so a program takes several.
    blocks = triton.cdiv(bank.rows // experts, tile.n)
    most = min(min(pairs, experts) * blocks // (8 * device.card().sms), 16)
    repeat = max((n for n in range(1, most + 1) if blocks % n == 0), default=1)
    return tile._replace(repeat=repeat, stages=3)

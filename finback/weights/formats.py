"""Weight formats: which stored tensors hold a part, and how they become a `Weight`."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.config import Quantization, StartupError
from finback.kernels.quant.fp8 import WHOLE, round_reference
from finback.kernels.quant.weight import (
    FP8,
    RUN,
    Kind,
    Weight,
    fp4_scale_bytes,
    fp4_words,
    pack_nibbles,
    pad_columns,
)
from finback.weights.shards import Shard, Stored, transposed

Empty = Callable[..., Tensor]
E4M3 = ("F8_E4M3",)


@dataclass(frozen=True)
class Format:
    """Unquantised weights, and the interface of the others."""

    def allocate(self, heights: list[int], depth: int, empty: Empty) -> Weight:
        """Room for parts of these heights, one below the other."""
        return Weight.plain(empty(sum(heights), depth))

    def stored(self, part: Shard) -> list[Stored]:
        return [part.stored()]

    def convert(self, part: Shard, *tensors: Tensor) -> Weight:
        return Weight.plain(*tensors)


class Fp8Rows(Format):
    """One scale for a tensor or for each row. A stored scale for the input is not needed."""

    def allocate(self, heights: list[int], depth: int, empty: Empty) -> Weight:
        data = empty(sum(heights), depth, dtype=FP8)
        gains = empty(sum(heights), dtype=torch.float32)
        return Weight(Kind.FP8_ROWS, data, depth, gains)

    def stored(self, part: Shard) -> list[Stored]:
        shapes = ((), (1,), part.shape[:1], (part.shape[0], 1))
        return [part.stored("weight", E4M3), Stored(f"{part.module}.weight_scale", shapes)]

    def convert(self, part: Shard, *tensors: Tensor) -> Weight:
        data, scale = tensors
        gains = scale.flatten().expand(part.shape[0])[part.start * (part.axis == 0) :][: len(data)]
        return Weight(Kind.FP8_ROWS, data, data.shape[1], gains.float())


class Fp8OnLoad(Fp8Rows):
    def stored(self, part: Shard) -> list[Stored]:
        return [part.stored()]

    def convert(self, part: Shard, *tensors: Tensor) -> Weight:
        _, data, scales, _ = round_reference(tensors[0], WHOLE)
        return Weight(Kind.FP8_ROWS, data, data.shape[1], scales[0])


@dataclass(frozen=True)
class Fp8Blocks(Format):
    scale_name: str = "weight_scale_inv"  # a factor, despite the name

    def allocate(self, heights: list[int], depth: int, empty: Empty) -> Weight:
        # Each part starts a block, so after one that ends inside a block the grid is made finer.
        rows, step = sum(heights), math.gcd(RUN, *heights[:-1])
        scales = empty(-(-rows // step), -(-depth // RUN), dtype=torch.float32)
        return Weight(
            Kind.FP8_BLOCKS, empty(rows, depth, dtype=FP8), depth, None, scales, step, RUN
        )

    def stored(self, part: Shard) -> list[Stored]:
        return [part.stored("weight", E4M3), part.stored(self.scale_name, per=(RUN, RUN))]

    def convert(self, part: Shard, *tensors: Tensor) -> Weight:
        data, scales = tensors
        return Weight(Kind.FP8_BLOCKS, data, data.shape[1], None, scales.float(), RUN, RUN)


def _packed(kind: Kind, heights: list[int], depth: int, group: int, empty: Empty) -> Weight:
    if any(height % 2 for height in heights):
        raise StartupError("each rank's share of a 4-bit weight must have an even number of rows")
    rows, padded = sum(heights), -(-depth // RUN) * RUN
    data = empty(rows, padded // 4, dtype=torch.int16)
    gains = empty(rows, dtype=torch.float32) if kind == Kind.FP4 else None
    scales = empty(padded // group, rows, dtype=torch.int64 if kind == Kind.FP4 else torch.int32)
    return Weight(kind, data, depth, gains, scales.T, 1, group)


@dataclass(frozen=True)
class Awq(Format):
    group: int

    def allocate(self, heights: list[int], depth: int, empty: Empty) -> Weight:
        return _packed(Kind.INT4, heights, depth, self.group, empty)

    def stored(self, part: Shard) -> list[Stored]:
        codes = part.stored("qweight", ("I32",), per=(8, 1))
        zeros = part.stored("qzeros", ("I32",), per=(8, self.group))
        return list(map(transposed, (codes, zeros, part.stored("scales", per=(1, self.group)))))

    def convert(self, part: Shard, *tensors: Tensor) -> Weight:
        shifts = tensors[0].new_tensor([0, 16, 4, 20, 8, 24, 12, 28])  # of a word's eight outputs
        codes, zeros = ((words[..., None] >> shifts & 15).flatten(1).T for words in tensors[:2])
        steps = tensors[2].T.half().view(torch.int16).int() & 0xFFFF
        scales = pad_columns(steps | zeros << 16, RUN // self.group)
        return Weight(Kind.INT4, pack_nibbles(codes), codes.shape[1], None, scales, 1, self.group)


class Nvfp4(Format):
    """Used for its weights only, so the scale for the input is not needed."""

    def allocate(self, heights: list[int], depth: int, empty: Empty) -> Weight:
        return _packed(Kind.FP4, heights, depth, RUN, empty)

    def stored(self, part: Shard) -> list[Stored]:
        return [
            part.stored("weight", ("U8",), per=(1, 2)),
            part.stored("weight_scale", E4M3, per=(1, 16)),
            Stored(f"{part.module}.weight_scale_2", ((), (1,))),
        ]

    def convert(self, part: Shard, *tensors: Tensor) -> Weight:
        pairs, steps, gain = tensors
        codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
        scales = pad_columns(fp4_scale_bytes(steps), RUN // 16).view(torch.int64)
        gains = gain.float().flatten().expand(len(codes))
        words = fp4_words(codes.device)[0][pack_nibbles(codes).int()]
        return Weight(Kind.FP4, words, codes.shape[1], gains, scales, 1, RUN)


def format_of(module: str, form: Quantization | None, names: Container[str] | None) -> Format:
    """The checkpoint's tensors decide, if their `names` are known: exporters' lists are loose."""
    if form is None:
        return Format()
    declared = {
        "fp8_blocks": Fp8Blocks(), "fp8": Fp8Rows(), "fp8_on_load": Fp8OnLoad(),
        "awq": Awq(form.group_size), "nvfp4": Nvfp4(),
    }[form.format]  # fmt: skip
    if names is None or form.format == "fp8_on_load":
        return declared if form.covers(module) else Format()
    marks = {
        "qweight": declared,
        "weight_scale_2": Nvfp4(),
        "weight_scale_inv": Fp8Blocks(),
        "weight_scale": Fp8Blocks("weight_scale") if form.format == "fp8_blocks" else Fp8Rows(),
    }
    return next((found for mark, found in marks.items() if f"{module}.{mark}" in names), Format())

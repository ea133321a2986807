"""Weight formats: which stored tensors hold a shard, and how they become a `Weight`."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from finback.arrays import cdiv
from finback.config import Quantization, StartupError
from finback.config.quantization import MXFP4_GROUP, SMALL_BLOCK
from finback.kernels.quant.fp8 import WHOLE_ROW, quantize_reference
from finback.kernels.quant.weight import (
    FP4_GROUP,
    FP8,
    RUN,
    Kind,
    Weight,
    fp4_bit_tables,
    fp4_scale_bytes,
    pack_nibbles,
    pad_columns,
    split_e8m0,
)
from finback.weights.shards import FLOATS, Shard, StoredSlice

Empty = Callable[..., Tensor]  # as `torch.empty`, on the right device
E4M3 = ("F8_E4M3",)
I32 = ("I32",)
U8 = ("U8",)
E8M0 = ("F8_E8M0",)  # a power of two
SYMMETRIC_ZERO = 8  # the 4-bit code of 0
AWQ_SHIFTS = [0, 16, 4, 20, 8, 24, 12, 28]  # of the eight outputs in a word


@dataclass(frozen=True)
class Format:
    """Unquantised weights, and the interface of the others."""

    def allocate(self, heights: list[int], k: int, empty: Empty) -> Weight:
        """Room for shards of these heights, one below the other."""
        return Weight.plain(empty(sum(heights), k))

    def stored(self, shard: Shard) -> list[StoredSlice]:
        """What to read for a shard."""
        return [shard.stored()]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        """From what was read to the layout that kernels want."""
        return Weight.plain(*tensors)


@dataclass(frozen=True)
class Indices(Format):
    """A table of integers below `limit`, which kernels will use as addresses."""

    limit: int

    def stored(self, shard: Shard) -> list[StoredSlice]:
        return [shard.stored(dtypes=("I64", "I32"))]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        (table,) = tensors
        if table.min() < 0 or table.max() >= self.limit:
            raise StartupError(f"{shard.name} must hold numbers from 0 to {self.limit - 1}")
        return Weight.plain(table)


@dataclass(frozen=True)
class Verbatim(Format):
    """A tensor of one of these types, which is copied as it is."""

    dtypes: tuple[str, ...]

    def stored(self, shard: Shard) -> list[StoredSlice]:
        return [shard.stored(dtypes=self.dtypes)]


class Fp8Rows(Format):
    """One scale for a tensor or for each row. A stored scale for the input is not needed."""

    def allocate(self, heights: list[int], k: int, empty: Empty) -> Weight:
        data = empty(sum(heights), k, dtype=FP8)
        channel_scales = empty(sum(heights), dtype=torch.float32)
        return Weight(Kind.FP8_ROWS, data, k, channel_scales)

    def stored(self, shard: Shard) -> list[StoredSlice]:
        rows = shard.shape[0]
        scale = StoredSlice(f"{shard.module}.weight_scale", shapes=((), (1,), (rows,), (rows, 1)))
        return [shard.stored("weight", E4M3), scale]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        data, scale = tensors
        first_row = shard.start if shard.axis == 0 else 0
        channel_scales = scale.flatten().expand(shard.shape[0])[first_row : first_row + len(data)]
        return Weight(Kind.FP8_ROWS, data, data.shape[1], channel_scales.float())


class Fp8OnLoad(Fp8Rows):
    """Stored unquantised, for `--quantization fp8`."""

    def stored(self, shard: Shard) -> list[StoredSlice]:
        return [shard.stored()]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        values = tensors[0].T if shard.is_transposed else tensors[0]
        quantized = quantize_reference(values, WHOLE_ROW)
        return Weight(Kind.FP8_ROWS, quantized.data, quantized.shape[1], quantized.scales[0])


@dataclass(frozen=True)
class Fp8Blocks(Format):
    """DeepSeek's: one scale for each block of 128 x 128."""

    scale_name: str = "weight_scale_inv"  # a factor, despite the name
    side: ClassVar[int] = RUN

    def allocate(self, heights: list[int], k: int, empty: Empty) -> Weight:
        rows = sum(heights)
        # Each shard starts a block, so after one that ends inside a block the grid is made finer.
        scale_rows = math.gcd(RUN, *heights[:-1])
        scales = empty(cdiv(rows, scale_rows), cdiv(k, RUN), dtype=torch.float32)
        data = empty(rows, k, dtype=FP8)
        return Weight(Kind.FP8_BLOCKS, data, k, scales=scales, scale_rows=scale_rows, group=RUN)

    def stored(self, shard: Shard) -> list[StoredSlice]:
        scales = shard.stored(self.scale_name, FLOATS + E8M0, per=(self.side, self.side))
        return [shard.stored("weight", E4M3), scales]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        data, scales = tensors
        k = data.shape[1]
        side = self.side
        return Weight(Kind.FP8_BLOCKS, data, k, scales=scales.float(), scale_rows=side, group=side)


class SmallFp8Blocks(Fp8Blocks):
    """Blocks of 32 x 32, which no GEMM here takes. So they are widened as they load.

    Their scales are powers of two, which makes that exact in bfloat16.
    """

    side = SMALL_BLOCK

    def allocate(self, heights: list[int], k: int, empty: Empty) -> Weight:
        return Format().allocate(heights, k, empty)


def _allocate_packed(kind: Kind, heights: list[int], k: int, group: int, empty: Empty) -> Weight:
    if any(height % 2 for height in heights):
        raise StartupError("each rank's share of a 4-bit weight must have an even number of rows")
    rows = sum(heights)
    padded_k = cdiv(k, RUN) * RUN
    data = empty(rows, padded_k // 4, dtype=torch.int16)
    channel_scales = empty(rows, dtype=torch.float32) if kind == Kind.FP4 else None
    scales = empty(padded_k // group, rows, dtype=torch.int64 if kind == Kind.FP4 else torch.int32)
    return Weight(kind, data, k, channel_scales, scales.T, group=group)


def _unpack_words(words: Tensor, shifts: Sequence[int] = range(0, 32, 4)) -> Tensor:
    """From int32 of [rows, n] to nibbles of [rows, 8 n]."""
    return (words[..., None] >> words.new_tensor(shifts) & 15).flatten(1)


@dataclass(frozen=True)
class Int4(Format):
    """4-bit integers, with a scale and a zero point for each group of inputs."""

    group: int

    def allocate(self, heights: list[int], k: int, empty: Empty) -> Weight:
        return _allocate_packed(Kind.INT4, heights, k, self.group, empty)

    def _pack(self, codes: Tensor, zeros: Tensor | int, scales: Tensor) -> Weight:
        """Each has a row for each output."""
        scale_bits = scales.half().view(torch.int16).int() & 0xFFFF
        words = pad_columns(scale_bits | zeros << 16, RUN // self.group)
        k = codes.shape[1]
        return Weight(Kind.INT4, pack_nibbles(codes), k, scales=words, group=self.group)


class Awq(Int4):
    """A word holds eight outputs, shuffled."""

    def stored(self, shard: Shard) -> list[StoredSlice]:
        return [
            shard.stored("qweight", I32, per=(8, 1)).transposed(),
            shard.stored("qzeros", I32, per=(8, self.group)).transposed(),
            shard.stored("scales", per=(1, self.group)).transposed(),
        ]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        qweight, qzeros, scales = tensors
        codes = _unpack_words(qweight, AWQ_SHIFTS).T
        return self._pack(codes, _unpack_words(qzeros, AWQ_SHIFTS).T, scales.T)


@dataclass(frozen=True)
class Gptq(Int4):
    """A word of codes holds eight inputs, and a word of zero points eight outputs."""

    symmetric: bool
    version: int

    def stored(self, shard: Shard) -> list[StoredSlice]:
        return [
            shard.stored("qweight", I32, per=(1, 8)).transposed(),
            shard.stored("qzeros", I32, per=(8, self.group)).transposed(),
            shard.stored("scales", per=(1, self.group)).transposed(),
        ]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        qweight, qzeros, scales = tensors
        if self.version == 1:  # it takes 1 from all eight at once, so a 0 borrows from the next
            qzeros = qzeros + 0x11111111
        # Some symmetric exports state the wrong version, so their stored points are not trusted.
        zeros = SYMMETRIC_ZERO if self.symmetric else _unpack_words(qzeros).T
        return self._pack(_unpack_words(qweight.T), zeros, scales.T)


@dataclass(frozen=True)
class CompressedInt4(Int4):
    """compressed-tensors' `pack-quantized`: GPTQ's second version, transposed."""

    symmetric: bool

    def stored(self, shard: Shard) -> list[StoredSlice]:
        stored = [
            shard.stored("weight_packed", I32, per=(1, 8)),
            shard.stored("weight_scale", per=(1, self.group)),
        ]
        if not self.symmetric:
            stored.append(shard.stored("weight_zero_point", I32, per=(8, self.group)))
        return stored

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        words, scales = tensors[:2]
        zeros = SYMMETRIC_ZERO if self.symmetric else _unpack_words(tensors[2].T).T[: len(words)]
        return self._pack(_unpack_words(words), zeros, scales)


class Fp4(Format):
    """E2M1 codes, two to a byte, with a scale for each group of inputs."""

    def allocate(self, heights: list[int], k: int, empty: Empty) -> Weight:
        return _allocate_packed(Kind.FP4, heights, k, RUN, empty)

    def _pack(self, code_pairs: Tensor, scale_bytes: Tensor, channel_scales: Tensor) -> Weight:
        codes = torch.stack([code_pairs & 15, code_pairs >> 4], dim=2).flatten(1)
        scales = pad_columns(scale_bytes, RUN // FP4_GROUP).view(torch.int64)
        move_bits, _ = fp4_bit_tables(codes.device)
        words = move_bits[pack_nibbles(codes).int()]
        return Weight(Kind.FP4, words, codes.shape[1], channel_scales, scales, group=RUN)


class Nvfp4(Fp4):
    """Used for its weights only, so the scale for the input is not needed."""

    def stored(self, shard: Shard) -> list[StoredSlice]:
        return [
            shard.stored("weight", U8, per=(1, 2)),
            shard.stored("weight_scale", E4M3, per=(1, FP4_GROUP)),
            StoredSlice(f"{shard.module}.weight_scale_2", shapes=((), (1,))),
        ]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        code_pairs, group_scales, tensor_scale = tensors
        channel_scales = tensor_scale.float().flatten().expand(len(code_pairs))
        return self._pack(code_pairs, fp4_scale_bytes(group_scales), channel_scales)


class Mxfp4(Fp4):
    """A scale is a power of two for 32 inputs (E8M0). It is held as two of NVFP4's."""

    def stored(self, shard: Shard) -> list[StoredSlice]:
        per_group = (1, MXFP4_GROUP)
        if not shard.stack:  # compressed-tensors' names
            codes = shard.stored("weight_packed", U8, per=(1, 2))
            return [codes, shard.stored("weight_scale", U8, per_group)]
        blocks = shard.stored("blocks", U8, per_group)
        blocks = blocks._replace(shapes=((*blocks.shapes[0], MXFP4_GROUP // 2),))
        return [blocks, shard.stored("scales", U8, per_group)]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        code_pairs, exponents = tensors
        scale_bytes, channel_scales = split_e8m0(exponents)
        scale_bytes = scale_bytes.repeat_interleave(MXFP4_GROUP // FP4_GROUP, 1)
        return self._pack(code_pairs.flatten(1), scale_bytes, channel_scales)


class SignedMxfp4(Mxfp4):
    """DeepSeek-V4's experts: the same bytes, under other names and types."""

    def stored(self, shard: Shard) -> list[StoredSlice]:
        codes = shard.stored("weight", ("I8",), per=(1, 2))
        return [codes, shard.stored("scale", E8M0, per=(1, MXFP4_GROUP))]

    def convert(self, shard: Shard, *tensors: Tensor) -> Weight:
        return super().convert(shard, *(tensor.view(torch.uint8) for tensor in tensors))


def format_of(
    shard: Shard, quantization: Quantization | None, names: Container[str] | None
) -> Format:
    """The checkpoint's tensors decide, if their `names` are known: exporters' lists are loose."""
    if quantization is None:
        return Format()
    group = quantization.group_size
    has_blocks = quantization.format == "fp8_blocks"
    blocks = SmallFp8Blocks if has_blocks and group == SMALL_BLOCK else Fp8Blocks
    declared = {
        "fp8_blocks": blocks(),
        "fp8": Fp8Rows(),
        "fp8_on_load": Fp8OnLoad(),
        "awq": Awq(group),
        "gptq": Gptq(group, quantization.symmetric, version=1),
        "gptq_v2": Gptq(group, quantization.symmetric, version=2),
        "int4": CompressedInt4(group, quantization.symmetric),
        "nvfp4": Nvfp4(),
        "mxfp4": Mxfp4(),
    }[quantization.format]
    if quantization.is_mxfp4_expert(shard.module):
        return SignedMxfp4()
    if names is None or quantization.format == "fp8_on_load":
        return declared if quantization.covers(shard.module) else Format()
    if shard.stack:
        return Mxfp4() if f"{shard.stack.name}_blocks" in names else Format()
    by_suffix = {
        "qweight": declared,
        "weight_packed": declared,
        "weight_scale_2": Nvfp4(),
        "weight_scale_inv": blocks(),
        "scale": blocks("scale"),
        "weight_scale": blocks("weight_scale") if has_blocks else Fp8Rows(),
    }
    found = (each for suffix, each in by_suffix.items() if f"{shard.module}.{suffix}" in names)
    return next(found, Format())

"""A weight as it lies in memory, in any format, and its plain value for the references.

A run is 128 consecutive inputs. The 4-bit kinds pack each run into 32 int16 words, in the order in
which a tensor core's threads want them: input 32 i + 8 j + 2 q + h is nibble i of word
8 q + 2 j + h. FP4 then moves a word's bits to `FP4_PLACES`. Rows lie in pairs whose runs alternate,
because memory is read fastest in pieces of 256 bytes. Scales are stored with rows adjacent, for the
same reason.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor

from finback.arrays import cdiv

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
RUN = 128  # inputs that are packed together, or that share an FP8 block's scale
FP4_GROUP = 16  # inputs that share a scale in NVFP4
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # FP4's magnitudes
# A bfloat16 wants a code's bits at 6, 7, 8 and 15. Three of the four are a shift away from that.
FP4_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)


class Kind(IntEnum):
    """How kernels read a weight. The packed kinds come last."""

    PLAIN = 0
    FP8_ROWS = 1  # with `channel_scales`
    FP8_BLOCKS = 2  # with float32 `scales`
    INT4 = 3  # a word of `scales` holds a float16 scale, and above it the zero point
    FP4 = 4  # with `channel_scales`; a word of `scales` holds a run's `fp4_scale_bytes`


@dataclass(frozen=True)
class Weight:
    """A matrix of [rows, k]. A bank of experts is one matrix, with each expert's rows in turn."""

    kind: Kind
    data: Tensor
    k: int
    channel_scales: Tensor | None = None  # float32, one for each row
    scales: Tensor | None = None  # [rows / scale_rows, k / group]
    scale_rows: int = 1
    group: int = 0

    @staticmethod
    def plain(data: Tensor) -> "Weight":
        return Weight(Kind.PLAIN, data, data.shape[1])

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def is_packed(self) -> bool:
        return self.kind >= Kind.INT4

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.data, self.channel_scales, self.scales) if each is not None]

    def slice(self, first: int, rows: int) -> "Weight":
        end = first + rows
        channel_scales = self.channel_scales
        if channel_scales is not None:
            channel_scales = channel_scales[first:end]
        scales = self.scales
        if scales is not None:
            scales = scales[first // self.scale_rows : cdiv(end, self.scale_rows)]
        data = self.data[first:end]
        return replace(self, data=data, channel_scales=channel_scales, scales=scales)

    def copy_from(self, source: "Weight") -> None:
        """The source's grid of scales may be coarser."""
        if source.scales is not None and self.scales is not None:
            finer = source.scales.repeat_interleave(source.scale_rows // self.scale_rows, 0)
            source = replace(source, scales=finer[: len(self.scales)])
        for target, tensor in zip(self.tensors, source.tensors, strict=True):
            target.copy_(tensor)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.kind == Kind.PLAIN:
            return self.data.to(dtype)
        value = self.data.float() if self.scales is None else self._apply_scales(self.scales)
        value = value[:, : self.k]
        if self.channel_scales is not None:
            value = value * self.channel_scales[:, None]
        return value.to(dtype)

    def _apply_scales(self, scales: Tensor) -> Tensor:
        if self.kind == Kind.FP8_BLOCKS:
            scales = scales.repeat_interleave(self.scale_rows, 0)[: self.rows]
            return self.data.float() * scales.repeat_interleave(self.group, 1)[:, : self.k]
        if self.kind == Kind.INT4:
            zeros = (scales >> 16).repeat_interleave(self.group, 1)
            factors = scales.short().view(torch.float16).float().repeat_interleave(self.group, 1)
            return (_unpack_nibbles(self.data) - zeros) * factors
        _, restore_bits = fp4_bit_tables(self.data.device)
        codes = _unpack_nibbles(restore_bits[self.data.int()])
        magnitudes = torch.tensor(E2M1, device=codes.device)
        scale_bytes = scales.flatten().view(torch.uint8).view(self.rows, -1)
        factors = (scale_bytes.short() << 7).view(torch.float16).float() / 128
        return torch.cat([magnitudes, -magnitudes])[codes] * factors.repeat_interleave(FP4_GROUP, 1)


def pad_columns(x: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % multiple))


def _nibble_shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int16, device=like.device).view(4, 1, 1, 1)


def pack_nibbles(codes: Tensor) -> Tensor:
    """From codes of [rows, k]."""
    pairs = pad_columns(codes.short(), RUN).reshape(len(codes) // 2, 2, -1, 4, 4, 4, 2)
    words = (pairs << _nibble_shifts(codes)).sum(3, dtype=torch.int16)
    return words.permute(0, 2, 1, 4, 3, 5).reshape(len(codes), -1)


def _unpack_nibbles(words: Tensor) -> Tensor:
    rows = len(words)
    words = words.view(rows // 2, -1, 2, RUN // 4).transpose(1, 2)
    words = words.reshape(rows, -1, 1, 4, 4, 2).transpose(3, 4)
    return (words >> _nibble_shifts(words) & 15).flatten(1).int()


@cache
def fp4_bit_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Tables of every word with its bits moved to `FP4_PLACES`, and moved back."""
    every = torch.arange(2**16, device=device)
    moved = torch.stack([(every >> bit & 1) << to for bit, to in enumerate(FP4_PLACES)]).sum(0)
    return moved.short(), moved.argsort().short()


def fp4_scale_bytes(scales: Tensor) -> Tensor:
    """E4M3 scales as the exponent and top three fraction bits of 128 times that in float16.

    This loses nothing, and having no subnormals, it converts back with one shift.
    """
    return ((scales.half() * 128).view(torch.int16) >> 7).to(torch.uint8)


def split_e8m0(exponents: Tensor) -> tuple[Tensor, Tensor]:
    """MXFP4's scales, 2^(byte - 127), as `fp4_scale_bytes` times a scale for each row.

    A row's largest becomes 256, the largest power of two that a byte holds. Scales down to 2^-29
    of that one stay exact. The rest, which a float32 sum would lose beside it, become 0.
    """
    exponents = exponents.int()
    largest = exponents.amax(1)
    float16_exponents = (exponents - largest[:, None] + 30).clamp(min=0)
    return (float16_exponents << 3).to(torch.uint8), (largest << 23).view(torch.float32) / 256

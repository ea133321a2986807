"""Rounding to FP8 and widening it. Only Hopper has instructions for either; other cards use bits.

With FP8 weights, Hopper multiplies activations that are rounded too. Each token, or each run of
128 of its channels, gets the scale that takes its largest value to FP8's.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.weight import FP8, FP8_MAX, RUN, Kind, Weight, pad_columns

MOST, LEAST_TOP = tl.constexpr(FP8_MAX), tl.constexpr(1e-12)
WHOLE = 2**30  # as a group: all of a token's channels


class QuantizedActivations(NamedTuple):
    """Activations, with the copy in FP8 that the kernel which made them also wrote."""

    plain: Tensor
    data: Tensor
    scales: Tensor  # [groups, tokens]
    group: int

    @staticmethod
    def room_for(plain: Tensor, group: int) -> "QuantizedActivations":
        scales = plain.new_empty(
            triton.cdiv(plain.shape[1], group), len(plain), dtype=torch.float32
        )
        return QuantizedActivations(plain, plain.new_empty(plain.shape, dtype=FP8), scales, group)

    def arguments(self) -> tuple[Tensor, Tensor]:
        return as_bytes(self.data), self.scales


Activations = Tensor | QuantizedActivations


def plain(x: Activations) -> Tensor:
    return x.plain if isinstance(x, QuantizedActivations) else x


def act_quant_group(weight: Weight) -> int:
    """The group by which this card rounds the weight's inputs, or 0 if it leaves them."""
    groups = {Kind.FP8_ROWS: WHOLE, Kind.FP8_BLOCKS: RUN}
    return groups.get(weight.kind, 0) if device.card().multiplies_fp8 else 0


def saturate_to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def as_bytes(x: Tensor) -> Tensor:
    """Cards before Hopper cannot compile a pointer to FP8."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def round_reference(x: Tensor, group: int) -> QuantizedActivations:
    size = min(group, x.shape[1])
    groups = pad_columns(x.float(), size).unflatten(1, (-1, size))
    scales = groups.abs().amax(2).clamp(min=LEAST_TOP.value) / FP8_MAX
    data = saturate_to_fp8(groups / scales[..., None]).flatten(1)[:, : x.shape[1]].contiguous()
    return QuantizedActivations(x, data, scales.T.contiguous(), group)


@triton.jit
def to_fp8(x: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest FP8 values."""
    x = x.to(tl.float32)
    if HOPPER:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), MOST)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + ((bits >> 20) & 1) >> 20) - (120 << 3)
        # Next to 2^14, float32's own rounding leaves multiples of the least subnormal.
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (tl.where(size < 2.0**-6, small, normal) | sign).to(tl.uint8)


@triton.jit
def from_fp8(x: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """From bytes to float16 or bfloat16. Other types are left as they are."""
    if x.dtype != tl.uint8:
        return x
    elif HOPPER:
        # By way of float32, as the direct step from float16 to bfloat16 is a slow instruction.
        return x.to(tl.float8e4nv, bitcast=True).to(tl.float32).to(DTYPE)
    else:
        bits = x.to(tl.int8, bitcast=True).to(tl.int16)
        if tl.float16 == DTYPE:
            return ((bits << 7) & -0x4080).to(DTYPE, bitcast=True) * 256.0
        else:
            return ((bits << 4) & -0x7810).to(DTYPE, bitcast=True) * 2.0**120


@triton.jit
def from_fp8_pairs(words: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """The low and the high bytes of int16 words, in float16.

    Tensor cores load and transpose 16-bit elements, so as words, bytes reach them directly.
    """
    if HOPPER:
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $2, $2, 0x3120; mov.b32 {a, b}, t;
            cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }""",
            "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2,
        )  # fmt: skip
    else:
        low = from_fp8(words.to(tl.uint8), tl.float16, False)
        high = from_fp8((words >> 8).to(tl.uint8), tl.float16, False)
    return low, high


@triton.jit
def store_cached(places: tl.tensor, x: tl.tensor, mask: tl.tensor, HOPPER: tl.constexpr) -> None:
    tl.store(places, to_fp8(x, HOPPER) if places.dtype.element_ty == tl.uint8 else x, mask)


@triton.jit
def store_rounded(data: tl.tensor, scales: tl.tensor, x: tl.tensor, token: tl.tensor,
                  tokens: tl.tensor, first: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr,
                  HOPPER: tl.constexpr) -> None:  # fmt: skip
    """`x` is whole groups of one token's channels, from `first` on, and zero past `N`."""
    SIZE: tl.constexpr = min(GROUP, x.shape[0])
    groups = tl.reshape(x, (x.shape[0] // SIZE, SIZE))
    scale = tl.maximum(tl.max(tl.abs(groups), 1), LEAST_TOP) / MOST
    n, g = first + tl.arange(0, x.shape[0]), first // SIZE + tl.arange(0, groups.shape[0])
    rounded = to_fp8(tl.reshape(groups * (1 / scale)[:, None], x.shape), HOPPER)
    tl.store(data + token * N + n, rounded, n < N)
    tl.store(scales + g * tokens + token, scale, g * SIZE < N)


@triton.jit(do_not_specialize=["tokens"])
def _round(x: tl.tensor, data: tl.tensor, scales: tl.tensor, tokens: tl.tensor, X_ROW: tl.constexpr,
           N: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr
           ) -> None:  # fmt: skip
    pdl_launch_and_wait(HOPPER)
    first = tl.program_id(1) * BLOCK
    n = first + tl.arange(0, BLOCK)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        row = tl.load(x + token * X_ROW + n, n < N, 0.0).to(tl.float32)
        store_rounded(data, scales, row, token, tokens, first, N, GROUP, HOPPER)


def row_block(width: int, group: int) -> tuple[int, int]:
    """The channels of one program, which must hold a whole group, and its warps."""
    block = triton.next_power_of_2(width if group == WHOLE else min(width, 2048))
    return block, min(max(block // 512, 1), 16)


def round_triton(x: Tensor, group: int) -> QuantizedActivations:
    out, (tokens, width) = QuantizedActivations.room_for(x, group), x.shape
    block, warps = row_block(width, group)
    arguments = (x, *out.arguments(), tokens, x.stride(0), width, group, block)
    # An expert's rows are so short that starting a program for each would take most of the time.
    grid = (min(tokens, 64 * device.card().sms), triton.cdiv(width, block))
    device.launch(_round, grid, *arguments, num_warps=warps)
    return out


def operand(x: Activations, weight: Weight) -> tuple[Tensor, Tensor | None]:
    """`x` as a product with this weight takes it, and its scales if that is in FP8."""
    if not (group := act_quant_group(weight)):
        return plain(x), None
    if not isinstance(x, QuantizedActivations) or x.group != group:
        x = round_triton(plain(x), group)
    return x.data, x.scales

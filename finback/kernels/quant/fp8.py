"""Conversion to and from FP8 (E4M3). Only Hopper has instructions for it; other cards move bits.

With FP8 weights, Hopper multiplies activations that are quantised too (W8A8). Each token, or each
group of 128 of its channels, gets the scale that takes its largest value to FP8's.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.quant.weight import FP8, FP8_MAX, RUN, Kind, Weight, pad_columns

MAX_VALUE = tl.constexpr(FP8_MAX)
MIN_AMAX = tl.constexpr(1e-12)  # keeps the scale of a group of zeros above 0
WHOLE_ROW = 2**30  # as a group: all of a token's channels


@dataclass(slots=True)
class QuantizedActivations:
    """Activations in FP8, as the kernel that made them wrote them for the GEMM that follows."""

    data: Tensor  # [tokens, width]
    scales: Tensor  # [groups, tokens]
    group: int
    dtype: torch.dtype  # of the values that they stand for
    plain: Tensor | None = None  # those values, if they were written too

    @staticmethod
    def empty(like: Tensor, shape: tuple[int, ...], group: int) -> "QuantizedActivations":
        tokens, width = shape
        scales = like.new_empty(cdiv(width, group), tokens, dtype=torch.float32)
        return QuantizedActivations(like.new_empty(shape, dtype=FP8), scales, group, like.dtype)

    @staticmethod
    def beside(plain: Tensor, group: int) -> "QuantizedActivations":
        """Room for a copy of `plain`."""
        quantized = QuantizedActivations.empty(plain, plain.shape, group)
        quantized.plain = plain
        return quantized

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def arguments(self) -> tuple[Tensor, Tensor]:
        """For a kernel that calls `store_quantized`."""
        return as_bytes(self.data), self.scales


Activations = Tensor | QuantizedActivations


def plain(x: Activations) -> Tensor:
    if isinstance(x, Tensor):
        return x
    assert x.plain is not None, "these activations were written only in FP8"
    return x.plain


def act_quant_group(weight: Weight) -> int:
    """The group by which this card quantises the weight's inputs, or 0 if it leaves them."""
    groups = {Kind.FP8_ROWS: WHOLE_ROW, Kind.FP8_BLOCKS: RUN}
    return groups.get(weight.kind, 0) if device.card().multiplies_fp8 else 0


def saturate_to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def as_bytes(x: Tensor) -> Tensor:
    """Cards before Hopper cannot compile a pointer to FP8."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def quantize_reference(x: Tensor, group: int) -> QuantizedActivations:
    size = min(group, x.shape[1])
    groups = pad_columns(x.float(), size).unflatten(1, (-1, size))
    scales = groups.abs().amax(2).clamp(min=MIN_AMAX.value) / FP8_MAX
    data = saturate_to_fp8(groups / scales[..., None]).flatten(1)[:, : x.shape[1]].contiguous()
    return QuantizedActivations(data, scales.T.contiguous(), group, x.dtype, plain=x)


@triton.jit
def to_fp8(x: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest FP8 values."""
    x = x.to(tl.float32)
    if HOPPER:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        magnitude = tl.minimum(tl.abs(x), MAX_VALUE)
        bits = magnitude.to(tl.int32, bitcast=True)
        # Round to even at the third fraction bit, then move the exponent's bias from 127 to 7.
        normal = (bits + 0x7FFFF + ((bits >> 20) & 1) >> 20) - (120 << 3)
        # Next to 2^14, float32's own rounding leaves multiples of the least subnormal.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (tl.where(magnitude < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def from_fp8(x: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """From bytes to float16 or bfloat16. Other types are left as they are."""
    if x.dtype != tl.uint8:
        return x
    elif HOPPER:
        # By way of float32, as the direct step from float16 to bfloat16 is a slow instruction.
        return x.to(tl.float8e4nv, bitcast=True).to(tl.float32).to(DTYPE)
    else:
        # Shift the exponent and the fraction into place. The factor then corrects the bias.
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
        low = from_fp8(words.to(tl.uint8), tl.float16, HOPPER)
        high = from_fp8((words >> 8).to(tl.uint8), tl.float16, HOPPER)
    return low, high


@triton.jit
def store_cached(places: tl.tensor, x: tl.tensor, mask: tl.tensor, HOPPER: tl.constexpr) -> None:
    """Write to a KV cache. The caller has applied any scale."""
    tl.store(places, to_fp8(x, HOPPER) if places.dtype.element_ty == tl.uint8 else x, mask)


@triton.jit
def store_quantized(data: tl.tensor, scales: tl.tensor, x: tl.tensor, token: tl.tensor,
                    tokens: tl.tensor, first: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr,
                    HOPPER: tl.constexpr, ADJACENT: tl.constexpr = 16) -> None:  # fmt: skip
    """`x` is whole groups of one token's channels, from `first` on, and zero past `N`.

    A thread stores ADJACENT of them. Unless it holds just those, they pass through shared memory.
    """
    SIZE: tl.constexpr = min(GROUP, x.shape[0])
    groups = tl.reshape(x, (x.shape[0] // SIZE, SIZE))
    scale = tl.maximum(tl.max(tl.abs(groups), 1), MIN_AMAX) / MAX_VALUE
    n = first + tl.arange(0, x.shape[0])
    group = first // SIZE + tl.arange(0, groups.shape[0])
    quantized = to_fp8(tl.reshape(groups * (1 / scale)[:, None], x.shape), HOPPER)
    tl.store(tl.max_contiguous(data + token * N + n, ADJACENT), quantized, n < N)
    tl.store(scales + group * tokens + token, scale, group * SIZE < N)


@triton.jit(do_not_specialize=["tokens"])
def _quantize(x: tl.tensor, data: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
              X_STRIDE: tl.constexpr, N: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
              HOPPER: tl.constexpr) -> None:  # fmt: skip
    """For activations whose own kernel did not quantise them. It is bound by memory."""
    pdl_launch_and_wait(HOPPER)
    first = tl.program_id(1) * BLOCK
    n = first + tl.arange(0, BLOCK)
    for token in range(tl.program_id(0).to(tl.int64), tokens, tl.num_programs(0)):
        row = tl.load(x + token * X_STRIDE + n, n < N, 0.0).to(tl.float32)
        store_quantized(data, scales, row, token, tokens, first, N, GROUP, HOPPER)


def choose_row_block(width: int, group: int) -> tuple[int, int]:
    """The channels of one program, which must hold a whole group, and its warps."""
    block = triton.next_power_of_2(width if group == WHOLE_ROW else min(width, 2048))
    return block, min(max(block // 512, 1), 16)


def quantize_triton(x: Tensor, group: int) -> QuantizedActivations:
    tokens, width = x.shape
    out = QuantizedActivations.beside(x, group)
    block, warps = choose_row_block(width, group)
    # An expert's rows are so short that starting a program for each would take most of the time.
    grid = (min(tokens, 64 * device.card().sms), cdiv(width, block))
    device.launch(
        _quantize, grid, x, *out.arguments(), tokens,
        X_STRIDE=x.stride(0), N=width, GROUP=group, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return out


def gemm_operand(x: Activations, weight: Weight) -> tuple[Tensor, Tensor | None]:
    """`x` as a GEMM with this weight takes it, and its scales if that is in FP8."""
    group = act_quant_group(weight)
    if not group:
        return plain(x), None
    if isinstance(x, Tensor) or x.group != group:
        x = quantize_triton(plain(x), group)
    return x.data, x.scales

"""Floats as integers, where that saves registers or instructions."""

import triton
import triton.language as tl


@triton.jit
def flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between a float32's bits and an integer that sorts as it does."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def bfloat16_pairs(words: tl.tensor) -> tl.tensor:
    """The first and the second value of each int32, in float32."""
    first = (words << 16).to(tl.float32, bitcast=True)
    second = (words & -0x10000).to(tl.float32, bitcast=True)
    return first, second

"""Unpacking 4-bit weights in registers, two to an instruction. `matrix` describes the packing."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # it runs no assembly


@triton.jit
def loading_order(n: tl.tensor) -> tl.tensor:
    """A load gives each warp 8 rows in turn, and a tensor core wants 16 that are adjacent."""
    return tl.reshape(tl.permute(tl.reshape(n, (n.shape[0] // 16, 2, 8)), (1, 0, 2)), n.shape)


@triton.jit
def as_operand(words: tl.tensor) -> tl.tensor:
    """Undo `loading_order` and the packing's order. With a warp for 16 rows, no data moves."""
    pieces = tl.reshape(words, (2, words.shape[0] // 16, 8, 4, 4, 2))
    return tl.reshape(tl.permute(pieces, (1, 0, 2, 4, 3, 5)), words.shape)


@triton.jit
def _pairs(words: tl.tensor, CODE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    bits = tl.inline_asm_elementwise(CODE, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def _int4(words: tl.tensor, scale: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr
          ) -> tl.tensor:  # fmt: skip
    # At the low end of this number's fraction, a code counts in ones.
    BASE: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
    if INTERPRETED:
        codes = (words >> 4 * NIBBLE & 15 | BASE).to(DTYPE, bitcast=True)
    else:
        codes = _pairs(words, _int4_code(NIBBLE, BASE), DTYPE)
    zero = (scale >> 16 | BASE).to(tl.int16).to(DTYPE, bitcast=True)
    return (codes - zero) * scale.to(tl.int16).to(tl.float16, bitcast=True).to(DTYPE)


@triton.constexpr_function
def _int4_code(nibble: int, base: int) -> str:
    return f"shr.b32 $0, $1, {4 * nibble}; lop3.b32 $0, $0, 0x000F000F, {base * 0x10001}, 0xEA;"


@triton.jit
def _fp4(words: tl.tensor, scales: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr
         ) -> tl.tensor:  # fmt: skip
    """A code's bits become the sign, the exponent's low end and the fraction's top."""
    HALF: tl.constexpr = tl.float16 == DTYPE
    if INTERPRETED:
        top = words.to(tl.uint16, bitcast=True) >> 4 * NIBBLE << 12
        codes = ((top | top >> 3) & 0x8E00).to(DTYPE, bitcast=True)
    else:
        codes = _pairs(words, _fp4_code(NIBBLE, HALF), DTYPE)
    first, second = _fp4_steps(scales, NIBBLE % 2 * 2, DTYPE)
    return codes * tl.where(tl.arange(0, 32)[None, :] < 16, first, second)


@triton.jit
def _fp4_steps(scales: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """This byte's scale and the next one's."""
    if INTERPRETED:
        first = ((scales >> 8 * BYTE & 0xFF) << 7).to(tl.int16)
        second = ((scales >> 8 * BYTE + 8 & 0xFF) << 7).to(tl.int16)
    else:
        CODE: tl.constexpr = _fp4_steps_code(BYTE, tl.float16 == DTYPE)
        first, second = tl.inline_asm_elementwise(
            CODE, "=h,=h,r", [scales], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    return first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)


@triton.constexpr_function
def _fp4_steps_code(byte: int, half: bool) -> str:
    placed = "128, 0" if half else f"16, {(224 << 7) * 0x10001}"
    code = f"prmt.b32 t, $2, 0, {0x4140 + byte * 0x101}; mad.lo.u32 t, t, {placed};"
    return f"{{ .reg .b32 t; {code} mov.b32 {{$0, $1}}, t; }}"


@triton.constexpr_function
def _fp4_code(nibble: int, half: bool) -> str:
    if half:
        top = f"shl.b32 t, $1, {12 - 4 * nibble}; and.b32 t, t, 0xF000F000;"
        return f"{{ .reg .b32 t; {top} shr.b32 $0, t, 3; lop3.b32 $0, $0, t, 0x8E008E00, 0xA8; }}"
    # One multiplication makes both shifted copies, which in bfloat16 do not overlap.
    odd = 4 * (nibble % 2)
    code = f"shr.b32 $0, $1, {nibble // 2 * 8}; and.b32 $0, $0, {0x000F000F << odd};"
    return f"{code} mul.lo.u32 $0, $0, {0x1040 >> odd}; and.b32 $0, $0, 0x81C081C0;"


@triton.jit
def _quarter(words: tl.tensor, scales: tl.tensor, NIBBLE: tl.constexpr, STEP: tl.constexpr,
             GROUP: tl.constexpr, FP4: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:  # fmt: skip
    scale = tl.load(scales + 32 * NIBBLE // GROUP * STEP)
    return _fp4(words, scale, NIBBLE, DTYPE) if FP4 else _int4(words, scale, NIBBLE, DTYPE)


@triton.jit
def unpack(words: tl.tensor, scales: tl.tensor, STEP: tl.constexpr, GROUP: tl.constexpr,
           FP4: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A run of scaled weights. FP4 comes out 128 times too small, which keeps it in range."""
    a = _quarter(words, scales, 0, STEP, GROUP, FP4, DTYPE)
    b = _quarter(words, scales, 1, STEP, GROUP, FP4, DTYPE)
    c = _quarter(words, scales, 2, STEP, GROUP, FP4, DTYPE)
    d = _quarter(words, scales, 3, STEP, GROUP, FP4, DTYPE)
    run = tl.permute(tl.join(tl.join(a, c), tl.join(b, d)), (0, 2, 3, 1))
    return tl.reshape(run, (words.shape[0], 128))

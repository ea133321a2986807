"""Unpacking 4-bit weights in registers, two to an instruction. `matrix` describes the packing."""

import triton
import triton.language as tl

from finback.kernels.device import INTERPRETED
from finback.kernels.quant import weight as matrix

RUN, RUN_WORDS = tl.constexpr(matrix.RUN), tl.constexpr(matrix.RUN // 4)
FP4_GAIN = tl.constexpr(128.0)  # its weights come out so much too small, which keeps them in range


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
    if INTERPRETED:
        bits = words.to(tl.int32)
        bits = bits << 3 * NIBBLE if NIBBLE < 3 else (bits >> 7 & 0xD8) * 0x821
        codes = (bits & 0x8000 | (bits & 0x1C0) << 3).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        codes = _pairs(words, _fp4_code(NIBBLE, tl.float16 == DTYPE), DTYPE)
    first, second = _fp4_steps((scales >> NIBBLE // 2 * 32).to(tl.int32), NIBBLE % 2 * 2, DTYPE)
    return codes * tl.where(tl.arange(0, RUN_WORDS)[None, :] < 16, first, second)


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
    code = f"shl.b32 t, $1, {3 * nibble};"
    if nibble == 3:  # one multiplication makes three shifted copies, which do not overlap
        code = "shr.b32 t, $1, 7; and.b32 t, t, 0x00D800D8; mul.lo.u32 t, t, 0x821;"
    code += " and.b32 $0, t, 0x81C081C0;"
    if half:  # its exponent ends three bits higher
        code += " and.b32 t, $0, 0x01C001C0; mad.lo.u32 $0, t, 7, $0;"
    return f"{{ .reg .b32 t; {code} }}"


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def _columns(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Cut into a power of two of equal pieces, side by side."""
    pieces = (x,)  # type: tuple
    for _ in tl.static_range(_log2(COUNT)):
        halves = ()  # type: tuple
        for i in tl.static_range(len(pieces)):
            both = tl.reshape(pieces[i], (x.shape[0], 2, pieces[i].shape[1] // 2))
            halves += tl.split(tl.permute(both, (0, 2, 1)))
        pieces = halves
    return pieces


@triton.jit
def _swap(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    """Transpose each block of OUTER by INNER pieces, which have KEPT elements."""
    blocks = tl.reshape(x, (x.numel // (OUTER * INNER * KEPT), OUTER, INNER, KEPT))
    return tl.reshape(tl.permute(blocks, (0, 2, 1, 3)), x.shape)


@triton.jit
def stored_order(x: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Between a tile's order of rows, along the last axis, and one that keeps pairs together."""
    return _swap(x, 2, 2, 1) if GATED else x


@triton.jit
def load_words(w: tl.tensor, n: tl.tensor, run: tl.tensor, ROW: tl.constexpr, RUNS: tl.constexpr,
               ONCE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """So many runs of rows `n`, from `run` on. Rows that are read only `ONCE` leave L2 first."""
    starts = (n // 2).to(tl.int64) * (2 * ROW) + run * (2 * RUN_WORDS)
    # A load gives each warp 8 rows in turn, and a tensor core wants 16 that are adjacent.
    pairs, _ = tl.split(tl.reshape(_swap(starts, n.numel // 16, 2, 8), (n.numel // 2, 2)))
    places = tl.multiple_of(w + pairs, 16)[:, None] + tl.arange(0, 2 * RUN_WORDS * RUNS)[None, :]
    return _columns(tl.load(places, eviction_policy="evict_first" if ONCE else ""), RUNS)


@triton.jit
def _as_operand(pairs: tl.tensor) -> tl.tensor:
    """Undo the load's order and the packing's. With a warp for 16 rows, no data moves."""
    pieces = tl.reshape(pairs, (2, pairs.shape[0] // 8, 8, 4, 4, 2))
    return tl.reshape(tl.permute(pieces, (1, 0, 2, 4, 3, 5)), (2 * pairs.shape[0], RUN_WORDS))


@triton.jit
def load_scales(rows: tl.tensor, run: tl.tensor, STEP: tl.constexpr, GROUP: tl.constexpr,
                GROUPS: tl.constexpr, LEAST: tl.constexpr = 1) -> tl.tensor:  # fmt: skip
    """A column for each group, from `run` on, and copies if there are fewer than `LEAST`."""
    group = tl.arange(0, max(GROUPS, LEAST))[:, None] % GROUPS
    places = (rows + run * (RUN // GROUP * STEP))[None, :] + group * STEP
    scales = tl.reshape(tl.load(tl.reshape(places, (places.numel,))), places.shape)
    return _columns(tl.trans(scales), places.shape[0])


@triton.jit
def add_run(acc: tl.tensor, runs: tl.tensor, scales: tl.tensor, WHICH: tl.constexpr,
            GROUP: tl.constexpr, x: tl.tensor) -> tl.tensor:  # fmt: skip
    """acc + weights @ x.T, for one of the loaded runs.

    A 3-D `acc` has a piece for each warp, which then multiplies without waiting for the others.
    """
    words, quarters = _as_operand(runs[WHICH]), ()  # type: tl.tensor, tuple
    for nibble in tl.static_range(4):
        scale = scales[(4 * WHICH + nibble) * RUN_WORDS // GROUP]
        if scale.dtype == tl.int64:
            quarters += (_fp4(words, scale, nibble, x.dtype),)
        else:
            quarters += (_int4(words, scale, nibble, x.dtype),)
    even, odd = tl.join(quarters[0], quarters[2]), tl.join(quarters[1], quarters[3])
    weights = tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 1)), (words.shape[0], RUN))
    if len(acc.shape) == 3:  # Triton gives its threads four inputs at a time, and ours hold two
        weights, x = _swap(weights, 2, 4, 2), _swap(x, 2, 4, 2)
        each = tl.broadcast_to(tl.trans(x)[None], (acc.shape[0], RUN, x.shape[0]))
        return tl.dot(tl.reshape(weights, (acc.shape[0], 16, RUN)), each, acc)
    else:
        return tl.dot(weights, tl.trans(x), acc)

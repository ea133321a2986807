"""Dequantising 4-bit weights in registers, two to an instruction. `weight` describes the packing.

Triton's interpreter runs no assembly, so each piece of PTX has a twin in plain operations.
"""

import triton
import triton.language as tl

from finback.kernels.device import INTERPRETED
from finback.kernels.quant import weight

RUN = tl.constexpr(weight.RUN)
RUN_WORDS = tl.constexpr(weight.RUN // 4)
# FP4 weights come out too small by this factor, which keeps them in range.
FP4_RESCALE = tl.constexpr(128.0)


@triton.jit
def _run_ptx(words: tl.tensor, PTX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """On two words at a time, which share a register."""
    bits = tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.int16, is_pure=True, pack=2)
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def _int4(words: tl.tensor, scale: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr
          ) -> tl.tensor:  # fmt: skip
    # At the low end of this number's fraction, a code counts in ones.
    BASE: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
    if INTERPRETED:
        codes = (words >> 4 * NIBBLE & 15 | BASE).to(DTYPE, bitcast=True)
    else:
        codes = _run_ptx(words, _int4_ptx(NIBBLE, BASE), DTYPE)
    zero = (scale >> 16 | BASE).to(tl.int16).to(DTYPE, bitcast=True)
    return (codes - zero) * scale.to(tl.int16).to(tl.float16, bitcast=True).to(DTYPE)


@triton.constexpr_function
def _int4_ptx(nibble: int, base: int) -> str:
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
        codes = _run_ptx(words, _fp4_ptx(NIBBLE, tl.float16 == DTYPE), DTYPE)
    four_scales = (scales >> NIBBLE // 2 * 32).to(tl.int32)
    first, second = _fp4_scales(four_scales, NIBBLE % 2 * 2, DTYPE)
    return codes * tl.where(tl.arange(0, RUN_WORDS)[None, :] < 16, first, second)


@triton.jit
def _fp4_scales(scales: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """This byte's scale and the next one's."""
    if INTERPRETED:
        first = ((scales >> 8 * BYTE & 0xFF) << 7).to(tl.int16)
        second = ((scales >> 8 * BYTE + 8 & 0xFF) << 7).to(tl.int16)
    else:
        PTX: tl.constexpr = _fp4_scales_ptx(BYTE, tl.float16 == DTYPE)
        first, second = tl.inline_asm_elementwise(
            PTX, "=h,=h,r", [scales], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    return first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)


@triton.constexpr_function
def _fp4_scales_ptx(byte: int, half: bool) -> str:
    placed = "128, 0" if half else f"16, {(224 << 7) * 0x10001}"
    code = f"prmt.b32 t, $2, 0, {0x4140 + byte * 0x101}; mad.lo.u32 t, t, {placed};"
    return f"{{ .reg .b32 t; {code} mov.b32 {{$0, $1}}, t; }}"


@triton.constexpr_function
def _fp4_ptx(nibble: int, half: bool) -> str:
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
def _split_columns(x: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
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
def _transpose_blocks(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr, KEPT: tl.constexpr
                      ) -> tl.tensor:  # fmt: skip
    """Transpose each block of OUTER by INNER pieces, which have KEPT elements."""
    blocks = tl.reshape(x, (x.numel // (OUTER * INNER * KEPT), OUTER, INNER, KEPT))
    return tl.reshape(tl.permute(blocks, (0, 2, 1, 3)), x.shape)


@triton.jit
def stored_order(x: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Between a tile's order of rows, along the last axis, and one that keeps pairs together."""
    return _transpose_blocks(x, 2, 2, 1) if GATED else x


@triton.jit
def load_words(w: tl.tensor, n: tl.tensor, run: tl.tensor, STRIDE: tl.constexpr,
               RUNS: tl.constexpr, EVICT: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A tuple of so many runs of rows `n`, from `run` on. `EVICT` has them leave L2 first."""
    starts = (n // 2).to(tl.int64) * (2 * STRIDE) + run * (2 * RUN_WORDS)
    # A load gives each warp 8 rows in turn, and a tensor core wants 16 that are adjacent.
    starts = _transpose_blocks(starts, n.numel // 16, 2, 8)
    pairs, _ = tl.split(tl.reshape(starts, (n.numel // 2, 2)))
    places = tl.multiple_of(w + pairs, 16)[:, None] + tl.arange(0, 2 * RUN_WORDS * RUNS)[None, :]
    return _split_columns(tl.load(places, eviction_policy="evict_first" if EVICT else ""), RUNS)


@triton.jit
def _as_operand(pairs: tl.tensor) -> tl.tensor:
    """Undo the load's order and the packing's. With a warp for 16 rows, no data moves."""
    pieces = tl.reshape(pairs, (2, pairs.shape[0] // 8, 8, 4, 4, 2))
    return tl.reshape(tl.permute(pieces, (1, 0, 2, 4, 3, 5)), (2 * pairs.shape[0], RUN_WORDS))


@triton.jit
def load_scales(rows: tl.tensor, run: tl.tensor, STRIDE: tl.constexpr, GROUP: tl.constexpr,
                GROUPS: tl.constexpr, MIN_GROUPS: tl.constexpr = 1) -> tl.tensor:  # fmt: skip
    """A column for each group, from `run` on, and copies if there are fewer than `MIN_GROUPS`."""
    group = tl.arange(0, max(GROUPS, MIN_GROUPS))[:, None] % GROUPS
    places = (rows + run * (RUN // GROUP * STRIDE))[None, :] + group * STRIDE
    scales = tl.reshape(tl.load(tl.reshape(places, (places.numel,))), places.shape)
    return _split_columns(tl.trans(scales), places.shape[0])


@triton.jit
def unpack_run(runs: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, GROUP: tl.constexpr,
               DTYPE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """One of the loaded runs, as [rows, RUN]."""
    words = _as_operand(runs[INDEX])
    quarters = ()  # type: tuple
    for nibble in tl.static_range(4):
        scale = scales[(4 * INDEX + nibble) * RUN_WORDS // GROUP]
        if scale.dtype == tl.int64:
            quarters += (_fp4(words, scale, nibble, DTYPE),)
        else:
            quarters += (_int4(words, scale, nibble, DTYPE),)
    even = tl.join(quarters[0], quarters[2])
    odd = tl.join(quarters[1], quarters[3])
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 1)), (words.shape[0], RUN))


@triton.jit
def dot_run(acc: tl.tensor, runs: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr,
            GROUP: tl.constexpr, x: tl.tensor) -> tl.tensor:  # fmt: skip
    """acc + weights @ x.T, for one of the loaded runs.

    A 3-D `acc` has a piece for each warp, which then multiplies without waiting for the others.
    """
    weights = unpack_run(runs, scales, INDEX, GROUP, x.dtype)
    if len(acc.shape) == 3:  # Triton gives its threads four inputs at a time, and ours hold two
        weights = _transpose_blocks(weights, 2, 4, 2)
        x = _transpose_blocks(x, 2, 4, 2)
        x_per_warp = tl.broadcast_to(tl.trans(x)[None], (acc.shape[0], RUN, x.shape[0]))
        return tl.dot(tl.reshape(weights, (acc.shape[0], 16, RUN)), x_per_warp, acc)
    else:
        return tl.dot(weights, tl.trans(x), acc)

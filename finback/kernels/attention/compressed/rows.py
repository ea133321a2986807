"""A cached row: how it is rotated, rounded, stored and found. The kernels beside this share it.

A cache is [pages, 1, entries, width], and its pages need not be neighbours in memory. An entry's
slot is page * entries + its place in the page. Rope turns a row's last values, in adjacent pairs.

The model was trained with its caches rounded, and an FP8 cache rounds them in the same way:

    a row         E4M3, with a power of two for each 64 values. The rotary 64 are bfloat16
    an index key  turned by a Hadamard matrix, then E2M1, with a power of two for each 32 values

Such a row is bytes: its codes, its rotary part, then its scales in bfloat16. An index key is held
as E4M3 with no scale, which is exact for groups whose largest value lies between 2^-5 and 384.

V4.1 turns no index key, and rounds the rotary part of a row as it does the rest:

    a window's row    E4M3, with a power of two for each 32 values
    a compressed row  E2M1, with an E4M3 scale for each 16 values

Both are held as fine rows: an E4M3 code for each value, then a bfloat16 scale for each 16. Packing
E2M1 would not enlarge the pool, as the windows set the size of a page. The type of a cache tells
the two models' rows apart: V4's are unsigned bytes, and fine rows are signed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import cdiv
from finback.kernels.attention.rope_cache import rotate_reference
from finback.kernels.quant.fp8 import MAX_VALUE, as_bytes, from_fp8, saturate_to_fp8, to_fp8
from finback.kernels.quant.weight import E2M1, FP8, FP8_MAX

GROUP = tl.constexpr(64)  # of a rounded row's values. The rotary part must be one such group
KEY_GROUP = tl.constexpr(32)
FINE_ROWS = torch.int8
FINE_GROUP = tl.constexpr(16)
WINDOW_GROUP = tl.constexpr(32)  # of a fine row in a window
MIN_E4M3 = tl.constexpr(2.0**-9)
MIN_AMAX = tl.constexpr(1e-4)  # of a row's group, as in DeepSeek's code
MIN_KEY_AMAX = tl.constexpr(1e-30)
E2M1_MAX = tl.constexpr(float(E2M1[-1]))


def rounded_row_bytes(width: int) -> int:
    """Padded to whole loads of 16 bytes: 592 for 512 values."""
    return width + GROUP.value + cdiv(2 * width // GROUP.value, 16) * 16


def fine_row_bytes(width: int) -> int:
    return width + cdiv(2 * width // FINE_GROUP.value, 16) * 16


def rotate_tail_reference(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is [rows, heads, width], and `angles` has a row for each of its rows."""
    rest, turning = x.tensor_split([-angles.shape[1]], dim=2)
    return torch.cat([rest, rotate_reference(turning, angles, interleaved=True)], dim=2)


def _scales_reference(groups: Tensor, largest: float, min_amax: float) -> Tensor:
    """For each group, the least power of two that brings its values within `largest`."""
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=min_amax)
    return (amax.double() / largest).log2().ceil().exp2().float()


def _nearest_e2m1_reference(x: Tensor) -> Tensor:
    steps = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / steps).round() * steps


def round_key_reference(x: Tensor, turns: bool = True) -> Tensor:
    """Index keys or queries, in float32."""
    x = x.float()
    if turns:
        hadamard = x.new_ones(1, 1)
        while len(hadamard) < x.shape[-1]:
            hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
        x = x @ hadamard * len(hadamard) ** -0.5
    groups = x.unflatten(-1, (-1, KEY_GROUP.value))
    scales = _scales_reference(groups, E2M1_MAX.value, MIN_KEY_AMAX.value)
    return (_nearest_e2m1_reference(groups / scales) * scales).flatten(-2)


def _encode_fine_reference(rows: Tensor, is_compressed: bool) -> Tensor:
    if is_compressed:
        groups = rows.float().unflatten(1, (-1, FINE_GROUP.value))
        least = groups.abs().amax(2, keepdim=True) / E2M1_MAX.value
        scales = saturate_to_fp8(least.clamp(min=MIN_E4M3.value)).float()
        codes = _nearest_e2m1_reference((groups / scales).clamp(-E2M1_MAX.value, E2M1_MAX.value))
    else:
        groups = rows.float().unflatten(1, (-1, WINDOW_GROUP.value))
        scales = _scales_reference(groups, FP8_MAX, MIN_AMAX.value)
        codes = groups / scales
        scales = scales.repeat_interleave(WINDOW_GROUP.value // FINE_GROUP.value, 1)
    parts = (saturate_to_fp8(codes), scales.bfloat16())
    return torch.cat([part.flatten(1).view(FINE_ROWS) for part in parts], dim=1)


def _decode_fine_reference(stored: Tensor, width: int) -> Tensor:
    codes, scales = stored.tensor_split([width], -1)
    groups = codes.view(FP8).float().unflatten(-1, (-1, FINE_GROUP.value))
    return (groups * scales.view(torch.bfloat16)[..., : groups.shape[-2], None]).flatten(-2)


def round_as_window_reference(x: Tensor) -> Tensor:
    """What a fine row of a window would give back, for each row of `x`."""
    stored = _encode_fine_reference(x.flatten(0, -2), is_compressed=False)
    return _decode_fine_reference(stored, x.shape[-1]).view_as(x)


def _encode_reference(rows: Tensor) -> Tensor:
    groups = rows.float().unflatten(1, (-1, GROUP.value))
    scales = _scales_reference(groups, FP8_MAX, MIN_AMAX.value)
    parts = [
        saturate_to_fp8(groups / scales)[:, :-1].flatten(1).view(torch.uint8),
        groups[:, -1].bfloat16().contiguous().view(torch.uint8),
        scales[..., 0].bfloat16().view(torch.uint8),
    ]
    return torch.cat(parts, dim=1)


def _decode_reference(stored: Tensor, width: int) -> Tensor:
    codes, rest = stored.tensor_split([width - GROUP.value], -1)
    rotary, scales = rest.view(torch.bfloat16).tensor_split([GROUP.value], -1)
    groups = codes.view(FP8).float().unflatten(-1, (-1, GROUP.value))
    scales = scales[..., : groups.shape[-2], None]
    return torch.cat([(groups * scales).flatten(-2), rotary], dim=-1)


def write_rows_reference(cache: Tensor, slots: Tensor, rows: Tensor, shared: bool = False) -> None:
    """The cache's type tells how to round: bytes are rounded rows, and FP8 rounded index keys.

    `shared` marks V4.1's compressed rows and its keys.
    """
    if cache.dtype == torch.uint8:
        rows = _encode_reference(rows)
    elif cache.dtype == FINE_ROWS:
        rows = _encode_fine_reference(rows, is_compressed=shared)
    elif cache.dtype == FP8:
        rows = saturate_to_fp8(round_key_reference(rows, turns=not shared))
    entries = cache.shape[2]
    stored = as_bytes(rows.to(cache.dtype))
    as_bytes(cache)[slots // entries, 0, slots % entries, : rows.shape[1]] = stored


def read_rows_reference(cache: Tensor, slots: Tensor, width: int) -> Tensor:
    """In float32, with zeros where the slot is -1."""
    entries = cache.shape[2]
    stored = cache[slots // entries, 0, slots % entries]
    decode = {torch.uint8: _decode_reference, FINE_ROWS: _decode_fine_reference}.get(cache.dtype)
    rows = decode(stored, width) if decode else stored.float()
    return rows.masked_fill_((slots < 0)[..., None], 0)


def layout_of(cache: Tensor) -> tuple[int, int, int]:
    """For `entry_at`."""
    return cache.stride(0), cache.shape[2], cache.shape[3]


@triton.jit
def entry_at(cache: tl.tensor, slot: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return cache + (slot // LAYOUT[1]).to(tl.int64) * LAYOUT[0] + slot % LAYOUT[1] * LAYOUT[2]


@triton.jit
def rms_normalized(x: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + EPS)[:, None]


@triton.jit
def rotate_tail(x: tl.tensor, angles: tl.tensor, ROPE: tl.constexpr, BACK: tl.constexpr = False,
                pairs: tl.tensor = None) -> tl.tensor:  # fmt: skip
    """`x` is [heads, width] in float32, and `angles` points to its position's, or each head's.

    A Gluon kernel makes its own ranges, so it gives `pairs`: the one over half of the width.
    """
    PAIRS: tl.constexpr = x.shape[1] // 2
    if pairs is None:
        pairs = tl.arange(0, PAIRS)
    pair = pairs[None, :] - (PAIRS - ROPE // 2)
    cos = tl.load(angles + pair, pair >= 0, 1.0)
    sin = tl.load(angles + ROPE // 2 + pair, pair >= 0, 0.0)
    if BACK:
        sin = -sin
    even, odd = tl.split(tl.reshape(x, (x.shape[0], PAIRS, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def _power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_to_fit(groups: tl.tensor, LARGEST: tl.constexpr, LEAST_AMAX: tl.constexpr) -> tl.tensor:
    """Each row over the least power of two that brings it within LARGEST, and that power."""
    amax = tl.maximum(tl.max(tl.abs(groups), 1), LEAST_AMAX)
    exponent = (tl.div_rn(amax, LARGEST).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    return groups * _power_of_two(254 - exponent)[:, None], _power_of_two(exponent)


@triton.jit
def _nearest_e2m1(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    # Next to 2^23 steps, float32's own rounding leaves whole steps, and breaks ties to even.
    offset = tl.where(size < 2, 2.0**22, tl.where(size < 4, 2.0**23, 2.0**24))
    size = (size + offset) - offset
    return tl.where(x < 0, -size, size)


@triton.jit
def round_key(x: tl.tensor, TURNS: tl.constexpr = True) -> tl.tensor:
    """Index keys or queries, [heads, width] in float32."""
    HEADS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    if TURNS:  # the fast Hadamard transform, in the form whose stages are all alike
        for stage in tl.static_range(16):
            if 2**stage < WIDTH:
                even, odd = tl.split(tl.reshape(x, (HEADS, WIDTH // 2, 2)))
                x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), x.shape)
        x *= WIDTH**-0.5
    groups = tl.reshape(x, (HEADS * WIDTH // KEY_GROUP, KEY_GROUP))
    scaled, scales = scale_to_fit(groups, E2M1_MAX, MIN_KEY_AMAX)
    return tl.reshape(_nearest_e2m1(scaled) * scales[:, None], (HEADS, WIDTH))


@triton.jit
def round_as_window(x: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """`x` is [heads, width] in float32."""
    groups = tl.reshape(x, (x.shape[0] * x.shape[1] // WINDOW_GROUP, WINDOW_GROUP))
    scaled, scales = scale_to_fit(groups, MAX_VALUE, MIN_AMAX)
    codes = from_fp8(to_fp8(scaled, HOPPER), tl.float16, HOPPER).to(tl.float32)
    return tl.reshape(codes * scales[:, None], x.shape)


@triton.jit
def _store_fine_row(start: tl.tensor, row: tl.tensor, IS_COMPRESSED: tl.constexpr,
                    HOPPER: tl.constexpr) -> None:  # fmt: skip
    WIDTH: tl.constexpr = row.shape[1]
    if IS_COMPRESSED:
        groups = tl.reshape(row, (WIDTH // FINE_GROUP, FINE_GROUP))
        least = tl.maximum(tl.div_rn(tl.max(tl.abs(groups), 1), E2M1_MAX), MIN_E4M3)
        scales = from_fp8(to_fp8(least, HOPPER), tl.float16, HOPPER).to(tl.float32)
        scaled = tl.div_rn(groups, tl.broadcast_to(scales[:, None], groups.shape))
        codes = _nearest_e2m1(tl.minimum(tl.maximum(scaled, -E2M1_MAX), E2M1_MAX))
    else:
        groups = tl.reshape(row, (WIDTH // WINDOW_GROUP, WINDOW_GROUP))
        codes, scales = scale_to_fit(groups, MAX_VALUE, MIN_AMAX)
        scales = tl.interleave(scales, scales)
    code_bytes = tl.reshape(to_fp8(codes, HOPPER), (WIDTH,)).to(tl.int8, bitcast=True)
    tl.store(start + tl.arange(0, WIDTH), code_bytes)
    scale_places = (start + WIDTH).to(tl.pointer_type(tl.bfloat16))
    tl.store(scale_places + tl.arange(0, WIDTH // FINE_GROUP), scales)


@triton.jit
def store_row(start: tl.tensor, row: tl.tensor, HOPPER: tl.constexpr, SHARED: tl.constexpr = False
              ) -> None:  # fmt: skip
    """`row` is [1, width] in float32. It is rounded as in `write_rows_reference`."""
    WIDTH: tl.constexpr = row.shape[1]
    if start.dtype.element_ty == tl.uint8:
        LAST: tl.constexpr = WIDTH // GROUP - 1
        group = tl.arange(0, LAST + 1)
        places = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        groups = tl.reshape(row, places.shape)
        scaled, scales = scale_to_fit(groups, MAX_VALUE, MIN_AMAX)
        tl.store(start + places, to_fp8(scaled, HOPPER), (group < LAST)[:, None])
        rotary = (start + LAST * GROUP).to(tl.pointer_type(tl.bfloat16))
        tl.store(rotary + (places - LAST * GROUP), groups, (group == LAST)[:, None])
        tl.store(rotary + GROUP + group, scales)
    elif start.dtype.element_ty == tl.int8:
        _store_fine_row(start, row, SHARED, HOPPER)
    else:
        tl.store(start + tl.arange(0, WIDTH)[None, :], row)


@triton.jit
def load_rows(starts: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr, HOPPER: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """[rows, WIDTH]. A rounded row's values are exact in bfloat16."""
    if starts.dtype.element_ty == tl.uint8:
        LAST: tl.constexpr = WIDTH // GROUP - 1
        group = tl.arange(0, LAST + 1)[None, :, None]
        place = tl.arange(0, GROUP)[None, None, :]
        rows = starts[:, None, None]
        codes = from_fp8(tl.load(rows + (group * GROUP + place)), DTYPE, HOPPER)
        rest = (rows + LAST * GROUP).to(tl.pointer_type(tl.bfloat16))
        rotary = tl.load(rest + place)
        scales = tl.load(rest + (GROUP + group))
        if tl.bfloat16 != DTYPE:
            scales = scales.to(tl.float32).to(DTYPE)
            rotary = rotary.to(tl.float32).to(DTYPE)
        return tl.reshape(tl.where(group < LAST, codes * scales, rotary), (starts.shape[0], WIDTH))
    elif starts.dtype.element_ty == tl.int8:
        group = tl.arange(0, WIDTH // FINE_GROUP)[None, :, None]
        rows = starts[:, None, None]
        code_bytes = tl.load(rows + (group * FINE_GROUP + tl.arange(0, FINE_GROUP)[None, None, :]))
        codes = from_fp8(code_bytes.to(tl.uint8, bitcast=True), DTYPE, HOPPER)
        scales = tl.load((rows + WIDTH).to(tl.pointer_type(tl.bfloat16)) + group)
        if tl.bfloat16 != DTYPE:
            scales = scales.to(tl.float32).to(DTYPE)
        return tl.reshape(codes * scales, (starts.shape[0], WIDTH))
    else:
        return tl.load(starts[:, None] + tl.arange(0, WIDTH)[None, :])

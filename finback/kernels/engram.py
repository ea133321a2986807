"""Engram's lookup and its gate. `layers.engram` has the idea.

    history  [pages, 1, PAGE, 1] in int32, in the window's table: each cached token's class
    table    [rows, width] in host memory, with E8M0 scales of [rows, width / 32] if it is in FP8
    out      [tokens, heads, width]

With a_0 a token's class, a_i that of the i-th token before it, and M the multipliers:

    h_n = a_0 M_0 xor ... xor a_n M_n

Each n from 1 on has an equal share of the heads. A head has as many rows of the table as its prime,
and reads the one at h_n modulo that. The host does not know a step's newest tokens, so all of this
happens on the device. Classes are cached by a launch of their own, since a prefix hit may be on a
page which this very step fills.

The lookup is bound by the link to the host, which a GPU reads as it does its own memory. The gate
is bound by memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm

from finback.arrays import cdiv
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention.batch import Batch
from finback.kernels.attention.compressed.rows import entry_at, layout_of
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.norm import choose_norm_block
from finback.kernels.quant.fp8 import as_bytes, from_fp8

SCALE_GROUP = tl.constexpr(32)
# A real hash has no sign. One of a page that was never written must stay inside the table too.
NO_SIGN = tl.constexpr(2**63 - 1)
MIN_MATCH = tl.constexpr(1e-6)
BLOCK_TOKENS = 256


class NgramTable(NamedTuple):
    classes: Tensor  # [vocabulary] in int32
    pad_token: int
    multipliers: Tensor  # this and the next two are int64
    primes: Tensor  # [heads]
    first_rows: Tensor  # [heads]
    values: Tensor
    scales: Tensor | None


def table_rows_reference(ngrams: Tensor, table: NgramTable) -> Tensor:
    """[tokens, heads], from each token's class and those before it, the newest first."""
    products = (ngrams * table.multipliers).unbind(1)
    hashes = [products[0]]
    for product in products[1:]:
        hashes.append(hashes[-1] ^ product)
    heads_each = len(table.primes) // (len(products) - 1)
    by_head = torch.stack(hashes[1:], dim=1).repeat_interleave(heads_each, 1)
    return (by_head & NO_SIGN.value) % table.primes + table.first_rows


def look_up_reference(
    out: Tensor, tokens: Tensor, table: NgramTable, history: Tensor, batch: Batch, window: int
) -> None:
    """Cache the tokens' classes, and read their rows. Padding gets zeros."""
    page_offsets, slots = batch.by_window[window]
    live = slots >= 0
    history[slots[live] // PAGE, 0, slots[live] % PAGE, 0] = table.classes[tokens[live]]
    back = torch.arange(len(table.multipliers), device=out.device)
    earlier = batch.positions[live, None] - back
    pages = batch.pages[page_offsets[live, None] + earlier.clamp(min=0) // PAGE]
    cached = history[pages, 0, earlier % PAGE, 0]
    ngrams = torch.where(earlier >= 0, cached, table.classes[table.pad_token])
    rows = table_rows_reference(ngrams, table).cpu()
    values = as_bytes(table.values)[rows].view(table.values.dtype).float()
    if table.scales is not None:
        scales = table.scales.view(torch.uint8)[rows].view(table.scales.dtype).float()
        values *= scales.repeat_interleave(SCALE_GROUP.value, 2)
    out.zero_()
    out[live] = values.to(out)


def add_gated_reference(
    streams: Tensor, keys_and_value: Tensor, weights: Tensor, eps: float
) -> None:
    """Add the value to each of [tokens, streams, width], as far as that stream matches its key.

    `weights` is [2 * streams, width]: those of the streams' norms, then those of the keys'.
    """
    _, num_streams, width = streams.shape
    keys, value = keys_and_value.float().unflatten(1, (-1, width)).split(num_streams, dim=1)
    stream_weights, key_weights = weights.float().chunk(2)
    queries = rms_norm(streams.float(), (width,), None, eps) * stream_weights
    match = (queries * rms_norm(keys, (width,), None, eps) * key_weights).sum(2) * width**-0.5
    gate = match.abs().clamp(min=MIN_MATCH.value).sqrt().copysign(match).sigmoid()
    streams.copy_(streams + gate[..., None] * value)


@triton.jit(do_not_specialize=["num_tokens"])
def _cache_classes(tokens: tl.tensor, classes: tl.tensor, history: tl.tensor, slots: tl.tensor,
                   num_tokens: tl.tensor, HISTORY: tl.constexpr, BLOCK: tl.constexpr,
                   HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_launch_and_wait(HOPPER)
    slot = tl.load(slots + token, token < num_tokens, -1)
    own_classes = tl.load(classes + tl.load(tokens + token, slot >= 0, 0))
    tl.store(entry_at(history, slot, HISTORY), own_classes, slot >= 0)


@triton.jit(do_not_specialize=["num_tokens"])
def _look_up(out: tl.tensor, values: tl.tensor, scales: tl.tensor, classes: tl.tensor,
             multipliers: tl.tensor, primes: tl.tensor, first_rows: tl.tensor, history: tl.tensor,
             positions: tl.tensor, page_offsets: tl.tensor, slots: tl.tensor, pages: tl.tensor,
             num_tokens: tl.tensor, HISTORY: tl.constexpr, PAD_TOKEN: tl.constexpr,
             LONGEST: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
             HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Programs take the tokens in turn."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None, None]
    group = tl.arange(0, WIDTH // SCALE_GROUP)[None, :, None]
    d = group * SCALE_GROUP + tl.arange(0, SCALE_GROUP)[None, None, :]
    reach = 1 + head // (HEADS // (LONGEST - 1))  # how many earlier tokens each head hashes
    prime = tl.load(primes + head, head < HEADS, 1)
    first_row = tl.load(first_rows + head, head < HEADS, 0)
    pad_class = tl.load(classes + PAD_TOKEN)
    pdl_launch_and_wait(HOPPER)
    for token in range(tl.program_id(0).to(tl.int64), num_tokens, tl.num_programs(0)):
        live = tl.load(slots + token) >= 0
        position = tl.load(positions + token)
        page_table = pages + tl.load(page_offsets + token)
        hashes = tl.zeros(head.shape, tl.int64)
        for back in tl.static_range(LONGEST):
            exists = live & (position >= back)
            page = tl.load(page_table + (position - back) // PAGE, exists, 0)
            place = entry_at(history, page * PAGE + (position - back) % PAGE, HISTORY)
            product = tl.load(place, exists, pad_class).to(tl.int64) * tl.load(multipliers + back)
            hashes ^= tl.where(back <= reach, product, 0)
        row = (hashes & NO_SIGN) % prime + first_row
        wanted = live & (head < HEADS)
        found = from_fp8(tl.load(values + row * WIDTH + d, wanted, 0), tl.float16, HOPPER)
        if scales is not None:
            exponents = tl.load(scales + row * (WIDTH // SCALE_GROUP) + group, wanted, 0)
            found = found.to(tl.float32) * (exponents.to(tl.int32) << 23).to(
                tl.float32, bitcast=True
            )
        tl.store(out + (token * HEADS + head) * WIDTH + d, found, head < HEADS)


@triton.jit
def _add_gated(streams: tl.tensor, keys_and_value: tl.tensor, weights: tl.tensor,
               EPS: tl.constexpr, STREAMS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
               HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: tokens, then streams."""
    token = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1)
    n = tl.arange(0, BLOCK)
    live = n < N
    w = tl.load(weights + stream * N + n, live, 0.0).to(tl.float32)
    w *= tl.load(weights + (STREAMS + stream) * N + n, live, 0.0).to(tl.float32)
    places = streams + (token * STREAMS + stream) * N + n
    own = keys_and_value + token * ((STREAMS + 1) * N) + n
    pdl_launch_and_wait(HOPPER)
    x = tl.load(places, live, 0.0).to(tl.float32)
    key = tl.load(own + stream * N, live, 0.0).to(tl.float32)
    match = tl.sum(x * w * key) * N**-0.5
    match *= tl.rsqrt(tl.sum(x * x) / N + EPS)
    match *= tl.rsqrt(tl.sum(key * key) / N + EPS)
    root = tl.sqrt(tl.maximum(tl.abs(match), MIN_MATCH))
    gate = tl.sigmoid(tl.where(match < 0, -root, root))
    tl.store(places, x + gate * tl.load(own + STREAMS * N, live, 0.0).to(tl.float32), live)


def look_up_triton(
    out: Tensor, tokens: Tensor, table: NgramTable, history: Tensor, batch: Batch, window: int
) -> None:
    num_tokens, heads, width = out.shape
    page_offsets, slots = batch.by_window[window]
    device.launch(
        _cache_classes, (cdiv(num_tokens, BLOCK_TOKENS),),
        tokens, table.classes, history, slots, num_tokens,
        HISTORY=layout_of(history), BLOCK=BLOCK_TOKENS,
    )  # fmt: skip
    scales = None if table.scales is None else table.scales.view(torch.uint8)
    # Its programs mostly wait, so they leave half of the SMs to the layers that run meanwhile.
    programs = min(num_tokens, device.card().sms // 2)
    device.launch(
        _look_up, (programs,), out, as_bytes(table.values), scales, table.classes,
        table.multipliers, table.primes, table.first_rows, history,
        batch.positions, page_offsets, slots, batch.pages, num_tokens,
        HISTORY=layout_of(history), PAD_TOKEN=table.pad_token, LONGEST=len(table.multipliers),
        HEADS=heads, WIDTH=width, PAGE=PAGE, num_warps=8, num_stages=1,
    )  # fmt: skip


def add_gated_triton(streams: Tensor, keys_and_value: Tensor, weights: Tensor, eps: float) -> None:
    tokens, num_streams, width = streams.shape
    block, warps = choose_norm_block(width)
    device.launch(
        _add_gated, (tokens, num_streams), streams, keys_and_value, weights,
        EPS=eps, STREAMS=num_streams, N=width, BLOCK=block, num_warps=warps,
    )  # fmt: skip


look_up = device.dispatch(look_up_triton, look_up_reference)
add_gated = device.dispatch(add_gated_triton, add_gated_reference)

"""One step's tokens as the kernels see them: int32 arrays in one buffer, planned on the host.

Kernels read every count from this buffer, so a CUDA graph captured over a layout serves any
step that fits it. Tokens are in three runs: those for the decode kernel, those for the prefill
kernel, then padding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.attention.decode_plan import ITEM_FIELDS, plan_decode
from finback.kernels.attention.prefill_plan import (
    PREFILL_TILE,
    TILE_FIELDS,
    most_pieces,
    plan_prefill,
)
from finback.kernels.attention.tiling import Tiling

# Takes q, q_rope, keys, values and out, as `decode_attention` does.
DecodeKernel = Callable[[Tensor, Tensor | None, Tensor, Tensor | None, Tensor], None]


class Sequences(NamedTuple):
    """A step's sequences, short chunks first. `pages` holds each one's pages in turn."""

    starts: Array  # tokens that already have KV
    counts: Array  # new tokens
    pages: Array

    @property
    def page_counts(self) -> Array:
        return -(-(self.starts + self.counts) // PAGE)

    def prefill_pages(self, tiling: Tiling) -> int:
        return int(self.page_counts[self.counts > tiling.short_chunk].sum())


@dataclass(frozen=True)
class BatchShape:
    tokens: int
    prefill_pages: int  # room for the contexts of long chunks; 0 leaves the prefill kernel out
    tiling: Tiling

    @property
    def prefill_heads(self) -> int:
        return self.tiling.prefill_heads(self.prefill_pages)

    @property
    def prefill_pieces(self) -> int:
        return most_pieces(self.tiling.sms, self.prefill_heads)

    @property
    def prefill_part_slots(self) -> int:
        return self.prefill_pieces * min(self.tokens, PREFILL_TILE)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        tokens, programs = self.tokens, self.tiling.decode.programs
        counts = ("count", "decodes", "decode_split_count", "prefill_split_count", "tile_count")
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(counts, (1,))
        shapes |= {"prefill_range": (2,), "shares": (programs + 1,)}
        shapes |= dict.fromkeys(("tokens", "positions", "bases", "slots"), (tokens,))
        for kernel in ("decode", "prefill"):
            shapes |= {f"{kernel}_starts": (tokens + 1,), f"{kernel}_splits": (tokens,)}
        tiles = tokens // self.tiling.short_chunk + most_pieces(self.tiling.sms, heads=1)
        return shapes | {
            "items": (2 * tokens + programs, ITEM_FIELDS),
            "tiles": (tiles, TILE_FIELDS),
        }

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Where each array begins. Kernels are compiled for 16-byte alignment."""
        sizes = (-(-math.prod(shape) // 4) * 4 for shape in self.shapes.values())
        return dict(zip([*self.shapes, "pages"], accumulate(sizes, initial=0), strict=True))

    def holds(self, other: "BatchShape") -> bool:
        return self.tokens >= other.tokens and self.prefill_pages >= other.prefill_pages

    def size(self, pages: int) -> int:
        return self.offsets["pages"] + pages

    def write(self, buffer: Array, tokens: Array, sequences: Sequences) -> None:
        slots = self.offsets["slots"]
        buffer[:slots] = 0
        buffer[slots : slots + self.tokens] = -1
        for name, array in (_plan(sequences, self) | {"tokens": tokens}).items():
            buffer[self.offsets[name] :][: np.size(array)] = np.ravel(array)

    def view(self, buffer: Tensor, other_decode: DecodeKernel | None = None) -> "Batch":
        arrays = {
            name: buffer[self.offsets[name] :][: math.prod(shape)].view(shape)
            for name, shape in self.shapes.items()
        }
        decode, prefill = (
            SplitKV(*(arrays.pop(f"{kernel}_{name}") for name in SplitKV._fields))
            for kernel in ("decode", "prefill")
        )
        return Batch(
            self, other_decode, decode, prefill, pages=buffer[self.offsets["pages"] :], **arrays
        )


class SplitKV(NamedTuple):
    """Where an attention kernel leaves partial results. A query that has one has no slots."""

    starts: Tensor  # each query's first slot
    splits: Tensor  # the queries that have slots
    split_count: Tensor


@dataclass(frozen=True)
class Batch:
    layout: BatchShape
    other_decode: DecodeKernel | None  # another library's, already planned for this step
    decode_parts: SplitKV
    prefill_parts: SplitKV
    count: Tensor  # tokens that are not padding
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's KV goes; -1 for padding
    bases: Tensor  # where each token's sequence begins in `pages`
    pages: Tensor

    decodes: Tensor  # tokens for the decode kernel; `plan_decode` explains the next two
    shares: Tensor
    items: Tensor

    tiles: Tensor  # of the prefill kernel: see `plan_prefill`
    tile_count: Tensor
    prefill_range: Tensor  # the part of `pages` that the tiles use


def _plan(sequences: Sequences, layout: BatchShape) -> dict[str, Array | int]:
    (starts, counts, pages), tiling = sequences, layout.tiling
    bases = starts_of(sequences.page_counts)
    positions, token_bases = ragged_range(starts, counts), np.repeat(bases, counts)
    short = int((counts <= tiling.short_chunk).sum())
    decodes = int(counts[:short].sum())
    plan: dict[str, Array | int] = {
        "count": len(positions),
        "positions": positions,
        "slots": pages[token_bases + positions // PAGE] * PAGE + positions % PAGE,
        "bases": token_bases,
        "pages": pages,
        "decodes": decodes,
        **plan_decode(token_bases[:decodes], positions[:decodes] + 1, pages, tiling.decode),
    }
    if short < len(counts):
        chunks = (starts[short:], counts[short:], bases[short:])
        plan |= plan_prefill(decodes, *chunks, layout.prefill_pieces)
        plan["prefill_range"] = np.array([bases[short], len(pages)])
    return plan

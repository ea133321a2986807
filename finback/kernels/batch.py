"""One step's tokens as the kernels see them: int32 arrays in one buffer, planned on the host.

Kernels read every count from this buffer, so a CUDA graph captured over a layout serves any
step that fits it. Tokens are in three runs: those for the decode kernel, those for the prefill
kernel, then padding.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.decode_plan import ITEM_FIELDS, DecodeTiling, plan_decode

SHORT_CHUNK = 16  # up to here a chunk's tokens attend as decodes, which split a long context
PREFILL_TILE = 128  # queries of one prefill program


class Sequences(NamedTuple):
    """A step's sequences, short chunks first. `pages` holds each one's pages in turn."""

    starts: Array  # tokens that already have KV
    counts: Array  # new tokens
    pages: Array

    @property
    def page_counts(self) -> Array:
        return -(-(self.starts + self.counts) // PAGE)

    @property
    def prefill_pages(self) -> int:
        return int(self.page_counts[self.counts > SHORT_CHUNK].sum())


@dataclass(frozen=True)
class Layout:
    tokens: int
    prefill_pages: int  # room for the contexts of long chunks; 0 leaves the prefill kernel out
    tiling: DecodeTiling

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        tokens, programs = self.tokens, self.tiling.programs
        shapes: dict[str, tuple[int, ...]] = {}
        shapes |= dict.fromkeys(("count", "decodes", "split_count", "tile_count"), (1,))
        shapes |= dict.fromkeys(("tokens", "positions", "slots", "bases", "splits"), (tokens,))
        return shapes | {
            "prefill_range": (2,),
            "part_starts": (tokens + 1,),
            "shares": (programs + 1,),
            "items": (2 * tokens + programs, ITEM_FIELDS),
            "tiles": (tokens // SHORT_CHUNK + 1, 4),
        }

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Where each array begins. Kernels are compiled for 16-byte alignment."""
        sizes = (-(-math.prod(shape) // 4) * 4 for shape in self.shapes.values())
        return dict(zip([*self.shapes, "pages"], accumulate(sizes, initial=0), strict=True))

    def holds(self, other: "Layout") -> bool:
        return self.tokens >= other.tokens and self.prefill_pages >= other.prefill_pages

    def size(self, pages: int) -> int:
        return self.offsets["pages"] + pages

    def write(self, buffer: Array, tokens: Array, sequences: Sequences) -> None:
        slots = self.offsets["slots"]
        buffer[: self.offsets["part_starts"]] = 0
        buffer[slots : slots + self.tokens] = -1
        for name, array in (_plan(sequences, self.tiling) | {"tokens": tokens}).items():
            buffer[self.offsets[name] :][: np.size(array)] = np.ravel(array)

    def view(self, buffer: Tensor) -> "Batch":
        arrays = {
            name: buffer[self.offsets[name] :][: math.prod(shape)].view(shape)
            for name, shape in self.shapes.items()
        }
        return Batch(self, pages=buffer[self.offsets["pages"] :], **arrays)


@dataclass(frozen=True)
class Batch:
    layout: Layout
    count: Tensor  # tokens that are not padding
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's KV goes; -1 for padding
    bases: Tensor  # where each token's sequence begins in `pages`
    pages: Tensor

    decodes: Tensor  # tokens for the decode kernel; `plan_decode` explains the next five
    shares: Tensor
    items: Tensor
    part_starts: Tensor
    splits: Tensor
    split_count: Tensor

    tiles: Tensor  # of the prefill kernel: first token, tokens, first position, base in `pages`
    tile_count: Tensor
    prefill_range: Tensor  # the part of `pages` that the tiles use


def _plan(sequences: Sequences, tiling: DecodeTiling) -> dict[str, Array | int]:
    starts, counts, pages = sequences
    bases = starts_of(sequences.page_counts)
    positions, token_bases = ragged_range(starts, counts), np.repeat(bases, counts)
    short = int((counts <= SHORT_CHUNK).sum())
    decodes = int(counts[:short].sum())
    plan: dict[str, Array | int] = {
        "count": len(positions),
        "positions": positions,
        "slots": pages[token_bases + positions // PAGE] * PAGE + positions % PAGE,
        "bases": token_bases,
        "pages": pages,
        "decodes": decodes,
        **plan_decode(token_bases[:decodes], positions[:decodes] + 1, pages, tiling),
    }
    if short < len(counts):
        tiles = _prefill_tiles(decodes, starts[short:], counts[short:], bases[short:])
        pages_used = np.array([bases[short], len(pages)])
        return plan | {"tiles": tiles, "tile_count": len(tiles), "prefill_range": pages_used}
    return plan | {"prefill_range": np.zeros(2, int)}


def _prefill_tiles(first_token: int, starts: Array, counts: Array, bases: Array) -> Array:
    per_chunk = -(-counts // PREFILL_TILE)
    chunk = np.repeat(np.arange(len(counts)), per_chunk)
    offset = ragged_range(np.zeros_like(counts), per_chunk) * PREFILL_TILE
    first = first_token + starts_of(counts)[chunk] + offset
    sizes, positions = np.minimum(counts[chunk] - offset, PREFILL_TILE), starts[chunk] + offset
    # The longest start first, so that no SM is left with one at the end.
    return np.stack([first, sizes, positions, bases[chunk]], 1)[np.argsort(-positions)]

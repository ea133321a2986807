"""How a step's attention is divided among programs: once on the host, for all layers of a kind.

The tokens of short chunks come first, and go to the decode kernel. The rest go to the prefill
kernel. With batch invariance the scheduler tells the two apart, and prompts are never split.

With a sliding window, a page table still has an entry for every page. Those before the window of
the sequence's first query may name any page, so neither plans nor kernels look at them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from finback.arrays import Array, cdiv, starts_of
from finback.config import PAGE
from finback.kernels.attention.decode_plan import ITEM_FIELDS, plan_decode
from finback.kernels.attention.packing import Packing
from finback.kernels.attention.prefill_plan import TILE_FIELDS, max_pieces, plan_prefill
from finback.kernels.attention.tiling import PREFILL_TILE, Sequences, Tiling


class SplitKV(NamedTuple):
    """The queries whose contexts were cut, so that each piece gives a partial result."""

    starts: Tensor  # where each query's partial results begin. One that was not cut has none
    queries: Tensor
    num_queries: Tensor


@dataclass(frozen=True)
class AttentionPlan:
    """What the attention kernels read of a step."""

    shape: "PlanShape"
    # The batch's own:
    positions: Tensor
    page_offsets: Tensor
    pages: Tensor

    num_decodes: Tensor  # tokens for the decode kernel
    items: Tensor  # see `decode_plan`
    item_starts: Tensor  # where each program's items begin
    decode_splits: SplitKV

    num_tiles: Tensor
    tiles: Tensor  # see `prefill_plan`
    prefill_range: Tensor  # the part of `pages` that the tiles use
    prefill_splits: SplitKV

    def over(self, selected: Tensor) -> "AttentionPlan":
        """For the decode kernel, which takes an indexer's choice as its page tables."""
        return replace(self, pages=selected)


def page_counts(step: Sequences) -> Array:
    return cdiv(step.starts + step.counts, PAGE)


def prefill_counts(step: Sequences, tiling: Tiling) -> Array:
    """How many of each chunk's first tokens go to the prefill kernel."""
    counts = step.counts
    if tiling.is_invariant:
        return np.where(np.arange(len(counts)) < step.num_decoding, 0, counts)
    if sparsity := tiling.heads.sparsity:  # only those that still see their whole context
        counts = np.minimum(counts, sparsity.top_k - step.starts)
    return np.where(counts > tiling.short_chunk, counts, 0)


def prefill_pages(step: Sequences, tiling: Tiling) -> int:
    """How many pages the prefill kernel attends to."""
    counts = prefill_counts(step, tiling)
    return int(cdiv(step.starts + counts, PAGE)[counts > 0].sum())


class PlanShape:
    """The room that a plan takes in the buffer, from `start` to `end`."""

    def __init__(self, tokens: int, prefill_pages: int, tiling: Tiling, start: int) -> None:
        self.tokens = tokens
        self.prefill_pages = prefill_pages
        self.tiling = tiling
        self.prefill_heads = tiling.prefill_heads(prefill_pages)
        self._prefill_pieces = max_pieces(tiling.sms, self.prefill_heads)
        if tiling.is_invariant:
            self._prefill_pieces = 1
        self.max_prefill_partials = self._prefill_pieces * min(tokens, PREFILL_TILE)

        programs = tiling.decode.programs
        max_tiles = tokens // tiling.short_chunk + max_pieces(tiling.sms, heads=1)
        shapes = {
            # These say how much of the others is in use, so they are cleared for each step.
            "num_decodes": (1,),
            "item_starts": (programs + 1,),
            "decode_num_queries": (1,),
            "num_tiles": (1,),
            "prefill_range": (2,),
            "prefill_num_queries": (1,),
            # The others.
            "items": (tiling.decode.max_items(tokens), ITEM_FIELDS.value),
            "decode_starts": (tokens + 1,),
            "decode_queries": (tokens,),
            "tiles": (max_tiles, TILE_FIELDS.value),
            "prefill_starts": (tokens + 1,),
            "prefill_queries": (tokens,),
        }
        self._packing = Packing(shapes, start)
        self._cleared = slice(start, self._packing.offsets["items"])
        self.end = self._packing.end

    def write(
        self,
        buffer: Array,
        step: Sequences,
        sequence_offsets: Array,
        page_offsets: Array,
        positions: Array,
    ) -> None:
        """The offsets say where page tables begin: by sequence, and then by token."""
        tiling = self.tiling
        num_short = tiling.num_decoding(step)
        num_decodes = int(step.counts[:num_short].sum())
        buffer[self._cleared] = 0
        if num_decodes:
            lengths = positions[:num_decodes] + 1
            arrays = plan_decode(
                page_offsets[:num_decodes], lengths, step.pages, tiling.decode, tiling.decode_reach
            )
            self._packing.write(buffer, arrays)
        if num_short < len(step.counts):
            arrays = plan_prefill(
                first_queries=starts_of(step.counts)[num_short:],
                starts=step.starts[num_short:],
                counts=step.counts[num_short:],
                page_offsets=sequence_offsets[num_short:],
                pieces=self._prefill_pieces,
                window=tiling.heads.window,
            )
            arrays["prefill_range"] = np.array([sequence_offsets[num_short], len(step.pages)])
            self._packing.write(buffer, arrays)
        if library := tiling.library_for(self.tokens):
            library.plan(self.tokens, step)

    def view(
        self, buffer: Tensor, positions: Tensor, page_offsets: Tensor, pages: Tensor
    ) -> AttentionPlan:
        arrays = self._packing.view(buffer)

        def take_splits(kernel: str) -> SplitKV:
            return SplitKV(*(arrays.pop(f"{kernel}_{name}") for name in SplitKV._fields))

        decode_splits = take_splits("decode")
        prefill_splits = take_splits("prefill")
        return AttentionPlan(
            shape=self,
            positions=positions,
            page_offsets=page_offsets,
            pages=pages,
            decode_splits=decode_splits,
            prefill_splits=prefill_splits,
            **arrays,
        )

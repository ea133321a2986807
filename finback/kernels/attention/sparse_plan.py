"""A step's plan for sparse attention, in which each query sees `top_k` cached tokens.

A query with no more context than that sees all of it. So the part of a long chunk that lies within
a prompt's first `top_k` tokens goes to the prefill kernel, as in a dense model.

Every other query goes to the decode kernel. Its row of the indexer's choice, [tokens, top_k] cache
slots, takes the place of a page table. These queries need not come first in the step.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from finback.arrays import Array, cdiv, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.attention.decode_plan import equal_shares, plan_merge, share_unit
from finback.kernels.attention.index_plan import IndexPlanShape, IndexRound
from finback.kernels.attention.packing import Arrays, Packing
from finback.kernels.attention.plan import AttentionPlan, PlanShape, prefill_counts
from finback.kernels.attention.prefill_plan import plan_prefill
from finback.kernels.attention.tiling import DecodeTiling, Sequences, Tiling


@dataclass(frozen=True)
class SparsePlan(AttentionPlan):
    """Its `pages` are only those that the prefill kernel reads, so that no others are expanded.

    `num_decodes` counts up to the decode kernel's last query. Of those rows it skips the prefill
    kernel's, which must therefore run second.
    """

    index_rounds: list[IndexRound]


def _plan_chosen(queries: Array, lengths: Array, top_k: int, tiling: DecodeTiling) -> Arrays:
    """The decode kernel's arrays for these of the step's tokens. `lengths` is for every token."""
    num_decodes = queries[-1] + 1
    # Neighbours choose much the same tokens. Dealt out in turn they run together, and meet in L2.
    queries = queries[np.argsort(np.arange(len(queries)) % tiling.programs, kind="stable")]
    num_chosen = np.minimum(lengths[queries], top_k)
    unit = share_unit(num_chosen, tiling)
    shares = equal_shares(cdiv(num_chosen, unit), tiling.programs)
    query = queries[shares.span]
    end = np.minimum(shares.end * unit, num_chosen[shares.span])
    fields = [query, np.ones_like(query), query * top_k, shares.start * unit, end, shares.piece]
    return {
        "num_decodes": num_decodes,
        "items": np.stack(fields, 1),
        "item_starts": shares.item_starts,
        **plan_merge("decode", np.bincount(query)),
    }


class SparsePlanShape(PlanShape):
    """A dense plan's room, and after it the indexer's."""

    def __init__(self, tokens: int, prefill_pages: int, tiling: Tiling, start: int) -> None:
        assert tiling.heads.sparsity
        self._sparsity = tiling.heads.sparsity
        max_chunks = cdiv(tokens, tiling.short_chunk)
        max_pages = max_chunks * cdiv(self._sparsity.top_k, PAGE)
        super().__init__(tokens, min(prefill_pages, max_pages), tiling, start)

        self._index = IndexPlanShape(tokens, self._sparsity, self.end)
        self._own_packing = Packing({"prefill_pages": (max_pages,)}, self._index.end)
        self.end = self._own_packing.end

    def write(
        self,
        buffer: Array,
        step: Sequences,
        sequence_offsets: Array,
        page_offsets: Array,
        positions: Array,
    ) -> None:
        buffer[self._cleared] = 0
        self._index.write(buffer, page_offsets, positions)

        dense_counts = prefill_counts(step, self.tiling)
        if dense_counts.any():
            self._write_prefill(buffer, step, sequence_offsets, dense_counts)
        queries = ragged_range(starts_of(step.counts) + dense_counts, step.counts - dense_counts)
        if len(queries):
            arrays = _plan_chosen(queries, positions + 1, self._sparsity.top_k, self.tiling.decode)
            self._packing.write(buffer, arrays)

    def _write_prefill(
        self, buffer: Array, step: Sequences, sequence_offsets: Array, dense_counts: Array
    ) -> None:
        chunks = np.flatnonzero(dense_counts)
        num_pages = cdiv(step.starts[chunks] + dense_counts[chunks], PAGE)
        pages = step.pages[ragged_range(sequence_offsets[chunks], num_pages)]
        self._own_packing.write(buffer, {"prefill_pages": pages})
        arrays = plan_prefill(
            first_queries=starts_of(step.counts)[chunks],
            starts=step.starts[chunks],
            counts=dense_counts[chunks],
            page_offsets=starts_of(num_pages),
            pieces=self._prefill_pieces,
            window=None,
        )
        arrays["prefill_range"] = np.array([0, len(pages)])
        self._packing.write(buffer, arrays)

    def view(
        self, buffer: Tensor, positions: Tensor, page_offsets: Tensor, pages: Tensor
    ) -> SparsePlan:
        arrays = self._own_packing.view(buffer)
        rounds = self._index.view(buffer, positions, page_offsets, pages)
        plan = super().view(buffer, positions, page_offsets, arrays["prefill_pages"])
        return SparsePlan(**vars(plan), index_rounds=rounds)

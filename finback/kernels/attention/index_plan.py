"""How the indexer's scores are divided: into rounds of queries, and those among the SMs.

A row is one of the queries that this rank chooses for. Only a round's rows have scores at one
time, which bounds their memory. Within a round, neighbouring rows of one sequence form a tile, and
the tiles' pages are cut into equal shares, as decode's are.
"""

from typing import NamedTuple

import numpy as np
import triton.language as tl
from torch import Tensor

from finback.arrays import Array, cdiv, ragged_range
from finback.config import PAGE
from finback.kernels.attention.decode_plan import equal_shares
from finback.kernels.attention.packing import Arrays, Packing
from finback.kernels.attention.tiling import IndexTile, Sparsity, choose_index_tile

# The fields of an item.
INDEX_ROW = tl.constexpr(0)  # its first, counted within the round
INDEX_NUM_ROWS = tl.constexpr(1)
INDEX_PAGE_OFFSET = tl.constexpr(2)
INDEX_FIRST_PAGE = tl.constexpr(3)
INDEX_END_PAGE = tl.constexpr(4)
INDEX_FIELDS = tl.constexpr(5)


class IndexRound(NamedTuple):
    """What the indexer's kernels read of a step, for some of its rows."""

    rows: slice
    tokens: range  # the same, as the batch numbers them
    top_k: int  # a row with no more keys than this needs no scores
    ratio: int  # tokens for each key
    # The batch's own:
    positions: Tensor
    page_offsets: Tensor
    pages: Tensor

    items: Tensor
    item_starts: Tensor  # where each program's items begin

    def lengths(self) -> Tensor:
        """How many keys each row sees. For the references."""
        return (self.positions[self.tokens] + 1) // self.ratio

    def slots(self, page_offsets: Tensor | int, keys: Tensor) -> Tensor:
        """Of these keys, counted within their sequences. For the references."""
        positions = keys * self.ratio
        return (
            self.pages[page_offsets + positions // PAGE] * PAGE + positions % PAGE
        ) // self.ratio


def round_rows(num_rows: int, sparsity: Sparsity) -> list[slice]:
    size = sparsity.round_queries
    return [slice(first, first + size) for first in range(0, num_rows, size)]


def _tiles(page_offsets: Array, lengths: Array, top_k: int, max_size: int) -> tuple[Array, Array]:
    """The first row and the size of each."""
    scored = np.flatnonzero(lengths > top_k)
    sequence_starts = np.flatnonzero(np.diff(page_offsets[scored], prepend=-1))
    sequence_rows = np.diff(sequence_starts, append=len(scored))
    place = ragged_range(0, sequence_rows)
    leaders = np.flatnonzero(place % max_size == 0)
    return scored[leaders], np.diff(leaders, append=len(scored))


def plan_index(page_offsets: Array, lengths: Array, sparsity: Sparsity, tile: IndexTile) -> Arrays:
    """Plan for rows whose contexts are `lengths` keys. Rounds past them are left as they are."""
    items = [np.zeros((0, INDEX_FIELDS.value), int)]
    item_starts = []
    for rows in round_rows(len(lengths), sparsity):
        first_rows, sizes = _tiles(page_offsets[rows], lengths[rows], sparsity.top_k, tile.queries)
        if not len(sizes):
            item_starts.append(np.zeros(tile.programs + 1, int))
            continue
        num_pages = cdiv(lengths[rows][first_rows + sizes - 1], PAGE)
        shares = equal_shares(num_pages, tile.programs)
        row = first_rows[shares.span]
        end_page = np.minimum(shares.end, num_pages[shares.span])
        fields = [row, sizes[shares.span], page_offsets[rows][row], shares.start, end_page]
        item_starts.append(sum(map(len, items)) + shares.item_starts)
        items.append(np.stack(fields, 1))
    return {"items": np.concatenate(items), "item_starts": np.array(item_starts)}


class IndexPlanShape:
    """The room that the indexer's part of a plan takes in the buffer, from `start` to `end`."""

    def __init__(self, tokens: int, sparsity: Sparsity, start: int) -> None:
        self._sparsity = sparsity
        self._tile = choose_index_tile(sparsity.index_heads)
        self._share = sparsity.share(tokens)
        self._rounds = round_rows(len(self._share), sparsity)
        programs = self._tile.programs
        shapes = {
            "item_starts": (len(self._rounds), programs + 1),
            "items": (len(self._share) + len(self._rounds) * programs, INDEX_FIELDS.value),
        }
        self._packing = Packing(shapes, start)
        # `item_starts` says how much is in use.
        self._cleared = slice(start, self._packing.offsets["items"])
        self.end = self._packing.end

    def write(self, buffer: Array, page_offsets: Array, positions: Array) -> None:
        buffer[self._cleared] = 0
        own = slice(self._share.start, None, self._share.step)
        lengths = (positions[own] + 1) // self._sparsity.ratio
        self._packing.write(
            buffer, plan_index(page_offsets[own], lengths, self._sparsity, self._tile)
        )

    def view(
        self, buffer: Tensor, positions: Tensor, page_offsets: Tensor, pages: Tensor
    ) -> list[IndexRound]:
        arrays = self._packing.view(buffer)
        return [
            IndexRound(
                rows=rows,
                tokens=self._share[rows],
                top_k=self._sparsity.top_k,
                ratio=self._sparsity.ratio,
                positions=positions,
                page_offsets=page_offsets,
                pages=pages,
                items=arrays["items"],
                item_starts=starts,
            )
            for rows, starts in zip(self._rounds, arrays["item_starts"], strict=True)
        ]

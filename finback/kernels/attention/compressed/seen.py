"""Which rows a query sees, and which of them one program takes. Both attention kernels use it.

A query's rows are numbered in one sequence: the window's, then the compressed ones. Its programs
take equal shares of them, in whole blocks.

Without an indexer, neighbours in a chunk see nearly the same rows. So in a large step one program
takes several queries, reads all that any of them sees, and masks the rest for each.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Tables(NamedTuple):
    """What says where a step's rows are. The first two are those of `Rows`."""

    selected: Tensor | None
    window_ends: Tensor | None
    positions: Tensor
    slots: Tensor
    window_offsets: Tensor
    full_offsets: Tensor
    pages: Tensor
    # Those of `CompressedPlan`, if a program takes several queries.
    chunk_places: Tensor | None
    chunk_rests: Tensor | None


class Share(NamedTuple):
    """A program's part of the rows, from `start` to `end`."""

    start: tl.tensor
    end: tl.tensor
    window_table: tl.tensor
    window_start: tl.tensor  # the position of row 0
    in_window: tl.tensor  # how many of the rows are the window's
    table: tl.tensor  # of the compressed rows: their page table, or their slots
    length: tl.tensor  # of the first query's context


@triton.jit
def count_queries(tables: tl.tensor, token: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """How many queries this token's program takes, or 0 if an earlier program takes the token.

    Padding counts as one query, so that its output is written.
    """
    if QUERIES == 1:
        return 1
    else:
        leads = tl.load(tables.chunk_places + token) % QUERIES == 0
        count = tl.minimum(tl.maximum(tl.load(tables.chunk_rests + token), 1), QUERIES)
        return tl.where(leads, count, 0)


@triton.jit
def share_of(tables: tl.tensor, token: tl.tensor, num_queries: tl.tensor, WINDOW: tl.constexpr,
             RATIO: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> Share:  # fmt: skip
    """The grid's second axis counts a query's programs. This reads only the step's plan."""
    if tables.window_ends is None:
        is_live = tl.load(tables.slots + token) >= 0
        length = tl.where(is_live, tl.load(tables.positions + token) + 1, 0)
        num_rows = (length + num_queries - 1) // RATIO if RATIO else 0
    else:
        length = tl.load(tables.window_ends + token)
        num_rows = tl.where(length > 0, TOP_K, 0)
    if tables.selected is None:
        table = tables.pages + tl.load(tables.full_offsets + token)
    else:
        table = tables.selected + token * TOP_K
        num_rows = tl.minimum(num_rows, TOP_K)
    window_start = tl.maximum(length - WINDOW, 0)
    in_window = length + num_queries - 1 - window_start
    size = tl.cdiv(in_window + num_rows, tl.num_programs(1) * BLOCK) * BLOCK
    start = tl.program_id(1) * size
    end = tl.minimum(start + size, in_window + num_rows)
    window_table = tables.pages + tl.load(tables.window_offsets + token)
    return Share(start, end, window_table, window_start, in_window, table, length)


@triton.jit
def is_seen(share: tl.tensor, index: tl.tensor, query: tl.tensor, WINDOW: tl.constexpr,
            RATIO: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Whether each of a program's queries, counted from 0, sees each of its rows."""
    in_window = index < share.in_window
    last_token = tl.where(
        in_window, share.window_start + index, (index - share.in_window + 1) * RATIO - 1
    )
    first_query = last_token + 1 - share.length
    return (query >= first_query) & ((query < first_query + WINDOW) | ~in_window)


@triton.jit
def entry_for(table: tl.tensor, row: tl.tensor, RATIO: tl.constexpr, PAGE: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """Where `table` locates a row of RATIO tokens. With a RATIO of 0 it is a list of slots."""
    return table + (row * RATIO // PAGE if RATIO else row)


@triton.jit
def slot_from(entry: tl.tensor, row: tl.tensor, RATIO: tl.constexpr, PAGE: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """`entry` is what `entry_for` points to."""
    if RATIO:
        return (entry * PAGE + row * RATIO % PAGE) // RATIO
    else:
        # A benchmark's rank has no peers, and finds -1 in the choices that they would make.
        return tl.maximum(entry, 0)

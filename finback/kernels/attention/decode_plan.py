"""How decode attention is divided among the SMs: split-KV, with equal work for every program.

The pages to be read are laid end to end and cut into equal shares, one for each program. The
piece of a query's context that falls in one share is an item. A query with several items gets a
partial result from each, and these are merged afterwards.

Neighbouring queries with a common prefix form a group and attend to it together, so its pages are
read once (cascade attention). So do the queries of one sequence, for all of its pages.

A sliding window is planned from the first page that it touches, and only one sequence's queries
share it.

With `FixedCuts`, a query's items depend on nothing but its length. Groups and programs then take
whole ones.
"""

from typing import NamedTuple

import numpy as np
import triton.language as tl

from finback.arrays import Array, cdiv, ragged_range, running_totals, starts_of
from finback.config import PAGE
from finback.kernels.attention.packing import Arrays
from finback.kernels.attention.tiling import DecodeTiling

# The fields of an item.
ITEM_QUERY = tl.constexpr(0)  # its first
ITEM_NUM_QUERIES = tl.constexpr(1)
ITEM_PAGE_OFFSET = tl.constexpr(2)
ITEM_KV_START = tl.constexpr(3)
ITEM_KV_END = tl.constexpr(4)
ITEM_PARTIAL = tl.constexpr(5)  # which of each query's partial results it gives
ITEM_FIELDS = tl.constexpr(6)

ITEM_COST = 1  # starting an item takes about as long as reading this many pages
MIN_SHARED_PAGES = 4  # sharing fewer does not pay for the merge


class Shares(NamedTuple):
    """Spans of work, cut into items so that all programs have the same amount."""

    num_items: Array  # of each span
    item_starts: Array  # where each program's items begin
    # For each item:
    span: Array
    piece: Array  # its number within that span
    start: Array  # the span's units that it covers. Its last item may end past the span
    end: Array


def equal_shares(span_units: Array, programs: int) -> Shares:
    is_empty = span_units == 0
    # The spans lie on one line, each after a gap for its cost. Programs share the line.
    line_ends = np.where(is_empty, 0, span_units + ITEM_COST).cumsum()
    line_starts = line_ends - span_units
    share = max(cdiv(line_ends[-1], programs), 1)
    first_programs = line_starts // share
    num_items = np.where(is_empty, 0, (line_ends - 1) // share - first_programs + 1)

    span = np.arange(len(span_units)).repeat(num_items)
    program = ragged_range(first_programs, num_items)
    start = program * share - line_starts[span]
    return Shares(
        num_items=num_items,
        item_starts=program.searchsorted(np.arange(programs + 1)),
        span=span,
        piece=program - first_programs[span],
        start=np.maximum(start, 0),
        end=start + share,
    )


def whole_pieces(span_pages: Array, piece_pages: int, programs: int) -> Shares:
    """An item for every `piece_pages` of a span. It goes to the share in which it begins."""
    num_items = cdiv(span_pages, piece_pages)
    span = np.arange(len(span_pages)).repeat(num_items)
    piece = ragged_range(0, num_items)
    start = piece * piece_pages
    line = running_totals(np.minimum(span_pages[span] - start, piece_pages) + ITEM_COST)
    share = max(cdiv(line[-1], programs), 1)
    item_starts = (line[:-1] // share).searchsorted(np.arange(programs + 1))
    return Shares(num_items, item_starts, span, piece, start, start + piece_pages)


def share_unit(span_tokens: Array, tiling: DecodeTiling) -> int:
    """With few pages to read, the time is that of one program, so each gets a single block."""
    is_small = span_tokens.sum() <= tiling.programs // 4 * tiling.block
    return tiling.block if is_small else PAGE


def first_pages(lengths: Array, window: int | None) -> Array:
    """The first page that a query sees, by the length of its context."""
    return np.maximum(lengths - window, 0) // PAGE if window else np.zeros(len(lengths), int)


def _group_queries(
    page_offsets: Array, lengths: Array, pages: Array, tiling: DecodeTiling, by_prefix: bool
) -> tuple[Array, Array]:
    """For each query, the tokens that its group shares, and the group's size if it is the first."""
    max_size = tiling.queries
    full_pages = lengths // PAGE
    same_sequence = np.append(False, page_offsets[1:] == page_offsets[:-1])  # as the one before
    alone = ~(same_sequence | np.append(same_sequence[1:], False))  # in its sequence
    # A page has one history, so two queries that share a page share all before it.
    probe = pages[page_offsets + np.minimum(full_pages, MIN_SHARED_PAGES) - 1]
    probe = np.where(alone & (full_pages >= MIN_SHARED_PAGES), probe, -1)
    same_prefix = np.append(False, (probe[1:] == probe[:-1]) & (probe[1:] >= 0))
    follows = same_sequence | (same_prefix & by_prefix)  # it is in the group of the query before it
    if max_size == 1 or not follows.any():
        return np.zeros_like(lengths), np.ones_like(lengths)

    index = np.arange(len(lengths))
    place_in_run = index - np.maximum.accumulate(np.where(follows, 0, index))
    follows &= place_in_run % max_size != 0
    followers = np.flatnonzero(follows & alone)
    compared = np.minimum(full_pages[followers], full_pages[followers - 1])
    own_pages = pages[ragged_range(page_offsets[followers], compared)]
    neighbor_pages = pages[ragged_range(page_offsets[followers - 1], compared)]
    full_pages[followers] = np.add.reduceat(own_pages == neighbor_pages, starts_of(compared))

    leaders = np.flatnonzero(~follows)
    sizes = np.diff(leaders, append=len(lengths))
    common_prefix = np.minimum.reduceat(full_pages, leaders) * PAGE
    if tiling.cuts:
        common_prefix -= common_prefix % tiling.cuts.piece
    whole_sequence = lengths[leaders + sizes - 1]
    shared = np.where(alone[leaders], common_prefix, whole_sequence)
    shared[sizes == 1] = 0
    return shared.repeat(sizes), np.where(follows, 0, sizes.repeat(sizes))


def plan_decode(
    page_offsets: Array, lengths: Array, pages: Array, tiling: DecodeTiling, reach: int | None
) -> Arrays:
    """Plan for queries whose contexts are `lengths` tokens, at `pages[page_offsets:]`.

    With a `reach`, they see no more than that many of the last tokens.
    """
    shared, group_sizes = _group_queries(page_offsets, lengths, pages, tiling, by_prefix=not reach)
    is_leader = group_sizes > 0

    # Each query has two spans of tokens: what its group shares, if it leads one, then its own.
    span_starts = np.zeros(2 * len(lengths), int)
    span_ends = np.zeros(2 * len(lengths), int)
    span_ends[0::2] = np.where(is_leader, shared, 0)
    span_starts[1::2] = shared
    span_ends[1::2] = np.maximum(lengths, shared)
    if reach:
        span_starts = span_starts.clip(first_pages(lengths, reach).repeat(2) * PAGE, span_ends)
    span_tokens = span_ends - span_starts
    if tiling.cuts:
        unit = PAGE
        shares = whole_pieces(cdiv(span_tokens, unit), tiling.cuts.piece // unit, tiling.programs)
    else:
        unit = share_unit(span_tokens, tiling)
        shares = equal_shares(cdiv(span_tokens, unit), tiling.programs)
    shared_items = shares.num_items[0::2][is_leader].repeat(group_sizes[is_leader])  # by query

    # From here on, for each item.
    query, is_own = np.divmod(shares.span, 2)
    span_start = span_starts[shares.span]
    fields = [
        query,
        np.where(is_own, 1, group_sizes[query]),
        page_offsets[query],
        span_start + shares.start * unit,
        np.minimum(span_start + shares.end * unit, span_ends[shares.span]),
        shares.piece + np.where(is_own, shared_items[query], 0),
    ]
    return {
        "num_decodes": len(lengths),
        "items": np.array(fields).T,
        "item_starts": shares.item_starts,
        **plan_merge("decode", shared_items + shares.num_items[1::2]),
    }


def plan_merge(kernel: str, num_pieces: Array) -> Arrays:
    """The arrays of a `SplitKV`, from the number of pieces that each query's context is in."""
    is_split = num_pieces > 1
    queries = np.flatnonzero(is_split)
    return {
        f"{kernel}_starts": running_totals(np.where(is_split, num_pieces, 0)),
        f"{kernel}_queries": queries,
        f"{kernel}_num_queries": len(queries),
    }

"""How prefill attention is divided: into tiles of queries, and long contexts into pieces.

A short chunk after a long prefix has too few tiles for the SMs. Each piece of its context then
gets a program, and their partial results are merged as decode's are.
"""

import numpy as np
import triton.language as tl

from finback.arrays import Array, cdiv, ragged_range
from finback.config import PAGE
from finback.kernels.attention.decode_plan import first_pages, plan_merge
from finback.kernels.attention.packing import Arrays
from finback.kernels.attention.tiling import PREFILL_TILE

# The fields of a tile. One whose context is cut is listed once for each piece.
TILE_QUERY = tl.constexpr(0)  # its first
TILE_NUM_QUERIES = tl.constexpr(1)
TILE_POSITION = tl.constexpr(2)  # of its first query
TILE_PAGE_OFFSET = tl.constexpr(3)
TILE_KV_START = tl.constexpr(4)
TILE_KV_END = tl.constexpr(5)
TILE_PARTIAL = tl.constexpr(6)  # which of each query's partial results it gives
TILE_FIELDS = tl.constexpr(7)

WAVES = 4  # with this many programs for each SM, little is lost to the last wave
MIN_PIECE_PAGES = 16  # fewer do not pay for the merge


def max_pieces(sms: int, heads: int) -> int:
    """Of all the tiles that are cut, when a launch takes `heads` heads."""
    return max(WAVES * sms // heads, 1)


def plan_prefill(
    first_queries: Array,
    starts: Array,
    counts: Array,
    page_offsets: Array,
    pieces: int,
    window: int | None,
) -> Arrays:
    """Plan for chunks of `counts` tokens after `starts` cached ones, at `pages[page_offsets:]`."""
    # For each tile:
    tiles_per_chunk = cdiv(counts, PREFILL_TILE)
    chunk = np.arange(len(counts)).repeat(tiles_per_chunk)
    offset = ragged_range(0, tiles_per_chunk) * PREFILL_TILE
    query = first_queries[chunk] + offset
    num_queries = np.minimum(counts[chunk] - offset, PREFILL_TILE)
    position = starts[chunk] + offset
    first_page = first_pages(position + 1, window)
    earlier_pages = position // PAGE - first_page  # that it reads, before its first query's
    total_pages = max(earlier_pages.sum(), MIN_PIECE_PAGES * pieces)
    num_pieces = np.maximum(earlier_pages * pieces // total_pages, 1)

    # For each piece:
    tile = np.arange(len(num_pieces)).repeat(num_pieces)
    piece = ragged_range(0, num_pieces)
    kv_start = (first_page[tile] + earlier_pages[tile] * piece // num_pieces[tile]) * PAGE
    kv_end = (first_page[tile] + earlier_pages[tile] * (piece + 1) // num_pieces[tile]) * PAGE
    kv_end[num_pieces.cumsum() - 1] = position + num_queries  # a tile's last takes the diagonal
    fields = [
        query[tile],
        num_queries[tile],
        position[tile],
        page_offsets[chunk[tile]],
        kv_start,
        kv_end,
        piece,
    ]
    longest_first = (kv_start - kv_end).argsort()  # so that no SM is left with a long one
    pieces_by_query = np.zeros(first_queries[-1] + counts[-1], int)
    pieces_by_query[ragged_range(first_queries, counts)] = num_pieces.repeat(num_queries)
    return {
        "tiles": np.array(fields).T[longest_first],
        "num_tiles": len(tile),
        **plan_merge("prefill", pieces_by_query),
    }

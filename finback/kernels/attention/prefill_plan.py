"""How prefill attention is divided: into tiles of queries, and long contexts into pieces.

A short chunk after a long prefix has too few tiles for the SMs. Each piece of its context then
gets a program, and their partial results are merged as decode's are.
"""

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.attention.decode_plan import plan_merge

PREFILL_TILE = 128  # queries of one program
TILE_FIELDS = 7  # first query, queries, first position, base in `pages`, first and end token, part
WAVES = 4  # with this many programs for each SM, little is lost to the last wave
LEAST_PIECE = 16  # pages; fewer do not pay for the merge


def most_pieces(sms: int, heads: int) -> int:
    """Of all the tiles that are cut, when a launch takes `heads` heads."""
    return max(WAVES * sms // heads, 1)


def plan_prefill(
    first_token: int, starts: Array, counts: Array, bases: Array, pieces: int
) -> dict[str, Array | int]:
    """Plan for chunks of `counts` tokens after `starts` cached ones, at `pages[bases:]`."""
    per_chunk = -(-counts // PREFILL_TILE)
    chunk = np.repeat(np.arange(len(counts)), per_chunk)
    offset = ragged_range(np.zeros_like(counts), per_chunk) * PREFILL_TILE
    first = first_token + starts_of(counts)[chunk] + offset
    sizes, positions = np.minimum(counts[chunk] - offset, PREFILL_TILE), starts[chunk] + offset
    earlier = positions // PAGE  # pages that all of a tile's queries see
    parts = np.maximum(earlier * pieces // max(earlier.sum(), LEAST_PIECE * pieces), 1)
    tile, part = np.arange(len(parts)).repeat(parts), ragged_range(np.zeros_like(parts), parts)
    start, end = (earlier[tile] * edge // parts[tile] * PAGE for edge in (part, part + 1))
    end[parts.cumsum() - 1] = positions + sizes
    own = (column[tile] for column in (first, sizes, positions, bases[chunk]))
    return {
        # The longest start first, so that no SM is left with one at the end.
        "tiles": np.stack([*own, start, end, part], 1)[np.argsort(start - end)],
        "tile_count": len(tile),
        **plan_merge("prefill", np.append(np.zeros(first_token, int), parts.repeat(sizes))),
    }

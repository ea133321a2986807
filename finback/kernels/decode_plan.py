"""How decode attention is divided among the SMs: once a step, on the host, for every layer.

The pages to be read are laid end to end and cut into equal shares, one for each program. The
piece of a query's context that falls in one share is an item. A query with several items gets a
partial result from each, and these are merged afterwards. Neighbouring queries that begin with
the same pages attend to those together, so the pages are read once.
"""

from typing import NamedTuple

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE

ITEM_FIELDS = 6  # first query, queries, base in `pages`, first token, end token, part number
ITEM_COST = 1  # starting an item takes about as long as reading this many pages
LEAST_SHARED = 4  # sharing fewer pages does not pay for the merge


class DecodeTiling(NamedTuple):
    programs: int  # shares; each is run once for each block of heads
    heads: int  # query heads in a block: they have one KV head
    queries: int  # that fit one tile beside each other
    block: int  # cached tokens in one round
    warps: int
    stages: int

    def part_slots(self, queries: int) -> int:
        """A cut between shares adds one or two parts to a query, and sharing pages adds two."""
        return 2 * self.programs * self.queries + (2 * queries if self.queries > 1 else 0)


def _shared_pages(bases: Array, lengths: Array, pages: Array, most: int) -> tuple[Array, Array]:
    """Group neighbours. Return each query's count of shared pages, and its group's size."""
    index, full = np.arange(len(bases)), lengths // PAGE
    probe = np.where(full >= LEAST_SHARED, pages[bases + np.minimum(full, LEAST_SHARED) - 1], -1)
    follows = np.append(False, (probe[1:] == probe[:-1]) & (probe[1:] >= 0))
    if most == 1 or not follows.any():
        return np.zeros_like(bases), np.ones_like(bases)
    follows &= (index - np.maximum.accumulate(np.where(follows, 0, index))) % most != 0
    later = np.flatnonzero(follows)
    both = np.minimum(full[later], full[later - 1])
    # A page has one history, so two queries that share a page share all before it.
    same = pages[ragged_range(bases[later], both)] == pages[ragged_range(bases[later - 1], both)]
    full[later] = np.add.reduceat(same, starts_of(both))
    leaders = np.flatnonzero(~follows)
    sizes = np.diff(leaders, append=len(bases))
    shared = np.where(sizes > 1, np.minimum.reduceat(full, leaders), 0)
    return shared.repeat(sizes), np.where(follows, 0, sizes.repeat(sizes))


def plan_decode(
    bases: Array, lengths: Array, pages: Array, tiling: DecodeTiling
) -> dict[str, Array | int]:
    """Plan for queries whose contexts are `lengths` tokens, at `pages[bases:]`.

    `items` are in order of share, and `shares` says where each program's begin. A query's
    partial results go to the slots from its `part_starts` on. `splits` lists the queries that
    have any: one with a single item writes its answer directly.
    """
    if not len(bases):
        return {"shares": np.zeros(tiling.programs + 1, int)}
    shared, group = _shared_pages(bases, lengths, pages, tiling.queries)
    # Each query has two spans: what its group shares, if it is the group's first, then its own.
    begin, end = np.zeros((2, 2 * len(bases)), int)
    end[0::2], begin[1::2], end[1::2] = (group > 0) * shared * PAGE, shared * PAGE, lengths
    sizes = -(-(end - begin) // PAGE)
    ends = (sizes + ITEM_COST * (sizes > 0)).cumsum()
    share = max(-(-ends[-1] // tiling.programs), 1)
    first_share = (ends - sizes) // share
    pieces = ((ends - 1) // share - first_share + 1) * (sizes > 0)
    span, program = np.arange(len(sizes)).repeat(pieces), ragged_range(first_share, pieces)
    query, own = np.divmod(span, 2)
    start = begin[span] + (program * share - (ends - sizes)[span]) * PAGE
    shared_parts = pieces[0::2][group > 0].repeat(group[group > 0])
    items = [
        query,
        np.where(own, 1, group[query]),
        bases[query],
        np.maximum(start, begin[span]),
        np.minimum(start + share * PAGE, end[span]),
        program - first_share[span] + own * shared_parts[query],
    ]
    parts = shared_parts + pieces[1::2]
    splits = np.flatnonzero(parts > 1)
    return {
        "items": np.array(items).T,
        "shares": program.searchsorted(np.arange(tiling.programs + 1)),
        "part_starts": np.append(0, (parts * (parts > 1)).cumsum()),
        "splits": splits,
        "split_count": len(splits),
    }

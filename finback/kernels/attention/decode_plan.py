"""How decode attention is divided among the SMs: once a step, on the host, for every layer.

The pages to be read are laid end to end and cut into equal shares, one for each program. The
piece of a query's context that falls in one share is an item. A query with several items gets a
partial result from each, and these are merged afterwards. Neighbouring queries that begin with
the same pages attend to those together, so the pages are read once. So do the queries of one
sequence, for all of its pages.
"""

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.attention.tiling import DecodeTiling

ITEM_FIELDS = 6  # first query, queries, base in `pages`, first token, end token, part number
ITEM_COST = 1  # starting an item takes about as long as reading this many pages
LEAST_SHARED = 4  # sharing fewer pages does not pay for the merge


def _shared_tokens(bases: Array, lengths: Array, pages: Array, most: int) -> tuple[Array, Array]:
    """Group neighbours. Return each query's count of shared tokens, and its group's size."""
    index, full = np.arange(len(bases)), lengths // PAGE
    sibling = np.append(False, bases[1:] == bases[:-1])
    alone = ~(sibling | np.append(sibling[1:], False))
    probe = pages[bases + np.minimum(full, LEAST_SHARED) - 1]
    probe = np.where(alone & (full >= LEAST_SHARED), probe, -1)
    follows = sibling | np.append(False, (probe[1:] == probe[:-1]) & (probe[1:] >= 0))
    if most == 1 or not follows.any():
        return np.zeros_like(bases), np.ones_like(bases)
    follows &= (index - np.maximum.accumulate(np.where(follows, 0, index))) % most != 0
    later = np.flatnonzero(follows & alone)
    both = np.minimum(full[later], full[later - 1])
    # A page has one history, so two queries that share a page share all before it.
    same = pages[ragged_range(bases[later], both)] == pages[ragged_range(bases[later - 1], both)]
    full[later] = np.add.reduceat(same, starts_of(both))
    leaders = np.flatnonzero(~follows)
    sizes = np.diff(leaders, append=len(bases))
    common = np.minimum.reduceat(full, leaders) * PAGE
    shared = np.where(alone[leaders], common, lengths[leaders + sizes - 1]) * (sizes > 1)
    return shared.repeat(sizes), np.where(follows, 0, sizes.repeat(sizes))


def plan_decode(
    bases: Array, lengths: Array, pages: Array, tiling: DecodeTiling
) -> dict[str, Array | int]:
    """Plan for queries whose contexts are `lengths` tokens, at `pages[bases:]`.

    `items` are in order of share, and `shares` says where each program's begin.
    """
    if not len(bases):
        return {"shares": np.zeros(tiling.programs + 1, int)}
    shared, group = _shared_tokens(bases, lengths, pages, tiling.queries)
    # Each query has two spans: what its group shares, if it is the group's first, then its own.
    begin, end = np.zeros((2, 2 * len(bases)), int)
    end[0::2], begin[1::2], end[1::2] = (group > 0) * shared, shared, np.maximum(lengths, shared)
    # With few pages to read, the time is that of one program, so each gets a single round.
    unit = tiling.block if (end - begin).sum() <= tiling.programs // 4 * tiling.block else PAGE
    sizes = -(-(end - begin) // unit)
    ends = (sizes + ITEM_COST * (sizes > 0)).cumsum()
    share = max(-(-ends[-1] // tiling.programs), 1)
    first_share = (ends - sizes) // share
    pieces = ((ends - 1) // share - first_share + 1) * (sizes > 0)
    span, program = np.arange(len(sizes)).repeat(pieces), ragged_range(first_share, pieces)
    query, own = np.divmod(span, 2)
    start = begin[span] + (program * share - (ends - sizes)[span]) * unit
    shared_parts = pieces[0::2][group > 0].repeat(group[group > 0])
    items = [
        query,
        np.where(own, 1, group[query]),
        bases[query],
        np.maximum(start, begin[span]),
        np.minimum(start + share * unit, end[span]),
        program - first_share[span] + own * shared_parts[query],
    ]
    return {
        "items": np.array(items).T,
        "shares": program.searchsorted(np.arange(tiling.programs + 1)),
        **plan_merge("decode", shared_parts + pieces[1::2]),
    }


def plan_merge(kernel: str, parts: Array) -> dict[str, Array | int]:
    """The arrays of `batch.SplitKV`, from each query's count of partial results."""
    splits = np.flatnonzero(parts > 1)
    starts = np.append(0, (parts * (parts > 1)).cumsum())
    arrays: dict[str, Array | int] = {
        "starts": starts,
        "splits": splits,
        "split_count": len(splits),
    }
    return {f"{kernel}_{name}": array for name, array in arrays.items()}

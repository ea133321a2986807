"""The rules that divide attention's work, from a rank's heads and the card."""

from typing import NamedTuple

import triton

from finback.config import PAGE
from finback.kernels import device

LEAST_ROWS = 16  # of a tile of queries: the fewest that a tensor core takes
WIDE_ROWS = 64  # from here MLA is bound by arithmetic, and has a kernel of its own
EXPANDED_ELEMENTS = 2**28  # of MLA's keys and values that exist at one time


class Heads(NamedTuple):
    """One rank's attention."""

    query: int
    kv: int
    width: int  # of a cached key
    expanded: int = 0  # MLA: the width of a head's key and value, once they are rebuilt

    @property
    def cached_tensors(self) -> int:
        return 1 if self.expanded else 2  # a latent row is both key and value


class DecodeTiling(NamedTuple):
    programs: int  # shares; each is run once for each block of heads
    heads: int  # query heads in a block: they have one KV head
    rows: int  # of a tile: that block for each of several queries
    block: int  # cached tokens in one round
    warps: int
    stages: int

    @property
    def queries(self) -> int:
        return self.rows // self.heads

    def part_slots(self, queries: int) -> int:
        """A cut between shares adds one or two parts to a query, and sharing pages adds two."""
        return 2 * self.programs * self.queries + (2 * queries if self.queries > 1 else 0)


class Tiling(NamedTuple):
    heads: Heads
    decode: DecodeTiling
    short_chunk: int  # up to here a chunk's tokens attend as decodes
    sms: int

    def prefill_heads(self, pages: int) -> int:
        """How many heads one launch of the prefill kernel takes."""
        per_head = max(pages * PAGE * self.heads.expanded, 1)
        return min(max(EXPANDED_ELEMENTS // per_head, 1), self.heads.query)


def _decode_tiling(heads: Heads, queries: int, item_bytes: int) -> DecodeTiling:
    card, group, latent = device.card(), heads.query // heads.kv, bool(heads.expanded)

    def tiling(most_heads: int, rows: int, per_sm: int, *rest: int) -> DecodeTiling:
        together = max(n for n in range(1, most_heads + 1) if group % n == 0)
        programs = max(per_sm * card.sms // (heads.query // together), 1)
        return DecodeTiling(programs, together, rows, *rest)

    if card.hopper and heads.width == 576 and group * queries > WIDE_ROWS // 2:
        return tiling(WIDE_ROWS, WIDE_ROWS, 1, PAGE, 8, 2)
    rows = triton.next_power_of_2(min(group, LEAST_ROWS) * queries)
    rows = min(max(rows, LEAST_ROWS), 32 if latent else 64)
    block = 32 if latent and item_bytes == 2 else PAGE
    # Two programs on each SM hide each other's stalls. Each keeps up to three rounds in flight.
    room = card.shared_bytes // 2 - 2 * rows * heads.width - 3072
    rounds = room // (item_bytes * block * heads.width * (2 - latent))
    return tiling(LEAST_ROWS, rows, 2, block, 4, 1 + min(max(rounds, 1), 3))


def attention_tiling(heads: Heads, queries: int = 1, item_bytes: int = 2) -> Tiling:
    """`queries` is how many tokens a decoding sequence may bring to a step, and `item_bytes` the
    size of a cached value."""
    # Where a long context costs about the same absorbed as expanded. Few heads are bound by
    # reading it once for each query, so their turn comes sooner. GQA has nothing to expand.
    short_chunk = (96 if heads.query >= WIDE_ROWS else 32) if heads.expanded else 16
    return Tiling(heads, _decode_tiling(heads, queries, item_bytes), short_chunk, device.card().sms)

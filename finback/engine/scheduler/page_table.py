"""Which pages each row holds, for the layers that attend to the whole context."""

from collections.abc import Sequence

import numpy as np

from finback.arrays import Array, Count, cdiv, ragged_range
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.host_pool import Node
from finback.engine.scheduler.page_pool import PagePool
from finback.engine.scheduler.table import RequestTable


class PageTable:
    """Row r's i-th page of tokens is `pages[r, i]`. It holds those from `starts[r]` to `ends[r]`.

    Here a row holds all of its pages, from the first, and they are cached as a path of the tree.
    `WindowPageTable` holds fewer. Lengths are in tokens, and starts and ends in pages.
    """

    def __init__(
        self, table: RequestTable, limits: Limits, pool: PagePool, page_tokens: int = PAGE
    ) -> None:
        self._table = table
        self._limits = limits
        self._pool = pool
        self.page_tokens = page_tokens
        row_pages = limits.sequence_pages * PAGE // page_tokens
        self.pages = np.zeros((limits.running, row_pages), np.int32)
        self.starts = np.zeros(limits.running, int)
        self.ends = np.zeros(limits.running, int)

    def start_for(self, page: int) -> int:
        """The first page that the queries of this one read."""
        return 0

    def end_for(self, num_computed: Count, length: Count) -> Count:
        """The end of the pages that a sequence of `length` tokens needs for its next step."""
        return cdiv(length + self._limits.spare_slots, self.page_tokens)

    def most_held(self, start: Array | int, length: Array) -> Array:
        """The most pages that a sequence holds at once, while it decodes to `length` tokens."""
        return np.ceil((length + self._limits.spare_slots) / self.page_tokens)

    def match(self, tokens: Array, salt: str) -> Sequence[Node | None]:
        """The cached node of each page of `tokens`, as far as a hit could reach."""
        return self._pool.match(tokens, salt, self.page_tokens)

    def or_shallow(
        self, nodes: Sequence[Node | None], tokens: Array, salt: str
    ) -> Sequence[Node | None]:
        """What `match` found, with its gaps filled by pages that lack the upper layers' rows."""
        return nodes

    def admit(self, row: int, start: int, pages: list[int], branch: int, exact_from: int) -> None:
        """`branch` is the page at which the row's tokens leave the cached ones.

        `exact_from` is that of its `Tail`.
        """
        self.starts[row] = start
        self.ends[row] = start + len(pages)
        self.pages[row, start : self.ends[row]] = pages

    def slide(self, rows: Array) -> None:
        """Give back the pages that these rows will not read again."""

    def shortfall(self, rows: Array) -> Array:
        """The pages that each row lacks for its next step."""
        end = self.end_for(self._table.num_computed[rows], self._table.num_planned[rows])
        return np.maximum(end - self.ends[rows], 0)

    def extend(self, rows: Array, counts: Array, pages: list[int]) -> None:
        self.pages[rows.repeat(counts), ragged_range(self.ends[rows], counts)] = pages
        self.ends[rows] += counts

    def publish(self, row: int) -> None:
        salt = self._table.requests[row].salt
        self._pool.publish(self.held(row), self._cacheable(row), salt, self.page_tokens)

    def release(self, row: int) -> None:
        salt = self._table.requests[row].salt
        self._pool.retire(self.held(row), self._cacheable(row), salt, self.page_tokens)

    def entries(self, places: Array) -> Array:
        """Of a step's page table. A place is row * `Limits.sequence_pages` + position // PAGE."""
        return self.pages.take(places)

    def held(self, row: int) -> list[int]:
        return self.pages[row, self.starts[row] : self.ends[row]].tolist()

    def num_held(self, rows: Array) -> Array:
        return self.ends[rows] - self.starts[rows]

    def _cacheable(self, row: int) -> Array:
        """The tokens whose KV is certain, as a draft's is not, and the pool's lookahead."""
        table = self._table
        count = table.num_computed[row]
        if self._limits.invariant:  # a later prompt must not hit KV that the decode kernel made
            count = min(count, table.prompt_length[row])
        return table.tokens[row, : min(count + self._pool.lookahead, table.num_confirmed[row])]


class WidePageTable(PageTable):
    """For layers that compress their context, so that a page has room for more than PAGE tokens.

    A step's table still has an entry for every PAGE tokens, as if each page were `page_span`
    neighbouring ones. So a token's slot is page * `page_tokens` + its place in the page.
    """

    def entries(self, places: Array) -> Array:
        span = self._limits.page_span
        return self.pages.take(places // span) * span + places % span

"""The one owner of KV pages. The scheduler asks it for room in tokens.

Reuse relies on stream order. A page is published as soon as the step that fills it is planned, and
is handed out again as soon as it is released, even if a step in flight still reads or writes it.
Both are safe only because the device runs steps in the order of their launch, and a layer writes
all of a step's KV before it attends. Copies to and from the host run on another stream, so each
waits for the steps before it, and a step waits for the copies that touch its pages.
"""

from typing import NamedTuple

import numpy as np

from finback.arrays import Array, cdiv, starts_of
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.host_pool import Node
from finback.engine.scheduler.page_pool import PagePool
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.table import RequestTable


class CachedPrefix(NamedTuple):
    """A hit in the prefix cache. It holds no page, so it is good only until the next allocation."""

    pages: list[int]  # on the GPU
    on_host: list[Node]  # those after them

    @property
    def num_tokens(self) -> int:
        return (len(self.pages) + len(self.on_host)) * PAGE


class PageTables(NamedTuple):
    """The page tables of several sequences, end to end."""

    pages: Array
    offsets: Array  # where each sequence's begins


class KVManager:
    """Keeps the page table of each row of a `RequestTable`, and the pool that the pages come from.

    A request's way through it is `match`, `shortfall` and `admit`; `publish` after each prefill
    chunk; `grow` before each step; and `release`. A row always has room for its planned tokens
    and `Limits.spare_slots` more.
    """

    def __init__(
        self,
        table: RequestTable,
        limits: Limits,
        pool_pages: int,
        prefix_caching: bool = True,
        host_pages: int = 0,
    ) -> None:
        self._table = table
        self._spare_slots = limits.spare_slots
        self.prefix_caching = prefix_caching
        # The MTP layer's KV at a position depends on the next token too.
        self.pool = PagePool(pool_pages, 1 if limits.draft_layer else 0, host_pages)
        self.page_table = np.zeros((limits.running, limits.sequence_pages), np.int32)
        self.num_pages = np.zeros(limits.running, int)
        # By row: the number of the last copy that must end before the row can run.
        self.ready_after = np.zeros(limits.running, int)
        # The same for all rows, since a page from `grow` may still be on its way to the host.
        self._grown_after = 0

    @property
    def pool_tokens(self) -> int:
        return self.pool.size * PAGE

    @property
    def used_tokens(self) -> int:
        return (self.pool.size - self.pool.available) * PAGE

    def allocated_tokens(self, rows: Array | int) -> int:
        return int(self.num_pages[rows].sum()) * PAGE

    def tokens_to_reserve(self, rows: Array, expected_output: Array) -> int:
        """The further room that these rows will take if they produce that many more tokens."""
        expected = self._expected_pages(self._table.num_planned[rows], expected_output)
        # After rejected drafts a row may hold more than that, but it gives none back.
        return int(np.maximum(expected - self.num_pages[rows], 0).sum()) * PAGE

    def match(self, request: Request) -> CachedPrefix:
        """The longest cached prefix that the request can use."""
        tokens = request.tokens[: request.max_cached_tokens + self.pool.lookahead]
        nodes = self.pool.match(tokens, request.salt)
        pages = [node.page for node in nodes if node.page is not None]
        return CachedPrefix(pages, on_host=nodes[len(pages) :])

    def shortfall(self, request: Request, prefix: CachedPrefix, expected_output: Array) -> int:
        """The room that the pool lacks for the request and its output. It may be below 0."""
        expected = self._expected_pages(len(request.tokens), expected_output)
        # A cached page that nobody holds counts as available, and will not once it is reused.
        needed = expected - len(prefix.pages) + self.pool.count_evictable(prefix.pages)
        return int(needed - self.pool.available) * PAGE

    def admit(self, row: int, prefix: CachedPrefix) -> None:
        """Give a new row its cached pages, and fresh ones for the whole of its prompt."""
        num_pages = self._prompt_pages(self._table.requests[row])
        self.pool.hold(prefix.pages)
        cached = prefix.pages + self.pool.restore(prefix.on_host)
        fresh = self.pool.allocate(num_pages - len(cached))
        self.page_table[row, :num_pages] = cached + fresh
        self.num_pages[row] = num_pages
        copies = self.pool.copies
        self.ready_after[row] = max(copies.before_reading(cached), copies.before_writing(fresh))

    def grow(self, rows: Array) -> bool:
        """Add a page to each row that needs one. If there are too few, add none and say False."""
        needed_slots = self._table.num_planned[rows] + self._spare_slots
        growing = rows[needed_slots > self.num_pages[rows] * PAGE]
        if len(growing) > self.pool.available:
            return False
        if len(growing):
            fresh = self.pool.allocate(len(growing))
            self.page_table[growing, self.num_pages[growing]] = fresh
            self.num_pages[growing] += 1
            self._grown_after = max(self._grown_after, self.pool.copies.before_writing(fresh))
        return True

    def last_copy_for(self, rows: Array) -> int:
        """The copy that a step of these rows must wait for."""
        return int(self.ready_after[rows].max(initial=self._grown_after))

    def publish(self, row: int) -> None:
        """Put a running row's full pages in the prefix cache. Even this step may hit them."""
        if self.prefix_caching:
            salt = self._table.requests[row].salt
            self.pool.publish(self.pages_of(row), self._cacheable_tokens(row), salt)

    def release(self, row: int) -> None:
        """Take back the pages of a row that is about to be vacated. Full ones stay cached."""
        if self.prefix_caching:
            salt = self._table.requests[row].salt
            self.pool.retire(self.pages_of(row), self._cacheable_tokens(row), salt)
        else:
            self.pool.release(self.pages_of(row))

    def flush(self) -> None:
        """Drop the cached prefixes that no request is using, from both tiers."""
        self.pool.flush()

    def forget(self) -> None:
        """Drop every cached prefix. Requests that are using one keep its pages."""
        self.pool.forget()

    def page_tables(self, rows: Array, lengths: Array) -> PageTables:
        """The pages of each row's first `lengths` tokens."""
        num_pages = cdiv(lengths, PAGE)
        offsets = starts_of(num_pages)
        shifts = (rows * self.page_table.shape[1] - offsets).repeat(num_pages)
        return PageTables(self.page_table.take(shifts + np.arange(len(shifts))), offsets)

    def first_pages(self, rows: Array) -> Array:
        """Rows with the same first page share a prefix."""
        return self.page_table[rows, 0]

    def pages_of(self, row: int) -> list[int]:
        return self.page_table[row, : self.num_pages[row]].tolist()

    def _prompt_pages(self, request: Request) -> int:
        return cdiv(len(request.tokens) + self._spare_slots, PAGE)

    def _expected_pages(self, length: Array | int, expected_output: Array) -> Array:
        return np.ceil((length + self._spare_slots + expected_output) / PAGE)

    def _cacheable_tokens(self, row: int) -> Array:
        """The tokens whose KV is certain, as a draft's is not, and the pool's lookahead."""
        table = self._table
        count = min(table.num_computed[row] + self.pool.lookahead, table.num_confirmed[row])
        return table.tokens[row, :count]

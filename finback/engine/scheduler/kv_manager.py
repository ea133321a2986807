"""The one owner of KV pages. The scheduler asks it for room in tokens.

Reuse relies on stream order. A page is published as soon as the step that fills it is planned, and
is handed out again as soon as it is released, even if a step in flight still reads or writes it.
Both are safe only because the device runs steps in the order of their launch, and a layer writes
all of a step's KV before it attends. Copies to and from the host run on another stream, so each
waits for the steps before it, and a step waits for the copies that touch its pages.
"""

from typing import NamedTuple, cast

import numpy as np

from finback.arrays import Array, cdiv, starts_of
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.host_pool import Node
from finback.engine.scheduler.page_pool import PagePool
from finback.engine.scheduler.page_table import PageTable, WidePageTable
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.table import RequestTable
from finback.engine.scheduler.tail import WHOLE, Tail, tail_of
from finback.engine.scheduler.window_table import AnchoredWindowTable, WindowPageTable


class CachedPrefix(NamedTuple):
    """A hit in the prefix cache. It holds no page, so it is good only until the next allocation."""

    num_pages: int  # of PAGE tokens, whatever a table's own hold
    nodes: list[list[Node]]  # for each page table, those that the next token reads
    branch: int  # it would have this many pages, if every window's were cached
    tail: Tail  # of the request, if it takes this hit

    @property
    def num_tokens(self) -> int:
        return self.num_pages * PAGE

    @property
    def gpu_pages(self) -> list[int]:
        return [node.page for nodes in self.nodes for node in nodes if node.page is not None]


class StepPages(NamedTuple):
    """The page tables of several sequences end to end, for each window in turn."""

    pages: Array
    offsets: Array  # where each sequence's first begins


class KVManager:
    """Keeps the pages of each row of a `RequestTable`, and the pool that they come from.

    A request's way through it is `match`, `shortfall` and `admit`; `publish` after each prefill
    chunk; `grow` before each step; and `release`. A row always has room for its next step's tokens
    and `Limits.spare_slots` more.

    Layers with the same window share a `PageTable`. All tables draw on the one pool. Room is
    counted as if each of its pages held `Limits.page_tokens`.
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
        # The MTP layer's KV at a position depends on the next token too.
        lookahead = 1 if limits.draft_layer else 0
        self.pool = PagePool(pool_pages, lookahead, host_pages, prefix_caching)
        self._limits = limits
        self._page_tokens = limits.page_tokens
        is_wide = limits.page_span > 1
        window_kind = AnchoredWindowTable if is_wide else WindowPageTable
        full_kind = WidePageTable if is_wide else PageTable
        self.page_tables = [
            window_kind(table, limits, self.pool, window)
            if window
            else full_kind(table, limits, self.pool, limits.page_tokens)
            for window in limits.windows
        ]
        self._row_entries = limits.sequence_pages
        self.tail_starts = np.zeros(limits.running, int)  # by row
        # By row: the number of the last copy that must end before the row can run.
        self.ready_after = np.zeros(limits.running, int)
        # The same for all rows, since a page from `grow` may still be on its way to the host.
        self._grown_after = 0

    @property
    def pool_tokens(self) -> int:
        return self.pool.size * self._page_tokens

    @property
    def used_tokens(self) -> int:
        return (self.pool.size - self.pool.available) * self._page_tokens

    def allocated_tokens(self, rows: Array) -> int:
        return sum(int(each.num_held(rows).sum()) for each in self.page_tables) * self._page_tokens

    def tokens_to_reserve(self, rows: Array, expected_output: Array) -> int:
        """The further room that these rows will take if they produce that many more tokens."""
        lengths = self._table.num_planned[rows] + expected_output
        pages = 0
        for each in self.page_tables:
            further = each.most_held(each.starts[rows], lengths) - each.num_held(rows)
            # After rejected drafts a row may hold more than that, but it gives none back.
            pages += int(np.maximum(further, 0).sum())
        return pages * self._page_tokens

    def match(self, request: Request) -> CachedPrefix:
        """The longest cached prefix that the request can use."""
        lookahead = self.pool.lookahead
        num_tokens = request.max_cached_tokens
        if self._limits.invariant:  # cached KV is prefill's, and output tokens need decode's
            num_tokens = min(num_tokens, request.prompt_length)
        found = []
        for each in self.page_tables:
            found.append(each.match(request.tokens[: num_tokens + lookahead], request.salt))
            num_tokens = len(found[-1]) * each.page_tokens
        branch = num_tokens // PAGE
        tail = tail_of(request, branch, self._limits)
        before_tail = request.tokens[: min(tail.start, num_tokens)]
        exact_or_shallow = [
            each.or_shallow(cached, before_tail, request.salt)
            for each, cached in zip(self.page_tables, found, strict=True)
        ]
        for num_pages in range(branch, 0, -self._limits.page_span):
            is_in_tail = num_pages * PAGE > tail.start
            usable = found if is_in_tail else exact_or_shallow
            nodes = []
            for each, cached in zip(self.page_tables, usable, strict=True):
                end = num_pages * PAGE // each.page_tokens
                nodes.append(cached[each.start_for(num_pages) : end])
            if all(map(all, nodes)):
                hit = cast(list[list[Node]], nodes)
                return CachedPrefix(num_pages, hit, branch, WHOLE if is_in_tail else tail)
        return CachedPrefix(0, [[] for _ in found], branch, tail)

    def shortfall(self, request: Request, prefix: CachedPrefix, expected_output: Array) -> int:
        """The room that the pool lacks for the request and its output. It may be below 0."""
        length = len(request.tokens)
        expected = 0
        for each in self.page_tables:
            start = each.start_for(prefix.num_pages)
            at_first = each.end_for(prefix.num_tokens, length) - start
            expected += max(int(at_first), int(each.most_held(start, length + expected_output)))
        # A cached page that nobody holds counts as available, and will not once it is reused.
        reused = prefix.gpu_pages
        needed = expected - len(reused) + self.pool.count_evictable(reused)
        return (needed - self.pool.available) * self._page_tokens

    def admit(self, row: int, prefix: CachedPrefix) -> None:
        """Give a new row its cached pages, and fresh ones for its prompt."""
        pool = self.pool
        length = len(self._table.requests[row].tokens)
        pool.hold(prefix.gpu_pages)
        self.ready_after[row] = 0
        self.tail_starts[row] = prefix.tail.start
        for each, nodes in zip(self.page_tables, prefix.nodes, strict=True):
            cached = pool.restore(nodes)
            first_fresh = prefix.num_tokens // each.page_tokens
            fresh = pool.allocate(int(each.end_for(prefix.num_tokens, length)) - first_fresh)
            start = each.start_for(prefix.num_pages)
            each.admit(row, start, cached + fresh, prefix.branch, prefix.tail.exact_from)
            copy = max(pool.copies.before_reading(cached), pool.copies.before_writing(fresh))
            self.ready_after[row] = max(self.ready_after[row], copy)

    def grow(self, rows: Array) -> bool:
        """Give each row the pages of its next step. If there are too few, give none: False."""
        lacking = []
        for each in self.page_tables:
            each.slide(rows)
            counts = each.shortfall(rows)
            if total := int(counts.sum()):
                lacking.append((each, counts, total))
        if sum(total for *_, total in lacking) > self.pool.available:
            return False
        for each, counts, total in lacking:
            fresh = self.pool.allocate(total)
            each.extend(rows, counts, fresh)
            self._grown_after = max(self._grown_after, self.pool.copies.before_writing(fresh))
        return True

    def last_copy_for(self, rows: Array) -> int:
        """The copy that a step of these rows must wait for."""
        return int(self.ready_after[rows].max(initial=self._grown_after))

    def publish(self, row: int) -> None:
        """Put a running row's full pages in the prefix cache. Even this step may hit them."""
        for each in self.page_tables:
            each.publish(row)

    def release(self, row: int) -> None:
        """Take back the pages of a row that is about to be vacated. Full ones stay cached."""
        for each in self.page_tables:
            each.release(row)

    def flush(self) -> None:
        """Drop the cached prefixes that no request is using, from both tiers."""
        self.pool.flush()

    def forget(self) -> None:
        """Drop every cached prefix. Requests that are using one keep its pages."""
        self.pool.forget()

    def step_pages(self, rows: Array, lengths: Array) -> StepPages:
        """The pages of each row's first `lengths` tokens."""
        num_pages = cdiv(lengths, PAGE)
        offsets = starts_of(num_pages)
        shifts = (rows * self._row_entries - offsets).repeat(num_pages)
        places = shifts + np.arange(len(shifts))
        pages = np.concatenate([each.entries(places) for each in self.page_tables])
        return StepPages(pages, offsets)

    def shares_pages(self, row: int, other: int, positions: range) -> bool:
        """Whether a row holds any page of these positions of another."""
        for each in self.page_tables:
            first = positions.start // each.page_tokens
            theirs = each.pages[other, first : cdiv(positions.stop, each.page_tokens)]
            if np.isin(theirs, each.held(row)).any():
                return True
        return False

    def first_pages(self, rows: Array) -> Array:
        """Rows with the same first page share a prefix."""
        return self.page_tables[0].pages[rows, 0]

    def num_dropped(self, rows: Array) -> Array:
        """How many of each row's first pages are in no table any longer."""
        return self.page_tables[0].starts[rows]

"""Which pages each row holds, for the layers that attend to a sliding window.

A row holds only the pages of its window and of its next chunk. So its cached pages are no path of
the tree. Each is a root there, under a hash of all the tokens before it, and is evicted alone.

A prefix hit needs the pages of the window at its end. Keeping them all would take as much room as
having no window. So pages are the first to be evicted unless they lie before a place where another
request is likely to go on: the end of a prompt or of an answer, or where two prompts part.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256

import numpy as np

from finback.arrays import Array, Count
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.host_pool import Node
from finback.engine.scheduler.page_pool import PagePool
from finback.engine.scheduler.page_table import PageTable
from finback.engine.scheduler.table import RequestTable

SHALLOW = b"shallow"  # ends the root of a page that lacks the upper layers' rows: see `Tail`


class WindowPageTable(PageTable):
    """The entries before a row's start are stale. Kernels do not read them."""

    def __init__(self, table: RequestTable, limits: Limits, pool: PagePool, window: int) -> None:
        super().__init__(table, limits, pool)
        self._window = window
        self._reach = limits.window_reach(window)
        # By row:
        self._hashes: dict[int, list[bytes]] = {}  # of the tokens before each page
        self._kept: dict[int, tuple[range, ...]] = {}  # the pages that others are likely to want
        self._exact_from = np.zeros(limits.running, int)

    def start_for(self, page: int) -> int:
        return max(page - self._reach, 0)

    def end_for(self, num_computed: Count, length: Count) -> Count:
        chunk_end = np.minimum(length, num_computed + self._limits.chunk_tokens)
        return super().end_for(num_computed, chunk_end)

    def most_held(self, start: Array | int, length: Array) -> Array:
        decoding = self._limits.window_pages(self._window, tokens=1)
        return np.minimum(super().most_held(start, length) - start, decoding)

    def match(self, tokens: Array, salt: str) -> Sequence[Node | None]:
        return self._match(tokens, salt, ending=b"")

    def or_shallow(
        self, nodes: Sequence[Node | None], tokens: Array, salt: str
    ) -> Sequence[Node | None]:
        shallow = self._match(tokens, salt, SHALLOW)
        return [exact or other for exact, other in zip(nodes, shallow, strict=False)]

    def _match(self, tokens: Array, salt: str, ending: bytes) -> list[Node | None]:
        num_pages = self._pool.num_full_pages(tokens)
        hashes = self._hash_up_to(num_pages, [self._first_hash(salt)], tokens)
        found = (
            self._pool.match(self._page_of(tokens, i), hashes[i] + ending) for i in range(num_pages)
        )
        return [nodes[0] if nodes else None for nodes in found]

    def admit(self, row: int, start: int, pages: list[int], branch: int, exact_from: int) -> None:
        super().admit(row, start, pages, branch, exact_from)
        self._exact_from[row] = exact_from
        request = self._table.requests[row]
        self._hashes[row] = [self._first_hash(request.salt)]
        hit = int(self._table.num_computed[row]) // PAGE
        prompt = request.prompt_length // PAGE
        # Templates rewrite the last tokens of a prompt, which may reach into the page before.
        ends = (hit, branch, prompt, prompt - 1)
        span = self._limits.page_span  # a hit ends where a page of the full table does
        hit_ends = (end - end % span for end in ends)
        self._kept[row] = tuple(range(self.start_for(end), end) for end in hit_ends)

    def slide(self, rows: Array) -> None:
        table = self._table
        # No later query comes before this, whichever drafts are rejected.
        position = np.minimum(table.num_computed[rows], table.num_confirmed[rows] - 1)
        starts = (position - self._pool.lookahead) // PAGE - self._reach
        moves = starts > self.starts[rows]
        for row, start in zip(rows[moves].tolist(), starts[moves].tolist(), strict=True):
            for index, page, tokens, root in self._cached_as(row, self._passed(row, start)):
                if any(index in kept for kept in self._kept[row]):
                    self._pool.retire([page], tokens, root)
                else:
                    self._pool.publish([page], tokens, root)
                    self._pool.discard(page)
            self.starts[row] = start

    def publish(self, row: int) -> None:
        for _, page, tokens, root in self._cached_as(row, self._held_indices(row)):
            self._pool.publish([page], tokens, root)

    def release(self, row: int) -> None:
        for _, page, tokens, root in self._cached_as(row, self._held_indices(row)):
            self._pool.retire([page], tokens, root)
        del self._hashes[row], self._kept[row]

    def _held_indices(self, row: int) -> Sequence[int]:
        return range(self.starts[row], self.ends[row])

    def _passed(self, row: int, start: int) -> Sequence[int]:
        """The indices of the pages that a row gives back when its start moves there."""
        return range(self.starts[row], start)

    def _cached_as(
        self, row: int, indices: Sequence[int]
    ) -> Iterator[tuple[int, int, Array, bytes]]:
        """For each of these pages of the row: its index, its page, its tokens and its root.

        The pool caches none that is not full, so the root of those means nothing.
        """
        tokens = self._cacheable(row)
        num_full_pages = self._pool.num_full_pages(tokens)
        hashes = self._hash_up_to(num_full_pages, self._hashes[row], tokens)
        for index in indices:
            root = hashes[index] if index < num_full_pages else b""
            if index < self._exact_from[row]:
                root += SHALLOW
            yield index, int(self.pages[row, index]), self._page_of(tokens, index), root

    def _page_of(self, tokens: Array, index: int) -> Array:
        return tokens[index * PAGE : (index + 1) * PAGE + self._pool.lookahead]

    def _first_hash(self, salt: str) -> bytes:
        return sha256(f"{self._window} {salt}".encode()).digest()

    def _hash_up_to(self, num_pages: int, hashes: list[bytes], tokens: Array) -> list[bytes]:
        """Extends `hashes` in place."""
        for index in range(len(hashes) - 1, num_pages - 1):
            hashes.append(sha256(hashes[-1] + self._page_of(tokens, index).tobytes()).digest())
        return hashes


class AnchoredWindowTable(WindowPageTable):
    """Beside a `WidePageTable`, where a hit can end only at the end of a wide page.

    The window may have slid past the last such place by the time that a request ends. So a row
    also holds the window that ends there, its anchor, until it has reached the next.
    """

    def held(self, row: int) -> list[int]:
        return self.pages[row, self._held_indices(row)].tolist()

    def num_held(self, rows: Array) -> Array:
        first, end = self._anchor(self.starts[rows])
        return super().num_held(rows) + end - first

    def _anchor(self, start: Count) -> tuple[Count, Count]:
        """The range of its pages that lie before a row's start."""
        span = self._limits.page_span
        hit_end = (start + self._reach) // span * span
        return np.maximum(hit_end - self._reach, 0), np.minimum(hit_end, start)

    def _held_indices(self, row: int) -> Sequence[int]:
        return [*range(*self._anchor(self.starts[row])), *super()._held_indices(row)]

    def _passed(self, row: int, start: int) -> Sequence[int]:
        anchor = range(*self._anchor(start))
        return [index for index in self._held_indices(row) if index < start and index not in anchor]

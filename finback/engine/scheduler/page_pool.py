"""The KV pool's pages: who holds each, and the radix tree over those that can be reused.

A node of the tree is one full page, found by its parent and its exact tokens. The parent of a
first page is the request's salt, so different salts share nothing. A page that no request holds is
free, or, if it is in the tree, waits to be reused or evicted.

A draft layer's KV depends on the next token too, so with one a node is also found by that token.
"""

from collections import OrderedDict

from finback.arrays import Array
from finback.config import PAGE

Edge = tuple[int | str, bytes]


class PagePool:
    def __init__(self, size: int, next_tokens: int = 0) -> None:
        self.size, self.next_tokens = size, next_tokens
        self._holders = [0] * size
        self._free = list(reversed(range(size)))
        self._children: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        # Oldest first. Whoever holds a page holds its ancestors, and lets them go after it,
        # so the oldest is always a leaf.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        self._evict(count - len(self._free))
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def flush(self) -> None:
        self._evict(len(self._idle))

    def forget(self) -> None:
        """Empty the tree, also of pages that are held."""
        self.flush()
        self._children.clear()
        self._edges.clear()

    def _edge(self, parent: int | str, tokens: Array, index: int) -> Edge:
        return parent, tokens[index * PAGE : (index + 1) * PAGE + self.next_tokens].tobytes()

    def _full_pages(self, tokens: Array) -> int:
        return max(len(tokens) - self.next_tokens, 0) // PAGE

    def _evict(self, count: int) -> None:
        for _ in range(count):
            page, _ = self._idle.popitem(last=False)
            del self._children[self._edges.pop(page)]
            self._free.append(page)

    def match(self, tokens: Array, salt: str = "") -> list[int]:
        """The cached pages that `tokens` begin with. `hold` them before allocating."""
        pages: list[int] = []
        for index in range(self._full_pages(tokens)):
            page = self._children.get(self._edge(pages[-1] if pages else salt, tokens, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: list[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def publish(self, pages: list[int], tokens: Array, salt: str = "") -> int:
        """Let others reuse a running sequence's full pages. Returns how many are in the tree.

        It stops at a duplicate: a page whose tokens the tree has in another page. The sequence
        does not hold that other page, so nothing that it holds may hang below it.
        """
        parent: int | str = salt
        full_pages = self._full_pages(tokens)
        for index, page in enumerate(pages[:full_pages]):
            if page not in self._edges:
                edge = self._edge(parent, tokens, index)
                if edge in self._children:
                    return index
                self._link(edge, page)
            parent = page
        return full_pages

    def retire(self, pages: list[int], tokens: Array, salt: str = "") -> None:
        """Release a sequence's pages, and leave all of its full ones in the tree.

        Duplicates are freed, and the pages after them go below the tree's own copies.
        """
        published = self.publish(pages, tokens, salt)
        path = pages[:published]
        for index in range(published, self._full_pages(tokens)):
            edge = self._edge(path[-1] if path else salt, tokens, index)
            if edge not in self._children:
                # Only after `forget` is a page shared outside the tree. Its other holders do not
                # hold this path, so it is left to the last of them.
                if self._holders[pages[index]] > 1:
                    break
                self._link(edge, pages[index])
            path.append(self._children[edge])
        # Letting go of the whole path at once makes each page on it younger than those below.
        self.hold(path[published:])
        self.release(pages[published:])
        self.release(path)

    def _link(self, edge: Edge, page: int) -> None:
        self._children[edge] = page
        self._edges[page] = edge

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._edges:
                self._idle[page] = None
            else:
                self._free.append(page)

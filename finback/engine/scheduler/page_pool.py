"""The KV pool's pages: a reference count for each, and the radix tree of the prefix cache."""

import itertools
from collections import OrderedDict
from typing import NamedTuple

from finback.arrays import Array
from finback.config import PAGE

Parent = int | str  # a node's id or, above a sequence's first page, the request's salt
Edge = tuple[Parent, bytes]  # with a page's tokens


class Node(NamedTuple):
    """One full page of tokens in the tree. Its children name it by `id`, wherever its KV lies."""

    id: int
    edge: Edge
    page: int


class PagePool:
    """Hands out pages, and keeps those that were given back for as long as it has room.

    A node of the tree is found by its parent and its exact tokens. Each salt is a root of its own,
    so different salts share nothing. A page that no request holds is free or, if it is in the tree,
    evictable: it waits to be reused, and the least recently used goes first.

    With a `lookahead`, a node is also found by that many of the tokens after its page.
    """

    def __init__(self, size: int, lookahead: int = 0) -> None:
        self.size = size
        self.lookahead = lookahead
        self._ref_counts = [0] * size
        self._free = list(reversed(range(size)))
        self._node_ids = itertools.count()
        self._node_by_edge: dict[Edge, Node] = {}
        self._node_by_page: dict[int, Node] = {}
        # Oldest first. Whoever holds a page holds its ancestors, and lets them go after it,
        # so the oldest is always a leaf.
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def count_evictable(self, pages: list[int]) -> int:
        return sum(1 for page in pages if page in self._evictable)

    def allocate(self, count: int) -> list[int]:
        self._evict(count - len(self._free))
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._ref_counts[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._node_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def match(self, tokens: Array, salt: str = "") -> list[int]:
        """The cached pages that `tokens` begin with. `hold` them before allocating."""
        pages: list[int] = []
        parent: Parent = salt
        for index in range(self._num_full_pages(tokens)):
            node = self._node_by_edge.get(self._edge(parent, tokens, index))
            if node is None:
                break
            pages.append(node.page)
            parent = node.id
        return pages

    def publish(self, pages: list[int], tokens: Array, salt: str = "") -> int:
        """Let others reuse a running sequence's full pages. Returns how many are in the tree.

        It stops at a duplicate: a page whose tokens the tree has in another page. The sequence
        does not hold that other page, so nothing that it holds may hang below it.
        """
        parent: Parent = salt
        num_full_pages = self._num_full_pages(tokens)
        for index, page in enumerate(pages[:num_full_pages]):
            node = self._node_by_page.get(page)
            if node is None:
                edge = self._edge(parent, tokens, index)
                if edge in self._node_by_edge:
                    return index
                node = self._insert(edge, page)
            parent = node.id
        return num_full_pages

    def retire(self, pages: list[int], tokens: Array, salt: str = "") -> None:
        """Release a sequence's pages, and leave all of its full ones in the tree.

        Duplicates are freed, and the pages after them go below the tree's own copies.
        """
        num_published = self.publish(pages, tokens, salt)
        path = pages[:num_published]
        parent: Parent = self._node_by_page[path[-1]].id if path else salt
        for index in range(num_published, self._num_full_pages(tokens)):
            edge = self._edge(parent, tokens, index)
            node = self._node_by_edge.get(edge)
            if node is None:
                # Only after `forget` is a page shared outside the tree. Its other holders do not
                # hold this path, so it is left to the last of them.
                if self._ref_counts[pages[index]] > 1:
                    break
                node = self._insert(edge, pages[index])
            path.append(node.page)
            parent = node.id
        # Letting go of the whole path at once makes each page on it younger than those below.
        self.hold(path[num_published:])
        self.release(pages[num_published:])
        self.release(path)

    def flush(self) -> None:
        """Evict every page that no request holds."""
        self._evict(len(self._evictable))

    def forget(self) -> None:
        """Empty the tree, also of pages that are held."""
        self.flush()
        self._node_by_edge.clear()
        self._node_by_page.clear()

    def _num_full_pages(self, tokens: Array) -> int:
        return max(len(tokens) - self.lookahead, 0) // PAGE

    def _edge(self, parent: Parent, tokens: Array, index: int) -> Edge:
        return parent, tokens[index * PAGE : (index + 1) * PAGE + self.lookahead].tobytes()

    def _insert(self, edge: Edge, page: int) -> Node:
        node = Node(next(self._node_ids), edge, page)
        self._node_by_edge[edge] = node
        self._node_by_page[page] = node
        return node

    def _evict(self, count: int) -> None:
        for _ in range(count):
            page, _ = self._evictable.popitem(last=False)
            node = self._node_by_page.pop(page)
            del self._node_by_edge[node.edge]
            self._free.append(page)

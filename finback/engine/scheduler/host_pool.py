"""The prefix cache's second tier: which nodes of the tree have a copy in host memory."""

from collections import OrderedDict
from dataclasses import dataclass

from finback.engine.scheduler.copies import CopyQueue

Salt = str | bytes  # a request's, or a hash that stands for all before a window's page
Parent = int | Salt  # a node's id, or a salt above a root
Edge = tuple[Parent, bytes]  # with a page's tokens


@dataclass(eq=False, slots=True)
class Node:
    """One full page of tokens in the tree. Its KV is on the GPU, on the host, or in both places.

    Whichever tier has a node has its ancestors too.
    """

    id: int  # by which its children name it
    edge: Edge
    page: int | None = None


class HostPool:
    """Keeps a copy of the paths that were used last, so that the GPU can evict without copying."""

    def __init__(self, size: int, copies: CopyQueue) -> None:
        self.size = size
        self._copies = copies
        self._free = list(reversed(range(size)))  # the lowest first, as they are pinned in order
        # Oldest first. A path is always renewed from its leaf up, so the oldest is a leaf.
        self.pages: OrderedDict[Node, int] = OrderedDict()

    def save(self, path: list[Node], pages: list[int]) -> list[Node]:
        """Copy what is missing of a path, from its GPU pages. Returns the nodes that made room."""
        path = path[: self.size]
        num_saved = sum(node in self.pages for node in path)
        self._renew(path[:num_saved])
        dropped = self._drop(len(path) - num_saved - len(self._free))
        for node in path[num_saved:]:
            self.pages[node] = self._free.pop()
        self._copies.save(pages[num_saved : len(path)], self._pages_of(path[num_saved:]))
        self._renew(path)
        return dropped

    def restore(self, nodes: list[Node], pages: list[int]) -> None:
        self._copies.restore(pages, self._pages_of(nodes))

    def clear(self) -> list[Node]:
        return self._drop(len(self.pages))

    def _pages_of(self, nodes: list[Node]) -> list[int]:
        return [self.pages[node] for node in nodes]

    def _renew(self, path: list[Node]) -> None:
        for node in reversed(path):
            self.pages.move_to_end(node)

    def _drop(self, count: int) -> list[Node]:
        dropped = []
        for _ in range(count):
            node, page = self.pages.popitem(last=False)
            self._free.append(page)
            dropped.append(node)
        return dropped

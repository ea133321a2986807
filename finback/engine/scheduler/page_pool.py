"""The KV pool's pages: a reference count for each, and the radix tree of the prefix cache."""

import itertools
from collections import OrderedDict

from finback.arrays import Array
from finback.config import PAGE
from finback.engine.scheduler.copies import CopyQueue
from finback.engine.scheduler.host_pool import Edge, HostPool, Node, Parent, Salt


class PagePool:
    """Hands out pages, and keeps those that were given back for as long as it has room.

    A node of the tree is found by its parent and its exact tokens. Each salt is a root of its own,
    so different salts share nothing. A page that no request holds is free or, if it is in the tree,
    evictable: it waits to be reused, and the least recently used goes first. An evicted node stays
    in the tree for as long as the `HostPool` has a copy of it.

    With a `lookahead`, a node is also found by that many of the tokens after its page.
    `page_tokens` is how many tokens each of the pages in question holds: see `WidePageTable`.
    """

    def __init__(
        self, size: int, lookahead: int = 0, host_size: int = 0, caches: bool = True
    ) -> None:
        self.size = size
        self.caches = caches
        self.lookahead = lookahead
        self.copies = CopyQueue(size)
        self.host = HostPool(host_size, self.copies)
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

    def discard(self, page: int) -> None:
        """Release a page that has no children, as the first to be evicted."""
        self.release([page])
        if page in self._evictable:
            self._evictable.move_to_end(page, last=False)

    def match(self, tokens: Array, salt: Salt = "", page_tokens: int = PAGE) -> list[Node]:
        """The cached nodes that `tokens` begin with: first any on the GPU, then the host's."""
        nodes: list[Node] = []
        parent: Parent = salt
        for index in range(self.num_full_pages(tokens, page_tokens)):
            node = self._node_by_edge.get(self._edge(parent, tokens, index, page_tokens))
            if node is None:
                break
            nodes.append(node)
            parent = node.id
        return nodes

    def restore(self, nodes: list[Node]) -> list[int]:
        """Each node's page. Those on the GPU must be held, and the others are given one."""
        on_host = [node for node in nodes if node.page is None]
        pages = self.allocate(len(on_host))
        for node, page in zip(on_host, pages, strict=True):
            self._place(node, page)
        self.host.restore(on_host, pages)
        return [node.page for node in nodes if node.page is not None]

    def publish(
        self, pages: list[int], tokens: Array, salt: Salt = "", page_tokens: int = PAGE
    ) -> int:
        """Let others reuse a running sequence's full pages. Returns how many are in the tree.

        It stops at a duplicate: a page whose tokens the tree has in another page. The sequence
        does not hold that other page, so nothing that it holds may hang below it.
        """
        parent: Parent = salt
        num_full_pages = self.num_full_pages(tokens, page_tokens)
        for index, page in enumerate(pages[:num_full_pages]):
            node = self._node_by_page.get(page)
            if node is None:
                edge = self._edge(parent, tokens, index, page_tokens)
                if self._node_on_gpu(edge):
                    return index
                node = self._insert(edge, page)
            parent = node.id
        return num_full_pages

    def retire(
        self, pages: list[int], tokens: Array, salt: Salt = "", page_tokens: int = PAGE
    ) -> None:
        """Release a sequence's pages, and leave all of its full ones in the tree.

        Duplicates are freed, and the pages after them go below the tree's own copies.
        """
        num_published = self.publish(pages, tokens, salt, page_tokens)
        path = pages[:num_published]
        parent: Parent = self._node_by_page[path[-1]].id if path else salt
        for index in range(num_published, self.num_full_pages(tokens, page_tokens)):
            edge = self._edge(parent, tokens, index, page_tokens)
            node = self._node_on_gpu(edge)
            if node is None:
                # Only after `forget` is a page shared outside the tree. Its other holders do not
                # hold this path, so it is left to the last of them.
                if self._ref_counts[pages[index]] > 1:
                    break
                node = self._insert(edge, pages[index])
            assert node.page is not None
            path.append(node.page)
            parent = node.id
        nodes = [self._node_by_page[page] for page in path]
        dropped = self.host.save(nodes, path)
        self._prune(dropped)
        # Letting go of the whole path at once makes each page on it younger than those below.
        self.hold(path[num_published:])
        self.release(pages[num_published:])
        self.release(path)

    def flush(self) -> None:
        """Evict every page that no request holds, and empty the host."""
        self._evict(len(self._evictable))
        self._prune(self.host.clear())

    def forget(self) -> None:
        """Empty the tree, also of pages that are held."""
        self.flush()
        self._node_by_edge.clear()
        self._node_by_page.clear()

    def num_full_pages(self, tokens: Array, page_tokens: int = PAGE) -> int:
        """That the tree can have of these tokens."""
        return max(len(tokens) - self.lookahead, 0) // page_tokens if self.caches else 0

    def _edge(self, parent: Parent, tokens: Array, index: int, page_tokens: int) -> Edge:
        start = index * page_tokens
        return parent, tokens[start : start + page_tokens + self.lookahead].tobytes()

    def _node_on_gpu(self, edge: Edge) -> Node | None:
        node = self._node_by_edge.get(edge)
        return node if node and node.page is not None else None

    def _insert(self, edge: Edge, page: int) -> Node:
        """If only the host has this node, it is reused, so that its children still find it."""
        node = self._node_by_edge.get(edge) or Node(next(self._node_ids), edge)
        self._node_by_edge[edge] = node
        self._place(node, page)
        return node

    def _place(self, node: Node, page: int) -> None:
        node.page = page
        self._node_by_page[page] = node

    def _prune(self, nodes: list[Node]) -> None:
        """Remove those that neither tier has."""
        for node in nodes:
            if node.page is None and node not in self.host.pages:
                del self._node_by_edge[node.edge]

    def _evict(self, count: int) -> None:
        for _ in range(count):
            page, _ = self._evictable.popitem(last=False)
            node = self._node_by_page.pop(page)
            node.page = None
            self._prune([node])
            self._free.append(page)

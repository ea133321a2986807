"""The queue in which requests wait for a row."""

import heapq
from collections.abc import Callable

from finback.engine.scheduler.request import Request

Key = tuple[int, ...]


def queue_order(request: Request) -> Key:
    """The highest priority comes first, then the earliest."""
    return -request.priority, request.arrival


def _length_order(request: Request) -> Key:
    return -request.priority, len(request.tokens), request.arrival


class _LazyHeap:
    """A heap over the waiting requests, with lazy deletion.

    An entry is stale if its request has left, or was retracted and came back with another key.
    """

    def __init__(self, requests: dict[int, Request], key: Callable[[Request], Key]) -> None:
        self._requests = requests
        self._key = key
        self._heap: list[tuple[Key, int]] = []

    def add(self, request: Request) -> None:
        heapq.heappush(self._heap, (self._key(request), request.id))
        if len(self._heap) > 2 * len(self._requests):
            self._heap = sorted((self._key(each), each.id) for each in self._requests.values())

    def first(self) -> Request:
        while True:
            key, request_id = self._heap[0]
            request = self._requests.get(request_id)
            if request and self._key(request) == key:
                return request
            heapq.heappop(self._heap)


class WaitingQueue:
    """The requests that have no row."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._in_order = _LazyHeap(self._requests, queue_order)
        self._by_length = _LazyHeap(self._requests, _length_order)
        self.prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        self.prompt_tokens += request.prompt_length
        self._in_order.add(request)
        self._by_length.add(request)

    def first(self) -> Request:
        return self._in_order.first()

    def shortest(self) -> Request:
        """Of those that have the highest priority."""
        return self._by_length.first()

    def remove(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            self.prompt_tokens -= request.prompt_length

"""The requests that have no row: the highest priority first, then the earliest."""

import heapq

from finback.engine.scheduler.table import Request


class Waiting:
    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._heap: list[tuple[int, int, int]] = []  # may name requests that have been removed
        self.prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request) -> None:
        self._requests[request.id] = request
        self.prompt_tokens += request.prompt_length
        heapq.heappush(self._heap, (-request.priority, request.arrival, request.id))

    def first(self) -> Request:
        while self._heap[0][2] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0][2]]

    def remove(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            self.prompt_tokens -= request.prompt_length
        if len(self._heap) > 2 * len(self._requests):
            self._heap = sorted({entry for entry in self._heap if entry[2] in self._requests})

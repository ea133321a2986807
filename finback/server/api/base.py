"""What a generating route must supply, whether it is reached over HTTP or from Python."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from finback.server.choice import Delta
from finback.server.errors import ApiError
from finback.server.generation import Generation
from finback.server.jobs import Job
from finback.server.schemas import GenerationRequest, Json
from finback.server.service import Service


class ApiAdapter(ABC):
    """One request in one API. Making it validates the body, and sets `jobs`, `streamed` and `id`.

    In a reply or a chunk, an array that may be huge is an iterator, so that it can be written a
    little at a time. It must not read state that changes later.
    """

    route: str
    named_events = False  # a stream's events have names, and no [DONE] ends it
    jobs: list[Job]
    streamed: bool
    id: str
    rids: Collection[str] = ()  # the caller's own names for the request

    @abstractmethod
    def reply(self, generation: Generation) -> Any:
        """The whole answer, once every choice has finished."""

    @abstractmethod
    def chunks(self, generation: Generation, delta: Delta) -> list[Json]: ...

    def last_chunks(self, generation: Generation) -> list[Json]:
        return []

    def error_chunks(self, error: ApiError) -> list[Json]:
        """Those that end a failed stream."""
        return [error.body(self.route)]

    def names(self, choice: int) -> Collection[str]:
        """By which /abort_request finds a choice."""
        return (self.id, *self.rids)

    def _begin(self, request: GenerationRequest, reply_id: str) -> None:
        self.id = reply_id
        self.streamed = request.stream
        self.rids = [request.rid] if isinstance(request.rid, str) else request.rid or ()


# Its arguments are the service, which of the API keys the caller has, and the body.
Adapt = Callable[[Service, int, Any], ApiAdapter]

"""The base of the APIs whose reply is a list of blocks, streamed as named events."""

from abc import abstractmethod

from finback.server.api.base import ApiAdapter
from finback.server.api.conversation import ConversationRequest
from finback.server.chat.parser import Block
from finback.server.choice import Choice, Delta
from finback.server.errors import ApiError
from finback.server.generation import Generation
from finback.server.schemas import Json


class BlockAdapter(ApiAdapter):
    """A stream is `begin`, then `open`, `grow` and `close` for each block, then `end`."""

    named_events = True

    def __init__(self, request: ConversationRequest, reply_id: str) -> None:
        if request.n > 1:
            raise ApiError("n is not supported here: a reply has one choice", "n")
        self._begin(request, reply_id)
        self._begun = False

    @abstractmethod
    def begin(self, choice: Choice) -> list[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def close(self, choice: Choice, block: Block) -> list[Json]: ...

    @abstractmethod
    def end(self, choice: Choice) -> list[Json]: ...

    @abstractmethod
    def whole(self, choice: Choice) -> Json: ...

    def reply(self, generation: Generation) -> Json:
        return self.whole(_only_choice(generation))

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        choice = delta.choice
        # The first event waits for the first token, when the count of cached ones is known.
        events = [] if self._begun else self.begin(choice)
        self._begun = True
        for block, text, opens in delta.blocks:
            if opens:
                events += self.close(choice, choice.blocks[block.index - 1]) if block.index else []
                events += self.open(block)
            if text:
                events += self.grow(block, text)
        return events

    def last_chunks(self, generation: Generation) -> list[Json]:
        choice = _only_choice(generation)
        closing = self.close(choice, choice.blocks[-1]) if choice.blocks else []
        return closing + self.end(choice)


def _only_choice(generation: Generation) -> Choice:
    (choice,) = generation.choices
    if choice.finish == "abort":  # these APIs have no such reason to stop
        raise ApiError("the request was ended through /abort_request, or by a trainer")
    return choice

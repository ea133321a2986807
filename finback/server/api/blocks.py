"""The base of the dialects whose reply is a list of blocks, streamed as named events."""

from abc import abstractmethod

import msgspec

from finback.server.api.conversation import Block, Conversation
from finback.server.generation import Choice, Delta, Generation
from finback.server.http.exchange import Translation
from finback.server.schemas import ChatRequest, Json
from finback.server.service import Service


class BlockTranslation(Translation):
    done = b""

    def __init__(self, service: Service, request: ChatRequest) -> None:
        self._conversation, self._begun = Conversation(service, request), False
        self.jobs, self.streamed, self.model = self._conversation.jobs, request.stream, service.name
        (self.blocks,) = self._conversation.blocks

    @abstractmethod
    def begin(self, choice: Choice) -> list[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def end(self, choice: Choice) -> list[Json]: ...

    @abstractmethod
    def whole(self, choice: Choice) -> Json: ...

    def reply(self, generation: Generation) -> Json:
        (choice,) = generation.choices
        self._conversation.read(choice.whole())
        return self.whole(choice)

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        # The first event waits for the first token, when the count of cached ones is known.
        events, self._begun = [] if self._begun else self.begin(delta.choice), True
        for block, text, opens in self._conversation.read(delta):
            if opens:
                events += self.close(self.blocks[block.index - 1]) if block.index else []
                events += self.open(block)
            if text:
                events.append(self.grow(block, text))
        return events

    def last_chunks(self, generation: Generation) -> list[Json]:
        closing = self.close(self.blocks[-1]) if self.blocks else []
        return closing + self.end(generation.choices[0])

    def frame(self, chunk: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), msgspec.json.encode(chunk))

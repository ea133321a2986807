"""A chat's blocks as a Messages reply, or as its events."""

import secrets
from typing import Any

import msgspec

from finback.server.api.anthropic.request import CountRequest, MessagesRequest
from finback.server.api.blocks import BlockAdapter
from finback.server.api.conversation import chat_jobs, count_tokens
from finback.server.chat.parser import Block
from finback.server.choice import Choice
from finback.server.schemas import Json
from finback.server.service import Service

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_input_tokens(service: Service, key: int, body: Any) -> Json:
    request = CountRequest.model_validate(body)
    encode = request.encoder(service, key)
    return {"input_tokens": count_tokens(service, encode, request.conversation())}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        arguments = msgspec.Raw(text or "{}")
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


class Messages(BlockAdapter):
    """One Messages request. Each block is a content block."""

    route = "/v1/messages"

    def __init__(self, service: Service, key: int, body: Any) -> None:
        request = MessagesRequest.model_validate(body)
        super().__init__(request, f"msg_{secrets.token_hex(16)}")
        self._model = service.name
        self._asked_tokens = request.max_tokens
        # A call's input is an object, so one that is cut short can only be shown as text.
        self.jobs = chat_jobs(
            service, key, request, request.conversation(), "messages", cut_calls=False
        )

    def whole(self, choice: Choice) -> Json:
        content = [_content(block, block.text) for block in choice.blocks]
        return self._message(choice) | {"content": content} | self._ending(choice)

    def _message(self, choice: Choice) -> Json:
        cached = choice.output.cached_tokens
        usage = {
            "input_tokens": len(choice.job.prompt.tokens) - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": choice.count,
        }
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self, choice: Choice) -> Json:
        if isinstance(choice.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched}
        if choice.finish == "stop":
            reason = "tool_use" if choice.called else "end_turn"
        elif choice.count < self._asked_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def begin(self, choice: Choice) -> list[Json]:
        return [{"type": "message_start", "message": self._message(choice)}]

    def open(self, block: Block) -> list[Json]:
        content = _content(block, "")
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grow(self, block: Block, text: str) -> list[Json]:
        kind, key = DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def close(self, choice: Choice, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self, choice: Choice) -> list[Json]:
        ending = {"delta": self._ending(choice), "usage": self._message(choice)["usage"]}
        return [{"type": "message_delta", **ending}, {"type": "message_stop"}]

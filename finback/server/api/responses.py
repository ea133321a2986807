"""OpenAI's Responses API, translated onto a chat and back."""

import itertools
import time
import uuid
from bisect import bisect_left
from collections import OrderedDict
from typing import Any, Literal

import msgspec
from pydantic import Field, TypeAdapter

from finback.server.api.blocks import BlockTranslation
from finback.server.api.conversation import Block
from finback.server.errors import ApiError
from finback.server.generation import Choice
from finback.server.schemas import ChatRequest, Json, Many, Schema, TextPart, joined
from finback.server.service import Service

STORED_BYTES = 256 * 2**20
EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Store:
    """Finished responses with their conversations. The oldest make room for new ones."""

    def __init__(self, capacity: int = STORED_BYTES) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._room = capacity

    def put(self, response: Json, messages: list[Json]) -> None:
        self._entries[response["id"]] = entry = msgspec.json.encode([response, messages])
        self._room -= len(entry)
        while self._room < 0:
            self._room += len(self._entries.popitem(last=False)[1])

    def get(self, name: str) -> tuple[Json, list[Json]]:
        if (entry := self._entries.get(name)) is None:
            raise ApiError(f"no response {name!r} is stored", "previous_response_id", status=404)
        response, messages = msgspec.json.decode(entry)
        return response, messages


class Said(Schema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart]


class Call(Schema):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutput(Schema):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[TextPart]


class PastReasoning(Schema):
    type: Literal["reasoning"]


Item = Said | Call | CallOutput | PastReasoning
ITEMS = TypeAdapter(list[Item])


class Tool(Schema):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Text(Schema):
    format: Json = Field(default={"type": "text"})  # checked as the chat's


class Reasoning(Schema):
    effort: str | None = None


class ResponsesRequest(Schema):
    input: str | Many[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Many[Tool] = Field(default_factory=list)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    store: bool = True
    stream: bool = False
    background: Literal[False] = False
    parallel_tool_calls: bool = True
    tool_choice: Any = "auto"  # these are checked as the chat's fields
    max_output_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    cache_salt: Any = None


def _append(messages: list[Json], item: Item) -> None:
    if isinstance(item, Said):
        messages.append({"role": item.role, "content": joined(item.content)})
    elif isinstance(item, CallOutput):
        messages.append(
            {"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)}
        )
    elif isinstance(item, Call):
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        messages[-1].setdefault("tool_calls", []).append(call)


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": EVENTS[block.kind], "text": text}
    return part | {"annotations": []} if block.kind == "text" else part


def _item(block: Block, done: bool = True) -> Json:
    item = {"id": f"item_{block.id}", "status": "completed" if done else "in_progress"}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name}
        return item | call | {"type": "function_call", "arguments": block.text if done else ""}
    content = [_part(block, block.text)] if done else []
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": content}
    return item | {"type": "message", "role": "assistant", "content": content}


def _place(block: Block) -> Json:
    place = {"item_id": f"item_{block.id}", "output_index": block.index}
    if block.kind == "call":
        return place
    return place | {"content_index": 0} | ({"logprobs": []} if block.kind == "text" else {})


class Responses(BlockTranslation):
    def __init__(self, store: Store, service: Service, body: bytearray) -> None:
        request = ResponsesRequest.model_validate_json(body)
        previous, items, choice = request.previous_response_id, request.input, request.tool_choice
        self._messages = store.get(previous)[1] if previous else []
        for item in [Said(role="user", content=items)] if isinstance(items, str) else items:
            _append(self._messages, item)
        system = (
            [{"role": "system", "content": request.instructions}] if request.instructions else []
        )
        same = {"stream", "parallel_tool_calls", "temperature", "top_p", "cache_salt"}
        chat = request.model_dump(include=same) | {
            "messages": system + self._messages,
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "max_tokens": request.max_output_tokens,
            "response_format": request.text.format,
            "reasoning_effort": request.reasoning.effort,
            "tools": [
                {"type": "function", "function": tool.model_dump(exclude={"type"})}
                for tool in request.tools
            ],
        }
        super().__init__(service, ChatRequest.model_validate(chat))
        self._store, self._sequence = store if request.store else None, itertools.count()
        self._head = request.model_dump(exclude={"input", "stream", "cache_salt"}) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "error": None,
        }

    def error(self, error: ApiError) -> Json:
        return error.body()["error"] | {"type": "error", "code": "server_error"}

    def frame(self, chunk: Json) -> bytes:
        return super().frame(chunk | {"sequence_number": next(self._sequence)})

    def whole(self, choice: Choice) -> Json:
        cut, prompt = choice.finish == "length", len(choice.job.prompt.tokens)
        response = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(_item, self.blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": choice.output.cached_tokens},
                "output_tokens": choice.count,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(choice)},
                "total_tokens": prompt + choice.count,
            },
        }
        if self._store:
            for item in ITEMS.validate_python(response["output"]):
                _append(self._messages, item)
            self._store.put(response, self._messages)
        return response

    def _reasoning_tokens(self, choice: Choice) -> int:
        """Up to the one that closes the reasoning."""
        if not self.blocks or self.blocks[0].kind != "reasoning":
            return 0
        pieces = [choice.job.form.pieces[token] for token in choice.output.tokens[: choice.count]]
        thought, closing, _ = b"".join(pieces).partition(b"</think>")
        return bisect_left(list(itertools.accumulate(map(len, pieces))), len(thought + closing)) + 1

    def begin(self, choice: Choice) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [_event(name, response=response) for name in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        events = [_event("output_item.added", output_index=block.index, item=_item(block, False))]
        if block.kind != "call":
            events.append(_event("content_part.added", **_place(block), part=_part(block, "")))
        return events

    def grow(self, block: Block, text: str) -> Json:
        return _event(f"{EVENTS[block.kind]}.delta", **_place(block), delta=text)

    def close(self, block: Block) -> list[Json]:
        name, place = f"{EVENTS[block.kind]}.done", _place(block)
        if block.kind == "call":
            events = [_event(name, **place, name=block.name, arguments=block.text)]
        else:
            part = _event("content_part.done", **place, part=_part(block, block.text))
            events = [_event(name, **place, text=block.text), part]
        return [*events, _event("output_item.done", output_index=block.index, item=_item(block))]

    def end(self, choice: Choice) -> list[Json]:
        response = self.whole(choice)
        return [_event(response["status"], response=response)]


def _event(kind: str, /, **fields: Any) -> Json:
    return {"type": f"response.{kind}", **fields}

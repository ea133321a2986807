"""A chat's blocks as a response, or as its events."""

import itertools
import secrets
import time
from typing import Any

import msgspec

from finback.server.api.blocks import BlockAdapter
from finback.server.api.conversation import chat_jobs
from finback.server.api.responses.items import append_items, read_item
from finback.server.api.responses.request import ResponsesRequest
from finback.server.api.responses.store import Store, item_id
from finback.server.api.responses.tools import custom_input
from finback.server.api.responses.truncation import truncated
from finback.server.chat.conversation import Message
from finback.server.chat.parser import Block
from finback.server.choice import Choice
from finback.server.errors import ApiError
from finback.server.schemas import Json
from finback.server.service import Service

PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
# A reply repeats these fields, with these defaults. A later turn brings its own, so they are not
# stored.
ECHOED: Json = {
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "text": {"format": {"type": "text"}},
    "metadata": None,
}
# A history is stored if it takes no more than its prompt accounts for.
STORED_BYTES_A_TOKEN = 32
STORED_SPARE_BYTES = 2**20


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": PART_TYPES[block.kind], "text": text}
    return part | {"annotations": []} if block.kind == "text" else part


def _status(choice: Choice, block: Block) -> str:
    """Agents run the calls that are marked completed."""
    cut = choice.finish == "length" and block is choice.blocks[-1]
    return "completed" if (block.complete if block.kind == "call" else not cut) else "incomplete"


def _worth_storing(history: list[Message], prompt_tokens: int) -> list[Message] | None:
    """Templates leave past reasoning out, so the context does not bound it."""
    most = STORED_BYTES_A_TOKEN * prompt_tokens + STORED_SPARE_BYTES
    unreasoned = [msgspec.structs.replace(message, reasoning="") for message in history]
    fitting = (each for each in (history, unreasoned) if len(msgspec.json.encode(each)) <= most)
    return next(fitting, None)


class Responses(BlockAdapter):
    """One Responses request. Each block is an output item."""

    route = "/v1/responses"

    def __init__(self, store: Store, service: Service, key: int, body: Any) -> None:
        request = ResponsesRequest.model_validate(body)
        super().__init__(request, f"resp_{secrets.token_hex(16)}")
        self._toolbox = request.toolbox()
        conversation = request.conversation(store, self._toolbox.tools)
        if request.truncation == "auto":
            encode = request.encoder(service, key)
            conversation = truncated(service, encode, conversation, request.max_tokens)
        self.jobs = chat_jobs(service, key, request, conversation, "input")
        self._store = store
        history = conversation.messages[1:] if request.instructions else conversation.messages
        prompt_tokens = len(self.jobs[0].prompt.tokens)
        self._history = _worth_storing(history, prompt_tokens) if request.store else None
        self._sequence = itertools.count()
        self._echo = {field: body[field] for field in ECHOED if body.get(field) is not None}
        same = {"previous_response_id", "parallel_tool_calls", "reasoning", "truncation"}
        sampling = service.jobs.with_model_defaults(request)
        self._head = (
            ECHOED
            | request.model_dump(include=same)
            | {
                "id": self.id,
                "object": "response",
                "created_at": int(time.time()),
                "model": service.name,
                "max_output_tokens": request.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "store": self._history is not None,
                "background": False,
                "error": None,
            }
        )

    def error_chunks(self, error: ApiError) -> list[Json]:
        cause = error.body(self.route)["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "output": [], "error": cause | {"code": code}}
        numbered = {"type": "error", "code": code, "sequence_number": next(self._sequence)}
        return [cause | numbered, self._event("failed", response=self._head | failure)]

    def whole(self, choice: Choice) -> Json:
        cut = choice.finish == "length"
        prompt = len(choice.job.prompt.tokens)
        output = [self._item(block, _status(choice, block)) for block in choice.blocks]
        response = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": choice.output.cached_tokens,
                    "cache_write_tokens": 0,  # OpenAI's type requires it
                },
                "output_tokens": choice.count,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": prompt + choice.count,
            },
        }
        if self._history is not None:
            turn: list[Message] = []
            append_items(turn, map(read_item, output))
            self._store.put(response, self._history + turn)
        return response | self._echo

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": item_id(self.id, block.index), "status": status}
        begun = status != "in_progress"
        if block.kind == "call":
            target = self._toolbox.target(block.name)
            item |= {"call_id": f"call_{block.id}", "name": target.name}
            item |= {"namespace": target.namespace} if target.namespace else {}
            if target.custom:
                text = custom_input(block.text) if begun else ""
                return item | {"type": "custom_tool_call", "input": text}
            return item | {"type": "function_call", "arguments": block.text if begun else ""}
        content = [_part(block, block.text)] if begun else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def begin(self, choice: Choice) -> list[Json]:
        response = self._head | self._echo | {"status": "in_progress", "output": []}
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._about(block, "content_part.added", part=_part(block, "")))
        return events

    def grow(self, block: Block, text: str) -> list[Json]:
        if block.kind != "call":
            return [self._about(block, f"{PART_TYPES[block.kind]}.delta", delta=text)]
        if self._toolbox.target(block.name).custom:
            return []  # its input is known only when the arguments are
        return [self._about(block, "function_call_arguments.delta", delta=text)]

    def close(self, choice: Choice, block: Block) -> list[Json]:
        item = self._item(block, _status(choice, block))
        if item["type"] == "custom_tool_call":
            events = [
                self._about(block, "custom_tool_call_input.delta", delta=item["input"]),
                self._about(block, "custom_tool_call_input.done", input=item["input"]),
            ]
        elif item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": block.text}
            events = [self._about(block, "function_call_arguments.done", **fields)]
        else:
            events = [
                self._about(block, f"{PART_TYPES[block.kind]}.done", text=block.text),
                self._about(block, "content_part.done", part=_part(block, block.text)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def end(self, choice: Choice) -> list[Json]:
        response = self.whole(choice)
        return [self._event(response["status"], response=response)]

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _about(self, block: Block, kind: str, /, **fields: Any) -> Json:
        """An event of one item's."""
        fields |= {"item_id": item_id(self.id, block.index), "output_index": block.index}
        if block.kind != "call":
            fields["content_index"] = 0
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(kind, **fields)

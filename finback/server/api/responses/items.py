"""Responses' input items, gathered into messages."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Discriminator, Field, Tag, TypeAdapter

from finback.server.api.content import Content, message_of, text_of
from finback.server.api.responses.tools import ResponsesTool, custom_arguments, flat_name
from finback.server.chat.conversation import Call, Message
from finback.server.schemas import Label, Many, Schema

# What OpenAI's servers did in an earlier turn, with tools that are left out here.
HOSTED_ITEMS = (
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call",
    "tool_search_call", "mcp_list_tools", "mcp_call", "mcp_approval_request",
    "mcp_approval_response",
)  # fmt: skip


class Said(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCall(Schema):
    call_id: Label
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(Schema):
    call_id: Label
    name: str
    namespace: str | None = None
    input: str


class CallOutput(Schema):
    call_id: Label
    output: Content


class PastReasoning(Schema):
    content: Content = ""
    summary: Content = ""


class Reference(Schema):
    id: Label


class MoreTools(Schema):
    tools: Many[ResponsesTool] = Field(default_factory=list)


class Hosted(Schema):
    pass


def _kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    return "hosted" if kind in HOSTED_ITEMS else str(kind)


Item = Annotated[
    Annotated[Said, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[CallOutput, Tag("function_call_output")]
    | Annotated[CallOutput, Tag("custom_tool_call_output")]
    | Annotated[PastReasoning, Tag("reasoning")]
    | Annotated[Reference, Tag("item_reference")]
    | Annotated[MoreTools, Tag("additional_tools")]
    | Annotated[MoreTools, Tag("tool_search_output")]
    | Annotated[Hosted, Tag("hosted")],
    Discriminator(_kind),
]
read_item = TypeAdapter[Item](Item).validate_python


def _assistant_turn(messages: list[Message], goes_on: bool) -> int:
    if not goes_on:
        messages.append(Message("assistant"))
    return len(messages) - 1


def append_items(messages: list[Message], items: Iterable[Item]) -> None:
    """One turn of the assistant's is several items: reasoning, then texts and calls."""
    # By their turn's index. Adding each to its turn at once would take quadratic time.
    thoughts: dict[int, list[str]] = defaultdict(list)
    texts: dict[int, list[str]] = defaultdict(list)
    for item in items:
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        has_text = bool(last and last.text) or len(messages) - 1 in texts
        goes_on = bool(last and (last.calls or not has_text))
        if isinstance(item, PastReasoning):
            if reasoning := text_of(item.content) or text_of(item.summary):
                thoughts[_assistant_turn(messages, goes_on)].append(reasoning)
        elif isinstance(item, Said) and item.role == "assistant":
            turn = _assistant_turn(messages, goes_on)
            if text := text_of(item.content):
                texts[turn].append(text)
        elif isinstance(item, Said):
            messages.append(message_of(item.role, item.content))
        elif isinstance(item, FunctionCall | CustomCall):
            arguments = (
                item.arguments if isinstance(item, FunctionCall) else custom_arguments(item.input)
            )
            call = Call(item.call_id, flat_name(item.name, item.namespace), arguments)
            messages[_assistant_turn(messages, last is not None)].calls.append(call)
        elif isinstance(item, CallOutput):
            result = message_of("tool", item.output)
            messages.append(replace(result, extra={"tool_call_id": item.call_id}))
    for turn, pieces in thoughts.items():
        messages[turn].reasoning += "".join(pieces)
    for turn, pieces in texts.items():
        messages[turn].text += "".join(pieces)

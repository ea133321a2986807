"""Putting a conversation into the form in which gpt-oss's template drops nothing.

The template takes one call in a turn, and credits a result to the latest call. It has no place for
text beside a call, and it shows little of a nested schema.
"""

import re
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from finback.server.chat.adapter import Adapter, as_user_turn
from finback.server.chat.argument_types import as_object, without
from finback.server.chat.conversation import Conversation, Message, Tool
from finback.server.chat.formats.harmony import AUTHOR, CHANNEL, END, MESSAGE, START
from finback.server.chat.reserved import MARK
from finback.server.chat.rounds import find_rounds
from finback.server.chat.template import to_json
from finback.server.schemas import Json

ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
COMMENTARY = f"{CHANNEL}commentary{MESSAGE}"
FINAL = f"{CHANNEL}final{MESSAGE}"
# Commentary passes through the template as a user's turn. No caller's text begins with a mark.
DISGUISE = f"{START}user{MESSAGE}{MARK}"
# Below the top of an argument's schema, the template shows none of these.
NESTING = re.compile(r'"(properties|description|const|enum|\$ref|anyOf|allOf)":')


def undisguised(prompt: str) -> str:
    return prompt.replace(DISGUISE, AUTHOR)


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result. Results that answer none stay where they are."""
    slots = [slot for each in find_rounds(messages) for slot in each.slots]
    answers = {slot.result for slot in slots}
    pending = iter(slots)
    for index, message in enumerate(messages):
        if not message.calls and index not in answers:
            yield message
        for slot in islice(pending, len(message.calls)):
            yield replace(message, calls=[slot.call])
            message = Message("assistant")
            if slot.result is not None:
                yield messages[slot.result]


def _is_shown_whole(schema: Json) -> bool:
    # The template joins the default of a choice to its text, which fails unless it is a string.
    if {"enum", "oneOf"}.intersection(schema) and not isinstance(schema.get("default", ""), str):
        return False
    shown = ["description", "enum"] if schema.get("type") == "string" else ["description"]
    return not NESTING.search(to_json(without(schema, *shown)))


def _described(schema: Json, more: Json) -> Json:
    description = f"{schema.get('description') or ''} JSON Schema: {to_json(more)}"
    return schema | {"description": description.lstrip()}


def _spelled_out(schema: object) -> object:
    """What the template would leave out of an argument's schema goes into its description."""
    if not isinstance(schema, dict) or _is_shown_whole(schema):
        return schema
    shown = {key: schema[key] for key in ("type", "description") if key in schema}
    return _described(shown, without(schema, "description"))


class ChannelAdapter(Adapter):
    """Its prompt is right once it is `undisguised`."""

    def _definition(self, tool: Tool) -> Json:
        function = tool.definition["function"]
        parameters = tool.parameters or {}
        if properties := as_object(parameters.get("properties")):
            properties = {key: _spelled_out(schema) for key, schema in properties.items()}
            function = function | {"parameters": parameters | {"properties": properties}}
        rest = without(parameters, "properties")
        if NESTING.search(to_json(rest)) or "$defs" in rest or "definitions" in rest:
            function = _described(function, rest)
        return super()._definition(
            replace(tool, definition=tool.definition | {"function": function})
        )

    def _turns(self, conversation: Conversation) -> list[Json]:
        messages = list(_one_call_a_turn(conversation.messages))
        answers = [i for i, m in enumerate(messages) if m.role == "assistant" and not m.calls]
        turns: list[Json] = []
        for index, message in enumerate(messages):
            if message.calls and message.text:
                # As in the template, reasoning is left out once an answer has followed it.
                current = not answers or index > answers[-1]
                turns.append(self._commentary(message, with_reasoning=current))
                message = replace(message, text="", reasoning="")
            turn = self._turn(replace(message, calls=[]), calls_as_text=False)
            if message.calls:
                # Arguments that are no JSON object reach the model as a JSON string.
                (call,) = message.calls
                turn["tool_calls"] = self._native_calls(message) or [
                    self._native_call(call, call.arguments)
                ]
            elif message.role == "tool" and not (turns and "tool_calls" in turns[-1]):
                turn = as_user_turn(turn)
            turns.append(turn)
        return turns

    def _commentary(self, message: Message, with_reasoning: bool) -> Json:
        mark = self._marker.text
        content = COMMENTARY + mark(message.text)
        if with_reasoning and message.reasoning:
            content = ANALYSIS + mark(message.reasoning) + END + AUTHOR + content
        return {"role": "user", "content": MARK + content}

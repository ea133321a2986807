"""Putting a conversation into the form in which its template drops nothing.

What the template keeps is passed as transformers would be given it. All texts are marked here.
"""

from collections.abc import Collection

import msgspec

from finback.server.chat.conversation import Call, Conversation, Message
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.probes import Abilities
from finback.server.chat.reserved import Marker
from finback.server.chat.template import to_json
from finback.server.schemas import Json

TOOLS_PROMPT = """You can call these functions, each given as JSON:
{tools}

To call one, write the following, with its arguments as a JSON object:
{example}"""
RESULT_TAGS = ("<tool_response>", "</tool_response>")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ
# Characters of arguments in one conversation. Parsed JSON can take 25 times its size.
MAX_PARSED = 2**22
BLANK_DEFINITION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class Adapter:
    """Adapts one conversation."""

    def __init__(
        self, can: Abilities, syntax: CallSyntax, marker: Marker, own_tags: Collection[str]
    ) -> None:
        """`own_tags` are those that an assistant's text may hold as markup."""
        self._can = can
        self._syntax = syntax
        self._marker = marker
        self._own_tags = own_tags
        self._parsed_characters = 0

    def adapt(self, conversation: Conversation) -> tuple[list[Json], list[Json]]:
        """The template's `messages` and `tools`."""
        definitions = [self._marker.json(tool.definition) for tool in conversation.tools]
        turns = self._turns(conversation)
        if definitions and not self._can.definitions:
            self._describe(definitions, turns)
        elif not self._can.bare_definitions:
            for definition in definitions:
                definition["function"] = BLANK_DEFINITION | definition["function"]
        turns = self._place_systems(turns)
        return turns if self._can.repeated_roles else _merge_repeats(turns), definitions

    def _turns(self, conversation: Conversation) -> list[Json]:
        turns: list[Json] = []
        after_result = False
        after_user = False
        continued = conversation.messages[-1] if conversation.ending == "continue" else None
        for message in conversation.messages:
            # Llama 3 takes the first turn for the user's, whatever it is, and reads only its text.
            # A message is continued at the end of its text.
            turn = self._turn(message, calls_as_text=not after_user or message is continued)
            if message.role == "tool" and not self._can.results:
                result = "\n".join((RESULT_TAGS[0], turn["content"], RESULT_TAGS[1]))
                earlier = turns.pop()["content"] + "\n" if after_result else ""
                turn = {"role": "user", "content": earlier + result}
            turns.append(turn)
            after_result = message.role == "tool"
            after_user |= message.role == "user"
        return turns

    def _turn(self, message: Message, calls_as_text: bool) -> Json:
        marker = self._marker
        role = "system" if message.role == "developer" and not self._can.developer else message.role
        text = marker.text(message.text, keep=self._own_tags if role == "assistant" else ())
        turn = marker.json(message.extra) | {"role": role, "content": text}
        if message.reasoning:
            turn |= dict.fromkeys(REASONING_KEYS, marker.text(message.reasoning))
        if not message.calls:
            return turn
        if not calls_as_text and (calls := self._native_calls(message)):
            return turn | {"tool_calls": calls}
        # As the model wrote them.
        written = [(marker.text(c.name), marker.text(c.arguments or "{}")) for c in message.calls]
        gap = "\n" if text and not self._syntax.around[0] else ""
        return turn | {"content": text + gap + self._syntax.write(written)}

    def _native_calls(self, message: Message) -> list[Json] | None:
        """None if the template would not keep all of this message."""
        can = self._can
        if not can.arguments or (message.text and not can.text_beside_calls):
            return None
        if len(message.calls) > 1 and not can.several_calls:
            return None
        calls = []
        for call in message.calls:
            arguments = self._parsed(call) if can.arguments == "object" else call.arguments or "{}"
            if arguments is None:
                return None
            function = {"name": call.name, "arguments": arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
        return self._marker.json(calls)

    def _parsed(self, call: Call) -> Json | None:
        self._parsed_characters += len(call.arguments)
        if self._parsed_characters > MAX_PARSED:
            return None
        try:
            return msgspec.json.decode(call.arguments or "{}", type=dict)
        except (msgspec.MsgspecError, RecursionError):
            return None

    def _describe(self, definitions: list[Json], turns: list[Json]) -> None:
        described = "\n".join(to_json(definition["function"]) for definition in definitions)
        example = self._syntax.write([("NAME", "ARGUMENTS")])
        prompt = TOOLS_PROMPT.format(tools=described, example=example)
        if turns[0]["role"] == "system":
            turns[0]["content"] = _joined(turns[0]["content"], prompt)
        else:
            turns.insert(0, {"role": "system", "content": prompt})

    def _place_systems(self, turns: list[Json]) -> list[Json]:
        """Join the system messages at the start, unless the template keeps them where they are."""
        can = self._can
        places = [index for index, turn in enumerate(turns) if turn["role"] == "system"]
        leading = places == list(range(len(places)))
        kept = (len(places) == 1 or can.several_systems) and (leading or can.late_system)
        if not places or (can.system and kept):
            return turns
        text = _joined(*(turns[index]["content"] for index in places))
        others = [turn for turn in turns if turn["role"] != "system"]
        if can.system:
            return [{"role": "system", "content": text}, *others]
        return _merge_repeats([{"role": "user", "content": text}, *others[:1]]) + others[1:]


def _merge_repeats(turns: list[Json]) -> list[Json]:
    """For templates that insist on alternating roles."""
    merged: list[Json] = []
    for turn in turns:
        last = merged[-1] if merged else {}
        if turn["role"] == last.get("role") != "tool" and "tool_calls" not in last | turn:
            merged[-1] = last | turn | {"content": _joined(last["content"], turn["content"])}
        else:
            merged.append(turn)
    return merged

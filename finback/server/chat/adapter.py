"""Putting a conversation into the form in which its template drops nothing.

What the template keeps is passed as transformers would be given it. All texts are marked here.
"""

from collections.abc import Collection
from itertools import groupby

import msgspec
from msgspec.structs import replace

from finback.server.chat.call_ids import with_past_ids
from finback.server.chat.conversation import Call, Conversation, Message, Tool, paragraphs
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.probes import REASONING_KEYS, Abilities
from finback.server.chat.reserved import Marker
from finback.server.chat.rounds import Round, find_rounds
from finback.server.chat.template import to_json
from finback.server.schemas import Json

TOOLS_PROMPT = """You can call these functions, each given as JSON:
{tools}

To call one, write the following, with its arguments {form}:
{example}"""
RESULT_TAGS = ("<tool_response>", "</tool_response>")
NO_RESULT = "[no result]"
# Characters of arguments in one conversation. Parsed JSON can take 25 times its size.
MAX_PARSED = 2**22
BLANK_DEFINITION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def as_user_turn(result: Json) -> Json:
    opening, closing = RESULT_TAGS
    return {"role": "user", "content": f"{opening}\n{result['content']}\n{closing}"}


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
        can = self._can
        definitions = [self._definition(tool) for tool in conversation.tools]
        messages = with_past_ids(conversation.messages, self._syntax)
        turns = self._turns(replace(conversation, messages=messages))
        has_user = any(turn["role"] == "user" for turn in turns)
        if definitions and not can.definitions:
            self._describe(definitions, turns)
        elif definitions and not (has_user or can.definitions_without_user):
            self._describe(definitions, turns)
            definitions = []  # or they would come twice, if the system message becomes the user's
        elif not can.bare_definitions:
            for definition in definitions:
                definition["function"] = BLANK_DEFINITION | definition["function"]
        turns = self._place_systems(turns)
        return turns if can.repeated_roles else _merge_repeats(turns), definitions

    def _definition(self, tool: Tool) -> Json:
        return self._marker.definition(tool.definition)

    def _turns(self, conversation: Conversation) -> list[Json]:
        turns: list[Json] = []
        takes_calls = self._can.calls_before_user
        continued = conversation.messages[-1] if conversation.ending == "continue" else None
        for message in conversation.messages:
            # A message is continued at the end of its text.
            turns.append(self._turn(message, calls_as_text=not takes_calls or message is continued))
            takes_calls |= message.role == "user"
        turns = self._in_call_order(conversation.messages, turns)
        return turns if self._can.results else _results_as_user_turns(turns)

    def _in_call_order(self, messages: list[Message], turns: list[Json]) -> list[Json]:
        """Where the model could not match results by id, it finds them in their calls' places."""
        following: dict[int, list[Json]] = {}  # results, by the index of the turn before them
        moved: set[int | None] = set()
        for each in find_rounds(messages):
            if each.is_in_order() or self._shows_ids(each, messages, turns):
                continue
            results = each.results()
            following[each.last_turn] = [
                self._no_result(each.slots[place].call) if index is None else turns[index]
                for place, index in enumerate(results)
            ]
            moved.update(results)
        ordered = []
        for index, turn in enumerate(turns):
            if index not in moved:
                ordered += [turn, *following.get(index, [])]
        return ordered

    def _shows_ids(self, calls: Round, messages: list[Message], turns: list[Json]) -> bool:
        by_template = all("tool_calls" in turns[slot.turn] for slot in calls.slots)
        return self._can.call_ids and by_template and calls.is_matched_by_id(messages)

    def _no_result(self, call: Call) -> Json:
        result = Message("tool", NO_RESULT, extra={"tool_call_id": call.id, "name": call.name})
        return self._turn(result, calls_as_text=False)

    def _turn(self, message: Message, calls_as_text: bool) -> Json:
        marker = self._marker
        role = "system" if message.role == "developer" and not self._can.developer else message.role
        text = marker.text(message.text, keep=self._own_tags if role == "assistant" else ())
        turn = marker.json(message.extra) | {"role": role}
        if message.reasoning:
            reasoning = marker.text(message.reasoning)
            turn |= dict.fromkeys(REASONING_KEYS, reasoning)
            if self._can.reasoning_tags and role == "assistant":
                text = self._can.reasoning_tags.write(reasoning, text)
        turn["content"] = text
        if not message.calls:
            return turn
        calls_as_text |= bool(text) and not self._can.text_beside_calls
        if not calls_as_text and (calls := self._native_calls(message)):
            return turn | {"tool_calls": calls}
        # As the model wrote them.
        gap = self._syntax.between if text and not self._syntax.around[0] else ""
        return turn | {"content": text + gap + self._syntax.write(message.calls, marker.text)}

    def _native_calls(self, message: Message) -> list[Json] | None:
        """None if the template would not keep them all."""
        can = self._can
        if not can.arguments or (len(message.calls) > 1 and not can.several_calls):
            return None
        calls = []
        for call in message.calls:
            arguments = self._parsed(call) if can.arguments == "object" else call.arguments or "{}"
            if arguments is None:
                return None
            calls.append(self._native_call(call, arguments))
        return calls

    def _native_call(self, call: Call, arguments: Json | str) -> Json:
        function = {"name": call.name, "arguments": arguments}
        return self._marker.json({"id": call.id, "type": "function", "function": function})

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
        syntax = self._syntax
        example = syntax.write([syntax.example])
        prompt = TOOLS_PROMPT.format(tools=described, form=syntax.arguments_form, example=example)
        if turns[0]["role"] == "system":
            turns[0]["content"] = paragraphs(turns[0]["content"], prompt)
        else:
            turns.insert(0, {"role": "system", "content": prompt})

    def _place_systems(self, turns: list[Json]) -> list[Json]:
        """Join the system messages at the start, unless the template keeps them where they are."""
        can = self._can
        places = [index for index, turn in enumerate(turns) if turn["role"] == "system"]
        leading = places == list(range(len(places)))
        kept = (len(places) == 1 or can.several_systems) and (leading or can.late_system)
        has_user = any(turn["role"] == "user" for turn in turns)
        dropped = not (
            can.system
            and (can.system_at_any_end or turns[-1]["role"] == "user")
            and (can.system_without_user or has_user)
        )
        if not places or (kept and not dropped):
            return turns
        text = paragraphs(*(turns[index]["content"] for index in places))
        others = [turn for turn in turns if turn["role"] != "system"]
        if not dropped:
            return [{"role": "system", "content": text}, *others]
        # Mistral's older templates put it into the user's newest turn, if that is the last of all.
        users = [index for index, turn in enumerate(others) if turn["role"] == "user"]
        at = users[-1] if can.system and users else 0
        joined = _merge_repeats([{"role": "user", "content": text}, *others[at : at + 1]])
        return others[:at] + joined + others[at + 1 :]


def _results_as_user_turns(turns: list[Json]) -> list[Json]:
    """Results in a row share one turn."""
    merged: list[Json] = []
    for is_result, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            content = "\n".join(as_user_turn(result)["content"] for result in run)
            merged.append({"role": "user", "content": content})
        else:
            merged += run
    return merged


def _merge_repeats(turns: list[Json]) -> list[Json]:
    """For templates that insist on alternating roles."""
    merged: list[Json] = []
    runs = groupby(turns, key=lambda turn: (turn["role"], "tool_calls" in turn))
    for (role, has_calls), run in runs:
        repeats = list(run)
        if role == "tool" or has_calls:
            merged += repeats
            continue
        fields = {key: value for turn in repeats for key, value in turn.items()}
        merged.append(fields | {"content": paragraphs(*(turn["content"] for turn in repeats))})
    return merged

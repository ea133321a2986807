"""Learning what a template keeps and what it drops, by rendering made-up conversations.

Each text of a probe is a numbered word, so a prompt that lacks one has dropped that text.
"""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Literal

from finback.server.chat.conversation import Tool, ToolChoice
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.parser import OutputParser, ParserOptions
from finback.server.chat.reasoning import ReasoningTags
from finback.server.chat.template import Template
from finback.server.schemas import Json

ArgumentsForm = Literal["object", "string"]
FORMS: tuple[ArgumentsForm, ...] = ("object", "string")
WORD = re.compile(r"probe\d+word")
NAME = "look_up"
ROUNDS = 2  # of calls and results: DeepSeek-R1's template writes only the first one whole


@dataclass(frozen=True)
class Abilities:
    """What a template keeps. finback supplies the rest."""

    system: bool
    several_systems: bool  # one after another, at the start
    late_system: bool  # after other messages
    developer: bool  # it knows that role, and does not just repeat its name
    repeated_roles: bool
    definitions: bool
    bare_definitions: bool  # those that are only a name
    arguments: ArgumentsForm | None  # the form in which it takes past calls, if any
    text_beside_calls: bool
    several_calls: bool
    results: bool


class Probes:
    """The probes of one template, as it is used with tools or without."""

    def __init__(self, template: Template, with_tools: bool) -> None:
        self._template = template
        self._words = (f"probe{number}word" for number in itertools.count())
        self._tools = [self._definition()] if with_tools else []
        self.prompts: list[str] = []  # all that it has rendered

    def abilities(self, syntax: CallSyntax) -> Abilities:
        form = next((form for form in FORMS if self._keeps_calls(syntax, form)), None)
        bare = [{"type": "function", "function": {"name": NAME}}]
        described = [self._definition()]
        return Abilities(
            system=self._keeps(self._chat("system", "user")),
            several_systems=self._keeps(self._chat("system", "system", "user")),
            late_system=self._keeps(self._chat("system", "user", "assistant", "system", "user")),
            developer=self._knows_developer(),
            repeated_roles=self._keeps(
                self._chat("user", "user", "assistant", "assistant", "user")
            ),
            definitions=_has_words(self._render(self._chat("user"), described), described),
            bare_definitions=NAME in self._render(self._chat("user"), bare),
            arguments=form,
            text_beside_calls=bool(form and self._keeps_calls(syntax, form, text=True)),
            several_calls=bool(form and self._keeps_calls(syntax, form, count=2)),
            # Where it takes calls, the probe of those had results.
            results=bool(form) or self._keeps(self._chat("user", "assistant", "tool", "tool")),
        )

    def call_syntax(self) -> str:
        """The format in which the template writes a call, or else the one to tell the model of."""
        for form, content in itertools.product(FORMS, ("", None)):
            turn = self._calling(form, count=1) | {"content": content}
            prompt = self._render([*self._chat("user"), turn, *self._chat("tool")])
            for name, syntax in TOOL_FORMATS.items():
                if _reads_a_call(syntax, prompt):
                    return name
        return "llama3" if "<|start_header_id|>" in self._render(self._chat("user")) else "hermes"

    def reasons(self, tags: ReasoningTags) -> bool:
        """Whether the template writes the reasoning's tags, or cuts at them."""
        question, answer, follow_up = self._chat("user", "assistant", "user")
        thought = answer | {"reasoning_content": next(self._words)}
        for on in (True, False):
            variables = {"thinking": on, "enable_thinking": on}
            for messages in ([question], [question, thought]):
                if any(tag in self._render(messages, variables=variables) for tag in tags):
                    return True
        tagged = answer | {"content": f"{tags.opening}{next(self._words)}{tags.closing}Yes."}
        return self._keeps([question, answer, follow_up]) and not self._keeps(
            [question, tagged, follow_up]
        )

    def _render(
        self, messages: list[Json], tools: list[Json] | None = None, variables: Json | None = None
    ) -> str:
        """Empty if the template refuses."""
        try:
            prompt = self._template.render(messages, tools or self._tools, variables or {})
        except Exception:
            return ""
        self.prompts.append(prompt)
        return prompt

    def _keeps(self, messages: list[Json]) -> bool:
        return _has_words(self._render(messages), messages)

    def _chat(self, *roles: str) -> list[Json]:
        return [{"role": role, "content": next(self._words)} for role in roles]

    def _definition(self) -> Json:
        key = {"type": "string", "description": next(self._words)}
        parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
        function = {"name": NAME, "description": next(self._words), "parameters": parameters}
        return {"type": "function", "function": function}

    def _calling(self, form: ArgumentsForm, count: int) -> Json:
        calls = []
        for number in range(count):
            arguments = {"key": next(self._words)}
            given = arguments if form == "object" else json.dumps(arguments)
            function = {"name": NAME, "arguments": given}
            calls.append({"id": f"call_{number:024}", "type": "function", "function": function})
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _keeps_calls(
        self, syntax: CallSyntax, form: ArgumentsForm, text: bool = False, count: int = 1
    ) -> bool:
        messages = self._chat("user")
        for _ in range(ROUNDS):
            turn: Json = self._calling(form, count) | {"content": next(self._words) if text else ""}
            messages.append(turn)
            for call in turn["tool_calls"]:
                result = {"role": "tool", "tool_call_id": call["id"], "content": next(self._words)}
                messages.append(result)
        prompt = self._render(messages)
        # Given the wrong form, a template prints a Python dict, or quotes the JSON again.
        garbled = "{'key'" in prompt or '\\"key\\"' in prompt
        closed = all(prompt.count(tag) >= ROUNDS for tag in syntax.around)
        return _has_words(prompt, messages) and closed and not garbled

    def _knows_developer(self) -> bool:
        first, question = self._chat("developer", "user")
        prompt = self._render([first, question])
        unknown = self._render([first | {"role": "stranger"}, question])
        repeated = prompt.lower() == unknown.lower().replace("stranger", "developer")
        return first["content"] in prompt and not repeated


def _has_words(prompt: str, given: list[Json]) -> bool:
    return all(word in prompt for word in WORD.findall(json.dumps(given)))


def _reads_a_call(syntax: CallSyntax, prompt: str) -> bool:
    choice = ToolChoice([Tool(NAME, parameters=None, strict=False, definition={})])
    parser = OutputParser(ReasoningTags(), "answer", syntax, choice, ParserOptions())
    parser.add(prompt, last=True)
    return any(block.complete and block.text.startswith('{"key"') for block in parser.blocks)

"""Learning what a template keeps and what it drops, by rendering made-up conversations.

Each text of a probe is a numbered word, so a prompt that lacks one has dropped that text.
"""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from finback.server.chat.conversation import THINKING_KEYS, Call, Tool, ToolChoice
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.parser import OutputParser, ParserOptions
from finback.server.chat.reasoning import THINK, ReasoningTags, TagSplitter
from finback.server.chat.template import Refusal, Template
from finback.server.schemas import Json

ArgumentsForm = Literal["object", "string"]
FORMS: tuple[ArgumentsForm, ...] = ("object", "string")
WORD = re.compile(r"probe\d+word")
NAME = "look_up"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ
ROUNDS = 2  # of calls and results: DeepSeek-R1's template writes only the first one whole


@dataclass(frozen=True)
class Abilities:
    """What a template keeps. finback supplies the rest."""

    system: bool
    system_at_any_end: bool  # also if the last message is not the user's
    system_without_user: bool  # also if no message is the user's
    several_systems: bool  # one after another, at the start
    late_system: bool  # after other messages
    developer: bool  # it knows that role, and keeps it anywhere
    repeated_roles: bool
    definitions: bool
    definitions_without_user: bool
    bare_definitions: bool  # those that are only a name
    arguments: ArgumentsForm | None  # the form in which it takes past calls, if any
    calls_before_user: bool  # also in a turn that no message of the user's precedes
    text_beside_calls: bool
    several_calls: bool
    results: bool
    call_ids: bool  # it shows them on both calls and results
    reasoning_tags: ReasoningTags | None  # if it takes past reasoning only as part of the content
    waived: frozenset[str]  # refusals of an order of turns that it writes well all the same


class Probes:
    """The probes of one template, as it is used with tools or without."""

    def __init__(self, template: Template, with_tools: bool) -> None:
        self.template = template
        self._words = (f"probe{number}word" for number in itertools.count())
        self._tools = [self._definition()] if with_tools else []
        self.prompts: list[str] = []  # all that it has rendered

    def abilities(self, syntax: CallSyntax, tags: ReasoningTags) -> Abilities:
        form = next((form for form in FORMS if self._keeps_calls(syntax, form)), None)
        bare = [{"type": "function", "function": {"name": NAME}}]
        return Abilities(
            system=self._keeps(self._chat("system", "user")),
            system_at_any_end=self._keeps(self._chat("system", "user", "assistant")),
            system_without_user=self._keeps(self._chat("system")),
            several_systems=self._keeps(self._chat("system", "system", "user")),
            late_system=self._keeps(self._chat("system", "user", "assistant", "system", "user")),
            developer=self._knows_developer(),
            repeated_roles=self._keeps(
                self._chat("user", "user", "assistant", "assistant", "user")
            ),
            definitions=self._keeps_definitions("user"),
            definitions_without_user=self._keeps_definitions("system"),
            bare_definitions=NAME in self._render(self._chat("user"), bare),
            arguments=form,
            calls_before_user=bool(form and self._keeps_calls_before_user(syntax, form)),
            text_beside_calls=bool(form and self._keeps_calls(syntax, form, text=True)),
            several_calls=bool(form and self._keeps_calls(syntax, form, count=2)),
            # Where it takes calls, the probe of those had results.
            results=bool(form) or self._keeps(self._chat("user", "assistant", "tool", "tool")),
            call_ids=bool(form and self._shows_call_ids(syntax, form)),
            reasoning_tags=tags if self._reasons_only_in_content(tags) else None,
            waived=self._needless_refusals(syntax, form) if form else frozenset(),
        )

    def call_syntax(self, named: CallSyntax | None) -> CallSyntax:
        """The one in which the template writes a call, or else the one to tell the model of."""
        for messages in self._chats_with_a_call():
            prompt = self._render(messages)
            for syntax in [named] if named else TOOL_FORMATS.values():
                if _reads_a_call(syntax, prompt):
                    return syntax.spelled_as_in(prompt)
        is_llama = "<|start_header_id|>" in self._render(self._chat("user"))
        return named or TOOL_FORMATS["llama3" if is_llama else "hermes"]

    def failure_on_calls(self) -> str | None:
        """The error of a template that reads calls and can write none.

        Its model has a syntax of its own, so another must not be put in its place.
        """
        failure = None
        for *messages, _result in self._chats_with_a_call():
            try:
                self.template.render(messages, self._tools, {})
            except Refusal:
                return None
            except Exception as error:
                failure = str(error)
            else:
                return None
        return failure if self._render(self._chat("user", "assistant")) else None

    def reasons(self, tags: ReasoningTags) -> bool:
        """Whether the template writes the reasoning's tags, or cuts at them."""
        question, answer, follow_up = self._chat("user", "assistant", "user")
        thought = answer | {"reasoning_content": next(self._words)}
        for on in (True, False):
            variables = dict.fromkeys(THINKING_KEYS, on)
            for messages in ([question], [question, thought]):
                prompt = self._render(messages, variables=variables)
                if tags.opening in prompt or tags.closing in prompt:
                    return True
        if self._reasons_only_in_content(tags):
            return True
        tagged = answer | {"content": f"{tags.opening}{next(self._words)}{tags.closing}Yes."}
        return self._keeps([question, answer, follow_up]) and not self._keeps(
            [question, tagged, follow_up]
        )

    def spaced_as_written(self, tags: ReasoningTags) -> ReasoningTags:
        """Without their line breaks, if the template writes past reasoning with none."""
        tight = tags._replace(line_break="")
        question, answer = self._chat("user", "assistant")
        word = next(self._words)
        messages = [question, answer | {"reasoning_content": word}]
        prompt = self._render(messages, variables=dict.fromkeys(THINKING_KEYS, True))
        return tight if tight.write(word, answer["content"]) in prompt else tags

    def _reasons_only_in_content(self, tags: ReasoningTags) -> bool:
        """As Mistral's first templates for reasoning do."""
        question, answer = self._chat("user", "assistant")
        word = next(self._words)
        parts = [{"type": "thinking", "thinking": word}, {"type": "text", "text": "Yes."}]
        if word in self._render([question, answer | dict.fromkeys(REASONING_KEYS, word)]):
            return False
        return tags.write(word, "Yes.") in self._render([question, answer | {"content": parts}])

    def _render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        variables: Json | None = None,
        waived: Collection[str] = (),
    ) -> str:
        """Empty if the template refuses."""
        try:
            tools = tools or self._tools
            prompt = self.template.render(messages, tools, variables or {}, waived=waived)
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

    def _keeps_definitions(self, role: str) -> bool:
        described = [self._definition()]
        return _has_words(self._render(self._chat(role), described), described)

    def _round(
        self, syntax: CallSyntax, form: ArgumentsForm, text: bool = False, count: int = 1
    ) -> list[Json]:
        """A turn of calls, and their results."""
        calls = []
        results = []
        for number in range(count):
            call_id = _call_id(syntax, number)
            arguments = {"key": next(self._words)}
            given = arguments if form == "object" else json.dumps(arguments)
            function = {"name": NAME, "arguments": given}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": next(self._words)})
        content = next(self._words) if text else ""
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def _chats_with_a_call(self) -> Iterator[list[Json]]:
        """A question, a call and its result, in each form that a template may want."""
        for form, content in itertools.product(FORMS, ("", None)):
            # Only Mistral's templates are particular about ids.
            turn, result = self._round(TOOL_FORMATS["mistral"], form)
            yield [*self._chat("user"), turn | {"content": content}, result]

    def _keeps_calls(
        self,
        syntax: CallSyntax,
        form: ArgumentsForm,
        text: bool = False,
        count: int = 1,
        after: tuple[str, ...] = ("user",),
    ) -> bool:
        messages = self._chat(*after)
        for _ in range(ROUNDS):
            messages += self._round(syntax, form, text, count)
        prompt = self._render(messages)
        # Given the wrong form, a template prints a Python dict, or quotes the JSON again.
        garbled = "{'key'" in prompt or '\\"key\\"' in prompt
        around = (syntax.trigger or "", syntax.around[1]) if syntax.around[0] else ()
        enclosed = all(prompt.count(tag) >= ROUNDS for tag in around)
        return _has_words(prompt, messages) and enclosed and not garbled

    def _keeps_calls_before_user(self, syntax: CallSyntax, form: ArgumentsForm) -> bool:
        """Llama 3 takes the first turn for the user's, whatever it is, and reads only its text."""
        return all(self._keeps_calls(syntax, form, after=roles) for roles in ((), ("system",)))

    def _shows_call_ids(self, syntax: CallSyntax, form: ArgumentsForm) -> bool:
        """The result gets an id of its own, or one side could show it for both."""
        turn, result = self._round(syntax, form)
        call_id = result["tool_call_id"]
        other_id = _call_id(syntax, 1)
        prompt = self._render([*self._chat("user"), turn, result | {"tool_call_id": other_id}])
        return call_id in prompt and other_id in prompt

    def _needless_refusals(self, syntax: CallSyntax, form: ArgumentsForm) -> frozenset[str]:
        """Mistral's templates refuse a user's turn after results, which agents often send."""
        messages = [*self._chat("user"), *self._round(syntax, form), *self._chat("user")]
        try:
            self.template.render(messages, self._tools, {})
        except Exception as error:
            waived = frozenset([str(error)] if isinstance(error, Refusal) else [])
            if _has_words(self._render(messages, waived=waived), messages):
                return waived
        return frozenset()

    def _knows_developer(self) -> bool:
        first, question = self._chat("developer", "user")
        prompt = self._render([first, question])
        unknown = self._render([first | {"role": "stranger"}, question])
        repeated = prompt.lower() == unknown.lower().replace("stranger", "developer")
        anywhere = self._chat("system", "developer", "user", "assistant", "developer", "user")
        return first["content"] in prompt and not repeated and self._keeps(anywhere)


def _call_id(syntax: CallSyntax, number: int) -> str:
    return syntax.past_id(Call(f"call_{number:024}", NAME, ""), number)


def _has_words(prompt: str, given: list[Json]) -> bool:
    return all(word in prompt for word in WORD.findall(json.dumps(given)))


def _reads_a_call(syntax: CallSyntax, prompt: str) -> bool:
    choice = ToolChoice([Tool(NAME, parameters=None, strict=False, definition={})])
    parser = OutputParser(TagSplitter(THINK, "answer"), syntax, choice, ParserOptions())
    parser.add(prompt, last=True)
    parser.end(cut=False)
    return any(block.complete and block.text.startswith('{"key"') for block in parser.blocks)

"""The grammar of a chat's whole output, in llguidance's Lark: reasoning, then an answer or calls.

llguidance lets no text match an added token, so those go by their ids. Its lexer takes the longest
match and never backs up, so free text must end at a token or at a lazy lexeme.
"""

import json
import re
from collections.abc import Collection
from itertools import groupby

from finback.server.chat.conversation import Tool, ToolChoice
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.reasoning import ReasoningTags, Start
from finback.server.chat.strict import NO_PARAMETERS
from finback.server.errors import ApiError
from finback.server.grammar.build import JSON_STYLE, Constraint, Grammars, escaped, schema_grammar
from finback.server.schemas import Json
from finback.server.text.tokenizer import Tokenizer

LENIENT = {"lenient": True, "coerce_one_of": True}
ANY_OBJECT = {"json_schema": {"type": "object"}}
ANY_TEXT = "/(?s:.*)/"
# Look-around and back-references, which no finite automaton can follow.
UNENFORCEABLE = re.compile(r"\(\?<?[=!]|\\[1-9k]")


def _without_unenforceable_patterns(schema: Json) -> Json:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and UNENFORCEABLE.search(pattern):
        del schema["pattern"]
    return schema


def _arguments(tool: Tool) -> Json:
    schema = (tool.parameters or NO_PARAMETERS) | {"type": "object"}
    if tool.strict:
        return schema_grammar(schema, "tools")
    schema = json.loads(json.dumps(schema), object_hook=_without_unenforceable_patterns)
    return schema_grammar(schema, "tools", JSON_STYLE | LENIENT)


class GrammarWriter:
    """Writes the grammars of one chat format."""

    def __init__(self, tokenizer: Tokenizer, tags: ReasoningTags, syntax: CallSyntax) -> None:
        self._tokenizer = tokenizer
        self._tags = tags
        self._syntax = syntax

    def write(self, start: Start, choice: ToolChoice, answer: Constraint | None) -> Grammars:
        if choice.forced and answer and answer.kind != "json":
            raise ApiError(
                f"{answer.field} cannot hold while tool_choice forces a call", answer.field
            )
        arguments = [_arguments(tool) for tool in choice.tools] if choice.forced or answer else []
        parts: dict[str, Json] = {}
        rules: list[str] = []
        free = False
        if choice.forced:
            output = self._calls(choice)
        elif answer:
            parts["answer"] = answer.grammar()
            output = "@answer"
            # A schema describes the final answer, and calls may come first. Any other grammar
            # describes the whole output.
            if answer.kind == "json" and choice.tools:
                output += f" | {self._calls(choice)}"
            else:
                arguments = []
        elif any(tool.strict for tool in choice.tools):
            arguments = [_arguments(tool) if tool.strict else ANY_OBJECT for tool in choice.tools]
            output, rules = self._text_and_calls(choice)
            free = True
        else:
            return []
        parts |= {f"tool{number}": grammar for number, grammar in enumerate(arguments)}
        lark = "\n".join([*self._start(start, free), f"output: {output}", *rules])
        return [{"lark_grammar": lark}, *(part | {"name": name} for name, part in parts.items())]

    def _start(self, start: Start, free: bool) -> list[str]:
        """The rules up to `output`. A `free` output may also end while it reasons."""
        if start == "answer":
            return ["start: output"]
        opening, closing = self._tags
        reasoning = r"thought /\n{1,2}/?"
        thought, rules = self._text_up_to("closing", closing)
        rules.append(f"thought: {thought}")
        if start == "optional" and opening in self._tokenizer.added:
            reasoning = f"({self._literal(opening)} {reasoning})?"
        elif start == "optional":
            reasoning = f"(opening {reasoning})?"
            rules.append(f"opening[lazy]: {json.dumps(opening)}")
        unfinished = f" | {self._text(without=[closing])}" if free and start != "optional" else ""
        return [f"start: {reasoning} output{unfinished}", *rules]

    def _calls(self, choice: ToolChoice, opened: bool = False) -> str:
        """A turn's calls. If they have `opened`, the trigger is already written."""
        syntax = self._syntax
        first, last = syntax.around
        calls = self._call(choice.tools, first, opened)
        # Without tags around them, calls in free text each have their own trigger.
        if choice.parallel and (first or not opened):
            calls += f" {self._call(choice.tools, syntax.between)}*"
        return f"{calls} {self._literal(last)}"

    def _call(self, tools: list[Tool], lead: str, opened: bool = False) -> str:
        before, _, after = (lead + self._syntax.call).partition("ARGUMENTS")
        if opened:
            before = before.removeprefix(self._syntax.trigger or "")
        heads = [self._literal(before.replace("NAME", tool.name)) for tool in tools]
        either = " | ".join(f"{head} @tool{number}" for number, head in enumerate(heads))
        return f"(({either}) {self._literal(after)})"

    def _text_and_calls(self, choice: ToolChoice) -> tuple[str, list[str]]:
        """Free text, in which a call is bound from the moment that it opens."""
        trigger = self._syntax.trigger
        if trigger:
            text, rules = self._text_up_to("trigger", trigger)
            call = f"{text} {self._calls(choice, opened=True)}"
        else:
            call, rules = self._bare_calls(choice.tools)
        repeat = "*" if choice.parallel else "?"
        return f"({call}){repeat} {self._text(without=[trigger or ''])}", rules

    def _bare_calls(self, tools: list[Tool]) -> tuple[str, list[str]]:
        """JSON is known to be a call only once it has named a tool."""
        calls = []
        rules = []
        for number, tool in enumerate(tools):
            if tool.strict:
                words = (
                    '"name"',
                    ":",
                    f'"{escaped(tool.name)}"',
                    ",",
                    '"(parameters|arguments)"',
                    ":",
                )
                head = r"\s{0,16}".join(words)
                rules.append(f"head{number}[lazy]: {ANY_TEXT} /{head}/")
                calls.append(f'head{number} " "? @tool{number} "}}"')
        return f"{self._text_and_tokens(without=[])} ({' | '.join(calls)})", rules

    def _text_up_to(self, name: str, tag: str) -> tuple[str, list[str]]:
        """Any text and then the tag, with the rule by that `name` if it needs one."""
        if tag in self._tokenizer.added:
            return f"{self._text(without=[tag])} {self._literal(tag)}", []
        rule = f"{name}[lazy]: {ANY_TEXT} {json.dumps(tag)}"
        return f"{self._text_and_tokens(without=[])} {name}", [rule]

    def _text(self, without: Collection[str]) -> str:
        return f"{self._text_and_tokens(without)} {ANY_TEXT}"

    def _text_and_tokens(self, without: Collection[str]) -> str:
        """Text up to its last added token, if it has any."""
        tokenizer = self._tokenizer
        ids = {token for text, token in tokenizer.added.items() if text not in without}
        numbered = enumerate(sorted(ids - tokenizer.end_tokens))
        runs = [list(run) for _, run in groupby(numbered, key=lambda pair: pair[1] - pair[0])]
        ranges = ",".join(f"{run[0][1]}-{run[-1][1]}" for run in runs)
        return f"({ANY_TEXT} <[{ranges}]>)*" if ranges else ""

    def _literal(self, text: str) -> str:
        """Cut where a JSON answer that begins alike would be, since the lexer cannot back up."""
        added = self._tokenizer.added
        pieces = filter(None, re.split(r"(<[^<>]*>|\{|: |, )", text))
        return " ".join(
            f"<[{added[piece]}]>" if piece in added else json.dumps(piece) for piece in pieces
        )

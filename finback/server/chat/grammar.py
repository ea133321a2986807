"""The grammar of a chat's whole output: reasoning, then an answer or calls."""

from abc import ABC, abstractmethod

from finback.server.chat.argument_grammar import arguments_rule
from finback.server.chat.conversation import Tool, ToolChoice
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.lark import ANY_TEXT, Lark, quoted
from finback.server.chat.reasoning import ReasoningTags, Start
from finback.server.errors import ApiError
from finback.server.grammar.build import Constraint, Grammars, escaped

NUMBER = "/[0-9]{1,9}/"


class GrammarWriter(ABC):
    """Decides what one request binds. A subclass knows how the model spells that."""

    def __init__(self, lark: Lark, syntax: CallSyntax, start: Start, choice: ToolChoice) -> None:
        self._lark = lark
        self._syntax = syntax
        self._start = start
        self._choice = choice
        self._callable: list[tuple[Tool, str]] = []  # each with the rule for its arguments

    def write(self, answer: Constraint | None) -> Grammars:
        choice = self._choice
        # A schema describes the final answer, and calls may come first. Any other grammar
        # describes the whole output.
        whole = answer is not None and answer.kind != "json"
        if choice.forced and answer and whole:
            message = f"{answer.field} cannot hold while tool_choice forces a call"
            raise ApiError(message, answer.field)
        free = not choice.forced and not answer
        if free and not any(tool.strict for tool in choice.tools):
            return []
        for tool in [] if whole else choice.tools:
            bound = tool.strict or not free
            self._callable.append((tool, arguments_rule(self._lark, self._syntax, tool, bound)))
        if free:
            return self._lark.grammars(self._free())
        final = self._lark.part(answer.grammar()) if answer and not choice.forced else None
        return self._lark.grammars(self._bound(final))

    @abstractmethod
    def _free(self) -> str:
        """Any output, in which a call is bound from the moment that it opens."""

    @abstractmethod
    def _bound(self, answer: str | None) -> str:
        """Reasoning, and then calls if there are callable tools, or the answer if one is given."""


class TagGrammarWriter(GrammarWriter):
    """For a model that reasons between tags."""

    def __init__(
        self, lark: Lark, syntax: CallSyntax, start: Start, choice: ToolChoice, tags: ReasoningTags
    ) -> None:
        super().__init__(lark, syntax, start, choice)
        self._tags = tags
        self._early_end = syntax.end_of_reasoning(choice)

    def _free(self) -> str:
        lark = self._lark
        trigger = self._syntax.trigger
        call = f"{lark.text_up_to(trigger)} {self._calls(True)}" if trigger else self._bare_calls()
        repeat = "*" if self._choice.parallel else "?"
        output = f"({call}){repeat} {lark.text(without=[trigger or ''])}"
        if self._early_end:  # a call counts wherever it stands
            return output
        # It may end while it reasons. Where the reasoning is optional, the output allows that.
        unfinished = lark.text(without=[self._tags.closing])
        return self._after_reasoning(output, None if self._start == "optional" else unfinished)

    def _bound(self, answer: str | None) -> str:
        outputs = [answer] if answer else []
        unclosed = None
        if self._callable:
            outputs.append(self._calls())
        if self._callable and self._early_end:
            reasoning = self._lark.text_up_to(self._early_end, without=[self._tags.closing])
            unclosed = f"{reasoning} {self._calls(opened=True)}"
        return self._after_reasoning(" | ".join(outputs), unclosed)

    def _after_reasoning(self, output: str, unclosed: str | None) -> str:
        """`unclosed` may take the place of both the reasoning and the output."""
        if self._start == "answer":
            return output
        lark = self._lark
        output = lark.rule(output)
        thought = lark.text_up_to(self._tags.closing, without=[self._early_end or ""])
        reasoned = " | ".join(filter(None, [rf"{thought} /\n{{1,2}}/? {output}", unclosed]))
        if self._start != "optional":
            return reasoned
        tag = self._tags.opening
        # GLM-4.5 begins with a line break.
        if lark.is_token(tag):
            opening = rf'"\n"? {lark.literal(tag)}'
        else:
            opening = lark.lazy(rf'"\n"? {quoted(tag)}')
        return f"{opening} ({reasoned}) | {output}"

    def _calls(self, opened: bool = False) -> str:
        """A turn's calls. If they have `opened`, the trigger is already written."""
        syntax = self._syntax
        first, last = syntax.around
        calls = self._call(first, opened)
        # Without tags around them, calls in free text each have their own trigger.
        if self._choice.parallel and (first or not opened):
            calls += f" {self._call(syntax.between)}*"
        return f"{calls} {self._lark.literal(last)}"

    def _call(self, lead: str, opened: bool = False) -> str:
        literal = self._lark.literal
        before, _, after = (lead + self._syntax.call).partition("ARGUMENTS")
        if opened and self._syntax.trigger:
            before = before.split(self._syntax.trigger, 1)[1]
        calls = []
        for tool, arguments in self._callable:
            head = (literal(piece.replace("NAME", tool.name)) for piece in before.split("NUMBER"))
            calls.append(f"{f' {NUMBER} '.join(head)} {arguments}")
        return f"(({' | '.join(calls)}) {literal(after)})"

    def _bare_calls(self) -> str:
        """JSON is known to be a call only once it has named a tool."""
        calls = []
        for tool, arguments in self._callable:
            if tool.strict:
                name = f'"{escaped(tool.name)}"'
                head = r"\s{0,16}".join(('"name"', ":", name, ",", '"(parameters|arguments)"', ":"))
                calls.append(f'{self._lark.lazy(f"{ANY_TEXT} /{head}/")} " "? {arguments} "}}"')
        return f"{self._lark.text_and_tokens()} ({' | '.join(calls)})"

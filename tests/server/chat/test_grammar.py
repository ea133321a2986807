"""Each format's grammar, by the outputs that it accepts."""

import json
from functools import cache

import pytest
from llguidance import LLMatcher, LLTokenizer

from finback.config.tokenizer import tokenizer_json
from finback.server.api.chat import ChatRequest
from finback.server.chat.formats import TOOL_FORMATS
from finback.server.errors import ApiError
from finback.server.grammar.trial import engine_text
from tests.server.chat.templates import PLAIN
from tests.server.chat.vocabularies import chat_format

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
LIMA = '{"city": "Lima"}'
ROME = '{"city": "Rome"}'
THOUGHT = "Hm, {not JSON} <|fim|>.\n</think>\n\n"
FORMAT = {"type": "json_schema", "json_schema": {"schema": CITY}}


def tool(name, parameters=CITY, strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


class Judge:
    def __init__(self, folder, name, tags):
        self.format, self._tokenizer = chat_format(folder, PLAIN, tags, tool_call_parser=name)
        (end,) = self._tokenizer.end_tokens
        self._theirs = LLTokenizer(tokenizer_json(folder), eos_token=end)

    def write(self, *calls):
        return self.format.syntax.write(calls)

    def grammars(self, start="answer", **fields):
        request = ChatRequest(messages=[{"role": "user", "content": "a"}], **fields)
        return self.format.grammar(start, request.conversation().choice, request.constraint())

    def accepts(self, text, start="answer", **fields):
        matcher = LLMatcher(self._theirs, engine_text(self.grammars(start, **fields)), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for token in self._tokenizer.encode(text).tokens:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token)
        return matcher.is_accepting()


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    return cache(lambda name, tags: Judge(tmp_path_factory.mktemp("words"), name, tags))


@pytest.fixture(
    params=[(name, tags) for name in TOOL_FORMATS for tags in ("special", "added", "text")], ids=str
)
def judge(request, judges):
    return judges(*request.param)


def test_forced_calls_and_formats_apply_after_the_reasoning(judge):
    tools = [tool("go"), tool("look")]
    forced = {"tools": tools, "tool_choice": "required"}
    one = judge.write(("go", LIMA))
    two = judge.write(("go", LIMA), ("look", LIMA))
    assert judge.accepts(two, **forced)
    assert not judge.accepts(two, **forced, parallel_tool_calls=False)
    assert not judge.accepts(judge.write(("go", ROME)), **forced)
    for thought in (THOUGHT, "<think>" + THOUGHT):
        assert judge.accepts(thought + one, "opened", **forced)
    assert not judge.accepts(one, "opened", **forced)
    for text in (LIMA, "<think>" + THOUGHT + LIMA, one):
        assert judge.accepts(text, "optional", response_format=FORMAT, tools=tools)
    assert not judge.accepts("<think>" + THOUGHT + "No.", "optional", response_format=FORMAT)


def test_strict_holds_under_auto_from_the_moment_a_call_opens(judge):
    tools = {"tools": [tool("go", strict=True), tool("lax")]}
    good = judge.write(("go", LIMA))
    bad = judge.write(("go", ROME))
    mixed = judge.write(("lax", '{"any":  [1]}'), ("go", LIMA))
    for text in ("", 'Only <|fim|> text, {"a": 1} é', f"A {good} B\n{good} C", mixed):
        assert judge.accepts(text, **tools)
    for text in (bad, f"Text <|fim|> first. {bad}", f"{good}\n{bad}"):
        assert not judge.accepts(text, **tools)
    for start, opening in (("optional", "<think>"), ("opened", "")):
        assert judge.accepts(f"{opening}Not {bad}{THOUGHT}{good}", start, **tools)
        assert not judge.accepts(f"{opening}{THOUGHT}{bad}", start, **tools)
    assert judge.accepts("It may end while it reasons.", "opened", **tools)
    assert judge.grammars(tools=[tool("lax")]) == []


def test_a_callers_own_grammar_outranks_strict(judge):
    asked = {"tools": [tool("go", strict=True)], "regex": "ebb|flow"}
    assert judge.accepts("ebb", **asked) and not judge.accepts(judge.write(("go", LIMA)), **asked)
    with pytest.raises(ApiError, match="regex cannot hold"):
        judge.grammars(**asked, tool_choice="required")


def test_a_look_ahead_is_ignored_only_in_a_lax_tool(judges):
    judge = judges("hermes", "text")
    mail = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@x$"}
    schema = {"properties": {"to": mail, "pattern": {"type": "string", "pattern": "^a$"}}}
    forced = {"tools": [tool("go", schema)], "tool_choice": "required"}
    assert judge.accepts(judge.write(("go", json.dumps({"to": ".", "pattern": "a"}))), **forced)
    assert not judge.accepts(judge.write(("go", json.dumps({"to": ".", "pattern": "b"}))), **forced)
    with pytest.raises(AssertionError, match="look-"):
        judge.accepts("", tools=[tool("go", schema, strict=True)])


def test_choices_are_literal(judges):
    choices = ["a.b", "(c|d)", "<e/>\n", "", "f\\ -"]
    for text in choices:
        assert judges("hermes", "text").accepts(text, guided_choice=choices)
    assert not judges("hermes", "text").accepts("axb", guided_choice=choices)

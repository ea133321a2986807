"""Each format's grammar, by the outputs that it accepts."""

import json
from functools import cache

import pytest
from llguidance import LLMatcher, LLTokenizer

from finback.config.tokenizer import tokenizer_json
from finback.server.api.chat import ChatRequest
from finback.server.errors import ApiError
from finback.server.grammar.trial import engine_text
from tests.server.chat.families import FAMILIES, SYNTAXES, write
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
        self._name = name
        self.calls_end_reasoning = name == "kimi_k2"
        template = FAMILIES.get(name, PLAIN)
        parser = name.split()[0]
        self.format, self._tokenizer = chat_format(folder, template, tags, tool_call_parser=parser)
        ends = sorted(self._tokenizer.end_tokens)
        self._theirs = LLTokenizer(tokenizer_json(folder), eos_token=ends)

    def write(self, *calls):
        return write(self._name, *calls)

    def grammars(self, start="answer", **fields):
        request = ChatRequest(messages=[{"role": "user", "content": "a"}], **fields)
        return self.format.grammar(start, request.conversation().choice, request.constraint())

    def accepts(self, text, start="answer", **fields):
        matcher = LLMatcher(self._theirs, engine_text(self.grammars(start, **fields)), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        opening, closing, _ = self.format.tags
        text = text.replace("<think>", opening).replace("</think>", closing)
        for token in self._tokenizer.encode(text).tokens:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token)
        return matcher.is_accepting()


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    return cache(lambda name, tags: Judge(tmp_path_factory.mktemp("words"), name, tags))


KINDS_OF_TAG = ("special", "added", "text")
# Harmony has no tags around its reasoning, and tests of its own.
TAG_FORMATS = [name for name in SYNTAXES if name != "gpt-oss"]


@pytest.fixture(params=[(name, tags) for name in TAG_FORMATS for tags in KINDS_OF_TAG], ids=str)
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
    assert judge.accepts(one, "opened", **forced) == judge.calls_end_reasoning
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
        mused = f"{opening}Not {bad}{THOUGHT}{good}"
        assert judge.accepts(mused, start, **tools) != judge.calls_end_reasoning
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


@pytest.mark.parametrize("tags", KINDS_OF_TAG)
def test_kimis_calls_are_bound_where_they_end_the_reasoning(judges, tags):
    judge = judges("kimi_k2", tags)
    good = judge.write(("go", LIMA)).replace(":0", ":17")
    bad = judge.write(("go", ROME))
    for choice in ("auto", "required"):
        asked = {"tools": [tool("go", strict=True)], "tool_choice": choice}
        for start, opening in (("optional", "<think>"), ("opened", "")):
            assert judge.accepts(f"{opening}Hm.{good}", start, **asked)
            assert not judge.accepts(f"{opening}Hm.{bad}</think>{good}", start, **asked)


@pytest.fixture(
    params=[
        ("qwen3_coder", "added"),
        ("glm", "added"),
        ("glm in lines", "text"),
        ("deepseekv32", "added"),
        ("deepseekv41", "special"),
    ],
    ids=str,
)
def tagged(request, judges):
    return judges(*request.param)


def allows(judge, schema, arguments, strict=True):
    asked = {"tools": [tool("go", schema, strict)], "tool_choice": "required"}
    return judge.accepts(judge.write(("go", json.dumps(arguments))), **asked)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, ["", "a\n<b> é</b>\n</"], ["a\n</parameter></arg_value>｜DSML｜"]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["é", "abcd"]),
        ({"type": "string", "pattern": r"^a/\/\d$"}, ["a//1"], ["a//1x", "xa//1", "a//\u096b"]),
        ({"type": "string", "pattern": r"b\$"}, ["ab$c"], ["ab"]),
        ({"type": "string", "pattern": "^a$|^b$"}, ["a", "b"], ["ab"]),
        ({"type": "string", "format": "date"}, ["2026-02-03"], ["2026-13-03"]),
        ({"enum": ["a", 'a"😀', 3]}, ["a", 'a"😀', 3], ["b", 4]),
        ({"type": ["string", "null"], "enum": ["a"]}, ["a"], [None]),
        ({"anyOf": [{"enum": ["no"]}, {"type": "null"}]}, ["no", None], ["n"]),
        ({"type": "integer", "maximum": 20}, [-1, 20], [21, "a", 1.5]),
        ({"type": "array", "items": {"$ref": "#/$defs/city"}}, [[{"city": "Lima"}]], [[{}]]),
        ({"$ref": "#/$defs/city"}, [{"city": "Lima"}], [{"city": "Rome"}, "Lima"]),
        ({}, ["a", 1, {"b": 2}], []),
    ],
)
def test_a_tagged_value_is_bound_by_its_schema(tagged, schema, good, bad):
    whole = {"properties": {"a": schema}, "$defs": {"city": CITY}}
    for value in good + bad:
        assert allows(tagged, whole, {"a": value}) == (value in good), value


@pytest.mark.parametrize("tags", KINDS_OF_TAG)
@pytest.mark.parametrize("name", ["deepseekv32", "deepseekv4", "deepseekv41"])
def test_a_dsml_tag_must_declare_the_type_of_its_value(judges, name, tags):
    judge = judges(name, tags)
    schema = {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    asked = {"tools": [tool("go", schema, strict=True)]}
    good = judge.write(("go", '{"a": "1", "b": 1}'))
    assert judge.accepts(good, **asked)
    assert not judge.accepts(good.replace("true", "false"), **asked)
    assert not judge.accepts(good.replace("false", "true"), **asked)


def test_tagged_keys_are_bound_by_the_schema(tagged):
    schema = {"properties": {"a": {"type": "integer"}, "ab": {}}, "required": ["ab"]}
    assert allows(tagged, schema, {"a": 1, "ab": 2}) and allows(tagged, schema, {"ab": 2})
    assert not allows(tagged, schema, {"a": 1}) and not allows(tagged, schema, {"ab": 2, "c": 3})
    further = schema | {"additionalProperties": {"type": "boolean"}}
    assert allows(tagged, further, {"a": 1, "ab": 2, "abc": True})
    assert not allows(tagged, further, {"ab": 2, "c": 3})
    assert not allows(tagged, further, {"ab": 2, "a": True})
    assert allows(tagged, None, {}) and not allows(tagged, None, {"a": 1})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "string", "format": "uri"}}}, "the format uri in go"),
        ({"properties": {"a": {"type": "string", "not": {"const": "b"}}}}, "not in go"),
        ({"minProperties": 2}, "minProperties in go"),
    ],
)
def test_what_tags_cannot_enforce_is_refused_only_in_a_strict_tool(tagged, schema, cause):
    assert allows(tagged, schema, {"a": "b"}, strict=False)
    with pytest.raises(ApiError, match=cause):
        allows(tagged, schema, {"a": "b"})


def test_a_schema_that_every_argument_repeats_is_refused_before_it_is_huge(tagged):
    properties = {f"a{number}": {"$ref": "#/$defs/city"} for number in range(5000)}
    with pytest.raises(ApiError, match="1 MiB"):
        allows(tagged, {"properties": properties, "$defs": {"city": CITY}}, {})


def test_choices_are_literal(judges):
    choices = ["a.b", "(c|d)", "<e/>\n", "", "f\\ -"]
    for text in choices:
        assert judges("hermes", "text").accepts(text, guided_choice=choices)
    assert not judges("hermes", "text").accepts("axb", guided_choice=choices)

"""Harmony's channels: reading them, binding them, and writing past turns in them."""

import pytest

from finback.server.errors import ApiError
from tests.server.chat.families import HARMONY
from tests.server.chat.test_grammar import FORMAT, LIMA, ROME, Judge, tool
from tests.server.chat.test_parser import parse
from tests.server.chat.test_prompts import TALK, Model, result, said

THEN = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
COMMENTARY = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}Hm.{THEN}"


def call(name, arguments):
    """Its closing tag ends the output, and is not shown."""
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def past_call(name, arguments):
    return f" to=functions.{name}<|channel|>commentary json<|message|>{arguments}"


@pytest.mark.parametrize(
    ("output", "wanted"),
    [
        (f"{THOUGHT}{FINAL} a\n", [("reasoning", "Hm."), ("text", " a\n")]),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", [("text", "{}")]),
        (f"{ANALYSIS}a{FINAL}b", [("reasoning", "a"), ("text", "b")]),
        (
            f"{COMMENTARY}a {THEN}{THOUGHT}{past_call('sky', '{}')}",
            [("text", "a "), ("reasoning", "Hm."), ("sky", "{}")],
        ),
        (call("sky", '{"a": "<|end|>"}'), [("sky", '{"a": "<|end|>"}')]),
        (call("sky", "{a}"), [("text", call("sky", "{a}"))]),
        (f"{FINAL}```\n{call('sky', '{}')}\n```", [("text", f"```\n{call('sky', '{}')}\n```")]),
        (f"{THOUGHT}<|channel|>fin", [("reasoning", "Hm.")]),
        ("<|channel|>poem<|message|>a", [("text", "<|channel|>poem<|message|>a")]),
        (" t", [("text", " t")]),
    ],
)
def test_each_message_goes_where_its_header_says(output, wanted):
    assert parse(output, "gpt-oss", "optional") == parse([output], "gpt-oss", "optional") == wanted


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("words"), "gpt-oss", "special")


def test_forced_calls_and_formats_apply_after_the_reasoning(judge):
    forced = {"tools": [tool("go"), tool("good")], "tool_choice": "required"}
    for thought in ("", THOUGHT):
        for spell in (call, past_call):
            assert judge.accepts(thought + spell("good", LIMA), "optional", **forced)
            assert not judge.accepts(thought + spell("go", ROME), "optional", **forced)
        assert not judge.accepts(thought + FINAL + LIMA, "optional", **forced)
        assert judge.accepts(thought + FINAL + LIMA, "optional", response_format=FORMAT)
        assert not judge.accepts(thought + FINAL + ROME, "optional", response_format=FORMAT)
    either = {"tools": [tool("go")], "response_format": FORMAT}
    assert judge.accepts(THOUGHT + call("go", LIMA), "optional", **either)
    assert judge.accepts(f"so.{THEN}{FINAL}{LIMA}", "continued", **either)
    assert judge.accepts("ebb", "answer", regex="ebb|flow")
    assert judge.accepts(THEN + call("go", LIMA), "answer", **forced)


def test_strict_holds_under_auto_from_the_moment_a_call_opens(judge):
    tools = {"tools": [tool("go", strict=True), tool("lax")]}
    preamble = f"{THOUGHT}{COMMENTARY}Wait.{THEN}"
    for last in (call("go", LIMA), call("lax", ROME), f"{FINAL}Any <|fim|>", f"{ANALYSIS}Hm"):
        assert judge.accepts(preamble + last, "optional", **tools)
    for last in (call("go", ROME), past_call("go", ROME), f"{FINAL}a{call('go', ROME)}"):
        assert not judge.accepts(preamble + last, "optional", **tools)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("words"), HARMONY)


def test_the_closing_tag_of_a_call_ends_the_turn(model):
    assert model.tokenizer.added["<|call|>"] in model.tokenizer.end_tokens


def test_each_past_call_is_followed_by_its_result_and_text_is_commentary(model):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("a", "b")]
    turn = said("assistant", "Wait.", tool_calls=calls, reasoning="Hm.")
    messages = [TALK[0], turn, result("b", "B"), result("a", "A"), result("c", "C")]
    assert model.text(messages).endswith(
        f"a{THEN}{THOUGHT}{COMMENTARY}Wait.{THEN}"
        f"{past_call('a', '{}')}<|call|><|start|>functions.a<|message|>A{THEN}"
        f"{past_call('b', '{}')}<|call|><|start|>functions.b<|message|>B<|end|>"
        f"<|start|>user<|message|><tool_response>\nC\n</tool_response>{THEN}"
    )
    answered = model.text([*messages, *TALK[1:]])
    assert "Hm." not in answered and f"{COMMENTARY}Wait." in answered


def test_a_nested_schema_reaches_the_model(model):
    item = {"type": "object", "properties": {"done": {"description": "Ticked off"}}}
    properties = {"items": {"type": "array", "items": item}, "who": {"$ref": "#/$defs/who"}}
    properties["size"] = {"type": "integer", "enum": [17, 19], "default": 17}
    schema = {"properties": properties, "$defs": {"who": {"description": "A person"}}}
    prompt = model.text(TALK, tools=[tool("plan", schema)])
    assert all(text in prompt for text in ("Ticked off", "#/$defs/who", "A person", "[17, 19]"))


@pytest.mark.parametrize(
    ("prefill", "ending", "start"),
    [
        ({"content": "So"}, f"{FINAL}So", "answer"),
        ({"reasoning": "So"}, f"{ANALYSIS}So", "continued"),
        ({"reasoning": "Hm.", "content": "So"}, f"{THOUGHT}{FINAL}So", "answer"),
        ({}, "", "optional"),
    ],
)
def test_a_prefill_is_continued_in_its_channel(model, prefill, ending, start):
    messages = [TALK[0], {"role": "assistant"} | prefill]
    assert model.text(messages, continue_final_message=True).endswith(f"a{THEN}{ending}")
    assert model.render(messages, continue_final_message=True).start == start


def test_a_turn_with_calls_cannot_be_continued(model):
    turn = said("assistant", "So", tool_calls=[{"function": {"name": "sky"}}])
    with pytest.raises(ApiError, match="cannot be continued"):
        model.text([TALK[0], turn], continue_final_message=True)


@pytest.mark.parametrize(("asked", "told"), [("none", "low"), ("high", "high"), ("max", "high")])
def test_an_effort_becomes_one_that_the_model_knows(model, asked, told):
    assert f"Reasoning: {told}<" in model.text(TALK, reasoning_effort=asked)

"""Reasoning and tool calls, in each family's own spelling."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.server.chat.formats import TOOL_FORMATS, detect_tool_format
from finback.server.chat.parser import OutputParser

FIRST, SECOND = '{"city": "O}s\\"lo", "at": {"day": [1]}}', "{}"
WRITTEN = {
    "deepseekv3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>sky\n```json\n"
        f"{FIRST}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n"
        f"{SECOND}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseekv31": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>sky<｜tool▁sep｜>{FIRST}<｜tool▁call▁end｜>"
        f"<｜tool▁call▁begin｜>now<｜tool▁sep｜>{SECOND}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "llama3": (
        f'{{"name": "sky", "parameters": {FIRST}}}\n{{"name": "now", "parameters": {SECOND}}}'
    ),
    "hermes": (
        f'<tool_call>\n{{"name": "sky", "arguments": {FIRST}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "now", "arguments": {SECOND}}}\n</tool_call>'
    ),
}
CALLS = [("call", "sky"), ("arguments", FIRST), ("call", "now"), ("arguments", SECOND)]


def parse(pieces, tools=None, may_think=True, thinking=False):
    parser, merged = OutputParser(TOOL_FORMATS.get(tools), may_think, thinking), []
    for index, piece in enumerate(pieces):
        for kind, text in parser.add(piece, last=index == len(pieces) - 1):
            if merged and merged[-1][0] == kind != "call":
                text = merged.pop()[1] + text
            merged.append((kind, text))
    return merged


@pytest.mark.parametrize("name", WRITTEN)
def test_calls_are_read_and_written(name):
    output = f"<think>\nHm.\n</think>\n\nLet me see.\n{WRITTEN[name]}"
    assert parse(output, name) == [("reasoning", "Hm."), ("text", "Let me see."), *CALLS]
    assert TOOL_FORMATS[name].write([("sky", FIRST), ("now", SECOND)]) == WRITTEN[name]


@pytest.mark.parametrize(
    ("output", "thinking", "wanted"),
    [
        ("a</think>b", True, [("reasoning", "a"), ("text", "b")]),
        ("<think>a</think>b", True, [("reasoning", "a"), ("text", "b")]),
        ("cut short </thi", True, [("reasoning", "cut short </thi")]),
        (" a <think>b</think>", False, [("text", " a <think>b</think>")]),
        ("<thi", False, [("text", "<thi")]),
    ],
)
def test_reasoning(output, thinking, wanted):
    assert parse(output, thinking=thinking) == wanted


def test_json_that_is_no_call_stays_text():
    output = '{"name": "Ada", "age": 36} '
    assert parse(output, "llama3") == [("text", output)]


def test_output_cut_short_inside_a_call():
    assert parse(WRITTEN["hermes"][:20], "hermes") == [("text", WRITTEN["hermes"][:20])]
    assert parse(WRITTEN["hermes"][:48], "hermes") == [CALLS[0], ("arguments", '{"city"')]


@settings(derandomize=True, max_examples=600, deadline=None)
@given(st.sampled_from(list(WRITTEN)), st.booleans(), st.data())
def test_any_cut_of_any_output_gives_the_same_parts(name, thinking, data):
    scraps = st.integers(0, len(WRITTEN[name])).map(lambda size: WRITTEN[name][:size])
    words = st.sampled_from(
        ["<think>", "</think>", "a", " ", "\n" * 9, '"', "{", "}", WRITTEN[name]]
    )
    output = "".join(data.draw(st.lists(words | scraps, min_size=1, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    pieces = [output[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = parse([output], name, thinking=thinking)
    assert parse(pieces, name, thinking=thinking) == whole
    assert parse(output, name, thinking=thinking) == whole


def test_the_format_follows_the_template():
    templates = {**WRITTEN, "llama3": "<|start_header_id|>"}
    assert [detect_tool_format(text) for text in templates.values()] == list(templates)

"""All that the model writes reaches the caller, in each family's own spelling."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.server.chat.conversation import Tool, ToolChoice
from finback.server.chat.formats.deepseek import BEGIN, CALLS_BEGIN, CALLS_END, END, SEPARATOR
from finback.server.chat.formats.tagged import TaggedSyntax
from finback.server.chat.harmony.channels import ChannelSplitter
from finback.server.chat.parser import HELD_ARGUMENTS, OutputParser, ParserOptions
from finback.server.chat.reasoning import MISTRAL_THINK, THINK, TagSplitter
from finback.server.chat.strict import obeys_schema
from tests.server.chat.families import SYNTAXES, write

FIRST = '{"city": "O}s\\"lo", "at": {"day": [1]}}'
LONG = json.dumps({"text": "la\n" * HELD_ARGUMENTS})
WRITTEN = {
    "deepseekv3": (
        f"{CALLS_BEGIN}{BEGIN}function{SEPARATOR}sky\n```json\n{FIRST}\n```{END}\n"
        f"{BEGIN}function{SEPARATOR}now\n```json\n{{}}\n```{END}{CALLS_END}"
    ),
    "deepseekv31": (
        f"{CALLS_BEGIN}{BEGIN}sky{SEPARATOR}{FIRST}{END}{BEGIN}now{SEPARATOR}{{}}{END}{CALLS_END}"
    ),
    "deepseekv32": (
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="sky">\n'
        '<｜DSML｜parameter name="city" string="true">O}s"lo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="at" string="false">{"day": [1]}</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls>"
    ),
    "deepseekv4": (
        '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="sky">\n'
        '<｜DSML｜parameter name="city" string="true">O}s"lo</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="at" string="false">{"day": [1]}</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n'
        "</｜DSML｜tool_calls>"
    ),
    "deepseekv41": (
        '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="sky">\n'
        '<｜DSML｜ parameter name="city" string="true">O}s"lo</｜DSML｜ parameter>\n'
        '<｜DSML｜ parameter name="at" string="false">{"day": [1]}</｜DSML｜ parameter>\n'
        '</｜DSML｜ invoke>\n<｜DSML｜ invoke name="now">\n\n</｜DSML｜ invoke>\n'
        "</｜DSML｜ calls>"
    ),
    "llama3": f'{{"name": "sky", "parameters": {FIRST}}}\n{{"name": "now", "parameters": {{}}}}',
    "hermes": (
        f'<tool_call>\n{{"name": "sky", "arguments": {FIRST}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "qwen3_coder": (
        '<tool_call>\n<function=sky>\n<parameter=city>\nO}s"lo\n</parameter>\n'
        '<parameter=at>\n{"day": [1]}\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "glm": (
        '<tool_call>sky<arg_key>city</arg_key><arg_value>O}s"lo</arg_value><arg_key>at</arg_key>'
        '<arg_value>{"day": [1]}</arg_value></tool_call><tool_call>now</tool_call>'
    ),
    "glm in lines": (
        '<tool_call>sky\n<arg_key>city</arg_key>\n<arg_value>O}s"lo</arg_value>\n'
        '<arg_key>at</arg_key>\n<arg_value>{"day": [1]}</arg_value>\n</tool_call>\n'
        "<tool_call>now\n</tool_call>"
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.sky:0"
        f"<|tool_call_argument_begin|>{FIRST}<|tool_call_end|><|tool_call_begin|>functions.now:0"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "mistral": f"[TOOL_CALLS]sky[ARGS]{FIRST}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral list": (
        f'[TOOL_CALLS][{{"name": "sky", "arguments": {FIRST}}}, '
        '{"name": "now", "arguments": {}}]'
    ),
    "gpt-oss": (
        f"<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{FIRST}<|call|>"
        "<|start|>assistant"
        "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>"
    ),
}
TAGGED = [name for name in WRITTEN if isinstance(SYNTAXES[name], TaggedSyntax)]
COLOUR = {"properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
TOOLS = [
    Tool("sky", {"properties": {"text": {"type": "string"}}}, False, {}),
    Tool("now", None, False, {}),
    Tool("paint", COLOUR, True, {}),
]
every_format = pytest.mark.parametrize("name", WRITTEN)
every_json_format = pytest.mark.parametrize("name", [n for n in WRITTEN if n not in TAGGED])
every_tagged_format = pytest.mark.parametrize("name", TAGGED)


def splitter(name, start, choice):
    if name == "gpt-oss":
        return ChannelSplitter(start)
    tags = MISTRAL_THINK if name == "mistral" else THINK
    return TagSplitter(tags, start, SYNTAXES[name].end_of_reasoning(choice))


def parse(pieces, name="hermes", start="answer", cut=False, parallel=True, tools=TOOLS, **options):
    """Blocks as ("reasoning" or "text", text), (name, arguments) or (name, arguments, "cut")."""
    choice = ToolChoice(tools, parallel=parallel)
    parser = OutputParser(
        splitter(name, start, choice), SYNTAXES[name], choice, ParserOptions(**options)
    )
    streamed = {}
    for piece in pieces:
        parser.add(piece)
    parser.add("", last=True)
    parser.end(cut)
    for block, text, opens in parser.take_deltas():
        assert opens == (block.index not in streamed)
        streamed[block.index] = streamed.get(block.index, "") + text
    assert list(streamed.values()) == [block.text for block in parser.blocks]
    return [
        (
            block.name or block.kind,
            block.text,
            *(["cut"] if block.name and not block.complete else []),
        )
        for block in parser.blocks
    ]


def thought(name, reasoning, text):
    """All that comes before the calls."""
    if name == "gpt-oss":
        then = "<|end|><|start|>assistant"
        preamble = f"<|channel|>commentary<|message|>{text}{then}"
        return f"<|channel|>analysis<|message|>{reasoning}{then}{preamble}"
    if name == "mistral":
        return f"[THINK]{reasoning}[/THINK]{text}"
    return f"<think>\n{reasoning}\n</think>\n\n{text}\n"


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def invoked(arguments):
    return f'<｜DSML｜invoke name="sky">\n{arguments}</｜DSML｜invoke>'


@every_format
def test_calls_are_read_and_written(name):
    output = thought(name, "Hm.", "Let me see.") + WRITTEN[name] + "\n" * (name != "gpt-oss")
    wanted = [("reasoning", "Hm."), ("text", "Let me see."), ("sky", FIRST), ("now", "{}")]
    assert parse(output, name, "optional") == wanted
    assert write(name, ("sky", FIRST), ("now", "{}")) == WRITTEN[name]


@pytest.mark.parametrize(
    ("output", "start", "wanted"),
    [
        ("a</think>b", "opened", [("reasoning", "a"), ("text", "b")]),
        ("<think>a</think> b", "opened", [("reasoning", "a"), ("text", "b")]),
        ("</think>\n\n    b", "opened", [("text", "    b")]),
        (" far</think>b", "continued", [("reasoning", " far"), ("text", "b")]),
        ("cut short </thi", "opened", [("reasoning", "cut short </thi")]),
        (" a <think>b</think>", "optional", [("text", " a <think>b</think>")]),
        ("<thi", "optional", [("text", "<thi")]),
        ("<think>a</think>", "answer", [("text", "<think>a</think>")]),
        (f"{WRITTEN['hermes']}</think>", "opened", [("reasoning", WRITTEN["hermes"])]),
    ],
)
def test_reasoning(output, start, wanted):
    assert parse(output, start=start) == wanted


@pytest.mark.parametrize(
    ("name", "output", "arguments"),
    [
        ("hermes", tagged('{"arguments": {"a": 1}, "name": "sky"}'), '{"a": 1}'),
        ("hermes", tagged('{"name": "sky"}'), "{}"),
        ("hermes", tagged('{"name": "sky", "arguments": null}'), "{}"),
        ("hermes", tagged('{"name": "sky", "arguments": "{\\"a\\": 1}"}'), '{"a": 1}'),
        ("hermes", tagged('{"name": "sky", "arguments": {"a": 1}'), '{"a": 1}'),
        (
            "hermes",
            '<tool_call>{"name":"sky","arguments":{"a":"</tool_call>"}}',
            '{"a":"</tool_call>"}',
        ),
        ("llama3", '<|python_tag|>{"type": "function", "parameters": {}, "name": "sky"};', "{}"),
        ("llama3", '{"name": "sky", "parameters": "{\\"a\\": 1}"}', '{"a": 1}'),
        ("llama3", '{"name": "sky"}', "{}"),
        ("deepseekv3", f"{BEGIN}function{SEPARATOR}sky\n```json\n```{END}", "{}"),
        ("deepseekv3", write("deepseekv3", ("sky", '"{\\"a\\": 1}"')), '{"a": 1}'),
        ("deepseekv31", f"{CALLS_BEGIN}{BEGIN}sky{SEPARATOR}{END}{CALLS_END}", "{}"),
        ("deepseekv31", write("deepseekv31", ("sky", '"{}"')), "{}"),
        ("deepseekv32", invoked(""), "{}"),
        ("deepseekv32", invoked('{"a": 1}\n'), '{"a": 1}'),
        ("kimi_k2", "<|tool_call_begin|> sky:12 <|tool_call_end|>", "{}"),
        ("kimi_k2", write("kimi_k2", ("sky", '"{\\"a\\": 1}"')), '{"a": 1}'),
        ("mistral", "[TOOL_CALLS]sky[ARGS]", "{}"),
        ("mistral", '[TOOL_CALLS]sky{"a": 1}', '{"a": 1}'),
        ("mistral", '[TOOL_CALLS]sky[CALL_ID]aB3dE6gH9[ARGS]{"a": 1}', '{"a": 1}'),
        ("mistral", '[TOOL_CALLS] [{"arguments": {}, "name": "sky", "id": "aB3dE6gH9"}]', "{}"),
        ("gpt-oss", " to=functions.sky<|channel|>commentary json<|message|>", "{}"),
        ("gpt-oss", '<|channel|>analysis to=sky code<|message|>{"a": 1}', '{"a": 1}'),
        ("qwen3_coder", "<function=sky><parameter=a>1</parameter></function>", '{"a": 1}'),
        (
            "qwen3_coder",
            "<function=sky>\n<parameter=a>\n1\n<parameter=b>\n\n</function>\n</tool_call>",
            '{"a": 1, "b": ""}',
        ),
    ],
)
def test_arguments_may_be_first_absent_or_a_string(name, output, arguments):
    assert parse(output, name) == [("sky", arguments)]


@every_format
def test_text_before_between_and_after_calls_is_kept(name):
    one = write(name, ("now", "{}"))
    texts = [("text", "A"), ("now", "{}"), ("text", "\nB"), ("now", "{}"), ("text", " C")]
    assert parse(f"A\n{one}\nB {one} C", name) == texts


@every_json_format
@pytest.mark.parametrize(
    "arguments", ['{"a": }', '{"a": "b\nc"}', "[1]", '"text"', "{'a': 1}", "{{"]
)
def test_a_broken_call_is_text_and_the_next_one_is_still_read(name, arguments):
    broken = write(name, ("sky", arguments))
    output = f"{broken}\n{write(name, ('now', '{}'))}"
    assert parse(output, name, streamed=True) == [("text", broken), ("now", "{}")]


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("llama3", '{"name": "Ada", "age": 36} '),
        ("llama3", '{"name": "unknown", "parameters": {}}'),
        ("hermes", tagged('{"name": "sky", "colour": "red"}')),
        ("deepseekv32", invoked("Oslo")),
        ("deepseekv32", invoked('{"a": 1} and more')),
        ("deepseekv32", invoked('<｜DSML｜parameter name="a" string="true">1')),
        ("glm", "<tool_call>sky<arg_key>a</arg_key>1</tool_call>"),
        ("glm", "<tool_call>sky<arg_key>a</arg_key><arg_value>1</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=sky>\nOslo\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=sky>\n<parameter=a>\n1\n</parameter>\n"),
        ("mistral", '[TOOL_CALLS][{"name": "sky", "colour": "red"}]'),
        ("gpt-oss", "Set it to=3 or to=functions.sky {}"),
        ("hermes", "Write `<tool_call>` first."),
        ("hermes", '<tool_call>\n{"name": "sky", "arguments": {"city"'),
    ],
)
def test_what_is_no_call_is_text(name, output):
    assert parse(output, name) == [("text", output)]


@every_format
@pytest.mark.parametrize(
    "fence", ["```\n{}\n```", "So: ```xml\n{}```\nYes.", "~~~~\n~~~\n{}\n~~~~"]
)
def test_a_call_in_a_code_fence_is_text(name, fence):
    shown = fence.format(write(name, ("sky", FIRST)))
    output = f"{shown}\n{write(name, ('now', '{}'))}"
    assert parse(output, name) == [("text", shown), ("now", "{}")]


@every_format
def test_a_cut_call_is_never_complete(name):
    output = write(name, ("sky", FIRST)).partition("lo")[0]
    assert parse(output, name, cut=True) == [("sky", FIRST.partition("lo")[0], "cut")]
    assert parse(output, name, cut=True, cut_calls=False) == [("text", output)]
    nameless = output.partition("sky")[0]
    assert parse(nameless, name, cut=True) == [("text", nameless)]


@every_format
def test_a_second_call_is_text_when_only_one_is_wanted(name):
    one = write(name, ("now", "{}"))
    assert parse(f"{one}\n{one}", name, parallel=False) == [("now", "{}"), ("text", f"\n{one}")]


@every_format
def test_long_arguments_are_streamed(name):
    choice = ToolChoice(TOOLS)
    parser = OutputParser(
        splitter(name, "optional", choice), SYNTAXES[name], choice, ParserOptions(True)
    )
    written = write(name, ("sky", LONG))
    parser.add(written[: written.rindex("la") + 1])
    assert [delta.text for delta in parser.take_deltas()] == [LONG[: LONG.rindex("a")]]


@every_json_format
def test_streamed_arguments_are_withdrawn_if_they_break(name):
    broken = write(name, ("sky", LONG[:-1] + ",}"))
    assert parse(broken, name) == [("text", broken)]
    assert parse(broken, name, streamed=True) == [
        ("sky", LONG[:-1] + ",}", "cut"),
        ("text", broken),
    ]


@every_format
def test_a_strict_call_that_breaks_its_schema_is_text(name):
    good = write(name, ("paint", '{"colour": "red"}'))
    bad = write(name, ("paint", LONG))
    assert parse(good, name, strict_enforced=False) == [("paint", '{"colour": "red"}')]
    assert parse(bad, name, streamed=True, strict_enforced=False) == [("text", bad)]


@every_tagged_format
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "1", "1"),
        ({"type": "string"}, ' \n"a" \\n\n', ' \n"a" \\n\n'),
        ({"type": "integer"}, " 1", 1),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "2"]', [1, "2"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1", 1),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "null"}, "null", "null"),
        ({"$ref": "#/$defs/code"}, "90210", "90210"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "90210", "90210"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"$ref": "#/$defs/absent", "type": {}, "anyOf": 3}, "1", 1),
        ({}, '"a"', '"a"'),
        (True, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_tagged_argument_has_its_schemas_type(name, schema, written, value):
    defined = {"code": {"type": "string"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}}
    tools = [Tool("sky", {"properties": {"a": schema}, "$defs": defined}, False, {})]
    undeclared = write(name, ("sky", json.dumps({"a": written}))).replace(' string="true"', "")
    assert parse(undeclared, name, tools=tools) == [("sky", json.dumps({"a": value}))]


@pytest.mark.parametrize(
    ("is_string", "written", "value"),
    [("true", "1", "1"), ("false", "1", 1), ("false", '"a"', "a"), ("false", "many", "many")],
)
@pytest.mark.parametrize("key", ["text", "unknown"])
def test_a_dsml_argument_has_the_type_that_its_tag_declares(key, is_string, written, value):
    argument = f'<｜DSML｜parameter name="{key}" string="{is_string}">{written}</｜DSML｜parameter>'
    assert parse(invoked(argument), "deepseekv32") == [("sky", json.dumps({key: value}))]


@every_tagged_format
def test_a_tagged_string_may_spell_closing_tags(name):
    text = "<b></parameter>\n</b>\n</function></arg_value>.</tool_call></｜DSML｜parameter>."
    arguments = json.dumps({"text": text}, ensure_ascii=False)
    assert parse(write(name, ("sky", arguments)), name) == [("sky", arguments)]


def test_kimis_calls_end_its_reasoning():
    output = "<think>Hm." + write("kimi_k2", ("now", "{}"))
    assert parse(output, "kimi_k2", "optional") == [("reasoning", "Hm."), ("now", "{}")]
    assert parse(output, "kimi_k2", "optional", tools=[]) == [("reasoning", output[7:])]


def test_absent_arguments_at_a_cut_make_no_call():
    output = "[TOOL_CALLS]sky[ARGS]"
    assert parse(output, "mistral", cut=True) == [("text", output)]


def test_a_hostile_schema_neither_fetches_nor_spins():
    arguments = {"a": "a" * 5000 + "!"}
    links = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(60)}
    exponential = {"$ref": "#/$defs/d0", "$defs": links | {"d60": {"type": "null"}}}
    draft = "http://json-schema.org/draft-07/schema#"
    backtracking = {"properties": {"a": {"$schema": draft, "pattern": "^(a+)+$"}}}
    assert obeys_schema(arguments, exponential) is None
    assert obeys_schema(arguments, backtracking) is False
    assert obeys_schema(arguments, {"patternProperties": {"(a+)+$": {}}}) is None
    assert obeys_schema(arguments, {"$ref": "file:///no/such/schema.json"}) is None


@st.composite
def outputs(draw, name):
    """Whole calls, scraps of calls and of other markup, and words made of letters Q, X and Z."""
    word = st.text("QXZ", min_size=1, max_size=3)
    arguments = st.builds(
        lambda key, size: json.dumps({key: "Z" * size}), word, st.sampled_from([1, 9])
    )
    call = st.builds(lambda text: write(name, ("sky", text)), arguments)
    scrap = st.builds(
        lambda text, a, b: text[a:][:b], call, st.sampled_from([0, 0, 9, 30]), st.integers(0, 120)
    )
    marks = [" ", "\n", "\n" * 19, '"', "\\", "{", "}", "```", "```x\n", "~~~", ", "]
    marks += [*SYNTAXES[name].tags, *filter(None, thought(name, "|||", "|||").split("|||"))]
    marks += ["<|channel|>final<|message|>"] if name == "gpt-oss" else ["<think>", "</think>"]
    output = "".join(draw(st.lists(word | call | scrap | st.sampled_from(marks), max_size=9)))
    cuts = sorted(draw(st.lists(st.integers(0, len(output)))))
    return output, [output[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@every_format
@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(["optional", "opened", "continued"]), st.booleans(), st.booleans(), st.data()
)
def test_nothing_is_lost_wherever_the_text_is_cut(name, start, cut, parallel, data):
    output, pieces = data.draw(outputs(name))
    how = {"start": start, "cut": cut, "parallel": parallel}
    blocks = parse([output], name, **how)
    streamed = parse(pieces, name, streamed=True, **how)
    assert parse(output, name, streamed=True, **how) == streamed
    withdrawn = any(flag and len(text) > HELD_ARGUMENTS for _, text, *flag in streamed[:-1])
    assert withdrawn or streamed == blocks

    def words(text):
        return re.sub("[^QXZ]", "", text)

    assert words("".join(kind + text for kind, text, *_ in blocks)) == words(output)
    for kind, text, *flag in blocks:
        if kind == "sky":
            assert cut if flag else isinstance(json.loads(text), dict)
    if all(kind == "text" for kind, *_ in blocks) and start == "optional":
        unread = "".join(text for _, text in blocks)
        assert unread == output or re.search(r"<think>|\[THINK]|<\|(?!tool|con|mes)", output)

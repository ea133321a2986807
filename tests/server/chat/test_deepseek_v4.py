"""The prompts of DeepSeek-V4 and V4.1, against DeepSeek's own `deepseek-recipe`."""

import json

import deepseek_recipe as recipe
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from finback.server.api.anthropic.request import CountRequest
from finback.server.api.responses.request import ResponsesRequest
from finback.server.api.responses.store import Store
from finback.server.chat.formats import TOOL_FORMATS
from tests.server.chat.families import FAMILIES
from tests.server.chat.templates import PLAIN
from tests.server.chat.test_parser import WRITTEN, parse
from tests.server.chat.test_prompts import TOOL, Model, calling, result, said

ENCODINGS = {"deepseekv4": recipe.DeepseekV4Encoding, "deepseekv41": recipe.DeepseekV41Encoding}
QUESTION = said("user", "Rain?")
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Pair(Model):
    """finback's encoding and DeepSeek's, on one vocabulary."""

    def __init__(self, folder, name):
        super().__init__(folder, FAMILIES[name])
        self.name = name
        self._special = recipe.SpecialTokens(bos="<s>", eos="</s>")
        tokenizer = recipe.Tokenizer.from_file(str(folder / "tokenizer.json"))
        encoding = ENCODINGS[name]().with_special_tokens(self._special)
        self._encoding = encoding.with_tokenizer(tokenizer)

    def check(self, ours, body, kind=recipe.ChatCompletionRequest):
        """`ours` is the prompt that finback rendered for the body."""
        options = recipe.ConversionOptions().with_special_tokens(self._special)
        theirs = kind(body | {"model": "DeepSeek-V4-Pro"}).convert(options).conversation
        tokens = self.format.encode(ours.text, owner="").tokens
        assert self.tokenizer.decode(tokens) == self._encoding.render_conversation(theirs).prompt
        assert tokens == self._encoding.encode(theirs)


@pytest.fixture(scope="module", params=ENCODINGS)
def model(request, tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("words"), request.param)


# `<|fim|>` stands for the added tokens that the template never writes.
words = st.sampled_from(["a", " b\n", 'é"\\', "1e-07", "<｜User｜>", "<｜System｜>", "<|fim|>"])
texts = words | st.just("")
parts = st.lists(words.map(lambda text: {"type": "text", "text": text}), min_size=1, max_size=3)
floats = st.sampled_from([1.0, -1.5e-5, 1e-5, 2.5e-7, 1e-12, 1e16, 1e-4])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | floats | texts | st.just("｜DSML｜</think>"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
objects = st.dictionaries(words, values, max_size=3)
arguments = objects.map(json.dumps) | st.sampled_from(["", "[1]", '{"a": '])
schemas = objects.map(lambda default: {"type": "object", "default": default})
functions = st.fixed_dictionaries(
    {}, optional={"parameters": schemas, "description": texts, "strict": st.just(False)}
)
formats = schemas.map(
    lambda schema: {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
)
switches = st.sampled_from([{"type": "enabled"}, {"type": "disabled"}])


@st.composite
def requests(draw):
    messages = []
    roles = st.sampled_from(["system", "user", "assistant", "calls"])
    for role in draw(st.lists(roles, min_size=1, max_size=6)):
        message = said("assistant" if role == "calls" else role, draw(texts | parts))
        messages.append(message)
        if message["role"] == "assistant":
            message["reasoning_content"] = draw(texts)
        if role == "calls":
            ids = [f"{len(messages)}.{number}" for number in range(draw(st.integers(1, 3)))]
            message["tool_calls"] = [
                {
                    "id": i,
                    "type": "function",
                    "function": {"name": "f", "arguments": draw(arguments)},
                }
                for i in ids
            ]
            messages += [result(i, draw(texts | parts)) for i in draw(st.permutations(ids))]
    assume(any(each["role"] != "system" or each["content"] for each in messages))
    tools = [
        {"type": "function", "function": function | {"name": f"f{number}"}}
        for number, function in enumerate(draw(st.lists(functions, max_size=2)))
    ]
    fields = {
        "reasoning_effort": st.sampled_from(EFFORTS),
        "thinking": switches,
        "response_format": formats,
        "tool_choice": st.sampled_from(["auto", "none"]),
    }
    return {"messages": messages, "tools": tools} | draw(st.fixed_dictionaries({}, optional=fields))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(requests())
def test_a_chat_has_deepseeks_bytes_and_ids(model, body):
    model.check(model.render(**body), body)


@pytest.mark.parametrize("effort", [None, *EFFORTS])
def test_each_effort_has_its_passage(model, effort):
    body = {"messages": [said("system", "Give JSON."), QUESTION], "reasoning_effort": effort}
    body |= {"tools": [TOOL], "response_format": {"type": "json_object"}}
    prompt = model.render(**body)
    model.check(prompt, body)
    assert prompt.start == ("answer" if effort == "none" else "opened")


@pytest.mark.parametrize(
    ("prefill", "effort", "start"),
    [
        ({"content": "So"}, "none", "answer"),
        ({"content": "So"}, "low", "answer"),
        ({"content": [{"type": "text", "text": "So"}] * 2}, "low", "answer"),
        ({"content": "So", "reasoning_content": "Hm."}, "low", "answer"),
        ({"reasoning_content": "Hm"}, "low", "continued"),
        ({}, "low", "opened"),
        ({}, "none", "answer"),
    ],
)
def test_a_prefill_is_deepseeks_prefix(model, prefill, effort, start):
    messages = [QUESTION, said("assistant", "", prefix=True) | prefill]
    body = {"messages": messages, "reasoning_effort": effort}
    prompt = model.render(**body, continue_final_message=True)
    model.check(prompt, body)
    assert prompt.start == start


@pytest.mark.parametrize("thinking", [False, True])
def test_a_prefill_may_open_its_own_reasoning(model, thinking):
    messages = [QUESTION, said("assistant", "<think>So")]
    prompt = model.render(messages, continue_final_message=True, thinking=thinking)
    assert prompt.text.endswith("<｜Assistant｜><think>So") and prompt.start == "continued"


def test_messages_and_responses_get_deepseeks_prompt(model):
    schema = {"type": "json_schema", "name": "n", "schema": {"type": "object"}}
    two = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    body = {"system": two, "messages": [said("user", two)], "max_tokens": 9}
    body["output_config"] = {"effort": "max"}
    ours = CountRequest.model_validate(body).conversation()
    model.check(model.format.render(ours), body, recipe.MessagesRequest)

    two = [part | {"type": "input_text"} for part in two]
    body = {"instructions": "Be brief.", "input": [said("user", two)], "text": {"format": schema}}
    ours = ResponsesRequest.model_validate(body).conversation(Store(0), [])
    model.check(model.format.render(ours), body, recipe.ResponsesRequest)


def test_what_deepseek_refuses_or_drops_reaches_the_model(model):
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"minLength": 3}}}
    strict = {"type": "function", "function": {"name": "go", "parameters": schema, "strict": True}}
    messages = [said("developer", "Be brief."), QUESTION, calling("1", "2"), result("2")]
    prompt = model.text(messages, tools=[TOOL, strict], tool_choice="required")
    assert "Be brief.\n\n## Tools" in prompt and json.dumps(schema) in prompt
    results = "<tool_result>[no result]</tool_result>\n\n<tool_result>wet</tool_result>"
    assert prompt.endswith(f"<｜User｜>{results}<｜Assistant｜><think>")


def test_v41_takes_an_effort_as_a_number(tmp_path):
    model = Model(tmp_path, FAMILIES["deepseekv41"])
    prompt = model.text([QUESTION], chat_template_kwargs={"reasoning_effort": 30})
    assert prompt.startswith("<s><｜System｜>Reasoning Effort: 30 (range")


def test_the_model_type_chooses_the_encoding_and_so_does_the_flag(model, tmp_path):
    assert model.format.syntax is TOOL_FORMATS[model.name]
    flagged = Model(tmp_path, PLAIN, chat_template=model.name.replace("kv", "k-v"))
    body = {"messages": [QUESTION], "tools": [TOOL], "response_format": {"type": "json_object"}}
    assert flagged.tokens(**body) == model.tokens(**body)


@pytest.mark.parametrize("name", ["deepseekv32", *ENCODINGS])
def test_each_version_reads_the_others_calls(name):
    for other in ("deepseekv32", *ENCODINGS):
        assert parse(WRITTEN[other], name) == parse(WRITTEN[name], name)

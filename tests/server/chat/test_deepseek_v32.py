"""DeepSeek-V3.2's prompts, which finback writes with a template of its own."""

import json
from hashlib import sha256

import pytest

from finback.server.chat.formats import TOOL_FORMATS
from tests.server.chat.families import FAMILIES, write
from tests.server.chat.templates import PLAIN
from tests.server.chat.test_prompts import CALL, TOOL, Model, calling, result, said

USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
QUESTION = said("user", "Rain?")
SKY = ("sky", '{"city": "Å"}')


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("words"), FAMILIES["deepseekv32"])


def test_the_checkpoints_own_template_wins_unless_the_flag_names_ours(tmp_path):
    assert Model(tmp_path, PLAIN).format.syntax is TOOL_FORMATS["hermes"]
    flagged = Model(tmp_path, PLAIN, chat_template="deepseek-v32")
    assert flagged.format.syntax is TOOL_FORMATS["deepseekv32"]


@pytest.mark.parametrize(
    ("fields", "tag", "start"),
    [
        ({}, "</think>", "answer"),
        ({"reasoning_effort": "none"}, "</think>", "answer"),
        ({"chat_template_kwargs": {"thinking": True}}, "<think>", "opened"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "<think>", "opened"),
    ],
)
def test_it_thinks_only_if_asked(model, fields, tag, start):
    assert model.text([QUESTION], **fields) == f"<s>{USER}Rain?{ASSISTANT}{tag}"
    assert model.render([QUESTION], **fields).start == start


def test_the_fixed_passages_are_deepseeks(model):
    """The digest is of what DeepSeek's encoder writes after the system text."""
    system = said("system", "Be brief.", response_format={"type": "object"})
    prompt = model.text([system, QUESTION], tools=[TOOL, TOOL])
    passages = prompt.removeprefix("<s>Be brief.").partition(USER)[0]
    assert sha256(passages.encode()).hexdigest()[:16] == "1c430db1c214dd4a"


def test_reasoning_is_kept_since_the_users_last_message(model):
    earlier = said("assistant", "No.", reasoning="Gone.")
    calls = calling("1", "2", content="Wait.") | {"reasoning": "Hm."}
    messages = [QUESTION, earlier, QUESTION, calls, result("1"), result("2", "dry")]
    thinking = (
        f"<s>{USER}Rain?{ASSISTANT}</think>No.</s>"
        f"{USER}Rain?{ASSISTANT}<think>Hm.</think>Wait.{write('deepseekv32', SKY, SKY)}</s>"
        "\n\n<function_results>\n<result>wet</result>\n<result>dry</result>\n</function_results>"
        "\n\n<think>"
    )
    assert model.text(messages, thinking=True) == thinking
    plain = thinking.replace("<think>Hm.", "").replace("<think>", "</think>")
    assert model.text(messages) == plain
    assert model.text([*messages, QUESTION]) == f"{plain}{USER}Rain?{ASSISTANT}</think>"


@pytest.mark.parametrize("arguments", [{}, {"a": "1", "b": 1, "c": [None, "é"], "d": '"\n'}])
def test_past_calls_are_written_as_the_model_writes_them(model, arguments):
    call = CALL | {"function": {"name": "sky", "arguments": arguments}}
    prompt = model.text([QUESTION, said("assistant", None, tool_calls=[call]), result("1")])
    written = write("deepseekv32", ("sky", json.dumps(arguments, ensure_ascii=False)))
    assert f"</think>{written}</s>" in prompt


def test_system_and_developer_messages_are_joined_before_the_tools(model):
    messages = [said("system", "a"), said("developer", "b"), QUESTION, said("system", "c")]
    prompt = model.text(messages, tools=[TOOL])
    assert prompt.startswith("<s>a\n\nb\n\nc\n\n## Tools")
    assert prompt.endswith(f"</functions>\n{USER}Rain?{ASSISTANT}</think>")


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("prefill", "ending", "start"),
    [
        ({"content": "<think>So far"}, "<think>So far", "continued"),
        ({"reasoning": "So far"}, "<think>So far", "continued"),
        ({"reasoning": "Hm.", "content": "So"}, "<think>Hm.</think>So", "answer"),
    ],
)
def test_a_prefill_may_reason_in_either_mode(model, thinking, prefill, ending, start):
    messages = [QUESTION, {"role": "assistant"} | prefill]
    asked = {"continue_final_message": True, "thinking": thinking}
    assert model.text(messages, **asked) == f"<s>{USER}Rain?{ASSISTANT}{ending}"
    assert model.render(messages, **asked).start == start

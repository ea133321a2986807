"""Valid bodies with values swapped for hostile ones: each gets an answer or a 4xx, never a 5xx."""

import copy
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.servers import EXACT, serve

pytestmark = pytest.mark.xdist_group("fuzz")
TEXT = {"type": "text", "text": "t5"}
SAMPLING = {
    "min_tokens": 1, "n": 2, "seed": 1, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1,
    "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "cache_salt": "a",
    "logit_bias": {"5": 1}, "stop": ["t9"], "stop_token_ids": [4], "ignore_eos": False,
}  # fmt: skip
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}
ANTHROPIC = {
    "system": [TEXT], "tools": [{"name": "f", "input_schema": {}}], "thinking": {"type": "enabled"},
    "messages": [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [RESULT]}],
}  # fmt: skip
TURNS = [{"role": "user", "content": [TEXT]}, {"role": "assistant", "tool_calls": [CALL]}]
BODIES = {
    "/v1/completions": SAMPLING | {
        "prompt": [[5, 6], [7]], "max_tokens": 3, "echo": True, "logprobs": 2, "stream": True,
        "stream_options": {"include_usage": True},
    },
    "/v1/chat/completions": SAMPLING | {
        "messages": TURNS, "tools": [{"type": "function", "function": FUNCTION}], "stream": False,
        "max_tokens": 3, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": 1},
        "continue_final_message": True, "reasoning_effort": "low", "tool_choice": "auto",
    },
    "/generate": {
        "input_ids": [[5, 6, 7]], "sampling_params": [SAMPLING | {"max_new_tokens": 3}],
        "return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1, "stream": True,
        "rid": ["a"],
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "t5"},
        ],
        "instructions": "t5", "tools": [{"type": "function"} | FUNCTION], "max_output_tokens": 3,
        "temperature": 1, "stream": True, "tool_choice": "auto", "previous_response_id": None,
    },
    "/v1/messages": ANTHROPIC | {"max_tokens": 3, "stop_sequences": ["t9"], "stream": True},
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": {"prompt": "t5", "messages": [{"role": "user", "content": "t5"}]},
    "/detokenize": {"tokens": [5], "skip_special_tokens": False},
}  # fmt: skip
HOSTILE = st.sampled_from([
    None, True, False, 0, -1, 1, 300, 301, 2**31, 2**64, -(2**63), 10**400, 1e-320, 1e39, 0.5,
    float("nan"), float("inf"), "", "\0", "\ud800", "🌍", "5", "t5 " * 300, [], [[]], [None],
    [""], {}, {"": None}, json.loads("[" * 150 + "]" * 150),
])  # fmt: skip


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.role + ' ' + m.content }} {% endfor %}<think>")
    flags = ("--chat-template", template, "--context-length", 128)
    with serve("--model-path", checkpoint("llama-3"), *EXACT, *flags) as running:
        yield running


@pytest.mark.parametrize("route", BODIES)
def test_the_bodies_are_valid(server, route):
    assert server.post(route, json=BODIES[route]).status_code == 200


@settings(derandomize=True, deadline=None, max_examples=1500)
@given(st.sampled_from(list(BODIES)), st.data())
def test_no_body_gives_a_server_error(server, route, data):
    body = copy.deepcopy(BODIES[route])
    chosen = data.draw(st.lists(st.sampled_from(list(places(body))), min_size=1, max_size=2))
    for holder, key in chosen:
        holder[key] = data.draw(HOSTILE)
    try:
        reply = server.post(route, content=json.dumps(body))
    except httpx.RemoteProtocolError:
        pytest.fail("the stream broke off")
    assert reply.status_code in (200, 400, 404) and "server_error" not in reply.text
    assert reply.status_code == 200 or reply.json()["error"]["message"]

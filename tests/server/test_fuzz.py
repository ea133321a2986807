"""Valid bodies with values swapped for hostile ones: each gets an answer or a 4xx, never a 5xx.

A stream runs beside them and must keep its tokens. FINBACK_FUZZ_MINUTES makes it a long run.
"""

import copy
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from finback.server.api import chat, completions, info, sglang
from finback.server.api.anthropic import request as anthropic
from finback.server.api.responses import request as responses
from finback.server.http.app import AbortRequest
from tests.checkpoints import byte_tokenizer
from tests.servers import EXACT, serve

pytestmark = pytest.mark.xdist_group("fuzz")
TEXT = {"type": "text", "text": "t5"}
SAMPLING = {
    "min_tokens": 1, "n": 2, "seed": 1, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1,
    "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "cache_salt": "a",
    "logit_bias": {"5": 1}, "stop": ["t9"], "stop_token_ids": [4], "ignore_eos": False,
    "stop_regex": ["t9+"], "priority": 1, "extra_key": "b",
}  # fmt: skip
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
DOCUMENT = {"type": "document", "title": "t5", "source": {"type": "content", "content": [TEXT]}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, DOCUMENT]}
ANTHROPIC = {
    "system": [TEXT], "tools": [{"name": "f", "input_schema": {}}], "thinking": {"type": "enabled"},
    "messages": [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [RESULT]}],
}  # fmt: skip
TURNS = [{"role": "user", "content": [TEXT]}, {"role": "assistant", "tool_calls": [CALL]}]
BODIES = {
    "/v1/completions": SAMPLING | {
        "prompt": [[5, 6], [7]], "max_tokens": 3, "echo": True, "logprobs": 2, "stream": True,
        "stream_options": {"include_usage": True}, "prompt_logprobs": 1, "return_token_ids": True,
        "allowed_token_ids": [5, 6],
    },
    "/v1/chat/completions": SAMPLING | {
        "messages": TURNS, "tools": [{"type": "function", "function": FUNCTION}], "stream": False,
        "max_tokens": 3, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"a": 1},
        "continue_final_message": True, "reasoning_effort": "low", "tool_choice": "required",
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}},
    },
    "/generate": {
        "input_ids": [[5, 6, 7]], "sampling_params": [SAMPLING | {"max_new_tokens": 3}],
        "return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1, "stream": True,
        "rid": ["a"], "text": None,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "t5"},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t5"}]},
            {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "t5"},
        ],
        "tools": [
            {"type": "function"} | FUNCTION,
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]},
        ],
        "instructions": "t5", "max_output_tokens": 3, "truncation": "auto",
        "temperature": 1, "stream": True, "tool_choice": "auto", "previous_response_id": None,
    },
    "/v1/messages": ANTHROPIC | {"max_tokens": 3, "stop_sequences": ["t9"], "stream": True},
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": {"prompt": "t5", "messages": [{"role": "user", "content": "t5"}]},
    "/detokenize": {"tokens": [5], "skip_special_tokens": False},
    "/abort_request": {"rid": "nobody"},
}  # fmt: skip
SCHEMAS = [
    completions.CompletionRequest, chat.ChatRequest, sglang.GenerateRequest,
    responses.ResponsesRequest, anthropic.MessagesRequest, anthropic.CountRequest,
    info.TokenizeRequest, info.DetokenizeRequest, AbortRequest,
]  # fmt: skip
FIELDS = {route: list(schema.model_fields) for route, schema in zip(BODIES, SCHEMAS, strict=True)}
OTHER_ROUTES = [
    "/v1/models", "/v1/models/", "/v1/responses/", "/model_info", "/server_info", "/tokenizer_info",
    "/flush_cache", "/health", "/health_generate", "/metrics", "/", "/v1/loads", "/get_load",
]  # fmt: skip
HOSTILE = st.sampled_from([
    None, True, False, 0, -1, 1, 300, 301, 2**31, 2**64, -(2**63), 10**400, 1e-320, 1e39, 0.5,
    float("nan"), float("inf"), "", "\0", "\ud800", "🌍", "5", "t5 " * 300, [], [[]], [None],
    [""], {}, {"": None}, json.loads("[" * 150 + "]" * 150),
])  # fmt: skip
ANY_JSON = st.recursive(
    HOSTILE | st.text(max_size=8) | st.integers(-2, 20) | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "name", "5"]), inner)
    ),
    max_leaves=5,
)


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    words = tmp_path_factory.mktemp("words")
    text = "{% for m in messages %}{{ m.content }} {% endfor %}"
    (words / "chat_template.jinja").write_text(text + "{{ tools | tojson }}<think>")
    byte_tokenizer().save(str(words / "tokenizer.json"))
    flags = ("--tokenizer-path", words, "--context-length", 512)
    with serve("--model-path", checkpoint("llama-3"), *EXACT, *flags) as running:
        yield running


@pytest.mark.parametrize("route", BODIES)
def test_the_bodies_are_valid(server, route):
    assert server.post(route, json=BODIES[route]).status_code == 200


def send_a_hostile_body(server, route, data):
    body = copy.deepcopy(BODIES[route])
    chosen = data.draw(st.lists(st.sampled_from(list(places(body))), max_size=2))
    for holder, key in chosen:
        holder[key] = data.draw(HOSTILE)
    if not chosen:
        body[data.draw(st.sampled_from(FIELDS[route]))] = data.draw(ANY_JSON)
    body.pop("abort_all", None)  # it would end the stream beside the fuzzing
    return server.post(route, content=json.dumps(body))


def send_anything(server, data):
    path = data.draw(st.sampled_from([*OTHER_ROUTES, *BODIES])) + quote(
        data.draw(st.text(max_size=2))
    )
    method = data.draw(st.sampled_from(["GET", "POST", "PUT"]))
    return server.request(
        method, server.base_url.copy_with(path=path), content=data.draw(st.binary(max_size=9))
    )


def check_streams(server, done):
    def tokens():
        params = {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}
        reply = server.post(
            "/generate", json={"text": "t5 " * 25, "sampling_params": params, "stream": True}
        )
        return json.loads(reply.text.split("data: ")[-2])["output_ids"]

    wanted, count = tokens(), 0
    while not done.wait(0.2):
        assert tokens() == wanted and len(wanted) == 30
        count += 1
    return count


def test_no_request_gives_a_server_error_or_disturbs_a_stream(server):
    minutes, start, sent = float(os.environ.get("FINBACK_FUZZ_MINUTES", 0)), time.monotonic(), []

    def fuzz(number):
        @seed(number)
        @settings(deadline=None, max_examples=1000, database=None)
        @given(st.sampled_from([*BODIES, None]), st.data())
        def one(route, data):
            reply = (
                send_a_hostile_body(server, route, data) if route else send_anything(server, data)
            )
            sent.append(reply.status_code)
            assert reply.status_code < 500 and "server_error" not in reply.text
            assert reply.status_code < 400 or reply.json()["error"]["message"]

        one()

    with ThreadPoolExecutor(1) as pool:
        streams = pool.submit(check_streams, server, done := threading.Event())
        try:
            while not sent or time.monotonic() < start + 60 * minutes:
                fuzz(len(sent))
        finally:
            done.set()
    print(f"\n{len(sent)} requests, {sent.count(200)} answered, beside {streams.result()} streams")
    assert streams.result() > 0

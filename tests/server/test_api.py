"""The routes, through the OpenAI client where it has them, on SmolLM2."""

import json
from itertools import accumulate

import openai
import pytest

from tests.servers import EXACT, SMOLLM, serve

pytestmark = pytest.mark.xdist_group("api")
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
DAYS = "Monday, Tuesday, Wednesday,"


@pytest.fixture(scope="module")
def server():
    with serve("--model-path", SMOLLM, *EXACT, "--context-length", 512) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key="none", max_retries=0)


def complete(client, prompt, **options):
    return client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | options)


def test_models(client, server):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [(SMOLLM, 512)]
    assert server.get(f"/v1/models/{SMOLLM}").json()["id"] == SMOLLM
    assert server.get("/v1/models/other").status_code == 404


def test_chat_streamed_equals_unstreamed(client):
    asked = {
        "model": "any",
        "messages": FRANCE,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 2,
    }
    reply = client.chat.completions.create(**asked)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert len(choice.logprobs.content) == reply.usage.completion_tokens
    *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant" and last.usage == reply.usage
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    entries = [entry for part in parts for entry in part.logprobs.content]
    assert [e.token for e in entries] == [e.token for e in choice.logprobs.content]
    assert all(len(e.top_logprobs) == 2 and e.logprob == e.top_logprobs[0].logprob for e in entries)


def test_ignore_eos_and_a_limit_beyond_the_context(client):
    prompt = [504] * 500
    reply = complete(client, prompt, max_tokens=10**30, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (12, "length")


@pytest.mark.parametrize(
    ("keep", "text"), [(False, " Thursday, Fr"), (True, " Thursday, Friday, S")]
)
def test_stop_string_inside_tokens(client, server, keep, text):
    asked = {"stop": ["never", "iday, S"], "extra_body": {"no_stop_trim": keep}, "max_tokens": 400}
    reply = complete(client, DAYS, **asked)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, "stop")
    assert reply.usage.completion_tokens == 5
    assert "".join(c.choices[0].text for c in complete(client, DAYS, stream=True, **asked)) == text
    server.await_metric("num_running_reqs", 0, seconds=2)


def test_batches_and_samples_are_in_order_and_seeded(client):
    asked = {"n": 2, "temperature": 1.5, "seed": -7, "max_tokens": 6, "top_p": 0.95}
    both = complete(client, ["I met a", DAYS], **asked)
    texts = [choice.text for choice in both.choices]
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3] and texts[0] != texts[1]
    assert [choice.text for choice in complete(client, DAYS, **asked).choices] == texts[2:]
    assert both.usage.prompt_tokens == 3 + 6


def test_logit_bias_and_stop_tokens(client):
    reply = complete(client, DAYS, logit_bias={"504": 100}, max_tokens=3)
    assert reply.choices[0].text == "TheTheThe"
    reply = complete(client, DAYS, extra_body={"stop_token_ids": [28]})
    assert (reply.choices[0].text, reply.choices[0].matched_stop) == (" Thursday", 28)


@pytest.mark.parametrize("new", [0, 2])
@pytest.mark.parametrize("prompt", ["The capital of France is", [504, 3575, 282, 4649, 314]])
def test_echo_scores_the_prompt(client, prompt, new):
    asked = {"echo": True, "logprobs": 1, "max_tokens": new}
    (choice,) = complete(client, prompt, **asked).choices
    found = choice.logprobs
    assert choice.text == "".join(found.tokens) and choice.text.startswith(
        "The capital of France is"
    )
    assert found.text_offset == [0, *accumulate(map(len, found.tokens[:-1]))]
    assert [value is None for value in found.token_logprobs] == [True] + [False] * (4 + new)
    parts = [chunk.choices[0].logprobs for chunk in complete(client, prompt, stream=True, **asked)]
    assert [offset for part in parts for offset in part.text_offset] == found.text_offset


def test_generate_streams_cumulatively_and_reports_the_cache(server):
    body = {"text": DAYS * 20, "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
    before = server.metric("generation_tokens_total"), server.metric("cached_tokens_total")
    whole = server.call("/generate", **body)
    *events, done, _ = server.post("/generate", json=body | {"stream": True}).text.split("\n\n")
    last = json.loads(events[-1].removeprefix("data: "))
    assert done == "data: [DONE]" and last["output_ids"] == whole["output_ids"]
    assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 4}
    assert (whole["meta_info"]["cached_tokens"], last["meta_info"]["cached_tokens"]) == (0, 64)
    assert server.metric("generation_tokens_total") == before[0] + 8
    assert server.metric("cached_tokens_total") == before[1] + 64


def test_flush_and_salt_each_prevent_a_hit(server):
    def cached(**more):
        body = {"text": DAYS * 15, "sampling_params": {"max_new_tokens": 0}, "rid": "mine"} | more
        meta = server.call("/generate", **body)["meta_info"]
        assert meta["id"] == "mine"
        return meta["cached_tokens"]

    assert server.post("/flush_cache").status_code == 200
    assert [cached(), cached(), cached(cache_salt="other")] == [0, 64, 0]
    assert server.post("/flush_cache").status_code == 200
    assert cached() == 0


def test_tokenizer_and_information_routes(server):
    tokens = server.call("/tokenize", prompt=DAYS)["tokens"]
    assert server.call("/detokenize", tokens=tokens) == {"text": DAYS, "prompt": DAYS}
    usage = server.call("/v1/chat/completions", messages=FRANCE, max_tokens=2)["usage"]
    assert server.call("/tokenize", messages=FRANCE)["count"] == usage["prompt_tokens"]
    assert server.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.get("/get_model_info").json()["model_type"] == "llama"
    assert server.get("/server_info").json()["max_req_input_len"] == 511
    for name in ("queue_time", "time_to_first_token", "inter_token_latency", "e2e_request_latency"):
        assert 0 < server.metric(f"{name}_seconds_sum") < 600


BAD_COMPLETIONS = [
    {"prompt": ""}, {"prompt": []}, {"prompt": [[1], []]}, {"prompt": [[1], [49152]]},
    {"prompt": [-1]}, {"prompt": [2**70]}, {"prompt": [1, "a"]}, {"prompt": [True]},
    {"prompt": [1] * 512}, {"prompt": "a" * 10**6}, {"prompt": None},
    {"logit_bias": {"49152": 1}}, {"logit_bias": {"x": 1}}, {"logit_bias": {"1": 1e9}},
    {"stop_token_ids": [-5]}, {"stop": ["a"] * 1000}, {"stop": 5}, {"temperature": float("nan")},
    {"temperature": -1}, {"top_p": 2}, {"top_k": -2}, {"n": 0}, {"n": 10**6}, {"logprobs": 21},
    {"max_tokens": -1}, {"repetition_penalty": 0}, {"seed": 1.5}, {"regex": "a("}, {"best_of": 3},
    {"response_format": {"type": "yaml"}},
]  # fmt: skip
BAD_BODIES = [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 10**5]


def test_mistakes_are_400_and_disturb_no_other_request(client, server):
    wanted = complete(client, DAYS, max_tokens=30).choices[0].text
    stream = complete(client, DAYS, max_tokens=30, stream=True)
    for fields in BAD_COMPLETIONS:
        body = json.dumps({"prompt": "a", "stream": True} | fields)
        reply = server.post("/v1/completions", content=body)
        assert reply.status_code == 400, fields
        error = reply.json()["error"]
        assert error["param"] in fields and error["param"] in error["message"], error
    for route in ("/v1/completions", "/v1/chat/completions", "/generate"):
        for body in [*BAD_BODIES, b"{}"]:
            reply = server.post(route, content=body)
            assert (reply.status_code, set(reply.json())) == (400, {"error"}), (route, body[:20])
    assert "".join(chunk.choices[0].text for chunk in stream) == wanted


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-30}, {"top_p": 0}, {"top_k": 1, "seed": 10**40}, {"min_p": 1}]
)
def test_extreme_values_are_greedy(server, extreme):
    reply = server.call("/v1/completions", prompt=DAYS, max_tokens=2, **{"top_k": 10**30} | extreme)
    assert reply["choices"][0]["text"] == " Thursday,"


def test_unknown_routes_and_huge_bodies_get_the_error_shape(server):
    replies = [
        server.get("/nowhere"),
        server.get("/generate"),
        server.post("/generate", content=(b" " * 2**20 for _ in range(33))),
        server.post("/generate", content=b" " * (2**25 + 1)),
    ]
    assert [reply.json()["error"]["code"] for reply in replies] == [404, 405, 413, 413]

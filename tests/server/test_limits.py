"""No caller can hold up the event loop, or keep memory or sockets that others need."""

import asyncio
import gc
import json
import select
import socket
import time
import tracemalloc
from contextlib import ExitStack, contextmanager

import pytest

from finback.engine.messages import Load, Ready
from finback.server.api.responses import store
from finback.server.http import body, connections, serve
from tests.scripted import scripted

pytestmark = pytest.mark.xdist_group("limits")

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server():
    with scripted(api_key=("one", "two")) as running:
        running.headers["x-api-key"] = "one"
        yield running


@contextmanager
def longest_hold(server):
    """Yields a list whose item becomes the most CPU time that the loop spent between two turns."""
    server.get("/health")
    loop = server.server.servers[0].get_loop()
    longest = [0.0]

    async def watch():
        while True:
            before = time.thread_time()
            await asyncio.sleep(0)
            longest[0] = max(longest[0], time.thread_time() - before)

    watching = asyncio.run_coroutine_threadsafe(watch(), loop)
    gc.freeze()  # as a real server does, or a collection would walk all of torch
    yield longest
    gc.unfreeze()
    watching.cancel()


ALIKE_STOPS = [" a" * 500 + f"{number}" for number in range(256)]


@pytest.mark.parametrize(
    ("route", "fields", "least_bytes"),
    [
        (CHAT, {"messages": QUESTION, "n": 16, "logprobs": True, "top_logprobs": 20}, 10**7),
        (CHAT, {"messages": QUESTION, "n": 8, "top_logprobs": 20, "stream": True}, 5 * 10**6),
        (CHAT, {"messages": QUESTION, "n": 4, "stop": ALIKE_STOPS}, 6400),
        ("/v1/completions", {"prompt": [5] * 8000, "echo": True, "logprobs": 20, "n": 4}, 10**6),
    ],
)
def test_a_large_reply_never_holds_the_loop(server, route, fields, least_bytes):
    server.say(" a" * 800, group=50)
    with longest_hold(server) as seconds:
        reply = server.post(route, json=fields)
    assert reply.status_code == 200 and len(reply.content) > least_bytes
    assert seconds[0] < 0.1
    assert fields.get("stream") or len(reply.json()["choices"]) == fields["n"]


def test_the_echo_of_a_million_tokens_never_holds_the_loop(server, monkeypatch):
    monkeypatch.setattr(server.engine, "ready", Ready(2**21, 2**20))
    server.say("")
    token = server.service.tokenizer.encode(" a").tokens
    with longest_hold(server) as seconds:
        reply = server.call("/v1/completions", prompt=token * 10**6, echo=True, n=2)
    assert seconds[0] < 0.1
    assert [choice["text"] == " a" * 10**6 for choice in reply["choices"]] == [True, True]


def test_a_young_collection_walks_few_objects():
    walked = []

    def count(phase, about):
        if phase == "start" and about["generation"] < 2:
            younger = range(about["generation"] + 1)
            walked.append(sum(len(gc.get_objects(generation)) for generation in younger))

    gc.collect()
    with ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(*serve.GC_THRESHOLDS)
        gc.callbacks.append(count)
        stack.callback(gc.callbacks.remove, count)
        kept = [[] for _ in range(700_000)]
    assert max(walked) < len(kept) / 6


def _with_tool(text):
    parameters = {"properties": {"a": {"enum": [text]}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"messages": QUESTION, "tools": [tool]}


def _with_call(text):
    call = {"function": {"name": "f", "arguments": text}}
    return {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}, *QUESTION]}


def _with_question(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (CHAT, _with_question, "maximum context length"),
        (CHAT, _with_tool, "maximum context length"),
        (CHAT, _with_call, "maximum context length"),
        ("/v1/messages", _with_question, "prompt is too long"),
        ("/v1/responses", lambda text: {"input": text, "truncation": "auto"}, "exceeds"),
        ("/tokenize", _with_question, "at most"),
    ],
)
def test_refusing_a_huge_text_takes_under_ten_times_its_body(server, route, fields, words):
    sent = json.dumps(fields("word " * 2**21 + "🌍\n")).encode()
    tracemalloc.start()
    try:
        reply = server.post(route, content=sent)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reply.status_code == 400 and words in reply.text
    assert peak < 10 * len(sent)


def test_a_huge_conversation_is_still_counted_and_cut(server):
    server.say("")
    huge = _with_question("word " * 2**21)
    assert server.call("/v1/messages/count_tokens", **huge)["input_tokens"] > 2**21
    server.call("/v1/responses", input=huge["messages"] + QUESTION, truncation="auto")
    assert "Hi" in server.prompt and "word" not in server.prompt
    with scripted(allow_auto_truncate=True) as cutting:
        assert cutting.call(CHAT, **huge)["usage"]["prompt_tokens"] == 8191


def test_the_count_of_a_huge_conversation_includes_its_markup(server):
    def count(turns, text):
        pair = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        messages = [*pair * turns, {"role": "user", "content": text}]
        return server.call("/v1/messages/count_tokens", messages=messages)["input_tokens"]

    huge = "word " * 2**21
    of_turns = count(1000, "Hi") - count(0, "Hi")
    assert count(1000, huge) - count(0, huge) == pytest.approx(of_turns, rel=0.05)


def test_numbers_in_a_past_call_reach_the_prompt_as_transformers_writes_them(server):
    server.say("")
    arguments = {"small": 1e-05, "limit": float("inf")}
    sent = json.dumps(_with_call(arguments))
    assert server.post(CHAT, content=sent).status_code == 200
    assert json.dumps(arguments) in server.prompt


def test_one_turn_of_many_items_is_joined_in_linear_time(server):
    server.say("")
    thoughts = [{"type": "reasoning", "content": "x" * 1500}] * 20_000
    before = time.process_time()
    server.call("/v1/responses", input=[*QUESTION, *thoughts, *QUESTION])
    assert time.process_time() - before < 10  # under 1 s, against minutes if each were appended


def test_choices_share_their_parameters(server):
    server.say("")
    fields = {"json_schema": {"enum": ["x" * 30_000]}, "logit_bias": {"5": 1}, "n": 128}
    server.call("/v1/completions", prompt=["a", "b"], **fields)
    submits = server.engine.submits
    assert len({id(each.grammar) for each in submits}) == 1
    assert len({id(each.sampling.logit_bias) for each in submits}) == 1
    assert len({id(each.prompt) for each in submits}) == 2


def test_only_what_is_outside_strings_counts_towards_a_bodys_bounds(server):
    assert "at most" in server.refusal("/generate", 413, text="a", junk=[[]] * 2**18)["message"]
    assert (
        "at most" in server.refusal("/generate", 413, text="a", junk=[0] * (2**22 + 1))["message"]
    )
    server.call("/generate", text="a", junk='{"\\[,' * 2**20)


@pytest.mark.parametrize("number", [0.5, 1e-7, 10**9])
def test_only_token_ids_may_come_by_the_million(server, number):
    assert "at most" in server.refusal("/generate", 413, text="a", junk=[number] * 2**19)["message"]
    server.call("/generate", text="a", junk=[999_999, True, str(number)] * 2**17)


@contextmanager
def connected(server, first_bytes=b""):
    with socket.create_connection(("127.0.0.1", server.base_url.port), timeout=10) as connection:
        connection.sendall(first_bytes)
        yield connection


def head(length):
    return b"POST /generate HTTP/1.1\r\nx-api-key: one\r\ncontent-length: %d\r\n\r\n" % length


def test_a_silent_head_or_body_is_ended(server, monkeypatch):
    monkeypatch.setattr(body, "SILENCE_SECONDS", 0.3)
    for sent in (b"", b"POST /generate HTTP/1.1\r\nhost"):
        with connected(server, sent) as connection:
            assert connection.recv(100) == b""
    with connected(server, head(100) + b"{") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    with connected(server, b"GET /health HTTP/1.1\r\n\r\n") as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        connection.sendall(b"GET /he")
        assert connection.recv(100) == b""


def test_a_slow_body_and_a_long_reply_are_not_silence(server, monkeypatch):
    monkeypatch.setattr(body, "SILENCE_SECONDS", 0.5)
    server.say("", group=0)
    text = json.dumps({"text": "a", "rid": "slow"}).encode()
    with connected(server, head(len(text))) as connection:
        for start in range(0, len(text), 4):
            connection.sendall(text[start : start + 4])
            time.sleep(0.1)
        time.sleep(0.7)
        server.post("/abort_request", json={"rid": "slow"})
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_an_endless_head_is_refused(server):
    with connected(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nx: " + b"a" * 64 * connections.MAX_HEAD_BYTES)


def test_an_idle_connection_outlasts_a_load_balancers(server):
    assert server.server.config.timeout_keep_alive == connections.KEEP_ALIVE_SECONDS > 60


def test_uploads_share_a_budget_and_the_largest_gives_way(monkeypatch):
    monkeypatch.setattr(body, "UPLOAD_BYTES", 100_000)
    with scripted() as server, ExitStack() as stack:
        large, small = (
            stack.enter_context(connected(server, head(10**6) + b" " * size))
            for size in (60_000, 30_000)
        )
        assert not select.select([large, small], [], [], 0.3)[0]
        server.call("/generate", text="a", junk=" " * 20_000)
        assert large.recv(100).startswith(b"HTTP/1.1 503")
        assert not select.select([small], [], [], 0)[0]
        server.call("/generate", text="a", junk=" " * 60_000)


def test_the_queues_bound_counts_what_the_pool_cannot_start():
    with scripted(context=640, max_queued_requests=4) as server:

        def status(count):
            return server.post("/v1/completions", json={"prompt": [[5]] * count}).status_code

        assert [status(500), status(15), status(14)] == [503, 503, 200]  # ten pages, four places
        server.engine.load = Load(waiting=1)
        assert [status(5), status(4)] == [503, 200]


def test_only_what_a_later_turn_needs_is_stored(server):
    server.say("Noted.")
    mine = server.call("/v1/responses", input="Remember.")["id"]
    bulk = "x" * 2**21
    hosted = [{"type": "web_search", "description": bulk}]
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": bulk}]}
    put = store.Store.put
    sizes = []

    def measured(self, response, history):
        put(self, response, history)
        sizes.append(len(self.response(response["id"])) + len(repr(history)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.Store, "put", measured)
        reply = server.call("/v1/responses", input=[thought, *QUESTION], tools=hosted)
    assert reply["tools"] == hosted and sizes[0] < 2000
    server.call("/v1/responses", input="Well?", previous_response_id=mine)
    assert "Remember." in server.prompt


def test_each_key_has_its_own_cache_and_responses(server):
    mine = server.call("/v1/responses", input="Secret.")
    salt = server.submit.cache_salt
    other = {"authorization": "Bearer two", "x-api-key": ""}
    assert server.post("/v1/responses", json={"input": "Secret."}, headers=other).is_success
    assert server.submit.cache_salt != salt
    assert server.get(f"/v1/responses/{mine['id']}").is_success
    assert server.get(f"/v1/responses/{mine['id']}", headers=other).status_code == 404
    for fields in (
        {"input": "a", "previous_response_id": mine["id"]},
        {"input": [{"id": mine["output"][0]["id"]}]},
    ):
        assert server.post("/v1/responses", json=fields, headers=other).status_code == 404

"""What operators and gateways rely on, against real servers."""

import json
import os
import re
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.checkpoints import byte_tokenizer
from tests.servers import EXACT, children_of, serve

pytestmark = pytest.mark.xdist_group("operating")

ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True}
OTHER_KEY = {"x-api-key": "two"}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    flags = ["--tokenizer-path", folder, "--chat-template", "chatml", "--log-level-http", "info"]
    flags += ["--api-key", "one", "--api-key", "two", "--decode-log-interval", 5]
    with (
        open(folder / "log", "w") as log,
        serve("--model-path", checkpoint("llama-3"), *EXACT, *flags, stderr=log) as started,
    ):
        started.headers["x-api-key"] = "one"
        started.log = folder / "log"
        yield started


def test_a_key_never_hits_another_keys_prefix(server):
    def cached(headers):
        body = {"input_ids": [7] * 70, "sampling_params": {"max_new_tokens": 1}}
        return server.post("/generate", json=body, headers=headers).json()["meta_info"]

    assert [cached(key)["cached_tokens"] for key in ({}, {}, OTHER_KEY)] == [0, 64, 0]


@pytest.mark.parametrize("abort", [{"rid": "mine"}, {"rid": "from-gateway"}, {"abort_all": True}])
def test_a_request_is_aborted_only_with_its_own_key(server, abort):
    aborted = server.metric("num_aborted_requests_total")
    first_tokens = server.metric("time_to_first_token_seconds_count")
    with ThreadPoolExecutor(1) as pool:
        headers = {"x-request-id": "from-gateway"}
        asking = pool.submit(
            server.post, "/v1/completions", json=ENDLESS | {"rid": "mine"}, headers=headers
        )
        server.await_metric("time_to_first_token_seconds_count", first_tokens + 1)
        assert server.post("/abort_request", json=abort, headers=OTHER_KEY).is_success
        assert server.post("/abort_request", json={"rid": "another"}).is_success
        (load,) = server.get("/v1/loads").json()["loads"]
        assert load["num_running_reqs"] == server.get("/get_load").json()[0]["num_reqs"] == 1
        assert load["token_usage"] == load["num_used_tokens"] / load["max_total_num_tokens"] > 0
        assert not asking.done()
        server.post("/abort_request", json=abort)
    reply = asking.result()
    assert reply.json()["choices"][0]["finish_reason"] == "abort"
    assert 0 < reply.json()["usage"]["completion_tokens"] < 8000
    assert server.metric("num_aborted_requests_total") == aborted + 1
    server.await_metric("num_running_reqs", 0)


def test_errors_are_counted_and_logged_under_the_callers_id_but_probes_are_not(server):
    before = server.metric("num_request_errors_total")  # the first series is status 400's
    reply = server.post("/generate", json={}, headers={"x-request-id": "trace-7"})
    assert (reply.status_code, reply.headers["x-request-id"]) == (400, "trace-7")
    assert server.metric("num_request_errors_total") == before + 1
    assert server.get("/health_generate").is_success
    server.call("/v1/completions", **ENDLESS | {"prompt": [9] * 300, "max_tokens": 300})
    log = server.log.read_text()
    assert "400 trace-7" in log and "/health" not in log and "/metrics" not in log
    assert re.search(r"prefill [1-9]\d* tokens/s, decode [1-9]", log)


def test_a_grammar_that_could_not_be_tried_is_tried_again(server):
    body = {"prompt": "a", "regex": "ebb|flow"}
    pid = server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    server.get("/health")  # the connection is open, and is used again
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    refused = server.post("/v1/completions", json=body)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert refused.status_code == 503 and "open files" in refused.text
    assert server.call("/v1/completions", **body)["choices"][0]["text"] in ("ebb", "flow")


def filled(template, item):
    """A body of nearly 32 MiB."""
    return template.encode() % (item.encode() * ((2**25 - 200) // len(item.encode())))


@pytest.mark.parametrize(
    ("route", "template", "item"),
    [
        ("/v1/completions", '{"prompt": [%b[]]}', "[],"),
        ("/v1/completions", '{"prompt": [%b0]}', "1000000,"),
        ("/v1/completions", '{"prompt": "%b"}', " "),
        ("/v1/completions", '{"prompt": "a", "json_schema": "[%b0]"}', "[],"),
        ("/v1/completions", '{"prompt": "a", "guided_choice": ["%b"]}', "."),
        ("/v1/chat/completions", '{"messages": [%b{}]}', '{"role":"user"},'),
        ("/v1/chat/completions", '{"messages": [{"role": "user", "content": "%b"}]}', "a b "),
    ],
)
def test_a_refusal_costs_a_small_multiple_of_its_body(server, route, template, item):
    body = filled(template, item)
    process = psutil.Process(server.process.pid)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = process.memory_info().rss
    assert server.post(route, content=body).status_code in (400, 413)
    status = Path(f"/proc/{process.pid}/status").read_text()
    assert 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) - before < 10 * len(body)


def test_a_stopped_rank_is_noticed_though_every_caller_gives_up(checkpoint):
    flags = ("--watchdog-timeout", 23, "--metrics-prefix", "sglang")
    with serve("--model-path", checkpoint("llama-3"), *EXACT, *flags) as server:
        assert "\nsglang:num_running_reqs{" in server.get("/metrics").text
        os.kill(children_of(server.process.pid)[0], signal.SIGSTOP)
        start = time.monotonic()
        with pytest.raises(httpx.TimeoutException):
            server.post("/v1/completions", json=ENDLESS, timeout=0.2)
        while server.get("/health").is_success:
            time.sleep(0.2)
        assert 20 <= time.monotonic() - start < 22
        assert server.get("/health_generate").status_code == 503
        assert server.process.wait(10) == 1


def test_a_reply_that_is_read_slowly_outlasts_a_signal(checkpoint):
    body = {"prompt": [5] * 4000, "echo": True, "logprobs": 20, "n": 8, "max_tokens": 1}
    with serve("--model-path", checkpoint("llama-3"), *EXACT) as server:
        small_window = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)]
        transport = httpx.HTTPTransport(socket_options=small_window)
        with (
            httpx.Client(transport=transport, base_url=server.base_url, timeout=60) as reader,
            reader.stream("POST", "/v1/completions", json=body) as reply,
        ):
            server.process.terminate()
            time.sleep(6)
            assert server.process.poll() is None
            assert len(json.loads(reply.read())["choices"]) == 8
        assert server.process.wait(10) == 0

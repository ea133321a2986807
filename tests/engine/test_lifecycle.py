"""Hang-ups, a full queue, signals and dead ranks, with real sockets and processes."""

import json
import os
import shlex
import signal
import socket
import subprocess
import time
from itertools import pairwise

import pytest

from tests.servers import EXACT, LAUNCH, assert_gone, children_of, serve

ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True}


def open_request(server, body):
    data = json.dumps(body)
    connection = socket.create_connection((server.base_url.host, server.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall((head + data).encode())
    return connection


def test_a_full_queue_refuses_and_hanging_up_frees_places_and_pages(checkpoint):
    limits = ("--max-running-requests", 1, "--max-queued-requests", 1)
    with serve("--model-path", checkpoint("llama-3"), *EXACT, *limits) as server:
        for stream in (True, False):
            running = open_request(server, ENDLESS | {"stream": stream})
            server.await_metric("num_running_reqs", 1)
            queued = open_request(server, ENDLESS | {"stream": stream})
            server.await_metric("num_queue_reqs", 1)
            refused = server.post("/v1/completions", json=ENDLESS | {"stream": stream})
            assert refused.status_code == 503 and "queue" in refused.json()["error"]["message"]
            queued.close()
            server.await_metric("num_queue_reqs", 0, seconds=2)
            assert server.metric("num_used_tokens") > 0
            running.close()
            server.await_metric("num_used_tokens", 0, seconds=2)
        assert server.call("/v1/completions", prompt=[5], max_tokens=1)["choices"]


def test_a_small_pool_limits_the_length_and_retracts(checkpoint):
    pool = ("--max-total-tokens", 256, "--schedule-conservativeness", 0)
    with serve("--model-path", checkpoint("llama-3"), *EXACT, *pool) as server:
        assert server.post("/v1/completions", json={"prompt": [5] * 256}).status_code == 400
        reply = server.call("/v1/completions", **ENDLESS, n=3)
        assert reply["usage"]["completion_tokens"] == 3 * 255
        assert server.metric("num_retracted_reqs_total") > 0


def test_a_frontend_that_fell_behind_sends_several_tokens_a_chunk(checkpoint):
    with serve("--model-path", checkpoint("llama-3"), *EXACT) as server:
        usage = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        body = ENDLESS | {"max_tokens": 600} | usage
        with server.stream("POST", "/v1/completions", json=body) as reply:
            chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line[:7] == "data: {")
            made = (chunk["usage"]["completion_tokens"] for chunk in chunks)
            counts = [next(made)]
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(2)
            server.process.send_signal(signal.SIGCONT)
            counts += made
    assert counts[-1] == 600 and max(b - a for a, b in pairwise(counts)) >= 20


def test_sigterm_finishes_open_requests_and_exits_0(checkpoint):
    with serve("--model-path", checkpoint("llama-3"), *EXACT, start_new_session=True) as server:
        ranks = children_of(server.process.pid)
        body = ENDLESS | {"max_tokens": 1000, "stream": True}
        with server.stream("POST", "/v1/completions", json=body) as reply:
            os.killpg(server.process.pid, signal.SIGTERM)
            assert server.get("/health").status_code == 503
            assert b'"length"' in reply.read() and reply.text.endswith("data: [DONE]\n\n")
        assert server.process.wait(10) == 0
        assert_gone(ranks)


def test_a_dead_rank_fails_open_requests_and_the_server(checkpoint):
    with serve("--model-path", checkpoint("qwen2"), *EXACT, "--tp", 2) as server:
        ranks = children_of(server.process.pid)
        with server.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
            os.kill(ranks[1], signal.SIGKILL)
            assert b'"server_error"' in reply.read() and "[DONE]" not in reply.text
        assert server.process.wait(10) == 1
        assert_gone(ranks)


def test_the_watchdog_ends_a_server_whose_step_hangs(checkpoint):
    with serve("--model-path", checkpoint("llama-3"), *EXACT, "--watchdog-timeout", 3) as server:
        ranks = children_of(server.process.pid)
        time.sleep(3.5)  # being idle is no hang
        assert server.get("/health_generate").status_code == 200
        os.kill(ranks[0], signal.SIGSTOP)
        assert server.post("/v1/completions", json=ENDLESS).status_code == 500
        assert server.process.wait(10) == 1
        assert_gone(ranks)


def test_ranks_end_with_a_killed_parent(checkpoint):
    with serve("--model-path", checkpoint("llama-3"), *EXACT) as server:
        ranks = children_of(server.process.pid)
    assert_gone(ranks)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("v2-lite", "--trust-remote-code --disable-radix-cache --enable-mla --tp=1"),
        ("llama-3", "--trust-remote-code --disable-radix-cache --disable-flashinfer --tp=1"),
    ],
)
def test_sglang_commands_start_and_the_printed_curl_line_works(checkpoint, name, flags):
    with serve(
        "--model-path", checkpoint(name), "--max-total-tokens", "4Ki", *flags.split()
    ) as server:
        _, url, *_, body = shlex.split(server.process.stdout.readline())
        assert server.post(url, content=body).json()["usage"]["completion_tokens"] > 0


def test_a_port_in_use_is_one_message(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--model-path", checkpoint("llama-3"), "--port", str(taken.getsockname()[1])]
        done = subprocess.run([*LAUNCH, *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stderr.startswith("finback: cannot listen on 127.0.0.1")

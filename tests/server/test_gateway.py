"""Two real servers behind the gateway `smg`."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.servers import EXACT, Server, client_of, free_port, launch

SMG = Path(sys.executable).with_name("smg")
# By default it listens on every interface, and asks the hub for a tokenizer.
PRIVATE = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--disable-tokenizer-autoload"]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if condition():
                return
        except httpx.TransportError:
            pass
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextmanager
def gateway_for(*servers):
    port = free_port()
    urls = [str(server.base_url).rstrip("/") for server in servers]
    command = [SMG, "launch", "--worker-urls", *urls, "--policy", "cache_aware", *PRIVATE]
    command += ["--port", port, "--prometheus-port", free_port(), "--log-level", "error"]
    command += ["--load-monitor-interval", 1]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            with Server(process, f"http://127.0.0.1:{port}") as gateway:

                def healthy():
                    workers = gateway.get("/workers").json()["workers"]
                    return sum(worker["is_healthy"] for worker in workers) == len(servers)

                eventually(healthy)
                yield gateway
        finally:
            process.kill()


def test_it_routes_by_prefix_reads_the_load_and_survives_a_death(checkpoint):
    flags = ("--model-path", checkpoint("llama-3"), *EXACT, "--max-total-tokens", 16384)
    flags += ("--served-model-name", "small", "--chat-template", "chatml")
    with (
        launch(*flags) as first,
        launch(*flags) as second,
        client_of(first) as one,
        client_of(second) as other,
        gateway_for(one, other) as gateway,
    ):

        def cached(topic, turn):
            text = f"t{topic} " * 140 + f"t{turn}"
            params = {"max_new_tokens": 1}
            reply = gateway.call("/generate", model="small", text=text, sampling_params=params)
            return reply["meta_info"]["cached_tokens"]

        topics = range(20, 100, 10)
        assert [cached(topic, 5) for topic in topics] == [0] * 8
        assert [cached(topic, turn) for turn in (6, 7, 8) for topic in topics] == [128] * 24
        assert one.metric("num_requests_total") > 0 < other.metric("num_requests_total")

        def running():
            loads = gateway.get("/get_loads").json()["loads"]
            return sorted(load["num_running_reqs"] for load in loads)

        with ThreadPoolExecutor(1) as pool:
            endless = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "n": 3}
            pool.submit(one.post, "/v1/completions", json=endless)
            try:
                eventually(lambda: running() == [0, 3], 5)
            finally:
                one.post("/abort_request", json={"abort_all": True})

        first.kill()
        first.wait()
        assert all(cached(topic, 9) in (0, 128) for topic in topics)
        question = [{"role": "user", "content": "t5"}]
        for route in ("/v1/chat/completions", "/v1/messages"):
            gateway.call(route, model="small", messages=question, max_tokens=2)
        gateway.call("/v1/responses", model="small", input="t5", max_output_tokens=2)

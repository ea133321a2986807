"""Real servers for the tests, each on a free port."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCH = [sys.executable, "-m", "finback.launch_server", "--port", "0", "--log-level-http", "error"]
EXACT = ["--device", "cpu", "--dtype", "float32"]


class Server(httpx.Client):
    def __init__(self, process, url):
        super().__init__(base_url=url, timeout=120, trust_env=False)
        self.process = process

    def call(self, route, **body):
        reply = self.post(route, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metric(self, name):
        return float(re.search(rf"(?m)^finback:{name}{{.*}} (\S+)", self.get("/metrics").text)[1])

    def await_metric(self, name, value, seconds=10):
        deadline = time.monotonic() + seconds
        while (found := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} is {found}, not {value}"
            time.sleep(0.02)


def children_of(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@contextmanager
def serve(*flags, **popen):
    command = [*LAUNCH, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            ready = re.search(r"http://\S+\d", process.stdout.readline())
            assert ready, "the server did not start"
            with Server(process, ready[0]) as server:
                yield server
        finally:
            process.kill()

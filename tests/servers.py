"""Real servers for the tests, each on a free port."""

import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def launch(*flags, **popen):
    """A server's process, which may or may not come up."""
    command = [*LAUNCH, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def client_of(process):
    ready = re.search(r"http://\S+\d", process.stdout.readline())
    assert ready, "the server did not start"
    with Server(process, ready[0]) as server:
        yield server


@contextmanager
def serve(*flags, **popen):
    with launch(*flags, **popen) as process, client_of(process) as server:
        yield server


def listening(pids):
    """The TCP addresses that these processes listen on."""
    found = (each for pid in pids for each in psutil.Process(pid).net_connections())
    return {tuple(each.laddr) for each in found if each.status == psutil.CONN_LISTEN}


def assert_gone(pids):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)

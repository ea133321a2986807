"""How ranks and nodes are started, find each other, and notice that one is missing."""

import ctypes
import json
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import msgspec
import psutil
import pytest

from finback.config import Options, StartupError
from finback.engine.cluster import launcher as processes
from finback.engine.cluster import network, nodes
from finback.engine.cluster.environment import rank_environment
from finback.engine.cluster.nodes import Head, Member, Welcome
from finback.engine.cluster.roll_call import RollCall, Stage
from tests.checkpoints import CONFIGS
from tests.servers import free_port

MODEL = str(CONFIGS / "Llama-3.2-1B")
SILENCE = 1.5
# A node in a process of its own. It greets until its standard input closes, or it has a cause.
MEMBER = """
import select, sys
from finback.config import Options
from finback.engine.cluster import nodes

nodes.SILENCE_SECONDS = float(sys.argv[3])
options = Options(sys.argv[1], tp_size=2, nnodes=2, node_rank=1, dist_init_addr=sys.argv[2])
member = nodes.Member(options)
while not member.greet(0.05):
    pass
print("welcomed", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    member.greet(0.05)
"""


def test_a_ranks_environment_has_safe_defaults_that_the_operator_outranks():
    defaults = rank_environment({}, Options("m"), "127.0.0.1")
    assert defaults["NCCL_SOCKET_IFNAME"] == "=lo"
    assert defaults["GLOO_SOCKET_IFNAME"] == "lo"
    assert defaults["NCCL_NVLS_ENABLE"] == "0"
    assert defaults["TORCH_DIST_USE_NCCL2"] == "0"
    own = {"NCCL_SOCKET_IFNAME": "ib", "NCCL_NVLS_ENABLE": "2", "TORCH_DIST_USE_NCCL2": "1"}
    assert rank_environment(own, Options("m"), None).items() >= own.items()
    assert (
        rank_environment({}, Options("m", enable_nccl_nvls=True), None)["NCCL_NVLS_ENABLE"] == "1"
    )


def test_a_rank_is_given_no_api_key(monkeypatch):
    monkeypatch.setenv("FINBACK_API_KEY", "a secret")
    monkeypatch.setenv("VLLM_API_KEY", "a secret")
    with mock.patch.object(processes.subprocess, "Popen") as popen:
        processes.Ranks(Options(MODEL, api_key=("a secret",))).stop()
    (sent,) = popen.return_value.stdin.write.call_args.args
    assert json.loads(sent)["options"]["model_path"] == MODEL
    assert b"a secret" not in sent
    assert "a secret" not in popen.call_args.kwargs["env"].values()


def await_true(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_a_rank_that_never_joins_is_named_and_the_other_has_raised_its_file_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    options = Options(MODEL, device="cpu", dtype="bfloat16", tp_size=2, dist_timeout=0.5)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        ranks = processes.Ranks(options)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    try:
        ranks.processes[1].send_signal(signal.SIGSTOP)
        cause = await_true(ranks.death)
        assert cause.startswith("rank 1 did not join the others within 0.5 s (--dist-timeout)")
        waiting = psutil.Process(ranks.processes[0].pid)
        assert waiting.rlimit(resource.RLIMIT_NOFILE)[0] == limits[1]
    finally:
        ranks.stop()


@pytest.mark.parametrize(
    ("nnodes", "stages", "cause"),
    [
        (2, [1, 1], None),  # the second node's own --dist-timeout runs first
        (2, [0, 0, 0, 0], None),  # they are still importing torch
        (2, [2, 2, 2, 2], None),
        (2, [1, 1, 0, 0], "ranks 2, 3 on node 1 did not join the others"),
        (2, [2, 2, 2, 1], "rank 3 on node 1 did not finish the first all-reduce"),
        (2, [1, 1, 1, 1], "NCCL_SOCKET_IFNAME"),
        (1, [1, 1, 1, 1], "NCCL_P2P_DISABLE=1"),
    ],
)
def test_a_stall_names_the_ranks_that_are_furthest_behind(nnodes, stages, cause):
    options = Options("m", tp_size=4, nnodes=nnodes, dist_timeout=0)
    stages = dict(enumerate(map(Stage, stages)))
    fault = RollCall(options).fault(stages)
    assert cause in fault if cause else fault is None
    assert RollCall(replace(options, dist_timeout=600)).fault(stages) is None


def test_a_host_name_that_resolves_to_loopback_is_refused(monkeypatch):
    assert network.resolve("localhost:5000") == ("127.0.0.1", 5000)
    assert network.resolve("127.0.0.2:5000") == ("127.0.0.2", 5000)
    addresses = ["127.0.1.1"]

    def look_up(*_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, 0)) for each in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with pytest.raises(StartupError, match=r"gpu-0 resolves to the loopback address 127\.0\.1\.1"):
        network.resolve("gpu-0:5000")
    addresses.append("192.0.2.7")
    assert network.resolve("gpu-0:5000") == ("192.0.2.7", 5000)


@pytest.fixture
def options(monkeypatch):
    monkeypatch.setattr(nodes, "SILENCE_SECONDS", SILENCE)
    monkeypatch.setattr(nodes, "STALL_SECONDS", 0.2)
    return Options(MODEL, tp_size=2, nnodes=2, dist_init_addr=f"127.0.0.1:{free_port()}")


@contextmanager
def head_of(options):
    head = Head(options)
    try:
        yield head
    finally:
        head.close(None)


@contextmanager
def member_process(options):
    command = [sys.executable, "-c", MEMBER, MODEL, options.dist_init_addr, str(SILENCE)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"welcomed\n"
            yield process
        finally:
            process.kill()


def hold_the_gil(seconds):
    """As a long call into a JSON library does."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def test_node_0_answers_unpolled_and_its_own_flags_may_differ(options, caplog):
    caplog.set_level(logging.INFO, "finback")
    own = replace(options, decode_log_interval=5, metrics_prefix="sglang", api_key=("key",))
    with head_of(own) as head:
        head.updates = "where the frontend listens"
        member = Member(replace(options, node_rank=1))
        member.hello.stages = {1: Stage.ARRIVED}
        answer = await_true(lambda: member.greet(0.05))
        assert answer == Welcome(head.updates, head.store.getsockname()[1])
        assert head.stages == {1: Stage.ARRIVED}
        member.close("its disk is full")
        assert await_true(lambda: head.failure) == "node 1: its disk is full"
    assert f"Node 0 listens for the other nodes on {options.dist_init_addr}" in caplog.text


def test_a_stall_of_node_0_ends_neither_node(options):
    with head_of(options) as head, member_process(options) as member:
        hold_the_gil(2 * SILENCE)
        time.sleep(0.5)
        assert member.poll() is None
        assert head.failure is None


def test_node_0_counts_only_the_silence_that_it_listened_to(options):
    with head_of(options) as head, member_process(options) as member:
        os.kill(member.pid, signal.SIGSTOP)
        time.sleep(0.2)  # its last greeting is read
        hold_the_gil(SILENCE)
        time.sleep(0.2)
        assert head.failure is None
        assert await_true(lambda: head.failure) == "node 1 has stopped answering"


def test_a_node_ends_when_node_0_is_frozen(options):
    program = "import sys, msgspec; from finback.engine.cluster.nodes import Head, Options\n"
    program += "Head(msgspec.json.decode(sys.argv[1], type=Options)); sys.stdin.read()"
    command = [sys.executable, "-c", program, msgspec.json.encode(options)]
    member = Member(replace(options, node_rank=1))
    with subprocess.Popen(command, stdin=subprocess.PIPE) as head:
        try:
            await_true(lambda: member.greet(0.05))
            head.send_signal(signal.SIGSTOP)  # as if its cable were pulled
            with pytest.raises(StartupError, match="node 0 has stopped answering"):
                for _ in range(100):
                    member.greet(0.1)
        finally:
            head.kill()
            member.close(None)

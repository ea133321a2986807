"""Every way to divide a model gives the answer of one process. Ranks are processes, over gloo."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from finback.config import Options, StartupError
from finback.config.roofline import GIB
from finback.engine.messages import Sampling, Submit
from finback.engine.router import Router
from finback.engine.startup.estimate import check_fit
from tests.answers import check_answers
from tests.checkpoints import CONFIGS, random_prompt, write_quantised
from tests.packers import FORMATS
from tests.servers import EXACT, children_of, client_of, free_port, launch, listening, serve

ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}


def check_alone_and_uneven(server, folder):
    check_answers(server, folder, [70])
    check_answers(server, folder, [1, 9, 64, 250, 30])


def check_sharded_samples(server):
    """Logprobs make the ranks gather all logits. Without them, each samples from its own."""
    params = [
        {"temperature": t, "seed": 5, "max_new_tokens": 8, "ignore_eos": True} for t in (0, 2)
    ]
    body = {"input_ids": [random_prompt(9)] * 2, "sampling_params": params}
    sharded, whole = (
        server.call("/generate", **body, return_logprob=each) for each in (False, True)
    )
    assert [reply["output_ids"] for reply in sharded] == [reply["output_ids"] for reply in whole]
    assert sharded[0]["output_ids"] != sharded[1]["output_ids"]


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2",
        "--tp 8",
        "--tp 4 --ep-size 2",
        "--tp 2 --enable-dp-attention --dp-size 2",
        "--tp 4 --ep-size 4 --enable-dp-attention --dp-size 2",
    ],
)
def test_one_node(checkpoint, flags):
    folder = checkpoint("eight-v3")
    with serve(
        "--model-path", folder, *EXACT, "--chunked-prefill-size", 200, *flags.split()
    ) as server:
        check_alone_and_uneven(server, folder)
        check_sharded_samples(server)
        hosts = {host for host, _ in listening(children_of(server.process.pid))}
        assert hosts == {"127.0.0.1"}


def test_replicas_share_the_load_and_keep_their_prefixes(checkpoint):
    folder = checkpoint("eight-v3")
    with serve(
        "--model-path", folder, *EXACT, "--dp-size", 2, "--max-total-tokens", 4096
    ) as server:
        check_alone_and_uneven(server, folder)
        prompts, once = [random_prompt(130, seed) for seed in range(6)], {"max_new_tokens": 1}
        server.call("/generate", input_ids=prompts, sampling_params=once)
        again = server.call("/generate", input_ids=prompts[::-1], sampling_params=once)
        assert [reply["meta_info"]["cached_tokens"] for reply in again] == [128] * 6
        assert server.metric("max_total_num_tokens") == 2 * 4096


def test_the_router_leaves_a_prefix_whose_holder_is_much_busier():
    router, submit = Router([4096] * 2), Submit(0, random_prompt(200), Sampling(1))
    assert [router.choose(submit, busy) for busy in ([3, 2], [0, 8], [0, 9])] == [1, 1, 0]


@pytest.mark.parametrize(
    ("model", "stored", "flags"),
    [
        ("eight-v2", None,
         "--served-model-name deepseek-chat --tp 8 --enable-mla --disable-radix-cache "
         "--mem-fraction-static 0.87 --schedule-conservativeness 0.1 --chunked-prefill-size 32768 "
         "--max-prefill-tokens 163840 --host 0.0.0.0"),
        ("wide-qwen2", "awq",
         "--context-length 4096 --max-prefill-tokens 16384 --mem-fraction-static 0.85 "
         "--schedule-conservativeness 0.05 --tp-size 2 --dp-size 1 --log-level-http warning"),
        ("eight-v3", "nvfp4",
         "--tensor-parallel-size=8 --cuda-graph-max-bs 256 --max-running-requests 256 "
         "--mem-fraction-static 0.85 --ep-size 8 --enable-symm-mem "
         "--moe-runner-backend flashinfer_cutlass --quantization modelopt_fp4"),
    ],
    ids=["V2", "Qwen2-AWQ", "R1-FP4"],
)  # fmt: skip
def test_sglang_commands(checkpoint, tmp_path, model, stored, flags):
    folder = plain = checkpoint(model)
    if stored:
        folder, plain = write_quantised(folder, tmp_path, *FORMATS[stored])
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with serve("--model-path", folder, *flags.split(), env=no_gpu) as server:
        check_answers(server, plain, [9, 70])


@pytest.fixture
def node(checkpoint, tmp_path):
    """Starts one of two nodes on loopback, each with a temporary folder of its own."""
    address = f"127.0.0.1:{free_port()}"

    def start(rank, *flags):
        (own := tmp_path / str(rank)).mkdir(exist_ok=True)
        meeting = ("--nnodes", 2, "--node-rank", rank, "--dist-init-addr", address, "--tp", 2)
        model = ("--model-path", checkpoint("eight-v3"), *EXACT, "--log-level", "error")
        environment = os.environ | {"TMPDIR": str(own)}
        return launch(*model, *meeting, *flags, env=environment, stderr=subprocess.PIPE)

    return start


@contextmanager
def two_nodes(node, *flags):
    with node(1, *flags) as second, node(0, *flags) as first, client_of(first) as server:
        yield server, second


def ending(process):
    return process.wait(15), process.stderr.read().strip().rpartition("\n")[2]


def test_two_nodes_answer_and_drain_when_the_second_is_signalled(checkpoint, node):
    with two_nodes(node, "--attn-dp-size", 2) as (server, second):
        check_alone_and_uneven(server, checkpoint("eight-v3"))
        pids = [
            pid for each in (server.process, second) for pid in (each.pid, *children_of(each.pid))
        ]
        assert {host for host, _ in listening(pids)} == {"127.0.0.1"}
        with server.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 60}) as reply:
            second.terminate()
            assert b'"length"' in reply.read()
        assert (server.process.wait(15), second.wait(15)) == (0, 0)


def test_two_nodes_answer_and_end_when_one_dies(checkpoint, node):
    with two_nodes(node) as (server, second):
        check_alone_and_uneven(server, checkpoint("eight-v3"))
        with server.stream("POST", "/v1/completions", json=ENDLESS) as reply:
            for pid in (second.pid, *(ranks := children_of(second.pid))):
                os.kill(pid, signal.SIGSTOP)  # as if its cable were pulled
            try:
                assert b'"server_error"' in reply.read()
            finally:
                os.kill(ranks[0], signal.SIGKILL)
        assert ending(server.process) == (1, "finback: node 1 has stopped answering")


def test_a_node_with_other_flags_is_refused_and_so_never_arrives(node):
    with node(1, "--context-length", 100) as second, node(0, "--dist-timeout", 5) as first:
        refusal = "node 0 refused node 1: --context-length is 100 there and None on node 0"
        assert ending(second) == (1, f"finback: {refusal}")
        assert ending(first) == (1, "finback: node 1 did not arrive within 5 s (--dist-timeout)")


def test_a_node_whose_first_never_answers_ends(node):
    with node(1, "--dist-timeout", 1) as second:
        assert ending(second) == (1, "finback: node 0 did not answer within 1 s (--dist-timeout)")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("DeepSeek-V3", {"tp_size": 8}, "These fit: --tp 16 --nnodes 2; --tp 8, with a 4-bit"),
        ("DeepSeek-V2", {"tp_size": 4}, "These fit: --tp 8; --tp 4 --quantization fp8$"),
        ("DeepSeek-V2", {"tp_size": 8, "ep_size": 3}, "must each divide --tp"),
        ("Meta-Llama-3-8B", {"tp_size": 2, "ep_size": 2}, "this model has none. These divide it"),
        ("DeepSeek-V2", {"tp_size": 8, "nnodes": 2}, "needs --dist-init-addr"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_from_the_config_alone(model, options, cause):
    options = Options(str(CONFIGS / model), **options)
    with pytest.raises(StartupError, match=cause):
        check_fit(options, options.model_config(), 79.2 * GIB)

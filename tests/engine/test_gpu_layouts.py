"""Every layout passes the accuracy test, over NCCL and with graphs.

A layout has a GPU for each rank if there are enough, and otherwise all its ranks share the first.
There each collective waits for every rank's turn on the card. So the model has two layers, and the
decodes are few steps of many sequences.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from finback.engine.messages import Logprob
from finback.server.flags import parse_options
from tests.accuracy import ALLOWED, error_ratio, free_gpu_memory, full_size, oracle_for
from tests.checkpoints import random_prompt
from tests.servers import client_of

pytestmark = pytest.mark.gpu

OVER_NCCL = {
    "tp1": "--tp 1",
    "tp2": "--tp 2",
    "tp8": "--tp 8",
    "tp4": "--tp 4",
    "ep8": "--tp 8 --ep-size 8",
    "attn-dp8": "--tp 8 --attn-dp-size 8",
    "ep2": "--tp 8 --ep-size 2",
    "attn-dp2": "--tp 8 --ep-size 8 --attn-dp-size 2",
    "replicas": "--tp 4 --dp-size 2",
    "ngram": "--tp 8 --speculative-algorithm NGRAM",
}
FUSED = {"fused-tp8": "--tp 8", "fused-attn-dp2": "--tp 4 --attn-dp-size 2"}
SPOILED = "fused-spoiled"  # one of its ranks sends wrong values, so NCCL must take over
LAYOUTS = FUSED | {SPOILED: "--tp 2"}
LAYOUTS |= {name: f"{flags} --disable-custom-all-reduce" for name, flags in OVER_NCCL.items()}
# While one server compiles on the CPUs, another can use the card.
SIDE_BY_SIDE = int(os.environ.get("FINBACK_TEST_SERVERS", 3))
ALL_SECONDS = float(os.environ.get("FINBACK_TEST_SECONDS", 600))
LAYOUT_SECONDS = ALL_SECONDS / 2

VOCAB = 8192
MODEL = {
    "num_hidden_layers": 2,
    "vocab_size": VOCAB,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "routed_scaling_factor": 8.0,  # so that a fault in the only layer of experts shows
}
STEP_TOKENS = 256  # of each attention group; start-up runs every size up to it
NEW = 17
LENGTHS = [1100, 300, 65, 64, *(1 + index % 12 for index in range(124))]
PROMPTS = [random_prompt(length, seed, VOCAB) for seed, length in enumerate(LENGTHS)]
UNSCORED = slice(1, 9)  # these prompts are sent again, so that their sampling is a graph


class Served(NamedTuple):
    results: list  # for each prompt, as `tests.offline.run` gives them
    greedy: list  # the first token of each of the unscored prompts
    log: str


def sampling_params(index):
    """The logits have no say in the tokens, so one run of transformers judges every layout."""
    params = {"max_new_tokens": NEW, "ignore_eos": True}
    if index % 8 == 1:  # it repeats one token, so that some drafts are accepted
        return params | {"temperature": 0, "logit_bias": {index + 2: 100}}
    return params | {"temperature": 1e6, "sampling_seed": index}


def as_result(reply):
    meta = reply["meta_info"]
    tops = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
    found = [Logprob(0, [each[1] for each in top], [each[0] for each in top]) for top in tops]
    return SimpleNamespace(tokens=reply["output_ids"], prompt_logprobs=[], logprobs=found)


def ask(server):
    server.timeout = LAYOUT_SECONDS
    scored = server.call(
        "/generate",
        input_ids=PROMPTS,
        sampling_params=[sampling_params(index) for index in range(len(PROMPTS))],
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=20,
    )
    once = {"max_new_tokens": 1, "temperature": 0, "ignore_eos": True}
    unscored = server.call("/generate", input_ids=PROMPTS[UNSCORED], sampling_params=once)
    return list(map(as_result, scored)), [reply["output_ids"][0] for reply in unscored]


def server_command(folder, layout):
    flags = ["--model-path", str(folder), *LAYOUTS[layout].split()]
    options = parse_options(flags)
    shares_a_card = len(options.processes) > torch.cuda.device_count() or layout == SPOILED
    module = "tests.one_card" if shares_a_card else "finback.launch_server"
    settings = (
        "--port 0 --dtype bfloat16 --context-length 2048 --max-total-tokens 16384 "
        f"--max-running-requests {len(PROMPTS)} "
        f"--chunked-prefill-size {STEP_TOKENS * options.parallel.attn_dp_size}"
    )
    environment = ["env", "FINBACK_TEST_SPOIL=1"] if layout == SPOILED else []
    return [*environment, sys.executable, "-m", module, *flags, *settings.split()]


@contextmanager
def serving_until(deadline, command, log_path):
    """At the deadline the server and its ranks are killed, which ends any wait for them."""
    log = log_path.open("a")
    process = subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        start_new_session=True,
    )

    def kill():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def give_up():
        print("The test killed the server, as its time was up", file=log, flush=True)
        kill()

    timer = threading.Timer(deadline - time.monotonic(), give_up)
    timer.start()
    with log, process:
        try:
            with client_of(process) as server:
                yield server
        except Exception as error:
            error.add_note(f"The end of {log_path}:\n{log_path.read_text()[-2500:]}")
            raise
        finally:
            timer.cancel()
            kill()


def serve_layout(layout, folder, logs, last_deadline):
    start = time.monotonic()
    assert start < last_deadline, "no time was left for this layout: raise FINBACK_TEST_SECONDS"
    deadline = min(start + LAYOUT_SECONDS, last_deadline)
    log_path = logs / f"{layout}.log"
    with serving_until(deadline, server_command(folder, layout), log_path) as server:
        print(f"\n{layout} is ready after {time.monotonic() - start:.0f} s", flush=True)
        results, greedy = ask(server)
    print(f"\n{layout} has answered after {time.monotonic() - start:.0f} s", flush=True)
    return Served(results, greedy, log_path.read_text())


@pytest.fixture(scope="module")
def folder():
    with full_size("DeepSeek-V2-Lite", MODEL) as found:
        yield found


@pytest.fixture(scope="module")
def served(request, folder, tmp_path_factory):
    """A future for each selected layout. All end first, as transformers would crawl beside them."""
    selected = [
        item.callspec.params["layout"]
        for item in request.session.items
        if getattr(item, "function", None) is test_a_layout
    ]
    free_gpu_memory()
    logs = tmp_path_factory.mktemp("layouts")
    deadline = time.monotonic() + ALL_SECONDS
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        return {name: pool.submit(serve_layout, name, folder, logs, deadline) for name in selected}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(folder, served, layout):
    results, greedy, log = served[layout].result()
    ratio = error_ratio(LAYOUTS[layout], folder, "bfloat16", PROMPTS, results)
    assert (ratio <= ALLOWED).all()
    top_five = oracle_for(folder, "bfloat16", PROMPTS, results).ids
    for token, prompt, ids in zip(greedy, PROMPTS[UNSCORED], top_five[UNSCORED], strict=True):
        assert token in ids[len(prompt) - 1]
    assert log.count("Using the ordinary all-reduce") == (layout == SPOILED)
    assert ("differed from NCCL's" in log) == (layout == SPOILED)
    assert ("Fused all-reduce up to" in log) == (layout in FUSED)
    assert "Captured the CUDA graphs" in log

"""Weight updates under CUDA graphs: at full size from memory-backed files, and over NCCL."""

import os
import time

import pytest

from tests.accuracy import full_size
from tests.checkpoints import random_prompt, read_tensors
from tests.one_card import SHARED_CARD
from tests.servers import serve
from tests.trainer import Trainer, in_parts, trained

pytestmark = pytest.mark.gpu

UPDATE_SECONDS = 10


def answer(server):
    """Each of its forward passes is a graph's replay."""
    params = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}
    reply = server.call(
        "/generate", input_ids=random_prompt(200), sampling_params=params, return_logprob=True
    )
    return reply["meta_info"]["output_token_logprobs"]


def test_deepseek_v2_lite_is_updated_in_seconds_and_keeps_its_graphs(tmp_path):
    log = tmp_path / "log"
    with full_size("DeepSeek-V2-Lite", {}) as folder, log.open("w") as stderr:
        with serve("--model-path", folder) as server:
            wanted = answer(server)
        flags = ("--load-format", "dummy", "--enable-weight-updates")
        with serve("--model-path", folder, *flags, stderr=stderr) as server:
            assert answer(server) != wanted
            start = time.monotonic()
            server.call("/update_weights_from_disk", model_path=str(folder))
            found = answer(server)  # it is timed too, so a late capture would show
            seconds = time.monotonic() - start
    print(f"Updated and answered in {seconds:.1f} s")
    assert found == wanted
    assert log.read_text().count("Captured the CUDA graphs") == 1
    assert seconds < UPDATE_SECONDS


def test_a_trainer_sends_over_nccl(checkpoint, tmp_path, monkeypatch):
    """NCCL refuses two ranks of one host on one GPU, so the server claims a host of its own."""
    for name, value in (SHARED_CARD | {"NCCL_SOCKET_IFNAME": "=lo"}).items():
        monkeypatch.setenv(name, value)
    first = checkpoint("wide-qwen2")
    flags = ("--enable-weight-updates", "--max-total-tokens", 4096, "--dist-timeout", 60)
    with serve("--model-path", first, *flags, env=os.environ | {"NCCL_HOSTID": "server"}) as server:
        as_started = answer(server)
        server.call("/update_weights_from_disk", model_path=str(trained(first, tmp_path)))
        assert answer(server) != as_started
        trainer = Trainer(server.call, num_ranks=1, backend="nccl")
        for part in in_parts(read_tensors(first), 3):
            trainer.send({name: tensor.cuda() for name, tensor in part.items()})
        trainer.leave()
        assert answer(server) == as_started

"""Weight updates, from disk and from a trainer: this process, over gloo."""

import json
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import finback
from tests.answers import check_prompts
from tests.checkpoints import (
    oracle_logprobs,
    random_prompt,
    read_tensors,
    write_copy,
    write_quantised,
)
from tests.mtp import MTP, write_with_mtp
from tests.packers import FORMATS
from tests.scripted import scripted
from tests.servers import EXACT, serve
from tests.trainer import Trainer, in_parts, trained

FLAGS = [*EXACT, "--enable-weight-updates", "--max-total-tokens", 2048, "--log-level", "error"]
PROMPTS = [random_prompt(130, seed) for seed in range(2)]  # one for each of two schedulers
LONG = 100  # tokens, which take many times longer than a call
NORM = "model.norm.weight"


def greedy(prompt, new):
    params = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True}


def answers(server, folder):
    """Every logprob's bits, of prompts that must not be cached. They are left in the cache."""
    # In turn, as the last bits depend on which prompts share a step.
    replies = [check_prompts(server, folder, [each], 3, -1)[0] for each in PROMPTS]
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 0]
    return [reply["meta_info"]["output_top_logprobs"] for reply in replies]


def fits(folder, prompt, reply):
    """For each token, whether its logprob is this checkpoint's, with no KV from another."""
    tokens = reply["output_ids"]
    wanted = oracle_logprobs(folder, prompt + tokens)[len(prompt) - 1 : -1]
    found = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
    return ((wanted[range(len(tokens)), tokens] - found).abs() < 5e-4).tolist()


@contextmanager
def in_flight(server, prompt, new=LONG):
    """Yields once the request has a token. Afterwards the dictionary is its last chunk."""
    with server.stream("POST", "/generate", json=greedy(prompt, new) | {"stream": True}) as stream:
        chunks = (line[6:] for line in stream.iter_lines() if line.startswith("data: {"))
        reply = json.loads(next(chunks))
        yield reply
        for chunk in chunks:
            reply |= json.loads(chunk)


def count_made(server):
    return int(server.metric("generation_tokens_total"))


def refusal(server, route, status=400, **body):
    reply = server.post(route, json=body)
    assert (reply.status_code, reply.json()["success"]) == (status, False), reply.text
    return reply.json()["message"]


def version_of(reply):
    return reply["meta_info"]["weight_version"]


def version(server):
    return server.get("/get_weight_version").json()["weight_version"]


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 2 --enable-hierarchical-cache --speculative-algorithm NEXTN",
        "--dp-size 2",
        "--tp 2 --ep-size 2 --enable-dp-attention --dp-size 2",
    ],
)
def test_an_updated_server_answers_as_a_new_one(checkpoint, tmp_path, layout):
    first = write_with_mtp(checkpoint("four-layer-glm-flash"), tmp_path / "first")
    second = trained(first, tmp_path / "second")
    prompt = PROMPTS[0]
    with serve("--model-path", first, *FLAGS, *layout.split()) as server:
        as_started = answers(server, first)

        # With no pause, an open request ends on the old weights.
        with in_flight(server, prompt, new=20) as reply:
            server.call("/update_weights_from_disk", model_path=str(second), weight_version="2")
        assert fits(first, prompt, reply) == [True] * 20
        assert (version_of(reply), version(server)) == ("default", "2")
        assert server.metric("hicache_host_used_tokens") == 0
        assert answers(server, second) != as_started

        # slime's calls. It may train without the MTP layer.
        trainer = Trainer(server.call, num_ranks=2)
        tensors = {name: each for name, each in read_tensors(first).items() if MTP not in name}
        before = count_made(server)
        with in_flight(server, prompt) as reply:
            server.call("/pause_generation", mode="retract")
            old = count_made(server) - before
            assert server.get("/flush_cache").status_code == 200
            for part in in_parts(tensors, 3):
                assert version(server) == "2"
                trainer.send(part, weight_version="3")
            assert count_made(server) - before == old < LONG
            server.call("/continue_generation")
        assert fits(second, prompt, reply)[:old] == [True] * old
        assert fits(first, prompt, reply)[old:] == [True] * (LONG - old)
        assert version_of(reply) == version(server) == "3"
        assert server.get("/flush_cache").status_code == 200
        assert answers(server, first) == as_started

        # A request that keeps its KV goes on where it was.
        with in_flight(server, prompt, new=20) as reply:
            server.call("/pause_generation", mode="in_place")
            server.call("/continue_generation")
        assert fits(first, prompt, reply) == [True] * 20

        # Under expert parallelism only one rank sees this mistake.
        expert = "model.layers.2.mlp.experts.63.up_proj.weight"
        broken = write_copy(
            second, tmp_path / "bad", read_tensors(second) | {expert: torch.ones(2)}
        )
        assert expert in refusal(server, "/update_weights_from_disk", model_path=str(broken))
        trainer.leave()
        assert server.get("/flush_cache").status_code == 200
        assert answers(server, first) == as_started


@pytest.mark.xdist_group("updates")
class TestOneRank:
    """On one server, whose head is tied to its embedding."""

    @pytest.fixture(scope="class")
    def folders(self, checkpoint, tmp_path_factory):
        first = checkpoint("llama-3.2")
        return first, trained(first, tmp_path_factory.mktemp("second"))

    @pytest.fixture(scope="class")
    def started(self, folders):
        limits = ["--watchdog-timeout", 4, "--dist-timeout", 4, "--max-running-requests", 2]
        with serve("--model-path", folders[0], *FLAGS, *limits) as server:
            yield server

    @pytest.fixture
    def server(self, started, folders):
        started.call("/update_weights_from_disk", model_path=str(folders[0]), weight_version="1")
        return started

    def test_a_pause_aborts_and_holds_and_a_long_update_is_no_hang(self, server, folders):
        first, second = folders
        with in_flight(server, PROMPTS[0], new=1500) as aborted:
            assert server.post("/pause_generation").json()["status"] == "ok"
        assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
        assert all(fits(first, PROMPTS[0], aborted))
        with ThreadPoolExecutor() as pool:
            held = pool.submit(server.call, "/generate", **greedy(PROMPTS[0], 3))
            dropped = pool.submit(server.call, "/generate", **greedy([5], 3), rid="dropped")
            server.await_metric("num_queue_reqs", 2)
            server.post("/abort_request", json={"rid": "dropped"})
            assert dropped.result()["output_ids"] == []
            server.await_metric("num_queue_reqs", 1)
            time.sleep(5)  # in silence, for more than --watchdog-timeout
            trainer = Trainer(server.call, num_ranks=1)
            tensors = read_tensors(second)
            sent = trainer.announce(tensors, weight_version="2")
            for tensor in tensors.values():
                time.sleep(9 / len(tensors))  # in all, more than both timeouts together
                for route in ("/health", "/health_generate", "/flush_cache"):
                    assert server.get(route).status_code == 200
                trainer.broadcast([tensor])
            sent.result()
            trainer.leave()
            assert not held.done()
            server.call("/continue_generation")
        assert fits(second, PROMPTS[0], held.result()) == [True] * 3
        assert (version_of(aborted), version_of(held.result())) == ("1", "2")

    def test_kv_that_is_kept_in_place_reaches_no_other_request(self, server, folders):
        _, second = folders
        with ThreadPoolExecutor() as pool:
            with in_flight(server, PROMPTS[0], 400) as kept, in_flight(server, PROMPTS[1], 400):
                waiting = pool.submit(server.call, "/generate", **greedy(PROMPTS[0], 3))
                server.await_metric("num_queue_reqs", 1)
                server.call("/pause_generation", mode="in_place")
                assert server.get("/flush_cache").status_code == 400
                server.call("/update_weights_from_disk", model_path=str(second))
                server.call("/continue_generation")
            assert fits(second, PROMPTS[0], waiting.result()) == [True] * 3
        assert len(kept["output_ids"]) == 400
        assert not all(fits(second, PROMPTS[0], kept)[-20:])
        replies = check_prompts(server, second, PROMPTS, new=3, logprob_start_len=-1)
        assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [128, 0]

    def test_a_bad_checkpoint_changes_nothing(self, server, folders, tmp_path):
        first, second = folders
        tensors = read_tensors(second)
        head = {"lm_head.weight": -tensors["model.embed_tokens.weight"]}
        cases = {
            f"lacks {NORM}": ({name: t for name, t in tensors.items() if name != NORM}, None),
            f"{NORM} has shape (3,)": (tensors | {NORM: torch.ones(3)}, None),
            "lm_head.weight differs from the embedding": (tensors | head, None),
            "rope settings": (tensors, {"rope_theta": 1234.0}),
        }
        for index, (cause, case) in enumerate(cases.items()):
            folder = write_copy(second, tmp_path / str(index), *case)
            assert cause in refusal(server, "/update_weights_from_disk", model_path=str(folder))
        (folder / "config.json").unlink()
        (folder / "model.safetensors").write_bytes(b"cut short")
        for path, cause in ((folder, "damaged"), (tmp_path / "none", "is not a folder")):
            assert cause in refusal(server, "/update_weights_from_disk", model_path=str(path))
        assert "mode" in refusal(server, "/pause_generation", mode="sleep")
        assert version(server) == "1"
        answers(server, first)

    def test_no_request_runs_between_a_trainers_calls(self, server, folders):
        first, second = folders
        trainer = Trainer(server.call, num_ranks=1)
        tensors = read_tensors(second)
        head = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
        early, late = in_parts(tensors, 2)
        with ThreadPoolExecutor() as pool:
            trainer.send(head, weight_version="2")
            held = pool.submit(server.call, "/generate", **greedy(PROMPTS[0], 3))
            server.await_metric("num_queue_reqs", 1)
            trainer.send(in_parts(read_tensors(first), 2)[0], weight_version="2")
            trainer.send(late, weight_version="3")  # so the other half no longer counts
            assert min(early) in refusal(server, "/continue_generation")
            for wrong in ({NORM: torch.ones(3)}, {"model.unknown": torch.ones(3)}):
                with pytest.raises(AssertionError, match=min(wrong)):
                    trainer.send(early | wrong)
            assert version(server) == "1" and not held.done()
            trainer.send(early, weight_version="3")
        assert fits(second, PROMPTS[0], held.result()) == [True] * 3
        assert version_of(held.result()) == "3"
        trainer.leave()
        empty = {"names": [], "dtypes": [], "shapes": [], "group_name": trainer.name}
        assert "no group" in refusal(server, "/update_weights_from_distributed", **empty)

    def test_a_trainer_that_never_comes_holds_up_nobody(self, server, folders):
        with socket.socket() as unheard, ThreadPoolExecutor() as pool:
            unheard.bind(("127.0.0.1", 0))
            host, port = unheard.getsockname()
            group = {"master_address": host, "master_port": port, "rank_offset": 1}
            route = "/init_weights_update_group"
            assert "at least 2" in refusal(server, route, **group, world_size=1)
            assert "needs GPUs" in refusal(server, route, **group, world_size=2)
            joining = pool.submit(refusal, server, route, **group, world_size=2, backend="gloo")
            time.sleep(0.5)
            server.call("/generate", **greedy([5], 2))
            assert not joining.done()
            assert "cannot join the trainer" in joining.result()
        answers(server, folders[0])

    def test_the_manuals_example_runs(self, server, folders, capsys):
        page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
        (example,) = re.findall(r"(?s)```python\n(.*?)```", page)
        example = example.replace(":30000", f":{server.base_url.port}")
        exec(example.replace("/checkpoints/step-1", str(folders[1])), {})
        assert capsys.readouterr().out == "step-1\n"
        answers(server, folders[1])


def test_a_trainer_that_dies_in_a_call_ends_the_server(checkpoint):
    folder = checkpoint("llama-3.2")
    with serve("--model-path", folder, *FLAGS, stderr=subprocess.PIPE) as server:
        trainer = Trainer(server.call, num_ranks=1)
        tensors = read_tensors(folder)
        reply = trainer.announce(tensors)
        trainer.broadcast(list(tensors.values())[:3])
        with ThreadPoolExecutor() as pool:
            held = pool.submit(server.post, "/generate", json=greedy([5], 2))
            server.await_metric("num_queue_reqs", 1)
            trainer.die()
        assert held.result().status_code == 500
        assert "failed midway" in str(reply.exception())
        assert server.process.wait(15) == 1
        assert "finback: a weight update failed midway" in server.process.stderr.read()


def test_an_engine_takes_fp8_in_parts_and_ends_if_the_rest_never_comes(checkpoint, tmp_path):
    source = checkpoint("wide-qwen2")
    first, _ = write_quantised(source, tmp_path / "1", *FORMATS["blocks"])
    second, _ = write_quantised(
        trained(source, tmp_path / "new"), tmp_path / "2", *FORMATS["blocks"]
    )
    flags = {"device": "cpu", "max_total_tokens": 1024, "dist_timeout": 3}
    with finback.Engine(first, enable_weight_updates=True, **flags) as engine:

        def answer():
            return engine.generate(**greedy(PROMPTS[0], 3))["meta_info"]["output_token_logprobs"]

        as_started = answer()
        engine.update_weights_from_disk(second, weight_version="2")
        assert engine.get_weight_version() == "2" and answer() != as_started
        trainer = Trainer(lambda route, **body: getattr(engine, route[1:])(**body), num_ranks=1)
        early, late = in_parts(read_tensors(first), 2)
        engine.pause_generation()
        trainer.send(early)
        with pytest.raises(ValueError, match="partly old and partly new"):
            engine.continue_generation()
        trainer.send(late, weight_version="3")
        engine.continue_generation()
        assert engine.get_weight_version() == "3" and answer() == as_started
        trainer.send(early)
        trainer.leave()
        with pytest.raises(RuntimeError, match="has failed"):
            answer()
        with pytest.raises(RuntimeError, match=r"did not arrive within 3 s \(--dist-timeout\)"):
            engine.continue_generation()


def test_without_the_flag_every_call_is_refused(checkpoint):
    """The scripted engine has no control calls, so one that reached it would be a 500."""
    folder = checkpoint("llama-3.2")
    routes = (
        "/pause_generation", "/continue_generation", "/update_weights_from_disk",
        "/init_weights_update_group", "/update_weights_from_distributed",
        "/destroy_weights_update_group",
    )  # fmt: skip
    with scripted(model_path=folder) as server:
        for route in routes:
            assert "--enable-weight-updates" in refusal(server, route, model_path=str(folder))
        assert version(server) == version_of(server.call("/generate", input_ids=[5])) == "default"

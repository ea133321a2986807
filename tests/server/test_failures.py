"""Hostile requests and odd files, against real servers. `test_lifecycle` has signals and deaths."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import finback
from finback.config import StartupError
from tests.checkpoints import random_prompt, read_tensors, write_copy
from tests.offline import answer
from tests.servers import EXACT, assert_gone, children_of, launch, listening, serve

pytestmark = pytest.mark.xdist_group("failures")

POISON, GREEDY = 7, {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
TEMPLATE = "{% for m in messages %}\n{{ m.content }} t9\n{% endfor %}"
QUESTION = [{"role": "user", "content": "t5"}]


def clean_prompt(length):
    return [token + (token == POISON) for token in random_prompt(length)]


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    """One token's embedding is NaN."""
    tensors, folder = read_tensors(checkpoint("llama-3")), tmp_path_factory.mktemp("poisoned")
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    tensors["lm_head.weight"][POISON] = 0
    write_copy(checkpoint("llama-3"), folder, tensors)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    flags = ("--log-requests", "--api-key", "hush", "--stream-interval", 8)
    with (
        open(folder / "log", "w") as log,
        serve("--model-path", folder, *EXACT, *flags, stderr=log) as started,
    ):
        started.headers["x-api-key"], started.log = "hush", folder / "log"
        yield started


def test_logits_that_are_not_finite_fail_one_request_and_leave_nothing_cached(server):
    def ask(prompt, **fields):
        return server.post(
            "/generate", json={"input_ids": prompt, "sampling_params": GREEDY} | fields
        )

    good, bad = clean_prompt(70), [*clean_prompt(130), POISON, 5]
    alone = ask(good).json()["output_ids"]
    with ThreadPoolExecutor(3) as pool:
        beside = pool.submit(ask, good)
        failed = pool.submit(ask, bad)
        stream = pool.submit(ask, bad, stream=True)
    assert beside.result().json()["output_ids"] == alone
    assert failed.result().status_code == 500 and "not finite" in failed.result().text
    assert "not finite" in stream.result().text and "[DONE]" not in stream.result().text
    assert ask(bad[:130]).json()["meta_info"]["cached_tokens"] == 0
    server.await_metric("num_used_tokens", 0)


@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
def test_a_huge_text_is_refused_quickly_and_stalls_no_probe(server, route):
    with ThreadPoolExecutor(1) as pool:
        start = time.monotonic()
        asking = pool.submit(server.post, route, json={"prompt": "t5 " * 10**7})
        while not asking.done():
            assert server.get("/health").elapsed.total_seconds() < 2
            time.sleep(0.05)
    assert asking.result().status_code == 400 and time.monotonic() < start + 15


def test_a_reused_request_id_mixes_nothing_up(server):
    def ask(length):
        return server.call(
            "/generate", input_ids=clean_prompt(length), sampling_params=GREEDY, rid="same"
        )["output_ids"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(1, 5))) == list(map(ask, range(1, 5)))


def test_a_request_cannot_replace_the_template(server):
    def count(**fields):
        return server.call("/tokenize", messages=QUESTION, **fields)["tokens"]

    hostile = {"chat_template": "{{ 't3 ' * 9 }}", "messages": []}
    assert count(chat_template_kwargs=hostile) == count()
    assert server.post("/tokenize", json={"messages": QUESTION, "chat_template": "t3"}).is_error


def test_the_log_has_no_forged_line_and_no_key(server):
    reply = server.post("/v1/completions", json={"prompt": "t5\nERROR forged", "max_tokens": 1})
    server.get("/health")
    (line,) = [line for line in server.log.read_text().splitlines() if "forged" in line]
    assert reply.headers["x-request-id"] in line
    assert "hush" not in server.log.read_text() + server.get("/server_info").text


def test_a_stream_interval_groups_tokens(server):
    reply = server.post(
        "/generate", json={"input_ids": [5], "sampling_params": GREEDY, "stream": True}
    )
    assert 2 <= reply.text.count("output_ids") <= 4


def test_one_node_listens_only_on_its_http_port(server):
    pids = [server.process.pid, *children_of(server.process.pid)]
    assert listening(pids) == {("127.0.0.1", server.base_url.port)}


def test_nothing_is_unpickled():
    unsafe = re.compile(
        r"import pickle|_pyobj|_object\w*\(\[|dist\.\w+_object|torch\.load"
        r"|(import|from) multiprocessing"
    )
    sources = Path(finback.__file__).parent.rglob("*.py")
    assert [path for path in sources if unsafe.search(path.read_text())] == []


def test_a_second_signal_stops_at_once_and_a_long_prompt_may_be_cut(checkpoint):
    with serve("--model-path", checkpoint("llama-3"), *EXACT, "--allow-auto-truncate") as server:
        usage = server.call("/v1/completions", prompt="t5 " * 9000)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (8191, 1)
        ranks = children_of(server.process.pid)
        body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "n": 64}
        with server.stream("POST", "/v1/completions", json=body | {"stream": True}):
            server.process.terminate()
            assert server.get("/health").status_code == 503
            server.process.terminate()
            assert server.process.wait(8) == 0
        assert_gone(ranks)


def test_ranks_end_with_a_parent_that_is_killed_while_they_start(checkpoint):
    with launch("--model-path", checkpoint("llama-3"), *EXACT, "--tp", 2) as process:
        while len(ranks := children_of(process.pid)) < 2:
            time.sleep(0.01)
    assert_gone(ranks)


def linked(source, folder):
    """As the hub's cache has it: links to files with other names."""
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    return folder


def test_links_stray_files_and_no_index_load_the_same(checkpoint, tmp_path):
    source = checkpoint("v2-lite")
    wanted, folder = answer(source), linked(source, tmp_path)
    (folder / "generation_config.json").unlink()
    (folder / "._model.safetensors").write_bytes(b"left by macOS")
    (folder / "copy.safetensors").symlink_to(next(source.glob("*.safetensors")))
    assert answer(folder) == wanted
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(StartupError, match="is stored twice"):
        answer(folder)
    (folder / "copy.safetensors").unlink()
    assert answer(folder) == wanted

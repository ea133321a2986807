"""Prefixes that the pool has no room for come back from host memory, and change no answer."""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch

from finback.config import PAGE, StartupError
from finback.config.roofline import GIB
from finback.engine.messages import Sampling, Submit
from finback.engine.runner import host_cache, slabs
from finback.engine.scheduler import copies
from finback.engine.startup import host_tier
from finback.engine.step import PageCopy
from finback.server.flags import parse_options
from tests.checkpoints import oracle_logprobs, random_prompt
from tests.engine.pretend import alone, engine, prompt_of
from tests.offline import run, start_runner
from tests.servers import EXACT, serve

SMALL = {"max_total_tokens": 16 * PAGE, "max_running_requests": 8, "chunked_prefill_size": 128}


def cached(loop, submit):
    result = run(loop, {0: [submit]})[submit.id]
    assert result.tokens == alone(submit)[0]
    return result.cached


def turn(family, length=200, salt=""):
    return Submit(family, prompt_of(family, length), Sampling(3), cache_salt=salt)


@pytest.mark.parametrize("seed", range(24))
def test_returning_conversations_with_late_copies(seed, monkeypatch):
    """Their pages are more than the pool holds, so many turns are restored."""
    if seed % 4 < 2:
        monkeypatch.setattr(copies, "MAX_PAGES_IN_FLIGHT", 1)
    rng = np.random.default_rng(seed)
    windows = (None, 9) if seed >= 18 else (None,)
    loop, device = engine(
        pages=rng.choice([6, 10]) + 4 * (len(windows) - 1),
        windows=windows,
        chunk=rng.choice([50, 1000]),
        drafts=[(0, False), (3, False), (3, True)][seed % 3],
        host_pages=rng.choice([12, 40]),
        copy_delay=rng.choice([2, 20, 1000]),
    )
    if seed % 2:  # the rank that is asked may be far ahead of the others
        device.copies_done = lambda: loop.scheduler.kv.pool.copies._count
    scheduler = loop.scheduler
    submits = {}
    found = defaultdict(list)
    aborted = set()
    while len(submits) < 120 or not loop.idle:
        if len(submits) < 120 and len(scheduler.waiting) < 2 and rng.random() < 0.3:
            prompt = prompt_of(rng.integers(6), rng.choice([60, 129, 190]), rng.choice([0, 5]))
            sampling = Sampling(int(rng.choice([1, 8, 70])))
            submit = Submit(len(submits), prompt, sampling, priority=int(rng.integers(2)))
            submits[submit.id] = submit
            scheduler.submit(submit)
        if scheduler.table.row_of and rng.random() < 0.02:
            victim = rng.choice(list(scheduler.table.row_of))
            aborted.add(victim)
            scheduler.abort(victim)
        if rng.random() < 0.002:
            rng.choice([scheduler.kv.flush, scheduler.kv.forget])()
        update = loop.advance()
        for number, token in zip(update.ids, update.tokens, strict=True):
            found[number].append(token)
    for number, submit in submits.items():
        wanted = alone(submit)[0]
        assert found[number] == (wanted[: len(found[number])] if number in aborted else wanted)
    assert scheduler.report().load.restored_tokens >= 10 * PAGE
    assert scheduler.kv.pool.available == scheduler.kv.pool.size


@pytest.mark.parametrize("drafts", [(0, False), (3, True)])
def test_the_host_keeps_the_paths_that_were_used_last(drafts):
    loop, _ = engine(pages=4, host_pages=8, copy_delay=1000, drafts=drafts)
    found = [cached(loop, turn(family)) for family in (0, 1, 0, 2, 0, 1)]
    assert found == [0, 0, 192, 0, 192, 128]
    assert loop.scheduler.report().load.restored_tokens == 192 + 192 + 128


def test_salts_and_flushes_hold_on_the_host():
    loop, _ = engine(pages=4, host_pages=20)
    assert [cached(loop, turn(0, salt=salt)) for salt in "aba"] == [0, 0, 192]
    loop.scheduler.kv.flush()
    assert [cached(loop, turn(0, salt=salt)) for salt in "ba"] == [0, 0]


def test_others_run_while_a_request_waits_for_its_pages():
    loop, device = engine(pages=6, host_pages=20, copy_delay=10)
    for family in (0, 1, 2):
        cached(loop, turn(family))
    other = Submit(9, [1], Sampling(60))
    results = run(loop, {0: [other], 20: [turn(0)]})
    assert results[0].cached == 192 and results[0].tokens == alone(turn(0))[0]
    assert 30 <= results[0].last_step < results[9].last_step <= 62
    assert [len(step.counts) for step in device.steps[-40:-30]] == [1] * 10


def test_a_page_is_saved_only_once():
    loop, device = engine(pages=4, host_pages=20, copy_delay=1000)
    made = []
    copy = device.copy
    device.copy = lambda each: (made.append(each), copy(each))
    for family in (0, 1, 0, 1):
        cached(loop, turn(family))
    assert sum(len(each.pages) for each in made if each.to_host) == 6


def test_requests_that_finish_together_share_a_copy():
    loop, device = engine(pages=20, host_pages=20)
    device.copy = mock.Mock(wraps=device.copy)
    run(loop, {0: [turn(family, length=PAGE + 1) for family in (0, 1)]})
    (call,) = device.copy.call_args_list
    assert len(call.args[0].pages) == 2


@pytest.mark.parametrize("other_tokens", [1, 40])
def test_a_long_context_is_saved_a_piece_at_a_time(monkeypatch, other_tokens):
    """Beside another request's steps, or while the engine has nothing else to do."""
    monkeypatch.setattr(copies, "MAX_PAGES_IN_FLIGHT", 2)
    loop, device = engine(pages=20, host_pages=20, copy_delay=3)
    in_flight = []
    copy = device.copy

    def noting(each):
        copy(each)
        in_flight.append(sum(len(late.pages) for late, _ in device.late_copies))

    device.copy = noting
    run(loop, {0: [turn(0, length=9 * PAGE), Submit(9, [1], Sampling(other_tokens))]})
    assert in_flight == [2, 2, 2, 2, 1]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama-3", {}),
        ("llama-3", {"kv_cache_dtype": "fp8_e4m3", "speculative_algorithm": "NGRAM"}),
        ("eight-v3", {}),
    ],
)
def test_restored_bytes_equal_the_saved_ones(checkpoint, monkeypatch, model, options):
    monkeypatch.setattr(host_cache, "STAGED_BYTES", 200_000)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 300_000)
    runner = start_runner(
        checkpoint(model), dtype="float32", enable_hierarchical_cache=True, **SMALL, **options
    )
    tensors = [tensor.view(torch.uint8) for tensor in runner.cache.tensors]
    if runner.drafter:
        tensors.append(runner.drafter._history[:-1].view(-1, PAGE))
    for tensor in tensors:
        tensor.random_(256)
    wanted = [tensor.clone() for tensor in tensors]
    sources, targets = [9, 2, 15, 0, 7], [3, 9, 1, 14, 4]
    host_pages = [47, 0, 5, 6, 20]
    for tensor in wanted:
        tensor[targets] = tensor[sources]
    runner.copy(PageCopy(1, sources, host_pages, to_host=True))
    runner.copy(PageCopy(2, targets, host_pages, to_host=False))
    runner.host_cache.await_copy(2)
    assert all(map(torch.equal, tensors, wanted))
    assert runner.copies_done() == 2


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama-3", "--tp 2 --speculative-algorithm NGRAM"),
        ("eight-v3", "--tp 2"),
        ("eight-v3", "--tp 4 --attn-dp-size 2"),
    ],
)
def test_a_served_answer_is_the_same_after_a_restore(checkpoint, model, flags):
    folder = checkpoint(model)
    tier = ["--enable-hierarchical-cache", "--hicache-ratio", 5, "--max-total-tokens", 4 * PAGE]
    prompts = [random_prompt(200, seed) for seed in range(5)]
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    with serve("--model-path", folder, *EXACT, *tier, *flags.split()) as server:
        for cached_tokens in (0, 192):
            replies = server.call(
                "/generate", input_ids=prompts, sampling_params=params, return_logprob=True
            )
            for prompt, reply in zip(prompts, replies, strict=True):
                meta = reply["meta_info"]
                wanted = oracle_logprobs(folder, prompt + reply["output_ids"])[-9:-1].max(-1)
                found = torch.tensor([entry[0] for entry in meta["output_token_logprobs"]])
                assert meta["cached_tokens"] == cached_tokens
                assert reply["output_ids"] == wanted.indices.tolist()
                torch.testing.assert_close(found, wanted.values, atol=5e-4, rtol=0)
        assert server.metric("load_back_tokens_total") == 5 * 192
        assert server.metric("hicache_host_used_tokens") == 5 * 192
        assert server.metric("hicache_host_total_tokens") == 5 * server.metric(
            "max_total_num_tokens"
        )


@pytest.mark.parametrize(
    ("options", "free_pages", "pages"),
    [
        ({}, 1000, 48),
        ({}, 60, 30),
        ({"hicache_ratio": 2.5}, 60, 40),
        ({"hicache_ratio": 2.0, "hicache_size": 50.5}, 60, 50),
        ({"disable_radix_cache": True}, 1000, 0),
    ],
)
def test_its_size(checkpoint, monkeypatch, options, free_pages, pages):
    """The sizes here count pages, whose bytes are made a GB."""
    monkeypatch.setattr(host_tier, "host_page_bytes", lambda *_: 10**9)
    monkeypatch.setattr(host_tier, "free_host_memory", lambda: free_pages * 10**9)
    runner = start_runner(
        checkpoint("llama-3"), device="cpu", enable_hierarchical_cache=True, **SMALL, **options
    )
    assert runner.host_cache.num_pages == pages


@pytest.mark.parametrize(
    ("flags", "on_cpu", "on_gpu"),
    [([], 0, 30), (["--enable-hierarchical-cache"], 30, 30), (["--disable-hierarchical"], 0, 0)],
)
def test_it_is_the_default_on_a_gpu(flags, on_cpu, on_gpu):
    options = parse_options(["--model-path", "any", *flags])
    assert host_tier.asked_host_pages(options, 10, 1, on_gpu=False) == on_cpu
    assert host_tier.asked_host_pages(options, 10, 1, on_gpu=True) == on_gpu


def test_a_size_that_the_machine_lacks_is_refused(checkpoint, monkeypatch):
    monkeypatch.setattr(host_tier, "free_host_memory", lambda: GIB)
    with pytest.raises(StartupError, match=r"needs 1\.9 GiB.*1\.0 free: lower --hicache-size"):
        start_runner(
            checkpoint("llama-3"), device="cpu", enable_hierarchical_cache=True, hicache_size=2
        )

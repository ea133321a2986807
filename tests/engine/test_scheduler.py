"""The scheduler with no model, on a pretend device."""

import tracemalloc
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.arrays import cdiv
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.messages import (
    Abort,
    Control,
    FlushCache,
    Grammar,
    Sampling,
    StopProfile,
    Submit,
    decode_batch,
    encode_batch,
)
from finback.engine.scheduler.admission import DECAY_STEPS
from finback.engine.scheduler.page_pool import PagePool
from finback.engine.scheduler.request import Request
from tests.engine.pretend import STOP, VOCAB, alone, engine, prompt_of
from tests.offline import run


@st.composite
def requests(draw, max_length):
    shared = draw(st.sampled_from([1, 36, 55, 63, 64, 65, 128, 150]))
    prompt = prompt_of(draw(st.integers(0, 2)), shared, draw(st.sampled_from([0, 0, 1, 30])))
    near_a_pages_end = st.integers(-4, 4).map(lambda past: (past - len(prompt)) % PAGE)
    max_tokens = draw(st.sampled_from([0, 1, 2, 20, 70, 140]) | near_a_pages_end)
    max_tokens = min(max_tokens, max_length - len(prompt))
    sampling = Sampling(
        max_tokens,
        stop_tokens=frozenset(draw(st.sampled_from([[], [STOP]]))),
        repetition_penalty=draw(st.sampled_from([1.0, float(len(prompt))])),
    )
    logprobs = draw(st.sampled_from([(None, None), (None, None), (0, None), (0, 1), (0, 70)]))
    salt = draw(st.sampled_from(["", "", "", "salt"]))
    priority = draw(st.sampled_from([0, 0, 1]))
    arrival = draw(st.integers(0, 40))
    return SimpleNamespace(
        submit=Submit(0, prompt, sampling, *logprobs, salt, priority),
        at=arrival,
        abort=draw(st.none() | st.none() | st.integers(arrival, arrival + 80)),
    )


def erratic_seconds(seed):
    """Costs by which the number of drafts jumps from step to step."""
    rng = np.random.default_rng(seed)
    return lambda tokens: 1 + tokens * rng.choice([0, 100])


def slow_chunks(start, count):
    """Costs by which later chunks are cut, put off, or overrun their step."""
    return (start * (count + 10) + 10 * count) * 1e-4


@st.composite
def scenes(draw, tables, page_spans=(1,)):
    windows = draw(st.sampled_from(tables))
    pages = draw(st.sampled_from([4, 4, 5, 6, 8, 12])) + 4 * (len(windows) - 1)
    drafts = draw(st.sampled_from([(0, False), (3, False), (3, True), (1, True), (7, False)]))
    max_length = pages // len(windows) * PAGE - 2 * drafts[0]
    return SimpleNamespace(
        options={
            "pages": pages,
            "windows": windows,
            "page_tokens": PAGE * draw(st.sampled_from(page_spans)),
            "running": draw(st.integers(1, 8)),
            "chunk": draw(st.sampled_from([7, 64, 100, 1000])),
            "conservativeness": draw(st.sampled_from([0.0, 0.1, 1.0])),
            "prefix_caching": draw(st.sampled_from([True, True, False])),
            "drafts": drafts,
            "wrong_every": draw(st.sampled_from([2, 3, 7])),
            "step_seconds": draw(st.just(np.ones_like) | st.integers(0, 9).map(erratic_seconds)),
            "chunk_seconds": draw(st.sampled_from([lambda start, count: 0, slow_chunks])),
            "host_pages": draw(st.sampled_from([0, 2, 7, 16, 40])),
            "copy_delay": draw(st.sampled_from([0, 1, 5, 1000])),
        },
        steps_since_retraction=draw(st.sampled_from([0, DECAY_STEPS])),
        forget_at=draw(st.none() | st.integers(0, 80)),
        flush_at=draw(st.none() | st.integers(0, 80)),
        crowded=draw(st.booleans()),
        traffic=draw(st.lists(requests(max_length), min_size=1, max_size=12)),
    )


def press_on_the_pool(scheduler, step):
    """Admission errs at the margin, so offer for one step a prompt that is a page too long."""
    scheduler.abort(-step)
    pages = scheduler.kv.pool.available + 1
    length = cdiv(pages, len(scheduler.limits.windows)) * PAGE - 20
    if step < 150 and length < scheduler.limits.max_length:
        scheduler.submit(Submit(-step - 1, [step % VOCAB] * length, Sampling(1)))


def assert_eviction_takes_leaves(pool):
    nodes = pool._node_by_page.values()
    assert {node.edge: node for node in (*nodes, *pool.host.pages)} == pool._node_by_edge
    assert all(node.page == page for page, node in pool._node_by_page.items())
    page_of = {node.id: node.page for node in nodes}
    turns = {page: turn for turn, page in enumerate(pool._evictable)}
    for node in nodes:
        assert (node.page in turns) == (pool._ref_counts[node.page] == 0)
        parent, _ = node.edge
        if isinstance(parent, int):
            assert parent in page_of
            above = page_of[parent]
            assert above not in turns or turns.get(node.page, pool.size) < turns[above]


def assert_the_host_is_whole(pool):
    host = pool.host
    assert sorted([*host.pages.values(), *host._free]) == list(range(host.size))
    turns = {node.id: turn for turn, node in enumerate(host.pages)}
    for node in host.pages:
        parent, _ = node.edge
        assert not isinstance(parent, int) or turns[node.id] < turns[parent]
        assert node.page is None or pool._node_by_page[node.page] is node


def assert_all_cached(kv, submit, output):
    output = output[:1] if kv._limits.invariant else output
    turn = Submit(0, submit.prompt + output, Sampling(1), cache_salt=submit.cache_salt)
    page_tokens = kv.page_tables[0].page_tokens
    wanted = (len(turn.prompt) - 1) // page_tokens * page_tokens
    assert kv.match(Request(turn, 0, None)).num_tokens == wanted


@settings(derandomize=True, deadline=None, max_examples=400)
@given(scenes([(None,), (None,), (None, 9), (None, 65), (64,), (70, 3)]))
def test_no_answer_changes_and_no_page_is_lost(scene):
    play(scene)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(scenes([(None, 9), (None, 65)], page_spans=(2, 3)))
def test_no_answer_changes_and_no_wide_page_is_lost(scene):
    play(scene)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(scenes([(None,)]), st.sampled_from([64, 100, 1000]), st.sampled_from([1, 100]))
def test_with_invariance_each_token_has_one_kernel(scene, chunk, longest_rows):
    scene.options |= {"invariant": True, "chunk": chunk}
    pages = property(lambda limits: longest_rows * (1 + limits.drafts) * limits.sequence_pages)
    with mock.patch.object(Limits, "decode_pages", pages):
        play(scene)


def test_with_invariance_a_retracted_request_replays_output_that_another_prompt_holds():
    loop, device = engine(invariant=True)
    submit = Submit(0, prompt_of(0, 70), Sampling(150))
    answer = alone(submit)[0]
    loop.scheduler.submit(submit)
    loop.scheduler.submit(Submit(1, submit.prompt + answer, Sampling(1)))
    tokens = [token for _ in range(100) for token in loop.advance().tokens]
    loop.scheduler.retract_all()
    first = len(device.steps)
    rest = run(loop, {0: []})[0].tokens
    assert rest == answer[len(tokens) - 1 :]  # one of those tokens was the other request's
    assert [step.counts.tolist() for step in device.steps[first:][:3]] == [[6], [32], [32]]


def long_requests(rng):
    """They come in bursts, and part from one another at many places."""
    for _ in range(8):
        shared = rng.choice([130, 200, 330, 450])
        prompt = prompt_of(int(rng.random() < 0.2), shared, rng.choice([0, 5, 150, 290, 300]))
        logprobs = (0, int(rng.integers(1, len(prompt)))) if rng.random() < 0.2 else (None, None)
        submit = Submit(0, prompt, Sampling(int(rng.choice([1, 1, 5, 40]))), *logprobs)
        at = rng.choice([0, 0, 15, 40])
        yield SimpleNamespace(submit=submit, at=at, abort=at + 3 if rng.random() < 0.1 else None)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(scenes([(None, 9), (None, 65)], page_spans=(1, 2)), st.integers(0, 2**32))
def test_no_answer_reads_an_upper_layer_that_was_skipped(scene, seed):
    rng = np.random.default_rng(seed)
    scene.traffic = list(long_requests(rng))
    scene.crowded = False
    scene.options |= {
        "upper_layers": int(rng.integers(1, 4)),
        "drafts": (scene.options["drafts"][0], False),  # no such model has an MTP layer
        "prefix_caching": True,
        "running": 8,
        "pages": int(rng.choice([28, 28, 80])),
        "host_pages": int(rng.choice([0, 60])),
        "chunk": int(rng.choice([100, 400, 1000])),
    }
    play(scene)


@mock.patch("finback.engine.scheduler.forward_step.MIN_UNREAD_TOKENS", 20)
def play(scene):
    loop, device = engine(**scene.options)
    scheduler = loop.scheduler
    found = defaultdict(lambda: ([], [], []))
    finished = {}
    scheduler.admission.steps_since_retraction = scene.steps_since_retraction
    traffic = scene.traffic
    pages = scheduler.kv.pool.size
    for step in range(5000):
        for number, request in enumerate(traffic):
            request.submit.id = number
            if request.at == step:
                scheduler.submit(request.submit)
            if request.abort == step:
                scheduler.abort(number)
                finished.setdefault(number, "abort")
        if scene.crowded:
            press_on_the_pool(scheduler, step + 1)
        if scene.forget_at == step:
            scheduler.kv.forget()
        if scene.flush_at == step:
            scheduler.kv.flush()
        update = loop.advance()
        assert_eviction_takes_leaves(scheduler.kv.pool)
        assert_the_host_is_whole(scheduler.kv.pool)
        assert not finished.keys() & {*update.ids, *update.prompt_logprobs, *update.finished}
        for number, token in zip(update.ids, update.tokens, strict=True):
            found[number][0].append(token)
        for number, logprobs in update.logprobs.items():
            found[number][1].extend(logprob.value for logprob in logprobs)
        for number, prompt_logprobs in update.prompt_logprobs.items():
            found[number][2].extend(logprob.value for logprob in prompt_logprobs)
        for number in update.finished.keys() & range(len(traffic)):
            finished[number] = update.finished[number]
            forgotten = scene.forget_at in range(traffic[number].at, step + 1)
            if scheduler.kv.pool.caches and not forgotten:
                assert_all_cached(scheduler.kv, traffic[number].submit, found[number][0])
        rows = scheduler.table.requests
        held = {
            page for each in scheduler.kv.page_tables for row in rows for page in each.held(row)
        }
        assert len(held) + scheduler.kv.pool.available == pages
        for each in scheduler.kv.page_tables:
            counts = each.num_held(scheduler.table.running())
            assert counts.tolist() == [len(each.held(row)) for row in rows]
        if len(finished) == len(traffic) and loop.idle:
            break
    assert loop.idle and len(finished) == len(traffic)
    for number, request in enumerate(traffic):
        wanted = alone(request.submit)
        if finished[number] == "abort":
            wanted = tuple(w[: len(f)] for w, f in zip(wanted, found[number], strict=True))
        else:
            stopped = wanted[0][-1:] == [STOP] and request.submit.sampling.stop_tokens
            assert finished[number] == ("stop" if stopped else "length")
        assert found[number] == wanted
    assert all(len(s.tokens) <= scheduler.limits.step_tokens for s in device.steps)
    assert sorted(scheduler.kv.pool.allocate(pages)) == list(range(pages))


def test_a_full_pool_retracts_the_newest_request():
    loop, _ = engine(pages=4)
    submits = [Submit(i, prompt_of(i, 60), Sampling(150)) for i in range(3)]
    results = run(loop, {0: submits})
    assert [results[s.id].tokens for s in submits] == [alone(s)[0] for s in submits]
    assert loop.scheduler.report().load.retractions > 0


def test_the_lowest_priority_is_retracted_first():
    loop, _ = engine(pages=4)
    low = Submit(0, prompt_of(0, 60), Sampling(150), priority=-5)
    high = Submit(1, prompt_of(1, 60), Sampling(150), priority=100)
    results = run(loop, {0: [low], 2: [high]})
    assert [results[s.id].tokens for s in (low, high)] == [alone(low)[0], alone(high)[0]]
    assert results[high.id].last_step < results[low.id].last_step


def test_a_request_that_fits_passes_one_that_does_not():
    loop, _ = engine(pages=20)
    running = Submit(0, prompt_of(0, 200), Sampling(300))
    large = Submit(1, prompt_of(1, 1100), Sampling(1))
    small = Submit(2, prompt_of(2, 10), Sampling(1))
    results = run(loop, {0: [running], 1: [large], 5: [small]})
    assert results[small.id].last_step == 7
    assert results[large.id].last_step == results[running.id].last_step + 3  # it has two chunks


def test_those_that_pass_a_request_cannot_starve_it():
    loop, _ = engine(pages=20)
    running = Submit(0, prompt_of(0, 200), Sampling(100))
    whole_pool = Submit(1, prompt_of(1, 20 * PAGE - 5), Sampling(1))
    stream = {step: [Submit(step, [1], Sampling(30))] for step in range(10, 600, 10)}
    results = run(loop, {0: [running], 1: [whole_pool]} | stream)
    assert results[10].last_step < results[running.id].last_step
    assert results[whole_pool.id].last_step < results[running.id].last_step + 35


def test_a_long_prompt_shares_its_steps_with_short_ones():
    loop, device = engine(chunk=100)
    long, later = (Submit(i, prompt_of(i, 400), Sampling(1)) for i in range(2))
    short = [Submit(i, prompt_of(i, 20), Sampling(1)) for i in range(2, 5)]
    run(loop, {0: [long], 1: [later, *short]})
    counts = [step.counts.tolist() for step in device.steps]
    assert counts[:5] == [[100], [20, 20, 60], [20, 80], [100], [40, 60]]


def test_caution_admits_less_and_retracts_less():
    def retractions(conservativeness):
        loop, _ = engine(pages=8, conservativeness=conservativeness)
        run(loop, {0: [Submit(i, prompt_of(i, 10), Sampling(110)) for i in range(8)]})
        return loop.scheduler.report().load.retractions

    assert retractions(2.0) < retractions(0.0)


def test_a_prefix_is_reused_even_within_the_step_that_computes_it():
    loop, device = engine()
    submits = [Submit(i, prompt_of(0, 130, own=i + 1), Sampling(1)) for i in range(3)]
    results = run(loop, {0: submits})
    assert [results[i].cached for i in range(3)] == [0, 128, 128]
    assert len(device.steps) == 1


def test_salts_keep_prefixes_apart_and_a_flush_forgets_them():
    loop, _ = engine()

    def cached(salt):
        submit = Submit(0, prompt_of(0, 130), Sampling(1), cache_salt=salt)
        return run(loop, {0: [submit]})[0].cached

    assert [cached(salt) for salt in ("a", "", "b", "a")] == [0, 0, 0, 128]
    loop.scheduler.kv.flush()
    assert cached("a") == 0


def test_output_is_reused_by_the_next_turn():
    loop, _ = engine()
    first = Submit(0, prompt_of(0, 10), Sampling(130))
    turn = first.prompt + run(loop, {0: [first]})[0].tokens
    assert run(loop, {0: [Submit(1, turn, Sampling(1))]})[1].cached == 128


@pytest.mark.parametrize("drafts", [(0, False), (3, False), (3, True)])
@pytest.mark.parametrize("prompt_logprobs_from", [None, 1])
def test_the_pages_after_a_duplicate_are_cached(drafts, prompt_logprobs_from):
    """The repeat computes again the prompt's last page, or for its logprobs every page."""
    loop, _ = engine(drafts=drafts)
    prompt = prompt_of(0, 128)
    run(loop, {0: [Submit(0, prompt, Sampling(1))]})
    output = run(loop, {0: [Submit(1, prompt, Sampling(600), 0, prompt_logprobs_from)]})[1].tokens
    turn = Submit(2, [*prompt, *output, 1, 2], Sampling(5))
    result = run(loop, {0: [turn]})[2]
    assert result.cached == 728 // PAGE * PAGE
    assert result.tokens == alone(turn)[0]


def test_a_forgotten_page_that_is_still_held_goes_below_no_other_page():
    pool = PagePool(4)
    tokens = np.array(prompt_of(0, 2 * PAGE))
    shared = pool.allocate(2)
    pool.publish(shared, tokens)
    pool.hold(shared)
    pool.forget()
    pool.retire(pool.allocate(1), tokens[:PAGE])
    for cached in (1, 2):
        pool.retire(shared, tokens)
        assert_eviction_takes_leaves(pool)
        assert len(pool.match(tokens)) == cached


def test_decodes_go_on_while_a_prompt_is_chunked():
    loop, device = engine(chunk=100)
    short = Submit(0, [1], Sampling(10))
    long = Submit(1, prompt_of(0, 250), Sampling(1))
    run(loop, {0: [short], 1: [long]})
    assert [step.counts.tolist() for step in device.steps[1:4]] == [[1, 99], [1, 99], [1, 52]]


def test_the_next_step_is_launched_before_its_input_is_known():
    loop, device = engine()
    run(loop, {0: [Submit(0, [1], Sampling(3))]})
    assert [step.tokens.tolist() for step in device.steps] == [[1], [VOCAB], [VOCAB]]


def test_the_least_recently_used_leaf_is_evicted():
    pool = PagePool(4)
    old, new = (np.array(prompt_of(family, 2 * PAGE)) for family in range(2))
    for tokens in (old, new):
        pages = pool.allocate(2)
        pool.publish(pages, tokens)
        pool.release(pages)
    pool.allocate(1)
    assert (len(pool.match(old)), len(pool.match(new))) == (1, 2)


def test_a_higher_priority_is_admitted_first():
    loop, device = engine(running=1)
    run(
        loop,
        {0: [Submit(i, [i], Sampling(1), priority=p) for i, p in enumerate([0, -1, 5, 0])]},
    )
    assert [step.tokens[0] for step in device.steps] == [2, 0, 3, 1]


def test_the_number_of_drafts_follows_acceptance_and_the_size_of_the_batch():
    def mean_drafts(requests, right=True):
        loop, device = engine(running=64, drafts=(3, False), step_seconds=lambda tokens: 8 + tokens)
        draft = device.verify_and_draft

        def wrong(step, result):
            result = draft(step, result)
            return result._replace(drafts=result.drafts + VOCAB)

        device.verify_and_draft = draft if right else wrong
        run(loop, {0: [Submit(i, [i % VOCAB], Sampling(40)) for i in range(requests)]})
        return np.mean([step.counts.mean() for step in device.steps[5:10]]) - 1

    assert mean_drafts(1) > 2 and mean_drafts(64) < 1 and mean_drafts(1, right=False) == 0


def test_an_mtp_layer_reuses_a_page_only_if_the_next_token_is_the_same():
    loop, _ = engine(drafts=(2, True))
    prompts = [prompt_of(0, 130), prompt_of(0, 129), [*prompt_of(0, 128), VOCAB - 1, 0]]
    results = run(
        loop, {9 * i: [Submit(i, prompt, Sampling(2))] for i, prompt in enumerate(prompts)}
    )
    assert [results[i].cached for i in range(3)] == [0, 128, 64]


def test_updates_count_the_prompt_tokens_that_ran_and_that_wait():
    loop, _ = engine(running=1, chunk=100)
    for number, length in enumerate([201, 130, 7]):
        loop.scheduler.submit(Submit(number, prompt_of(0, length), Sampling(2)))
    assert loop.advance().load.waiting_tokens == 137
    loop.scheduler.abort(2)
    updates = []
    while not loop.idle:
        updates.append(loop.advance())
    assert [update.prefill_tokens for update in updates] == [100, 100, 1, 0, 0, 2, 0]
    assert [update.load.waiting_tokens for update in updates] == [130] * 4 + [0] * 3


def test_choices_share_their_parameters_in_the_message_and_while_they_wait():
    count = 1000
    prompt = prompt_of(0, 5000)
    grammar = Grammar("x" * 30_000, (STOP,))
    shared = {
        "stop_tokens": frozenset(range(VOCAB)),
        "logit_bias": dict.fromkeys(range(VOCAB), 0.5),
        "allowed_tokens": tuple(range(VOCAB)) * 20,
    }
    choices = [
        Submit(i, prompt, Sampling(9, seed=i, **shared), grammar=grammar) for i in range(count)
    ]
    other = Submit(count, [1], Sampling(2, logit_bias={3: 1.0}), 2, 1, "salt", priority=4)
    messages = [
        Abort(5),
        *choices,
        Control(0, FlushCache()),
        other,
        Control(1, StopProfile("trace")),
    ]
    data = encode_batch(messages)
    assert decode_batch(data) == messages
    assert len(data) < 250 * count

    scheduler = engine()[0].scheduler
    tracemalloc.start()
    for submit in decode_batch(data)[1 : count + 1]:
        scheduler.submit(submit)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1500 * count


def test_a_page_that_rejected_drafts_left_empty_is_not_counted_as_free():
    loop, _ = engine(pages=4, conservativeness=1.0, drafts=(3, False), wrong_every=3)
    scheduler = loop.scheduler
    scheduler.admission.steps_since_retraction = DECAY_STEPS
    scheduler.submit(Submit(0, prompt_of(4, 36), Sampling(27)))
    while scheduler.kv.used_tokens < 2 * PAGE:
        loop.advance()
        assert not loop.idle
    late = Submit(1, prompt_of(9, 150), Sampling(1))
    assert run(loop, {0: [late]})[1].tokens == alone(late)[0]


@pytest.mark.parametrize("drafts", [(0, False), (3, False)])
def test_a_penalised_sample_step_does_not_grow_with_the_prompt_or_the_output(drafts):
    def largest_step(prompt_length, max_tokens):
        loop, device = engine(chunk=5000, drafts=drafts)
        sampling = Sampling(
            max_tokens,
            repetition_penalty=float(prompt_length),
            presence_penalty=1.0,
            frequency_penalty=1.0,
        )
        run(loop, {0: [Submit(0, prompt_of(0, prompt_length), sampling)]})
        history, *later = device.sample_step_bytes
        assert history > 4 * prompt_length
        return max(later)

    assert largest_step(3000, 300) == largest_step(10, 30)

"""Scheduler and runner together, on small real networks, and on a GPU if there is one."""

import re
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
from llguidance import LLMatcher, LLTokenizer

from finback.config import Options
from finback.engine.loop import Leader
from finback.engine.messages import Abort, Grammar, Load, Sampling, Submit, Update, encode_batch
from finback.kernels.attention import tiling
from tests.checkpoints import VOCAB, byte_tokenizer, oracle, oracle_logprobs, random_prompt
from tests.offline import pipeline_of, run, start_runner


def start(folder, reuse=True, **options):
    options = {"dtype": "float32", "max_total_tokens": 4096, "max_running_requests": 8} | options
    return pipeline_of(start_runner(folder, **options), reuse)


def submits():
    samplings = [
        Sampling(80),
        Sampling(80, seed=1, temperature=0.9, top_p=0.9, top_k=40),
        Sampling(80, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2),
        Sampling(80, seed=2, temperature=1.2, min_p=0.05, logit_bias={5: 2.0}),
    ]
    prefix = random_prompt(130)
    return [
        Submit(
            i,
            prefix + random_prompt(1 + 20 * i),
            sampling,
            3,
            prompt_logprobs_from=1 if i == 3 else None,
        )
        for i, sampling in enumerate(samplings)
    ]


@pytest.mark.parametrize("name", ["llama-3.2", "v2-lite"])
def test_the_same_answer_alone_batched_chunked_cached_and_retracted(checkpoint, name, monkeypatch):
    folder = checkpoint(name)
    plain = start(folder, reuse=False)
    alone = {s.id: run(plain, {0: [s]})[s.id] for s in submits()}
    monkeypatch.setattr(tiling, "MAX_EXPANDED_ELEMENTS", 1)  # one head at a time
    tight = start(folder, max_total_tokens=640, reuse=False)
    runs = {
        "batched": run(plain, {0: submits()}),
        "chunked": run(start(folder, reuse=False, chunked_prefill_size=37), {0: submits()}),
        "cached": run(start(folder), {3 * s.id: [s] for s in submits()}),
        "retracted": run(tight, {0: submits()}),
    }
    assert runs["cached"][2].cached == 128
    assert tight.scheduler.report().load.retractions > 0
    for way, results in runs.items():
        for number, wanted in alone.items():
            assert results[number].tokens == wanted.tokens, way
            found, expected = (
                [[each.value, *each.top_values] for each in r.prompt_logprobs + r.logprobs]
                for r in (results[number], wanted)
            )
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=way)


@pytest.mark.parametrize("name", ["llama-3.2", "v2-lite"])
def test_the_last_mlp_gets_only_the_tokens_that_are_sampled_from(checkpoint, name):
    """One step ends no prompt, one ends two beside a decode, and one owes prompt logprobs."""
    folder = checkpoint(name)
    runner = start_runner(folder, dtype="float32", max_total_tokens=4096, chunked_prefill_size=600)
    last = runner.model.layers[-1]
    last.mlp = mock.Mock(wraps=last.mlp, act_quant_group=0)
    prompts = [random_prompt(length) for length in (610, 520, 9, 530)]
    submits = [Submit(i, prompt, Sampling(5), 1) for i, prompt in enumerate(prompts)]
    submits[3].prompt_logprobs_from = 1
    results = run(pipeline_of(runner), {0: submits[:1], 2: submits[1:3], 3: submits[3:]})
    assert [len(call.args[0]) for call in last.mlp.call_args_list[:4]] == [1, 10, 3, 533]
    for submit in submits:
        result = results[submit.id]
        found = [each.top_values[0] for each in result.prompt_logprobs + result.logprobs]
        wanted = oracle_logprobs(folder, submit.prompt + result.tokens[:-1]).amax(1)
        np.testing.assert_allclose(found, wanted[-len(found) :], atol=5e-4)


@pytest.mark.parametrize(
    "edit",
    [
        {"repetition_penalty": 1.5},
        {"presence_penalty": -1.0},
        {"frequency_penalty": 0.3},
        {"logit_bias": {9: 3.0, 10: 2.5}, "frequency_penalty": 1.0, "presence_penalty": 0.2},
    ],
)
def test_penalties_and_bias_follow_their_formulas(checkpoint, edit):
    folder, prompt, s = checkpoint("llama-3"), random_prompt(20), Sampling(60, **edit)
    result = run(start(folder), {0: [Submit(0, prompt, s, 0), Submit(1, prompt, Sampling(60))]})
    tokens = result[0].tokens
    assert tokens != result[1].tokens
    with torch.no_grad():
        all_logits = oracle(folder)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    for i, logits in enumerate(all_logits):
        assert result[0].logprobs[i].value == pytest.approx(
            float(logits.log_softmax(0)[tokens[i]]), abs=5e-4
        )
        for token in set(prompt + tokens[:i]):
            logits[token] *= s.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token in set(tokens[:i]):
            logits[token] -= s.presence_penalty + s.frequency_penalty * tokens[:i].count(token)
        for token, bias in s.logit_bias.items():
            logits[token] += bias
        assert tokens[i] == logits.argmax()


def test_min_tokens_keeps_stop_tokens_away(checkpoint):
    sampling = Sampling(20, min_tokens=5, stop_tokens=frozenset([9]), logit_bias={9: 100.0})
    tokens = run(start(checkpoint("llama-3")), {0: [Submit(0, [3], sampling)]})[0].tokens
    assert len(tokens) == 6 and tokens.index(9) == 5


def test_penalties_start_afresh_in_a_row_that_is_used_again(checkpoint):
    sampling = Sampling(30, repetition_penalty=1.5, presence_penalty=-1.0, frequency_penalty=0.1)
    submits = [Submit(seed, random_prompt(70, seed), sampling) for seed in range(3)]
    apart = run(start(checkpoint("llama-3")), {0: submits})
    in_turn = run(start(checkpoint("llama-3"), max_running_requests=1), {0: submits})
    assert [in_turn[i].tokens for i in range(3)] == [apart[i].tokens for i in range(3)]


@pytest.mark.parametrize("algorithm", [None, "NGRAM"])
def test_only_allowed_tokens_are_sampled(checkpoint, algorithm):
    pipeline = start(checkpoint("llama-3"), speculative_algorithm=algorithm)
    tokenizer = byte_tokenizer()
    allowed = (*tokenizer.encode("12a").ids, VOCAB - 1)
    hot = partial(Sampling, 60, temperature=50.0)
    pipeline.scheduler.submit(Submit(0, [3], hot(allowed_tokens=allowed)), matcher_of("[0-9]+"))
    pipeline.scheduler.submit(Submit(1, [3], hot()), matcher_of("[a-c]{60}"))
    stopping = hot(
        allowed_tokens=(5, 9), min_tokens=7, stop_tokens=frozenset([9]), logit_bias={9: 1e4, 6: 1e5}
    )
    others = [hot(allowed_tokens=allowed), stopping, hot()]
    results = run(pipeline, {0: [Submit(i, [3], s) for i, s in enumerate(others, start=2)]})
    assert set(tokenizer.decode(results[0].tokens)) == set("12")
    assert set(tokenizer.decode(results[1].tokens)) == set("abc")
    assert set(results[2].tokens) == set(allowed)
    assert results[3].tokens == [5] * 7 + [9]
    assert len(set(results[4].tokens)) > 30


@pytest.mark.parametrize("algorithm", [None, "NGRAM"])
def test_a_request_with_no_token_left_ends_alone_and_the_cache_stays(checkpoint, algorithm):
    pipeline = start(checkpoint("llama-3"), speculative_algorithm=algorithm)
    prompt = random_prompt(70)
    (a,) = byte_tokenizer().encode("a").ids
    only_a = Sampling(30, allowed_tokens=(a,))
    pipeline.scheduler.submit(Submit(0, prompt, only_a, 1), matcher_of("a{14}b"))
    others = [
        Sampling(9, min_tokens=1, stop_tokens=frozenset([5, 9]), allowed_tokens=(9,)),
        Sampling(9, min_tokens=1, stop_tokens=frozenset(range(VOCAB)), temperature=1.0),
        Sampling(20),
    ]
    results = run(pipeline, {0: [Submit(i, prompt, s) for i, s in enumerate(others, start=1)]})
    assert [results[i].finish for i in range(4)] == ["grammar failed"] * 3 + ["length"]
    assert [results[i].tokens for i in range(3)] == [[a] * 14, [], []]
    assert len(results[0].logprobs) == 14
    assert len(results[3].tokens) == 20
    pipeline.scheduler.submit(Submit(4, [3], others[0]))
    run(pipeline, {0: []})
    assert run(pipeline, {0: [Submit(5, prompt, Sampling(1))]})[5].cached == 64


def test_a_lone_prompt_of_several_chunks(checkpoint):
    folder, prompt = checkpoint("qwen2"), random_prompt(100)
    result = run(start(folder, chunked_prefill_size=30), {0: [Submit(0, prompt, Sampling(1))]})[0]
    assert result.tokens == [oracle_logprobs(folder, prompt)[-1].argmax()]


def test_one_requests_settings_and_grammar_do_not_touch_anothers(checkpoint):
    """In 16 bits, on a GPU's kernels. The batch has the same shape each time, so no bit changes."""
    runner = start_runner(
        checkpoint("wide-qwen2"),
        max_total_tokens=4096,
        max_running_requests=8,
        chunked_prefill_size=64,
    )
    tokenizer = byte_tokenizer()
    digits = matcher_of("[0-9]{99}")

    def beside(sampling, matcher=None):
        pipeline = pipeline_of(runner, reuse=False)
        pipeline.scheduler.submit(Submit(1, random_prompt(9), sampling), matcher)
        results = run(
            pipeline,
            {0: [Submit(0, random_prompt(20), Sampling(30, seed=5, temperature=1, top_p=0.9))]},
        )
        return results[0].tokens, results[1].tokens

    others = [
        beside(Sampling(30)),
        beside(Sampling(30, seed=5, temperature=2, top_k=3, min_p=0.1)),
        beside(Sampling(30, logit_bias={7: 100.0}, presence_penalty=2.0, repetition_penalty=2.0)),
        beside(Sampling(30), digits),
    ]
    assert len({tuple(own) for own, _ in others}) == 1 and len({tuple(o) for _, o in others}) == 4
    assert tokenizer.decode(others[-1][1]).isdecimal()


def matcher_of(regex):
    tokenizer = LLTokenizer(byte_tokenizer().to_str(), VOCAB, 1)
    return LLMatcher(tokenizer, LLMatcher.grammar_from_regex(regex))


def test_choices_share_a_matcher_only_while_they_wait(checkpoint):
    pipeline = start(checkpoint("llama-3"), max_running_requests=2)
    matcher = matcher_of("a[0-9]{3}z")
    for number in range(4):
        sampling = Sampling(5, seed=number, temperature=2)
        pipeline.scheduler.submit(Submit(number, [3], sampling), matcher)
    assert pipeline.scheduler.waiting.first().matcher is matcher
    results = run(pipeline, {0: []})
    texts = {byte_tokenizer().decode(result.tokens) for result in results.values()}
    assert len(texts) == 4
    assert all(re.fullmatch("a[0-9]{3}z", text) for text in texts)


def test_requests_count_as_waiting_while_their_grammar_compiles(checkpoint, tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    may_compile = threading.Event()
    grammar = Grammar(LLMatcher.grammar_from_regex("a+"), (1,))
    submits = [Submit(n, [3] * n, Sampling(1), grammar=grammar) for n in (5, 7, 9)]
    batches = [encode_batch([*submits, Abort(7)])]
    inbox = SimpleNamespace(poll=lambda _: None, get=lambda _: len(batches), recv=batches.pop)
    updates = []
    finished = set()

    def receive(message):
        updates.append(msgspec.msgpack.decode(message, type=Update))
        may_compile.set()
        finished.update(updates[-1].finished)
        if finished == {5, 9}:
            raise EOFError

    runner = start_runner(checkpoint("llama-3"), dtype="float32", max_total_tokens=4096)
    options = Options(str(checkpoint("llama-3")), tokenizer_path=str(tmp_path))
    leader = Leader(options, runner, [], SimpleNamespace(send=receive), index=0)
    leader._compiler._thread.submit(may_compile.wait, 30)
    with pytest.raises(EOFError):
        leader.serve(inbox)
    assert updates[0].load == Load(waiting=2, waiting_tokens=14)
    assert updates[-1].load == Load()

"""Drafts change how many steps an answer takes, and nothing else."""

from collections import Counter
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from finback.config import StartupError, read_config
from finback.distributed.groups import Group
from finback.engine.messages import Sampling, Submit
from finback.engine.runner import sampler
from finback.layers.embedding import Vocabulary
from finback.weights.store import WeightStore
from tests.answers import check_answers
from tests.checkpoints import (
    VOCAB,
    oracle,
    random_prompt,
    write_quantised,
)
from tests.mtp import NUM_DRAFTS, write_with_mtp
from tests.offline import pipeline_of, run, start_runner
from tests.packers import FORMATS
from tests.servers import EXACT, serve

ALGORITHMS = ["NEXTN", "NGRAM"]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return write_with_mtp(checkpoint("four-layer-v3"), tmp_path_factory.mktemp("mtp"))


def start(folder, algorithm, **options):
    options = {"dtype": "float32", "max_total_tokens": 4096, "max_running_requests": 8} | options
    return start_runner(folder, speculative_algorithm=algorithm, **options)


def submits():
    samplings = [
        Sampling(50),
        Sampling(41, seed=1, temperature=0.3, top_p=0.9),
        Sampling(40, repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.01),
        Sampling(50, min_tokens=22, stop_tokens=frozenset([2, 3])),
    ]
    return [
        Submit(i, random_prompt(130) + random_prompt(1 + 20 * i), s, 2)
        for i, s in enumerate(samplings)
    ]


@cache
def plain_results(folder):
    return run(pipeline_of(start(folder, None)), {0: submits()})


def assert_same(results, wanted):
    for number, plain in wanted.items():
        assert (results[number].tokens, results[number].finish) == (plain.tokens, plain.finish)
        found, expected = (
            [[e.value, *e.top_values] for e in r.logprobs] for r in (results[number], plain)
        )
        np.testing.assert_allclose(found, expected, atol=1e-4)


def accept_length(results):
    return sum(len(r.tokens) for r in results.values()) / sum(
        len(r.lengths) for r in results.values()
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_same_answer_chunked_cached_and_retracted(folder, algorithm):
    roomy = run(
        pipeline_of(start(folder, algorithm, chunked_prefill_size=64)),
        {3 * s.id: [s] for s in submits()},
    )
    tight = pipeline_of(start(folder, algorithm, max_total_tokens=576), reuse=False)
    assert_same(roomy, plain_results(folder))
    assert_same(run(tight, {0: submits()}), plain_results(folder))
    assert roomy[2].cached == 128 and tight.scheduler.report().load.retractions > 0
    assert accept_length(roomy) > 1.05


@pytest.mark.parametrize(("wrong_every", "runs"), [(1000, {4}), (7, {2, 3, 4})])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_same_answer_with_drafts_that_are_right_in_full_or_in_part(
    folder, algorithm, wrong_every, runs
):
    runner, wanted = start(folder, algorithm), plain_results(folder)
    pipeline, draft = pipeline_of(runner), runner.drafter._draft

    def knowing(forward, staged, step):
        draft(forward, staged, step)
        for i, row in enumerate(step.rows):
            request = pipeline.scheduler.table.requests[row]
            first = (
                step.verify.history_lengths[i]
                + int(runner.sampler.num_accepted[i])
                + 1
                - request.prompt_length
            )
            truth = [t + (n % wrong_every == 4) for n, t in enumerate(wanted[request.id].tokens)]
            runner.future.tokens[row, 1:] = (
                torch.tensor((truth[first:] + [0] * NUM_DRAFTS)[:NUM_DRAFTS]) % VOCAB
            )

    runner.drafter._draft = knowing
    results = run(pipeline, {0: submits()})
    assert_same(results, wanted)
    assert runs <= {count for result in results.values() for count in np.diff(result.lengths)}


def check_penalised_answers(server, folder):
    prompts = [random_prompt(length) for length in (5, 70)]
    asked = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True, "repetition_penalty": 1.5}
    replies = server.call("/generate", input_ids=prompts, sampling_params=asked)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor([prompt + reply["output_ids"]])
        with torch.no_grad():
            logits = oracle(folder)(tokens).logits
        penalise = RepetitionPenaltyLogitsProcessor(asked["repetition_penalty"])
        for end in range(len(prompt), tokens.shape[1]):
            assert tokens[0, end] == penalise(tokens[:, :end], logits[:, end - 1]).argmax()


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [("EAGLE", "--tp 2"), ("NGRAM", "--tp 2"), ("NEXTN", "--tp 2 --attn-dp-size 2")],
)
def test_two_ranks_in_fp8(folder, tmp_path, algorithm, flags):
    quantised, plain = write_quantised(folder, tmp_path, *FORMATS["blocks"], ["eh_proj"])
    chain = [
        "--speculative-num-steps=3",
        "--speculative-eagle-topk=1",
        "--speculative-num-draft-tokens=4",
    ]
    with serve(
        "--model-path",
        quantised,
        *EXACT,
        "--speculative-algorithm",
        algorithm,
        *chain,
        *flags.split(),
    ) as server:
        check_answers(server, plain, [70], new=40)
        check_answers(server, plain, [1, 9, 130], new=40)
        check_penalised_answers(server, plain)
        assert server.metric("spec_accept_length") > 1
        assert server.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"] > 1


def chi_squared(folder):
    """Of the first six tokens, each 2 or 3, against their exact odds under transformers."""
    prompt, draws, outputs = [2, 3, 2, 2], 1200, list(product([2, 3], repeat=6))
    with torch.no_grad():
        logits = oracle(folder)(torch.tensor([[*prompt, *each] for each in outputs])).logits
    chances = (logits[:, len(prompt) - 1 : -1, 2:4] / 8).softmax(-1)
    expected = draws * chances.gather(2, torch.tensor(outputs)[..., None] - 2).prod(1)[:, 0]
    sampling = partial(Sampling, 6, temperature=8, logit_bias={2: 1000.0, 3: 1000.0})
    runner = start(folder, "NGRAM", max_running_requests=200, max_total_tokens=2**14)
    results = run(
        pipeline_of(runner), {0: [Submit(i, prompt, sampling(seed=i)) for i in range(draws)]}
    )
    counts = Counter(tuple(result.tokens) for result in results.values())
    assert accept_length(results) > 1.02
    return float(
        ((torch.tensor([counts[each] for each in outputs]) - expected) ** 2 / expected).sum()
    )


def test_sampled_output_keeps_its_distribution(checkpoint, monkeypatch):
    most = 103.4  # chi-squared, 63 df, p = 0.001
    assert chi_squared(checkpoint("llama-3")) < most
    accept = sampler.verify

    def lenient(tokens, drafted, out):
        """The broken rule: it takes each first draft, whatever was sampled."""
        first, draft = drafted.sample_indices[:, 0], drafted.drafts[:, 0]
        tokens[first[draft >= 0]] = draft[draft >= 0]
        accept(tokens, drafted, out)

    monkeypatch.setattr(sampler, "verify", lenient)
    assert chi_squared(checkpoint("llama-3")) > most


@pytest.mark.parametrize("model", ["llama-3", "v3"])
def test_a_checkpoint_with_no_mtp_layer_is_refused(checkpoint, model):
    with pytest.raises(StartupError, match="no MTP layer"):
        start(checkpoint(model), "NEXTN")


def test_ranks_agree_on_the_best_draft(folder, monkeypatch):
    """Each rank offers the best of its share of the head. The last share is the shorter."""
    shape, hidden = read_config(folder), torch.randn(50, read_config(folder).hidden_size)
    head, offers = torch.randn(shape.vocab_size, shape.hidden_size), []

    def gather(_, x):
        """The last rank to ask finds all the offers."""
        offers.append(x)
        return torch.cat([x, x, *offers][-3:])

    monkeypatch.setattr(Group, "all_gather", gather)
    for rank in range(3):
        weights = WeightStore(torch.device("cpu"), torch.float32, group=Group(rank, 3))
        vocabulary = Vocabulary(weights, shape)
        vocabulary.head.copy_(head[vocabulary.first_token :][: vocabulary.shard_size])
        best = vocabulary.argmax(hidden)
    assert best.tolist() == (hidden @ head.T).argmax(1).tolist()

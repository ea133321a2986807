import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from finback.arrays import cdiv, starts_of
from finback.config import PAGE
from finback.kernels.attention.plan import page_counts
from finback.kernels.sampling import bitmask, ngram, penalties
from finback.kernels.sampling.gumbel import gumbel_noise_reference
from finback.kernels.sampling.sample import (
    VocabularyShard,
    has_filters,
    sample_reference,
    sample_sharded_reference,
    sample_sharded_triton,
    sample_triton,
)
from tests.kernels.inputs import DEVICE, GPU, ints, paged, randn

OFF = 2.0**30
PARAMS = [
    (0, OFF, 1, 0), (1, OFF, 1, 0), (0.7, OFF, 0.9, 0), (1.3, 40, 1, 0),
    (1, OFF, 1, 0.1), (2, 1, 1, 0), (0.8, 500, 0.5, 0.01), (2, OFF, 1e-6, 0),
    (0.7, 20, 0.8, 0), (1.5, 50, 0.95, 0),
]  # fmt: skip


def inputs(params):
    keys = torch.randint(-(2**31), 2**31, (len(params), 2), device=DEVICE).int()
    return torch.tensor(params, dtype=torch.float32, device=DEVICE), keys


def test_kernel_draws_the_tokens_of_the_sorting_reference():
    repeats, vocab = (128, 128256) if GPU else (3, 9000)
    logits = randn(repeats * len(PARAMS), vocab, scale=2, dtype=torch.float32)
    logits[:, 100:5000] = -torch.inf
    arguments = (logits, *inputs(PARAMS * repeats))
    assert torch.equal(sample_triton(*arguments), sample_reference(*arguments))


@pytest.mark.parametrize(
    ("sharded", "whole"),
    [(sample_sharded_reference, sample_reference), (sample_sharded_triton, sample_triton)],
)
def test_ranks_that_exchange_only_their_winners_draw_the_same_tokens(sharded, whole):
    ranks, vocab = (8, 129_283) if GPU else (3, 13_001)
    params, keys = inputs([(0, 40, 0.5, 0), (1, vocab, 1, 0), (0.6, OFF, 1, 0)] * 5)
    logits = randn(len(params), vocab, scale=2, dtype=torch.float32)
    logits[0, [-1, 7000]] = 50  # a tie between ranks
    logits[1, : vocab // 2] = -torch.inf
    logits[2:4, -2] = torch.nan
    width = cdiv(vocab, ranks)
    shards = torch.nn.functional.pad(logits, (0, width * ranks - vocab), value=-torch.inf)
    sent = []

    def gather(own):
        """Ranks run in turn, so only the last gets what all have sent."""
        sent.append(own)
        return torch.cat(sent, dim=1)

    for rank, own in enumerate(shards.split(width, dim=1)):
        tokens = sharded(
            own.contiguous(), params, keys, VocabularyShard(rank * width, vocab, gather)
        )
    assert torch.equal(tokens, whole(logits, params, keys))
    assert tokens[[0, 2, 3]].tolist() == [7000, -1, -1]
    assert sent[0].shape[1] < width / 500


def test_only_samples_with_filters_need_all_the_logits():
    needs = [has_filters(np.array([params]), vocab=9000) for params in PARAMS]
    assert needs == [False, False] + [True] * 8


def warped(logits, temperature, top_k, top_p, min_p):
    """In the order in which transformers' `generate` applies them."""
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(int(top_k)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        logits = warper(None, logits)
    return logits


@pytest.mark.parametrize(
    "params",
    [(0.7, 20, 0.8, 0), (1, 50, 0.95, 0), (3, 4, 0.6, 0), (1.5, 3000, 0.5, 0), (1, 30, 0.9, 0.2)],
)
def test_the_filters_keep_what_transformers_keeps(params):
    rows, vocab = (256, 151936) if GPU else (12, 5000)
    logits = randn(rows, vocab, dtype=torch.float32)
    logits[::2] *= 3
    logits[::3, 10:] = -torch.inf  # fewer than k are left, as under a grammar
    arguments = inputs([params] * rows)
    noise = gumbel_noise_reference(arguments[1], vocab)
    wanted = (warped(logits, *params) + noise).argmax(1).int()
    assert torch.equal(sample_reference(logits, *arguments), wanted)
    assert torch.equal(sample_triton(logits, *arguments), wanted)


@pytest.mark.parametrize(("top_p", "kept"), [(0.5, 2), (0.65, 3), (0.72, 6)])
def test_tokens_that_tie_for_kth_place_all_count_for_top_p(top_p, kept):
    """The top 4 are these first 6, with a mass of 20. The likeliest 2 have 55%, and 3 have 70%."""
    rows = 2000 if GPU else 40
    weights = torch.tensor([6, 5, 3, 2, 2, 2, 1.9, 1.9, 1], device=DEVICE)
    arguments = (weights.log().repeat(rows, 1), *inputs([(1, 4, top_p, 0)] * rows))
    tokens = sample_triton(*arguments)
    assert torch.equal(tokens, sample_reference(*arguments))
    assert set(tokens.tolist()) == set(range(kept))


@pytest.mark.parametrize(
    ("params", "kept"),
    [((1, OFF, 1, 0), 6), ((0.5, 3, 1, 0), 3), ((1, OFF, 0.8, 0), 4), ((1, OFF, 1, 0.6), 2),
     ((1, 4, 0.8, 0), 3)],
)  # fmt: skip
def test_draws_follow_the_filtered_distribution(params, kept):
    draws, p = 40_000, torch.tensor([0.35, 0.25, 0.15, 0.12, 0.08, 0.05], device=DEVICE)
    sample = sample_triton if GPU else sample_reference
    tokens = sample(p.log().repeat(draws, 1), *inputs([params] * draws))
    counts, wanted = tokens.bincount(minlength=6), p[:kept] ** (1 / params[0])
    wanted *= draws / wanted.sum()
    assert counts[kept:].sum() == 0
    assert ((counts[:kept] - wanted) ** 2 / wanted).sum() < 20.5  # chi-squared, 5 df, p = 0.001


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    logits, rows = randn(3 * len(PARAMS), 5000, dtype=torch.float32), len(PARAMS)
    logits[:rows], logits[rows : 2 * rows, 4500] = value, value
    for sample in (sample_triton, sample_reference):
        failed = (sample(logits, *inputs(PARAMS * 3)) == -1).tolist()
        assert failed == [True] * rows + [value != -torch.inf] * rows + [False] * rows


def test_apply_token_bitmask():
    logits, rows = randn(4, 5001, dtype=torch.float32), ints([3, 1])
    allowed, wanted = torch.randint(-(2**31), 2**31, (2, 157), device=DEVICE).int(), logits.clone()
    bitmask.apply_token_bitmask_reference(wanted, rows, allowed)
    bitmask.apply_token_bitmask_triton(logits, rows, allowed)
    assert torch.equal(logits, wanted) and 4500 < logits.isinf().sum() < 5500


@pytest.mark.parametrize(
    "apply", [penalties.apply_penalties_triton, penalties.apply_penalties_reference]
)
@pytest.mark.parametrize("vocab", [5001, 4096 + 160])
def test_penalties_count_confirmed_tokens_for_good_and_drafts_for_later_samples(apply, vocab):
    last = vocab - 1
    seen = torch.randint(-20, 4, (4, vocab), device=DEVICE).clamp(min=0).short()
    seen[3, [0, 7, 8, last]] = ints([0, 1, 0, 3]).short()
    seen[1, 9] = penalties.MAX_SEEN
    sequences = penalties.PenaltyInputs(
        rows=ints([3, 1, 0]),
        first_samples=ints([2, 0, 0]),
        sample_counts=ints([3, 1, 0]),
        repetition=torch.tensor([1.5, 0.8, 0], device=DEVICE),
        presence=torch.tensor([0.5, 0, 0], device=DEVICE),
        frequency=torch.tensor([0.25, -0.001, 0], device=DEVICE),
        confirmed=ints([[7, last, 7], [9, -1, -1], [0, 0, 0]]),
        drafts=ints([[8, 8, -1], [5, 6, -1], [0, 0, 0]]),
    )
    logits = randn(6, vocab, dtype=torch.float32)
    wanted_seen = seen.clone()
    wanted_seen[3, [7, last]] = ints([3, 4]).short()
    wanted = logits.clone()
    for sample, sequence, eights in [(0, 1, None), (2, 0, 0), (3, 0, 2), (4, 0, 3)]:
        entries = wanted_seen[int(sequences.rows[sequence])].int()
        if eights is not None:
            entries[8] = eights
        x = wanted[sample]
        x *= sequences.repetition[sequence] ** (-x.sign() * (entries > 0))
        x -= sequences.presence[sequence] * (entries > 1)
        x -= sequences.frequency[sequence] * (entries - 1).clamp(min=0)
    apply(logits, seen, sequences)
    assert torch.equal(seen, wanted_seen)
    torch.testing.assert_close(logits, wanted)


@pytest.mark.parametrize("draft", [ngram.ngram_drafts_triton, ngram.ngram_drafts_reference])
def test_ngram_drafts(draft):
    cases = [
        ([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2], [3, 4, 5]),  # the longest match
        ([7, 1, 2, 3, 7, 4, 5, 6, 7], [4, 5, 6]),  # the latest
        ([5, 1, 2, 1], [2, 1, 2]),  # one that reaches the present
        ([3, 4], [4, 4, 4]),  # none
        ([*range(10, 5000), 2060, 2061], [2062, 2063, 2064]),
    ]
    sequences = paged([(len(tokens) - 2, 1) for tokens, _ in cases])
    history = ints([-7] * PAGE * (len(sequences.pages) + 3))
    page_offsets = starts_of(page_counts(sequences))
    future_tokens = ints([[0] * 4] * 9)
    rows = [8, 0, 3, 2, 5]
    for (tokens, _), offset, row in zip(cases, page_offsets, rows, strict=True):
        at = np.arange(len(tokens) - 1)
        history[sequences.pages[offset + at // PAGE] * PAGE + at % PAGE] = ints(tokens[:-1])
        future_tokens[row, 0] = tokens[-1]
    lengths = ints(sequences.starts + 1)
    draft(history, ints(sequences.pages), ints(page_offsets), lengths, ints(rows), future_tokens)
    assert future_tokens[rows, 1:].tolist() == [drafts for _, drafts in cases]

import pytest
import torch

from finback.kernels.sampling import sample_reference, sample_triton
from tests.kernels.inputs import DEVICE, GPU, randn

OFF = 2.0**30
SETTINGS = [
    (0, OFF, 1, 0), (1, OFF, 1, 0), (0.7, OFF, 0.9, 0), (1.3, 40, 1, 0),
    (1, OFF, 1, 0.1), (2, 1, 1, 0), (0.8, 500, 0.5, 0.01), (2, OFF, 1e-6, 0),
]  # fmt: skip


def inputs(settings):
    keys = torch.randint(-(2**31), 2**31, (len(settings), 2), device=DEVICE).int()
    return torch.tensor(settings, dtype=torch.float32, device=DEVICE), keys


def test_kernel_draws_the_tokens_of_the_sorting_reference():
    repeats, vocab = (128, 128256) if GPU else (3, 9000)
    logits = randn(repeats * len(SETTINGS), vocab, scale=2, dtype=torch.float32)
    logits[:, 100:5000] = -torch.inf
    arguments = (logits, *inputs(SETTINGS * repeats))
    assert torch.equal(sample_triton(*arguments), sample_reference(*arguments))


@pytest.mark.parametrize(
    ("setting", "kept"),
    [((1, OFF, 1, 0), 6), ((0.5, 3, 1, 0), 3), ((1, OFF, 0.8, 0), 4), ((1, OFF, 1, 0.6), 2)],
)
def test_draws_follow_the_filtered_distribution(setting, kept):
    draws, p = 40_000, torch.tensor([0.35, 0.25, 0.15, 0.12, 0.08, 0.05], device=DEVICE)
    sample = sample_triton if GPU else sample_reference
    tokens = sample(p.log().repeat(draws, 1), *inputs([setting] * draws))
    counts, wanted = tokens.bincount(minlength=6), p[:kept] ** (1 / setting[0])
    wanted *= draws / wanted.sum()
    assert counts[kept:].sum() == 0
    assert ((counts[:kept] - wanted) ** 2 / wanted).sum() < 20.5  # chi-squared, 5 df, p = 0.001


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_in_the_vocabulary(value):
    logits = randn(2 * len(SETTINGS), 100, dtype=torch.float32)
    logits[: len(SETTINGS)], logits[:, 7] = value, value
    for sample in (sample_triton, sample_reference):
        tokens = sample(logits, *inputs(SETTINGS * 2))
        assert ((tokens >= 0) & (tokens < 100)).all()

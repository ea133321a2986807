"""Verifying drafts and rolling back, on cases small enough to work out by hand."""

import pytest
import torch

from finback.config import PAGE
from finback.kernels.sampling import drafts
from finback.kernels.sampling.sample import VocabularyShard, argmax_sharded
from tests.kernels.inputs import DEVICE, ints

NONE = -1


@pytest.mark.parametrize("verify", [drafts.verify_reference, drafts.verify_triton])
def test_drafts_count_up_to_the_first_wrong_one(verify):
    """All right, the first wrong though the second is right, no draft, and a failed sample."""
    samples = ints([11, 12, 13, 21, 22, 23, 31, -1, 42])
    drafted = drafts.Drafted(
        rows=ints([4, 0, 2, 1]),
        sample_indices=ints([[0, 1, 2], [3, 4, 5], [6, 0, 0], [7, 8, 0]]),
        drafts=ints([[11, 12, NONE], [99, 22, NONE], [NONE] * 3, [41, NONE, NONE]]),
        token_indices=100 + ints(range(9)),
    )
    out = drafts.Verdicts(ints([7] * 5), ints([7] * 5), ints([[7] * 3] * 5), ints([[7] * 3] * 5))
    verify(samples, drafted, out)
    assert out.num_accepted.tolist() == [2, 0, 0, 0, 7]
    assert out.last_token_indices.tolist() == [102, 103, 106, 107, 7]
    assert out.future_tokens.tolist() == [[token, 7, 7] for token in (21, 0, 31, 7, 13)]
    assert out.rollbacks.tolist() == [[count] * 3 for count in (2, 1, 0, 7, 0)]


@pytest.mark.parametrize("roll_back", [drafts.roll_back_reference, drafts.roll_back_triton])
def test_a_rollback_moves_each_windows_slot_to_the_earlier_page(roll_back):
    """A placeholder that crosses a page, a real token and padding, over several programs."""
    copies = 50
    positions = ints([PAGE + 1, 5, 0] * copies)
    windows = tuple(
        (ints([first, first + 2, 0] * copies), ints([9, 9, -1] * copies)) for first in (0, 3)
    )
    pages = ints([10, 11, 12, 20, 21, 22])
    roll_back(ints([2, 1, 0] * copies), ints([0, 0, 3]), positions, pages, windows)
    assert positions.tolist() == [PAGE - 2, 5, 0] * copies
    for (_, slots), page in zip(windows, (10, 20), strict=True):
        assert slots.tolist() == [(page + 1) * PAGE - 2, (page + 2) * PAGE + 5, -1] * copies


def test_a_draft_is_a_real_token_even_if_its_logits_are_not_finite():
    logits = torch.randn(3, 2, 5000, device=DEVICE)[:, 1]
    logits[1, 7] = torch.nan
    found = argmax_sharded(logits, VocabularyShard(0, 5000, lambda x: x))
    assert found.tolist() == [logits[0].argmax(), 0, logits[2].argmax()]

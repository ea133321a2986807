"""Several ranks of the fused all-reduce in one process, with ordinary buffers for mailboxes."""

import torch

from finback.kernels.all_reduce.mailbox import Mailboxes, mailbox_words
from tests.kernels.inputs import DEVICE, DTYPE, randn


def connected(ranks, width):
    """Each rank's `Mailboxes`, and the buffers behind them."""
    buffers = torch.empty(ranks, mailbox_words(width, ranks), dtype=torch.int32, device=DEVICE)
    return [Mailboxes(list(buffers), rank) for rank in range(ranks)], buffers


def awkward_parts(ranks, tokens, width):
    """Each rank's values. Their sizes differ widely, so the order of adding them shows."""
    exponents = torch.randint(-8, 8, (ranks, tokens, width), device=DEVICE)
    parts = randn(ranks, tokens, width) * (2.0**exponents).to(DTYPE)
    parts[:, :, 0:2] = -0.0
    parts[:, :, 2:4] = 0.0
    parts[0, :, 3] = -0.0
    parts[:, :, 4] = torch.finfo(DTYPE).smallest_normal / 4
    parts[0, :, 5] = 2.0**15  # in FP32 it swallows the small values only until it is cancelled
    parts[1:, :, 5] = 2.0**-12
    parts[ranks // 2, :, 5] = -(2.0**15)
    last = parts[:, -1]  # only this token's norm is lost
    last[0, 6] = torch.inf
    last[-1, 7] = -torch.inf
    last[0, 8] = torch.inf
    last[-1, 8] = -torch.inf
    last[-1, 9] = torch.nan
    words = last.view(torch.int32)
    words[0, 5] = words[:, -1] = -1  # the two NaNs that spell `EMPTY`
    return parts


def identity_residual(tokens, width):
    """Adding a negative zero changes nothing, so the residual comes back as the sum."""
    return torch.full((tokens, width), -0.0, dtype=DTYPE, device=DEVICE)


def count_wrong(found, wanted):
    """Values that differ in any bit. All NaNs count as the same."""
    differ = found.view(torch.int16) != wanted.view(torch.int16)
    return (differ & ~(found.isnan() & wanted.isnan())).sum()

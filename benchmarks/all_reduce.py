"""Time one rank's side of the fused all-reduce on one GPU, beside the plain norm.

    python -m benchmarks.all_reduce

No link is timed, and no peer is waited for. The eight mailboxes are views of one, a slot apart, so
what the rank sends fills the slots that its peers would.
"""

from functools import partial

import torch

from benchmarks.kernels import microseconds, randn
from finback.kernels.all_reduce.fused import FusedAllReduce, max_tokens
from finback.kernels.all_reduce.mailbox import Mailboxes, mailbox_words
from finback.kernels.norm import rms_norm

RANKS = 8
WIDTH = 7168  # DeepSeek-V3's
TOKENS = (1, 4, 32, 128, 512)


def talking_to_itself(shots: int, tokens: int) -> FusedAllReduce:
    buffer = torch.empty(mailbox_words(WIDTH, RANKS), dtype=torch.int32)
    slot_words = WIDTH // 2 if shots == 1 else WIDTH // 2 // RANKS
    mailboxes = Mailboxes([buffer[peer * slot_words :] for peer in range(RANKS)], rank=0)
    return FusedAllReduce(mailboxes, tokens if shots == 1 else 0, tokens)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for tokens in TOKENS:
        arguments = (randn(tokens, WIDTH), randn(WIDTH), 1e-6, randn(tokens, WIDTH), 0)
        plain = microseconds([partial(rms_norm, *arguments)] * 100)
        line = f"{tokens:4} tokens: norm {plain:5.1f} us"
        for shots, name in ((1, "one shot"), (2, "two shots")):
            if tokens > max_tokens(shots):
                continue
            fused = talking_to_itself(shots, tokens)
            line += f", {name} {microseconds([partial(fused, *arguments)] * 100) - plain:+5.1f}"
        print(line, flush=True)

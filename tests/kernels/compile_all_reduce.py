"""Compile the fused all-reduce for eight ranks of DeepSeek-V3, and print a line a kernel.

python -m tests.kernels.compile_all_reduce CARD
"""

import json
import re
import sys
from functools import partial

import torch

from finback.kernels import device
from finback.kernels.all_reduce.fused import FusedAllReduce
from finback.kernels.all_reduce.mailbox import Mailboxes
from tests.kernels.compile_for import CARDS, describe, pretend

WIDTH = 7168

if __name__ == "__main__":
    pretend(CARDS[sys.argv[1]])
    empty = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    mailboxes = Mailboxes([empty(1, dtype=torch.int32)] * 8, rank=1)
    fused = FusedAllReduce(mailboxes, one_shot_tokens=1, max_tokens=512)
    with device.compile_only() as kernels:
        for tokens in (1, 2, 512):
            fused(empty(tokens, WIDTH), empty(WIDTH), 1e-6, empty(tokens, WIDTH), 128)
    for kernel in kernels:
        pattern = r"\b(?:ld|st)\.(?:volatile\.)?global\S*|griddepcontrol\.wait|__assertfail"
        print(json.dumps(describe(kernel) | {"ptx": re.findall(pattern, kernel.asm["ptx"])}))

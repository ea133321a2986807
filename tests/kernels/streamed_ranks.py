"""Eight ranks of the fused all-reduce on eight streams of one GPU. It prints the wrong values.

    python -m tests.kernels.streamed_ranks WIDTH MAX_TOKENS SUMS_PER_GRAPH REPLAYS [MISSING_RANK]

A late rank's kernels must find room beside the others' polling ones, so the sizes must be small.
It is a process of its own, as a missing rank ends all use of the GPU.
"""

import itertools
import os
import random
import sys

# Streams that share one of the GPU's queues would wait for each other. The default is eight.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch

from finback.kernels.all_reduce.fused import FusedAllReduce, all_reduce_reference
from tests.kernels.inputs import randn
from tests.kernels.ranks import awkward_parts, connected, count_wrong, identity_residual

RANKS = 8
DATA_SETS = 61  # taken in turn, so that a value left from an earlier sum is a wrong one
MAX_DELAY_CYCLES = 200_000


class Rank:
    """Its graphs choose their data and count their faults, so the host never waits for it."""

    def __init__(self, mailboxes, parts, sums):
        self.mailboxes = mailboxes
        self.stream = torch.cuda.Stream()
        self.turn = torch.zeros(1, dtype=torch.int64, device="cuda")
        self.wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        self._parts = parts
        self._sums = sums
        self._weight = randn(parts.shape[2])

    def run(self, steps):
        """Sums of (tokens, shots) with nothing between them, so that PDL overlaps them."""
        prepared = []
        for tokens, shots in steps:
            self.turn.add_(1).remainder_(DATA_SETS)
            x, wanted = (each[self.turn][0, -tokens:] for each in (self._parts, self._sums))
            fused = FusedAllReduce(self.mailboxes, tokens if shots == 1 else 0, tokens)
            prepared.append((fused, x, identity_residual(*x.shape), wanted))
        for fused, x, residual, _ in prepared:
            fused(x, self._weight, 1e-6, residual, 0)
        for _, _, residual, wanted in prepared:
            self.wrong += count_wrong(residual, wanted)

    def capture(self, steps):
        """It runs once before and once after, as loading may wait for the whole GPU."""
        self.run(steps)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            self.run(steps)
        with torch.cuda.stream(self.stream):
            graph.replay()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
        return graph


def main(width, max_tokens, sums_per_graph, replays, missing_rank=None):
    rng = random.Random(0)
    parts = torch.stack([awkward_parts(RANKS, max_tokens, width) for _ in range(DATA_SETS)], 1)
    sums = all_reduce_reference(list(parts))
    all_mailboxes, buffers = connected(RANKS, width)
    ranks = [Rank(each, parts[each.rank], sums) for each in all_mailboxes]
    sizes = list(itertools.product(range(1, max_tokens + 1), (1, 2)))
    plans = [[size, *rng.choices(sizes, k=sums_per_graph - 1)] for size in sizes]
    for rank in ranks:
        rank.mailboxes.limit_waits(0, fatal=False)  # each is captured alone
    graphs = [[rank.capture(steps) for rank in ranks] for steps in plans]

    buffers.fill_(-1)
    for rank in ranks:
        for tensor in (rank.turn, rank.wrong, rank.mailboxes.state):
            tensor.zero_()
        rank.mailboxes.limit_waits(2, fatal=True)
    torch.cuda.synchronize()
    present = [index for index in range(RANKS) if index != missing_rank]
    for chosen in rng.choices(graphs, k=replays):
        for index in rng.sample(present, len(present)):
            with torch.cuda.stream(ranks[index].stream):
                if rng.random() < 1 / RANKS:
                    torch.cuda._sleep(rng.randrange(MAX_DELAY_CYCLES))
                chosen[index].replay()
    torch.cuda.synchronize()
    print(sum(int(rank.wrong) for rank in ranks), "wrong,", int((buffers != -1).sum()), "left over")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

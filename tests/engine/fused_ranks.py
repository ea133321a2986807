"""Ranks that set up the fused all-reduce without a GPU each.

    python -m tests.engine.fused_ranks start|check_env RANK RANKS FOLDER

On CPUs, files stand in for symmetric memory, gloo for NCCL, and the kernels poll under Triton's
interpreter. `start` prints what came of each of `TROUBLES`, and `check_env` is that tool's rank.
"""

import json
import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from finback.config import Options
from finback.distributed import symmetric
from finback.distributed.boundary import boundary_for
from finback.distributed.groups import Groups
from finback.engine.startup import all_reduce
from finback.engine.startup.all_reduce_trial import Form, Trial
from finback.kernels.all_reduce import fused
from finback.layers.norm import RMSNorm
from finback.tools import check_all_reduce
from tests import one_card

CPU = torch.device("cpu")
WIDTH = 64
LAST_RANK = 3  # of two attention groups; the troubles are its alone


def share_files(rank, folder):
    def allocate(words, _, rank=rank):
        return torch.from_file(f"{folder}/mailbox{rank}", True, words, dtype=torch.int32)

    def map_peers(own, handle):
        return [allocate(len(own), CPU, peer) for peer in dist.get_process_group_ranks(handle)]

    symmetric.allocate = allocate
    symmetric.map_peers = map_peers
    all_reduce.runs_triton = lambda *_: True


def timed_as(nanoseconds):
    """The interpreter would never beat gloo."""
    return mock.patch.object(Trial, "_nanoseconds", lambda _, case: nanoseconds(case))


def usual_time(case):
    return {Form.NCCL: 9000, Form.ONE_SHOT: 2000 * case.tokens, Form.TWO_SHOTS: 5000}[case.form]


def failing(name):
    return mock.patch.object(symmetric, name, side_effect=RuntimeError("no P2P\nin some frame"))


def without_the_first_launch():
    def launches(*arguments, launches=fused.launches):
        calls, out = launches(*arguments)
        return calls[1:], out

    return mock.patch.object(fused, "launches", launches)


TROUBLES = {
    "none": nullcontext,
    "no memory": lambda: failing("allocate"),
    "no mapping": lambda: failing("map_peers"),
    "wrong values": one_card.spoiled_push,
    "lost stores": without_the_first_launch,
    "slow link": lambda: timed_as(lambda case: 1 if case.form == Form.NCCL else 10_000),
}


def fused_steps(groups, plain_groups):
    """Which steps the kernel takes, if all of them give what the ordinary boundary does."""
    weights = SimpleNamespace(tensor=lambda _: torch.full((WIDTH,), 0.5, dtype=torch.float16))
    norm = RMSNorm(weights, "norm", WIDTH, 1e-6)
    taken = []
    for tokens in (1, 3, 5):
        x = torch.randint(-99, 99, (tokens, 1, WIDTH)).half()
        residuals = torch.ones(2, tokens, WIDTH).half()
        with mock.patch.object(fused, "launches", wraps=fused.launches) as launches:
            found = boundary_for(groups).enter_mlp(x.clone(), residuals[0], norm, 0)
        wanted = boundary_for(plain_groups).enter_mlp(x, residuals[1], norm, 0)
        torch.testing.assert_close((found, residuals[0]), (wanted, residuals[1]))
        taken.append(launches.call_args.args[2] if launches.called else 0)
    return taken


def leave(groups):
    """As the server's ranks do. In a normal exit, one of gloo's threads now and then aborts."""
    groups.check_all_reduce(CPU)  # no rank leaves while another still needs it
    os._exit(0)


def start(rank, ranks, folder):
    torch.manual_seed(rank)
    options = Options("", tp_size=ranks, dp_size=2, enable_dp_attention=True)
    groups = Groups.connect(options.parallel, rank, CPU, dist.FileStore(f"{folder}/store", ranks))
    log = []
    logging.getLogger("finback").addHandler(SimpleNamespace(level=0, handle=log.append))
    outcomes = {}
    for name, trouble in TROUBLES.items():
        log.clear()
        waits_in_vain = name == "lost stores" and groups.dp.rank == 1
        all_reduce.TRIAL_WAIT_SECONDS = 1e-6 if waits_in_vain else 1  # interpreted polls are slow
        with timed_as(usual_time), trouble() if rank == LAST_RANK else nullcontext():
            found = all_reduce.with_fused_all_reduce(groups, options, WIDTH, torch.float16, CPU)
        warnings = [record.getMessage() for record in log]
        outcomes[name] = {"shots": fused_steps(found, groups), "warnings": warnings}
    Path(folder, f"outcomes{rank}").write_text(json.dumps(outcomes))
    leave(groups)


if __name__ == "__main__":
    role, rank, ranks, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    one_card.shorten_trial()
    if role == "start" or not torch.cuda.is_available():
        share_files(rank, folder)
        check_all_reduce.WIDTH = WIDTH
    check_all_reduce.choose_device = one_card.first_device
    {"start": start, "check_env": check_all_reduce.run_rank}[role](rank, ranks, folder)

"""Setting up the fused all-reduce: it serves only the sizes at which it is right and beats NCCL."""

import logging
from collections.abc import Callable
from itertools import takewhile
from typing import TypeVar

import torch

from finback.config import Options
from finback.distributed import symmetric
from finback.distributed.groups import TIMEOUT, Group, Groups
from finback.engine.startup.all_reduce_trial import Form, Timings, Trial
from finback.kernels.all_reduce.fused import VECTOR, FusedAllReduce
from finback.kernels.all_reduce.mailbox import Mailboxes, mailbox_words
from finback.kernels.device import runs_triton

log = logging.getLogger(__name__)

T = TypeVar("T")

# The trial's ranks have just met and have their kernels loaded, so only a broken link takes long.
TRIAL_WAIT_SECONDS = 10


class Unusable(Exception):
    """Why NCCL must do the sums. All ranks of a replica raise it together, with the same words."""


def _agree(everyone: Group, device: torch.device, fault: str | None) -> None:
    """Also a barrier, for the hosts and their devices."""
    for rank, text in enumerate(everyone.all_gather_text(fault or "", device)):
        if text:
            raise Unusable(f"on rank {rank} {text}")


def _together(everyone: Group, device: torch.device, what: str, step: Callable[[], T]) -> T:
    """Take a step that may fail on some ranks and not on others."""
    fault = None
    try:
        result = step()
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        fault = f"{what} failed: {first_line}"
    _agree(everyone, device, fault)
    return result


def check_and_time(
    groups: Groups, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[Mailboxes, Timings]:
    """Every rank of the replica must call this. All get the same timings, or `Unusable`."""
    everyone = groups.tp
    group = groups.attn_tp
    own = _together(
        everyone, device, "allocating symmetric memory",
        lambda: symmetric.allocate(mailbox_words(width, group.size), device),
    )  # fmt: skip
    buffers = _together(
        everyone, device, "mapping the other GPUs", lambda: symmetric.map_peers(own, group.handle)
    )
    mailboxes = Mailboxes(buffers, group.rank)
    mailboxes.limit_waits(TRIAL_WAIT_SECONDS, fatal=False)
    trial = Trial(groups, mailboxes, width, dtype)
    _agree(everyone, device, None)  # no rank may send before all mailboxes are empty
    _agree(everyone, device, trial.check())
    timings = trial.time()
    _agree(everyone, device, trial.check())  # the mailboxes must have come through that sound
    # From here a peer may be loading weights. A step that hangs meets the watchdog long before.
    mailboxes.limit_waits(TIMEOUT.total_seconds(), fatal=True)
    return mailboxes, timings


def choose_sizes(timings: Timings) -> tuple[int, int]:
    """The most tokens for one shot, and for the fused kernel at all. Each may be 0."""
    fastest = {tokens: min(times, key=times.__getitem__) for tokens, times in timings.items()}
    fused = list(takewhile(lambda tokens: fastest[tokens] != Form.NCCL, fastest))
    one_shot = takewhile(lambda tokens: fastest[tokens] == Form.ONE_SHOT, fused)
    return max(one_shot, default=0), max(fused, default=0)


def _fused_all_reduce(
    groups: Groups, options: Options, width: int, dtype: torch.dtype, device: torch.device
) -> FusedAllReduce:
    ranks = groups.attn_tp.size
    if not runs_triton(device, dtype):
        raise Unusable("the fused one needs a 16-bit --dtype")
    if len(options.processes) % ranks:
        raise Unusable("an attention group spans nodes")
    if width % (VECTOR * ranks):
        raise Unusable(f"the hidden size of {width} is no multiple of {VECTOR * ranks}")
    mailboxes, timings = check_and_time(groups, width, dtype, device)
    one_shot_tokens, max_tokens = choose_sizes(timings)
    one_token = ", ".join(f"{form} {time:.1f} us" for form, time in timings[1].items())
    if not max_tokens:
        raise Unusable(f"it is faster here (for one token: {one_token})")
    log.info(
        "Fused all-reduce up to %d tokens, in one shot up to %d (for one token: %s)",
        max_tokens, one_shot_tokens, one_token,
    )  # fmt: skip
    return FusedAllReduce(mailboxes, one_shot_tokens, max_tokens)


def with_fused_all_reduce(
    groups: Groups, options: Options, width: int, dtype: torch.dtype, device: torch.device
) -> Groups:
    """Where it cannot be used, the groups as they were, with a line in the log."""
    try:
        return groups.with_fused(_fused_all_reduce(groups, options, width, dtype, device))
    except Unusable as cause:
        if groups.tp.rank == 0:
            log.warning("Using the ordinary all-reduce, as %s", cause)
        return groups

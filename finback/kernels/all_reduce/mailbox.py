"""How GPUs pass values with no barrier: each stores into the others' mailboxes, and polls its own.

A mailbox is rows of 32-bit words, each word two 16-bit values. Each of a step's tokens has rows of
its own, in two halves.

Arrival. A word is `EMPTY` until its sender stores it, and its reader empties it again. So each word
is its own flag, and words may arrive in any order. `EMPTY` is two NaNs, and a sender turns it into
two other NaNs. Every number arrives unchanged, zeros of both signs too.

Reuse. A token's sums take its halves in turn, by a cell on the device, so graphs replay in any
order. Rank B stores into A's half for the token's sum k + 2 only after it has finished its sum
k + 1, for which it needed words from A. A sent those after its `pdl_wait`, so after all of sum k
had been read and emptied. All ranks must make the same sums, each on one stream.

Ordering. Loads and stores of a mailbox are strong at system scope, so no L1 holds them. There is no
fence: a finished kernel's stores are in its GPU's L2, which is also where its peers' stores land.

Progress. A kernel's dependents start only once all of its programs have. A kernel that both sends
and polls has no more programs than the GPU has SMs. So no program waits for one that needs its
place on an SM.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_TOKENS = tl.constexpr(512)
# For these first tokens a half has a row for each rank. For later ones it has two rows.
MAX_ONE_SHOT_TOKENS = tl.constexpr(32)
EMPTY = tl.constexpr(0xFFFF_FFFF)
MAX_POLLS_PER_SECOND = 5_000_000  # a poll takes at least a trip to L2
# What a thread makes of a poll. A program goes by the largest.
ARRIVED = tl.constexpr(0)
WAIT = tl.constexpr(1)
GIVE_UP = tl.constexpr(2)

# The cells of a rank's state.
MAX_POLLS = tl.constexpr(0)
FATAL = tl.constexpr(1)
GAVE_UP = tl.constexpr(2)
NEXT_HALVES = tl.constexpr(3)  # one for each token
NUM_CELLS = NEXT_HALVES.value + MAX_TOKENS.value

# For the kernels that receive. Triton compiles assertions only in debug mode.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


def mailbox_words(width: int, ranks: int) -> int:
    rows_in_halves = 2 * MAX_TOKENS.value + max(ranks - 2, 0) * MAX_ONE_SHOT_TOKENS.value
    return 2 * rows_in_halves * width // 2


class Mailboxes:
    """One rank's view of its group's mailboxes. All ranks must have theirs before any sends."""

    def __init__(self, buffers: list[Tensor], rank: int) -> None:
        """`buffers` has each rank's `mailbox_words` of int32, mapped on this rank's device."""
        own = buffers[rank].fill_(-1)  # `EMPTY`
        self.rank = rank
        self.ranks = len(buffers)
        self.addresses = torch.tensor([each.data_ptr() for each in buffers], device=own.device)
        self.state = own.new_zeros(NUM_CELLS, dtype=torch.int64)
        self._buffers = buffers  # keeps the addresses valid
        self.limit_waits(0, fatal=True)

    def limit_waits(self, seconds: float, fatal: bool) -> None:
        """Give up on a peer after at least this long.

        If that is `fatal`, a device assertion ends all work on this GPU. If not, the sum has NaN
        for what is missing, and no later sum waits or can be trusted.
        """
        self.state[MAX_POLLS.value] = int(seconds * MAX_POLLS_PER_SECOND)
        self.state[FATAL.value] = fatal

    def gave_up(self) -> bool:
        return bool(self.state[GAVE_UP.value])


@triton.jit
def mailbox_of(addresses: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The addresses never change, so a program may read them before it waits."""
    return tl.multiple_of(tl.load(addresses + rank).to(tl.pointer_type(tl.uint32)), 16)


@triton.jit
def begin_sum(state: tl.tensor, token: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """The half that a token's sum takes, and its first row."""
    half = tl.load(state + NEXT_HALVES + token)
    MORE: tl.constexpr = max(RANKS - 2, 0)
    rows_before = 2 * token + MORE * tl.minimum(token, MAX_ONE_SHOT_TOKENS)
    rows = tl.where(token < MAX_ONE_SHOT_TOKENS, 2 + MORE, 2)
    return half, 2 * rows_before + half * rows


@triton.jit
def end_sum(state: tl.tensor, token: tl.tensor, half: tl.tensor) -> None:
    """After `receive_sum`, whose last reduction followed every warp's `begin_sum`."""
    tl.store(state + NEXT_HALVES + token, 1 - half)


@triton.jit
def send(slot: tl.tensor, words: tl.tensor, SLOT: tl.constexpr) -> None:
    """Store the first `SLOT` words. With `.wt`, ptxas makes the store strong at system scope."""
    n = tl.arange(0, words.shape[0])
    tl.store(slot + n, tl.minimum(words, EMPTY - 1), n < SLOT, cache_modifier=".wt")


@triton.jit
def pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    low_bits = low.to(tl.uint16, bitcast=True).to(tl.uint32)
    return high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16 | low_bits


@triton.jit
def _low_value(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return words.to(tl.uint16).to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def receive_sum(slots: tl.tensor, state: tl.tensor, SLOTS: tl.constexpr, SLOT: tl.constexpr,
                BLOCK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Wait for adjacent slots of `SLOT` words, add them in order in FP32, and round once.

    Returns the sums of the words' low values, and of their high ones. No two warps may share a
    word, as only one of them would have a say in whether it has arrived.
    """
    n = tl.arange(0, BLOCK)
    low = tl.zeros((BLOCK,), tl.float32)
    high = tl.zeros((BLOCK,), tl.float32)
    max_polls = tl.load(state + MAX_POLLS)
    polls = tl.zeros((), tl.int64)
    verdict = tl.full((), WAIT, tl.int32)
    while verdict == WAIT:
        largest = tl.zeros((BLOCK,), tl.uint32)
        for slot in tl.static_range(SLOTS):
            words = tl.load(slots + slot * SLOT + n, n < SLOT, 0, volatile=True)
            largest = tl.maximum(largest, words)
            if slot == 0:  # adding to 0 would lose the sign of a negative zero
                low = _low_value(words, DTYPE)
                high = _low_value(words >> 16, DTYPE)
            else:
                low += _low_value(words, DTYPE)
                high += _low_value(words >> 16, DTYPE)
        polls += 1
        # Warps may have read different limits, and must all leave the loop together.
        if_missing = tl.where(polls <= max_polls, WAIT, GIVE_UP)
        verdict = tl.max(tl.where(largest == EMPTY, if_missing, ARRIVED))
    if verdict == GIVE_UP:
        tl.device_assert(tl.load(state + FATAL) == 0, "a rank never sent its part of an all-reduce")
        tl.store(state + GAVE_UP, 1)
        tl.store(state + MAX_POLLS, 0)
    return low.to(DTYPE), high.to(DTYPE)


@triton.jit
def empty(slots: tl.tensor, SLOTS: tl.constexpr, SLOT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """After `receive_sum`, whose last reduction followed the loads of every warp."""
    n = tl.arange(0, BLOCK)
    for slot in tl.static_range(SLOTS):
        tl.store(slots + slot * SLOT + n, EMPTY, n < SLOT, cache_modifier=".wt")

"""How GPUs pass values with no barrier: each stores into the others' mailboxes, and polls its own.

A mailbox is two halves of `ROWS` rows of 32-bit words, each word two 16-bit values.

Arrival. A word is `EMPTY` until its sender stores it, and its reader empties it again. So each word
is its own flag, and words may arrive in any order. `EMPTY` is two NaNs, and a sender turns it into
two other NaNs. Every number arrives unchanged, zeros of both signs too.

Reuse. Sums take the halves in turn, by a cell on the device, so graphs replay in any order. Rank B
stores into A's half for sum k + 2 only after it has finished sum k + 1, for which it needed words
from A. A sent those after its `pdl_wait`, so after all of its sum k had been read and emptied. That
holds for any token counts, provided that all ranks make the same sums, each on one stream.

Ordering. Loads and stores of a mailbox are strong at system scope, so no L1 holds them. There is no
fence: a finished kernel's stores are in its GPU's L2, which is also where its peers' stores land.

Progress. A kernel polls only for what earlier kernels send, and its dependents start only once all
of its programs have. So no program waits for one that needs its place on an SM.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = tl.constexpr(1024)  # of a half: 28 MiB in all for DeepSeek-V3
EMPTY = tl.constexpr(0xFFFF_FFFF)
# A poll takes at least a trip to L2. Polls are counted and not timed, as warps would read different
# times, and must all leave the loop together.
MAX_POLLS_PER_SECOND = 5_000_000

# The cells of a rank's state. No kernel writes one that its other programs read.
NEXT_HALF = tl.constexpr(0)
THIS_HALF = tl.constexpr(1)
MAX_POLLS = tl.constexpr(2)
FATAL = tl.constexpr(3)
GAVE_UP = tl.constexpr(4)
NUM_CELLS = 5

# For the kernels that receive. Triton compiles assertions only in debug mode.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


def mailbox_words(width: int) -> int:
    return 2 * ROWS.value * width // 2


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
def begin_sum(state: tl.tensor, is_first_program: tl.tensor) -> tl.tensor:
    """In a sum's first kernel. Returns its half, which the later kernels find in `THIS_HALF`."""
    half = tl.load(state + NEXT_HALF)
    if is_first_program:
        tl.store(state + THIS_HALF, half)
        tl.store(state + MAX_POLLS, 0, tl.load(state + GAVE_UP) != 0)
    return half


@triton.jit
def end_sum(state: tl.tensor, half: tl.tensor, is_first_program: tl.tensor) -> None:
    """In a sum's last kernel."""
    tl.store(state + NEXT_HALF, 1 - half, is_first_program)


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
    again = tl.full((), 1, tl.int1)
    missing = again
    while again:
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
        missing = tl.max(largest) == EMPTY
        polls += 1
        again = missing & (polls <= max_polls)
    if missing:
        tl.device_assert(tl.load(state + FATAL) == 0, "a rank never sent its part of an all-reduce")
        tl.store(state + GAVE_UP, 1)
    return low.to(DTYPE), high.to(DTYPE)


@triton.jit
def empty(slots: tl.tensor, SLOTS: tl.constexpr, SLOT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """After `receive_sum`, whose last reduction followed the loads of every warp."""
    n = tl.arange(0, BLOCK)
    for slot in tl.static_range(SLOTS):
        tl.store(slots + slot * SLOT + n, EMPTY, n < SLOT, cache_modifier=".wt")

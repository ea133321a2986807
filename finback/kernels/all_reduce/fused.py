"""The sum of the ranks' partial results, added to the residual and normalised.

    x         [tokens, width] on each rank
    residual  [tokens, width], the same on all

One shot: `_push` sends each token to every rank, and `_receive_norm` adds up the copies.
Two shots: `_push` sends each rank only its share of the columns, `_sum_share` adds those up and
sends the result to all, and `_receive_norm` finds the sum. That moves 2 / ranks of the bytes.

Both add in FP32 in rank order and round once, so their sums have the same bits, on every rank.
Few tokens are bound by the link's latency and the launches, and many by its bandwidth.
"""

from dataclasses import dataclass
from functools import reduce

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.all_reduce.mailbox import (
    ROWS,
    THIS_HALF,
    WITH_ASSERTIONS,
    Mailboxes,
    begin_sum,
    empty,
    end_sum,
    mailbox_of,
    pack,
    receive_sum,
    send,
)
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.norm import add_and_normalize, choose_norm_block
from finback.kernels.quant.fp8 import Activations, QuantizedActivations

# With two shots, a token's shares fill one row, and its sum another this far on.
SUM_ROWS = tl.constexpr(ROWS.value // 2)
VECTOR = 8  # values in a 16-byte access
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def all_reduce_reference(parts: list[Tensor]) -> Tensor:
    """The sum that the norm gets, from each rank's `x`."""
    return reduce(torch.add, (part.float() for part in parts)).to(parts[0].dtype)


def max_tokens(ranks: int, shots: int) -> int:
    """What half of a mailbox holds."""
    return ROWS.value // ranks if shots == 1 else SUM_ROWS.value


@triton.jit(do_not_specialize=["rank"])
def _push(x: tl.tensor, addresses: tl.tensor, state: tl.tensor, rank: tl.tensor,
          RANKS: tl.constexpr, ROW: tl.constexpr, SLOT: tl.constexpr, BLOCK: tl.constexpr,
          HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: peers, then tokens. A slot is a whole row of words, or a peer's share of one."""
    peer = tl.program_id(0)
    token = tl.program_id(1)
    mailbox = mailbox_of(addresses, peer)
    pdl_launch_and_wait(HOPPER)
    n = tl.arange(0, BLOCK)
    source = x.to(tl.pointer_type(tl.uint32)) + token * ROW + peer % (ROW // SLOT) * SLOT
    words = tl.load(source + n, n < SLOT)
    half = begin_sum(state, peer + token == 0)
    send(mailbox + half * ROWS * ROW + (token * RANKS + rank) * SLOT, words, SLOT)


@triton.jit(do_not_specialize=["rank"])
def _sum_share(addresses: tl.tensor, state: tl.tensor, rank: tl.tensor,
               RANKS: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr,
               HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes this rank's share of one token."""
    SLOT: tl.constexpr = ROW // RANKS
    own = mailbox_of(addresses, rank)
    mailboxes = ()
    for step in tl.static_range(RANKS):  # each rank begins with another peer, to spread the load
        mailboxes += (mailbox_of(addresses, (rank + 1 + step) % RANKS),)  # type: ignore[assignment]
    pdl_launch_and_wait(HOPPER)
    row = tl.load(state + THIS_HALF) * ROWS + tl.program_id(0)
    low, high = receive_sum(own + row * ROW, state, RANKS, SLOT, BLOCK, DTYPE)
    words = pack(low, high)
    for step in tl.static_range(RANKS):
        send(mailboxes[step] + (row + SUM_ROWS) * ROW + rank * SLOT, words, SLOT)
    empty(own + row * ROW, RANKS, SLOT, BLOCK)


@triton.jit(do_not_specialize=["rank"])
def _receive_norm(addresses: tl.tensor, state: tl.tensor, rank: tl.tensor, weight: tl.tensor,
                  residual: tl.tensor, out: tl.tensor, out_fp8: tl.tensor, scales: tl.tensor,
                  EPS: tl.constexpr, FIRST_ROW: tl.constexpr, TERMS: tl.constexpr, N: tl.constexpr,
                  GROUP: tl.constexpr, BLOCK: tl.constexpr,
                  HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes one token, whose `TERMS` rows are adjacent."""
    ROW: tl.constexpr = N // 2
    token = tl.program_id(0).to(tl.int64)
    n = tl.arange(0, BLOCK)
    w = tl.load(weight + n, n < N, 0.0)
    own = mailbox_of(addresses, rank)
    pdl_launch_and_wait(HOPPER)
    half = tl.load(state + THIS_HALF)
    rows = own + (half * ROWS + FIRST_ROW + token * TERMS) * ROW
    low, high = receive_sum(rows, state, TERMS, ROW, BLOCK // 2, out.dtype.element_ty)
    total = tl.interleave(low, high).to(tl.float32)
    add_and_normalize(total, w, residual, out, out_fp8, scales, token, EPS, N, GROUP, HOPPER)
    empty(rows, TERMS, ROW, BLOCK // 2)
    end_sum(state, half, token == 0)


def push(mailboxes: Mailboxes, x: Tensor, shots: int) -> None:
    tokens, width = x.shape
    ranks = mailboxes.ranks
    assert tokens <= max_tokens(ranks, shots) and width % (VECTOR * ranks) == 0
    values = width if shots == 1 else width // ranks
    block, warps = choose_norm_block(values)
    device.launch(
        _push, (ranks, tokens), x.contiguous(), mailboxes.addresses, mailboxes.state,
        mailboxes.rank, RANKS=ranks, ROW=width // 2, SLOT=values // 2, BLOCK=block // 2,
        num_warps=warps,
    )  # fmt: skip


def sum_share(mailboxes: Mailboxes, x: Tensor) -> None:
    tokens, width = x.shape
    block, warps = choose_norm_block(width // mailboxes.ranks)
    device.launch(
        _sum_share, (tokens,), mailboxes.addresses, mailboxes.state, mailboxes.rank,
        RANKS=mailboxes.ranks, ROW=width // 2, BLOCK=block // 2, DTYPE=DTYPES[x.dtype],
        num_warps=warps, **WITH_ASSERTIONS,
    )  # fmt: skip


def receive_norm(
    mailboxes: Mailboxes, x: Tensor, shots: int, weight: Tensor, eps: float,
    residual: Tensor | None = None, act_quant_group: int = 0,
) -> Activations:  # fmt: skip
    tokens, width = x.shape
    block, warps = choose_norm_block(width)
    out = x.new_empty(tokens, width)
    quantized = QuantizedActivations.beside(out, act_quant_group) if act_quant_group else None
    first_row, terms = (0, mailboxes.ranks) if shots == 1 else (SUM_ROWS.value, 1)
    device.launch(
        _receive_norm, (tokens,), mailboxes.addresses, mailboxes.state, mailboxes.rank, weight,
        residual, out, *(quantized.arguments() if quantized else (None, None)),
        EPS=eps, FIRST_ROW=first_row, TERMS=terms, N=width, GROUP=act_quant_group, BLOCK=block,
        num_warps=warps, **WITH_ASSERTIONS,
    )  # fmt: skip
    return quantized or out


@dataclass(frozen=True)
class FusedAllReduce:
    """One rank's side. All ranks of the group must have the same two limits."""

    mailboxes: Mailboxes
    one_shot_tokens: int  # the most that take one shot
    max_tokens: int  # the most that it takes at all

    def __call__(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, act_quant_group: int
    ) -> Activations:
        """As `rms_norm`, of the sum of every rank's `x`, which may have only one term."""
        x = x.view(len(x), len(weight))
        shots = 1 if len(x) <= self.one_shot_tokens else 2
        push(self.mailboxes, x, shots)
        if shots == 2:
            sum_share(self.mailboxes, x)
        return receive_norm(self.mailboxes, x, shots, weight, eps, residual, act_quant_group)

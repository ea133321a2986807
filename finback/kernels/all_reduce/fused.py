"""The sum of the ranks' partial results, added to the residual and normalised.

    x         [tokens, width] on each rank
    residual  [tokens, width], the same on all

One shot: `_push` sends each token to every rank, and `_receive_norm` adds up the copies.
Two shots: each rank is sent only its share of the columns, adds those up, and sends the result to
all. That moves 2 / ranks of the bytes, so one program can do all of a token's work, in one launch.

Both add in FP32 in rank order and round once, so their sums have the same bits, on every rank.
Few tokens are bound by the link's latency and the launches, and many by its bandwidth.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.all_reduce.mailbox import (
    MAX_ONE_SHOT_TOKENS,
    MAX_TOKENS,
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
from finback.kernels.norm import add_and_normalize, choose_norm_block, new_norm_output
from finback.kernels.quant.fp8 import Activations

VECTOR = 8  # values in a 16-byte access


def all_reduce_reference(parts: list[Tensor]) -> Tensor:
    """The sum that the norm gets, from each rank's `x`."""
    return reduce(torch.add, (part.float() for part in parts)).to(parts[0].dtype)


def max_tokens(shots: int) -> int:
    """What a mailbox holds."""
    return MAX_ONE_SHOT_TOKENS.value if shots == 1 else MAX_TOKENS.value


@triton.jit
def _receive_and_normalize(rows: tl.tensor, state: tl.tensor, w: tl.tensor, residual: tl.tensor,
                           out: tl.tensor, out_fp8: tl.tensor, scales: tl.tensor,
                           EPS: tl.constexpr, TERMS: tl.constexpr, N: tl.constexpr,
                           GROUP: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """The program's token, from `TERMS` adjacent rows of the mailbox."""
    WORDS: tl.constexpr = w.shape[0] // 2
    token = tl.program_id(0).to(tl.int64)
    low, high = receive_sum(rows, state, TERMS, N // 2, WORDS, out.dtype.element_ty)
    total = tl.interleave(low, high).to(tl.float32)
    add_and_normalize(total, w, residual, out, out_fp8, scales, token, EPS, N, GROUP, HOPPER)
    empty(rows, TERMS, N // 2, WORDS)


@triton.jit(do_not_specialize=["rank"])
def _push(x: tl.tensor, addresses: tl.tensor, state: tl.tensor, rank: tl.tensor,
          RANKS: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr,
          HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Grid: peers, then tokens."""
    token = tl.program_id(1)
    mailbox = mailbox_of(addresses, tl.program_id(0))
    pdl_launch_and_wait(HOPPER)
    n = tl.arange(0, BLOCK)
    words = tl.load(x.to(tl.pointer_type(tl.uint32)) + token * ROW + n, n < ROW)
    _, row = begin_sum(state, token, RANKS)
    send(mailbox + (row + rank) * ROW, words, ROW)


@triton.jit(do_not_specialize=["rank"])
def _receive_norm(addresses: tl.tensor, state: tl.tensor, rank: tl.tensor, weight: tl.tensor,
                  residual: tl.tensor, out: tl.tensor, out_fp8: tl.tensor, scales: tl.tensor,
                  EPS: tl.constexpr, RANKS: tl.constexpr, N: tl.constexpr, GROUP: tl.constexpr,
                  BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    token = tl.program_id(0)
    n = tl.arange(0, BLOCK)
    w = tl.load(weight + n, n < N, 0.0)
    own = mailbox_of(addresses, rank)
    pdl_launch_and_wait(HOPPER)
    half, row = begin_sum(state, token, RANKS)
    _receive_and_normalize(
        own + row * (N // 2), state, w, residual, out, out_fp8, scales, EPS, RANKS, N, GROUP, HOPPER
    )
    end_sum(state, token, half)


@triton.jit(do_not_specialize=["rank"])
def _two_shots(x: tl.tensor, addresses: tl.tensor, state: tl.tensor, rank: tl.tensor,
               weight: tl.tensor, residual: tl.tensor, out: tl.tensor, out_fp8: tl.tensor,
               scales: tl.tensor, EPS: tl.constexpr, RANKS: tl.constexpr, N: tl.constexpr,
               GROUP: tl.constexpr, BLOCK: tl.constexpr, SHARE_BLOCK: tl.constexpr,
               SCATTERS: tl.constexpr, SUMS: tl.constexpr, NORMALIZES: tl.constexpr,
               HOPPER: tl.constexpr) -> None:  # fmt: skip
    """A program takes one token. Its shares fill one row of a mailbox, and its sum the next."""
    ROW: tl.constexpr = N // 2
    SLOT: tl.constexpr = ROW // RANKS
    token = tl.program_id(0)
    n = tl.arange(0, BLOCK)
    w = tl.load(weight + n, n < N, 0.0)
    own = mailbox_of(addresses, rank)
    peers = ()  # type: tuple
    mailboxes = ()  # type: tuple
    for step in tl.static_range(RANKS):  # each rank begins with another peer, to spread the load
        peers += ((rank + 1 + step) % RANKS,)
        mailboxes += (mailbox_of(addresses, peers[step]),)
    pdl_launch_and_wait(HOPPER)
    half, row = begin_sum(state, token, RANKS)
    if SCATTERS:
        word = tl.arange(0, SHARE_BLOCK)
        source = x.to(tl.pointer_type(tl.uint32)) + token * ROW + word
        shares = ()  # type: tuple
        for step in tl.static_range(RANKS):  # no load may pass a store, so they all come first
            shares += (tl.load(source + peers[step] * SLOT, word < SLOT),)
        for step in tl.static_range(RANKS):
            send(mailboxes[step] + row * ROW + rank * SLOT, shares[step], SLOT)
    if SUMS:
        DTYPE: tl.constexpr = x.dtype.element_ty
        low, high = receive_sum(own + row * ROW, state, RANKS, SLOT, SHARE_BLOCK, DTYPE)
        words = pack(low, high)
        for step in tl.static_range(RANKS):
            send(mailboxes[step] + (row + 1) * ROW + rank * SLOT, words, SLOT)
        empty(own + row * ROW, RANKS, SLOT, SHARE_BLOCK)
    if NORMALIZES:
        total = own + (row + 1) * ROW
        _receive_and_normalize(total, state, w, residual, out, out_fp8, scales, EPS, 1, N, GROUP,
                               HOPPER)  # fmt: skip
        end_sum(state, token, half)


def max_tokens_in_one_launch() -> int:
    """Its programs wait for those of other ranks, so they must all run at once."""
    return 0 if device.INTERPRETED else device.card().sms


def _two_shot_launches(tokens: int) -> list[tuple[bool, bool, bool]]:
    """Whether each scatters, sums and normalises."""
    if tokens <= max_tokens_in_one_launch():
        return [(True, True, True)]
    return [(True, False, False), (False, True, False), (False, False, True)]


def launches(
    mailboxes: Mailboxes, x: Tensor, shots: int, weight: Tensor, eps: float,
    residual: Tensor | None = None, act_quant_group: int = 0,
) -> tuple[list[Callable[[], None]], Activations]:  # fmt: skip
    """A sum's launches, to be called in order, and what they will have written."""
    tokens, width = x.shape
    ranks = mailboxes.ranks
    assert tokens <= max_tokens(shots) and width % (VECTOR * ranks) == 0
    x = x.contiguous()
    result, output = new_norm_output(x, width, act_quant_group)
    block, warps = choose_norm_block(width)
    own = (mailboxes.addresses, mailboxes.state, mailboxes.rank)
    norm = (weight, residual)
    options = {"EPS": eps, "RANKS": ranks, "N": width, "BLOCK": block} | output._asdict()
    options |= WITH_ASSERTIONS
    if shots == 1:
        push = partial(
            device.launch, _push, (ranks, tokens), x, *own,
            RANKS=ranks, ROW=width // 2, BLOCK=block // 2, num_warps=warps,
        )  # fmt: skip
        receive = partial(
            device.launch, _receive_norm, (tokens,), *own, *norm, **options, num_warps=warps
        )
        return [push, receive], result
    share_block, share_warps = choose_norm_block(width // ranks)
    calls: list[Callable[[], None]] = [
        partial(
            device.launch, _two_shots, (tokens,), x, *own, *norm, **options,
            SHARE_BLOCK=share_block // 2, SCATTERS=scatters, SUMS=sums, NORMALIZES=normalizes,
            num_warps=share_warps if scatters or sums else warps,
        )
        for scatters, sums, normalizes in _two_shot_launches(tokens)
    ]  # fmt: skip
    return calls, result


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
        calls, out = launches(self.mailboxes, x, shots, weight, eps, residual, act_quant_group)
        for call in calls:
            call()
        return out

"""Sampling by Gumbel-max, with no softmax and no sort.

A token's noise depends only on its id and the row's key, so a seeded request draws the same
tokens in any batch. The winner among all tokens is also the winner among those that the filters
keep, provided that it is kept. If it is not, only likelier tokens can be, so the search repeats
among those. Each round halves the candidates on average; with top-p 0.9 most rows need one.

`settings` is float32 [rows, 4]: temperature (0 for greedy), top-k, top-p and min-p. They apply in
that order, as in transformers, so top-p takes its share of the mass that top-k leaves. Tokens that
tie are kept or dropped together. `keys` is int32 [rows, 2].

The mass that top-k leaves depends on the k-th largest logit, which only a search can find. But a
winner needs only the answer to "is the mass above me less than top-p of it?". So the kernel keeps
bounds on that mass, and bisects towards the k-th logit only while they leave the answer open.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait

BLOCK = 4096
LOW_32 = 0xFFFFFFFF


def _mix_reference(h: Tensor) -> Tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D & LOW_32
    h = (h ^ (h >> 15)) * 0x2C1B3C6D & LOW_32
    return h ^ (h >> 16)


def _gumbel_reference(keys: Tensor, vocab: int) -> Tensor:
    first, second = (keys.long() & LOW_32).split(1, dim=1)
    bits = _mix_reference(_mix_reference(torch.arange(vocab, device=keys.device) ^ first) ^ second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def sample_reference(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """One int32 token for each row of float32 logits, or -1 if its largest is not finite."""
    tokens, rows = logits.argmax(-1), settings[:, 0] > 0
    temperature, top_k, top_p, min_p = settings[rows].split(1, dim=1)
    z = logits[rows] / temperature
    ranked = z.sort(descending=True).values
    in_top_k = ranked >= ranked.gather(1, top_k.clamp(max=z.shape[1]).long() - 1)
    p = ranked.masked_fill(~in_top_k, -torch.inf).softmax(-1)
    kept = in_top_k & ((p.cumsum(-1) - p < top_p) | (top_p >= 1)) & (p >= min_p * p[:, :1])
    least = ranked.masked_fill(~kept, torch.inf).amin(-1, keepdim=True)
    noisy = z + _gumbel_reference(keys[rows], z.shape[1])
    tokens[rows] = noisy.masked_fill(z < least, -torch.inf).argmax(-1)
    return tokens.int().where(logits.amax(-1).isfinite(), -1)


@triton.jit
def _mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x2C1B3C6D
    return h ^ (h >> 16)


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    first, second = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = _mix(_mix(token.to(tl.uint32) ^ first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from the smallest u, where 1 - u has lost its digits: use the series there.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _scan(logits: tl.tensor, settings: tl.tensor, keys: tl.tensor, summaries: tl.tensor,
          VOCAB: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    """Summarise one block of one row: its winner's score and id, its maximum and its mass."""
    pdl_launch_and_wait(HOPPER)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, temperature = block * BLOCK + tl.arange(0, BLOCK), tl.load(settings + 4 * row)
    z = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
    z = tl.where(z == z, z, float("inf"))
    summary = summaries + 4 * (row * tl.num_programs(1) + block)
    if temperature > 0:
        z /= temperature
        top = tl.maximum(tl.max(z), -1e38)
        tl.store(summary + 2, top)
        tl.store(summary + 3, tl.sum(tl.exp(z - top)))
        z += _gumbel(keys + 2 * row, token)
    score, winner = tl.max(z, 0, return_indices=True)
    tl.store(summary, score)
    tl.store(summary + 1, (block * BLOCK + winner).to(tl.float32))


@triton.jit
def _likelier(row: tl.tensor, key: tl.tensor, temperature: tl.tensor, logit: tl.tensor,
              top: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The count and mass of the tokens above `logit`, and the winner among them."""
    lane = tl.arange(0, BLOCK)
    count, mass = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    score, winner = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = tl.load(row + start + lane, start + lane < VOCAB, -float("inf"))
        z = tl.where(x > logit, x / temperature, -float("inf"))
        count += (x > logit).to(tl.int32)
        mass += tl.exp(z - top)
        z += _gumbel(key, start + lane)
        winner, score = tl.where(z > score, start + lane, winner), tl.maximum(z, score)
    return tl.sum(count), tl.sum(mass), tl.min(tl.where(score == tl.max(score), winner, VOCAB - 1))


@triton.jit
def _split(row: tl.tensor, temperature: tl.tensor, pivot: tl.tensor, top: tl.tensor,
           VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The count and mass of the logits from `pivot` up, their least, and the next one down."""
    lane = tl.arange(0, BLOCK)
    count = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = tl.load(row + start + lane, start + lane < VOCAB, -float("inf"))
        inside = x >= pivot
        count += inside.to(tl.int32)
        mass += tl.where(inside, tl.exp(x / temperature - top), 0.0)
        above = tl.where(inside, tl.minimum(above, x), above)
        below = tl.where(inside, below, tl.maximum(below, x))
    return tl.sum(count), tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _narrow(row: tl.tensor, temperature: tl.tensor, top: tl.tensor, top_k: tl.tensor,
            needed: tl.tensor, low: tl.tensor, high: tl.tensor, least: tl.tensor, most: tl.tensor,
            VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Tighten the bounds until `most > needed` says whether the top k have more mass than that.

    The k-th largest logit is from `low` to `high`, and their mass from `least` to `most`. Each pass
    moves an end onto a logit of the row, so the ends meet even where many logits tie.
    """
    reach = tl.full((), 1.0, tl.float32)
    while (least <= needed) & (needed < most) & (low < high):
        # Until there is a lower end, step down from the upper one, twice as far each time.
        pivot = tl.where(low > -float("inf"), 0.5 * low + 0.5 * high, high - reach)
        pivot = tl.where(pivot > low, pivot, high)
        reach *= 2
        count, mass, above, below = _split(row, temperature, pivot, top, VOCAB, BLOCK)
        least = tl.where(count <= top_k, mass, least)
        most = tl.where(count >= top_k, mass, most)
        low = tl.where(count >= top_k, above, low)
        high = tl.where(count >= top_k, high, below)
    return low, high, least, most


@triton.jit
def _pick(logits: tl.tensor, settings: tl.tensor, keys: tl.tensor, summaries: tl.tensor,
          tokens: tl.tensor, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
          BLOCK: tl.constexpr, HOPPER: tl.constexpr) -> None:  # fmt: skip
    pdl_launch_and_wait(HOPPER)
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    summary, real = summaries + 4 * (row * BLOCKS + block), block < BLOCKS
    scores, winners = tl.load(summary, real, -float("inf")), tl.load(summary + 1, real, VOCAB)
    token = tl.min(tl.where(scores == tl.max(scores), winners, VOCAB)).to(tl.int32)
    token = tl.where(tl.abs(tl.max(scores)) < float("inf"), token, -1)
    temperature, top_k = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    top_p, min_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    if (token >= 0) & (temperature > 0) & ((top_k < VOCAB) | (top_p < 1) | (min_p > 0)):
        tops = tl.load(summary + 2, real, -float("inf"))
        top = tl.max(tops)
        total = tl.sum(tl.load(summary + 3, real, 0.0) * tl.exp(tops - top))
        # Bounds for `_narrow`. With no top-k they have met already, and it reads nothing.
        low = tl.full((), -float("inf"), tl.float32)
        high = tl.full((), float("inf"), tl.float32)
        least = tl.where(top_k < VOCAB, 0.0, total)
        most = total
        searching = temperature > 0
        while searching:
            logit = tl.load(logits + row * VOCAB + token)
            count, mass, rival = _likelier(
                logits + row * VOCAB, keys + 2 * row, temperature, logit, top, VOCAB, BLOCK
            )
            weight = tl.exp(logit / temperature - top)
            kept = (count < top_k) & (weight >= min_p)
            if kept & (count > 0) & (top_p < 1):
                needed = mass / top_p
                high = tl.minimum(high, logit)
                least = tl.maximum(least, mass + weight)
                low, high, least, most = _narrow(
                    logits + row * VOCAB, temperature, top, top_k, needed, low, high, least, most,
                    VOCAB=VOCAB, BLOCK=BLOCK,
                )  # fmt: skip
                kept = most > needed
            searching = (count > 0) & ~kept
            token = tl.where(searching, rival, token)
    tl.store(tokens + row, token)


def sample_triton(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    tensors = (logits, settings, keys, logits.new_empty(rows, blocks, 4))
    tokens = keys.new_empty(rows)
    device.launch(_scan, (rows, blocks), *tensors, vocab, BLOCK, num_warps=8)
    sizes = (vocab, blocks, triton.next_power_of_2(blocks), BLOCK)
    device.launch(_pick, (rows,), *tensors, tokens, *sizes, num_warps=16)
    return tokens


sample = device.dispatch(sample_triton, sample_reference, float32=True)

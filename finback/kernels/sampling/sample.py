"""Sampling by the Gumbel-max trick, with no softmax and no sort.

    logits           float32 [samples, vocab]
    sampling_params  float32 [samples, 4]      temperature (0 for greedy), top-k, top-p and min-p
    keys             int32   [samples, 2]      of the noise: see `gumbel`

The filters apply in that order, as in transformers, so top-p takes its share of the mass that top-k
leaves. Tokens that tie are kept or dropped together. A token's mass is exp(logit / temperature),
relative to that of the likeliest token.

The winner is the token with the largest logit / temperature + noise. The winner among all tokens is
also the winner among those that the filters keep, provided that it is kept. If it is not, only
likelier tokens can be, so the search repeats among those. Each round of this rejection sampling
halves the candidates on average, and with top-p 0.9 most rows need one.

The mass that top-k leaves depends on the k-th largest logit, which only a search can find. But a
winner needs only the answer to "is the mass above me less than top-p of it?". So the kernel keeps
bounds on that mass, and bisects towards the k-th logit only while they leave the answer open.

`_scan` reads the logits once, with all SMs, and is all that a sample without filters needs. With
filters, `_pick` reads the row again for each round and each bisection, on one SM.

So without filters no rank needs all the logits. In `sample_sharded` each scans its own share of the
vocabulary, and the ranks exchange only what their scans found.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.arrays import Array, cdiv
from finback.kernels import device
from finback.kernels.device import pdl_launch_and_wait
from finback.kernels.sampling.gumbel import KEY_WORDS, gumbel_noise, gumbel_noise_reference

BLOCK = 4096

# The columns of `sampling_params`.
PARAM_TEMPERATURE = tl.constexpr(0)
PARAM_TOP_K = tl.constexpr(1)
PARAM_TOP_P = tl.constexpr(2)
PARAM_MIN_P = tl.constexpr(3)
PARAM_FIELDS = tl.constexpr(4)

# What `_scan` leaves for each block of the vocabulary. A greedy sample has only the first two.
SUMMARY_SCORE = tl.constexpr(0)  # of the block's winner
SUMMARY_WINNER = tl.constexpr(1)
SUMMARY_MAX = tl.constexpr(2)  # of logit / temperature
SUMMARY_MASS = tl.constexpr(3)  # relative to that maximum
SUMMARY_FIELDS = tl.constexpr(4)


class VocabularyShard(NamedTuple):
    """A rank's share of the logits' columns. All ranks' have the same width."""

    first_token: int
    vocab: int  # of all ranks together
    all_gather_columns: Callable[[Tensor], Tensor]


def has_filters(sampling_params: Array, vocab: int) -> bool:
    temperature, top_k, top_p, min_p = sampling_params.T
    return bool(((temperature > 0) & ((top_k < vocab) | (top_p < 1) | (min_p > 0))).any())


def sample_reference(logits: Tensor, sampling_params: Tensor, keys: Tensor) -> Tensor:
    """One int32 token for each row of logits, or -1 if its largest is not finite."""
    tokens = logits.argmax(-1)
    random = sampling_params[:, PARAM_TEMPERATURE.value] > 0
    temperature, top_k, top_p, min_p = sampling_params[random].split(1, dim=1)
    z = logits[random] / temperature
    ranked = z.sort(descending=True).values
    in_top_k = ranked >= ranked.gather(1, top_k.clamp(max=z.shape[1]).long() - 1)
    p = ranked.masked_fill(~in_top_k, -torch.inf).softmax(-1)
    in_top_p = (p.cumsum(-1) - p < top_p) | (top_p >= 1)
    kept = in_top_k & in_top_p & (p >= min_p * p[:, :1])
    threshold = ranked.masked_fill(~kept, torch.inf).amin(-1, keepdim=True)
    scores = z + gumbel_noise_reference(keys[random], z.shape[1])
    tokens[random] = scores.masked_fill(z < threshold, -torch.inf).argmax(-1)
    return tokens.int().where(logits.amax(-1).isfinite(), -1)


def sample_sharded_reference(
    logits: Tensor, sampling_params: Tensor, keys: Tensor, shard: VocabularyShard
) -> Tensor:
    """As `sample_reference` gives for all ranks' logits, if no sample has filters."""
    temperature = sampling_params[:, PARAM_TEMPERATURE.value, None]
    end = shard.first_token + logits.shape[1]
    noise = gumbel_noise_reference(keys, end)[:, shard.first_token :]
    score, winner = torch.where(temperature > 0, logits / temperature + noise, logits).max(1)
    candidate = torch.stack([score, (shard.first_token + winner).float()], dim=1)
    scores, winners = shard.all_gather_columns(candidate).unflatten(1, (-1, 2)).unbind(2)
    best, rank = scores.max(1, keepdim=True)
    return winners.gather(1, rank).int().where(best.isfinite(), -1)[:, 0]


@triton.jit
def _scan(
    logits: tl.tensor, sampling_params: tl.tensor, keys: tl.tensor, summaries: tl.tensor,
    FIRST_TOKEN: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """A program summarises one block of one row. `summaries` is [samples, blocks, fields]."""
    pdl_launch_and_wait(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    temperature = tl.load(sampling_params + row * PARAM_FIELDS + PARAM_TEMPERATURE)
    z = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))
    z = tl.where(z == z, z, float("inf"))  # a NaN must win, so that `_pick` reports it
    summary = summaries + (row * tl.num_programs(1) + block) * SUMMARY_FIELDS
    if temperature > 0:
        z /= temperature
        block_max = tl.maximum(tl.max(z), -1e38)  # finite, even if the whole block is forbidden
        tl.store(summary + SUMMARY_MAX, block_max)
        tl.store(summary + SUMMARY_MASS, tl.sum(tl.exp(z - block_max)))
        z += gumbel_noise(keys + row * KEY_WORDS, FIRST_TOKEN + token)
    score, winner = tl.max(z, 0, return_indices=True)
    tl.store(summary + SUMMARY_SCORE, score)
    tl.store(summary + SUMMARY_WINNER, (FIRST_TOKEN + block * BLOCK + winner).to(tl.float32))


@triton.jit
def _likelier_tokens(
    row: tl.tensor, key: tl.tensor, temperature: tl.tensor, logit: tl.tensor, row_max: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The count and mass of the tokens above `logit`, and the winner among them."""
    lane = tl.arange(0, BLOCK)
    count = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    score = tl.full((BLOCK,), -float("inf"), tl.float32)
    winner = tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = tl.load(row + start + lane, start + lane < VOCAB, -float("inf"))
        z = tl.where(x > logit, x / temperature, -float("inf"))
        count += (x > logit).to(tl.int32)
        mass += tl.exp(z - row_max)
        z += gumbel_noise(key, start + lane)
        winner = tl.where(z > score, start + lane, winner)
        score = tl.maximum(z, score)
    return tl.sum(count), tl.sum(mass), tl.min(tl.where(score == tl.max(score), winner, VOCAB - 1))


@triton.jit
def _partition(
    row: tl.tensor, temperature: tl.tensor, pivot: tl.tensor, row_max: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The count and mass of the logits from `pivot` up, their smallest, and the next one down."""
    lane = tl.arange(0, BLOCK)
    count = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = tl.load(row + start + lane, start + lane < VOCAB, -float("inf"))
        inside = x >= pivot
        count += inside.to(tl.int32)
        mass += tl.where(inside, tl.exp(x / temperature - row_max), 0.0)
        above = tl.where(inside, tl.minimum(above, x), above)
        below = tl.where(inside, below, tl.maximum(below, x))
    return tl.sum(count), tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _bisect_top_k(
    row: tl.tensor, temperature: tl.tensor, row_max: tl.tensor, top_k: tl.tensor, needed: tl.tensor,
    kth_low: tl.tensor, kth_high: tl.tensor, mass_low: tl.tensor, mass_high: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Tighten the bounds until `mass_high > needed` says whether the top k have that much mass.

    The bounds are on the k-th largest logit, and on the mass of the top k. Each pass moves an end
    onto a logit of the row, so the ends meet even where many logits tie.
    """
    reach = tl.full((), 1.0, tl.float32)
    while (mass_low <= needed) & (needed < mass_high) & (kth_low < kth_high):
        # Until there is a lower end, step down from the upper one, twice as far each time.
        pivot = tl.where(kth_low > -float("inf"), 0.5 * kth_low + 0.5 * kth_high, kth_high - reach)
        pivot = tl.where(pivot > kth_low, pivot, kth_high)
        reach *= 2
        count, mass, above, below = _partition(row, temperature, pivot, row_max, VOCAB, BLOCK)
        mass_low = tl.where(count <= top_k, mass, mass_low)
        mass_high = tl.where(count >= top_k, mass, mass_high)
        kth_low = tl.where(count >= top_k, above, kth_low)
        kth_high = tl.where(count >= top_k, kth_high, below)
    return kth_low, kth_high, mass_low, mass_high


@triton.jit
def _pick(
    logits: tl.tensor, sampling_params: tl.tensor, keys: tl.tensor, summaries: tl.tensor,
    tokens: tl.tensor, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr, HOPPER: tl.constexpr,
) -> None:  # fmt: skip
    """A program finds one row's winner, and replaces it until the filters keep it."""
    pdl_launch_and_wait(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, PADDED_BLOCKS)
    summary = summaries + (row * BLOCKS + block) * SUMMARY_FIELDS
    live = block < BLOCKS
    scores = tl.load(summary + SUMMARY_SCORE, live, -float("inf"))
    winners = tl.load(summary + SUMMARY_WINNER, live, VOCAB)
    token = tl.min(tl.where(scores == tl.max(scores), winners, VOCAB)).to(tl.int32)
    token = tl.where(tl.abs(tl.max(scores)) < float("inf"), token, -1)

    row_params = sampling_params + row * PARAM_FIELDS
    temperature = tl.load(row_params + PARAM_TEMPERATURE)
    top_k = tl.load(row_params + PARAM_TOP_K)
    top_p = tl.load(row_params + PARAM_TOP_P)
    min_p = tl.load(row_params + PARAM_MIN_P)
    if (token >= 0) & (temperature > 0) & ((top_k < VOCAB) | (top_p < 1) | (min_p > 0)):
        block_max = tl.load(summary + SUMMARY_MAX, live, -float("inf"))
        row_max = tl.max(block_max)
        row_sum = tl.sum(tl.load(summary + SUMMARY_MASS, live, 0.0) * tl.exp(block_max - row_max))
        # With no top-k the bounds on the mass have met already, and `_bisect_top_k` reads nothing.
        kth_low = tl.full((), -float("inf"), tl.float32)
        kth_high = tl.full((), float("inf"), tl.float32)
        mass_low = tl.where(top_k < VOCAB, 0.0, row_sum)
        mass_high = row_sum
        searching = temperature > 0  # true, as a value that the loop can change
        while searching:
            row_logits = logits + row * VOCAB
            logit = tl.load(row_logits + token)
            count_above, mass_above, rival = _likelier_tokens(
                row_logits, keys + row * KEY_WORDS, temperature, logit, row_max, VOCAB, BLOCK
            )
            own_mass = tl.exp(logit / temperature - row_max)
            kept = (count_above < top_k) & (own_mass >= min_p)
            if kept & (count_above > 0) & (top_p < 1):
                needed = mass_above / top_p
                kth_high = tl.minimum(kth_high, logit)
                mass_low = tl.maximum(mass_low, mass_above + own_mass)
                kth_low, kth_high, mass_low, mass_high = _bisect_top_k(
                    row_logits, temperature, row_max, top_k, needed,
                    kth_low, kth_high, mass_low, mass_high, VOCAB=VOCAB, BLOCK=BLOCK,
                )  # fmt: skip
                kept = mass_high > needed
            searching = (count_above > 0) & ~kept
            token = tl.where(searching, rival, token)
    tl.store(tokens + row, token)


def _summarize(logits: Tensor, sampling_params: Tensor, keys: Tensor, first_token: int) -> Tensor:
    samples, width = logits.shape
    blocks = cdiv(width, BLOCK)
    summaries = logits.new_empty(samples, blocks * SUMMARY_FIELDS.value)
    device.launch(
        _scan, (samples, blocks), logits, sampling_params, keys, summaries,
        FIRST_TOKEN=first_token, VOCAB=width, BLOCK=BLOCK, num_warps=8,
    )  # fmt: skip
    return summaries


def _winners(
    logits: Tensor, sampling_params: Tensor, keys: Tensor, summaries: Tensor, vocab: int
) -> Tensor:
    """Only a sample with filters reads `logits`."""
    blocks = summaries.shape[1] // SUMMARY_FIELDS.value
    tokens = keys.new_empty(len(logits))
    device.launch(
        _pick, (len(logits),), logits, sampling_params, keys, summaries, tokens,
        VOCAB=vocab, BLOCKS=blocks, PADDED_BLOCKS=triton.next_power_of_2(blocks), BLOCK=BLOCK,
        num_warps=16,
    )  # fmt: skip
    return tokens


def sample_triton(logits: Tensor, sampling_params: Tensor, keys: Tensor) -> Tensor:
    summaries = _summarize(logits, sampling_params, keys, first_token=0)
    return _winners(logits, sampling_params, keys, summaries, vocab=logits.shape[1])


def sample_sharded_triton(
    logits: Tensor, sampling_params: Tensor, keys: Tensor, shard: VocabularyShard
) -> Tensor:
    own = _summarize(logits, sampling_params, keys, shard.first_token)
    return _winners(logits, sampling_params, keys, shard.all_gather_columns(own), shard.vocab)


sample = device.dispatch(sample_triton, sample_reference, float32=True)
sample_sharded = device.dispatch(sample_sharded_triton, sample_sharded_reference, float32=True)


def argmax_sharded(logits: Tensor, shard: VocabularyShard) -> Tensor:
    """Each row's likeliest token, or 0 if its largest logit is not finite."""
    greedy = logits.new_zeros(len(logits), PARAM_FIELDS.value)
    unused_keys = greedy.view(torch.int32)[:, : KEY_WORDS.value]
    return sample_sharded(logits.contiguous(), greedy, unused_keys, shard).clamp(0, shard.vocab - 1)

"""Sparse attention's kernels. On a GPU they run at V3.2's and GLM-5's sizes."""

import numpy as np
import pytest
import torch

from finback.arrays import cdiv, ragged_range
from finback.config import PAGE
from finback.kernels import device
from finback.kernels.attention import (
    decode,
    index_rope_cache,
    index_scores,
    mla_decode,
    tiling,
    top_k,
)
from finback.kernels.attention.tiling import Heads, Sparsity, choose_tiling
from finback.kernels.quant.weight import FP8
from tests.kernels.inputs import (
    DEVICE,
    DTYPE,
    GPU,
    assert_close,
    batch_of,
    exact,
    filled_cache,
    paged,
    plan_of,
    poison,
    randn,
)

TOP_K = 2048 if GPU else 100
LONG = 40_000 if GPU else 500
# Decodes on both sides of top_k, drafts, and a chunk that crosses it between two that do not.
RAGGED = [(0, 1), (TOP_K - 1, 1), (TOP_K, 1), (LONG, 1), (TOP_K - 2, 4), (LONG - 70, 4)]
CHUNKS = [(LONG, 1), (0, 97), (TOP_K - 98, 105), (TOP_K + 31, 1100 if GPU else 9)]


def sparse_tiling(heads=16, index_heads=64, length=LONG + 1, item_bytes=2, k=TOP_K, **share):
    sparsity = Sparsity(k, index_heads, length, **share)
    return choose_tiling(Heads(heads, 1, 576, 256, sparsity=sparsity), 4, item_bytes)


def nan_scores(plan, each):
    columns = plan.shape.tiling.heads.sparsity.score_columns
    return torch.full((len(each.tokens), columns), torch.nan, device=DEVICE)


@pytest.mark.parametrize(
    ("heads", "interleaved", "dtype", "share"),
    [(64, False, DTYPE, (0, 1)), (32, True, FP8, (0, 1)), (24, False, DTYPE, (1, 3))],
)
def test_rope_and_cache(form, heads, interleaved, dtype, share):
    step = paged([(0, 1), (LONG, 1), (62, 4)])
    batch = batch_of(step, sparse_tiling())
    tokens = range(share[0], len(batch.slots), share[1])
    turns = 7 * torch.rand(LONG + 1, 32, device=DEVICE)
    cache = poison(len(step.pages) + 3, 1, PAGE, 128).to(dtype)
    key_weights = 1.1 + 3 * randn(len(batch.slots), 128 + heads)  # so that no weight is exactly 0
    arguments = (
        randn(len(tokens), heads, 128), *key_weights.tensor_split([128], dim=1),
        randn(256, dtype=torch.float32), torch.cat([turns.cos(), turns.sin()], 1),
        batch.positions, batch.slots, cache, tokens, interleaved,
    )  # fmt: skip
    wanted = exact(*arguments)
    wanted_q, wanted_weights = index_rope_cache.index_rope_and_cache_reference(*wanted)
    q, weights = index_rope_cache.index_rope_and_cache_triton(*arguments)

    def assert_rounded(found, exactly, stored):
        """FP8 has three bits of fraction."""
        if stored != FP8:
            return assert_close(found, exactly)
        torch.testing.assert_close(found.float(), exactly, rtol=2**-4, atol=2**-9, equal_nan=True)

    assert_rounded(cache, wanted[7], dtype)
    scales = weights / wanted_weights
    assert (scales > 0).all()
    assert_rounded(q.float() * scales[..., None], wanted_q, q.dtype)


def check_scores(chunks, heads, dtype=DTYPE, q_dtype=DTYPE, back=0, **share):
    step = paged(chunks)
    plan = plan_of(step, sparse_tiling(index_heads=heads, **share))
    plan.positions.sub_(back)
    keys = filled_cache(step, 1, 128, dtype)
    checked = 0
    for each in plan.index_rounds:
        q = randn(len(each.tokens), heads, 128).to(q_dtype)
        weights = randn(len(q), heads, dtype=torch.float32)
        found = nan_scores(plan, each)
        wanted = nan_scores(plan, each)
        index_scores.index_scores_triton(q, weights, keys, found, each)
        index_scores.index_scores_reference(q.float(), weights, keys.float(), wanted, each)
        for row, length in enumerate((plan.positions[each.tokens] + 1).tolist()):
            if length > TOP_K:
                assert not wanted[row, :length].isnan().any()
                assert_close(found[row, :length], wanted[row, :length])
                checked += 1
    assert checked
    return plan


@pytest.mark.parametrize("heads", [64, 32, 24])
def test_scores(heads):
    check_scores(RAGGED, heads)


def test_scores_from_an_fp8_cache(form):
    in_fp8 = device.card().multiplies_fp8
    check_scores(RAGGED, 64, FP8, FP8 if in_fp8 else DTYPE)


def test_scores_after_a_rollback():
    check_scores([(TOP_K + 1, 4), (TOP_K + 3 * PAGE + 1, 4)], 64, back=3)


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (2, 3)])
def test_scores_of_a_ranks_share_in_rounds(monkeypatch, rank, ranks):
    monkeypatch.setattr(tiling, "MAX_INDEX_SCORES", (300 if GPU else 30) * LONG)
    plan = check_scores(CHUNKS, 32, rank=rank, ranks=ranks)
    assert len(plan.index_rounds) > 1
    tokens = [token for each in plan.index_rounds for token in each.tokens]
    assert tokens == list(range(rank, plan.shape.tokens, ranks))


def in_few_lanes(scores):
    """The best tokens share a quarter of the lanes, so the floor is far too low."""
    return scores + 100 * (torch.arange(scores.shape[1], device=DEVICE) % 4 == 0)


SCORES = {
    "random": lambda scores: scores,
    "negative": lambda scores: -scores.abs() - 1,
    "some ties": lambda scores: (8 * scores).round(),
    "zeros of both signs": lambda scores: 0 * scores,
    "rising": lambda scores: scores.sort().values,
    "in few lanes": in_few_lanes,
    "infinite": lambda scores: scores.where(scores.abs() < 1, scores * torch.inf),
}


def chosen_from(scores_of, chunks, k=TOP_K):
    """The kernel's slots and the reference's. Unused scores are NaN, as are all of a short row."""
    plan = plan_of(paged(chunks), sparse_tiling(length=max(map(sum, chunks)), k=k))
    (each,) = plan.index_rounds
    lengths = plan.positions[:, None] + 1
    scores = scores_of(torch.randn_like(nan_scores(plan, each)))
    scores[(torch.arange(scores.shape[1], device=DEVICE) >= lengths) | (lengths <= k)] = torch.nan
    found, wanted = torch.full((2, len(scores), k), -7, dtype=torch.int32, device=DEVICE)
    top_k.choose_top_k_triton(scores, found, each)
    top_k.choose_top_k_reference(scores, wanted, each)
    assert torch.equal(found == -1, wanted == -1)
    return found.sort().values, wanted.sort().values


@pytest.mark.parametrize("kind", SCORES)
def test_top_k(kind):
    lengths = [1, TOP_K, TOP_K + 1, 2 * TOP_K + 57, 163_840 if GPU else 1500]
    found, wanted = chosen_from(SCORES[kind], [(length - 1, 1) for length in lengths])
    assert torch.equal(found, wanted)


def test_top_k_of_a_row_with_more_blocks_than_a_word_has_bits():
    k = TOP_K if GPU else 16
    found, wanted = chosen_from(SCORES["random"], [(2**20 if GPU else 2200, 2)], k)
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_top_k_names_tokens_of_its_own_sequence_whatever_the_scores(nan):
    """A model that overflows must end in an error for its request, and not in a wild read."""
    step = paged([(LONG, 1)])
    found, _ = chosen_from(lambda scores: scores.where(scores > 2, nan), [(LONG, 1)])
    slots = ragged_range(step.pages * PAGE, np.full_like(step.pages, PAGE))[: LONG + 1]
    assert len(set(found[0].tolist()) & set(slots.tolist())) == TOP_K


def chosen_rows(chunks, heads, dtype=DTYPE, back=0):
    """A plan over a random choice, and a cache with NaN in every slot that is not chosen."""
    step = paged(chunks)
    plan = plan_of(step, sparse_tiling(heads, item_bytes=dtype.itemsize), padding=1)
    plan.positions[:-1].sub_(back)
    (each,) = plan.index_rounds
    selected = plan.positions.new_empty(plan.shape.tokens, TOP_K)
    top_k.choose_top_k_reference(torch.rand_like(nan_scores(plan, each)), selected, each)
    slots = selected[:-1][selected[:-1] >= 0].unique()
    cache = poison(len(step.pages) + 3, 1, PAGE, 576)
    cache.view(-1, 576)[slots] = randn(len(slots), 576)
    return plan.over(selected), cache.to(dtype)


def check_attention(plan, cache, heads, dense_rows=()):
    tokens = plan.shape.tokens
    q = randn(tokens, heads, 512)
    arguments = (q, randn(tokens, heads, 192)[..., 128:], cache, None, poison(*q.shape), plan, 0.09)
    wanted = exact(*arguments)
    decode.decode_attention_reference(*wanted)
    decode.decode_attention_triton(*arguments)
    assert not wanted[4][:-1].isnan().any()
    wanted[4][list(dense_rows)] = torch.nan
    assert_close(arguments[4], wanted[4])


@pytest.mark.parametrize("heads", [8, 16, 64, 128] if GPU else [8, 32])
def test_attention(heads):
    check_attention(*chosen_rows(RAGGED * (20 if GPU else 1), heads), heads)


@pytest.mark.parametrize("heads", [16, 128] if GPU else [3])
def test_attention_from_an_fp8_cache_after_a_rollback(form, heads):
    chunks = [(LONG, 1), (PAGE, 2), (TOP_K, 4)]
    check_attention(*chosen_rows(chunks, heads, FP8, back=3), heads)


@pytest.mark.parametrize("heads", [16, 128] if GPU else [16])
def test_attention_leaves_the_dense_part_of_each_chunk_to_prefill(heads):
    plan, cache = chosen_rows(CHUNKS, heads)
    check_attention(plan, cache, heads, dense_rows=range(1, 1 + 97 + 98))
    assert plan.prefill_range.tolist() == [0, cdiv(97, PAGE) + cdiv(TOP_K, PAGE)]


def test_one_token_with_its_projection():
    """Its context is split among the SMs, and merged by the kernel that projects it."""
    plan, cache = chosen_rows([(LONG, 1)], heads=16)
    q_latent, q_rope = randn(2, 16, 512, scale=0.6), randn(2, 16, 192)[..., 128:]
    w_uv = randn(16, 256, 512, scale=0.05)[:, 128:]
    arguments = (q_latent, q_rope, cache, w_uv, poison(2, 16, 128), plan, 0.07)
    wanted = exact(*arguments)
    mla_decode.mla_decode_reference(*wanted)
    mla_decode.mla_decode_triton(*arguments)
    assert int(plan.decode_splits.num_queries) == 1
    assert_close(arguments[4], wanted[4])

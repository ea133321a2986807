"""With batch invariance, each operation gives a token the same bits in any batch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from finback.arrays import cdiv, starts_of
from finback.config import PAGE
from finback.engine.step import ForwardStep
from finback.kernels import device
from finback.kernels.attention import decode, mla_inputs, prefill
from finback.kernels.attention.plan import page_counts
from finback.kernels.attention.tiling import DecodeBounds, Heads, choose_tiling
from finback.kernels.gemm import linear, per_head
from finback.kernels.moe.experts import experts_triton
from tests.kernels.inputs import (
    DEVICE,
    GPU,
    assert_close,
    exact,
    filled_cache,
    ints,
    paged,
    plan_of,
    poison,
    randn,
)
from tests.kernels.tensor_cores import model_tensor_cores
from tests.kernels.test_quantized import banks_of, weight_of

FORMATS = ["plain", "rows", "blocks"]
SIZES = (
    [1, 2, 4, 8, 16, 24, 32, 48, 64, 128, 192, 256, 512, 1024, 2048, 8192] if GPU else [1, 3, 40]
)
# The rows of the gate (up has as many), and k. By default cuBLAS would use split-K on the last.
DENSE = [(64, 2048), (2048, 4096), (2048, 14336)] if GPU else [(16, 2304)]
LONG = 7288 if GPU else 600


@pytest.fixture(autouse=True, scope="module")
def invariant():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "batch_invariant", True)
        model_tensor_cores(patch)
        library = torch.backends.cuda.preferred_blas_library()
        linear.forbid_cublas_split_k()
        yield
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
        torch.backends.cuda.preferred_blas_library(library)


def assert_sizes_agree(operation):
    """`operation` runs so many of the same tokens."""
    wanted = operation(SIZES[-1])
    assert wanted.isfinite().all()
    assert [size for size in SIZES[:-1] if not operation(size).equal(wanted[:size])] == []


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("rows", "k"), DENSE)
def test_dense_gemms(form, name, rows, k):
    x, weight, bias = randn(SIZES[-1], k), weight_of(name, [rows] * 2, k), randn(2 * rows)
    assert_sizes_agree(lambda size: linear.linear_triton(x[:size], weight, bias, torch.float32))
    assert_sizes_agree(lambda size: linear.linear_triton(x[:size], weight, bias))
    assert_sizes_agree(lambda size: linear.linear_triton(x[:size], weight, dtype=torch.float32))
    assert_sizes_agree(lambda size: linear.gated_linear_triton(x[:size], weight))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("inner", [256, 1408] if GPU else [32])
def test_experts(form, name, inner):
    count, width = (16, 2048) if GPU else (2, 512)
    banks = banks_of(name, count, width, inner)
    x = randn(SIZES[-1], width)
    weights, ids = torch.rand(len(x), count, device=DEVICE).topk(2 if GPU else 1)
    assert_sizes_agree(lambda n: experts_triton(x[:n], banks, ids[:n].int(), weights[:n]))


@pytest.mark.parametrize(("n", "k"), [(512, 128), (128, 512)] if GPU else [(32, 512)])
def test_a_weight_for_each_head(n, k):
    x, weight = randn(SIZES[-1], 2, k), randn(2, k, n).mT

    def project(size):
        out = poison(size, 2, n)
        per_head.head_linear_triton(x[:size], weight, out, ints([size]))
        return out

    assert_sizes_agree(project)


def test_mla_inputs_in_one_launch_or_two():
    heads, width, rank = (16, 128, 512) if GPU else (1, 16, 32)
    q, kv = randn(SIZES[-1], heads, width + 64), randn(SIZES[-1], rank + 64)
    norm, w_uk = randn(rank), randn(heads, width, rank, scale=0.1)
    angles = randn(len(q), 64, dtype=torch.float32)

    def prepare(size):
        own_q, places = q[:size].clone(), ints(range(size))
        cache = poison(cdiv(size, PAGE), 1, PAGE, rank + 64)
        q_latent = mla_inputs.mla_inputs_triton(
            own_q, kv[:size], norm, 1e-6, angles, places, places, cache, w_uk, ints([size])
        )
        return torch.cat([own_q.flatten(1), q_latent.flatten(1), cache.flatten(0, 2)[:size]], 1)

    assert_sizes_agree(prepare)


def tiling_of(heads, query_pages=1000, step_pages=5000):
    return choose_tiling(heads, bounds=DecodeBounds(query_pages, step_pages, tokens=100))


def only(step, sequence, start=None, count=None):
    """A step of one of its sequences, or of some of that one's tokens."""
    start = step.starts[sequence] if start is None else start
    count = count or step.counts[sequence]
    pages = step.pages[starts_of(page_counts(step))[sequence] :][: cdiv(start + count, PAGE)]
    arrays = (np.array([start]), np.array([count]), pages, np.zeros(count, int))
    return ForwardStep(*arrays, num_decoding=min(step.num_decoding, 1))


@pytest.mark.parametrize(
    "heads",
    [Heads(4, 1, 64)] + [Heads(32, 8, 128), Heads(16, 1, 576, 256), Heads(128, 1, 576, 256)] * GPU,
    ids=lambda heads: f"{heads.query}x{heads.width}",
)
def test_decodes_that_share_a_prefix_or_a_sequence(heads):
    step = paged([(LONG, 1), (LONG - 70, 1), (340, 1), (2, 1), (510, 5)], shared=LONG // PAGE - 2)
    step.num_decoding = len(step.counts)
    keys = filled_cache(step, heads.kv, heads.width)
    values = None if heads.expanded else filled_cache(step, heads.kv, heads.width)
    q = randn(len(step.tokens), heads.query, heads.width)

    def attend(step, q, kernel=decode.decode_attention_triton, cache=(keys, values)):
        queries = (q[..., :512].contiguous(), q[..., 512:]) if heads.expanded else (q, None)
        out = torch.empty_like(queries[0])
        kernel(*queries, *cache, out, plan_of(step, tiling_of(heads), padding=0), 0.1)
        return out

    together = attend(step, q)
    reference = decode.decode_attention_reference
    assert_close(together, attend(step, q.float(), reference, exact(keys, values)))
    alone = [only(step, sequence) for sequence in range(4)]
    alone += [only(step, 4, start, 1) for start in range(510, 515)]
    for index, each in enumerate(alone):
        assert attend(each, q[index : index + 1]).equal(together[index : index + 1]), index


def test_steps_of_any_size_keep_their_partial_results_in_one_buffer():
    heads = Heads(4, 1, 64)
    tiling = tiling_of(heads)

    def partials_of(sequences):
        step = replace(paged([(300, 1)] * sequences), num_decoding=sequences)
        keys = filled_cache(step, heads.kv, heads.width)
        q = randn(sequences, heads.query, heads.width)
        plan = plan_of(step, tiling, padding=0)
        return decode.attend_split_kv(q, None, keys, keys, torch.empty_like(q), plan, 0.1).values

    few, more = partials_of(1), partials_of(3)
    assert few.data_ptr() == more.data_ptr()
    assert len(few) >= tiling.decode.cuts.max_pieces(100)


def test_a_prompt_in_chunks_that_end_with_a_page():
    heads = Heads(4, 2, 128) if GPU else Heads(1, 1, 64)
    length = LONG if GPU else 4 * PAGE + 1
    step = paged([(0, length)])
    keys, values = (filled_cache(step, heads.kv, heads.width) for _ in range(2))
    q = randn(length, heads.query, heads.width)

    def attend(start, end):
        plan = plan_of(only(step, 0, start, end - start), tiling_of(heads), padding=0)
        out = poison(end - start, heads.query, heads.width)
        prefill.prefill_attention_triton(q[start:end], keys, values, None, out, plan, 0.1)
        return out

    cuts = [0, PAGE, length // PAGE * PAGE, length]
    assert torch.cat(list(map(attend, cuts, cuts[1:]))).equal(attend(0, length))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 1500), st.integers(1, 5)), min_size=1, max_size=20),
    st.integers(0, 20),
    st.integers(1, 300),
    st.sampled_from([1, 2, 4, 5]),
)
def test_a_querys_cuts_never_depend_on_its_neighbours(chunks, shared, programs, queries):
    step = replace(paged(chunks, shared), num_decoding=len(chunks))
    query_pages = page_counts(step).repeat(step.counts)
    tiling = tiling_of(Heads(1, 1, 64), query_pages.max(), query_pages.sum())
    decoding = tiling.decode._replace(programs=programs, rows=queries)
    plan = plan_of(step, tiling._replace(decode=decoding), padding=0)
    lengths = (plan.positions + 1).tolist()
    piece = decoding.cuts.piece

    cuts = [{} for _ in lengths]
    for first, count, _, start, end, part in plan.items[: plan.item_starts[-1]].tolist():
        for query in range(first, first + count):
            if start < lengths[query]:  # past that a piece is empty, and weighs nothing
                assert part not in cuts[query]
                cuts[query][part] = (start, min(end, lengths[query]))
    for found, length in zip(cuts, lengths, strict=True):
        starts = range(0, length, piece)
        assert found == {i: (start, min(start + piece, length)) for i, start in enumerate(starts)}
    assert plan.decode_splits.starts[len(lengths)] <= decoding.cuts.max_pieces(len(lengths))

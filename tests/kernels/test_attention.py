from dataclasses import replace

import numpy as np
import pytest
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.config import PAGE
from finback.kernels.attention import decode
from finback.kernels.attention import mla_decode as latent_decode
from finback.kernels.attention import mla_expand as expand
from finback.kernels.attention import prefill as prefill_attention
from finback.kernels.attention.tiling import DecodeTiling, Heads, attention_tiling
from finback.kernels.quant.weight import FP8
from tests.kernels.inputs import (
    DTYPE,
    GPU,
    assert_close,
    batch_of,
    exact,
    filled_cache,
    paged,
    poison,
    randn,
)

LONG = 7288 if GPU else 500
DECODES = {
    "one": ([(LONG, 1)], 0),
    "ragged": ([(n, 1) for n in (0, 62, 63, 64, LONG, 130, 17)] * (40 if GPU else 1), 0),
    "short chunks": ([(5, 1), (0, 3), (315, 9), (10, 40)], 0),
    "shared prefix": ([(n, 1) for n in (LONG, 383, 320, 450, 256, 70, 400, 401)], 6),
}
SPLIT = [(9, 1), (70, 20), (20_000 if GPU else 2100, 140 if GPU else 40)]
PREFILLS = [(9, 1), (0, 33), (0, 129), (64, 64), (LONG - 300, 260), (37, 50)]


def tiling_of(heads, kv_heads, width, *rest):
    return attention_tiling(Heads(heads, kv_heads, width, 256 * (width == 576)), *rest)


def with_decode(tiling):
    return tiling_of(1, 1, 64)._replace(decode=tiling)


@pytest.mark.parametrize("case", DECODES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"),
    [(32 if GPU else 8, 8 if GPU else 2, 128, 0), (9, 3, 64, 0), (7, 1, 128, 0), (16, 1, 512, 64),
     (128 if GPU else 32, 1, 512, 64), (8, 1, 512, 64)],
)  # fmt: skip
def test_decode(case, heads, kv_heads, width, rope):
    check_decode(paged(*DECODES[case]), heads, kv_heads, width, rope)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"),
    [(8, 2, 128, 0), (8, 1, 64, 0), (8, 1, 512, 64), (16, 1, 512, 64)],
)
def test_decode_of_several_tokens_a_sequence(heads, kv_heads, width, rope):
    sequences = paged([(70, 1), (63, 2), (LONG, 4), (126, 4), (0, 7)])
    check_decode(sequences, heads, kv_heads, width, rope, queries=4)
    check_decode(paged([(64, 1), (129, 4)]), heads, kv_heads, width, rope, queries=4, back=3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"),
    [(8, 2, 128, 0), (16, 1, 512, 64), (128 if GPU else 3, 1, 512, 64)],
)
def test_decode_from_an_fp8_cache(form, heads, kv_heads, width, rope):
    check_decode(paged([(0, 1), (LONG, 1), (63, 2)]), heads, kv_heads, width, rope, cache=FP8)


def check_decode(
    sequences, heads, kv_heads, width, rope, queries=1, other=None, cache=DTYPE, back=0
):
    """The device may move tokens `back` from where the host planned them."""
    batch = batch_of(
        sequences, tiling_of(heads, kv_heads, width + rope, queries, cache.itemsize), padding=2
    )
    batch.positions.sub_(back)
    tokens, decodes = batch.layout.tokens, int(batch.decodes)
    batch = replace(batch, other_decode=other and other(tokens, sequences))
    q = randn(tokens, heads + 2, width)[:, :heads]
    q_rope = randn(tokens, heads, 128 + rope)[..., 128:] if rope else None
    keys = filled_cache(sequences, kv_heads, width + rope, cache)
    values = None if rope else filled_cache(sequences, kv_heads, width, cache)
    arguments = (q, q_rope, keys, values, poison(*q.shape), batch, 2 / width**0.5)
    wanted = exact(*arguments)
    decode.decode_attention_reference(*wanted)
    decode.decode_attention_triton(*arguments)
    assert not wanted[4][:decodes].isnan().any()
    written = decodes if other else tokens  # ours must leave the other rows alone
    assert_close(arguments[4][:written], wanted[4][:written])


@pytest.mark.parametrize(
    ("chunks", "heads"),
    [([(0, 1), (LONG, 1)], 3), ([(70, 1)], 3), ([(70, 1), (0, 2)], 9)]
    + [([(7288, 1)], 16), ([(31, 1)], 16)] * GPU,
)
def test_latent_decode(chunks, heads, monkeypatch):
    if not GPU:  # so that the interpreter's few parts take several rounds
        monkeypatch.setattr(latent_decode, "PARTS", tl.constexpr(2))
    sequences, width = paged(chunks), 128 if GPU else 24
    batch = batch_of(sequences, tiling_of(heads, 1, 576), padding=1)
    q, up = randn(batch.layout.tokens, heads, 192), randn(heads, 128 + width, 512, scale=0.05)
    cache, out = filled_cache(sequences, 1, 576, DTYPE), poison(len(q), heads, width)
    arguments = (q[..., :128], q[..., 128:], cache, up, out, batch, 0.07)
    wanted = exact(*arguments)
    latent_decode.latent_decode_reference(*wanted)
    latent_decode.latent_decode_triton(*arguments)
    assert not wanted[4][:-1].isnan().any()
    assert_close(out, wanted[4])


def check_prefill(q, keys, values, latent, batch):
    arguments = (q, keys, values, latent, poison(*q.shape[:2], values.shape[3]), batch, 0.15)
    wanted = exact(*arguments)
    prefill_attention.prefill_attention_reference(*wanted)
    prefill_attention.prefill_attention_triton(*arguments)
    assert not wanted[4][int(batch.decodes) : int(batch.count)].isnan().any()
    assert_close(arguments[4], wanted[4])


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(4, 2, 128), (3, 1, 64)])
@pytest.mark.parametrize(
    "chunks", [PREFILLS, [(3, 33)] * 9, SPLIT], ids=["ragged", "many", "split"]
)
def test_prefill(chunks, heads, kv_heads, width):
    sequences = paged(chunks)
    batch = batch_of(sequences, tiling_of(heads, kv_heads, width))
    assert (batch.prefill_parts.split_count > 0) == (
        chunks is SPLIT or (GPU and chunks is PREFILLS)
    )
    q = randn(batch.layout.tokens, heads + 2, width)[:, :heads]
    keys, values = (filled_cache(sequences, kv_heads, width) for _ in range(2))
    check_prefill(q, keys, values, None, batch)


@pytest.mark.parametrize("chunks", [PREFILLS, SPLIT], ids=["ragged", "split"])
def test_latent_prefill(chunks):
    check_latent_prefill(chunks, DTYPE)


def test_prefill_from_an_fp8_cache(form):
    check_latent_prefill([(100, 40)], FP8)
    sequences = paged([(100, 40)])
    batch = batch_of(sequences, tiling_of(4, 2, 128))
    keys, values = (filled_cache(sequences, 2, 128, FP8) for _ in range(2))
    check_prefill(randn(batch.layout.tokens, 4, 128), keys, values, None, batch)


def check_latent_prefill(chunks, dtype):
    heads, sequences = 16 if GPU else 2, paged(chunks)
    batch = batch_of(sequences, tiling_of(heads, 1, 576))
    cache, weight = filled_cache(sequences, 1, 576, dtype), randn(heads, 256, 512, scale=512**-0.5)
    expanded = expand.expand_triton(cache, weight, batch)
    wanted = expand.expand_reference(*exact(cache, weight, batch))
    written = ~wanted.isnan()  # the bits of an FP8 NaN widen to a number
    assert_close(expanded[: len(wanted)].where(written, wanted), wanted)
    q = randn(batch.layout.tokens, heads, 192)
    check_prefill(q, expanded[..., :128], expanded[..., 128:], cache, batch)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 1500), st.integers(1, 5)), min_size=1, max_size=20),
    st.integers(0, 12),
    st.integers(1, 300),
    st.sampled_from([1, 2, 4, 5]),
)
def test_decode_plan_covers_each_context_once(chunks, shared, programs, queries):
    tiling = DecodeTiling(programs, 1, queries, PAGE, 4, 2)
    batch = batch_of(paged(chunks, shared), with_decode(tiling))
    pages, part_starts = batch.pages.cpu().numpy(), batch.decode_parts.starts.tolist()

    def slots(base, start, end):
        tokens = np.arange(start, end)
        return (pages[base + tokens // PAGE] * PAGE + tokens % PAGE).tolist()

    seen = [{} for _ in range(int(batch.decodes))]
    for first, count, base, start, end, part in batch.items[: batch.shares[-1]].tolist():
        assert start < end and start % PAGE == 0 and count <= queries
        for query in range(first, first + count):
            assert part not in seen[query]
            seen[query][part] = slots(base, start, min(end, int(batch.positions[query]) + 1))
    for query, parts in enumerate(seen):
        found = [slot for part in range(len(parts)) for slot in parts[part]]
        assert found == slots(int(batch.bases[query]), 0, int(batch.positions[query]) + 1)
        assert part_starts[query + 1] - part_starts[query] == (len(parts) > 1) * len(parts)
    splits = [query for query, parts in enumerate(seen) if len(parts) > 1]
    assert batch.decode_parts.splits[: batch.decode_parts.split_count].tolist() == splits
    assert part_starts[len(seen)] <= tiling.part_slots(len(seen))


@pytest.mark.parametrize("chunks", [[(10 * PAGE, 1)] * 4, [(10 * PAGE, 4)]], ids=["four", "one"])
def test_common_pages_are_read_once(chunks):
    batch = batch_of(paged(chunks, shared=10), with_decode(DecodeTiling(3, 4, 16, PAGE, 4, 2)))
    items = batch.items[: batch.shares[-1]]
    assert (items[:, 4] - items[:, 3]).sum() == 10 * PAGE + 4


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 131_000), st.integers(33, 700)), min_size=1, max_size=4),
    st.sampled_from([1, 4, 32]),
)
def test_prefill_plan_covers_each_context_once(chunks, heads):
    batch = batch_of(paged(chunks), tiling_of(heads, 1, 576)._replace(sms=132))
    reached, starts = np.zeros(int(batch.count), int), batch.prefill_parts.starts.tolist()
    for first, count, _, _, start, end, part in sorted(batch.tiles[: batch.tile_count].tolist()):
        assert (reached[first : first + count] == start).all() and start < end
        assert part < max(starts[first + 1] - starts[first], 1)
        reached[first : first + count] = end
    assert (reached > batch.positions[: len(reached)].cpu().numpy()).all()
    assert starts[len(reached)] <= batch.layout.prefill_part_slots


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"), [(32, 8, 128, 0), (16, 1, 512, 64)]
)
def test_flashinfer_in_place_of_our_decode(heads, kv_heads, width, rope):
    library = pytest.importorskip("finback.kernels.attention.flashinfer")
    tiling = tiling_of(heads, kv_heads, width + rope)
    flashinfer = library.FlashInfer(tiling, 2 / width**0.5, randn(1), most_pages=10_000)
    for case in DECODES.values():
        check_decode(paged(*case), heads, kv_heads, width, rope, other=flashinfer.plan)

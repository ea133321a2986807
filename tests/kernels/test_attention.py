import numpy as np
import pytest
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from finback.config import PAGE
from finback.kernels.attention import decode, mla_decode, mla_expand, prefill
from finback.kernels.attention.decode_plan import ITEM_KV_END, ITEM_KV_START
from finback.kernels.attention.tiling import DecodeTiling, Heads, choose_tiling, with_backend
from finback.kernels.quant.weight import FP8
from tests.kernels.inputs import (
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
    return choose_tiling(Heads(heads, kv_heads, width, 256 * (width == 576)), *rest)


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
    step = paged([(70, 1), (63, 2), (LONG, 4), (126, 4), (0, 7)])
    check_decode(step, heads, kv_heads, width, rope, queries=4)
    check_decode(paged([(64, 1), (129, 4)]), heads, kv_heads, width, rope, queries=4, back=3)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"),
    [(8, 2, 128, 0), (16, 1, 512, 64), (128 if GPU else 3, 1, 512, 64)],
)
def test_decode_from_an_fp8_cache(form, heads, kv_heads, width, rope):
    check_decode(paged([(0, 1), (LONG, 1), (63, 2)]), heads, kv_heads, width, rope, cache=FP8)


def check_decode(
    step, heads, kv_heads, width, rope, queries=1, backend="triton", cache=DTYPE, back=0
):
    """The device may move tokens `back` from where the host planned them."""
    scale = 2 / width**0.5
    tiling = tiling_of(heads, kv_heads, width + rope, queries, cache.itemsize)
    tiling = with_backend(tiling, backend, scale, randn(1), max_tokens=2048, sequence_pages=8)
    plan = plan_of(step, tiling, padding=2)
    plan.positions.sub_(back)
    tokens, decodes = plan.shape.tokens, int(plan.num_decodes)
    q = randn(tokens, heads + 2, width)[:, :heads]
    q_rope = randn(tokens, heads, 128 + rope)[..., 128:] if rope else None
    keys = filled_cache(step, kv_heads, width + rope, cache)
    values = None if rope else filled_cache(step, kv_heads, width, cache)
    arguments = (q, q_rope, keys, values, poison(*q.shape), plan, scale)
    wanted = exact(*arguments)
    decode.decode_attention_reference(*wanted)
    decode.decode_attention_triton(*arguments)
    assert not wanted[4][:decodes].isnan().any()
    written = tokens if backend == "triton" else decodes  # ours must leave the other rows alone
    assert_close(arguments[4][:written], wanted[4][:written])


@pytest.mark.parametrize(
    ("chunks", "heads"),
    [([(0, 1), (LONG, 1)], 3), ([(70, 1)], 3), ([(70, 1), (0, 2)], 9)]
    + [([(7288, 1)], 16), ([(31, 1)], 16)] * GPU,
)
def test_mla_decode(chunks, heads, monkeypatch):
    if not GPU:  # so that the interpreter's few parts take several rounds
        monkeypatch.setattr(mla_decode, "BLOCK_P", tl.constexpr(2))
    check_mla_decode(paged(chunks), heads, width=128, v_width=128 if GPU else 24)


@pytest.mark.parametrize("chunks", [[(70, 1)], [(70, 1), (0, 17)]], ids=["one", "many"])
def test_mla_decode_at_glms_widths(chunks):
    check_mla_decode(paged(chunks), heads=20 if GPU else 5, width=192, v_width=256)


def check_mla_decode(step, heads, width, v_width):
    plan = plan_of(step, tiling_of(heads, 1, 576), padding=1)
    q_latent = randn(plan.shape.tokens, heads, 512, scale=0.6)
    q = randn(plan.shape.tokens, heads, width + 64)
    w_uv = randn(heads, width + v_width, 512, scale=0.05)[:, width:]
    cache, out = filled_cache(step, 1, 576, DTYPE), poison(len(q), heads, v_width)
    arguments = (q_latent, q[..., width:], cache, w_uv, out, plan, 0.07)
    wanted = exact(*arguments)
    mla_decode.mla_decode_reference(*wanted)
    mla_decode.mla_decode_triton(*arguments)
    assert not wanted[4][:-1].isnan().any()
    assert_close(out, wanted[4])


def check_prefill(q, keys, values, latent, plan):
    """The last three tokens are padding."""
    arguments = (q, keys, values, latent, poison(*q.shape[:2], values.shape[3]), plan, 0.15)
    wanted = exact(*arguments)
    prefill.prefill_attention_reference(*wanted)
    prefill.prefill_attention_triton(*arguments)
    assert not wanted[4][int(plan.num_decodes) : -3].isnan().any()
    assert_close(arguments[4], wanted[4])


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(4, 2, 128), (3, 1, 64)])
@pytest.mark.parametrize(
    "chunks", [PREFILLS, [(3, 33)] * 9, SPLIT], ids=["ragged", "many", "split"]
)
def test_prefill(chunks, heads, kv_heads, width):
    step = paged(chunks)
    plan = plan_of(step, tiling_of(heads, kv_heads, width))
    assert (plan.prefill_splits.num_queries > 0) == (
        chunks is SPLIT or (GPU and chunks is PREFILLS)
    )
    q = randn(plan.shape.tokens, heads + 2, width)[:, :heads]
    keys, values = (filled_cache(step, kv_heads, width) for _ in range(2))
    check_prefill(q, keys, values, None, plan)


@pytest.mark.parametrize("chunks", [PREFILLS, SPLIT], ids=["ragged", "split"])
def test_latent_prefill(chunks):
    check_latent_prefill(chunks, DTYPE)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_prefill_at_any_lengths(seed):
    """Each SM takes several tiles, which begin and end anywhere in a pair of pages."""
    rng = np.random.default_rng(seed)
    chunks = list(zip(rng.integers(0, 700, 12), np.sort(rng.integers(33, 400, 12)), strict=True))
    check_latent_prefill(chunks, DTYPE)
    step = paged(chunks)
    plan = plan_of(step, tiling_of(32, 8, 128))
    keys, values = (filled_cache(step, 8, 128) for _ in range(2))
    check_prefill(randn(plan.shape.tokens, 32, 128), keys, values, None, plan)


def test_prefill_from_an_fp8_cache(form):
    check_latent_prefill([(100, 40)], FP8)
    step = paged([(100, 40)])
    plan = plan_of(step, tiling_of(4, 2, 128))
    keys, values = (filled_cache(step, 2, 128, FP8) for _ in range(2))
    check_prefill(randn(plan.shape.tokens, 4, 128), keys, values, None, plan)


@pytest.mark.parametrize("chunks", [[(9, 1), (70, 140)], SPLIT], ids=["ragged", "split"])
def test_latent_prefill_at_glms_widths(chunks):
    check_latent_prefill(chunks, DTYPE, width=192, v_width=256)


def check_latent_prefill(chunks, dtype, width=128, v_width=128):
    heads, step = 16 if GPU else 2, paged(chunks)
    plan = plan_of(step, tiling_of(heads, 1, 576))
    cache = filled_cache(step, 1, 576, dtype)
    weight = randn(heads, width + v_width, 512, scale=512**-0.5)
    expanded = mla_expand.expand_triton(cache, weight, plan)
    wanted = mla_expand.expand_reference(*exact(cache, weight, plan))
    written = ~wanted.isnan()  # the bits of an FP8 NaN widen to a number
    assert_close(expanded[: len(wanted)].where(written, wanted), wanted)
    q = randn(plan.shape.tokens, heads, width + 64)
    check_prefill(q, expanded[..., :width], expanded[..., width:], cache, plan)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 1500), st.integers(1, 5)), min_size=1, max_size=20),
    st.integers(0, 12),
    st.integers(1, 300),
    st.sampled_from([1, 2, 4, 5]),
)
def test_decode_plan_covers_each_context_once(chunks, shared, programs, queries):
    tiling = DecodeTiling(programs, 1, queries, PAGE, 4, 2)
    plan = plan_of(paged(chunks, shared), with_decode(tiling))
    pages, part_starts = plan.pages.cpu().numpy(), plan.decode_splits.starts.tolist()

    def slots(base, start, end):
        tokens = np.arange(start, end)
        return (pages[base + tokens // PAGE] * PAGE + tokens % PAGE).tolist()

    seen = [{} for _ in range(int(plan.num_decodes))]
    for first, count, base, start, end, part in plan.items[: plan.item_starts[-1]].tolist():
        assert start < end and start % PAGE == 0 and count <= queries
        for query in range(first, first + count):
            assert part not in seen[query]
            seen[query][part] = slots(base, start, min(end, int(plan.positions[query]) + 1))
    for query, parts in enumerate(seen):
        found = [slot for part in range(len(parts)) for slot in parts[part]]
        assert found == slots(int(plan.page_offsets[query]), 0, int(plan.positions[query]) + 1)
        assert part_starts[query + 1] - part_starts[query] == (len(parts) > 1) * len(parts)
    splits = [query for query, parts in enumerate(seen) if len(parts) > 1]
    assert plan.decode_splits.queries[: plan.decode_splits.num_queries].tolist() == splits
    assert part_starts[len(seen)] <= tiling.max_partials(len(seen))


@pytest.mark.parametrize("chunks", [[(10 * PAGE, 1)] * 4, [(10 * PAGE, 4)]], ids=["four", "one"])
def test_common_pages_are_read_once(chunks):
    plan = plan_of(paged(chunks, shared=10), with_decode(DecodeTiling(3, 4, 16, PAGE, 4, 2)))
    items = plan.items[: plan.item_starts[-1]]
    assert (items[:, ITEM_KV_END.value] - items[:, ITEM_KV_START.value]).sum() == 10 * PAGE + 4


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 131_000), st.integers(33, 700)), min_size=1, max_size=4),
    st.sampled_from([1, 4, 32]),
)
def test_prefill_plan_covers_each_context_once(chunks, heads):
    plan = plan_of(paged(chunks), tiling_of(heads, 1, 576)._replace(sms=132))
    reached, starts = np.zeros(plan.shape.tokens - 3, int), plan.prefill_splits.starts.tolist()
    for first, count, _, _, start, end, part in sorted(plan.tiles[: plan.num_tiles].tolist()):
        assert (reached[first : first + count] == start).all() and start < end
        assert part < max(starts[first + 1] - starts[first], 1)
        reached[first : first + count] = end
    assert (reached > plan.positions[: len(reached)].cpu().numpy()).all()
    assert starts[len(reached)] <= plan.shape.max_prefill_partials


def test_each_kind_of_attention_gets_the_plan_that_it_would_get_alone():
    step = paged([(LONG, 1), (70, 20), (200, 140)])
    tilings = [tiling_of(8, 2, 128), tiling_of(16, 1, 576)]
    together = batch_of(step, *tilings).plans
    assert [int(plan.num_decodes) for plan in together.values()] == [1, 21]
    for tiling in tilings:
        found = together[tiling.heads]
        wanted = plan_of(step, tiling)
        for name in ("pages", "item_starts", "items", "num_tiles", "tiles", "prefill_range"):
            assert getattr(found, name).equal(getattr(wanted, name)), name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "rope"), [(32, 8, 128, 0), (16, 1, 512, 64)]
)
def test_flashinfer_in_place_of_our_decode(heads, kv_heads, width, rope):
    pytest.importorskip("flashinfer")
    for case in DECODES.values():
        check_decode(paged(*case), heads, kv_heads, width, rope, backend="flashinfer")

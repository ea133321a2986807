"""DeepSeek-V4's kernels, and V4.1's forms of them. On a GPU they run at their sizes."""

import numpy as np
import pytest
import torch

from finback.arrays import cdiv, ragged_range
from finback.config import PAGE, Routing
from finback.config.model import HyperConfig
from finback.config.windows import WIDE_PAGE
from finback.engine.step import ForwardStep
from finback.kernels import hyper
from finback.kernels.attention import index_scores, top_k
from finback.kernels.attention.compressed import attend, compress, index_queries, rope_cache, rows
from finback.kernels.attention.compressed.blocks import block_batch
from finback.kernels.attention.tiling import Heads, Sparsity, choose_compressed_tile, choose_tiling
from finback.kernels.moe import token_routing
from finback.kernels.quant.weight import FP8
from tests.kernels.inputs import DEVICE, DTYPE, GPU, assert_close, batch_of, exact, ints, randn

WIDTH = 512 if GPU else 128
TOP_K = 512 if GPU else 40
LONG = 40_000 if GPU else 700
SPAN = WIDE_PAGE // PAGE
ROUNDED = torch.uint8
FINE = rows.FINE_ROWS
EPS = 1e-6
ANGLES = 7 * torch.rand(LONG + 3000, 32, device=DEVICE)
ANGLES = torch.cat([ANGLES.cos(), ANGLES.sin()], 1)


def floats(*shape, scale=1.0):
    return randn(*shape, scale=scale, dtype=torch.float32)


def heads_of(ratio, query=8):
    sparsity = Sparsity(TOP_K, 32, LONG + 1, ratio=ratio) if ratio in (1, 2, 4) else None
    return Heads(query, 1, WIDTH, 0, 128, True, sparsity, compress_ratio=ratio)


class Sequences:
    """Shuffled pages in both tables, for sequences of these lengths."""

    def __init__(self, *lengths):
        rng = np.random.default_rng(0)
        wide = np.array([cdiv(length, WIDE_PAGE) for length in lengths])
        self.num_pages = int(wide.sum()) * SPAN
        full = ragged_range(rng.permutation(wide.sum()) * SPAN, np.full(wide.sum(), SPAN))
        tables = (full, rng.permutation(self.num_pages))
        self.full, self.window = (np.split(each, wide.cumsum() * SPAN) for each in tables)

    def batch(self, heads, chunks):
        """`chunks` has (cached, new) tokens for each sequence. Those with none are left out."""
        running = [(i, start, count) for i, (start, count) in enumerate(chunks) if count]
        tables = [self.full, self.window][-len(heads.windows) :]
        pages = [each[i][: cdiv(start + n, PAGE)] for each in tables for i, start, n in running]
        _, starts, counts = np.array(running).T
        step = ForwardStep(starts, counts, np.concatenate(pages), np.zeros(counts.sum(), int))
        return batch_of(step, choose_tiling(heads, queries=4))

    def cache(self, entries, width, dtype):
        """Full of NaN, with a gap between its pages."""
        row_bytes = {ROUNDED: rows.rounded_row_bytes, FINE: rows.fine_row_bytes}
        width = row_bytes[dtype](width) if dtype in row_bytes else width
        shape = (self.num_pages, 1, entries + 1, width * dtype.itemsize)
        return torch.full(shape, 255, dtype=torch.uint8, device=DEVICE).view(dtype)[:, :, :-1]

    def filled(self, tables, lengths, ratio, width, dtype):
        """With random rows for these numbers of tokens."""
        cache = self.cache(WIDE_PAGE // ratio if tables is self.full else PAGE, width, dtype)
        for table, length in zip(tables, lengths, strict=False):
            positions = np.arange(length // ratio) * ratio
            slots = ints((table[positions // PAGE] * PAGE + positions % PAGE) // ratio)
            rows.write_rows_reference(cache, slots, floats(len(slots), width))
        return cache


def values_of(cache, width):
    slots = torch.arange(len(cache) * cache.shape[2], device=DEVICE)
    return rows.read_rows_reference(cache, slots, width)


def assert_rounded_alike(found, wanted):
    """A value within float32's error of a boundary may round either way."""
    assert torch.equal(found.isnan(), wanted.isnan()) and not wanted.isnan().all()
    written = ~wanted.isnan()
    # The interpreter truncates to bfloat16.
    differs = ~torch.isclose(found[written], wanted[written], rtol=2**-7, atol=0)
    assert differs.float().mean() < 1e-3


def assert_same_cache(found, wanted, width):
    check = assert_rounded_alike if found.dtype.itemsize == 1 else assert_close
    check(values_of(found, width), values_of(wanted, width))


def test_a_rounded_row_has_a_scale_for_each_group_and_a_finer_rotary_part():
    row = torch.zeros(1, 192, device=DEVICE)
    row[0, :3] = row.new_tensor([449, 17, 2**-9])  # with a scale of 2
    row[0, 64:66] = row.new_tensor([7 * 2**-10, 2**-25])  # which is 448 times its scale
    row[0, 128] = 1 + 2**-7
    cache = Sequences(1).cache(1, 192, ROUNDED)
    rows.write_rows_reference(cache, ints([0]), row)
    row[0, :3] = row.new_tensor([448, 16, 0])
    assert torch.equal(values_of(cache, 192)[:1], row)


def test_a_rounded_key_is_turned_and_then_has_four_bits():
    index = np.arange(64)
    signs = [[(-1) ** int(i & j).bit_count() for j in index] for i in index]
    hadamard = torch.tensor(signs, device=DEVICE) / 8
    turned = torch.zeros(2, 64, device=DEVICE)
    turned[:, :6] = turned.new_tensor([[6, 5, 2.5, -0.75, 0.25, 3.5], [6, 4, 2, -1, 0, 4]])
    turned[:, 32:34] = turned.new_tensor([[6.5, 0.625], [6, 1]])
    assert torch.equal(rows.round_key_reference(turned[0] @ hadamard), turned[1])


@pytest.mark.parametrize(("num_heads", "dtype"), [(8, DTYPE), (12, ROUNDED), (4, FINE), (0, DTYPE)])
def test_rope_and_cache(form, num_heads, dtype):
    sequences = Sequences(1, LONG + 1, 66)
    batch = sequences.batch(heads_of(0), [(0, 1), (LONG, 1), (62, 4)])
    tokens = len(batch.slots)
    q = randn(tokens, num_heads, WIDTH, scale=3)
    wanted_q = q.float()
    inputs = (randn(tokens, 2 * WIDTH)[:, WIDTH:], randn(WIDTH), EPS, ANGLES)
    found, wanted = (sequences.cache(PAGE, WIDTH, dtype) for _ in range(2))
    where = (batch.positions, batch.slots)
    rope_cache.rope_and_cache_rows_triton(q, *inputs, *where, found, norms_q=dtype != FINE)
    rope_cache.rope_and_cache_rows_reference(wanted_q, *inputs, *where, wanted, dtype != FINE)
    assert_close(q, wanted_q)
    assert_same_cache(found, wanted, WIDTH)


@pytest.mark.parametrize(
    ("ratio", "width", "dtype"),
    [(4, WIDTH, DTYPE), (4, 128, FP8), (128, WIDTH, ROUNDED)],
)
def test_compress_in_any_chunks_as_the_reference_does_in_one(ratio, width, dtype):
    """Each step ends with up to three wrong tokens, as if they were rejected drafts."""
    heads = heads_of(ratio)
    sides = 2 if ratio == 4 else 1
    ends = np.array([[3, 62, 64, 65, 127, 130, 140], [1, 1, 2, 126, 128, 128, 136]])
    if GPU:
        ends = np.hstack([ends, [[2000], [1024]]])
    lengths = ends[:, -1]
    sequences = Sequences(*lengths)
    weights = compress.CompressorWeights(floats(ratio, sides * width), randn(width), EPS, ANGLES)
    projected = [floats(length, 2 * sides * width, scale=2) for length in lengths]

    def new_cache():
        return compress.CompressorCache(
            sequences.cache(WIDE_PAGE // ratio, width, dtype),
            sequences.cache(4, 2 * sides * width, torch.float32),
            sequences.cache(1, 2 * width, torch.float32) if sides == 2 else None,
        )

    def run(function, cache, starts, ends, wrong=0):
        chunks = list(zip(starts, ends - starts + wrong, strict=True))
        batch = sequences.batch(heads, chunks)
        parts = []
        for own, start, end in zip(projected, starts, ends, strict=True):
            parts += [own[start:end], floats(wrong, own.shape[1])]
        padding = torch.full_like(projected[0][:3], torch.nan)
        function(torch.cat([*parts, padding]), weights, cache, batch, batch.compressed_plans[heads])

    wanted = new_cache()
    run(compress.compress_reference, wanted, 0 * lengths, lengths)
    for function in (compress.compress_triton, compress.compress_reference):
        found = new_cache()
        starts = 0 * lengths
        for step, step_ends in enumerate(ends.T):
            run(function, found, starts, step_ends, wrong=(len(ends.T) - 1 - step) % 4)
            starts = step_ends
        assert_same_cache(found.rows, wanted.rows, width)


def test_compress_after_a_hit_on_a_page_of_the_same_step():
    heads = heads_of(4)
    sequences = Sequences(PAGE + 4, PAGE + 4)
    sequences.window[1][0] = sequences.window[0][0]
    weights = compress.CompressorWeights(floats(4, 2 * WIDTH), randn(WIDTH), EPS, ANGLES)
    shapes = [(WIDE_PAGE // 4, WIDTH, DTYPE), (1, 4 * WIDTH, torch.float32)]
    cache = compress.CompressorCache(
        *(sequences.cache(*shape) for shape in shapes), sequences.cache(1, 2 * WIDTH, torch.float32)
    )
    projected = floats(PAGE + 4, 4 * WIDTH)
    padding = floats(3, 4 * WIDTH)
    steps = [
        ([(0, 0), (0, PAGE - 2)], [projected[: PAGE - 2]]),
        ([(PAGE, 4), (PAGE - 2, 6)], [projected[PAGE:], projected[PAGE - 2 :]]),
    ]
    for chunks, parts in steps:
        batch = sequences.batch(heads, chunks)
        plan = batch.compressed_plans[heads]
        compress.compress_triton(torch.cat([*parts, padding]), weights, cache, batch, plan)
    hitting, owning = rows.read_rows_reference(cache.rows, batch.slots[[3, 9]] // 4, WIDTH)
    assert_close(hitting, owning)
    assert owning.isfinite().all()


@pytest.mark.parametrize(
    ("rounds", "turns", "share"),
    [(False, True, (0, 1)), (True, True, (1, 3)), (True, False, (0, 2))],
)
def test_index_queries(form, rounds, turns, share):
    positions = ints([0, 5, LONG, 63, 64, 65, 0])
    tokens = range(share[0], len(positions), share[1])
    head_weights = floats(len(positions), 40)[:, 16:]
    arguments = (randn(len(tokens), 24, 128), head_weights, ANGLES, positions, tokens, rounds)
    q, weights = index_queries.index_queries_triton(*arguments, turns)
    wanted_q, wanted_weights = index_queries.index_queries_reference(*exact(*arguments), turns)
    scales = weights / wanted_weights
    assert (scales > 0).all()
    (assert_rounded_alike if rounds else assert_close)(q.float() * scales[..., None], wanted_q)


# Decodes with no compressed row and on both sides of top_k, drafts, and a chunk.
RAGGED = [(0, 1), (2, 1), (4 * TOP_K - 1, 1), (4 * TOP_K + 3, 1), (LONG - 4, 4), (125, 5)]


@pytest.mark.parametrize(("ratio", "dtype"), [(4, DTYPE), (4, FP8), (2, DTYPE), (1, FP8)])
@pytest.mark.parametrize("back", [0, 3])
def test_the_indexer_chooses_among_compressed_rows(ratio, dtype, back):
    heads = heads_of(ratio)
    chunks = [(start + back, count) for start, count in RAGGED]
    sequences = Sequences(*map(sum, chunks))
    batch = sequences.batch(heads, chunks)
    batch.positions[:-3] -= back
    keys = sequences.filled(sequences.full, map(sum, RAGGED), ratio, 128, dtype)
    (each,) = batch.compressed_plans[heads].index_rounds
    tokens = len(each.tokens)
    q = randn(tokens, 32, 128)
    weights = floats(tokens, 32)
    found, wanted = torch.full((2, tokens, heads.sparsity.score_columns), torch.nan, device=DEVICE)
    index_scores.index_scores_triton(q, weights, keys, found, each)
    index_scores.index_scores_reference(q, weights, keys, wanted, each)
    lengths = each.lengths().tolist()
    assert max(lengths) > TOP_K
    for row, length in enumerate(lengths):
        if length > TOP_K:
            assert wanted[row, :length].isfinite().all()
            assert_close(found[row, :length], wanted[row, :length])
    chosen, wanted_chosen = torch.full((2, tokens, TOP_K), -7, dtype=torch.int32, device=DEVICE)
    top_k.choose_top_k_triton(found, chosen, each)
    top_k.choose_top_k_reference(found, wanted_chosen, each)
    assert torch.equal(chosen.sort().values, wanted_chosen.sort().values)


def split_queries(monkeypatch, splits):
    """With one, the tile is that of a large step."""

    def tile(heads, _, is_rounded, is_sparse):
        tokens = 8192 if splits == 1 else 1
        return choose_compressed_tile(heads, tokens, is_rounded, is_sparse)._replace(splits=splits)

    monkeypatch.setattr(attend, "choose_compressed_tile", tile)


def assert_attends(monkeypatch, q, seen, *rest):
    """Rounding would magnify the kernel's own error, so it is checked apart."""
    result = attend.attend_rows_triton(q, seen, *rest).float()
    monkeypatch.setattr(attend.Rows, "rounds_result", False)
    unrounded = attend.attend_rows_triton(q, seen, *rest).float()
    wanted = attend.attend_rows_reference(q.float(), seen, *rest)
    assert wanted.isfinite().all()
    assert_close(unrounded, wanted)
    if seen.window.dtype != FINE:
        assert torch.equal(result, unrounded)
        return
    assert torch.equal(rows.round_as_window_reference(result), result)
    least = (rows.round_as_window_reference(unrounded) - unrounded).abs()
    slack = 2 * torch.finfo(DTYPE).eps * unrounded.abs().amax(2, keepdim=True)
    assert ((result - unrounded).abs() <= least + slack).all()


@pytest.mark.parametrize(
    ("ratio", "num_heads", "dtype", "splits"),
    [(0, 8, DTYPE, 4), (4, 8, ROUNDED, 1), (4, 4, DTYPE, 3), (128, 32, ROUNDED, 1)]
    + [(1, 8, FINE, 4), (0, 8, FINE, 1), (128, 4, ROUNDED, 1)]
    + [(128, 16, ROUNDED, None), (0, 12, ROUNDED, None), (128, 8, DTYPE, None)] * GPU
    + [(2, 64, FINE, None), (1, 8, FINE, 16), (4, 4, ROUNDED, 5), (0, 24, ROUNDED, 2)] * GPU
    + [(4, 64, ROUNDED, None), (128, 8, ROUNDED, None), (128, 8, DTYPE, 16)] * GPU,
)
def test_attention(monkeypatch, ratio, num_heads, dtype, splits):
    heads = heads_of(ratio, num_heads)
    chunks = RAGGED + [(LONG - 1100, 1100)] * (splits is None)
    lengths = list(map(sum, chunks))
    sequences = Sequences(*lengths)
    batch = sequences.batch(heads, chunks)
    tokens = len(batch.slots)
    if splits:
        split_queries(monkeypatch, splits)
    window = sequences.filled(sequences.window, lengths, 1, WIDTH, dtype)
    compressed = sequences.filled(sequences.full, lengths, ratio, WIDTH, dtype) if ratio else None
    selected = None
    if heads.sparsity:
        (each,) = batch.compressed_plans[heads].index_rounds
        selected = batch.slots.new_empty(tokens, TOP_K)
        top_k.choose_top_k_reference(floats(tokens, LONG), selected, each)
    q = randn(tokens, num_heads, WIDTH, scale=2)
    inputs = (attend.Rows(window, compressed, selected), 3 + floats(num_heads), ANGLES)
    assert_attends(monkeypatch, q, *inputs, batch, heads, WIDTH**-0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(("ratio", "dtype"), [(4, ROUNDED), (2, FINE)])
@pytest.mark.parametrize("form", ["widened"], indirect=True)
def test_attention_as_before_hopper(monkeypatch, form, ratio, dtype):
    test_attention(monkeypatch, ratio, 8, dtype, splits=3)


@pytest.mark.parametrize(("dtype", "splits"), [(DTYPE, 4), (FINE, 1)] + [(ROUNDED, 4)] * GPU)
def test_blocks_of_drafts_see_their_window_and_themselves(monkeypatch, dtype, splits):
    """The last block is padding. Only the rows before a block are cached."""
    lengths = [1, 190]
    sequences = Sequences(*lengths)
    split_queries(monkeypatch, splits)
    pages = ints(np.concatenate(sequences.window))
    tokens = ints(np.zeros((3, 3)))
    batch = block_batch(tokens, ints([*lengths, 0]), ints([0, SPAN, 2**30]), pages, window=128)
    window = sequences.filled(sequences.window, lengths, 1, WIDTH, dtype)
    own = sequences.cache(1, WIDTH, dtype)
    rows.write_rows_reference(own, batch.slots[:6], floats(6, WIDTH))
    seen = attend.Rows(window, own, batch.block_slots, batch.window_ends)
    q = randn(9, 8, WIDTH, scale=2)
    assert_attends(monkeypatch, q, seen, floats(8), ANGLES, batch, heads_of(0), WIDTH**-0.5)


@pytest.mark.parametrize(
    ("tokens", "width", "terms", "is_final"),
    [(3, 200, (), False), (18, 128, (3,), True), (67, 64, (), False)]
    + [(1, 4096, (), False), (300, 7168, (7,), False), (2049, 4096, (), False)] * GPU,
)
def test_hyper_connections(tokens, width, terms, is_final):
    num_rows = 4 if is_final else 24
    fn = floats(num_rows, 4 * width, scale=(4 * width) ** -0.5)
    weights = hyper.HyperWeights(fn, floats(num_rows), 1 + floats(3, scale=0.3))
    inputs = (randn(tokens, *terms, width), randn(tokens, 4, width), floats(tokens, 5, 4), fn)
    streams, sums = hyper.update_streams_triton(*inputs)
    wanted_streams, wanted_sums = hyper.update_streams_reference(*exact(*inputs))
    assert_close(streams, wanted_streams)
    assert_close(sums.sum(1)[:, :-1], wanted_sums[:, 0, :-1])
    assert_close(sums.sum(1)[:, -1:], wanted_sums[:, 0, -1:])

    rest = (sums, weights, HyperConfig(4, sinkhorn_iters=20, eps=1e-6), randn(width), EPS)
    normed, mixing = hyper.collapse_and_norm_triton(streams, *rest)
    wanted_normed, wanted_mixing = hyper.collapse_and_norm_reference(streams.float(), *rest)
    assert_close(normed, wanted_normed)
    torch.testing.assert_close(mixing, wanted_mixing, rtol=1e-4, atol=1e-6)

    pre, wanted_pre = floats(tokens, 4).repeat(2, 1, 1)
    late, _ = hyper.collapse_and_norm_triton(streams, *rest, late_pre=pre)
    wanted_late, _ = hyper.collapse_and_norm_reference(streams.float(), *rest, late_pre=wanted_pre)
    assert_close(late, wanted_late)
    torch.testing.assert_close(pre, wanted_pre, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("local_experts", [range(12), range(4, 8)])
def test_routing_by_token(local_experts):
    routing = Routing(12, 6, 0, scoring="sqrtsoftplus", renormalize=True, scaling_factor=1.5)
    table = torch.randint(12, (50, 6), dtype=torch.int32, device=DEVICE)
    where = (ints([3, 49, 0, 3, 7, 20]), ints([5, 6, 7, 8, -1, 0]))
    arguments = (floats(6, 12, scale=8), table, *where, routing, local_experts)
    ids, weights = token_routing.route_by_token_triton(*arguments)
    wanted_ids, wanted_weights = token_routing.route_by_token_reference(*arguments)
    assert torch.equal(ids, wanted_ids)
    torch.testing.assert_close(weights, wanted_weights, rtol=1e-4, atol=0)

"""The kernels that only DeepSeek-V4.1 has. On a GPU they run at its sizes."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from finback.config import PAGE
from finback.config.windows import WIDE_PAGE
from finback.kernels import engram
from finback.kernels.attention import top_k
from finback.kernels.attention.compressed import candidates, rows, shared_rows
from finback.kernels.quant.weight import FP8
from finback.kernels.streams import in_background
from finback.weights.host import NodeMemory
from tests.kernels.inputs import DEVICE, DTYPE, GPU, assert_close, ints, poison, randn
from tests.kernels.test_compressed import (
    ANGLES,
    FINE,
    LONG,
    TOP_K,
    WIDTH,
    Sequences,
    assert_same_cache,
    floats,
    heads_of,
    values_of,
)

EPS = 1e-20
# Where two sequences' chunks end. Each step also has up to three tokens that are then rejected.
ENDS = np.array([[3, 62, 64, 65, 67, 70], [1, 1, 2, 5, 6, 8]])


def steps_with_rejections(sequences, heads, inputs, wrong_inputs):
    """Each step's batch, its inputs with padding, and which of its tokens are kept."""
    starts = [0, 0]
    for step, ends in enumerate(ENDS.T):
        wrong = (len(ENDS.T) - 1 - step) % 4
        batch = sequences.batch(heads, list(zip(starts, ends - starts + wrong, strict=True)))
        parts = []
        kept = []
        for own, start, end in zip(inputs, starts, ends, strict=True):
            parts += [own[start:end], wrong_inputs(wrong)]
            kept += [True] * (end - start) + [False] * wrong
        yield batch, torch.cat([*parts, wrong_inputs(3)]), kept + [False] * 3
        starts = ends


def one_step(sequences, heads, inputs, wrong_inputs):
    batch = sequences.batch(heads, [(0, len(own)) for own in inputs])
    return batch, torch.cat([*inputs, wrong_inputs(3)])


@pytest.mark.parametrize(
    ("shared", "values", "rounded"),
    [
        (False, {0: 449, 1: 17, 31: 2**-9, 32: 7 * 2**-10}, {0: 448, 1: 16, 32: 7 * 2**-10}),
        # The first scale is 1.125 and the second 1, as E4M3 has neither 6.5 / 6 nor 6.25 / 6.
        (True, {0: 6.5, 1: -1, 16: 6.25, 17: 2.5, 18: 0.25}, {0: 6.75, 1: -1.125, 16: 6, 17: 2}),
    ],
)
def test_a_fine_row_is_rounded_by_its_kind(shared, values, rounded):
    row, wanted = torch.zeros(2, 1, 64, device=DEVICE)
    row[0, list(values)] = row.new_tensor(list(values.values()))
    wanted[0, list(rounded)] = row.new_tensor(list(rounded.values()))
    cache = Sequences(1).cache(1, 64, FINE)
    rows.write_rows_reference(cache, ints([0]), row, shared)
    assert torch.equal(values_of(cache, 64)[:1], wanted)


@pytest.mark.parametrize(
    ("ratio", "dtypes"), [(2, (DTYPE, DTYPE)), (2, (FINE, FP8)), (1, (FINE, FP8))]
)
def test_rows_in_any_chunks_as_the_reference_makes_them_in_one(ratio, dtypes):
    heads = heads_of(ratio)
    sequences = Sequences(*ENDS[:, -1])
    projected = [floats(length, ratio * WIDTH, scale=2) for length in ENDS[:, -1]]
    norm = randn(WIDTH)
    key_norm = randn(128)

    def new_cache():
        return shared_rows.SharedCache(
            sequences.cache(WIDE_PAGE // ratio, WIDTH, dtypes[0]),
            sequences.cache(WIDE_PAGE // ratio, 128, dtypes[1]),
            sequences.cache(4, 2 * WIDTH, torch.float32) if ratio == 2 else None,
        )

    def run(side, cache, batch, inputs):
        plan = batch.compressed_plans[heads]
        arguments = (norm, EPS, inputs, cache.states, batch, plan)
        pooled = shared_rows.pool_rows_reference(*arguments)
        if side == "triton":
            assert_close(shared_rows.pool_rows_triton(*arguments), pooled)
        raw_keys = pooled[:, -128:].flip(1)
        store = getattr(shared_rows, f"cache_shared_rows_{side}")
        store(pooled, raw_keys, inputs, key_norm, EPS, ANGLES, cache, batch, plan)

    step_inputs = (sequences, heads, projected, lambda count: floats(count, ratio * WIDTH))
    wanted = new_cache()
    run("reference", wanted, *one_step(*step_inputs))
    for side in ("triton", "reference"):
        found = new_cache()
        for batch, inputs, _ in steps_with_rejections(*step_inputs):
            run(side, found, batch, inputs)
        assert_same_cache(found.rows, wanted.rows, WIDTH)
        assert_same_cache(found.keys, wanted.keys, 128)


def test_candidates(monkeypatch):
    """Rows lie on both sides of the length from which blocks are dropped, and of a block's end."""
    num_blocks = 2048 if GPU else 6
    if not GPU:
        monkeypatch.setattr(candidates, "TILE", 256)
    heads = heads_of(1)
    chunks = [(0, 1), (TOP_K, 1), (8 * num_blocks - 2, 4), (LONG - 9, 9)]
    batch = Sequences(*map(sum, chunks)).batch(heads, chunks)
    (each,) = batch.compressed_plans[heads].index_rounds
    lengths = each.lengths()[:, None]
    unseen = torch.arange(heads.sparsity.score_columns, device=DEVICE) >= lengths
    scores = floats(*unseen.shape).masked_fill(unseen, torch.nan)

    block_scores, wanted_scores = scores.new_full((2, len(scores), 3 * PAGE * (1 + 30 * GPU)), -7)
    candidates.score_blocks_triton(scores, block_scores, each, num_blocks, 8)
    candidates.score_blocks_reference(scores, wanted_scores, each, num_blocks, 8)
    assert torch.equal(block_scores, wanted_scores)

    chosen, wanted_chosen = lengths.new_empty(2, len(scores), num_blocks)
    top_k.choose_top_k_triton(block_scores, chosen, each, span=8)
    top_k.choose_top_k_reference(block_scores, wanted_chosen, each, span=8)
    assert torch.equal(chosen.sort().values, wanted_chosen.sort().values)
    assert (chosen == (lengths - 1) // 8).any(1).all()

    wanted = scores.clone()
    candidates.keep_candidates_triton(scores, chosen, each, 8)
    candidates.keep_candidates_reference(wanted, chosen, each, 8)
    assert torch.equal(scores[~unseen], wanted[~unseen]) and wanted.isinf().any()

    slots, wanted_slots = lengths.new_empty(2, len(scores), TOP_K)
    top_k.choose_top_k_triton(scores, slots, each)
    top_k.choose_top_k_reference(wanted, wanted_slots, each)
    assert torch.equal(slots.sort().values, wanted_slots.sort().values)


def ngram_table(width, in_fp8):
    """In host memory, with the multipliers of Flash's first table."""
    primes = [101, 103, 107, 109, 113, 127]
    memory = NodeMemory()

    def on_host(values):
        return memory.allocate(values.shape, values.dtype, torch.device(DEVICE)).copy_(values)

    exponents = torch.randint(120, 130, (sum(primes), width // 32), dtype=torch.uint8)
    return engram.NgramTable(
        classes=torch.randint(99_092, (50,), dtype=torch.int32, device=DEVICE),
        pad_token=2,
        multipliers=torch.tensor(
            [76632096046245, 4839876093313, 35959672319349, 73987337458391], device=DEVICE
        ),
        primes=torch.tensor(primes, device=DEVICE),
        first_rows=torch.tensor([0, *accumulate(primes[:-1])], device=DEVICE),
        values=on_host(torch.randn(sum(primes), width).to(FP8 if in_fp8 else DTYPE)),
        scales=on_host(exponents).view(torch.float8_e8m0fnu) if in_fp8 else None,
    )


@pytest.mark.parametrize("in_fp8", [True, False])
def test_lookups_in_any_chunks_as_the_reference_makes_them_in_one(in_fp8):
    width = 256 if GPU else 64
    table = ngram_table(width, in_fp8)
    sequences = Sequences(*ENDS[:, -1])

    def random_tokens(count):
        return torch.randint(50, (count,), dtype=torch.int32, device=DEVICE)

    def run(function, history, batch, tokens):
        out = poison(len(tokens), 6, width)
        wait = in_background(out.device, lambda: function(out, tokens, table, history, batch, 128))
        wait()
        assert not out[-3:].any()
        return out

    step_inputs = (sequences, heads_of(0), list(map(random_tokens, ENDS[:, -1])), random_tokens)
    wanted_history, history = (sequences.cache(PAGE, 1, torch.int32) for _ in range(2))
    whole, tokens = one_step(*step_inputs)
    wanted = run(engram.look_up_reference, wanted_history, whole, tokens)
    by_slot = dict(zip(whole.slots.tolist(), wanted, strict=True))
    for batch, tokens, kept in steps_with_rejections(*step_inputs):
        found = run(engram.look_up_triton, history, batch, tokens)
        for slot, own in zip(batch.slots[kept].tolist(), found[kept], strict=True):
            assert torch.equal(own, by_slot[slot])


def test_a_history_that_was_never_written_hashes_into_the_table():
    table = ngram_table(64, in_fp8=False)
    sequences = Sequences(100)
    batch = sequences.batch(heads_of(0), [(99, 1)])
    history = sequences.cache(PAGE, 1, torch.int32)
    found, wanted = poison(2, 4, 6, 64)
    engram.look_up_triton(found, batch.tokens, table, history, batch, 128)
    engram.look_up_reference(wanted, batch.tokens, table, history, batch, 128)
    assert torch.equal(found, wanted)


@pytest.mark.parametrize(("tokens", "width"), [(3, 200)] + [(300, 5120)] * GPU)
def test_the_gate(tokens, width):
    streams = randn(tokens, 4, width)
    keys_and_value = randn(tokens, 5 * width, scale=3)
    keys_and_value[0, :width] = 0
    wanted = streams.float()
    weights = randn(8, width)
    engram.add_gated_triton(streams, keys_and_value, weights, EPS)
    engram.add_gated_reference(wanted, keys_and_value, weights, EPS)
    assert_close(streams, wanted)

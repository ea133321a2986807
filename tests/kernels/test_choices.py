"""Which kernel each operation gets. The rules are plain data, so no card need be present."""

from functools import partial

import pytest
import torch

from finback.kernels import device
from finback.kernels.attention.tiling import Heads, choose_compressed_tile, choose_tiling
from finback.kernels.gemm.tiling import GemvTile, SkinnyTile, Tile, choose_dense
from finback.kernels.moe.tiling import (
    ExpertsChoice,
    choose_expert_tile,
    choose_experts,
    fuses_shared_mlp,
)
from finback.weights.formats import Format, Fp8Rows, Nvfp4
from tests.kernels.compile_for import CARDS


@pytest.fixture
def card(request, monkeypatch):
    monkeypatch.setattr(device, "card", lambda: CARDS[request.param])


def weight(stored_as, rows, k):
    with torch.device("meta"):
        return stored_as.allocate([rows], k, partial(torch.empty, dtype=torch.bfloat16))


def banks(stored_as, experts):
    return weight(stored_as, experts * 2 * 1408, 2048), weight(stored_as, experts * 2048, 1408)


@pytest.mark.parametrize(
    ("card", "stored_as", "tokens", "kind"),
    [
        ("H100", Format(), 1, GemvTile),
        ("H100", Format(), 32, Tile),
        ("H100", Format(), 48, str),
        ("H100", Fp8Rows(), 64, Tile),
        ("H100", Fp8Rows(), 1024, str),
        ("A100", Fp8Rows(), 1024, Tile),
        ("H100", Nvfp4(), 1024, Tile),
        ("H100", Nvfp4(), 4096, str),
    ],
    indirect=["card"],
)
def test_cublas_gets_the_large_gemms_whose_format_it_knows(card, stored_as, tokens, kind):
    choice = choose_dense(tokens, torch.bfloat16, weight(stored_as, 4096, 4096), gated=False)
    assert type(choice) is kind


@pytest.mark.parametrize(
    ("card", "stored_as", "tokens", "kind"),
    [
        ("H100", Format(), 1, Tile),
        ("H100", Format(), 16, Tile),
        ("H100", Format(), 24, str),
        ("H100", Fp8Rows(), 1024, Tile),
        ("A100", Format(), 1024, Tile),
    ],
    indirect=["card"],
)
def test_batch_invariance_leaves_cublas_only_large_16_bit_gemms_on_hopper(
    card, stored_as, tokens, kind, monkeypatch
):
    monkeypatch.setattr(device, "batch_invariant", True)
    choice = choose_dense(tokens, torch.bfloat16, weight(stored_as, 4096, 4096), gated=False)
    assert type(choice) is kind


@pytest.mark.parametrize(
    ("card", "tokens", "rows", "kind"),
    [
        ("H100", 48, 28672, Tile),
        ("H100", 128, 28672, Tile),
        ("H100", 160, 28672, str),
        ("H100", 128, 3584, str),
        ("H100", 128, 51200, str),
        ("A100", 128, 24576, str),
    ],
    indirect=["card"],
)
def test_a_gated_gemm_of_one_wave_keeps_its_activation_fused(card, tokens, rows, kind):
    choice = choose_dense(tokens, torch.bfloat16, weight(Format(), rows, 4096), gated=True)
    assert type(choice) is kind


@pytest.mark.parametrize(
    ("card", "stored_as", "tokens", "rows", "kind"),
    [
        ("H100", Format(), 2, 256, SkinnyTile),
        ("H100", Fp8Rows(), 8, 2112, SkinnyTile),
        ("H100", Fp8Rows(), 16, 2112, Tile),
        ("H100", Format(), 8, 2112, Tile),
        ("H100", Nvfp4(), 8, 256, Tile),
        ("A100", Fp8Rows(), 8, 256, Tile),
    ],
    indirect=["card"],
)
def test_a_few_tokens_hold_a_small_weight_in_registers(card, stored_as, tokens, rows, kind):
    choice = choose_dense(tokens, torch.bfloat16, weight(stored_as, rows, 7168), gated=False)
    assert type(choice) is kind


@pytest.mark.parametrize("card", ["H100"], indirect=True)
def test_only_a_gemm_with_few_rows_splits_k(card):
    def splits(rows):
        return choose_dense(16, torch.bfloat16, weight(Format(), rows, 7168), gated=False).splits

    assert splits(256) > 1
    assert splits(16384) == 1


@pytest.mark.parametrize(
    ("card", "stored_as", "tokens", "wanted"),
    [
        ("H100", Format(), 1, ExpertsChoice("grouped", "grouped")),
        ("H100", Format(), 8, ExpertsChoice("grouped", "grouped")),
        ("H100", Format(), 256, ExpertsChoice("grouped", "grouped", sorts=True, overlaps=True)),
        ("H100", Fp8Rows(), 256, ExpertsChoice("grouped", "grouped", sorts=True)),
        ("H100", Fp8Rows(), 8192, ExpertsChoice("grouped", "grouped", sorts=True)),
        ("H100", Format(), 8192, ExpertsChoice("grouped_hopper", "grouped_hopper", sorts=True)),
        ("A100", Format(), 8192, ExpertsChoice("grouped", "grouped", sorts=True, overlaps=True)),
    ],
    indirect=["card"],
)
def test_experts(card, stored_as, tokens, wanted):
    assert choose_experts(tokens, 8 * tokens, 66, banks(stored_as, 66)) == wanted


@pytest.mark.parametrize("card", ["H100"], indirect=True)
def test_a_short_fp8_down_projection_is_persistent_unless_its_bits_must_not_vary(card, monkeypatch):
    short = weight(Fp8Rows(), 160 * 768, 5120), weight(Fp8Rows(), 160 * 5120, 384)
    assert choose_experts(4096, 6 * 4096, 160, short).down == "grouped_hopper"
    monkeypatch.setattr(device, "batch_invariant", True)
    assert choose_experts(4096, 6 * 4096, 160, short).down == "grouped"


@pytest.mark.parametrize("card", ["H100"], indirect=True)
@pytest.mark.parametrize(
    ("pairs", "k", "block_k"), [(64, 2880, 512), (512, 2880, 256), (64, 1440, 512), (64, 1408, 128)]
)
def test_packed_experts_take_long_blocks_if_the_last_wastes_little(card, pairs, k, block_k):
    assert choose_expert_tile(pairs, 128, weight(Nvfp4(), 128 * 2880, k), ep_size=1).k == block_k


@pytest.mark.parametrize("card", ["H100"], indirect=True)
def test_the_shared_mlp_is_fused_only_for_one_token_under_expert_parallelism(card):
    routed = banks(Format(), 8)
    shared = banks(Format(), 1)
    assert fuses_shared_mlp(tokens=1, top_k=6, ep_size=8, routed=routed, shared=shared)
    assert not fuses_shared_mlp(tokens=2, top_k=6, ep_size=8, routed=routed, shared=shared)
    assert not fuses_shared_mlp(tokens=1, top_k=6, ep_size=1, routed=routed, shared=shared)


@pytest.mark.parametrize(
    ("card", "heads", "queries", "wanted"),
    [
        ("H100", 128, 1, True),
        ("H100", 16, 1, False),
        ("H100", 16, 4, True),
        ("H100", 8, 4, True),
        ("H100", 8, 2, False),
        ("H100", 32, 1, False),
        ("A100", 128, 1, False),
    ],
    indirect=["card"],
)
def test_compute_bound_mla_gets_hoppers_kernel(card, heads, queries, wanted):
    assert choose_tiling(Heads(heads, 1, 576, 256), queries).decode.hopper_mla == wanted


@pytest.mark.parametrize(
    ("card", "heads", "tokens", "is_sparse", "tile_heads", "queries"),
    [
        ("H100", 8, 256, False, 8, 1),
        ("H100", 8, 512, False, 16, 2),
        ("H100", 8, 8192, False, 64, 8),
        ("H100", 8, 8192, True, 8, 1),
        ("H100", 64, 128, True, 64, 1),
        ("A100", 8, 8192, False, 16, 2),
        ("A100", 64, 8192, False, 16, 1),
    ],
    indirect=["card"],
)
def test_queries_share_their_rows_once_the_card_is_full(
    card, heads, tokens, is_sparse, tile_heads, queries
):
    kind = Heads(heads, 1, 512, window=128, compress_ratio=128)
    tile = choose_compressed_tile(kind, tokens, is_rounded=True, is_sparse=is_sparse)
    assert (tile.heads, tile.queries, tile.splits) == (tile_heads, queries, 1)

"""DeepSeek-V3.2 and GLM-5, at contexts of many times the 45 tokens that their indexers choose."""

import pytest
import torch

from finback.config import PAGE, Options, ParallelConfig, StartupError, read_config
from finback.config.collectives import HOPPER, collective_seconds
from finback.config.roofline import GPUS
from finback.engine.runner.kv_cache import KVCache
from finback.kernels.attention import tiling
from finback.kernels.quant.weight import FP8
from finback.layers.cache import CacheSpec
from finback.models.footprint import rank_costs
from tests.answers import check_answers, check_prefix_hit, check_prompts
from tests.checkpoints import CONFIGS, oracle_logprobs, random_prompt, write_quantised
from tests.mtp import write_with_mtp
from tests.packers import FORMATS
from tests.servers import EXACT, serve
from tests.weights.test_quantized import assert_scores, assert_scores_differ, scores

H100 = GPUS["h100"]
CLEAR_SEEDS = (2, 4)  # their prompts have no index scores that tie to float32's last bits


def test_two_ranks_with_mtp_and_the_host_tier(checkpoint, tmp_path):
    """The ranks split chunks of 75 tokens unevenly. The pool holds one prompt at a time."""
    folder = write_with_mtp(checkpoint("four-layer-glm-5.2"), tmp_path)
    flags = ("--tp", 2, "--speculative-algorithm", "NEXTN", "--chunked-prefill-size", 75)
    tier = ("--enable-hierarchical-cache", "--hicache-ratio", 5, "--max-total-tokens", 6 * PAGE)
    prompts = [random_prompt(300, seed) for seed in CLEAR_SEEDS]
    with serve("--model-path", folder, *EXACT, *flags, *tier) as server:
        check_prompts(server, folder, prompts, new=20, logprob_start_len=0)
        again = check_prompts(server, folder, prompts, new=8, logprob_start_len=-1)
        assert [reply["meta_info"]["cached_tokens"] for reply in again] == [4 * PAGE] * 2
        assert server.metric("load_back_tokens_total") >= 4 * PAGE


def test_dp_attention_with_drafts(checkpoint):
    """A lone request leaves the other group only padding."""
    folder = checkpoint("v3.2")
    flags = ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--speculative-algorithm", "NGRAM")
    with serve("--model-path", folder, *EXACT, *flags, "--chunked-prefill-size", 200) as server:
        check_answers(server, folder, lengths=(1, 40, 64, 250))
        check_prefix_hit(server, folder)


@pytest.mark.parametrize(("name", "interleaved"), [("v3.2", False), ("glm-5.2", True)])
def test_dense_attention_and_the_other_pairing_fail(checkpoint, monkeypatch, name, interleaved):
    monkeypatch.setattr(tiling, "MAX_INDEX_SCORES", 2**24)  # so that a step takes several rounds
    folder = checkpoint(name)
    prompt = random_prompt(250)
    wanted = oracle_logprobs(folder, prompt)
    assert_scores(scores(folder, prompt), wanted, prompt)
    for fault in ({"index_topk": 512}, {"indexer_rope_interleave": not interleaved}):
        found = scores(folder, prompt, json_model_override_args=fault)
        assert_scores(found[:45], wanted, prompt[:46])  # these see their whole context
        assert_scores_differ(found, wanted, prompt)


@pytest.mark.parametrize("name", ["blocks", "awq-64", "nvfp4"])
def test_quantised(checkpoint, tmp_path, name):
    folder, plain = write_quantised(checkpoint("wide-glm-5.2"), tmp_path, *FORMATS[name])
    prompt = random_prompt(120)
    assert_scores(scores(folder, prompt), oracle_logprobs(plain, prompt), prompt)


def test_the_host_tier_moves_a_page_as_two_banks():
    latent = CacheSpec("latent", 1, 576, FP8)
    keys = CacheSpec("keys", 1, 128, FP8)
    cache = KVCache([(latent, keys), (latent,), (latent, keys)], 1, torch.device("cpu"))
    assert [bank.words.shape[1] for bank in cache.banks] == [2, 3]


def indexed_layers(**overrides):
    config = read_config(CONFIGS / "GLM-5.2-FP8", overrides)
    layers = (*config.layers, config.mtp_layer)
    return [index for index, layer in enumerate(layers) if layer.attention.sparse.has_indexer]


def test_which_of_glms_layers_have_an_indexer():
    assert indexed_layers() == [0, 1, 2, *range(6, 75, 4), 78]
    assert indexed_layers(num_hidden_layers=3, index_topk_pattern="FSF") == [0, 2, 3]
    kinds = ["full", "shared", "shared", "shared"]
    assert indexed_layers(num_hidden_layers=3, index_topk_pattern="FSF", indexer_types=kinds) == [
        0,
        3,
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"indexer_types": ["full"]}, "indexer_types must say full or shared for each of 78"),
        ({"index_topk_pattern": "FX" * 39}, "index_topk_pattern must say"),
        ({"index_topk_pattern": "SF" * 39}, "first layer without an indexer"),
        ({"mlp_layer_types": ["dense", "sparse"]}, "layer 1 'sparse'"),
        ({"index_head_dim": 32}, "no room for the 64 values"),
        ({"index_topk": 0}, "bad index_topk"),
        ({"q_lora_rank": None}, "lacks q_lora_rank"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(StartupError, match=message):
        indexed_layers(**overrides)


def costs_of(name, cache_dtype=None):
    config = Options(str(CONFIGS / name)).model_config()
    return rank_costs(config, ParallelConfig(8), torch.bfloat16, cache_dtype)


def test_only_layers_with_an_indexer_cache_its_keys():
    assert costs_of("DeepSeek-V3.2").kv_bytes == 2 * 61 * (576 + 128)
    assert costs_of("GLM-5.2-FP8", FP8).kv_bytes == 78 * 576 + 21 * 128


def test_the_roofline_past_top_k():
    costs = costs_of("DeepSeek-V3.2")
    more = 100_000

    def growth(seconds):
        return seconds(4096 + more) - seconds(4096)

    # Further context costs a decode only its index keys, and a chunk a rank's share of the scores.
    reading = more * 61 * 256 / H100.bytes_per_second
    scoring = more * 61 * 1024 * 16384 / 8 / H100.flops
    assert growth(lambda cached: costs.decode_seconds(H100, 1, cached)) == pytest.approx(reading)
    chunk = growth(lambda cached: costs.chunk_seconds(H100, cached, 1024))
    assert chunk == pytest.approx(reading + scoring)
    dense = costs_of("DeepSeek-V3")
    assert costs.chunk_seconds(H100, 131_000, 1024) < dense.chunk_seconds(H100, 131_000, 1024)


def test_plan_counts_the_gather_of_a_large_steps_choices():
    def seconds(name, tokens):
        options = Options(str(CONFIGS / name), tp_size=8)
        return collective_seconds(options, options.model_config(), HOPPER, tokens)

    assert seconds("DeepSeek-V3.2", 32) == seconds("DeepSeek-V3", 32)
    assert seconds("DeepSeek-V3.2", 64) > seconds("DeepSeek-V3", 64) + 61 * 16e-6

"""DeepSeek-V4.1, well past its window of 128, its 20 chosen rows and its 48 candidates."""

import json
from dataclasses import replace

import pytest
import torch

from finback.config import Options, StartupError
from finback.config.engram import token_classes
from finback.config.families.deepseek_v41 import DeepSeekV41
from finback.config.model import HyperConfig
from finback.config.roofline import GIB, GPUS
from finback.config.windows import WIDE_PAGE
from finback.engine.cluster.launcher import new_memfd
from finback.engine.messages import Sampling, Submit
from finback.engine.runner.inputs import EMPTY_STEP
from finback.engine.runner.kv_cache import KVCache
from finback.engine.scheduler import scheduler
from finback.engine.startup import estimate
from finback.kernels.attention.compressed.attend import Rows
from finback.layers import engram, shared_rows
from finback.models.decoder import Decoder
from finback.models.footprint import META
from finback.weights.host import NodeMemory
from finback.weights.store import WeightStore
from tests.accuracy import reference_logprobs
from tests.checkpoints import CONFIGS, VOCAB, read_tensors, write_copy
from tests.models.test_v4 import engine, scores
from tests.models.v41.checkpoint import (
    ANSWERS,
    DRAFTY_PROMPTS,
    PROMPTS,
    SHORT_PROMPTS,
    SMALL,
    write_checkpoint,
)
from tests.offline import run, start_runner
from tests.packers import BLOCKS
from tests.servers import EXACT, serve

FLASH = str(CONFIGS / "DeepSeek-V4.1-Flash")
OPTIONS = Options(FLASH, tp_size=8, ep_size=8)
ORACLE = json.loads(ANSWERS.read_text())
LONG, _ = PROMPTS["past a wide page"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("published"), quantised=True)


def assert_near(found, wanted):
    torch.testing.assert_close(torch.as_tensor(found), torch.tensor(wanted), atol=5e-4, rtol=0)


def check(loop, *names, stagger=0):
    """The prompts arrive together, or every `stagger` steps. Returns their results in order."""
    arrivals = {}
    for index, name in enumerate(names):
        prompt, new = (PROMPTS | DRAFTY_PROMPTS)[name]
        arrivals.setdefault(index * stagger, []).append(Submit(index, prompt, Sampling(new), 5))
    results = run(loop, arrivals)
    for index, name in enumerate(names):
        assert results[index].tokens == ORACLE[name]["tokens"]
        assert_near([each.top_values for each in results[index].logprobs], ORACLE[name]["top"])
    return [results[index] for index in range(len(names))]


def ask(server, *names):
    """Returns how many tokens of each prompt were cached."""
    prompts, lengths = zip(*map((PROMPTS | DRAFTY_PROMPTS).get, names), strict=True)
    replies = server.call(
        "/generate",
        input_ids=prompts,
        sampling_params=[
            {"temperature": 0, "max_new_tokens": new, "ignore_eos": True} for new in lengths
        ],
        return_logprob=True,
        top_logprobs_num=5,
    )
    for name, reply in zip(names, replies, strict=True):
        assert reply["output_ids"] == ORACLE[name]["tokens"]
        top = reply["meta_info"]["output_top_logprobs"]
        assert_near([[entry[0] for entry in row] for row in top], ORACLE[name]["top"])
    return [reply["meta_info"]["cached_tokens"] for reply in replies]


@pytest.mark.parametrize(("chunk", "length"), [(1000, len(LONG)), (63, len(LONG)), (3, 140)])
def test_chunks_may_end_anywhere(plain, chunk, length):
    found = scores(plain, LONG[:length], chunked_prefill_size=chunk)
    assert_near(found, ORACLE["scores"][: length - 1])


def test_scores_in_several_rounds(plain, monkeypatch):
    monkeypatch.setattr("finback.kernels.attention.tiling.MAX_INDEX_SCORES", 50 * 2048)
    assert_near(scores(plain, LONG[:200]), ORACLE["scores"][:199])


def test_the_gpu_tests_yardstick_agrees_with_the_oracle(plain):
    (found,) = reference_logprobs(plain, "float32", [LONG[:150]])
    assert_near(found[range(149), LONG[1:150]].cpu(), ORACLE["scores"][:149])


def test_decodes_beside_chunks(plain):
    loop = engine(plain, chunked_prefill_size=51)
    check(loop, "one token", "within the window", "past the window", stagger=2)


def test_a_hit_on_pages_that_the_same_step_completes(plain):
    """The second step takes the first prompt from token 511, within the hit's last pair."""
    loop = engine(plain, chunked_prefill_size=511)
    results = check(loop, "past a wide page", "just past a wide page")
    assert [result.cached for result in results] == [0, WIDE_PAGE]


def test_a_next_turn_hits_the_answers_pages(plain):
    loop = engine(plain)
    name = "near a wide page's end"
    (first,) = check(loop, name)
    turn = Submit(0, PROMPTS[name][0] + first.tokens[:7], Sampling(7), 5)
    second = run(loop, {0: [turn]})[0]
    assert second.cached == WIDE_PAGE
    assert_near([each.top_values for each in second.logprobs], ORACLE[name]["top"][7:])


def test_retracted_requests_resume_exactly(plain):
    """Both take a page at the same step, and the pool has one left."""
    loop = engine(plain, pages=9)
    check(loop, "near a page's end", "another near a page's end")
    assert loop.scheduler.report().load.retractions


def test_rejected_drafts_leave_no_trace(tmp_path, monkeypatch):
    drafty = write_checkpoint(tmp_path, drafty=True)
    loop = engine(drafty, speculative_algorithm="NGRAM", speculative_num_steps=4)
    monkeypatch.setattr(scheduler, "choose_num_drafts", lambda _, rows, *costs: 0 * rows + 4)
    results = check(loop, *DRAFTY_PROMPTS)
    assert all(30 / 5 < len(result.lengths) < 30 for result in results)


def test_two_ranks_as_published_with_the_host_tier(published):
    """Each rank loads half of Engram's tables. The pool holds one long prompt at a time."""
    flags = ("--tp", 2, "--speculative-algorithm", "NGRAM", "--chunked-prefill-size", 125)
    tier = ("--enable-hierarchical-cache", "--hicache-ratio", 4)
    pool = ("--max-total-tokens", 12 * WIDE_PAGE)
    with serve("--model-path", published, *EXACT, *flags, *tier, *pool) as server:
        assert ask(server, "past a wide page") == [0]
        server.call("/generate", input_ids=LONG[::-1], sampling_params={"max_new_tokens": 1})
        assert ask(server, "past a wide page") == [WIDE_PAGE]
        assert server.metric("load_back_tokens_total") > 0


def test_dp_attention_and_expert_parallelism_as_published(published):
    """The short request leaves its group only padding."""
    flags = ("--tp", 2, "--ep-size", 2, "--dp", 2, "--enable-dp-attention")
    drafts = ("--speculative-algorithm", "NGRAM", "--chunked-prefill-size", 150)
    with serve("--model-path", published, *EXACT, *flags, *drafts) as server:
        ask(server, "one token", "past the window")


def test_a_step_of_only_padding_reads_no_stale_page_table(plain):
    runner = start_runner(plain, device="cpu", max_total_tokens=8 * WIDE_PAGE)
    runner.inputs.buffer.fill_(2**20)
    runner.forward(EMPTY_STEP, runner.inputs.shape(4, prefill_pages=0))
    assert runner.hidden[:4].isfinite().all()


def test_caches_are_rounded_as_the_oracle_rounds_them(plain, monkeypatch):
    """A value at a boundary may round either way, and that spreads to the tokens after it."""
    monkeypatch.setattr(Rows, "rounds_result", False)
    found = scores(plain, LONG[:200], kv_cache_dtype="fp8_e4m3", chunked_prefill_size=37)
    wanted = torch.tensor(ORACLE["rounded scores"])
    assert (found - wanted).abs().median() < 5e-4
    assert (found - torch.tensor(ORACLE["scores"][:199])).abs().median() > 1e-2


def test_the_input_of_wo_a_is_rounded_with_the_caches(plain, monkeypatch):
    def errors():
        found = [scores(plain, each, kv_cache_dtype="fp8_e4m3") for each in SHORT_PROMPTS]
        return (torch.stack(found) - torch.tensor(ORACLE["with wo_a's input rounded"])).abs()

    assert errors().median() < 5e-4
    monkeypatch.setattr(Rows, "rounds_result", False)
    assert errors().median() > 1e-2


def assert_differs(folder, **overrides):
    found = scores(folder, LONG[:140], json_model_override_args=overrides)
    assert found.isfinite().all()
    with pytest.raises(AssertionError, match="not close"):
        assert_near(found, ORACLE["scores"][:139])


@pytest.mark.parametrize(
    "overrides",
    [
        {"sliding_window": 129},
        {"index_topk": 21},
        {"candidate_source_layer_id": -1},
        {"candidate_topk_blocks": 7},
        {"compress_rope_theta": 10_000},
        {"engram_pad_token_id": 3},
        {"engram_vocab_size": 97},
    ],
    ids=str,
)
def test_each_setting_shows(plain, overrides):
    assert_differs(plain, **overrides)


@pytest.mark.parametrize(
    "ending",
    [
        "compressor.wgate.weight",
        "1.attn.indexer.k_norm.weight",
        "3.attn.compressor.norm.weight",
        "1.engram.embed.weight",
        "4.engram.embed.weight",
        "engram.q_weight",
    ],
)
def test_each_tensor_shows(plain, tmp_path, ending):
    tensors = read_tensors(plain)
    zeroed = {name: 0 * tensor for name, tensor in tensors.items() if name.endswith(ending)}
    assert_differs(write_copy(plain, tmp_path, tensors | zeroed))


def test_reindexing_shows(plain, tmp_path):
    tensors = {name: t for name, t in read_tensors(plain).items() if "4.attn.indexer" not in name}
    assert_differs(write_copy(plain, tmp_path, tensors), index_source_layer_ids=[1, 3])


def test_the_late_pre_shows(plain, tmp_path, monkeypatch):
    """With the last block's weights for the final sum, only the other blocks differ."""
    monkeypatch.setattr(DeepSeekV41, "hyper_connections", lambda _: HyperConfig(4, 20, 1e-6))
    tensors = read_tensors(plain)
    for part, rows in {"fn": 4, "base": 4, "scale": 1}.items():
        tensors[f"hc_head_{part}"] = tensors[f"layers.5.hc_ffn_{part}"][:rows]
    assert_differs(write_copy(plain, tmp_path, tensors))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (shared_rows.SharedRowsAttention, "norms_q", True),
        (engram, "token_classes", lambda _, count: [token % count for token in range(VOCAB)]),
    ],
    ids=["normed queries", "other classes"],
)
def test_each_rule_shows(plain, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert_differs(plain)


def test_tokens_have_the_oracles_classes(plain):
    assert list(token_classes(plain, SMALL["engram_compressed_vocab_size"])) == ORACLE["classes"]


def test_another_tokenizer_is_refused(plain, checkpoint):
    with pytest.raises(StartupError, match=r"has 301 classes .* use the model's own tokenizer"):
        engine(plain, tokenizer_path=str(checkpoint("v4")))


def test_random_weights_need_no_tokenizer(published, tmp_path):
    (tmp_path / "config.json").write_text((published / "config.json").read_text())
    assert scores(tmp_path, LONG[:70], load_format="dummy").isfinite().all()


def test_flash_hashes_with_the_published_numbers():
    layers = OPTIONS.model_config().layers
    first, second = (layer.engram for layer in layers if layer.engram)
    assert first.multipliers == (76632096046245, 4839876093313, 35959672319349, 73987337458391)
    assert second.multipliers == (67716810739261, 51510806800915, 30921347202721, 82619226485591)
    assert [sum(first.primes), sum(second.primes)] == [first.num_rows, second.num_rows]


def test_a_nodes_ranks_share_their_tables_whichever_is_first():
    with open(new_memfd()) as file:
        quick, slow = (NodeMemory(file.fileno(), rank, 2) for rank in range(2))
        arguments = ((1000, 3), torch.float32, torch.device("cpu"))
        for value in (1, 2):
            quick.allocate(*arguments).fill_(value)
        assert [slow.allocate(*arguments).unique().tolist() for _ in range(2)] == [[1], [2]]


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({}, {"compress_ratios": [4] * 40}, "0, 1 or 2 for each of 40 layers"),
        ({}, {"kv_source_layer_ids": [2, 8, 14]}, "layer 20 needs rows of ratio 1"),
        ({}, {"kv_source_layer_ids": [2, 3, 20]}, "a place in index_source_layer_ids"),
        ({}, {"candidate_source_layer_id": 14}, "the last of kv_source_layer_ids"),
        ({}, {"candidate_topk_blocks": 64}, "fewer than index_topk rows"),
        ({}, {"engram_layer_ids": [1]}, "engram_num_embeddings for each"),
        ({}, {"engram_num_embeddings": [5, 5]}, "hash to 384006168 rows"),
        ({}, {"engram_max_ngram_size": 200}, "from 2 to sliding_window"),
        ({}, {"engram_pad_token_id": -1}, "outside the vocabulary"),
        ({}, {"quantization_config": BLOCKS | {"weight_block_size": [32, 32]}}, "ue8m0 scales"),
        ({"speculative_algorithm": "NEXTN"}, {}, "no MTP layer"),
        ({"tp_size": 16}, {}, "does not divide the 8 groups of attention heads"),
    ],
)
def test_what_cannot_run_is_refused(options, overrides, message):
    with pytest.raises(StartupError, match=message):
        Options(FLASH, json_model_override_args=overrides, **options).model_config()


@pytest.fixture(scope="module")
def flash_costs():
    return estimate.estimate_fit(OPTIONS, OPTIONS.model_config(), 79.2 * GIB).costs


def test_flash_keeps_its_tables_on_the_host(flash_costs, monkeypatch):
    assert flash_costs.host_weight_bytes == (384_006_168 + 384_016_682) * (256 + 8)
    assert flash_costs.weight_bytes < 40 * GIB
    monkeypatch.setattr(estimate, "host_memory", lambda: 128 * GIB)
    with pytest.raises(StartupError, match=r"188\.8 GiB of tables in host memory.*allows 128\.0"):
        estimate.check_fit(OPTIONS, OPTIONS.model_config(), 79.2 * GIB)


def test_the_estimate_is_of_the_page_that_is_allocated(flash_costs):
    config = replace(OPTIONS, json_model_override_args={"n_routed_experts": 8}).model_config()
    model = Decoder(config, WeightStore(META, torch.bfloat16, config.quantization))
    cache = KVCache(model.cache_specs(torch.float8_e4m3fn), 1, META)
    assert cache.bytes_per_page == WIDE_PAGE * flash_costs.kv_bytes


def test_a_decode_reads_each_layers_rows_and_each_indexers_keys(flash_costs):
    gpu = GPUS["h100"]
    seconds = flash_costs.decode_seconds(gpu, 1, 100_000) - flash_costs.decode_seconds(gpu, 1, 0)
    windows = 128 * (40 * 576 + 2 * 4)
    keys = 100_000 * 128 * (3 / 2 + 5)
    assert seconds * gpu.bytes_per_second == pytest.approx(windows + 38 * 512 * 576 + keys)

"""DeepSeek-V4, well past its window of 128 and the 80 tokens that its indexer chooses."""

import re
from functools import partial

import pytest
import torch

from finback.config import Options, StartupError, read_config
from finback.config.roofline import GIB, GPUS
from finback.config.windows import WIDE_PAGE
from finback.engine.messages import Sampling, Submit
from finback.engine.runner.kv_cache import KVCache
from finback.engine.scheduler import scheduler
from finback.engine.startup.estimate import estimate_fit
from finback.models.decoder import Decoder
from finback.models.footprint import META
from finback.weights.store import WeightStore
from tests.answers import check_prompts
from tests.checkpoints import (
    CONFIGS,
    oracle,
    oracle_logprobs,
    random_prompt,
    read_tensors,
    write_copy,
)
from tests.mtp import check_drafts_against, favour_two_tokens
from tests.offline import pipeline_of, run, start_runner
from tests.packers import BLOCKS, v4_blocks, v4_mxfp4
from tests.servers import EXACT, serve
from tests.weights.test_quantized import assert_scores, assert_scores_differ

FLASH = str(CONFIGS / "DeepSeek-V4-Flash")
IN_FP8 = r"(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d|(e|h|main)_proj)\.weight"


@pytest.fixture(scope="module")
def v4(checkpoint):
    return checkpoint("v4")


@pytest.fixture(scope="module")
def drafty(v4, tmp_path_factory):
    tensors = read_tensors(v4)
    head = tensors["head.weight"] = tensors["head.weight"].roll(5, 0)  # so that neither always wins
    favour_two_tokens(head)
    return write_copy(v4, tmp_path_factory.mktemp("drafty"), tensors)


def write_published(source, quantised, plain):
    """In the published formats, and a plain checkpoint with the same values."""
    torch.manual_seed(0)
    values = read_tensors(source)
    stored = {}
    for name, tensor in sorted(values.items()):
        if packer := v4_mxfp4 if ".experts." in name else re.search(IN_FP8, name) and v4_blocks:
            packed, values[name] = packer(tensor)
            stored |= {name.removesuffix("weight") + suffix: t for suffix, t in packed.items()}
        else:
            stored[name] = tensor
    config = {"quantization_config": BLOCKS | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"}
    return write_copy(source, quantised, stored, config), write_copy(source, plain, values)


@pytest.fixture(scope="module")
def published(drafty, tmp_path_factory):
    return write_published(drafty, *map(tmp_path_factory.mktemp, ("published", "plain")))


def engine(folder, pages=40, **options):
    """Whatever a step reads without having written it is NaN."""
    options = {"device": "cpu", "max_running_requests": 8} | options
    runner = start_runner(folder, max_total_tokens=pages * WIDE_PAGE, **options)
    runner.cache.banks[0].words.fill_(-1)
    return pipeline_of(runner)


def check(loop, folder, prompts, new, stagger=0):
    """The prompts arrive together, or every `stagger` steps. Returns their results in order."""
    arrivals = {}
    for index, prompt in enumerate(prompts):
        arrivals.setdefault(index * stagger, []).append(Submit(index, prompt, Sampling(new), 5))
    results = run(loop, arrivals)
    for index, prompt in enumerate(prompts):
        result = results[index]
        wanted = oracle_logprobs(folder, prompt + result.tokens[:-1])[-new:]
        assert result.tokens == wanted.argmax(1).tolist()
        found = torch.tensor([each.top_values for each in result.logprobs])
        torch.testing.assert_close(found, wanted.topk(5).values, atol=5e-4, rtol=0)
    return [results[index] for index in range(len(prompts))]


def scores(folder, prompt, **options):
    submit = Submit(0, prompt, Sampling(0), top_logprobs=0, prompt_logprobs_from=1)
    result = run(engine(folder, **options), {0: [submit]})[0]
    return torch.tensor([each.value for each in result.prompt_logprobs])


@pytest.mark.parametrize("chunk", [1000, 64, 63, 5])
def test_chunks_may_end_anywhere(v4, chunk):
    prompt = random_prompt(290)
    found = scores(v4, prompt, chunked_prefill_size=chunk)
    assert_scores(found, oracle_logprobs(v4, prompt), prompt)


def test_decodes_beside_chunks(v4):
    prompts = [random_prompt(length) for length in (1, 120, 250)]
    check(engine(v4, chunked_prefill_size=50), v4, prompts, new=14, stagger=2)


def test_a_hit_on_pages_that_the_same_step_completes(v4):
    """The second step takes the first prompt from token 510, within the hit's last group."""
    shared = random_prompt(WIDE_PAGE)
    prompts = [shared + random_prompt(length) for length in (30, 2)]
    results = check(engine(v4, chunked_prefill_size=510), v4, prompts, new=3)
    assert [result.cached for result in results] == [0, WIDE_PAGE]


def test_a_next_turn_hits_the_answers_pages(v4):
    loop = engine(v4)
    prompt = random_prompt(WIDE_PAGE - 6)
    (first,) = check(loop, v4, [prompt], new=10)
    (second,) = check(loop, v4, [prompt + first.tokens + random_prompt(20)], new=3)
    assert second.cached == WIDE_PAGE


def test_retracted_requests_resume_exactly(v4):
    """Both take a page at the same step, and the pool has one left."""
    loop = engine(v4, pages=9)
    check(loop, v4, [random_prompt(185, seed) for seed in range(2)], new=12)
    assert loop.scheduler.report().load.retractions


def test_rejected_drafts_leave_no_trace(drafty, monkeypatch):
    """Answers cross the end of a page, and of a group of either size."""
    loop = engine(drafty, speculative_algorithm="NGRAM", speculative_num_steps=5)
    monkeypatch.setattr(scheduler, "choose_num_drafts", lambda _, rows, *costs: 0 * rows + 5)
    results = check(loop, drafty, [random_prompt(length) for length in (50, 110, 237)], new=30)
    assert all(30 / 6 < len(result.lengths) < 30 for result in results)


def test_two_ranks_as_published_with_mtp_and_the_host_tier(published):
    """The pool holds one prompt at a time."""
    quantised, plain = published
    flags = ("--tp", 2, "--speculative-algorithm", "NEXTN", "--chunked-prefill-size", 125)
    tier = (
        "--enable-hierarchical-cache",
        "--hicache-ratio",
        4,
        "--max-total-tokens",
        12 * WIDE_PAGE,
    )
    prompts = [random_prompt(WIDE_PAGE + 130, seed) for seed in range(2)]
    with serve("--model-path", quantised, *EXACT, *flags, *tier) as server:
        for cached in (0, WIDE_PAGE):
            for prompt in prompts:
                (reply,) = check_prompts(server, plain, [prompt], new=8, logprob_start_len=-1)
                assert reply["meta_info"]["cached_tokens"] == cached
        assert server.metric("load_back_tokens_total") > 0


def test_dp_attention_and_expert_parallelism_as_published(published):
    """The short request leaves its group only padding."""
    quantised, plain = published
    flags = ("--tp", 2, "--ep-size", 2, "--dp", 2, "--enable-dp-attention")
    drafts = ("--speculative-algorithm", "NGRAM", "--chunked-prefill-size", 150)
    with serve("--model-path", quantised, *EXACT, *flags, *drafts) as server:
        prompts = [random_prompt(length) for length in (9, 270)]
        check_prompts(server, plain, prompts, new=10, logprob_start_len=0)


def zeroed(tensor):
    return torch.zeros_like(tensor)


def without_first_side(bias):
    return torch.cat([bias.chunk(2, 1)[0] - 50, bias.chunk(2, 1)[1]], 1)


FAULTS = {
    "a wider window": ({"sliding_window": 129}, None, None),
    "no selection": ({"index_topk": 512}, None, None),
    "one rope": ({"compress_rope_theta": 10_000}, None, None),
    "no YaRN": ({"rope_scaling": {"type": "default"}}, None, None),
    "no clamp": ({"swiglu_limit": 1000}, None, None),
    "no Sinkhorn": ({"hc_sinkhorn_iters": 1}, None, None),
    "no sinks": ({}, "attn_sink", lambda sinks: sinks - 50),
    "no heavily compressed rows": ({}, "2.attn.compressor.norm.weight", zeroed),
    "no gate bias": ({}, "attn.compressor.ape", zeroed),
    "no gate bias in the indexer": ({}, "indexer.compressor.ape", zeroed),
    "no overlap": ({}, "1.attn.compressor.ape", without_first_side),
    "no routing bias": ({}, "gate.bias", zeroed),
    "another token's experts": ({}, "tid2eid", lambda table: table.roll(1, 0)),
    "fixed mixing": ({}, "hc_ffn_fn", zeroed),
    "a fixed final sum": ({}, "hc_head_fn", zeroed),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_mechanism_shows(v4, tmp_path, fault):
    overrides, ending, change = FAULTS[fault]
    folder = v4
    if ending:
        tensors = read_tensors(v4)
        changed = {name: change(t) for name, t in tensors.items() if name.endswith(ending)}
        folder = write_copy(v4, tmp_path, tensors | changed)
    prompt = random_prompt(140)
    found = scores(folder, prompt, json_model_override_args=overrides)
    assert_scores_differ(found, oracle_logprobs(v4, prompt), prompt)


def test_a_rounded_cache_is_near_and_does_not_depend_on_chunks(v4):
    """With an indexer that takes all rows, as rounding would change its choice."""
    prompt = random_prompt(200)
    scores_of = partial(scores, v4, prompt, json_model_override_args={"index_topk": 64})
    whole = scores_of(kv_cache_dtype="fp8_e4m3")
    chunked = scores_of(kv_cache_dtype="fp8_e4m3", chunked_prefill_size=37)
    rounding = (whole - scores_of()).abs().median()
    assert (whole - chunked).abs().median() < rounding / 10
    assert 1e-3 < rounding < 0.1


def mtp_oracle(folder, scratch):
    """transformers' model of the MTP layer alone, with that layer's own end."""
    tensors = read_tensors(folder)
    own = {name: tensors[name] for name in ("embed.weight", "head.weight")}
    for name, tensor in tensors.items():
        part = name.removeprefix("mtp.0.")
        if part != name and part.startswith(("hc_head", "norm")):
            own[part] = tensor
        elif part != name and part.startswith(("hc_", "attn", "ffn")):
            own[f"layers.0.{part}"] = tensor
    return oracle(write_copy(folder, scratch, own, {"num_hidden_layers": 1, "num_hash_layers": 0}))


def logits_and_streams(model, tokens, first_streams=None):
    found = []
    with model.model.hc_head.register_forward_pre_hook(
        lambda _, inputs: found.append(inputs[0][0])
    ):
        if first_streams is None:
            return model(torch.tensor([tokens])).logits[0, -1], found[0]
        layer = model.model.layers[0]
        with layer.register_forward_pre_hook(lambda *_: (first_streams[None],)):
            return model(torch.tensor([tokens])).logits[0, -1], found[0]


def test_mtp_drafts_as_its_layer_written_out_does(drafty, tmp_path):
    layer = mtp_oracle(drafty, tmp_path)
    weights = read_tensors(drafty)

    def projected(x, kind):
        normed = torch.nn.functional.rms_norm(
            x, x.shape[-1:], weights[f"mtp.0.{kind}norm.weight"], 1e-6
        )
        return normed @ weights[f"mtp.0.{kind}_proj.weight"].T

    @torch.no_grad()
    def draft_logits(prompt):
        logits, streams = logits_and_streams(oracle(drafty), prompt)
        tokens = prompt[1:]
        while True:
            tokens = [*tokens, int(logits.argmax())]
            first = projected(weights["embed.weight"][tokens], "e")[:, None] + projected(
                streams, "h"
            )
            logits, outputs = logits_and_streams(layer, tokens, first)
            yield logits
            streams = torch.cat([streams, outputs[-1:]])

    check_drafts_against(draft_logits, drafty, hit=WIDE_PAGE)


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({}, {"compress_ratios": [0, 4]}, "0, 4 or 128 for each of 43 layers"),
        ({}, {"compress_ratios": [2] * 43}, "0, 4 or 128"),
        ({}, {"layer_types": ["sliding_attention"]}, "in its published layout"),
        ({}, {"hc_mult": 2}, "sets hc_mult to 2"),
        ({}, {"scoring_func": "sigmoid"}, "sets scoring_func"),
        ({}, {"swiglu_limit": 0}, "swiglu_limit above 0"),
        ({}, {"o_groups": 3}, "o_groups does not divide 64 heads"),
        ({}, {"index_head_dim": 32}, "room for the 64 values"),
        ({}, {"quantization_config": {"quant_method": "mxfp4"}}, "unquantised or as published"),
        ({"speculative_algorithm": "NEXTN"}, {"dspark_block_size": 5}, "no MTP layer"),
        ({"tp_size": 16}, {}, "does not divide the 8 groups of attention heads"),
    ],
)
def test_what_cannot_run_is_refused(options, overrides, message):
    with pytest.raises(StartupError, match=message):
        Options(FLASH, json_model_override_args=overrides, **options).model_config()


def test_an_expert_that_does_not_exist_is_refused(v4, tmp_path):
    tensors = read_tensors(v4)
    tensors["layers.1.ffn.gate.tid2eid"][7, 0] = 8
    with pytest.raises(StartupError, match="tid2eid must hold numbers from 0 to 7"):
        engine(write_copy(v4, tmp_path, tensors))


def test_its_streams_keep_it_from_the_fused_all_reduce():
    options = Options(FLASH, tp_size=8)
    assert not options.tries_fused_all_reduce(options.model_config())
    assert options.tries_fused_all_reduce(read_config(CONFIGS / "DeepSeek-V3"))


def flash_costs(**options):
    options = Options(FLASH, tp_size=8, **options)
    return estimate_fit(options, options.model_config(), 79.2 * GIB).costs


def test_flash_takes_4_kb_for_a_token():
    assert flash_costs().full_kv_bytes == 21 * (592 + 128) / 4 + 20 * 592 / 128
    assert flash_costs().kv_bytes < 4000
    assert flash_costs(kv_cache_dtype="bfloat16").kv_bytes == 21 * 1280 / 4 + 20 * 1024 / 128


def test_the_estimate_is_of_the_page_that_is_allocated():
    overrides = {"n_routed_experts": 8}
    options = Options(FLASH, speculative_algorithm="NEXTN", json_model_override_args=overrides)
    config = options.model_config()
    model = Decoder(config, WeightStore(META, torch.bfloat16, config.quantization))
    cache = KVCache(model.cache_specs(torch.float8_e4m3fn), 1, META)
    assert cache.bytes_per_page == WIDE_PAGE * flash_costs(speculative_algorithm="NEXTN").kv_bytes


def test_further_context_costs_a_decode_its_index_keys_and_heavily_compressed_rows():
    costs = flash_costs()
    gpu = GPUS["h100"]
    growth = costs.decode_seconds(gpu, 1, 504_096) - costs.decode_seconds(gpu, 1, 4096)
    assert growth * gpu.bytes_per_second == pytest.approx(500_000 * (21 * 128 / 4 + 20 * 592 / 128))

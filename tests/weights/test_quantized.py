"""Quantised checkpoints answer as transformers does on the values that they stand for."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache

from finback.config import Options, Quantization, StartupError, read_config
from finback.config.quantization import with_flag
from finback.engine.messages import Sampling, Submit
from tests import packers
from tests.answers import check_against_transformers
from tests.checkpoints import (
    CONFIGS,
    oracle,
    oracle_logprobs,
    random_prompt,
    read_tensors,
    write_copy,
    write_quantised,
)
from tests.offline import pipeline_of, run, start_runner
from tests.packers import AWQ, BLOCKS, FORMATS, GPTQ, INT4, compressed

FOR_DEEPSEEK, FOR_QWEN = list(FORMATS)[:9], list(FORMATS)[9:]


def scores(folder, prompt, **options):
    return scores_from(start_runner(folder, device="cpu", max_total_tokens=512, **options), prompt)


def scores_from(runner, prompt):
    submit = Submit(0, prompt, Sampling(0), top_logprobs=0, prompt_logprobs_from=1)
    return torch.tensor(
        [each.value for each in run(pipeline_of(runner), {0: [submit]})[0].prompt_logprobs]
    )


def assert_scores(found, logprobs, prompt):
    wanted = logprobs[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(found, wanted, atol=5e-4, rtol=0)


def assert_scores_differ(found, logprobs, prompt):
    assert found.isfinite().all()
    with pytest.raises(AssertionError, match="not close"):
        assert_scores(found, logprobs, prompt)


@pytest.mark.parametrize(
    ("model", "name"),
    [("ragged-v3", name) for name in FOR_DEEPSEEK] + [("wide-qwen2", name) for name in FOR_QWEN],
)
def test_one_rank(checkpoint, tmp_path, model, name):
    folder, plain = write_quantised(checkpoint(model), tmp_path, *FORMATS[name])
    prompt = random_prompt(70)
    assert_scores(scores(folder, prompt), oracle_logprobs(plain, prompt), prompt)


@pytest.mark.parametrize(
    ("model", "name"),
    [("wide-v3", name) for name in FOR_DEEPSEEK]
    + [("wide-qwen2", name) for name in ("modelopt-rows", "modelopt-w4a16", "fbgemm")],
)
def test_two_ranks(checkpoint, tmp_path, model, name):
    folder, plain = write_quantised(checkpoint(model), tmp_path, *FORMATS[name])
    check_against_transformers(folder, "--tp", 2, plain=plain)


def test_gptq_may_store_only_what_has_no_effect(checkpoint, tmp_path):
    folder, plain = write_quantised(checkpoint("wide-qwen2"), tmp_path, *FORMATS["gptq"])
    tensors = read_tensors(folder)
    module = "model.layers.1.mlp.down_proj"
    prompt = random_prompt(9)

    def scores_with(suffix, tensor):
        changed = tensors | {f"{module}.{suffix}": tensor}
        return scores(write_copy(folder, tmp_path / "changed", changed), prompt)

    assert_scores(scores_with("bias", torch.zeros(256)), oracle_logprobs(plain, prompt), prompt)
    with pytest.raises(StartupError, match=f"holds {module}.bias"):
        scores_with("bias", torch.ones(256))
    for suffix in ("g_idx", "weight_g_idx"):
        with pytest.raises(StartupError, match=f"{module}.{suffix} reorders the inputs"):
            scores_with(suffix, tensors[f"{module}.g_idx"].flip(0))


@pytest.mark.parametrize("prefix", ["", "language_model."])
@pytest.mark.parametrize(
    "pattern",
    [
        "model.layers.*.self_attn",
        "re:.*self_attn.*",
        r"re:model\.layers\.\d+\.self_attn",
        "language_model.model.layers.3.self_attn.o_proj",
    ],
)
def test_patterns_name_a_module_from_the_whole_model_or_its_text_model(prefix, pattern):
    quantization = Quantization("int4", 32, (pattern,))
    assert not quantization.covers(f"{prefix}model.layers.3.self_attn.o_proj")
    assert quantization.covers(f"{prefix}model.layers.3.mlp.experts.0.up_proj")


def declared(settings):
    return read_config(CONFIGS / "DeepSeek-V2", {"quantization_config": settings}).quantization


def test_gptq_skips_modules_by_its_dynamic_rules():
    quantization = declared(GPTQ | {"dynamic": {"-:.*attn.*": {}}})
    assert not quantization.covers("model.layers.0.self_attn.o_proj")
    assert quantization.covers("model.layers.0.mlp.up_proj")


def test_a_group_that_quantises_no_weights_is_passed_over():
    settings = compressed(strategy="channel")
    settings["config_groups"]["attention"] = {"weights": None, "input_activations": {}}
    assert declared(settings) == Quantization("fp8")


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("gptq", "gptq_marlin"),
        ("gptq-v2", "moe_wna16"),
        ("int4", "compressed-tensors"),
        ("mxfp4", "mxfp4"),
        ("fbgemm", "fbgemm_fp8"),
    ],
)
def test_a_flag_may_name_the_stored_format(name, flag):
    stored = declared(FORMATS[name][1])
    assert with_flag(stored, flag) == stored


@pytest.mark.parametrize("model", ["ragged-v3", "wide-qwen2"])
def test_quantising_while_loading(checkpoint, tmp_path, model):
    exact, prompt = partial(packers.fp8_rows, stretch=lambda scale: scale), random_prompt(70)
    _, plain = write_quantised(checkpoint(model), tmp_path, exact, {}, ["kv_b_proj"])
    found = scores(checkpoint(model), prompt, quantization="fp8")
    assert_scores(found, oracle_logprobs(plain, prompt), prompt)
    assert (found - scores(checkpoint(model), prompt)).abs().max() > 0.01


def rounded(x):
    return x.to(packers.FP8).float()


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **more):
        return super().update(rounded(keys), rounded(values), *rest, **more)


@pytest.mark.parametrize("model", ["llama-3", "v3"])
def test_fp8_cache(checkpoint, model):
    """transformers caches MLA's latent and rotary key, as finback does."""
    folder, prompt = checkpoint(model), random_prompt(20)
    with torch.no_grad():
        logits = oracle(folder)(torch.tensor([prompt]), past_key_values=RoundingCache()).logits[0]
    for chunk in (1, 100):
        found = scores(folder, prompt, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=chunk)
        assert_scores(found, logits.log_softmax(-1), prompt)
    assert (found - scores(folder, prompt)).abs().max() > 0.01


@pytest.mark.parametrize("name", ["blocks", "tensor", "rows", "awq-64", "nvfp4", "int4"])
def test_dummy_weights_in_each_format(checkpoint, tmp_path, name):
    folder, _ = write_quantised(checkpoint("ragged-v3"), tmp_path, *FORMATS[name])
    found = scores(folder, random_prompt(70), load_format="dummy")
    assert -8 < found.mean() < -5 and 0.5 < found.std() < 2  # logits of unit variance


@pytest.mark.parametrize(
    ("model", "settings", "options", "cause"),
    [
        ("DeepSeek-V2", {"quant_method": "hqq"}, {}, "with hqq; finback loads FP8"),
        ("DeepSeek-V2", GPTQ | {"bits": 8}, {}, "sets bits to 8"),
        ("DeepSeek-V2", GPTQ | {"group_size": -1}, {}, "sets group_size to -1"),
        ("DeepSeek-V2", GPTQ | {"checkpoint_format": "marlin"}, {}, "to 'marlin'"),
        ("DeepSeek-V2", GPTQ | {"dynamic": {"+:.*": {"sym": True}}}, {}, "one format"),
        ("DeepSeek-V2", compressed(**INT4 | {"strategy": "channel"}), {}, "to 'channel'"),
        ("DeepSeek-V2", compressed(num_bits=4, strategy="tensor_group"), {}, "'tensor_group'"),
        ("DeepSeek-V2", AWQ | {"bits": 3}, {}, "sets bits to 3"),
        ("DeepSeek-V2", compressed(type="int"), {}, "sets num_bits to 8"),
        ("DeepSeek-V2", None, {"quantization": "awq"}, "not quantised: leave the flag out"),
        ("DeepSeek-V3", BLOCKS, {"quantization": "modelopt_fp4"}, "stored as fp8_blocks"),
        (
            "DeepSeek-V2",
            BLOCKS,
            {"tp_size": 8},
            "1536 expert channels inside a .*--tp 8 --ep-size 8",
        ),
        ("DeepSeek-V3", BLOCKS, {"tp_size": 32}, "18432 MLP channels inside a block.*--tp 16"),
    ],
)
def test_refusals_name_the_cause_and_what_would_work(model, settings, options, cause):
    overrides = {"quantization_config": settings}
    with pytest.raises(StartupError, match=cause):
        Options(str(CONFIGS / model), json_model_override_args=overrides, **options).model_config()

"""Quantised checkpoints answer as transformers does on the values that they stand for."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache

from finback.config import Options, StartupError
from finback.engine.messages import Sampling, Submit
from tests import packers
from tests.answers import check_against_transformers
from tests.checkpoints import CONFIGS, oracle, oracle_logprobs, random_prompt, write_quantised
from tests.offline import pipeline_of, run, start_runner
from tests.packers import AWQ, BLOCKS, FORMATS, compressed

FOR_DEEPSEEK, FOR_QWEN = list(FORMATS)[:5], list(FORMATS)[5:]


def scores(folder, prompt, **options):
    runner = start_runner(folder, device="cpu", max_total_tokens=512, **options)
    submit = Submit(0, prompt, Sampling(0), top_logprobs=0, prompt_logprobs_from=1)
    return torch.tensor(
        [each.value for each in run(pipeline_of(runner), {0: [submit]})[0].prompt_logprobs]
    )


def assert_scores(found, logprobs, prompt):
    wanted = logprobs[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(found, wanted, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "name"),
    [("ragged-v3", name) for name in FOR_DEEPSEEK] + [("wide-qwen2", name) for name in FOR_QWEN],
)
def test_one_rank(checkpoint, tmp_path, model, name):
    folder, plain = write_quantised(checkpoint(model), tmp_path, *FORMATS[name])
    prompt = random_prompt(70)
    assert_scores(scores(folder, prompt), oracle_logprobs(plain, prompt), prompt)


@pytest.mark.parametrize("name", FOR_DEEPSEEK)
def test_two_ranks(checkpoint, tmp_path, name):
    folder, plain = write_quantised(checkpoint("wide-v3"), tmp_path, *FORMATS[name])
    check_against_transformers(folder, "--tp", 2, plain=plain)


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


@pytest.mark.parametrize("name", FOR_DEEPSEEK)
def test_dummy_weights_in_each_format(checkpoint, tmp_path, name):
    folder, _ = write_quantised(checkpoint("ragged-v3"), tmp_path, *FORMATS[name])
    found = scores(folder, random_prompt(70), load_format="dummy")
    assert -8 < found.mean() < -5 and 0.5 < found.std() < 2  # logits of unit variance


@pytest.mark.parametrize(
    ("model", "settings", "options", "cause"),
    [
        ("DeepSeek-V2", {"quant_method": "gptq"}, {}, "with gptq; finback loads FP8"),
        ("DeepSeek-V2", AWQ | {"bits": 3}, {}, "sets bits to 3"),
        ("DeepSeek-V2", compressed(type="int"), {}, "sets type to 'int'"),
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

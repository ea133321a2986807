"""The small checkpoints show each family's own features: without one, the comparison fails."""

import pytest

from finback.kernels.moe.experts import NO_BIASES
from tests.checkpoints import oracle_logprobs, random_prompt
from tests.offline import start_runner
from tests.weights.test_quantized import assert_scores, assert_scores_differ, scores, scores_from

PROMPT = random_prompt(250)
KIMI_YARN = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("glm-4.5", {"partial_rotary_factor": 1.0}),
        ("glm-4.7-flash", {"routed_scaling_factor": 1.0}),
        ("kimi-k2", {"rope_scaling": KIMI_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("kimi-k2.5", {"routed_scaling_factor": 2.5}),
        ("mistral", {"sliding_window": None}),
        ("gpt-oss", {"sliding_window": 512}),
        ("gpt-oss", {"swiglu_limit": 1e9}),
        ("gpt-oss", {"swiglu_alpha": 1.0}),
    ],
)
def test_another_setting_fails(checkpoint, name, overrides):
    folder = checkpoint(name)
    found = scores(folder, PROMPT, json_model_override_args=overrides)
    assert_scores_differ(found, oracle_logprobs(folder, PROMPT), PROMPT)


@pytest.mark.parametrize(
    ("name", "block", "part", "nothing"),
    [
        ("qwen3", "attention", "qk_norm", None),
        ("qwen3-moe", "attention", "qk_norm", None),
        ("glm-4.5", "attention", "qk_norm", None),
        ("gpt-oss", "attention", "sinks", None),
        ("gpt-oss", "mlp", "logit_bias", None),
        ("gpt-oss", "mlp", "expert_biases", NO_BIASES),
    ],
)
def test_a_missing_part_fails(checkpoint, monkeypatch, name, block, part, nothing):
    folder = checkpoint(name)
    runner = start_runner(folder, device="cpu", max_total_tokens=1024)
    assert_scores(scores_from(runner, PROMPT), oracle_logprobs(folder, PROMPT), PROMPT)
    for layer in runner.model.layers:
        monkeypatch.setattr(getattr(layer, block), part, nothing)
    assert_scores_differ(scores_from(runner, PROMPT), oracle_logprobs(folder, PROMPT), PROMPT)

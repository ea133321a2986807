"""Served models with sliding windows, in pools so small that freed pages are soon used again."""

import pytest
import torch

from finback.config import PAGE, Options
from finback.config.roofline import GIB
from finback.engine.startup.estimate import estimate_fit
from tests.answers import check_prefix_hit, check_prompts
from tests.checkpoints import CONFIGS, random_prompt, read_tensors, write_copy
from tests.packers import mxfp4_stack
from tests.servers import EXACT, serve

POOL_PAGES = 16
SMALL_POOL = ("--max-total-tokens", POOL_PAGES * PAGE, "--chunked-prefill-size", 70)


@pytest.fixture
def in_mxfp4(checkpoint, tmp_path):
    """gpt-oss as it is published, and a plain checkpoint with the same values."""
    source = checkpoint("gpt-oss")
    values = read_tensors(source)
    stored = {name: tensor for name, tensor in values.items() if not name.endswith("_proj")}
    for name in values.keys() - stored.keys():
        stored |= mxfp4_stack(name, values[name])
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    quantised = write_copy(source, tmp_path / "mxfp4", stored, {"quantization_config": settings})
    return quantised, write_copy(source, tmp_path / "plain", values)


def check_returning_conversations(server, folder, length):
    """Together they are more than the pool holds."""
    prompts = [random_prompt(length, seed) for seed in range(3)]
    check_prompts(server, folder, prompts, new=20, logprob_start_len=-1)
    again = check_prompts(server, folder, prompts, new=4, logprob_start_len=-1)
    assert [reply["meta_info"]["cached_tokens"] for reply in again] == [length // PAGE * PAGE] * 3
    check_prefix_hit(server, folder)


def test_gpt_oss_in_mxfp4_with_unequal_ranks_drafts_and_the_host_tier(in_mxfp4):
    """Two ranks share three groups of channels. A prompt takes 11 of the 16 pages."""
    quantised, plain = in_mxfp4
    flags = ("--tp", 2, "--speculative-algorithm", "NGRAM", "--enable-hierarchical-cache")
    with serve(
        "--model-path", quantised, *EXACT, *SMALL_POOL, *flags, "--hicache-ratio", 6
    ) as server:
        check_returning_conversations(server, plain, length=10 * PAGE + 30)


def test_a_mistral_prompt_may_be_longer_than_the_pool(checkpoint):
    folder = checkpoint("mistral")
    flags = ("--speculative-algorithm", "NGRAM", "--enable-hierarchical-cache")
    with serve("--model-path", folder, *EXACT, *SMALL_POOL, *flags) as server:
        check_returning_conversations(server, folder, length=(POOL_PAGES + 2) * PAGE + 30)


def test_gpt_oss_takes_half_the_bytes_for_a_token():
    def kv_bytes(**overrides):
        options = Options(str(CONFIGS / "gpt-oss-120b"), json_model_override_args=overrides)
        return estimate_fit(options, options.model_config(), 79.2 * GIB).costs.kv_bytes

    assert kv_bytes() == 18 * 2 * 8 * 64 * torch.bfloat16.itemsize
    assert kv_bytes(layer_types=["full_attention"] * 36) == 2 * kv_bytes()

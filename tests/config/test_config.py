"""A checkpoint's settings, as people write them."""

import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from finback.config import StartupError, read_config
from finback.layers.rotary import rotary_angles
from tests.checkpoints import CONFIGS

FILES = ["config.json", "generation_config.json"]
TRAINED = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 2048}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def write_config(folder, changes):
    config = json.loads((CONFIGS / "Meta-Llama-3-8B" / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def write_end_tokens(folder, file, given):
    """Llama 3's config, where only `file` names end tokens."""
    write_config(folder, {"eos_token_id": given if file == "config.json" else None})
    if file != "config.json":
        (folder / file).write_text(json.dumps({"eos_token_id": given}))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        (7, (7,)),
        ("7", (7,)),
        (7.0, (7,)),
        (" 7.0", (7,)),
        ([9, "7", 0.0, 7], (0, 7, 9)),
        (None, ()),
        ([-1, 7, 128256], (7,)),
    ],
)
def test_end_tokens_are_read_however_they_are_spelt(tmp_path, file, given, tokens):
    write_end_tokens(tmp_path, file, given)
    assert read_config(tmp_path).eos_token_ids == tokens


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("given", ["</s>", 7.5, True, [7, "end"], [[7]], {"id": 7}])
def test_an_unreadable_end_token_is_refused_by_name(tmp_path, file, given):
    write_end_tokens(tmp_path, file, given)
    with pytest.raises(StartupError, match=f"^{file} has a bad eos_token_id"):
        read_config(tmp_path)


def test_end_tokens_come_from_both_files_with_overrides_applied(tmp_path):
    write_end_tokens(tmp_path, "generation_config.json", [7, 8])
    assert read_config(tmp_path, {"eos_token_id": "3"}).eos_token_ids == (3, 7, 8)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": LINEAR | {"type": "linear"}},
        {"rope_scaling": {"factor": 1.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": YARN | {"finetuned": True, "beta_fast": 16, "truncate": False}},
        {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0}},
        {"rope_scaling": YARN | {"attention_factor": 1.5}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, TRAINED: 2048},
        {"rope_parameters": YARN | {"rope_theta": 9000.0}, "rope_theta": None},
        {"rope_parameters": YARN, "rope_scaling": YARN},
    ],
)
def test_rope_settings_that_are_taken_give_transformers_angles(tmp_path, changes):
    layer = read_config(write_config(tmp_path, changes)).layers[0]
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    cos, sin = theirs(torch.zeros(1), torch.arange(32)[None])
    half = layer.rotary_dim // 2
    wanted = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
    angles = rotary_angles(layer.rope, layer.rotary_dim, 32, torch.device("cpu"))
    torch.testing.assert_close(angles[:32], wanted)


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"factor": 4.0}, "has factor, which needs a rope_type"),
        ({"rope_type": "default", "factor": 4.0}, "has factor, which default rope does not use"),
        ({"type": "linear"}, "is linear, which needs factor"),
        (YARN | {"factor": None}, "is yarn, which needs factor"),
        (YARN | {TRAINED: None}, f"needs {TRAINED}"),
        (LLAMA3 | {"low_freq_factor": None}, "needs low_freq_factor"),
        (LLAMA3 | {"high_freq_factor": 1.0}, "high_freq_factor above"),
        (LINEAR | {"attention_factor": 2.0}, "attention_factor, which linear rope does not use"),
        (LINEAR | {"factor": 0}, "factor above 0"),
        (LINEAR | {"factor": float("nan")}, "factor above 0"),
        (LINEAR | {"factor": "two"}, "factor"),
        (LINEAR | {"type": "yarn"}, "rope_type twice"),
        (LINEAR | {"rope_theta": 10000}, "rope_theta twice"),
        (LINEAR | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (YARN | {"attn_factor": 0.88}, "attn_factor"),
        (YARN | {"beta_fast": 1, "beta_slow": 32}, "beta_fast"),
        (YARN | {"mscale": 0.7}, "both mscale and mscale_all_dim"),
        (YARN | {"mscale_all_dim": 0.7}, "both mscale and mscale_all_dim"),
        ({"rope_type": ["yarn"]}, "not supported"),
        ({"full_attention": YARN}, "full_attention"),
    ],
)
def test_a_rope_setting_is_never_ignored_or_guessed(tmp_path, section, scaling, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(write_config(tmp_path, {section: scaling}))


@pytest.mark.parametrize("stored", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("overriding", ["rope_scaling", "rope_parameters"])
def test_an_override_changes_rope_under_either_name(tmp_path, stored, overriding):
    write_config(tmp_path, {stored: LLAMA3 | {"rope_theta": 9000.0}, "rope_theta": None})
    rope = read_config(tmp_path, {overriding: LINEAR}).layers[0].rope
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("linear", 2, 9000)
    assert read_config(tmp_path, {overriding: None}).layers[0].rope.rope_type == "default"
    rope = read_config(tmp_path, {"rope_theta": 7000}).layers[0].rope
    assert (rope.rope_type, rope.rope_theta) == ("llama3", 7000)
    with pytest.raises(StartupError, match="inside rope_scaling"):
        read_config(tmp_path, YARN)


@pytest.mark.parametrize("given", [{}, {"sliding_window": None}, {"sliding_window": 100}])
def test_mistrals_window_is_that_of_transformers(tmp_path, given):
    config = json.loads((CONFIGS / "Mistral-7B-v0.1" / "config.json").read_text())
    del config["sliding_window"]
    (tmp_path / "config.json").write_text(json.dumps(config | given))
    windows = {layer.attention.window for layer in read_config(tmp_path).layers}
    assert windows == {AutoConfig.from_pretrained(tmp_path).sliding_window}


@pytest.mark.parametrize(
    ("changes", "rotary_dim"),
    [
        ({}, 64),
        ({"partial_rotary_factor": None}, 64),
        ({"partial_rotary_factor": 0.25}, 32),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, 32),
        ({"rope_scaling": YARN}, 64),
    ],
)
def test_glm_rotates_part_of_a_head(changes, rotary_dim):
    assert read_config(CONFIGS / "GLM-4.5-Air", changes).layers[0].rotary_dim == rotary_dim


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("Mistral-7B-v0.1", {"sliding_window": 0}, "bad sliding_window"),
        ("Mistral-7B-v0.1", {"layer_types": ["full_attention"]}, "layer_types"),
        ("Qwen3-32B", {"attention_bias": True}, "attention_bias"),
        ("Qwen3-32B", {"use_sliding_window": True}, "use_sliding_window"),
        ("Qwen3-32B", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Qwen3-30B-A3B", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("Qwen3-30B-A3B", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("GLM-4.5-Air", {"partial_rotary_factor": 2}, "cannot rotate 256"),
        ("GLM-4.5-Air", {"partial_rotary_factor": 0.4}, "cannot rotate 51"),
        ("GLM-4.7-Flash", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("GLM-4.7-Flash", {"attention_bias": True}, "attention_bias"),
        ("GLM-4.7-Flash", {"rope_interleave": False}, "rope_interleave"),
        ("Kimi-K2.5", {"text_config": {"scoring_func": "softmax"}}, "scoring_func"),
        ("Qwen3-32B", {"architectures": ["Qwen3ForTokenClassification"]}, "not a supported"),
        ("Qwen3-32B", {"model_type": "qwen3_next"}, "serves .* qwen3, qwen3_moe, .* glm4_moe"),
    ],
)
def test_a_family_refuses_what_it_would_compute_wrongly(model, changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_config(CONFIGS / model, changes)


@pytest.mark.parametrize("nested", [True, False])
def test_a_nested_setting_is_overridden_at_either_level(checkpoint, nested):
    changes = {"num_hidden_layers": 2, "rope_scaling": None}
    config = read_config(checkpoint("kimi-k2.5"), {"text_config": changes} if nested else changes)
    rope = config.layers[0].rope
    assert (config.model_type, len(config.layers)) == ("kimi_k25", 2)
    assert (rope.rope_type, rope.rope_theta) == ("default", 50000)


@pytest.mark.parametrize("spell", [str, float])
def test_a_number_may_be_written_as_text_or_with_a_point(spell):
    folder = CONFIGS / "Llama-3.2-1B"
    scaling = LLAMA3 | {"factor": spell(32), TRAINED: spell(8192)}
    changes = {"hidden_size": spell(2048), "rope_theta": spell(500000), "rope_scaling": scaling}
    changes["partial_rotary_factor"] = spell(1)
    assert read_config(folder, changes) == read_config(folder)
    with pytest.raises(StartupError, match="bad hidden_size"):
        read_config(folder, {"hidden_size": spell(2048.5)})

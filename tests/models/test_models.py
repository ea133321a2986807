"""Each architecture gives transformers' tokens and logprobs, over HTTP, in float32."""

import pytest
import torch
from huggingface_hub import snapshot_download

from finback.config.tensor_names import TensorNames
from tests.answers import check_against_transformers
from tests.checkpoints import ARCHITECTURES, oracle, read_tensors, write_copy
from tests.servers import SMOLLM


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_small_checkpoint(checkpoint, name):
    check_against_transformers(checkpoint(name))


@pytest.mark.parametrize(
    "name",
    ["llama-3", "mistral", "qwen2", "qwen3", "qwen3-moe", "glm-4.5", "glm-4.7-flash", "gpt-oss",
     "kimi-k2", "kimi-k2.5"],
)  # fmt: skip
def test_two_ranks(checkpoint, name):
    check_against_transformers(checkpoint(name), "--tp", 2)


@pytest.mark.parametrize("stored", ["a head that differs", "only the head"])
def test_a_tied_models_stored_head_is_used_on_two_ranks(checkpoint, tmp_path, stored):
    tensors = read_tensors(checkpoint("llama-3.2"))
    if stored == "only the head":
        tensors[TensorNames.head] = tensors.pop(TensorNames.embedding)
    else:  # only in the second rank's rows
        embedding = tensors[TensorNames.embedding]
        tensors[TensorNames.head] = torch.cat([embedding[:200], embedding[200:].flip(0)])
    check_against_transformers(write_copy(checkpoint("llama-3.2"), tmp_path, tensors), "--tp", 2)


def test_smollm2():
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    check_against_transformers(folder, vocab=49152)


@pytest.mark.parametrize(
    ("name", "scale"), [("v2-lite", 0.1147214), ("v3", 0.1352338), ("kimi-k2", 0.1308608)]
)
def test_the_oracle_has_yarns_softmax_scale(checkpoint, name, scale):
    attention = oracle(checkpoint(name)).model.layers[0].self_attn
    assert attention.scaling * (80 / 192) ** 0.5 == pytest.approx(scale)

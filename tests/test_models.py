"""Each architecture gives transformers' tokens and logprobs, over HTTP, in float32."""

import pytest
import torch
from huggingface_hub import snapshot_download

from tests.checkpoints import ARCHITECTURES, VOCAB, oracle, oracle_logprobs, random_prompt
from tests.servers import EXACT, SMOLLM, serve

NEW = 12


def check_against_transformers(folder, *flags, vocab=VOCAB):
    prompts = [random_prompt(length, vocab=vocab) for length in (1, 9, 64, 250)]
    with serve("--model-path", folder, *EXACT, "--chunked-prefill-size", 100, *flags) as server:
        replies = server.call(
            "/generate",
            input_ids=prompts,
            sampling_params={"temperature": 0, "max_new_tokens": NEW, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=5,
        )
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted, meta = (
            oracle_logprobs(folder, prompt + reply["output_ids"])[:-1],
            reply["meta_info"],
        )
        assert reply["output_ids"] == wanted[-NEW:].argmax(-1).tolist()
        top = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        values, ids = (torch.tensor([[entry[i] for entry in row] for row in top]) for i in (0, 1))
        torch.testing.assert_close(values, wanted.gather(1, ids), atol=5e-4, rtol=0)
        torch.testing.assert_close(values, wanted.topk(5).values, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_small_checkpoint(checkpoint, name):
    check_against_transformers(checkpoint(name))


@pytest.mark.parametrize("name", ["v3", "llama-3", "qwen2"])
def test_two_ranks(checkpoint, name):
    check_against_transformers(checkpoint(name), "--tp", 2)


def test_smollm2():
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    check_against_transformers(folder, vocab=49152)


@pytest.mark.parametrize(("name", "scale"), [("v2-lite", 0.1147214), ("v3", 0.1352338)])
def test_the_oracle_has_yarns_softmax_scale(checkpoint, name, scale):
    attention = oracle(checkpoint(name)).model.layers[0].self_attn
    assert attention.scaling * (80 / 192) ** 0.5 == pytest.approx(scale)

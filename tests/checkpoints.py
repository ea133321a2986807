"""Small random checkpoints in the published layout, with the real routing and rope settings."""

import json
from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.make_checkpoint import write_tokenizer

CONFIGS = Path(__file__).parents[1] / "benchmarks" / "configs"
VOCAB = 301  # odd, so that ranks hold unequal shares
SMALL = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "torch_dtype": "float32",
}  # fmt: skip
DEEPSEEK = {
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 16,
    "num_key_value_heads": 4, "head_dim": None, "kv_lora_rank": 32,
    "qk_nope_head_dim": 16, "v_head_dim": 32,
}  # fmt: skip
QWEN_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
ARCHITECTURES = {
    "llama-2": ("Meta-Llama-3-8B", {"num_key_value_heads": None, "rope_theta": None}),
    "llama-3": ("Meta-Llama-3-8B", {"num_key_value_heads": 1}),
    "llama-3.2": ("Llama-3.2-1B", {}),
    "qwen2": ("Qwen2-72B-Instruct-AWQ", {}),
    "qwen2.5-long": ("Qwen2-72B-Instruct-AWQ", {"rope_scaling": QWEN_YARN}),
    "v2-lite": ("DeepSeek-V2-Lite", DEEPSEEK),
    "v2": ("DeepSeek-V2", DEEPSEEK | {"q_lora_rank": 48}),
    "v3": ("DeepSeek-V3", DEEPSEEK | {"q_lora_rank": 48}),
}


def write_checkpoint(name, folder):
    source, changes = ARCHITECTURES[name]
    config = json.loads((CONFIGS / source / "config.json").read_text()) | SMALL | changes
    for key in ("quantization_config", "auto_map", *(k for k in changes if changes[k] is None)):
        config.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    # Experts that tie to float32's last bit may be chosen either way. With this seed V3's closest
    # call on the tests' prompts is 2e-5 apart.
    torch.manual_seed(4)
    for key, tensor in sorted(model.state_dict().items()):  # fresh norms would hide mistakes
        if "e_score_correction_bias" in key:
            tensor.normal_(-1, 0.3)
        elif tensor.ndim == 1:
            tensor.normal_("norm" in key, 0.2)
        else:
            tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder, max_shard_size="300KB")
    (folder / "config.json").write_text(json.dumps(config))  # the published spelling
    write_tokenizer(config, folder)
    return folder


@cache
def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(folder, tokens):
    """[position, vocabulary]: row i is the distribution of token i + 1."""
    return oracle(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)


def random_prompt(length, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return torch.randint(2, vocab, (length,), generator=generator).tolist()

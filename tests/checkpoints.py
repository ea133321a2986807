"""Small random checkpoints in the published layout, with the real routing and rope settings."""

import json
import re
import shutil
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from benchmarks import deepseek_v4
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
GLM = {"num_hidden_layers": 3, "head_dim": 32, "moe_intermediate_size": 16, "use_qk_norm": True}
GLM_FLASH = DEEPSEEK | {"q_lora_rank": 48, "qk_nope_head_dim": 48}
# The clamp is low enough to matter.
GPT_OSS = {
    "num_hidden_layers": 4,
    "sliding_window": 40,
    "num_local_experts": 8,
    "swiglu_limit": 1.5,
}
# With few heads, many scores would be exactly 0, and transformers breaks ties in its own way.
# Near ties may go either way too. With this top-k the closest in `check_answers` is 2e-5 apart.
INDEXER = {"q_lora_rank": 48, "index_topk": 45, "index_n_heads": 24, "index_head_dim": 128}
V32 = DEEPSEEK | INDEXER
# Layers 0 and 3 have an indexer, and the others reuse its choice.
GLM_5 = GLM_FLASH | INDEXER | {"index_topk_freq": 3, "index_skip_topk_offset": 1}
# Two ranks get two groups of heads each, and unequal numbers of the shared expert's FP8 blocks.
# The clamp is low enough to matter.
V4 = {
    "hidden_size": 128, "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4],
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "q_lora_rank": 128,
    "o_groups": 4, "o_lora_rank": 128, "index_topk": 20, "index_n_heads": 32,
    "n_routed_experts": 8, "num_experts_per_tok": 3, "num_hash_layers": 2,
    "moe_intermediate_size": 384, "swiglu_limit": 2.0, "expert_dtype": None,
    "intermediate_size": None, "max_position_embeddings": 2048,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128},
}  # fmt: skip
VISION = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
}
QWEN_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
ARCHITECTURES = {
    "llama-2": ("Meta-Llama-3-8B", {"num_key_value_heads": None, "rope_theta": None}),
    "llama-3": ("Meta-Llama-3-8B", {"num_key_value_heads": 1}),
    "llama-3.2": ("Llama-3.2-1B", {}),
    "mistral": ("Mistral-7B-v0.1", {"sliding_window": 70}),
    "qwen2": ("Qwen2-72B-Instruct-AWQ", {}),
    "qwen2.5-long": ("Qwen2-72B-Instruct-AWQ", {"rope_scaling": QWEN_YARN}),
    "qwen3": ("Qwen3-32B", {"head_dim": 32}),
    "qwen3-moe": ("Qwen3-30B-A3B", {"head_dim": 32, "moe_intermediate_size": 16}),
    "v2-lite": ("DeepSeek-V2-Lite", DEEPSEEK),
    "v2": ("DeepSeek-V2", DEEPSEEK | {"q_lora_rank": 48}),
    "v3": ("DeepSeek-V3", DEEPSEEK | {"q_lora_rank": 48}),
    "v3.2": ("DeepSeek-V3.2", V32),
    "glm-4.5": ("GLM-4.5-Air", GLM),
    "glm-4.7-flash": ("GLM-4.7-Flash", GLM_FLASH),
    "glm-5.2": ("GLM-5.2-FP8", GLM_5 | {"num_hidden_layers": 5}),
    "gpt-oss": ("gpt-oss-120b", GPT_OSS),
    "kimi-k2": ("Kimi-K2-Instruct", DEEPSEEK | {"q_lora_rank": 48}),
    "kimi-k2.5": ("Kimi-K2.5", DEEPSEEK | {"q_lora_rank": 48}),
}
# For quantising: two ranks get whole blocks of these, and the ragged ones end inside a block.
WIDE = {"hidden_size": 192, "intermediate_size": 256, "head_dim": 128}
WIDE_V3 = WIDE | DEEPSEEK | {
    "q_lora_rank": 192, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "v_head_dim": 64,
    "moe_intermediate_size": 256, "n_routed_experts": 16, "n_group": 4, "topk_group": 2,
    "num_experts_per_tok": 4,
}  # fmt: skip
# Eight ranks get whole heads, and whole groups of NVFP4.
EIGHT_V3 = WIDE_V3 | {
    "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 128,
    "moe_intermediate_size": 128,
}  # fmt: skip
VARIANTS = {
    "v4": ("DeepSeek-V4-Flash", V4),
    "wide-qwen2": ("Qwen2-72B-Instruct-AWQ", WIDE | {"hidden_size": 256}),
    "eight-v3": ("DeepSeek-V3", EIGHT_V3),
    "eight-v2": ("DeepSeek-V2", EIGHT_V3),
    "four-layer-v3": ("DeepSeek-V3", WIDE_V3 | {"num_hidden_layers": 4}),
    "four-layer-glm": ("GLM-4.5-Air", GLM | {"num_hidden_layers": 4}),
    "four-layer-glm-flash": ("GLM-4.7-Flash", GLM_FLASH | {"num_hidden_layers": 4}),
    "four-layer-glm-5.2": ("GLM-5.2-FP8", GLM_5 | {"num_hidden_layers": 4}),
    "wide-glm-5.2": ("GLM-5.2-FP8", GLM_5 | WIDE_V3),
    "wide-v3": ("DeepSeek-V3", WIDE_V3),
    "ragged-v3": (
        "DeepSeek-V3",
        WIDE_V3 | {"intermediate_size": 320, "moe_intermediate_size": 192},
    ),
}


def transformers_config(values):
    """transformers knows Kimi-K2 only as the DeepSeek-V3 that it is."""
    if values["model_type"] == "kimi_k2":
        values = values | {"model_type": "deepseek_v3"}
    return AutoConfig.for_model(**deepcopy(values))


def from_pretrained(folder, **options):
    values = json.loads(Path(folder, "config.json").read_text())
    kind = AutoModelForImageTextToText if "text_config" in values else AutoModelForCausalLM
    return kind.from_pretrained(folder, config=transformers_config(values), **options)


def put_beside_a_vision_tower(folder):
    """Kimi-K2.5's layout, which `save_pretrained` does not write."""
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(folder).items()}
    for name in ("vision_tower.encoder.final_layernorm.weight", "mm_projector.pre_norm.weight"):
        tensors[name] = torch.ones(VISION["hidden_size"])
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors")


def write_v4(config, folder):
    """With an MTP layer. `save_pretrained` writes neither the published names nor the config."""
    shapes = dict(deepseek_v4.mtp_layer(config))
    for shard in deepseek_v4.shards(config):
        shapes |= shard
    torch.manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("tid2eid"):  # some tokens have an expert twice
            tensors[name] = torch.randint(config["n_routed_experts"], shape)
        elif len(shape) == 1:
            tensors[name] = ("norm" in name or "scale" in name) + 0.3 * torch.randn(shape)
        else:
            std = 1 if name.endswith("ape") else 1.5 * shape[1] ** -0.5
            tensors[name] = std * torch.randn(shape)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(config, folder)
    return folder


def write_checkpoint(name, folder):
    source, changes = (ARCHITECTURES | VARIANTS)[name]
    config = json.loads((CONFIGS / source / "config.json").read_text())
    text = config.get("text_config", config)
    text |= SMALL | changes
    for key in ("quantization_config", *(k for k in changes if changes[k] is None)):
        text.pop(key, None)
    if config["model_type"] == "deepseek_v4":
        return write_v4(config, folder)
    model = AutoModelForCausalLM.from_config(transformers_config(text))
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
    if text is not config:
        put_beside_a_vision_tower(folder)
        config |= {"dtype": "float32", "eos_token_id": 1}
        config |= {"vision_config": VISION, "projection_hidden_size": VISION["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config))  # the published spelling
    write_tokenizer(text, folder)
    return folder


def byte_tokenizer():
    """A token for each byte, which a grammar needs."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def read_tensors(folder):
    shards = sorted(folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def write_copy(source, folder, tensors, config=None):
    """The source's config and tokenizer around other tensors."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    save_file({k: t.contiguous().clone() for k, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | (config or {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_quantised(source, folder, packer, settings, skipped=()):
    """Return a quantised copy of a checkpoint, and a plain one with the same values."""
    torch.manual_seed(0)
    stored, values = {}, read_tensors(source)
    for name, tensor in sorted(values.items()):
        is_projection = re.search(r"(?<!weights)_proj|indexer\.w[qk]", name) and tensor.ndim == 2
        if is_projection and not any(part in name for part in skipped):
            packed, values[name] = packer(tensor)
            stored |= {name.removesuffix("weight") + suffix: t for suffix, t in packed.items()}
        else:
            stored[name] = tensor
    config = {"quantization_config": settings} if "quant_method" in settings else None
    quantised = write_copy(source, folder / "quantised", stored, config)
    if "quant_algo" in settings:
        (quantised / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return quantised, write_copy(source, folder / "plain", values)


@cache
def oracle(folder):
    return from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(folder, tokens):
    """[position, vocabulary]: row i is the distribution of token i + 1."""
    return oracle(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)


def random_prompt(length, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return torch.randint(2, vocab, (length,), generator=generator).tolist()

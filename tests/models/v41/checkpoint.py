"""A small DeepSeek-V4.1, and the prompts for which `answers.json` has the oracle's logprobs.

Those were recorded once. So every value comes from NumPy's `RandomState`, whose stream is frozen.
"""

import json
import re
from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import deepseek_v41
from finback.config.windows import WIDE_PAGE
from tests.checkpoints import CONFIGS, VOCAB
from tests.mtp import favour_two_tokens
from tests.packers import E8M0, small_blocks

ANSWERS = Path(__file__).with_name("answers.json")
# After a window alone come a full and a reuse layer for pairs. Then, for single tokens, a full
# layer that names 48 candidates, a reindex layer and a reuse layer.
SMALL = {
    "vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1], "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4], "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 6, "index_topk": 20,
    "num_attention_heads": 4, "head_dim": 128, "q_lora_rank": 64, "o_groups": 4, "o_lora_rank": 32,
    "engram_layer_ids": [1, 4], "engram_vocab_size": 100, "engram_n_heads": 2,
    "engram_num_embeddings": [660, 870], "engram_head_dim": 64, "engram_compressed_vocab_size": 233,
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64,
    "swiglu_limit": 2.0, "max_position_embeddings": 2048,
    "rope_scaling": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 128},
}  # fmt: skip
DSPARK = {
    "dspark_noise_token_id": 299, "dspark_target_layer_ids": [3, 4, 5], "dspark_markov_rank": 32,
    "dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2,
}  # fmt: skip
IN_FP8 = r"(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|experts\.w\d|engram\.wkv|main_proj)\.weight"
NOT_FOR_TEXT = (
    "vision.norm.weight", "aligner.w1.weight", "image_start", "layers.0.ffn.gate.bias_vl",
    "mtp.0.attn_norm.weight",
)  # fmt: skip
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Beside a token for each byte. Most are another token again, once they are normalised.
WORDS = [
    " the",
    "The",
    "THE\n",
    "é",
    "É ",
    "\ufb01",
    "fi",
    "  ",
    "\n\n",
    " \t",
    "\u0301",
    "a  b",
    "A\nb",
]
WORDS += [f" {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"] + [
    "\u00a0",
    "\u2003x",
    "中",
    "1 ",
    "①",
]


def _tokens(name, length):
    return np.random.RandomState(crc32(name.encode())).randint(2, VOCAB, length).tolist()


_PAGE = _tokens("page", WIDE_PAGE)
# Each with the length of its answer. They share what they can, as any choice may be a near tie.
PROMPTS = {
    "one token": (_PAGE[:1], 14),
    "within the window": (_PAGE[:120], 14),
    "near a page's end": (_PAGE[:185], 12),
    "another near a page's end": (_tokens("another", 185), 12),
    "past the window": (_PAGE[:250], 14),
    "near a wide page's end": (_PAGE[:-6], 14),
    "just past a wide page": (_PAGE + _tokens("just", 2), 3),
    "past a wide page": (_PAGE + _tokens("past", 130), 8),
}
# Too short for a value that is rounded the other way to reach many tokens.
SHORT_PROMPTS = [_tokens(f"short {index}", 10) for index in range(6)]
# For the checkpoint that repeats itself. The answers cross the end of a page.
DRAFTY_PROMPTS = {f"{length} before drafts": (_PAGE[:length], 30) for length in (50, 111, 237)}


def _write_tokenizer(folder):
    bytes_of = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [bytes_of.pre_tokenize_str(word)[0][0] for word in WORDS]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = bytes_of
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<End>"])
    assert tokenizer.get_vocab_size() == VOCAB
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<End>"}))


def _mxfp4(rng, rows, k):
    codes = torch.from_numpy(rng.randint(16, size=(rows, k)))
    scales = torch.from_numpy(2.0 ** rng.randint(-5, -3, (rows, k // 32))).float()
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
    return {"weight": pairs, "scale": scales.to(E8M0)}, E2M1[codes] * scales.repeat_interleave(
        32, 1
    )


def draw(name, shape):
    """The tensors that hold it if it is published quantised, and its value."""
    rng = np.random.RandomState(crc32(name.encode()))
    if ".experts." in name:
        return _mxfp4(rng, *shape)
    noise = torch.from_numpy(rng.standard_normal(shape)).float()
    if len(shape) == 1 or name.endswith("_weight"):
        return None, (not name.endswith(("base", "bias", "sink"))) + 0.3 * noise
    if name.endswith("engram.embed.weight"):
        return small_blocks(noise, rows=1)
    value = 1.5 * shape[1] ** -0.5 * noise
    return small_blocks(value) if re.search(IN_FP8, name) else (None, value)


def write_checkpoint(folder, quantised=False, drafty=False, dspark=False):
    """In the published formats, or the same values in float32."""
    config = json.loads((CONFIGS / "DeepSeek-V4.1-Flash" / "config.json").read_text())
    config["text_config"] |= SMALL | (DSPARK if dspark else {})
    if not quantised:
        del config["quantization_config"]
    tensors = {name: torch.ones(8) for name in NOT_FOR_TEXT}
    for shard in deepseek_v41.shards(config["text_config"]):
        for name, shape in shard.items():
            packed, value = draw(name, shape)
            if packed and quantised:
                tensors |= {name.removesuffix("weight") + part: t for part, t in packed.items()}
            else:
                tensors[name] = value
    if drafty:
        favour_two_tokens(tensors["head.weight"])
    if drafty and dspark:
        favour_two_tokens(tensors["mtp.2.markov_head.head.weight"])
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    return folder

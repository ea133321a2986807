"""Write a full-size bf16 checkpoint with seeded random weights, for any engine to load.

    python -m benchmarks.make_checkpoint benchmarks/configs/DeepSeek-V2-Lite OUT [JSON_OVERRIDES]

It covers the families in `MODEL_TYPES`, unquantised and without an MTP layer or a vision tower.
Tensors carry their published names. Embeddings dominate the residual stream, so the router
spreads tokens over all experts as a trained one does. Near-zero "dummy" weights do not, and
make MoE models look faster than they are.
"""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks import deepseek_v4, deepseek_v41

Shapes = Iterator[tuple[str, tuple[int, ...]]]
ROUTING_BIAS = "e_score_correction_bias"
QUERY_GAIN = 3  # peaked attention, so that a wrong mask or a missed page shows in the logits
MODEL_TYPES = (
    "llama", "mistral", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "glm4_moe",
    "glm4_moe_lite", "kimi_k2", "kimi_k25", "gpt_oss", "deepseek_v32", "glm_moe_dsa",
    "deepseek_v4", "deepseek_v41",
)  # fmt: skip
V4_SHARDS = {"deepseek_v4": deepseek_v4.shards, "deepseek_v41": deepseek_v41.shards}


def mlp(prefix: str, hidden: int, inner: int) -> Shapes:
    yield f"{prefix}.gate_proj", (inner, hidden)
    yield f"{prefix}.up_proj", (inner, hidden)
    yield f"{prefix}.down_proj", (hidden, inner)


def grouped_attention(c: dict) -> Shapes:
    hidden = c["hidden_size"]
    head_dim = c.get("head_dim") or hidden // c["num_attention_heads"]
    q = c["num_attention_heads"] * head_dim
    kv = c["num_key_value_heads"] * head_dim
    for name, rows in {"q_proj": q, "k_proj": kv, "v_proj": kv}.items():
        yield name, (rows, hidden)
        if c.get("attention_bias"):
            yield f"{name}.bias", (rows,)
    yield "o_proj", (hidden, q)
    if c["model_type"].startswith("qwen3") or c.get("use_qk_norm"):
        yield "q_norm", (head_dim,)
        yield "k_norm", (head_dim,)
    if c["model_type"] == "gpt_oss":
        yield "o_proj.bias", (hidden,)
        yield "sinks", (c["num_attention_heads"],)


def stacked_experts(c: dict) -> Shapes:
    """gpt-oss's, as [experts, inputs, outputs]."""
    hidden = c["hidden_size"]
    inner = c["intermediate_size"]
    experts = c["num_local_experts"]
    yield "mlp.router", (experts, hidden)
    yield "mlp.router.bias", (experts,)
    for name, size in {"gate_up_proj": (hidden, 2 * inner), "down_proj": (inner, hidden)}.items():
        yield f"mlp.experts.{name}", (experts, *size)
        yield f"mlp.experts.{name}_bias", (experts, size[1])


def latent_attention(c: dict) -> Shapes:
    hidden = c["hidden_size"]
    heads = c["num_attention_heads"]
    rank = c["kv_lora_rank"]
    nope = c["qk_nope_head_dim"]
    rope = c["qk_rope_head_dim"]
    if q_rank := c["q_lora_rank"]:
        yield "q_a_proj", (q_rank, hidden)
        yield "q_a_layernorm", (q_rank,)
        yield "q_b_proj", (heads * (nope + rope), q_rank)
    else:
        yield "q_proj", (heads * (nope + rope), hidden)
    yield "kv_a_proj_with_mqa", (rank + rope, hidden)
    yield "kv_a_layernorm", (rank,)
    yield "kv_b_proj", (heads * (nope + c["v_head_dim"]), rank)
    yield "o_proj", (hidden, heads * c["v_head_dim"])


def indexer(c: dict, index: int) -> Shapes:
    """Nothing, in a layer that reuses an earlier one's choice."""
    if "indexer_types" in c:
        is_shared = c["indexer_types"][index] == "shared"
    else:
        past_offset = max(index + 1 - c.get("index_skip_topk_offset", 2), 0)
        is_shared = past_offset % c.get("index_topk_freq", 1)
    if is_shared:
        return
    width = c["index_head_dim"]
    yield "wq_b", (c["index_n_heads"] * width, c["q_lora_rank"])
    yield "wk", (width, c["hidden_size"])
    yield "k_norm", (width,)
    yield "k_norm.bias", (width,)
    yield "weights_proj", (c["index_n_heads"], c["hidden_size"])


def layer(c: dict, index: int) -> Shapes:
    hidden = c["hidden_size"]
    yield "input_layernorm", (hidden,)
    yield "post_attention_layernorm", (hidden,)
    attention = latent_attention if "kv_lora_rank" in c else grouped_attention
    yield from ((f"self_attn.{name}", shape) for name, shape in attention(c))
    if "index_topk" in c:
        yield from ((f"self_attn.indexer.{name}", shape) for name, shape in indexer(c, index))
    if c["model_type"] == "gpt_oss":
        yield from stacked_experts(c)
        return
    experts = c.get("n_routed_experts") or c.get("num_experts")
    if not experts or index < c.get("first_k_dense_replace", 0):
        yield from mlp("mlp", hidden, c["intermediate_size"])
        return
    inner = c["moe_intermediate_size"]
    yield "mlp.gate", (experts, hidden)
    if c.get("topk_method") == "noaux_tc" or c["model_type"].startswith("glm"):
        yield f"mlp.gate.{ROUTING_BIAS}", (experts,)
    if shared := c.get("n_shared_experts"):
        yield from mlp("mlp.shared_experts", hidden, inner * shared)
    for expert in range(experts):
        yield from mlp(f"mlp.experts.{expert}", hidden, inner)


def shards(c: dict) -> Iterator[dict[str, tuple[int, ...]]]:
    table = (c["vocab_size"], c["hidden_size"])
    head = {} if c.get("tie_word_embeddings") else {"lm_head": table}
    yield {"model.embed_tokens": table, "model.norm": table[1:]} | head
    for i in range(c["num_hidden_layers"]):
        yield {f"model.layers.{i}.{name}": shape for name, shape in layer(c, i)}


def weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    if name.endswith(ROUTING_BIAS):
        return 0.02 * torch.randn(shape)
    if name.endswith("bias"):
        return 0.1 * torch.randn(shape).bfloat16()
    if len(shape) == 1:
        gain = QUERY_GAIN if name.endswith("q_norm") else 1  # the norm undoes the projection's
        return gain * (1 + 0.1 * torch.randn(shape).bfloat16())
    std = 1.0 if "embed" in name else shape[1] ** -0.5
    if name.endswith(("o_proj", "down_proj")):
        std *= 0.2
    if name.endswith(("q_proj", "q_b_proj")):
        std *= QUERY_GAIN
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return (std * torch.randn(shape, device=device)).bfloat16().cpu()


def write_tokenizer(c: dict, out: Path) -> None:
    words = {f"▁t{i}": i for i in range(c["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="▁t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(out / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "▁t1"}
    (out / "tokenizer_config.json").write_text(json.dumps(settings))


def on_disk(name: str) -> str:
    bare = ("bias", "sinks", ".experts.gate_up_proj", ".experts.down_proj")
    return name if name.endswith(bare) else f"{name}.weight"


def files(model_type: str, c: dict) -> Iterator[dict[str, torch.Tensor]]:
    if model_type in V4_SHARDS:
        for shapes in V4_SHARDS[model_type](c):
            yield {name: deepseek_v4.weight(c, name, shape) for name, shape in shapes.items()}
        return
    for shapes in shards(c):
        yield {on_disk(name): weight(name, shape) for name, shape in shapes.items()}


def main(source: Path, out: Path, overrides: str = "{}") -> None:
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    text |= json.loads(overrides)
    model_type = config["model_type"]
    prefix = "language_model." if model_type == "kimi_k25" else ""
    if model_type not in MODEL_TYPES:
        sys.exit(f"{model_type} is not supported")
    for key in ("auto_map", "quantization_config", "expert_dtype", "num_nextn_predict_layers"):
        text.pop(key, None)
        config.pop(key, None)
    if "engram_compressed_vocab_size" in text:  # no two of `write_tokenizer`'s words are alike
        text["engram_compressed_vocab_size"] = text["vocab_size"]
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(config))
    write_tokenizer(text, out)
    torch.manual_seed(0)
    index = {}
    writes = []
    with ThreadPoolExecutor(4) as pool:
        for number, unprefixed in enumerate(files(model_type, text)):
            file = f"model-{number:05}.safetensors"
            tensors = {prefix + name: tensor for name, tensor in unprefixed.items()}
            index |= dict.fromkeys(tensors, file)
            writes.append(pool.submit(save_file, tensors, out / file, {"format": "pt"}))
    for write in writes:
        write.result()
    index_file = out / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])

"""Write a full-size bf16 checkpoint with seeded random weights, for any engine to load.

    python -m benchmarks.make_checkpoint benchmarks/configs/DeepSeek-V2-Lite OUT [JSON_OVERRIDES]

It covers Llama, Mistral and DeepSeek-V2 and V3, unquantised and without the MTP layer.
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

Shapes = Iterator[tuple[str, tuple[int, ...]]]
ROUTING_BIAS = "e_score_correction_bias"


def mlp(prefix: str, hidden: int, inner: int) -> Shapes:
    yield f"{prefix}.gate_proj", (inner, hidden)
    yield f"{prefix}.up_proj", (inner, hidden)
    yield f"{prefix}.down_proj", (hidden, inner)


def attention(c: dict) -> Shapes:
    hidden = c["hidden_size"]
    heads = c["num_attention_heads"]
    if "kv_lora_rank" not in c:
        kv = hidden // heads * c["num_key_value_heads"]
        yield from {"q_proj": (hidden, hidden), "k_proj": (kv, hidden),
                    "v_proj": (kv, hidden), "o_proj": (hidden, hidden)}.items()  # fmt: skip
        return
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


def layer(c: dict, index: int) -> Shapes:
    hidden = c["hidden_size"]
    yield "input_layernorm", (hidden,)
    yield "post_attention_layernorm", (hidden,)
    yield from ((f"self_attn.{name}", shape) for name, shape in attention(c))
    if index < c.get("first_k_dense_replace", c["num_hidden_layers"]):
        yield from mlp("mlp", hidden, c["intermediate_size"])
        return
    inner = c["moe_intermediate_size"]
    yield "mlp.gate", (c["n_routed_experts"], hidden)
    if c["topk_method"] == "noaux_tc":
        yield f"mlp.gate.{ROUTING_BIAS}", (c["n_routed_experts"],)
    yield from mlp("mlp.shared_experts", hidden, inner * c["n_shared_experts"])
    for expert in range(c["n_routed_experts"]):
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
    if len(shape) == 1:
        return 1 + 0.1 * torch.randn(shape).bfloat16()
    std = 1.0 if "embed" in name else shape[1] ** -0.5
    if name.endswith(("o_proj", "down_proj")):
        std *= 0.2
    if name.endswith(("q_proj", "q_b_proj")):
        std *= 3  # peaked attention, so that a wrong mask or a missed page shows in the logits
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
    return name if name.endswith(ROUTING_BIAS) else f"{name}.weight"


def main(source: Path, out: Path, overrides: str = "{}") -> None:
    config = json.loads((source / "config.json").read_text()) | json.loads(overrides)
    if config["model_type"] not in ("llama", "mistral", "deepseek_v2", "deepseek_v3"):
        sys.exit(f"{config['model_type']} is not supported")
    for key in ("auto_map", "quantization_config", "num_nextn_predict_layers"):
        config.pop(key, None)
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(config))
    write_tokenizer(config, out)
    torch.manual_seed(0)
    index = {}
    writes = []
    with ThreadPoolExecutor(4) as pool:
        for number, shapes in enumerate(shards(config)):
            file = f"model-{number:05}.safetensors"
            tensors = {on_disk(name): weight(name, shape) for name, shape in shapes.items()}
            index |= dict.fromkeys(tensors, file)
            writes.append(pool.submit(save_file, tensors, out / file, {"format": "pt"}))
    for write in writes:
        write.result()
    index_file = out / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])

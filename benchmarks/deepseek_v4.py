"""DeepSeek-V4's tensors under their published names, for `make_checkpoint` and the tests."""

from collections.abc import Iterator

import torch

Shapes = Iterator[tuple[str, tuple[int, ...]]]
KV_GAIN = 2  # queries are normed with no weight, so it is the rows that make attention peaked


def within(prefix: str, shapes: Shapes) -> Shapes:
    return ((f"{prefix}.{name}", shape) for name, shape in shapes)


def hyper_connection(c: dict, name: str) -> Shapes:
    streams = c["hc_mult"]
    is_final = name == "hc_head"
    rows = streams if is_final else streams * (2 + streams)
    yield f"{name}_fn", (rows, streams * c["hidden_size"])
    yield f"{name}_base", (rows,)
    yield f"{name}_scale", (1 if is_final else 3,)


def compressor(c: dict, ratio: int, width: int) -> Shapes:
    size = 2 * width if ratio == 4 else width
    yield "wkv.weight", (size, c["hidden_size"])
    yield "wgate.weight", (size, c["hidden_size"])
    yield "ape", (ratio, size)
    yield "norm.weight", (width,)


def indexer(c: dict) -> Shapes:
    yield "indexer.wq_b.weight", (c["index_n_heads"] * c["index_head_dim"], c["q_lora_rank"])
    yield "indexer.weights_proj.weight", (c["index_n_heads"], c["hidden_size"])


def attention(c: dict, ratio: int) -> Shapes:
    hidden = c["hidden_size"]
    width = c["head_dim"]
    q_rank = c["q_lora_rank"]
    q_size = c["num_attention_heads"] * width
    o_size = c["o_groups"] * c["o_lora_rank"]
    yield "wq_a.weight", (q_rank, hidden)
    yield "q_norm.weight", (q_rank,)
    yield "wq_b.weight", (q_size, q_rank)
    yield "wkv.weight", (width, hidden)
    yield "kv_norm.weight", (width,)
    yield "attn_sink", (c["num_attention_heads"],)
    yield "wo_a.weight", (o_size, q_size // c["o_groups"])
    yield "wo_b.weight", (hidden, o_size)
    if ratio:
        yield from within("compressor", compressor(c, ratio, width))
    if ratio == 4:
        yield from indexer(c)
        yield from within("indexer.compressor", compressor(c, ratio, c["index_head_dim"]))


def experts(c: dict, by_token: bool) -> Shapes:
    hidden = c["hidden_size"]
    inner = c["moe_intermediate_size"]
    count = c["n_routed_experts"]
    yield "gate.weight", (count, hidden)
    if by_token:
        yield "gate.tid2eid", (c["vocab_size"], c["num_experts_per_tok"])
    else:
        yield "gate.bias", (count,)
    for mlp in ("shared_experts", *(f"experts.{index}" for index in range(count))):
        yield f"{mlp}.w1.weight", (inner, hidden)
        yield f"{mlp}.w3.weight", (inner, hidden)
        yield f"{mlp}.w2.weight", (hidden, inner)


def layer(c: dict, ratio: int, by_token: bool) -> Shapes:
    for block, shapes in {"attn": attention(c, ratio), "ffn": experts(c, by_token)}.items():
        yield f"{block}_norm.weight", (c["hidden_size"],)
        yield from hyper_connection(c, f"hc_{block}")
        yield from within(block, shapes)


def mtp_layer(c: dict) -> Shapes:
    hidden = c["hidden_size"]
    yield from within("mtp.0", layer(c, ratio=0, by_token=False))
    yield from within("mtp.0", hyper_connection(c, "hc_head"))
    for norm in ("enorm", "hnorm", "norm"):
        yield f"mtp.0.{norm}.weight", (hidden,)
    for projection in ("e_proj", "h_proj"):
        yield f"mtp.0.{projection}.weight", (hidden, hidden)


def dspark(c: dict, is_v41: bool = False) -> Shapes:
    hidden = c["hidden_size"]
    rank = c["dspark_markov_rank"]
    own = c | {"n_routed_experts": c.get("dspark_n_routed_experts", c["n_routed_experts"])}
    for stage in range(3):
        yield from within(f"mtp.{stage}", layer(own, ratio=0, by_token=False))
    yield "mtp.0.main_proj.weight", (hidden, len(c["dspark_target_layer_ids"]) * hidden)
    yield "mtp.0.main_norm.weight", (hidden,)
    yield "mtp.2.norm.weight", (hidden,)
    yield "mtp.2.confidence_head.proj.weight", (1, hidden + rank)
    for part in ("embed", "head") if is_v41 else ("markov_w1", "markov_w2"):
        yield f"mtp.2.markov_head.{part}.weight", (c["vocab_size"], rank)
    if not is_v41:
        yield from within("mtp.2", hyper_connection(c, "hc_head"))


def has_dspark(c: dict) -> bool:
    """A model that was cut below its target layers has lost it."""
    targets = c.get("dspark_target_layer_ids")
    return bool(targets) and max(targets) < c["num_hidden_layers"]


def tables(c: dict) -> dict[str, tuple[int, ...]]:
    table = (c["vocab_size"], c["hidden_size"])
    return {"embed.weight": table, "head.weight": table, "norm.weight": table[1:]}


def shards(c: dict) -> Iterator[dict[str, tuple[int, ...]]]:
    yield tables(c) | dict(hyper_connection(c, "hc_head"))
    for i, ratio in enumerate(c["compress_ratios"][: c["num_hidden_layers"]]):
        yield dict(within(f"layers.{i}", layer(c, ratio, by_token=i < c["num_hash_layers"])))
    if has_dspark(c):
        yield dict(dspark(c))


def weight(c: dict, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """In its published type, with bfloat16 for the quantised ones."""
    if name.endswith("tid2eid"):
        return torch.rand(shape[0], c["n_routed_experts"]).topk(shape[1]).indices
    if name.endswith("bias"):
        return 0.02 * torch.randn(shape)
    if name.endswith("norm.weight"):
        gain = KV_GAIN if name.endswith(("kv_norm.weight", "attn.compressor.norm.weight")) else 1
        return gain * (1 + 0.1 * torch.randn(shape).bfloat16())
    if not name.endswith(".weight"):
        return torch.randn(shape) * (shape[1] ** -0.5 if name.endswith("_fn") else 1)
    std = 1.0 if name.endswith("embed.weight") else shape[1] ** -0.5
    if name.endswith(("wo_b.weight", "w2.weight")):
        std *= 0.2
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return (std * torch.randn(shape, device=device)).bfloat16().cpu()

"""DeepSeek-V4.1's text model under its published names, for `make_checkpoint` and the tests."""

from collections.abc import Iterator

from benchmarks.deepseek_v4 import Shapes, dspark, has_dspark, indexer, layer, tables, within


def compressor(c: dict, ratio: int) -> Shapes:
    width = c["head_dim"]
    for part in ("wkv", "wgate")[:ratio]:
        yield f"compressor.{part}.weight", (width, c["hidden_size"])
    yield "compressor.norm.weight", (width,)
    yield "indexer.wk.weight", (c["index_head_dim"], width)
    yield "indexer.k_norm.weight", (c["index_head_dim"],)


def engram(c: dict, num_rows: int) -> Shapes:
    hidden = c["hidden_size"]
    heads = (c["engram_max_ngram_size"] - 1) * c["engram_n_heads"]
    yield "embed.weight", (num_rows, c["engram_head_dim"])
    yield "wkv.weight", ((c["hc_mult"] + 1) * hidden, heads * c["engram_head_dim"])
    yield "q_weight", (c["hc_mult"], hidden)
    yield "k_weight", (c["hc_mult"], hidden)


def shards(c: dict) -> Iterator[dict[str, tuple[int, ...]]]:
    yield tables(c)
    engram_rows = dict(zip(c["engram_layer_ids"], c["engram_num_embeddings"], strict=True))
    for i, ratio in enumerate(c["compress_ratios"][: c["num_hidden_layers"]]):
        shapes = [*layer(c, ratio=0, by_token=False)]
        if i in c["kv_source_layer_ids"]:
            shapes += within("attn", compressor(c, ratio))
        if i in c["index_source_layer_ids"]:
            shapes += within("attn", indexer(c))
        if i in engram_rows:
            shapes += within("engram", engram(c, engram_rows[i]))
        yield dict(within(f"layers.{i}", iter(shapes)))
    if has_dspark(c):
        yield dict(dspark(c, is_v41=True))

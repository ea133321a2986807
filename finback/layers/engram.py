"""Engram: a memory of n-grams, which DeepSeek-V4.1 adds to the residual before some layers.

The last few tokens are hashed to some rows of a huge table. A projection of those rows gives a key
for each residual stream, and one value. Each stream gains that value as far as it matches its key.

The table stays in host memory. Which rows a step reads depends only on its tokens, so they are
fetched while the layers before this one run. `kernels.engram` has how.
"""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from finback.config import ModelConfig, StartupError
from finback.config.engram import EngramConfig, token_classes
from finback.kernels.attention.batch import Batch
from finback.kernels.engram import SCALE_GROUP, NgramTable, add_gated, look_up
from finback.kernels.quant.weight import FP8
from finback.kernels.streams import in_background
from finback.layers.cache import CacheSpec, LayerCache
from finback.layers.hyper import StreamEdit
from finback.layers.linear import Linear
from finback.weights.formats import E4M3, E8M0, Fp8Blocks
from finback.weights.shards import FLOATS, Shard
from finback.weights.store import WeightStore

HISTORY = "token_classes"  # its cache's name


def _classes(weights: WeightStore, model: ModelConfig, config: EngramConfig) -> list[int]:
    """For each id. Random weights need no tokenizer."""
    if weights.source is None:
        return [token % config.num_classes for token in range(model.vocab_size)]
    assert model.tokenizer_folder
    classes = token_classes(model.tokenizer_folder, config.num_classes)
    return [*classes, *[0] * (model.vocab_size - len(classes))]  # it may be padded


def _host_tables(
    weights: WeightStore, name: str, config: EngramConfig
) -> tuple[Tensor, Tensor | None]:
    """The values, and their scales if they are in FP8."""
    values = Shard.whole(f"{name}.weight", config.num_rows, config.width)
    if not isinstance(weights.format(values), Fp8Blocks):
        return weights.host_table(values, weights.dtype, FLOATS), None
    scales = Shard.whole(f"{name}.scale", config.num_rows, config.width // SCALE_GROUP.value)
    return (
        weights.host_table(values, FP8, E4M3),
        weights.host_table(scales, torch.float8_e8m0fnu, E8M0),
    )


class Engram:
    """Every rank reads and projects the rows of all its tokens, so it needs no collective."""

    def __init__(
        self, weights: WeightStore, name: str, model: ModelConfig, config: EngramConfig, window: int
    ) -> None:
        """The tokens' classes are cached with the rows of that `window`."""
        assert model.hyper_connections
        if config.width.bit_count() > 1 or config.width < SCALE_GROUP.value:
            raise StartupError(
                f"config.json needs an engram_head_dim that is a power of two from "
                f"{SCALE_GROUP.value}"
            )
        streams = model.hyper_connections.streams
        hidden_size = model.hidden_size
        self._window = window
        self._eps = model.rms_norm_eps
        self._row_shape = (len(config.primes), config.width)
        self.cache_spec = CacheSpec(HISTORY, 1, 1, torch.int32, replicated=True, window=window)

        on_device = partial(torch.tensor, device=weights.device)
        values, scales = _host_tables(weights, f"{name}.embed", config)
        self.table = NgramTable(
            classes=on_device(_classes(weights, model, config), dtype=torch.int32),
            pad_token=config.pad_token,
            multipliers=on_device(config.multipliers),
            primes=on_device(config.primes),
            first_rows=on_device([0, *accumulate(config.primes[:-1])]),
            values=values,
            scales=scales,
        )
        inputs = len(config.primes) * config.width
        wkv = Shard.whole(f"{name}.wkv.weight", (streams + 1) * hidden_size, inputs)
        self.wkv = Linear(weights, wkv)
        norms = (Shard.whole(f"{name}.{part}_weight", streams, hidden_size) for part in "qk")
        self.norm_weights = weights.tensor(*norms)

    def start(self, tokens: Tensor, batch: Batch, cache: LayerCache) -> StreamEdit:
        """Begin to fetch the rows. The result waits for them, and adds them to the streams."""
        rows = self.norm_weights.new_empty(len(tokens), *self._row_shape)
        fetch = partial(look_up, rows, tokens, self.table, cache[HISTORY], batch, self._window)
        wait = in_background(rows.device, fetch)

        def edit(streams: Tensor) -> None:
            wait()
            add_gated(streams, self.wkv(rows.flatten(1)), self.norm_weights, self._eps)

        return edit

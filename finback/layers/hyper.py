"""Manifold-constrained hyper-connections (mHC): DeepSeek-V4's residual is several streams.

A block reads a weighted sum of the streams X. Its output y is spread over them, as they are mixed:

    X_j  <-  post_j y + sum over i of B_ij X_i

All three sets of weights are computed from the streams that the block read. `kernels.hyper` has
how. In V4.1 the first set, `pre`, is used one block late.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from finback.config.model import HyperConfig
from finback.kernels.hyper import HyperWeights, collapse_and_norm, update_streams
from finback.kernels.quant.fp8 import Activations
from finback.layers.norm import RMSNorm
from finback.weights.shards import Shard
from finback.weights.store import WeightStore

StreamEdit = Callable[[Tensor], None]  # it changes their values in place


@dataclass
class Streams:
    """The residual. The last block's output has yet to be added."""

    values: Tensor  # [tokens, streams, hidden_size]
    mixing: Tensor | None  # [tokens, 1 + streams, streams]: post, then B. None after the last norm
    late_pre: Tensor | None = None  # [tokens, streams]: the last block's, if the next reads by it
    edit: StreamEdit | None = None  # to be made once that output is added
    mean_out: Tensor | None = None  # [tokens, hidden_size]: to be given their mean after that


class HyperNorm:
    """Takes an `RMSNorm`'s place: it adds a block's output, and gives the next block its input."""

    def __init__(
        self, weights: WeightStore, name: str, norm: RMSNorm, config: HyperConfig, is_final: bool
    ) -> None:
        """The final one only sums the streams, as no block follows it."""
        streams = config.streams
        rows = streams if is_final else streams * (2 + streams)

        def tensor(part: str, *shape: int) -> Tensor:
            if is_final and config.pre_is_late:  # no block would use its own `pre`
                return torch.zeros(shape, dtype=torch.float32, device=weights.device)
            return weights.tensor(Shard.whole(f"{name}_{part}", *shape), dtype=torch.float32)

        self.weight = norm.weight
        self.eps = norm.eps
        self._config = config
        self._weights = HyperWeights(
            fn=tensor("fn", rows, streams * len(norm.weight)),
            base=tensor("base", rows),
            scale=tensor("scale", 1 if is_final else 3),
        )
        unmixed = torch.cat([torch.ones(1, streams), torch.eye(streams)])
        self._first_mixing = unmixed.to(weights.device)

    def new_residual(self, like: Tensor) -> Streams:
        """Zeros, so that each stream becomes a copy of the first output."""
        tokens, hidden_size = like.shape
        values = like.new_zeros(tokens, self._config.streams, hidden_size)
        residual = Streams(values, self._first_mixing.repeat(tokens, 1, 1))
        if self._config.pre_is_late:  # the first block reads the first stream
            residual.late_pre = self._first_mixing[1].repeat(tokens, 1)
        return residual

    def __call__(self, x: Tensor, residual: Streams, act_quant_group: int = 0) -> Activations:
        assert residual.mixing is not None
        weights = self._weights
        residual.values, sums = update_streams(x, residual.values, residual.mixing, weights.fn)
        if residual.edit:
            residual.edit(residual.values)
            residual.edit = None
            # The sums are stale. An update that adds and mixes nothing gives them anew.
            nothing = torch.zeros_like(x)
            unmixed = self._first_mixing.repeat(len(x), 1, 1)
            residual.values, sums = update_streams(nothing, residual.values, unmixed, weights.fn)
        if residual.mean_out is not None:
            residual.mean_out.copy_(residual.values.mean(1))
            residual.mean_out = None
        normed, residual.mixing = collapse_and_norm(
            residual.values, sums, weights, self._config, self.weight, self.eps, act_quant_group,
            residual.late_pre,
        )  # fmt: skip
        return normed

"""How one replica of a model is divided among ranks, and whether it can be."""

from collections.abc import Iterator
from typing import NamedTuple

from finback.config.files import StartupError
from finback.config.model import ModelConfig
from finback.config.partition import Partition

SUGGESTED_TP_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32)


class ParallelConfig(NamedTuple):
    """The ranks of one replica. Expert parallelism and DP attention each regroup the same ranks."""

    tp_size: int = 1  # ranks in all
    ep_size: int = 1  # sets of whole experts
    attn_dp_size: int = 1  # attention groups, each with requests of its own

    @property
    def attn_tp_size(self) -> int:
        """The ranks of an attention group, which split the heads and the vocabulary."""
        return self.tp_size // self.attn_dp_size

    @property
    def moe_tp_size(self) -> int:
        """The ranks that split the channels of each expert in one set."""
        return self.tp_size // self.ep_size

    def flags(self) -> str:
        flags = f"--tp {self.tp_size}"
        if self.ep_size > 1:
            flags += f" --ep-size {self.ep_size}"
        if self.attn_dp_size > 1:
            flags += f" --enable-dp-attention --dp-size {self.attn_dp_size}"
        return flags

    def check(self, config: ModelConfig) -> None:
        if cause := self.fault(config):
            others = "; ".join(parallel.flags() for parallel in suggested_parallel_configs(config))
            raise StartupError(f"{self.flags()} {cause}. These divide it: {others}")

    def fault(self, config: ModelConfig) -> str | None:
        """Why these ranks cannot run the model, as words that follow `flags`."""
        if self.tp_size % self.ep_size or self.tp_size % self.attn_dp_size:
            return "cannot work, as --ep-size and --dp-size must each divide --tp"
        if self.ep_size > 1 and not config.routings:
            return "asks to spread experts, and this model has none"
        for _, partition in self._partitions(config):
            if partition.size % partition.num_ranks:
                return f"does not divide the {partition.size} {partition.what}"
        return self._quantization_fault(config)

    def _partitions(self, config: ModelConfig) -> Iterator[tuple[str, Partition]]:
        """Those of the first layer of each kind, each with the name of its block."""
        names = config.tensor_names
        for layer, (index, *_) in config.distinct_layers.items():
            for partition in layer.attention.partitions(self.attn_tp_size):
                yield names.in_layer(index, names.attention), partition
            for partition in layer.mlp.partitions(self.tp_size, self.ep_size):
                yield names.in_layer(index, names.mlp), partition

    def _quantization_fault(self, config: ModelConfig) -> str | None:
        if not (quantization := config.quantization):
            return None
        for block, (what, size, num_ranks, projection, may_be_unequal) in self._partitions(config):
            if not projection or num_ranks == 1:
                continue
            group_size = quantization.block_of(f"{block}.{projection}")
            share = size // num_ranks
            if 0 < share < group_size or (share % group_size and not may_be_unequal):
                return f"cuts the {size} {what} inside a block of {group_size} quantised weights"
        return None


def suggested_parallel_configs(config: ModelConfig) -> Iterator[ParallelConfig]:
    """The simplest that works, for each number of ranks that has one."""
    for tp_size in SUGGESTED_TP_SIZES:
        for parallel in (ParallelConfig(tp_size), ParallelConfig(tp_size, ep_size=tp_size)):
            if not parallel.fault(config):
                yield parallel
                break

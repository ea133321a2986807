"""How one copy of a model is divided among ranks, and whether it can be."""

from collections.abc import Iterator
from typing import NamedTuple

from finback.config.files import StartupError
from finback.config.model import ModelConfig

TP_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # those that are suggested


class ParallelConfig(NamedTuple):
    tp: int = 1  # ranks in all
    ep: int = 1  # sets of whole experts; each set's channels are split among tp / ep ranks
    groups: int = 1  # of tp / groups ranks that attend to requests of their own

    def flags(self) -> str:
        ep = f" --ep-size {self.ep}" if self.ep > 1 else ""
        groups = f" --enable-dp-attention --dp-size {self.groups}" if self.groups > 1 else ""
        return f"--tp {self.tp}{ep}{groups}"

    def check(self, shape: ModelConfig) -> None:
        if cause := self.fault(shape):
            others = "; ".join(split.flags() for split in working_splits(shape))
            raise StartupError(f"{self.flags()} {cause}. These divide it: {others}")

    def fault(self, shape: ModelConfig) -> str | None:
        if self.tp % self.ep or self.tp % self.groups:
            return "cannot work, as --ep-size and --dp-size must each divide --tp"
        if self.ep > 1 and not shape.moe:
            return "asks to spread experts, and this model has none"
        ranks = self.tp // self.groups
        counts = {"attention heads": (shape.heads, ranks)}
        if ranks % shape.kv_heads:  # with more ranks than KV heads, the heads are copied
            counts["KV heads"] = (shape.kv_heads, ranks)
        if shape.moe:
            counts["experts"] = (shape.moe.routing.experts, self.ep)
        counts |= {name: (size, parts) for name, _, size, parts in self._channels(shape)}
        for name, (size, parts) in counts.items():
            if size % parts:
                return f"does not divide the {size} {name}"
        return self._cut_block(shape)

    def _channels(self, shape: ModelConfig) -> Iterator[tuple[str, str, int, int]]:
        """What is split, a module that has it, its size, and into how many parts."""
        ranks, moe = self.tp // self.groups, shape.moe
        value = shape.latent.value if shape.latent else shape.rotary
        yield "attention channels", "0.self_attn.o_proj", shape.heads * value, ranks
        if not moe or moe.first_layer:
            yield "MLP channels", "0.mlp.down_proj", shape.inner, self.tp
        if moe:
            mlp, shared = f"{moe.first_layer}.mlp", moe.inner * moe.routing.shared
            yield "expert channels", f"{mlp}.experts.0.down_proj", moe.inner, self.tp // self.ep
            yield "shared channels", f"{mlp}.shared_experts.down_proj", shared, self.tp

    def _cut_block(self, shape: ModelConfig) -> str | None:
        if not (form := shape.quantization):
            return None
        for name, module, size, parts in self._channels(shape):
            if parts > 1 and size // parts % form.group and form.covers(f"model.layers.{module}"):
                return f"cuts the {size} {name} inside a block of {form.group} quantised weights"
        return None


def working_splits(shape: ModelConfig) -> Iterator[ParallelConfig]:
    """The plainest split at each size that has one."""
    for tp in TP_SIZES:
        candidates = (ParallelConfig(tp), ParallelConfig(tp, ep=tp))
        if found := next((split for split in candidates if not split.fault(shape)), None):
            yield found

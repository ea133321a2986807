"""Where a family's checkpoints keep each block. A block names its own projections."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorNames:
    """The defaults are transformers' usual names."""

    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"
    final_norm: str = "model.norm"
    layers: str = "model.layers"
    unused_prefixes: tuple[str, ...] = ()  # of parts that are not served, such as a vision tower
    unused_endings: tuple[str, ...] = ()
    own_prefixes: tuple[tuple[int, str], ...] = ()  # by index, of layers that are not in `layers`
    # Within a layer:
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    mtp_final_norm: str = "shared_head.norm"
    mtp_marker: str = "enorm.weight"  # a tensor that only an MTP layer has
    # Within an MLP:
    experts: str = "experts"

    def in_layer(self, index: int, name: str) -> str:
        prefix = dict(self.own_prefixes).get(index, f"{self.layers}.{index}")
        return f"{prefix}.{name}"

    def layer_of(self, tensor: str) -> int | None:
        """The index of the layer that a tensor belongs to, if any."""
        for index, prefix in self.own_prefixes:
            if tensor.startswith(f"{prefix}."):
                return index
        found = re.match(rf"{re.escape(self.layers)}\.(\d+)\.", tensor)
        return int(found[1]) if found else None

    def expert_of(self, tensor: str) -> int | None:
        """The index of the routed expert that a tensor belongs to, if any."""
        found = re.search(rf"\.{re.escape(self.experts)}\.(\d+)\.", tensor)
        return int(found[1]) if found else None

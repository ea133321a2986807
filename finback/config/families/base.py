"""What a family's reader must give. `read_config` reads the settings that all families share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from finback.config.model import DSparkConfig, HyperConfig, LayerConfig
from finback.config.quantization import Quantization
from finback.config.rope import Rope
from finback.config.settings import Settings
from finback.config.tensor_names import TensorNames


def flatten_text_config(values: dict[str, Any]) -> dict[str, Any]:
    """A key that is given at both levels is the outer one, unless that is null."""
    outer = Settings(values)
    return values | outer.get("text_config", dict, {}) | outer.values


class Family(ABC):
    """Reads a config.json's layers, and refuses any setting that finback would compute wrongly."""

    architecture_suffix = "ForCausalLM"  # other heads on the same model give no tokens
    tensor_names = TensorNames()
    overflows_float16 = False
    trained_with_fp8_cache = False
    # What transformers assumes where config.json lacks a key. Biases and rope on part of a
    # head are refused unless their keys are here, as most families' code ignores or lacks them.
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @staticmethod
    def text_settings(values: dict[str, Any]) -> dict[str, Any]:
        """Those of config.json, or of overrides for it, with the text model's at the top level."""
        return values

    @abstractmethod
    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        """The first `count` layers. An MTP layer is the one after `num_hidden_layers`."""

    def has_mtp_layer(self) -> bool:
        return False

    def dspark(self, rope: Rope) -> DSparkConfig | None:
        return None

    def num_upper_layers(self) -> int:
        return 0

    def hyper_connections(self) -> HyperConfig | None:
        return None

    def quantization(self, declared: Quantization | None) -> Quantization | None:
        """What the checkpoint declares, with whatever its family says of it elsewhere."""
        return declared

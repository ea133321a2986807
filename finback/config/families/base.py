"""What a family's reader must give. `read_config` reads the settings that all families share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from finback.config.model import LayerConfig
from finback.config.rope import Rope
from finback.config.settings import Settings
from finback.config.tensor_names import TensorNames


class Family(ABC):
    """Reads a config.json's layers, and refuses any setting that finback would compute wrongly."""

    tensor_names = TensorNames()
    overflows_float16 = False
    # What transformers assumes where config.json lacks a key. Biases and rope on part of a
    # head are refused unless their keys are here, as most families' code ignores or lacks them.
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def layers(self, count: int, rope: Rope) -> list[LayerConfig]:
        """The first `count` layers. An MTP layer is the one after `num_hidden_layers`."""

    def has_mtp_layer(self) -> bool:
        return False

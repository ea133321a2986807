"""How an attention layer asks for its KV cache."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from finback.config.windows import PAGE, Window

# One layer's tensors by their specs' names, each [pages, heads, entries, width].
LayerCache = Mapping[str, Tensor]


class CacheSpec(NamedTuple):
    """One tensor that a layer keeps on this rank. As a rule it has an entry for each token."""

    name: str
    heads: int
    width: int
    dtype: torch.dtype
    replicated: bool = False  # whether all ranks of an attention group hold the same values
    window: Window = None  # only so many of a sequence's last tokens have their pages kept
    entries: int = PAGE  # in a page

    @property
    def page_bytes(self) -> int:
        return self.heads * self.entries * self.width * self.dtype.itemsize

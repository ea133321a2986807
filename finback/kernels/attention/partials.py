"""Where split-KV attention leaves a result for each piece of a context, for `merge` to read."""

from typing import NamedTuple

import torch
from torch import Tensor


class Partials(NamedTuple):
    values: Tensor  # [partials, heads, width]
    lse: Tensor  # [partials, heads]

    @staticmethod
    def empty(out: Tensor, count: int) -> "Partials":
        """Room for this many partial results of `out`'s rows."""
        values = out.new_empty(count, *out.shape[1:])
        return Partials(values, out.new_empty(values.shape[:2], dtype=torch.float32))


class KeptPartials:
    """One buffer for all layers and steps, made on first use.

    With fixed cuts it may exceed a gigabyte. If each layer freed it, the allocator would split the
    block for smaller tensors, and the next layer would need another.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._partials: Partials | None = None

    def for_rows_of(self, out: Tensor) -> Partials:
        if self._partials is None:
            self._partials = Partials.empty(out, self._count)
        return self._partials

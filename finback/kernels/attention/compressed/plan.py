"""A step's plan for compressed attention.

Kernels work out from each token's position which rows it sees and which group it completes, as
rejected drafts move positions on the device. So the host says only where the chunks lie, and how
the indexer's scores are divided.
"""

from dataclasses import dataclass, field

from torch import Tensor

from finback.arrays import Array, ragged_range
from finback.kernels.attention.index_plan import IndexPlanShape, IndexRound
from finback.kernels.attention.packing import Packing
from finback.kernels.attention.tiling import Sequences, Tiling


@dataclass(frozen=True)
class CompressedPlan:
    tiling: Tiling
    # For each token:
    chunk_places: Tensor  # how many of its chunk's tokens come before it
    chunk_rests: Tensor  # and how many do not. Padding has 0

    index_rounds: list[IndexRound]
    # What layers have left, in this pass, for later ones of their kind.
    latest: dict[str, Tensor] = field(default_factory=dict, init=False)


class CompressedPlanShape:
    """The room that a plan takes in the buffer, from `start` to `end`."""

    def __init__(self, tokens: int, tiling: Tiling, start: int) -> None:
        self.tiling = tiling
        self._packing = Packing({"chunk_places": (tokens,), "chunk_rests": (tokens,)}, start)
        self._cleared = slice(start, self._packing.end)
        sparsity = tiling.heads.sparsity
        self._index = IndexPlanShape(tokens, sparsity, self._packing.end) if sparsity else None
        self.end = (self._index or self._packing).end

    def write(
        self,
        buffer: Array,
        step: Sequences,
        sequence_offsets: Array,
        page_offsets: Array,
        positions: Array,
    ) -> None:
        buffer[self._cleared] = 0
        places = ragged_range(0, step.counts)
        rests = step.counts.repeat(step.counts) - places
        self._packing.write(buffer, {"chunk_places": places, "chunk_rests": rests})
        if self._index:
            self._index.write(buffer, page_offsets, positions)

    def view(
        self, buffer: Tensor, positions: Tensor, page_offsets: Tensor, pages: Tensor
    ) -> CompressedPlan:
        rounds = self._index.view(buffer, positions, page_offsets, pages) if self._index else []
        return CompressedPlan(self.tiling, **self._packing.view(buffer), index_rounds=rounds)

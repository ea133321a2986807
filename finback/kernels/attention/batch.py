"""One step's tokens as the kernels see them: int32 arrays in one buffer, written on the host.

Kernels read every count from this buffer, so a CUDA graph that was captured for a `BatchShape`
serves any step that fits it. Padding follows the step's tokens.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.kernels.attention.packing import Packing
from finback.kernels.attention.plan import AttentionPlan, PlanShape, page_counts
from finback.kernels.attention.tiling import Heads, Sequences, Tiling

NO_SLOT = -1


@dataclass(frozen=True)
class Batch:
    """A step on the device."""

    # For each token:
    tokens: Tensor
    positions: Tensor
    page_offsets: Tensor  # where its sequence's page table begins in `pages`
    slots: Tensor  # where its KV goes: page * PAGE + place in the page, or NO_SLOT for padding

    pages: Tensor  # the sequences' page tables, end to end
    plans: dict[Heads, AttentionPlan]  # one for each kind of attention in the model


@dataclass(frozen=True)
class BatchShape:
    """The sizes that a step is padded to, which fix where each array lies in the buffer."""

    tokens: int
    prefill_pages: int  # room for the contexts of long chunks; 0 leaves the prefill kernel out
    tilings: tuple[Tiling, ...]

    @cached_property
    def _token_arrays(self) -> Packing:
        names = ("tokens", "positions", "page_offsets", "slots")
        return Packing(dict.fromkeys(names, (self.tokens,)))

    @cached_property
    def _plans(self) -> list[PlanShape]:
        plans = []
        start = self._token_arrays.end
        for tiling in self.tilings:
            plans.append(PlanShape(self.tokens, self.prefill_pages, tiling, start))
            start = plans[-1].end
        return plans

    @property
    def pages_start(self) -> int:
        """The page tables come last, so that a copy can end where they do."""
        return self._plans[-1].end

    def holds(self, other: "BatchShape") -> bool:
        return self.tokens >= other.tokens and self.prefill_pages >= other.prefill_pages

    def write(self, buffer: Array, step: Sequences) -> None:
        sequence_offsets = starts_of(page_counts(step))
        page_offsets = np.repeat(sequence_offsets, step.counts)
        positions = ragged_range(step.starts, step.counts)
        slots = step.pages[page_offsets + positions // PAGE] * PAGE + positions % PAGE

        packing = self._token_arrays
        buffer[: packing.offsets["slots"]] = 0
        buffer[packing.offsets["slots"] : packing.end] = NO_SLOT
        packing.write(
            buffer,
            {
                "tokens": step.tokens,
                "positions": positions,
                "page_offsets": page_offsets,
                "slots": slots,
            },
        )
        for plan in self._plans:
            plan.write(buffer, step, sequence_offsets, page_offsets, positions)
        buffer[self.pages_start :][: len(step.pages)] = step.pages

    def view(self, buffer: Tensor) -> Batch:
        arrays = self._token_arrays.view(buffer)
        pages = buffer[self.pages_start :]
        plans = {
            plan.tiling.heads: plan.view(buffer, arrays["positions"], arrays["page_offsets"], pages)
            for plan in self._plans
        }
        return Batch(**arrays, pages=pages, plans=plans)

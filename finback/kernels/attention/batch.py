"""One step's tokens as the kernels see them: int32 arrays in one buffer, written on the host.

Kernels read every count from this buffer, so a CUDA graph that was captured for a `BatchShape`
serves any step that fits it. Padding follows the step's tokens.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from finback.arrays import Array, ragged_range, starts_of
from finback.config import PAGE
from finback.config.windows import Window, table_order
from finback.kernels.attention.compressed.plan import CompressedPlan, CompressedPlanShape
from finback.kernels.attention.packing import Arrays, Packing
from finback.kernels.attention.plan import AttentionPlan, PlanShape, page_counts
from finback.kernels.attention.sparse_plan import SparsePlanShape
from finback.kernels.attention.tiling import Heads, Sequences, Tiling

NO_SLOT = -1

AnyPlanShape = PlanShape | CompressedPlanShape


class TokenPages(NamedTuple):
    """Where each token lies in the page table of the layers that have one window."""

    page_offsets: Tensor  # where its sequence's page table begins in `Batch.pages`
    slots: Tensor  # where its KV goes: page * PAGE + place in the page, or NO_SLOT for padding


@dataclass(frozen=True)
class Batch:
    """A step on the device."""

    tokens: Tensor
    positions: Tensor
    by_window: dict[Window, TokenPages]
    pages: Tensor  # the sequences' page tables end to end, for each window in turn
    plans: dict[Heads, AttentionPlan]  # one for each kind of attention in the model
    compressed_plans: dict[Heads, CompressedPlan]  # in their place, for compressed attention
    # For sparse attention, the latest indexer's choice in this pass, which later layers may reuse.
    selected: dict[Heads, Tensor] = field(default_factory=dict)

    @property
    def slots(self) -> Tensor:
        """Of the widest window. Any window's tell the tokens from the padding."""
        return next(iter(self.by_window.values())).slots


@dataclass(frozen=True)
class BatchShape:
    """The sizes that a step is padded to, which fix where each array lies in the buffer."""

    tokens: int
    prefill_pages: int  # room for the contexts of long chunks; 0 leaves the prefill kernel out
    tilings: tuple[Tiling, ...]

    @cached_property
    def _windows(self) -> tuple[Window, ...]:
        return table_order(window for tiling in self.tilings for window in tiling.heads.windows)

    @cached_property
    def _token_arrays(self) -> Packing:
        names = ["tokens", "positions"]
        names += [f"{name} {window}" for name in TokenPages._fields for window in self._windows]
        return Packing(dict.fromkeys(names, (self.tokens,)))

    @cached_property
    def _plans(self) -> list[AnyPlanShape]:
        plans: list[AnyPlanShape] = []
        start = self._token_arrays.end
        for tiling in self.tilings:
            if tiling.heads.compress_ratio is None:
                kind = SparsePlanShape if tiling.heads.sparsity else PlanShape
                plans.append(kind(self.tokens, self.prefill_pages, tiling, start))
            else:
                plans.append(CompressedPlanShape(self.tokens, tiling, start))
            start = plans[-1].end
        return plans

    @property
    def pages_start(self) -> int:
        """The page tables come last, so that a copy can end where they do."""
        return self._plans[-1].end

    def holds(self, other: "BatchShape") -> bool:
        return self.tokens >= other.tokens and self.prefill_pages >= other.prefill_pages

    def write(self, buffer: Array, step: Sequences) -> None:
        packing = self._token_arrays
        first_slot = packing.offsets[f"slots {self._windows[0]}"]
        buffer[:first_slot] = 0
        buffer[first_slot : packing.end] = NO_SLOT
        positions = ragged_range(step.starts, step.counts)
        packing.write(buffer, {"tokens": step.tokens, "positions": positions})

        sequence_offsets = starts_of(page_counts(step))
        for window in self._windows:
            page_offsets = sequence_offsets.repeat(step.counts)
            slots = step.pages[page_offsets + positions // PAGE] * PAGE + positions % PAGE
            arrays: Arrays = {f"page_offsets {window}": page_offsets, f"slots {window}": slots}
            packing.write(buffer, arrays)
            for plan in self._plans:
                if plan.tiling.heads.windows[0] == window:
                    plan.write(buffer, step, sequence_offsets, page_offsets, positions)
            sequence_offsets = sequence_offsets + len(step.pages) // len(self._windows)
        buffer[self.pages_start :][: len(step.pages)] = step.pages

    def view(self, buffer: Tensor) -> Batch:
        arrays = self._token_arrays.view(buffer)
        positions = arrays["positions"]
        by_window = {
            window: TokenPages(arrays[f"page_offsets {window}"], arrays[f"slots {window}"])
            for window in self._windows
        }
        pages = buffer[self.pages_start :]
        plans = {}
        compressed_plans = {}
        for plan in self._plans:
            heads = plan.tiling.heads
            page_offsets = by_window[heads.windows[0]].page_offsets
            if isinstance(plan, CompressedPlanShape):
                compressed_plans[heads] = plan.view(buffer, positions, page_offsets, pages)
            else:
                plans[heads] = plan.view(buffer, positions, page_offsets, pages)
        return Batch(arrays["tokens"], positions, by_window, pages, plans, compressed_plans)

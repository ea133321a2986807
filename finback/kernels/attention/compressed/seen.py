"""Which rows a query sees, and which of them one program takes. Both attention kernels use it.

A query's rows are numbered in one sequence: the window's, then the compressed ones. Its programs
take equal shares of them, in whole blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Tables(NamedTuple):
    """What says where a step's rows are. The first two are those of `Rows`."""

    selected: Tensor | None
    window_ends: Tensor | None
    positions: Tensor
    slots: Tensor
    window_offsets: Tensor
    full_offsets: Tensor
    pages: Tensor


class Share(NamedTuple):
    """A program's part of the rows, from `start` to `end`."""

    start: tl.tensor
    end: tl.tensor
    window_table: tl.tensor
    window_start: tl.tensor  # the position of row 0
    in_window: tl.tensor  # how many of the rows are the window's
    table: tl.tensor  # of the compressed rows: their page table, or their slots


@triton.jit
def share_of(tables: tl.tensor, token: tl.tensor, WINDOW: tl.constexpr, RATIO: tl.constexpr,
             TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> Share:  # fmt: skip
    """The grid's second axis counts a query's programs. This reads only the step's plan."""
    if tables.window_ends is None:
        is_live = tl.load(tables.slots + token) >= 0
        length = tl.where(is_live, tl.load(tables.positions + token) + 1, 0)
        num_rows = length // RATIO if RATIO else 0
    else:
        length = tl.load(tables.window_ends + token)
        num_rows = tl.where(length > 0, TOP_K, 0)
    if tables.selected is None:
        table = tables.pages + tl.load(tables.full_offsets + token)
    else:
        table = tables.selected + token * TOP_K
        num_rows = tl.minimum(num_rows, TOP_K)
    in_window = tl.minimum(length, WINDOW)
    size = tl.cdiv(in_window + num_rows, tl.num_programs(1) * BLOCK) * BLOCK
    start = tl.program_id(1) * size
    end = tl.minimum(start + size, in_window + num_rows)
    window_table = tables.pages + tl.load(tables.window_offsets + token)
    return Share(start, end, window_table, length - in_window, in_window, table)


@triton.jit
def entry_for(table: tl.tensor, row: tl.tensor, RATIO: tl.constexpr, PAGE: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """Where `table` locates a row of RATIO tokens. With a RATIO of 0 it is a list of slots."""
    return table + (row * RATIO // PAGE if RATIO else row)


@triton.jit
def slot_from(entry: tl.tensor, row: tl.tensor, RATIO: tl.constexpr, PAGE: tl.constexpr
              ) -> tl.tensor:  # fmt: skip
    """`entry` is what `entry_for` points to."""
    if RATIO:
        return (entry * PAGE + row * RATIO % PAGE) // RATIO
    else:
        # A benchmark's rank has no peers, and finds -1 in the choices that they would make.
        return tl.maximum(entry, 0)

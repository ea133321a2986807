"""Layers with the same sliding window share a page table. None stands for full attention."""

import math
from collections.abc import Iterable

Window = int | None


def table_order(windows: Iterable[Window]) -> tuple[Window, ...]:
    """One for each page table. The widest comes first, so the first table has the most tokens."""
    return tuple(sorted(set(windows), key=lambda window: -(window or math.inf)))

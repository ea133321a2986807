"""Layers with the same sliding window share a page table. None stands for full attention."""

import math
from collections.abc import Iterable

PAGE = 64  # tokens in a page of the KV cache
# In a page of compressed context, which then takes about as much room as a window's page.
WIDE_PAGE = 512

Window = int | None


def table_order(windows: Iterable[Window]) -> tuple[Window, ...]:
    """One for each page table. The widest comes first, so the first table has the most tokens."""
    return tuple(sorted(set(windows), key=lambda window: -(window or math.inf)))

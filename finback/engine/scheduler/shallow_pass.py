"""Splitting a step in two: first a shallow pass of the tokens before their prompts' tails.

So decodes do not keep a long prompt from skipping the upper layers, nor wait for extra steps.
Any token may run all layers instead, which only costs time.
"""

import numpy as np

from finback.arrays import ragged_range
from finback.engine.limits import Limits
from finback.engine.scheduler.forward_step import ForwardPlan
from finback.engine.scheduler.kv_manager import KVManager
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import ForwardStep

# Of a step's budget. The pass reads the lower layers' weights again, and has no graph.
MIN_SHALLOW_SHARE = 0.25


def choose_shallow_tokens(
    table: RequestTable, kv: KVManager, limits: Limits, chunks: dict[int, int]
) -> dict[int, int]:
    """By row, how many of a chunk's first tokens. `chunks` is in the order of their planning."""
    shallow = {}
    rests: list[tuple[int, range]] = []  # by row, the positions that are left for the second pass
    for row, count in chunks.items():
        end = int(table.num_computed[row])
        start = end - count
        split = min(int(kv.tail_starts[row]), end)
        # A prefix hit may be on pages that this very step fills.
        if start < split and not any(kv.shares_pages(row, *rest) for rest in rests):
            shallow[row] = split - start
            start = split
        if start < end:
            rests.append((row, range(start, end)))
    return shallow if sum(shallow.values()) >= MIN_SHALLOW_SHARE * limits.chunk_tokens else {}


def add_shallow_pass(
    plan: ForwardPlan,
    table: RequestTable,
    kv: KVManager,
    chunks: dict[int, int],
    shallow: dict[int, int],
) -> None:
    """`plan` has what `shallow` leaves of the `chunks`."""
    rows = np.array(sorted(shallow, key=shallow.__getitem__))
    counts = np.array([shallow[row] for row in rows])
    starts = table.num_computed[rows] - [chunks[row] for row in rows]
    token_rows = rows.repeat(counts)
    positions = ragged_range(starts, counts)
    pages, _ = kv.step_pages(rows, starts + counts)
    plan.step.shallow = ForwardStep(starts, counts, pages, table.tokens[token_rows, positions])
    plan.step.after_copy = max(plan.step.after_copy, kv.last_copy_for(rows))
    plan.prefill_tokens += int(np.count_nonzero(positions < table.prompt_length[token_rows]))

"""Writing out the `ForwardStep` for the rows and token counts that the scheduler chose."""

from dataclasses import dataclass

import numpy as np

from finback.arrays import Array, ragged_range
from finback.engine.limits import Limits
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import ForwardStep


@dataclass
class Plan:
    """A step, and what the scheduler needs to write its draw. Arrays go by the step's sequences."""

    step: ForwardStep
    rows: Array
    samples: Array  # none for a prompt that goes on, else one more than its drafts
    generations: Array  # of all rows: one that was vacated since has no part in the results
    passes: int  # drafts that a draft layer is to make for each sequence
    sequences: int  # that those passes are padded to
    prefill_tokens: int  # of the step's tokens, those that belong to a prompt

    def current(self, table: RequestTable) -> Array:
        return self.generations == table.generation


def write_plan(
    table: RequestTable, limits: Limits, rows: Array, counts: Array, depths: Array, passes: int
) -> Plan:
    """`table.computed` already includes the `counts`, and `table.length` not yet the samples."""
    # Short chunks first, as the kernels need; then neighbours that may share their first pages.
    order = np.lexsort((table.pages[rows, 0], counts))
    rows, counts, depths = rows[order], counts[order], depths[order]
    ends = table.computed[rows]
    token_rows, positions = rows.repeat(counts), ragged_range(ends - counts, counts)
    known, length = table.known[token_rows], table.length[token_rows]
    tokens, place = table.tokens[token_rows, positions], positions - (length - 1)
    drafts = np.flatnonzero(place > 0)
    tokens[drafts] = table.drafts[token_rows[drafts], place[drafts] - 1]
    tokens = np.where((length > known) & (place >= 0), limits.code(token_rows, place), tokens)
    step = ForwardStep(ends - counts, counts, table.pages_through(rows, ends), tokens)
    if limits.draft_layer:
        step.following = table.tokens[token_rows, positions + 1] * (positions + 1 < known)
    samples = (ends >= table.length[rows]) * (depths + 1)
    return Plan(
        step=step,
        rows=rows,
        samples=samples,
        generations=table.generation.copy(),
        passes=passes,
        sequences=int(np.count_nonzero(samples)),
        prefill_tokens=int(np.count_nonzero(positions < table.prompt_length[token_rows])),
    )

"""Building the `ForwardStep` for the rows and token counts that the scheduler chose."""

from dataclasses import dataclass

import numpy as np

from finback.arrays import Array, ragged_range
from finback.engine.limits import Limits
from finback.engine.scheduler.kv_manager import KVManager
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import ForwardStep

MIN_UNREAD_TOKENS = 512  # with fewer, an MLP's time is that of reading its weights anyway


@dataclass
class ForwardPlan:
    """A `ForwardStep`, and what the scheduler keeps of it to plan its `SampleStep`."""

    step: ForwardStep
    # For each of the step's sequences:
    rows: Array
    num_samples: Array  # 0 for a chunk that does not end its prompt, else one more than its drafts
    page_offsets: Array  # where its page table begins in `step.pages`

    row_versions: Array  # of all rows, when the step was planned
    num_next_drafts: int  # to make for each sequence, once it is sampled
    draft_batch_size: int  # sequences that a drafter's own passes are padded to
    prefill_tokens: int  # of the step's tokens, those that belong to a prompt

    def live_rows(self, table: RequestTable) -> Array:
        """A mask over all rows. One that was vacated since has no part in the step's results."""
        return self.row_versions == table.row_version


def _input_tokens(
    table: RequestTable, limits: Limits, rows: Array, positions: Array, num_confirmed: Array
) -> Array:
    """The token id or placeholder at each position. All the arrays go by token."""
    num_planned = table.num_planned[rows]
    tokens = table.tokens[rows, positions]
    # As in `FutureTokens`, a row's newest token is at column 0, and its drafts follow.
    columns = positions - (num_planned - 1)
    if limits.drafts:
        drafts = np.flatnonzero(columns > 0)
        tokens[drafts] = table.drafts[rows[drafts], columns[drafts] - 1]
    # While a row's previous step is in flight, only the device has that token and those drafts.
    on_device = (num_planned > num_confirmed) & (columns >= 0)
    return np.where(on_device, limits.placeholder(rows, columns), tokens)


def _read_tokens(
    table: RequestTable, rows: Array, counts: Array, num_samples: Array
) -> Array | None:
    """The tokens that will be sampled from, if that leaves many whose outputs nothing reads."""
    if counts.sum() - num_samples.sum() < MIN_UNREAD_TOKENS:
        return None
    scored = (table.requests[row] for row in rows[table.wants_logprobs[rows]].tolist())
    if any(request.next_prompt_logprob < request.prompt_length for request in scored):
        return None
    return ragged_range(counts.cumsum() - num_samples, num_samples)


def build_forward_plan(
    table: RequestTable,
    kv: KVManager,
    limits: Limits,
    rows: Array,
    counts: Array,
    num_drafts: Array,
    num_next_drafts: int,
) -> ForwardPlan:
    """Each row runs `counts` tokens, of which the last `num_drafts` are drafts.

    `table.num_computed` already includes the counts, and `table.num_planned` not yet the samples.
    """
    # What the decode kernel takes comes first; then neighbours that may share their first pages.
    keys = [kv.first_pages(rows), counts]
    if limits.invariant:
        is_in_prompt = table.num_computed[rows] <= table.prompt_length[rows]
        keys.append(is_in_prompt)
    order = np.lexsort(keys)
    rows = rows[order]
    counts = counts[order]
    num_drafts = num_drafts[order]
    ends = table.num_computed[rows]
    starts = ends - counts
    pages, page_offsets = kv.step_pages(rows, ends)

    token_rows = rows.repeat(counts)
    positions = ragged_range(starts, counts)
    num_confirmed = table.num_confirmed[token_rows]
    tokens = _input_tokens(table, limits, token_rows, positions, num_confirmed)
    step = ForwardStep(starts, counts, pages, tokens, after_copy=kv.last_copy_for(rows))
    if limits.invariant:
        step.num_decoding = int(np.count_nonzero(ends > table.prompt_length[rows]))
    if limits.draft_layer:
        after = positions + 1
        step.next_tokens = np.where(after < num_confirmed, table.tokens[token_rows, after], 0)

    num_samples = np.where(ends >= table.num_planned[rows], num_drafts + 1, 0)
    step.read_tokens = _read_tokens(table, rows, counts, num_samples)
    return ForwardPlan(
        step=step,
        rows=rows,
        num_samples=num_samples,
        page_offsets=page_offsets,
        row_versions=table.row_version.copy(),
        num_next_drafts=num_next_drafts,
        draft_batch_size=int(np.count_nonzero(num_samples)),
        prefill_tokens=int(np.count_nonzero(positions < table.prompt_length[token_rows])),
    )

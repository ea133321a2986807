"""What a draw tells the device for penalties: a sequence's tokens once, then only the new ones.

The device keeps them in a table, which `kernels.penalties` describes. `Rows.entered` is how many of
a row's tokens earlier draws have sent, and is 0 after an admission.
"""

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import Histories, Penalties


def write_histories(table: RequestTable, rows: Array) -> Histories | None:
    rows = rows[table.has_penalty[rows] & (table.entered[rows] == 0)]
    if not len(rows):
        return None
    prompt_lengths = table.prompt_length[rows]
    prompts = [table.tokens[row, : table.prompt_length[row]] for row in rows]
    output_lengths = table.known[rows] - prompt_lengths
    output_rows = rows.repeat(output_lengths)
    output_tokens = table.tokens[output_rows, ragged_range(prompt_lengths, output_lengths)]
    pairs, counts = np.unique(output_rows * table.vocab + output_tokens, return_counts=True)
    return Histories(
        rows=rows,
        prompt_lengths=prompt_lengths,
        prompts=np.concatenate(prompts),
        output_rows=pairs // table.vocab,
        output_tokens=pairs % table.vocab,
        output_counts=counts,
    )


def write_penalties(table: RequestTable, rows: Array, samples: Array) -> Penalties | None:
    """Each row has `samples`: after its known tokens, then after each of its drafts."""
    (penalised,) = table.has_penalty[rows].nonzero()
    if not len(penalised):
        return None
    rows = rows[penalised]
    known = table.known[rows, None]
    entered = table.entered[rows, None]
    # A row's first draw sends its history. Each draw since has confirmed at most `width` tokens.
    width = table.drafts.shape[1] + 1
    positions = np.where(entered > 0, entered, known) + np.arange(width)
    tokens = table.tokens[rows[:, None], np.minimum(positions, known - 1)]
    drafts = np.full_like(tokens, -1)
    drafts[:, :-1] = table.drafts[rows]
    repetition, presence, frequency = table.penalties[rows].T
    return Penalties(
        rows=rows,
        first_samples=starts_of(samples)[penalised],
        sample_counts=samples[penalised],
        repetition=repetition,
        presence=presence,
        frequency=frequency,
        confirmed=np.where(positions < known, tokens, -1),
        drafts=drafts,
    )

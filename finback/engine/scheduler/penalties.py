"""What a sample step tells the device for penalties: a sequence's tokens once, then the new ones.

The device keeps them in a table, which `kernels.sampling.penalties` describes.
`RequestTable.num_seen` is how many of a row's tokens it has been sent, and is 0 after an admission.
"""

import numpy as np

from finback.arrays import Array, ragged_range, starts_of
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import Histories, Penalties


def build_histories(table: RequestTable, rows: Array) -> Histories | None:
    """All the tokens of the penalised rows that are sampled for the first time."""
    rows = rows[table.has_penalty[rows] & (table.num_seen[rows] == 0)]
    if not len(rows):
        return None
    prompt_lengths = table.prompt_length[rows]
    prompts = [table.tokens[row, : table.prompt_length[row]] for row in rows]
    output_lengths = table.num_confirmed[rows] - prompt_lengths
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


def build_penalties(table: RequestTable, rows: Array, num_samples: Array) -> Penalties | None:
    """The penalised rows' coefficients, their drafts, and the tokens that they gained last."""
    (penalised,) = table.has_penalty[rows].nonzero()
    if not len(penalised):
        return None
    rows = rows[penalised]
    num_confirmed = table.num_confirmed[rows, None]
    num_seen = table.num_seen[rows, None]
    # A row's first step sends its history. Each step since has confirmed at most `width` tokens.
    width = table.max_drafts + 1
    positions = np.where(num_seen > 0, num_seen, num_confirmed) + np.arange(width)
    tokens = table.tokens[rows[:, None], np.minimum(positions, num_confirmed - 1)]
    drafts = np.full_like(tokens, -1)
    drafts[:, :-1] = table.drafts[rows]
    repetition, presence, frequency = table.penalties[rows].T
    return Penalties(
        rows=rows,
        first_samples=starts_of(num_samples)[penalised],
        sample_counts=num_samples[penalised],
        repetition=repetition,
        presence=presence,
        frequency=frequency,
        confirmed=np.where(positions < num_confirmed, tokens, -1),
        drafts=drafts,
    )

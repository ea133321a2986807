"""How many drafts each sequence brings to a step: those that gain more than they cost."""

from collections.abc import Callable

import numpy as np

from finback.arrays import Array
from finback.engine.scheduler.table import RequestTable

StepSeconds = Callable[[Array], Array]  # by a step's tokens; only its proportions matter
MEMORY = 0.9  # of a sequence's record, from one step to the next
LEAST_CHANCE = 0.15  # below this, a draft does not pay for work that the costs leave out


def choose_depths(table: RequestTable, rows: Array, most: int, seconds: StepSeconds) -> Array:
    """The likeliest drafts, up to `most` in all, that give the most tokens a second."""
    rates = table.hits[rows] / table.tries[rows]
    chances = rates[:, None] ** np.arange(1, table.drafts.shape[1] + 1)
    worthy = np.flatnonzero(chances >= LEAST_CHANCE)
    best = worthy[np.argsort(-chances.flat[worthy], kind="stable")[:most]]
    if len(best):
        tokens = len(rows) + np.append(0, chances.flat[best].cumsum())
        best = best[: np.argmax(tokens / seconds(len(rows) + np.arange(len(tokens))))]
    return np.bincount(best // chances.shape[1], minlength=len(rows))


def record(
    table: RequestTable, rows: Array, depths: Array, accepted: Array, first_tokens: Array
) -> None:
    """A draft that was not verified is judged all the same, so depth can rise again for free."""
    hits = np.where(depths > 0, accepted, table.drafts[rows, 0] == first_tokens)
    tries = np.where(depths > 0, np.minimum(accepted + 1, depths), 1)
    table.hits[rows] = MEMORY * table.hits[rows] + hits
    table.tries[rows] = MEMORY * table.tries[rows] + tries

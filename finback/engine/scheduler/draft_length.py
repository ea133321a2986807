"""How many drafts each sequence brings to a step: those that gain more than they cost."""

from collections.abc import Callable

import numpy as np

from finback.arrays import Array
from finback.engine.scheduler.table import RequestTable

StepSeconds = Callable[[Array], Array]  # by a step's tokens; only its proportions matter
ACCEPTANCE_DECAY = 0.9  # of a sequence's hits and trials, from one step to the next
MIN_ACCEPTANCE = 0.15  # below this chance, a draft does not pay for work that the costs leave out


def choose_num_drafts(
    table: RequestTable, rows: Array, budget: int, step_seconds: StepSeconds
) -> Array:
    """The likeliest drafts, up to `budget` in all, that give the most tokens a second."""
    rates = table.draft_hits[rows] / table.draft_trials[rows]
    # A draft is accepted only if all before it are, so the k-th has a chance of rate ** k.
    chances = (rates[:, None] ** np.arange(1, table.max_drafts + 1)).ravel()
    candidates = np.flatnonzero(chances >= MIN_ACCEPTANCE)
    chosen = candidates[np.argsort(-chances[candidates], kind="stable")[:budget]]
    if len(chosen):
        # For a step with none of them, with the likeliest, with the two likeliest, and so on:
        expected_output = len(rows) + np.append(0, chances[chosen].cumsum())
        seconds = step_seconds(len(rows) + np.arange(len(expected_output)))
        chosen = chosen[: np.argmax(expected_output / seconds)]
    return np.bincount(chosen // table.max_drafts, minlength=len(rows))


def record_acceptance(
    table: RequestTable, rows: Array, num_drafts: Array, num_accepted: Array, first_tokens: Array
) -> None:
    """Update each row's acceptance rate. Drafts after a rejected one were not put to the test.

    A row that verified no draft is judged by whether its first would have matched the sampled
    token, so its rate can rise again for free.
    """
    verified = num_drafts > 0
    would_match = (table.drafts[rows, 0] == first_tokens).astype(int)
    hits = np.where(verified, num_accepted, would_match)
    trials = np.where(verified, np.minimum(num_accepted + 1, num_drafts), 1)
    table.draft_hits[rows] = ACCEPTANCE_DECAY * table.draft_hits[rows] + hits
    table.draft_trials[rows] = ACCEPTANCE_DECAY * table.draft_trials[rows] + trials

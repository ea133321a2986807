"""`Sampling.allowed_tokens` as masks, and the samples for which no token is left."""

import numpy as np

from finback.arrays import NOTHING, Array
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import Masks


def restrict_to_allowed(
    table: RequestTable, sample_rows: Array, grammar_masks: Masks | None
) -> tuple[Masks | None, Array]:
    """The grammars' masks and the allowed tokens together, and the samples whose mask is empty."""
    (samples,) = table.has_allowed[sample_rows].nonzero()
    if not len(samples):
        return grammar_masks, NOTHING
    allowed = np.stack([table.allowed[row] for row in sample_rows[samples].tolist()])
    if grammar_masks is None:
        return Masks(samples, allowed), NOTHING
    has_both = np.isin(grammar_masks.samples, samples)
    indices = samples.searchsorted(grammar_masks.samples[has_both])
    allowed[indices] &= grammar_masks.allowed[has_both]
    masks = Masks(
        samples=np.concatenate([samples, grammar_masks.samples[~has_both]]),
        allowed=np.concatenate([allowed, grammar_masks.allowed[~has_both]]),
    )
    return masks, samples[~allowed.any(axis=1)]

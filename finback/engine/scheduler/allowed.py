"""`Sampling.allowed_tokens` as masks, and the samples for which no token is left."""

import numpy as np

from finback.arrays import NOTHING, Array
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import Masks


def restrict(
    table: RequestTable, sample_rows: Array, grammars: Masks | None
) -> tuple[Masks | None, Array]:
    """The grammars' masks and the allowed tokens together, and the samples whose mask is empty."""
    (samples,) = table.has_allowed[sample_rows].nonzero()
    if not len(samples):
        return grammars, NOTHING
    allowed = np.stack([table.allowed[row] for row in sample_rows[samples].tolist()])
    if grammars is None:
        return Masks(samples, allowed), NOTHING
    both = np.isin(grammars.samples, samples)
    allowed[samples.searchsorted(grammars.samples[both])] &= grammars.allowed[both]
    masks = Masks(
        samples=np.concatenate([samples, grammars.samples[~both]]),
        allowed=np.concatenate([allowed, grammars.allowed[~both]]),
    )
    return masks, samples[~allowed.any(axis=1)]

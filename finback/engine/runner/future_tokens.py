"""The tokens that a step leaves on the device, which the host plans the next step without.

Each row has its newest sample in column 0, and then its drafts. The host writes a placeholder for
each (see `Limits.placeholder`), and the device looks it up.

The host also gives them positions as if all of the step's drafts will be accepted. So each has a
rollback: the number of drafts that were rejected, by which its position must go back.
"""

import torch
from torch import Tensor

from finback.engine.limits import Limits
from finback.kernels.attention.batch import Batch
from finback.kernels.sampling.drafts import roll_back


class FutureTokens:
    """Two tables, indexed by token id or placeholder. An id gives itself, and no rollback."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self.padding_row = limits.running
        self._speculates = limits.drafts > 0
        columns = limits.drafts + 1
        size = limits.vocab + (limits.running + 1) * columns
        self._all_tokens = torch.arange(size, dtype=torch.int32, device=device)
        self._all_rollbacks = torch.zeros_like(self._all_tokens)
        # The placeholders' entries, as [rows, columns].
        self.tokens = self._all_tokens[limits.vocab :].zero_().view(-1, columns)
        self.rollbacks = self._all_rollbacks[limits.vocab :].view(-1, columns)

    def resolve(self, batch: Batch) -> Tensor:
        """The batch's token ids. Its positions and slots are corrected in place."""
        if self._speculates:
            windows = tuple(batch.by_window.values())
            roll_back(batch.tokens, self._all_rollbacks, batch.positions, batch.pages, windows)
        return self._all_tokens.index_select(0, batch.tokens)

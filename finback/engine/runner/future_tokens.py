"""What a draw leaves on the device for the next step, which the host plans without knowing it.

A row has its last sample, then its drafts, and `Limits.code` names each. The host places them as
if every earlier draft was accepted, so each also has the distance by which it must move back.
"""

import torch
from torch import Tensor

from finback.config import PAGE
from finback.engine.limits import Limits
from finback.kernels.attention.batch import Batch


class FutureTokens:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        self.spare_row, width = limits.running, limits.drafts + 1  # padding writes to that row
        size = limits.vocab + (limits.running + 1) * width
        # By code. Ids stand for themselves, and do not move.
        self.by_code = torch.arange(size, dtype=torch.int32, device=device)
        self._moves = torch.zeros_like(self.by_code)
        self.tokens = self.by_code[limits.vocab :].zero_().view(-1, width)
        self.moves = self._moves[limits.vocab :].view(-1, width)

    def resolve(self, batch: Batch) -> Tensor:
        """The batch's token ids. Its positions and slots are corrected in place."""
        if self.tokens.shape[1] > 1:
            positions = batch.positions.sub_(self._moves.index_select(0, batch.tokens))
            pages = batch.pages.index_select(0, batch.bases + positions // PAGE)
            torch.where(
                batch.slots < 0, batch.slots, pages * PAGE + positions % PAGE, out=batch.slots
            )
        return self.by_code.index_select(0, batch.tokens)

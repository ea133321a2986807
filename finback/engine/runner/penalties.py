"""The device's side of penalties: which tokens each row has seen, and how often."""

import numpy as np
import torch
from torch import Tensor

from finback.engine.limits import Limits
from finback.engine.runner.transfer import StaticInputs, upload
from finback.engine.step import Histories, Penalties
from finback.kernels.sampling.penalties import MAX_SEEN, PenaltyInputs, apply_penalties


class Penalizer:
    """Holds that table, and a step's `Penalties` where graphs can read them."""

    def __init__(self, limits: Limits, max_samples: int, device: torch.device) -> None:
        self._device = device
        self._columns = limits.drafts + 1
        # A row is cleared when its history comes, so on a CPU an unused one takes no memory.
        self._seen = torch.empty(limits.running, limits.vocab, dtype=torch.int16, device=device)
        self._inputs = StaticInputs(PenaltyInputs, self._padding, max_samples, device)

    def _padding(self, size: int) -> Penalties:
        return Penalties(
            rows=np.zeros(size, np.int32),
            first_samples=np.zeros(size, np.int32),
            sample_counts=np.zeros(size, np.int32),
            repetition=np.zeros(size, np.float32),
            presence=np.zeros(size, np.float32),
            frequency=np.zeros(size, np.float32),
            confirmed=np.zeros((size, self._columns), np.int32),
            drafts=np.zeros((size, self._columns), np.int32),
        )

    def restart_rows(self, histories: Histories) -> None:
        rows, lengths, prompts, output_rows, outputs, counts = upload(self._device, *histories)
        self._seen.index_fill_(0, rows.long(), 0)
        # Torch waits for the device if it must find the size, or is given a Python number to put.
        prompt_rows = rows.repeat_interleave(lengths, output_size=len(prompts))
        self._seen[prompt_rows, prompts] = self._seen.new_ones(1)
        self._seen[output_rows, outputs] = (counts + 1).clamp(max=MAX_SEEN).to(torch.int16)

    def load(self, penalties: Penalties, size: int) -> None:
        """For a step that is padded to `size` samples."""
        self._inputs.load(size, penalties)

    def apply(self, logits: Tensor) -> None:
        """Once for each `load`, as it also enters the confirmed tokens."""
        apply_penalties(logits, self._seen, self._inputs.views(len(logits)))

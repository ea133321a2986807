"""The bounds on a step, which the scheduler keeps and the runner is sized for."""

from dataclasses import dataclass

from finback.arrays import Array
from finback.config import PAGE

MOST_DRAFTS = 512  # in one step


@dataclass(frozen=True)
class Limits:
    vocab: int
    max_length: int  # of a prompt and its output: no more than the pool holds
    running: int
    chunk_tokens: int  # a step's budget; decodes that exceed it get further ones
    drafts: int = 0  # for one sequence
    draft_layer: bool = False

    @property
    def step_tokens(self) -> int:
        return -(-self.running // self.chunk_tokens) * self.chunk_tokens

    @property
    def samples(self) -> int:
        return min(self.running + min(self.running * self.drafts, MOST_DRAFTS), self.step_tokens)

    @property
    def spare_slots(self) -> int:
        """Past a sequence's end: for its drafts, and for the draft layer's run beyond those."""
        return self.drafts * (1 + self.draft_layer)

    @property
    def sequence_pages(self) -> int:
        return -(-(self.max_length + self.spare_slots) // PAGE)

    @property
    def chunk_pages(self) -> int:
        """Pages that a step's chunks may attend to: it bounds their time and scratch memory."""
        return max(self.sequence_pages, 4096)

    def code(self, rows: Array, places: Array | int) -> Array:
        """Stands for a row's last sample, at place 0, or for one of its drafts."""
        return self.vocab + rows * (self.drafts + 1) + places

"""Which running rows decode in a step, and what each of the others has to compute next."""

from finback.arrays import Array, cdiv
from finback.config import PAGE
from finback.engine.limits import REPLAY_TOKENS, Limits
from finback.engine.scheduler.budget import Prefill
from finback.engine.scheduler.table import RequestTable


class Chunking:
    """A row with one token left decodes, and any other may run all that it has left."""

    def __init__(self, table: RequestTable, limits: Limits) -> None:
        self._table = table
        self._limits = limits

    def split(self, rows: Array) -> tuple[Array, Array]:
        """The rows that decode, and those that run chunks."""
        is_decode = self._is_decode(rows)
        return rows[is_decode], rows[~is_decode]

    def next_prefill(self, row: int) -> Prefill:
        start = int(self._table.num_computed[row])
        return Prefill(start, int(self._table.num_planned[row]) - start)

    def _is_decode(self, rows: Array) -> Array:
        return self._table.num_planned[rows] - self._table.num_computed[rows] == 1


class InvariantChunking(Chunking):
    """For batch invariance: the prefill kernel takes all prompt tokens, and decode all output.

    The two round differently. So after a retraction, a row first runs its prompt to the end, and
    then replays its output through the decode kernel.
    """

    def split(self, rows: Array) -> tuple[Array, Array]:
        """Past `Limits.decode_pages`, the newest decodes wait for older ones to finish."""
        decodes, others = super().split(rows)
        drafts = self._limits.drafts
        pages = (1 + drafts) * cdiv(self._table.num_planned[decodes] + drafts, PAGE)
        return decodes[pages.cumsum() <= self._limits.decode_pages], others

    def next_prefill(self, row: int) -> Prefill:
        start, tokens = super().next_prefill(row)
        prompt_tokens = int(self._table.prompt_length[row]) - start
        return Prefill(start, prompt_tokens if prompt_tokens > 0 else min(tokens, REPLAY_TOKENS))

    def _is_decode(self, rows: Array) -> Array:
        is_past_prompt = self._table.num_computed[rows] >= self._table.prompt_length[rows]
        return super()._is_decode(rows) & is_past_prompt

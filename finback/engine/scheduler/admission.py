"""Which waiting request gets a row next, and whether the pool has room for it."""

from collections.abc import Callable

import numpy as np

from finback.arrays import Array
from finback.engine.scheduler.budget import Prefill
from finback.engine.scheduler.kv_manager import CachedPrefix, KVManager
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.table import RequestTable
from finback.engine.scheduler.waiting import WaitingQueue, queue_order

# Admission reserves room for a fraction of the output that running requests may still produce.
# While no request is retracted, the fraction decays to MIN_DECAY of itself over DECAY_STEPS steps.
RESERVED_SHARE = 0.7
MIN_DECAY = 0.14
DECAY_STEPS = 600
MAX_RESERVED_TOKENS = 4096  # of one request's output, before the fraction is taken


class Admission:
    """Admits requests in queue order. If the first must wait, it backfills with the shortest.

    Backfilling stops once the first would fit without the backfilled requests. So it is delayed by
    at most the time that they take to finish.
    """

    def __init__(
        self, waiting: WaitingQueue, table: RequestTable, kv: KVManager, conservativeness: float
    ) -> None:
        self.steps_since_retraction = 0
        self._cached_tokens: dict[int, int] = {}
        self._waiting = waiting
        self._table = table
        self._kv = kv
        self._reserved_fraction = min(RESERVED_SHARE * conservativeness, 1.0)
        self._reserved_tokens = 0  # for the running requests; kept current only while some wait

    def begin_step(self) -> None:
        self._reserved_tokens = 0
        if self._waiting and self._table.requests:
            self._reserved_tokens = self._tokens_to_reserve(self._table.running())

    def admit(self, fits_the_step: Callable[[Prefill], bool]) -> int | None:
        """Returns the new row, if any request fits both the pool and the step."""
        if not self._waiting or self._table.full:
            return None

        def suits_the_step(request: Request, prefix: CachedPrefix) -> bool:
            uncached = len(request.tokens) - prefix.num_tokens
            return fits_the_step(Prefill(prefix.num_tokens, uncached))

        first = self._waiting.first()
        prefix = self._kv.match(first)
        shortfall = self._shortfall(first, prefix)
        if shortfall <= 0 and suits_the_step(first, prefix):
            return self._add(first, prefix)
        shortest = self._waiting.shortest()
        if shortest is first:
            return None
        if 0 < shortfall <= self._backfilled_tokens(first):  # more backfilling would starve it
            return None
        prefix = self._kv.match(shortest)
        if self._shortfall(shortest, prefix) <= 0 and suits_the_step(shortest, prefix):
            return self._add(shortest, prefix)
        return None

    def take_cached_tokens(self) -> dict[int, int]:
        """By id, of the requests that were admitted since the last call."""
        taken = self._cached_tokens
        self._cached_tokens = {}
        return taken

    def _shortfall(self, request: Request, prefix: CachedPrefix) -> int:
        expected_output = self._expected_output(request.max_length - len(request.tokens))
        return self._kv.shortfall(request, prefix, expected_output) + self._reserved_tokens

    def _backfilled_tokens(self, request: Request) -> int:
        """The room held or reserved by running requests that are behind this one in queue order."""
        place = queue_order(request)
        later = [row for row, other in self._table.requests.items() if queue_order(other) > place]
        rows = np.array(later, int)
        return self._kv.allocated_tokens(rows) + self._tokens_to_reserve(rows)

    def _add(self, request: Request, prefix: CachedPrefix) -> int:
        self._waiting.remove(request.id)
        if not request.admitted:
            request.begin()
            self._cached_tokens[request.id] = prefix.num_tokens
        row = self._table.add(request, num_computed=prefix.num_tokens)
        self._kv.admit(row, prefix)
        if self._waiting:
            self._reserved_tokens += self._tokens_to_reserve(np.array([row]))
        return row

    def _expected_output(self, max_output: Array | int) -> Array:
        """Of the tokens that a request may still produce, how many admission counts on."""
        decay = max(1 - (1 - MIN_DECAY) * self.steps_since_retraction / DECAY_STEPS, MIN_DECAY)
        return self._reserved_fraction * decay * np.minimum(max_output, MAX_RESERVED_TOKENS)

    def _tokens_to_reserve(self, rows: Array) -> int:
        max_output = self._table.max_length[rows] - self._table.num_planned[rows]
        return self._kv.tokens_to_reserve(rows, self._expected_output(max_output))

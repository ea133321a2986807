"""How much of the prompts one step may run: in tokens, in time, and in pages of context."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

from finback.arrays import cdiv
from finback.config import PAGE
from finback.engine.limits import STEP_MULTIPLE, Limits

# The roofline's time for `count` tokens after `start` cached ones. With a count of 0 it is the
# overhead of any chunk there: reading its context and, for MLA, expanding it.
ChunkSeconds = Callable[[int, int], float]

MIN_STEP_SECONDS = 0.15  # a shorter step would cost throughput, and no reader would notice the gain
MAX_OVERHEAD = 0.2  # of the time of a chunk that leaves some of its prompt for later


class Prefill(NamedTuple):
    """What is left to compute of a prompt."""

    start: int
    tokens: int

    @property
    def pages(self) -> int:
        return cdiv(self.start + self.tokens, PAGE)


class _Amount(NamedTuple):
    tokens: int = 0
    seconds: float = 0
    pages: int = 0


class PrefillBudget:
    """What the step that is being planned has left.

    A step may take as long as a fresh prompt of `Limits.chunk_tokens`. A token far into a prompt
    attends to more, so chunks shrink as a prompt goes on, and decodes keep their pace.
    """

    def __init__(self, limits: Limits, chunk_seconds: ChunkSeconds) -> None:
        self._limits = limits
        self._chunk_seconds = chunk_seconds
        self._step_seconds = max(chunk_seconds(0, limits.chunk_tokens), MIN_STEP_SECONDS)
        # Hopper's prefill kernel moves the keys of a partial page, which changes its sums' order.
        self._chunk_multiple = PAGE if limits.invariant else 1
        self.begin_step(0)

    def begin_step(self, tokens: int) -> None:
        self._left = _Amount(tokens, self._step_seconds, self._limits.chunk_pages)
        self._kept = _Amount()
        self._is_first = True

    @property
    def is_spent(self) -> bool:
        return self._left.tokens <= 0

    def is_filled_by(self, prefills: Iterable[Prefill]) -> bool:
        tokens = 0
        seconds = 0.0
        for prefill in prefills:
            tokens += prefill.tokens
            seconds += self._chunk_seconds(*prefill)
        return tokens >= self._left.tokens or seconds >= self._left.seconds

    def keep_half(self, oldest: Prefill) -> None:
        """Set half of the step aside for this prompt. `fits_whole` judges by the rest."""
        self._kept = _Amount(cdiv(self._left.tokens, 2), self._left.seconds / 2, oldest.pages)

    def end_early(self) -> None:
        """Cap the rest of the step at the time from `keep_half`, so short prompts answer sooner."""
        self._left = self._left._replace(seconds=min(self._left.seconds, self._kept.seconds))

    def fits_whole(self, prefill: Prefill) -> bool:
        return (
            prefill.tokens <= self._left.tokens - self._kept.tokens
            and prefill.pages <= self._left.pages - self._kept.pages
            and self._chunk_seconds(*prefill) <= self._left.seconds - self._kept.seconds
        )

    def fits_context(self, prefill: Prefill) -> bool:
        return prefill.pages <= self._left.pages

    def take_whole(self, prefill: Prefill) -> int:
        left = self._left
        seconds = left.seconds - self._chunk_seconds(*prefill)
        self._left = _Amount(left.tokens - prefill.tokens, seconds, left.pages - prefill.pages)
        return prefill.tokens

    def take_chunk(self, prefill: Prefill) -> int:
        """As many tokens as fit. A prompt that is cut short ends the step.

        A chunk that would be mostly overhead waits for the next step. The step's first cannot
        wait, or it might for ever: it overruns the time instead.
        """
        worthwhile_seconds = self._chunk_seconds(prefill.start, 0) / MAX_OVERHEAD
        is_first = self._is_first
        self._is_first = False
        seconds = max(self._left.seconds, worthwhile_seconds) if is_first else self._left.seconds
        count = self._tokens_within(prefill, seconds)
        if is_first:
            count = max(count, min(self._chunk_multiple, prefill.tokens, self._left.tokens))
        if count == prefill.tokens:
            return self.take_whole(prefill)
        self._left = _Amount()
        count -= count % self._chunk_multiple
        if is_first:
            return count
        return count if self._chunk_seconds(prefill.start, count) >= worthwhile_seconds else 0

    def _tokens_within(self, prefill: Prefill, seconds: float) -> int:
        most = min(prefill.tokens, self._left.tokens)
        if self._chunk_seconds(prefill.start, most) <= seconds:
            return most
        counts = range(1, most)
        count = bisect_right(counts, seconds, key=lambda n: self._chunk_seconds(prefill.start, n))
        # The tokens left would end the step at a size that needs no padding. So does this.
        unpadded = count - (count - self._left.tokens) % STEP_MULTIPLE
        return unpadded if unpadded > 0 else count

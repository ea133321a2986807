"""Which scheduler gets a request: the one that holds its prefix, unless that one is much busier."""

from collections import OrderedDict
from itertools import takewhile

from finback.config import PAGE
from finback.engine.messages import Submit

# A scheduler is "much busier" with more open requests than the idlest's times this, plus that.
IMBALANCE_RATIO = 1.25
IMBALANCE_REQUESTS = 8


def _prefix_hashes(submit: Submit) -> list[int]:
    """For each full page, a hash of the prompt up to its end. A collision costs only a miss."""
    prefix = hash(submit.cache_salt)
    hashes = []
    for end in range(PAGE, len(submit.prompt) + 1, PAGE):
        prefix = hash((prefix, *submit.prompt[end - PAGE : end]))
        hashes.append(prefix)
    return hashes


class Router:
    """Cache-aware routing. It guesses what each scheduler has cached from what it sent there."""

    def __init__(self, pool_tokens: list[int]) -> None:
        self._pool_pages = [tokens // PAGE for tokens in pool_tokens]
        # For each scheduler, the hashes of the prefixes that it was sent, the oldest first.
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in pool_tokens]

    def choose(self, submit: Submit, num_open: list[int]) -> int:
        """`num_open` counts each scheduler's open requests."""
        if len(num_open) == 1:
            return 0
        hashes = _prefix_hashes(submit)

        def preference(scheduler: int) -> tuple[int, int, int]:
            """The longest prefix, then the fewest requests, then the emptiest cache."""
            sent = self._sent[scheduler]
            matched_pages = len(list(takewhile(sent.__contains__, hashes)))
            return matched_pages, -num_open[scheduler], -len(sent)

        max_open = min(num_open) * IMBALANCE_RATIO + IMBALANCE_REQUESTS
        candidates = [scheduler for scheduler, count in enumerate(num_open) if count <= max_open]
        chosen = max(candidates, key=preference)
        self._remember(chosen, hashes)
        return chosen

    def _remember(self, scheduler: int, hashes: list[int]) -> None:
        sent = self._sent[scheduler]
        for prefix in reversed(hashes):  # so that a prefix outlives its continuation
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._pool_pages[scheduler]:
            sent.popitem(last=False)

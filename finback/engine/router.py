"""Which scheduler gets a request: the one that holds its prefix, unless that one is much busier."""

from collections import OrderedDict
from itertools import takewhile

from finback.config import PAGE
from finback.engine.messages import Submit

SPARE_REQUESTS, SPARE_SHARE = 8, 1.25  # how much busier than the idlest is not yet "much"


def _prefix_hashes(submit: Submit) -> list[int]:
    """A wrong match costs only a cache miss, so a hash will do."""
    hashes, prompt = [hash(submit.cache_salt)], submit.prompt
    for end in range(PAGE, len(prompt) + 1, PAGE):
        hashes.append(hash((hashes[-1], *prompt[end - PAGE : end])))
    return hashes[1:]


class Router:
    """It guesses what each scheduler has cached from what it was sent lately."""

    def __init__(self, pool_tokens: list[int]) -> None:
        self._capacities = [tokens // PAGE for tokens in pool_tokens]
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in pool_tokens]

    def choose(self, submit: Submit, busy: list[int]) -> int:
        """`busy` counts each scheduler's open requests."""
        if len(busy) == 1:
            return 0
        hashes, most = _prefix_hashes(submit), min(busy) * SPARE_SHARE + SPARE_REQUESTS

        def merit(index: int) -> tuple[int, int, int]:
            sent = self._sent[index]
            return len(list(takewhile(sent.__contains__, hashes))), -busy[index], -len(sent)

        chosen = max((index for index, count in enumerate(busy) if count <= most), key=merit)
        sent = self._sent[chosen]
        for each in reversed(hashes):  # so that a prefix outlives its continuation
            sent[each] = None
            sent.move_to_end(each)
        while len(sent) > self._capacities[chosen]:
            sent.popitem(last=False)
        return chosen

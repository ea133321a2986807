"""Where a prompt needs a model's upper layers: those that cache nothing but a sliding window.

Each of them looks one window further back, so a token's result depends on only so many tokens'
passing through them. The tokens before that tail may take a shallow pass, which leaves them out.

    | shallow             | warm-up        | exact                         |
    0                     start            exact_from                      end of the prompt

In the warm-up, the upper layers see rows that were never computed, so what they cache is wrong.
A window's page from before `exact_from` is therefore cached as shallow. A hit on such pages is good
only for a request whose own tail starts no earlier than the hit's end.
"""

from typing import NamedTuple

from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.scheduler.request import Request


class Tail(NamedTuple):
    start: int  # a token
    exact_from: int  # a page


WHOLE = Tail(0, 0)  # every token takes every layer


def tail_of(request: Request, branch: int, limits: Limits) -> Tail:
    """`branch` is the page at which the request leaves the cached tokens."""
    if limits.upper_warmup is None:
        return WHOLE
    reach = max(limits.window_reach(window) for window in limits.windows if window)
    warmup = limits.upper_warmup

    def allowing_a_hit_at(page: int) -> Tail:
        exact_from = page - page % limits.page_span - reach
        return Tail(exact_from * PAGE - warmup, exact_from)

    # It must reach the first token that gives logits, and any place where a next turn may hit.
    first_needed = min(request.max_cached_tokens, len(request.tokens) - PAGE)
    tail = allowing_a_hit_at(first_needed // PAGE)
    # Other prompts are likely to branch at the same page, so an exact window is left there too.
    if tail.start < branch * PAGE < first_needed:
        tail = allowing_a_hit_at(branch)
    return tail if tail.start > 0 else WHOLE

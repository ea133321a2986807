"""A request as the scheduler sees it."""

from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher

from finback.arrays import Array
from finback.engine.messages import Submit
from finback.engine.scheduler.sharing import SharedArray


def token_array(tokens: Collection[int]) -> Array:
    return np.fromiter(tokens, np.int32, len(tokens))


_prompt_array = SharedArray(token_array)
_stop_array = SharedArray(token_array)


class Request:
    """One sequence, from its arrival to its end. While it waits, it copies nothing large."""

    def __init__(self, submit: Submit, arrival: int, matcher: LLMatcher | None) -> None:
        self.id = submit.id
        self.arrival = arrival
        self.priority = submit.priority
        self.salt = submit.cache_salt
        self.sampling = submit.sampling
        self.top_logprobs = submit.top_logprobs
        self.matcher = matcher
        self.prompt_length = len(submit.prompt)
        # A request for no output samples one token all the same, and drops it.
        self.max_length = self.prompt_length + max(self.sampling.max_tokens, 1)
        # The prompt, and after a retraction the output too. While it runs, its row has them.
        self.tokens = _prompt_array(submit.prompt)
        self.stop_tokens = _stop_array(self.sampling.stop_tokens)
        # The position of the first prompt token that is still owed a logprob.
        self.next_prompt_logprob = submit.prompt_logprobs_from or self.prompt_length
        self.admitted = False  # stays true through a retraction

    def begin(self) -> None:
        """At its first admission. Until then, it shares a matcher with all that use its grammar."""
        self.admitted = True
        if self.matcher:
            self.matcher = self.matcher.deep_copy()

    @property
    def max_cached_tokens(self) -> int:
        """A cached token gives no logits, and the next token or prompt logprob needs some."""
        if self.next_prompt_logprob < self.prompt_length:
            return self.next_prompt_logprob - 1
        return len(self.tokens) - 1

    @property
    def min_tokens(self) -> int:
        """A grammar outranks it, as a grammar may allow nothing but the end."""
        return 0 if self.matcher else self.sampling.min_tokens

    def has_no_first_token(self, vocab: int) -> bool:
        """Whether `min_tokens` forbids every token that is allowed."""
        allowed = self.sampling.allowed_tokens or range(vocab)
        return self.min_tokens > 0 and all(token in self.sampling.stop_tokens for token in allowed)

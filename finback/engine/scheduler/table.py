"""The running requests, one to a row of NumPy tables, so that planning a step is array work."""

import heapq
from collections.abc import Collection
from functools import partial

import numpy as np
from llguidance import LLMatcher

from finback.arrays import Array, ragged_range
from finback.config import PAGE
from finback.engine.limits import Limits
from finback.engine.messages import Submit
from finback.engine.scheduler.sharing import SharedArray


def _token_array(tokens: Collection[int]) -> Array:
    return np.fromiter(tokens, np.int32, len(tokens))


def _token_mask(vocab: int, tokens: Collection[int]) -> Array:
    """Int32 words with a bit for each token, as in `Masks`."""
    bits = np.zeros(-(-vocab // 32) * 32, bool)
    bits[_token_array(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


_prompt_array = SharedArray(_token_array)
_stop_array = SharedArray(_token_array)


class Request:
    """One sequence, from its arrival to its end. While it waits, it copies nothing large."""

    def __init__(self, submit: Submit, arrival: int, matcher: LLMatcher | None) -> None:
        self.arrival, self.priority, self.matcher = arrival, submit.priority, matcher
        self.id, self.sampling, self.top_logprobs = submit.id, submit.sampling, submit.top_logprobs
        self.prompt_length, self.salt = len(submit.prompt), submit.cache_salt
        # A request for no output samples one token all the same, and drops it.
        self.limit = self.prompt_length + max(self.sampling.max_tokens, 1)
        self.tokens = _prompt_array(submit.prompt)  # while it runs, its row has them
        self.stop_tokens = _stop_array(self.sampling.stop_tokens)
        self.next_score = submit.score_from or self.prompt_length
        self.admitted = False  # stays true through a retraction

    def begin(self) -> None:
        """At its first admission. Until then, its matcher is that of all with its grammar."""
        self.admitted = True
        if self.matcher:
            self.matcher = self.matcher.deep_copy()

    @property
    def scoring(self) -> bool:
        return self.next_score < self.prompt_length

    @property
    def reusable_tokens(self) -> int:
        """A cached token gives no logits, and the next token or prompt logprob needs some."""
        return (self.next_score if self.scoring else len(self.tokens)) - 1

    @property
    def min_tokens(self) -> int:
        """A grammar outranks it, as a grammar may allow nothing but the end."""
        return 0 if self.matcher else self.sampling.min_tokens

    def has_no_first_token(self, vocab: int) -> bool:
        """Whether `min_tokens` forbids every token that is allowed."""
        allowed = self.sampling.allowed_tokens or range(vocab)
        return self.min_tokens > 0 and all(token in self.sampling.stop_tokens for token in allowed)


class RequestTable:
    def __init__(self, limits: Limits) -> None:
        count = limits.running
        self.requests: dict[int, Request] = {}  # by row, in order of admission
        self.row_of: dict[int, int] = {}  # by request id
        self._free = list(range(count))
        self.tokens = np.zeros((count, limits.max_length + 1), np.int32)
        self.pages = np.zeros((count, limits.sequence_pages), np.int32)
        self.held = np.zeros(count, int)  # pages
        self.known = np.zeros(count, int)  # tokens that the host has
        # The next two count the drafts in flight as accepted, until they are known not to be.
        self.length = np.zeros(count, int)  # those, and samples that are still on the device
        self.computed = np.zeros(count, int)  # tokens whose KV a launched step writes or wrote
        self.prompt_length = np.zeros(count, int)
        self.limit = np.zeros(count, int)
        self.ids = np.zeros(count, int)
        self.generation = np.zeros(count, int)  # changes when a row is vacated
        self.settings = np.zeros((count, 4), np.float32)
        self.seeds = np.zeros(count, np.uint64)
        self.penalties = np.zeros((count, 3), np.float32)  # repetition, presence, frequency
        self.has_penalty = np.zeros(count, bool)
        self.entered = np.zeros(count, int)  # tokens that the device's table for penalties has
        self.has_bias = np.zeros(count, bool)
        self.min_length = np.zeros(count, int)  # below it, no stop token is sampled
        self.allowed: dict[int, Array] = {}  # by row, the mask of its `allowed_tokens`
        self.has_allowed = np.zeros(count, bool)
        self.has_no_token = np.zeros(count, bool)
        self.vocab = limits.vocab
        self._allowed_mask = SharedArray(partial(_token_mask, limits.vocab))
        self.wants_logprobs = np.zeros(count, bool)
        self.has_grammar = np.zeros(count, bool)
        self.drafts = np.zeros((count, limits.drafts), np.int32)  # to follow the known tokens
        self.drafted = np.zeros(count, int)  # how many the latest draw made or makes
        self.hits, self.tries = np.zeros((2, count))  # of recent drafts

    @property
    def full(self) -> bool:
        return not self._free

    def running(self) -> Array:
        return np.fromiter(self.requests, int, len(self.requests))

    def add(self, request: Request, pages: list[int], computed: int) -> int:
        row, sampling = heapq.heappop(self._free), request.sampling
        self.requests[row], self.row_of[request.id] = request, row
        self.tokens[row, : len(request.tokens)] = request.tokens
        self.pages[row, : len(pages)] = pages
        self.held[row], self.computed[row] = len(pages), computed
        self.known[row] = self.length[row] = len(request.tokens)
        self.prompt_length[row] = request.prompt_length
        self.limit[row], self.ids[row], self.seeds[row] = request.limit, request.id, sampling.seed
        self.settings[row] = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._add_edits(row, request)
        self.wants_logprobs[row] = request.top_logprobs is not None
        self.has_grammar[row] = request.matcher is not None
        self.drafted[row], self.hits[row], self.tries[row] = 0, 0, 1
        return row

    def _add_edits(self, row: int, request: Request) -> None:
        """What changes the row's logits before they are sampled."""
        s = request.sampling
        penalties = (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
        self.penalties[row] = penalties
        self.has_penalty[row] = penalties != (1, 0, 0)
        self.entered[row] = 0
        self.has_bias[row] = bool(s.logit_bias)
        self.min_length[row] = request.prompt_length + request.min_tokens
        self.has_no_token[row] = request.has_no_first_token(self.vocab)
        self.has_allowed[row] = bool(s.allowed_tokens)
        if s.allowed_tokens:
            self.allowed[row] = self._allowed_mask(s.allowed_tokens)

    def remove(self, row: int) -> Request:
        request = self.requests.pop(row)
        del self.row_of[request.id]
        self.allowed.pop(row, None)
        request.tokens = self.tokens[row, : self.known[row]].copy()
        self.generation[row] += 1
        heapq.heappush(self._free, row)
        return request

    def pages_through(self, rows: Array, ends: Array) -> Array:
        """Each row's pages in turn, for its first `ends` tokens."""
        return self.pages.take(ragged_range(rows * self.pages.shape[1], -(-ends // PAGE)))

    def pages_of(self, row: int) -> list[int]:
        return self.pages[row, : self.held[row]].tolist()

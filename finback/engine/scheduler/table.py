"""The running requests, one to a row of NumPy tables, so that planning a step is array work."""

import heapq
import mmap
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import numpy as np

from finback.arrays import Array, cdiv
from finback.engine.limits import Limits
from finback.engine.scheduler.request import Request, token_array
from finback.engine.scheduler.sharing import SharedArray
from finback.engine.step import MASK_WORD_BITS, NUM_SAMPLING_PARAMS


def _token_mask(vocab: int, tokens: Collection[int]) -> Array:
    """Int32 words with a bit for each token, as in `Masks`."""
    bits = np.zeros(cdiv(vocab, MASK_WORD_BITS) * MASK_WORD_BITS, bool)
    bits[token_array(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _token_table(rows: int, columns: int) -> Array:
    """Int32 zeros in small pages, as most rows use only their start.

    NumPy asks for huge pages. Admitting a short request would then wait for 2 MiB to be cleared.
    """
    memory = mmap.mmap(-1, rows * columns * np.dtype(np.int32).itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # from a kernel without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int32).reshape(rows, columns)


class RequestTable:
    """The state of every running request, as arrays that are indexed by its row.

    Three counters say how far a request has come:

    - `num_confirmed`: tokens that the host has, in `tokens`. It grows when a step is committed.
    - `num_planned`: those, and the samples of launched steps, which only the device has yet.
    - `num_computed`: tokens whose KV is cached, or will be written by a launched step.

    `num_planned - num_computed` tokens are left to run: one for a decode, and more for a prefill.
    Both count the drafts in flight as accepted. The commit takes the rejected ones off again.
    """

    def __init__(self, limits: Limits) -> None:
        num_rows = limits.running
        self.vocab = limits.vocab
        self.max_drafts = limits.drafts
        self.requests: dict[int, Request] = {}  # by row, in order of admission
        self.row_of: dict[int, int] = {}  # by request id
        self._free_rows = list(range(num_rows))
        self.ids = np.zeros(num_rows, int)
        # It changes when a row is vacated, so that a step in flight can tell its request has gone.
        self.row_version = np.zeros(num_rows, int)

        self.tokens = _token_table(num_rows, limits.max_length + 1)
        self.num_confirmed = np.zeros(num_rows, int)
        self.num_planned = np.zeros(num_rows, int)
        self.num_computed = np.zeros(num_rows, int)
        self.prompt_length = np.zeros(num_rows, int)
        self.min_length = np.zeros(num_rows, int)  # below it, no stop token is sampled
        self.max_length = np.zeros(num_rows, int)

        self.sampling_params = np.zeros((num_rows, NUM_SAMPLING_PARAMS), np.float32)
        self.seeds = np.zeros(num_rows, np.uint64)
        self.wants_logprobs = np.zeros(num_rows, bool)

        # What changes the logits before they are sampled.
        self.has_penalty = np.zeros(num_rows, bool)
        self.penalties = np.zeros((num_rows, 3), np.float32)  # repetition, presence, frequency
        self.num_seen = np.zeros(num_rows, int)  # tokens that the device's penalty table has
        self.has_bias = np.zeros(num_rows, bool)
        self.has_grammar = np.zeros(num_rows, bool)
        self.has_allowed = np.zeros(num_rows, bool)
        self.allowed: dict[int, Array] = {}  # by row, the mask of its `allowed_tokens`
        self._allowed_mask = SharedArray(partial(_token_mask, limits.vocab))
        self.has_no_token = np.zeros(num_rows, bool)  # see `Request.has_no_first_token`

        # Speculation. `drafts` are the guesses that follow the confirmed tokens.
        self.drafts = np.zeros((num_rows, limits.drafts), np.int32)
        self.num_proposed = np.zeros(num_rows, int)  # drafts that the latest sample step makes
        # Their ratio is the acceptance rate of the row's recent drafts.
        self.draft_hits = np.zeros(num_rows)
        self.draft_trials = np.zeros(num_rows)

    @property
    def full(self) -> bool:
        return not self._free_rows

    def running(self) -> Array:
        """The rows in use, in order of admission."""
        return np.fromiter(self.requests, int, len(self.requests))

    def add(self, request: Request, num_computed: int) -> int:
        """Give the request the lowest free row, and return that."""
        row = heapq.heappop(self._free_rows)
        self.requests[row] = request
        self.row_of[request.id] = row
        self.ids[row] = request.id

        num_tokens = len(request.tokens)
        self.tokens[row, :num_tokens] = request.tokens
        self.num_confirmed[row] = num_tokens
        self.num_planned[row] = num_tokens
        self.num_computed[row] = num_computed
        self.prompt_length[row] = request.prompt_length
        self.min_length[row] = request.prompt_length + request.min_tokens
        self.max_length[row] = request.max_length

        self._set_sampling(row, request)

        self.num_proposed[row] = 0
        self.draft_hits[row] = 0
        self.draft_trials[row] = 1
        return row

    def _set_sampling(self, row: int, request: Request) -> None:
        sampling = request.sampling
        params = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self.sampling_params[row] = params
        self.seeds[row] = sampling.seed
        self.wants_logprobs[row] = request.top_logprobs is not None

        penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        self.penalties[row] = penalties
        self.has_penalty[row] = penalties != (1, 0, 0)
        self.num_seen[row] = 0
        self.has_bias[row] = bool(sampling.logit_bias)
        self.has_grammar[row] = request.matcher is not None
        self.has_allowed[row] = bool(sampling.allowed_tokens)
        if sampling.allowed_tokens:
            self.allowed[row] = self._allowed_mask(sampling.allowed_tokens)
        self.has_no_token[row] = request.has_no_first_token(self.vocab)

    def remove(self, row: int) -> Request:
        """Vacate a row. Its request takes its confirmed tokens along, to resume from."""
        request = self.requests.pop(row)
        del self.row_of[request.id]
        self.allowed.pop(row, None)
        request.tokens = self.tokens[row, : self.num_confirmed[row]].copy()
        self.row_version[row] += 1
        heapq.heappush(self._free_rows, row)
        return request

"""Grammars in the engine: compiling them beside the scheduler, and the tokens that they allow."""

import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from finback.arrays import Array, cdiv, ragged_range, starts_of
from finback.config.tokenizer import tokenizer_json
from finback.engine.messages import Grammar, Submit
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import MASK_WORD_BITS, Masks

log = logging.getLogger(__name__)

KEPT_GRAMMARS = 64
STACK_BYTES = 64 * 2**20  # many times what the frontend's trial had
MASK_THREADS = 8


class _Compiling(NamedTuple):
    submit: Submit
    matcher: Future[LLMatcher]


class GrammarCompiler:
    """Compiles grammars on a thread of its own, and holds their requests back until it is done."""

    def __init__(self, tokenizer_folder: Path, vocab: int) -> None:
        self._folder = tokenizer_folder
        self._vocab = vocab
        self._tokenizer = cache(self._load_tokenizer)
        self._cached_compile = lru_cache(KEPT_GRAMMARS)(self._compile)
        threading.stack_size(STACK_BYTES)
        self._thread = ThreadPoolExecutor(1)
        self.pending: dict[int, _Compiling] = {}  # by request id, in order of arrival
        self.prompt_tokens = 0  # of the pending requests

    def _load_tokenizer(self, end_tokens: tuple[int, ...]) -> LLTokenizer:
        return LLTokenizer(tokenizer_json(self._folder), self._vocab, list(end_tokens))

    def _compile(self, grammar: Grammar) -> LLMatcher:
        return LLMatcher(self._tokenizer(grammar.ends), grammar.text, log_level=0)

    def add(self, submit: Submit) -> None:
        matcher = self._thread.submit(self._cached_compile, submit.grammar)
        self.pending[submit.id] = _Compiling(submit, matcher)
        self.prompt_tokens += len(submit.prompt)

    def abort(self, request_id: int) -> None:
        if compiling := self.pending.pop(request_id, None):
            compiling.matcher.cancel()
            self.prompt_tokens -= len(compiling.submit.prompt)

    def finished(self) -> Iterator[tuple[Submit, LLMatcher | None]]:
        """Requests with one grammar get the same matcher, or None if it could not be compiled."""
        while self.pending:
            submit, matcher = next(iter(self.pending.values()))
            if not matcher.done():
                return
            del self.pending[submit.id]
            self.prompt_tokens -= len(submit.prompt)
            if error := matcher.exception() or matcher.result().get_error():
                log.warning("A grammar does not suit the tokenizer: %.200r", error)
                yield submit, None
            else:
                yield submit, matcher.result()


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(MASK_THREADS, os.cpu_count() or 1))


def build_grammar_masks(table: RequestTable, rows: Array, num_samples: Array) -> Masks | None:
    """A mask for each sample of the rows that have a grammar.

    The matchers walk through their drafts together, with a mask before each draft and one after
    the last. Then they are rolled back, as only a commit moves them for good.
    """
    (constrained,) = np.nonzero(table.has_grammar[rows])
    if not len(constrained):
        return None
    counts = num_samples[constrained]
    matchers: list[LLMatcher] = []
    valid_drafts: list[list[int]] = []  # those before the first that the grammar forbids
    for row, count in zip(rows[constrained].tolist(), counts.tolist(), strict=True):
        matcher = table.requests[row].matcher
        assert matcher is not None
        drafts = table.drafts[row, : count - 1].tolist()
        matchers.append(matcher)
        valid_drafts.append(drafts[: matcher.validate_tokens(drafts)] if drafts else [])

    # A sample after a forbidden draft will not count, so its mask stays as it is: all ones.
    allowed = np.full((counts.sum(), cdiv(table.vocab, MASK_WORD_BITS)), -1, np.int32)
    first_masks = starts_of(counts).tolist()
    num_consumed = [0] * len(matchers)
    active = list(range(len(matchers)))
    while active:
        jobs = [(matchers[i], first_masks[i] + num_consumed[i]) for i in active]
        fill_next_token_bitmask_par(_executor(), jobs, allowed)
        active = [
            i
            for i in active
            if num_consumed[i] < len(valid_drafts[i]) and not matchers[i].is_stopped()
        ]
        for i in active:
            matchers[i].consume_token(valid_drafts[i][num_consumed[i]])
            num_consumed[i] += 1
    for matcher, count in zip(matchers, num_consumed, strict=True):
        if count:
            matcher.rollback(count)
    return Masks(ragged_range(starts_of(num_samples)[constrained], counts), allowed)

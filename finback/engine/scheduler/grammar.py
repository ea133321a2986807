"""Grammars in the engine: compiling them beside the scheduler, and the tokens that they allow."""

import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from finback.arrays import Array, ragged_range, starts_of
from finback.config.tokenizer import tokenizer_json
from finback.engine.messages import Grammar, Submit
from finback.engine.scheduler.table import RequestTable
from finback.engine.step import Masks

log = logging.getLogger(__name__)

KEPT_GRAMMARS = 64
STACK_BYTES = 64 * 2**20  # many times what the frontend's trial had
MASK_THREADS = 8


class Compiler:
    """Holds requests back until their grammars are ready."""

    def __init__(self, tokenizer_folder: Path, vocab: int) -> None:
        self._folder, self._vocab = tokenizer_folder, vocab
        self._tokenizer, self._compiled = cache(self._load), lru_cache(KEPT_GRAMMARS)(self._compile)
        threading.stack_size(STACK_BYTES)
        self._thread = ThreadPoolExecutor(1)
        self.pending: dict[int, tuple[Submit, Future[LLMatcher]]] = {}
        self.prompt_tokens = 0  # of the pending requests

    def _load(self, ends: tuple[int, ...]) -> LLTokenizer:
        return LLTokenizer(tokenizer_json(self._folder), self._vocab, list(ends))

    def _compile(self, grammar: Grammar) -> LLMatcher:
        return LLMatcher(self._tokenizer(grammar.ends), grammar.text, log_level=0)

    def add(self, submit: Submit) -> None:
        compiling = self._thread.submit(self._compiled, submit.grammar)
        self.pending[submit.id] = submit, compiling
        self.prompt_tokens += len(submit.prompt)

    def abort(self, request_id: int) -> None:
        if found := self.pending.pop(request_id, None):
            submit, compiling = found
            compiling.cancel()
            self.prompt_tokens -= len(submit.prompt)

    def finished(self) -> Iterator[tuple[Submit, LLMatcher | None]]:
        """Requests with one grammar get the same matcher, or None if it could not be compiled."""
        while self.pending and (first := next(iter(self.pending.values())))[1].done():
            submit, compiling = self.pending.pop(first[0].id)
            self.prompt_tokens -= len(submit.prompt)
            if failed := compiling.exception() or compiling.result().get_error():
                log.warning("A grammar does not suit the tokenizer: %.200r", failed)
            yield submit, None if failed else compiling.result()


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(MASK_THREADS, os.cpu_count() or 1))


def write_masks(table: RequestTable, rows: Array, samples: Array, vocab: int) -> Masks | None:
    """Each row has `samples`: after its known tokens, then after each of its drafts."""
    (constrained,) = np.nonzero(table.has_grammar[rows])
    if not len(constrained):
        return None
    counts, firsts = samples[constrained], starts_of(samples)[constrained]
    # A sample after a draft that is not allowed will not count, so it needs no mask.
    allowed = np.full((counts.sum(), -(-vocab // 32)), -1, np.int32)
    matchers = [m for row in rows[constrained].tolist() if (m := table.requests[row].matcher)]
    drafts = [
        table.drafts[row, : n - 1].tolist()
        for row, n in zip(rows[constrained], counts, strict=True)
    ]
    valid = [m.validate_tokens(d) if d else 0 for m, d in zip(matchers, drafts, strict=True)]
    going, places = list(range(len(matchers))), starts_of(counts).tolist()
    taken = [0] * len(matchers)
    while going:
        jobs = [(matchers[i], places[i] + taken[i]) for i in going]
        fill_next_token_bitmask_par(_executor(), jobs, allowed)
        going = [i for i in going if taken[i] < valid[i] and not matchers[i].is_stopped()]
        for i in going:
            matchers[i].consume_token(drafts[i][taken[i]])
            taken[i] += 1
    for matcher, count in zip(matchers, taken, strict=True):
        if count:
            matcher.rollback(count)
    return Masks(ragged_range(firsts, counts), allowed)

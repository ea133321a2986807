"""Seeing that a grammar compiles within its bounds, before the engine is given it."""

import asyncio
import json
import signal
import subprocess
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from finback.engine.cluster.launcher import python_child
from finback.server.errors import ApiError
from finback.server.grammar import trial
from finback.server.grammar.build import check_size

KEPT_BYTES = 32 * 2**20
ENTRY_BYTES = 1024  # that a kept result is counted as, beside its grammar
AT_ONCE = 4
# How a trial ends when the grammar takes too much time, heap or stack.
OVER_BOUNDS = (-signal.SIGXCPU, -signal.SIGABRT, -signal.SIGSEGV)


def _run_trial(grammars: str) -> str | ApiError:
    """An error with status 400 is a fact about the grammar. One with 503 is about this moment."""
    command, environment = python_child(trial.__name__)
    try:
        done = subprocess.run(
            command, input=grammars, capture_output=True, text=True, errors="replace",
            env=environment, start_new_session=True,  # a signal to the server's group is not for it
        )  # fmt: skip
    except OSError as error:
        return ApiError(f"the grammar could not be tried just now: {error.strerror}", status=503)
    if done.returncode == trial.REFUSED:
        return ApiError(json.loads(done.stdout).strip())
    if done.returncode in OVER_BOUNDS:
        return ApiError(f"it takes more than {trial.SECONDS} s, or too much memory, to compile")
    if done.returncode:
        return ApiError(f"the grammar's trial ended with status {done.returncode}", status=503)
    return done.stdout


class GrammarCheck:
    """Requests with the same grammar share one trial, and what it shows of the grammar is kept."""

    def __init__(self) -> None:
        self._trials: OrderedDict[str, asyncio.Future[str | ApiError]] = OrderedDict()
        self._room = KEPT_BYTES
        self._threads = ThreadPoolExecutor(AT_ONCE)

    async def text_of(self, grammars: str, field: str) -> str:
        check_size(len(grammars), field)
        if grammars not in self._trials:
            loop = asyncio.get_running_loop()
            started = loop.run_in_executor(self._threads, _run_trial, grammars)
            started.add_done_callback(partial(self._forget_mishap, grammars))
            self._trials[grammars] = started
            self._room -= len(grammars) + ENTRY_BYTES
        self._trials.move_to_end(grammars)
        result = self._trials[grammars]
        while self._room < 0:
            self._forget(next(iter(self._trials)))
        if isinstance(found := await asyncio.shield(result), ApiError):
            raise ApiError(f"{field}: {found}", field, found.status)
        return found

    def _forget_mishap(self, grammars: str, done: asyncio.Future[str | ApiError]) -> None:
        found = None if done.cancelled() or done.exception() else done.result()
        is_fact = isinstance(found, str) or (found is not None and found.status == 400)
        if not is_fact and self._trials.get(grammars) is done:
            self._forget(grammars)

    def _forget(self, grammars: str) -> None:
        del self._trials[grammars]
        self._room += len(grammars) + ENTRY_BYTES

"""Seeing that a grammar compiles within its bounds, before the engine is given it."""

import asyncio
import json
import subprocess
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from finback.engine.processes import python_child
from finback.server.errors import ApiError
from finback.server.grammar import trial

MOST_BYTES = 2**20
KEPT_BYTES, AT_ONCE = 32 * 2**20, 4


def _run_trial(grammars: str) -> str | ApiError:
    command, environment = python_child(trial.__name__)
    done = subprocess.run(
        command, input=grammars, capture_output=True, text=True, errors="replace",
        env=environment, start_new_session=True,  # a signal to the server's group is not for it
    )  # fmt: skip
    if done.returncode == trial.REFUSED:
        return ApiError(json.loads(done.stdout).strip())
    if done.returncode:
        return ApiError(f"it takes more than {trial.SECONDS} s, or too much memory, to compile")
    return done.stdout


class GrammarCheck:
    """Requests with the same grammar share one trial, and its result is kept."""

    def __init__(self) -> None:
        self._trials: OrderedDict[str, asyncio.Future[str | ApiError]] = OrderedDict()
        self._room, self._threads = KEPT_BYTES, ThreadPoolExecutor(AT_ONCE)

    async def text_of(self, grammars: str, field: str) -> str:
        if len(grammars) > MOST_BYTES:
            raise ApiError(f"{field}: a grammar may take {MOST_BYTES >> 20} MiB", field)
        if grammars not in self._trials:
            loop = asyncio.get_running_loop()
            self._trials[grammars] = loop.run_in_executor(self._threads, _run_trial, grammars)
            self._room -= len(grammars) + 1024
        self._trials.move_to_end(grammars)
        result = self._trials[grammars]
        while self._room < 0:
            self._room += len(self._trials.popitem(last=False)[0]) + 1024
        if isinstance(found := await asyncio.shield(result), ApiError):
            raise ApiError(f"{field}: {found}", field)
        return found

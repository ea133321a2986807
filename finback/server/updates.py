"""Pausing the engine and replacing its weights, so that it never runs on a mixture of two sets."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn

from finback.config import Options
from finback.engine.client import EngineClient
from finback.engine.messages import (
    FIRST_WEIGHT_VERSION,
    Announced,
    CheckCheckpoint,
    CheckTensors,
    JoinTrainer,
    LeaveTrainer,
    LoadCheckpoint,
    PauseMode,
    RankReport,
    ReceiveTensors,
    UpdateCommand,
)
from finback.server.errors import ApiError

log = logging.getLogger(__name__)


class WeightUpdates:
    """Every rank checks an update before any rank applies it. A failure after that ends the engine.

    An update that finds the engine running pauses it: open requests finish on the old weights, and
    new ones wait for the new. That pause ends by itself, once the weights are whole.
    """

    def __init__(
        self, options: Options, engine: EngineClient, abort_all: Callable[[], None]
    ) -> None:
        self.version = FIRST_WEIGHT_VERSION  # of the newest whole set of weights
        self.is_paused = False
        self._options = options
        self._engine = engine
        self._abort_all = abort_all
        self._lock = asyncio.Lock()
        self._stays_paused = False  # until `resume`, as a caller asked for the pause
        self._has_changed = False  # the weights, in this pause
        self._groups: set[str] = set()
        self._joining: set[str] = set()
        # While a trainer is partway through the tensors:
        self._lacking: str | None = None
        self._arriving_version: str | None = None
        self._deadline: asyncio.TimerHandle | None = None

    async def pause(self, mode: PauseMode, abort: bool) -> None:
        async with self._turn():
            if abort:
                self._abort_all()
            self._stays_paused = True
            await self._pause(mode)

    async def resume(self) -> None:
        async with self._turn():
            if self._lacking:
                raise ApiError(
                    f"the weights are partly old and partly new, as {self._lacking} has not "
                    "arrived: send every tensor, or update from disk"
                )
            self._stays_paused = False
            await self._resume_if_free()

    async def from_disk(
        self, folder: str, version: str | None, abort: bool, keep_pause: bool
    ) -> None:
        async with self._turn():
            if error := (await self._on_ranks(CheckCheckpoint(folder))).error:
                raise ApiError(error, "model_path")
            await self._come_to_rest(abort)
            self._stays_paused |= keep_pause
            await self._change(LoadCheckpoint(folder), version)

    async def from_trainer(
        self, group: str, tensors: list[Announced], version: str | None, abort: bool
    ) -> None:
        async with self._turn():
            self._check_member(group)
            if error := (await self._on_ranks(CheckTensors(tensors))).error:
                await self._discard(group, tensors)
                raise ApiError(error, "names")
            await self._come_to_rest(abort)
            command = ReceiveTensors(group, tensors, restart=self._begins_anew(version))
            await self._change(command, version or self._arriving_version)

    async def join(self, command: JoinTrainer) -> None:
        """It takes no turn, so a trainer that never comes holds up nothing."""
        self._check_engine()
        group = command.group
        if group in self._groups | self._joining:
            raise ApiError(f"the group {group} exists: destroy it first", "group_name")
        num_ranks = self._options.num_ranks
        if command.first_rank + num_ranks > command.size:
            raise ApiError(
                f"world_size must be at least {command.first_rank + num_ranks}: "
                f"rank_offset, and one for each of this server's {num_ranks} ranks",
                "world_size",
            )
        self._joining.add(group)
        try:
            if error := (await self._on_ranks(command)).error:
                await self._leave(group)  # some ranks may have joined
                raise ApiError(f"cannot join the trainer at {command.host}:{command.port}: {error}")
            self._groups.add(group)
        finally:
            self._joining.remove(group)

    async def leave(self, group: str) -> None:
        async with self._turn():
            self._check_member(group)
            await self._leave(group)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            self._check_engine()
            yield

    def _check_engine(self) -> None:
        if self._engine.failure:
            raise ApiError(f"the engine has failed: {self._engine.failure}", status=500)

    def _check_member(self, group: str) -> None:
        if group not in self._groups:
            raise ApiError(
                f"there is no group {group}: call init_weights_update_group first", "group_name"
            )

    def _begins_anew(self, version: str | None) -> bool:
        """A version may also come with the last call only, and then names what has arrived."""
        if self._has_changed and not self._arriving_version:
            return False
        return version not in (None, self._arriving_version or self.version)

    async def _on_ranks(self, command: UpdateCommand) -> RankReport:
        report = await self._engine.update(command)
        self._check_engine()
        return report

    async def _leave(self, group: str) -> None:
        self._groups.discard(group)
        await self._on_ranks(LeaveTrainer(group))

    async def _pause(self, mode: PauseMode) -> None:
        self.is_paused = True
        await self._engine.pause(mode)
        self._check_engine()

    async def _come_to_rest(self, abort: bool) -> None:
        if abort:
            self._abort_all()
        if not self.is_paused:
            await self._pause("drain")

    async def _resume_if_free(self) -> None:
        if self.is_paused and not self._stays_paused and not self._lacking:
            await self._engine.resume(self.version if self._has_changed else None)
            self.is_paused = False
            self._has_changed = False
            self._check_engine()

    async def _discard(self, group: str, tensors: list[Announced]) -> None:
        """A trainer broadcasts before it reads the reply, so it would hang on a bare refusal."""
        await self._come_to_rest(abort=False)  # NCCL can deadlock with two communicators at work
        if (await self._on_ranks(ReceiveTensors(group, tensors, discard=True))).error:
            await self._leave(group)  # it is out of step
        await self._resume_if_free()

    async def _change(self, command: LoadCheckpoint | ReceiveTensors, version: str | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._has_changed = True
        report = await self._on_ranks(command)
        if report.error:
            self._fail(report.error)
        self._lacking = report.lacking
        if self._lacking:
            self._arriving_version = version
            self._await_the_rest()
            return
        self._arriving_version = None
        self.version = version or self.version
        log.info("The weights are updated, to version %r", self.version)
        await self._resume_if_free()

    def _await_the_rest(self) -> None:
        """If the trainer died between two calls, requests would wait for ever."""
        seconds = self._options.dist_timeout
        cause = f"{self._lacking} did not arrive within {seconds:g} s (--dist-timeout)"
        self._deadline = asyncio.get_running_loop().call_later(
            seconds, self._engine.fail, f"a weight update stopped midway: {cause}"
        )

    def _fail(self, error: str) -> NoReturn:
        cause = f"a weight update failed midway: {error}"
        self._engine.fail(cause)
        raise ApiError(cause, status=500)

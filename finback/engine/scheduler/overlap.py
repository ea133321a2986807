"""Keeping the device one step ahead of the host."""

from collections.abc import Callable
from typing import Protocol

from finback.engine.messages import Update
from finback.engine.scheduler.forward_step import Plan
from finback.engine.scheduler.scheduler import Scheduler
from finback.engine.step import ForwardStep, SampleStep, StepOutput


class Results(Protocol):
    def result(self) -> StepOutput: ...


class Device(Protocol):
    def forward(self, step: ForwardStep) -> None: ...

    def draw(self, draw: SampleStep) -> Results: ...


def _has_tokens(plan: Plan) -> bool:
    return len(plan.step.tokens) > 0


class OverlapLoop:
    """Launches step N + 1's network before it waits for step N's draw.

    While that network runs, the host commits step N and writes the next draw from what it learnt.
    `should_run` may pad a plan, and keep an empty one, to match other schedulers'.
    """

    def __init__(
        self, scheduler: Scheduler, device: Device, should_run: Callable[[Plan], bool] = _has_tokens
    ) -> None:
        self.scheduler, self._device, self._should_run = scheduler, device, should_run
        self._launched: Plan | None = None

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._launched

    def advance(self) -> Update:
        if not self._launched:
            self._launch()
            return self.scheduler.report()
        drawn = self.scheduler.draw(self._launched)
        results = self._device.draw(drawn.draw)
        self._launch()
        return self.scheduler.commit(drawn, results.result())

    def _launch(self) -> None:
        plan = self.scheduler.plan()
        self._launched = plan if self._should_run(plan) else None
        if self._launched:
            self._device.forward(plan.step)

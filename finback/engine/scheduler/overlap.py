"""Overlap scheduling: keeping the device one step ahead of the host."""

from collections.abc import Callable
from typing import Protocol

from finback.engine.messages import Update
from finback.engine.scheduler.forward_step import ForwardPlan
from finback.engine.scheduler.scheduler import Scheduler
from finback.engine.step import ForwardStep, PageCopy, SampleStep, StepOutput


class PendingOutput(Protocol):
    def result(self) -> StepOutput: ...


class Device(Protocol):
    """Runs the halves of steps in the order of the calls. No call waits for it."""

    def forward(self, step: ForwardStep) -> None: ...

    def sample(self, step: SampleStep) -> PendingOutput: ...

    def copy(self, copy: PageCopy) -> None: ...

    def copies_done(self) -> int: ...


def _has_tokens(plan: ForwardPlan) -> bool:
    return plan.step.has_tokens


class OverlapLoop:
    """Launches step N + 1's forward pass before it waits for step N's samples.

    One call of `advance` does this, and finds forward N already launched:

        host:    plan and launch sample N | plan and launch forward N+1 | wait | commit N
        device:  forward N ........................................ | sample N | forward N+1 ...

    So forward N + 1 is planned without step N's tokens, and has placeholders for them. Sample N + 1
    is planned after step N's commit, so grammars, penalties and seeds see exact tokens.

    `should_run` may pad a plan, and keep an empty one, to match other schedulers'.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        device: Device,
        should_run: Callable[[ForwardPlan], bool] = _has_tokens,
    ) -> None:
        self.scheduler = scheduler
        self._copies = scheduler.kv.pool.copies
        self._device = device
        self._should_run = should_run
        self._launched: ForwardPlan | None = None  # and not yet sampled

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._launched and not self._copies.unsent

    def advance(self) -> Update:
        if not self._launched:
            self._launch_forward()
            return self.scheduler.report()
        sample_plan = self.scheduler.plan_sample(self._launched)
        pending = self._device.sample(sample_plan.step)
        self._launch_forward()
        return self.scheduler.commit(sample_plan, pending.result())

    def _launch_forward(self) -> None:
        copies_done = self._device.copies_done()
        plan = self.scheduler.plan_forward(copies_done)
        # Copies start here, between whole steps, because the MTP layer writes KV while sampling.
        for copy in self._copies.take(copies_done, plan.step.after_copy):
            self._device.copy(copy)
        self._launched = plan if self._should_run(plan) else None
        if self._launched:
            self._device.forward(plan.step)

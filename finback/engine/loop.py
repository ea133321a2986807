"""What a rank does once it is up. The first schedules; the others only run its steps."""

import gc
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from finback.config import PAGE, Options
from finback.engine.messages import Abort, Ready, Submit, ToEngine, Update
from finback.engine.planning import Plan
from finback.engine.sampler import Pending
from finback.engine.scheduler import Scheduler
from finback.engine.startup import start_rank
from finback.engine.step import Step, decode_step, encode_step


class Pipeline:
    """Launches step N + 1 before it waits for step N, so the device is never left without work."""

    def __init__(self, scheduler: Scheduler, launch: Callable[[Step], Pending]) -> None:
        self.scheduler, self._launch = scheduler, launch
        self._in_flight: tuple[Plan, Pending] | None = None

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._in_flight

    def advance(self) -> Update:
        previous, plan = self._in_flight, self.scheduler.plan()
        self._in_flight = (plan, self._launch(plan.step)) if plan else None
        if previous is None:
            return self.scheduler.report()
        return self.scheduler.commit(previous[0], previous[1].result())


def _serve(pipeline: Pipeline, requests: zmq.Socket, frontend: zmq.Socket) -> None:
    decode, encode = msgspec.msgpack.Decoder(ToEngine).decode, msgspec.msgpack.Encoder().encode
    while True:
        if pipeline.idle:
            requests.poll()
        while requests.poll(0):
            for message in decode(requests.recv()):
                if isinstance(message, Submit):
                    pipeline.scheduler.submit(message)
                elif isinstance(message, Abort):
                    pipeline.scheduler.abort(message.id)
                else:
                    pipeline.scheduler.pool.flush()
        frontend.send(encode(pipeline.advance()))


def run_rank(options: Options, rank: int, folder: Path, frontend: zmq.Socket) -> None:
    inbox = frontend.context.socket(zmq.PULL)
    inbox.bind(f"ipc://{folder}/rank{rank}")
    runner = start_rank(options, rank, folder / "group")
    gc.enable()
    while rank > 0:
        runner.launch(decode_step(inbox.recv()))
    followers = [frontend.context.socket(zmq.PUSH) for _ in range(1, options.tp_size)]
    for other, follower in enumerate(followers, start=1):
        follower.connect(f"ipc://{folder}/rank{other}")

    def launch(step: Step) -> Pending:
        message = encode_step(step) if followers else b""
        for follower in followers:
            follower.send(message)
        return runner.launch(step)

    pages, reuse = runner.cache.shape[2], not options.disable_radix_cache
    scheduler = Scheduler(runner.limits, pages, options.schedule_conservativeness, reuse)
    frontend.send(msgspec.msgpack.encode(Ready(pages * PAGE, runner.limits.max_length)))
    _serve(Pipeline(scheduler, launch), inbox, frontend)

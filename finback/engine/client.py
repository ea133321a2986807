"""The frontend's end of the engine: submit token ids, and have the results delivered."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec
import zmq

from finback.engine.cluster import network
from finback.engine.cluster.launcher import WATCH_SECONDS, Ranks
from finback.engine.messages import (
    FIRST_WEIGHT_VERSION,
    Abort,
    Command,
    Control,
    ControlReply,
    Failed,
    Finish,
    FlushCache,
    FromEngine,
    Load,
    Logprob,
    Pause,
    PauseMode,
    RankReport,
    Ready,
    Resume,
    StartProfile,
    StopProfile,
    Submit,
    ToEngine,
    Update,
    UpdateCommand,
    encode_batch,
)
from finback.engine.router import Router

# A backlog is delivered before any stream writes, so a frontend that falls behind sends fewer,
# larger chunks and catches up. After so long, HTTP gets its turn all the same.
BACKLOG_SECONDS = 0.05
STALL_SECONDS = 20  # of silence, after which a scheduler counts as unhealthy
STALLED_LOAD = 10**9  # open requests that the router is told such a scheduler has


@dataclass(slots=True)
class Output:
    """All that the engine has returned for one request."""

    wake: asyncio.Event  # is set when the request ends
    interval: int  # if it is not 0: also for the first token, and after each so many
    scheduler: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    weight_version: str = FIRST_WEIGHT_VERSION  # the newest that it has run on, or waits for
    submitted_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0
    first_token_at: float = 0
    last_token_at: float = 0


@dataclass
class Link:
    """The connection to one scheduler, and what is known of its state."""

    socket: zmq.Socket[bytes]
    ready: Ready
    load: Load = field(default_factory=Load)
    num_open: int = 0  # requests
    unanswered: set[int] = field(default_factory=set)  # ids of control calls
    # Since when it has had work and said nothing. Aborts are work too, so callers who give up
    # do not hide a hang.
    silent_since: float | None = None
    is_paused: bool = False

    def silence(self) -> float:
        return 0.0 if self.silent_since is None else time.monotonic() - self.silent_since

    def heard(self, now: float) -> None:
        """The scheduler has said something. It owes more only while it has work."""
        has_requests = self.num_open or self.load.running or self.load.waiting
        has_work = self.unanswered or (has_requests and not self.is_paused)
        self.silent_since = now if has_work else None


class EngineClient:
    """Routes requests to the schedulers, and gathers what they send back. `run` must be running.

    There is one scheduler for each data-parallel replica or attention group.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._options = ranks.placement.options
        self.ready: Ready | None = None  # all the pools together, and the least of the limits
        self.failure: str | None = None
        self.open: dict[int, Output] = {}
        self.on_first_token: Callable[[Output], None] = lambda _: None
        self._links: dict[int, Link] = {}  # by scheduler
        self._control_ids = itertools.count()
        self._controls: dict[int, asyncio.Future[None]] = {}  # those that are not yet answered
        self._reports: dict[int, asyncio.Queue[RankReport]] = {}  # by the id of an open `update`
        self._weight_version = FIRST_WEIGHT_VERSION
        self._wake = asyncio.Event()  # wakes `run`, for a message or a failure
        self._context = zmq.Context()
        self._updates = self._context.socket(zmq.PULL)
        network.bind(self._updates, ranks.placement.updates)
        if ranks.head:
            ranks.head.updates = network.bind(self._updates, network.endpoint(ranks.head.host))

    @property
    def load(self) -> Load:
        loads = (msgspec.structs.astuple(link.load) for link in self._links.values())
        return Load(*map(sum, zip(*loads, strict=True)))

    def loads(self) -> list[tuple[Load, int]]:
        """Each scheduler's, with the tokens in its pool."""
        return [(link.load, link.ready.pool_tokens) for _, link in sorted(self._links.items())]

    def silence(self) -> float:
        """The longest time for which a scheduler has had work, and has said nothing."""
        return max((link.silence() for link in self._links.values()), default=0.0)

    def submit(self, requests: list[tuple[Submit, Output]]) -> None:
        batches: dict[int, ToEngine] = defaultdict(list)
        links = [self._links[index] for index in range(len(self._links))]
        # A stalled scheduler looks idle once its callers have given up.
        handicaps = [STALLED_LOAD if link.silence() >= STALL_SECONDS else 0 for link in links]
        for submit, output in requests:
            num_open = [
                link.num_open + handicap for link, handicap in zip(links, handicaps, strict=True)
            ]
            output.scheduler = self._router.choose(submit, num_open)
            links[output.scheduler].num_open += 1
            output.weight_version = self._weight_version
            self.open[submit.id] = output
            batches[output.scheduler].append(submit)
        self._send(batches)

    def abort(self, ids: list[int]) -> None:
        batches: dict[int, ToEngine] = defaultdict(list)
        for request_id in ids:
            if output := self._close(request_id):
                batches[output.scheduler].append(Abort(request_id))
        self._send(batches)

    def flush(self) -> asyncio.Future[None]:
        """Have every scheduler forget its cached prefixes."""
        return self.control(FlushCache(), self._links)

    def profile(self, trace: str | None = None) -> asyncio.Future[None]:
        """Start profiling the first rank or, given a path, stop and write the trace there."""
        return self.control(StopProfile(trace) if trace else StartProfile(), [0])

    def pause(self, mode: PauseMode) -> asyncio.Future[None]:
        return self.control(Pause(mode), self._links)

    def resume(self, new_version: str | None) -> asyncio.Future[None]:
        """`new_version` is None if the weights have not changed."""
        if new_version is not None:
            self._weight_version = new_version
            for output in self.open.values():
                output.weight_version = new_version
        return self.control(Resume(new_weights=new_version is not None), self._links)

    async def update(self, command: UpdateCommand) -> RankReport:
        """Run it on every rank. The result has the first error, and the first lacking tensor.

        It may take any time while some rank reports progress.
        """
        # Longer than the ranks wait for a trainer, as their own errors say more.
        patience = self._options.dist_timeout + self._options.watchdog_timeout
        result = RankReport(next(self._control_ids), done=True)
        reports = self._reports[result.id] = asyncio.Queue[RankReport]()
        self._send_control(Control(result.id, command), self._links)
        num_running = self._options.num_ranks
        try:
            while num_running and not self.failure:
                report = await asyncio.wait_for(reports.get(), patience)
                num_running -= report.done
                result.error = result.error or report.error
                result.lacking = result.lacking or report.lacking
        except TimeoutError:
            flags = "--dist-timeout and --watchdog-timeout"
            result.error = result.error or f"a rank made no progress for {patience:g} s ({flags})"
        finally:
            del self._reports[result.id]
        return result

    def fail(self, cause: str) -> None:
        """End the engine."""
        self.failure = self.failure or cause
        self._wake.set()

    def control(self, command: Command, schedulers: Iterable[int]) -> asyncio.Future[None]:
        """Send a command at once, in order with the requests. The result need not be awaited.

        It is done when all those schedulers have answered, or the engine has stopped: `failure`
        tells which.
        """
        return self._send_control(Control(next(self._control_ids), command), schedulers)

    def _send_control(self, control: Control, schedulers: Iterable[int]) -> asyncio.Future[None]:
        batches: dict[int, ToEngine] = {scheduler: [control] for scheduler in schedulers}
        self._send(batches)
        for scheduler in batches:
            self._links[scheduler].unanswered.add(control.id)
        done = asyncio.get_running_loop().create_future()
        self._controls[control.id] = done
        self._finish_control(control.id)
        return done

    def _finish_control(self, control_id: int) -> None:
        """End the wait for a control call, unless an answer to it can still come."""
        owed = any(control_id in link.unanswered for link in self._links.values())
        if owed and not self.failure:
            return
        done = self._controls.pop(control_id)
        if not done.cancelled():
            done.set_result(None)

    def _send(self, batches: dict[int, ToEngine]) -> None:
        for scheduler, messages in batches.items():
            link = self._links[scheduler]
            link.socket.send(encode_batch(messages))
            link.silent_since = link.silent_since or time.monotonic()

    def _close(self, request: int) -> Output | None:
        if output := self.open.pop(request, None):
            self._links[output.scheduler].num_open -= 1
        return output

    def _connect(self, ready: Ready) -> None:
        socket = self._context.socket(zmq.PUSH)
        socket.sndhwm = 0  # sending never blocks the event loop
        network.connect(socket, ready.inbox)
        self._links[ready.scheduler] = Link(socket, ready)
        if len(self._links) == self._options.dp_size:
            all_ready = [self._links[index].ready for index in sorted(self._links)]
            pool_tokens = [each.pool_tokens for each in all_ready]
            max_length = min(each.max_length for each in all_ready)
            self._router = Router(pool_tokens)
            host_pool_tokens = sum(each.host_pool_tokens for each in all_ready)
            self.ready = Ready(
                sum(pool_tokens), max_length, gpu=ready.gpu, host_pool_tokens=host_pool_tokens
            )

    async def run(self, on_ready: Callable[[], None], on_update: Callable[[Update], None]) -> None:
        """Deliver results until the engine fails."""
        decode = msgspec.msgpack.Decoder(FromEngine).decode
        watcher = asyncio.create_task(self._watch())
        # zmq.asyncio would add over 0.1 ms to each token's way to its stream.
        loop = asyncio.get_running_loop()
        loop.add_reader(self._updates.fileno(), self._wake.set)
        delivering = 0.0  # seconds since the loop was last given a turn
        try:
            while not self.failure:
                if not network.has_message(self._updates):
                    self._wake.clear()
                    await self._wake.wait()
                    continue
                start = time.monotonic()
                message = decode(self._updates.recv())
                if isinstance(message, Failed):
                    self.failure = message.cause
                elif isinstance(message, Ready):
                    self._connect(message)
                    if self.ready:
                        on_ready()
                elif isinstance(message, ControlReply):
                    link = self._links[message.scheduler]
                    link.unanswered.remove(message.id)
                    link.is_paused = message.is_paused
                    link.heard(start)
                    self._finish_control(message.id)
                elif isinstance(message, RankReport):
                    if reports := self._reports.get(message.id):
                        reports.put_nowait(message)
                else:
                    self._deliver(message)
                    on_update(message)
                    delivering += time.monotonic() - start
                    if delivering > BACKLOG_SECONDS:
                        delivering = 0.0
                        await asyncio.sleep(0)
        finally:
            loop.remove_reader(self._updates.fileno())
            watcher.cancel()
            self.failure = self.failure or "the engine has stopped"
            for output in self.open.values():
                output.wake.set()
            self.open.clear()
            for control_id in list(self._controls):
                self._finish_control(control_id)
            for control_id, reports in self._reports.items():
                reports.put_nowait(RankReport(control_id, done=False, error=self.failure))
            self._context.destroy(linger=0)

    async def _watch(self) -> None:
        while not (death := self.ranks.death() or self._hang()):
            await asyncio.sleep(WATCH_SECONDS)
        await asyncio.sleep(WATCH_SECONDS)  # a rank's last message says more than its status does
        self.fail(death)

    def _hang(self) -> str | None:
        timeout = self._options.watchdog_timeout
        if self.silence() > timeout:
            return f"a step took more than {timeout:g} s (--watchdog-timeout)"
        return None

    def _deliver(self, update: Update) -> None:
        """Results for an aborted request may still arrive."""
        link = self._links[update.scheduler]
        find = self.open.get
        now = time.monotonic()
        link.load = update.load
        for request, count in update.cached_tokens.items():
            if output := find(request):
                output.cached_tokens = count
                output.admitted_at = now
        for request, logprobs in update.prompt_logprobs.items():
            if output := find(request):
                output.prompt_logprobs += logprobs
        for request, logprobs in update.logprobs.items():
            if output := find(request):
                output.logprobs += logprobs
        for request, token in zip(update.ids, update.tokens, strict=True):
            if output := find(request):
                output.tokens.append(token)
                output.last_token_at = now
                if not output.first_token_at:
                    output.first_token_at = now
                    self.on_first_token(output)
                if output.interval and (len(output.tokens) - 1) % output.interval == 0:
                    output.wake.set()
        for request, reason in update.finished.items():
            if output := self._close(request):
                output.finish = reason
                output.wake.set()
        link.heard(now)

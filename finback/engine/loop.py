"""What a rank does. The first of each attention group schedules, and the others follow it."""

import gc
from collections.abc import Iterator
from functools import partial
from typing import assert_never

import msgspec
import numpy as np
import zmq

from finback.config import Options
from finback.config.roofline import GPUS, known_gpu
from finback.engine.cluster import network
from finback.engine.cluster.launcher import Placement
from finback.engine.held import HeldRequests
from finback.engine.messages import (
    Abort,
    Control,
    ControlReply,
    Finish,
    FlushCache,
    FromEngine,
    Pause,
    PauseMode,
    Ready,
    Resume,
    StartProfile,
    StopProfile,
    Submit,
    ToEngine,
    UpdateCommand,
    decode_batch,
)
from finback.engine.runner.profiling import Profiler
from finback.engine.runner.runner import Runner
from finback.engine.runner.transfer import PendingOutput
from finback.engine.scheduler.forward_step import ForwardPlan
from finback.engine.scheduler.grammar import GrammarCompiler
from finback.engine.scheduler.overlap import OverlapLoop
from finback.engine.scheduler.scheduler import Scheduler
from finback.engine.startup.rendezvous import join_ranks
from finback.engine.startup.start import start_rank
from finback.engine.step import (
    Extent,
    ForwardStep,
    PageCopy,
    SampleStep,
    ToFollower,
    decode_step,
    encode_step,
)
from finback.engine.updater import Updater
from finback.models.footprint import rank_costs

IDLE_MILLISECONDS = 2  # between looks at compiling grammars, or at other attention groups


def _follow(runner: Runner, inbox: zmq.Socket, updater: Updater | None) -> None:
    while True:
        message = decode_step(inbox.recv())
        if isinstance(message, ForwardStep):
            runner.forward(message)
        elif isinstance(message, SampleStep):
            runner.sample(message)
        elif isinstance(message, PageCopy):
            runner.copy(message)
        else:
            assert updater and isinstance(message.command, UpdateCommand)
            updater.start(message.id, message.command)


class GroupRunner:
    """Runs each half of a step on every rank of an attention group."""

    def __init__(self, runner: Runner, followers: list[zmq.Socket]) -> None:
        self._runner = runner
        self._followers = followers

    def tell_followers(self, message: ToFollower) -> None:
        if self._followers:
            data = encode_step(message)
            for follower in self._followers:
                follower.send(data)

    def forward(self, step: ForwardStep) -> None:
        self.tell_followers(step)
        self._runner.forward(step)

    def sample(self, step: SampleStep) -> PendingOutput:
        self.tell_followers(step)
        return self._runner.sample(step)

    def copy(self, copy: PageCopy) -> None:
        self.tell_followers(copy)
        self._runner.copy(copy)

    def copies_done(self) -> int:
        """This rank's count does for all, as it only decides when a step is worth launching."""
        return self._runner.copies_done()

    def should_run(self, plan: ForwardPlan) -> bool:
        """With DP attention the groups meet in every MLP, so all run the same shapes, or none."""
        extent = self._runner.inputs.extent(plan.step)
        schedulers = self._runner.model.groups.dp_cpu
        if schedulers.size > 1:
            own = [*extent, plan.num_next_drafts, plan.draft_batch_size]
            tokens, prefill_pages, num_next_drafts, draft_batch_size = schedulers.all_reduce_max(
                own
            )
            extent = Extent(tokens, prefill_pages)
            plan.num_next_drafts = num_next_drafts
            plan.draft_batch_size = draft_batch_size
        plan.step.padded_to = extent
        return extent.tokens > 0 or plan.step.has_tokens


def _new_scheduler(options: Options, runner: Runner) -> Scheduler:
    costs = rank_costs(options.model_config(), options.parallel, runner.dtype, runner.cache_dtype)
    gpu = known_gpu(runner.device_name) or GPUS["h100"]
    return Scheduler(
        runner.limits,
        runner.cache.num_pages,
        options.schedule_conservativeness,
        prefix_caching=not options.disable_radix_cache,
        # The sum and not the larger, as kernels overlap reading and arithmetic only in part.
        step_seconds=lambda tokens: np.add(*costs.times(gpu, tokens)),
        chunk_seconds=partial(costs.chunk_seconds, gpu),
        host_pages=runner.host_cache.num_pages,
    )


class Leader:
    """Takes the frontend's messages between steps, and sends it an update after each."""

    def __init__(
        self,
        options: Options,
        runner: Runner,
        followers: list[zmq.Socket],
        frontend: zmq.Socket,
        index: int,
        updater: Updater | None = None,
    ) -> None:
        """`index` is its scheduler's, among all of the server's."""
        self.scheduler = _new_scheduler(options, runner)
        self._group = GroupRunner(runner, followers)
        self._loop = OverlapLoop(self.scheduler, self._group, self._group.should_run)
        self._compiler = GrammarCompiler(options.tokenizer_folder(), runner.limits.vocab)
        self._profiler = Profiler()
        self._updater = updater
        self._held: HeldRequests | None = None  # from a `Pause` to its `Resume`
        self._pausing: int | None = None  # the id of a `Pause` that is not yet answered
        self._in_lockstep = options.parallel.attn_dp_size > 1
        self._frontend = frontend
        self._index = index
        self._encode = msgspec.msgpack.Encoder().encode

    def send(self, message: FromEngine) -> None:
        self._frontend.send(self._encode(message))

    def serve(self, inbox: zmq.Socket) -> None:
        while True:
            has_news = not self.scheduler.idle or self._pausing is not None
            for data in self._read_inbox(inbox):
                has_news = True
                self._receive(decode_batch(data))
            failed = self._submit_compiled()
            update = self._loop.advance()
            if has_news or failed or not self.scheduler.idle:
                update.scheduler = self._index
                update.finished = update.finished | failed
                update.load.waiting += len(self._compiler.pending)
                update.load.waiting_tokens += self._compiler.prompt_tokens
                if self._held:
                    update.load.waiting += len(self._held)
                    update.load.waiting_tokens += self._held.prompt_tokens
                self.send(update)
            # In lock-step the loop runs padding for as long as another group has tokens.
            if self._pausing is not None and self._loop.idle and not self._compiler.pending:
                self._reply(self._pausing)
                self._pausing = None

    def _read_inbox(self, inbox: zmq.Socket) -> Iterator[bytes]:
        """Every batch of messages that has arrived. An idle scheduler first waits for one."""
        if self._loop.idle:
            if self._in_lockstep or self._compiler.pending:
                inbox.poll(IDLE_MILLISECONDS)
            else:
                yield inbox.recv()
        while network.has_message(inbox):
            yield inbox.recv()

    def _receive(self, messages: ToEngine) -> None:
        for message in messages:
            match message:
                case Submit() if self._held is not None:
                    self._held.add(message)
                case Submit(grammar=None):
                    self.scheduler.submit(message)
                case Submit():
                    self._compiler.add(message)
                case Abort():
                    self._compiler.abort(message.id)
                    self.scheduler.abort(message.id)
                    if self._held:
                        self._held.abort(message.id)
                case Control():
                    self._run(message)
                case _:
                    assert_never(message)

    def _run(self, control: Control) -> None:
        match command := control.command:
            case FlushCache():
                self.scheduler.kv.flush()
            case StartProfile():
                self._profiler.start()
            case StopProfile():
                self._profiler.stop(command.trace)
            case Pause():
                self._pause(command.mode)
                self._pausing = control.id
                return
            case Resume():
                self._resume(command.new_weights)
            case _:
                assert self._updater
                self._group.tell_followers(control)
                self._updater.start(control.id, command)
        self._reply(control.id)

    def _reply(self, control_id: int) -> None:
        self.send(ControlReply(control_id, self._index, is_paused=self._held is not None))

    def _pause(self, mode: PauseMode) -> None:
        self._held = self._held or HeldRequests()
        self.scheduler.is_paused = mode != "drain"
        if mode == "retract":
            self.scheduler.retract_all()

    def _resume(self, new_weights: bool) -> None:
        if new_weights:  # not earlier, as a request that ends in the pause caches its pages
            self.scheduler.outdate_cache()
        self.scheduler.is_paused = False
        held: ToEngine = list(self._held or ())
        self._held = None
        self._receive(held)

    def _submit_compiled(self) -> dict[int, Finish]:
        """Pass on the requests whose grammars are ready. Returns those whose grammars failed."""
        failed: dict[int, Finish] = {}
        for submit, matcher in self._compiler.finished():
            if matcher:
                self.scheduler.submit(submit, matcher)
            else:
                failed[submit.id] = "grammar failed"
        return failed


def _new_updater(
    place: Placement, process: int, runner: Runner, context: zmq.Context
) -> Updater | None:
    if not place.options.enable_weight_updates:
        return None
    frontend = context.socket(zmq.PUSH)
    network.connect(frontend, place.updates)
    return Updater(place.options, runner, process, frontend)


def run_rank(place: Placement, process: int, frontend: zmq.Socket) -> None:
    """It never returns."""
    inbox = frontend.context.socket(zmq.PULL)
    endpoint = network.endpoint(place.host) if place.host else f"ipc://{place.folder}/rank{process}"
    address = network.bind(inbox, endpoint)
    join = partial(join_ranks, place, process)
    runner = start_rank(place.options, process, join, place.shared_memory)
    updater = _new_updater(place, process, runner, frontend.context)
    gc.enable()
    group = runner.model.groups.attn_tp
    addresses = group.all_gather_text(address, runner.device)
    if group.rank > 0:
        _follow(runner, inbox, updater)

    followers = []
    for follower_address in addresses[1:]:
        followers.append(frontend.context.socket(zmq.PUSH))
        network.connect(followers[-1], follower_address)
    index = process // group.size
    leader = Leader(place.options, runner, followers, frontend, index, updater)
    ready = Ready(
        pool_tokens=leader.scheduler.kv.pool_tokens,
        max_length=runner.limits.max_length,
        scheduler=index,
        inbox=address,
        gpu=runner.device_name,
        host_pool_tokens=runner.host_cache.num_pages * runner.limits.page_tokens,
    )
    leader.send(ready)
    leader.serve(inbox)

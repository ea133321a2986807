"""What a rank does. The first of each attention group schedules; the others only run its steps."""

import gc
from functools import partial

import msgspec
import numpy as np
import torch
import zmq

from finback.config import PAGE, Options
from finback.config.roofline import GPUS, known_gpu
from finback.engine.cluster import network
from finback.engine.cluster.launcher import Placement
from finback.engine.messages import Abort, Finish, Profile, Ready, Submit, ToEngine, decode_batch
from finback.engine.runner.profiling import start_profiler, stop_profiler
from finback.engine.runner.runner import Runner
from finback.engine.runner.transfer import Pending
from finback.engine.scheduler.forward_step import Plan
from finback.engine.scheduler.grammar import Compiler
from finback.engine.scheduler.overlap import OverlapLoop
from finback.engine.scheduler.scheduler import Scheduler
from finback.engine.startup.rendezvous import join_ranks
from finback.engine.startup.start import start_rank
from finback.engine.step import ForwardStep, SampleStep, decode_step, encode_step
from finback.models.footprint import rank_costs

IDLE_MILLISECONDS = 2  # between looks at compiling grammars, or at other attention groups


class Leader:
    """A runner that first passes each half of a step to the other ranks of its group."""

    def __init__(self, runner: Runner, followers: list[zmq.Socket]) -> None:
        self._runner, self._followers = runner, followers

    def _tell(self, half: ForwardStep | SampleStep) -> None:
        message = encode_step(half) if self._followers else b""
        for follower in self._followers:
            follower.send(message)

    def forward(self, step: ForwardStep) -> None:
        self._tell(step)
        self._runner.forward(step)

    def draw(self, draw: SampleStep) -> Pending:
        self._tell(draw)
        return self._runner.draw(draw)

    def agree(self, plan: Plan) -> bool:
        """Attention groups meet in every MLP, so all run the same shapes, or none runs."""
        own = [*self._runner.batches.extent(plan.step), plan.passes, plan.sequences]
        if (dp_cpu := self._runner.model.groups.dp_cpu).size > 1:
            own = dp_cpu.all_reduce_max(own)
        plan.step.padded_to, (plan.passes, plan.sequences) = own[:2], own[2:]
        return own[0] > 0


def _scheduler(options: Options, runner: Runner) -> Scheduler:
    pages, reuse = runner.cache.num_pages, not options.disable_radix_cache
    scheduler = partial(Scheduler, runner.limits, pages, options.schedule_conservativeness, reuse)
    if not runner.limits.drafts:
        return scheduler()
    costs = rank_costs(options.model_config(), options.parallel, torch.bfloat16)
    gpu = known_gpu(runner.device_name)
    # The sum and not the larger, as kernels overlap reading and arithmetic only in part.
    return scheduler(lambda tokens: np.add(*costs.times(gpu or GPUS["h100"], tokens)))


def _take(messages: ToEngine, scheduler: Scheduler, compiler: Compiler) -> None:
    for message in messages:
        if isinstance(message, Submit):
            (compiler.add if message.grammar else scheduler.submit)(message)
        elif isinstance(message, Abort):
            compiler.abort(message.id)
            scheduler.abort(message.id)
        elif isinstance(message, Profile):
            stop_profiler(message.trace) if message.trace else start_profiler()
        else:
            scheduler.pool.flush()


def _admit_compiled(scheduler: Scheduler, compiler: Compiler) -> dict[int, Finish]:
    """Returns the requests that end here."""
    failed: dict[int, Finish] = {}
    for submit, matcher in compiler.finished():
        if matcher:
            scheduler.submit(submit, matcher)
        else:
            failed[submit.id] = "grammar failed"
    return failed


def _serve(
    pipeline: OverlapLoop, compiler: Compiler, inbox: zmq.Socket, frontend: zmq.Socket,
    number: int, lockstep: bool,
) -> None:  # fmt: skip
    encode = msgspec.msgpack.Encoder().encode
    scheduler = pipeline.scheduler
    while True:
        if pipeline.idle:
            inbox.poll(IDLE_MILLISECONDS if lockstep or compiler.pending else None)
        news = not scheduler.idle
        while inbox.poll(0):
            news = True
            _take(decode_batch(inbox.recv()), scheduler, compiler)
        failed = _admit_compiled(scheduler, compiler)
        update = pipeline.advance()
        if news or failed or not scheduler.idle:
            update.load.waiting += len(compiler.pending)
            update.load.waiting_tokens += compiler.prompt_tokens
            update.scheduler, update.finished = number, update.finished | failed
            frontend.send(encode(update))


def run_rank(place: Placement, process: int, frontend: zmq.Socket) -> None:
    options, inbox = place.options, frontend.context.socket(zmq.PULL)
    address = network.endpoint(place.host) if place.host else f"ipc://{place.folder}/rank{process}"
    address = network.bind(inbox, address)
    runner = start_rank(options, process, partial(join_ranks, place, process))
    gc.enable()
    group = runner.model.groups.attn_tp
    addresses = group.all_gather_text(address, runner.device)
    while group.rank > 0:
        if isinstance(half := decode_step(inbox.recv()), ForwardStep):
            runner.forward(half)
        else:
            runner.draw(half)
    followers = [frontend.context.socket(zmq.PUSH) for _ in addresses[1:]]
    for follower, other in zip(followers, addresses[1:], strict=True):
        network.connect(follower, other)
    leader, scheduler = Leader(runner, followers), _scheduler(options, runner)
    compiler = Compiler(options.tokenizer_folder(), runner.limits.vocab)
    number, pool = process // group.size, scheduler.pool.size * PAGE
    ready = Ready(pool, runner.limits.max_length, number, address, runner.device_name)
    frontend.send(msgspec.msgpack.encode(ready))
    pipeline = OverlapLoop(scheduler, leader, leader.agree)
    _serve(pipeline, compiler, inbox, frontend, number, lockstep=options.parallel.attn_dp_size > 1)

"""Time single steps of one rank on a GPU, with random weights, no HTTP and no collectives.

    python -m benchmarks.steps benchmarks/configs/DeepSeek-V2-Lite 1x256 32x640 1x0+7288 [--profile]

A step is REQUESTSxCACHED, one decode each, or REQUESTSxCACHED+NEW for prompt chunks, or
REQUESTSxCACHED~DRAFTS. The server's flags may follow: with --tp it runs the first rank's share.
With --penalised every request has a repetition penalty.
Each floor is worked out from the experts that the steps really used.
"""

import argparse
import re
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from finback.config import Options
from finback.config.roofline import GPUS, known_gpu
from finback.config.windows import Window
from finback.distributed.groups import Groups
from finback.engine.messages import Sampling, Submit
from finback.engine.runner.graphs import Graphs, Job
from finback.engine.runner.profiling import Profiler
from finback.engine.runner.runner import Runner
from finback.engine.runner.transfer import PendingOutput
from finback.engine.scheduler.forward_step import build_forward_plan
from finback.engine.scheduler.kv_manager import KVManager
from finback.engine.scheduler.request import Request
from finback.engine.scheduler.sample_step import build_sample_plan
from finback.engine.scheduler.table import RequestTable
from finback.engine.startup import start as startup
from finback.engine.startup.defaults import choose_device
from finback.engine.step import ForwardStep, SampleStep
from finback.layers import moe
from finback.models.decoder import Decoder
from finback.models.footprint import rank_costs
from finback.server.flags import parse_options

MIN_TIMED_STEPS = 3
ROUTED_STEPS = 100  # over which the experts that are hit are averaged
SECONDS = 0.25
RNG = np.random.default_rng(0)


def start(options: Options) -> Runner:
    def with_whole_embedding(*arguments):
        """With a rank's own share alone, most tokens would be zero and route alike."""
        model = Decoder(*arguments)
        size = (model.vocabulary.size, model.vocabulary.embedding.shape[1])
        table = model.vocabulary.embedding.new_empty(size).normal_()
        model.vocabulary.embed = lambda tokens: table.index_select(0, tokens)
        return model

    builder = with_whole_embedding if options.tp_size > 1 else Decoder
    alone = choose_device(Options(options.model_path), 0)
    with mock.patch.multiple(startup, Decoder=builder, choose_device=lambda *_: alone):
        runner = startup.start_rank(options, 0, lambda _: Groups.unconnected(options.parallel))
    fill_cache(runner)
    return runner


def pages_for(runner: Runner, window: Window) -> range:
    """Tables that lay a page out differently must not read each other's, so each gets half."""
    pages = range(runner.cache.num_pages)
    if runner.limits.page_span == 1:
        return pages
    return pages[len(pages) // 2 :] if window else pages[: len(pages) // 2]


def fill_cache(runner: Runner) -> None:
    """Real values draw more power than zeros, which lowers the clock."""
    layers = zip(runner.model.cache_specs(runner.cache_dtype), runner.cache.layers, strict=True)
    for specs, tensors in layers:
        for spec in specs:
            pages = pages_for(runner, spec.window)
            for piece in tensors[spec.name][pages.start : pages.stop].split(
                2**27 // spec.page_bytes
            ):
                if piece.dtype in (torch.uint8, torch.int8):
                    piece.random_(0x30, 0x40)  # a rounded row: finite as any of its types
                else:
                    piece.copy_(torch.empty_like(piece, dtype=runner.dtype).normal_(std=0.5))


def make_step(
    runner: Runner, sampling: Sampling, count: int, cached: int, new: int, drafts: int
) -> tuple[ForwardStep, SampleStep]:
    limits = replace(runner.limits, running=count, max_length=cached + new + drafts + 1)
    table = RequestTable(limits)
    kv = KVManager(table, limits, runner.cache.num_pages)
    for window, each in zip(limits.windows, kv.page_tables, strict=True):
        pages = pages_for(runner, window)
        # A window reads only its last few entries, so its table may name more pages than there are.
        repeats = bool(window) and each.pages.size > len(pages)
        each.pages[:] = pages.start + RNG.choice(len(pages), each.pages.shape, replace=repeats)
    for index in range(count):
        prompt = RNG.integers(limits.vocab, size=cached + new).tolist()
        request = Request(Submit(index, prompt, sampling), index, None)
        table.add(request, num_computed=cached + new + drafts)
    if new == 1:  # with batch invariance, only a token past its prompt is decoded
        table.prompt_length[:] = cached
    plan = build_forward_plan(
        table,
        kv,
        limits,
        rows=np.arange(count),
        counts=np.full(count, new + drafts),
        num_drafts=np.full(count, drafts),
        num_next_drafts=max(drafts, 1),
    )
    return plan.step, build_sample_plan(table, kv, limits, plan).step


def launch(runner: Runner, step: ForwardStep, sample_step: SampleStep) -> PendingOutput:
    step.tokens = RNG.integers(runner.limits.vocab, size=len(step.tokens))
    runner.forward(step)
    pending = runner.sample(sample_step)
    sample_step.histories = None  # only a request's first sample step has them
    return pending


def milliseconds(runner: Runner, step: ForwardStep, sample_step: SampleStep) -> float:
    """The mean over steps that are launched one ahead, from the end of the first.

    The GPU keeps the time. A step of over a thousand launches fills the driver's queue, so the
    host may learn of one step's end only when the next is well under way.
    """
    launch(runner, step, sample_step).result()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    pending = launch(runner, step, sample_step)
    start.record()
    deadline = time.perf_counter() + SECONDS
    count = 0
    while count < MIN_TIMED_STEPS or time.perf_counter() < deadline:
        previous = pending
        pending = launch(runner, step, sample_step)
        end.record()
        previous.result()
        count += 1
    end.synchronize()
    return start.elapsed_time(end) / count


def experts_hit(runner: Runner, step: ForwardStep) -> float:
    """The share of this rank's routed experts that a layer uses, over 100 steps of new tokens."""
    route = moe.route
    hits = []

    def noting(logits, bias, slots, routing, held, logit_bias):
        ids, weights = route(logits, bias, slots, routing, held, logit_bias)
        used = torch.zeros(len(held) + 1, device=ids.device)
        hits.append(used.index_fill_(0, ids[:, : routing.top_k].flatten().long() + 1, 1)[1:].mean())
        return ids, weights

    forward = runner.forward_job(runner.inputs.stage(step))
    graph = Graphs()
    shares = []
    with mock.patch.object(moe, "route", noting), torch.inference_mode():
        graph.capture([Job(0, lambda: hits.clear() or forward.run())])
        for _ in range(ROUTED_STEPS):
            step.tokens = RNG.integers(runner.limits.vocab, size=len(step.tokens))
            runner.inputs.stage(step)
            graph.captured[0].replay()
            shares.append(torch.stack(hits).mean())
    return float(torch.stack(shares).mean())


def floor_seconds(
    options: Options, runner: Runner, size: tuple[int, ...], hit: float | None
) -> float:
    count, cached, new, drafts = size
    config = options.model_config()
    gpu = known_gpu(torch.cuda.get_device_name()) or GPUS["h100"]

    def costs(**changes):
        changed = replace(config.without_drafter, **changes)
        return rank_costs(changed, options.parallel, runner.dtype, runner.cache_dtype)

    if new > 1:
        longer, shorter = (costs().prefill_seconds(gpu, n, count) for n in (cached + new, cached))
        return max(longer - shorter, costs().decode_seconds(gpu, count * new, count * cached))
    seconds = costs().decode_seconds(gpu, count * (1 + drafts), count * cached, hit)
    if config.mtp_layer:
        # Each pass is one layer and the head. The first takes all of the step's tokens.
        layer = costs(layers=(config.mtp_layer,))
        seconds += layer.decode_seconds(gpu, count * (1 + drafts), count * cached)
        seconds += max(drafts - 1, 0) * layer.decode_seconds(gpu, count, count * cached)
    if config.dspark:
        block = max(config.dspark.block, config.max_drafts)
        stages = costs(layers=config.dspark.stages)
        seconds += stages.decode_seconds(gpu, count * block, count * cached)
    return seconds


def report(
    options: Options, runner: Runner, text: str, sampling: Sampling, floors: bool, profile: bool
) -> None:
    count, cached, new, drafts = re.fullmatch(r"(\d+)x(\d+)(?:\+(\d+))?(?:~(\d+))?", text).groups()
    size = (int(count), int(cached), int(new or 1), int(drafts or 0))
    step, sample_step = make_step(runner, sampling, *size)
    spent = milliseconds(runner, step, sample_step)
    line = f"{text:16} {spent:8.3f} ms"
    if floors:
        hit = (
            experts_hit(runner, step) if options.model_config().routings and size[2] == 1 else None
        )
        floor = 1000 * floor_seconds(options, runner, size, hit)
        line += f"  floor {floor:.2f} ms, {floor / spent:.0%}" + (
            f"; experts {hit:.1%}" if hit else ""
        )
    print(line, flush=True)
    if profile:
        profiler = Profiler()
        profiler.start()
        for pending in [launch(runner, step, sample_step) for _ in range(3)]:
            pending.result()
        profiler.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--floors", action="store_true", help="give each step's share of its floor")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    parser.add_argument("--penalised", action="store_true", help="add a repetition penalty")
    args, flags = parser.parse_known_args()
    fixed = ["--load-format", "dummy", "--disable-hierarchical-cache"]
    options = parse_options(["--model-path", args.model, *fixed, *flags])
    runner = start(options)
    print(f"KV pool: {runner.cache.num_pages * runner.limits.page_tokens} tokens")
    sampling = Sampling(100, repetition_penalty=1.05 if args.penalised else 1.0)
    for text in args.sizes:
        report(options, runner, text, sampling, args.floors, args.profile)

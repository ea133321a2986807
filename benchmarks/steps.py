"""Time single steps of the runner on a GPU, with random weights and no HTTP.

    python -m benchmarks.steps benchmarks/configs/DeepSeek-V2-Lite 1x256 32x640 1x0+7288 [--profile]

A step is REQUESTSxCACHED, one decode each, or REQUESTSxCACHED+NEW for prompt chunks. The
server's flags may follow.
"""

import argparse
import re
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from finback.config import PAGE
from finback.engine.runner import Runner
from finback.engine.startup import start_rank
from finback.engine.step import Step
from finback.logs import set_up_logging
from finback.server.flags import parse_options


def make_step(runner: Runner, size: str) -> Step:
    count, cached, new = [*map(int, re.split("[x+]", size)), 1][:3]
    rng, nothing = np.random.default_rng(0), np.zeros(0, int)
    return Step(
        starts=np.full(count, cached),
        counts=np.full(count, new),
        pages=rng.permutation(runner.cache.shape[2])[: count * -(-(cached + new) // PAGE)],
        tokens=rng.integers(runner.limits.vocab, size=count * new),
        sample_at=np.arange(1, count + 1) * new - 1,
        sample_rows=np.arange(count),
        settings=np.zeros((count, 4)),
        keys=np.zeros((count, 2), int),
        logprob_samples=nothing,
        score_at=nothing,
        score_tokens=nothing,
    )


def milliseconds(runner: Runner, step: Step, seconds: float = 0.15) -> float:
    """The mean over steps that are launched one ahead, as the scheduler does."""
    runner.launch(step).result()
    start, count, pending = time.perf_counter(), 1, runner.launch(step)
    while time.perf_counter() < start + seconds:
        pending, previous = runner.launch(step), pending
        previous.result()
        count += 1
    pending.result()
    return 1000 * (time.perf_counter() - start) / count


def profile(runner: Runner, step: Step) -> None:
    """Kernels start early and wait, so each is charged from the end of the one before it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for pending in [runner.launch(step) for _ in range(3)]:
            pending.result()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    events = events[len(events) // 3 - 1 :]
    spent, calls = Counter[str](), Counter[str]()
    for before, event in pairwise(events):
        name = f"{event.name[:28]} after {before.name[:16]}"
        spent[name] += event.time_range.end - before.time_range.end
        calls[name] += 1
    for name, total in spent.most_common(20):
        print(f"    {total / 2:9.0f} us  {calls[name] // 2:4} x {total / calls[name]:8.1f}  {name}")


def start(model: str, *flags: str) -> Runner:
    options = parse_options(["--model-path", model, "--load-format", "dummy", *flags])
    runner = start_rank(options, 0, Path())
    # Real values draw more power than zeros, which lowers the clock.
    for piece in runner.cache.view(-1).split(2**27):
        piece.copy_(torch.empty_like(piece, dtype=runner.dtype).normal_(std=0.5))
    return runner


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    args, flags = parser.parse_known_args()
    set_up_logging("info")
    runner = start(args.model, *flags)
    for size in args.sizes:
        step = make_step(runner, size)
        print(f"{size:16} {milliseconds(runner, step):8.3f} ms", flush=True)
        if args.profile:
            profile(runner, step)

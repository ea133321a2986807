"""The scheduler and a runner in the test's own process."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

from finback.config import Options
from finback.engine.messages import Sampling, Submit
from finback.engine.scheduler.overlap import OverlapLoop
from finback.engine.scheduler.scheduler import Scheduler
from finback.engine.startup.start import start_rank


def start_runner(folder, **options):
    return start_rank(Options(str(folder), **options))


def pipeline_of(runner, reuse=True, pages=None, host_pages=None, **limits):
    """The scheduler may be given fewer pages and lower `limits` than the runner has."""
    pages = pages or runner.cache.num_pages
    host_pages = runner.host_cache.num_pages if host_pages is None else host_pages
    scheduler = Scheduler(replace(runner.limits, **limits), pages, 0, reuse, host_pages=host_pages)
    return OverlapLoop(scheduler, runner)


def run(pipeline, arrivals):
    """`arrivals` maps a step's number to the requests that come before it. Results are by id."""
    results = defaultdict(
        lambda: SimpleNamespace(tokens=[], logprobs=[], prompt_logprobs=[], lengths=[])
    )
    step = 0
    while step <= max(arrivals) or not pipeline.idle:
        for submit in arrivals.get(step, []):
            pipeline.scheduler.submit(submit)
        update, step = pipeline.advance(), step + 1
        for request, token in zip(update.ids, update.tokens, strict=True):
            results[request].tokens.append(token)
        for request in set(update.ids):
            results[request].lengths.append(len(results[request].tokens))
        for request, logprobs in update.logprobs.items():
            results[request].logprobs += logprobs
        for request, logprobs in update.prompt_logprobs.items():
            results[request].prompt_logprobs += logprobs
        for request, cached in update.cached_tokens.items():
            results[request].cached = cached
        for request, reason in update.finished.items():
            results[request].finish = reason
            results[request].last_step = step
    return results


def answer(folder, **options):
    runner = start_runner(folder, dtype="float32", max_total_tokens=256, **options)
    return run(pipeline_of(runner), {0: [Submit(0, [3, 4], Sampling(5))]})[0].tokens

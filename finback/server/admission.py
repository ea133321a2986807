"""The bound on waiting sequences.

A refusal must come before a stream begins, so the frontend judges what the schedulers will admit.
"""

import math
from collections.abc import Iterable
from itertools import chain

from finback.config import PAGE, Options
from finback.engine.client import EngineClient
from finback.engine.scheduler.admission import MAX_RESERVED_TOKENS, RESERVED_SHARE
from finback.server.errors import ApiError
from finback.server.generation import Generation
from finback.server.jobs import Job


def _count_startable(options: Options, engine: EngineClient, jobs: Iterable[Job]) -> int:
    """How many of the jobs, in order, find a row and their pages."""
    assert engine.ready
    load = engine.load
    rows = options.max_running_requests * options.replicas - load.running
    free_tokens = engine.ready.pool_tokens - load.used_tokens
    share = min(RESERVED_SHARE * options.schedule_conservativeness, 1.0)
    count = 0
    for job in jobs:
        prompt = len(job.submit.prompt)
        if job.sample and not options.disable_radix_cache:
            prompt %= PAGE  # the first sample holds the full pages
        tokens = prompt + share * min(job.submit.sampling.max_tokens, MAX_RESERVED_TOKENS)
        free_tokens -= math.ceil(tokens / PAGE) * PAGE
        if count == rows or free_tokens < 0:
            break
        count += 1
    return count


def check_queue(
    options: Options, engine: EngineClient, generations: Iterable[Generation], jobs: list[Job]
) -> None:
    most = options.max_queued_requests
    if most is None or len(engine.open) + len(jobs) <= most:
        return
    load = engine.load
    queued = len(engine.open) - load.running + len(jobs)
    if queued > most and not load.waiting:
        on_their_way = (
            choice.job
            for generation in generations
            for choice in generation.choices
            if not choice.output.admitted_at and not choice.aborted
        )
        queued -= _count_startable(options, engine, chain(on_their_way, jobs))
    if queued > most:
        raise ApiError("the request queue is full: try again later", status=503)

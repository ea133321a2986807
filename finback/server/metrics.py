"""The figures behind /metrics and the status line."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from finback.engine.client import EngineClient, Output
from finback.engine.messages import Load, Update
from finback.server.jobs import Job

RATE_SECONDS = 5
# From 1 ms to 800 s. No bucket is more than a third wider than the one before it.
STEPS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
BUCKETS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in STEPS]
BUCKETS += [1000, 2000, 5000]


class _Step(NamedTuple):
    time: float
    tokens: int
    accepted_drafts: int
    prefill_tokens: int


class Metrics:
    """One server's Prometheus registry, and the recent steps that its rates come from."""

    def __init__(self, prefix: str, model: str, engine: EngineClient) -> None:
        self.registry = CollectorRegistry()
        self.steps = 0  # that gave tokens
        self._engine = engine
        self._model = model
        self._recent: deque[_Step] = deque()
        self._token_count = 0
        self._draft_count = 0
        self._prompt_count = 0
        self._cached_count = 0
        self._counted_load = Load()
        engine.on_first_token = self._count_first_token

        def counter(name: str, meaning: str) -> Counter:
            family = Counter(f"{prefix}:{name}", meaning, ["model_name"], registry=self.registry)
            return family.labels(model)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            family = Gauge(f"{prefix}:{name}", meaning, ["model_name"], registry=self.registry)
            family.labels(model).set_function(read)

        def histogram(name: str, meaning: str) -> Histogram:
            name = f"{prefix}:{name}_seconds"
            labels = ["model_name"]
            family = Histogram(name, meaning, labels, registry=self.registry, buckets=BUCKETS)
            return family.labels(model)

        self._queued = histogram("queue_time", "From arrival to admission")
        self._first = histogram("time_to_first_token", "From arrival to the first token")
        self._gaps = histogram("inter_token_latency", "A sequence's mean gap between tokens")
        self._whole = histogram("e2e_request_latency", "From arrival to the last token")
        self._requests = counter("num_requests_total", "Sequences submitted")
        self._aborted = counter("num_aborted_requests_total", "Sequences given up before their end")
        self._errors = Counter(
            f"{prefix}:num_request_errors_total",
            "Requests that got an error, as a status or in their stream",
            ["model_name", "status"],
            registry=self.registry,
        )
        for status in (400, 500, 503):  # an alert on a rate needs a series from before the error
            self._errors.labels(model, status)
        self._prompt = counter("prompt_tokens_total", "Tokens in their prompts")
        self._cached = counter("cached_tokens_total", "Prompt tokens found in the prefix cache")
        self._generated = counter("generation_tokens_total", "Tokens generated")
        self._retracted = counter("num_retracted_reqs_total", "Retractions for want of KV pages")
        self._restored = counter("load_back_tokens_total", "Tokens restored from the host tier")
        gauge("num_running_reqs", "Sequences that hold KV pages", lambda: engine.load.running)
        gauge("num_queue_reqs", "Sequences that wait for room", lambda: engine.load.waiting)
        gauge("num_used_tokens", "KV slots that are held", lambda: engine.load.used_tokens)
        gauge("max_total_num_tokens", "KV slots in the pool", self.pool_tokens)
        gauge(
            "hicache_host_used_tokens", "Tokens in the host tier", lambda: engine.load.host_tokens
        )
        gauge("hicache_host_total_tokens", "Room in the host tier", self._host_pool_tokens)
        gauge("token_usage", "Share of the pool that is held", self._usage)
        gauge("cache_hit_rate", "Share of all prompt tokens that were cached", self._hit_rate)
        gauge("gen_throughput", f"Tokens a second, over {RATE_SECONDS} s", self.throughput)
        gauge("spec_accept_length", "Tokens that a step gives each sequence", self._accept_length)

    def count_jobs(self, jobs: list[Job]) -> None:
        tokens = sum(len(job.submit.prompt) for job in jobs)
        self._requests.inc(len(jobs))
        self._prompt.inc(tokens)
        self._prompt_count += tokens

    def _count_first_token(self, output: Output) -> None:
        self._queued.observe(output.admitted_at - output.submitted_at)
        self._first.observe(output.first_token_at - output.submitted_at)

    def count_ending(self, output: Output, aborted: bool) -> None:
        if aborted:
            self._aborted.inc()
        elif output.tokens:
            self._whole.observe(output.last_token_at - output.submitted_at)
        if (gaps := len(output.tokens) - 1) > 0:
            self._gaps.observe((output.last_token_at - output.first_token_at) / gaps)

    def count_aborts(self, count: int) -> None:
        self._aborted.inc(count)

    def count_error(self, status: int) -> None:
        self._errors.labels(self._model, status).inc()

    def status(self) -> str:
        load = self._engine.load
        prefill = sum(step.prefill_tokens for step in self._recent_steps()) / RATE_SECONDS
        drafts = f", accept length {self._accept_length():.2f}" if self._draft_count else ""
        return (
            f"{load.running} running, {load.waiting} queued, prefill {prefill:.0f} tokens/s, "
            f"decode {self.throughput():.0f} tokens/s, KV {self._usage():.0%} used, "
            f"{self._hit_rate():.0%} of prompt tokens cached{drafts}"
        )

    def count_update(self, update: Update) -> None:
        cached = sum(update.cached_tokens.values())
        self._cached.inc(cached)
        self._cached_count += cached
        self._generated.inc(len(update.tokens))
        load = self._engine.load
        self._retracted.inc(load.retractions - self._counted_load.retractions)
        self._restored.inc(load.restored_tokens - self._counted_load.restored_tokens)
        self._counted_load = load
        step = _Step(time.monotonic(), len(update.tokens), update.accepted, update.prefill_tokens)
        self._recent_steps().append(step)
        self._token_count += step.tokens
        self._draft_count += step.accepted_drafts
        if step.tokens:
            self.steps += 1

    def _recent_steps(self) -> deque[_Step]:
        while self._recent and self._recent[0].time < time.monotonic() - RATE_SECONDS:
            self._recent.popleft()
        return self._recent

    def throughput(self) -> float:
        return sum(step.tokens for step in self._recent_steps()) / RATE_SECONDS

    def _accept_length(self) -> float:
        steps = self._recent_steps()
        tokens = sum(step.tokens for step in steps)
        drafts = sum(step.accepted_drafts for step in steps)
        return 1 + drafts / max(tokens - drafts, 1)

    def mean_accept_length(self) -> float:
        return 1 + self._draft_count / max(self._token_count - self._draft_count, 1)

    def pool_tokens(self) -> int:
        return self._engine.ready.pool_tokens if self._engine.ready else 0

    def _host_pool_tokens(self) -> int:
        return self._engine.ready.host_pool_tokens if self._engine.ready else 0

    def _usage(self) -> float:
        return self._engine.load.used_tokens / max(self.pool_tokens(), 1)

    def _hit_rate(self) -> float:
        return self._cached_count / max(self._prompt_count, 1)

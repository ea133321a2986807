"""The figures behind /metrics."""

import time
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from finback.engine.client import EngineClient, Output
from finback.engine.messages import Update
from finback.server.generation import Job

RATE_SECONDS = 5
BUCKETS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 5)]  # seconds


class Metrics:
    def __init__(self, model: str, engine: EngineClient) -> None:
        self.registry, self._engine = CollectorRegistry(), engine
        self._recent: deque[tuple[float, int, int]] = deque()  # steps: time, tokens and drafts
        self._token_count = self._draft_count = 0
        self._prompt_count = self._cached_count = self._retraction_count = 0

        def counter(name: str, meaning: str) -> Counter:
            family = Counter(f"finback:{name}", meaning, ["model_name"], registry=self.registry)
            return family.labels(model)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            family = Gauge(f"finback:{name}", meaning, ["model_name"], registry=self.registry)
            family.labels(model).set_function(read)

        def histogram(name: str, meaning: str) -> Histogram:
            name, labels = f"finback:{name}_seconds", ["model_name"]
            family = Histogram(name, meaning, labels, registry=self.registry, buckets=BUCKETS)
            return family.labels(model)

        self._queued = histogram("queue_time", "From arrival to admission")
        self._first = histogram("time_to_first_token", "From arrival to the first token")
        self._gaps = histogram("inter_token_latency", "A sequence's mean gap between tokens")
        self._whole = histogram("e2e_request_latency", "From arrival to the last token")
        self._requests = counter("num_requests_total", "Sequences submitted")
        self._prompt = counter("prompt_tokens_total", "Tokens in their prompts")
        self._cached = counter("cached_tokens_total", "Prompt tokens found in the prefix cache")
        self._generated = counter("generation_tokens_total", "Tokens generated")
        self._retracted = counter("num_retracted_reqs_total", "Retractions for want of KV pages")
        gauge("num_running_reqs", "Sequences that hold KV pages", lambda: engine.load.running)
        gauge("num_queue_reqs", "Sequences that wait for room", lambda: engine.load.waiting)
        gauge("num_used_tokens", "KV slots that are held", lambda: engine.load.used_tokens)
        gauge("max_total_num_tokens", "KV slots in the pool", self.pool_tokens)
        gauge("token_usage", "Share of the pool that is held", self._usage)
        gauge("cache_hit_rate", "Share of all prompt tokens that were cached", self._hit_rate)
        gauge("gen_throughput", f"Tokens a second, over {RATE_SECONDS} s", self.throughput)
        gauge("spec_accept_length", "Tokens that a step gives each sequence", self._accept_length)

    def count_jobs(self, jobs: list[Job]) -> None:
        tokens = sum(len(job.submit.prompt) for job in jobs)
        self._requests.inc(len(jobs))
        self._prompt.inc(tokens)
        self._prompt_count += tokens

    def count_times(self, output: Output) -> None:
        if output.tokens:
            self._queued.observe(output.admitted_at - output.submitted_at)
            self._first.observe(output.first_token_at - output.submitted_at)
            self._whole.observe(output.last_token_at - output.submitted_at)
        if (gaps := len(output.tokens) - 1) > 0:
            self._gaps.observe((output.last_token_at - output.first_token_at) / gaps)

    def status(self) -> str:
        load = self._engine.load
        drafts = f", accept length {self._accept_length():.2f}" if self._draft_count else ""
        return (
            f"{load.running} running, {load.waiting} queued, {self.throughput():.0f} tokens/s, "
            f"KV {self._usage():.0%} used, {self._hit_rate():.0%} of prompt tokens cached{drafts}"
        )

    def count_update(self, update: Update) -> None:
        cached = sum(update.cached_tokens.values())
        self._cached.inc(cached)
        self._cached_count += cached
        self._generated.inc(len(update.tokens))
        retractions = self._engine.load.retractions
        self._retracted.inc(retractions - self._retraction_count)
        self._retraction_count = retractions
        self._recent.append((time.monotonic(), len(update.tokens), update.accepted))
        self._token_count += len(update.tokens)
        self._draft_count += update.accepted
        self._forget_old_steps()

    def _forget_old_steps(self) -> None:
        while self._recent and self._recent[0][0] < time.monotonic() - RATE_SECONDS:
            self._recent.popleft()

    def throughput(self) -> float:
        self._forget_old_steps()
        return sum(tokens for _, tokens, _ in self._recent) / RATE_SECONDS

    def _accept_length(self) -> float:
        self._forget_old_steps()
        tokens, drafts = (sum(step[i] for step in self._recent) for i in (1, 2))
        return 1 + drafts / max(tokens - drafts, 1)

    def mean_accept_length(self) -> float:
        return 1 + self._draft_count / max(self._token_count - self._draft_count, 1)

    def pool_tokens(self) -> int:
        return self._engine.ready.pool_tokens if self._engine.ready else 0

    def _usage(self) -> float:
        return self._engine.load.used_tokens / max(self.pool_tokens(), 1)

    def _hit_rate(self) -> float:
        return self._cached_count / max(self._prompt_count, 1)

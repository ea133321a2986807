"""One served model as the routes see it: its tokenizer and format, and its open generations."""

import logging
from typing import NamedTuple

from finback.config import ModelConfig, Options
from finback.engine.client import EngineClient
from finback.engine.messages import Grammar
from finback.server.admission import check_queue
from finback.server.chat.detect import detect_format
from finback.server.errors import ApiError
from finback.server.generation import Caller, Generation, Names, tenant_salt
from finback.server.grammar.check import GrammarCheck
from finback.server.jobs import Job, JobFactory
from finback.server.metrics import Metrics
from finback.server.text.tokenizer import Tokenizer
from finback.server.updates import WeightUpdates

log = logging.getLogger(__name__)


class _Owner(NamedTuple):
    caller: Caller
    names: Names


class Service:
    """What every API's routes share: the model's text side, the engine, and the open requests."""

    def __init__(self, options: Options, config: ModelConfig, engine: EngineClient) -> None:
        self.options = options
        self.engine = engine
        self.name = options.served_model_name or options.model_path
        self.config = config
        self.tokenizer = Tokenizer(
            options.tokenizer_folder(), config.vocab_size, config.eos_token_ids
        )
        self.chat = detect_format(
            options.tokenizer_folder(), self.tokenizer, options, config.model_type
        )
        self.jobs = JobFactory(options, self.tokenizer, lambda: self.max_length)
        self.metrics = Metrics(options.metrics_prefix, self.name, engine)
        self.updates = WeightUpdates(options, engine, self._abort_all)
        self.draining = False
        self.open: dict[Generation, _Owner] = {}
        self._grammar_check = GrammarCheck()

    def check_serving(self) -> None:
        if self.draining or self.engine.failure:
            raise ApiError("the server is stopping", status=503)
        if not self.engine.ready:
            raise ApiError("the server is still starting", status=503)

    @property
    def max_length(self) -> int:
        self.check_serving()
        assert self.engine.ready
        return self.engine.ready.max_length

    async def start(
        self, jobs: list[Job], streamed: bool, caller: Caller, names: Names = lambda _: ()
    ) -> Generation:
        """Submit all of the jobs, or none. The generation must be closed."""
        self.check_serving()
        grammars = {}
        for asked in dict.fromkeys(job.text.grammar for job in jobs):
            if asked:
                text = await self._grammar_check.text_of(asked.json, asked.field)
                grammars[asked] = Grammar(text, self.jobs.grammar_ends)
        for job in jobs:
            job.submit.grammar = job.text.grammar and grammars[job.text.grammar]
            # Or `cached_tokens` would confirm a guess at another key's prompt.
            job.submit.cache_salt = tenant_salt(caller.key, job.submit.cache_salt)
        self.check_serving()
        check_queue(self.options, self.engine, self.open, jobs)
        interval = self.options.stream_interval if streamed else 0
        generation = Generation(self.engine, self.metrics, jobs, interval, self._forget)
        self.open[generation] = _Owner(caller, names)
        try:
            await generation.submit()
        except BaseException:
            generation.close()
            raise
        self.metrics.count_jobs(jobs)
        return generation

    def abort(self, key: int, name: str | None) -> None:
        """End what has this name, or everything, among the requests of one API key."""
        for generation, (caller, names) in self.open.items():
            if caller.key == key:
                whole = name in (None, caller.request_id)
                generation.abort([c for c in generation.choices if whole or name in names(c.index)])

    def _abort_all(self) -> None:
        """Of every API key."""
        for generation in self.open:
            generation.abort(generation.choices)

    def _forget(self, generation: Generation) -> None:
        request_id = self.open.pop(generation).caller.request_id
        if self.options.log_requests:
            for choice in generation.choices:
                prompt = choice.job.prompt.text or self.tokenizer.decode(choice.job.prompt.tokens)
                answer = self.tokenizer.decode(choice.output.tokens[: choice.count])
                ending = choice.finish or "abort"
                # %r, so that a prompt cannot forge a line
                log.info("Request %s ended by %s: %r -> %r", request_id, ending, prompt, answer)

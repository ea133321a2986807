"""Turning a caller's prompts and parameters into jobs that the engine can trust."""

import itertools
import logging
import random
from collections.abc import Collection, Sequence
from typing import Any

from pydantic import ValidationError

from finback.config import ModelShape, Options, StartupError, model_folder, read_json
from finback.engine.client import EngineClient
from finback.engine.messages import Sampling, Submit
from finback.server.errors import ApiError
from finback.server.generation import Generation, Job
from finback.server.metrics import Metrics
from finback.server.schemas import SamplingParams
from finback.server.template import ChatTemplate
from finback.server.tokenizer import Encoded, Tokenizer

log = logging.getLogger(__name__)

MAX_CHOICES, MAX_PROMPT_TOKENS = 8192, 2**24  # in one request, each prompt counted n times
NEAR_ZERO = 1e-5  # a temperature or top-p below this is greedy
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def is_batch(given: Any) -> bool:
    """Several prompts, rather than one text or one list of ids."""
    return not isinstance(given, str) and bool(given) and not isinstance(given[0], int)


class Service:
    def __init__(self, options: Options, shape: ModelShape, engine: EngineClient) -> None:
        self.options, self.vocab, self.engine = options, shape.vocab, engine
        self.name = options.served_model_name or options.model_path
        folder = words = options.folder()
        if options.tokenizer_path:
            words = model_folder(options.tokenizer_path, download_dir=options.download_dir)
        self.tokenizer = Tokenizer(words, shape.vocab)
        self.template = ChatTemplate(words, self.tokenizer, options)
        self.metrics, self.draining = Metrics(self.name, engine), False
        self.config = config = read_json(folder / "config.json") | options.json_model_override_args
        generation = read_json(folder / "generation_config.json", optional=True)
        ends = [config.get("eos_token_id"), generation.get("eos_token_id"), self.tokenizer.eos]
        ends = [token for each in ends for token in (each if isinstance(each, list) else [each])]
        self._eos = frozenset(t for t in ends if isinstance(t, int) and 0 <= t < shape.vocab)
        self._defaults = _model_defaults(generation) if options.sampling_defaults == "model" else {}
        self._ids, self._seeds = itertools.count(), random.Random(options.random_seed)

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

    def prompts(self, given: Any, field: str, offsets: bool = False) -> list[Encoded]:
        """From a text, a list of ids, or a batch of either."""
        batch = given if is_batch(given) else [given]
        if len(batch) > MAX_CHOICES:
            raise ApiError(f"{field}: at most {MAX_CHOICES} prompts", field)
        return [self.prompt(each, field, offsets=offsets) for each in batch]

    def prompt(self, given: str | list[int], field: str, **how: bool) -> Encoded:
        most = self.max_length - 1
        too_long = f"{field}: the context holds {most + 1} tokens, so a prompt may have {most}"
        if isinstance(given, str) and len(given) > most * self.tokenizer.longest_piece:
            raise ApiError(too_long, field)
        prompt = self.tokenizer.encode(given, **how) if isinstance(given, str) else Encoded(given)
        if len(prompt.tokens) > most:
            raise ApiError(f"{too_long}, not {len(prompt.tokens)}", field)
        if not prompt.tokens:
            raise ApiError(f"{field}: a prompt needs at least one token", field)
        self.check_tokens(prompt.tokens, field)
        return prompt

    def check_tokens(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab:
            raise ApiError(f"{field}: token ids must be from 0 to {self.vocab - 1}", field)

    def with_model_defaults(self, params: SamplingParams) -> SamplingParams:
        unset = {k: v for k, v in self._defaults.items() if k not in params.model_fields_set}
        return params.model_copy(update=unset) if unset else params

    def jobs(
        self,
        prompts: Sequence[Encoded],
        params: Sequence[SamplingParams],
        default_max_tokens: int,
        top_logprobs: int | None = None,
        score_from: int | None = None,
    ) -> list[Job]:
        """`n` jobs for each prompt in turn."""
        if sum(each.n for each in params) > MAX_CHOICES:
            raise ApiError(f"n: at most {MAX_CHOICES} choices over all prompts", "n")
        tokens = sum(p.n * len(each.tokens) for each, p in zip(prompts, params, strict=True))
        if tokens > MAX_PROMPT_TOKENS:
            raise ApiError(f"n: at most {MAX_PROMPT_TOKENS} prompt tokens over all choices", "n")
        jobs, tokenizer = [], self.tokenizer
        for prompt, p in zip(prompts, params, strict=True):
            self._check_params(p)
            asked = default_max_tokens if p.max_tokens is None else p.max_tokens
            max_tokens = min(asked, self.max_length - len(prompt.tokens))
            pieces = tokenizer.plain_pieces if p.skip_special_tokens else tokenizer.pieces
            stops = [stop for stop in ([p.stop] if isinstance(p.stop, str) else p.stop) if stop]
            for sample in range(p.n):
                sampling = self._sampling(p, max_tokens, sample)
                submit = Submit(
                    next(self._ids), prompt.tokens, sampling, top_logprobs, score_from, p.cache_salt
                )
                jobs.append(Job(submit, prompt, sample, pieces, stops, p.no_stop_trim))
        return jobs

    def _check_params(self, params: SamplingParams) -> None:
        if field := params.unsupported():
            raise ApiError(f"{field} is not supported", field)
        self.check_tokens(params.logit_bias, "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")

    def _sampling(self, p: SamplingParams, max_tokens: int, sample: int) -> Sampling:
        seed = self._seeds.getrandbits(64) if p.seed is None else p.seed + (sample << 48)
        greedy = p.temperature < NEAR_ZERO or p.top_p < NEAR_ZERO or p.top_k == 1
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=min(p.min_tokens, max_tokens),
            stop_tokens=frozenset(p.stop_token_ids).union(() if p.ignore_eos else self._eos),
            seed=seed % 2**64,
            temperature=0.0 if greedy else p.temperature,
            top_k=min(p.top_k, self.vocab) if p.top_k > 0 else self.vocab,
            top_p=p.top_p,
            min_p=p.min_p,
            repetition_penalty=p.repetition_penalty,
            presence_penalty=p.presence_penalty,
            frequency_penalty=p.frequency_penalty,
            logit_bias=p.logit_bias,
        )

    def start(self, jobs: list[Job], streamed: bool) -> Generation:
        """Submit all of the jobs, or none."""
        self.check_serving()
        if (most := self.options.max_queued_requests) is not None:
            # Until the scheduler says that it holds requests back, a free row counts as room.
            load = self.engine.load
            places = most + (load.running if load.waiting else self.options.max_running_requests)
            if len(self.engine.open) + len(jobs) > places:
                raise ApiError("the request queue is full: try again later", status=503)
        self.metrics.count_jobs(jobs)
        return Generation(self.engine, jobs, streamed, self._record)

    def _record(self, generation: Generation) -> None:
        for choice in generation.choices:
            self.metrics.count_times(choice.output)
            if self.options.log_requests:  # %r, so that a prompt cannot forge a line
                prompt, ending = choice.job.prompt, choice.finish or "abort"
                texts = (prompt.text or prompt.tokens, choice.text)
                log.info("Request %s ended by %s: %r -> %r", generation.id, ending, *texts)


def _model_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    try:
        given = SamplingParams.model_validate({key: generation.get(key) for key in MODEL_DEFAULTS})
    except ValidationError as error:
        raise StartupError(f"generation_config.json: {ApiError.from_validation(error)}") from error
    return given.model_dump(exclude_unset=True)

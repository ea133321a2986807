"""Turning a caller's prompts and parameters into jobs that the engine can trust."""

import itertools
import json
import logging
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pydantic import ValidationError

from finback.config import ModelShape, Options, StartupError, read_json
from finback.engine.client import EngineClient
from finback.engine.messages import Grammar, Sampling, Submit
from finback.server.chat.template import ChatTemplate
from finback.server.errors import ApiError
from finback.server.generation import Form, Generation, Job
from finback.server.grammar.build import Grammars, answer_grammars
from finback.server.grammar.check import GrammarCheck
from finback.server.metrics import Metrics
from finback.server.schemas import SamplingParams
from finback.server.text.detokenizer import stop_pattern
from finback.server.text.tokenizer import Encoded, Tokenizer

log = logging.getLogger(__name__)

MAX_CHOICES, MAX_PROMPT_TOKENS = 8192, 2**24  # in one request, each prompt counted n times
MAX_GRAMMARS = 64  # in one request: each new one has a trial
NEAR_ZERO = 1e-5  # a temperature or top-p below this is greedy
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def is_batch(given: Any) -> bool:
    """Several prompts, rather than one text or one list of ids."""
    return not isinstance(given, str) and bool(given) and not isinstance(given[0], int)


class Service:
    def __init__(self, options: Options, shape: ModelShape, engine: EngineClient) -> None:
        self.options, self.vocab, self.engine = options, shape.vocab, engine
        self.name = options.served_model_name or options.model_path
        folder, words = options.folder(), options.tokenizer_folder()
        self.tokenizer = Tokenizer(words, shape.vocab)
        self.template = ChatTemplate(words, self.tokenizer, options)
        self.metrics, self.draining = Metrics(self.name, engine), False
        self.config = config = read_json(folder / "config.json") | options.json_model_override_args
        generation = read_json(folder / "generation_config.json", optional=True)
        ends = [config.get("eos_token_id"), generation.get("eos_token_id"), self.tokenizer.eos]
        ends = [token for each in ends for token in (each if isinstance(each, list) else [each])]
        self._eos = frozenset(t for t in ends if isinstance(t, int) and 0 <= t < shape.vocab)
        self._spelt_eos = tuple(
            token for token in sorted(self._eos) if self.tokenizer.pieces[token]
        )
        self._defaults = _model_defaults(generation) if options.sampling_defaults == "model" else {}
        self._ids, self._seeds = itertools.count(), random.Random(options.random_seed)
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

    def prompts(self, given: Any, field: str, offsets: bool = False) -> list[Encoded]:
        """From a text, a list of ids, or a batch of either."""
        batch = given if is_batch(given) else [given]
        if len(batch) > MAX_CHOICES:
            raise ApiError(f"{field}: at most {MAX_CHOICES} prompts", field)
        prompts, tokens = [], 0
        for each in batch:
            prompts.append(self.prompt(each, field, offsets=offsets))
            if (tokens := tokens + len(prompts[-1].tokens)) > MAX_PROMPT_TOKENS:
                raise ApiError(f"{field}: at most {MAX_PROMPT_TOKENS} tokens in all", field)
        return prompts

    def prompt(self, given: str | list[int], field: str, **how: bool) -> Encoded:
        most = self.max_length - 1
        prompt = (
            self.tokenizer.encode_within(given, most, **how)
            if isinstance(given, str)
            else Encoded(given)
        )
        if len(prompt.tokens) > most:
            if not self.options.allow_auto_truncate:
                limit = f"the context holds {most + 1} tokens, so a prompt may have {most}"
                raise ApiError(f"{field}: {limit}, not {len(prompt.tokens)} or more", field)
            prompt = Encoded(prompt.tokens[:most])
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
        grammars_of: Callable[[Any], Grammars] = answer_grammars,
    ) -> list[Job]:
        """`n` jobs for each prompt in turn."""
        if sum(each.n for each in params) > MAX_CHOICES:
            raise ApiError(f"n: at most {MAX_CHOICES} choices over all prompts", "n")
        tokens = sum(p.n * len(each.tokens) for each, p in zip(prompts, params, strict=True))
        if tokens > MAX_PROMPT_TOKENS:
            raise ApiError(f"n: at most {MAX_PROMPT_TOKENS} prompt tokens over all choices", "n")
        jobs, forms = [], dict[int, Form]()
        for prompt, p in zip(prompts, params, strict=True):
            if id(p) not in forms:  # a batch usually shares one set of parameters
                forms[id(p)] = self._form(p, grammars_of(p))
            asked = default_max_tokens if p.max_tokens is None else p.max_tokens
            max_tokens = min(asked, self.max_length - len(prompt.tokens))
            for sample in range(p.n):
                sampling = self._sampling(p, max_tokens, sample, bool(forms[id(p)].grammars))
                rest = (top_logprobs, score_from, p.cache_salt, p.priority)
                submit = Submit(next(self._ids), prompt.tokens, sampling, *rest)
                jobs.append(Job(submit, prompt, sample, forms[id(p)]))
        if len({form.grammars for form in forms.values()} - {None}) > MAX_GRAMMARS:
            raise ApiError(
                f"sampling_params: at most {MAX_GRAMMARS} different grammars", "sampling_params"
            )
        return jobs

    def _form(self, p: SamplingParams, grammars: Grammars) -> Form:
        self.check_tokens(p.logit_bias, "logit_bias")
        self.check_tokens(p.stop_token_ids, "stop_token_ids")
        field = next(iter(p.constraints()), "tools")
        if grammars and not (self.tokenizer.spells_bytes and self._spelt_eos):
            raise ApiError(f"{field}: this model's tokenizer cannot follow a grammar", field)
        pieces = self.tokenizer.plain_pieces if p.skip_special_tokens else self.tokenizer.pieces
        stops, patterns = (
            [*filter(None, [s] if isinstance(s, str) else s)] for s in (p.stop, p.stop_regex)
        )
        pattern = stop_pattern(patterns) if patterns else None
        asked = (json.dumps(grammars), field) if grammars else None
        return Form(pieces, stops, p.no_stop_trim, pattern, asked)

    def _sampling(self, p: SamplingParams, max_tokens: int, sample: int, bound: bool) -> Sampling:
        """An output that is `bound` by a grammar ends with it, whatever `ignore_eos` says."""
        seed = self._seeds.getrandbits(64) if p.seed is None else p.seed + (sample << 48)
        greedy = p.temperature < NEAR_ZERO or p.top_p < NEAR_ZERO or p.top_k == 1
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=min(p.min_tokens, max_tokens),
            stop_tokens=frozenset(p.stop_token_ids).union(
                () if p.ignore_eos and not bound else self._eos
            ),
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

    async def start(self, jobs: list[Job], streamed: bool) -> Generation:
        """Submit all of the jobs, or none."""
        self.check_serving()
        for job in jobs:
            if job.form.grammars:
                text = await self._grammar_check.text_of(*job.form.grammars)
                job.submit.grammar = Grammar(text, self._spelt_eos)
        self.check_serving()
        if (most := self.options.max_queued_requests) is not None:
            # Until the scheduler says that it holds requests back, a free row counts as room.
            load = self.engine.load
            rows = self.options.max_running_requests * self.options.replicas
            places = most + (load.running if load.waiting else rows)
            if len(self.engine.open) + len(jobs) > places:
                raise ApiError("the request queue is full: try again later", status=503)
        self.metrics.count_jobs(jobs)
        return Generation(self.engine, jobs, streamed * self.options.stream_interval, self._record)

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

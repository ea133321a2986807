"""Turning a caller's prompts and parameters into jobs that the engine can trust."""

import itertools
import json
import random
from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from msgspec.structs import replace
from pydantic import ValidationError

from finback.config import Options, StartupError, read_json
from finback.engine.messages import Sampling, Submit
from finback.server.chat.parser import OutputParser
from finback.server.errors import ApiError, ContextFull
from finback.server.grammar.build import Grammars
from finback.server.schemas import Json, SamplingParams
from finback.server.text.length import Encode, overflow
from finback.server.text.stops import Stops
from finback.server.text.tokenizer import Encoded, Tokenizer

# In one request. Each prompt counts n times, and each new grammar has a trial.
MAX_CHOICES = 8192
MAX_PROMPT_TOKENS = 2**24
MAX_GRAMMARS = 64
NEAR_ZERO = 1e-5  # a temperature or top-p below this is greedy
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class AskedGrammar(NamedTuple):
    json: str  # of the list of grammars
    field: str  # that asked for them


class ChatOutput(NamedTuple):
    """How a chat's output is bound and read, where a plain completion's is only text."""

    grammars: Grammars
    pieces: list[bytes]
    parser: Callable[[], OutputParser]
    strip_space: bool


class TextOptions(NamedTuple):
    """What one set of parameters asks of its text. Its jobs share one."""

    pieces: list[bytes]
    stops: Stops
    grammar: AskedGrammar | None
    chat: ChatOutput | None


class Job(NamedTuple):
    """One validated sample of one prompt."""

    submit: Submit
    prompt: Encoded
    sample: int  # of the prompt's `n`
    text: TextOptions


def is_batch(given: Any) -> bool:
    """Several prompts, rather than one text or one list of ids."""
    return not isinstance(given, str) and bool(given) and not isinstance(given[0], Integral)


def _listed(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def _model_defaults(options: Options) -> Json:
    if options.sampling_defaults != "model":
        return {}
    generation = read_json(options.folder() / "generation_config.json", optional=True)
    try:
        given = SamplingParams.model_validate({key: generation.get(key) for key in MODEL_DEFAULTS})
    except ValidationError as error:
        raise StartupError(f"generation_config.json: {ApiError.from_validation(error)}") from error
    return given.model_dump(exclude_unset=True)


class JobFactory:
    """Checks requests against one model. It may be used from several threads."""

    def __init__(self, options: Options, tokenizer: Tokenizer, context: Callable[[], int]) -> None:
        """`context` is the longest sequence, which is known only once the engine is ready."""
        self._tokenizer = tokenizer
        self._context = context
        self._vocab = len(tokenizer.pieces)
        self._truncates = options.allow_auto_truncate
        self._defaults = _model_defaults(options)
        self._ids = itertools.count()
        self._seeds = random.Random(options.random_seed)
        # The end tokens that a grammar can name.
        self.grammar_ends = tuple(sorted(t for t in tokenizer.end_tokens if tokenizer.pieces[t]))

    def prompts(self, given: Any, field: str, encode: Encode) -> list[Encoded]:
        """From a text, a list of ids, or a batch of either."""
        if not is_batch(given):
            return [self.prompt(given, field, encode)]
        if len(given) > MAX_CHOICES:
            raise ApiError(f"{field}: at most {MAX_CHOICES} prompts", field)
        prompts = []
        tokens = 0
        for index, each in enumerate(given):
            prompts.append(self.prompt(each, f"{field}.{index}", encode))
            tokens += len(prompts[-1].tokens)
            if tokens > MAX_PROMPT_TOKENS:
                raise ApiError(f"{field}: at most {MAX_PROMPT_TOKENS} tokens in all", field)
        return prompts

    def prompt(self, given: str | list[int], field: str, encode: Encode) -> Encoded:
        most = self._context() - 1
        if isinstance(given, str):
            # Agents use the count to decide how much to cut, and seldom overshoot by double.
            if found := overflow(
                given, encode, most, counted=most if self._truncates else 2 * most
            ):
                if not self._truncates:
                    raise ContextFull(field, found.tokens, most + 1)
                given = given[: found.characters]
            prompt = encode(given)
        else:
            prompt = Encoded(given)
        if len(prompt.tokens) > most:
            if not self._truncates:
                raise ContextFull(field, len(prompt.tokens), most + 1)
            prompt = Encoded(prompt.tokens[:most])
        if not prompt.tokens:
            raise ApiError(f"{field}: a prompt needs at least one token", field.partition(".")[0])
        self.check_tokens(prompt.tokens, field)
        return prompt

    def check_tokens(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab:
            message = f"{field}: token ids must be from 0 to {self._vocab - 1}"
            raise ApiError(message, field.partition(".")[0])

    def with_model_defaults(self, params: SamplingParams) -> SamplingParams:
        unset = {k: v for k, v in self._defaults.items() if k not in params.model_fields_set}
        return params.model_copy(update=unset) if unset else params

    def build(
        self,
        prompts: Sequence[Encoded],
        params: Sequence[SamplingParams],
        default_max_tokens: int,
        top_logprobs: int | None = None,
        prompt_logprobs_from: int | None = None,
        chat: ChatOutput | None = None,
    ) -> list[Job]:
        """`n` jobs for each prompt in turn."""
        if sum(each.n for each in params) > MAX_CHOICES:
            raise ApiError(f"n: at most {MAX_CHOICES} choices over all prompts", "n")
        tokens = sum(p.n * len(each.tokens) for each, p in zip(prompts, params, strict=True))
        if tokens > MAX_PROMPT_TOKENS:
            raise ApiError(f"n: at most {MAX_PROMPT_TOKENS} prompt tokens over all choices", "n")
        jobs = []
        shared: dict[int, tuple[TextOptions, Sampling]] = {}  # a batch usually has one set
        for prompt, p in zip(prompts, params, strict=True):
            if id(p) not in shared:
                text = self._text_options(p, chat)
                shared[id(p)] = text, self._sampling(p, bound=text.grammar is not None)
            text, common = shared[id(p)]
            asked = default_max_tokens if p.max_tokens is None else p.max_tokens
            max_tokens = min(asked, self._context() - len(prompt.tokens))
            min_tokens = min(p.min_tokens, max_tokens)
            for sample in range(p.n):
                seed = self._seeds.getrandbits(64) if p.seed is None else p.seed + (sample << 48)
                submit = Submit(
                    next(self._ids),
                    prompt.tokens,
                    replace(
                        common, max_tokens=max_tokens, min_tokens=min_tokens, seed=seed % 2**64
                    ),
                    top_logprobs=top_logprobs,
                    prompt_logprobs_from=prompt_logprobs_from,
                    cache_salt=p.salt(),
                    priority=p.priority,
                )
                jobs.append(Job(submit, prompt, sample, text))
        if len({text.grammar for text, _ in shared.values()} - {None}) > MAX_GRAMMARS:
            message = f"sampling_params: at most {MAX_GRAMMARS} different grammars"
            raise ApiError(message, "sampling_params")
        return jobs

    def _text_options(self, p: SamplingParams, chat: ChatOutput | None) -> TextOptions:
        tokenizer = self._tokenizer
        constraint = p.constraint()
        field = constraint.field if constraint else "tools"
        if chat:
            grammars = chat.grammars
            plain_pieces = chat.pieces
        else:
            grammars = [constraint.grammar()] if constraint else []
            plain_pieces = tokenizer.plain_pieces
        if grammars and not (tokenizer.spells_bytes and self.grammar_ends):
            raise ApiError(f"{field}: this model's tokenizer cannot follow a grammar", field)
        return TextOptions(
            pieces=plain_pieces if p.skip_special_tokens else tokenizer.pieces,
            stops=Stops(_listed(p.stop), _listed(p.stop_regex), keep=p.no_stop_trim),
            grammar=AskedGrammar(json.dumps(grammars), field) if grammars else None,
            chat=chat,
        )

    def _sampling(self, p: SamplingParams, bound: bool) -> Sampling:
        """An output that is `bound` by a grammar ends with it, whatever `ignore_eos` says."""
        self.check_tokens(p.logit_bias, "logit_bias")
        self.check_tokens(p.stop_token_ids, "stop_token_ids")
        self.check_tokens(p.allowed_token_ids or (), "allowed_token_ids")
        greedy = p.temperature < NEAR_ZERO or p.top_p < NEAR_ZERO or p.top_k == 1
        ends = () if p.ignore_eos and not bound else self._tokenizer.end_tokens
        return Sampling(
            max_tokens=0,  # the lengths and the seed are each job's own
            stop_tokens=frozenset(p.stop_token_ids).union(ends),
            temperature=0.0 if greedy else p.temperature,
            top_k=min(p.top_k, self._vocab) if p.top_k > 0 else self._vocab,
            top_p=p.top_p,
            min_p=p.min_p,
            repetition_penalty=p.repetition_penalty,
            presence_penalty=p.presence_penalty,
            frequency_penalty=p.frequency_penalty,
            logit_bias=p.logit_bias,
            allowed_tokens=tuple(p.allowed_token_ids or ()),
        )

"""SGLang's /generate, translated onto jobs and back."""

import secrets
import time
from collections.abc import Collection
from typing import Any

from pydantic import AliasChoices, Field

from finback.engine.messages import Logprob
from finback.server.api.base import ApiAdapter
from finback.server.choice import Choice, Delta
from finback.server.errors import ApiError
from finback.server.generation import Generation
from finback.server.jobs import MAX_CHOICES, is_batch
from finback.server.schemas import (
    Json,
    Label,
    Many,
    Parameters,
    Priority,
    SamplingParams,
    Texts,
    TokenLists,
    Tokens,
    Top,
)
from finback.server.service import Service


def _sampling_defaults() -> Json:
    """By every name that a field has."""
    defaults = {}
    for name, field in SamplingParams.model_fields.items():
        aliases = field.validation_alias
        for alias in aliases.choices if isinstance(aliases, AliasChoices) else [name]:
            defaults[str(alias)] = field.get_default(call_default_factory=True)
    return defaults


SAMPLING_DEFAULTS = _sampling_defaults()


class GenerateRequest(Parameters):
    text: str | Texts | None = None
    input_ids: Tokens | TokenLists | None = None
    sampling_params: SamplingParams | Many[SamplingParams] = SamplingParams()
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)
    top_logprobs_num: Top = 0
    return_text_in_logprobs: bool = False
    return_token_ids: bool = True  # `output_ids` always has them
    rid: Label | Many[Label] | None = None
    cache_salt: Label = ""
    extra_key: Label = ""
    priority: Priority = 0

    @classmethod
    def prepared(cls, data: Json) -> Json:
        # Each set takes a few kB once it is validated.
        if isinstance(params := data.get("sampling_params"), list) and len(params) > MAX_CHOICES:
            raise ApiError(f"sampling_params: at most {MAX_CHOICES} sets", "sampling_params")
        for field, value in data.items():
            misplaced = field in SAMPLING_DEFAULTS and field not in cls.model_fields
            if misplaced and value not in (SAMPLING_DEFAULTS[field], []):
                raise ApiError(f"{field} is not supported here: put it in sampling_params", field)
        return super().prepared(data)

    def params(self, prompts: int) -> list[SamplingParams]:
        """A set for each prompt. Prompts that share a set get the same object."""
        names = ("cache_salt", "extra_key", "priority")
        outer = {name: value for name in names if (value := getattr(self, name))}
        given = self.sampling_params
        if not isinstance(given, list):
            return [given.model_copy(update=outer) if outer else given] * prompts
        if len(given) != prompts:
            raise ApiError("sampling_params: give one object, or one a prompt", "sampling_params")
        return [each.model_copy(update=outer) for each in given]


class Generate(ApiAdapter):
    """One /generate request. A batch gets a list of replies."""

    route = "/generate"

    def __init__(self, service: Service, key: int, body: Any) -> None:
        request = GenerateRequest.model_validate(body)
        self.id = secrets.token_hex(16)
        self.streamed = request.stream
        self._request = request
        self._tokenizer = service.tokenizer
        self._start = time.monotonic()
        if (request.text is None) == (request.input_ids is None):
            raise ApiError("give either text or input_ids", "text")
        field = "input_ids" if request.text is None else "text"
        given = getattr(request, field)
        prompts = service.jobs.prompts(given, field, service.tokenizer.encode)
        top = request.top_logprobs_num if request.return_logprob else None
        scored = request.return_logprob and request.logprob_start_len >= 0
        prompt_logprobs_from = (
            min(request.logprob_start_len + 1, service.max_length) if scored else None
        )
        self.jobs = service.jobs.build(
            prompts, request.params(len(prompts)), 128, top, prompt_logprobs_from
        )
        self._many = is_batch(given) or len(self.jobs) > 1

    def reply(self, generation: Generation) -> Any:
        states = map(self._state, generation.choices)
        return states if self._many else next(states)

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        """Each chunk repeats all that came before it."""
        state = self._state(delta.choice)
        return [state | {"index": delta.choice.index} if self._many else state]

    def names(self, choice: int) -> Collection[str]:
        rid = self._request.rid
        return (self._name(choice), rid if isinstance(rid, str) else self.id)

    def _name(self, index: int) -> str:
        """A caller's `rid` is only a name. The engine's ids are the server's own."""
        rid = self._request.rid or self.id
        if isinstance(rid, list):
            return rid[index * len(rid) // len(self.jobs)]
        return f"{rid}-{index}" if self._many else rid

    def _state(self, choice: Choice) -> Json:
        tokens = choice.output.tokens[: choice.count]
        reasons = {
            None: None,
            "length": {"type": "length", "length": choice.count},
            "stop": {"type": "stop", "matched": choice.matched},
            "abort": {"type": "abort", "message": "ended through /abort_request, or by a trainer"},
        }
        meta = {
            "id": self._name(choice.index),
            "prompt_tokens": len(choice.job.prompt.tokens),
            "completion_tokens": choice.count,
            "cached_tokens": choice.output.cached_tokens,
            "e2e_latency": time.monotonic() - self._start,
            "finish_reason": reasons[choice.finish],
            "weight_version": choice.output.weight_version,
        }
        if self._request.return_logprob:
            start = self._request.logprob_start_len
            prompt = choice.job.prompt.tokens[start:] if start >= 0 else []
            meta |= self._logprobs("input", prompt, [None, *choice.output.prompt_logprobs])
            meta |= self._logprobs("output", tokens, [*choice.output.logprobs])
        return {"text": choice.text, "output_ids": tokens, "meta_info": meta}

    def _logprobs(self, side: str, tokens: list[int], logprobs: list[Logprob | None]) -> Json:
        def triple(value: float | None, token: int) -> list[Any]:
            shown = self._request.return_text_in_logprobs
            return [value, token, self._tokenizer.show(token) if shown else None]

        logprobs = logprobs[: len(tokens)]
        values = (each.value if each else None for each in logprobs)
        found: Json = {f"{side}_token_logprobs": map(triple, values, tokens)}
        if self._request.top_logprobs_num:
            found[f"{side}_top_logprobs"] = (
                each and list(map(triple, each.top_values, each.top_tokens)) for each in logprobs
            )
        return found

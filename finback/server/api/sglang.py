"""SGLang's /generate, translated onto jobs and back."""

import time
import uuid
from typing import Any

from finback.engine.messages import Logprob
from finback.server.errors import ApiError
from finback.server.generation import Choice, Delta, Generation
from finback.server.http.exchange import Translation
from finback.server.schemas import GenerateRequest, Json
from finback.server.service import Service, is_batch


class Generate(Translation):
    def __init__(self, service: Service, body: bytearray) -> None:
        self._request = request = GenerateRequest.model_validate_json(body)
        self._tokenizer, self.streamed = service.tokenizer, request.stream
        self._id, self._start = uuid.uuid4().hex, time.monotonic()
        if (request.text is None) == (request.input_ids is None):
            raise ApiError("give either text or input_ids", "text")
        field = "input_ids" if request.text is None else "text"
        given = getattr(request, field)
        prompts, params = service.prompts(given, field), request.sampling_params
        params = params if isinstance(params, list) else [params] * len(prompts)
        if len(params) != len(prompts):
            raise ApiError("sampling_params: give one object, or one a prompt", "sampling_params")
        if outer := request.model_dump(include={"cache_salt", "priority"}, exclude_defaults=True):
            params = [each.model_copy(update=outer) for each in params]
        top = request.top_logprobs_num if request.return_logprob else None
        scored = request.return_logprob and request.logprob_start_len >= 0
        score_from = min(request.logprob_start_len + 1, service.max_length) if scored else None
        self.jobs = service.jobs(prompts, params, 128, top, score_from)
        self._many = is_batch(given) or len(self.jobs) > 1

    def reply(self, generation: Generation) -> Any:
        states = [self._state(choice) for choice in generation.choices]
        return states if self._many else states[0]

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        """Each chunk repeats all that came before it."""
        state = self._state(delta.choice)
        return [state | {"index": delta.choice.index} if self._many else state]

    def _name(self, index: int) -> str:
        """A caller's `rid` is only shown back. The engine's ids are the server's own."""
        rid = self._request.rid or self._id
        if isinstance(rid, list):
            return rid[index * len(rid) // len(self.jobs)]
        return f"{rid}-{index}" if self._many else rid

    def _state(self, choice: Choice) -> Json:
        tokens = choice.output.tokens[: choice.count]
        reasons = {
            None: None,
            "length": {"type": "length", "length": choice.count},
            "stop": {"type": "stop", "matched": choice.matched},
        }
        meta = {
            "id": self._name(choice.index),
            "prompt_tokens": len(choice.job.prompt.tokens),
            "completion_tokens": choice.count,
            "cached_tokens": choice.output.cached_tokens,
            "e2e_latency": time.monotonic() - self._start,
            "finish_reason": reasons[choice.finish],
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
        values = [each.value if each else None for each in logprobs]
        found: Json = {f"{side}_token_logprobs": list(map(triple, values, tokens))}
        if self._request.top_logprobs_num:
            found[f"{side}_top_logprobs"] = [
                each and list(map(triple, each.top_values, each.top_tokens)) for each in logprobs
            ]
        return found

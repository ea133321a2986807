"""The envelope that OpenAI's chat and completions share: choices, chunks and usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain

from finback.engine.messages import Logprob
from finback.server.api.base import ApiAdapter
from finback.server.choice import Choice, Delta
from finback.server.generation import Generation
from finback.server.grammar.build import Constraint
from finback.server.schemas import GenerationRequest, Json, ResponseFormat, Schema, Top
from finback.server.service import Service


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(GenerationRequest):
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    prompt_logprobs: Top | None = None
    return_token_ids: bool = False

    def constraints(self) -> list[Constraint]:
        return super().constraints() + self.response_format.constraints("response_format")


def most_logprobs(*asked: int | None) -> int | None:
    """The engine gives a prompt and its output the same number of alternatives."""
    return max((count for count in asked if count is not None), default=None)


class OpenAIAdapter(ApiAdapter):
    """A reply is written as a stream's chunk is, from a delta that holds everything."""

    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, service: Service, request: OpenAIRequest) -> None:
        self._begin(request, f"{self.id_prefix}-{secrets.token_hex(16)}")
        self.tokenizer = service.tokenizer
        self._request = request
        self._report_cache = service.options.enable_cache_report
        self._begun: set[int] = set()
        self._head = {
            "id": self.id,
            "object": self.chunk_object if request.stream else self.reply_object,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def content(self, delta: Delta, first: bool) -> Json:
        """A choice's text and logprobs. `first` marks the start of the choice."""

    def reply(self, generation: Generation) -> Json:
        choices = (self._choice(choice.whole()) for choice in generation.choices)
        return self._head | {"choices": choices, "usage": self.usage(generation)}

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        choice = delta.choice
        request = self._request
        counts_tokens = choice.output.logprobs or request.return_token_ids
        if not (delta.text or delta.blocks or choice.finish or counts_tokens):
            return []
        chunk: Json = self._head | {"choices": [self._choice(delta)]}
        if request.stream_options.continuous_usage_stats:
            chunk["usage"] = self.usage(generation)
        return [chunk]

    def last_chunks(self, generation: Generation) -> list[Json]:
        if not self._request.stream_options.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self.usage(generation)}]

    def usage(self, generation: Generation) -> Json:
        prompt = generation.prompt_tokens
        completion = generation.completion_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion}
        if self._report_cache:
            cached = sum(c.output.cached_tokens for c in generation.choices if c.job.sample == 0)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage | {"total_tokens": prompt + completion}

    def about_prompt(self, choice: Choice) -> Json:
        """vLLM's fields, if they were asked for."""
        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = choice.job.prompt.tokens
        if self._request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs(choice)
        return fields

    def _prompt_logprobs(self, choice: Choice) -> Iterator[dict[int, Json] | None]:
        def describe(token: int, value: float, rank: int | None) -> Json:
            return {"logprob": value, "rank": rank, "decoded_token": self.tokenizer.show(token)}

        def position(token: int, logprob: Logprob) -> dict[int, Json]:
            top = zip(logprob.top_tokens[:count], logprob.top_values, strict=False)
            found = {token: describe(token, logprob.value, None)}
            for rank, (each, value) in enumerate(top, start=1):
                found[each] = describe(each, value, rank)
            return found

        count = self._request.prompt_logprobs
        scored = map(position, choice.job.prompt.tokens[1:], choice.output.prompt_logprobs)
        return chain([None], scored)

    def _choice(self, delta: Delta) -> Json:
        choice = delta.choice
        first = choice.index not in self._begun
        self._begun.add(choice.index)
        ending = {"finish_reason": choice.finish, "matched_stop": choice.matched}
        found = {"index": choice.index, **ending, **self.content(delta, first)}
        if self._request.return_token_ids:
            found["token_ids"] = choice.output.tokens[delta.tokens.start : delta.tokens.stop]
        return found

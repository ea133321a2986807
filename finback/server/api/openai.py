"""The envelope that OpenAI's chat and completions share: choices, chunks and usage."""

import time
import uuid
from abc import abstractmethod

from finback.server.generation import Delta, Generation
from finback.server.http.exchange import Translation
from finback.server.schemas import Json, OpenAIRequest
from finback.server.service import Service


class OpenAITranslation(Translation):
    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, service: Service, request: OpenAIRequest) -> None:
        self.tokenizer, self.streamed = service.tokenizer, request.stream
        self._options = request.stream_options
        self._report_cache = service.options.enable_cache_report
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.reply_object,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def content(self, delta: Delta, first: bool) -> Json:
        """A choice's text and logprobs. `first` marks the start of the choice."""

    def reply(self, generation: Generation) -> Json:
        choices = [self._choice(choice.whole()) for choice in generation.choices]
        return self._head | {"choices": choices, "usage": self._usage(generation)}

    def chunks(self, generation: Generation, delta: Delta) -> list[Json]:
        choice = delta.choice
        if not (delta.text or choice.finish or choice.output.logprobs):
            return []
        chunk: Json = self._head | {"choices": [self._choice(delta)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage(generation)
        return [chunk]

    def last_chunks(self, generation: Generation) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self._usage(generation)}]

    def _choice(self, delta: Delta) -> Json:
        choice, first = delta.choice, delta.choice.index not in self._begun
        self._begun.add(choice.index)
        ending = {"finish_reason": choice.finish, "matched_stop": choice.matched}
        return {"index": choice.index, **ending, **self.content(delta, first)}

    def _usage(self, generation: Generation) -> Json:
        prompt, completion = generation.prompt_tokens, generation.completion_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion}
        if self._report_cache:
            cached = sum(c.output.cached_tokens for c in generation.choices if c.job.sample == 0)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage | {"total_tokens": prompt + completion}

"""OpenAI's chat and completions, translated onto jobs and back."""

import time
import uuid
from abc import abstractmethod

from finback.engine.messages import Logprob
from finback.server.exchange import Json, Translation
from finback.server.generation import Choice, Delta, Generation
from finback.server.schemas import ChatRequest, CompletionRequest, OpenAIRequest
from finback.server.service import Service
from finback.server.text import TextStream


class OpenAITranslation(Translation):
    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, service: Service, request: OpenAIRequest) -> None:
        self.tokenizer, self.streamed = service.tokenizer, request.stream
        self._options = request.stream_options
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
        return self._head | {"choices": choices, "usage": _usage(generation)}

    def chunk(self, generation: Generation, delta: Delta) -> Json | None:
        choice = delta.choice
        if not (delta.text or choice.finish or choice.output.logprobs):
            return None
        chunk: Json = self._head | {"choices": [self._choice(delta)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = _usage(generation)
        return chunk

    def last_chunk(self, generation: Generation) -> Json | None:
        if not self._options.include_usage:
            return None
        return self._head | {"choices": [], "usage": _usage(generation)}

    def _choice(self, delta: Delta) -> Json:
        choice, first = delta.choice, delta.choice.index not in self._begun
        self._begun.add(choice.index)
        ending = {"finish_reason": choice.finish, "matched_stop": choice.matched}
        return {"index": choice.index, **self.content(delta, first), **ending}


def _usage(generation: Generation) -> Json:
    prompt, completion = generation.prompt_tokens, generation.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


class Chat(OpenAITranslation):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: bytearray) -> None:
        request = ChatRequest.model_validate_json(body)
        super().__init__(service, request)
        text = service.template.render(request.messages, request.chat_template_kwargs)
        prompt = service.prompt(text, "messages", add_special=False)
        self._top = request.top_logprobs if request.logprobs else None
        params = service.with_model_defaults(request)
        self.jobs = service.jobs([prompt], [params], service.max_length, self._top)

    def content(self, delta: Delta, first: bool) -> Json:
        message = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        logprobs, output = None, delta.choice.output
        if self._top is not None:
            entries = [self._entry(output.tokens[i], output.logprobs[i]) for i in delta.tokens]
            logprobs = {"content": entries}
        return {"delta" if self.streamed else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: Logprob) -> Json:
        def describe(token: int, value: float) -> Json:
            data = list(self.tokenizer.pieces[token])
            return {"token": self.tokenizer.show(token), "logprob": value, "bytes": data}

        top = list(map(describe, logprob.top_tokens, logprob.top_values))
        return describe(token, logprob.value) | {"top_logprobs": top}


class Completion(OpenAITranslation):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: bytearray) -> None:
        request = CompletionRequest.model_validate_json(body)
        super().__init__(service, request)
        self._echo, self._top = request.echo, request.logprobs
        self._echo_lengths: dict[int, int] = {}
        prompts = service.prompts(request.prompt, "prompt", offsets=request.echo)
        params = [service.with_model_defaults(request)] * len(prompts)
        score_from = 1 if request.echo and request.logprobs is not None else None
        self.jobs = service.jobs(prompts, params, 16, request.logprobs, score_from)

    def content(self, delta: Delta, first: bool) -> Json:
        choice, output = delta.choice, delta.choice.output
        echo, offsets = self._prompt_text(choice) if first and self._echo else ("", [])
        shift = self._echo_lengths.setdefault(choice.index, len(echo))
        if self._top is None:
            return {"text": echo + delta.text, "logprobs": None}
        new = slice(delta.tokens.start, delta.tokens.stop)
        tokens, scores = output.tokens[new], [*output.logprobs[new]]
        logprobs: list[Logprob | None] = [*scores]
        if offsets:
            tokens = choice.job.prompt.tokens + tokens
            logprobs = [None, *output.prompt_logprobs, *scores]
        return {
            "text": echo + delta.text,
            "logprobs": {
                "tokens": list(map(self.tokenizer.show, tokens)),
                "token_logprobs": [each and each.value for each in logprobs],
                "top_logprobs": list(map(self._alternatives, tokens, logprobs)),
                "text_offset": offsets + [shift + offset for offset in choice.offsets[new]],
            },
        }

    def _prompt_text(self, choice: Choice) -> tuple[str, list[int]]:
        tokens, text, offsets = choice.job.prompt
        if text is not None and offsets is not None:
            return text, offsets
        stream, texts, offsets = TextStream(), [], []
        for token in tokens:
            offsets.append(stream.length)
            texts.append(stream.add(choice.job.pieces[token]))
        return "".join(texts) + stream.add(b"", last=True), offsets

    def _alternatives(self, token: int, logprob: Logprob | None) -> dict[str, float] | None:
        """The likeliest tokens, and the chosen one. Of two that print alike, the likelier stays."""
        if logprob is None:
            return None
        found: dict[str, float] = {}
        tokens, values = [*logprob.top_tokens, token], [*logprob.top_values, logprob.value]
        for each, value in zip(tokens, values, strict=True):
            found.setdefault(self.tokenizer.show(each), value)
        return found

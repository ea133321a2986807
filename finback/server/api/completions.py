"""OpenAI's completions, translated onto jobs and back."""

from finback.engine.messages import Logprob
from finback.server.api.openai import OpenAITranslation
from finback.server.errors import ApiError
from finback.server.generation import Choice, Delta
from finback.server.schemas import CompletionRequest, Json
from finback.server.service import Service
from finback.server.text.detokenizer import TextStream


class Completion(OpenAITranslation):
    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: bytearray) -> None:
        request = CompletionRequest.model_validate_json(body)
        if request.suffix or request.best_of > request.n:
            field = "suffix" if request.suffix else "best_of"
            raise ApiError(f"{field} is not supported", field)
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
            texts.append(stream.add(choice.job.form.pieces[token]))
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

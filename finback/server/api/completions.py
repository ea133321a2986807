"""OpenAI's completions, translated onto jobs and back."""

from functools import partial
from typing import Any, NamedTuple

from finback.engine.messages import Logprob
from finback.server.api.openai import OpenAIAdapter, OpenAIRequest, most_logprobs
from finback.server.choice import Delta
from finback.server.errors import ApiError
from finback.server.jobs import Job
from finback.server.schemas import Json, Texts, TokenLists, Tokens, Top
from finback.server.service import Service
from finback.server.text.detokenizer import Detokenizer


class CompletionRequest(OpenAIRequest):
    prompt: str | Tokens | Texts | TokenLists
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Top | None = None
    best_of: int = 1


class Echo(NamedTuple):
    """A prompt, as a reply repeats it."""

    text: str
    offsets: list[int]  # of each token in the text, if the prompt is scored


NO_ECHO = Echo("", [])


def _echo(job: Job, scored: bool) -> Echo:
    tokens, text, offsets = job.prompt
    if text is not None:
        return Echo(text, offsets or [])
    detokenizer = Detokenizer()
    texts = []
    offsets = []
    for token in tokens:
        if scored:
            offsets.append(detokenizer.length)
        texts.append(detokenizer.add(job.text.pieces[token]))
    return Echo("".join(texts) + detokenizer.add(b"", last=True), offsets)


class Completion(OpenAIAdapter):
    """One completion of one or more raw prompts."""

    route = "/v1/completions"
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, key: int, body: Any) -> None:
        request = CompletionRequest.model_validate(body)
        if request.best_of > request.n:
            raise ApiError("best_of is not supported above n", "best_of")
        super().__init__(service, request)
        self._top = request.logprobs
        echoes_scores = request.echo and request.logprobs is not None
        encode = partial(
            service.tokenizer.encode, add_special=request.add_special_tokens, offsets=echoes_scores
        )
        prompts = service.jobs.prompts(request.prompt, "prompt", encode)
        params = [service.jobs.with_model_defaults(request)] * len(prompts)
        top = most_logprobs(request.logprobs, request.prompt_logprobs)
        prompt_logprobs_from = 1 if echoes_scores or request.prompt_logprobs is not None else None
        self.jobs = service.jobs.build(prompts, params, 16, top, prompt_logprobs_from)
        # Here, since a long prompt is prepared off the event loop and its reply is not.
        firsts = self.jobs[:: request.n]
        self._echoes = [_echo(job, echoes_scores) if request.echo else NO_ECHO for job in firsts]

    def content(self, delta: Delta, first: bool) -> Json:
        choice = delta.choice
        echo = self._echoes[choice.index // self._request.n]
        shift = len(echo.text)
        text, offsets = echo if first else NO_ECHO
        content = {"text": text + delta.text, "logprobs": None}
        if first:
            content |= self.about_prompt(choice)
        if self._top is None:
            return content
        output = choice.output
        new = slice(delta.tokens.start, delta.tokens.stop)
        tokens = output.tokens[new]
        logprobs: list[Logprob | None] = [*output.logprobs[new]]
        if offsets:
            tokens = choice.job.prompt.tokens + tokens
            # An aborted prompt has only some of its scores.
            unscored = [None] * (len(offsets) - 1 - len(output.prompt_logprobs))
            logprobs = [None, *output.prompt_logprobs, *unscored, *logprobs]
        columns = {
            "tokens": map(self.tokenizer.show, tokens),
            "token_logprobs": (each and each.value for each in logprobs),
            "top_logprobs": map(self._alternatives, tokens, logprobs),
            "text_offset": offsets + [shift + offset for offset in choice.offsets[new]],
        }
        return content | {"logprobs": columns}

    def _alternatives(self, token: int, logprob: Logprob | None) -> dict[str, float] | None:
        """The likeliest tokens, and the chosen one. Of two that print alike, the likelier stays."""
        if logprob is None:
            return None
        found: dict[str, float] = {}
        top = zip(logprob.top_tokens[: self._top], logprob.top_values, strict=False)
        for each, value in (*top, (token, logprob.value)):
            found.setdefault(self.tokenizer.show(each), value)
        return found

"""One job's output, turned from tokens into text as they arrive."""

from typing import Literal, NamedTuple

from finback.engine.client import Output
from finback.pacing import Pacer
from finback.server.chat.parser import Block, BlockDelta
from finback.server.errors import ApiError
from finback.server.jobs import Job
from finback.server.text.detokenizer import Detokenizer
from finback.server.text.stops import StopMatcher

FinishReason = Literal["stop", "length", "abort"]

DEAD_END = "no token is allowed next: the grammar is too complex, or the constraints contradict"
MAX_TOKENS_AT_ONCE = 256


class Delta(NamedTuple):
    """What a choice has gained."""

    choice: "Choice"
    text: str
    tokens: range  # positions in the choice's output
    blocks: list[BlockDelta]  # of a chat


class Choice:
    """A job's progress. Its text passes the reasoning, the stop strings and the calls, in turn."""

    def __init__(self, index: int, job: Job, output: Output) -> None:
        self.index = index
        self.job = job
        self.output = output
        self.count = 0  # of the output's tokens, those that have been read
        self.text = ""  # without the reasoning
        self.offsets: list[int] = []  # of each token in the text, if logprobs were asked for
        self.aborted = False
        self.finish: FinishReason | None = None
        self.matched: str | int | None = None  # the stop string or token
        chat = job.text.chat
        self._detokenizer = Detokenizer(strip_space=bool(chat and chat.strip_space))
        self._stops = StopMatcher(job.text.stops) if job.text.stops else None
        self._parser = chat.parser() if chat else None

    @property
    def blocks(self) -> list[Block]:
        return self._parser.blocks if self._parser else []

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning.tokens if self._parser else 0

    @property
    def called(self) -> bool:
        """It ends with calls for the caller to run, and with none that is cut or broken."""
        calls = [block for block in self.blocks if block.kind == "call"]
        return self.finish == "stop" and bool(calls) and all(call.complete for call in calls)

    @property
    def behind(self) -> bool:
        output = self.output
        has_news = self.count < len(output.tokens) or output.finish or self.aborted
        return bool(has_news) and not self.finish

    def advance(self, pacer: Pacer) -> Delta:
        """Read new tokens, until the pacer says that the loop is due a turn."""
        output = self.output
        if output.finish == "not finite":
            raise ApiError("the model's logits were not finite", status=500)
        if output.finish == "grammar failed":
            raise ApiError(DEAD_END)
        first = self.count
        end = min(len(output.tokens), first + MAX_TOKENS_AT_ONCE)
        text = ""
        while self.count < end and not self.matched:
            text += self._read(self.count + 1 if self._reads_singly() else end)
            if self.count < end and pacer.due():
                break
        ended = self.count == len(output.tokens) and (output.finish or self.aborted)
        if ended and not self.matched:
            text += self._pass_on(self._detokenizer.add(b"", last=True), last=True)
        if self.matched or ended:
            self._end()
        self.text += text
        blocks = self._parser.take_deltas() if self._parser else []
        return Delta(self, text, range(first, self.count), blocks)

    def whole(self) -> Delta:
        blocks = [BlockDelta(block, block.text, opens=True) for block in self.blocks]
        return Delta(self, self.text, range(self.count), blocks)

    def _reads_singly(self) -> bool:
        """Whether something must know at which token it happened."""
        reasoning = self._parser and self._parser.reasoning.counting
        return bool(self._stops or reasoning or self.job.submit.top_logprobs is not None)

    def _read(self, end: int) -> str:
        output = self.output
        options = self.job.text
        pieces = [options.pieces[token] for token in output.tokens[self.count : end]]
        if output.finish == "stop" and end == len(output.tokens) and not options.stops.keep:
            pieces[-1] = b""
        if self.job.submit.top_logprobs is not None:
            self.offsets.append(self._detokenizer.length)
        self.count = end
        return self._pass_on(self._detokenizer.add(b"".join(pieces)))

    def _pass_on(self, text: str, last: bool = False) -> str:
        if self._parser:
            return self._parser.add(text, last, self._before_stop)
        return self._before_stop(text, last)

    def _before_stop(self, text: str, last: bool) -> str:
        if not self._stops:
            return text
        if self.matched:
            return ""
        may_stop = self.count >= self.job.submit.sampling.min_tokens
        text = self._stops.add(text, last, may_stop)
        self.matched = self._stops.matched
        return text

    def _end(self) -> None:
        by_itself = not self.matched and self.output.finish == "stop"
        if self._parser:
            self._parser.end(cut=not by_itself)
        if by_itself:
            self.matched = self.output.tokens[-1]
        if self.matched is not None:
            self.finish = "stop"
        else:
            self.finish = "length" if self.output.finish else "abort"

"""What every chat dialect shares: messages to jobs, and output to blocks."""

import uuid
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from finback.server.chat.parser import OutputParser
from finback.server.generation import Delta
from finback.server.grammar.build import chat_grammars
from finback.server.schemas import ChatRequest
from finback.server.service import Service
from finback.server.text.tokenizer import Encoded


@dataclass
class Block:
    """A run of one kind of output. A call's text is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""
    text: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])


class Growth(NamedTuple):
    block: Block
    text: str
    opens: bool


def chat_prompt(service: Service, request: ChatRequest) -> Encoded:
    return service.prompt(service.template.render(request), "messages", add_special=False)


class Conversation:
    def __init__(self, service: Service, request: ChatRequest) -> None:
        prompt, template = chat_prompt(service, request), service.template
        top = request.top_logprobs if request.logprobs else None
        params = service.with_model_defaults(request)
        ending = (prompt.text or "").rstrip()
        thinking, closed = ending.endswith("<think>"), ending.endswith("</think>")
        reasoning = "open" if thinking else "allowed" if template.may_think and not closed else None
        grammars = chat_grammars(request, template.tool_format, service.tokenizer, reasoning)
        self.jobs = service.jobs(
            [prompt], [params], service.max_length, top, None, lambda _: grammars
        )
        self.blocks: list[list[Block]] = [[] for _ in self.jobs]  # for each choice
        tools = template.tool_format if request.offered_tools else None
        may_think = template.may_think and request.separate_reasoning
        several = request.parallel_tool_calls
        self._parsers = [OutputParser(tools, may_think, thinking, several) for _ in self.jobs]

    def read(self, delta: Delta) -> list[Growth]:
        blocks, growths = self.blocks[delta.choice.index], []
        last = delta.choice.finish is not None
        for kind, text in self._parsers[delta.choice.index].add(delta.text, last):
            opens = False
            if kind == "call":
                blocks.append(Block("call", len(blocks), name=text))
                opens, text = True, ""
            elif kind != "arguments" and (not blocks or blocks[-1].kind != kind):
                blocks.append(Block(kind, len(blocks)))
                opens = True
            blocks[-1].text += text
            growths.append(Growth(blocks[-1], text, opens))
        return growths

    def calls(self, choice: int) -> list[Block]:
        return [block for block in self.blocks[choice] if block.kind == "call"]

"""gpt-oss's chat format. `openai-harmony` downloads its vocabulary, so the template renders it."""

from msgspec.structs import replace

from finback.server.chat.conversation import Conversation, ToolChoice
from finback.server.chat.format import ChatFormat, ChatPrompt
from finback.server.chat.formats.harmony import AUTHOR, END
from finback.server.chat.grammar import GrammarWriter
from finback.server.chat.harmony.adapter import ANALYSIS, FINAL, ChannelAdapter, undisguised
from finback.server.chat.harmony.channels import ChannelSplitter
from finback.server.chat.harmony.grammar import ChannelGrammarWriter
from finback.server.chat.lark import Lark
from finback.server.chat.reasoning import Splitter, Start
from finback.server.chat.reserved import Marker
from finback.server.errors import ApiError

# The model knows low, medium and high, and always reasons.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class HarmonyFormat(ChatFormat):
    """Its `Start` is "optional" before a header, and otherwise as in any format."""

    adapter = ChannelAdapter

    @property
    def own_tags(self) -> tuple[str, ...]:
        """None, since the same tags part one author's turn from the next."""
        return ()

    def _splitter(self, start: Start, choice: ToolChoice) -> Splitter:
        return ChannelSplitter(start)

    def _grammar_writer(self, lark: Lark, start: Start, choice: ToolChoice) -> GrammarWriter:
        return ChannelGrammarWriter(lark, self.syntax, start, choice)

    def _render(self, conversation: Conversation, tail: str = "") -> str:
        variables = conversation.variables
        if effort := EFFORTS.get(str(variables.get("reasoning_effort"))):
            conversation = replace(conversation, variables=variables | {"reasoning_effort": effort})
        return undisguised(super()._render(conversation, tail))

    def _start_after(self, prompt: str) -> Start:
        return "optional"

    def _continue(self, conversation: Conversation) -> ChatPrompt:
        last = conversation.messages[-1]
        if last.calls:
            raise ApiError("messages: a turn that has calls cannot be continued", "messages")
        mark = Marker(self._reserved).text
        text = self._before_last(conversation)
        if last.reasoning:
            text += ANALYSIS + mark(last.reasoning)
            if not last.text:
                return ChatPrompt(text, "continued")
            text += END + AUTHOR
        if not last.text:
            return ChatPrompt(text, "optional")
        return ChatPrompt(text + FINAL + mark(last.text), "answer")

"""What the encodings of DeepSeek-V4 and V4.1 need beyond their template.

DeepSeek's `deepseek-recipe` is the tests' oracle, and is not used to serve. It is a native library
that brings OpenCV, and it refuses conversations that agents send, such as a call with no result.
"""

from collections.abc import Iterable
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from finback.server.chat.adapter import Adapter
from finback.server.chat.conversation import Call, Conversation, Message
from finback.server.chat.format import ChatFormat, ChatPrompt
from finback.server.chat.template import to_json
from finback.server.schemas import Json


def _with_an_object(call: Call) -> Call:
    """DSML holds only named arguments, so any others become one string."""
    try:
        msgspec.json.decode(call.arguments, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError):
        return replace(call, arguments=to_json({"arguments": call.arguments}))
    return call


def _in_paragraphs(message: Message) -> str:
    """With a blank line between the parts of its content."""
    bounds = pairwise([0, *message.joints, len(message.text)])
    return "\n".join(message.text[start:end] for start, end in bounds)


def _as_encoded(message: Message) -> Message:
    calls = [_with_an_object(call) for call in message.calls]
    return replace(message, text=_in_paragraphs(message), joints=[], calls=calls)


class DeepSeekV4Adapter(Adapter):
    def adapt(self, conversation: Conversation) -> tuple[list[Json], list[Json]]:
        messages = [_as_encoded(message) for message in conversation.messages]
        return super().adapt(replace(conversation, messages=messages))


class DeepSeekV4Format(ChatFormat):
    """For both versions."""

    adapter = DeepSeekV4Adapter

    def _structural(self, added: Iterable[str]) -> list[str]:
        """All of them: the model also knows roles that the template never writes."""
        return list(added)

    def _render(self, conversation: Conversation, tail: str = "") -> str:
        variables = {"response_format": conversation.response_format} | conversation.variables
        return super()._render(replace(conversation, variables=variables), tail)

    def _continue(self, conversation: Conversation) -> ChatPrompt:
        *earlier, last = conversation.messages
        if last.role == "assistant" and not (last.text or last.reasoning or last.calls):
            # The template would close the reasoning that the model has yet to write.
            text = self._before_last(conversation)
            return ChatPrompt(text, self._start_after(text))
        return super()._continue(replace(conversation, messages=[*earlier, _as_encoded(last)]))

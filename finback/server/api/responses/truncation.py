"""`truncation: "auto"`: leaving out the oldest messages of a conversation that is too long."""

from bisect import bisect_left

from msgspec.structs import replace

from finback.server.api.conversation import early_overflow
from finback.server.chat.conversation import Conversation, Message
from finback.server.service import Service
from finback.server.text.length import Encode, overflow

REPLY_SHARE = 0.25  # of the context, the most that is freed for the reply


def _from(messages: list[Message], cut: int) -> list[Message]:
    """Instructions stay, and so does the question that the remaining turns work on."""
    kept = {i for i in range(cut) if messages[i].role in ("system", "developer")}
    if messages[cut].role != "user":
        kept.update([i for i in range(cut) if messages[i].role == "user"][-1:])
    return [messages[index] for index in sorted(kept)] + messages[cut:]


def truncated(
    service: Service, encode: Encode, conversation: Conversation, reply: int | None
) -> Conversation:
    """If the last turn alone is too long, so is the result."""
    messages = conversation.messages
    context = service.max_length

    def fits(kept: list[Message], most: int) -> bool:
        shorter = replace(conversation, messages=kept)
        if early_overflow(shorter, encode, most):
            return False
        text = service.chat.render(shorter).text
        if overflow(text, encode, most, counted=most):
            return False
        return len(encode(text).tokens) <= most

    # A result is never parted from its call.
    cuts = [index for index, each in enumerate(messages) if each.role in ("user", "assistant")]
    if not cuts or fits(messages, context - 1):
        return conversation
    room = max(min(int(REPLY_SHARE * context), reply or context), 1)
    first = bisect_left(cuts[:-1], True, key=lambda cut: fits(_from(messages, cut), context - room))
    return replace(conversation, messages=_from(messages, cuts[first]))

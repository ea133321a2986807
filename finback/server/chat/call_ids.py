"""Giving past calls the ids that the model was trained on. Callers keep the ids of their API."""

from collections import defaultdict, deque

from msgspec.structs import replace

from finback.server.chat.conversation import Call, Message
from finback.server.chat.formats.base import CallSyntax


def with_past_ids(messages: list[Message], syntax: CallSyntax) -> list[Message]:
    """Results follow their calls. Where calls share an id, they are answered in order."""
    renamed = []
    unanswered: dict[str, deque[str]] = defaultdict(deque)  # new ids, by the caller's
    number = 0
    for message in messages:
        if message.calls:
            unanswered.clear()
            calls = []
            for call in message.calls:
                calls.append(replace(call, id=syntax.past_id(call, number)))
                unanswered[call.id].append(calls[-1].id)
                number += 1
            message = replace(message, calls=calls)
        elif message.role == "tool":
            waiting = unanswered[message.call_id]
            unknown = Call(message.call_id, str(message.extra.get("name", "unknown")), "")
            new_id = waiting.popleft() if waiting else syntax.past_id(unknown, number)
            if new_id != message.call_id:
                message = replace(message, extra=message.extra | {"tool_call_id": new_id})
        renamed.append(message)
    return renamed

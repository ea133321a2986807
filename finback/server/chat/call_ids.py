"""Giving past calls the ids that the model was trained on. Callers keep the ids of their API."""

from collections import defaultdict

from msgspec.structs import replace

from finback.server.chat.conversation import Call, Message
from finback.server.chat.formats.base import CallSyntax
from finback.server.chat.rounds import find_rounds


def with_past_ids(messages: list[Message], syntax: CallSyntax) -> list[Message]:
    """A result's id changes with its call's."""
    slots = [slot for each in find_rounds(messages) for slot in each.slots]
    calls: dict[int, list[Call]] = defaultdict(list)  # by their message's index
    result_ids = {}
    for number, slot in enumerate(slots):
        new_id = syntax.past_id(slot.call, number)
        calls[slot.turn].append(replace(slot.call, id=new_id))
        if slot.result is None:
            continue
        # A wrong or missing id stays as the caller sent it, unless the ids are rewritten anyway.
        if new_id != slot.call.id or new_id == messages[slot.result].call_id:
            result_ids[slot.result] = new_id

    renamed = []
    number = 0
    for index, message in enumerate(messages):
        if message.calls:
            message = replace(message, calls=calls[index])
            number += len(message.calls)
        elif message.role == "tool":
            unknown = Call(message.call_id, message.tool_name or "unknown", "")
            new_id = result_ids.get(index) or syntax.past_id(unknown, number)
            if new_id != message.call_id:
                message = replace(message, extra=message.extra | {"tool_call_id": new_id})
        renamed.append(message)
    return renamed

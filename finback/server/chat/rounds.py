"""Matching tool results to their calls, for prompts in which only a result's place shows its call.

Clients run calls in parallel, and send the results as they finish. Some send no ids, or the same
one for every call.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from finback.server.chat.conversation import Call, Message


@dataclass
class Slot:
    """A call, and the result that answers it. Messages are known by their index."""

    turn: int
    call: Call
    result: int | None = None


@dataclass
class Round:
    """The calls of one turn, or of several turns in a row, and their results."""

    slots: list[Slot] = field(default_factory=list)
    surplus: list[int] = field(default_factory=list)  # results for which no call is left
    overtaken: bool = False  # a result came after the next round's calls

    @property
    def last_turn(self) -> int:
        return self.slots[-1].turn

    def results(self) -> list[int | None]:
        """In the calls' order. None is an unanswered call whose place a later result would take."""
        results = [slot.result for slot in self.slots]
        while results and results[-1] is None:
            results.pop()
        return [*results, *self.surplus]

    def is_in_order(self) -> bool:
        results = self.results()
        sent = sorted(index for index in results if index is not None)
        return results == sent and not self.overtaken

    def is_matched_by_id(self, messages: list[Message]) -> bool:
        """Whether the ids alone say which call each result answers."""
        ids = {slot.call.id for slot in self.slots if slot.call.id}
        return len(ids) == len(self.slots) and all(
            slot.result is None or messages[slot.result].call_id == slot.call.id
            for slot in self.slots
        )


def find_rounds(messages: list[Message]) -> list[Round]:
    """A result answers the latest round that has its id. Calls that share one take turns."""
    rounds: list[Round] = []
    latest: dict[str, tuple[Round, deque[Slot]]] = {}  # by id, with the calls that still wait
    unmatched: list[list[int]] = []  # for each round
    is_open = False  # the assistant has not spoken since the latest calls
    for index, message in enumerate(messages):
        if message.calls:
            if not rounds or rounds[-1].last_turn != index - 1:
                rounds.append(Round())
                unmatched.append([])
            for call in message.calls:
                rounds[-1].slots.append(Slot(index, call))
                if call.id not in latest or latest[call.id][0] is not rounds[-1]:
                    latest[call.id] = (rounds[-1], deque())
                latest[call.id][1].append(rounds[-1].slots[-1])
            is_open = True
        elif message.role == "assistant":
            is_open = False
        elif message.role == "tool" and message.call_id and message.call_id in latest:
            own, waiting = latest[message.call_id]
            if waiting:
                waiting.popleft().result = index
                own.overtaken |= own is not rounds[-1]
            elif is_open:
                rounds[-1].surplus.append(index)
        elif message.role == "tool" and is_open:
            unmatched[-1].append(index)
    for each, results in zip(rounds, unmatched, strict=True):
        _match_without_ids(each, results, messages)
    return rounds


def _match_without_ids(own: Round, results: list[int], messages: list[Message]) -> None:
    """Those that name a tool answer its calls. The others answer what is left, in order."""
    by_name: dict[str, deque[Slot]] = defaultdict(deque)
    for slot in own.slots:
        if slot.result is None:
            by_name[slot.call.name].append(slot)
    nameless: deque[int] = deque()
    for index in results:
        if waiting := by_name.get(messages[index].tool_name):
            waiting.popleft().result = index
        else:
            nameless.append(index)
    for slot in own.slots:
        if slot.result is None and nameless:
            slot.result = nameless.popleft()
    own.surplus = sorted([*own.surplus, *nameless])

"""The requests that arrive during a pause."""

from collections.abc import Iterator

from finback.engine.messages import Submit


class HeldRequests:
    """They stay out of the scheduler, so that it can run dry before the weights change."""

    def __init__(self) -> None:
        self._submits: dict[int, Submit] = {}
        self.prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._submits)

    def __iter__(self) -> Iterator[Submit]:
        """In order of arrival."""
        return iter(self._submits.values())

    def add(self, submit: Submit) -> None:
        self._submits[submit.id] = submit
        self.prompt_tokens += len(submit.prompt)

    def abort(self, request_id: int) -> None:
        if submit := self._submits.pop(request_id, None):
            self.prompt_tokens -= len(submit.prompt)

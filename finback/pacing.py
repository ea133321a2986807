"""Sharing the event loop: long work gives the others a turn every few milliseconds."""

import asyncio
from time import monotonic

TURN_SECONDS = 0.005


class Pacer:
    """Long work asks `due` as it goes, and awaits `pause` when it is."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """The loop has just had a turn."""
        self._deadline = monotonic() + TURN_SECONDS

    def due(self) -> bool:
        return monotonic() > self._deadline

    async def pause(self) -> None:
        await asyncio.sleep(0)
        self.restart()

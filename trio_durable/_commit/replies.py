"""Waits on the store, each of which ends in its documented time.

The time is real, and not trio's: a test's clock may leap ahead while a real disk is at work.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

import trio


class Reply:
    """An answer that one task waits for. The first to be given counts."""

    __slots__ = ("_given", "value")

    def __init__(self) -> None:
        self._given = trio.Event()
        self.value: Any = None

    def give(self, value: object) -> None:
        """Answer, unless someone has."""
        if not self._given.is_set():
            self.value = value
            self._given.set()

    async def wait(self) -> Any:
        """The answer."""
        await self._given.wait()
        return self.value


class Waits:
    """Who waits for one kind of answer, and when the store last gave any."""

    def __init__(self) -> None:
        # How to end each wait, and when it began. The oldest is first.
        self.since: dict[Callable[[], None], float] = {}
        self.answered_at = monotonic()

    def end_overdue(self, timeout: float) -> None:
        """End the waits that are this old, unless the store is answering and merely busy."""
        cutoff = monotonic() - timeout
        if self.answered_at <= cutoff:
            for end, since in list(self.since.items()):
                if since > cutoff:
                    break
                end()

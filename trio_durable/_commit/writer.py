"""Where batches are committed, and how the engines on one store hear of each other."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import trio

from .._stores.interface import Store
from .batch import Batch, commit

T = TypeVar("T")


class Member(Protocol):
    """An engine, as its writer sees it. Any thread may call these."""

    def committed(self, batch: Batch, topics: set[int], alone: bool) -> None:
        """Its batch has results. It was ``alone`` if no other engine's shared the commit."""

    def announced(self, topics: set[int]) -> None:
        """Someone else has changed the store."""


class Writer:
    """Commits on the caller's own thread, which suits only a store that never waits for a disk."""

    # Seconds between looks for lost news, and for jumps of the store's clock.
    poll_interval = float("inf")

    def __init__(self, store: Store) -> None:
        self.store = store
        self.members: list[Member] = []

    def submit(self, member: Member, batch: Batch) -> None:
        """Have a batch written."""
        self._commit([(member, batch)])

    async def call(self, work: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        """Do something with the store that may block."""
        await trio.lowlevel.checkpoint()
        return work()

    def _commit(self, submitted: Sequence[tuple[Member, Batch]]) -> None:
        topics = commit(self.store, [batch for _, batch in submitted])
        for member, batch in submitted:
            member.committed(batch, topics, len(submitted) == 1)
        if topics and len(self.members) > len(submitted):
            self.announce(topics, but=[member for member, _ in submitted])

    def announce(self, topics: set[int], but: Sequence[Member] = ()) -> None:
        """Pass news on to the engines."""
        for member in self.members[:]:
            if member not in but:
                member.announced(topics)

"""Callers that wait for news of an execution."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from itertools import islice

import trio

from .._errors import StoreError
from .._portal import new_event
from .._records.execution import FINAL, Execution, Status
from .._records.requests import Finish
from .._stores.interface import Reader, topic_of

# News is rarely lost, so however many wait, a poll looks at only so many.
_TOPICS_PER_POLL = 100
_STOPPED = FINAL | {Status.BLOCKED}

_Found = list[Execution | None]
_Query = Callable[[Reader], _Found]


class Watch:
    """Enter it before reading the store, so that no news falls between the read and the wait."""

    __slots__ = ("_event", "_has_news", "_topic", "_watches", "end_of", "error", "finishes", "id")

    def __init__(self, watches: "Watches", id: str) -> None:
        self.id = id
        # The ends that this engine saw at first hand, which spare the caller a read. They are by
        # serial, as the id may pass to another execution during the wait.
        self.finishes: dict[bytes, Finish] = {}
        # Why this engine can't record the execution's progress, or look at it.
        self.error: Exception | None = None
        # The serial of the execution, if only its end or its blocking is awaited.
        self.end_of: bytes | None = None
        self._watches = watches
        self._topic = topic_of(id)
        self._has_news = False
        self._event: trio.Event | asyncio.Event | None = None

    def __enter__(self) -> "Watch":
        self._watches.by_topic.setdefault(self._topic, {})[self] = None
        return self

    def __exit__(self, *_: object) -> None:
        watching = self._watches.by_topic[self._topic]
        del watching[self]
        if not watching:
            del self._watches.by_topic[self._topic]

    async def wait(self) -> None:
        """Return once there may be news since the last wait."""
        self._event = new_event()
        if self._has_news:
            self._event.set()
        await self._event.wait()
        self._has_news = False

    def wake(self) -> None:
        """There may be news."""
        self._has_news = True
        if self._event is not None:
            self._event.set()


class Watches:
    """The watches of one engine."""

    def __init__(self) -> None:
        self.by_topic: OrderedDict[int, dict[Watch, None]] = OrderedDict()

    def wake(self, topics: Iterable[int]) -> None:
        """Something was announced on these topics."""
        for topic in topics:
            for watch in self.by_topic.get(topic, ()):
                watch.wake()

    def finished(self, id: str, serial: bytes, finish: Finish) -> None:
        """An execution that this engine ran has finished."""
        for watch in self._wake_watchers_of(id):
            watch.finishes[serial] = finish

    def held_up(self, id: str, error: Exception) -> None:
        """The write of an execution that this engine runs has failed."""
        for watch in self._wake_watchers_of(id):
            watch.error = error

    def _wake_watchers_of(self, id: str) -> list[Watch]:
        watchers = [watch for watch in self.by_topic.get(topic_of(id), ()) if watch.id == id]
        for watch in watchers:
            watch.wake()
        return watchers

    def poll(self, runs_here: Callable[[str], bool]) -> list[Watch]:
        """Have those look again that have gone longest without, unless they'll hear first hand.

        Those that await an end are given instead, so that `wake_ended` can look for them all.
        """
        awaiting = []
        for topic in list(islice(self.by_topic, _TOPICS_PER_POLL)):
            self.by_topic.move_to_end(topic)
            for watch in self.by_topic[topic]:
                if runs_here(watch.id):
                    continue
                if watch.end_of is None:
                    watch.wake()
                else:
                    awaiting.append(watch)
        return awaiting


async def wake_ended(watches: list[Watch], read: Callable[[_Query], Awaitable[_Found]]) -> None:
    """Wake each of these, unless one read shows that its execution is still going."""
    ids = list({watch.id for watch in watches})
    going: set[bytes] = set()
    try:
        found = await read(lambda reader: reader.execution_many(ids))
        going = {each.serial for each in found if each and each.status not in _STOPPED}
    except trio.ClosedResourceError:
        return  # Closing has woken them.
    except StoreError as error:
        for watch in watches:
            watch.error = error  # Or its own look would wait as long again.
    for watch in watches:
        if watch.end_of not in going:
            watch.wake()

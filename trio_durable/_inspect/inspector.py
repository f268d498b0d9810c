"""The one door through which everything outside the engine reads a store."""

import functools
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from datetime import datetime
from typing import TypeVar

from .._commit.batcher import Batcher
from .._commit.watches import Watch
from .._portal import Portable, portable
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Entry
from .._stores.interface import Reader
from .._transitions import activity, queries
from .._transitions.basics import existing
from .._transitions.find import Filter, Place, find
from .._transitions.workers import profiles
from . import listing, views
from .history import moment
from .listing import Workers

T = TypeVar("T")

_PAGE = 200


class Paged(Portable, AsyncIterator[T]):
    """The items of each page that ``fetch`` gives, until it gives an empty one.

    It holds nothing between items, so it is safe to abandon.
    """

    def __init__(self, fetch: Callable[[], Awaitable[Iterable[T]]]) -> None:
        self._fetch = fetch
        self._items: deque[T] = deque()

    async def __anext__(self) -> T:
        if not self._items:
            await self._in_trio(self._fill)
        if not self._items:
            raise StopAsyncIteration
        return self._items.popleft()

    async def _fill(self) -> None:
        # Kept on trio's side, so that an asyncio caller who gives up loses no page.
        self._items.extend(await self._fetch())


@portable(lambda self: self._batcher.token)
class Inspector:
    """Reads an engine's store. It needs none of the user's code, and keeps no state.

    Callers check ids and names first. An unknown id raises :exc:`NotFound`.
    """

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher

    def now(self) -> datetime:
        """The time on the store's clock."""
        return moment(self._batcher.store.now())

    async def record(self, id: str) -> Execution:
        """An execution's record as it is stored."""
        return await self._batcher.peek(lambda reader: existing(reader, id))

    async def unfinished_journal(self, id: str) -> tuple[Execution, list[Entry]] | None:
        """A record and its journal, or None if the execution has finished or is gone."""

        def read(reader: Reader) -> tuple[Execution, list[Entry]] | None:
            if (execution := reader.execution(id)) is None or execution.status in FINAL:
                return None
            return execution, [entry for _, entry in queries.entries(reader, execution)]

        return await self._batcher.read(read)

    def subscribe(self, id: str, after: int) -> AsyncIterator[views.StreamEntry]:
        """The entries of a progress stream that follow a number, until the execution ends."""

        async def page() -> Iterable[views.StreamEntry]:
            nonlocal after
            query = functools.partial(queries.stream, id=id, after=after, limit=_PAGE)
            with Watch(self._batcher.watches, id) as watch:
                execution, items = await self._batcher.peek(query)
                while not items and execution.status not in FINAL:
                    await watch.wait()
                    execution, items = await self._batcher.peek(query)
            after = items[-1][0] if items else after
            return [views.stream_entry(seq, item) for seq, item in items]

        return Paged(page)

    async def counts(self) -> dict[Status, int]:
        """How many executions have each status."""
        return await self._batcher.peek(lambda reader: reader.counts())

    def records(self, wanted: Filter) -> AsyncIterator[Execution]:
        """The records that match, in the filter's order."""
        return self._each(wanted, lambda execution: execution, newest_first=False)

    def executions(
        self, wanted: Filter, *, newest_first: bool = False
    ) -> AsyncIterator[views.ExecutionInfo]:
        """What users are told of those that match, in the filter's order or its reverse."""
        return self._each(wanted, views.execution_info, newest_first)

    def _each(
        self, wanted: Filter, view: Callable[[Execution], T], newest_first: bool
    ) -> AsyncIterator[T]:
        after: Place | None = None

        async def page() -> Iterable[T]:
            nonlocal after
            found = await self.read(lambda reader: find(reader, wanted, after, _PAGE, newest_first))
            after = wanted.place_of(found[-1]) if found else after
            return map(view, found)

        return Paged(page)

    async def failures(self, wanted: Filter) -> list[views.FailureGroup]:
        """The rejected executions that match, by function and error, largest group first."""
        found = await self.read(lambda reader: listing.failures(reader, wanted, sys.maxsize - 1))
        return [
            views.FailureGroup(
                function=latest.function,
                error=latest.error or "",
                count=size.number,
                latest=moment(latest.updated_at),
                example=latest.id,
            )
            for _, size, latest in found
        ]

    async def activity(self, since: float) -> list[views.Activity]:
        """Each minute from a time up to the present, for a week at most."""
        minutes = await self.read(lambda reader: activity.read(reader, since))
        return [views.Activity(at=moment(at), **counts._asdict()) for at, counts in minutes]

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run any other query, on one consistent view."""
        return await self._batcher.read(query)

    async def read_with_workers(self, query: Callable[[Reader, Workers], T]) -> T:
        """Run a query that needs to know who is alive."""
        names = await self._batcher.call(self._batcher.store.workers)

        def read(reader: Reader) -> T:
            alive = [each for each in profiles(reader) if each.name in names]
            return query(reader, Workers(frozenset(names), alive))

        return await self._batcher.read(read)

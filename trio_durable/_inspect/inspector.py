"""The one door through which everything outside the engine reads a store."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime
from typing import Any, TypeVar

from .._commit.batcher import Batcher
from .._commit.watches import Watch
from .._portal import portable
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Entry
from .._stores.interface import Reader
from .._transitions import queries, state
from .._transitions.basics import existing
from .._transitions.limit_usage import LimitUsage, in_use
from .._transitions.workers import profiles
from .._values import plain
from . import listing, views
from .history import History, moment
from .inputs import Answer, Argument, answer_to, handlers, recent_calls
from .listing import Count, Filter, Page
from .overview import Overview, overview
from .paging import Pages, record_pages
from .schedules import ScheduleInfo, schedule_infos
from .window import Calls, Window
from .workers import Workers

T = TypeVar("T")

_STREAM_PAGE = 256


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

    async def describe(self, id: str) -> views.Description:
        """See `Handle.describe`."""
        return await self._batcher.read(lambda reader: views.describe(reader, id))

    async def history(self, id: str) -> History:
        """See `Handle.history`."""
        return await self._batcher.read(lambda reader: views.history(reader, id))

    async def unfinished_journal(self, id: str) -> tuple[Execution, list[Entry]] | None:
        """A record and its journal, or None if the execution has finished or is gone."""

        def read(reader: Reader) -> tuple[Execution, list[Entry]] | None:
            if (execution := reader.execution(id)) is None or execution.status in FINAL:
                return None
            return execution, [entry for _, entry in queries.entries(reader, execution)]

        return await self._batcher.read(read)

    async def overview(self, id: str, calls: Calls) -> Overview:
        """The first screen about an execution."""
        return await self._read_with_workers(lambda reader, up: overview(reader, id, up, calls))

    async def calls(self, id: str, calls: Calls) -> Window:
        """Some of an execution's calls."""
        return await self._batcher.read(lambda reader: calls.read(reader, existing(reader, id)))

    async def handlers(self, id: str) -> dict[str, list[Argument]]:
        """What each of the handlers that an execution serves just now takes."""
        return await self._batcher.read(
            lambda reader: handlers(recent_calls(reader, existing(reader, id)))
        )

    async def answer(self, id: str, name: str, key: str) -> Answer | None:
        """The answer to the request that was made under a key, if it has one yet."""
        return await self._batcher.read(
            lambda reader: answer_to(reader, existing(reader, id), name, key)
        )

    async def state(self, id: str) -> dict[str, Any]:
        """An execution's named values."""
        stored = await self._batcher.read(lambda reader: state.read(reader, existing(reader, id)))
        return {name: plain(data) for name, data in stored.items()}

    def subscribe(self, id: str, after: int) -> AsyncIterator[views.StreamEntry]:
        """See `Engine.subscribe`."""

        async def page() -> Iterable[views.StreamEntry]:
            nonlocal after
            query = functools.partial(queries.stream, id=id, after=after, limit=_STREAM_PAGE)
            with Watch(self._batcher.watches, id) as watch:
                execution, items = await self._batcher.peek(query)
                while not items and execution.status not in FINAL:
                    await watch.wait()
                    execution, items = await self._batcher.peek(query)
            after = items[-1][0] if items else after
            return [views.stream_entry(seq, item) for seq, item in items]

        return Pages(page)

    async def counts(self) -> dict[Status, int]:
        """How many executions have each status."""
        return await self._batcher.peek(lambda reader: reader.counts())

    async def counts_within(self, wanted: Filter) -> dict[Status, Count]:
        """How many of each status meet a filter's other conditions, at a bounded cost."""
        return await self._batcher.read(lambda reader: listing.counts(reader, wanted))

    async def count(self, wanted: Filter, *, most: int) -> Count:
        """How many executions match."""
        return await self._batcher.read(lambda reader: listing.count_up_to(reader, wanted, most))

    def records(self, wanted: Filter) -> AsyncIterator[Execution]:
        """The records that match, oldest first or, given a prefix, by id."""
        return Pages(record_pages(self._batcher, wanted))

    def executions(self, wanted: Filter) -> AsyncIterator[views.ExecutionInfo]:
        """See `Engine.executions`."""
        fetch = record_pages(self._batcher, wanted)

        async def page() -> Iterable[views.ExecutionInfo]:
            return map(views.execution_info, await fetch())

        return Pages(page)

    async def page(
        self,
        wanted: Filter,
        *,
        size: int,
        after: str = "",
        oldest_first: bool = False,
        explain: bool = True,
    ) -> Page:
        """The executions that follow id ``after``. Given a prefix, they come in order of id."""
        return await self._batcher.read(
            lambda reader: listing.page(
                reader, wanted, size, after, oldest_first=oldest_first, explain=explain
            )
        )

    async def unserved(self, *, size: int) -> Page:
        """The oldest executions that are ready to run, but that no live worker would take."""
        return await self._read_with_workers(lambda reader, up: listing.unserved(reader, up, size))

    async def workers(self) -> Workers:
        """The workers that are alive."""
        return await self._read_with_workers(lambda reader, up: up)

    async def _read_with_workers(self, query: Callable[[Reader, Workers], T]) -> T:
        names = frozenset(await self._batcher.call(self._batcher.store.workers))

        def read(reader: Reader) -> T:
            alive = [each for each in profiles(reader) if each.name in names]
            return query(reader, Workers(names, alive))

        return await self._batcher.read(read)

    async def schedules(self, after: str = "", size: int | None = None) -> list[ScheduleInfo]:
        """The schedules that follow a name, in order."""
        return await self._batcher.read(lambda reader: schedule_infos(reader, after, size))

    async def limits(self, *, size: int) -> list[LimitUsage]:
        """The limits and throttles that are in use, with their first holders and waiters."""
        return await self._batcher.read(lambda reader: in_use(reader, limit=size))

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run any other query, on one consistent view."""
        return await self._batcher.read(query)

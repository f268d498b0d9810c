"""The one door through which everything outside the engine reads a store."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime
from typing import TypeVar

from .._commit.batcher import Batcher
from .._commit.watches import Watch
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Entry
from .._stores.interface import Reader, Transaction
from .._transitions import queries
from .._transitions.basics import existing
from . import listing, views
from .history import History, moment
from .listing import Filter, Page
from .overview import Overview, overview
from .paging import Pages, record_pages
from .window import WINDOW_ENTRIES

T = TypeVar("T")

_STREAM_PAGE = 256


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

    async def overview(
        self, id: str, *, before: int | None = None, size: int | None = WINDOW_ENTRIES
    ) -> Overview:
        """The first screen about an execution, with ``size`` journal entries or with all."""
        orphans = await self._orphans()
        return await self._batcher.read(lambda reader: overview(reader, id, orphans, before, size))

    async def _orphans(self) -> set[str]:
        if not (await self.counts()).get(Status.RUNNING):
            return set()
        # Only a transaction can tell whether a worker lives. This one stores nothing.
        return await self._batcher.write(lambda txn: {each.id for each in txn.orphans()})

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

    def records(self, wanted: Filter) -> AsyncIterator[Execution]:
        """The records that match, oldest first or, given a prefix, by id."""
        return Pages(record_pages(self._batcher, wanted))

    def executions(self, wanted: Filter) -> AsyncIterator[views.ExecutionInfo]:
        """See `Engine.executions`."""
        fetch = record_pages(self._batcher, wanted)

        async def page() -> Iterable[views.ExecutionInfo]:
            return map(views.execution_info, await fetch())

        return Pages(page)

    async def page(self, wanted: Filter, *, size: int, after: str = "") -> Page:
        """The executions that follow id ``after``: newest first or, given a prefix, by id."""
        return await self._batcher.read(lambda reader: listing.page(reader, wanted, size, after))

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run any other query, on one consistent view."""
        return await self._batcher.read(query)

    async def transact(self, change: Callable[[Transaction], T], id: str | None = None) -> T:
        """Look and then write in one commit, for an action that depends on what was seen."""
        return await self._batcher.write(change, id)

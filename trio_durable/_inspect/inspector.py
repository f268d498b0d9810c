"""How everything outside an engine sees it: by reading its store, or as its telemetry."""

import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from .._commit.batcher import Batcher
from .._commit.watches import Watch
from .._errors import StoreError
from .._portal import Portable, portable
from .._records.execution import FINAL, Execution, Status
from .._records.items import StreamItem
from .._records.journal import Called, Entry, Settled
from .._records.requests import ExitReason
from .._stores.interface import Reader, Store
from .._transitions import queries
from .._transitions.basics import existing
from .._transitions.find import Filter, find
from .._transitions.workers import profiles
from . import listing, views
from .history import moment
from .listing import Workers

T = TypeVar("T")
Row = TypeVar("Row")

_PAGE = 200


class Paged(Portable, AsyncIterator[T]):
    """The ``view`` of each row of each page that ``fetch`` gives, until it gives an empty one.

    ``fetch`` is given the last row so far. Nothing is held open, so it is safe to abandon.
    """

    def __init__(
        self, fetch: Callable[[Any], Awaitable[list[Row]]], view: Callable[[Row], T]
    ) -> None:
        self._fetch, self._view = fetch, view
        self._last: Row | None = None
        self._items: deque[T] = deque()

    async def __anext__(self) -> T:
        if not self._items:
            await self._in_trio(self._fill)
        if not self._items:
            raise StopAsyncIteration
        return self._items.popleft()

    async def _fill(self) -> None:
        # Kept on trio's side, so that an asyncio caller who gives up loses no page.
        if page := await self._fetch(self._last):
            self._last = page[-1]
            self._items.extend(map(self._view, page))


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

        async def page(last: tuple[int, StreamItem] | None) -> list[tuple[int, StreamItem]]:
            query = partial(queries.stream, id=id, after=last[0] if last else after, limit=_PAGE)
            with Watch(self._batcher.watches, id) as watch:
                while True:
                    execution, items = await self._batcher.peek(query)
                    if items or execution.status in FINAL:
                        return items
                    await watch.wait()

        return Paged(page, lambda row: views.stream_entry(*row))

    async def counts(self) -> dict[Status, int]:
        """How many executions have each status."""
        return await self._batcher.peek(lambda reader: reader.counts())

    def records(self, wanted: Filter) -> AsyncIterator[Execution]:
        """The records that match, in the filter's order."""
        return self.executions(wanted, lambda execution: execution)

    def executions(
        self, wanted: Filter, view: Callable[[Execution], T], newest_first: bool = False
    ) -> AsyncIterator[T]:
        """A view of each that matches, in the filter's order or its reverse."""

        async def page(last: Execution | None) -> list[Execution]:
            after = None if last is None else wanted.place_of(last)
            return await self.read(lambda reader: find(reader, wanted, after, _PAGE, newest_first))

        return Paged(page, view)

    def schedules(self) -> AsyncIterator[views.ScheduleInfo]:
        """Every schedule, by name."""

        async def page(last: views.ScheduleInfo | None) -> list[views.ScheduleInfo]:
            after = None if last is None else last.name
            return await self.read(lambda reader: views.schedule_infos(reader, after, _PAGE))

        return Paged(page, lambda info: info)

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


# Where telemetry attaches. An engine with no observer pays nothing.


class Observer(Protocol):
    """Called on the event loop. It must not raise, or block.

    ``workflows`` are the call ids of the sub-workflows that the execution has entered.
    """

    def committed(self, operations: int, seconds: float) -> None:
        """A batch is back from the writer."""

    def flushed(
        self,
        execution: Execution,
        began_at: float,
        settled: Sequence[tuple[Called, Settled]],
        exit_reason: ExitReason | None,
        workflows: Container[str],
    ) -> None:
        """An append is on the disk, with the outcomes of these calls."""

    def attempt(
        self, execution: Execution, call: Called, number: int, workflows: Container[str]
    ) -> AbstractContextManager[None]:
        """It is entered around one attempt of a step, in that step's own task or thread."""

    def close(self) -> None:
        """The engine has stopped, and its store is about to close."""


# If set, each engine that opens calls it.
make_observer: Callable[[Store], Observer] | None = None
# If set, it answers for `current_trace`.
find_trace: Callable[[], bytes] | None = None


def current_trace() -> bytes:
    """The trace that an execution which starts now should join, or nothing. Any thread may ask."""
    return b"" if find_trace is None else find_trace()


class Gauge(Generic[T]):
    """One query for metrics. Any thread may read it, and it needs none of the engine's loops."""

    def __init__(self, store: Store, query: Callable[[Reader], T]) -> None:
        self.store = store
        self._query = query
        # Never held while a database is asked. It is held while a local store is read, so that
        # the store isn't closed under the read.
        self._lock = threading.Lock()
        self._closed = False
        # The latest query, and when it began. While it is unanswered no other is made.
        self._answer: Future[T] | None = None
        self._asked_at = 0.0

    def read(self, seconds: float) -> T | None:
        """The answer, or None if the store fails, or hasn't given it so long after being asked."""
        with self._lock:
            if self._closed:
                return None
            if (answer := self._answer) is None or answer.done():
                answer = self._answer = Future()
                self._asked_at = monotonic()
                if self.store.local:
                    self._ask(answer)
                else:
                    ask = partial(self._ask, answer)
                    threading.Thread(target=ask, name="trio-durable metrics", daemon=True).start()
        try:
            return answer.result(self._asked_at + seconds - monotonic())
        except (StoreError, TimeoutError):
            return None

    def _ask(self, answer: Future[T]) -> None:
        try:
            answer.set_result(self.store.read(self._query))
        except Exception as error:
            answer.set_exception(error)

    def close(self) -> None:
        """The store is about to close."""
        with self._lock:
            self._closed = True

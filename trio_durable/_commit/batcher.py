"""One engine's line to its writer. It has one batch on the way at most, and gathers the next."""

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol, TypeVar

import trio

from .._errors import DurableError
from .._inspect.observing import Observer
from .._stores.interface import WORK, Reader, Transaction
from .batch import Batch, Operation, as_store_error
from .watches import Watches
from .writer import Writer, reader_limiter

T = TypeVar("T")

# It bounds a transaction's memory and locks, and the pause when its results come in.
BATCH_LIMIT = 1000


class Contributor(Protocol):
    """The worker, which has writes of its own."""

    def fill(self, batch: Batch) -> None:
        """Add to a batch that is about to go."""

    def absorb(self, results: Sequence[Any], swept: Any) -> None:
        """Take the results of what `fill` added."""

    def hear(self, topics: set[int]) -> None:
        """Others have changed the store."""


class _Request:
    __slots__ = ("done", "id", "operation", "result")

    def __init__(self, operation: Operation, id: str | None) -> None:
        self.operation = operation
        self.id = id
        self.done = trio.Event()
        self.result: Any = None


class Batcher:
    """Reads and writes for the tasks of one trio run."""

    def __init__(self, writer: Writer, on_bug: Callable[[BaseException], None]) -> None:
        self.writer = writer
        self.store = writer.store
        self.watches = Watches()
        self.contributor: Contributor | None = None
        self.observer: Observer | None = None
        self.closed = False
        self._on_bug = on_bug
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.get_ident()
        self._limiter = reader_limiter()
        self._waiting: OrderedDict[_Request, None] = OrderedDict()
        self._sent: list[_Request] | None = None
        self._sent_at = 0.0
        self._wanted = False
        self._pump = trio.lowlevel.ParkingLot()

    def check_open(self) -> None:
        """Refuse a call from after the engine's block, or from another trio run."""
        if self.closed:
            raise trio.ClosedResourceError("this engine is closed; use it inside its block")
        if threading.get_ident() != self._thread:
            raise RuntimeError(
                "an engine works only in the trio run that opened it; from a thread, use "
                "trio.from_thread.run or durable.connect"
            )

    async def write(self, operation: Callable[[Transaction], T], id: str | None = None) -> T:
        """Put an operation in the next commit. If cancelled, it is done whole or not at all."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check_open()
        request = _Request(operation, id)
        self._waiting[request] = None
        self.wake()
        try:
            await request.done.wait()
        finally:
            self._waiting.pop(request, None)
        if isinstance(request.result, Exception):
            raise fresh(request.result)
        result: T = request.result
        return result

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run a query of any size."""
        return await self.call(lambda: self.read_here(query))

    async def peek(self, query: Callable[[Reader], T]) -> T:
        """Run a query of a few records."""
        if not self.store.local:
            return await self.read(query)
        await trio.lowlevel.checkpoint()
        self.check_open()
        return self.read_here(query)

    def read_here(self, query: Callable[[Reader], T]) -> T:
        """Run a query on this thread."""
        try:
            return self.store.read(query)
        except DurableError:
            raise
        except Exception as error:
            raise as_store_error(error) from error

    async def call(self, work: Callable[[], T]) -> T:
        """Do something with the store that may block."""
        self.check_open()
        return await self.writer.call(work, self._limiter)

    async def unregister(self, worker: str) -> None:
        """End a worker's life, even after the batcher has closed."""
        with trio.CancelScope(shield=True):
            await self.writer.call(lambda: self.store.unregister(worker), reader_limiter())

    def wake(self) -> None:
        """There is something for the next batch."""
        if not self._wanted:
            self._wanted = True
            if self._sent is None:
                self._pump.unpark()

    async def serve(self) -> None:
        """Hand batches over, until the batcher is closed and its last answer is in."""
        self.writer.members.append(self)
        try:
            while self._wanted or self._sent is not None or not self.closed:
                if self._wanted and self._sent is None:
                    self._hand_over()
                    if self._sent is None:
                        await trio.lowlevel.checkpoint()
                else:
                    await self._pump.park()
        finally:
            self.writer.members.remove(self)
        # The store must not be closed under a thread that reads its map.
        if self.store.local:
            for _ in range(int(self._limiter.total_tokens)):
                await self._limiter.acquire_on_behalf_of(object())
            self._limiter.total_tokens *= 2

    def close(self) -> None:
        """Take no more requests, and wake those who wait for news."""
        self.closed = True
        self.watches.wake(list(self.watches.by_topic))
        self._pump.unpark()

    def _hand_over(self) -> None:
        count = min(len(self._waiting), BATCH_LIMIT)
        requests = [self._waiting.popitem(last=False)[0] for _ in range(count)]
        self._wanted = bool(self._waiting)
        ids = [request.id for request in requests if request.id is not None]
        batch = Batch([request.operation for request in requests], None, ids)
        if self.contributor is not None:
            self.contributor.fill(batch)
        if batch.operations or batch.sweep is not None:
            self._sent, self._sent_at = requests, perf_counter()
            self.writer.submit(self, batch)

    def committed(self, batch: Batch, topics: set[int], alone: bool) -> None:
        """See `Member.committed`."""
        self._soon(self._finish, batch, topics, alone)

    def announced(self, topics: set[int]) -> None:
        """See `Member.announced`."""
        self._soon(self._hear, topics)

    def _soon(self, action: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._guarded, action, args)

    def _guarded(self, action: Callable[..., None], args: tuple[object, ...]) -> None:
        try:
            action(*args)
        except BaseException as error:
            self._on_bug(error)  # Trio would take the whole program down.

    def _finish(self, batch: Batch, topics: set[int], alone: bool) -> None:
        requests, self._sent = self._sent or [], None
        if self._wanted or self.closed:
            self._pump.unpark()
        for request, result in zip(requests, batch.results, strict=False):
            request.result = result
            request.done.set()
        if self.observer is not None and batch.operations:
            self.observer.committed(len(batch.operations), perf_counter() - self._sent_at)
        if self.contributor is not None:
            self.contributor.absorb(batch.results[len(requests) :], batch.swept)
        if topics:
            # Its own sweep came last, and has seen the work that the commit made.
            self._hear(topics - {WORK} if alone else topics)

    def _hear(self, topics: set[int]) -> None:
        self.watches.wake(topics)
        if self.contributor is not None:
            self.contributor.hear(topics)


def fresh(error: Exception) -> Exception:
    """A copy of an error that several tasks may raise, so that each has its own traceback."""
    clone = copy.copy(error)
    clone.__cause__ = error.__cause__
    return clone

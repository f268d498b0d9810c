"""One engine's line to the store. It has at most one batch on the way, and gathers the next.

It also ends every caller's wait for a store that doesn't answer. That time is real, and not trio's:
a test's clock may leap ahead while a real disk is at work.
"""

import contextlib
import copy
import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

import trio

from .._backoff import Backoff
from .._errors import DurableError, StoreError
from .._portal import call_in_trio, caller_from_threads, checkpoint_if_cancelled, new_event
from .._stores.interface import (
    TIMEOUT_SECONDS,
    WORK,
    Busy,
    CommitInDoubt,
    Reader,
    Transaction,
    Unavailable,
)
from .watches import Watches
from .writer import Batch, Operation, Writer, as_store_error

T = TypeVar("T")

logger = logging.getLogger("trio_durable")

# It bounds a transaction's memory and locks, and the pause when its results come in.
BATCH_LIMIT = 1000

_READERS = 4
_LONG_WRITE_SECONDS = 5
# How long a write is repeated for a lock. A frozen worker keeps its own for a lease, usually 15 s.
_BUSY_SECONDS = TIMEOUT_SECONDS + 15
# How long an engine that is leaving waits for one write.
_LEAVING_SECONDS = 2


class Contributor(Protocol):
    """The worker, which has writes of its own."""

    def fill(self, batch: Batch) -> None:
        """Add to a batch that is about to go."""

    def absorb(self, results: Sequence[Any], swept: Any) -> None:
        """Take the results of what `fill` added."""

    def hear(self, topics: set[int]) -> None:
        """Others have changed the store."""


class Reply:
    """An answer that the task which makes it waits for. The first to be given counts."""

    __slots__ = ("_given", "value")

    def __init__(self) -> None:
        self._given = new_event()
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


class _Waits:
    """Who waits for one kind of answer, and when the store last gave any."""

    def __init__(self) -> None:
        # How to end each wait, and when it began. The oldest is first.
        self.since: dict[Callable[[], None], float] = {}
        self.answered_at = monotonic()

    def end_overdue(self) -> None:
        """End the waits that are too old, unless the store is answering and merely busy."""
        cutoff = monotonic() - TIMEOUT_SECONDS
        if self.answered_at <= cutoff:
            for end, since in list(self.since.items()):
                if since > cutoff:
                    break
                end()


class Batcher:
    """Reads and writes for the tasks of one trio run. Its host's may `write` and `peek` too."""

    def __init__(self, writer: Writer, on_bug: Callable[[BaseException], None]) -> None:
        self.writer = writer
        self.store = writer.store
        self.watches = Watches()
        self.token = trio.lowlevel.current_trio_token()
        self.contributor: Contributor | None = None
        # Told the size and the seconds of each batch.
        self.on_commit: Callable[[int, float], None] | None = None
        self._on_bug = on_bug
        self._thread = threading.get_ident()
        self._call_soon = caller_from_threads()
        # Threads of the engine's own, so that it goes on when trio's pool is full.
        self._readers = trio.CapacityLimiter(_READERS)
        self._unsent: OrderedDict[Reply, tuple[Operation, str | None]] = OrderedDict()
        self._flight: Batch | None = None
        # Who waits for its first operations, since when, and whether that wait has been logged.
        self._replies: list[Reply] = []
        self._sent_at, self._warned = 0.0, False
        # Whether anyone has something for the next batch.
        self._wanted = False
        self._pump = trio.lowlevel.ParkingLot()
        self._writes, self._reads = _Waits(), _Waits()
        self._leaving_since = math.inf
        # Set once a leaving engine has stopped waiting for the store. Later writes fail at once.
        self._given_up = False
        self._closed = False

    def check_open(self) -> None:
        """Refuse a call from after the engine's block, or from another trio run."""
        if self._closed:
            raise trio.ClosedResourceError("this engine is closed; use it inside its block")
        if threading.get_ident() != self._thread:
            raise RuntimeError(
                "an engine works only in the trio run that opened it; from a thread, use "
                "trio.from_thread.run or durable.connect"
            )

    async def write(self, operation: Callable[[Transaction], T], id: str | None = None) -> T:
        """Put an operation in the next commit. If cancelled, it is done whole or not at all."""
        began, backoff = monotonic(), None
        while True:
            await checkpoint_if_cancelled()
            self.check_open()
            reply = Reply()
            self._unsent[reply] = operation, id
            self.wake()
            try:
                result: T = await self.wait_for(reply)
                return result
            except Busy:
                if monotonic() >= min(
                    began + _BUSY_SECONDS, self._leaving_since + _LEAVING_SECONDS
                ):
                    raise
            finally:
                self._unsent.pop(reply, None)
            backoff = backoff or Backoff(0.02, 0.5)
            await call_in_trio(self.token, partial(trio.sleep, backoff.next()))

    async def wait_for(self, reply: Reply) -> Any:
        """Wait for what a write will decide, and raise it if it is an exception."""

        def overdue() -> None:
            reply.give(self._no_answer(sent=self._unsent.pop(reply, None) is None))

        self._writes.since[overdue] = monotonic()
        try:
            result = await reply.wait()
        finally:
            del self._writes.since[overdue]
        if isinstance(result, Exception):
            raise fresh(result)
        return result

    async def read(self, query: Callable[[Reader], T]) -> T:
        """Run a query of any size."""
        return await self.call(lambda: self.read_here(query))

    async def peek(self, query: Callable[[Reader], T]) -> T:
        """Run a query of a few records."""
        if not trio.lowlevel.in_trio_task():
            return await call_in_trio(self.token, lambda: self.peek(query))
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
        # The store bounds each call, but in an outage the calls in the queue would add up.
        with trio.CancelScope() as scope:
            if not (self.store.local or self._readers.available_tokens):
                self._reads.since[scope.cancel] = monotonic()
            try:
                result = await self.writer.call(work, self._readers)
            except StoreError:
                self.check_open()  # Leaving the engine's block closes the store under the call.
                raise
            finally:
                self._reads.since.pop(scope.cancel, None)
            self._reads.answered_at = monotonic()
            return result
        raise self._no_answer(sent=False)

    async def unregister(self, worker: str) -> None:
        """End a worker's life, even after `close`."""
        with trio.CancelScope(shield=True):
            await self.writer.call(lambda: self.store.unregister(worker), trio.CapacityLimiter(1))

    # Batches.

    @property
    def idle(self) -> bool:
        """Whether a write now would have a commit to itself."""
        return self._flight is None and not self._wanted

    def wake(self) -> None:
        """There is something for the next batch."""
        if not self._wanted:
            self._wanted = True
            if self._flight is None:
                self._pump.unpark()

    async def serve(self) -> None:
        """Hand batches over, until it is closed and its last answer is in."""
        self.writer.members.append(self)
        try:
            while self._wanted or self._flight is not None or not self._closed:
                if self._wanted and self._flight is None:
                    self._hand_over()
                    if self._flight is None:
                        await trio.lowlevel.checkpoint()
                else:
                    await self._pump.park()
        finally:
            self.writer.members.remove(self)
            # If a fault has ended it, no cancel reaches the asyncio tasks that wait.
            self.close()
            for end in list(self._writes.since):
                end()
        # The store must not be closed under a thread that reads its map.
        if self.store.local:
            for _ in range(_READERS):
                await self._readers.acquire_on_behalf_of(object())
            self._readers.total_tokens *= 2

    def _hand_over(self) -> None:
        unsent = self._unsent
        taken = [unsent.popitem(last=False) for _ in range(min(len(unsent), BATCH_LIMIT))]
        self._wanted = bool(unsent)
        ids = [id for _, (_, id) in taken if id is not None]
        batch = Batch([operation for _, (operation, _) in taken], None, ids)
        if self.contributor is not None:
            self.contributor.fill(batch)
        if batch.operations or batch.sweep is not None:
            self._flight, self._replies = batch, [reply for reply, _ in taken]
            self._sent_at, self._warned = monotonic(), False
            if self._given_up:
                self._fail(batch, sent=False)
            else:
                self.writer.submit(self, batch)

    def committed(self, batch: Batch, topics: set[int], alone: bool) -> None:
        """Take a batch's results from the writer's thread."""
        self._soon(self._committed, batch, topics, alone)

    def announced(self, topics: set[int]) -> None:
        """Take news from another thread."""
        self._soon(self._hear, topics)

    def _soon(self, action: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._call_soon(self._guarded, action, args)

    def _guarded(self, action: Callable[..., None], args: tuple[object, ...]) -> None:
        try:
            action(*args)
        except BaseException as error:
            self._on_bug(error)  # Trio would take the whole program down.

    def _committed(self, batch: Batch, topics: set[int], alone: bool) -> None:
        if self._flight is not batch:
            return
        now = monotonic()
        if not isinstance(batch.results[0] if batch.results else batch.swept, _SILENCE):
            self._writes.answered_at = now
            if self._warned:
                logger.warning("the store answered, after %.0f s", now - self._sent_at)
        if self.on_commit is not None and batch.operations:
            self.on_commit(len(batch.operations), now - self._sent_at)
        self._land(batch.results, batch.swept)
        if topics:
            # A sweep comes last in its commit, so it has seen the work that the commit made.
            self._hear(topics - {WORK} if alone and batch.swept is not None else topics)

    def _land(self, results: Sequence[Any], swept: Any) -> None:
        self._flight, replies, self._replies = None, self._replies, []
        if self._wanted or self._closed:
            self._pump.unpark()
        for reply, result in zip(replies, results, strict=False):
            reply.give(result)
        if self.contributor is not None:
            self.contributor.absorb(results[len(replies) :], swept)

    def _hear(self, topics: set[int]) -> None:
        self.watches.wake(topics)
        if self.contributor is not None:
            self.contributor.hear(topics)

    # A store that doesn't answer.

    def check_waits(self) -> None:
        """Log a long write, and end the waits that are overdue. Call it about once a second."""
        self._writes.end_overdue()
        self._reads.end_overdue()
        if (flight := self._flight) is None:
            return
        if monotonic() - max(self._sent_at, self._leaving_since) >= _LEAVING_SECONDS:
            logger.warning("leaving without the store's answer; a worker will recover what is left")
            self._given_up = True
            self._fail(flight, sent=True)
        elif monotonic() - self._sent_at >= _LONG_WRITE_SECONDS and not self._warned:
            self._warned = True
            logger.warning("a write has waited %d s: %s", _LONG_WRITE_SECONDS, self._likely_cause())

    def _fail(self, batch: Batch, *, sent: bool) -> None:
        error = self._no_answer(sent=sent)
        self._land([error] * len(batch.operations), batch.sweep and error)

    def _likely_cause(self) -> str:
        if self.store.local:
            return "another process may be paused in the middle of a write, or the disk may be slow"
        return "the database may be down, out of reach or locked"

    def _no_answer(self, *, sent: bool) -> Exception:
        problem = f"The store gave no answer in time: {self._likely_cause()}."
        if sent:
            return CommitInDoubt(f"{problem} The outcome of this write is unknown; repeat it.")
        return Unavailable(f"{problem} Nothing was stored; try again.")

    def begin_leaving(self) -> None:
        """The engine's grace is over, so from now on it waits only briefly for any write."""
        self._leaving_since = min(self._leaving_since, monotonic())

    def close(self) -> None:
        """Take no more requests, and wake those who wait for news."""
        self._closed = True
        self.begin_leaving()
        self.watches.wake(list(self.watches.by_topic))
        self._pump.unpark()


_SILENCE = (Unavailable, CommitInDoubt)


def fresh(error: Exception) -> Exception:
    """A copy of an error that several tasks may raise, so that each has its own traceback."""
    clone = copy.copy(error)
    clone.__cause__ = error.__cause__
    return clone

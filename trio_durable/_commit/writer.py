"""An open store with its writer thread, shared by every engine in the process that names it."""

import os
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

import trio

from .._stores.interface import Store
from .._stores.lmdb.directory import locate
from .._stores.location import Location, is_url, open_store
from .batch import Batch, commit

T = TypeVar("T")

_READERS = 4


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


class SharedWriter(Writer):
    """Whatever arrives during one flush goes into the next."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.poll_interval = store.poll_interval
        self.users = 0
        self._submitted: queue.SimpleQueue[tuple[Member, Batch] | None] = queue.SimpleQueue()
        store.listen(self.announce)
        self._thread = threading.Thread(target=self._write, name="trio-durable writer", daemon=True)
        self._thread.start()

    def submit(self, member: Member, batch: Batch) -> None:
        """See `Writer.submit`."""
        self._submitted.put((member, batch))

    async def call(self, work: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        """See `Writer.call`. A server may take long to answer, and the caller needn't wait."""
        abandon = not self.store.local
        return await trio.to_thread.run_sync(work, limiter=limiter, abandon_on_cancel=abandon)

    def _write(self) -> None:
        # The None comes only after every engine has had its last answer.
        while first := self._submitted.get():
            submitted = [first]
            while not self._submitted.empty() and (more := self._submitted.get()):
                submitted.append(more)
            self._commit(submitted)
            del first, submitted

    def close(self) -> None:
        """Stop the thread, and close the store."""
        self._submitted.put(None)
        self._thread.join()
        self.store.close()


_lock = threading.Lock()
_writers: dict[str, SharedWriter] = {}


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _writers.clear()


os.register_at_fork(after_in_child=_forget_parent)


def _acquire(location: Location, create: bool) -> tuple[str, SharedWriter]:
    key = os.fspath(location if is_url(location) else locate(location))
    with _lock:
        if key not in _writers:
            store = open_store(location, create=create)
            try:
                _writers[key] = SharedWriter(store)
            except BaseException:
                store.close()
                raise
        _writers[key].users += 1
        return key, _writers[key]


def _release(key: str, writer: SharedWriter) -> None:
    with _lock:
        writer.users -= 1
        if not writer.users and _writers.get(key) is writer:
            _writers.pop(key).close()


def reader_limiter() -> trio.CapacityLimiter:
    """Threads of the engine's own, so that it goes on when trio's pool is full."""
    return trio.CapacityLimiter(_READERS)


@asynccontextmanager
async def open_writer(location: Location, *, create: bool = True) -> AsyncIterator[Writer]:
    """Open a store, or join the engines that have it open."""
    limiter = reader_limiter()
    key, writer = await trio.to_thread.run_sync(_acquire, location, create, limiter=limiter)
    try:
        yield writer
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(_release, key, writer, limiter=limiter)

"""Group commit: many operations in one transaction, each with an outcome of its own.

Every engine in a process that names a store shares one open copy of it, with one writer thread.
"""

import os
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, Protocol, TypeVar

import attrs
import trio

from .._errors import DurableError, StoreError
from .._stores.cipher import Cipher
from .._stores.damage import UNREADABLE
from .._stores.encryption import cipher_of
from .._stores.interface import Busy, CommitInDoubt, Damaged, Store, Transaction, Unavailable
from .._stores.location import Location, canonical, file_identity, open_store

T = TypeVar("T")

# How long leaving waits for the thread, which may be in the middle of connecting.
_CLOSE_SECONDS = 2

Operation = Callable[[Transaction], Any]


@attrs.define(eq=False)
class Batch:
    """What one engine has to write. A result that is an exception means that nothing was done."""

    operations: list[Operation]
    # It comes after the operations of every batch in the commit, so it sees the work they made.
    sweep: Operation | None
    ids: list[str]
    results: Sequence[Any] = ()
    swept: Any = None


def commit(store: Store, batches: Sequence[Batch]) -> set[int]:
    """Write the batches, fill in their results, and give the topics that they touched."""
    operations = [operation for batch in batches for operation in batch.operations]
    operations += [batch.sweep for batch in batches if batch.sweep is not None]
    topics: set[int] = set()
    ids = [id for batch in batches for id in batch.ids]
    results = iter(_write(store, operations, ids, topics))
    for batch in batches:
        batch.results = list(islice(results, len(batch.operations)))
    for batch in batches:
        batch.swept = batch.sweep and next(results)
    return topics


def _write(
    store: Store, operations: list[Operation], ids: list[str], topics: set[int]
) -> list[Any]:
    try:
        results, touched = store.write(lambda txn: (_apply(txn, operations), txn.topics), ids)
    except _SomeAreBusy as some:
        free = [each for n, each in enumerate(operations) if n not in some.busy]
        rest = iter(_write(store, free, ids, topics) if free else ())
        return [some.busy.get(n) or next(rest) for n in range(len(operations))]
    except Exception as error:
        outage = isinstance(error, CommitInDoubt | Unavailable)
        if len(operations) == 1 or outage or not _answers(store):
            return [as_store_error(error)] * len(operations)
        # One of them may be all that the store can't take, and it must harm no other.
        half = len(operations) // 2
        first = _write(store, operations[:half], [], topics)
        return first + _write(store, operations[half:], [], topics)
    topics |= touched
    return results


class _SomeAreBusy(Exception):
    """Undoes a transaction, in which the operations with these numbers stopped halfway."""

    def __init__(self, busy: dict[int, Busy]) -> None:
        self.busy = busy


def _apply(txn: Transaction, operations: list[Operation]) -> list[Any]:
    results = []
    busy: dict[int, Busy] = {}
    for number, operation in enumerate(operations):
        try:
            results.append(operation(txn))
        except Busy as error:
            # The rest still run, so that one pass finds all that must wait.
            busy[number] = error.with_traceback(None)
        except Exception as error:
            if busy:
                break
            if isinstance(error, StoreError) or not isinstance(error, DurableError):
                raise
            results.append(error.with_traceback(None))
    if busy:
        raise _SomeAreBusy(busy)
    return results


def _answers(store: Store) -> bool:
    try:
        store.write(lambda txn: txn.get(b"?"))
    except Exception:
        return False
    return True


def as_store_error(error: Exception) -> StoreError:
    """What to tell the user of a failure inside a transaction."""
    if isinstance(error, StoreError):
        return error
    failure: StoreError
    if isinstance(error, UNREADABLE):
        failure = Damaged(f"the store is damaged: a record is unreadable ({error}); restore it")
    else:
        failure = StoreError(f"the store holds something unexpected, which raised {error!r}")
    failure.__cause__ = error
    return failure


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
    """Commits on a thread of its own. Whatever arrives during one flush goes into the next."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.poll_interval = store.poll_interval
        self.users = 0
        # None stops the thread, and comes only after the last engine has left.
        self._submitted: queue.SimpleQueue[tuple[Member, Batch] | None] = queue.SimpleQueue()
        store.listen(self.announce)
        self._thread = threading.Thread(target=self._write, name="trio-durable writer", daemon=True)
        self._thread.start()

    def submit(self, member: Member, batch: Batch) -> None:
        """Hand a batch to the thread."""
        self._submitted.put((member, batch))

    async def call(self, work: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        """Do it on another thread. The caller needn't wait for a server that is slow to answer."""
        abandon = not self.store.local
        return await trio.to_thread.run_sync(work, limiter=limiter, abandon_on_cancel=abandon)

    def _write(self) -> None:
        submitted: list[tuple[Member, Batch] | None] = []
        while None not in submitted:
            submitted = []  # Or the last batch's values would stay in memory while it waits.
            submitted.append(self._submitted.get())
            while not self._submitted.empty():
                submitted.append(self._submitted.get())
            if None not in submitted:
                self._commit([each for each in submitted if each is not None])

    def close(self) -> None:
        """Close the store, which ends any write that is stuck, and stop the thread."""
        self._submitted.put(None)
        self.store.close()
        self._thread.join(_CLOSE_SECONDS)


class _Sharing:
    """The engines that use one location. Its lock is its own, so a slow store delays no other."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._lock = threading.Lock()
        # By the identity of the store's file, as a directory may be replaced while it is open.
        self._writers: dict[object, SharedWriter] = {}

    def join(self, cipher: Cipher, create: bool, upgrade: bool) -> SharedWriter:
        with self._lock:
            writer = self._writers.get(file_identity(self._location))
            if writer is None:
                store = open_store(self._location, create=create, keys=cipher, upgrade=upgrade)
                try:
                    writer = self._writers[file_identity(self._location)] = SharedWriter(store)
                except BaseException:
                    store.close()
                    raise
            elif cipher_of(writer.store) != cipher:
                raise StoreError(
                    "this process has the store open with other keys; give every engine and "
                    "client the same ones"
                )
            writer.users += 1
            return writer

    def leave(self, writer: SharedWriter) -> None:
        with self._lock:
            writer.users -= 1
            if not writer.users:
                self._writers = {key: each for key, each in self._writers.items() if each.users}
                writer.close()


_sharings: dict[str, _Sharing] = {}

os.register_at_fork(after_in_child=_sharings.clear)


@asynccontextmanager
async def open_writer(
    location: Location, cipher: Cipher, *, create: bool = True, upgrade: bool = False
) -> AsyncIterator[Writer]:
    """Open a store as `open_store` does, or join the engines that have it open."""

    def join() -> tuple[_Sharing, SharedWriter]:
        name = canonical(location)
        sharing = _sharings.setdefault(name, _Sharing(name))
        return sharing, sharing.join(cipher, create, upgrade)

    # A limiter of its own, so that it goes on when trio's pool is full.
    limiter, pid = trio.CapacityLimiter(1), os.getpid()
    sharing, writer = await trio.to_thread.run_sync(join, limiter=limiter)
    try:
        yield writer
    finally:
        if os.getpid() == pid:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(sharing.leave, writer, limiter=limiter)

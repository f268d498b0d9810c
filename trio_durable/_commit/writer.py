"""Where batches are committed, and how the engines on one store hear of each other.

Every engine in a process that names a store shares one open copy of it, with one writer thread.
"""

import os
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

import trio

from .._errors import StoreError
from .._stores.cipher import Cipher
from .._stores.encryption import cipher_of
from .._stores.interface import Store
from .._stores.location import Location, canonical, file_identity, open_store
from .batch import Batch, commit

T = TypeVar("T")

# How long leaving waits for the thread, which may be in the middle of connecting.
_CLOSE_SECONDS = 2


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
                writer = self._open(cipher, create, upgrade)
            elif cipher_of(writer.store) != cipher:
                raise StoreError(
                    "this process has the store open with other keys; give every engine and "
                    "client the same ones"
                )
            writer.users += 1
            return writer

    def _open(self, cipher: Cipher, create: bool, upgrade: bool) -> SharedWriter:
        store = open_store(self._location, create=create, keys=cipher, upgrade=upgrade)
        try:
            writer = SharedWriter(store)
        except BaseException:
            store.close()
            raise
        self._writers[file_identity(self._location)] = writer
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

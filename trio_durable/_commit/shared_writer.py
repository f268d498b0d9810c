"""An open store with its writer thread, shared by every engine in the process that names it."""

import os
import queue
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from .._errors import StoreError
from .._stores.cipher import Cipher
from .._stores.encryption import cipher_of
from .._stores.interface import TIMEOUT_SECONDS, Store, Unavailable
from .._stores.location import Location, is_url, open_store
from .batch import Batch
from .writer import Member, Writer

T = TypeVar("T")

# How long leaving waits for the thread, which may be in the middle of connecting.
_CLOSE_SECONDS = 2

# Python's switch interval, which is how long any busy thread may keep the event loop waiting.
_HEAD_START_SECONDS = 0.005
# With a smaller batch the loop seldom has anything else to do.
_HEAD_START_OPERATIONS = 4


class SharedWriter(Writer):
    """Commits on a thread of its own. Whatever arrives during one flush goes into the next."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.poll_interval = store.poll_interval
        # None stops the thread, and comes only after the last engine has left.
        self._submitted: queue.SimpleQueue[tuple[Member, Batch] | None] = queue.SimpleQueue()
        self._flushing = threading.Event()
        store.on_flush(self._flushing.set)
        store.listen(self.announce)
        self._thread = threading.Thread(target=self._write, name="trio-durable writer", daemon=True)
        self._thread.start()

    def submit(self, member: Member, batch: Batch) -> None:
        """See `Writer.submit`."""
        head_start = self.store.local and len(batch.operations) >= _HEAD_START_OPERATIONS
        if head_start:
            self._flushing.clear()
        self._submitted.put((member, batch))
        if head_start:
            # Each call into LMDB gives up the GIL, so beside a busy loop the thread would get to
            # its flush only once the loop had run out of work. This way the loop works during it.
            self._flushing.wait(_HEAD_START_SECONDS)

    async def call(self, work: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
        """See `Writer.call`. A server may take long to answer, and the caller needn't wait."""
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

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._writer: SharedWriter | None = None

    def join(self, location: Location, create: bool, cipher: Cipher) -> SharedWriter:
        if not self._lock.acquire(timeout=TIMEOUT_SECONDS):
            raise Unavailable("another engine in this process is stuck opening the store")
        try:
            if self._writer is None:
                self._writer = self._open(location, create, cipher)
            elif cipher_of(self._writer.store) != cipher:
                raise StoreError(
                    "this process has the store open with other keys; give every engine and "
                    "client the same ones"
                )
            self._users += 1
            return self._writer
        finally:
            self._lock.release()

    def _open(self, location: Location, create: bool, cipher: Cipher) -> SharedWriter:
        store = open_store(location, create=create, keys=cipher)
        try:
            return SharedWriter(store)
        except BaseException:
            store.close()
            raise

    def leave(self, writer: SharedWriter) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._writer = None
                writer.close()


_sharings: dict[str, _Sharing] = {}

os.register_at_fork(after_in_child=_sharings.clear)


def _join(location: Location, create: bool, cipher: Cipher) -> tuple[_Sharing, SharedWriter]:
    is_directory, key = not is_url(location), os.fspath(location)
    # Nothing but the store itself refuses a path that is empty or has a NUL.
    if is_directory and key.strip() and "\0" not in key:
        key = os.path.realpath(os.path.expanduser(key))
    sharing = _sharings.setdefault(key, _Sharing())
    return sharing, sharing.join(location, create, cipher)


@asynccontextmanager
async def open_writer(
    location: Location, cipher: Cipher, *, create: bool = True, upgrade: bool = True
) -> AsyncIterator[Writer]:
    """Open a store, or join the engines that have it open."""
    # A limiter of its own, so that it goes on when trio's pool is full.
    limiter, pid = trio.CapacityLimiter(1), os.getpid()
    sharing, writer = await trio.to_thread.run_sync(
        _join, location, create, cipher, limiter=limiter
    )
    try:
        yield writer
    finally:
        if os.getpid() == pid:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(sharing.leave, writer, limiter=limiter)

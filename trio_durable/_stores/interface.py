"""What the engine needs from a store.

A store keeps execution records, which it indexes, and one ordered map from bytes to bytes that it
doesn't interpret. It decides nothing about executions: transitions do, through a `Transaction`.
Everything here blocks, and knows nothing of trio. Every failure of the storage itself leaves
`Store.read` and `Store.write` as a `StoreError` that names the cause.

Damage stays as small as its cause. No query raises for an execution whose record can't be read:
each gives a stand-in (see `damage`) or passes over it. A transaction that meets such a record, in
`execution`, `queued`, `owned_by` or `orphans`, also saves the stand-in, mends the indexes and
counts, and keeps the original bytes. A damaged value in the map raises `Damaged` for that key only.
"""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .._errors import StoreError
from .._records.execution import Execution, Route, Status

T = TypeVar("T")

MAX_KEY_BYTES = 400

# The longest that a call waits for a store that doesn't answer.
TIMEOUT_SECONDS = 30.0

# Topics are hints that something changed. They can be lost, so a slow poll stands behind them.
WORK = 0  # A worker may have something to do.
ORPHANS = 1  # A worker may have died.


def topic_of(execution_id: str) -> int:
    """The 32-bit topic on which news of one execution is announced."""
    return zlib.crc32(execution_id.encode()) | 2


class CommitInDoubt(StoreError):
    """The store can't tell whether a commit took place, so it must not simply be repeated."""


class Unavailable(StoreError):
    """The store gave no answer in time. Nothing was stored, and no one change is to blame."""


class Busy(StoreError):
    """Another session keeps a lock that this needs. Nothing was stored: try again in a while.

    `Transaction.execution`, `lock` and `owned_by` raise it before they change anything, so the
    transaction stays usable for work that needs other locks.
    """


class Damaged(StoreError):
    """One stored value can't be read. Only what needs that value is affected.

    The view that raised it stays usable, and the key can be overwritten, deleted or cleared.
    """


class Tickets:
    """Numbers that follow the clock, in nanoseconds, and never repeat in one open store."""

    def __init__(self) -> None:
        self._last = 0
        self.salt = os.urandom(4)

    def take(self, now: float) -> int:
        """The next number. Only the thread that writes may ask."""
        self._last = max(self._last + 1, int(now * 1e9))
        return self._last


class Selection(NamedTuple):
    """The arguments of `Reader.executions`."""

    limit: int
    status: Status | None
    prefix: str
    after: tuple[str, bytes] | None
    newest_first: bool


class Reader(ABC):
    """One consistent view of the store. It is valid only inside the function that is given it."""

    now: float
    """The store's clock when the view was opened."""

    @abstractmethod
    def execution(self, id: str) -> Execution | None:
        """The execution with this id."""

    def execution_many(self, ids: Sequence[str]) -> list[Execution | None]:
        """The execution with each id, in one round trip if a read makes any."""
        return [self.execution(id) for id in ids]

    def executions(
        self,
        *,
        limit: int,
        status: Status | None = None,
        prefix: str = "",
        after: tuple[str, bytes] | None = None,
        newest_first: bool = False,
    ) -> list[Execution]:
        """Up to ``limit`` matching executions that follow the id and serial in ``after``.

        They are ordered by serial or, given a prefix of ids, by the id's bytes; ``newest_first``
        reverses either. The cost follows the page, not the store.
        """
        return self.select(Selection(limit, status, prefix, after, newest_first))

    @abstractmethod
    def select(self, selection: Selection) -> list[Execution]:
        """The page that `executions` asks for."""

    @abstractmethod
    def counts(self) -> dict[Status, int]:
        """How many executions have each status, at a cost that doesn't grow with them."""

    @abstractmethod
    def queues(self) -> dict[Route, tuple[int, float]]:
        """For each route with queued executions: how many, and when the first of them joined.

        In a write, it may leave out that write's own changes.
        """

    @abstractmethod
    def get(self, key: bytes) -> bytes | None:
        """The value under a key.

        :raises Damaged: if the store can tell that the value isn't as it was written.
        """

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """The value under each key."""
        return [self.get(key) for key in keys]

    @abstractmethod
    def scan(
        self,
        prefix: bytes,
        *,
        after: bytes | None = None,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[tuple[bytes, bytes]]:
        """The items under a prefix, in key order. Keys, and ``after``, omit the prefix.

        With ``backwards`` the order is reversed, and the items are those below ``after``.

        :raises Damaged: if any of the values is.
        """

    def salvage(
        self, prefix: bytes, *, after: bytes | None = None, limit: int | None = None
    ) -> Sequence[tuple[bytes, bytes | None]]:
        """Like `scan`, but a damaged value is logged once and given as None.

        It is for a scan that serves many executions, where one value must not hide the rest. A
        store that can tell a damaged value overrides it.
        """
        return self.scan(prefix, after=after, limit=limit)

    def salvage_many(
        self, wanted: Sequence[tuple[bytes, int | None]]
    ) -> list[Sequence[tuple[bytes, bytes | None]]]:
        """`salvage` for each prefix and limit, in one round trip if the store makes any."""
        return [self.salvage(prefix, limit=limit) for prefix, limit in wanted]


class Transaction(Reader):
    """A write that is whole or absent, and that reads its own changes.

    `execution` locks the id, whether or not it exists, and gives the same object each time. Change
    that object, then `save` it. Other keys take no lock: a transition guards them with their
    execution's lock or with `lock`. A store may take a lock as late as the commit, and then starts
    over unless all that was read still stands.
    """

    def __init__(self, now: float, tickets: Tickets) -> None:
        self.now = now
        self.tickets = tickets
        self.topics: set[int] = set()
        """Add to this, and the commit announces them to every other open copy of the store."""

    @abstractmethod
    def save(self, execution: Execution) -> None:
        """Store a new or changed execution, whose id was locked. Cheap to repeat."""

    @abstractmethod
    def remove(self, execution: Execution) -> None:
        """Delete a locked execution's record."""

    @abstractmethod
    def put(self, key: bytes, value: bytes) -> None:
        """Set a key, of at most `MAX_KEY_BYTES`."""

    @abstractmethod
    def delete(self, key: bytes) -> None:
        """Delete a key if it is there."""

    @abstractmethod
    def clear(self, prefix: bytes, limit: int | None = None) -> int:
        """Delete up to ``limit`` keys under a prefix, and say how many went."""

    @abstractmethod
    def lock(self, name: bytes) -> None:
        """Keep out other transactions that lock this name, until the commit."""

    @abstractmethod
    def try_lock(self, name: bytes) -> bool:
        """Like `lock`, but give up if another transaction has it."""

    @abstractmethod
    def queued(self, routes: Collection[Route], limit: int) -> Mapping[int, Iterator[Execution]]:
        """For each priority, the queued executions on these routes, locked, by ticket.

        No more than ``limit`` are taken from each iterator, and those taken may be changed
        meanwhile. Executions that another transaction has locked are passed over.
        """

    @abstractmethod
    def owned_by(self, worker: str) -> list[Execution]:
        """The executions that a worker owns, locked."""

    @abstractmethod
    def orphans(self) -> list[Execution]:
        """The executions whose owner is dead or has unregistered, locked."""

    @abstractmethod
    def dead_workers(self, workers: Collection[str]) -> set[str]:
        """Those of these workers that are dead or have unregistered."""


class Store(ABC):
    """An open store. Any thread may read; one thread at a time writes."""

    poll_interval: float = 1.0
    """Seconds between looks for news whose announcement was lost."""

    local: bool = False
    """Whether reading one record is quick enough to do on the event loop."""

    reveal: Callable[[bytes, bytes], bytes] | None = None
    """Gives the plain value for a key and its stored value. Whoever encrypts the store sets it."""

    @abstractmethod
    def now(self) -> float:
        """Unix time on the clock that all users of the store share. It doesn't block."""

    @abstractmethod
    def read(self, query: Callable[[Reader], T]) -> T:
        """Run a query, which may be run again if the store has to start over."""

    @abstractmethod
    def write(self, change: Callable[[Transaction], T], ids: Collection[str] = ()) -> T:
        """Run a change and flush it, exactly once; one that writes nothing flushes nothing.

        ``change`` may be run again on a fresh transaction, so it must have no other effect. A run
        that is thrown away may have been told that things are absent which aren't. If the last
        raises, nothing is stored. ``ids`` are executions that it will probably ask for. Unless a
        `StoreError` is a `CommitInDoubt`, nothing was stored.
        """

    def write_alone(self, change: Callable[[Transaction], T]) -> T:
        """Like `write`, but no other write is in progress anywhere between its start and commit.

        A store that admits several writers at a time overrides it.
        """
        return self.write(change)

    @abstractmethod
    def register(self) -> str:
        """Make a worker's name, of 16 hex digits, that lives until `unregister` or death."""

    @abstractmethod
    def unregister(self, worker: str) -> None:
        """End a worker's life. It never raises."""

    @abstractmethod
    def workers(self) -> set[str]:
        """The names of the workers that are alive, in any process."""

    def tenure(self, worker: str) -> int | None:
        """The number of the unbroken stretch of life that a worker is in, or None if in doubt.

        While the number stays the same, nobody can have taken the worker for dead. It is None
        from the moment that a lease may have lapsed, and a new number after the next renewal.
        Any thread may ask, and it never blocks. A life that rests on a file lock has no gaps.
        """
        return 0

    @abstractmethod
    def listen(self, callback: Callable[[set[int]], None]) -> None:
        """From now on call back, on the store's own thread, with topics announced elsewhere.

        The store adds `ORPHANS` when it notices a dead worker. It is called at most once.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop its threads and free its files and connections. Calls that wait for it fail."""

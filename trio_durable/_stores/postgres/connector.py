"""What all the threads of a store share: connections, the database's clock, and patience."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from ..._errors import StoreError
from ..interface import TIMEOUT_SECONDS, Unavailable
from .address import Address
from .connection import LOCK_TIMEOUT, Connection, Fault, Rows, Statement

T = TypeVar("T")

LOCK_WAIT = "5s"

NOW = "date_part('epoch', clock_timestamp())"

# A writer must see what the last holder of each lock stored, whatever the server's default.
WRITING = "BEGIN ISOLATION LEVEL READ COMMITTED"
READING = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"

# Made for each transaction, so that a pooler's next client doesn't inherit them. Every query is
# written for one index, and its plan must outlive the statistics of an empty table.
_SETTINGS = f"""
SELECT {NOW},
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true),
    set_config('idle_in_transaction_session_timeout', $1::text, true),
    set_config('tcp_user_timeout', $1::text, true),
    set_config('lock_timeout', '{LOCK_WAIT}', true),
    set_config('statement_timeout', '0', true),
    set_config('plan_cache_mode', 'force_generic_plan', true),
    set_config('enable_seqscan', 'off', true),
    set_config('enable_bitmapscan', 'off', true),
    set_config('max_parallel_workers_per_gather', '0', true),
    set_config('jit', 'off', true)
"""
# A reader locks no rows, so a slow one does little harm.
_READER_IDLE_SECONDS = 600


class Connector:
    """The way to one store's database."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.closing = threading.Event()
        self._offset = -math.inf
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()

    def now(self) -> float:
        """The database's clock."""
        return time.monotonic() + self._offset

    def connect(self) -> Connection:
        """A new connection, which `close` will end."""
        self.check_open()
        connection = Connection(self.address)
        with self._lock:
            if not self.closing.is_set():
                self._connections.add(connection)
                return connection
        connection.close()
        raise _closed()

    def begin(self, connection: Connection, mode: str, *statements: Statement) -> list[Rows]:
        """Open a transaction and run its first statements, checking the clock on the way."""
        idle = self.address.term if mode == WRITING else _READER_IDLE_SECONDS
        asked = time.monotonic()
        _, settings, *results = connection.run(
            (mode,), (_SETTINGS, str(int(idle * 1000))), *statements
        )
        answered = time.monotonic()
        # The clock was read between those two moments. Moving no further than that requires
        # keeps a slow answer from shaking `now`.
        clock = settings[0][0]
        self._offset = min(max(self._offset, clock - answered), clock - asked)
        return results

    def persist(self, attempt: Callable[[], T], patience: float | None = None) -> T:
        """Repeat an attempt through transient faults, for a bounded time from the first."""
        first_fault = None
        pause = 0.0
        while True:
            self.check_open()
            try:
                return attempt()
            except Fault as fault:
                if not fault.transient:
                    raise StoreError(str(fault)) from None
                first_fault = first_fault or time.monotonic()
                allowed = TIMEOUT_SECONDS if patience is None else patience
                if patience is None and fault.sqlstate == LOCK_TIMEOUT:
                    # A frozen worker may keep its locks for that long.
                    allowed += self.address.lease
                if time.monotonic() - first_fault >= allowed:
                    raise Unavailable(f"Gave up after {allowed:g} s. {fault}") from None
            self.closing.wait(pause)
            pause = min(pause * 2 + 0.01, 0.5)

    def check_open(self) -> None:
        """Refuse to go on with a closed store."""
        if self.closing.is_set():
            raise _closed()

    def close(self) -> None:
        """End every connection, and all waiting."""
        with self._lock:
            self.closing.set()
            connections = list(self._connections)
        for connection in connections:
            connection.interrupt()
            connection.close()


def _closed() -> StoreError:
    return StoreError("The PostgreSQL store is closed.")

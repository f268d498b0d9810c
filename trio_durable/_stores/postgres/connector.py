"""The way to a store's database: its URL, its connections, its clock, and retries.

No error quotes the URL, as any part of it may be a misplaced password.
"""

import math
import re
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import attrs
import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from ..._backoff import Backoff
from ..._errors import StoreError
from ..interface import TIMEOUT_SECONDS, Busy, Unavailable
from .connection import COMMIT, LOCK_TIMEOUT, Connection, Fault, Rows, Statement, Timeout, closed

T = TypeVar("T")

_MIN_LEASE = 0.1
_MAX_LEASE = 86_400

# Stricter than libpq, which would take a piece of a mistyped password for a host or a database,
# and quote it in an error.
_URL = re.compile(r"(postgres(?:ql)?://)((?:[^@/?]*@)?[^@?=]*)(?:\?([^@]*))?", re.IGNORECASE)
_OWN_OPTIONS = {"lease": "15", "schema": "trio_durable"}
_LIBPQ_DEFAULTS = {
    "connect_timeout": "5",
    "fallback_application_name": "trio_durable",
    # A server that vanishes without a word is given up after about 15 s.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}

LOCK_WAIT = "5s"

NOW = "date_part('epoch', clock_timestamp())"

# A writer must see what the last holder of each lock stored, whatever the server's default.
WRITING = "BEGIN ISOLATION LEVEL READ COMMITTED"
READING = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"

# These are set for each transaction, so that a pooler's next client doesn't inherit them. Every
# query is written for one index, which the planner must use even if it finds the table empty.
_SETTINGS = f"""
SELECT {NOW}, pg_current_snapshot()::text,
    set_config('search_path', $2::text, true),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true),
    set_config('idle_in_transaction_session_timeout', $1::text, true),
    set_config('tcp_user_timeout', $1::text, true),
    set_config('lock_timeout', '{LOCK_WAIT}', true),
    set_config('statement_timeout', '0', true),
    CASE WHEN current_setting('transaction_timeout', true) <> '0'
        THEN set_config('transaction_timeout', '0', true) END,
    set_config('plan_cache_mode', 'force_generic_plan', true),
    set_config('enable_seqscan', 'off', true),
    set_config('enable_bitmapscan', 'off', true),
    set_config('max_parallel_workers_per_gather', '0', true),
    set_config('jit', 'off', true)
"""
# A reader locks no rows, so a slow one does little harm.
_READER_IDLE_SECONDS = 600
# The server's clock runs on while this host sleeps, so ours must too. Linux has a clock of its own
# for that, and on macOS CLOCK_MONOTONIC does it.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def host_clock() -> float:
    """Seconds on a clock that never goes back, and counts system sleep."""
    return time.clock_gettime(_CLOCK)


@attrs.frozen
class Address:
    """Where a store is, and how to use it."""

    parameters: dict[str, str] = attrs.field(repr=False)
    schema: str
    lease: float

    @property
    def term(self) -> float:
        """Seconds without a renewal until a worker is dead. The lease's rest is for takeover."""
        return self.lease * 0.9

    def redact(self, message: str) -> str:
        """A message from libpq or the server, on one line and without the passwords."""
        for name in ("password", "sslpassword"):
            if secret := self.parameters.get(name):
                message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return " ".join(message.split())


def parse_address(url: str) -> Address:
    """Separate our options from libpq's, and check both."""
    match = _URL.fullmatch(url.strip())
    if match is None or "\0" in url:
        raise _malformed()
    scheme, location, query = match.groups("")
    own = dict(_OWN_OPTIONS)
    others = []
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name in own:
            own[name] = unquote(value)
        else:
            others.append(option)
    parameters = _libpq_parameters(f"{scheme.lower()}{location}?{'&'.join(others)}")
    # libpq tells a primary by the server's greeting, which a pooler may repeat from before a
    # promotion. The connector asks the server itself instead.
    if parameters.get("target_session_attrs") == "primary":
        del parameters["target_session_attrs"]
    return Address(
        _LIBPQ_DEFAULTS | parameters | {"client_encoding": "SQL_ASCII"},
        _schema(own["schema"]),
        _lease(own["lease"]),
    )


def _libpq_parameters(url: str) -> dict[str, str]:
    # libpq's complaints quote the URL, so they mustn't even be the context of ours.
    with suppress(psycopg.Error, UnicodeError):
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
        port, user = parameters.get("port", ""), parameters.get("user", "")
        if re.fullmatch(r"[0-9,]*", port) and ":" not in user:
            return parameters
    raise _malformed()


def _malformed() -> StoreError:
    return StoreError(
        "The PostgreSQL URL is malformed (it isn't shown, as it may hold a password). Write it as "
        "postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, with a numeric port and no "
        "options but lease, schema and libpq's. Within a part, percent-encode @ / ? & = % and "
        "space as %40 %2F %3F %26 %3D %25 and %20."
    )


def _schema(name: str) -> str:
    if not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", name):
        raise StoreError(
            "The URL's schema option must be 1 to 63 ASCII letters, digits, hyphens and "
            "underscores, and not begin with pg_."
        )
    return name


def _lease(text: str) -> float:
    seconds = math.nan
    with suppress(ValueError):
        seconds = float(text)
    if not _MIN_LEASE <= seconds <= _MAX_LEASE:
        raise StoreError(
            f"The URL's lease option must be a number of seconds from {_MIN_LEASE} to "
            f"{_MAX_LEASE}, such as lease=15."
        )
    return seconds


class Connector:
    """What all the threads of a store share."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.closing = threading.Event()
        self._offset = -math.inf
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()

    def now(self) -> float:
        """The database's clock."""
        return host_clock() + self._offset

    def timeout(self, seconds: float | None = None) -> Timeout:
        """The bound for one call."""
        return Timeout(seconds or TIMEOUT_SECONDS, self.closing)

    def connect(self, timeout: Timeout) -> Connection:
        """A new connection to the first of the URL's hosts that is a primary. `close` ends it."""
        parameters: dict[str, Any] = self.address.parameters
        reasons = []
        try:
            for host in timeout.call(partial(conninfo_attempts, parameters)):
                try:
                    return self._connect_to(host, timeout)
                except (psycopg.Error, Fault) as error:
                    reasons.append(str(error))
        # A RuntimeError means that no thread could be started, which may pass too.
        except (psycopg.Error, OSError, UnicodeError, RuntimeError) as error:
            reasons.append(str(error))
        # Outside the handlers, whose errors may know the password.
        raise Fault(f"Can't connect to PostgreSQL: {self.address.redact('; '.join(reasons))}")

    def _connect_to(self, host: dict[str, Any], timeout: Timeout) -> Connection:
        driver = timeout.call(
            lambda: psycopg.connect(autocommit=True, **host), discard=psycopg.Connection.close
        )
        connection = Connection(driver, timeout, self.address.redact)
        try:
            with self._lock:
                self.check_open()
                self._connections.add(connection)
            connection.check_server()
            # A write reads the time before it asks anything, and this may be another server.
            self.begin(connection, READING, COMMIT)
        except BaseException:
            connection.close()
            raise
        return connection

    def begin(self, connection: Connection, mode: str, *statements: Statement) -> list[Rows]:
        """Open a transaction and run its first statements, checking the clock on the way.

        The connection then has a ``snapshot`` from before them.
        """
        idle = self.address.term if mode == WRITING else _READER_IDLE_SECONDS
        asked = host_clock()
        settings = (_SETTINGS, str(int(idle * 1000)), f'"{self.address.schema}", pg_temp')
        _, [(clock, connection.snapshot, *_)], *results = connection.run(
            (mode,), settings, *statements
        )
        answered = host_clock()
        # The clock was read between those two moments. Moving no further than that requires
        # keeps a slow answer from shaking `now`.
        self._offset = min(max(self._offset, clock - answered), clock - asked)
        return results

    def persist(self, attempt: Callable[[], T], timeout: Timeout) -> T:
        """Repeat an attempt through transient faults and held locks, until the time is up."""
        backoff = Backoff(0.005, 0.5)
        reason = None
        while True:
            self.check_open()
            try:
                return attempt()
            except (Fault, Busy) as failure:
                self.check_open()
                if isinstance(failure, Fault) and not failure.transient:
                    raise StoreError(str(failure)) from None
                timeout.failed()
                if isinstance(failure, Busy) or failure.sqlstate == LOCK_TIMEOUT:
                    timeout.extend(self.address.lease)  # A frozen worker keeps its locks that long.
                allowed = timeout.seconds
                # An attempt that the time cut short says less than the one before.
                reason = reason if reason and timeout.waited >= allowed else str(failure)
                timeout.wait(self.closing.wait, min(backoff.next(), allowed - timeout.waited))
                if timeout.waited >= allowed:
                    raise Unavailable(f"Gave up after {allowed:g} s. {reason}") from None

    def check_open(self) -> None:
        """Refuse to go on with a closed store."""
        if self.closing.is_set():
            raise closed()

    def close(self) -> None:
        """End every connection, and all waiting."""
        with self._lock:
            self.closing.set()
            connections = list(self._connections)
        for connection in connections:
            connection.interrupt()
        for connection in connections:
            connection.close()


class Line:
    """One connection, made when it is needed, at which a store's calls take turns."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._turn = threading.Lock()
        self.connection: Connection | None = None

    def call(self, use: Callable[[Connection], T], timeout: Timeout) -> T:
        """Wait for a turn, on the caller's own time, and then `persist`."""
        if not timeout.wait(lambda seconds: self._turn.acquire(timeout=seconds)):
            raise Unavailable(
                f"Gave up after {timeout.seconds:g} s behind other calls that wait for PostgreSQL."
            )
        try:
            return self.persist(use, timeout)
        finally:
            self._turn.release()

    def persist(self, use: Callable[[Connection], T], timeout: Timeout) -> T:
        """During a turn, use the connection until that works. It is left outside a transaction."""

        def attempt() -> T:
            # A commit sent on a connection that is known to be lost would be in doubt for nothing.
            if self.connection is None or not self.connection.is_usable():
                self.connection = self._connector.connect(timeout)
            connection = self.connection
            connection.timeout = timeout
            try:
                return use(connection)
            finally:
                connection.rollback()

        return self._connector.persist(attempt, timeout)

"""The store's own thread, which renews leases, notices deaths and hears announcements."""

import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ..._errors import StoreError
from ..._records.execution import FORMAT
from ..interface import ORPHANS, WORK
from .connection import Connection, Statement, texts
from .connector import NOW, WRITING, Connector
from .leases import Leases, lease_clock
from .timeout import Timeout

_log = logging.getLogger("trio_durable")

# A payload must be under 8,000 bytes, and a topic takes up to nine.
_TOPICS_PER_PAYLOAD = 800
# The sender of news about workers, which every store hears, even the one that it came from.
_ROSTER = "-"
_LONGEST_ROUND = 5.0
_SHORTEST_TIMEOUT = 7.5
_KEEP_DEAD_SECONDS = 3600

_LISTEN = ("LISTEN {s}",)
_NOTIFY = "SELECT pg_notify($1::text, payload) FROM unnest($2::text[]) payload"
# When a lease runs out. A term starts again when the server starts, since nobody could renew while
# it was down, and when our own last outage ended ($1), since the other workers may have shared it.
_EXPIRY = """
greatest(renewed_at, date_part('epoch', pg_postmaster_start_time()), $1::float8) + term
"""
_RENEW = f"""
INSERT INTO {{s}}.workers SELECT unnest($1::text[]), {NOW}, $2::float8, {FORMAT}
ON CONFLICT (name) DO UPDATE SET renewed_at = excluded.renewed_at
"""
_TIME_LEFT = f"SELECT name, {_EXPIRY} - {NOW} FROM {{s}}.workers"
_FORGET_DEAD = f"""
DELETE FROM {{s}}.workers WHERE name IN (
    SELECT name FROM {{s}}.workers WHERE {_EXPIRY} < {NOW} - {_KEEP_DEAD_SECONDS}
    FOR UPDATE SKIP LOCKED)
"""
_END_LEASE = "DELETE FROM {s}.workers WHERE name = $1::text"
# It compares with now(), the transaction's start. By the present time, a lease could look expired
# whose renewal committed in time, but after this statement's snapshot was taken.
_HAS_LEASE = f"""
EXISTS (SELECT FROM {{s}}.workers WHERE name = owner AND {_EXPIRY} > date_part('epoch', now()))
"""
_LIVING = f"SELECT owner FROM (SELECT name AS owner FROM {{s}}.workers) everyone WHERE {_HAS_LEASE}"
_DEAD_AMONG = f"""
SELECT owner FROM unnest($2::text[]) owner WHERE owner <> ALL($3::text[]) AND NOT {_HAS_LEASE}
"""
# Hops through the index from one owner to the next, so it costs nothing for each execution.
_DEAD_OWNERS = f"""
WITH RECURSIVE owners (owner) AS (
    SELECT min(owner) FROM {{s}}.executions WHERE owner IS NOT NULL
    UNION ALL
    SELECT (SELECT min(owner) FROM {{s}}.executions WHERE owner > previous.owner)
    FROM owners previous WHERE owner IS NOT NULL
)
SELECT owner FROM (TABLE owners UNION SELECT unnest($2::text[])) everyone
WHERE owner IS NOT NULL AND owner <> ALL($3::text[]) AND NOT {_HAS_LEASE}
"""


class Heartbeat:
    """Renews the leases of one open store's workers, and passes on news from other stores.

    It has a thread and a connection of its own, so that no slow write or busy event loop can cost
    a worker its lease.
    """

    def __init__(self, connector: Connector, on_round: Callable[[Timeout], None]) -> None:
        self.name = os.urandom(8).hex()
        self.callback: Callable[[set[int]], None] | None = None
        self._connector = connector
        self._on_round = on_round
        self._interval = min(connector.address.lease / 4, _LONGEST_ROUND)
        self.leases = Leases(connector.address.term)
        # Held during a renewal, which would bring back a worker that unregistered meanwhile.
        self._renewing = threading.Lock()
        # Those whose leases had run out at the last round, so that each death is reported once.
        self._dead: set[str] = set()
        self._last_contact = time.monotonic()
        self._resumed_at = 0.0  # On the database's clock. See `_in_contact_since`.
        self._thread = threading.Thread(target=self._run, name="trio_durable leases", daemon=True)

    def start(self, connection: Connection) -> None:
        """Listen from now on, taking over this connection."""
        connection.run(_LISTEN)
        self._connection = connection
        self._last_contact = time.monotonic()
        self._thread.start()

    def join(self) -> None:
        """Once the connector is closed, wait for the thread, unless its listener is stuck."""
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def announcement(self, topics: Collection[int]) -> Statement:
        """The statement that tells the other stores of these topics."""
        words = [f"{topic:x}" for topic in topics]
        payloads = [
            " ".join([self.name, *words[start : start + _TOPICS_PER_PAYLOAD]])
            for start in range(0, len(words), _TOPICS_PER_PAYLOAD)
        ]
        return self._notify(*payloads)

    def _notify(self, *payloads: str) -> Statement:
        return _NOTIFY, self._connector.address.schema, texts(payloads)

    def dead_owners(self, others: Collection[str]) -> Statement:
        """The query for the dead among the stored owners and these others."""
        return _DEAD_OWNERS, self._in_contact_since(), texts(others), texts(self.leases.workers())

    def dead_among(self, workers: Collection[str]) -> Statement:
        """The query for the dead among these workers."""
        return _DEAD_AMONG, self._in_contact_since(), texts(workers), texts(self.leases.workers())

    def living(self) -> Statement:
        """The query for the workers that have a lease."""
        return _LIVING, self._in_contact_since()

    def register(self, worker: str, connection: Connection) -> None:
        """Give a worker its first lease, and renew it from then on."""
        sent_at = lease_clock()
        self._connector.begin(
            connection,
            WRITING,
            (_FORGET_DEAD, self._in_contact_since()),
            (_RENEW, texts([worker]), self._connector.address.term),
            self._notify(_ROSTER),
            ("COMMIT",),
        )
        self.leases.add(worker, sent_at)

    def stop_renewing(self, worker: str) -> None:
        """Let a worker's lease run out."""
        self.leases.remove(worker)
        if self._renewing.acquire(timeout=1):
            self._renewing.release()

    def end_lease(self, worker: str, connection: Connection) -> None:
        """End a lease at once, and tell everyone."""
        news = self._notify(f"{_ROSTER} {ORPHANS:x}")
        self._connector.begin(connection, WRITING, (_END_LEASE, worker), news, ("COMMIT",))

    def _in_contact_since(self) -> float:
        """When our last outage ended. The others may have shared it, so their leases restart."""
        # `_round` sets `_resumed_at` first, so a recent `_last_contact` means that it is current.
        if time.monotonic() - self._last_contact > self._interval * 2.5:
            return self._connector.now()
        return self._resumed_at

    def _timeout(self) -> Timeout:
        """Short enough that a new connection can still renew a lease after a hung one."""
        return self._connector.timeout(max(self._connector.address.lease / 2, _SHORTEST_TIMEOUT))

    def _run(self) -> None:
        while not self._connector.closing.is_set():
            try:
                self._serve(self._connection)
            except StoreError as error:
                self._connection.close()
                if not self._connector.closing.is_set():
                    _log.warning("%s Reconnecting.", error)
                    self._reconnect()

    def _reconnect(self) -> None:
        pause = 0.01
        while not self._connector.closing.wait(pause):
            pause = min(pause * 2, self._interval, 1.0)
            with suppress(StoreError):
                self._connection = self._connector.connect(self._timeout())
                self._connection.run(_LISTEN)
                self._round(self._connection)
                _log.info("Reconnected to PostgreSQL.")
                self._report({WORK, ORPHANS})
                return
            self._connection.close()

    def _serve(self, connection: Connection) -> None:
        poller = select.poll()
        with suppress(ValueError):  # Closed already, as the first round will find.
            poller.register(connection, select.POLLIN)
        next_round = 0.0
        while True:
            if time.monotonic() >= next_round:
                next_round = self._round(connection)
            topics: set[int] = set()
            for payload in connection.notifications():
                sender, *words = payload.decode(errors="replace").split(" ")
                if sender == _ROSTER:
                    next_round = 0.0
                if sender != self.name:
                    with suppress(ValueError):  # Anyone may notify any channel.
                        topics.update([int(word, 16) for word in words])
            self._report(topics)
            poller.poll(math.ceil(max(0.0, next_round - time.monotonic()) * 1000))

    def _round(self, connection: Connection) -> float:
        """Renew our leases and look at the others'. Say when to do so again."""
        started = time.monotonic()
        connection.timeout = self._timeout()
        with self._renewing:
            own, sent_at = self.leases.workers(), lease_clock()
            renewal = [(_RENEW, texts(own), self._connector.address.term)] if own else []
            survey = (_TIME_LEFT, self._in_contact_since())
            leases = self._connector.begin(connection, WRITING, *renewal, survey, ("COMMIT",))[-2]
        if self.leases.renewed(own, sent_at):
            _log.warning("A lease was renewed late, so other workers may have taken over its work.")
            self._report({WORK})
        self._resumed_at = self._in_contact_since()
        self._last_contact = time.monotonic()
        dead = {name for name, left in leases if left <= 0}
        if dead - self._dead:
            self._report({ORPHANS})
        self._dead = dead
        self._on_round(self._timeout())
        expiries = [self._last_contact + left for _, left in leases if left > 0]
        return min([started + self._interval, *expiries])

    def _report(self, topics: set[int]) -> None:
        if topics and self.callback and not self._connector.closing.is_set():
            try:
                self.callback(topics)
            except Exception:
                # The leases depend on this thread.
                _log.exception("The store's listener failed.")

"""Leases, and the store's own thread, which renews them, notices deaths and hears news."""

import logging
import math
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from ..._backoff import Backoff
from ..._errors import StoreError
from ..._records.execution import FORMAT
from ..interface import ORPHANS, WORK
from .connection import COMMIT, Connection, Statement, Timeout, texts
from .connector import NOW, READING, WRITING, Connector, host_clock

_log = logging.getLogger("trio_durable")

# A payload must be under 8,000 bytes, and a topic takes up to nine.
_TOPICS_PER_PAYLOAD = 800
# The sender of news about workers, which every store hears, even the one that it came from.
_ROSTER = "-"
_LONGEST_ROUND = 5.0
_SHORTEST_TIMEOUT = 7.5
_KEEP_DEAD_SECONDS = 3600
# Between looks for news, behind a pooler.
_POLL_SECONDS = 0.05
# The part of a term that we rely on, which allows for clocks that run at different rates.
_TRUSTED = 0.99

_ANNOUNCE = "SELECT announce($1::text[])"
_NOTIFY = "SELECT pg_notify($1::text, payload) FROM unnest($2::text[]) payload"
_NEWS = """
SELECT unnest(payloads) FROM transactions_since($1::text::pg_snapshot), LATERAL (
    SELECT payloads FROM news WHERE sent_in BETWEEN low AND high OFFSET 0) sent
"""
# When a lease runs out. A term starts again when the server starts, since nobody could renew while
# it was down, and when our own last outage ended ($1), since the other workers may have shared it.
_EXPIRY = """
greatest(renewed_at, date_part('epoch', pg_postmaster_start_time()), $1::float8) + term
"""
_RENEW = f"""
INSERT INTO workers SELECT unnest($1::text[]), {NOW}, $2::float8, {FORMAT}
ON CONFLICT (name) DO UPDATE SET renewed_at = excluded.renewed_at
"""
_TIME_LEFT = f"SELECT name, {_EXPIRY} - {NOW} FROM workers"
_FORGET_DEAD = f"""
DELETE FROM workers WHERE name IN (
    SELECT name FROM workers WHERE {_EXPIRY} < {NOW} - {_KEEP_DEAD_SECONDS}
    FOR UPDATE SKIP LOCKED)
"""
_END_LEASE = "DELETE FROM workers WHERE name = $1::text"
# It compares with now(), the transaction's start. By the present time, a lease could look expired
# whose renewal committed in time, but after this statement's snapshot was taken.
_LIVING = f"SELECT name FROM workers WHERE {_EXPIRY} > date_part('epoch', now())"


class _Lease(NamedTuple):
    tenure: int
    good_until: float


class Leases:
    """The leases that one open store renews.

    The server stamps a renewal after it was sent, so a lease is good for a term from the sending.
    Others see a renewal only once it has committed, so it continues a tenure only if its answer
    came while the previous one was still good. Otherwise the worker may have looked dead between.
    """

    def __init__(self, term: float) -> None:
        self._good_for = term * _TRUSTED
        # Replaced whole and never changed in place, so that reading it needs no lock.
        self._leases: dict[str, _Lease] = {}
        self._changing = threading.Lock()

    def workers(self) -> list[str]:
        """The workers to renew, in the order in which their rows are locked."""
        return sorted(self._leases)

    def tenure(self, worker: str) -> int | None:
        """The worker's `Store.tenure`."""
        lease = self._leases.get(worker)
        return lease.tenure if lease and host_clock() < lease.good_until else None

    def add(self, worker: str, sent_at: float) -> None:
        """Note a worker's first lease."""
        with self._changing:
            self._leases = self._leases | {worker: _Lease(1, sent_at + self._good_for)}

    def remove(self, worker: str) -> None:
        """Stop vouching for a worker."""
        with self._changing:
            self._leases = {name: each for name, each in self._leases.items() if name != worker}

    def renewed(self, workers: Collection[str], sent_at: float) -> bool:
        """Note a renewal that has committed, and say whether it came too late for any lease."""
        with self._changing:
            answered_at = host_clock()
            leases = dict(self._leases)
            any_lapsed = False
            for worker in leases.keys() & workers:
                tenure, good_until = leases[worker]
                if answered_at >= good_until:
                    tenure, any_lapsed = tenure + 1, True
                leases[worker] = _Lease(tenure, sent_at + self._good_for)
            self._leases = leases
        return any_lapsed


class Heartbeat:
    """Renews the leases of one open store's workers, and passes on news from other stores.

    It has a thread and a connection of its own, so that no slow write or busy event loop can cost
    a worker its lease.
    """

    def __init__(
        self,
        connector: Connector,
        on_news: Callable[[set[int]], None],
        on_round: Callable[[Timeout], None],
    ) -> None:
        self.name = os.urandom(8).hex()
        self._connector = connector
        self._on_news = on_news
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
        self._listen(connection)
        self._last_contact = time.monotonic()
        self._thread.start()

    def _listen(self, connection: Connection) -> None:
        self._connection = connection
        # Through a pooler, LISTEN would stay with a session that others then get.
        if connection.is_direct:
            connection.run((f'LISTEN "{self._connector.address.schema}"',))
        self._heard_until = connection.snapshot

    def join(self) -> None:
        """Once the connector is closed, wait for the thread, unless its listener is stuck."""
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def payloads(self, topics: Collection[int]) -> list[str]:
        """What tells the other stores of these topics."""
        words = [f"{topic:x}" for topic in topics]
        return [
            " ".join([self.name, *words[start : start + _TOPICS_PER_PAYLOAD]])
            for start in range(0, len(words), _TOPICS_PER_PAYLOAD)
        ]

    def commit_and_notify(self, payloads: list[str]) -> list[Statement]:
        """The end of a transaction that has announced these.

        Transactions that notify wait for the disk one at a time, throughout the server. So that is
        left to one of its own, which has nothing to flush.
        """
        notify = _NOTIFY, self._connector.address.schema, texts(payloads)
        return [COMMIT, notify] if payloads else [COMMIT]

    def living(self) -> Statement:
        """The query for the workers that have a lease."""
        return _LIVING, self._in_contact_since()

    def register(self, worker: str, connection: Connection) -> None:
        """Give a worker its first lease, and renew it from then on."""
        sent_at = host_clock()
        self._connector.begin(
            connection,
            WRITING,
            (_FORGET_DEAD, self._in_contact_since()),
            (_RENEW, texts([worker]), self._connector.address.term),
            *self._commit_roster(_ROSTER),
        )
        self.leases.add(worker, sent_at)

    def stop_renewing(self, worker: str) -> None:
        """Let a worker's lease run out."""
        self.leases.remove(worker)
        if self._renewing.acquire(timeout=1):
            self._renewing.release()

    def end_lease(self, worker: str, connection: Connection) -> None:
        """End a lease at once, and tell everyone."""
        ending = self._commit_roster(f"{_ROSTER} {ORPHANS:x}")
        self._connector.begin(connection, WRITING, (_END_LEASE, worker), *ending)

    def _commit_roster(self, payload: str) -> list[Statement]:
        return [(_ANNOUNCE, texts([payload])), *self.commit_and_notify([payload])]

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
        backoff = Backoff(0.01, min(self._interval, 1.0))
        while not self._connector.closing.wait(backoff.next()):
            with suppress(StoreError):
                self._listen(self._connector.connect(self._timeout()))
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
            for payload in self._news(connection):
                sender, *words = payload.split(" ")
                if sender == _ROSTER:
                    next_round = 0.0
                if sender != self.name:
                    with suppress(ValueError):  # Anyone may notify any channel.
                        topics.update([int(word, 16) for word in words])
            self._report(topics)
            seconds = max(0.0, next_round - time.monotonic())
            if not connection.is_direct:
                seconds = min(seconds, _POLL_SECONDS)
            poller.poll(math.ceil(seconds * 1000))

    def _news(self, connection: Connection) -> list[str]:
        if connection.is_direct:
            return [payload.decode(errors="replace") for payload in connection.notifications()]
        connection.timeout = self._timeout()
        rows, _ = self._connector.begin(connection, READING, (_NEWS, self._heard_until), COMMIT)
        self._heard_until = connection.snapshot
        return [payload for (payload,) in rows]

    def _round(self, connection: Connection) -> float:
        """Renew our leases and look at the others'. Say when to do so again."""
        started = time.monotonic()
        connection.timeout = self._timeout()
        with self._renewing:
            own, sent_at = self.leases.workers(), host_clock()
            renewal = [(_RENEW, texts(own), self._connector.address.term)] if own else []
            survey = (_TIME_LEFT, self._in_contact_since())
            leases = self._connector.begin(connection, WRITING, *renewal, survey, COMMIT)[-2]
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
        if topics and not self._connector.closing.is_set():
            try:
                self._on_news(topics)
            except Exception:
                # The leases depend on this thread.
                _log.exception("The store's listener failed.")

"""The outbox: what a row asks for, and the thread of each engine that carries the rows out.

No transaction spans the store and the application's database. So a row's effect commits in the
store together with a *mark*, and only then does the row leave the outbox. Whoever reads the row in
between, after a crash or on another engine, finds the mark and only repeats the removal. No lock is
held in the database meanwhile, so an engine that stalls holds up no other.

A mark is forgotten after its row has left. An engine that read the row before that, and then
stalled, would carry it out again. So forgetting raises the *generation*, and rows are accepted
only from an engine that read the present generation before it read them.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import attrs
import msgspec
import trio

from .._api.runtime import Runtime
from .._api.starts import Invocation, StartOptions
from .._backoff import Backoff
from .._checks import check_name
from .._errors import DurableError, SerializationError, StoreError
from .._records.execution import encode_record
from .._records.journal import OutcomeKind
from .._records.keys import digest
from .._stores.cipher import MissingKey
from .._stores.damage import UNREADABLE, load_all
from .._stores.interface import Reader, Transaction
from .._transitions import held, reuse
from . import receipts
from .connector import AppConnector, AppTransaction, brief
from .keys import HEAD_BYTES, TableKeys, announce

logger = logging.getLogger("trio_durable")

_GENERATION = b"Og"
_MARK = b"Om"  # + digest of the row's key and its count of failures

_POLL_SECONDS = 0.04
_SWEEP_SECONDS = 60
_DAY = 86400
_FAILED_ROWS_DAYS = 7
# Only a mark whose row is known to have left can go at once. Any other may be for the row of
# another database, whose engines are down.
_STRAY_MARKS_DAYS = 30
_MOST_SPENT_MARKS = 1000
_MOST_STRAY_MARKS = 10_000
_BATCH_ROWS = 200
_BATCH_BYTES = 4 << 20
_ERROR_CHARACTERS = 2000

# Such a row is sound, so it never expires: it waits for an engine that has its key, and the later
# rows of its execution wait behind it.
_LACKED_KEY = (
    f"substr(coalesce(error, ''), 1, {len(MissingKey.__name__)}) = '{MissingKey.__name__}'"
)
_LOCKED = f"WHERE failed_at IS NOT NULL AND {_LACKED_KEY}"
_WAITING = (
    "FROM {outbox} WHERE failed_at IS NULL AND execution_id NOT IN "
    f"(SELECT execution_id FROM {{outbox}} {_LOCKED}) ORDER BY id"
)
_HEAD = f"substr(payload, 1, {HEAD_BYTES})"

_Effect = Callable[[Transaction], object]


# A row's payload is one of these three. Users' tables hold them, so add fields only at the end.


class StartPayload(msgspec.Struct, array_like=True, frozen=True, tag="start"):
    """A start. One by name has `ANY_VERSION`."""

    function: str
    version: int
    arguments: bytes
    trace: bytes
    options: StartOptions
    messages: list[reuse.Message]
    context: bytes = b""

    def effect(self, id: str, runtime: Runtime) -> _Effect:
        """What it does to the store."""
        call = Invocation(runtime.options.registry, self.function, self.version, self.arguments)
        draft = partial(self.options.draft, id, call, trace=self.trace, context=self.context)
        if runtime.worker is not None:
            runtime.worker.reporter.started(draft(now=0))
        return lambda txn: reuse.start(
            txn, draft(now=txn.now), self.arguments, self.messages, call.check_repeat
        )


class SendPayload(msgspec.Struct, array_like=True, frozen=True, tag="send"):
    """A message."""

    topic: str
    value: bytes
    key: str | None
    hold: float | None

    def effect(self, id: str, runtime: Runtime) -> _Effect:
        """What it does to the store."""
        return lambda txn: held.send(txn, id, self.topic, self.value, self.key, self.hold)


class ResolvePayload(msgspec.Struct, array_like=True, frozen=True, tag="resolve"):
    """A promise's value."""

    name: str
    value: bytes
    hold: float | None

    def effect(self, id: str, runtime: Runtime) -> _Effect:
        """What it does to the store."""
        same = partial(runtime.options.registry.codec.same_untyped, replay=False)
        promise = self.name, OutcomeKind.VALUE, self.value
        return lambda txn: held.settle_promise(txn, id, *promise, self.hold, same)


Payload = StartPayload | SendPayload | ResolvePayload

_decode_payload: Callable[[bytes], Payload] = msgspec.msgpack.Decoder(Payload).decode


class _WaitingRow(NamedTuple):
    id: int
    key: str
    kind: str
    execution_id: str
    payload: bytes
    failures: int


class _RowMark(msgspec.Struct, array_like=True, frozen=True):
    """When a row was taken and, if it was refused, the error's class and message."""

    at: float
    error: tuple[str, str] | None = None


_decode_mark = msgspec.msgpack.Decoder(_RowMark).decode


@attrs.define
class _Delivery:
    """One row on its way: the name of its mark, and its effect or why it can have none."""

    mark: bytes
    execution_id: str
    effect: _Effect | Exception

    def take(self, txn: Transaction) -> _RowMark:
        """Have the effect or be refused, and leave the mark."""
        refusal = self.effect if isinstance(self.effect, Exception) else self._try(self.effect, txn)
        error = None
        if refusal is not None:
            message = str(refusal)[:_ERROR_CHARACTERS].encode(errors="replace").decode()
            error = type(refusal).__name__, message.replace("\0", " ")
        txn.put(_MARK + self.mark, encode_record(mark := _RowMark(txn.now, error)))
        return mark

    def _try(self, effect: _Effect, txn: Transaction) -> Exception | None:
        try:
            effect(txn)
        except UNREADABLE as damage:
            # The effect may be half done, so the write must fail. The next refuses this row.
            self.effect = damage
            raise
        except StoreError:
            raise
        except DurableError as refusal:  # A transition refuses before it changes anything.
            return refusal
        return None


def _generation(reader: Reader) -> bytes | None:
    return reader.get(_GENERATION)


def _carry_out(
    read_in: bytes | None, deliveries: Sequence[_Delivery], txn: Transaction
) -> list[_RowMark]:
    """Take each row that has no mark, in order, and give the marks as far as it got."""
    txn.lock(_GENERATION)
    if _generation(txn) != read_in:
        return []
    stored = txn.get_many([_MARK + each.mark for each in deliveries])
    marks, locked = [], set()
    for each, data in zip(deliveries, stored, strict=True):
        if each.execution_id in locked:
            break
        marks.append(mark := each.take(txn) if data is None else _decode_mark(data))
        if mark.error is not None and mark.error[0] == MissingKey.__name__:
            locked.add(each.execution_id)
    return marks


def _forget(marks: Sequence[bytes], txn: Transaction) -> None:
    txn.lock(_GENERATION)
    txn.put(_GENERATION, (int.from_bytes(_generation(txn) or b"") + 1).to_bytes(8))
    for mark in marks:
        txn.delete(_MARK + mark)


def _marks_before(time: float, reader: Reader) -> list[bytes]:
    found = load_all(reader, _MARK, _decode_mark, limit=_MOST_STRAY_MARKS)
    return [name for name, mark in found if mark is not None and mark.at < time]


class Relay:
    """Carries out one database's outbox for an engine, and keeps both tables small. It blocks."""

    def __init__(self, connector: AppConnector, keys: TableKeys, runtime: Runtime) -> None:
        self.keys = keys
        self._connector = connector
        self._runtime = runtime
        # The batcher's methods, called on the engine's loop.
        ask = partial(trio.from_thread.run, trio_token=runtime.batcher.token)
        self._peek = partial(ask, runtime.batcher.peek)
        self._read = partial(ask, runtime.batcher.read)
        self._write = partial(ask, runtime.batcher.write)
        self._store_name: str | None = None
        # The marks of the rows that this relay has seen leave the outbox.
        self._spent: list[bytes] = []
        self._sweep_at = 0.0

    def announce_keys(self) -> None:
        """Have processes without keys refused from now on. If this fails, a sweep sees to it."""
        with suppress(Exception), closing(self._connector):
            announce(self._connector, has_keys=True)

    def serve(self, stop: threading.Event) -> None:
        """Work until stopped. Whatever fails is tried again, and logged when it first does."""
        connector, backoff = self._connector, Backoff(_POLL_SECONDS, 0.5)
        problem, pause = None, 0.0
        while not stop.wait(pause):
            try:
                pause = 0 if self._turn(self._runtime.batcher.store.now()) else _POLL_SECONDS
            except (asyncio.CancelledError, trio.Cancelled):
                pause = _POLL_SECONDS  # Somebody has cancelled every task of an event loop.
            except Exception as error:
                if problem != (problem := brief(error)) and not stop.is_set():
                    logger.error(
                        "the outbox of %s has to wait: %s. It is tried until that is put right; if "
                        "a table is missing, %s",
                        *(connector.name, problem, connector.how_to_create),
                    )
                pause = backoff.next()
                self._disconnect()
            else:
                if problem is not None:
                    logger.warning("the outbox of %s works again", connector.name)
                problem = None
                backoff.reset()
        self._disconnect()

    def _disconnect(self) -> None:
        with suppress(Exception, asyncio.CancelledError, trio.Cancelled):
            self._connector.close()

    def catch_up(self) -> None:
        """Carry out all the rows that wait."""
        with closing(self._connector):
            while self._relay_batch():
                pass

    def _turn(self, now: float) -> bool:
        """Do what is to be done, and say whether there may be more."""
        self._store_name = name = (
            self._store_name or self._peek(receipts.store_name) or self._write(receipts.name_store)
        )
        had_rows = self._relay_batch()
        if sweep_is_due := now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_SECONDS
            self._sweep(name, now, outbox_is_empty=not had_rows)
        if self._spent and (sweep_is_due or len(self._spent) >= _MOST_SPENT_MARKS):
            self._write(partial(_forget, tuple(self._spent)))
            self._spent.clear()
        return had_rows or self._sweep_at <= now

    def _relay_batch(self) -> bool:
        """Carry out the first of the rows that wait, and say whether there were any."""
        if not self._connector.query(f"SELECT id {_WAITING} LIMIT 1"):
            return False
        generation = self._peek(_generation)
        rows = self._connector.transact(_read_batch, write=False)
        deliveries = [self._delivery(row) for row in rows]
        if rows and (marks := self._deliver(generation, deliveries)):
            taken = list(zip(rows, marks, strict=False))
            for row, error in self._connector.transact(partial(self._settle, taken)):
                _log_failure(row, *error)
            self._spent += [each.mark for each in deliveries[: len(marks)]]
        return True

    def _delivery(self, row: _WaitingRow) -> _Delivery:
        delivery = partial(_Delivery, digest(f"{row.key} {row.failures}"), row.execution_id)
        # The store decides even a refusal, as another engine may have been able to read the row.
        try:
            id = check_name(row.execution_id, "an execution's id")
            payload = _decode_payload(self.keys.decrypt(row.payload, row.key, id))
            return delivery(payload.effect(id, self._runtime))
        except msgspec.DecodeError as error:
            return delivery(SerializationError(f"the payload can't be read ({error})"))
        except Exception as error:
            return delivery(error)

    def _deliver(self, generation: bytes | None, deliveries: list[_Delivery]) -> list[_RowMark]:
        while True:
            before = [each.effect for each in deliveries]
            try:
                return list(self._write(partial(_carry_out, generation, deliveries)))
            except StoreError:
                if before == [each.effect for each in deliveries]:
                    raise

    def _settle(
        self, taken: Sequence[tuple[_WaitingRow, _RowMark]], txn: AppTransaction
    ) -> list[tuple[_WaitingRow, tuple[str, str]]]:
        """Delete the rows that were carried out. Set aside the others, and give those."""
        if done := [row for row, mark in taken if mark.error is None]:
            txn.change(
                "DELETE FROM {outbox} WHERE id IN :ids AND key IN :keys",
                ids=[row.id for row in done],
                keys=[row.key for row in done],
            )
        return [
            (row, mark.error)
            for row, mark in taken
            if mark.error is not None
            and txn.change(
                "UPDATE {outbox} SET failed_at = :failed_at, failures = failures + 1, "
                "error = :error WHERE id = :id AND key = :key AND failures = :failures",
                failed_at=mark.at,
                # A message may quote the arguments, which keys are there to hide.
                error=mark.error[0] if self.keys else ": ".join(mark.error),
                id=row.id,
                key=row.key,
                failures=row.failures,
            )
        ]

    def _sweep(self, store_name: str, now: float, *, outbox_is_empty: bool) -> None:
        """Do a bounded part of the cleaning, so that the outbox isn't kept waiting."""
        if receipts.sweep(self._connector, store_name, now, self._read):
            self._sweep_at = now
            return
        self._sweep_failed(now - _FAILED_ROWS_DAYS * _DAY)
        announce(self._connector, has_keys=bool(self.keys))
        # A row that still waits needs its mark, however long the engines were down.
        if outbox_is_empty:
            before = now - _STRAY_MARKS_DAYS * _DAY
            self._spent += self._read(partial(_marks_before, before))

    def _sweep_failed(self, before: float) -> None:
        """Delete the rows that failed before then, and try those again whose key is at hand."""
        connector = self._connector
        expired = f"FROM {{outbox}} WHERE failed_at < :failed_at AND NOT {_LACKED_KEY}"
        # Look first, since on SQLite even a change of nothing waits for every other writer.
        if connector.query(f"SELECT 1 {expired} LIMIT 1", failed_at=before):
            connector.change(f"DELETE {expired}", failed_at=before)
        heads = connector.query(f"SELECT DISTINCT {_HEAD} FROM {{outbox}} {_LOCKED}")
        if readable := [head for (head,) in heads if self.keys.holder(head)]:
            unlock = f"UPDATE {{outbox}} SET failed_at = NULL {_LOCKED} AND {_HEAD} IN :heads"
            connector.change(unlock, heads=readable)


def _read_batch(txn: AppTransaction) -> list[_WaitingRow]:
    sizes = txn.query(f"SELECT length(payload) {_WAITING} LIMIT {_BATCH_ROWS}")
    totals = accumulate(size for (size,) in sizes)
    fitting = len(list(takewhile(lambda total: total <= _BATCH_BYTES, totals)))
    select = f"SELECT {', '.join(_WaitingRow._fields)} {_WAITING} LIMIT :count"
    return [_WaitingRow(*row) for row in txn.query(select, count=fitting or 1)]


def _log_failure(row: _WaitingRow, error: str, message: str) -> None:
    logger.error(
        "row %d of durable_outbox, a %s of execution %r, failed with %s: %s. It stays there %s",
        *(row.id, row.kind, row.execution_id, error, message.rstrip(".")),
        "until an engine has the key"
        if error == MissingKey.__name__
        else f"for {_FAILED_ROWS_DAYS} days; to try it again, set its failed_at to NULL",
    )

"""An engine's task for one database: it carries out the outbox, and keeps both tables small.

It holds no lock in the database while it waits for the store, so an engine that stalls holds up
no other. `_marks` says why several engines may read the same rows.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import sqlalchemy as sa

from .._api.runtime import Runtime
from .._records.keys import digest
from .._stores.cipher import KEYS_VARIABLE, MissingKey, key_id_of
from .._stores.interface import Transaction
from . import _marks, _receipts
from ._connections import begin, brief
from ._keys import Keys, head_of
from ._requests import effect_of
from ._runners import Background, Interrupted
from ._tables import outbox, timestamp

logger = logging.getLogger("trio_durable")

FAILED_ROWS_DAYS = 7

_POLL_SECONDS = 0.04
# The engine's event loop is woken only this often while nothing comes, and leaving waits for it.
_POLLS_AT_A_TIME = 3
_LONGEST_PAUSE_SECONDS = 0.5
_SWEEP_SECONDS = 60
_DAY = 86400
# Only a mark whose row is known to have left can go at once. Any other may be for the row of
# another database, whose engines are down.
_STRAY_MARKS_DAYS = 30
_MOST_SPENT_MARKS = 1000
_BATCH_ROWS = 200
_BATCH_BYTES = 4 << 20

_IS_WAITING = outbox.c.failed_at.is_(None)
_ANY_WAITING = sa.select(outbox.c.id).where(_IS_WAITING).limit(1)
# Such a row is sound, so it never expires: it waits for an engine that has its key.
_LACKED_KEY = sa.func.coalesce(outbox.c.error, "").startswith(MissingKey.__name__)


class Relay:
    """See the module."""

    def __init__(self, engine: sa.Engine, keys: Keys, runtime: Runtime) -> None:
        self._engine = engine
        self._keys = keys
        self._runtime = runtime
        self._batcher = runtime.batcher
        self._background = Background(is_async=engine.dialect.is_async)
        self._store_name: str | None = None
        # The marks of the rows that this relay has seen leave the outbox.
        self._spent: list[bytes] = []
        self._sweep_at = 0.0
        self._warned_of_plain = False

    async def serve(self) -> None:
        """Work until cancelled. Whatever fails is tried again, and logged when it first does."""
        problem, pause = None, _POLL_SECONDS
        while True:
            try:
                await self._turn()
            except Interrupted:
                pass
            except Exception as error:
                if problem != (problem := brief(error)):
                    logger.error(
                        "the outbox of %r has to wait: %s. It is tried until that is put right; if "
                        "a table is missing, call create_tables()",
                        *(self._engine.url, problem),
                    )
                with suppress(Interrupted):
                    await self._background.run(self._background.sleep, pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                if problem is not None:
                    logger.warning("the outbox of %r works again", self._engine.url)
                problem, pause = None, _POLL_SECONDS

    async def _turn(self) -> None:
        while self._store_name is None:
            self._store_name = await self._batcher.peek(_marks.store_name)
            if self._store_name is None:
                await self._batcher.write(_marks.name_store)
        now = self._batcher.store.now()
        sweep_is_due = now >= self._sweep_at
        has_rows = await self._background.run(self._poll, 0 if sweep_is_due else _POLLS_AT_A_TIME)
        if has_rows:
            await self._relay_batch()
        if sweep_is_due:
            self._sweep_at = now + _SWEEP_SECONDS
            await self._sweep(self._store_name, now, outbox_is_empty=not has_rows)
        if self._spent and (sweep_is_due or len(self._spent) >= _MOST_SPENT_MARKS):
            await self._batcher.write(partial(_marks.forget, marks=tuple(self._spent)))
            self._spent.clear()

    def _poll(self, pauses: int) -> bool:
        """Whether a row waits. It pauses so many times, looking before each."""
        for _ in range(pauses or 1):
            with self._engine.connect() as connection:
                if connection.execute(_ANY_WAITING).all():
                    return True
            if pauses:
                self._background.sleep(_POLL_SECONDS)
        return False

    async def _relay_batch(self) -> None:
        generation = await self._batcher.peek(_marks.generation)
        if not (rows := await self._background.run(self._read_batch)):
            return
        jobs = [self._job(row) for row in rows]
        marks = await self._batcher.write(lambda txn: _marks.carry_out(txn, generation, jobs))
        if marks is not None:
            await self._background.run(self._settle, rows, marks)
            self._spent += [job.mark for job in jobs]

    def _read_batch(self) -> Sequence[Any]:
        c = outbox.c
        needed = c.id, c.key, c.kind, c.execution_id, c.payload, c.failures
        waiting = sa.select(*needed).where(_IS_WAITING).order_by(c.id)
        sizes = waiting.with_only_columns(sa.func.length(c.payload)).limit(_BATCH_ROWS)
        with self._engine.connect() as connection:
            totals = accumulate(connection.scalars(sizes).all())
            fitting = len(list(takewhile(lambda total: total <= _BATCH_BYTES, totals)))
            return connection.execute(waiting.limit(fitting or 1)).all()

    def _job(self, row: Any) -> _marks.Job:
        mark = digest(f"{row.key} {row.failures}")
        try:
            effect = effect_of(row, self._keys, self._runtime)
        except Exception as error:
            # The store decides even this, as another engine may have been able to read the row.
            return _marks.Job(mark, partial(_refuse, error))
        if self._keys and key_id_of(row.payload) is None and not self._warned_of_plain:
            self._warned_of_plain = True
            logger.warning(
                "row %d of durable_outbox isn't encrypted. Give the process that wrote it %s, or "
                "sql.Database(keys=...)",
                *(row.id, KEYS_VARIABLE),
            )
        return _marks.Job(mark, effect)

    def _settle(self, rows: Sequence[Any], marks: Sequence[_marks.Mark]) -> None:
        """Delete the rows that were carried out, and set aside those that were refused."""
        taken = list(zip(rows, marks, strict=True))
        done = [row for row, mark in taken if mark.error is None]
        refused = []
        with self._engine.connect() as connection, begin(connection) as transaction:
            connection.execute(
                outbox.delete().where(
                    outbox.c.id.in_([row.id for row in done]),
                    outbox.c.key.in_([row.key for row in done]),
                )
            )
            for row, mark in taken:
                if mark.error is not None and self._set_aside(
                    connection, row, mark.at, *mark.error
                ):
                    refused.append((row.id, row.kind, row.execution_id, *mark.error))
            transaction.commit()
        for id, kind, execution_id, error, message in refused:
            logger.error(
                "row %d of durable_outbox, a %s of execution %r, failed with %s: %s. %s",
                *(id, kind, execution_id, error, message.rstrip(".")),
                "It stays there until an engine has the key"
                if error == MissingKey.__name__
                else f"It stays there for {FAILED_ROWS_DAYS} days; to try it again, set its "
                "failed_at to NULL",
            )

    def _set_aside(
        self, connection: sa.Connection, row: Any, at: float, kind: str, message: str
    ) -> bool:
        this_try = outbox.c.id == row.id, outbox.c.key == row.key, outbox.c.failures == row.failures
        # A message may quote the arguments, which keys are there to hide.
        error = kind if self._keys else f"{kind}: {message}"
        change = {"failed_at": timestamp(at), "failures": row.failures + 1, "error": error}
        return bool(connection.execute(outbox.update().where(*this_try).values(change)).rowcount)

    async def _sweep(self, store_name: str, now: float, *, outbox_is_empty: bool) -> None:
        """Do a bounded part of the cleaning, so that the outbox isn't kept waiting."""
        run = self._background.run
        if due := await run(_receipts.due, self._engine, store_name, now):
            needed = await self._batcher.read(partial(_receipts.still_needed, due))
            await run(_receipts.sweep, self._engine, due, needed, now)
        if len(due) == _receipts.PAGE:
            self._sweep_at = now
            return
        await run(self._sweep_failed, now - FAILED_ROWS_DAYS * _DAY)
        # A row that still waits needs its mark, however long the engines were down.
        if outbox_is_empty:
            before = now - _STRAY_MARKS_DAYS * _DAY
            self._spent += await self._batcher.read(partial(_marks.older_than, time=before))

    def _sweep_failed(self, before: float) -> None:
        """Delete the rows that failed before then, and try those again whose key is at hand."""
        expired = outbox.c.failed_at < timestamp(before), ~_LACKED_KEY
        head, locked = head_of(outbox.c.payload), (~_IS_WAITING, _LACKED_KEY)
        # Look first, since on SQLite even a change of nothing waits for every other writer.
        with self._engine.connect() as connection:
            any_expired = connection.execute(sa.select(outbox.c.id).where(*expired).limit(1)).all()
            heads = connection.scalars(sa.select(head).where(*locked).distinct()).all()
        readable = [each for each in heads if self._keys.holder(each)]
        if any_expired or readable:
            unlocked = outbox.update().where(*locked, head.in_(readable))
            with self._engine.connect() as connection, begin(connection) as transaction:
                connection.execute(outbox.delete().where(*expired))
                connection.execute(unlocked.values(failed_at=None))
                transaction.commit()


def _refuse(error: Exception, txn: Transaction) -> None:
    raise _marks.Refused(error)

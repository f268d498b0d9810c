"""One attempt of a transaction step.

Its first statement inserts the receipt, whose primary key makes every other attempt of the call
wait for this one's end, and then fail if this one committed. Holding that lock, it asks the store
whether the execution is still its own. If so, the receipt can't have been there and been swept,
and no other worker has recorded an outcome. Only then does the user's code run.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import sqlalchemy as sa
import trio

from .._errors import Conflict, StoreError
from .._functions.function import Definition
from .._records.execution import FINAL
from .._steps.info import Info, attempt_of
from .._stores.interface import Reader
from . import _marks
from ._connections import Transaction, begin, brief, is_busy, was_disconnected
from ._keys import Keys
from ._receipts import FIRST_CHECK_SECONDS, run_of
from ._runners import Runner
from ._tables import receipts, timestamp

logger = logging.getLogger("trio_durable")

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
_LONG_WAIT_SECONDS = 5


class _NotYet(Exception):
    """None of the user's code has run, or its outcome is unknown. Look for the receipt again."""


class TransactionAttempt:
    """See the module. ``code`` runs the user's function on a connection."""

    def __init__(
        self,
        info: Info,
        step: Definition,
        engine: sa.Engine,
        keys: Keys,
        runner: Runner,
        code: Callable[[sa.Connection], Any],
    ) -> None:
        attempt = attempt_of(info)
        self._engine, self._keys, self._runner, self._code = engine, keys, runner, code
        assert attempt.steps.host.store is not None
        self._steps, self._store = attempt.steps, attempt.steps.host.store
        self._execution = execution = attempt.steps.run.execution
        self._shape = step.signature(attempt.steps.codec).result
        self._place = info.id, attempt.call.name
        self._is_ours = sa.and_(receipts.c.call == info.id, receipts.c.step == attempt.call.name)
        # While an earlier commit is possible, failing could have the workflow take it for undone.
        self._may_have_committed = execution.epoch > 1 and (
            step.deferred or attempt.call.at <= execution.updated_at
        )
        # The error of this attempt's own commit, if that got no answer.
        self._lost_commit: Exception | None = None
        self._committed = False
        self._result: Any = None

    def run(self) -> Any:
        """The result of the call's one committed transaction."""
        pause, warn_at = _FIRST_PAUSE_SECONDS, monotonic() + _LONG_WAIT_SECONDS
        while True:
            try:
                with self._runner.admitted():
                    return self._try()
            except _NotYet as obstacle:
                if monotonic() >= warn_at:
                    warn_at = float("inf")
                    logger.warning(
                        "step %r of execution %r waits for its database or store: %s",
                        *(self._place[1], self._execution.id, obstacle),
                    )
            self._runner.pause(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _try(self) -> Any:
        name = self._ask_store(_marks.store_name)
        if name is None:
            raise _NotYet("the engine has yet to name its store")
        claimed = False
        try:
            with self._engine.connect() as connection:
                with begin(connection) as transaction:
                    if claimed := self._claim(connection, name):
                        self._perform(transaction)
                        return self._result
                stored = connection.execute(sa.select(receipts.c.result).where(self._is_ours)).all()
        except (Exception, asyncio.CancelledError) as error:
            if self._committed:  # It came while the connection went back to its pool.
                return self._result
            if claimed or not isinstance(error, Exception):
                raise
            if self._may_have_committed or is_busy(error) or was_disconnected(error):
                raise _NotYet(brief(error)) from error
            if receipts.name in str(getattr(error, "orig", "")):
                error.add_note("If the table is missing, call create_tables() on the sql.Database.")
            raise
        if not stored:
            raise _NotYet("its receipt was swept")
        return self._result_in(stored[0].result)

    def _result_in(self, receipt: bytes | None) -> Any:
        if receipt is None:
            raise Conflict(
                f"step {self._place[1]!r} committed through the driver, halfway through its code, "
                "so it has no result and isn't run again; leave commits to the session"
            )
        try:
            return self._shape.decode(self._keys.decrypt(receipt, *self._place))
        except Exception as error:
            # A failure would have the workflow take the step for undone. A closed run records none.
            reason = (
                f"step {self._place[1]!r} has committed, but its result in {receipts.name} can't "
                f"be read. Restore the key or the return type that it was written with. {error}"
            )
            block = partial(self._steps.run.block, reason)
            self._runner.blocking(
                lambda: trio.from_thread.run_sync(block, trio_token=self._steps.token)
            )
            raise

    def _claim(self, connection: sa.Connection, store_name: str) -> bool:
        """Insert the receipt. False means that it is there already."""
        receipt = {
            "call": self._place[0],
            "step": self._place[1],
            "store": store_name,
            "execution_id": self._execution.id,
            "run": run_of(self._execution),
            "check_at": timestamp(self._store.now() + FIRST_CHECK_SECONDS),
        }
        try:
            connection.execute(receipts.insert(), receipt)
        except sa.exc.IntegrityError:
            return False
        return True

    def _perform(self, transaction: Transaction) -> None:
        connection = transaction.connection
        if self._lost_commit is not None:
            raise self._lost_commit  # There was no receipt, so it didn't happen.
        if not self._ask_store(self._is_still_ours):
            # The store takes nothing more from this run, so the error is never recorded.
            raise Conflict(f"execution {self._execution.id!r} has ended, or has another worker")
        self._runner.check_cancelled()
        with transaction.lent():
            value = self._code(connection)
        data = self._shape.encode(value)
        self._result = self._shape.decode(data)
        complete = receipts.update().where(self._is_ours, receipts.c.result.is_(None))
        stored = self._keys.encrypt(data, *self._place)
        if connection.execute(complete.values(result=stored)).rowcount != 1:
            raise RuntimeError(
                f"step {self._place[1]!r} lost its receipt, so nothing was committed; it must not "
                f"roll back through the driver, or change {receipts.name}"
            )
        self._runner.check_cancelled()
        try:
            self._runner.uninterrupted(transaction.commit)
        except Exception as error:
            if isinstance(error, OSError) or was_disconnected(error):
                self._lost_commit, self._may_have_committed = error, True
                raise _NotYet(brief(error)) from error
            raise
        self._committed = True

    def _is_still_ours(self, reader: Reader) -> bool:
        ours, stored = self._execution, reader.execution(self._execution.id)
        if stored is None or stored.status in FINAL:
            return False
        return (stored.token, stored.epoch) == (ours.token, ours.epoch)

    def _ask_store(self, query: Callable[[Reader], Any]) -> Any:
        try:
            if self._store.local:
                return self._store.read(query)
            return self._runner.blocking(lambda: self._store.read(query))
        except StoreError as error:
            raise _NotYet(brief(error)) from error

"""Receipts: how a transaction step happens once, and how long the proof is kept.

An attempt's first statement inserts the receipt, whose primary key makes every other attempt of the
call wait for this one's end. Holding that lock, it asks the store whether the execution is still
its own. If so, the receipt can't have been there and been swept, and no other worker has recorded
an outcome. Only then does the user's code run.

So a receipt can go as soon as the store shows that its call can never run again: the execution has
resolved, continued as new or been purged. A rejected or cancelled one may yet be retried.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import dropwhile
from typing import Any, TypeVar

import trio

from .._backoff import Backoff
from .._errors import Conflict, StoreError
from .._functions.function import Definition
from .._records.execution import FINAL, Execution, Status
from .._records.keys import digest, relisted_id
from .._steps.attempt import Info, attempt_of
from .._stores.cipher import Cipher
from .._stores.damage import is_stand_in
from .._stores.interface import Reader, Transaction
from .connector import AppConnector, AppTransaction, brief
from .keys import TableKeys

T = TypeVar("T")

logger = logging.getLogger("trio_durable")

_PAGE = 200
_STORE_NAME = b"On"
_FIRST_CHECK_SECONDS = 60
_RECHECK_SECONDS = 3600
_MOST_RELISTED = 1000
_LONG_WAIT_SECONDS = 5
# How often a thread that waits to be admitted looks for a cancel.
_CANCEL_SECONDS = 0.05

_INSERT = (
    "INSERT INTO {receipts} AS receipt (call, step, store, execution_id, run, check_at) "
    "VALUES (:call, :step, :store, :execution_id, :run, :check_at) ON CONFLICT (call, step)"
)
_SELECT = "SELECT step, result FROM {receipts} WHERE call = :call AND step IN :names"
# What decides, on PostgreSQL, which table a name means and who may write to it. Setting the first
# resets the second.
_SETTINGS = "session_authorization", "role", "search_path"
_CURRENT_SETTINGS = ", ".join(f"current_setting('{name}')" for name in _SETTINGS)


def store_name(reader: Reader) -> str | None:
    """What tells this store's receipts from those of another on the same database."""
    name = reader.get(_STORE_NAME)
    return None if name is None else name.hex()


def name_store(txn: Transaction) -> str:
    """The store's name, which it is given unless it has one."""
    txn.lock(_STORE_NAME)
    if (name := txn.get(_STORE_NAME)) is None:
        txn.put(_STORE_NAME, name := os.urandom(16))
    return name.hex()


def _run_of(execution: Execution) -> str:
    """Stands for the execution's token, which must not leave the store."""
    return digest("receipts", execution.token).hex()


class NotYet(Exception):
    """None of the user's code has run, or its outcome is unknown. Look for the receipt again."""


class TransactionAttempt:
    """One attempt of a transaction step, whose ``code`` runs the user's function."""

    # From the moment that it asks to commit, a cancel is too late.
    committing = False
    _committed = False
    _result: Any = None
    # The error of this attempt's own commit, which may or may not have happened.
    _failed_commit: Exception | None = None

    def __init__(
        self,
        info: Info,
        step: Definition,
        connector: AppConnector,
        given_keys: Cipher,
        code: Callable[[Any], Any],
    ) -> None:
        attempt = attempt_of(info)
        self._connector, self._code, self._check_cancelled = connector, code, info.check_cancelled
        assert attempt.steps.host.store is not None
        self._steps, self.store = attempt.steps, attempt.steps.host.store
        self._keys = TableKeys.of(given_keys, self.store)
        self._execution = execution = attempt.steps.run.execution
        self._shape = step.signature(attempt.steps.codec).result
        self._call, self._step = info.id, attempt.call.name
        # It has a receipt under each, as a call that was never recorded may have had another name.
        self._names = sorted({self._step, step.name, *step.aliases})
        # While an earlier commit is possible, failing could have the workflow take it for undone.
        self._may_have_committed = execution.epoch > 1 and (
            step.deferred or attempt.call.at <= execution.updated_at
        )
        self._backoff = Backoff(0.01, 0.5)
        self._warn_at = time.monotonic() + _LONG_WAIT_SECONDS

    def run(self, admission: threading.Semaphore) -> Any:
        """In a step's thread: the result of the call's one committed transaction."""
        while True:
            while not admission.acquire(timeout=_CANCEL_SECONDS):
                self._check_cancelled()
            try:
                return self.try_once(self.ask_store_name())
            except NotYet as obstacle:
                pause = self.pause_after(obstacle)
            finally:
                admission.release()
            time.sleep(pause)
            self._check_cancelled()

    def ask_store_name(self) -> str:
        """Before each try, so that no lock is taken while the store is out of reach. It blocks."""
        if (name := self._ask_store(store_name)) is None:
            raise NotYet("the engine has yet to name its store")
        return name

    def pause_after(self, obstacle: NotYet) -> float:
        """How long to wait before the next try."""
        if time.monotonic() >= self._warn_at:
            self._warn_at = float("inf")
            logger.warning(
                "step %r of execution %r waits for its database or store: %s",
                *(self._step, self._execution.id, obstacle),
            )
        return self._backoff.next()

    def try_once(self, store: str) -> Any:
        """Run the code and commit, or give the result in the receipt."""
        claimed = self.committing = False
        receipt = {
            "call": self._call,
            "store": store,
            "execution_id": self._execution.id,
            "run": _run_of(self._execution),
            "check_at": self.store.now() + _FIRST_CHECK_SECONDS,
        }
        try:
            with self._connector.begin(write=True) as txn:
                receipts = [receipt | {"step": name} for name in self._names]
                claims = [self._claim(txn, each) for each in receipts]
                if claimed := None not in claims:
                    self._perform(txn, receipts, claims[0])
                    return self._result
            stored = self._connector.query(_SELECT, call=self._call, names=self._names)
        except (Exception, asyncio.CancelledError) as error:
            if self._committed:  # It came while the connection went back to its pool.
                return self._result
            if claimed or not isinstance(error, Exception):
                raise
            if self._may_have_committed or self._connector.is_passing(error):
                raise NotYet(brief(error)) from error
            raise
        if not stored:
            raise NotYet("its receipt was swept")
        return self._result_in(txn, *stored[0])

    def _claim(self, txn: AppTransaction, receipt: dict[str, Any]) -> Sequence[str] | None:
        """Insert the receipt, and give the settings that did it. None means that it was there."""
        claim = f"{_INSERT} DO NOTHING"
        try:
            if txn.is_sqlite:
                return () if txn.change(claim, **receipt) else None
            return next(iter(txn.query(f"{claim} RETURNING {_CURRENT_SETTINGS}", **receipt)), None)
        except Exception as error:
            error.add_note(f"If durable_receipts is missing, {self._connector.how_to_create}.")
            raise

    def _perform(self, txn: AppTransaction, receipts: list[dict[str, Any]], settings: Any) -> None:
        if self._failed_commit is not None:
            raise self._failed_commit  # There was no receipt, so it didn't happen.
        ask = partial(self._ask_store, self._is_still_ours)
        if not (ask() if self.store.local else txn.blocking(ask)):
            # The store takes nothing more from this run, so the error is never recorded.
            raise Conflict(f"execution {self._execution.id!r} has ended, or has another worker")
        self._check_cancelled()
        with txn.lent():
            value = self._code(txn)
        data = self._shape.encode(value)
        self._result = self._shape.decode(data)
        for each in receipts:
            each["result"] = self._keys.encrypt(data, self._call, each["step"])
        if not all(_complete(txn, each, settings) for each in receipts):
            raise RuntimeError(
                f"step {self._step!r} lost its receipt, so nothing was committed; it must not "
                "roll back through the driver, or change durable_receipts"
            )
        self._check_cancelled()
        self.committing = True
        try:
            txn.commit()
        except Exception as error:
            self._failed_commit, self._may_have_committed = error, True
            raise NotYet(brief(error)) from error
        self._committed = True

    def _result_in(self, txn: AppTransaction, name: str, receipt: bytes | None) -> Any:
        if receipt is None:
            raise Conflict(
                f"step {self._step!r} committed through the driver, halfway through its code, so "
                "it has no result and isn't run again; take that commit out"
            )
        try:
            return self._shape.decode(self._keys.decrypt(receipt, self._call, name))
        except Exception as error:
            # A failure would have the workflow take the step for undone. A closed run records none.
            reason = (
                f"step {self._step!r} has committed, but its result in durable_receipts can't be "
                f"read. Restore the key or the return type that it was written with. {error}"
            )
            block = partial(self._steps.run.block, reason)
            txn.blocking(lambda: trio.from_thread.run_sync(block, trio_token=self._steps.token))
            raise

    def _is_still_ours(self, reader: Reader) -> bool:
        ours, stored = self._execution, reader.execution(self._execution.id)
        if stored is None or stored.status in FINAL:
            return False
        return (stored.token, stored.epoch) == (ours.token, ours.epoch)

    def _ask_store(self, query: Callable[[Reader], T]) -> T:
        try:
            return self.store.read(query)
        except StoreError as error:
            raise NotYet(brief(error)) from error


def _complete(txn: AppTransaction, receipt: dict[str, Any], settings: Sequence[str]) -> bool:
    """Put the result in a receipt, if that is still as it was inserted under these settings."""
    fill = "SET result = :result WHERE receipt.result IS NULL"
    if txn.is_sqlite:
        update = f"UPDATE {{receipts}} AS receipt {fill} AND call = :call AND step = :step"
        return txn.change(update, **receipt) == 1
    # Undo the step's SET LOCAL for this one statement. Its deferred triggers need it back.
    [steps_own] = txn.query(f"SELECT {_CURRENT_SETTINGS}")
    _change_settings(txn, steps_own, settings)
    # An UPDATE would search the table, and at SERIALIZABLE that conflicts with other steps.
    rows = txn.query(f"{_INSERT} DO UPDATE {fill} RETURNING result IS NOT NULL", **receipt)
    _change_settings(txn, settings, steps_own)
    return rows == [(True,)]


def _change_settings(txn: AppTransaction, old: Sequence[str], new: Sequence[str]) -> None:
    for name, _, value in dropwhile(
        lambda it: it[1] == it[2], zip(_SETTINGS, old, new, strict=True)
    ):
        txn.query("SELECT set_config(:name, :value, true)", name=name, value=value)


def sweep(connector: AppConnector, store: str, now: float, read: Callable[[Any], Any]) -> bool:
    """Look at a page of a store's receipts, and say whether more may be due.

    Those whose calls can't run again are deleted, and the next look at the others is put off.

    :param read: Runs a query on the store.
    """
    due = "FROM {receipts} WHERE store = :store AND check_at <= :due_at"
    select = f"SELECT call, execution_id, run {due} LIMIT {_PAGE}"
    if not (page := connector.query(select, store=store, due_at=now)):
        return False
    ids = {id for _, id, _ in page}
    runs = read(lambda reader: {id: set(_runs_that_may_go_on(reader, id)) for id in ids})
    needed = {call for call, id, run in page if runs[id] & {run, None}}
    if spent := [call for call, _, _ in page if call not in needed]:
        connector.change("DELETE FROM {receipts} WHERE call IN :calls", calls=spent)
    if needed:
        put_off = "UPDATE {receipts} SET check_at = :check_at WHERE call IN :calls"
        connector.change(put_off, check_at=now + _RECHECK_SECONDS, calls=list(needed))
    return len(page) == _PAGE


def _runs_that_may_go_on(reader: Reader, id: str) -> Iterator[str | None]:
    """Those under an id, or that a reuse has moved from it. None means that it can't be told."""
    prefix = "".join(relisted_id(id, b"").rpartition("~")[:2])
    found = [reader.execution(id), *reader.executions(limit=_MOST_RELISTED, prefix=prefix)]
    for each in filter(None, found):
        if is_stand_in(each) or len(found) > _MOST_RELISTED:
            yield None
        elif each.status is not Status.RESOLVED:
            yield _run_of(each)

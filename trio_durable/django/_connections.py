"""Django's connections in a worker: who has which, and transactions on them.

Django ties a connection to the thread that made it, and a worker's threads come and go. So the
connections are kept here, and lent to a thread for the length of a step.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from asgiref.sync import sync_to_async
from django.db import close_old_connections, connections, reset_queries, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from .._appdb.connector import AppConnector, AppTransaction
from .._portal import running_asyncio_loop
from .._steps.attempt import Info

logger = logging.getLogger("trio_durable")

_PLACEHOLDER = re.compile(r":(\w+)")


@contextlib.contextmanager
def lent(wrappers: Sequence[BaseDatabaseWrapper]) -> Iterator[None]:
    """Make these the calling thread's connections, for the length of a block."""
    own = {each.alias: each for each in connections.all(initialized_only=True)}
    for each in wrappers:
        each.inc_thread_sharing()
        connections[each.alias] = each
    try:
        yield
    finally:
        for each in wrappers:
            each.dec_thread_sharing()
            if each.alias in own:
                connections[each.alias] = own[each.alias]
            else:
                del connections[each.alias]


def is_in_thread() -> bool:
    """Whether the caller is on no event loop."""
    return running_asyncio_loop() is None and not trio.lowlevel.in_trio_task()


class StepConnections:
    """Has each step get and give up connections as a request does."""

    def __init__(self) -> None:
        # For each thread that has been busy at once, its connection to each database. Those that
        # `CONN_MAX_AGE` keeps are open.
        self._idle: list[list[BaseDatabaseWrapper]] = []
        self._async_steps = 0
        self._tidying: set[asyncio.Task[None]] = set()

    def around_step(self, info: Info) -> contextlib.AbstractContextManager[None]:
        """The worker's outermost hook."""
        if trio.lowlevel.in_trio_task():
            return contextlib.nullcontext()
        return self._in_thread() if is_in_thread() else self._on_asyncio()

    @contextlib.contextmanager
    def _in_thread(self) -> Iterator[None]:
        try:
            wrappers = self._idle.pop()
        except IndexError:
            wrappers = [connections.create_connection(alias) for alias in connections]
        with contextlib.ExitStack() as stack:
            stack.callback(self._idle.append, wrappers)
            stack.enter_context(lent(wrappers))
            stack.callback(close_old_connections)
            reset_queries()
            close_old_connections()
            yield

    @contextlib.contextmanager
    def _on_asyncio(self) -> Iterator[None]:
        """The async ORM does its work on one thread of its own, which all such steps share."""
        self._async_steps += 1
        try:
            yield
        finally:
            self._async_steps -= 1
            task = asyncio.create_task(sync_to_async(self._tidy_shared_thread)())
            self._tidying.add(task)
            task.add_done_callback(self._tidying.discard)

    def _tidy_shared_thread(self) -> None:
        for each in connections.all(initialized_only=True):
            if not self._async_steps:
                each.queries_log.clear()
                each.close_if_unusable_or_obsolete()
            elif each.errors_occurred and each.connection is not None and not each.is_usable():
                each.close()  # Only then, since another step may be reading from a cursor.


class OrmTransaction(AppTransaction):
    """The transaction that a connection is in: the project's own, or one of ours after `start`."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        connection.ensure_connection()
        self.is_sqlite, self.driver = connection.vendor == "sqlite", connection.connection
        self._connection = connection
        self._atomic: transaction.Atomic | None = None
        self._committed = False

    def _send(self, statement: str, values: dict[str, Any]) -> tuple[Sequence[Any], int]:
        parameters: list[Any] = []

        def bind(found: re.Match[str]) -> str:
            value = values[found[1]]
            parameters.extend(value if isinstance(value, list) else [value])
            return f"({', '.join(['%s'] * len(value))})" if isinstance(value, list) else "%s"

        statement = statement.format(outbox="durable_outbox", receipts="durable_receipts")
        with self._connection.cursor() as cursor:
            cursor.execute(_PLACEHOLDER.sub(bind, statement), parameters)
            return (cursor.fetchall(), 0) if cursor.description else ((), cursor.rowcount)

    def start(self) -> None:
        """Enter an atomic block."""
        atomic = transaction.atomic(self._connection.alias)
        is_outermost = not self._connection.in_atomic_block
        atomic.__enter__()
        self._atomic = atomic
        if is_outermost:  # First in the queue, since one that raises stops the rest.
            self._connection.on_commit(self._note_commit)

    def _note_commit(self) -> None:
        self._committed = True

    def commit(self) -> None:
        """Leave the atomic block. An error in an ``on_commit`` function is no failure of that."""
        assert self._atomic is not None
        atomic, self._atomic = self._atomic, None
        try:
            atomic.__exit__(None, None, None)
        except Exception:
            if not self._committed:
                raise
            logger.exception("an on_commit function failed, after its step had committed")

    def discard(self) -> None:
        """Roll back, unless it has been committed."""
        if self._atomic is not None:
            self._connection.set_rollback(True)
            self._atomic.__exit__(None, None, None)

    def _watched(self) -> contextlib.AbstractContextManager[object]:
        def check(execute: Any, statement: object, *rest: Any) -> Any:
            self._check(str(statement))
            return execute(statement, *rest)

        return self._connection.execute_wrapper(check)


class OrmConnector(AppConnector):
    """Transactions on the calling thread's connection.

    :param is_own: Whether nobody else uses that connection, or closes it.
    """

    how_to_create = "run manage.py migrate"

    def __init__(self, alias: str, *, is_own: bool = False) -> None:
        self.name = f"database {alias!r}"
        self._alias, self._is_own = alias, is_own
        # The driver's connection, if the latest transaction found one open.
        self._kept: object = None

    @contextlib.contextmanager
    def begin(self, *, write: bool) -> Iterator[OrmTransaction]:
        """A transaction that is rolled back unless the block commits it."""
        connection = connections[self._alias]
        self._kept, txn = connection.connection, OrmTransaction(connection)
        with contextlib.ExitStack() as stack:
            if getattr(connection, "pool", None):
                stack.callback(self.close)
            stack.callback(txn.discard)
            # With ``transaction_mode``, even a block that only reads would take SQLite's lock.
            if write or not txn.is_sqlite:
                txn.start()
            yield txn

    def is_passing(self, error: Exception) -> bool:
        """Also if a connection that had been kept open turns out to be lost."""
        connection = connections[self._alias]
        # Django may have replaced it already, as it left the atomic block.
        if self._kept and (connection.connection is not self._kept or not connection.is_usable()):
            connection.close()
            return True
        return super().is_passing(error)

    def close(self) -> None:
        """Close the connection, if it is this connector's own."""
        if self._is_own:
            connections[self._alias].close()

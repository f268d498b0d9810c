"""Real transactions on the application's engine, however that is set up."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

_ENDS_TRANSACTION = re.compile(r"\s*(COMMIT|END|ABORT|ROLLBACK(?!(\s+\w+)?\s+TO\b))\b", re.I)


class Transaction:
    """A transaction that only `commit` commits. Use `begin` to get one."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self._driver: Any = connection.connection.driver_connection
        self._dbapi: Any = connection.connection.dbapi_connection
        self._is_sqlite = connection.dialect.name == "sqlite"
        self._sent_begin = False

    def start(self) -> None:
        """Begin, even on an engine that is set to autocommit."""
        connection = self.connection
        if not self._is_sqlite and connection.dialect.detect_autocommit_setting(self._dbapi):
            connection.execution_options(isolation_level="READ COMMITTED")
        connection.begin()
        # By default sqlite3 begins only before a write, so a savepoint or DDL would commit alone.
        if self._is_sqlite and not self._driver.in_transaction:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            self._sent_begin = True

    def commit(self) -> None:
        """Commit."""
        self.connection.commit()
        self._end_own_begin("COMMIT")

    def discard(self) -> None:
        """Roll back what is left. SQLAlchemy doesn't after a commit that failed or was refused."""
        if not (self.connection.closed or self.connection.invalidated):
            self.connection.rollback()
            self._dbapi.rollback()
            self._end_own_begin("ROLLBACK")

    def _end_own_begin(self, statement: str) -> None:
        # With `autocommit=True`, sqlite3's own commit and rollback do nothing.
        if self._sent_begin and self._driver.in_transaction:
            self.connection.exec_driver_sql(statement)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Keep the code in the block from ending the transaction, or from going on if it tries."""
        refused: list[Exception] = []

        def refuse(*_: object) -> None:
            refused.append(
                RuntimeError(
                    "a @sql.transaction step can't end its connection's transaction, so nothing "
                    "was committed; use session.commit() or session.rollback(), or just return"
                )
            )
            raise refused[0]

        def check(connection: object, cursor: object, statement: str, *_: object) -> None:
            if refused or _ENDS_TRANSACTION.match(statement):
                refuse()

        listeners: Any = [
            ("commit", refuse),
            ("rollback", refuse),
            ("before_cursor_execute", check),
        ]
        for name, listener in listeners:
            sa.event.listen(self.connection, name, listener)
        try:
            yield
        except Exception:
            if not refused:
                raise
        finally:
            for name, listener in listeners:
                sa.event.remove(self.connection, name, listener)
        if refused:
            raise refused[0]


@contextmanager
def begin(connection: sa.Connection) -> Iterator[Transaction]:
    """A transaction that is rolled back unless the block commits it."""
    transaction = Transaction(connection)
    try:
        transaction.start()
        yield transaction
    finally:
        try:
            transaction.discard()
        except Exception as error:
            connection.invalidate(error)  # The server rolls back when the connection closes.


def is_busy(error: Exception) -> bool:
    """Whether the database is up, and the error only says that others are using it."""
    cause = getattr(error, "orig", None)
    while cause is not None and not isinstance(cause, sqlite3.Error):
        cause = cause.__cause__
    locked = getattr(cause, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
    return locked or isinstance(error, sa.exc.TimeoutError)


def was_disconnected(error: Exception) -> bool:
    """Whether the connection was lost."""
    return isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated


def brief(error: Exception) -> str:
    """A database's error on one line, without the statement and its parameters."""
    cause = getattr(error, "orig", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"

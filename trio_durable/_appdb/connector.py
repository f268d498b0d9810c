"""What the outbox and the receipts need of a database library: transactions, and plain SQL.

A connection is taken as the application set it up, and goes back the same. So nothing here sets
anything that outlasts a transaction.
"""

import contextlib
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

# How long an engine that opens or leaves, or a cancel, waits for a query.
QUERY_SECONDS = 1

_ENDS_TRANSACTION = re.compile(r"\s*(COMMIT|END|ABORT|ROLLBACK(?!(\s+\w+)?\s+TO\b))\b", re.I)

# PostgreSQL's codes for a serialization failure, a deadlock, and a table that has just been made.
_LOST_A_RACE = {"40001", "40P01", "42P07"}
_TRANSACTION_HAS_QUERIED = "25001"


class AppTransaction(ABC):
    """A transaction in the application's database. Its methods block, or seem to."""

    is_sqlite: bool
    # The driver's own connection.
    driver: Any
    _refusal: Exception | None = None

    @abstractmethod
    def _send(self, statement: str, values: dict[str, Any]) -> tuple[Sequence[Any], int]:
        """Run a statement as `query` describes, and give its rows and how many it changed."""

    @abstractmethod
    def commit(self) -> None:
        """Commit. Nothing else does."""

    @abstractmethod
    def _watched(self) -> contextlib.AbstractContextManager[object]:
        """In this block, give each statement to `_check`, and `_refuse` any other way to end."""

    def query(self, statement: str, **values: Any) -> list[tuple[Any, ...]]:
        """The rows of a statement.

        It has ``{outbox}`` and ``{receipts}`` for the tables, ``:name`` for a value, and
        ``IN :name`` for a list that isn't empty. A ``:name`` that ends in ``_at`` is Unix time.
        """
        rows, _ = self._send(statement, self._bound(values))
        return [tuple(bytes(it) if type(it) is memoryview else it for it in row) for row in rows]

    def change(self, statement: str, **values: Any) -> int:
        """Like `query`, but say how many rows changed."""
        return self._send(statement, self._bound(values))[1]

    def _bound(self, values: dict[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            if name.endswith("_at"):
                moment = datetime.fromtimestamp(value, UTC)
                values[name] = f"{moment:%Y-%m-%d %H:%M:%S.%f}" if self.is_sqlite else moment
        return values

    def blocking(self, work: Callable[[], T]) -> T:
        """Call what would block an event loop."""
        return work()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Keep the code in the block from ending the transaction, or from going on if it tries."""
        try:
            with self._watched():
                yield
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal is not None:
            raise self._refusal

    def _check(self, statement: str) -> None:
        if self._refusal is not None or _ENDS_TRANSACTION.match(statement):
            self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        self._refusal = self._refusal or RuntimeError(
            "a @transaction step can't end its connection's transaction, so nothing was "
            "committed; return to commit, or raise to roll back"
        )
        raise self._refusal


class AppConnector(ABC):
    """A way into the application's database, for one attempt or one engine."""

    # For messages: which database this is, and what makes its tables.
    name: str
    how_to_create: str
    _may_set_isolation = True

    @abstractmethod
    def begin(self, *, write: bool) -> contextlib.AbstractContextManager[AppTransaction]:
        """A transaction at the application's isolation level, rolled back unless it is committed.

        On SQLite, only one that may ``write`` is a real transaction.
        """

    @abstractmethod
    def close(self) -> None:
        """Give up any connection that was kept between transactions."""

    def is_passing(self, error: Exception) -> bool:
        """Whether the database is up, and another try may well get through."""
        return _code_of(error) in {"busy", *_LOST_A_RACE}

    def query(self, statement: str, **values: Any) -> list[tuple[Any, ...]]:
        """`AppTransaction.query`, in a transaction of its own."""
        return self.transact(lambda txn: txn.query(statement, **values), write=False)

    def change(self, statement: str, **values: Any) -> int:
        """`AppTransaction.change`, in a transaction of its own."""
        return self.transact(lambda txn: txn.change(statement, **values))

    def transact(self, work: Callable[[AppTransaction], T], *, write: bool = True) -> T:
        """Do work of our own in a transaction, and again if another transaction got in its way."""
        while True:
            try:
                with self.begin(write=write) as txn:
                    # At SERIALIZABLE, even our reads could fail the application's transactions.
                    if self._may_set_isolation and not txn.is_sqlite:
                        txn.change("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                    result = work(txn)
                    if write:
                        txn.commit()
                    return result
            except Exception as error:
                if self._may_set_isolation and _code_of(error) == _TRANSACTION_HAS_QUERIED:
                    self._may_set_isolation = False  # A listener queries first, and always will.
                elif _code_of(error) not in _LOST_A_RACE:
                    raise


def _code_of(error: BaseException | None) -> str | None:
    """PostgreSQL's SQLSTATE, or ``"busy"`` if SQLite is locked."""
    while error is not None:
        if isinstance(error, sqlite3.Error):
            is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            return "busy" if is_busy else None
        if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return str(code)
        error = error.__cause__
    return None


def brief(error: Exception) -> str:
    """A database's error on one line, without the statement and its parameters."""
    cause = getattr(error, "orig", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"

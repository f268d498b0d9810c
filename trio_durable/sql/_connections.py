"""The two tables, and real transactions on the application's engine, however that is set up.

Database code is written once, as if it blocked. On an async engine it runs in one of SQLAlchemy's
greenlets, which turns each of its waits into an await on asyncio.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import outcome
import sqlalchemy as sa
import trio
from sqlalchemy.util import greenlet_spawn

from .._appdb.connector import QUERY_SECONDS, AppConnector, AppTransaction
from .._steps.loops import run_on_asyncio

T = TypeVar("T")

metadata = sa.MetaData()

receipts = sa.Table(
    "durable_receipts",
    metadata,
    # The call's idempotency key, and its step: changed code may make another call in that place.
    sa.Column("call", sa.Text, primary_key=True),
    sa.Column("step", sa.Text, primary_key=True),
    sa.Column("store", sa.Text, nullable=False),
    sa.Column("execution_id", sa.Text, nullable=False),
    # A digest of the execution's token, which tells it from a later run under the same id.
    sa.Column("run", sa.Text, nullable=False),
    # Null only until the step's code has returned, which no other transaction should ever see.
    sa.Column("result", sa.LargeBinary),
    sa.Column("check_at", sa.DateTime(timezone=True), nullable=False),
    sa.Index("durable_receipts_to_check", "store", "check_at"),
)

outbox = sa.Table(
    "durable_outbox",
    metadata,
    # The order of the rows. SQLite uses a number again after a delete, so `key` names a row.
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("execution_id", sa.Text, nullable=False),
    sa.Column("payload", sa.LargeBinary, nullable=False),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    # A row waits while `failed_at` is null. `failures` tells a second try from the first.
    sa.Column("failed_at", sa.DateTime(timezone=True)),
    sa.Column("failures", sa.Integer, nullable=False, default=0),
    sa.Column("error", sa.Text),
    sa.Index("durable_outbox_waiting", "failed_at", "id"),
)


class AlchemyTransaction(AppTransaction):
    """A connection's transaction: the application's own, or one of ours after `start`."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.is_sqlite = connection.dialect.name == "sqlite"
        self.in_statement = False
        self._dbapi: Any = connection.connection.dbapi_connection
        self.driver = connection.connection.driver_connection
        # With a driver that is set to autocommit, only statements begin and end a transaction.
        self._sent_begin = False

    def _send(self, statement: str, values: dict[str, Any]) -> tuple[Sequence[Any], int]:
        text = sa.text(statement.format(outbox=self._name(outbox), receipts=self._name(receipts)))
        if lists := [name for name, value in values.items() if isinstance(value, list)]:
            text = text.bindparams(*(sa.bindparam(name, expanding=True) for name in lists))
        result = self.connection.execute(text, values)
        return (result.all(), 0) if result.returns_rows else ((), result.rowcount)

    def _name(self, table: sa.Table) -> str:
        """The engine may have a ``schema_translate_map``."""
        if (schema := self.connection.schema_for_object(table)) is None:
            return table.name
        return f"{self.connection.dialect.identifier_preparer.quote_schema(schema)}.{table.name}"

    def start(self, *, write: bool) -> None:
        """Begin, unless a listener has. What that has set stays set."""
        connection = self.connection
        if not connection.in_transaction():
            connection.begin()
        if not self.is_sqlite:
            if connection.dialect.detect_autocommit_setting(self._dbapi):
                self._begin("BEGIN")
        elif write and not self.driver.in_transaction:
            # sqlite3 would begin only before a write, so a savepoint or DDL would commit alone.
            self._begin("BEGIN IMMEDIATE")
        elif write:
            # Once a deferred transaction has read, it can't wait for the write lock.
            connection.exec_driver_sql("COMMIT")
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            except sa.exc.OperationalError:
                connection.exec_driver_sql("BEGIN")  # The driver expects to have one to end.
                raise
            self._sent_begin = getattr(self.driver, "autocommit", None) is True

    def _begin(self, statement: str) -> None:
        self._sent_begin = True
        self.connection.exec_driver_sql(statement)

    def _end_own_begin(self, statement: str) -> None:
        if self._sent_begin and (not self.is_sqlite or self.driver.in_transaction):
            with contextlib.closing(self._dbapi.cursor()) as cursor:
                cursor.execute(statement)
        self._sent_begin = False

    def commit(self) -> None:
        """Commit."""
        if self._sent_begin and not self.is_sqlite:
            self.connection.exec_driver_sql("COMMIT")
            self._sent_begin = False
        self.connection.commit()
        self._end_own_begin("COMMIT")

    def discard(self) -> None:
        """Roll back what is left. SQLAlchemy doesn't after a commit that failed or was refused."""
        if self.connection.closed or self.connection.invalidated:
            return
        try:
            self._end_own_begin("ROLLBACK")
            self.connection.rollback()
            self._dbapi.rollback()
        except BaseException as error:
            self.connection.invalidate(error)  # The server rolls back when the connection closes.
            if not isinstance(error, Exception):
                raise

    def wait(self, awaitable: Awaitable[T]) -> T:
        """Await, from the greenlet of an async engine."""
        result: T = self._dbapi.run_async(lambda _: awaitable)
        return result

    def blocking(self, work: Callable[[], T]) -> T:
        """Call what would block an event loop."""
        return self.wait(asyncio.to_thread(work)) if self.connection.dialect.is_async else work()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        def before(connection: object, cursor: object, statement: str, *_: object) -> None:
            self._check(statement)
            self.in_statement = True

        def after(*_: object) -> None:
            self.in_statement = False

        listeners: Any = [
            ("commit", self._refuse),
            ("rollback", self._refuse),
            ("before_cursor_execute", before),
            ("after_cursor_execute", after),
        ]
        for name, listener in listeners:
            sa.event.listen(self.connection, name, listener)
        try:
            yield
        finally:
            for name, listener in listeners:
                sa.event.remove(self.connection, name, listener)


class AlchemyConnector(AppConnector):
    """Takes a connection from the application's pool for each transaction.

    :param keep_from: Instead, take one from this pool, and keep it until `close`.
    """

    how_to_create = "call create_tables() on the sql.Database"

    def __init__(self, engine: sa.Engine, keep_from: sa.Pool | None = None) -> None:
        self.name = repr(engine.url)
        self._engine = engine
        self._keep_from = keep_from
        self._kept: sa.PoolProxiedConnection | None = None

    @contextlib.contextmanager
    def begin(self, *, write: bool) -> Iterator[AlchemyTransaction]:
        """A transaction that is rolled back unless the block commits it."""
        pool = self._keep_from
        with self._engine.connect() if pool is None else self._on_kept(pool) as connection:
            txn = AlchemyTransaction(connection)
            try:
                txn.start(write=write)
                yield txn
            finally:
                txn.discard()

    @contextlib.contextmanager
    def _on_kept(self, pool: sa.Pool) -> Iterator[sa.Connection]:
        is_new = self._kept is None
        kept, self._kept = self._kept or pool.connect(), None
        try:
            if is_new:
                kept.commit()  # What the pool's listeners have set must outlast a rollback.
            # A new one each time, so that the application's listeners set up each transaction.
            yield sa.Connection(self._engine, kept)
        except BaseException:
            if kept.is_valid:
                kept.invalidate()
            raise
        self._kept = kept if kept.is_valid else None

    def close(self) -> None:
        """Give up the connection that was kept."""
        kept, self._kept = self._kept, None
        if kept is not None:
            kept.close()

    def is_passing(self, error: Exception) -> bool:
        """Also if the pool was empty, or gave a connection that had been lost."""
        was_lost = isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated
        return was_lost or isinstance(error, sa.exc.TimeoutError) or super().is_passing(error)


class AsyncRelayConnector(AlchemyConnector):
    """For a relay's thread. An async connection belongs to the loop of the engine's async steps."""

    def __init__(self, engine: sa.Engine, keep_from: sa.Pool | None) -> None:
        super().__init__(engine, keep_from)
        self._token = trio.lowlevel.current_trio_token()

    def transact(self, work: Callable[[AppTransaction], T], *, write: bool = True) -> T:
        """Do the work on that loop."""
        return self._on_asyncio(partial(super().transact, work, write=write))

    def close(self) -> None:
        """Give up the connection that was kept."""
        self._on_asyncio(super().close)

    def _on_asyncio(self, work: Callable[[], T]) -> T:
        call = partial(in_greenlet, work)
        return trio.from_thread.run(run_on_asyncio, call, trio_token=self._token)


async def in_greenlet(
    work: Callable[[], T],
    *,
    grace: Callable[[], float] = lambda: 0,
    waits_for_database: Callable[[], bool] = lambda: True,
) -> T:
    """Run database code so that a cancel ends it soon, even if the server is silent.

    :param grace: Says, at a cancel, how many seconds more it has in which to succeed.
    :param waits_for_database: Says whether its cleanup may be cut short.
    """
    task = asyncio.ensure_future(outcome.acapture(partial(greenlet_spawn, work)))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        if seconds := grace():
            await asyncio.wait([task], timeout=seconds)
        task.cancel()
        while not task.done():
            # A driver's cleanup may wait for the same server.
            await asyncio.wait([task], timeout=QUERY_SECONDS)
            if waits_for_database():
                task.cancel()
        if task.cancelled() or isinstance(task.result(), outcome.Error):
            raise
    return task.result().unwrap()

"""The application's database, as a dependency."""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar, ParamSpec, TypeVar, overload

import cattrs
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.util import greenlet_spawn

from .._api.runtime import Runtime
from .._appdb.connector import AppConnector
from .._appdb.database import AppDatabase, DatabaseKind, OutboxRows, StartsWithOptions
from .._appdb.keys import rekey
from .._appdb.receipts import NotYet, TransactionAttempt
from .._checks import Duration, shown
from .._functions.function import Definition, Function
from .._steps.attempt import Info
from ._connections import (
    AlchemyConnector,
    AlchemyTransaction,
    AsyncRelayConnector,
    in_greenlet,
    metadata,
    outbox,
)

P = ParamSpec("P")
T = TypeVar("T")

_AnySession = orm.Session | AsyncSession | orm.scoped_session[Any] | async_scoped_session[Any]

# Any number will do, as long as every process that creates the tables takes the same lock.
_CREATION_LOCK = 0x7472696F5F73716C
# How long a cancel waits for a step's commit.
_COMMIT_SECONDS = 5

SYNC = DatabaseKind("sql.Database(create_engine(...))", (), {})
ASYNC = DatabaseKind("sql.Database(create_async_engine(...))", (), {})


class _NewRow(orm.registry(metadata=metadata).generate_base()):  # type: ignore[misc]
    """Mapped, since `Session.add` is the one write that is a plain call on an `AsyncSession`."""

    __table__ = outbox
    # What the call couldn't ask of an async session.
    __allow_unmapped__ = True
    check: Any = None


@sa.event.listens_for(_NewRow, "before_insert")
def _check_row(mapper: object, connection: sa.Connection, row: _NewRow) -> None:
    if row.check is not None:
        row.check(AlchemyTransaction(connection))


class Database(AppDatabase, StartsWithOptions):
    """The application's own database. Give it to an engine in ``dependencies``.

    That engine then runs :func:`transaction` steps on it, and carries out its outbox: the calls
    of `start`, `send` and `resolve`. A row is set aside if the engine's own call would have raised,
    or if it can't be read. One whose key no engine has never expires, and the later rows of its
    execution wait behind it. The rows of transactions that overlap may interleave.

    :param engine: SQLAlchemy's, sync or async, for a SQLite file or PostgreSQL. With ``NullPool``,
        the outbox keeps one connection open.
    :param keys: Encryption keys, for a process that opens no engine with this database. By default
        they are that engine's, or else those in ``TRIO_DURABLE_KEYS``.
    :param converter: Likewise, the converter that the engines have.
    :param propagate: Likewise, their context variables, which `start` stores.
    """

    metadata: ClassVar[sa.MetaData] = metadata
    """The two tables that it needs, for Alembic's ``target_metadata``."""

    def __init__(
        self,
        engine: sa.Engine | AsyncEngine,
        *,
        keys: Sequence[str] | None = None,
        converter: cattrs.Converter | None = None,
        propagate: Iterable[ContextVar[Any]] | None = None,
    ) -> None:
        self._engine = _check_engine(engine)
        self._async_engine = engine if isinstance(engine, AsyncEngine) else None
        kind, rows = ASYNC if self._async_engine else SYNC, OutboxRows(keys, converter, propagate)
        super().__init__(kind, rows, _steps_at_once(self._engine))

    def __repr__(self) -> str:
        return f"<durable database {self._engine.url!r}>"

    def create_tables(self) -> Awaitable[None]:
        """Create the two tables, unless they are there. Several processes may do so at once.

        It blocks until they exist, on either kind of engine, so awaiting it is optional.
        """
        _block_on(self._engine, lambda connector: connector.transact(_create_tables))
        return _Created()

    def rekey(self) -> int:
        """Rewrite both tables under the first key, and say how many rows that changed.

        It blocks, on either kind of engine. Workers may go on, and it is safe to repeat. Rows that
        were plain are encrypted too.

        :raises StoreError: If a row needs a key that isn't among this database's.
        """
        return _block_on(self._engine, lambda connector: rekey(connector, self._rows.keys))

    @overload
    def start(
        self,
        session: _AnySession,
        id: str,
        fn: Function[P, Any],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None: ...
    @overload
    def start(
        self, session: _AnySession, id: str, fn: str, /, *args: Any, **kwargs: Any
    ) -> None: ...
    def start(
        self, session: _AnySession, id: str, fn: object, /, *args: Any, **kwargs: Any
    ) -> None:
        """`Engine.start`, if and only if the session's transaction commits.

        :raises SerializationError: If an argument doesn't fit. The session is left as it was.
        :raises StoreError: If the engines have keys, and this process has none. On an async
            engine, the session's flush raises it.
        """
        self._add(session, self._rows.start(id, fn, args, kwargs, self._options, self._message))

    def send(
        self,
        session: _AnySession,
        id: str,
        topic: str,
        value: object,
        /,
        *,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        """`Engine.send`, once, if and only if the session's transaction commits."""
        self._add(session, self._rows.send(id, topic, value, key, hold))

    def resolve(
        self,
        session: _AnySession,
        id: str,
        name: str,
        value: object,
        /,
        *,
        hold: Duration | None = None,
    ) -> None:
        """`Engine.resolve`, if and only if the session's transaction commits."""
        self._add(session, self._rows.resolve(id, name, value, hold))

    def _add(self, session: Any, columns: dict[str, Any]) -> None:
        kinds = orm.Session, AsyncSession, orm.scoped_session, async_scoped_session
        if not isinstance(session, kinds):
            raise TypeError(
                f"the first argument must be a Session or AsyncSession, got {shown(session)}; "
                "for a connection, use Session(bind=connection) and flush it"
            )
        try:
            bind = session.get_bind(_NewRow)
        except sa.exc.UnboundExecutionError:
            raise ValueError(
                "this session doesn't know which database has the outbox; give it bind=engine"
            ) from None
        row = _NewRow(**columns, created_at=datetime.now(UTC))
        if self._rows.may_lack_keys() and bind.dialect.is_async:
            row.check = self._rows.refuse_if_engines_have_keys
        elif self._rows.may_lack_keys():
            connection: Any = session.connection(bind_arguments={"mapper": _NewRow})
            self._rows.refuse_if_engines_have_keys(AlchemyTransaction(connection))
        session.add(row)

    def _relay_connector(self) -> AppConnector:
        make = AsyncRelayConnector if self._async_engine else AlchemyConnector
        pool = self._engine.pool
        # Without a pool, each look at the outbox would make a connection.
        return make(self._engine, pool if type(pool) is sa.NullPool else None)

    async def _attach(self, runtime: Runtime) -> None:
        # Made anew, as each engine may have another event loop.
        self._async_admission = asyncio.Semaphore(_steps_at_once(self._engine))
        await super()._attach(runtime)

    def _attempt(self, step: Definition, info: Info, code: Any, session_class: type[Any]) -> Any:
        session = _StepSession(self._async_engine, session_class, code)
        connector, keys = AlchemyConnector(self._engine), self._rows.given_keys
        attempt = TransactionAttempt(info, step, connector, keys, session.run)
        if self._async_engine is None:
            return attempt.run(self._admission)
        return self._on_asyncio(attempt, session)

    async def _on_asyncio(self, attempt: TransactionAttempt, session: "_StepSession") -> Any:
        ask = attempt.ask_store_name
        while True:
            try:
                async with self._async_admission:
                    store = ask() if attempt.store.local else await asyncio.to_thread(ask)
                    return await in_greenlet(
                        partial(attempt.try_once, store),
                        grace=lambda: _COMMIT_SECONDS * attempt.committing,
                        waits_for_database=lambda: not session.lent or session.lent.in_statement,
                    )
            except NotYet as obstacle:
                await asyncio.sleep(attempt.pause_after(obstacle))


class _StepSession:
    """Gives a step's code a session on its attempt's transaction."""

    # Set while the user's own code runs.
    lent: AlchemyTransaction | None = None

    def __init__(self, engine: AsyncEngine | None, session_class: type[Any], code: Any) -> None:
        self._engine, self._class, self._code = engine, session_class, code

    def run(self, txn: AlchemyTransaction) -> Any:
        engine = self._engine
        given = self._class(
            bind=txn.connection if engine is None else AsyncConnection(engine, txn.connection),
            # The session's own commits and rollbacks stay inside the step's transaction.
            join_transaction_mode="create_savepoint",
            expire_on_commit=False,
        )
        session: orm.Session = given if engine is None else given.sync_session
        try:
            self.lent = txn
            result = self._code(given)
            if engine is not None and inspect.isawaitable(result):
                result = txn.wait(result)
            self.lent = None
            session.commit()
            return result
        finally:
            self.lent = None
            # A commit or a rollback of the whole follows, which reports whatever is wrong.
            with contextlib.suppress(Exception):
                session.close()


class _Created:
    def __await__(self) -> Generator[Any, Any, None]:
        yield from ()


def _check_engine(given: object) -> sa.Engine:
    engine = given.sync_engine if isinstance(given, AsyncEngine) else given
    if not isinstance(engine, sa.Engine):
        raise TypeError(
            "Database takes what SQLAlchemy's create_engine or create_async_engine gives, got "
            f"a {type(given).__name__}"
        )
    if engine.dialect.name not in ("sqlite", "postgresql"):
        raise ValueError(f"Database works on SQLite and PostgreSQL, not on {engine.dialect.name}")
    if isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool):
        raise ValueError(
            "steps and the outbox need connections of their own, which an in-memory database or a "
            f"{type(engine.pool).__name__} doesn't give; use a SQLite file, with the default pool"
        )
    return engine


def _steps_at_once(engine: sa.Engine) -> int:
    if engine.dialect.name == "sqlite":
        return 1  # Each holds the write lock.
    return (isinstance(engine.pool, sa.QueuePool) and engine.pool.size()) or sys.maxsize


def _block_on(engine: sa.Engine, work: Callable[[AppConnector], T]) -> T:
    if not engine.dialect.is_async:
        return work(AlchemyConnector(engine))

    def on_own_pool() -> T:
        # An async connection belongs to the loop that made it, so none may be shared.
        pool = engine.pool.recreate()
        try:
            with contextlib.closing(AlchemyConnector(engine, keep_from=pool)) as connector:
                return work(connector)
        finally:
            pool.dispose()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, greenlet_spawn(on_own_pool)).result()


def _create_tables(txn: Any) -> None:
    if not txn.is_sqlite:
        txn.query(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
    metadata.create_all(txn.connection)

"""The application's database, as a dependency."""

import asyncio
from collections.abc import Awaitable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, ParamSpec, overload

import cattrs
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import greenlet_spawn

from .._api.runtime import Attachment, Runtime
from .._api.starts import Invocation
from .._checks import check_name, shown
from .._functions.function import Function
from .._functions.registry import Registry
from .._inspect.observing import Observer
from .._stores.cipher import Cipher
from .._stores.encryption import cipher_of
from .._stores.interface import Store
from .._values import Codec
from . import _requests, _tables
from ._connections import begin
from ._keys import Keys
from ._relay import Relay

P = ParamSpec("P")

_AnySession = Session | AsyncSession | scoped_session[Any] | async_scoped_session[Any]

# Any number will do, as long as every process that creates the tables takes the same lock.
_CREATION_LOCK = 0x7472696F5F73716C


class Database(Attachment):
    """The application's own database. Give it to an engine in ``dependencies``.

    That engine then runs :func:`transaction` steps on it, and carries out its outbox: the calls
    of `start`, `send` and `resolve`.

    :param engine: SQLAlchemy's, sync or async, for a SQLite file or PostgreSQL.
    :param keys: Encryption keys, for a process that opens no engine with this database. By default
        they are that engine's, or else those in ``TRIO_DURABLE_KEYS``.
    :param converter: Likewise, the converter that the engines have.
    """

    metadata: ClassVar[sa.MetaData] = _tables.metadata
    """The two tables that it needs, for Alembic's ``target_metadata``."""

    def __init__(
        self,
        engine: sa.Engine | AsyncEngine,
        *,
        keys: Sequence[str] | None = None,
        converter: cattrs.Converter | None = None,
    ) -> None:
        self._engine = _check_engine(engine)
        self._async_engine = engine if isinstance(engine, AsyncEngine) else None
        self._given_keys = Cipher() if keys is None else Cipher.from_keys(keys)
        self._has_converter = converter is not None
        # The outbox writes as the latest engine to have it does, even after that has left.
        self._registry = Registry((), Codec(converter))
        self._keys = Keys(Cipher.from_keys(keys))
        self._observer: Observer | None = None

    def __repr__(self) -> str:
        return f"<durable database {self._engine.url!r}>"

    def create_tables(self) -> Awaitable[None]:
        """Create the two tables, unless they are there. Several processes may do so at once.

        It blocks until they exist, on either kind of engine, so awaiting it is optional.
        """
        if self._engine.dialect.is_async:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, greenlet_spawn(self._create_on_own_pool)).result()
        else:
            _create_tables(self._engine)
        return _Done()

    def _create_on_own_pool(self) -> None:
        # An async connection belongs to the loop that made it, so none may be shared.
        engine = self._engine
        options = engine.get_execution_options()
        own = sa.Engine(
            engine.pool.recreate(), engine.dialect, engine.url, execution_options=options
        )
        try:
            _create_tables(own)
        finally:
            own.pool.dispose()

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
        """
        call = Invocation(self._registry, fn, args, kwargs)
        trace = b"" if self._observer is None else self._observer.trace()
        self._add(session, id, _requests.Start.of(call, trace))

    def send(
        self, session: _AnySession, id: str, topic: str, value: object, /, *, key: str | None = None
    ) -> None:
        """`Engine.send`, once, if and only if the session's transaction commits."""
        topic = check_name(topic, "a topic")
        key = None if key is None else check_name(key, "a send key")
        data = self._registry.codec.encode_untyped(value)
        self._add(session, id, _requests.Send(topic, data, key))

    def resolve(self, session: _AnySession, id: str, name: str, value: object, /) -> None:
        """`Engine.resolve`, if and only if the session's transaction commits."""
        name = check_name(name, "a promise's name")
        self._add(session, id, _requests.Resolve(name, self._registry.codec.encode_untyped(value)))

    def _add(self, session: _AnySession, id: str, request: _requests.Request) -> None:
        if not isinstance(session, Session | AsyncSession | scoped_session | async_scoped_session):
            raise TypeError(
                f"the first argument must be a Session or AsyncSession, got {shown(session)}; "
                "for a connection, use Session(bind=connection) and flush it"
            )
        row = _requests.to_row(check_name(id, "an execution's id"), request, self._keys)
        try:
            session.get_bind(_tables.OutboxRow)
        except sa.exc.UnboundExecutionError:
            raise ValueError(
                "this session doesn't know which database has the outbox; give it bind=engine"
            ) from None
        session.add(row)

    def _attach(self, runtime: Runtime) -> None:
        self._keys = keys_for(self, runtime.batcher.store) or self._keys
        self._observer = runtime.observer
        if not self._has_converter:
            self._registry = runtime.options.registry

    async def _serve(self, runtime: Runtime) -> None:
        try:
            await Relay(self._engine, keys_for(self, runtime.batcher.store), runtime).serve()
        finally:
            if self._registry is runtime.options.registry:
                # The next engine may have other functions under the same names.
                self._registry = Registry((), self._registry.codec)


def engine_of(database: Database) -> sa.Engine:
    """The engine, or the sync engine inside an async one."""
    return database._engine  # noqa: SLF001


def bind_for(database: Database, connection: sa.Connection) -> sa.Connection | AsyncConnection:
    """A connection, in the form that the database's kind of session takes."""
    engine = database._async_engine  # noqa: SLF001
    return connection if engine is None else AsyncConnection(engine, connection)


def keys_for(database: Database, store: Store) -> Keys:
    """The keys with which an engine on this store uses the database's tables."""
    return Keys(database._given_keys, cipher_of(store))  # noqa: SLF001


class _Done:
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


def _create_tables(engine: sa.Engine) -> None:
    with engine.connect() as connection, begin(connection) as transaction:
        if engine.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))
        _tables.metadata.create_all(connection)
        transaction.commit()

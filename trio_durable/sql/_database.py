"""The application's database, as a dependency."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, overload

import attrs
import cattrs
import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import greenlet_spawn

from .._api.engine import check_hold
from .._api.runtime import Attachment, Runtime
from .._api.starts import Invocation
from .._checks import Duration, check_duration, check_name, check_timeout, check_with_message, shown
from .._functions.function import Function
from .._functions.registry import Registry
from .._inspect.observing import Observer
from .._records.tags import check_tags
from .._stores.cipher import KEYS_VARIABLE, Cipher
from .._stores.encryption import cipher_of
from .._stores.interface import Store
from .._transitions.reuse import Message
from .._values import Codec
from ..scheduling._policy import check_priority
from . import _requests, _tables
from ._connections import begin
from ._keys import Keys, rekey
from ._relay import Relay
from ._runners import Runner, make_runner

P = ParamSpec("P")
T = TypeVar("T")

_AnySession = Session | AsyncSession | scoped_session[Any] | async_scoped_session[Any]

# Any number will do, as long as every process that creates the tables takes the same lock.
_CREATION_LOCK = 0x7472696F5F73716C


@attrs.define
class _Writing:
    """How rows are written: as the latest engine to have the database does, even after it left."""

    registry: Registry
    keys: Keys
    observer: Observer | None = None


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
        # Shared with the copies that `with_options` makes.
        self._writing = _Writing(Registry((), Codec(converter)), Keys(Cipher.from_keys(keys)))
        self._options = _requests.Options()
        self._messages: list[tuple[Any, ...]] = []

    def __repr__(self) -> str:
        return f"<durable database {self._engine.url!r}>"

    def create_tables(self) -> Awaitable[None]:
        """Create the two tables, unless they are there. Several processes may do so at once.

        It blocks until they exist, on either kind of engine, so awaiting it is optional.
        """
        _block_on(self._engine, _create_tables)
        return _Done()

    def rekey(self) -> int:
        """Rewrite both tables under the first key, and say how many rows that changed.

        It blocks, on either kind of engine. Workers may go on, and it is safe to repeat.

        :raises StoreError: If a row needs a key that isn't among this database's.
        """
        if not self._writing.keys:
            raise ValueError(
                f"there is no key to encrypt with; set {KEYS_VARIABLE}, or give Database keys=, to "
                "the new key followed by any old ones"
            )
        return _block_on(self._engine, partial(rekey, self._writing.keys))

    def with_options(
        self,
        *,
        priority: int | None = None,
        timeout: Duration | None = None,
        target: str | None = None,
        delay: Duration | None = None,
        tags: Mapping[str, str] | None = None,
        reuse: bool | None = None,
        with_message: tuple[str, object] | tuple[str, object, str | None] | None = None,
    ) -> Self:
        """The same database, whose `start` has what the engine chains on `Engine.start`.

        ``timeout`` and ``delay`` count from when an engine carries the start out.

        :param with_message: A topic, a value and, optionally, a key.
        """
        checks: list[tuple[str, Any, Callable[[Any], object]]] = [
            ("priority", priority, check_priority),
            ("timeout", timeout, check_timeout),
            ("target", target, partial(check_name, what="a target")),
            ("delay", delay, partial(check_duration, what="a delay")),
            ("tags", tags, check_tags),
            ("reuse", reuse, bool),
        ]
        given = {name: check(value) for name, value, check in checks if value is not None}
        check_with_message(with_message)
        changed = copy.copy(self)
        changed._options = msgspec.structs.replace(self._options, **given)  # noqa: SLF001
        changed._messages = [with_message] if with_message else self._messages  # noqa: SLF001
        return changed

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
        call, observer = (
            Invocation(self._writing.registry, fn, args, kwargs),
            self._writing.observer,
        )
        trace = b"" if observer is None else observer.trace()
        messages = [self._message(*each) for each in self._messages]
        start = _requests.Start(
            call.name, call.version, call.arguments, trace, self._options, messages
        )
        self._add(session, id, start)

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
        self._add(session, id, _requests.Send(*self._message(topic, value, key), check_hold(hold)))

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
        name = check_name(name, "a promise's name")
        data = self._writing.registry.codec.encode_untyped(value)
        self._add(session, id, _requests.Resolve(name, data, check_hold(hold)))

    def _message(self, topic: str, value: object, key: str | None = None) -> Message:
        return Message(
            check_name(topic, "a topic"),
            self._writing.registry.codec.encode_untyped(value),
            None if key is None else check_name(key, "a send key"),
        )

    def _add(self, session: _AnySession, id: str, request: _requests.Request) -> None:
        if not isinstance(session, Session | AsyncSession | scoped_session | async_scoped_session):
            raise TypeError(
                f"the first argument must be a Session or AsyncSession, got {shown(session)}; "
                "for a connection, use Session(bind=connection) and flush it"
            )
        row = _requests.to_row(check_name(id, "an execution's id"), request, self._writing.keys)
        try:
            session.get_bind(_tables.OutboxRow)
        except sa.exc.UnboundExecutionError:
            raise ValueError(
                "this session doesn't know which database has the outbox; give it bind=engine"
            ) from None
        session.add(row)

    def _attach(self, runtime: Runtime) -> None:
        # Made anew, as each engine may have another event loop.
        self._runner = make_runner(self._engine)
        writing = self._writing
        writing.keys = keys_for(self, runtime.batcher.store) or writing.keys
        writing.observer = runtime.observer
        if not self._has_converter:
            writing.registry = runtime.options.registry

    async def _serve(self, runtime: Runtime) -> None:
        try:
            await Relay(self._engine, keys_for(self, runtime.batcher.store), runtime).serve()
        finally:
            if self._writing.registry is runtime.options.registry:
                # The next engine may have other functions under the same names.
                self._writing.registry = Registry((), runtime.options.registry.codec)


def engine_of(database: Database) -> sa.Engine:
    """The engine, or the sync engine inside an async one."""
    return database._engine  # noqa: SLF001


def runner_of(database: Database) -> Runner:
    """Where its steps wait, once an engine has it."""
    return database._runner  # noqa: SLF001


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


def _block_on(engine: sa.Engine, work: Callable[[sa.Engine], T]) -> T:
    if not engine.dialect.is_async:
        return work(engine)

    def on_own_pool() -> T:
        # An async connection belongs to the loop that made it, so none may be shared.
        options = engine.get_execution_options()
        own = sa.Engine(
            engine.pool.recreate(), engine.dialect, engine.url, execution_options=options
        )
        try:
            return work(own)
        finally:
            own.pool.dispose()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, greenlet_spawn(on_own_pool)).result()


def _create_tables(engine: sa.Engine) -> None:
    with engine.connect() as connection, begin(connection) as transaction:
        if engine.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))
        _tables.metadata.create_all(connection)
        transaction.commit()

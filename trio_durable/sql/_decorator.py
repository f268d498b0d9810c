"""``@transaction``: a step that is given a session."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from .._api.decorator import function
from .._appdb.database import admission_of, keys_for
from .._appdb.receipts import NotYet, TransactionAttempt
from .._functions.function import AnyFunction, Definition, Function, definition_of, is_async
from .._steps.info import Info, attempt_of
from .._values import signature_of, underlying
from ._connections import AlchemyConnector, AlchemyTransaction, in_greenlet
from ._database import Database, async_admission_of, bind_for, engine_of

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=Session)
A = TypeVar("A", bound=AsyncSession)
First = TypeVar("First")
Out = TypeVar("Out")

_Async = Coroutine[Any, Any, R]

if TYPE_CHECKING:
    from .._api.decorator import _Options

    class _Step(Function[P, R], Generic[First, P, R, Out]):
        def __call__(self, session: First, /, *args: P.args, **kwargs: P.kwargs) -> Out: ...

    class _Decorator(Protocol):
        @overload
        def __call__(
            self, fn: Callable[Concatenate[A, P], _Async[R]], /
        ) -> _Step[A, P, R, _Async[R]]: ...
        @overload
        def __call__(self, fn: Callable[Concatenate[S, P], R], /) -> _Step[S, P, R, R]: ...


@overload
def transaction(
    fn: Callable[Concatenate[A, P], _Async[R]], /, **options: "Unpack[_Options]"
) -> "_Step[A, P, R, _Async[R]]": ...
@overload
def transaction(
    fn: Callable[Concatenate[S, P], R], /, **options: "Unpack[_Options]"
) -> "_Step[S, P, R, R]": ...
@overload
def transaction(**options: "Unpack[_Options]") -> "_Decorator": ...
def transaction(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a step whose changes to the :class:`Database` take effect exactly once.

    A ``def`` takes a ``Session`` first, and an ``async def``, which runs on asyncio, an
    ``AsyncSession``. Its changes commit with its result when it returns, and a call that runs
    again gives that result. If it raises, or its result can't be stored, they are rolled back.
    Inside it, ``session.commit()`` and ``session.rollback()`` act on a savepoint.

    :param options: Those of :func:`~trio_durable.function`.
    """
    if options.get("loop") == "trio":
        raise ValueError("SQLAlchemy's async sessions work only on asyncio; leave loop= out")
    make_step = function(**options)

    def decorate(plain: Callable[..., Any]) -> AnyFunction:
        if not inspect.isroutine(plain) or isinstance(plain, Function):
            raise TypeError(
                f"@transaction takes a def or async def, in place of @function; got {plain!r}"
            )
        session_class = _session_class(plain)
        step: AnyFunction = make_step(plain)
        definition = definition_of(step)
        definition.role, definition.loop = "step with info", "asyncio"
        definition.plain = _with_session(definition, session_class, plain)
        definition.on_loop = is_async(plain)
        definition.adapt = functools.partial(_with_session, definition, session_class, in_test=True)
        return step

    return decorate if fn is None else decorate(fn)


def _session_class(plain: Callable[..., Any]) -> type[Any]:
    """The class that the first parameter asks for, which may be a subclass such as SQLModel's."""
    wanted: type[Any] = AsyncSession if is_async(plain) else Session
    first = next(iter(signature_of(plain).parameters.values()), None)
    if first is not None and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        annotation = underlying(first.annotation, plain)
        # A string is a name that is imported only for type checkers.
        if annotation is first.empty or annotation is Any or isinstance(annotation, str):
            return wanted
        if isinstance(annotation, type) and issubclass(annotation, wanted):
            return annotation
    raise TypeError(
        f"the first parameter of {plain.__qualname__} must be its session: a Session for a plain "
        "`def`, and an AsyncSession for an `async def`"
    )


class _DatabaseKind(type):
    """Matches the databases whose engine suits a step. Without one, its execution is blocked."""

    is_async: bool

    def __instancecheck__(cls, dependency: object) -> bool:
        return (
            isinstance(dependency, Database)
            and engine_of(dependency).dialect.is_async == cls.is_async
        )


_SYNC = _DatabaseKind("sql.Database(create_engine(...))", (), {"is_async": False})
_ASYNC = _DatabaseKind("sql.Database(create_async_engine(...))", (), {"is_async": True})

# The session's own commits and rollbacks stay inside the step's transaction.
_SESSION_OPTIONS = {"join_transaction_mode": "create_savepoint", "expire_on_commit": False}
# How long a cancel waits for a step's commit.
_COMMIT_SECONDS = 5


def _with_session(
    step: Definition, session_class: type[Any], plain: Callable[..., Any], *, in_test: bool = False
) -> Callable[..., Any]:
    """Wrap a function, so that the engine's `Info` becomes a session. Other calls pass through.

    A test's replacement needs no database, and without one its session is None.
    """
    on_asyncio = issubclass(session_class, AsyncSession)
    kind = _ASYNC if on_asyncio else _SYNC

    def call_for(args: Any, kwargs: Any) -> _SessionCall | None:
        """What the engine's own call comes to. None means that the function is just called."""
        if not args or not isinstance(info := args[0], Info):
            return None
        if in_test and attempt_of(info).steps.host.find_dependency(kind) is None:
            return None
        database: Any = attempt_of(info).dependency(kind)
        return _SessionCall(
            info, step, database, session_class, lambda session: plain(session, *args[1:], **kwargs)
        )

    def call_plain(args: Any, kwargs: Any) -> Any:
        return plain(*((None, *args[1:]) if args and isinstance(args[0], Info) else args), **kwargs)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = call_for(args, kwargs)
        return call_plain(args, kwargs) if call is None else call.in_thread()

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        if (call := call_for(args, kwargs)) is not None:
            return await call.on_asyncio()
        result = call_plain(args, kwargs)
        return await result if inspect.isawaitable(result) else result

    if in_test and not on_asyncio and is_async(plain):
        raise TypeError(f"{step.name} takes a Session, so its replacement must be a plain `def`")
    return functools.wraps(plain)(async_wrapper if on_asyncio else wrapper)


class _SessionCall:
    """One attempt, whose ``code`` is given a session on the attempt's transaction."""

    def __init__(
        self,
        info: Info,
        step: Definition,
        database: Database,
        session_class: type[Any],
        code: Callable[[Any], Any],
    ) -> None:
        self._database, self._session_class, self._code = database, session_class, code
        store = attempt_of(info).steps.host.store
        assert store is not None
        connector, keys = AlchemyConnector(engine_of(database)), keys_for(database, store)
        self._attempt = TransactionAttempt(info, step, connector, keys, self._in_session)
        # Set while the user's own code runs.
        self._lent: AlchemyTransaction | None = None

    def in_thread(self) -> Any:
        return self._attempt.run(admission_of(self._database))

    async def on_asyncio(self) -> Any:
        attempt = self._attempt
        while True:
            try:
                async with async_admission_of(self._database):
                    if attempt.store.local:
                        attempt.prepare()
                    else:
                        await asyncio.to_thread(attempt.prepare)
                    return await in_greenlet(
                        attempt.try_once,
                        grace=lambda: _COMMIT_SECONDS * attempt.committing,
                        waits_for_database=lambda: self._lent is None or self._lent.in_statement,
                    )
            except NotYet as obstacle:
                await asyncio.sleep(attempt.pause_after(obstacle))

    def _in_session(self, txn: AlchemyTransaction) -> Any:
        bind = bind_for(self._database, txn.connection)
        given = self._session_class(bind=bind, **_SESSION_OPTIONS)
        session: Session = given.sync_session if isinstance(given, AsyncSession) else given
        try:
            result = self._call(txn, given)
            session.commit()
        except BaseException:
            # Rolling back the whole transaction follows, so an error in this part adds nothing.
            with contextlib.suppress(Exception):
                session.close()
            raise
        session.close()
        return result

    def _call(self, txn: AlchemyTransaction, session: object) -> Any:
        self._lent = txn
        try:
            result = self._code(session)
            is_async = isinstance(session, AsyncSession) and inspect.isawaitable(result)
            return txn.wait(result) if is_async else result
        finally:
            self._lent = None

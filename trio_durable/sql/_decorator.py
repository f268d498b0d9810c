"""``@transaction``: a step that is given a session."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from .._api.decorator import function
from .._functions.function import AnyFunction, Definition, Function, definition_of, is_async
from .._steps.attempt import Info
from .._values import signature_of, underlying
from ._database import ASYNC, SYNC

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=Session)
A = TypeVar("A", bound=AsyncSession)

_Async = Coroutine[Any, Any, R]

if TYPE_CHECKING:
    from .._api.decorator import _Given, _Options

    class _Decorator(Protocol):
        @overload
        def __call__(
            self, fn: Callable[Concatenate[A, P], _Async[R]], /
        ) -> _Given[A, P, R, _Async[R]]: ...
        @overload
        def __call__(self, fn: Callable[Concatenate[S, P], R], /) -> _Given[S, P, R, R]: ...


@overload
def transaction(
    fn: Callable[Concatenate[A, P], _Async[R]], /, **options: "Unpack[_Options]"
) -> "_Given[A, P, R, _Async[R]]": ...
@overload
def transaction(
    fn: Callable[Concatenate[S, P], R], /, **options: "Unpack[_Options]"
) -> "_Given[S, P, R, R]": ...
@overload
def transaction(**options: "Unpack[_Options]") -> "_Decorator": ...
def transaction(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a step whose changes to the :class:`Database` take effect exactly once.

    A ``def`` takes a ``Session`` first, and an ``async def``, which runs on asyncio, an
    ``AsyncSession``. Its changes commit with its result when it returns, and a call that runs
    again gives that result. If it raises, or its result can't be stored, they are rolled back.
    So each retry starts clean. A fork makes a new call, which takes effect again.

    Inside it, ``session.commit()`` and ``session.rollback()`` act on a savepoint. Ending the
    connection's own transaction raises :exc:`RuntimeError`, and nothing is committed. It is a real
    transaction even on an engine that autocommits, and ``SET LOCAL`` doesn't affect its receipt.
    If it annotates a subclass of the session it gets that class, without the settings and listeners
    of your ``sessionmaker``.

    It uses the first :class:`Database` of its kind, sync or async, among the dependencies; to give
    both, make one a subclass. Its execution is blocked if there is none, or if its receipt can't be
    read, as after a change of its return type. A test's replacement needs no database, and without
    one its session is None.

    An engine runs one at a time on SQLite, where it holds the write lock, and up to ``pool_size``
    on PostgreSQL. The rest wait, which counts towards their ``timeout``.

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
        definition.role, definition.loop = "step with info", "asyncio" if is_async(plain) else None
        definition.caller = functools.partial(_call, definition, session_class)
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


def _call(
    step: Definition, session_class: type[Any], info: Info, plain: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a step's code with a session in place of its `Info`."""
    kind = ASYNC if issubclass(session_class, AsyncSession) else SYNC
    return kind.attempt(step, info, plain, lambda it: plain(it, *args[1:], **kwargs), session_class)

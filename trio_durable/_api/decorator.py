"""``@function``: telling workflows from steps, for the engine and for type checkers."""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from .._checks import Duration, check_choice, check_count, check_name, check_timeout, shown
from .._functions.function import AnyFunction, Function, Loop, Role, definition_of, is_async
from .._functions.retry import Retry
from .._steps.attempt import Info
from .._values import declare_renames, signature_of, underlying
from .._workflow.context import Context

P = ParamSpec("P")
R = TypeVar("R")
First = TypeVar("First")
Out = TypeVar("Out")
Target = TypeVar("Target")

_Async = Coroutine[Any, Any, R]

if TYPE_CHECKING:

    class _Plain(Function[P, R], Generic[P, R, Out]):
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Out: ...

    class _Given(Function[P, R], Generic[First, P, R, Out]):
        def __call__(self, first: First, /, *args: P.args, **kwargs: P.kwargs) -> Out: ...

    class _Unrelated:
        """Only a parameter that takes anything takes this, and it isn't a Context or Info."""

    class _Options(TypedDict, total=False):
        name: str | None
        aliases: Iterable[str]
        version: int
        retry: Retry | None
        timeout: Duration | None
        durability: Literal["strict", "deferred"]
        loop: Loop | None
        heartbeat: Duration | None

    class _Decorator(Protocol):
        @overload
        def __call__(
            self,
            fn: Callable[Concatenate[_Unrelated, P], _Async[R]],
            /,
            **options: Unpack[_Options],
        ) -> _Plain[..., R, _Async[R]]: ...
        @overload
        def __call__(
            self, fn: Callable[Concatenate[_Unrelated, P], R], /, **options: Unpack[_Options]
        ) -> _Plain[..., R, R]: ...
        @overload
        def __call__(  # type: ignore[overload-overlap]
            self, fn: Callable[Concatenate[Context, P], _Async[R]], /, **options: Unpack[_Options]
        ) -> _Given[Context, P, R, _Async[R]]: ...
        @overload
        def __call__(  # type: ignore[overload-overlap]
            self, fn: Callable[Concatenate[Info, P], _Async[R]], /, **options: Unpack[_Options]
        ) -> _Given[Info, P, R, _Async[R]]: ...
        @overload
        def __call__(
            self, fn: Callable[Concatenate[Info, P], R], /, **options: Unpack[_Options]
        ) -> _Given[Info, P, R, R]: ...
        @overload
        def __call__(
            self, fn: Callable[P, _Async[R]], /, **options: Unpack[_Options]
        ) -> _Plain[P, R, _Async[R]]: ...
        @overload
        def __call__(
            self, fn: Callable[P, R], /, **options: Unpack[_Options]
        ) -> _Plain[P, R, R]: ...
        @overload
        def __call__(self, **options: Unpack[_Options]) -> "_Decorator": ...


def _overloaded(implementation: Any) -> "_Decorator":
    """One list of overloads serves both ``@function`` and what ``@function(...)`` gives."""
    return cast("_Decorator", implementation)


@_overloaded
def function(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    version: int = 1,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    durability: Literal["strict", "deferred"] = "strict",
    loop: Loop | None = None,
    heartbeat: Duration | None = None,
) -> Any:
    """Make a durable function: a workflow if it takes a :class:`Context` first, else a step.

    A workflow is ``async def``, and is run again from the top on recovery. A step does the real
    work, may take an :class:`Info` first, and runs in a thread if it is a plain ``def``. Put
    your own decorators under this one, with `functools.wraps`. A wrapper gets the arguments as the
    caller wrote them, by position or by keyword, and without those that were left out.

    :param name: What is stored; by default ``__qualname__``, without the module.
    :param aliases: Earlier names. The executions, recorded calls and schedules under those are
        this function's.
    :param version: An execution stays on the version that it started with.
    :param retry: For a step. Without it there is one attempt.
    :param timeout: For one attempt of a step, or the whole life of a workflow. Running out
        raises :exc:`trio.TooSlowError`.
    :param durability: ``"deferred"`` lets a step start without waiting for the disk. In return,
        up to 100 finished deferred steps may run again after a crash.
    :param loop: The event loop of an ``async def`` step, ``"trio"`` or ``"asyncio"``. Without it,
        the engine's ``loop``. On a workflow, ``"asyncio"`` makes its body asyncio code, on a
        private loop that replays; the engine's ``loop`` never does that.
    :param heartbeat: An attempt of a step that neither checkpoints nor publishes for this long
        times out.
    :raises TypeError: If the function is a method or a generator, or an option isn't for its kind.
    """
    check_count(version, "version")
    earlier = [aliases] if isinstance(aliases, str) else aliases
    aliases = tuple(check_name(alias, "an alias") for alias in earlier)
    seconds = check_timeout(timeout)
    silence = check_timeout(heartbeat, "heartbeat")
    if silence == 0:
        raise ValueError("heartbeat must be more than 0 seconds, or None for no heartbeat")
    if loop is not None:
        check_choice(loop, "loop", Loop)
    check_choice(durability, "durability", Literal["strict", "deferred"])
    if retry is not None and not isinstance(retry, Retry):
        raise TypeError(f"retry must be a durable.Retry(on=...), got {shown(retry)}")

    def decorate(plain: Callable[..., Any]) -> AnyFunction:
        role = _role_of(plain)
        if role == "workflow" and (retry or heartbeat or durability == "deferred"):
            raise TypeError(
                f"{plain.__qualname__} is a workflow, and retry=, durability= and heartbeat= are "
                "for steps; put them on the steps that it runs"
            )
        if loop is not None and not is_async(plain):
            raise TypeError(
                f"{plain.__qualname__} is a plain def, which runs in a thread and on no event "
                "loop; make it `async def`, or leave out loop="
            )
        return Function(
            plain,
            name=check_name(plain.__qualname__ if name is None else name, "a function's name"),
            aliases=aliases,
            version=version,
            role=role,
            retry=retry,
            timeout=seconds,
            heartbeat=silence,
            loop=loop,
            deferred=durability == "deferred",
        )

    return decorate if fn is None else decorate(fn)


def renamed(**names: str | None) -> Callable[[Target], Target]:
    """Declare what stored data may still call the fields, parameters or members of its target.

    Each keyword is an old name, and its value is today's name, or ``None`` to drop what is stored.
    It goes on a dataclass, an attrs class, a ``NamedTuple``, a ``TypedDict``, a pydantic model, an
    enum or a function. It returns its target, so it can be applied to a library's class too.

    :raises TypeError: If the target lacks a new name, or still has an old one.
    """

    def declare(target: Target) -> Target:
        plain = definition_of(target).plain if isinstance(target, Function) else target
        declare_renames(plain, names)
        return target

    return declare


def _role_of(plain: Callable[..., Any]) -> Role:
    if not inspect.isroutine(plain) or isinstance(plain, Function):
        raise TypeError(
            f"@function takes a def or async def, and keyword options; got {shown(plain)}"
        )
    name = plain.__qualname__
    if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
        raise TypeError(f"{name} is a generator; return a list, or publish each value")
    # A classmethod object isn't callable, so it has no signature of its own.
    written = signature_of(plain.__func__ if isinstance(plain, classmethod) else plain)
    parameters = list(written.parameters.values())
    _refuse_method(plain, parameters)
    given = [_given(plain, each) for each in parameters]
    if any(given[1:]):
        raise TypeError(f"{name} takes a Context or Info, but not as its first parameter")
    first = given[0] if given else None
    if first is Context and not is_async(plain):
        raise TypeError(f"{name} takes a Context, so it is a workflow; make it `async def`")
    return "workflow" if first is Context else "step with info" if first is Info else "step"


def _refuse_method(plain: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
    """Refuse a function that needs an instance or class, which no call could store.

    A bound or static method needs neither.
    """
    owner = plain.__qualname__.rpartition(".")[0]
    if not owner or owner.endswith("<locals>") or not parameters:
        return
    if inspect.ismethod(plain) or isinstance(plain, staticmethod):
        return
    first = parameters[0]
    if first.name in ("self", "cls"):
        raise TypeError(
            f"{plain.__qualname__} is a method, and its {first.name!r} can't be stored. Make it a "
            f"function, pass the object in open_engine(dependencies=[...]), and get it in a step "
            f"with info.dependency({owner.rpartition('.')[2]})"
        )


def _given(plain: Callable[..., Any], parameter: inspect.Parameter) -> type | None:
    """Context or Info, if the parameter is annotated with one."""
    annotation = underlying(parameter.annotation, plain)
    if isinstance(annotation, str):
        # Imported only for type checkers, or a fault that the codec will report.
        return {"Context": Context, "Info": Info}.get(annotation.rpartition(".")[2])
    return annotation if annotation is Context or annotation is Info else None

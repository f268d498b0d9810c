"""Durable functions, and the set of them that an engine knows."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from .._checks import check_name
from .._records.execution import ANY_VERSION
from .._values import Codec, Signature
from .retry import Retry

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

Role = Literal["workflow", "step", "step with info"]

# In workflow code, what to do about a step that is called as a plain function.
step_guard: ContextVar[Callable[[str], None] | None] = ContextVar("step_guard", default=None)


class Function(Generic[P, R_co]):
    """A workflow or step, made by :func:`function`. Calling it calls the plain function.

    Workflow code that calls a step so, rather than through `Context.run`, is blocked.
    """

    name: str
    """The name under which its calls and executions are stored."""

    version: int
    """The version that its executions start on, and stay on."""

    def __init__(
        self,
        plain: Callable[..., Any],
        *,
        name: str,
        version: int,
        role: Role,
        retry: Retry | None,
        timeout: float | None,
        deferred: bool,
    ) -> None:
        functools.update_wrapper(self, plain, updated=())  # type: ignore[arg-type]
        self.name = name
        self.version = version
        self._plain = plain
        self._role = role
        self._is_async = is_async(plain)
        self._retry = retry
        self._timeout = timeout
        self._deferred = deferred
        self._signatures: WeakKeyDictionary[Codec, Signature] = WeakKeyDictionary()
        self._latest: tuple[Codec, Signature] | None = None

    if not TYPE_CHECKING:
        # Type checkers get the exact form from the decorator's overloads.
        def __call__(self, /, *args, **kwargs):
            """Call the plain function, with nothing recorded."""
            if self._role != "workflow" and (refuse := step_guard.get()) is not None:
                refuse(self.name)
            return self._plain(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<durable function {self.name!r}, version {self.version}>"

    def _signature(self, codec: Codec) -> Signature:
        # Most programs have one codec, and a weak dictionary is slow for every call.
        if (latest := self._latest) is not None and latest[0] is codec:
            return latest[1]
        if (signature := self._signatures.get(codec)) is None:
            made = codec.signature(self._plain, skip_first=self._role != "step", name=self.name)
            signature = self._signatures.setdefault(codec, made)
        self._latest = codec, signature
        return signature


AnyFunction = Function[..., Any]


def is_async(plain: Callable[..., Any]) -> bool:
    """Whether calling this gives a coroutine, also through a decorator that isn't async itself."""
    innermost = inspect.unwrap(plain, stop=inspect.iscoroutinefunction)
    return inspect.iscoroutinefunction(innermost)


def check_function(fn: object) -> AnyFunction:
    """A durable function, or a TypeError that says how to get one."""
    if isinstance(fn, Function):
        return fn
    if inspect.iscoroutine(fn):
        fn.close()
        raise TypeError(f"pass the function and its arguments, not a call of {fn.__qualname__}")
    raise TypeError(f"expected a function decorated with @durable.function, got {fn!r}")


class Registry:
    """The functions that one engine runs as executions."""

    def __init__(self, functions: Iterable[AnyFunction], codec: Codec) -> None:
        if isinstance(functions, Function):
            raise TypeError(f"functions must be a list; write [{functions.name}]")
        self.codec = codec
        self.functions: dict[tuple[str, int], AnyFunction] = {}
        for fn in sorted(map(check_function, functions), key=lambda fn: fn.version):
            self._refuse_namesake(fn)
            fn._signature(codec)
            self.functions[fn.name, fn.version] = self.functions[fn.name, ANY_VERSION] = fn

    def bind(
        self, fn_or_name: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, AnyFunction | None, bytes]:
        """The name, the function unless called by name, and the encoded arguments of a start."""
        if isinstance(fn_or_name, str):
            name = check_name(fn_or_name, "a function's name")
            return name, None, self.codec.encode_untyped_arguments(args, kwargs)
        fn = check_function(fn_or_name)
        self._refuse_namesake(fn)
        return fn.name, fn, fn._signature(self.codec).encode(args, kwargs)

    def _refuse_namesake(self, fn: AnyFunction) -> None:
        listed = self.functions.get((fn.name, fn.version), fn)
        if listed is not fn and listed._plain is not fn._plain:
            raise ValueError(
                f"two functions are named {fn.name!r} with version {fn.version}, from "
                f"{listed.__module__} and {fn.__module__}; give one another name= or version="
            )

"""A durable function: the object that users hold, and the definition that the engine reads."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import attrs

from .._checks import shown
from .._values import Codec, Signature
from .retry import Retry

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

Role = Literal["workflow", "step", "step with info"]
Loop = Literal["trio", "asyncio"]

# In workflow code, what to do about a step that is called as a plain function.
step_guard: ContextVar[Callable[[str], None] | None] = ContextVar("step_guard", default=None)


@attrs.define(eq=False, kw_only=True)
class Definition:
    """What `function` was told, and the user's own code. Durations are in seconds."""

    plain: Callable[..., Any]
    name: str
    version: int
    role: Role
    aliases: tuple[str, ...] = ()
    retry: Retry | None = None
    timeout: float | None = None
    heartbeat: float | None = None
    loop: Loop | None = None
    deferred: bool = False
    # For a transaction step: an attempt calls this in place of `plain`, with its `Info`, `plain`
    # and the arguments.
    caller: Callable[..., Any] | None = None
    # Whether it is itself an `async def`. A plain `def` that wraps one may block.
    on_loop: bool = attrs.field(init=False)
    _signatures: WeakKeyDictionary[Codec, Signature] = attrs.field(
        init=False, factory=WeakKeyDictionary
    )

    def __attrs_post_init__(self) -> None:
        self.on_loop = inspect.iscoroutinefunction(self.plain)

    def signature(self, codec: Codec) -> Signature:
        """How a codec stores its arguments and its result."""
        if (signature := self._signatures.get(codec)) is None:
            made = codec.signature(
                self.plain, skip_first=self.role != "step", name=self.name, aliases=self.aliases
            )
            signature = self._signatures.setdefault(codec, made)
        return signature


class Function(Generic[P, R_co]):
    """A workflow or step, made by :func:`function`. Calling it calls the plain function.

    Workflow code that calls a step so, rather than through `Context.run`, is blocked.
    """

    name: str
    """The name under which its calls and executions are stored."""

    version: int
    """The version that its executions start on, and stay on."""

    def __init__(self, plain: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, plain, updated=())  # type: ignore[arg-type]
        self._definition = definition = Definition(plain=plain, **options)
        self.name = definition.name
        self.version = definition.version

    if not TYPE_CHECKING:
        # Type checkers get the exact form from the decorator's overloads.
        def __call__(self, /, *args, **kwargs):
            """Call the plain function, with nothing recorded."""
            if self._definition.role != "workflow" and (refuse := step_guard.get()) is not None:
                refuse(self.name)
            return self._definition.plain(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<durable function {self.name!r}, version {self.version}>"


AnyFunction = Function[..., Any]


def is_async(plain: Callable[..., Any]) -> bool:
    """Whether this is an `async def`, or wraps one."""
    innermost = inspect.unwrap(plain, stop=inspect.iscoroutinefunction)
    return inspect.iscoroutinefunction(innermost)


def definition_of(fn: object) -> Definition:
    """A durable function's definition, or a TypeError that says how to make one."""
    if isinstance(fn, Function):
        return fn._definition  # noqa: SLF001
    if inspect.iscoroutine(fn):
        fn.close()
        raise TypeError(f"pass the function and its arguments, not a call of {fn.__qualname__}")
    raise TypeError(f"expected a function decorated with @durable.function, got {shown(fn)}")


def check_function(fn: Any) -> AnyFunction:
    """A durable function, or a TypeError that says how to make one."""
    definition_of(fn)
    checked: AnyFunction = fn
    return checked

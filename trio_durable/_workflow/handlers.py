"""The functions that a serving block is given."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import msgspec

from .._checks import check_name, shown
from .._errors import SerializationError
from .._functions.function import Function, is_async
from .._records.asks import Parameter, encode_json
from .._values import Codec, Signature, expectation_of, signature_of
from .._values.annotations import function_scope, resolve
from .workflow import Arguments


@attrs.frozen
class Handler:
    """A function, and how its arguments and its result are stored."""

    function: Callable[..., Awaitable[object]]
    signature: Signature

    def decode(self, data: bytes) -> tuple[Arguments, bytes | None]:
        """A request's arguments, as `Recorder.decode` wants them."""
        args, kwargs, completed = self.signature.decode_completed(data)
        return (args, kwargs), completed


def handlers_by_name(
    functions: Sequence[Callable[..., Awaitable[object]]], codec: Codec
) -> dict[str, Handler]:
    """Check what `Context.serve` was given."""
    if not functions:
        raise TypeError("ctx.serve needs at least one handler")
    handlers: dict[str, Handler] = {}
    for function in functions:
        name = _name_of(function)
        if name in handlers:
            raise ValueError(f"two handlers are named {name!r}; give each a name of its own")
        signature = codec.signature(function, skip_first=False, name=name)
        handlers[name] = Handler(function, signature)
    return handlers


def _name_of(function: Any) -> str:
    if isinstance(function, Function):
        raise TypeError(
            f"a handler is a plain async function, and {function.name!r} is a durable one; write "
            "a handler that calls it with ctx.run"
        )
    if inspect.iscoroutine(function):
        function.close()
        raise TypeError(f"pass the handler itself, not a call of {function.__qualname__}")
    if not (callable(function) and is_async(function) and hasattr(function, "__name__")):
        raise TypeError(
            f"a handler must be a function or method made by `async def`, got {shown(function)}"
        )
    return check_name(function.__name__, "a handler's name")


def describe_handlers(handlers: dict[str, Handler], codec: Codec) -> bytes:
    """Their parameters, for a person who has no code at hand. See `decode_handlers`."""
    return encode_json({name: _parameters(each.function, codec) for name, each in handlers.items()})


def _parameters(function: Callable[..., object], codec: Codec) -> list[Parameter]:
    scope, found = function_scope(function), []
    for each in signature_of(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        hint = Any if each.annotation is each.empty else resolve(each.annotation, scope)
        try:
            shape = codec.shape(hint)
        except SerializationError:  # It has a meaning only where it was written.
            shape = codec.shape(Any)
        expects = msgspec.Raw(expectation_of(shape))
        found.append(Parameter(each.name, each.default is each.empty, expects))
    return found

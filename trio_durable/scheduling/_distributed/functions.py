"""The listed functions, which both sides import for themselves, and how their values cross."""

import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import attrs

from ..._processes.loading import LoadError, load_converter, load_list
from ..._values import Codec, Signature, make_converter
from .._arena import Arena, name_to_send
from .._local_job import check_function, name_of


@attrs.frozen(eq=False)
class Listed:
    """A function that jobs may name."""

    name: str
    fn: Callable[..., Any]
    signature: Signature
    is_async: bool


@attrs.frozen
class Call:
    """A call of a listed function, ready to send."""

    function: Listed
    arguments: bytes
    # The arguments as given. A shared arena among them must stay open until it has been attached.
    kept_alive: object


class Functions:
    """Everything that the references name.

    :raises ImportError: if one can't be loaded.
    :raises SerializationError: if a function has an annotation whose values can't cross.
    """

    def __init__(self, reference: str, converter: str | None) -> None:
        hooks = make_converter() if converter is None else load_converter(converter).copy()
        hooks.register_unstructure_hook(Arena, name_to_send)
        hooks.register_structure_hook(Arena, lambda name, _: Arena.attach(name))
        self.codec = Codec(hooks)
        self.by_name: dict[str, Listed] = {}
        self._reference = reference
        for fn in load_list(reference, _is_named_function, "name a list of functions"):
            name = fn.__name__
            if name in self.by_name and self.by_name[name].fn != fn:
                raise LoadError(f"{reference} holds two functions named {name!r}; rename one")
            signature = self.codec.signature(fn, skip_first=False, name=name)
            is_async = any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn))))
            self.by_name[name] = Listed(name, fn, signature, is_async)

    def call(self, fn: object, args: tuple[Any, ...]) -> Call:
        """Encode a call of a name, a function, or a partial of a function."""
        kwargs: dict[str, Any] = {}
        while isinstance(fn, partial):
            args, kwargs = (*fn.args, *args), fn.keywords | kwargs
            fn = fn.func
        function = self._find(fn)
        return Call(function, function.signature.encode(args, kwargs), (args, kwargs))

    def _find(self, fn: object) -> Listed:
        if isinstance(fn, str):
            if fn in self.by_name:
                return self.by_name[fn]
        elif isinstance(fn, Coroutine):
            check_function(fn)
        elif not callable(fn):
            raise TypeError(f"expected a listed function or its name, got {type(fn).__name__}")
        elif (listed := self.by_name.get(getattr(fn, "__name__", ""))) and _same(listed.fn, fn):
            return listed
        shown = fn if isinstance(fn, str) else name_of(fn)
        raise LookupError(
            f"{shown[:100]!r} is not listed in {self._reference}: add it there, or use one of "
            f"{', '.join(self.by_name)}"
        )


def _is_named_function(found: object) -> bool:
    return callable(found) and not isinstance(found, type) and hasattr(found, "__name__")


def _same(listed: Callable[..., Any], given: Callable[..., Any]) -> bool:
    """A script that names its own module has two copies of each function, one in ``__main__``."""
    if listed == given:
        return True
    ours, theirs = (getattr(inspect.unwrap(fn), "__code__", None) for fn in (listed, given))
    return given.__module__ == "__main__" and ours is not None and ours == theirs

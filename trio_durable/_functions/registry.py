"""The functions that one engine knows."""

import inspect
from collections.abc import Iterable
from typing import Any

from .._checks import check_name
from .._records.execution import ANY_VERSION
from .._values import Codec, Signature
from .function import AnyFunction, Definition, Function, definition_of


class Registry:
    """Those that are listed, which it runs as executions, and those that workflows have called."""

    def __init__(self, functions: Iterable[AnyFunction], codec: Codec) -> None:
        if isinstance(functions, Function):
            raise TypeError(f"functions must be a list; write [{functions.name}]")
        self.codec = codec
        # By name or alias, and version. The newest version of a name is also under `ANY_VERSION`.
        self.functions: dict[tuple[str, int], Definition] = {}
        for fn in sorted(map(definition_of, functions), key=lambda fn: fn.version):
            self._refuse_namesake(fn)
            fn.signature(codec)
            for name in (fn.name, *fn.aliases):
                self.functions[name, fn.version] = self.functions[name, ANY_VERSION] = fn

    def know(self, fn: AnyFunction) -> None:
        """Have a function's results decoded. No worker runs it because of this."""
        definition = definition_of(fn)
        for name in (fn.name, *definition.aliases):
            self.functions.setdefault((name, fn.version), definition)

    def names_of(self, name: str) -> tuple[str, ...]:
        """The name and the aliases of the listed function that has this one among them."""
        fn = self.functions.get((name, ANY_VERSION))
        return (name,) if fn is None else (fn.name, *fn.aliases)

    def prepare(self, given: object) -> tuple[Definition, Signature]:
        """The definition and signature of a function that a workflow calls."""
        fn = definition_of(given)
        return fn, fn.signature(self.codec)

    def bind(
        self, fn_or_name: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, Definition | None, bytes]:
        """The name, the function unless called by name, and the encoded arguments of a start."""
        if isinstance(fn_or_name, str):
            name = check_name(fn_or_name, "a function's name")
            return name, None, self.codec.encode_untyped_arguments(args, kwargs)
        fn = definition_of(fn_or_name)
        self._refuse_namesake(fn)
        return fn.name, fn, fn.signature(self.codec).encode_input(args, kwargs)

    def _refuse_namesake(self, fn: Definition) -> None:
        for name in (fn.name, *fn.aliases):
            listed = self.functions.get((name, fn.version), fn)
            if listed.plain is not fn.plain:
                raise ValueError(
                    f"two functions are named {name!r} with version {fn.version}, from "
                    f"{listed.plain.__module__} and {fn.plain.__module__}; give one another name= "
                    "or version="
                    + ("" if name == fn.name == listed.name else ", or drop the alias")
                )


def namesakes(first: Definition, second: Definition) -> str | None:
    """Why one workflow can't call both of two functions that have one name, unless it can."""
    a, b = (inspect.unwrap(fn.plain) for fn in (first, second))
    # Closures made from one `def` are one function, as far as a history can tell.
    if getattr(a, "__code__", a) is getattr(b, "__code__", b):
        return None
    return (
        f"it calls two different functions that are named {first.name!r}, {_place(a)} and "
        f"{_place(b)}, and a replay couldn't tell their calls apart. Give the second another name="
    )


def _place(fn: Any) -> str:
    code = getattr(fn, "__code__", None)
    return repr(fn) if code is None else f"at {code.co_filename}:{code.co_firstlineno}"

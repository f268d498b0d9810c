"""The functions that one engine knows."""

import inspect
import logging
from collections.abc import Iterable
from typing import Any

from .._checks import check_name
from .._records.execution import ANY_VERSION
from .._values import Codec, Signature
from .function import AnyFunction, Definition, Function, definition_of

logger = logging.getLogger("trio_durable")

# A program may make functions without end, such as a closure for each request.
_MOST_REMEMBERED = 4096


class Registry:
    """Those that are listed, which it runs as executions, and those that workflows have called."""

    def __init__(self, functions: Iterable[AnyFunction], codec: Codec) -> None:
        if isinstance(functions, Function):
            raise TypeError(f"functions must be a list; write [{functions.name}]")
        self.codec = codec
        # By name and version. The newest version of a name is also under `ANY_VERSION`.
        self.functions: dict[tuple[str, int], Definition] = {}
        self._prepared: dict[object, tuple[Definition, Signature]] = {}
        # The code that was first called under each name and version; None once warned of.
        self._called: dict[tuple[str, int], object] = {}
        for fn in sorted(map(definition_of, functions), key=lambda fn: fn.version):
            self._refuse_namesake(fn)
            fn.signature(codec)
            self.functions[fn.name, fn.version] = self.functions[fn.name, ANY_VERSION] = fn

    def know(self, fn: AnyFunction) -> None:
        """Have a function's results decoded. No worker runs it because of this."""
        self.functions.setdefault((fn.name, fn.version), definition_of(fn))

    def prepare(self, given: object) -> tuple[Definition, Signature]:
        """The definition and signature of a function that a workflow calls."""
        try:
            return self._prepared[given]
        except (KeyError, TypeError):
            pass
        fn = definition_of(given)
        self._warn_of_namesake(fn)
        if len(self._prepared) >= _MOST_REMEMBERED:
            self._prepared.clear()
            self._called.clear()
        prepared = self._prepared[given] = fn, fn.signature(self.codec)
        return prepared

    def bind(
        self, fn_or_name: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, Definition | None, bytes]:
        """The name, the function unless called by name, and the encoded arguments of a start."""
        if isinstance(fn_or_name, str):
            name = check_name(fn_or_name, "a function's name")
            return name, None, self.codec.encode_untyped_arguments(args, kwargs)
        fn = definition_of(fn_or_name)
        self._refuse_namesake(fn)
        return fn.name, fn, fn.signature(self.codec).encode(args, kwargs)

    def _refuse_namesake(self, fn: Definition) -> None:
        listed = self.functions.get((fn.name, fn.version), fn)
        if listed.plain is not fn.plain:
            raise ValueError(
                f"two functions are named {fn.name!r} with version {fn.version}, from "
                f"{listed.plain.__module__} and {fn.plain.__module__}; give one another name= or "
                "version="
            )

    def _warn_of_namesake(self, fn: Definition) -> None:
        # Closures made from one `def` are one function, as far as a history can tell.
        code = getattr(inspect.unwrap(fn.plain), "__code__", fn.plain)
        first = self._called.setdefault((fn.name, fn.version), code)
        if first is not code and first is not None:
            self._called[fn.name, fn.version] = None
            logger.warning(
                "two different functions are named %r (%r and %r), so a replay can't tell their "
                "calls apart; give one another name=",
                *(fn.name, first, code),
            )

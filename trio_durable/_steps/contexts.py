"""The context variables that workflows and steps begin with."""

import contextvars
import decimal
import json
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import sniffio

from .._checks import shown
from .._errors import LimitExceeded, SerializationError

# They are part of the execution's record, which every append rewrites.
MAX_STORED_BYTES = 4096

_UNSET = object()


class Contexts:
    """A copy of the context that made it, and the variables that a start carries along."""

    def __init__(self, propagate: Iterable[ContextVar[Any]] = ()) -> None:
        self._propagated = _by_name(propagate)
        # A propagated value belongs to one start, even if the engine opens during a request. And
        # a step may well run on another library than the one that opened the engine.
        left_out = {*self._propagated.values(), sniffio.current_async_library_cvar}
        self._base = contextvars.Context()
        self._decimals: list[tuple[ContextVar[Any], decimal.Context]] = []
        for variable, value in contextvars.copy_context().items():
            if variable in left_out:
                continue
            if isinstance(value, decimal.Context):
                # The usual way to set a precision changes this object in place.
                self._decimals.append((variable, value.copy()))
            else:
                self._base.run(variable.set, value)

    def capture(self) -> bytes:
        """The caller's propagated variables, in the form of `Execution.context`."""
        values = {
            name: _checked(name, value)
            for name, variable in self._propagated.items()
            if (value := variable.get(_UNSET)) is not _UNSET
        }
        stored = json.dumps(values, separators=(",", ":")).encode() if values else b""
        if len(stored) > MAX_STORED_BYTES:
            raise LimitExceeded(
                f"the context variables {', '.join(values)} take {len(stored):,} bytes, and the "
                f"limit is {MAX_STORED_BYTES:,}; pass large values as arguments"
            )
        return stored

    def fresh(self, stored: bytes) -> contextvars.Context:
        """A context of its own for one run or attempt, given what `capture` gave at the start."""
        context = self._base.copy()
        for variable, settings in self._decimals:
            context.run(variable.set, settings.copy())
        if stored and self._propagated:
            for name, value in json.loads(stored).items():
                if name in self._propagated:
                    context.run(self._propagated[name].set, value)
        return context


def _by_name(variables: Iterable[ContextVar[Any]]) -> dict[str, ContextVar[Any]]:
    if isinstance(variables, str) or not isinstance(variables, Iterable):
        raise TypeError(f"propagate must be a list of ContextVars, got {shown(variables)}")
    named: dict[str, ContextVar[Any]] = {}
    for variable in variables:
        if not isinstance(variable, ContextVar):
            raise TypeError(f"propagate must be a list of ContextVars; it holds {shown(variable)}")
        if named.setdefault(variable.name, variable) is not variable:
            raise ValueError(
                f"propagate has two variables named {variable.name!r}, and they are stored by "
                "name; rename one"
            )
    return named


def _checked(name: str, value: object) -> object:
    try:
        if json.loads(json.dumps(value, allow_nan=False)) == value:
            return value
    except (TypeError, ValueError, RecursionError):
        pass
    raise SerializationError(
        f"context variable {name!r} holds a {type(value).__name__} that isn't plain JSON; set it "
        "to a str, number, bool or None, or to a list or dict of those"
    )

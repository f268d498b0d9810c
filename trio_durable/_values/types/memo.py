"""Trying each choice once on each part of a value.

A union may try several members on the same data, and each of them may hold unions in turn. Without
a memory, every level of a recursive type would multiply the attempts below it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from ..mismatch import Mismatch

_Method = TypeVar("_Method", bound=Callable[..., Any])

# For each call: its arguments, which keep their ids in use, and its result or its refusal.
_outcomes: ContextVar[dict[Any, tuple[Any, Any]] | None] = ContextVar("outcomes", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """A block in which the methods marked `once` share one memory."""
    outcomes = _outcomes.get()
    token = _outcomes.set({} if outcomes is None else outcomes)
    try:
        yield
    finally:
        _outcomes.reset(token)


def once(method: _Method) -> _Method:
    """Remember what a method makes of the very same objects, until the outermost call ends."""

    def remembered(self: Any, *args: Any) -> Any:
        if (outcomes := _outcomes.get()) is None:
            with remembering():
                return method(self, *args)
        if (key := (method, self, *map(id, args))) not in outcomes:
            try:
                outcomes[key] = args, method(self, *args)
            except Mismatch as mismatch:
                outcomes[key] = args, mismatch
        if type(outcome := outcomes[key][1]) is Mismatch:
            raise outcome.copy()
        return outcome

    return cast(_Method, remembered)

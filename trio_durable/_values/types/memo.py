"""Trying each choice once on each part of a value.

A union may try several members on the same data, and each of them may hold unions in turn. Without
a memory, every level of a recursive type would multiply the attempts below it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from ..mismatch import Mismatch

_Method = TypeVar("_Method", bound=Callable[..., Any])

# For each call: its arguments, which keep their ids in use, and its result or its refusal.
_outcomes: ContextVar[dict[Any, tuple[Any, Any]] | None] = ContextVar("outcomes", default=None)


def once(method: _Method) -> _Method:
    """Remember what a method makes of the very same objects, until the outermost call ends."""

    def remembering(self: Any, *args: Any) -> Any:
        outcomes, token = _outcomes.get(), None
        if outcomes is None:
            outcomes = {}
            token = _outcomes.set(outcomes)
        key = method, self, *map(id, args)
        try:
            if key not in outcomes:
                outcomes[key] = args, method(self, *args)
        except Mismatch as mismatch:
            outcomes[key] = args, mismatch
        finally:
            if token is not None:
                _outcomes.reset(token)
        if type(outcome := outcomes[key][1]) is Mismatch:
            raise outcome.copy()
        return outcome

    return cast(_Method, remembering)

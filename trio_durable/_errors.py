"""The errors that users catch."""

from collections.abc import Iterator
from typing import TypeVar

E = TypeVar("E", bound=BaseException)


class DurableError(Exception):
    """The base of every error that this library defines."""


class SerializationError(DurableError):
    """A value or annotation can't be stored, or a value doesn't fit its declared type."""


class NotFound(DurableError):
    """No execution, call or schedule has the given id."""


class Conflict(DurableError):
    """A request contradicts what is stored. Nothing was changed."""


class Blocked(DurableError):
    """The execution can't go on until its code or its engine is put right. Nothing is lost."""


class ExecutionCancelled(DurableError):
    """The awaited execution or future was cancelled or terminated, so it has no result."""


class RemoteError(DurableError):
    """Stands in for a stored exception whose class isn't loaded in this process.

    It also inherits the nearest base of that class that is loaded, so a broader ``except``
    still matches.
    """


class LimitExceeded(DurableError):
    """A value, name or history is over its stated limit."""


class StoreError(DurableError):
    """The store can't be opened, read or written."""


def leaves(error: E) -> Iterator[E]:
    """An exception or, if it is a group, those in it at any depth, each once."""
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, BaseExceptionGroup):
            pending.extend(reversed(each.exceptions))  # type: ignore[arg-type]
        else:
            yield each

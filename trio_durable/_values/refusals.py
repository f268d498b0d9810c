"""How a type or a value is refused, and the words for it."""

import contextlib
import reprlib
from collections.abc import Iterator
from types import NoneType
from typing import Any

from .._errors import LimitExceeded, SerializationError

MAX_DEPTH = 100


class Unstorable(Exception):
    """No value of an annotation can be stored."""


class Mismatch(Exception):
    """A value or data doesn't fit its type. It gathers its path on the way out."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.steps: list[str] = []

    def at_field(self, name: str) -> "Mismatch":
        self.steps.append(f".{name}")
        return self

    def at_item(self, key: object) -> "Mismatch":
        self.steps.append(f"[{brief(key)}]")
        return self

    def at(self, place: int | str) -> "Mismatch":
        return self.at_field(place[:100]) if isinstance(place, str) else self.at_item(place)

    def copy(self) -> "Mismatch":
        """The same refusal, with a path of its own to add to."""
        twin = Mismatch(self.problem)
        twin.steps, twin.__cause__ = list(self.steps), self.__cause__
        return twin

    def explain(self, action: str, root: str = "$") -> SerializationError:
        path = root + "".join(reversed(self.steps))
        error = SerializationError(f"{action}: at {path}, {self.problem}")
        error.__cause__ = self.__cause__
        error.__suppress_context__ = True
        return error


def brief(value: object) -> str:
    """A short repr of a scalar. Other values might be huge, or secret, or fail to print."""
    if type(value) is int and value.bit_length() > 256:
        return "..."
    return reprlib.repr(value) if type(value) in (NoneType, bool, int, float, str) else "..."


def describe(value: object) -> str:
    if value is None:
        return "None"
    shown = brief(value)
    return type(value).__name__ if shown == "..." else f"{type(value).__name__} {shown}"


def raised_by(source: str, error: Exception) -> Mismatch:
    """Blame an exception from the user's own constructor, validator or hook."""
    if isinstance(error, RecursionError | LimitExceeded):
        raise error
    text = ""
    with contextlib.suppress(Exception):
        text = str(error)[:1000]
    return Mismatch(f"{source} raised {type(error).__name__}: {text}")


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise raised_by(source, error) from error


def refused_by_pydantic(label: str, error: Any) -> Mismatch:
    """A ValidationError's first fault. Its own text would repeat the input, which may be secret."""
    first = error.errors(include_input=False)[0]
    mismatch = Mismatch(f"{label} refused it: {first['msg'][:1000]}")
    for step in reversed(first["loc"]):
        mismatch.at(step)
    return mismatch


def too_deep() -> LimitExceeded:
    return LimitExceeded(
        f"the value is nested more than {MAX_DEPTH} levels deep, or contains itself; flatten it"
    )


def too_big(limit: int) -> LimitExceeded:
    return LimitExceeded(
        f"the value is over the limit of {limit:,} bytes; keep it elsewhere and pass a reference, "
        "or raise the limit with make_converter(max_value_bytes=...)"
    )

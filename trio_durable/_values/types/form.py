"""A form turns the values of one type into data and back, refusing whatever wouldn't survive."""

import reprlib
from collections.abc import Collection
from types import NoneType
from typing import Any

from ..._errors import LimitExceeded, SerializationError
from ..data import kind_of

MAX_DEPTH = 100
JSON_KINDS: frozenset[type] = frozenset({NoneType, bool, int, float, str, list, dict})

_WORTH_REMEMBERING = 512


class Unstorable(Exception):
    """An annotation has no form."""


class Mismatch(Exception):
    """A value or data doesn't fit its form. It gathers its path on the way out."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.steps: list[str] = []
        self.attempts = 1

    def at_field(self, name: str) -> "Mismatch":
        self.steps.append(f".{name}")
        return self

    def at_item(self, key: object) -> "Mismatch":
        self.steps.append(f"[{brief(key)}]")
        return self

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
    try:
        text = str(error)[:1000]
    except Exception:
        text = ""
    mismatch = Mismatch(f"{source} raised {type(error).__name__}: {text}")
    mismatch.__cause__ = error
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


class Walk:
    """The state of one dump. Charges never exceed the final size, so they can stop it early."""

    __slots__ = ("depth", "limit", "room", "seen")

    def __init__(self, limit: int) -> None:
        self.limit = self.room = limit
        self.depth = 0
        self.seen: dict[int | tuple[int, Form], tuple[object, Form, int, int, Any]] = {}

    def charge(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise too_big(self.limit)


class Form:
    #: The type as messages show it, and its tag in stored data.
    label: str
    #: The JSON types of its data.
    kinds: frozenset[type]
    #: The exact classes of its values; empty if they can't be listed.
    classes: tuple[type, ...] = ()
    #: Whether loading runs the user's code, so that only trying it shows that a value survives.
    needs_trial = False

    def dump(self, value: Any, walk: Walk) -> Any:
        raise NotImplementedError

    def load(self, data: Any) -> Any:
        raise NotImplementedError

    def parts(self) -> Collection["Form"]:
        return ()

    def resembles(self, data: Any) -> bool:
        """A quick look, without recursion, at whether data could be of this form."""
        return kind_of(data) in self.kinds

    def dump_all(self, values: Collection[Any], walk: Walk) -> list[Any]:
        dump = self.dump
        done: list[Any] = []
        try:
            for value in values:
                done.append(dump(value, walk))
        except Mismatch as mismatch:
            mismatch.at_item(len(done))
            raise
        return done

    def load_all(self, items: list[Any]) -> list[Any]:
        load = self.load
        done: list[Any] = []
        try:
            for item in items:
                done.append(load(item))
        except Mismatch as mismatch:
            mismatch.at_item(len(done))
            raise
        return done

    def unexpected(self, found: object) -> Mismatch:
        problem = f"expected {self.label}, got {describe(found)}"
        if type(found) not in JSON_KINDS and isinstance(found, self.classes):
            problem += "; a subclass wouldn't come back as itself, so declare it or convert it"
        return Mismatch(problem)


class Nested(Form):
    """A form whose values hold other values, and so count towards the depth limit."""

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        raise NotImplementedError

    def dump(self, value: Any, walk: Walk) -> Any:
        depth, room = walk.depth, walk.room
        if depth >= MAX_DEPTH:
            raise too_deep()
        # Shared parts can make a small value enormous when written out. Charging for a large
        # part again without walking it again reaches the size limit quickly.
        seen = walk.seen.get(id(value))
        if seen is not None and seen[1] is self and seen[2] >= depth:
            walk.charge(seen[3])
            return seen[4]
        walk.depth = depth + 1
        data = self.dump_contents(value, walk)
        walk.depth = depth
        if room - walk.room > _WORTH_REMEMBERING:
            walk.seen[id(value)] = (value, self, depth, room - walk.room, data)
        return data


class Deferred(Form):
    """Stands for a recursive type inside its own definition."""

    target: Form

    def __init__(self, label: str) -> None:
        self.label = label

    def dump(self, value: Any, walk: Walk) -> Any:
        return self.target.dump(value, walk)

    def load(self, data: Any) -> Any:
        return self.target.load(data)

    def parts(self) -> Collection[Form]:
        return (self.target,)

    def resembles(self, data: Any) -> bool:
        return self.target.resembles(data)


def actual(form: Form) -> Form:
    while isinstance(form, Deferred):
        form = form.target
    return form


def all_parts(form: Form) -> set[Form]:
    """The form and every form inside it."""
    found, pending = {form}, [form]
    while pending:
        fresh = set(pending.pop().parts()) - found
        found |= fresh
        pending.extend(fresh)
    return found


def any_needs_trial(form: Form) -> bool:
    return any(part.needs_trial for part in all_parts(form))

"""A form turns the values of one type into data and back, refusing whatever wouldn't survive.

A Python call costs more than checking a string or a number, so the functions that convert a class's
fields or a container's items are generated, and check the usual values in line. Any other value,
and so every refusal, goes to its form's own method. cattrs.gen can't do that: it calls a hook for
each field, which takes a third longer, and it has no way to pass on the depth and size so far. Only
names from the user's code reach the source, and never stored data.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Context, Decimal, InvalidOperation
from functools import cached_property
from itertools import chain
from textwrap import indent
from types import NoneType
from typing import Any, Literal, TypeVar, cast

import msgspec

from .._errors import DurableError
from . import tags
from .refusals import MAX_DEPTH, Mismatch, describe, raised_by, too_big, too_deep
from .tags import TAG, envelope, tag_of, to_json, untagged

JSON_KINDS: frozenset[type] = frozenset({NoneType, bool, int, float, str, list, dict})

_WORTH_REMEMBERING = 512
# JSON takes up to this many bytes for a character, which a walk charges as one.
_EXPANSION = 6
_CHUNK = 65_536


class Walk:
    """The state of one dump. Charges never exceed the final size, so they can stop it early."""

    __slots__ = ("depth", "limit", "met_user_code", "names_classes", "room", "seen")

    def __init__(self, limit: int) -> None:
        self.limit = self.room = limit
        self.depth = 0
        #: False if the reader's annotation isn't known. Then a field of type Any holds only plain
        #: JSON, and a type variable's default only its own type, since neither can add a tag.
        self.names_classes = True
        #: Whether a class that no annotation names will run the user's code when it is loaded.
        self.met_user_code = False
        #: By a value's id and its form: the value, which keeps the id in use, the depth that it
        #: was met at, what it was charged, and its data or its refusal.
        self.seen: dict[tuple[int, Form], tuple[object, int, int, Any]] = {}

    def charge(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise too_big(self.limit)

    def attempt(self, form: "Form", value: Any) -> Any:
        """Dump a value in such a way that the walk can go on after a refusal."""
        depth, room = self.depth, self.room
        try:
            return form.dump(value, self)
        except Mismatch:
            self.depth, self.room = depth, room
            raise

    def write(self, data: Any) -> bytes:
        """The JSON of what was dumped, unless it is over the limit."""
        if (self.limit - self.room) * _EXPANSION > self.limit:
            _measure(data, Walk(self.limit))
        stored = to_json(data)
        if len(stored) > self.limit:
            raise too_big(self.limit)
        return stored


def _measure(data: Any, walk: Walk) -> None:
    """Charge for escapes and digits too, in pieces, so that a refusal needs little memory."""
    pending: list[Any] = [[data]]
    while pending:
        part = pending.pop()
        batch, size = [], 0
        for item in chain(part, part.values()) if type(part) is dict else part:
            if (cls := type(item)) is list or cls is dict:
                pending.append(item)
            elif cls is str and len(item) > _CHUNK:
                for start in range(0, len(item), _CHUNK):
                    walk.charge(len(to_json(item[start : start + _CHUNK])) - 2)
            else:
                batch.append(item)
                size += len(item) + 1 if cls is str else 20
                if size > _CHUNK:
                    walk.charge(len(to_json(batch)) - 2)
                    batch, size = [], 0
        walk.charge(len(to_json(batch)) - 2)


def as_builtin(value: Any) -> Any:
    """The builtin that equals a numpy scalar or a kind of str. Any other value is given back."""
    if isinstance(value, str) and type(value) is not str:
        return text if value == (text := str.__str__(value)) else value
    if getattr(sys.modules.get("numpy"), "generic", None) not in type(value).__mro__:
        return value
    builtin, kind = value.item(), value.dtype.kind
    # A time too fine or too far off for datetime gives a bare number.
    is_equal = type(builtin) not in (int, NoneType) if kind in "mM" else kind != "V"
    return builtin if is_equal and type(builtin) is not type(value) else value


class Reading(msgspec.Struct):
    """What the forms are told about the data of one load, and what they tell of it."""

    #: Whether the codec wrote the data from a value of the declared type.
    is_ours: bool = False
    #: Whether it is an execution's input as it began, of which nothing may be dropped.
    is_input: bool = False
    #: Whether the value got something from today's code, such as a default, and not from data.
    incomplete: bool = False


# A load has no argument for this, since only the unusual paths look at it.
reading: ContextVar[Reading] = ContextVar("reading", default=Reading())  # noqa: B039


class Form:
    #: Whether loading runs the user's code, so that only a round trip shows that a value survives.
    runs_user_code = False
    #: Whether its data has the tag SECRET.
    is_secret = False
    #: Whether it reads an enum's member by its name.
    has_names = False

    def __init__(
        self,
        label: str,
        classes: Iterable[type] = (),
        kinds: Iterable[type] = JSON_KINDS,
        parts: Sequence["Form"] = (),
    ) -> None:
        #: The type as messages show it, and its tag in stored data.
        self.label = label
        #: The exact classes of its values; empty if they can't be listed.
        self.classes = tuple(classes)
        #: The JSON types of its data.
        self.kinds = frozenset(kinds)
        self.parts = parts

    def dump(self, value: Any, walk: Walk) -> Any:
        raise NotImplementedError

    def load(self, data: Any) -> Any:
        raise NotImplementedError

    def inline(self) -> Collection[type]:
        """The scalars that it treats as their own forms do, so that generated code needn't ask."""
        return ()

    # Code is generated on first use, when recursive types are complete. A client library's
    # types can number hundreds, of which a program meets a few.

    @cached_property
    def dump_all(self) -> Any:
        return items_function("dump", self)

    @cached_property
    def load_all(self) -> Any:
        return items_function("load", self)

    def resembles(self, data: Any) -> bool:
        """A quick look, without recursion, at whether data could be of this form."""
        return tags.kind_of(data) in self.kinds

    def dump_other(self, value: Any, walk: Walk) -> Any:
        """Dump a value that isn't of the form's class, if it equals a builtin that is."""
        if (builtin := as_builtin(value)) is value:
            raise self.unexpected(value)
        return self.dump(builtin, walk)

    def load_other(self, data: Any) -> Any:
        """Load data that isn't of the form's kinds, if it is a member or secret that holds such."""
        if member := tags.member_of(data):
            return self.load(member[0])
        if tag_of(data) != tags.SECRET:
            raise self.unexpected(data)
        try:
            return self.load(untagged(data))
        except Mismatch:  # Its message would show the secret.
            raise Mismatch(f"expected {self.label}, got a secret that isn't one") from None

    def unexpected(self, found: object) -> Mismatch:
        problem = f"expected {self.label}, got {describe(found)}"
        if type(found) not in JSON_KINDS and isinstance(found, self.classes):
            problem += (
                "; a subclass wouldn't come back as itself, so declare it, convert it, or "
                "annotate with durable.Lenient"
            )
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
        if walk.seen and (seen := walk.seen.get((id(value), self))) and seen[1] >= depth:
            walk.charge(seen[2])
            return seen[3]
        walk.depth = depth + 1
        data = self.dump_contents(value, walk)
        walk.depth = depth
        if room - walk.room > _WORTH_REMEMBERING:
            walk.seen[id(value), self] = (value, depth, room - walk.room, data)
        return data


class Wrapper(Form):
    """A form that stores what another does, and some values that the other would refuse."""

    def __init__(self, inner: Form, otherwise: Form) -> None:
        super().__init__(inner.label, parts=[inner])
        self.inner, self._otherwise = inner, otherwise

    def inline(self) -> Collection[type]:
        return self.inner.inline()

    def dump(self, value: Any, walk: Walk) -> Any:
        try:
            return walk.attempt(self.inner, value)
        except Mismatch as mismatch:
            refusal = mismatch
        return self.dump_refused(value, walk, refusal)

    def dump_refused(self, value: Any, walk: Walk, refusal: Mismatch) -> Any:
        raise NotImplementedError


class Recursion(Form):
    """Stands for a recursive type inside its own definition, which becomes its one part."""

    def dump(self, value: Any, walk: Walk) -> Any:
        return self.parts[0].dump(value, walk)

    def load(self, data: Any) -> Any:
        return self.parts[0].load(data)

    def resembles(self, data: Any) -> bool:
        return self.parts[0].resembles(data)


def load(form: Form, data: Any, context: Reading) -> Any:
    """The data's value. Raises only Mismatch."""
    token = reading.set(context)
    try:
        return form.load(data)
    except Mismatch:
        raise
    except RecursionError:
        raise Mismatch("it is nested too deeply") from None
    except DurableError as error:
        raise Mismatch(str(error)) from error
    except Exception as error:
        raise raised_by("building the value", error) from error
    finally:
        reading.reset(token)


def actual(form: Form) -> Form:
    while isinstance(form, Recursion):
        form = form.parts[0]
    return form


def all_parts(form: Form) -> set[Form]:
    """The form and every form inside it."""
    found, pending = {form}, [form]
    while pending:
        fresh = set(pending.pop().parts) - found
        found |= fresh
        pending.extend(fresh)
    return found


def runs_user_code(form: Form) -> bool:
    return any(part.runs_user_code for part in all_parts(form))


_Method = TypeVar("_Method", bound=Callable[..., Any])

# For each call: its arguments, which keep their ids in use, and its result or its refusal.
_outcomes: ContextVar[dict[Any, tuple[Any, Any]] | None] = ContextVar("outcomes", default=None)


def once(method: _Method) -> _Method:
    """Remember what a method makes of the very same objects, until the outermost such call ends.

    A union may try several members on the same data, and each of them may hold unions in turn.
    Without a memory, every level of a recursive type would multiply the attempts below it.
    """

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


@contextmanager
def remembering() -> Iterator[None]:
    """A block in which the methods marked `once` share one memory."""
    outcomes = _outcomes.get()
    token = _outcomes.set({} if outcomes is None else outcomes)
    try:
        yield
    finally:
        _outcomes.reset(token)


class Unchecked(Wrapper):
    """Stores what ``inner`` refuses as ``otherwise`` would, under a tag.

    A model's field needs this. pydantic checks neither defaults nor ``model_construct``, which is
    how the clients of web services build their answers, and a server's new enum value must not
    fail work that is done.
    """

    def dump_refused(self, value: Any, walk: Walk, refusal: Mismatch) -> Any:
        try:
            return envelope(tags.UNCHECKED, self._otherwise.dump(value, walk))
        except Mismatch:
            raise refusal from refusal.__cause__

    def load(self, data: Any) -> Any:
        if type(data) is dict and data.get(TAG) == tags.UNCHECKED:
            return self._otherwise.load(untagged(data))
        return self.inner.load(data)


class Defaulted(Unchecked):
    """A type variable's default, or else whatever the variable allows.

    Format 1 ignored defaults, so its data may be of the second kind without having the tag.
    """

    def __init__(self, inner: Form, otherwise: Form) -> None:
        super().__init__(inner, otherwise)
        self.parts = inner, otherwise

    def dump_refused(self, value: Any, walk: Walk, refusal: Mismatch) -> Any:
        if not walk.names_classes:  # The reader may know the type argument, and expect no tag.
            raise refusal
        return super().dump_refused(value, walk, refusal)

    def load(self, data: Any) -> Any:
        try:
            return super().load(data)
        except Mismatch:
            return self._otherwise.load(data)


Direction = Literal["dump", "load"]

_DUMP_ITEMS = """
def dump(items, walk):
    done, size = [], 0
    for item in items:
{}
        done.append(item)
        if size and size > walk.room: break
    walk.charge(size)
    return done"""
_LOAD_ITEMS = """
def load(items):
    done = []
    for item in items:
{}
        done.append(item)
    return done"""


# For the scalars that generated code converts itself: a test that it may, and what it then does. A
# dump adds to ``size`` what the scalar's form would have charged.
_INLINE: dict[Direction, dict[type, str]] = {
    "dump": {
        NoneType: "if {it} is None: pass",
        bool: "if type({it}) is bool: pass",
        str: "if type({it}) is str and {it}.isascii(): size += len({it})",
        int: "if type({it}) is int and {it}.bit_length() < 64: pass",
        float: "if type({it}) is float and isfinite({it}): pass",
        Decimal: "if type({it}) is Decimal: size += len({it} := write_decimal({it}))",
    },
    "load": {
        NoneType: "if {it} is None: pass",
        **{c: f"if type({{it}}) is {c.__name__}: pass" for c in (bool, str, int, float)},
        Decimal: """if type({it}) is str:
        try: {it} = Decimal({it}, DECIMALS)
        except ArithmeticError: {call}""",
    },
}

#: In place of the thread's context, which may write "1e3", or read bad text as NaN.
DECIMALS = Context(capitals=1, traps=[InvalidOperation])


def items_function(direction: Direction, form: Form) -> Any:
    """A function that converts each of a collection of one form's values, and gives a list."""
    lines = conversion(direction, "item", form, "method", "at_item(len(done))")
    source = (_DUMP_ITEMS if direction == "dump" else _LOAD_ITEMS).format(indent(lines, " " * 8))
    method = getattr(form, direction)
    return compiled(f"{direction} each {form.label}", source, method=method)[direction]


def conversion(direction: Direction, it: str, form: Form, method: str, place: str) -> str:
    """Source that converts a variable in place. ``place`` adds it to the path of a refusal."""
    call = f"{it} = {method}({it}, walk)" if direction == "dump" else f"{it} = {method}({it})"
    cases = [_INLINE[direction][cls].format(it=it, call=call) for cls in form.inline()]
    body = "\n    el".join(cases) + f"\n    else: {call}" if cases else call
    return f"try:\n    {body}\nexcept Mismatch as mismatch: mismatch.{place}; raise"


def compiled(label: str, source: str, /, **names: Any) -> dict[str, Any]:
    """These names, with the functions that source defines among them."""
    names |= {each.__name__: each for each in (Mismatch, Decimal, raised_by, too_big, too_deep)}
    names |= {"__name__": __name__, "MAX_DEPTH": MAX_DEPTH, "isfinite": math.isfinite}
    names |= {"DECIMALS": DECIMALS, "write_decimal": DECIMALS.to_sci_string}
    exec(compile(source, f"<{label[:100]}>", "exec"), names)
    return names

"""A type's values to stored bytes and back."""

from typing import Any

from .._errors import DurableError, LimitExceeded
from .data import from_json, parse, to_json
from .types.form import Form, Mismatch, Walk, any_needs_trial, brief, raised_by, too_big, too_deep
from .types.scalars import BOOL, INT, NONE, SMALL_INT


def dump(form: Form, value: Any, walk: Walk, *, trial: bool) -> Any:
    """The value's data. Raises only Mismatch and LimitExceeded."""
    try:
        room = walk.room
        data = form.dump(value, walk)
        if trial:
            text = to_json(data)
            if len(text) > walk.limit:
                raise too_big(walk.limit)
            walk.room = room
            walk.seen.clear()
            again = form.dump(form.load(from_json(text)), walk)
            if to_json(again) != text:
                raise _change(data, again)
    except (Mismatch, LimitExceeded):
        raise
    except RecursionError:
        raise too_deep() from None
    except Exception as error:
        raise raised_by("reading the value", error) from error
    return data


def load(form: Form, data: Any) -> Any:
    """The data's value. Raises only Mismatch."""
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


def _change(before: Any, after: Any) -> Mismatch:
    if type(before) is type(after) is dict and before.keys() == after.keys():
        for key in before:
            if to_json(before[key]) != to_json(after[key]):
                return _change(before[key], after[key]).at_field(key)
    if type(before) is type(after) is list and len(before) == len(after):
        for index, item in enumerate(before):
            if to_json(item) != to_json(after[index]):
                return _change(item, after[index]).at_item(index)
    return Mismatch(
        f"the value would come back changed ({brief(before)} as {brief(after)}); "
        "a constructor or converter must leave alone what it has already processed"
    )


def write(data: Any, limit: int) -> bytes:
    stored = to_json(data)
    if len(stored) > limit:
        raise too_big(limit)
    return stored


def is_trivial(form: Form, value: Any) -> bool:
    """Whether a value is its own data, and small, so that no walk is needed."""
    if form is INT:
        return type(value) is int and -SMALL_INT < value < SMALL_INT
    return (form is NONE and value is None) or (form is BOOL and type(value) is bool)


class Shape:
    """Stores the values of one annotation."""

    __slots__ = ("_limit", "_subject", "_trial", "form")

    def __init__(self, form: Form, limit: int, subject: str = "the value") -> None:
        self.form = form
        self._limit = limit
        self._subject = subject
        self._trial = any_needs_trial(form)

    def encode(self, value: Any) -> bytes:
        """Bytes that decode to an equal value of the same types.

        :raises SerializationError: with the path to the part that wouldn't.
        :raises LimitExceeded: if the value is too large, too deep or contains itself.
        """
        if not is_trivial(self.form, value):
            try:
                value = dump(self.form, value, Walk(self._limit), trial=self._trial)
            except Mismatch as mismatch:
                raise mismatch.explain(f"can't store {self._subject}")  # noqa: B904
        return write(value, self._limit)

    def decode(self, data: bytes) -> Any:
        """A new value from stored bytes.

        :raises SerializationError: with the path to the part that doesn't fit.
        """
        try:
            return load(self.form, parse(data))
        except Mismatch as mismatch:
            action = f"{self._subject} doesn't fit {self.form.label}"
            raise mismatch.explain(action)  # noqa: B904

"""A type's values to stored bytes and back."""

from typing import Any

from .._errors import LimitExceeded
from .comparing import adds_fields
from .data import SECRET, from_json, parse, tag_of, to_json
from .form import Form, Reading, Walk, all_parts, load, runs_user_code
from .hooks import Hooked, alike
from .mismatch import Mismatch, brief, raised_by, too_big, too_deep
from .scalars import SMALL_INT, Verbatim


def dump(form: Form, value: Any, walk: Walk, *, verify: bool) -> Any:
    """The value's data. Raises only Mismatch and LimitExceeded.

    With ``verify`` the data is read back, to see that a constructor doesn't change it.
    """
    try:
        room = walk.room
        data = form.dump(value, walk)
        if verify or walk.met_user_code:
            text = walk.write(data)
            walk.room = room
            walk.seen.clear()
            again = form.dump(copy := form.load(from_json(text)), walk)
            # A hook may write equal values differently, as it would the members of a set.
            if to_json(again) != text and not _differs_only_in_hooks(form, value, copy):
                raise _change(data, again)
    except (Mismatch, LimitExceeded):
        raise
    except RecursionError:
        raise too_deep() from None
    except Exception as error:
        raise raised_by("reading the value", error) from error
    return data


def _differs_only_in_hooks(form: Form, value: Any, copy: Any) -> bool:
    return any(isinstance(part, Hooked) for part in all_parts(form)) and alike(value, copy)


def _change(before: Any, after: Any) -> Mismatch:
    if tag_of(before) == SECRET:
        return Mismatch("the secret would come back changed")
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


class Shape:
    """Stores the values of one annotation. ``is_ours`` says that only it writes what it reads."""

    __slots__ = ("_has_hooks", "_is_ours", "_limit", "_subject", "form", "verbatim", "verify")

    def __init__(
        self, form: Form, limit: int, subject: str = "the value", *, is_ours: bool = False
    ) -> None:
        self.form = form
        self._limit = limit
        self._subject = subject
        self._is_ours = is_ours
        self.verify = runs_user_code(form)
        # A hook doesn't say when it leaves a field to its default.
        self._has_hooks = any(isinstance(p, Hooked) and p.fields_from for p in all_parts(form))
        #: The class, if any, whose values are their own data. They skip the form.
        self.verbatim = form.cls if isinstance(form, Verbatim) else None

    def encode(self, value: Any) -> bytes:
        """Bytes that decode to an equal value of the same types.

        :raises SerializationError: with the path to the part that wouldn't.
        :raises LimitExceeded: if the value is too large, too deep or contains itself.
        """
        cls = type(value)
        if cls is self.verbatim and (value is None or (cls is int and abs(value) < SMALL_INT)):
            if len(stored := to_json(value)) > self._limit:
                raise too_big(self._limit)
            return stored
        walk = Walk(self._limit)
        try:
            return walk.write(dump(self.form, value, walk, verify=self.verify))
        except Mismatch as mismatch:
            raise mismatch.explain(f"can't store {self._subject}")  # noqa: B904

    def decode(self, data: bytes) -> Any:
        """A new value from stored bytes.

        :raises SerializationError: with the path to the part that doesn't fit.
        """
        if type(parsed := parse(data)) is self.verbatim:
            return parsed
        return self._load(parsed, Reading(is_ours=self._is_ours))

    def _load(self, data: Any, context: Reading) -> Any:
        try:
            return load(self.form, data, context)
        except Mismatch as mismatch:
            action = f"{self._subject} doesn't fit {self.form.label}"
            raise mismatch.explain(action)  # noqa: B904

    def decode_completed(self, data: bytes) -> tuple[Any, bytes | None]:
        """The value and, if today's code supplied a part of it, bytes that hold that part too.

        Whoever needs the same value again must keep those bytes, and decode them instead.
        """
        if type(parsed := parse(data)) is self.verbatim:
            return parsed, None
        value = self._load(parsed, context := Reading(is_ours=self._is_ours))
        if (whole := self.complete(value, parsed, context)) is None:
            return value, None
        return self.decode(completed := to_json(whole)), completed

    def complete(self, value: Any, data: Any, context: Reading) -> Any:
        """The whole data of a value that was read from less, else None."""
        if not (context.incomplete or self._has_hooks):
            return None
        try:
            whole = dump(self.form, value, Walk(2 * self._limit), verify=False)
            if whole == data or not (context.incomplete or adds_fields(self.form, whole, data)):
                return None
            return dump(self.form, value, Walk(2 * self._limit), verify=self.verify)
        except (Mismatch, LimitExceeded):
            return None  # The default can't be stored, as a lock can't, so each read makes one.

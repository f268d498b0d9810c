"""A type's values to stored bytes and back, and whether stored data means the same as a value."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .._errors import LimitExceeded
from . import tags
from .compiler import Hooked, alike
from .containers import Entries, FixedTuple, Items
from .form import Form, Reading, Walk, Wrapper, actual, all_parts, load, runs_user_code
from .records import Fields
from .refusals import Mismatch, brief, raised_by, too_deep
from .scalars import Binary, Verbatim
from .tags import CONTENT, TAG, from_json, parse, tag_of, to_json
from .twins import Twin, Twinning, twinning
from .unions import Union
from .untyped import Described

# A run keeps its latest twin whether or not it will be used.
_LARGEST_TWIN = 64 * 1024
_UNCHECKED = tags.UNCHECKED.encode()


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
            if to_json(again) != text and not (_hooks_in(form) and alike(value, copy)):
                raise _change(data, again)
    except (Mismatch, LimitExceeded):
        raise
    except RecursionError:
        raise too_deep() from None
    except Exception as error:
        raise raised_by("reading the value", error) from error
    return data


def _hooks_in(form: Form) -> list[Hooked]:
    return [part for part in all_parts(form) if isinstance(part, Hooked)]


def _change(before: Any, after: Any) -> Mismatch:
    if tag_of(before) == tags.SECRET:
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

    def __init__(
        self, form: Form, limit: int, subject: str = "the value", *, is_ours: bool = False
    ) -> None:
        self.form, self._limit, self._subject, self._is_ours = form, limit, subject, is_ours
        self.verify = runs_user_code(form)
        # A hook doesn't say when it leaves a field to its default.
        self.has_hooks = any(hooked.fields_from for hooked in _hooks_in(form))
        self.holds_bytes = any(isinstance(part, Binary) for part in all_parts(form))
        #: The class, if any, whose data is its own value, and so skips the form.
        self.verbatim = form.cls if isinstance(form, Verbatim) else None

    def encode(self, value: Any, twin: Twin | None = None) -> bytes:
        """Bytes that decode to an equal value of the same types.

        :raises SerializationError: with the path to the part that wouldn't.
        :raises LimitExceeded: if the value is too large, too deep or contains itself.
        """
        if twin is not None and twin.stands_for(self.form, value):
            return twin.data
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

    @cached_property
    def _twinning(self) -> Twinning | None:
        return twinning(self.form)

    def twin(self, value: Any, data: bytes) -> Twin | None:
        """A twin of a value that has just been decoded from bytes which this shape encoded."""
        if self._twinning is None or len(data) > _LARGEST_TWIN or _UNCHECKED in data:
            return None
        copy, same = self._twinning
        return Twin(self.form, same, data, copy(value))

    def _load(self, data: Any, context: Reading) -> Any:
        try:
            return load(self.form, data, context)
        except Mismatch as mismatch:
            raise mismatch.explain(f"{self._subject} doesn't fit {self.form.label}")  # noqa: B904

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
        if not (context.incomplete or self.has_hooks):
            return None
        try:
            whole = dump(self.form, value, Walk(2 * self._limit), verify=False)
            added = (_added(*each) for each in aligned(self.form, whole, data))
            if whole == data or not (context.incomplete or any(added)):
                return None
            return dump(self.form, value, Walk(2 * self._limit), verify=self.verify)
        except (Mismatch, LimitExceeded):
            return None  # The default can't be stored, as a lock can't, so each read makes one.


#: A class's form, the data of one of its objects, and the earlier data's fields in that place.
_Aligned = tuple[Fields, dict[str, Any], dict[str, Any]]


def same_value(form: Form, limit: int, old: Any, new: Any, old_data: Any = None) -> bool:
    """Whether two values of a form are equal, or would be stored alike.

    If ``old`` was read from ``old_data``, generated fields that the data omits don't count:
    they were added to the class later, so there is nothing to compare them with.
    """
    try:
        data = [form.dump(value, Walk(limit)) for value in (old, new)]
        if old_data is not None:
            data = [_without_generated(form, each, old_data) for each in data]
        return tags.same_json(*data) or alike(old, new)
    except Exception:
        # A parameter's default may be one that no caller could pass, and the user's __eq__ may
        # fail, as a dataclass's does if it holds an array.
        return False


def _without_generated(form: Form, data: Any, earlier: Any) -> Any:
    data = from_json(to_json(data))  # A dump may share its parts.
    for record, now, before in aligned(form, data, earlier):
        for name in _added(record, now, before):
            if record.fields[name].generated:
                del now[name if name in now else record.outside_keys[name]]
                if tags.has_mark(now):  # It has a bit for each key.
                    now[TAG] = tag_of(now)
    return data


def _added(record: Fields, now: dict[str, Any], before: dict[str, Any]) -> list[str]:
    return [name for name in _by_field(record, now) if name in record.fields and name not in before]


def _by_field(record: Fields, data: dict[str, Any]) -> dict[str, Any]:
    names = {key: name for name, key in record.outside_keys.items() if key not in record.fields}
    return record.current({names.get(key, key): item for key, item in data.items()})


def _content(data: Any) -> Any:
    return _content(data[CONTENT]) if tags.is_named(data) and CONTENT in data else data


def aligned(form: Form, data: Any, earlier: Any) -> Iterator[_Aligned]:
    """Each object with fields in a dump that has a counterpart in earlier data of the same form."""
    form = actual(form)
    if type(data) not in (list, dict) or tag_of(data) == tags.UNCHECKED:
        return
    if (inner := _inner(form, data)) is not None:
        is_outermost = isinstance(form, Described)
        yield from aligned(inner, data[CONTENT] if is_outermost else data, earlier)
        return
    data, earlier = _content(data), _content(earlier)
    if tag_of(earlier) != tags.PAIRS:
        data = tags.as_object(data)
    if type(data) is not type(earlier):
        return
    parts: list[tuple[Form, Any, Any]] = []
    if isinstance(form, Fields) and type(data) is dict:
        now, before = _by_field(form, data), _by_field(form, earlier)
        yield form, data, before
        shared = (name for name in form.fields if name in now and name in before)
        parts = [(form.fields[name].form, now[name], before[name]) for name in shared]
    elif isinstance(form, Entries) and tag_of(data) == tag_of(earlier) == tags.PAIRS:
        pairs = FixedTuple([form.key, form.item])
        parts = [(Items(list, pairs), data[CONTENT], earlier.get(CONTENT))]
    elif isinstance(form, Entries | Described) and type(data) is dict:
        item = form.item if isinstance(form, Entries) else form
        parts = [(item, data[key], earlier[key]) for key in data if key in earlier]
    elif isinstance(form, FixedTuple) and type(data) is list:
        parts = list(zip(form.parts, data, earlier, strict=False))
    elif isinstance(form, Items | Described) and type(data) is list:
        item = form.item if isinstance(form, Items) else form
        parts = [(item, *pair) for pair in zip(data, earlier, strict=False)]
    for part in parts:
        yield from aligned(*part)


def _inner(form: Form, data: Any) -> Form | None:
    """The form to which another has left this data."""
    if isinstance(form, Wrapper):
        return form.inner
    if isinstance(form, Hooked):
        return form.fields_from
    if isinstance(form, Described):
        return form.form_named(data)
    if isinstance(form, Fields) and form.is_root:
        return form.forms["root"]
    if not isinstance(form, Union):
        return None
    members = form.named(tag_of(data)) or [m for m in form.members if tags.kind_of(data) in m.kinds]
    # Only a hook leaves a choice.
    return next((m for m in members if len(members) == 1 or m.resembles(data)), None)

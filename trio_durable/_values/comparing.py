"""Whether stored data means the same as a value now, and what it left to a default."""

from collections.abc import Iterator
from typing import Any

from .containers import Entries, FixedTuple, Items
from .data import (
    CONTENT,
    PAIRS,
    TAG,
    UNCHECKED,
    canonical,
    from_json,
    is_named,
    kind_of,
    mark_of,
    short_name,
    tag_of,
    to_json,
)
from .form import Form, Reading, Walk, Wrapper, actual, load
from .hooks import Hooked, alike
from .mismatch import Mismatch
from .records import Fields
from .unions import Union
from .untyped import Described

#: A class's form, the data of one of its objects, and the earlier data's fields in that place.
_Aligned = tuple[Fields, dict[str, Any], dict[str, Any]]


def same_json(a: Any, b: Any) -> bool:
    """Whether two pieces of data differ at most in the order of their keys."""
    return canonical(a) == canonical(b)


def same_value(form: Form, limit: int, old: Any, new: Any, old_data: Any = None) -> bool:
    """Whether two values of a form are equal, or would be stored alike.

    If ``old`` was read from ``old_data``, generated fields that the data omits don't count:
    they were added to the class later, so there is nothing to compare them with.
    """
    try:
        data = [form.dump(value, Walk(limit)) for value in (old, new)]
        if old_data is not None:
            data = [_without_generated(form, each, old_data) for each in data]
        return same_json(*data) or alike(old, new)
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
                if mark_of(now) is not None:  # It has a bit for each key.
                    now[TAG] = tag_of(now)
    return data


def adds_fields(form: Form, data: Any, earlier: Any) -> bool:
    """Whether a dump has a field that the data which its value was read from lacks."""
    return any(_added(*each) for each in aligned(form, data, earlier))


def check_unchanged(form: Form, limit: int, data: Any, earlier: Any, context: Reading) -> None:
    """Raise Mismatch if a constructor changed a field as its value was read from ``earlier``."""
    for record, now, before in aligned(form, data, earlier):
        for name in record.fields if record.runs_user_code else ():
            if name in now and name in before and now[name] != before[name]:
                field = record.fields[name].form
                try:
                    values = load(field, before[name], context), field.load(now[name])
                except Mismatch:
                    continue  # Hooks wrote it, in a way of their own.
                if not same_value(field, limit, *values, before[name]):
                    raise Mismatch(
                        f"{record.label}'s constructor now changes the stored field {name!r}; "
                        "move that work to a factory function"
                    )


def _added(record: Fields, now: dict[str, Any], before: dict[str, Any]) -> list[str]:
    return [name for name in _by_field(record, now) if name in record.fields and name not in before]


def _by_field(record: Fields, data: dict[str, Any]) -> dict[str, Any]:
    names = {key: name for name, key in record.outside_keys.items() if key not in record.fields}
    return record.current({names.get(key, key): item for key, item in data.items()})


def _content(data: Any) -> Any:
    while is_named(data) and CONTENT in data:
        data = data[CONTENT]
    return data


def aligned(form: Form, data: Any, earlier: Any) -> Iterator[_Aligned]:
    """Each object with fields in a dump that has a counterpart in earlier data of the same form."""
    form = actual(form)
    if type(data) not in (list, dict) or tag_of(data) == UNCHECKED:
        return
    if (inner := _inner(form, data)) is not None:
        is_outermost = isinstance(form, Described)
        yield from aligned(inner, data[CONTENT] if is_outermost else data, earlier)
        return
    data, earlier = _content(data), _content(earlier)
    if type(data) is not type(earlier):
        return
    parts: list[tuple[Form, Any, Any]] = []
    if isinstance(form, Fields) and type(data) is dict:
        now, before = _by_field(form, data), _by_field(form, earlier)
        yield form, data, before
        shared = (name for name in form.fields if name in now and name in before)
        parts = [(form.fields[name].form, now[name], before[name]) for name in shared]
    elif isinstance(form, Entries) and tag_of(data) == tag_of(earlier) == PAIRS:
        pairs = FixedTuple([form.key, form.item])
        parts = [(Items(list, pairs), data[CONTENT], earlier.get(CONTENT))]
    elif isinstance(form, Entries | Described) and type(data) is dict:
        item = form.item if isinstance(form, Entries) else form
        parts = [(item, data[key], earlier[key]) for key in data if key in earlier]
    elif isinstance(form, FixedTuple) and type(data) is list:
        parts = list(zip(form.parts(), data, earlier, strict=False))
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
    if isinstance(form, Fields) and form.validates and form.cls.__pydantic_root_model__:
        return form.fields["root"].form
    if not isinstance(form, Union):
        return None
    name = short_name(tag_of(data) or "")
    members = [member for member in form.members if short_name(member.label) == name]
    members = members or [member for member in form.members if kind_of(data) in member.kinds]
    # Only a hook leaves a choice.
    return next((m for m in members if len(members) == 1 or m.resembles(data)), None)

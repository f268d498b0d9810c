"""What an input's JSON stood for when it was stored, so that other code can't read it otherwise.

``"aGk="`` fits both ``bytes`` and ``str``, and ``2`` still fits an enum after a member is put in
front. So an input has an *outline* of its types. For each parameter or field that is more than
plain JSON, it lists the *readings*, such as "str date": a kind of JSON, and what that is read as.
For each enum it has the data of those members whose names don't imply it.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Raw

from .comparing import aligned
from .containers import Entries, FixedTuple, Items
from .data import TAG, canonical, is_named, kind_of, untagged
from .form import Form, Wrapper, actual, all_parts
from .hooks import Hooked
from .mismatch import Mismatch
from .records import Fields, TypedKeys
from .renames import Renames, renames_of
from .scalars import STR, EnumChoice, Flags, Text
from .untyped import Plain

# Past this size, the classes that an input can't hold are left out of its outline.
_SMALL = 512
_KEYS = re.compile(rb'"(\w+)":')
# An outline's other keys are the labels of classes.
_DIGEST, _PARAMETERS, _ENUMS = "#", "#parameters", "#enums"
_HOOKED = "any hook"


class Outline:
    """The outline of one function's parameters."""

    def __init__(self, parameters: Mapping[str, Form]) -> None:
        parts = set().union(*map(all_parts, parameters.values()))
        records = _by_label(part for part in parts if isinstance(part, Fields))
        enums = _by_label(part for part in parts if isinstance(part, EnumChoice | Flags))
        self._required = {
            label: {name for name, field in record.fields.items() if field.required}
            for label, record in records.items()
        }
        entries = {
            _PARAMETERS: _places(parameters),
            _ENUMS: {label: members for label, e in enums.items() if (members := e.members())},
        }
        self._entries: dict[str, Any] = {key: entry for key, entry in entries.items() if entry}
        for label, record in records.items():
            self._entries[label] = _places({n: field.form for n, field in record.fields.items()})
        if self._entries:
            digest = hashlib.blake2b(canonical(self._entries), digest_size=6)
            self._entries[_DIGEST] = digest.hexdigest()
        self._text = canonical(self._entries)

    def stored_with(self, arguments: bytes) -> Any:
        """What to store beside the JSON of some arguments."""
        if len(self._text) <= _SMALL:
            return Raw(self._text)
        keys = {key.decode() for key in _KEYS.findall(arguments)}
        entries = sorted(self._entries.items())
        return {key: entry for key, entry in entries if self._required.get(key, keys) <= keys}

    def is_same(self, stored: dict[str, Any]) -> bool:
        return stored.get(_DIGEST) == self._entries.get(_DIGEST)


def _by_label(forms: Iterable[Any]) -> dict[str, Any]:
    """Without those that share a label with another class, since neither could be told."""
    groups: dict[str, list[Any]] = {}
    for form in forms:
        groups.setdefault(form.label, []).append(form)
    return {
        label: group[0]
        for label, group in groups.items()
        if len({getattr(form, "declared_by", form.classes) for form in group}) == 1
    }


def _places(forms: Mapping[str, Form]) -> dict[str, list[str]]:
    readings = {name: sorted(_readings(form)) for name, form in forms.items()}
    return {name: each for name, each in readings.items() if not all(map(_is_plain, each))}


def members_in(stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each enum, the data that its members had."""
    members: dict[str, dict[str, Any]] = stored.get(_ENUMS, {})
    return members


def check_readings(
    stored: dict[str, Any], name: str, renames: Renames, form: Form, data: Any, earlier: Any
) -> None:
    """Raise Mismatch if a parameter has read its argument as another type than the outline says.

    ``earlier`` is the stored argument, and ``data`` is the dump of what it was read as.
    """
    _check(_entry(stored.get(_PARAMETERS, {}), name, renames), form, earlier, "it")
    for record, _, before in aligned(form, data, earlier):
        if (places := stored.get(record.label)) is None:
            continue
        for key in before.keys() & record.fields.keys():
            then = _entry(places, key, renames_of(record.declared_by))
            _check(then, record.fields[key].form, before[key], f"{record.label}.{key}")


def _entry(places: dict[str, list[str]], name: str, renames: Renames) -> list[str]:
    names = [name, *(old for old, new in renames.items() if new == name)]
    return next((places[each] for each in names if each in places), [])


def _check(then: list[str], form: Form, data: Any, subject: str) -> None:
    if _HOOKED in (now := _readings(form)) or _HOOKED in then:
        return  # Only the hooks know what their data stands for.
    for kind in {kind.__name__ for kind in _kinds_in(data, "dict object" in then)}:
        plain = f"{kind} {kind}"
        old, new = (
            {r for r in side if r.startswith(f"{kind} ")} or {plain} for side in (then, now)
        )
        # A union may gain members, but plain JSON goes to a plain member before any other.
        if not old <= new or plain in new - old:
            was = " or ".join(sorted(each.partition(" ")[2] for each in old))
            raise Mismatch(
                f"{subject} was stored as {was}, and would now be read as {form.label}; restore "
                "its type, or make the change in a new version"
            )


def _kinds_in(data: Any, has_objects: bool) -> Iterator[type]:
    """The kinds of JSON in data, but not inside objects whose fields have places of their own."""
    data = untagged(data) if is_named(data) else data
    yield kind_of(data)
    if type(data) is list or (type(data) is dict and not has_objects and TAG not in data):
        for item in data.values() if type(data) is dict else data:
            yield from _kinds_in(item, has_objects)


def _is_plain(reading: str) -> bool:
    kind, _, read_as = reading.partition(" ")
    return kind == read_as


def _readings(root: Form) -> set[str]:
    """How a form reads each kind of JSON, down to the fields of its classes."""
    found, pending, seen = set(), [root], set()
    while pending:
        if (form := actual(pending.pop())) in seen:
            continue
        seen.add(form)
        if isinstance(form, Fields):
            found.add("dict dict" if isinstance(form, TypedKeys) else "dict object")
        elif isinstance(form, Text) or form is STR:
            found.add(f"str {form.label}")
        elif isinstance(form, EnumChoice):
            for kind in (kind.__name__ for kind in form.kinds):
                is_equal = any(issubclass(form.classes[0], each) for each in form.kinds)
                found.add(f"{kind} {kind if is_equal else 'enum'}")
        elif isinstance(form, Items | FixedTuple):
            found.add(f"list {form.classes[0].__name__}")
            pending += form.parts()
        elif isinstance(form, Entries):
            keys = sorted(each.partition(" ")[2] for each in _readings(form.key))
            keys = keys or sorted(kind.__name__ for kind in actual(form.key).kinds)
            is_plain = keys == ["str"] or isinstance(form.key, Plain)
            found.add("dict dict" if is_plain else f"dict dict with {' or '.join(keys)} keys")
            pending.append(form.item)
        elif isinstance(form, Hooked):
            found.add(_HOOKED)
        else:
            pending += [form.inner] if isinstance(form, Wrapper) else form.parts()
    return found

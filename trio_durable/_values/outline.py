"""What an input's JSON stood for when it was stored, so that other code can't read it otherwise.

``"aGk="`` fits both ``bytes`` and ``str``. So an input has an *outline* of its types. For each
parameter or field that is more than plain JSON, it lists the *readings*, such as "str date": a kind
of JSON, and what that is read as.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from msgspec import Raw

from . import tags
from .compiler import Hooked
from .containers import Entries, FixedTuple, Items
from .form import Form, Reading, Wrapper, actual, all_parts, load
from .records import Fields, TypedKeys
from .refusals import Mismatch
from .renames import Renames, renames_of
from .scalars import STR, Choice, Text
from .shape import aligned, same_value
from .tags import TAG, bare
from .untyped import Plain

# Past this size, the classes that an input can't hold are left out of its outline.
_SMALL = 512
_KEYS = re.compile(rb'"([^"\\]+)":')
# An outline's other keys are the names of classes.
_DIGEST, _PARAMETERS = "#", "#parameters"
_HOOKED = "any hook"


class Outline:
    """The outline of one function's parameters."""

    def __init__(self, parameters: Mapping[str, Form]) -> None:
        parts = set().union(*map(all_parts, parameters.values()))
        self._records = _by_name(part for part in parts if isinstance(part, Fields))
        places = _places(parameters)
        self._entries: dict[str, Any] = {_PARAMETERS: places} if places else {}
        for name, record in self._records.items():
            self._entries[name] = _places({key: field.form for key, field in record.fields.items()})
        if self._entries:
            digest = hashlib.blake2b(tags.canonical(self._entries), digest_size=6)
            self._entries[_DIGEST] = digest.hexdigest()
        self._text = tags.canonical(self._entries)

    def is_same(self, stored: dict[str, Any]) -> bool:
        return stored.get(_DIGEST) == self._entries.get(_DIGEST)

    def stored_with(self, arguments: bytes) -> Any:
        """What to store beside the JSON of some arguments."""
        if len(self._text) <= _SMALL:
            return Raw(self._text)
        keys = {key.decode() for key in _KEYS.findall(arguments)}
        absent = {name for name, record in self._records.items() if not record.required <= keys}
        return {key: entry for key, entry in sorted(self._entries.items()) if key not in absent}

    def check(
        self, stored: dict[str, Any], name: str, renames: Renames, form: Form, data: Any, sent: Any
    ) -> None:
        """Raise Mismatch if a parameter has read its argument as another type than ``stored`` says.

        ``sent`` is the stored argument, and ``data`` is the dump of what it was read as.
        """
        _check(stored.get(_PARAMETERS, {}), name, renames, form, sent, "it")
        outlined = {record.declared_by for record in self._records.values()}
        for record, _, before in aligned(form, data, sent):
            if record.declared_by in outlined:
                places = _earlier(stored, record, self._records)
                for key in before.keys() & record.fields.keys():
                    field, names = record.fields[key].form, renames_of(record.declared_by)
                    _check(places, key, names, field, before[key], f"{record.label}.{key}")


def check_constructors(form: Form, limit: int, data: Any, sent: Any, context: Reading) -> None:
    """Raise Mismatch if a constructor changed a field as ``sent`` was read, to give ``data``."""
    for record, now, before in aligned(form, data, sent):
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


def _full_name(form: Any) -> str:
    return f"{form.declared_by.__module__}.{form.label}"


def _by_name(forms: Iterable[Form]) -> dict[str, Any]:
    """Each form by its label or, if classes of two modules share that, by its full name."""
    named = {_full_name(form): form for form in forms}
    labels = [form.label for form in named.values()]
    return {name if labels.count(f.label) > 1 else f.label: f for name, f in named.items()}


def _earlier(stored: dict[str, Any], form: Form, today: dict[str, Any]) -> dict[str, Any]:
    """A class's stored entry. If it has none it was renamed, and answers for all that went."""
    gone = [entry for name, entry in stored.items() if name not in today and name[0] != "#"]
    merged = {key: item for entry in gone for key, item in entry.items()}
    return stored.get(_full_name(form), stored.get(form.label, merged))  # type: ignore[no-any-return]


def _places(forms: Mapping[str, Form]) -> dict[str, list[str]]:
    readings = {name: sorted(_readings(form)) for name, form in forms.items()}
    return {name: each for name, each in readings.items() if not all(map(_is_plain, each))}


def _is_plain(reading: str) -> bool:
    kind, _, read_as = reading.partition(" ")
    return kind == read_as


def _check(
    places: dict[str, list[str]], name: str, renames: Renames, form: Form, data: Any, subject: str
) -> None:
    names = [name, *(old for old, new in renames.items() if new == name)]
    then = next((places[each] for each in names if each in places), [])
    if _HOOKED in (now := _readings(form)) or _HOOKED in then:
        return  # Only the hooks know what their data stands for.
    for kind in {kind.__name__ for kind in _kinds_in(tags.by_value(data), "dict object" in then)}:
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
    yield tags.kind_of(data := bare(data))
    if type(data) is list or (type(data) is dict and not has_objects and TAG not in data):
        for item in data.values() if type(data) is dict else data:
            yield from _kinds_in(item, has_objects)


def _readings(form: Form, within: tuple[Form, ...] = ()) -> set[str]:
    """How a form reads each kind of JSON, down to the fields of its classes."""
    if (form := actual(form)) in within:
        return set()
    if isinstance(form, Fields) and not form.is_root:
        return {"dict dict" if isinstance(form, TypedKeys) else "dict object"}
    if isinstance(form, Text) or form is STR:
        return {f"str {form.label}"}
    if isinstance(form, Choice):
        return {_choice_reading(value, data) for value, data in form.pairs}
    if isinstance(form, Hooked):
        return {_HOOKED}
    parts = [form.inner] if isinstance(form, Wrapper) else form.parts
    inside = [_readings(part, (*within, form)) for part in parts]
    if isinstance(form, Entries):
        keys = sorted(each.partition(" ")[2] for each in inside[0])
        keys = keys or sorted(kind.__name__ for kind in actual(form.key).kinds)
        is_plain = keys == ["str"] or isinstance(form.key, Plain)
        return {"dict dict" if is_plain else f"dict dict with {' or '.join(keys)} keys", *inside[1]}
    found = set().union(*inside)
    if isinstance(form, Fields):  # A RootModel has the data of its field, but doesn't equal it.
        found |= {f"{k.__name__} JSON" for k in actual(form.declared_form("root")).kinds}
        return {f"{each} in a RootModel" for each in found}
    if isinstance(form, FixedTuple) and len({each for each in found if each[:4] == "str "}) > 1:
        return {*found, f"list {form.label}"}  # Its texts could change places.
    if isinstance(form, Items | FixedTuple):
        found.add(f"list {form.classes[0].__name__}")
    return found


def _choice_reading(value: Any, data: Any) -> str:
    kind = type(data).__name__
    if isinstance(value, type(data)):
        return f"{kind} {kind}"
    return f"{kind} {'enum' if isinstance(value, Enum) else type(value).__name__}"

"""What a wait accepts from outside, stored so that a sender who lacks its code can be checked.

The description is a JSON list of *parts*, the whole type first. A part is a kind, a label and what
that kind needs. Parts name each other by index, so that a recursive type is finite.

The check must never refuse what the type would load. So whatever it can't be sure of passes: hooks,
validators, and the parts that were too large to describe. The wait itself has the last word.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from . import tags
from .containers import Entries, FixedTuple, Items
from .form import Form, actual, once
from .records import Fields, Record
from .refusals import Mismatch, brief, describe, refused_by_pydantic
from .renames import renames_of
from .scalars import SCALARS_BY_LABEL, Choice, Flags, Text
from .shape import Shape
from .tags import TAG, bare, parse, tag_of, to_json
from .unions import Union, ambiguous
from .untyped import PLAIN

_Part = list[Any]

# A description is stored with every wait. Parts beyond this size are described as anything.
_MAX_BYTES = 4096
# A value with more items than this isn't checked, since that happens inside a commit.
_MAX_ITEMS = 10_000
_EXAMPLE_DEPTH = 4

_BLANKS = {"bool": False, "int": 0, "float": 0.0, "str": ""}

_described: WeakKeyDictionary[Form, bytes] = WeakKeyDictionary()


def expectation_of(shape: Shape) -> bytes:
    """The description of a shape's type, for `Expectation`. It is cheap to ask again."""
    if (known := _described.get(shape.form)) is None:
        known = _described[shape.form] = to_json(_describe(actual(shape.form)))
    return known


def _describe(root: Form) -> list[_Part]:
    forms, parts, room = [root], list[_Part](), _MAX_BYTES

    def index(form: Form) -> int:
        if actual(form) not in forms:
            forms.append(actual(form))
        return forms.index(actual(form))

    for form in forms:  # It grows as parts name others, outermost first.
        known, part = len(forms), _part(form, index)
        if part[0] == "model" and len(to_json(part)) > room:
            del part[4:]
        if (size := len(to_json(part))) > room:
            part, size = ["any", "" if parts else part[1]], 0
            del forms[known:]
        room -= size
        parts.append(part)
    return parts


def _part(form: Any, index: Callable[[Form], int]) -> _Part:
    """A last element "open" says that it takes more than is listed, such as earlier names."""
    label = form.label[:100]
    if SCALARS_BY_LABEL.get(label) is form or isinstance(form, Flags):
        return ["scalar", "int" if isinstance(form, Flags) else label]
    if isinstance(form, Choice):
        is_open = bool(renames_of(form.classes[0]))
        return ["choice", label, [data for _, data in form.pairs], *["open"] * is_open]
    if isinstance(form, Items):
        return ["list", label, index(form.item)]
    if isinstance(form, FixedTuple):
        return ["row", label, [*map(index, form.parts)]]
    if isinstance(form, Entries):
        return ["mapping", label, index(form.key), index(form.item)]
    if isinstance(form, Union):
        return ["union", label, [*map(index, form.flattened({form}))]]
    if not isinstance(form, Fields):
        return ["any", label]
    if form.validates:
        return form.describe(index)  # type: ignore[attr-defined, no-any-return]
    renames = renames_of(form.declared_by)
    fields = {name: index(field.form) for name, field in form.fields.items()}
    optional = [name for name, field in form.fields.items() if renames or not field.required]
    is_class, is_tuple = isinstance(form, Record), issubclass(form.cls, tuple)
    is_open = bool(renames or form.extra)
    return ["record", label, fields, optional, is_class, is_tuple, *["open"] * is_open]


def _is_class(part: _Part) -> bool:
    """Whether it is a class and not a TypedDict, so that a union won't choose it by luck."""
    return bool(part[0] == "record" and part[4])


def _leaf(part: _Part) -> Form | None:
    """A form that takes the same data as a part which holds no others."""
    match part:
        case ["scalar", label]:
            return SCALARS_BY_LABEL[label]
        case ["choice", label, options]:
            return Choice(label, [(object(), option) for option in options])
    return None


def bytes_in(shape: Shape) -> bytes:
    """All that `changed_bytes` needs of a description, for a call that stores no more than that."""
    if not shape.holds_bytes:
        return b""
    places = _text_places(expectation_of(shape))
    return to_json({place: label for place, label in places.items() if label == "bytes"})


def changed_bytes(then: bytes, shape: Shape) -> str | None:
    """Why a shape would misread the values of an earlier description, if it would.

    Bytes are stored as base64, which is also text. So neither would refuse the other's data.
    """
    old = parse(then) if then.startswith(b"{") else _text_places(then)
    for place, label in _text_places(expectation_of(shape)).items():
        if old.get(place, label) != label:
            return f"{place} was declared as {old[place]}, and would now be read as {label}"
    return None


@functools.lru_cache(maxsize=256)
def _text_places(description: bytes) -> dict[str, str]:
    """Whether text is "str" or "bytes", in the whole value, each class's fields and their items."""
    parts, found = parse(description), dict[str, str]()
    pending: list[tuple[str, int, tuple[int, ...]]] = [("$", 0, ())]
    for part in parts:
        if part[0] in ("record", "model"):
            pending += [(f"{part[1]}.{name}", index, ()) for name, index in part[2].items()]
    for place, index, within in pending:
        match () if index in within else parts[index]:
            case ["scalar", "str"] | ["any", "Any"]:
                found[place] = "str"  # In a union it is asked first.
            case ["scalar", "bytes" | "bytearray"]:
                found.setdefault(place, "bytes")
            case ["union", _, members]:
                pending += [(place, each, (*within, index)) for each in members]
            case ["list" | "mapping", _, *inner] | ["row", _, inner]:
                pending += [(f"{place}[{n}]", at, (*within, index)) for n, at in enumerate(inner)]
    return found


class Expectation:
    """What a wait expects, from the description that was stored with it."""

    def __init__(self, description: bytes) -> None:
        self._parts: list[_Part] = parse(description)
        whole = self._parts[0]
        self._alternatives = [self._parts[i] for i in (whole[2] if whole[0] == "union" else [0])]
        #: The type, as messages show it.
        self.label: str = whole[1] if len(whole) > 1 else "Any"

    def choices(self) -> list[Any] | None:
        """Every value that fits, if they can be listed."""
        found: list[Any] = []
        for part in self._alternatives:
            match part:
                case ["choice", _, options, *_]:
                    found += options
                case ["scalar", "bool" | "None" as label]:
                    found += [True, False] if label == "bool" else [None]
                case _:
                    return None
        return found

    def is_text(self) -> bool:
        """Whether any value can be given as a string, so that a person need type no quotes."""
        return all(
            p[0] == "scalar" and SCALARS_BY_LABEL[p[1]].kinds == {str} for p in self._alternatives
        )

    def example(self, index: int = 0, within: tuple[int, ...] = ()) -> Any:
        """Data of the right shape, for a person to fill in."""
        if index in within or len(within) > _EXAMPLE_DEPTH:
            return None
        parts, within = self._parts, (*within, index)
        match parts[index]:
            case ["scalar", label]:
                form = SCALARS_BY_LABEL[label]
                return form.example if isinstance(form, Text) else _BLANKS.get(label)
            case ["choice", _, options, *_]:
                return options[0]
            case ["list", _, item]:
                return [each for each in [self.example(item, within)] if each is not None]
            case ["row", _, items]:
                return [self.example(item, within) for item in items]
            case ["mapping", *_]:
                return {}
            case ["record" | "model", _, fields, *_]:
                return {name: self.example(field, within) for name, field in fields.items()}
            case ["union", _, members]:
                first = next((each for each in members if parts[each][1] != "None"), members[0])
                data = self.example(first, within)
                classes = [each for each in members if _is_class(parts[each])]
                is_ambiguous = data is not None and first in classes and len(classes) > 1
                return {TAG: tags.short_name(parts[first][1]), **data} if is_ambiguous else data
        return None

    def check(self, stored: bytes, subject: str) -> None:
        """:raises SerializationError: if the wait is sure to refuse this encoded value."""
        try:
            with contextlib.suppress(RecursionError):
                if stored.count(b",") <= _MAX_ITEMS:
                    self._check(self._parts[0], parse(stored))
        except Mismatch as mismatch:
            raise mismatch.explain(f"the value doesn't fit {subject}")  # noqa: B904

    def _check(self, part: _Part, given: Any) -> None:
        tag, data = tag_of(given), bare(given)
        if tag in (tags.PAIRS, tags.SECRET) or tags.is_named(data) or part[0] == "any":
            return
        if (member := tags.member_of(data)) and part[0] != "union":
            # The wait reads a member by its name, which the description lacks.
            return None if part[0] == "choice" else self._check(part, member[0])
        if _is_class(part) and tag and tags.short_name(tag) != tags.short_name(part[1]):
            raise Mismatch(f"expected {part[1]}, got a value of class {brief(tag)}")
        match part, data:
            case ["scalar" | "choice", *_], _:
                (_leaf(part) or PLAIN).load(data)
            case ["union", *_], _:
                self._check_union(part, given)
            case ["list", _, item], list():
                self._check_each((at, item, each) for at, each in enumerate(data))
            case ["row", label, items], list():
                if len(data) != len(items):
                    raise Mismatch(f"expected {label}, got {len(data)} items")
                self._check_each(zip(range(len(data)), items, data, strict=True))
            case ["mapping", _, key, item], dict() if TAG not in data:
                Entries(dict, _leaf(self._parts[key]) or PLAIN, PLAIN).load(dict.fromkeys(data))
                self._check_each((name, item, each) for name, each in data.items())
            case ["record", _, _, _, _, True, *_], list():
                pass  # A NamedTuple's fields may come in order.
            case ["record", label, fields, optional, _, _, *is_open], dict():
                self._check_each((key, fields[key], data[key]) for key in data if key in fields)
                if tag is None:  # A deploy may have changed the keys of an instance's class.
                    required = [name for name in fields if name not in optional]
                    _check_keys(label, data, required, data if is_open else fields)
            case ["model", _, _, required, *_], _ if required is None or tag is not None:
                pass
            case ["model", label, _, required, *checks], dict():
                _check_keys(label, data, required, data)
                if checks and not tags.has_tags(data):
                    _check_as_pydantic(label, checks[0], data)
            case _:
                raise Mismatch(f"expected {part[1]}, got {describe(data)}")

    def _check_each(self, items: Iterable[tuple[int | str, int, Any]]) -> None:
        for place, index, data in items:
            try:
                self._check(self._parts[index], data)
            except Mismatch as mismatch:
                mismatch.at(place)
                raise

    @once
    def _check_union(self, union: _Part, data: Any) -> None:
        fitting, failures = [], []
        for member in (self._parts[index] for index in union[2]):
            try:
                self._check(member, data)
                fitting.append(member)
            except Mismatch as mismatch:
                failures.append(mismatch)
        if not fitting:
            deepest = max(failures, key=lambda failure: len(failure.steps))
            is_named = tags.is_named(data)
            got = f"a value of class {brief(tag_of(data))}" if is_named else describe(data)
            raise deepest if deepest.steps else Mismatch(f"expected {union[1]}, got {got}")
        is_plain = type(data) is dict and TAG not in data
        if is_plain and all(_is_class(member) and member[-1] != "open" for member in fitting):
            # A union can still tell its classes apart if their fields' types differ.
            types = {tuple(member[2][key] for key in data) for member in fitting}
            if len(names := {tags.short_name(member[1]) for member in fitting}) > 1 == len(types):
                raise ambiguous(sorted(names))


def _check_keys(label: str, data: dict[str, Any], required: list[str], known: Any) -> None:
    # A missing field comes last, since a person who misspells one gets both faults.
    if unknown := [key for key in data if key not in known]:
        raise Mismatch(f"{label} has no field {brief(unknown[0])}")
    if missing := [name for name in required if name not in data]:
        raise Mismatch(f"this field of {label} is missing").at(missing[0])


def _check_as_pydantic(label: str, core_schema: Any, data: Any) -> None:
    try:
        import pydantic_core

        validator = pydantic_core.SchemaValidator(core_schema)
    except Exception:
        return  # There is no pydantic here, or one that doesn't know this schema.
    try:
        validator.validate_json(to_json(data), by_name=True, by_alias=True)
    except pydantic_core.ValidationError as error:
        raise refused_by_pydantic(label, error) from None

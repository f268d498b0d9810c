"""The stored description of a type: a JSON list of parts, the whole type first.

Parts name each other by index, so that a recursive type is finite.
"""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from .containers import DefaultEntries, Entries, FixedTuple, Items, Members
from .data import TAG, is_named, parse, short_name, tag_of, to_json, unnamed
from .form import JSON_KINDS, Form, Recursion, actual, once
from .mismatch import Mismatch, brief
from .records import Field, Record, TypedKeys
from .scalars import SCALARS, Choice, Flags, Text
from .shape import Shape
from .unions import Union, ambiguous

SCALAR_FORMS = {form.label: form for form in SCALARS.values()}


class _Part(msgspec.Struct, array_like=True, frozen=True):
    label: str


class AnyPart(_Part, tag="any", frozen=True):
    """A type that only its own code can check."""


class ScalarPart(_Part, tag="scalar", frozen=True):
    """One of the built-in types that hold no others, by its label."""


class ChoicePart(_Part, tag="choice", frozen=True):
    """An enum or a Literal."""

    options: list[Any]


class ListPart(_Part, tag="list", frozen=True):
    """Any number of items of one type."""

    item: int


class RowPart(_Part, tag="row", frozen=True):
    """A tuple with a type for each position."""

    items: list[int]


class MappingPart(_Part, tag="mapping", frozen=True):
    """A dict of any kind."""

    key: int
    item: int


class RecordPart(_Part, tag="record", frozen=True):
    """A class with fields, or a TypedDict."""

    fields: dict[str, int]
    optional: list[str]
    # Not a TypedDict, so a union won't choose between it and another by luck.
    is_class: bool
    # A NamedTuple, whose fields may also come as a list.
    is_tuple: bool


class ModelPart(_Part, tag="model", frozen=True):
    """A pydantic model. It converts values, so its fields' parts serve only for a skeleton."""

    fields: dict[str, int]
    # The keys that an object is sure to need. None if validators could take anything at all.
    required: list[str] | None


class UnionPart(_Part, tag="union", frozen=True):
    """Any of several parts, none of which is a union."""

    members: list[int]


Part = (
    AnyPart
    | ScalarPart
    | ChoicePart
    | ListPart
    | RowPart
    | MappingPart
    | RecordPart
    | ModelPart
    | UnionPart
)
decode_parts = msgspec.json.Decoder(list[Part]).decode


def is_class(part: Part) -> bool:
    """Whether a part is a record with a class of its own."""
    return isinstance(part, RecordPart) and part.is_class


# A description is stored with every wait. Parts beyond this size are described as anything.
_MAX_BYTES = 4096

_described: WeakKeyDictionary[Form, bytes] = WeakKeyDictionary()


def expectation_of(shape: Shape) -> bytes:
    """The description of a shape's type, for `Expectation`. It is cheap to ask again."""
    if (known := _described.get(shape.form)) is None:
        known = _described[shape.form] = _describe(actual(shape.form))
    return known


def _describe(root: Form) -> bytes:
    forms, indexes = [root], {root: 0}

    def index(form: Form) -> int:
        if (form := actual(form)) not in indexes:
            indexes[form] = len(forms)
            forms.append(form)
        return indexes[form]

    parts: list[Part] = []
    room = _MAX_BYTES
    for form in forms:  # It grows as parts name others, outermost first.
        known = len(forms)
        part = _part(form, index)
        if (size := len(to_json(part))) > room:
            part, size = AnyPart("" if parts else form.label[:100]), 0
            while len(forms) > known:
                del indexes[forms.pop()]
        room -= size
        parts.append(part)
    return to_json(parts)


def _part(form: Any, index: Callable[[Form], int]) -> Part:
    """A form is known by its exact class, since a subclass may accept more."""
    label, cls = form.label[:100], type(form)
    if SCALAR_FORMS.get(label) is form:
        return ScalarPart(label)
    if cls is Flags:
        return ScalarPart("int")
    if isinstance(form, Choice):
        return ChoicePart(label, list(form.options))
    if cls in (Items, Members):
        return ListPart(label, index(form.item))
    if cls is FixedTuple:
        return RowPart(label, [index(item) for item in form.parts()])
    if cls in (Entries, DefaultEntries):
        return MappingPart(label, index(form.key), index(form.item))
    if cls in (TypedKeys, Record) and form.extra is None:
        return RecordPart(
            label,
            {name: index(field.form) for name, field in form.fields.items()},
            [name for name, field in form.fields.items() if not field.required],
            is_class=cls is Record,
            is_tuple=issubclass(form.cls, tuple),
        )
    if isinstance(form, Record) and form.validates and "root" not in form.fields:
        inner = {name: next(iter(field.form.parts())) for name, field in form.fields.items()}
        fields = {form.outside_keys[name]: index(each) for name, each in inner.items()}
        return ModelPart(label, fields, _surely_required(form.cls))
    if cls is Union:
        return UnionPart(label, [index(member) for member in form.flattened({form})])
    return AnyPart(label)


def _surely_required(model: Any) -> list[str] | None:
    decorators = model.__pydantic_decorators__
    if (
        any(each.info.mode != "after" for each in decorators.model_validators.values())
        or decorators.root_validators
        or model.__pydantic_custom_init__
        or any("__get_pydantic_core_schema__" in vars(base) for base in model.__mro__[:-2])
    ):
        return None
    return [
        name
        for name, field in model.model_fields.items()
        if field.is_required() and not (field.alias or field.validation_alias)
    ]


def checking_form(parts: list[Part]) -> Form:
    forms = [Recursion(part.label) for part in parts]
    for form, part in zip(forms, parts, strict=True):
        match part:
            case ScalarPart(label):
                form.target = SCALAR_FORMS[label]
                continue
            case ChoicePart(label, options):
                form.target = Choice(label, [(object(), option) for option in options])
            case ListPart(_, item):
                form.target = Items(list, forms[item])
            case RowPart(_, items):
                form.target = FixedTuple([forms[item] for item in items])
            case MappingPart(_, key, item):
                is_known = isinstance(parts[key], ScalarPart | ChoicePart)
                form.target = Entries(dict, forms[key] if is_known else _Unknown(), forms[item])
            case RecordPart(_, fields):
                form.target = _Fields(part, {name: forms[index] for name, index in fields.items()})
            case UnionPart(_, members):
                form.target = _AnyOf([forms[member] for member in members])
            case _:
                form.target = _Unknown(part.required if isinstance(part, ModelPart) else None)
        form.target.label = part.label
    return forms[0]


class _Unknown(Form):
    """Takes anything or, for a pydantic model, any object with the keys that it is sure to need."""

    label = "Any"
    kinds = JSON_KINDS

    def __init__(self, required: list[str] | None = None) -> None:
        self._required = required

    def resembles(self, data: Any) -> bool:
        return False

    def load(self, data: Any) -> Any:
        if self._required is not None and tag_of(data) is None:
            if type(data) is not dict:
                raise self.unexpected(data)
            if missing := [name for name in self._required if name not in data]:
                raise Mismatch(f"this field of {self.label} is missing").at_field(missing[0])
        return object()


class _Fields(Record):
    """Reports a missing field last, since a person who misspells one gets both faults."""

    def __init__(self, part: RecordPart, forms: dict[str, Form]) -> None:
        fields = [Field(name, f, name not in part.optional, name) for name, f in forms.items()]
        super().__init__(part.label, tuple if part.is_tuple else dict, fields, runs_user_code=False)
        self.is_class = part.is_class

    def load(self, data: Any) -> Any:
        return self.load_slowly(data)  # No code may be generated from stored names.

    def check_name(self, data: dict[str, Any]) -> None:
        if self.is_class:
            super().check_name(data)

    def check_keys(self, data: dict[Any, Any]) -> None:
        super().check_keys(dict.fromkeys(self.fields) | data)

    def build(self, values: dict[str, Any]) -> Any:
        super().check_keys(values)


class _AnyOf(Form):
    """Takes what any member does, unless a union is sure to find it ambiguous."""

    def __init__(self, members: Collection[Form]) -> None:
        self._members = members

    def resembles(self, data: Any) -> bool:
        return any(member.resembles(data) for member in self._members)

    @once
    def load(self, data: Any) -> Any:
        name = tag_of(data) if is_named(data) else None
        fitting, failures = [], []
        for member in map(actual, self._members):
            if name and _is_class(member) and short_name(member.label) != short_name(name):
                continue
            try:
                member.load(unnamed(data) if name else data)
                fitting.append(member)
            except Mismatch as mismatch:
                failures.append(mismatch)
        if not fitting:
            if deep := [failure for failure in failures if failure.steps]:
                raise max(deep, key=lambda failure: len(failure.steps))
            if name:
                raise Mismatch(f"expected {self.label}, got a value of class {brief(data[TAG])}")
            raise self.unexpected(data)
        names = {short_name(member.label) for member in fitting if member.resembles(data)}
        if len(names) > 1 and all(map(_is_class, fitting)):
            raise ambiguous(sorted(names))


def _is_class(form: Form) -> bool:
    return isinstance(form, _Fields) and form.is_class


__all__ = ["Expectation", "expectation_of"]

# Recursion in a skeleton stops here.
_SKELETON_DEPTH = 4

_BLANKS = {"bool": False, "int": 0, "float": 0.0, "str": ""}


class Expectation:
    """What a wait expects, from the description that was stored with it."""

    def __init__(self, description: bytes) -> None:
        self._parts = decode_parts(description)

    @property
    def label(self) -> str:
        """The type, as messages show it."""
        return self._parts[0].label

    def choices(self) -> list[Any] | None:
        """Every value that fits, if they can be listed."""
        found: list[Any] = []
        for part in self._alternatives(self._parts[0]):
            if isinstance(part, ChoicePart):
                found += part.options
            elif isinstance(part, ScalarPart) and part.label in ("bool", "None"):
                found += [True, False] if part.label == "bool" else [None]
            else:
                return None
        return found

    def is_text(self) -> bool:
        """Whether any value can be given as a string, so that a person need type no quotes."""
        return all(
            isinstance(part, ScalarPart) and SCALAR_FORMS[part.label].kinds == {str}
            for part in self._alternatives(self._parts[0])
        )

    def example(self) -> Any:
        """Data of the right shape, for a person to fill in."""
        return self._example(0, ())

    def check(self, stored: bytes, subject: str) -> None:
        """:raises SerializationError: if the wait is sure to refuse this encoded value."""
        try:
            checking_form(self._parts).load(parse(stored))
        except Mismatch as mismatch:
            raise mismatch.explain(f"the value doesn't fit {subject}")  # noqa: B904

    def _alternatives(self, part: Part) -> list[Part]:
        return (
            [self._parts[each] for each in part.members] if isinstance(part, UnionPart) else [part]
        )

    def _example(self, index: int, within: tuple[int, ...]) -> Any:
        part = self._parts[index]
        if index in within or len(within) > _SKELETON_DEPTH:
            return None
        within = (*within, index)
        match part:
            case ScalarPart(label):
                form = SCALAR_FORMS[label]
                return form.example if isinstance(form, Text) else _BLANKS.get(label)
            case ChoicePart(_, options):
                return options[0]
            case ListPart(_, item):
                return [each for each in [self._example(item, within)] if each is not None]
            case RowPart(_, items):
                return [self._example(item, within) for item in items]
            case MappingPart():
                return {}
            case RecordPart(_, fields) | ModelPart(_, fields):
                return {name: self._example(field, within) for name, field in fields.items()}
            case UnionPart(_, members):
                first = next((m for m in members if self._parts[m].label != "None"), members[0])
                data = self._example(first, within)
                classes = [each for each in self._alternatives(part) if is_class(each)]
                if data is not None and len(classes) > 1 and self._parts[first] in classes:
                    return {TAG: short_name(self._parts[first].label), **data}
                return data
        return None

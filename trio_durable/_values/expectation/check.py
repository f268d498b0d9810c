"""From a description back to a form, whose `load` checks data as the type's own form would.

The check must never refuse what the type would load. So whatever it can't be sure of passes:
hooks, validators, and the parts that were too large to describe. What it loads is of no use.
"""

from collections.abc import Collection
from typing import Any

from ..data import TAG, is_named, short_name, tag_of, unnamed
from ..mismatch import Mismatch, brief
from ..types.containers import Entries, Items, Row
from ..types.form import JSON_KINDS, Deferred, Form, actual
from ..types.memo import once
from ..types.records import Field, Record
from ..types.scalars import Choice
from ..types.unions import ambiguous
from .parts import (
    SCALAR_FORMS,
    ChoicePart,
    ListPart,
    MappingPart,
    ModelPart,
    Part,
    RecordPart,
    RowPart,
    ScalarPart,
    UnionPart,
)


def checking_form(parts: list[Part]) -> Form:
    forms = [Deferred(part.label) for part in parts]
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
                form.target = Row([forms[item] for item in items])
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

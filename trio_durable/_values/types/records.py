"""Forms of classes with fields: attrs, dataclasses, NamedTuple and TypedDict."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from ..data import ESCAPES, TAG, from_json, kind_of, tag_of, to_json, untagged
from .form import Form, Mismatch, Nested, Walk, actual, brief, raised_by

_ABSENT = object()


@attrs.frozen
class Field:
    name: str
    form: Form
    required: bool
    #: The constructor's name for it, or None if it is set afterwards.
    keyword: str | None


def short_name(tag: str) -> str:
    """A tag without its module and type arguments."""
    return tag.partition("[")[0].rpartition(".")[2]


class Fields(Nested):
    kinds = frozenset({dict})

    def __init__(self, label: str, cls: type, fields: Sequence[Field]) -> None:
        self.label = label
        self.cls = cls
        self.classes = (cls,)
        self.fields = {field.name: field for field in fields}
        self._required = {field.name for field in fields if field.required}
        self._size = sum(len(name) + 4 for name in self._required)

    def parts(self) -> Collection[Form]:
        return [field.form for field in self.fields.values()]

    def has_keys_of(self, data: dict[str, Any]) -> bool:
        return self._required <= data.keys() <= self.fields.keys()

    def resembles(self, data: Any) -> bool:
        if type(data) is not dict or not self.has_keys_of(data):
            return False
        for name, item in data.items():
            form = actual(self.fields[name].form)
            if not (kind_of(item) is dict if isinstance(form, Fields) else form.resembles(item)):
                return False
        return True

    def wrong_keys(self, data: dict[Any, Any]) -> Mismatch:
        for name in self.fields:
            if name in self._required and name not in data:
                return Mismatch(f"this field of {self.label} is missing").at_field(name)
        extra = next(key for key in data if key not in self.fields)
        return Mismatch(f"{self.label} has no field {brief(extra)}")

    def load_fields(self, data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            raise self.unexpected(data)
        if not self.has_keys_of(data):
            raise self.wrong_keys(data)
        fields, values = self.fields, {}
        for name, item in data.items():
            try:
                values[name] = fields[name].form.load(item)
            except Mismatch as mismatch:
                mismatch.at_field(name)
                raise
        return values


class Keys(Fields):
    """A TypedDict."""

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if type(value) is not dict:
            raise self.unexpected(value)
        if not self.has_keys_of(value):
            raise self.wrong_keys(value)
        walk.charge(self._size + len(value) - len(self._required))
        data = {}
        for name, item in value.items():
            try:
                data[name] = self.fields[name].form.dump(item, walk)
            except Mismatch as mismatch:
                mismatch.at_field(name)
                raise
        return data

    def load(self, data: Any) -> Any:
        tag = tag_of(data)
        return self.load_fields(data if tag is None or tag in ESCAPES else untagged(data))


class Record(Fields):
    """An attrs class, a dataclass or a NamedTuple."""

    def __init__(self, label: str, cls: type, fields: Sequence[Field], needs_trial: bool) -> None:
        super().__init__(label, cls, fields)
        self.needs_trial = needs_trial
        self._takes_fields = all(field.keyword == field.name for field in fields)
        self._size = sum(len(field.name) + 4 for field in fields if field.keyword)

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            raise self.unexpected(value)
        walk.charge(self._size)
        data = {}
        for name, field in self.fields.items():
            item = getattr(value, name, _ABSENT)
            try:
                if item is not _ABSENT:
                    data[name] = field.form.dump(item, walk)
                elif field.keyword is not None:
                    raise Mismatch("the field isn't set")
            except Mismatch as mismatch:
                mismatch.at_field(name)
                raise
        if self.needs_trial and (others := getattr(value, "__dict__", {}).keys() - data.keys()):
            self._check_others(value, data, others)
        return data

    def _check_others(self, value: Any, data: dict[str, Any], others: set[str]) -> None:
        """Attributes that aren't fields are lost, which is fine unless ``==`` looks at them."""
        if isinstance(value, tuple) or copy.copy(value) != value:
            return
        twin = self.load(from_json(to_json(data)))
        for name in data:
            object.__setattr__(twin, name, getattr(value, name))
        if twin != value:
            raise Mismatch(
                f"this {self.label} wouldn't come back equal, because only its fields are stored; "
                f"make fields of {', '.join(sorted(others))}"
            )

    def load(self, data: Any) -> Any:
        if type(data) is dict and TAG in data:
            tag = tag_of(data)
            if tag is None or short_name(tag) != self.cls.__name__:
                raise Mismatch(f"expected {self.label}, got a value of class {brief(data[TAG])}")
            data = untagged(data)
        elif type(data) is list and issubclass(self.cls, tuple) and len(data) <= len(self.fields):
            data = dict(zip(self.fields, data, strict=False))
        values = self.load_fields(data)
        try:
            return self.cls(**values) if self._takes_fields else self._construct(values)
        except Exception as error:
            raise raised_by(f"{self.label}()", error) from error

    def _construct(self, values: dict[str, Any]) -> Any:
        keywords = {name: self.fields[name].keyword for name in values}
        record = self.cls(**{key: values[name] for name, key in keywords.items() if key})
        for name, key in keywords.items():
            if key is None:
                object.__setattr__(record, name, values[name])
        return record

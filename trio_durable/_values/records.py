"""Forms of classes with fields: attrs, dataclasses, NamedTuple and TypedDict."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from textwrap import indent
from typing import Any

from . import tags
from .annotations import Field, signature_of
from .form import (
    Direction,
    Form,
    Nested,
    Unchecked,
    Walk,
    actual,
    all_parts,
    compiled,
    conversion,
    reading,
)
from .refusals import Mismatch, blaming, brief
from .renames import apply_renames, remedy, renames_of
from .tags import TAG, bare, from_json, tag_of, to_json

_ABSENT = object()
_DUMP = """
def dump(value, walk):
    if walk.depth {too_deep} MAX_DEPTH: raise too_deep()
    if {unusual}: return self.dump_slowly(value, walk)
    try: {reads}
    except (AttributeError, KeyError): return self.dump_slowly(value, walk)
    size = {size}
{conversions}
    walk.room -= size
    if walk.room < 0: raise too_big(walk.limit)
    return {result}"""
_LOAD = """
def load(data):
    if type(data) is not dict or {unusual}: return self.load_slowly(data)
    try: {reads}
    except KeyError: return self.load_slowly(data)
{conversions}
    try: return {result}
    except Exception as error: raise raised_by(self.label + "()", error) from error"""


class Fields(Nested):
    """Generated code converts the usual value, which has each field and nothing else.

    It leaves every other value to `dump_slowly` and `load_slowly`, which also explain what is
    wrong with one.
    """

    #: Whether pydantic, rather than the fields' forms, decides what JSON from outside fits.
    validates = False
    #: Whether it is a pydantic RootModel, whose data is that of its one field.
    is_root = False
    #: Source that reads a field, with places for the value and the field's name.
    read = "{}[{!r}]"

    def __init__(self, label: str, cls: Any, fields: Sequence[Field], extra: Form | None) -> None:
        parts = [field.form for field in fields]
        super().__init__(label, [cls], [dict], [*parts, extra] if extra else parts)
        self.cls = cls
        self.fields = {field.name: field for field in fields}
        #: The form of each key that it knows, and that of any other key, if it may have one.
        self.forms: dict[str, Form] = {field.name: field.form for field in fields}
        self.extra: Any = extra
        #: The class that declares its fields, and perhaps their earlier names.
        self.declared_by = cls
        #: Each field's key in JSON from outside.
        self.outside_keys = {name: name for name in self.fields}
        self.required = {field.name for field in fields if field.required}

    def declared_form(self, name: str) -> Form:
        """A field's form, without a model's allowance for values that nothing validated."""
        form = self.forms[name]
        return form.inner if self.validates and isinstance(form, Unchecked) else form

    def current(self, data: dict[str, Any]) -> dict[str, Any]:
        """Data under today's names for its fields."""
        if data.keys() <= self.fields.keys() or not (renames := renames_of(self.declared_by)):
            return data
        return apply_renames(data, renames, self.fields)

    def load_slowly(self, data: Any) -> Any:
        if type(data := tags.as_object(bare(data))) is not dict:
            raise self.unexpected(data)
        self.check_stored_keys(data := self.current(data))
        return self.build(self.convert(data))

    def build(self, values: dict[str, Any]) -> Any:
        """A value with these fields."""
        return values

    @cached_property
    def dump(self) -> Callable[[Any, Walk], Any]:
        return self.dump_contents if self._is_flat else partial(Nested.dump, self)

    @cached_property
    def _is_flat(self) -> bool:
        """Whether the fields are all scalars, and so need none of `Nested.dump`'s bookkeeping."""
        inside = set().union(*map(all_parts, self.parts))
        return all((part.classes or part.parts) and not isinstance(part, Nested) for part in inside)

    def _generate(self, direction: Direction, unusual: str, result: str, **names: Any) -> Any:
        """A function that converts the fields in the variables ``v0``, ``v1`` and so on.

        :param unusual: A test for what must be left to the slow method.
        :param result: An expression for what is made of the variables.
        """
        reads, conversions = [], []
        for index, (name, field) in enumerate(self.fields.items()):
            # The method is looked up on each call: in a recursive type it may be this function.
            it, method, place = f"v{index}", f"form{index}.{direction}", f"at_field({name!r})"
            names[f"form{index}"] = field.form
            read = self.read.format("value", name) if direction == "dump" else f"data[{name!r}]"
            reads.append(f"{it} = {read}")
            conversions.append(conversion(direction, it, field.form, method, place))
        source = (_DUMP if direction == "dump" else _LOAD).format(
            too_deep=">=" if self._is_flat else ">",  # `Nested.dump` has counted this level.
            unusual=unusual,
            reads="; ".join(reads) or "pass",
            size=sum(len(name) + 4 for name in self.fields),
            conversions=indent("\n".join(conversions), " " * 4),
            result=result,
        )
        return compiled(f"{direction} {self.label}", source, self=self, cls=self.cls, **names)[
            direction
        ]

    def convert(self, given: dict[str, Any], walk: Walk | None = None) -> dict[str, Any]:
        """Dump some fields or, without a walk, load them."""
        if walk:
            walk.charge(sum(map(len, given)) + 4 * len(given))
        done = {}
        for name, item in given.items():
            form = self.forms.get(name, self.extra)
            try:
                done[name] = form.dump(item, walk) if walk else form.load(item)
            except Mismatch as mismatch:
                mismatch.at_field(name)
                raise
        return done

    def check_stored_keys(self, data: dict[str, Any]) -> None:
        try:
            self.check_keys(data)
        except Mismatch as mismatch:
            mismatch.problem += self.remedy([key for key in data if key not in self.fields], data)
            raise

    def remedy(self, unknown: list[str], data: dict[str, Any]) -> str:
        """The end of a refusal, which says how to read data from before a rename."""
        absent = [name for name in self.fields if name not in data]
        return remedy(self.label, unknown, absent) if unknown else ""

    def has_keys_of(self, data: dict[str, Any]) -> bool:
        if self.extra is None:
            return self.required <= data.keys() <= self.fields.keys()
        return self.required <= data.keys() and all(type(k) is str and k != TAG for k in data)

    def check_keys(self, data: dict[Any, Any]) -> None:
        if Fields.has_keys_of(self, data):
            return
        for name in self.fields:
            if name in self.required and name not in data:
                raise Mismatch(f"this field of {self.label} is missing").at_field(name)
        unknown = [key for key in data if key not in self.fields]
        odd = next((key for key in unknown if type(key) is not str or key == TAG), unknown[0])
        raise Mismatch(f"{self.label} has no field {brief(odd)}")

    def resembles(self, data: Any) -> bool:
        if type(data) is not dict or not self.has_keys_of(data := self.current(data)):
            return False
        for name, item in data.items():
            form = actual(self.forms.get(name, self.extra))
            if not (
                tags.kind_of(item) is dict if isinstance(form, Fields) else form.resembles(item)
            ):
                return False
        return True


class TypedKeys(Fields):
    """A TypedDict. Its keys keep their order."""

    def __init__(self, label: str, cls: type, fields: Sequence[Field], extra: Form | None) -> None:
        super().__init__(label, dict, fields, extra)
        self.declared_by = cls

    @cached_property
    def dump_contents(self) -> Any:
        unusual, keys = "type(value) is not dict or tuple(value) != keys", tuple(self.fields)
        return self._generate("dump", unusual, dict_source(keys), keys=keys)

    @cached_property
    def load(self) -> Any:
        unusual, keys = "tuple(data) != keys", tuple(self.fields)
        return self._generate("load", unusual, dict_source(keys), keys=keys)

    def dump_slowly(self, value: Any, walk: Walk) -> Any:
        if type(value) is not dict:
            raise self.unexpected(value)
        self.check_keys(value)
        return self.convert(value, walk)


class Record(Fields):
    """An attrs class, a dataclass or a NamedTuple."""

    read = "{}.{}"

    @cached_property
    def dump_contents(self) -> Any:
        unusual = "type(value) is not cls" + " or self._others(value)" * self.runs_user_code
        return self._generate("dump", unusual, dict_source(self.fields))

    def _others(self, value: Any) -> Any:
        return getattr(value, "__dict__", {}).keys() - self.fields.keys()

    @cached_property
    def constructor(self) -> str | None:
        """Source that makes a value of the variables of generated code, if one call can."""
        keywords = [field.keyword for field in self.fields.values()]
        if None in keywords:
            return None
        parameters = () if self.runs_user_code else signature_of(self.cls).parameters.values()
        if keywords != [p.name for p in parameters if p.kind < p.KEYWORD_ONLY]:
            return f"cls(**{dict_source(keywords)})"  # It is slower than positions.
        return f"cls({', '.join(f'v{index}' for index in range(len(keywords)))})"

    @cached_property
    def load(self) -> Any:
        if self.constructor is None:
            return self.load_slowly
        unusual = f"len(data) != {len(self.fields)}"
        return self._generate("load", unusual, self.constructor)

    def dump_slowly(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            raise self.unexpected(value)
        values = {}
        for name, field in self.fields.items():
            if (item := getattr(value, name, _ABSENT)) is not _ABSENT:
                values[name] = item
            elif field.keyword is not None:
                raise Mismatch("the field isn't set").at_field(name)
        data = self.convert(values, walk)
        if self.runs_user_code:
            self._check_others(value, data)
        return data

    def _check_others(self, value: Any, data: dict[str, Any]) -> None:
        """Attributes that aren't fields are lost, which is fine unless ``==`` looks at them."""
        others = self._others(value)
        if not others or isinstance(value, tuple) or copy.copy(value) != value:
            return
        twin = self.load(from_json(to_json(data)))
        for name in data.keys() & self.fields.keys():
            object.__setattr__(twin, name, getattr(value, name))
        if twin != value:
            raise Mismatch(
                f"this {self.label} wouldn't come back equal, because only its fields are stored; "
                f"make fields of {', '.join(sorted(others))}"
            )

    def check_name(self, data: dict[str, Any]) -> None:
        tag = tag_of(data)
        if tag is None or (tag and tags.short_name(tag) != tags.short_name(self.label)):
            raise Mismatch(f"expected {self.label}, got a value of class {brief(tag or data[TAG])}")

    def load_slowly(self, data: Any) -> Any:
        if type(data := tags.as_object(data)) is dict and TAG in data:
            self.check_name(data)
        elif type(data) is list and issubclass(self.cls, tuple) and len(data) <= len(self.fields):
            data = dict(zip(self.fields, data, strict=False))
        return super().load_slowly(data)

    def build(self, values: dict[str, Any]) -> Any:
        if len(values) < len(self.fields):
            reading.get().incomplete = True
        keywords = {name: self.fields[name].keyword for name in values}
        with blaming(f"{self.label}()"):
            record = self.cls(**{key: values[name] for name, key in keywords.items() if key})
            for name, key in keywords.items():
                if key is None:
                    object.__setattr__(record, name, values[name])
        return record


def dict_source(keys: Iterable[object], first: str = "") -> str:
    """Source for a dict of the variables of generated code."""
    return "{" + first + ", ".join(f"{key!r}: v{index}" for index, key in enumerate(keys)) + "}"

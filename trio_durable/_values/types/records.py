"""Forms of classes with fields: attrs, dataclasses, NamedTuple and TypedDict."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import attrs

from ..data import ESCAPES, TAG, from_json, kind_of, short_name, tag_of, to_json, untagged
from ..mismatch import Mismatch, brief, raised_by
from .form import Form, Nested, Walk, actual, all_parts
from .source import Source

_ABSENT = object()


@attrs.frozen
class Field:
    name: str
    form: Form
    required: bool
    #: The constructor's name for it, or None if it is set afterwards.
    keyword: str | None
    #: Whether its default may differ each time that it is made.
    generated: bool = False


class Fields(Nested):
    """Generated code converts the usual value, which has each field and nothing else.

    It holds the fields in the variables ``v0``, ``v1`` and so on. It leaves every other value to
    `dump_slowly` and `load_slowly`, which also explain what is wrong with one.
    """

    kinds = frozenset({dict})
    #: Whether pydantic, rather than the fields' forms, decides what JSON from outside fits.
    validates = False

    def __init__(self, label: str, cls: type, fields: Sequence[Field]) -> None:
        self.label = label
        self.cls: Any = cls
        self.classes = (cls,)
        self.fields = {field.name: field for field in fields}
        self.generated = self.unsteady = frozenset(f.name for f in fields if f.generated)
        #: Each field's key in JSON from outside.
        self.outside_keys = {name: name for name in self.fields}
        self._required = {field.name for field in fields if field.required}
        self._variables = {name: f"v{index}" for index, name in enumerate(self.fields)}
        self._all_variables = "".join(f"{variable}, " for variable in self._variables.values())
        self._display = "".join(f"{name!r}: {v}, " for name, v in self._variables.items())

    def parts(self) -> Collection[Form]:
        return [field.form for field in self.fields.values()]

    def dump_slowly(self, value: Any, walk: Walk) -> Any:
        raise NotImplementedError

    def load_slowly(self, data: Any) -> Any:
        raise NotImplementedError

    def build(self, values: dict[str, Any]) -> Any:
        """A value with these fields."""
        raise NotImplementedError

    def _generate_dump(self) -> Callable[[Any, Walk], Any]:
        raise NotImplementedError

    def _generate_load(self) -> Callable[[Any], Any]:
        raise NotImplementedError

    @cached_property
    def dump_contents(self) -> Callable[[Any, Walk], Any]:
        return self._generate_dump()

    @cached_property
    def dump(self) -> Callable[[Any, Walk], Any]:
        return self.dump_contents if self._is_flat else partial(Nested.dump, self)

    @cached_property
    def load(self) -> Callable[[Any], Any]:
        return self._generate_load()

    @cached_property
    def _is_flat(self) -> bool:
        """Whether the fields are all scalars, and so need none of `Nested.dump`'s bookkeeping."""
        inside = set().union(*map(all_parts, self.parts()))
        return all(
            (part.classes or part.parts()) and not isinstance(part, Nested) for part in inside
        )

    def _dumper(self, unusual: str, read: str, first: str = "", **names: Any) -> Any:
        """Generate a dump. ``read`` gets a field, given its name, and ``first`` leads the data."""
        source = Source("dump", cls=self.cls, slowly=self.dump_slowly, **names)
        if self._is_flat:
            source.add("if walk.depth >= MAX_DEPTH: raise too_deep()")
        source.add(f"if type(value) is not cls or {unusual}: return slowly(value, walk)")
        source.read(self._variables.values(), map(read.format, self.fields), "slowly(value, walk)")
        source.add(f"size = {sum(len(name) + 4 for name in self.fields)}")
        self._convert_fields(source)
        source.charge()
        source.add(f"return {{{first}{self._display}}}")
        return source.compile(self.label)

    def _convert_fields(self, source: Source) -> None:
        for name, variable in self._variables.items():
            source.convert(variable, self.fields[name].form, f"at_field({name!r})")

    def dump_fields(self, values: dict[str, Any], walk: Walk) -> dict[str, Any]:
        walk.charge(sum(map(len, values)) + 4 * len(values))
        data = {}
        for name, item in values.items():
            try:
                data[name] = self.fields[name].form.dump(item, walk)
            except Mismatch as mismatch:
                mismatch.at_field(name)
                raise
        return data

    def load_fields(self, data: Any) -> dict[str, Any]:
        if type(data) is not dict:
            raise self.unexpected(data)
        self.check_keys(data)
        values = {}
        for name, item in data.items():
            try:
                values[name] = self.fields[name].form.load(item)
            except Mismatch as mismatch:
                mismatch.at_field(name)
                raise
        return values

    def has_keys_of(self, data: dict[str, Any]) -> bool:
        return self._required <= data.keys() <= self.fields.keys()

    def check_keys(self, data: dict[Any, Any]) -> None:
        if self._required <= data.keys() <= self.fields.keys():
            return
        for name in self.fields:
            if name in self._required and name not in data:
                raise Mismatch(f"this field of {self.label} is missing").at_field(name)
        extra = next(key for key in data if key not in self.fields)
        raise Mismatch(f"{self.label} has no field {brief(extra)}")

    def resembles(self, data: Any) -> bool:
        if type(data) is not dict or not self.has_keys_of(data):
            return False
        for name, item in data.items():
            form = actual(self.fields[name].form)
            if not (kind_of(item) is dict if isinstance(form, Fields) else form.resembles(item)):
                return False
        return True


class Keys(Fields):
    """A TypedDict. Its keys keep their order."""

    def _generate_dump(self) -> Any:
        return self._dumper("tuple(value) != keys", "value[{!r}]", keys=tuple(self.fields))

    def _generate_load(self) -> Any:
        source = Source("load", keys=tuple(self.fields), slowly=self.load_slowly)
        source.add("if type(data) is not dict or tuple(data) != keys: return slowly(data)")
        source.add(f"({self._all_variables}) = data.values()")
        self._convert_fields(source)
        source.add(f"return {{{self._display}}}")
        return source.compile(self.label)

    def dump_slowly(self, value: Any, walk: Walk) -> Any:
        if type(value) is not dict:
            raise self.unexpected(value)
        self.check_keys(value)
        return self.dump_fields(value, walk)

    def load_slowly(self, data: Any) -> Any:
        tag = tag_of(data)
        return self.load_fields(data if tag is None or tag in ESCAPES else untagged(data))

    def build(self, values: dict[str, Any]) -> Any:
        return values


class Record(Fields):
    """An attrs class, a dataclass or a NamedTuple."""

    def __init__(
        self, label: str, cls: type, fields: Sequence[Field], *, runs_user_code: bool
    ) -> None:
        super().__init__(label, cls, fields)
        self.runs_user_code = runs_user_code
        if runs_user_code:
            self.unsteady = frozenset(self.fields.keys() - self._required)

    def _generate_dump(self) -> Any:
        has_others = "not getattr(value, '__dict__', {}).keys() <= names"
        return self._dumper(
            has_others if self.runs_user_code else "False", "value.{}", names={*self.fields}
        )

    def _generate_load(self) -> Any:
        keywords = [field.keyword for field in self.fields.values()]
        if not all(keyword and keyword.isidentifier() for keyword in keywords):
            return self.load_slowly
        source = Source(
            "load", cls=self.cls, slowly=self.load_slowly, blame=self._blame, new=object.__new__
        )
        source.add(
            f"if type(data) is not dict or len(data) != {len(keywords)}: return slowly(data)"
        )
        source.read(self._variables.values(), map("data[{!r}]".format, self.fields), "slowly(data)")
        self._convert_fields(source)
        if self._skips_constructor():
            source.add("record = new(cls)")
            if self.cls.__setattr__ is object.__setattr__:
                source.add(*(f"record.{name} = {v}" for name, v in self._variables.items()))
            else:
                source.add(f"object.__setattr__(record, '__dict__', {{{self._display}}})")
            source.add("return record")
        else:
            arguments = ", ".join(f"{keyword}=v{index}" for index, keyword in enumerate(keywords))
            source.add(f"try: return cls({arguments})")
            source.add("except Exception as error: raise blame(error) from error")
        return source.compile(self.label)

    def _skips_constructor(self) -> bool:
        """Whether assigning the fields does all that the constructor would, in half the time."""
        if self.runs_user_code or type(self.cls) is not type or issubclass(self.cls, tuple):
            return False
        if self.cls.__setattr__ is object.__setattr__:
            return {*self.cls.__init__.__code__.co_names} <= self.fields.keys()
        has_slots = any("__slots__" in vars(base) for base in self.cls.__mro__)
        return dataclasses.is_dataclass(self.cls) and not has_slots

    def _blame(self, error: Exception) -> Mismatch:
        return raised_by(f"{self.label}()", error)

    def dump_slowly(self, value: Any, walk: Walk) -> Any:
        if type(value) is not self.cls:
            raise self.unexpected(value)
        values = {}
        for name, field in self.fields.items():
            if (item := getattr(value, name, _ABSENT)) is not _ABSENT:
                values[name] = item
            elif field.keyword is not None:
                raise Mismatch("the field isn't set").at_field(name)
        data = self.dump_fields(values, walk)
        if self.runs_user_code and (others := getattr(value, "__dict__", {}).keys() - data.keys()):
            self._check_others(value, data, others)
        return data

    def _check_others(self, value: Any, data: dict[str, Any], others: set[str]) -> None:
        """Attributes that aren't fields are lost, which is fine unless ``==`` looks at them."""
        if isinstance(value, tuple) or copy.copy(value) != value:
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
        if tag is None or (tag and short_name(tag) != short_name(self.cls.__name__)):
            raise Mismatch(f"expected {self.label}, got a value of class {brief(tag or data[TAG])}")

    def load_slowly(self, data: Any) -> Any:
        if type(data) is dict and TAG in data:
            self.check_name(data)
            data = untagged(data)
        elif type(data) is list and issubclass(self.cls, tuple) and len(data) <= len(self.fields):
            data = dict(zip(self.fields, data, strict=False))
        return self.build(self.load_fields(data))

    def build(self, values: dict[str, Any]) -> Any:
        keywords = {name: self.fields[name].keyword for name in values}
        try:
            record = self.cls(**{key: values[name] for name, key in keywords.items() if key})
            for name, key in keywords.items():
                if key is None:
                    object.__setattr__(record, name, values[name])
        except Exception as error:
            raise self._blame(error) from error
        return record

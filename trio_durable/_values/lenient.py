"""``Annotated[T, Lenient]``: making a value or data of another type into a ``T``."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs

from . import tags
from .annotations import declared_fields, has_fields
from .containers import Entries, FixedTuple, Items
from .form import Form, Walk, Wrapper, actual, once, reading, remembering
from .records import Fields, Record
from .refusals import Mismatch
from .scalars import Text
from .tags import bare, from_json, tag_of, to_json
from .unions import Union
from .untyped import Plain

# Each gives the plain value of a subclass's instance, whatever the subclass overrides.
_EXACT: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}


class Lenient:
    """Marks a type whose values may be converted to it: ``Annotated[T, Lenient]``.

    The value is written by its own class and read as ``T``. So a subclass becomes its base, a
    pydantic model becomes the ``TypedDict``, and fields that ``T`` lacks are dropped, at every
    depth. The first run sees that copy, as replay does. What can't be read as ``T`` is refused.

    An optional key of a ``TypedDict`` is dropped if its value is ``None`` and its type doesn't
    allow that.

    A dataclass field is always lenient if its name begins with an underscore and it has
    ``compare=False``, since libraries keep their working state in such fields. Any part of that
    state which can't be stored, and has a default, comes back as its default.
    """


class Converting(Wrapper):
    """Its other form is `Untyped`."""

    def dump(self, value: Any, walk: Walk) -> Any:
        with remembering():  # Or each lenient level would convert all those below it again.
            return super().dump(value, walk)

    def dump_refused(self, value: Any, walk: Walk, refusal: Mismatch) -> Any:
        return self.inner.dump(_FromValue(self._otherwise, walk.limit).fit(self.inner, value), walk)

    def load(self, data: Any) -> Any:
        if reading.get().is_input:  # It has been converted, so to drop a field now would lose it.
            return self.inner.load(data)
        return _FromData().fit(self.inner, data)


class Hidden(Converting):
    """A dataclass's private field that ``==`` ignores, such as the state in an agent's result.

    It is converted rather than refused, since its owner still comes back equal. Stored data must
    fit it as usual, so that a removed field is noticed.
    """

    def load(self, data: Any) -> Any:
        return self.inner.load(data)

    def resembles(self, data: Any) -> bool:
        return self.inner.resembles(data)


@attrs.frozen
class _FromData:
    """Makes data into a form's value, passing over its tags and unknown keys."""

    @once
    def fit(self, form: Form, source: Any) -> Any:
        form = actual(form)
        try:
            return self._exactly(form, source)
        except Mismatch as mismatch:
            refusal = mismatch
        if isinstance(form, Wrapper):
            return self.fit(form.inner, source)
        if isinstance(form, Union):
            return self._member(form, source)
        if isinstance(form, Fields) and (named := self._named_parts(source)) is not None:
            return self._fields(form, named, source)
        if isinstance(form, Items | FixedTuple) and (items := self._items(source)) is not None:
            forms = [form.item] * len(items) if isinstance(form, Items) else list(form.parts)
            if len(forms) == len(items):
                parts = zip(forms, items, strict=True)
                return form.classes[0](self._at(i, *part) for i, part in enumerate(parts))
        return self._otherwise(form, source, refusal)

    def _exactly(self, form: Form, source: Any) -> Any:
        return form.load(source)

    def _named_parts(self, source: Any) -> Mapping[Any, Any] | None:
        return content if type(content := tags.as_object(bare(source))) is dict else None

    def _items(self, source: Any) -> list[Any] | None:
        return content if type(content := bare(source)) is list else None

    def _otherwise(self, form: Form, source: Any, refusal: Mismatch) -> Any:
        if isinstance(form, Entries):
            return form.load(source, partial(self.fit, form.item))
        raise refusal

    def _was_valid(self, form: Fields, source: Any) -> tuple[dict[str, Any], set[str]] | None:
        """For a model that needs no validation: its other parts, and the fields that were set."""
        return ({}, tags.read_mark(source)[0]) if tags.has_mark(source) else None

    def _nearest(self, union: Union, source: Any) -> list[Form]:
        return union.named(tag_of(source))

    def _at(self, key: Any, form: Form, source: Any) -> Any:
        try:
            return self.fit(form, source)
        except Mismatch as mismatch:
            mismatch.at_item(key)
            raise

    def _fields(self, form: Any, named: Mapping[Any, Any], source: Any) -> Any:
        values = {}
        valid = self._was_valid(form, source) if form.validates else None
        names = {} if valid else {key: name for name, key in form.outside_keys.items()}
        for key, item in form.current(dict(named)).items():
            if (field := form.fields.get(names.get(key, key))) is None:
                continue
            try:
                # Only a model that exists may keep a field that isn't of its declared type.
                part = field.form if valid else form.declared_form(field.name)
                values[field.name] = self.fit(part, item)
            except Mismatch as mismatch:
                # A model says None where a TypedDict leaves the key out.
                if item is not None or field.required:
                    mismatch.at_field(field.name)
                    raise
        form.check_keys(values)
        if valid is not None:
            return form.assemble(valid[0] | values, valid[1] & (valid[0] | values).keys())
        built = form.build(values)
        if form.runs_user_code and isinstance(source, form.cls) and not isinstance(source, tuple):
            # The constructor may have undone a conversion, as by wrapping a list in its subclass.
            for name, value in values.items():
                object.__setattr__(built, name, value)
        return built

    def _member(self, union: Union, source: Any) -> Any:
        """As the member of the source's own class, else as the one that keeps most fields."""
        keys = (self._named_parts(source) or {}).keys()

        def lost(member: Form) -> int:
            return len(keys - member.fields.keys()) if isinstance(member, Fields) else 0

        nearest, failures = self._nearest(union, source), []
        found: list[tuple[Form, Any]] = []
        for member in nearest or sorted(union.members, key=lost):
            if found and (nearest or lost(member) > lost(found[0][0])):
                break
            try:
                found.append((member, self.fit(member, source)))
            except Mismatch as mismatch:
                failures.append(mismatch)
        if not found:
            raise union.best(failures, source)
        rivals = [member.label for member, _ in found if isinstance(member, Record)]
        if len(rivals) > 1:
            raise Mismatch(f"the value could be {' or '.join(rivals)}; pass one of those")
        return found[0][1]


@attrs.frozen
class _FromValue(_FromData):
    """The same from a live value, whose dropped fields need not be storable."""

    _untyped: Form
    _limit: int

    def _exactly(self, form: Form, source: Any) -> Any:
        if isinstance(form, Converting):
            return self.fit(form.inner, source)
        form.dump(source, Walk(self._limit))
        return source

    def _named_parts(self, source: Any) -> Mapping[Any, Any] | None:
        cls = type(source)
        if isinstance(source, Mapping):
            return source
        if hasattr(cls, "__pydantic_fields_set__"):
            return dict(source)
        if not has_fields(cls):
            return None
        names = [field.name for field in declared_fields(cls)]
        return {name: getattr(source, name) for name in names if hasattr(source, name)}

    def _items(self, source: Any) -> list[Any] | None:
        if type(source).__module__ == "numpy" and getattr(source, "shape", None):
            return list(source)
        if isinstance(source, set | frozenset):  # In an order that every process agrees on.
            return sorted(source, key=lambda item: to_json(self._written(item)))
        return list(source) if isinstance(source, list | tuple | deque) else None

    def _otherwise(self, form: Form, source: Any, refusal: Mismatch) -> Any:
        if isinstance(form, Entries) and (named := self._named_parts(source)) is not None:
            pairs = named.items()
            return form.build({self.fit(form.key, k): self._at(k, form.item, v) for k, v in pairs})
        if isinstance(form, Text) and isinstance(source, form.cls):
            return form.load(form.write(source))
        if isinstance(form, Plain) and (items := self._items(source)) is not None:
            return [self._at(index, form, item) for index, item in enumerate(items)]
        return form.load(self._written(source))

    def _written(self, source: Any) -> Any:
        walk = Walk(self._limit)
        try:
            return tags.by_value(from_json(walk.write(self._untyped.dump(source, walk))))
        except Mismatch:
            for base, exact in _EXACT.items():
                if isinstance(source, base) and type(source) is not base:
                    return self._written(exact(source))
            raise

    def _was_valid(self, form: Fields, source: Any) -> tuple[dict[str, Any], set[str]] | None:
        if not isinstance(source, form.cls):
            return None
        private = source.__pydantic_private__ or {}
        others = {name: private[name] for name in form.forms if name in private}
        if form.extra:
            others |= source.__pydantic_extra__ or {}
        return others, source.__pydantic_fields_set__

    def _nearest(self, union: Union, source: Any) -> list[Form]:
        lineage = [cls for cls in type(source).__mro__ if cls is not dict]
        found = [m for cls in lineage for m in union.members if cls in m.classes]
        return [member for member in found if isinstance(member, Record | Items | FixedTuple)]

"""From a form to its description."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from ..data import to_json
from ..shape import Shape
from ..types.containers import DefaultEntries, Entries, Items, Members, Row
from ..types.form import Form, actual
from ..types.records import Keys, Record
from ..types.scalars import Choice, Flags
from ..types.unions import Union
from .parts import (
    SCALAR_FORMS,
    AnyPart,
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
    if cls is Choice:
        return ChoicePart(label, list(form.options))
    if cls in (Items, Members):
        return ListPart(label, index(form.item))
    if cls is Row:
        return RowPart(label, [index(item) for item in form.parts()])
    if cls in (Entries, DefaultEntries):
        return MappingPart(label, index(form.key), index(form.item))
    if cls in (Keys, Record):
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

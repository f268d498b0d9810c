"""The stored description of a type: a JSON list of parts, the whole type first.

Parts name each other by index, so that a recursive type is finite.
"""

from typing import Any

import msgspec

from ..types.scalars import SCALARS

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

"""What a type accepts from outside, stored so that it can be read without the type's code."""

from typing import Any

from ..data import TAG, parse, short_name
from ..mismatch import Mismatch
from ..types.scalars import Text
from .check import checking_form
from .describe import expectation_of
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
    decode_parts,
    is_class,
)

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

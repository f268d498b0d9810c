"""Checking data against a description.

The check must never refuse what the type's own form would load. So whatever it can't be sure of
passes: hooks, validators, and most uses of the reserved key.
"""

from typing import Any

import msgspec

from ..data import TAG, short_name, to_json
from ..mismatch import Mismatch, brief, describe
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
    is_class,
)


class Check:
    """One value's walk through a description. Each method raises Mismatch or passes."""

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        # Without this, each level of a recursive union would multiply the work below it.
        self._verdicts: dict[tuple[int, int], tuple[str, list[str]] | None] = {}

    def fit(self, index: int, data: Any) -> None:
        """Check data against the part with this index."""
        part = self._parts[index]
        if type(data) is dict and TAG in data:
            self._tagged(part, data)
            return
        match part, data:
            case ((AnyPart() | ModelPart(required=None)), _):
                pass
            case ModelPart(label, _, list(required)), dict():
                if missing := [name for name in required if name not in data]:
                    raise Mismatch(f"this field of {label} is missing").at_field(missing[0])
            case ScalarPart(label), _:
                SCALAR_FORMS[label].load(data)
            case ChoicePart(label, options), _:
                if not _is_option(data, options):
                    shown = ", ".join(to_json(option).decode() for option in options[:20])
                    raise Mismatch(f"expected {label} (one of {shown}), got {describe(data)}")
            case UnionPart(), _:
                self._remembering(index, part, data)
            case ListPart(_, item), list():
                for position, each in enumerate(data):
                    self._item(position, item, each)
            case RowPart(label, items), list():
                if len(data) != len(items):
                    raise Mismatch(f"expected {label}, got {len(data)} items")
                for position, each in enumerate(data):
                    self._item(position, items[position], each)
            case MappingPart(_, key, item), dict():
                for text, each in data.items():
                    self._key(key, text)
                    self._item(text, item, each)
            case RecordPart(), dict():
                self._record(part, data)
            case RecordPart(_, fields, is_tuple=True), list() if len(data) <= len(fields):
                self._record(part, dict(zip(fields, data, strict=False)))
            case _:
                raise Mismatch(f"expected {part.label}, got {describe(data)}")

    def _tagged(self, part: Part, data: dict[str, Any]) -> None:
        """A person writes the reserved key to name a class, so that use of it is checked."""
        members = [self._parts[m] for m in part.members] if isinstance(part, UnionPart) else [part]
        if not all(is_class(each) or each == ScalarPart("None") for each in members):
            return
        name = short_name(str(data[TAG]))
        named = [e for e in members if isinstance(e, RecordPart) and short_name(e.label) == name]
        if not named and not any(key.startswith("$") for key in data.keys() - {TAG}):
            raise Mismatch(f"expected {part.label}, got a value of class {brief(data[TAG])}")
        fields = {key: item for key, item in data.items() if key != TAG}
        if len(named) == 1 and not any(key.startswith("$") for key in fields):
            self._record(named[0], fields)

    def _item(self, key: object, index: int, data: Any) -> None:
        try:
            self.fit(index, data)
        except Mismatch as mismatch:
            raise mismatch.at_item(key)  # noqa: B904

    def _key(self, index: int, text: str) -> None:
        """A key is text, or the JSON of a value that isn't."""
        part = self._parts[index]
        if not isinstance(part, ScalarPart | ChoicePart):
            return
        try:
            self.fit(index, text)
        except Mismatch:
            try:
                self.fit(index, msgspec.json.decode(text))
            except (Mismatch, msgspec.DecodeError, RecursionError):
                raise Mismatch(f"expected a key of type {part.label}, got {brief(text)}") from None

    def _record(self, part: RecordPart, data: dict[str, Any]) -> None:
        for name, item in data.items():
            if name not in part.fields:
                raise Mismatch(f"{part.label} has no field {brief(name)}")
            try:
                self.fit(part.fields[name], item)
            except Mismatch as mismatch:
                raise mismatch.at_field(name)  # noqa: B904
        for name in part.fields:
            if name not in data and name not in part.optional:
                raise Mismatch(f"this field of {part.label} is missing").at_field(name)

    def _remembering(self, index: int, part: UnionPart, data: Any) -> None:
        if (key := (index, id(data))) not in self._verdicts:
            failure = self._union(part, data)
            self._verdicts[key] = None if failure is None else (failure.problem, failure.steps)
        if (verdict := self._verdicts[key]) is not None:
            mismatch = Mismatch(verdict[0])
            mismatch.steps = list(verdict[1])
            raise mismatch

    def _union(self, part: UnionPart, data: Any) -> Mismatch | None:
        fitting, failures = [], []
        for member in part.members:
            try:
                self.fit(member, data)
                fitting.append(self._parts[member])
            except Mismatch as mismatch:
                failures.append(mismatch)
        if not fitting:
            deepest = max(failures, key=lambda failure: len(failure.steps))
            if deepest.steps:
                return deepest
            return Mismatch(f"expected {part.label}, got {describe(data)}")
        names = {short_name(each.label) for each in fitting if self._resembles(each, data)}
        if len(names) > 1 and all(map(is_class, fitting)):
            could_be = " or ".join(sorted(names))
            return Mismatch(
                f'the object could be {could_be}; say which with "{TAG}": "{min(names)}"'
            )
        return None

    def _resembles(self, part: Part, data: Any) -> bool:
        """For data that fits: whether a union's quick look is sure to take it for this class."""
        return (
            isinstance(part, RecordPart)
            and type(data) is dict
            and all(self._is_native(part.fields[name], item) for name, item in data.items())
        )

    def _is_native(self, index: int, data: Any) -> bool:
        if type(data) is dict and TAG in data:
            return False
        match self._parts[index]:
            case ScalarPart(label):
                return SCALAR_FORMS[label].resembles(data)
            case ChoicePart(_, options):
                return _is_option(data, options)
            case ListPart() | RowPart():
                return type(data) is list
            case MappingPart() | RecordPart():
                return type(data) is dict
            case UnionPart(_, members):
                return any(self._is_native(member, data) for member in members)
        return False


def _is_option(data: Any, options: list[Any]) -> bool:
    # The types are compared because True == 1.
    return any(type(option) is type(data) and option == data for option in options)

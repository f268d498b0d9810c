"""The form of a type for which the user has registered cattrs hooks."""

from collections import deque
from collections.abc import Callable
from decimal import Decimal
from typing import Any, get_origin

from .annotations import show
from .data import from_json, is_named, short_name, tag_of, unescaped, unnamed, untagged
from .form import JSON_KINDS, Form, Walk
from .mismatch import Mismatch, describe, raised_by


class Hooked(Form):
    kinds = JSON_KINDS
    #: The form that the type would have without hooks, which knows its generated fields.
    fields_from: Form | None = None

    def __init__(
        self,
        annotation: Any,
        unstructure: Callable[[Any], Any],
        structure: Callable[[Any, Any], Any],
        output: Form,
    ) -> None:
        self._annotation = annotation
        self._unstructure = unstructure
        self._structure = structure
        self._output = output
        origin = get_origin(annotation) or annotation
        self.label = getattr(annotation, "__name__", None) or show(annotation)
        self._class = origin if annotation is origin and isinstance(origin, type) else object

    def dump(self, value: Any, walk: Walk) -> Any:
        if self._is_foreign(value):
            raise self.unexpected(value)
        try:
            output = self._unstructure(value)
        except Exception as error:
            raise raised_by(f"the unstructure hook for {self.label}", error) from error
        if output is value and type(value) not in JSON_KINDS:
            raise Mismatch(f"the unstructure hook for {self.label} returned its argument")
        data = self._output.dump(output, walk)
        copy = self.load(from_json(walk.write(data)))
        try:
            survives = alike(value, copy)
        except Exception as error:
            raise raised_by(f"comparing two of {self.label}", error) from error
        if not survives:
            raise Mismatch(
                f"the hooks for {self.label} turn this {type(value).__name__} into "
                f"a different value ({describe(copy)}); they must give back an equal one"
            )
        return data

    def _is_foreign(self, value: Any) -> bool:
        try:
            return not isinstance(value, self._class) and self._class is not float
        except TypeError:  # Protocols and TypedDicts can't be asked.
            return False

    def load(self, data: Any) -> Any:
        tag = tag_of(data)
        if is_named(data) and (not tag or self._answers_to(short_name(tag))):
            # A mark on the hooked class itself dates from before it had hooks.
            data = untagged(data) if hasattr(self._class, "model_fields") else unnamed(data)
        try:
            return self._structure(unescaped(data), self._annotation)
        except Exception as error:
            raise raised_by(f"the structure hook for {self.label}", error) from error

    def _answers_to(self, name: str) -> bool:
        if self._class is object:
            return name == self.label
        family = [self._class]
        for cls in family:
            if short_name(cls.__name__) == name:
                return True
            family.extend(type.__subclasses__(cls))
        return False


def alike(a: Any, b: Any) -> bool:
    """Equal, with the same types throughout. NaN is like NaN, and __eq__ is optional."""
    cls = type(a)
    if cls is not type(b):
        return cls is int and type(b) is float and a == b
    if a is b:
        return True
    if cls in (float, complex, Decimal):
        return str(a) == str(b) or bool(a == b)
    if cls in (list, tuple, deque):
        return len(a) == len(b) and all(map(alike, a, b))
    if cls is dict:
        return len(a) == len(b) and all(key in b and alike(a[key], b[key]) for key in a)
    try:
        if a == b:
            return True
    except (TypeError, ValueError):
        # Arrays and tables compare item by item. pandas has a method that compares the whole.
        if hasattr(cls, "equals") and a.equals(b) is True:
            return True
    if cls in JSON_KINDS or cls is bytes:
        return False
    # What copy.copy() would copy: the arguments, the state and any items.
    ours, theirs = (
        [list(part) if hasattr(part, "__next__") else part for part in x.__reduce_ex__(4)[1:]]
        for x in (a, b)
    )
    return alike(ours, theirs)

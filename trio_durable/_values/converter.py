"""The cattrs converter: strict hooks for every type, which the user's own hooks override."""

import enum
import pathlib
import types
import typing
from functools import partial
from typing import Any, Self

import cattrs

from .._errors import SerializationError
from .compiler import Build, BuiltInHook, Compiler
from .mismatch import Mismatch, Unstorable
from .table import TABLE, class_form
from .types.form import Form, Walk

DEFAULT_MAX_VALUE_BYTES = 16 * 1024 * 1024

# cattrs looks these up by class before it asks any hook factory.
_DISPATCHED_BY_CLASS = (str, bytes, int, float, pathlib.Path)


class _Hook(BuiltInHook):
    """Users' hooks call these through the converter, for the parts of a value.

    An annotation of ``...`` stands for any subclass of the class that the hook is registered for.
    """

    def __init__(self, build: Build, annotation: Any, converter: Any) -> None:
        self.build = build
        self._annotation = annotation
        self._converter: StrictConverter = converter
        self._forms: dict[Any, Form] = {}

    def _form(self, annotation: Any) -> Form:
        if annotation not in self._forms:
            try:
                form = Compiler(self._converter, class_form).form(annotation, build=self.build)
            except Unstorable as error:
                raise SerializationError(str(error)) from None
            self._forms[annotation] = form
        return self._forms[annotation]


class _Unstructure(_Hook):
    def __call__(self, value: Any) -> Any:
        form = self._form(type(value) if self._annotation is ... else self._annotation)
        try:
            return form.dump(value, Walk(self._converter.max_value_bytes))
        except Mismatch as mismatch:
            raise mismatch.explain("can't store the value")  # noqa: B904


class _Structure(_Hook):
    def __call__(self, data: Any, annotation: Any = None) -> Any:
        form = self._form(annotation if self._annotation is ... else self._annotation)
        try:
            return form.load(data)
        except Mismatch as mismatch:
            raise mismatch.explain(f"the value doesn't fit {form.label}")  # noqa: B904


class StrictConverter(cattrs.Converter):
    max_value_bytes = DEFAULT_MAX_VALUE_BYTES

    def install_strict_hooks(self) -> None:
        # cattrs asks the latest factory first, so the one that takes anything comes first here.
        for test, build in [(lambda _: True, class_form), *TABLE]:
            self.register_unstructure_hook_factory(test, partial(_Unstructure, build))
            self.register_structure_hook_factory(test, partial(_Structure, build))
        for cls in _DISPATCHED_BY_CLASS:
            self.register_structure_hook(cls, _Structure(class_form, ..., self))
            if cls not in (int, float):
                self.register_unstructure_hook(cls, _Unstructure(class_form, ..., self))
        # cattrs 25 looks enums up by class too.
        if not isinstance(self.get_structure_hook(enum.Enum), _Hook):
            self.register_structure_hook(enum.Enum, _Structure(class_form, ..., self))

    def register_structure_hook(self, cl: Any, func: Any = None) -> Any:
        # cattrs files a union's hook behind every factory, where ours would hide it.
        if func is not None and typing.get_origin(cl) in (typing.Union, types.UnionType):
            return self.register_structure_hook_func(lambda annotation: annotation == cl, func)
        return super().register_structure_hook(cl, func)

    def copy(self, *args: Any, **kwargs: Any) -> Self:
        twin = super().copy(*args, **kwargs)
        twin.max_value_bytes = self.max_value_bytes
        return twin


def make_converter(*, max_value_bytes: int = DEFAULT_MAX_VALUE_BYTES) -> cattrs.Converter:
    """Make a strict cattrs converter, to add hooks to and pass to ``open_engine``.

    It never coerces: a value comes back equal, with the same types, or is refused. Register
    hooks before the engine opens. A value that they don't give back equal is refused too.

    :param max_value_bytes: The most JSON that one result, one message or the arguments of one
        call may take. A larger value raises :exc:`LimitExceeded`.
    :raises ValueError: if ``max_value_bytes`` isn't a positive integer.
    """
    if type(max_value_bytes) is not int or max_value_bytes < 1:
        raise ValueError(f"max_value_bytes must be a positive integer, not {max_value_bytes!r}")
    converter = StrictConverter(forbid_extra_keys=True)
    converter.max_value_bytes = max_value_bytes
    converter.install_strict_hooks()
    return converter

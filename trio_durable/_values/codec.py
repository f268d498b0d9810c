"""Everything that the engine stores goes through one of these."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cattrs

from .._errors import SerializationError
from .annotations import show
from .compiler import Compiler
from .converter import StrictConverter, make_converter
from .data import to_json
from .errors.reader import read_error
from .errors.record import parse_error
from .errors.writer import write_error
from .shape import Shape, dump, write
from .signature import Signature, check_keywords
from .types.form import Mismatch, Unstorable, Walk
from .types.untyped import Untyped


class _Caches:
    def __init__(self, converter: cattrs.Converter) -> None:
        if not isinstance(converter, StrictConverter):
            raise TypeError(
                "converter must come from trio_durable.make_converter(), because other converters "
                f"silently change values; register your hooks on that (got {show(type(converter))})"
            )
        self.limit = converter.max_value_bytes
        self.compiler = Compiler(converter.user_hooks)
        self.untyped = Untyped(self.compiler.form)
        self.untyped_shape = Shape(self.untyped, self.limit)
        self.shapes: dict[Any, Shape] = {}


@functools.cache
def _default_caches() -> _Caches:
    return _Caches(make_converter())


class Codec:
    """Encodes and decodes with one converter's hooks and limit. Safe to share between threads.

    :raises TypeError: if the converter doesn't come from :func:`make_converter`.
    """

    def __init__(self, converter: cattrs.Converter | None = None) -> None:
        self._caches = _default_caches() if converter is None else _Caches(converter)

    def shape(self, annotation: Any) -> Shape:
        """:raises SerializationError: if values of this type can't be stored."""
        shapes = self._caches.shapes
        try:
            return shapes[annotation]
        except KeyError:
            return shapes.setdefault(annotation, self._new_shape(annotation))
        except TypeError:  # Annotated may carry something with no hash.
            return self._new_shape(annotation)

    def _new_shape(self, annotation: Any) -> Shape:
        try:
            return Shape(self._caches.compiler.form(annotation), self._caches.limit)
        except Unstorable as error:
            raise SerializationError(f"can't store {show(annotation)}: {error}") from None

    def signature(self, fn: Callable[..., Any], *, skip_first: bool, name: str) -> Signature:
        """:raises SerializationError: naming the parameter whose annotation can't be stored."""
        caches = self._caches
        return Signature(fn, caches.compiler, caches.limit, skip_first=skip_first, name=name)

    def encode_untyped(self, value: Any) -> bytes:
        """Encode by the value's own classes, for a reader that knows its type."""
        return self._caches.untyped_shape.encode(value)

    def encode_untyped_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        """Encode a call by name: keys "0", "1" and so on, then the keywords."""
        check_keywords(kwargs)
        data = {str(index): value for index, value in enumerate(args)} | dict(kwargs)
        walk = Walk(self._caches.limit)
        for key, value in data.items():
            try:
                data[key] = dump(self._caches.untyped, value, walk, trial=False)
            except Mismatch as mismatch:
                raise mismatch.explain(f"can't store argument {key!r}")  # noqa: B904
        return write(data, self._caches.limit)

    def encode_error(self, exc: BaseException) -> bytes:
        """Encode as much of an exception as can be stored, in bounded space. Never raises."""
        return to_json(write_error(exc, self._caches.compiler.form))

    def decode_error(self, data: bytes) -> Exception:
        """A new exception of the stored class, or a RemoteError if that class isn't loaded.

        :raises SerializationError: if the bytes aren't a stored exception.
        """
        return read_error(parse_error(data), self._caches.compiler.form)

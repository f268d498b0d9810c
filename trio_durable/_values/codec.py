"""Everything that the engine stores goes through one of these."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cattrs

from .._errors import SerializationError
from . import tags
from .annotations import show
from .compiler import Compiler
from .converter import StrictConverter, make_converter
from .errors import ErrorReader, parse_error, write_error
from .form import Reading, Walk, load
from .refusals import Mismatch, Unstorable
from .shape import Shape, dump, same_value
from .signature import Signature, call_tag, check_keywords, same_untyped_arguments
from .tags import parse, tag_of, tagged, to_json


@functools.cache
def _default_compiler() -> Compiler:
    """Codecs without hooks share it, so that each type is compiled once."""
    return Compiler(make_converter())


class Codec:
    """Encodes and decodes with one converter's hooks and limit. Safe to share between threads.

    :raises TypeError: if the converter doesn't come from :func:`make_converter`.
    """

    def __init__(self, converter: cattrs.Converter | None = None) -> None:
        if not isinstance(converter, StrictConverter | None):
            raise TypeError(
                "converter must come from trio_durable.make_converter(), because other converters "
                f"silently change values; register your hooks on that (got {show(type(converter))})"
            )
        self._compiler = _default_compiler() if converter is None else Compiler(converter)
        self._untyped, self._limit = self._compiler.untyped, self._compiler.limit
        self._untyped_shape = Shape(self._untyped, self._limit)
        self._shapes: dict[Any, Shape] = {}

    def shape(self, annotation: Any) -> Shape:
        """:raises SerializationError: if values of this type can't be stored."""
        try:
            return self._shapes[annotation]
        except KeyError:
            return self._shapes.setdefault(annotation, self._new_shape(annotation))
        except TypeError:  # Annotated may carry something with no hash.
            return self._new_shape(annotation)

    def _new_shape(self, annotation: Any) -> Shape:
        try:
            return Shape(self._compiler.form(annotation), self._limit)
        except Unstorable as error:
            raise SerializationError(f"can't store {show(annotation)}: {error}") from None

    def signature(
        self, fn: Callable[..., Any], *, skip_first: bool, name: str, aliases: Sequence[str] = ()
    ) -> Signature:
        """:raises SerializationError: naming the parameter whose annotation can't be stored."""
        return Signature(self._compiler, fn, skip_first, name, aliases)

    def encode_untyped(self, value: Any) -> bytes:
        """Encode by the value's own classes, for a reader that knows its type."""
        return self._untyped_shape.encode(value)

    def encode_untyped_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        """Encode a call by name: keys "0", "1" and so on, then the keywords."""
        check_keywords(kwargs)
        data = {str(index): value for index, value in enumerate(args)} | dict(kwargs)
        walk = Walk(self._limit)
        for key, value in data.items():
            try:
                data[key] = dump(self._untyped, value, walk, verify=False)
            except Mismatch as mismatch:
                raise mismatch.explain(f"can't store argument {key!r}")  # noqa: B904
        return walk.write(tagged(call_tag(data, len(args), kwargs), data) if kwargs else data)

    def same_untyped(self, stored: bytes, current: bytes, *, replay: bool = True) -> bool:
        """Whether stored bytes mean the same as those that this codec has just encoded.

        Objects are compared by value, as in `Signature.same`, and the rest as data.
        """
        same_object = functools.partial(self._same_object, replay)
        return stored == current or tags.same_data(parse(stored), parse(current), same_object)

    def same_untyped_arguments(self, stored: bytes, current: bytes) -> bool:
        """The same for two starts of a function that isn't known here."""
        same = functools.partial(
            tags.same_data, same_object=functools.partial(self._same_object, False)
        )
        return same_untyped_arguments(stored, current, same)

    def _same_object(self, replay: bool, old: Any, new: Any) -> bool:
        if tags.member_of(new) and not tags.member_of(old):
            return False  # Any of the enums might read a bare value as a member of that name.
        for form in self._untyped.written.get(tags.short_name(tag_of(new) or ""), ()):
            with contextlib.suppress(Mismatch):
                a, b = (load(form, data, Reading(is_ours=replay)) for data in (old, new))
                if same_value(form, self._limit, a, b, old if replay else None):
                    return True
        return False

    def encode_error(self, exc: BaseException) -> bytes:
        """Encode as much of an exception as can be stored, in bounded space. Never raises."""
        return to_json(write_error(exc, self._compiler.form))

    def decode_error(self, data: bytes) -> Exception:
        """A new exception of the stored class, or a RemoteError if that class isn't loaded.

        :raises SerializationError: if the bytes aren't a stored exception.
        """
        return ErrorReader(self._compiler.form).read(parse_error(data))

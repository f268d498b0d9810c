"""Forms of numpy's arrays and scalars."""

import contextlib
import math
import operator
from typing import Any, get_args, get_origin

import numpy
from numpy.lib.format import descr_to_dtype

from .annotations import origin_of
from .form import Form, Walk, as_builtin
from .refusals import Mismatch, Unstorable, brief
from .scalars import SCALARS
from .tags import bare, from_json, to_json
from .untyped import PLAIN

_BYTES = SCALARS[bytes]
_ITEMS = {"b": bool, "i": int, "u": int, "f": float, "c": complex, "U": str, "S": bytes}


def numpy_form(annotation: Any) -> Form:
    cls = origin_of(annotation)
    if cls is numpy.ndarray:
        dtype = (*get_args(annotation), Any, Any)[1]
        declared = (*get_args(dtype), numpy.generic)[0]
        options = [origin_of(each) for each in _members(declared)]
        known = all(isinstance(each, type) and issubclass(each, numpy.generic) for each in options)
        return Array(tuple(options) if known else (numpy.generic,))
    if cls not in numpy.sctypeDict.values() or numpy.dtype(cls).kind not in _ITEMS:
        raise Unstorable(f"numpy's {cls.__name__} can't be stored; declare an array or a builtin")
    return Scalar(cls)


def _members(annotation: Any) -> tuple[Any, ...]:
    is_class = isinstance(origin := get_origin(annotation), type) and origin.__module__ == "numpy"
    return (annotation,) if is_class else get_args(annotation) or (annotation,)


class Scalar(Form):
    """A declared numpy scalar, which is stored as the builtin and comes back as itself."""

    def __init__(self, cls: type) -> None:
        self._builtin = SCALARS[_ITEMS[numpy.dtype(cls).kind]]
        super().__init__(cls.__name__, [cls], self._builtin.kinds)

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) not in self.classes:
            raise self.unexpected(value)
        return self._builtin.dump(as_builtin(value), walk)

    def load(self, data: Any) -> Any:
        try:
            with numpy.errstate(over="raise"):
                return self.classes[0](self._builtin.load(data))
        except ArithmeticError:
            raise self.unexpected(data) from None


class Array(Form):
    """The dtype, the shape and the raw bytes, so that every bit comes back."""

    def __init__(self, scalars: tuple[type, ...]) -> None:
        self._scalars = scalars
        names = " | ".join(scalar.__name__ for scalar in scalars)
        label = "ndarray" if scalars == (numpy.generic,) else f"ndarray[{names}]"
        super().__init__(label, [numpy.ndarray], [dict])

    def _check(self, dtype: Any) -> None:
        if dtype.hasobject:
            raise Mismatch("an array of Python objects can't be stored; pass array.tolist()")
        # Two classes can be one dtype, as longlong and int64 are.
        if not any(
            issubclass(dtype.type, each) or (each in numpy.sctypeDict.values() and dtype == each)
            for each in self._scalars
        ):
            problem = f"expected {self.label}, got an array of {dtype}; convert it with astype()"
            raise Mismatch(problem)

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is not numpy.ndarray:
            raise self.unexpected(value)
        self._check(value.dtype)
        if value.nbytes > walk.room:  # Before a view of few bytes is written out in full.
            walk.charge(value.nbytes)
        if value.dtype.names:  # The gaps between its fields hold whatever was in that memory.
            value = _copy_fields(value, numpy.zeros(value.shape, value.dtype))
        content = _BYTES.dump(value.tobytes(), walk)
        return {"dtype": _dump_dtype(value.dtype), "shape": list(value.shape), "bytes": content}

    def load(self, data: Any) -> Any:
        data = bare(data)
        try:
            return self._from_list(PLAIN.load(data)) if type(data) is list else self._read(**data)
        except (TypeError, ValueError, ArithmeticError, LookupError, SyntaxError):
            raise self.unexpected(data) from None

    def _read(self, dtype: Any, shape: list[int], bytes: str) -> Any:
        dtype = _load_dtype(dtype)
        self._check(dtype)
        content = bytearray(_BYTES.load(bytes))
        if len(content) != dtype.itemsize * math.prod(map(int.__index__, shape)):
            raise ValueError(shape)
        return numpy.ndarray(shape, dtype, content)

    def _from_list(self, items: list[Any]) -> Any:
        """Nested lists from outside. A fraction is never cut to an integer."""
        found = numpy.array(items)
        if found.dtype.kind == "U" and to_json(found.tolist()) != to_json(items):
            raise ValueError("numbers among text")
        wanted = self._scalars[0]
        if wanted in numpy.sctypeDict.values() and found.dtype.kind in "iuf":
            kind = numpy.dtype(wanted).kind
            if kind in "fc" or (kind in "iu" and found.dtype.kind != "f") or not found.size:
                with numpy.errstate(over="raise"):
                    found = numpy.array(items, wanted)
        self._check(found.dtype)
        return found


def _copy_fields(source: Any, target: Any) -> Any:
    """One at a time, since numpy may copy the gaps along with a whole record."""
    for name in source.dtype.names or ():
        _copy_fields(source[name], target[name])
    if not source.dtype.names:
        target[...] = source
    return target


def _dump_dtype(dtype: Any) -> Any:
    """The first description that gives the dtype back, beginning with that of numpy's files."""
    for describe in (_descr, operator.attrgetter("name"), _layout):
        with contextlib.suppress(TypeError, ValueError, Mismatch):
            copy = _load_dtype(data := describe(dtype))
            if copy == dtype and _leaves(copy) == _leaves(dtype):
                return data
    raise Mismatch(f"an array of {dtype} can't be stored; convert it with astype()")


def _leaves(dtype: Any) -> list[Any]:
    """Another package's dtype, such as bfloat16, may equal raw bytes. Its name doesn't."""
    dtype = dtype.base
    return [_leaves(dtype[name]) for name in dtype.names] if dtype.names else [dtype.name]


def _descr(dtype: Any) -> Any:
    return from_json(to_json(dtype.descr)) if dtype.names is not None else dtype.str


def _layout(dtype: Any) -> Any:
    """Fields that are out of order, overlap, or have dtypes that only a name describes."""
    places = [(name, *dtype.fields[name][:2]) for name in dtype.names]
    fields = [[name, _dump_dtype(each.base), list(each.shape), at] for name, each, at in places]
    return {"fields": fields, "itemsize": dtype.itemsize}


def _load_dtype(data: Any) -> Any:
    if type(data) is not dict:
        try:
            return descr_to_dtype(_as_descr(data))
        except TypeError:
            problem = f"the dtype {brief(data)} isn't known; import its package first"
            raise Mismatch(problem) from None
    names, _, _, offsets = zip(*data["fields"], strict=True)
    formats = [(_load_dtype(each), tuple(shape)) for _, each, shape, _ in data["fields"]]
    layout: Any = {"names": names, "formats": formats, "offsets": offsets}
    return numpy.dtype(layout | {"itemsize": data["itemsize"]})


def _as_descr(data: Any) -> Any:
    """A structured dtype's fields are tuples of a name, a dtype and perhaps a shape."""
    if type(data) is str:
        return data
    return [
        (name if type(name) is str else tuple(name), _as_descr(dtype), *map(tuple, shape))
        for name, dtype, *shape in data
    ]

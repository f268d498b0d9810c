"""Passing one step's result to the next, without encoding it again and decoding that.

A *twin* is a private copy of a value that has just been decoded. Its containers are its own, and it
shares the immutable parts. While every part of the value is still the very one that the twin has,
the value has the same bytes as before, and the twin is what those bytes decode to.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import attrs

from .containers import Entries, Items
from .form import Form, Unchecked, actual, all_parts, compiled
from .records import Record
from .scalars import NONE, Choice, Flags, Text, Verbatim
from .unions import Union

#: One function makes a twin. The other tells whether a value is still as its twin is.
Twinning = tuple[Callable[[Any], Any], Callable[[Any, Any], bool]]

_SHARED: Twinning = (lambda value: value), operator.is_
_SOURCE = """
def copy(value):
    {reads}
    return {constructor}
def same(value, twin):
    try: return {tests}
    except (AttributeError, KeyError): return False
"""


@attrs.define
class Twin:
    _form: Form
    _same: Callable[[Any, Any], bool]
    data: bytes
    value: Any

    def stands_for(self, form: Form, value: Any) -> bool:
        return form is self._form and self._same(value, self.value)


def twinning(form: Form) -> Twinning | None:
    """None if the form's values hold nothing, or could hold something that a twin can't follow."""
    with contextlib.suppress(LookupError):
        return None if (found := _twinning(form, {})) is _SHARED else found
    return None


def _twinning(form: Form, known: dict[Form, Twinning | None]) -> Twinning:
    if (form := actual(form)) not in known:
        known[form] = None  # A recursive type meets this.
        known[form] = _SHARED if all(map(_is_immutable, all_parts(form))) else _made(form, known)
    if (found := known[form]) is None:
        raise LookupError(form.label)
    return found


def _is_immutable(form: Form) -> bool:
    is_leaf = isinstance(form, Verbatim | Text | Choice | Flags) and bytearray not in form.classes
    return is_leaf or isinstance(form, Union | Unchecked)


def _made(form: Form, known: dict[Form, Twinning | None]) -> Twinning | None:
    if isinstance(form, Unchecked):
        return _twinning(form.inner, known)
    if isinstance(form, Union) and len(others := set(form.members) - {NONE}) == 1:
        copy, same = _twinning(others.pop(), known)
        return (
            lambda a: None if a is None else copy(a),
            lambda a, b: a is None if b is None else same(a, b),
        )
    if isinstance(form, Items) and (cls := form.cls) in (list, tuple):
        copy, same = _twinning(form.item, known)
        return (
            lambda a: cls(map(copy, a)),
            lambda a, b: type(a) is cls and len(a) == len(b) and all(map(same, a, b)),
        )
    if isinstance(form, Entries) and form.cls is dict and _twinning(form.key, known) is _SHARED:
        copy, same = _twinning(form.item, known)
        return (
            lambda a: {key: copy(item) for key, item in a.items()},
            lambda a, b: (
                type(a) is dict
                and len(a) == len(b)
                and all(map(operator.is_, a, b))
                and all(map(same, a.values(), b.values()))
            ),
        )
    if isinstance(form, Record) and form.constructor and not (form.runs_user_code or form.extra):
        return _generated(form, known)
    return None


def _generated(form: Record, known: dict[Form, Twinning | None]) -> Twinning:
    names: dict[str, Any] = {"self": form, "cls": form.cls}
    reads, tests = [], ["type(value) is cls"]
    if form.validates:
        reads.append("given = value.__pydantic_fields_set__")
        tests.append("value.__pydantic_fields_set__ == twin.__pydantic_fields_set__")
        tests.append("not value.__pydantic_extra__")
    for index, (name, field) in enumerate(form.fields.items()):
        a, b = (form.read.format(it, name) for it in ("value", "twin"))
        names[f"copy{index}"], names[f"same{index}"] = pair = _twinning(field.form, known)
        reads.append(f"v{index} = {a}" if pair is _SHARED else f"v{index} = copy{index}({a})")
        tests.append(f"{a} is {b}" if pair is _SHARED else f"same{index}({a}, {b})")
    source = _SOURCE.format(
        reads="; ".join(reads), constructor=form.constructor, tests=" and ".join(tests)
    )
    names = compiled(f"twin of {form.label}", source, **names)
    return names["copy"], names["same"]

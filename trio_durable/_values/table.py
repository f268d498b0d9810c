"""Which form each kind of annotation gets. The converter dispatches on this table."""

import collections
import collections.abc as abc
import contextlib
import datetime as dt
import enum
import pathlib
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal, TypeVar, get_args, get_origin
from zoneinfo import ZoneInfo

import typing_extensions as extensions

from .annotations import ALIASES, DefaultOf, Scope, alias_value, resolve, show
from .compiler import Build, Compiler
from .data import TAG
from .errors.form import ErrorForm
from .fields import has_fields, only_assigns_fields, typed_fields
from .mismatch import Mismatch, Unstorable
from .types.containers import DefaultEntries, Entries, Items, Members, Row
from .types.form import Form, Walk
from .types.lenient import Converting, Hidden, Lenient
from .types.records import Field, Keys, Record
from .types.scalars import INT, NONE, SCALARS, Choice, enum_form, is_json_scalar
from .types.unchecked import Defaulted
from .types.untyped import PLAIN

# The concrete classes that may be passed for an abstract one.
_CONCRETE: dict[Any, tuple[Any, ...]] = {
    abc.Iterable: (list, tuple, set, frozenset),
    abc.Collection: (list, tuple, set, frozenset),
    abc.Sequence: (list, tuple),
    abc.MutableSequence: (list,),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
    abc.Mapping: (dict,),
    abc.MutableMapping: (dict,),
    pathlib.Path: (pathlib.PosixPath,),
    pathlib.PurePath: (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    dt.tzinfo: (dt.timezone, ZoneInfo),
}
_CONTAINERS = (list, tuple, collections.deque, set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_QUALIFIERS = (Final, extensions.Required, extensions.NotRequired, extensions.ReadOnly)


def _origin(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def _knows_pydantic(thing: Any) -> bool:
    return hasattr(thing, "__get_pydantic_core_schema__")


def class_form(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    """The form of whatever no row of the table claims."""
    cls = _origin(annotation)
    if not isinstance(cls, type):
        raise Unstorable(f"{show(annotation)} isn't a type that can be stored")
    if cls in _CONCRETE:
        label = _label(compiler, annotation, scope)
        args = get_args(annotation)
        return compiler.union(
            [lambda c=c: _concrete(compiler, c, args, scope) for c in _CONCRETE[cls]], label
        )
    is_special = issubclass(cls, enum.Enum | BaseException)
    if extensions.is_typeddict(cls) or (has_fields(cls) and not is_special):
        return _record(compiler, annotation, scope)
    # The user has imported these packages, or there would be no such class.
    if _knows_pydantic(cls) and not is_special:
        from .extras.pydantic_types import pydantic_form

        return pydantic_form(compiler, annotation, scope.within(in_class=True))
    if cls.__module__ == "numpy" and not is_special:
        from .extras.arrays import numpy_form

        return numpy_form(annotation)
    return _concrete(compiler, cls, get_args(annotation), scope)


def _concrete(compiler: Compiler, cls: type, args: tuple[Any, ...], scope: Scope) -> Form:
    first, second = (*args, Any, Any)[:2]
    if cls in SCALARS:
        return SCALARS[cls]
    if cls in _CONTAINERS:
        return (Members if cls in (set, frozenset) else Items)(cls, compiler.part(first, scope))
    if cls in _MAPPINGS:
        key = compiler.part(first, scope)
        item = INT if cls is collections.Counter else compiler.part(second, scope)
        return (
            DefaultEntries(key, item) if cls is collections.defaultdict else Entries(cls, key, item)
        )
    if issubclass(cls, enum.Enum):
        return enum_form(cls)
    if issubclass(cls, BaseException):
        return ErrorForm(cls, compiler.form)
    raise Unstorable(
        f"{cls.__name__} can't be stored; use a dataclass, an attrs class or a pydantic model, or "
        "register hooks for it on a converter from make_converter()"
    )


def _label(compiler: Compiler, annotation: Any, scope: Scope) -> str:
    labels = ", ".join(compiler.part(arg, scope).label for arg in get_args(annotation))
    return f"{_origin(annotation).__name__}[{labels}]" if labels else _origin(annotation).__name__


def _record(compiler: Compiler, annotation: Any, scope: Scope, *, partial: bool = False) -> Form:
    """If ``partial``, a field that has a default is left out if its type can't be stored."""
    cls, label, fields = _origin(annotation), _label(compiler, annotation, scope), []
    in_class = scope.in_class or not extensions.is_typeddict(cls)
    for field, hint, written_in in typed_fields(annotation):
        try:
            if field.name == TAG:
                raise Unstorable("the name is reserved")
            build = _hidden if field.hidden else Compiler.part
            form = build(compiler, hint, written_in.within(in_class=in_class))
        except Unstorable as error:
            if partial and not field.required:
                continue
            raise Unstorable(f"in {cls.__name__}.{field.name}, {error}") from None
        fields.append(Field(field.name, form, field.required, field.keyword, field.generated))
    if extensions.is_typeddict(cls):
        return Keys(label, dict, fields)
    return Record(label, cls, fields, runs_user_code=partial or not only_assigns_fields(cls))


def _hidden(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    try:
        form = compiler.part(annotation, scope)
    except Unstorable:
        # A library keeps its working state in such a field, and any release may add to that.
        if not (isinstance(cls := _origin(annotation), type) and has_fields(cls)):
            raise
        form = _record(compiler, annotation, scope, partial=True)
    return Hidden(form, compiler.untyped)


def _is_row(annotation: Any) -> bool:
    is_bare = annotation is typing.Tuple  # noqa: UP006
    return get_origin(annotation) is tuple and not is_bare and ... not in get_args(annotation)


def _row(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    return Row([compiler.part(item, scope) for item in get_args(annotation)])


def _union(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    members = get_args(annotation)
    if isinstance(annotation, TypeVar):
        members = annotation.__constraints__ or (annotation.__bound__ or Any,)
        if members == (Any,):
            # The reader may know the type argument, and so expect data with no class's name.
            return compiler.part(Any, scope.within(in_class=False))
    return compiler.union([lambda m=m: compiler.part(m, scope) for m in members])


def _literal(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    values, options = get_args(annotation), []
    for value in values:
        try:
            data = _concrete(compiler, type(value), (), scope).dump(value, Walk(2**20))
        except Mismatch as mismatch:
            raise Unstorable(mismatch.problem) from None
        if not is_json_scalar(data):
            raise Unstorable(f"this {type(value).__name__} can't be stored in a Literal")
        options.append((value, data))
    return Choice(f"Literal[{', '.join(sorted(map(repr, values)))}]", options)


def _annotated(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    base, *notes = get_args(annotation)
    variable = next((note.variable for note in notes if type(note) is DefaultOf), None)
    try:
        form = compiler.part(base, scope)
    except Unstorable:
        if variable is not None:
            return compiler.part(variable, scope)
        if not any(map(_knows_pydantic, notes)):
            raise
        from .extras.pydantic_types import pydantic_form

        form = pydantic_form(compiler, annotation, scope)
    is_lenient = any(note is Lenient or type(note) is Lenient for note in notes)
    form = Converting(form, compiler.untyped) if is_lenient else form
    if variable is not None:
        with contextlib.suppress(Unstorable):
            return Defaulted(form, compiler.part(variable, scope))
    return form


def _same_as(other: Callable[[Any, Scope], Any]) -> Build:
    return lambda compiler, annotation, scope: compiler.part(other(annotation, scope), scope)


def _alias(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    value, written_in = alias_value(_origin(annotation), get_args(annotation))
    return compiler.part(value, written_in.within(in_class=scope.in_class))


def _any(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    return compiler.described if scope.in_class else PLAIN


#: A test of an annotation, and how to build its form. No annotation passes two tests.
TABLE: list[tuple[Callable[[Any], bool], Build]] = [
    (lambda t: t in (None, typing.NoReturn, typing.Never), lambda *_: NONE),
    (lambda t: t in (Any, object, Final, extensions.Any), _any),
    (lambda t: t is typing.LiteralString, _same_as(lambda *_: str)),
    (lambda t: isinstance(t, str | typing.ForwardRef), _same_as(resolve)),
    (lambda t: isinstance(t, typing.NewType), _same_as(lambda t, _: t.__supertype__)),
    (lambda t: get_origin(t) in _QUALIFIERS, _same_as(lambda t, _: get_args(t)[0])),
    (lambda t: get_origin(t) is Annotated, _annotated),
    (lambda t: get_origin(t) in (typing.Union, types.UnionType), _union),
    (lambda t: isinstance(t, TypeVar), _union),
    (lambda t: get_origin(t) is Literal, _literal),
    (lambda t: isinstance(_origin(t), ALIASES), _alias),
    (_is_row, _row),
]

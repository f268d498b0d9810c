"""Which form each kind of annotation gets, as hooks on a cattrs converter that users override."""

import collections
import collections.abc as abc
import contextlib
import datetime as dt
import enum
import pathlib
import types
import typing
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Final, Literal, Self, TypeVar, get_args, get_origin
from zoneinfo import ZoneInfo

import attrs
import cattrs
import typing_extensions as extensions

from . import tags
from .annotations import (
    ALIASES,
    DefaultOf,
    Scope,
    alias_value,
    extra_items,
    has_fields,
    only_assigns_fields,
    origin_of,
    resolve,
    show,
    typed_fields,
)
from .compiler import Build, BuiltInHook, Compiler
from .containers import DefaultEntries, Entries, FixedTuple, Items, Members
from .errors import ErrorForm
from .form import Defaulted, Form, Walk
from .lenient import Converting, Hidden, Lenient
from .records import Record, TypedKeys
from .refusals import Mismatch, Unstorable
from .scalars import INT, NONE, SCALARS, Choice, Singleton, enum_form, is_json_scalar
from .tags import TAG
from .untyped import PLAIN, Subclasses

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


def _knows_pydantic(thing: Any) -> bool:
    return hasattr(thing, "__get_pydantic_core_schema__")


def class_form(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    """The form of whatever no row of the table claims."""
    cls, args = origin_of(annotation), get_args(annotation)
    if not isinstance(cls, type):
        raise Unstorable(f"{show(annotation)} isn't a type that can be stored")
    if cls in _CONCRETE:
        members = [partial(_concrete, compiler, each, args, scope) for each in _CONCRETE[cls]]
        return compiler.union(members, _label(compiler, annotation, scope))
    if issubclass(cls, enum.Enum | BaseException):
        return _concrete(compiler, cls, args, scope)
    if extensions.is_typeddict(cls) or has_fields(cls):
        return _record(compiler, annotation, scope)
    # The user has imported these packages, or there would be no such class.
    if _knows_pydantic(cls):
        from .models import pydantic_form

        return pydantic_form(compiler, annotation, scope.within(in_class=True))
    if cls.__module__ == "numpy":
        from .arrays import numpy_form

        return numpy_form(annotation)
    return _concrete(compiler, cls, args, scope)


def _concrete(compiler: Compiler, cls: type, args: tuple[Any, ...], scope: Scope) -> Form:
    first, second = (*args, Any, Any)[:2]
    if cls in SCALARS:
        return SCALARS[cls]
    if cls in _CONTAINERS:
        return (Members if cls in (set, frozenset) else Items)(cls, compiler.part(first, scope))
    if cls in _MAPPINGS:
        key = compiler.part(first, scope)
        item = INT if cls is collections.Counter else compiler.part(second, scope)
        return (DefaultEntries if cls is collections.defaultdict else Entries)(cls, key, item)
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
    return (
        f"{origin_of(annotation).__name__}[{labels}]" if labels else origin_of(annotation).__name__
    )


def _record(compiler: Compiler, annotation: Any, scope: Scope, *, partial: bool = False) -> Form:
    """If ``partial``, a field that has a default is left out if its type can't be stored."""
    cls, label, fields = origin_of(annotation), _label(compiler, annotation, scope), []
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
        fields.append(attrs.evolve(field, form=form))
    if extensions.is_typeddict(cls):
        extra, written_in = extra_items(annotation)
        within = written_in.within(in_class=in_class)
        return TypedKeys(label, cls, fields, extra and compiler.part(extra, within))
    record = Record(label, cls, fields, None)
    record.runs_user_code = partial or not only_assigns_fields(cls)
    return record


def _hidden(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    try:
        form = compiler.part(annotation, scope)
    except Unstorable:
        # A library keeps its working state in such a field, and any release may add to that.
        if not (isinstance(cls := origin_of(annotation), type) and has_fields(cls)):
            raise
        form = _record(compiler, annotation, scope, partial=True)
    return Hidden(form, compiler.untyped)


def _is_row(annotation: Any) -> bool:
    is_bare = annotation is typing.Tuple  # noqa: UP006
    return get_origin(annotation) is tuple and not is_bare and ... not in get_args(annotation)


def _row(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    return FixedTuple([compiler.part(item, scope) for item in get_args(annotation)])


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
        if not is_json_scalar(tags.by_value(data)):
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
        from .models import pydantic_form

        form = pydantic_form(compiler, annotation, scope)
    if isinstance(base := form, Record) and any(
        _knows_pydantic(n) and hasattr(n, "func") for n in notes
    ):
        subclasses = Subclasses(base, compiler.described)
        form = compiler.union([lambda: base, lambda: subclasses], base.label)
    is_lenient = any(note is Lenient or type(note) is Lenient for note in notes)
    form = Converting(form, compiler.untyped) if is_lenient else form
    if variable is not None:
        with contextlib.suppress(Unstorable):
            return Defaulted(form, compiler.part(variable, scope))
    return form


def _same_as(other: Callable[[Any, Scope], Any]) -> Build:
    return lambda compiler, annotation, scope: compiler.part(other(annotation, scope), scope)


def _alias(compiler: Compiler, annotation: Any, scope: Scope) -> Form:
    value, written_in = alias_value(origin_of(annotation), get_args(annotation))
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
    (lambda t: isinstance(origin_of(t), ALIASES), _alias),
    (lambda t: isinstance(t, extensions.Sentinel), lambda _, t, __: Singleton(t)),
    (_is_row, _row),
]


DEFAULT_MAX_VALUE_BYTES = 16 * 1024 * 1024


class StrictConverter(cattrs.Converter):
    max_value_bytes = DEFAULT_MAX_VALUE_BYTES
    #: Builds a class as if it had no hooks, which shows what fields it has.
    class_form = staticmethod(class_form)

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

    Your hooks replace the built-in handling of a type. A structure hook gets its data as it is
    after a trip through JSON, except that NaN and integers of any size stay intact. Hook factories
    work too, as do cattrs's strategies ``include_subclasses``, ``configure_tagged_union`` and
    ``use_class_methods``.

    :param max_value_bytes: The most JSON that one result, one message or the arguments of one
        call may take. A larger value raises :exc:`LimitExceeded`, but one that is already stored
        stays readable.
    :raises ValueError: if ``max_value_bytes`` isn't a positive integer.
    """
    if type(max_value_bytes) is not int or max_value_bytes < 1:
        raise ValueError(f"max_value_bytes must be a positive integer, not {max_value_bytes!r}")
    converter = StrictConverter(forbid_extra_keys=True)
    converter.max_value_bytes = max_value_bytes
    # cattrs asks the latest factory first, so the one that takes anything comes first here.
    for test, build in [(lambda _: True, class_form), *TABLE]:
        converter.register_unstructure_hook_factory(test, partial(BuiltInHook, build, True))
        converter.register_structure_hook_factory(test, partial(BuiltInHook, build, False))
    for cls in (str, bytes, int, float, pathlib.Path):  # It looks these up before any factory.
        converter.register_structure_hook(cls, BuiltInHook(class_form, False, ..., converter))
        if cls not in (int, float):
            converter.register_unstructure_hook(cls, BuiltInHook(class_form, True, ..., converter))
    return converter

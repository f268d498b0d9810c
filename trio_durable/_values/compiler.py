"""From annotations to forms."""

import collections
import collections.abc as abc
import datetime as dt
import enum
import pathlib
import threading
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Final, Literal, TypeVar, get_args, get_origin
from zoneinfo import ZoneInfo

import typing_extensions as extensions

from .annotations import (
    ALIASES,
    Scope,
    alias_value,
    has_fields,
    only_assigns_fields,
    resolve,
    show,
    typed_fields,
)
from .data import TAG
from .errors.form import ErrorForm
from .types.containers import DefaultEntries, Entries, Items, Members, Row
from .types.form import Deferred, Form, Mismatch, Unstorable, Walk
from .types.hooks import Hooked
from .types.records import Field, Keys, Record
from .types.scalars import INT, NONE, SCALARS, Choice, enum_form, is_json_scalar
from .types.unions import Union
from .types.untyped import PLAIN, Untyped


class Hooks(typing.NamedTuple):
    unstructure: Callable[[Any], Any]
    structure: Callable[[Any, Any], Any]
    #: The name of the one that the user left to us, if any.
    built_in: str | None = None


_NOWHERE = Scope()
_TRANSPARENT = (Annotated, Final, extensions.Required, extensions.NotRequired, extensions.ReadOnly)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)

# The concrete classes that may be passed for an abstract one.
_CONCRETE: dict[Any, tuple[type, ...]] = {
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


class Compiler:
    """Builds forms and remembers them. Safe to share between threads."""

    def __init__(self, user_hooks: Callable[[Any], Hooks | None]) -> None:
        self._user_hooks = user_hooks
        self._lock = threading.RLock()
        self._forms: dict[Any, Form] = {}
        # These join the cache only once the whole annotation has proved storable.
        self._pending: dict[Any, Form] = {}
        self._unlinked: list[Union] = []
        self._hook_output = Untyped(self.form, from_hook=True)

    def form(self, annotation: Any, scope: Scope = _NOWHERE, *, hooked: bool = True) -> Form:
        """Raises Unstorable. With ``hooked=False``, hooks for the type itself are passed over."""
        with self._lock:
            outer = self._pending, self._unlinked
            self._pending, self._unlinked = {}, []
            try:
                form = (self._part if hooked else self._build)(annotation, scope)
                for union in self._unlinked:
                    union.link()
                self._forms |= self._pending
            except RecursionError:
                raise Unstorable(f"{show(annotation)} expands without end") from None
            finally:
                self._pending, self._unlinked = outer
        return form

    def _part(self, annotation: Any, scope: Scope) -> Form:
        if annotation is typing.Self and scope.owner is not None:
            annotation = scope.owner
        key = (
            (annotation, scope.owner, id(scope.module)) if _is_relative(annotation) else annotation
        )
        try:
            known = self._forms.get(key) or self._pending.get(key)
        except TypeError:  # Annotated may carry anything.
            return self._build(annotation, scope)
        if known is not None:
            return known
        deferred = self._pending[key] = Deferred(show(get_origin(annotation) or annotation))
        hooks = self._user_hooks(annotation)
        if hooks is None:
            form = self._build(annotation, scope)
        else:
            form = self._hooked(annotation, scope, hooks)
        if form is deferred:
            raise Unstorable(f"{show(annotation)} is defined as itself")
        deferred.target = self._pending[key] = form
        return form

    def _hooked(self, annotation: Any, scope: Scope, hooks: Hooks) -> Form:
        if hooks.built_in:
            try:
                self._build(annotation, scope)
            except Unstorable as error:
                raise Unstorable(
                    f"{show(annotation)} has no {hooks.built_in} hook, and without one {error}"
                ) from None
        return Hooked(annotation, hooks.unstructure, hooks.structure, self._hook_output)

    def _build(self, annotation: Any, scope: Scope) -> Form:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if annotation is None or annotation in (typing.NoReturn, typing.Never):
            return NONE
        if annotation in (Any, object, Final, extensions.Any):
            return PLAIN
        if annotation is typing.LiteralString:
            return self._part(str, scope)
        if isinstance(annotation, str | typing.ForwardRef):
            return self._part(resolve(annotation, scope), scope)
        if isinstance(annotation, typing.NewType):
            return self._part(annotation.__supertype__, scope)
        if isinstance(annotation, TypeVar):
            options = annotation.__constraints__ or (annotation.__bound__ or Any,)
            return self._union([self._part(option, scope) for option in options])
        if origin in _TRANSPARENT and args:
            return self._part(args[0], scope)
        if origin in (typing.Union, types.UnionType):
            return self._union([self._part(member, scope) for member in args])
        if origin is Literal:
            return self._literal(args)
        if isinstance(origin, ALIASES):
            return self._part(*alias_value(origin, args))
        if not isinstance(origin, type):
            raise Unstorable(f"{show(annotation)} isn't a type that can be stored")
        if origin in _CONCRETE:
            forms = [self._concrete(cls, args, scope) for cls in _CONCRETE[origin]]
            return self._union(forms, self._label(origin, args, scope))
        if origin is tuple and annotation not in (tuple, typing.Tuple) and ... not in args:  # noqa: UP006
            return Row([self._part(item, scope) for item in args])
        if extensions.is_typeddict(origin) or (has_fields(origin) and not _is_special(origin)):
            return self._record(annotation, scope)
        return self._concrete(origin, args, scope)

    def _concrete(self, cls: type, args: tuple[Any, ...], scope: Scope) -> Form:
        if cls in SCALARS:
            return SCALARS[cls]
        if issubclass(cls, enum.Enum):
            return enum_form(cls)
        if issubclass(cls, BaseException):
            return ErrorForm(cls, self.form)
        first, second = (*args, Any, Any)[:2]
        if cls in (list, tuple, collections.deque):
            return Items(cls, self._part(first, scope))
        if cls in (set, frozenset):
            return Members(cls, self._part(first, scope))
        if cls in _MAPPINGS:
            key = self._part(first, scope)
            item = INT if cls is collections.Counter else self._part(second, scope)
            if cls is collections.defaultdict:
                return DefaultEntries(key, item)
            return Entries(cls, key, item)
        raise Unstorable(
            f"{cls.__name__} can't be stored; use an attrs class or a dataclass, or register "
            "hooks for it on a converter from make_converter()"
        )

    def _union(self, members: list[Form], label: str | None = None) -> Form:
        if len(members) == 1:
            return members[0]
        union = Union(members, label)
        self._unlinked.append(union)
        return union

    def _literal(self, values: tuple[Any, ...]) -> Form:
        options = []
        for value in values:
            try:
                data = self._concrete(type(value), (), _NOWHERE).dump(value, Walk(2**20))
            except Mismatch as mismatch:
                raise Unstorable(mismatch.problem) from None
            if not is_json_scalar(data):
                raise Unstorable(f"this {type(value).__name__} can't be stored in a Literal")
            options.append((value, data))
        return Choice(f"Literal[{', '.join(sorted(map(repr, values)))}]", options)

    def _label(self, cls: type, args: tuple[Any, ...], scope: Scope) -> str:
        labels = ", ".join(self._part(arg, scope).label for arg in args)
        return f"{cls.__name__}[{labels}]" if args else cls.__name__

    def _record(self, annotation: Any, scope: Scope) -> Form:
        cls = get_origin(annotation) or annotation
        label = self._label(cls, get_args(annotation), scope)
        fields = []
        for field, hint, written_in in typed_fields(annotation):
            try:
                if field.name == TAG:
                    raise Unstorable("the name is reserved")
                form = self._part(hint, written_in)
            except Unstorable as error:
                raise Unstorable(f"in {cls.__name__}.{field.name}, {error}") from None
            fields.append(Field(field.name, form, field.required, field.keyword))
        if extensions.is_typeddict(cls):
            return Keys(label, dict, fields)
        return Record(label, cls, fields, needs_trial=not only_assigns_fields(cls))


def _is_special(cls: type) -> bool:
    return issubclass(cls, enum.Enum | BaseException)


def _is_relative(annotation: Any) -> bool:
    """Whether the annotation's meaning depends on where it was written."""
    if annotation is typing.Self or isinstance(annotation, str | typing.ForwardRef):
        return True
    return get_origin(annotation) is not Literal and any(map(_is_relative, get_args(annotation)))

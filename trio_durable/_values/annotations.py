"""Reading annotations: postponed names, aliases and type variables."""

import contextlib
import inspect
import re
import sys
import typing
from collections.abc import Mapping
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import attrs
from typing_extensions import Format, NoDefault, TypeAliasType

from .mismatch import Unstorable

ALIASES = (TypeAliasType, getattr(typing, "TypeAliasType", TypeAliasType))

# From Python 3.14, looking at a signature evaluates it, and so fails on a name defined later.
_LAZILY: dict[str, Any] = (
    {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
)


@attrs.frozen(eq=False)
class Scope:
    """Where an annotation was written."""

    module: dict[str, Any] = attrs.field(factory=dict)
    local: Mapping[str, Any] = attrs.field(factory=dict)
    #: What ``Self`` means here.
    owner: Any = None
    #: Whether this is within a class's field, where ``Any`` may hold more than plain JSON.
    in_class: bool = False

    def within(self, *, in_class: bool) -> "Scope":
        return attrs.evolve(self, in_class=in_class)


@attrs.frozen
class DefaultOf:
    """A note in ``Annotated``: the type was not written, but is this type variable's default."""

    variable: Any


def show(annotation: Any) -> str:
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    if isinstance(annotation, str):
        return annotation
    return annotation.__name__ if isinstance(annotation, type) else repr(annotation)


def resolve(annotation: Any, scope: Scope) -> Any:
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        hints = typing.get_type_hints(holder, scope.module, dict(scope.local), include_extras=True)
    except Exception as error:
        raise Unstorable(
            f"{show(annotation)} can't be evaluated ({type(error).__name__}: {error}); define or "
            "import its names at the top level of the module, outside `if TYPE_CHECKING`"
        ) from None
    return hints["it"]


def signature_of(fn: Any, *, follow_wrapped: bool = True) -> inspect.Signature:
    """A function's signature, in which names that aren't defined yet are left as references."""
    return inspect.signature(fn, follow_wrapped=follow_wrapped, **_LAZILY)


def underlying(annotation: Any, fn: Any) -> Any:
    """What one of a function's annotations stands for, behind aliases and ``Annotated``.

    A name that can't be evaluated comes back as a string.
    """
    scope, seen = function_scope(fn), []
    while annotation not in seen:
        seen.append(annotation)
        origin = get_origin(annotation) or annotation
        try:
            if isinstance(annotation, str | typing.ForwardRef):
                annotation = resolve(annotation, scope)
            elif origin is Annotated:
                annotation = get_args(annotation)[0]
            elif isinstance(origin, ALIASES):
                annotation, scope = alias_value(origin, get_args(annotation))
        except Unstorable:
            text = show(annotation).strip("'\"")
            wrapped = re.match(r"(?:\w+\.)?Annotated\[\s*['\"]?([\w.]+)['\"]?\s*,", text)
            annotation = wrapped[1] if wrapped else text
    return annotation


def alias_value(alias: Any, args: tuple[Any, ...]) -> tuple[Any, Scope]:
    """What a ``type`` statement stands for, given its arguments, and where it was written."""
    scope = Scope(module_of(alias), {alias.__name__: alias, **by_name(alias.__type_params__)})
    try:
        value = alias.__value__
    except Exception as error:
        raise Unstorable(f"{alias.__name__} can't be evaluated ({error})") from None
    return substitute(resolve(value, scope), bind(alias.__type_params__, args, scope)), scope


def bind(variables: tuple[Any, ...], args: tuple[Any, ...], scope: Scope) -> dict[Any, Any]:
    """Each type variable's argument or, if it was given none, its default."""
    bound = dict(zip(variables, args, strict=False))
    for variable in variables[len(args) :]:
        default = getattr(variable, "__default__", NoDefault)
        if isinstance(variable, TypeVar) and default is not NoDefault:
            with contextlib.suppress(Unstorable):
                default = substitute(resolve(default, scope), bound)
                bound[variable] = Annotated[default, DefaultOf(variable)]
    return bound


def substitute(annotation: Any, bindings: Mapping[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ()) if get_origin(annotation) else ()
    if not any(variable in bindings for variable in variables):
        return annotation
    return annotation[tuple(bindings.get(variable, variable) for variable in variables)]


def is_relative(annotation: Any) -> bool:
    """Whether the annotation's meaning depends on where it was written."""
    if annotation is typing.Self or isinstance(annotation, str | typing.ForwardRef):
        return True
    origin, args = get_origin(annotation), get_args(annotation)
    return origin is not Literal and any(
        map(is_relative, args[:1] if origin is Annotated else args)
    )


def hashable(annotation: Any) -> Any:
    """The annotation without those notes in ``Annotated`` that can't be a key for cattrs."""
    if _has_hash(annotation):
        return annotation
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base, notes = hashable(args[0]), tuple(filter(_has_hash, args[1:]))
        return Annotated[base, *notes] if notes else base
    if origin is None:
        raise Unstorable(f"{show(annotation)} isn't a type that can be stored")
    generic: Any = typing.Union if origin is UnionType else origin
    return generic[tuple(map(hashable, args)) if len(args) > 1 else hashable(args[0])]


def _has_hash(thing: Any) -> bool:
    try:
        hash(thing)
    except TypeError:
        return False
    return True


def by_name(variables: Any) -> dict[str, Any]:
    return {variable.__name__: variable for variable in variables}


def function_scope(fn: Any) -> Scope:
    fn = inspect.unwrap(getattr(fn, "func", fn))
    if not inspect.isroutine(fn):
        fn = inspect.unwrap(type(fn).__call__)
    local = by_name(getattr(fn, "__type_params__", ()))
    cells = getattr(fn, "__closure__", None) or ()
    for name, cell in zip(fn.__code__.co_freevars if cells else (), cells, strict=True):
        try:
            if isinstance(cell.cell_contents, type):
                local[name] = cell.cell_contents
        except ValueError:
            continue
    return Scope(getattr(fn, "__globals__", {}), local)


def module_of(thing: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(thing.__module__), "__dict__", {})

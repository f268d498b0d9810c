"""Reading annotations: postponed names, aliases, type variables and the fields of classes."""

import contextlib
import dataclasses
import inspect
import sys
import typing
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from types import MemberDescriptorType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, TypeVar, get_args, get_origin

import attrs
import typing_extensions as extensions
from typing_extensions import Format, NoDefault, NoExtraItems, ReadOnly, TypeAliasType, is_typeddict

from .refusals import Unstorable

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


def origin_of(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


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


def signature_of(fn: Any) -> inspect.Signature:
    """A function's signature, in which names that aren't defined yet are left as references."""
    return inspect.signature(fn, **_LAZILY)


@attrs.frozen
class _Undefined:
    """Stands for a name that only type checkers can see, so that the rest can be evaluated."""

    path: str

    def __getattr__(self, name: str) -> "_Undefined":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Undefined(f"{self.path}.{name}")


def underlying(annotation: Any, fn: Any) -> Any:
    """What one of a function's annotations stands for, behind aliases and ``Annotated``.

    A name that isn't defined, or an annotation that can't be evaluated, comes back as a string.
    """
    scope, seen = function_scope(fn), []
    while annotation not in seen:
        seen.append(annotation)
        try:
            if isinstance(annotation, str | typing.ForwardRef):
                annotation = resolve(annotation, scope)
            elif (origin := origin_of(annotation)) is Annotated:
                annotation = get_args(annotation)[0]
            elif isinstance(origin, ALIASES):
                annotation, scope = alias_value(origin, get_args(annotation))
        except Unstorable as error:
            name = error.__context__.name if isinstance(error.__context__, NameError) else None
            if name is None or name in scope.local:
                return show(annotation)
            scope = attrs.evolve(scope, local={**scope.local, name: _Undefined(name)})
            seen.pop()
    return annotation.path if isinstance(annotation, _Undefined) else annotation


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
    with contextlib.suppress(TypeError):
        return hash(thing) is not None
    return False


def by_name(variables: Any) -> dict[str, Any]:
    return {variable.__name__: variable for variable in variables}


def function_scope(fn: Any) -> Scope:
    fn = inspect.unwrap(getattr(fn, "func", fn))
    if not inspect.isroutine(fn):
        fn = inspect.unwrap(type(fn).__call__)
    local = by_name(getattr(fn, "__type_params__", ()))
    cells = getattr(fn, "__closure__", None) or ()
    for name, cell in zip(fn.__code__.co_freevars if cells else (), cells, strict=True):
        with contextlib.suppress(ValueError):  # The cell may be empty.
            if isinstance(cell.cell_contents, type):
                local[name] = cell.cell_contents
    return Scope(getattr(fn, "__globals__", {}), local)


def module_of(thing: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(thing.__module__), "__dict__", {})


def class_scope(cls: type, owner: Any) -> Scope:
    # Only classes, or the default in `date: date | None = None` would hide the type.
    local = {name: item for name, item in vars(cls).items() if isinstance(item, type)}
    local |= by_name(getattr(cls, "__type_params__", ()))
    return Scope(module_of(cls), {cls.__name__: cls, **local}, owner, in_class=True)


def _bindings(annotation: Any) -> dict[type, dict[Any, Any]]:
    """What the type variables of a generic class, and of each of its bases, stand for."""
    cls = origin_of(annotation)
    own = bind(getattr(cls, "__parameters__", ()), get_args(annotation), Scope(module_of(cls)))
    found = {cls: own}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin_of(base), type) and get_origin(base) is not typing.Generic:
            found = _bindings(substitute(base, own)) | found
    return found


@attrs.frozen
class Field:
    name: str
    required: bool
    #: The constructor's name for it, or None if it is set afterwards.
    keyword: str | None
    #: Whether its default may differ each time that it is made.
    generated: bool = False
    #: Whether it is private, and ``==`` ignores it.
    hidden: bool = False
    #: Its type if it has no annotation.
    fallback: Any = Any
    #: Its `Form`, once it has one.
    form: Any = None


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def has_fields(cls: type) -> bool:
    return attrs.has(cls) or dataclasses.is_dataclass(cls) or is_named_tuple(cls)


def generic_origin(cls: type) -> type:
    """``Box`` for pydantic's class ``Box[int]``, whose instances may equal those of ``Box``."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def annotations_of(cls: type) -> dict[str, Any]:
    return extensions.get_annotations(cls, format=Format.FORWARDREF)


def written_in(cls: type, name: str, lineage: Sequence[type] = ()) -> type:
    """The class, or the base of it, that annotates a name."""
    return next((base for base in lineage or cls.__mro__ if name in annotations_of(base)), cls)


def is_generator(factory: Any) -> bool:
    """Whether a default factory could give another value each time."""
    empty = (list, dict, set, frozenset, tuple, str, bytes, int, float, deque, OrderedDict, Counter)
    return callable(factory) and origin_of(factory) not in empty


def _dataclass_field(cls: Any, field: dataclasses.Field[Any]) -> Field:
    has_default = not field.default is field.default_factory is dataclasses.MISSING
    keyword, factory = field.name if field.init else None, field.default_factory
    # A pydantic dataclass keeps its defaults and aliases in its own table.
    if (info := getattr(cls, "__pydantic_fields__", {}).get(field.name)) is not None:
        factory = info.default_factory
        by_alias = getattr(cls, "__pydantic_config__", {}).get("validate_by_alias", True)
        if keyword and by_alias and "__pydantic_fields__" in vars(cls):
            aliases = getattr(info.validation_alias, "choices", [info.validation_alias])
            keyword = next((alias for alias in aliases if isinstance(alias, str)), keyword)
    generated = is_generator(factory) or not (field.init or has_default)
    hidden = field.name.startswith("_") and not field.compare
    return Field(field.name, field.init and not has_default, keyword, generated, hidden)


def _attrs_field(a: Any) -> Field:
    has_default, keyword = a.default is not attrs.NOTHING, a.alias if a.init else None
    generated = is_generator(getattr(a.default, "factory", None)) or not (a.init or has_default)
    return Field(a.name, a.init and not has_default, keyword, generated, fallback=a.type or Any)


def declared_fields(cls: Any) -> list[Field]:
    if attrs.has(cls):
        return [_attrs_field(field) for field in attrs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        return [_dataclass_field(cls, field) for field in dataclasses.fields(cls)]
    if is_typeddict(cls):
        return [Field(name, name in cls.__required_keys__, name) for name in annotations_of(cls)]
    return [Field(name, name not in cls._field_defaults, name) for name in cls._fields]


def typed_fields(annotation: Any) -> Iterator[tuple[Field, Any, Scope]]:
    """Each field of a class, with its evaluated annotation and where that was written."""
    cls = origin_of(annotation)
    bindings = _bindings(annotation)
    # A TypedDict copies its bases' annotations, so the first to have one is its author.
    lineage = list(bindings) if is_typeddict(cls) else cls.__mro__
    for field in declared_fields(cls):
        author = written_in(cls, field.name, lineage)
        scope = class_scope(author, annotation)
        try:
            hint = resolve(annotations_of(author).get(field.name, field.fallback), scope)
        except Unstorable as error:
            raise Unstorable(f"in {cls.__name__}.{field.name}, {error}") from None
        if is_typeddict(cls):
            field = attrs.evolve(field, required=_is_required(hint, field.required))
        yield field, substitute(hint, bindings.get(author, {})), scope


def _is_required(hint: Any, otherwise: bool) -> bool:
    # __required_keys__ is wrong when annotations are postponed.
    while get_origin(hint) in (Annotated, ReadOnly):
        hint = get_args(hint)[0]
    origin = get_origin(hint)
    return origin is Required or (origin is not NotRequired and otherwise)


def extra_items(annotation: Any) -> tuple[Any, Scope]:
    """The type of a TypedDict's other keys, or None if it has none, and where that was written."""
    bindings = _bindings(annotation)
    for cls in reversed(bindings):
        if (hint := getattr(cls, "__extra_items__", NoExtraItems)) is not NoExtraItems:
            scope = class_scope(cls, annotation)
            hint = substitute(resolve(hint, scope), bindings[cls])
            return None if hint is typing.Never else hint, scope
    return None, Scope()


@dataclasses.dataclass
class _Specimen:
    """Shows what a generated constructor looks like. A class doesn't say if it kept its own."""


def only_assigns_fields(cls: Any) -> bool:
    """Whether the constructor is certain to keep its arguments as they are."""
    if is_named_tuple(cls):
        return "_fields" in vars(cls)
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    hooks = ("__post_init__", "__attrs_post_init__", "__attrs_pre_init__")
    if code is None or cls.__new__ is not object.__new__ or any(hasattr(cls, h) for h in hooks):
        return False
    if attrs.has(cls):
        try:
            is_generated = attrs.inspect(cls).added_init
        except attrs.exceptions.NotAnAttrsClassError:  # It only inherits from one.
            return False
        return is_generated and not any(a.converter or a.validator for a in attrs.fields(cls))
    fields = declared_fields(cls)
    return (
        code.co_qualname == _Specimen.__init__.__code__.co_qualname
        and len(fields) == len(cls.__dataclass_fields__)
        and (cls.__dataclass_params__.frozen or cls.__setattr__ is object.__setattr__)
        and not any(_is_descriptor(inspect.getattr_static(cls, f.name, None)) for f in fields)
    )


def _is_descriptor(attribute: Any) -> bool:
    return hasattr(attribute, "__get__") and type(attribute) is not MemberDescriptorType

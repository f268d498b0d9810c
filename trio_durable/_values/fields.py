"""The fields that a class declares, and where their annotations were written."""

import dataclasses
import inspect
import typing
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from types import MemberDescriptorType
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin

import attrs
from typing_extensions import Format, ReadOnly, get_annotations, is_typeddict

from .annotations import Scope, bind, by_name, module_of, resolve, substitute
from .mismatch import Unstorable


def class_scope(cls: type, owner: Any) -> Scope:
    # Only classes, or the default in `date: date | None = None` would hide the type.
    local = {name: item for name, item in vars(cls).items() if isinstance(item, type)}
    local |= by_name(getattr(cls, "__type_params__", ()))
    return Scope(module_of(cls), {cls.__name__: cls, **local}, owner, in_class=True)


def _bindings(annotation: Any) -> dict[type, dict[Any, Any]]:
    """What the type variables of a generic class, and of each of its bases, stand for."""
    cls = get_origin(annotation) or annotation
    own = bind(getattr(cls, "__parameters__", ()), get_args(annotation), Scope(module_of(cls)))
    found = {cls: own}
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(get_origin(base) or base, type) and get_origin(base) is not typing.Generic:
            found = _bindings(substitute(base, own)) | found
    return found


@attrs.frozen
class Declared:
    """A field as its class declares it."""

    name: str
    required: bool
    keyword: str | None
    fallback: Any = Any
    generated: bool = False
    #: Whether it is private, and ``==`` ignores it.
    hidden: bool = False


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def has_fields(cls: type) -> bool:
    return attrs.has(cls) or dataclasses.is_dataclass(cls) or is_named_tuple(cls)


def generic_origin(cls: type) -> type:
    """``Box`` for pydantic's class ``Box[int]``, whose instances may equal those of ``Box``."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def annotations_of(cls: type) -> dict[str, Any]:
    return get_annotations(cls, format=Format.FORWARDREF)


def written_in(cls: type, name: str, lineage: Sequence[type] = ()) -> type:
    """The class, or the base of it, that annotates a name."""
    return next((base for base in lineage or cls.__mro__ if name in annotations_of(base)), cls)


def is_generator(factory: Any) -> bool:
    """Whether a default factory could give another value each time."""
    empty = (list, dict, set, frozenset, tuple, str, bytes, int, float, deque, OrderedDict, Counter)
    return callable(factory) and (get_origin(factory) or factory) not in empty


def _dataclass_field(cls: Any, field: dataclasses.Field[Any]) -> Declared:
    has_default = not field.default is field.default_factory is dataclasses.MISSING
    keyword, factory = field.name, field.default_factory
    # A pydantic dataclass keeps its defaults and aliases in its own table.
    if (info := getattr(cls, "__pydantic_fields__", {}).get(field.name)) is not None:
        factory = info.default_factory
        if "__pydantic_fields__" in vars(cls) and isinstance(info.validation_alias, str):
            keyword = info.validation_alias
    return Declared(
        field.name,
        field.init and not has_default,
        keyword if field.init else None,
        generated=is_generator(factory) or not (field.init or has_default),
        hidden=field.name.startswith("_") and not field.compare,
    )


def declared_fields(cls: Any) -> list[Declared]:
    if attrs.has(cls):
        return [
            Declared(
                a.name,
                a.init and a.default is attrs.NOTHING,
                a.alias if a.init else None,
                a.type or Any,
                is_generator(getattr(a.default, "factory", None))
                or (not a.init and a.default is attrs.NOTHING),
            )
            for a in attrs.fields(cls)
        ]
    if dataclasses.is_dataclass(cls):
        return [_dataclass_field(cls, field) for field in dataclasses.fields(cls)]
    if is_typeddict(cls):
        return [Declared(name, name in cls.__required_keys__, name) for name in annotations_of(cls)]
    return [Declared(name, name not in cls._field_defaults, name) for name in cls._fields]


def typed_fields(annotation: Any) -> Iterator[tuple[Declared, Any, Scope]]:
    """Each field of a class, with its evaluated annotation and where that was written."""
    cls = get_origin(annotation) or annotation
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


def only_assigns_fields(cls: Any) -> bool:
    """Whether the constructor is certain to keep its arguments as they are."""
    if is_named_tuple(cls):
        return "_fields" in vars(cls)
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    hooks = ("__post_init__", "__attrs_post_init__", "__attrs_pre_init__")
    if code is None or cls.__new__ is not object.__new__ or any(hasattr(cls, h) for h in hooks):
        return False
    if attrs.has(cls):
        return code.co_filename.startswith("<attrs generated") and not any(
            a.converter or a.validator for a in attrs.fields(cls)
        )
    fields = declared_fields(cls)
    return (
        code.co_qualname.startswith("__create_fn__")
        and len(fields) == len(cls.__dataclass_fields__)
        and (cls.__dataclass_params__.frozen or cls.__setattr__ is object.__setattr__)
        and not any(_is_descriptor(inspect.getattr_static(cls, f.name, None)) for f in fields)
    )


def _is_descriptor(attribute: Any) -> bool:
    return hasattr(attribute, "__get__") and type(attribute) is not MemberDescriptorType

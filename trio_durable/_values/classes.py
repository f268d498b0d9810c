"""Finding a class by its stored name, among those already loaded. Nothing is imported."""

import functools
import operator
import pathlib
import sys
import types
import typing
import weakref
from typing import Any, get_args, get_origin

from .data import from_json, to_json
from .mismatch import Mismatch, brief

#: A class's module and qualified name.
ClassName = tuple[str, str]

#: Set on a stand-in for an exception's class: the name of that class, then those of its bases.
LINEAGE = "_stored_lineage"

MAIN = ("__main__", "__mp_main__")

_UNION, _ELLIPSIS, _NONE, _ANY = "Union", "...", "None", "Any"
_SPECIAL: dict[str, Any] = {_ELLIPSIS: ..., _NONE: types.NoneType, _ANY: Any}

# A function makes a new local class on each call, all with one name. For each such name: the
# one that was last stored, and the newest that existed at the time.
_last_stored: dict[ClassName, tuple[weakref.ref[type], weakref.ref[type]]] = {}


def main_module_name() -> str:
    """The name that the running script would have if it were imported."""
    names = getattr(sys.modules.get("__main__"), "__dict__", {})
    spec = names.get("__spec__")
    return spec.name if spec else pathlib.PurePath(names.get("__file__") or "").stem


def name_of(cls: type) -> ClassName:
    return str(cls.__module__), cls.__qualname__


def remember(cls: type) -> None:
    name = name_of(cls)
    if _look_up(name) is not cls:
        siblings: list[type] = type.__subclasses__(cls.__bases__[0])
        newest = [sibling for sibling in siblings if _is_named(sibling, name)][-1]
        _last_stored[name] = weakref.ref(cls), weakref.ref(newest)


def stored_name(cls: type) -> tuple[str, str, str]:
    """What `find_class` will need: the module, the qualified name and the script."""
    remember(cls)
    return *name_of(cls), main_module_name() if cls.__module__ in MAIN else ""


def _is_named(cls: type, name: ClassName) -> bool:
    return cls.__qualname__ == name[1] and cls.__module__ == name[0]


def _look_up(name: ClassName) -> type | None:
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        # Not getattr(), because a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _descendants(root: type, qualname: str) -> list[type]:
    family, seen = [root], {id(root)}
    for cls in family:
        children: list[type] = type.__subclasses__(cls)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                family.append(child)
    return [cls for cls in family if cls.__qualname__ == qualname and not _is_stand_in(cls)]


def _is_stand_in(cls: type) -> bool:
    return LINEAGE in vars(cls)


def find_class(name: ClassName, root: type, script: str) -> type | None:
    """The loaded subclass of ``root`` with this name, allowing for ``__main__`` on either side."""
    found = _look_up(name)
    if found is not None:
        return found if issubclass(found, root) else None
    module, qualname = name
    namesakes = _descendants(root, qualname)
    exact = [cls for cls in namesakes if cls.__module__ == module]
    if exact:
        stored, newest = (ref() for ref in _last_stored.get(name, (_nothing, _nothing)))
        # Prefer the class that was raised, unless a replay has defined it afresh since.
        return stored if stored in exact and newest is exact[-1] else exact[-1]
    if module in MAIN:
        moved = [c for c in namesakes if c.__module__ in MAIN or _same_file(c.__module__, script)]
    else:
        is_main = _same_file(module, main_module_name())
        moved = [cls for cls in namesakes if is_main and cls.__module__ in MAIN]
    return moved[-1] if moved else None


def _nothing() -> None:
    return None


def _same_file(module: str, script: str) -> bool:
    return str(module).rpartition(".")[2] == script.rpartition(".")[2]


def type_name(annotation: Any) -> str:
    """What `find_type` needs: "script:module:name", then any type arguments as a JSON list."""
    generic = getattr(annotation, "__pydantic_generic_metadata__", {})
    origin = generic.get("origin") or get_origin(annotation) or annotation
    args = generic.get("args") or get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        name = _UNION
    elif annotation is ...:
        return _ELLIPSIS
    elif origin is typing.Annotated:
        return type_name(args[0])
    elif isinstance(origin, type) and origin is not Any:
        module, qualname, script = stored_name(origin)
        name = _NONE if origin is types.NoneType else f"{script}:{module}:{qualname}"
    else:
        return _NONE if annotation is None else _ANY
    return f"{name} {to_json([type_name(arg) for arg in args]).decode()}" if args else name


def find_type(text: str) -> Any:
    """The annotation that `type_name` wrote. Raises Mismatch if a class of it isn't loaded."""
    name, space, listed = text.partition(' ["')
    args = tuple(map(find_type, from_json(space + listed))) if listed else ()
    if name == _UNION:
        return functools.reduce(operator.or_, args)
    found: Any = _SPECIAL.get(name)
    if found is None:
        script, module, qualname = (*name.split(":", 2), "", "")[:3]
        if (found := find_class((module, qualname), object, script)) is None:
            raise Mismatch(
                f"the class {brief(qualname)} isn't loaded; import {brief(module)} first"
            )
    return found[args if len(args) > 1 else args[0]] if args else found

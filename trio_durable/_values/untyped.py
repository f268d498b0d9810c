"""Values that have no annotation, or ``Any``, and so go by their own classes.

A class whose name is stored is found among those already loaded. Nothing is imported.
"""

import contextlib
import operator
import pathlib
import sys
import typing
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from enum import Enum
from functools import cached_property, partial, reduce
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from . import tags
from .annotations import Field, declared_fields, has_fields
from .containers import Entries, Items, Members
from .form import Form, Walk, as_builtin, items_function, runs_user_code
from .records import Record
from .refusals import Mismatch, Unstorable, brief, describe
from .scalars import BOOL, FLOAT, INT, NONE, STR
from .tags import TAG, envelope, from_json, tag_of, tagged, to_json, untagged


class Plain(Form):
    """Plain JSON values, which need no annotation to come back as they were."""

    def __init__(self) -> None:
        super().__init__("Any")
        forms = [NONE, BOOL, INT, FLOAT, STR, Items(list, self), Entries(dict, STR, self)]
        self._forms = {form.classes[0]: form for form in forms}

    def dump(self, value: Any, walk: Walk) -> Any:
        form = self._forms.get(type(value))
        return self.dump_other(value, walk) if form is None else form.dump(value, walk)

    def inline(self) -> Collection[type]:
        return str, int, float, NoneType, bool

    def unexpected(self, found: object) -> Mismatch:
        return Mismatch(
            f"expected a plain JSON value, got {describe(found)}; annotate it with its type"
        )

    def load(self, data: Any) -> Any:
        try:
            return tags.replace_tagged(data, self.load_tagged) if tags.has_tags(data) else data
        except (KeyError, TypeError, ValueError):
            raise Mismatch(f"the reserved key {TAG!r} is misused") from None

    def load_tagged(self, data: dict[str, Any]) -> Any:
        return tags.drop_tag(data)

    @cached_property
    def load_all(self) -> Any:
        each = items_function("load", self)
        return lambda items: each(listed) if tags.has_tags(listed := list(items)) else listed


PLAIN = Plain()


class _AnyEntries(Entries):
    def quotes_keys(self, kinds: set[type]) -> bool:
        return str not in kinds


class _HookEntries(_AnyEntries):
    """A hook's output may hold tags that are meant as tags, from the hooks that it called."""

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if TAG not in value:
            return super().dump_contents(value, walk)
        rest = {key: item for key, item in value.items() if key != TAG}
        return {TAG: STR.dump(value[TAG], walk), **super().dump_contents(rest, walk)}


class _OutsideEntries(_HookEntries):
    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if type(tag := value.get(TAG)) is str and tags.is_privileged({TAG: STR.dump(tag, walk)}):
            raise Mismatch(f"{TAG!r} can't be {brief(tag)} here; name a class of the declared type")
        return super().dump_contents(value, walk)


class JsonObject(dict[str, Any]):
    """An object that a person wrote as JSON, in which the reserved key is meant as a tag."""


class Untyped(Form):
    """Any storable value, by its class at run time. The reader supplies the type."""

    def __init__(self, form_of: Callable[[type], Form], *, from_hook: bool = False) -> None:
        super().__init__("Any")
        self._form_of = form_of
        #: The forms of the classes that have been written, by the names in their tags.
        self.written: dict[str, list[Form]] = {}
        forms: list[Form] = [
            *(Items(cls, self) for cls in (list, tuple, deque)),
            *(Members(cls, self) for cls in (set, frozenset)),
            *(_AnyEntries(cls, self, self) for cls in (dict, OrderedDict, defaultdict, Counter)),
        ]
        if from_hook:
            forms += [NONE, BOOL, INT, FLOAT, STR, _HookEntries(dict, self, self)]
        self._dumpers: dict[type, Callable[[Any, Walk], Any]] = {
            form.classes[0]: form.dump for form in forms
        }
        written = _OutsideEntries(dict, self, self)
        self._dumpers[JsonObject] = lambda value, walk: written.dump(dict(value), walk)

    def dump(self, value: Any, walk: Walk) -> Any:
        dump = self._dumpers.get(type(value))
        if dump is None:
            dump = self._dumpers[type(value)] = self._dumper(type(value))
        return dump(value, walk)

    def _dump_builtin(self, refusal: str, value: Any, walk: Walk) -> Any:
        if (builtin := as_builtin(value)) is value:
            raise Mismatch(refusal)
        return self.dump(builtin, walk)

    def _dumper(self, cls: type) -> Callable[[Any, Walk], Any]:
        declared: Form | None = None
        try:
            declared = self._form_of(cls)
        except Unstorable as error:
            if cls.__module__ == "numpy" or issubclass(cls, str):
                return partial(self._dump_builtin, str(error))
            if not has_fields(cls):
                raise Mismatch(str(error)) from None
        if declared is not None:
            tag = tags.MEMBER if declared.has_names else tags.short_name(cls.__name__)
            self.written.setdefault(tag, []).append(declared)
            if not isinstance(declared, Record) or declared.validates:
                return _naming(cls, declared.dump) if dict in declared.kinds else declared.dump
        fields = [Field(f.name, f.required, f.keyword, form=self) for f in declared_fields(cls)]
        observed = Record(cls.__name__, cls, fields, None)

        def dump(value: Any, walk: Walk) -> Any:
            # The class's own annotations are more exact, but can't tell what a TypeVar is.
            if declared is not None:
                # Whoever reads a field of type Any in such a value expects plain JSON there.
                names_classes, walk.names_classes = walk.names_classes, False
                try:
                    with contextlib.suppress(Mismatch):
                        return walk.attempt(declared, value)
                finally:
                    walk.names_classes = names_classes
            return observed.dump(value, walk)

        return _naming(cls, dump)


def _naming(cls: type, dump: Callable[[Any, Walk], Any]) -> Callable[[Any, Walk], Any]:
    """Tag objects with their class, in case the reader's type is a union."""

    def named(value: Any, walk: Walk) -> Any:
        data = dump(value, walk)
        is_nameless = type(data) is dict and (TAG not in data or tag_of(data) == "")
        return tagged(cls.__name__, data) if is_nameless else data

    return named


class Described(Plain):
    """``Any`` in a class's field, where a value may carry its class's name.

    Whoever passes an instance often didn't write its class, and so can't give the field a better
    annotation. pydantic-ai, for one, keeps times and the results of tools in such fields.
    """

    def __init__(self, form_of: Callable[[Any], Form]) -> None:
        super().__init__()
        self._form_of = form_of
        self._known: dict[Any, tuple[Form, bool]] = {}

    def _form(self, annotation: Any) -> tuple[Form, bool]:
        """Its form, and whether that runs the user's code."""
        if annotation not in self._known:
            try:
                form = self._form_of(annotation)
            except Unstorable as error:
                raise Mismatch(str(error)) from None
            self._known[annotation] = form, runs_user_code(form)
        return self._known[annotation]

    def dump(self, value: Any, walk: Walk) -> Any:
        if type(value) is dict and not {str}.issuperset(map(type, value)):
            return self.dump_other(value, walk)
        return super().dump(value, walk)

    def dump_other(self, value: Any, walk: Walk) -> Any:
        cls = type(value)
        if not isinstance(value, Enum) and (builtin := as_builtin(value)) is not value:
            if walk.names_classes and cls.__module__ != "numpy":
                with contextlib.suppress(Mismatch):  # A kind of str may have hooks.
                    return self._dump_as(cls, value, walk)
            return self.dump(builtin, walk)
        if cls is object or not walk.names_classes:
            raise self.unexpected(value)
        if not has_fields(cls) or not (variables := getattr(cls, "__parameters__", ())):
            return self._dump_as(cls, value, walk)
        # An instance doesn't know its type arguments, so each value in it may name its own class.
        return self._dump_as(cls[(Any,) * len(variables)], value, walk)

    def _dump_as(self, annotation: Any, value: Any, walk: Walk) -> Any:
        form, has_user_code = self._form(annotation)
        name = type_name(annotation)
        if ' ["' in name:  # The reader's form, which lacks any argument that has no name.
            form, has_user_code = self._form(find_type(name))
        walk.met_user_code |= has_user_code
        data = walk.attempt(form, value)
        walk.charge(len(name))
        return envelope(tags.CLASS + name, data)

    def form_named(self, data: Any) -> Form | None:
        """The form of the class that data names, if it names one."""
        if not (tag := tag_of(data) or "").startswith(tags.CLASS) or tag.count(":") < 3:
            return None
        return self._form(find_type(tag.removeprefix(tags.CLASS)))[0]

    def load_tagged(self, data: dict[str, Any]) -> Any:
        if (form := self.form_named(data)) is None:
            return tags.drop_tag(data, self.load_tagged)
        return form.load(untagged(data))


class Subclasses(Form):
    """In a union with a class: its subclasses, which a pydantic validator may give instead."""

    def __init__(self, base: Record, described: Described) -> None:
        super().__init__(f"subclass of {base.label}", kinds=())
        self._base, self._described = base, described

    def dump(self, value: Any, walk: Walk) -> Any:
        if not isinstance(value, self._base.cls) or type(value) is self._base.cls:
            raise self._base.unexpected(value)
        return self._described.dump(value, walk)

    def load(self, data: Any) -> Any:
        if not isinstance(value := self._described.load(data), self._base.cls):
            raise self._base.unexpected(data)
        return value


#: A class's module and qualified name.
ClassName = tuple[str, str]

#: Set on a stand-in for an exception's class: the name of that class, then those of its bases.
LINEAGE = "_stored_lineage"

MAIN = ("__main__", "__mp_main__")

_UNION, _ELLIPSIS, _NONE, _ANY = "Union", "...", "None", "Any"
_SPECIAL: dict[str, Any] = {_ELLIPSIS: ..., _NONE: NoneType, _ANY: Any}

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
        newest = [sibling for sibling in siblings if name_of(sibling) == name][-1]
        _last_stored[name] = weakref.ref(cls), weakref.ref(newest)


def _look_up(name: ClassName) -> type | None:
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        # Not getattr(), because a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def family_of(root: type) -> list[type]:
    """A class and all its loaded subclasses."""
    family, seen = [root], {id(root)}
    for cls in family:
        children: list[type] = type.__subclasses__(cls)
        family += [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
    return family


def find_class(name: ClassName, root: type, script: str) -> type | None:
    """The loaded subclass of ``root`` with this name, allowing for ``__main__`` on either side."""
    if (found := _look_up(name)) is not None:
        return found if issubclass(found, root) else None
    module, qualname = name
    named = (cls for cls in family_of(root) if cls.__qualname__ == qualname)
    namesakes = [cls for cls in named if LINEAGE not in vars(cls)]
    if exact := [cls for cls in namesakes if cls.__module__ == module]:
        stored, newest = [ref() for ref in _last_stored.get(name, ())] or (None, None)
        # Prefer the class that was raised, unless a replay has defined it afresh since.
        return stored if stored in exact and newest is exact[-1] else exact[-1]
    if module in MAIN:
        moved = [c for c in namesakes if c.__module__ in MAIN or _same_file(c.__module__, script)]
    else:
        is_main = _same_file(module, main_module_name())
        moved = [cls for cls in namesakes if is_main and cls.__module__ in MAIN]
    return moved[-1] if moved else None


def _same_file(module: str, script: str) -> bool:
    return str(module).rpartition(".")[2] == script.rpartition(".")[2]


def type_name(annotation: Any) -> str:
    """What `find_type` needs: "script:module:name", then any type arguments as a JSON list."""
    generic = getattr(annotation, "__pydantic_generic_metadata__", {})
    origin = generic.get("origin") or get_origin(annotation) or annotation
    args = generic.get("args") or get_args(annotation)
    if origin in (typing.Union, UnionType):
        name = _UNION
    elif annotation is ...:
        return _ELLIPSIS
    elif origin is typing.Annotated:
        return type_name(args[0])
    elif isinstance(origin, type) and origin is not Any:
        remember(origin)
        script = main_module_name() if origin.__module__ in MAIN else ""
        name = _NONE if origin is NoneType else ":".join([script, *name_of(origin)])
    else:
        return _NONE if annotation is None else _ANY
    return f"{name} {to_json([type_name(arg) for arg in args]).decode()}" if args else name


def find_type(text: str) -> Any:
    """The annotation that `type_name` wrote. Raises Mismatch if a class of it isn't loaded."""
    name, space, listed = text.partition(' ["')
    args = tuple(map(find_type, from_json(space + listed))) if listed else ()
    if name == _UNION:
        return reduce(operator.or_, args)
    found: Any = _SPECIAL.get(name)
    if found is None:
        script, module, qualname = (*name.split(":", 2), "", "")[:3]
        if (found := find_class((module, qualname), object, script)) is None:
            problem = f"the class {brief(qualname)} isn't loaded; import {brief(module)} first"
            raise Mismatch(problem)
    return found[args if len(args) > 1 else args[0]] if args else found

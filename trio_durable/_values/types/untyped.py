"""Forms for values that have no annotation."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from ..annotations import declared_fields, has_fields
from ..data import TAG, tagged, without_tags
from .containers import Entries, Items, Members
from .form import JSON_KINDS, Form, Mismatch, Unstorable, Walk, describe
from .records import Field, Record
from .scalars import BOOL, FLOAT, INT, NONE, STR


class Plain(Form):
    """Plain JSON values, which need no annotation to come back as they were."""

    label = "Any"
    kinds = JSON_KINDS

    def __init__(self) -> None:
        forms = [NONE, BOOL, INT, FLOAT, STR, Items(list, self), Entries(dict, STR, self)]
        self._forms = {form.classes[0]: form for form in forms}

    def dump(self, value: Any, walk: Walk) -> Any:
        form = self._forms.get(type(value))
        if form is None:
            raise Mismatch(
                f"expected a plain JSON value, got {describe(value)}; annotate it with its type"
            )
        return form.dump(value, walk)

    def dump_all(self, values: Collection[Any], walk: Walk) -> list[Any]:
        if len(values) > 4 and len(classes := set(map(type, values))) == 1:
            form = self._forms.get(classes.pop())
            if form is not None:
                return form.dump_all(values, walk)
        return super().dump_all(values, walk)

    def load(self, data: Any) -> Any:
        if type(data) is not list and type(data) is not dict:
            return data
        try:
            return without_tags(data)
        except (KeyError, TypeError, ValueError):
            raise Mismatch(f"the reserved key {TAG!r} is misused") from None

    def load_all(self, items: list[Any]) -> list[Any]:
        loaded: list[Any] = self.load(items)
        return loaded


PLAIN = Plain()


class _AnyEntries(Entries):
    def can_quote_keys(self, kinds: set[type]) -> bool:
        return str not in kinds


class _HookEntries(_AnyEntries):
    """A hook's output may hold tags that are meant as tags, from the hooks that it called."""

    def dump_contents(self, value: Any, walk: Walk) -> Any:
        if TAG not in value:
            return super().dump_contents(value, walk)
        rest = {key: item for key, item in value.items() if key != TAG}
        return {TAG: STR.dump(value[TAG], walk), **super().dump_contents(rest, walk)}


class JsonObject(dict[str, Any]):
    """An object that a person wrote as JSON, in which the reserved key is meant as a tag."""


class Untyped(Form):
    """Any storable value, by its class at run time. The reader supplies the type."""

    label = "Any"
    kinds = JSON_KINDS

    def __init__(self, form_of: Callable[[type], Form], *, from_hook: bool = False) -> None:
        self._form_of = form_of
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
        written = _HookEntries(dict, self, self)
        self._dumpers[JsonObject] = lambda value, walk: written.dump(dict(value), walk)

    def dump(self, value: Any, walk: Walk) -> Any:
        dump = self._dumpers.get(type(value))
        if dump is None:
            dump = self._dumpers[type(value)] = self._dumper(type(value))
        return dump(value, walk)

    def _dumper(self, cls: type) -> Callable[[Any, Walk], Any]:
        declared: Form | None = None
        try:
            declared = self._form_of(cls)
        except Unstorable as error:
            if not has_fields(cls):
                raise Mismatch(str(error)) from None
        if declared is not None and not isinstance(declared, Record):
            return declared.dump if dict not in declared.kinds else _naming(cls, declared.dump)
        fields = [Field(f.name, self, f.required, f.keyword) for f in declared_fields(cls)]
        observed = Record(cls.__name__, cls, fields, needs_trial=False)

        def dump(value: Any, walk: Walk) -> Any:
            # The class's own annotations are more exact, but can't tell what a TypeVar is.
            if declared is not None:
                depth, room = walk.depth, walk.room
                try:
                    return declared.dump(value, walk)
                except Mismatch:
                    walk.depth, walk.room = depth, room
            return observed.dump(value, walk)

        return _naming(cls, dump)


def _naming(cls: type, dump: Callable[[Any, Walk], Any]) -> Callable[[Any, Walk], Any]:
    """Tag objects with their class, in case the reader's type is a union."""

    def named(value: Any, walk: Walk) -> Any:
        data = dump(value, walk)
        return tagged(cls.__name__, data) if type(data) is dict and TAG not in data else data

    return named

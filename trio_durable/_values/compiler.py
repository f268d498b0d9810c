"""From annotations to forms, by way of the hooks that cattrs chooses: ours, or the user's own."""

import contextlib
import functools
import threading
import typing
from collections import deque
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, get_origin

import attrs

from .._errors import SerializationError
from . import tags
from .annotations import Scope, has_fields, hashable, is_relative, origin_of, show
from .form import JSON_KINDS, Form, Recursion, Walk, Wrapper
from .refusals import Mismatch, Unstorable, blaming, describe
from .tags import from_json, tag_of, untagged
from .unions import Union
from .untyped import Described, Untyped, family_of

_NOWHERE = Scope()

#: Makes the form of an annotation that was written in a scope.
Build = Callable[["Compiler", Any, Scope], Form]


class Hooked(Form):
    """A type for which the user has registered cattrs hooks."""

    #: The form that the type would have without hooks, which knows its generated fields.
    fields_from: Form | None = None

    def __init__(self, compiler: "Compiler", annotation: Any, write: Any, read: Any) -> None:
        super().__init__(getattr(annotation, "__name__", None) or show(annotation))
        self._annotation, self._write, self._read = annotation, write, read
        self._output = compiler.hook_output
        is_class = isinstance(annotation, type) and not get_origin(annotation)
        self._class = annotation if is_class else object

    def dump(self, value: Any, walk: Walk) -> Any:
        with contextlib.suppress(TypeError):  # Protocols and TypedDicts can't be asked.
            if not isinstance(value, self._class) and self._class is not float:
                raise self.unexpected(value)
        with blaming(f"the unstructure hook for {self.label}"):
            output = self._write(value)
        if output is value and type(value) not in JSON_KINDS:
            raise Mismatch(f"the unstructure hook for {self.label} returned its argument")
        if tags.has_members(data := self._output.dump(output, walk)):
            # A hook that leaves its members to the converter can take their names. Others can't.
            with contextlib.suppress(Mismatch):
                return self._checked(value, data, walk)
            data = tags.by_value(data)
        return self._checked(value, data, walk)

    def _checked(self, value: Any, data: Any, walk: Walk) -> Any:
        copy = self.load(from_json(walk.write(data)))
        with blaming(f"comparing two of {self.label}"):
            if alike(value, copy):
                return data
        raise Mismatch(
            f"the hooks for {self.label} turn this {type(value).__name__} into "
            f"a different value ({describe(copy)}); they must give back an equal one"
        )

    def load(self, data: Any) -> Any:
        tag = tag_of(data)
        if tags.is_named(data) and (not tag or self._answers_to(tags.short_name(tag))):
            # A mark on the hooked class itself dates from before it had hooks.
            data = untagged(data) if hasattr(self._class, "model_fields") else tags.unnamed(data)
        with blaming(f"the structure hook for {self.label}"):
            return self._read(tags.unescaped(data), self._annotation)

    def _answers_to(self, name: str) -> bool:
        if self._class is object:
            return name == self.label
        return any(tags.short_name(cls.__name__) == name for cls in family_of(self._class))


def alike(a: Any, b: Any) -> bool:
    """Equal, with the same types throughout. NaN is like NaN, and __eq__ is optional."""
    cls = type(a)
    if cls is not type(b):
        return cls is int and type(b) is float and a == b
    if a is b:
        return True
    if cls in (float, complex, Decimal):
        return str(a) == str(b) or bool(a == b)
    if cls in (list, tuple, deque):
        return len(a) == len(b) and all(map(alike, a, b))
    if cls is dict:
        return len(a) == len(b) and all(key in b and alike(a[key], b[key]) for key in a)
    try:
        if a == b:
            return True
    except (TypeError, ValueError):
        # Arrays and tables compare item by item. pandas has a method that compares the whole.
        if hasattr(cls, "equals") and a.equals(b) is True:
            return True
    if cls in JSON_KINDS or cls is bytes:
        return False
    # What copy.copy() would copy: the arguments, the state and any items.
    ours, theirs = (
        [list(part) if hasattr(part, "__next__") else part for part in x.__reduce_ex__(4)[1:]]
        for x in (a, b)
    )
    return alike(ours, theirs)


@attrs.define(eq=False)
class BuiltInHook:
    """One of our own hooks on a converter. It knows how to build its type's form.

    Users' hooks call it through the converter, for the parts of a value. An annotation of ``...``
    stands for any subclass of the class that it is registered for.
    """

    build: Build
    _is_dump: bool
    _annotation: Any
    _converter: Any
    _forms: dict[Any, Form] = attrs.field(factory=dict)

    def __call__(self, given: Any, wanted: Any = None) -> Any:
        if (annotation := self._annotation) is ...:
            annotation = type(given) if self._is_dump else wanted
        try:
            if (form := self._forms.get(annotation)) is None:
                form = Compiler(self._converter).form(annotation, build=self.build)
                self._forms[annotation] = form
        except Unstorable as error:
            raise SerializationError(str(error)) from None
        try:
            if self._is_dump:
                return form.dump(given, Walk(self._converter.max_value_bytes))
            return form.load(given)
        except Mismatch as mismatch:
            unfit = f"the value doesn't fit {form.label}"
            raise mismatch.explain("can't store the value" if self._is_dump else unfit)  # noqa: B904


class Compiler:
    """Builds the forms of a `StrictConverter`, and remembers them. Threads may share it."""

    def __init__(self, converter: Any) -> None:
        self._converter, self.limit = converter, converter.max_value_bytes
        self._lock = threading.RLock()
        self._forms: dict[Any, Form] = {}
        # These join the cache only once the whole annotation has proved storable.
        self._pending: dict[Any, Form] = {}
        self._unlinked: list[Union] = []
        self._refused: dict[Any, str] = {}
        self.described = Described(functools.partial(self.form, scope=Scope(in_class=True)))
        self.hook_output = Untyped(self.form, from_hook=True)
        self.untyped = Untyped(self.form)

    def form(self, annotation: Any, scope: Scope = _NOWHERE, build: Build | None = None) -> Form:
        """Raises Unstorable. With ``build``, hooks for the type itself are passed over."""
        with self._lock:
            outer = self._pending, self._unlinked, self._refused
            self._pending, self._unlinked, self._refused = {}, [], {}
            try:
                form = build(self, annotation, scope) if build else self.part(annotation, scope)
                for union in self._unlinked:
                    union.link()
                self._forms |= self._pending
            except RecursionError:
                raise Unstorable(f"{show(annotation)} expands without end") from None
            finally:
                self._pending, self._unlinked, self._refused = outer
        whole = form.inner if isinstance(form, Wrapper) else form
        if isinstance(whole, Union) and whole.left_out and whole.kinds == {type(None)}:
            # Say so now, rather than after a function has done its work.
            raise Unstorable(whole.left_out[0])
        return form

    def part(self, annotation: Any, scope: Scope) -> Form:
        """The form of a part. A recursive part can't be used until the whole is built."""
        if annotation is typing.Self and scope.owner is not None:
            annotation = scope.owner
        annotation = hashable(annotation)
        cls = origin_of(annotation)
        # A class's own form is the same wherever the class is met.
        is_class = isinstance(cls, type) and (has_fields(cls) or hasattr(cls, "model_fields"))
        key: tuple[Any, ...] = annotation, is_class or scope.in_class
        if is_relative(annotation):
            key += scope.owner, id(scope.module)
        if known := self._forms.get(key) or self._pending.get(key):
            return known
        if key in self._refused:
            raise Unstorable(self._refused[key])
        pending, unlinked = len(self._pending), len(self._unlinked)
        deferred = self._pending[key] = Recursion(show(cls))
        try:
            form = self._dispatch(annotation, scope)
            if form is deferred:
                raise Unstorable(f"{show(annotation)} is defined as itself")
        except Exception as error:
            # A union may go on without this member, so forget all that could refer to it.
            while len(self._pending) > pending:
                self._pending.popitem()
            del self._unlinked[unlinked:]
            if isinstance(error, Unstorable):
                self._refused[key] = str(error)
            raise
        deferred.parts, self._pending[key] = [form], form
        return form

    def _dispatch(self, annotation: Any, scope: Scope) -> Form:
        write = self._converter.get_unstructure_hook(annotation)
        read = self._converter.get_structure_hook(annotation)
        ours = [hook for hook in (write, read) if isinstance(hook, BuiltInHook)]
        if len(ours) == 2:
            return ours[0].build(self, annotation, scope)
        form = Hooked(self, annotation, write, read)
        if not ours:
            with contextlib.suppress(Unstorable):  # The hooks work without it.
                form.fields_from = self._converter.class_form(self, annotation, scope)
            return form
        try:
            form.fields_from = ours[0].build(self, annotation, scope)
        except Unstorable as error:
            missing = "unstructure" if ours[0] is write else "structure"
            raise Unstorable(
                f"{show(annotation)} has no {missing} hook, and without one {error}"
            ) from None
        return form

    def union(self, members: Sequence[Callable[..., Form]], label: str | None = None) -> Form:
        """The union of the forms that these functions make, without those that they can't."""
        forms, left_out = [], []
        for make in members:
            try:
                forms.append(make())
            except Unstorable as error:
                left_out.append(str(error))
        if not forms:
            raise Unstorable(left_out[0])
        if len(members) == 1:
            return forms[0]
        self._unlinked.append(Union(forms, label, left_out))
        return self._unlinked[-1]

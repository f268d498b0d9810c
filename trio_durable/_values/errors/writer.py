"""From an exception to its record, keeping what can be kept in bounded space."""

import contextlib
import reprlib
import traceback
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any, TypeGuard

import msgspec

from ..classes import LINEAGE, MAIN, ClassName, main_module_name, name_of, remember, stored_name
from ..data import to_json
from ..mismatch import Mismatch
from ..shape import dump
from ..types.form import Form, Walk, runs_user_code
from ..types.scalars import SCALARS
from .record import (
    MAX_LINKS,
    MAX_TEXT,
    MESSAGE,
    ErrorRecord,
    Placeholder,
    TracebackNote,
    blank,
    clip,
    printed,
)

_MAX_VALUE = 256 * 1024
_MAX_ITEMS = 100
_MAX_VALUE_DEPTH = 20
# Past the first of these sizes, records lose their detail. Past the second, a group keeps only
# one member of each class, which is enough for `except*` to behave the same.
_DETAILED = 1024 * 1024
_COMPLETE = 3 * 1024 * 1024

# The packages whose frames lie between the engine and the user's function.
_CALLERS = {"trio_durable", "trio", "outcome", "asyncio", "concurrent", "contextlib"}

_CONTAINERS = (list, tuple, set, frozenset)
_NOT_ATTRIBUTES = {"__notes__", "__suppress_context__", "__weakref__", "__dict__", MESSAGE}


def write_error(error: BaseException, form_of: Callable[[type], Form]) -> ErrorRecord:
    try:
        return _Writer(form_of).record(error)
    except Exception:
        # The stack is nearly full, or the class defeats inspection.
        return _outline(error, MAX_TEXT)


def _lineage(cls: type) -> list[ClassName]:
    if LINEAGE in vars(cls):
        return list(vars(cls)[LINEAGE])
    names = [name_of(base) for base in cls.__mro__ if issubclass(base, BaseException)]
    return [names[0], *(n for n in names[1:] if n[0] != "builtins" or n[1] not in _IMPLIED)]


_IMPLIED = ("Exception", "BaseException")


def _outline(error: BaseException, limit: int) -> ErrorRecord:
    own, *bases = [(clip(module, 500), clip(name, 500)) for module, name in _lineage(type(error))]
    record = ErrorRecord(*own, printed(error, limit=limit), bases[:_MAX_ITEMS])
    record.args = [record.message]
    if any(module in MAIN for module, _ in (own, *bases)):
        record.script = clip(main_module_name(), 500)
    return record


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    for cls in type(error).__mro__:
        if cls is BaseExceptionGroup:
            continue
        for name, member in vars(cls).items():
            if type(member) is not MemberDescriptorType or (cls, name) == (AttributeError, "obj"):
                continue
            with contextlib.suppress(AttributeError):
                value = member.__get__(error)
                # OSError prints a filename of None, but not one that was never set.
                if value is not None or cls.__module__ != "builtins":
                    yield name, value
    yield from list(vars(error).items())


def _needs_own_new(cls: type) -> bool:
    try:
        blank(cls)
    except TypeError:
        return True
    return False


def _leaves(group: BaseExceptionGroup[Any]) -> Iterator[BaseException]:
    pending: list[BaseException] = [group]
    seen = set()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, BaseExceptionGroup):
            pending.extend(reversed(error.exceptions))
        else:
            yield error


def _user_frames(error: BaseException, *, is_copy: bool) -> str:
    """The traceback from the user's first frame on.

    A stored exception's copy is raised by us, so there our last frames are left out too, and
    the workflow's frame leads straight to the step's.
    """
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [
        index
        for index, (frame, _) in enumerate(frames)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _CALLERS
    ]
    if not users:
        return ""
    end = users[-1] + 1 if is_copy else len(frames)
    summary = traceback.extract_tb(error.__traceback__, limit=users[0] - len(frames))
    return "".join(traceback.format_list(summary[: end - users[0]][-_MAX_ITEMS:]))


class _Writer:
    def __init__(self, form_of: Callable[[type], Form]) -> None:
        self._form_of = form_of
        self._size = 0
        self._path: list[int] = []
        self._classes: set[type] = set()

    def record(self, error: BaseException) -> ErrorRecord:
        detailed = self._size < _DETAILED
        record = _outline(error, MAX_TEXT if detailed else 200)
        self._size += len(to_json(record))
        if type(error) not in self._classes and LINEAGE not in vars(type(error)):
            remember(type(error))
        self._classes.add(type(error))
        self._path.append(id(error))
        try:
            if detailed:
                self._add_text(record, error)
            self._add_values(record, error)
            if isinstance(error, BaseExceptionGroup):
                record.args = [clip(error.message, MAX_TEXT if detailed else 200)]
                self._add_members(record, error)
            if self._may_follow(error.__cause__):
                record.cause = self.record(error.__cause__)
            elif not error.__suppress_context__ and self._may_follow(error.__context__):
                record.context = self.record(error.__context__)
        finally:
            self._path.pop()
        return record

    def _may_follow(self, error: BaseException | None) -> TypeGuard[BaseException]:
        return (
            error is not None
            and id(error) not in self._path
            and len(self._path) < MAX_LINKS
            and self._size < _DETAILED
        )

    def _add_members(self, record: ErrorRecord, group: BaseExceptionGroup[Any]) -> None:
        nested = len(self._path) < MAX_LINKS and self._size < _COMPLETE
        for member in group.exceptions if nested else _leaves(group):
            if (
                self._size < _COMPLETE
                or not record.exceptions
                or (isinstance(member, BaseExceptionGroup) and self._has_new_class(member))
                or (type(member) not in self._classes and self._size < 2 * _COMPLETE)
            ):
                record.exceptions.append(self.record(member))

    def _has_new_class(self, group: BaseExceptionGroup[Any]) -> bool:
        fresh = any(type(leaf) not in self._classes for leaf in _leaves(group))
        return fresh and self._size < 2 * _COMPLETE

    def _add_text(self, record: ErrorRecord, error: BaseException) -> None:
        notes = vars(error).get("__notes__")
        notes = notes[:_MAX_ITEMS] if isinstance(notes, list) else []
        frames = _user_frames(error, is_copy=any(isinstance(n, TracebackNote) for n in notes))
        for note in notes:
            if isinstance(note, TracebackNote):
                frames += note.traceback
                record.dropped.update(note.dropped)
                record.script = note.script or record.script
            else:
                record.notes.append(printed(note, limit=4000))
        record.traceback = clip(frames)
        self._size += len(to_json([record.traceback, record.notes, record.dropped]))

    def _add_values(self, record: ErrorRecord, error: BaseException) -> None:
        if not isinstance(error, BaseExceptionGroup):
            record.args = []
            for value in BaseException.args.__get__(error)[:_MAX_ITEMS]:  # type: ignore[attr-defined]
                try:
                    record.args.append(self._whole_value(value))
                except Exception:
                    record.args.append(["text", self._texts(value)])
            if _needs_own_new(type(error)):
                with contextlib.suppress(Exception):
                    factory, arguments, *_ = tuple(error.__reduce__())
                    record.new_args = self._whole_value(list(arguments))
                    if getattr(factory, "__self__", None) is type(error):
                        record.factory = getattr(factory, "__name__", "")
        for name, value in _attributes(error):
            if name in _NOT_ATTRIBUTES or type(name) is not str or name != clip(name, 200):
                continue
            if len(record.attributes) + len(record.dropped) >= _MAX_ITEMS:
                break
            try:
                record.attributes[name] = self._whole_value(value)
                record.dropped.pop(name, None)
            except Exception:
                record.dropped[name] = self._texts(value)

    def _texts(self, value: Any) -> tuple[str, str]:
        limit = MAX_TEXT if self._size < _DETAILED else 200
        if type(value) in (*_CONTAINERS, dict):
            texts = (printed(value, reprlib.repr, limit),) * 2
        else:
            texts = printed(value, str, limit), printed(value, repr, limit)
        self._size += len(to_json(texts))
        return texts[0], texts[1]

    def _whole_value(self, value: Any) -> Any:
        size = self._size
        limit = _MAX_VALUE if size < _DETAILED else 200
        data = self._value(value, Walk(limit), 0)
        length = len(to_json(data))
        if length > limit:
            raise Mismatch("too large")
        self._size = size + length
        return data

    def _value(self, value: Any, walk: Walk, depth: int) -> Any:
        """Data that says what its own types are, since no annotation will."""
        cls = type(value)
        walk.charge(2)
        if depth > _MAX_VALUE_DEPTH:
            raise Mismatch("too deep")
        if cls in _CONTAINERS:
            return [cls.__name__, [self._value(item, walk, depth + 1) for item in value]]
        if cls is dict:
            return ["dict", [[self._value(x, walk, depth + 1) for x in p] for p in value.items()]]
        if cls is Placeholder:
            return ["text", [str.__str__(value), value.shown]]
        if isinstance(value, BaseException):
            if not self._may_follow(value):
                raise Mismatch("too deep")
            return ["error", msgspec.to_builtins(self.record(value))]
        if cls in SCALARS:
            data = SCALARS[cls].dump(value, walk)
            return data if data is value else ["scalar", [cls.__name__, data]]
        form = self._form_of(cls)
        data = dump(form, value, walk, verify=runs_user_code(form))
        return ["object", [*stored_name(cls), data]]

"""Exceptions as data: stored in bounded space, and rebuilt without running their code."""

import contextlib
import functools
import inspect
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ClassMethodDescriptorType, MemberDescriptorType
from typing import Any, Self, TypeGuard

import attrs
import msgspec

from .._errors import RemoteError, SerializationError, leaves
from . import tags
from .annotations import show
from .form import Form, Walk, reading, runs_user_code
from .refusals import Mismatch, brief
from .scalars import SCALARS, SCALARS_BY_LABEL
from .shape import dump
from .tags import TAG, from_json, tag_of, to_json, untagged
from .untyped import (
    LINEAGE,
    MAIN,
    ClassName,
    find_class,
    find_type,
    main_module_name,
    name_of,
    remember,
    type_name,
)

MAX_TEXT = 32_000
#: How far causes and nested groups are followed. A group at the end adds its leaves.
MAX_LINKS = 20

#: Set on an instance of a stand-in class: what `str()` gives.
MESSAGE = "_stored_message"


class ErrorRecord(msgspec.Struct, omit_defaults=True):
    module: str
    name: str
    message: str
    bases: list[ClassName] = []
    #: The module that ``__main__`` was, if the class or a base was defined there.
    script: str = ""
    traceback: str = ""
    #: A value is a JSON scalar or ``[kind, content]``.
    args: list[Any] = []
    attributes: dict[str, Any] = {}
    #: For an extension class with hidden state: its own class method that makes one, and
    #: the arguments for that.
    factory: str = "__new__"
    new_args: list[Any] = []
    #: The ``str`` and ``repr`` of each attribute that couldn't be stored.
    dropped: dict[str, tuple[str, str]] = {}
    notes: list[str] = []
    cause: "ErrorRecord | None" = None
    context: "ErrorRecord | None" = None
    exceptions: "list[ErrorRecord]" = []


class Placeholder(str):
    """Prints as the value that couldn't be stored did, so that the message stays the same."""

    shown: str

    def __new__(cls, text: str, shown: str = "") -> Self:
        self = super().__new__(cls, text)
        self.shown = shown
        return self

    def __repr__(self) -> str:
        return self.shown


class TracebackNote(str):
    """The note on a decoded exception. It lets the exception be stored again without loss."""

    traceback = ""
    script = ""
    dropped: dict[str, tuple[str, str]]


def blank(cls: Any) -> Any:
    """An instance made by none of the class's code, or None if it has a compiled ``__new__``."""
    native: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    with contextlib.suppress(TypeError):
        return (OSError if issubclass(cls, OSError) else native).__new__(cls)


def clip(text: str, limit: int = MAX_TEXT) -> str:
    """Valid Unicode of at most ``limit`` characters, with both ends kept."""
    if len(text) <= limit:
        text = str.encode(text, errors="backslashreplace").decode()
    if len(text) <= limit:
        return text
    half = (limit - 7) // 2
    return f"{text[:half]} [...] {text[-half:]}".encode(errors="replace").decode()


def printed(value: object, write: Any = str, limit: int = MAX_TEXT) -> str:
    try:
        return clip(write(value), limit)
    except Exception:
        return f"<unprintable {clip(type(value).__name__, 100)}>"


def check_depth(record: ErrorRecord, depth: int = 0) -> ErrorRecord:
    """Raises ValueError for a record deeper than any that is written, since readers recurse."""
    if depth > MAX_LINKS:
        raise ValueError("it is nested too deeply")
    for link in filter(None, (record.cause, record.context, *record.exceptions)):
        check_depth(link, depth + 1)
    return record


def parse_error(data: bytes) -> ErrorRecord:
    try:
        return check_depth(msgspec.json.decode(data, type=ErrorRecord))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SerializationError(f"the value isn't a stored exception: {error}") from None


@attrs.frozen
class ErrorSummary:
    """A stored exception as text."""

    #: The class's name, without its module.
    type: str
    message: str
    #: With its causes and, for a group, its members.
    traceback: str


def describe_error(data: bytes) -> ErrorSummary:
    """Summarize a stored exception without loading any class."""
    record = parse_error(data)
    return ErrorSummary(record.name.rpartition("<locals>.")[2], record.message, _report(record))


def _report(record: ErrorRecord) -> str:
    lines = []
    if record.cause is not None:
        lines.append(f"{_report(record.cause)}\n\nThat was the direct cause of:\n")
    elif record.context is not None:
        lines.append(f"{_report(record.context)}\n\nWhile that was being handled:\n")
    if record.traceback:
        lines.append(f"Traceback (most recent call last):\n{record.traceback.rstrip()}")
    name = record.name
    if record.module not in ("builtins", "__main__"):
        name = f"{record.module}.{name}"
    lines += [f"{name}: {record.message}" if record.message else name, *record.notes]
    for number, member in enumerate(record.exceptions, 1):
        lines.append(f"+-- {number} of {len(record.exceptions)}")
        lines += [f"| {line}" for line in _report(member).splitlines()]
    return "\n".join(lines)


_MAX_VALUE = 256 * 1024
_MAX_ITEMS = 100
_MAX_VALUE_DEPTH = 20
# Past the first of these sizes, records lose their detail. Past the second, a group keeps only
# one member of each class, which is enough for `except*` to behave the same.
_DETAILED = 1024 * 1024
_COMPLETE = 3 * 1024 * 1024

# The packages whose frames lie between the engine and the user's function.
_CALLERS = {"trio_durable", "trio", "outcome", "asyncio", "concurrent", "contextlib"}

_IMPLIED = (name_of(Exception), name_of(BaseException))
_CONTAINERS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_NOT_ATTRIBUTES = {"__notes__", "__suppress_context__", "__weakref__", "__dict__", MESSAGE}


def write_error(error: BaseException, form_of: Callable[[type], Form]) -> ErrorRecord:
    try:
        return _ErrorWriter(form_of).record(error)
    except Exception:
        # The stack is nearly full, or the class defeats inspection.
        return _sketch(error, MAX_TEXT)


def _lineage(cls: type) -> list[ClassName]:
    if LINEAGE in vars(cls):
        return list(vars(cls)[LINEAGE])
    names = [name_of(base) for base in cls.__mro__ if issubclass(base, BaseException)]
    return [names[0], *(name for name in names[1:] if name not in _IMPLIED)]


def _sketch(error: BaseException, limit: int) -> ErrorRecord:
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


class _ErrorWriter:
    def __init__(self, form_of: Callable[[type], Form]) -> None:
        self._form_of = form_of
        self._size = 0
        self._path: list[int] = []
        self._classes: set[type] = set()

    def record(self, error: BaseException) -> ErrorRecord:
        detailed = self._size < _DETAILED
        record = _sketch(error, MAX_TEXT if detailed else 200)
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
        for member in group.exceptions if nested else leaves(group):
            if self._size < _COMPLETE or not record.exceptions or self._adds_a_class(member):
                record.exceptions.append(self.record(member))

    def _adds_a_class(self, member: BaseException) -> bool:
        is_new = any(type(each) not in self._classes for each in (member, *leaves(member)))
        return is_new and self._size < 2 * _COMPLETE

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
            if blank(type(error)) is None:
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
        if type(value) in (*_CONTAINERS.values(), dict):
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
        if cls in _CONTAINERS.values():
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
        return ["object", [type_name(cls), data]]


@attrs.frozen
class ErrorReader:
    """With ``within``, records are from outside. They may name only built-in exceptions, that
    class and its subclasses, and any attribute that names another class is dropped.
    """

    _form_of: Callable[[Any], Form]
    _within: type | None = None

    def read(self, record: ErrorRecord) -> Exception:
        if not self._allows(record):
            raise Mismatch(f"expected {show(self._within)}, got {brief(record.name)}")
        if not issubclass(Exception, self._within or Exception):
            record = msgspec.structs.replace(record, bases=[])
        unread = Placeholder(record.message, record.message)
        args = [self._value_or(data, unread) for data in record.args]
        attributes, dropped = {}, dict(record.dropped)
        for name, data in record.attributes.items():
            try:
                attributes[name] = self._value(data)
            except Exception:
                dropped[name] = ("<dropped>", "<dropped>")
        lost = [f"args[{index}]" for index, arg in enumerate(args) if type(arg) is Placeholder]
        if record.exceptions:
            args = [str(args[0]) if args else "", [*map(self.read, record.exceptions)]]
        new_args = self._value_or(record.new_args, args) if record.new_args else args
        error = _rebuild(record, args, new_args, attributes, dropped)
        vars(error).pop("__notes__", None)
        if notes := [*record.notes, *_note(record, lost, dropped)]:
            vars(error)["__notes__"] = notes
        if record.cause is not None and self._allows(record.cause):
            _assign(error, "__cause__", self.read(record.cause))
        elif record.context is not None and self._allows(record.context):
            _assign(error, "__context__", self.read(record.context))
        return error

    def _allows(self, record: ErrorRecord) -> bool:
        if self._within is None:
            return True
        # A class that isn't loaded is read as a RemoteError, which only Exception allows.
        if (cls := _loaded((record.module, record.name), record)) is None:
            return issubclass(Exception, self._within)
        return issubclass(cls, self._within) or cls.__module__ == "builtins"

    def _value_or(self, data: Any, otherwise: Any) -> Any:
        with contextlib.suppress(Exception):
            return self._value(data)
        return otherwise

    def _value(self, data: Any) -> Any:
        match data:
            case [kind, items] if kind in _CONTAINERS:
                return _CONTAINERS[kind](map(self._value, items))
            case ["dict", pairs]:
                return {self._value(key): self._value(item) for key, item in pairs}
            case ["text", texts]:
                return Placeholder(*map(str, texts))
            case ["error", record]:
                return self.read(check_depth(msgspec.convert(record, ErrorRecord)))
            case ["scalar", [label, content]]:
                return SCALARS_BY_LABEL[label].load(content)
            # A type's name or, before format 3, its module, name and script.
            case ["object", [*name, state]] if self._within is None:
                return self._form_of(find_type(":".join([*name[2:], *name[:2]]))).load(state)
            case list():
                raise Mismatch("JSON from outside can't name a class")
        return data


def _rebuild(
    record: ErrorRecord,
    args: list[Any],
    new_args: list[Any],
    attributes: dict[str, Any],
    dropped: dict[str, tuple[str, str]],
) -> Exception:
    """The most faithful exception that can be made and that prints the stored message."""
    placeholders = {name: Placeholder(*texts) for name, texts in dropped.items()}
    unfaithful = None
    for cls in _candidates(record):
        if unfaithful is not None and not issubclass(cls, type(unfaithful)):
            break
        for state in (attributes, attributes | placeholders) if dropped else (attributes,):
            try:
                error: Exception = _allocate(cls, record, new_args)
                _fill(error, args, state)
            except Exception:
                break
            if LINEAGE in vars(cls):
                vars(error)[MESSAGE] = record.message
            if printed(error) == record.message:
                return error
            if unfaithful is None:  # Not `or`: an exception with __len__ may be false.
                unfaithful = error
    return RemoteError(record.message) if unfaithful is None else unfaithful


def _candidates(record: ErrorRecord) -> Iterator[type[Exception]]:
    lineage = ((record.module, record.name), *record.bases)
    own = _loaded(lineage[0], record)
    if own is not None:
        yield own
        # Its __str__ needs something that wasn't stored. A subclass still matches `except`.
        with contextlib.suppress(Exception):
            yield _stand_in(lineage, (own,))  # type: ignore[arg-type]
    bases = [cls for name in record.bases if (cls := _loaded(name, record)) is not None]
    if record.exceptions:
        bases.append(ExceptionGroup)
    for start in range(len(bases) + 1):
        rest: list[type] = [RemoteError, *(b for b in bases[start:] if b is not RemoteError)]
        nearest = [a for a in rest if not any(b is not a and issubclass(b, a) for b in rest)]
        with contextlib.suppress(Exception):
            yield _stand_in(lineage, tuple(dict.fromkeys(nearest)))


def _loaded(name: ClassName, record: ErrorRecord) -> type[Exception] | None:
    if name == ("builtins", "BaseExceptionGroup"):
        return ExceptionGroup
    cls = find_class(name, BaseException, record.script)
    return cls if cls is not None and issubclass(cls, Exception) else None


@functools.lru_cache(maxsize=256)
def _stand_in(lineage: tuple[ClassName, ...], bases: tuple[type, ...]) -> Any:
    def stored_message(self: Exception) -> str:
        return str(vars(self).get(MESSAGE, BaseException.__str__(self)))

    module, qualname = lineage[0]
    names = {"__module__": module, "__qualname__": qualname, "__str__": stored_message}
    return type(qualname.rpartition(".")[2], bases, {**names, LINEAGE: lineage})


def _allocate(cls: Any, record: ErrorRecord, new_args: list[Any]) -> Any:
    if record.exceptions:
        return BaseExceptionGroup.__new__(cls, *new_args)
    if (error := blank(cls)) is not None:
        return error
    if record.factory == "__new__":
        return cls.__new__(cls, *new_args)
    # The stored name can pick only a compiled class method of an exception class.
    method = inspect.getattr_static(cls, record.factory)
    if type(method) is ClassMethodDescriptorType and issubclass(method.__objclass__, Exception):
        error = method(cls, *new_args)
        if type(error) is cls:
            return error
    raise TypeError(f"{record.factory} doesn't make an exception")


def _fill(error: Exception, args: list[Any], attributes: dict[str, Any]) -> None:
    cls = type(error)
    _assign(error, "args", tuple(args))
    for name, value in attributes.items():
        if issubclass(cls, UnicodeError) and _is_unsafe_to_print(cls, name, value):
            continue
        if type(getattr(cls, name, None)) is MemberDescriptorType:
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(error, name, value)
        else:
            vars(error)[name] = value


def _is_unsafe_to_print(cls: type[UnicodeError], name: str, value: Any) -> bool:
    """CPython indexes into a Unicode error's text unchecked, and so can crash on these."""
    if not issubclass(cls, UnicodeDecodeError | UnicodeEncodeError | UnicodeTranslateError):
        return False
    if name == "object":
        return type(value) is not (bytes if issubclass(cls, UnicodeDecodeError) else str)
    return name in ("start", "end") and not (type(value) is int and 0 <= value <= sys.maxsize)


def _assign(error: Exception, name: str, value: object) -> None:
    # Straight to the slot: the class may be frozen, or have a field of the same name.
    vars(BaseException)[name].__set__(error, value)


def _note(record: ErrorRecord, lost: list[str], dropped: dict[str, tuple[str, str]]) -> list[str]:
    lines = []
    if record.traceback:
        lines.append(f"Original traceback (most recent call last):\n{record.traceback.rstrip()}")
    if lost or dropped:
        lines.append(f"Couldn't be stored: {', '.join([*lost, *dropped])}")
    note = TracebackNote("\n".join(lines))
    note.traceback, note.script, note.dropped = record.traceback, record.script, dropped
    return [note] if lines else []


class ErrorForm(Form):
    """An exception that is passed or returned, as ``return_exceptions`` gives them."""

    def __init__(self, cls: type[BaseException], form_of: Callable[[type], Form]) -> None:
        super().__init__(cls.__name__, kinds=[dict])
        self._cls, self._form_of = cls, form_of

    def dump(self, value: Any, walk: Walk) -> Any:
        if not isinstance(value, self._cls) or not isinstance(value, Exception):
            raise self.unexpected(value)
        text = to_json(write_error(value, self._form_of))
        walk.charge(len(text) - 1)
        return {TAG: "#0", **from_json(text)}  # The mark tells it from JSON from outside.

    def load(self, data: Any) -> Any:
        try:
            content = data if tag_of(data) is None else untagged(data)
            record = check_depth(msgspec.convert(content, ErrorRecord))
        except (ValueError, msgspec.ValidationError):
            raise self.unexpected(data) from None
        is_ours = tags.has_mark(data) or reading.get().is_ours
        error = ErrorReader(self._form_of, None if is_ours else self._cls).read(record)
        if not isinstance(error, self._cls):
            raise Mismatch(f"expected {self.label}, got {record.name}")
        return error

"""From a record to an exception, without calling its constructor."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ClassMethodDescriptorType, MemberDescriptorType
from typing import Any

import msgspec

from ..._errors import RemoteError
from ..classes import LINEAGE, ClassName, find_class
from ..types.form import Form
from ..types.scalars import SCALARS
from .record import (
    MESSAGE,
    ErrorRecord,
    Placeholder,
    TracebackNote,
    blank,
    check_depth,
    printed,
)

_SCALARS = {cls.__name__: form for cls, form in SCALARS.items()}
_CONTAINERS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}


def read_error(record: ErrorRecord, form_of: Callable[[type], Form]) -> Exception:
    members = [read_error(member, form_of) for member in record.exceptions]
    args, attributes, dropped = [], {}, dict(record.dropped)
    for data in record.args:
        try:
            args.append(_value(data, form_of))
        except Exception:
            args.append(_placeholder(record.message, record.message))
    for name, data in record.attributes.items():
        try:
            attributes[name] = _value(data, form_of)
        except Exception:
            dropped[name] = ("<dropped>", "<dropped>")
    lost = [f"args[{index}]" for index, arg in enumerate(args) if type(arg) is Placeholder]
    if members:
        args = [str(args[0]) if args else "", members]
    try:
        new_args = list(_value(record.new_args, form_of)) if record.new_args else args
    except Exception:
        new_args = args
    error = _rebuild(record, args, new_args, attributes, dropped)
    vars(error)["__notes__"] = [*record.notes, *_note(record, lost, dropped)]
    if record.cause is not None:
        _assign(error, "__cause__", read_error(record.cause, form_of))
    elif record.context is not None:
        _assign(error, "__context__", read_error(record.context, form_of))
    if not vars(error)["__notes__"]:
        del vars(error)["__notes__"]
    return error


def _rebuild(
    record: ErrorRecord,
    args: list[Any],
    new_args: list[Any],
    attributes: dict[str, Any],
    dropped: dict[str, tuple[str, str]],
) -> Exception:
    """The most faithful exception that can be made and that prints the stored message."""
    placeholders = {name: _placeholder(*texts) for name, texts in dropped.items()}
    unfaithful = None
    for cls in _candidates(record):
        if unfaithful is not None and not issubclass(cls, type(unfaithful)):
            break
        for state in (attributes, attributes | placeholders) if dropped else (attributes,):
            try:
                error = _allocate(cls, record, new_args)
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
            only: tuple[type, ...] = (own,)
            yield _stand_in(lineage, only)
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
    module, qualname = lineage[0]

    def stored_message(self: Exception) -> str:
        return str(vars(self).get(MESSAGE, BaseException.__str__(self)))

    namespace = {
        "__module__": module,
        "__qualname__": qualname,
        "__str__": stored_message,
        LINEAGE: lineage,
    }
    return type(qualname.rpartition(".")[2], bases, namespace)


def _allocate(cls: type[Exception], record: ErrorRecord, new_args: list[Any]) -> Exception:
    if record.exceptions:
        return BaseExceptionGroup.__new__(cls, *new_args)  # type: ignore[type-var]
    try:
        return blank(cls)
    except TypeError:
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


def _note(
    record: ErrorRecord, lost: list[str], dropped: dict[str, tuple[str, str]]
) -> list[TracebackNote]:
    lines = []
    if record.traceback:
        lines.append(f"Original traceback (most recent call last):\n{record.traceback.rstrip()}")
    if lost or dropped:
        lines.append(f"Couldn't be stored: {', '.join([*lost, *dropped])}")
    if not lines:
        return []
    note = TracebackNote("\n".join(lines))
    note.traceback, note.script, note.dropped = record.traceback, record.script, dropped
    return [note]


def _placeholder(text: str, shown: str) -> Placeholder:
    placeholder = Placeholder(text)
    placeholder.shown = shown
    return placeholder


def _value(data: Any, form_of: Callable[[type], Form]) -> Any:
    if type(data) is not list:
        return data
    kind, content = data
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_value(item, form_of) for item in content)
    if kind == "dict":
        return {_value(key, form_of): _value(item, form_of) for key, item in content}
    if kind == "text":
        return _placeholder(*map(str, content))
    if kind == "error":
        return read_error(check_depth(msgspec.convert(content, ErrorRecord)), form_of)
    if kind == "scalar":
        return _SCALARS[content[0]].load(content[1])
    module, qualname, script, state = content
    cls = find_class((module, qualname), object, script)
    if cls is None:
        raise LookupError(qualname)
    return form_of(cls).load(state)

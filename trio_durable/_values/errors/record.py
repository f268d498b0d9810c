"""What is stored of an exception, and the parts that its writer and reader share."""

from typing import Any

import attrs
import msgspec

from ..._errors import SerializationError
from ..classes import ClassName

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

    shown = ""

    def __repr__(self) -> str:
        return self.shown


class TracebackNote(str):
    """The note on a decoded exception. It lets the exception be stored again without loss."""

    traceback = ""
    script = ""
    dropped: dict[str, tuple[str, str]]


def blank(cls: type[Exception]) -> Exception:
    """An instance made by none of the class's own code.

    Raises TypeError if the class is from an extension module that has its own ``__new__``.
    """
    native: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: Exception = (OSError if issubclass(cls, OSError) else native).__new__(cls)
    return error


def clip(text: str, limit: int = MAX_TEXT) -> str:
    """Valid Unicode of at most ``limit`` characters, with both ends kept."""
    if len(text) <= limit:
        text = str.encode(text, errors="backslashreplace").decode()
    if len(text) <= limit:
        return text
    half = (limit - 7) // 2
    return f"{text[:half]} [...] {text[-half:]}".encode(errors="replace").decode()


def printed(value: object, show: Any = str, limit: int = MAX_TEXT) -> str:
    try:
        return clip(show(value), limit)
    except Exception:
        return f"<unprintable {clip(type(value).__name__, 100)}>"


_decoder = msgspec.json.Decoder(ErrorRecord)


def check_depth(record: ErrorRecord) -> ErrorRecord:
    """Raises ValueError for a record deeper than any that is written, since readers recurse."""
    level = [record]
    for _ in range(MAX_LINKS + 1):
        level = [
            link
            for outer in level
            for link in (outer.cause, outer.context, *outer.exceptions)
            if link is not None
        ]
        if not level:
            return record
    raise ValueError("it is nested too deeply")


def parse_error(data: bytes) -> ErrorRecord:
    try:
        return check_depth(_decoder.decode(data))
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


def headline(record: ErrorRecord) -> str:
    name = record.name
    if record.module not in ("builtins", "__main__"):
        name = f"{record.module}.{name}"
    return f"{name}: {record.message}" if record.message else name


def _report(record: ErrorRecord) -> str:
    lines = []
    if record.cause is not None:
        lines.append(f"{_report(record.cause)}\n\nThat was the direct cause of:\n")
    elif record.context is not None:
        lines.append(f"{_report(record.context)}\n\nWhile that was being handled:\n")
    if record.traceback:
        lines.append(f"Traceback (most recent call last):\n{record.traceback.rstrip()}")
    lines += [headline(record), *record.notes]
    for number, member in enumerate(record.exceptions, 1):
        lines.append(f"+-- {number} of {len(record.exceptions)}")
        lines += [f"| {line}" for line in _report(member).splitlines()]
    return "\n".join(lines)

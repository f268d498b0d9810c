"""Making stored values safe and short enough to show."""

import json
import math
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate, islice, pairwise
from typing import Any

import attrs

from .._records.execution import Execution, Status
from .._values import ErrorSummary

# Python refuses to write longer ints in decimal.
_DECIMAL_BITS = 14_000
# Invisible, but part of ordinary Persian, Indic and emoji text, as the tags in flags are. After
# ASCII they could only make two names look alike.
_JOINERS = "\u200c\u200d\u200e\u200f\u061c"
_ARGUMENTS_SHOWN = 12
_NARROWEST_ARGUMENT = 30


def printable(text: str) -> str:
    """One line, with the characters that a terminal obeys, or that hide or reorder, spelled out."""
    if text.isprintable():
        return text
    return "".join(
        char if _is_harmless(char, before) else ascii(char)[1:-1]
        for before, char in pairwise(" " + text)
    )


def _is_harmless(char: str, before: str) -> bool:
    if char in _JOINERS or "\U000e0020" <= char <= "\U000e007f":
        return not before.isascii()
    # An unassigned character is most likely an emoji that is newer than Python's tables.
    return char.isprintable() or unicodedata.category(char) in ("Zs", "Cn")


def clip(text: str, width: int) -> str:
    """One printable line, cut short if need be."""
    return printable(text if len(text) <= width else text[: width - 1] + "…")


def jsonable(value: Any) -> Any:
    """What JSON can say of a value, a time or a record. NaN and huge ints become strings."""
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, ErrorSummary):
        return {"type": value.type, "message": value.message, "traceback": value.traceback}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if attrs.has(type(value)):
        return jsonable(attrs.asdict(value, recurse=False))
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > _DECIMAL_BITS:
        return hex(value)
    return value


def brief(value: Any, width: int = 80) -> str:
    """A plain value as one line of JSON, at a cost that follows the width and not the value."""
    text = ""
    for piece in _pieces(value, width):
        text += piece
        if len(text) > width:
            break
    return clip(text, width)


def _pieces(value: Any, width: int) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield from (", " * bool(index), *_pieces(key, width), ": ")
            yield from _pieces(item, width)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield ", " * bool(index)
            yield from _pieces(item, width)
        yield "]"
    else:
        scalar = value[:width] if isinstance(value, str) else jsonable(value)
        yield json.dumps(scalar, ensure_ascii=False)


def is_clipped(value: Any, width: int) -> bool:
    """Whether `brief` leaves some of a value out."""
    return any(length > width for length in accumulate(map(len, _pieces(value, width))))


def size(value: Any) -> str:
    """How large a plain value is as JSON, roughly."""
    try:
        count = len(json.dumps(value, ensure_ascii=False).encode())
    except ValueError:  # An int too long for decimal.
        count = len(json.dumps(jsonable(value)))
    if count < 1000:
        return f"{count} bytes"
    return f"{count / 1e3:.1f} kB" if count < 1e6 else f"{count / 1e6:.1f} MB"


def sized(value: Any, width: int = 80) -> str:
    """`brief`, and the value's size if that isn't all of it."""
    return brief(value, width) + (f" <{size(value)}>" if is_clipped(value, width) else "")


def brief_arguments(arguments: Any, width: int = 80) -> str:
    """Arguments as they would stand between a call's brackets. Each gets a share of the width."""
    if not isinstance(arguments, dict):
        return "" if arguments is None else sized(arguments, width)
    share = max(width // max(len(arguments), 1), _NARROWEST_ARGUMENT)
    shown = [
        ("" if name.isdecimal() else f"{clip(name, share)}=") + sized(value, share)
        for name, value in islice(arguments.items(), _ARGUMENTS_SHOWN)
    ]
    more = len(arguments) - len(shown)
    return ", ".join(shown) + (f", and {more:,} more" if more else "")


def brief_error(error: ErrorSummary, width: int = 200) -> str:
    """An exception's last line."""
    return clip(f"{error.type}: {error.message}" if error.message else error.type, width)


def span(seconds: float) -> str:
    """A duration, roughly."""
    seconds = max(seconds, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length * (1 if unit == "s" else 2):
            return f"{seconds / length:.{0 if seconds >= 10 * length else 1}f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def standing(execution: Execution) -> str:
    """Its status, but ``terminated`` for one that was ended without being asked to stop."""
    is_terminated = execution.status is Status.CANCELLED and execution.cancelled_at is None
    return "terminated" if is_terminated else execution.status


def stamp(when: datetime) -> str:
    """A time in UTC, to the second."""
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def relative(when: datetime, now: datetime) -> str:
    """How far off a time is."""
    ahead = (when - now).total_seconds()
    return f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago"


def quoted(name: str) -> str:
    """A name within a sentence. Unlike ``repr``, it leaves the letters of every script alone."""
    return f"'{printable(name)}'"


def counted(number: int, noun: str) -> str:
    """Such as ``1 execution`` or ``2,000 executions``."""
    return f"{number:,} {noun}{'s' * (number != 1)}"

"""Making stored values safe and short enough to show."""

import json
import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import attrs

from .._values import ErrorSummary

# Python refuses to write longer ints in decimal.
_DECIMAL_BITS = 14_000


def printable(text: str) -> str:
    """One line, with control characters spelled out so that a terminal doesn't obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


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


def brief_arguments(arguments: Any, width: int = 80) -> str:
    """Arguments as they would stand between a call's brackets."""
    if not isinstance(arguments, dict):
        return "" if arguments is None else brief(arguments, width)
    text = ""
    for name, value in arguments.items():
        text += ", " * bool(text) + ("" if name.isdecimal() else f"{name}=") + brief(value, width)
        if len(text) > width:
            break
    return clip(text, width)


def brief_error(error: ErrorSummary, width: int = 200) -> str:
    """An exception's last line."""
    return clip(f"{error.type}: {error.message}" if error.message else error.type, width)


def span(seconds: float) -> str:
    """A duration, roughly."""
    seconds = max(seconds, 0)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size * (1 if unit == "s" else 2):
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def stamp(when: datetime) -> str:
    """A time in UTC, to the second."""
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def relative(when: datetime, now: datetime) -> str:
    """How far off a time is."""
    ahead = (when - now).total_seconds()
    return f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago"

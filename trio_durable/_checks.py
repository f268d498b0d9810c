"""Checks on the names and numbers that users pass in."""

import math
import reprlib
import sys
from datetime import datetime, timedelta
from typing import Any, get_args

from ._errors import LimitExceeded

MAX_NAME_BYTES = 256

Duration = float | timedelta

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


def shown(value: object) -> str:
    """A refused value for a message, which stays short however large the value is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return _short.repr(value)


def check_name(value: object, what: str, limit: int = MAX_NAME_BYTES) -> str:
    """An id or name that every store can hold."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, got {type(value).__name__}; convert it with str()")
    try:
        too_long = len(value) > limit or len(value.encode()) > limit
    except UnicodeEncodeError:
        raise ValueError(f"{what} {shown(value)} isn't valid Unicode; decode its source") from None
    if too_long:
        raise LimitExceeded(
            f"{what} {value[:20]!r}... is over the limit of {limit} bytes; shorten or hash it"
        )
    if not value or "\0" in value:
        raise ValueError(f"{what} must be some text without NUL characters, got {shown(value)}")
    return value if type(value) is str else value.encode().decode()


def check_duration(value: object, what: str) -> float:
    """Seconds, from seconds or a timedelta. Infinity is allowed."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, got {shown(value)}")
    if not value >= 0:
        raise ValueError(f"{what} must be 0 seconds or more, got {shown(value)}")
    if value != math.inf and value > sys.float_info.max:
        raise ValueError(f"{what} is too large, {shown(value)}; use math.inf for never")
    return float(value)


def check_timeout(value: object, what: str = "timeout") -> float | None:
    """Like `check_duration`, with None for never."""
    seconds = math.inf if value is None else check_duration(value, what)
    return None if seconds == math.inf else seconds


def check_count(value: object, what: str, minimum: int = 1) -> int:
    """A whole number that fits in a record."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be an int, got {shown(value)}")
    if not minimum <= value < 2**31:
        raise ValueError(f"{what} must be from {minimum} to {2**31 - 1}, got {shown(value)}")
    return value


def check_positive(value: object, what: str) -> float:
    """A finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be a number, got {shown(value)}")
    if not 0 < value <= sys.float_info.max:
        raise ValueError(f"{what} must be finite and above 0, got {shown(value)}")
    return float(value)


def check_choice(value: object, what: str, choices: object) -> Any:
    """One of the values of a `Literal`."""
    if value not in get_args(choices):
        raise ValueError(f"{what} must be one of {get_args(choices)}, got {shown(value)}")
    return value


def check_time(value: object, what: str) -> float:
    """Unix time, from an aware datetime."""
    if not isinstance(value, datetime):
        raise TypeError(f"{what} must be an aware datetime, got {shown(value)}")
    if value.utcoffset() is None:
        raise ValueError(f"{what}, {value}, has no time zone, so it is ambiguous; give it a tzinfo")
    return value.timestamp()


def check_with_message(value: object) -> None:
    """Refuse a ``with_message`` option that has the wrong number of parts."""
    if value is not None and not (isinstance(value, tuple | list) and len(value) in (2, 3)):
        raise TypeError("with_message must be (topic, value) or (topic, value, key)")

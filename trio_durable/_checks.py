"""Checks on the names and numbers that users pass in."""

import math
from datetime import timedelta

from ._errors import LimitExceeded

MAX_NAME_BYTES = 256

Duration = float | timedelta


def check_name(value: object, what: str, limit: int = MAX_NAME_BYTES) -> str:
    """An id or name that every store can hold."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, got {type(value).__name__}; convert it with str()")
    try:
        too_long = len(value) > limit or len(value.encode()) > limit
    except UnicodeEncodeError:
        raise ValueError(f"{what} {value!r} isn't valid Unicode; decode its source") from None
    if too_long:
        raise LimitExceeded(
            f"{what} {value[:20]!r}... is over the limit of {limit} bytes; shorten or hash it"
        )
    if not value or "\0" in value:
        raise ValueError(f"{what} must be some text without NUL characters, got {value!r}")
    return value if type(value) is str else value.encode().decode()


def check_duration(value: object, what: str) -> float:
    """Seconds, from seconds or a timedelta. Infinity is allowed."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, got {value!r}")
    if not value >= 0:
        raise ValueError(f"{what} must be 0 seconds or more, got {value!r}")
    return float(value)


def check_timeout(value: object, what: str = "timeout") -> float | None:
    """Like `check_duration`, with None for never."""
    seconds = math.inf if value is None else check_duration(value, what)
    return None if seconds == math.inf else seconds


def check_count(value: object, what: str, minimum: int = 1) -> int:
    """A whole number that fits in a record."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be an int, got {value!r}")
    if not minimum <= value < 2**31:
        raise ValueError(f"{what} must be from {minimum} to {2**31 - 1}, got {value!r}")
    return value


def check_positive(value: object, what: str) -> float:
    """A finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{what} must be a number, got {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{what} must be finite and above 0, got {value!r}")
    return float(value)

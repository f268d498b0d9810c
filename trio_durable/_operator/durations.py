"""Reading durations and times that a person typed."""

import math
import re
from datetime import UTC, datetime

_LONGEST_TEXT = 100
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_WORDS = {
    "sec": "s",
    "second": "s",
    "min": "m",
    "minute": "m",
    "hour": "h",
    "day": "d",
    "week": "w",
}
_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


def read_duration(text: str) -> float | None:
    """The seconds in such as ``90``, ``15m`` or ``1d12h``, or None if it isn't a duration."""
    if len(text := text.lower()) > _LONGEST_TEXT:
        return None
    parts = _PART.findall(text)
    units = [_WORDS.get(unit.removesuffix("s"), unit) for _, unit in parts]
    units = ["s"] if units == [""] else units
    if not parts or _PART.sub("", text) or not all(unit in _UNITS for unit in units):
        return None
    total = sum(float(n) * _UNITS[unit] for (n, _), unit in zip(parts, units, strict=True))
    return total if math.isfinite(total) else None


def read_time(text: str, now: datetime, what: str) -> datetime:
    """A time in ISO 8601, which is UTC unless it says otherwise, or a duration before now."""
    clean = text.strip().upper().removesuffix("UTC").removesuffix("AGO").strip()
    try:
        if clean == "NOW":
            return now
        # A bare number could be a year or a Unix time, so a duration here needs its unit.
        if clean[-1:].isalpha() and (seconds := read_duration(clean)) is not None:
            return datetime.fromtimestamp(max(now.timestamp() - seconds, 0), UTC)
        when = datetime.fromisoformat(clean)
        return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{what} can't be {text[:_LONGEST_TEXT]!r}; write a time such as 2030-01-31 or "
            "2030-01-31T09:30, in UTC, or how long ago, such as 2h"
        ) from None

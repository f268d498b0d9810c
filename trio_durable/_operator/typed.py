"""Reading what a person typed or saved: durations, times, searches and JSON."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from .._api.engine import check_status
from .._checks import check_name
from .._errors import LimitExceeded, SerializationError
from .._records.indexes import check_tags
from .._transitions.find import Filter
from .._values import JsonObject

# Four times the limit on a stored value, which leaves room for indentation.
MAX_JSON_BYTES = 64 << 20

_LONGEST_TEXT = 100
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_WORDS = {word: word[0] for word in ("sec", "second", "min", "minute", "hour", "day", "week")}
_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")
# In a name, a backslash keeps the "=" or backslash after it from meaning anything.
_TAG = re.compile(r"((?:\\[\\=]|[^=])++)=(.*)", re.DOTALL)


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


def read_filter(now: datetime, terms: Mapping[str, Any]) -> Filter:
    """What the terms of a search mean, each under its option's name. Empty text is no condition."""
    given = {name: term for name, term in terms.items() if term}
    tags = read_tags(filter(None, given.pop("tag", ())))
    wanted: dict[str, Any] = {"finished_since": 0} if given.pop("finished", False) else {}
    for name, term in given.items():
        if name.endswith(("since", "until")):
            wanted[name] = read_time(term, now, name.replace("_", " ")).timestamp()
        elif name in ("roots", "retrying"):
            wanted[name] = True
        elif name == "version":
            if not re.fullmatch("[1-9][0-9]{0,17}", term):
                raise ValueError(
                    f"a version is a whole number from 1; got {term[:_LONGEST_TEXT]!r}"
                )
            wanted[name] = int(term)
        elif name == "status":
            wanted[name] = check_status(term)
        else:
            wanted[name] = term if name == "reason" else check_name(term, f"the {name}")
    return Filter(tags=tags, **wanted)


def read_tags(texts: Iterable[str]) -> dict[str, str]:
    """Tags, each written ``name=value``."""
    tags: dict[str, str] = {}
    for text in texts:
        if (match := _TAG.fullmatch(text)) is None:
            raise ValueError(f"write a tag as name=value, such as tenant=acme; got {text[:100]!r}")
        name, value = re.sub(r"\\([\\=])", r"\1", match[1]), match[2]
        if tags.setdefault(name, value) != value:
            raise ValueError(f"tag {name[:100]!r} is given two values, and an execution has one")
    return check_tags(tags)


def write_tag(name: str, value: str) -> str:
    """A tag as `read_tags` takes it."""
    return re.sub(r"[\\=]", r"\\\g<0>", name) + f"={value}"


def read_json(data: bytes | str, what: str) -> Any:
    """A value for `Engine.resolve` and its like. ``what`` names the source in errors."""
    if len(data) > MAX_JSON_BYTES:
        raise LimitExceeded(f"{what} is over {MAX_JSON_BYTES >> 20} MiB; pass a reference instead")
    try:
        return json.loads(data, object_pairs_hook=_object, parse_float=_float, parse_int=_int)
    except json.JSONDecodeError as error:
        raise SerializationError(f"{what} isn't JSON ({error}); {_remedy(error)}") from None
    except UnicodeDecodeError as error:
        raise SerializationError(f"{what} isn't UTF-8 ({error}); save it so") from None
    except ValueError as error:
        raise SerializationError(f"{what} can't be taken: {error}") from None
    except RecursionError:
        raise LimitExceeded(f"{what} has more than 100 levels of nesting; flatten it") from None


def _remedy(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not (before or rest):
        return "it is empty, so give a value, or null for none"
    if rest.startswith("```"):
        return "take away the ``` around it"
    if rest.startswith(("//", "/*", "#")):
        return "take out the comment, since JSON has none"
    # Python versions differ in whether they point at the comma or past it.
    if re.match(r",\s*[]}]", before[-1:] + rest) or re.match(r",\s*[]}]", rest):
        return "take out the comma before the closing bracket"
    return 'write true, false and null in lower case, and text in straight double quotes, as "text"'


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key[:100]!r} twice; keep one")
    return JsonObject(found) if "$pytype" in found else found


def _int(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text[:20]}... has too many digits; put it in quotes") from None


def _float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:100]} is too large for a float; put it in quotes")
    return number

"""Reading JSON that a person typed or saved."""

import json
import math
import re
from collections import Counter
from typing import Any

from .._errors import LimitExceeded, SerializationError
from .._values import JsonObject

# Four times the limit on a stored value, which leaves room for indentation.
MAX_JSON_BYTES = 64 << 20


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

"""Stored JSON, and what can be done with it without knowing any type.

"Data" in this package means parsed JSON. One key is reserved in it: an object with TAG either
names the type that it holds, or is one of three escapes for what JSON can't say.
"""

import math
from typing import Any

import msgspec

from .._errors import SerializationError

TAG = "$pytype"
CONTENT = "$value"
NON_FINITE = "non-finite"
BIG_INT = "big-int"
PAIRS = "key-value"
ESCAPES: dict[str, type] = {NON_FINITE: float, BIG_INT: int, PAIRS: dict}
NON_FINITE_FLOATS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

_TAG_BYTES = TAG.encode()

to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode


def parse(stored: bytes) -> Any:
    try:
        return from_json(stored)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SerializationError(f"the value can't be read as JSON: {error}") from None


def envelope(tag: str, content: Any) -> dict[str, Any]:
    return {TAG: tag, CONTENT: content}


def tagged(tag: str, data: Any) -> dict[str, Any]:
    if type(data) is dict and TAG not in data and CONTENT not in data:
        return {TAG: tag, **data}
    return envelope(tag, data)


def tag_of(data: Any) -> str | None:
    tag = data.get(TAG) if type(data) is dict else None
    return tag if type(tag) is str else None


def untagged(data: dict[str, Any]) -> Any:
    if CONTENT in data and len(data) == 2:
        return data[CONTENT]
    return {key: item for key, item in data.items() if key != TAG}


def kind_of(data: Any) -> type:
    """The JSON type that data stands for, seeing through escapes."""
    tag = tag_of(data)
    return type(data) if tag is None else ESCAPES.get(tag, dict)


def key_text(data: Any) -> str:
    return data if type(data) is str else to_json(data).decode()


def without_tags(data: Any) -> Any:
    # Searching the text is far quicker than walking the data, and tags are rare.
    return _strip(data) if _TAG_BYTES in to_json(data) else data


def _strip(data: Any) -> Any:
    if type(data) is list:
        return [_strip(item) for item in data]
    if type(data) is not dict:
        return data
    tag = tag_of(data)
    if tag is None:
        return {key: _strip(item) for key, item in data.items()}
    content = untagged(data)
    if tag == NON_FINITE:
        return NON_FINITE_FLOATS[content]
    if tag == BIG_INT:
        return int(content, 16)
    if tag == PAIRS:
        return {key_text(_strip(key)): _strip(item) for key, item in content}
    return _strip(content)


def plain(data: bytes) -> Any:
    """The stored value as dicts, lists, strings, numbers, booleans and None."""
    parsed = parse(data)
    if _TAG_BYTES not in data:
        return parsed
    try:
        return _strip(parsed)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise SerializationError(f"the value misuses the reserved key {TAG!r}") from None


def same_plain(a: bytes, b: bytes) -> bool:
    """Whether two stored values are equal as data. Key order doesn't count; true is not 1."""
    return a == b or same_data(parse(a), parse(b))


def same_data(a: Any, b: Any) -> bool:
    pending = [(a, b)]
    while pending:
        a, b = pending.pop()
        tag_a, tag_b = tag_of(a), tag_of(b)
        # A type's name counts only when both sides give one.
        if tag_b is None and tag_a is not None and tag_a not in ESCAPES:
            pending.append((untagged(a), b))
        elif tag_a is None and tag_b is not None and tag_b not in ESCAPES:
            pending.append((a, untagged(b)))
        elif type(a) is dict and type(b) is dict:
            if a.keys() != b.keys():
                return False
            pending.extend((item, b[key]) for key, item in a.items())
        elif type(a) is list and type(b) is list:
            if len(a) != len(b):
                return False
            pending.extend(zip(a, b, strict=True))
        elif (type(a) is bool) != (type(b) is bool) or a != b:
            return False
    return True

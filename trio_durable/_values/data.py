"""Stored JSON, and what can be done with it without knowing any type.

"Data" in this package means parsed JSON. One key is reserved in it: an object with TAG either
names the type that it holds, or is one of three escapes for what JSON can't say. A pydantic
model's tag ends in a mark, "#" and a hex number, and may have no name before it.
"""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Any

import msgspec

from .._errors import SerializationError

TAG = "$pytype"
CONTENT = "$value"
NON_FINITE = "non-finite"
BIG_INT = "big-int"
PAIRS = "key-value"
#: Begins the tag of a value whose class no annotation names: "class:script:module:name".
CLASS = "class:"
#: Begins the tag of a call's arguments, which says how they were passed.
CALL = "call "
#: The tag of a value that is stored though its annotation doesn't allow it.
UNCHECKED = "not-as-declared"
ESCAPES: dict[str, type] = {NON_FINITE: float, BIG_INT: int, PAIRS: dict}
NON_FINITE_FLOATS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)

_TAG_BYTES = TAG.encode()
_MARKED = re.compile(r"(.*)#([0-9a-f]+)")
_PRIVILEGED = re.compile(
    rf'[{{,]"\{TAG}":"({CLASS}|{UNCHECKED}"|([^"\\]|\\.)*#[0-9a-f]+")'.encode()
)

to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode


def parse(stored: bytes) -> Any:
    try:
        return from_json(stored)
    except UNREADABLE as error:
        raise unreadable(error) from None


def unreadable(error: Exception) -> SerializationError:
    return SerializationError(f"the value can't be read as JSON: {error}")


def envelope(tag: str, content: Any) -> dict[str, Any]:
    return {TAG: tag, CONTENT: content}


def tagged(tag: str, data: Any) -> dict[str, Any]:
    if type(data) is dict and TAG not in data and CONTENT not in data:
        return {TAG: tag, **data}
    return data | {TAG: tag + data[TAG]} if tag_of(data) == "" else envelope(tag, data)


def tag_of(data: Any) -> str | None:
    """The tag without its mark."""
    tag = data.get(TAG) if type(data) is dict else None
    if type(tag) is not str:
        return None
    return marked[1] if "#" in tag and (marked := _MARKED.fullmatch(tag)) else tag


def mark_of(data: Any) -> int | None:
    marked = tag_of(data) is not None and _MARKED.fullmatch(data[TAG])
    return int(marked[2], 16) if marked else None


def is_privileged(data: Any) -> bool:
    """Whether data has a tag that picks a class freely, or that skips a check.

    Only the codec may write those, for a value that it has seen. Text from outside must not.
    """
    return _PRIVILEGED.search(to_json(data)) is not None


def short_name(tag: str) -> str:
    """A tag without its module and type arguments."""
    return tag.partition("[")[0].rpartition(".")[2]


def unnamed(data: dict[str, Any]) -> Any:
    """What `tagged` was given: the data without its tag's name, but with any mark."""
    mark = mark_of(data)
    return untagged(data) if mark is None else data | {TAG: f"#{mark:x}"}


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


def unescaped(data: Any) -> Any:
    """Data with its escapes undone, as a hook wrote it. The names of types stay."""
    return _unescape(data) if _TAG_BYTES in to_json(data) else data


def _unescape(data: Any) -> Any:
    if type(data) is list:
        return [_unescape(item) for item in data]
    if type(data) is not dict:
        return data
    tag = tag_of(data)
    if tag in (NON_FINITE, BIG_INT):
        return _strip(data)
    if tag == PAIRS:
        # Keys that a dict can't hold, or would mistake for others, stay as pairs.
        with contextlib.suppress(TypeError):
            entries = {_frozen(_unescape(key)): item for key, item in data[CONTENT]}
            if TAG not in entries and len(entries) == len(data[CONTENT]):
                return {key: _unescape(item) for key, item in entries.items()}
    return {key: _unescape(item) for key, item in data.items()}


def _frozen(key: Any) -> Any:
    return tuple(map(_frozen, key)) if type(key) is list else key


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


def same_data(a: Any, b: Any, same_object: Callable[[Any, Any], bool] | None = None) -> bool:
    """``same_object`` may vouch for a part of ``b`` that names its class."""
    pending = [(a, b)]
    while pending:
        a, b = pending.pop()
        tag_a, tag_b = tag_of(a), tag_of(b)
        if tag_b and same_object is not None and same_object(a, b):
            continue
        named_a, named_b = (tag is not None and tag not in ESCAPES for tag in (tag_a, tag_b))
        if named_a or named_b:
            # A type's name counts only when both sides give one.
            names = {tag for tag in (tag_a, tag_b) if tag and not tag.startswith((CLASS, CALL))}
            if named_a and named_b and len(names) > 1:
                return False
            pending.append((untagged(a) if named_a else a, untagged(b) if named_b else b))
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

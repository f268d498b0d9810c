"""Stored JSON, its tags, and what can be done with it without knowing any type.

"Data" in this package means parsed JSON. One key is reserved in it: an object with TAG either
names the type that it holds, or is one of four escapes for what JSON can't say. A pydantic
model's or an exception's tag ends in a mark, which begins with "#", and may have no name before it.
"""

import contextlib
import hashlib
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from .._errors import SerializationError

TAG = "$pytype"
CONTENT = "$value"
NON_FINITE = "non-finite"
BIG_INT = "big-int"
PAIRS = "key-value"
#: Holds an enum member's value and then its name, or the names of a flag's bits.
MEMBER = "enum-member"
#: Begins the tag of a value whose class no annotation names: "class:script:module:name".
CLASS = "class:"
#: Begins the tag of a call's arguments, which says how they were passed.
CALL = "call "
#: Beside the CONTENT of an execution's input: the defaults of the parameters that it left out.
DEFAULTS = "$defaults"
#: The tag of a value that people aren't shown.
SECRET = "secret-value"
#: The tag of a value that is stored though its annotation doesn't allow it.
UNCHECKED = "not-as-declared"
ESCAPES: dict[str, type] = {NON_FINITE: float, BIG_INT: int, PAIRS: dict, MEMBER: dict}
NON_FINITE_FLOATS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


_TAG_BYTES = TAG.encode()
_MEMBER_BYTES = f'"{TAG}":"{MEMBER}"'.encode()
_NAMES = slice(1, None)
_MARKED = re.compile(r"(.*)#([0-9a-f]+)(?:\+([0-9a-f]+))?")
# Format 2 had no tag for a secret, but named its class in a union.
_SECRETS = (SECRET, "SecretStr", "SecretBytes")
_PRIVILEGED = re.compile(
    rf'[{{,]"\{TAG}":"({CLASS}|{UNCHECKED}"|{SECRET}"|([^"\\]|\\.)*#[0-9a-f+]+")'.encode()
)

to_json = msgspec.json.Encoder().encode
canonical = msgspec.json.Encoder(order="deterministic").encode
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
    return data | {TAG: tag + data[TAG]} if tag_of(data) == "" else envelope(tag, data)


def tag_of(data: Any) -> str | None:
    """The tag without its mark."""
    tag = data.get(TAG) if type(data) is dict else None
    if type(tag) is not str:
        return None
    return marked[1] if "#" in tag and (marked := _MARKED.fullmatch(tag)) else tag


def has_mark(data: Any) -> bool:
    return (tag := tag_of(data)) is not None and tag != data[TAG]


def mark_for(keys: Collection[str], given: Collection[str], extras: Collection[str] = ()) -> str:
    """A model's tag: a bit for each stored key that wasn't given, then for each that is extra."""
    unset = sum(1 << index for index, key in enumerate(keys) if key not in given)
    extra = sum(1 << index for index, key in enumerate(keys) if key in extras)
    return f"#{unset:x}+{extra:x}" if extra else f"#{unset:x}"


def read_mark(data: Any) -> tuple[set[str], set[str]]:
    """Of a marked model's keys: those that were given, and those that were extra."""
    unset, _, extra = data[TAG].rpartition("#")[2].partition("+")
    keys = [key for key in data if key != TAG]
    given, extras = (
        {key for index, key in enumerate(keys) if bits >> index & 1}
        for bits in (~int(unset, 16), int(extra or "0", 16))
    )
    return given, extras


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
    return data | {TAG: "#" + data[TAG].rpartition("#")[2]} if has_mark(data) else untagged(data)


def untagged(data: dict[str, Any]) -> Any:
    if CONTENT in data and (len(data) == 2 or DEFAULTS in data):
        return data[CONTENT]
    return {key: item for key, item in data.items() if key != TAG}


def is_named(data: Any) -> bool:
    """Whether data has a tag that isn't an escape."""
    return (tag := tag_of(data)) is not None and tag not in ESCAPES


def bare(data: Any) -> Any:
    """Data without its type's name, if it has one."""
    return untagged(data) if is_named(data) else data


def kind_of(data: Any) -> type:
    """The JSON type that data stands for, seeing through escapes."""
    if (tag := tag_of(data)) is None:
        return type(data)
    return kind_of(member[0]) if (member := member_of(data)) else ESCAPES.get(tag, dict)


def member_of(data: Any) -> list[Any] | None:
    """The value and the names, if data is an enum's member with its name."""
    content = data.get(CONTENT) if type(data) is dict and data.get(TAG) == MEMBER else None
    return content if type(content) is list and len(content) > 1 else None


def has_members(data: Any) -> bool:
    return type(data) in (list, dict) and _MEMBER_BYTES in to_json(data)


def by_value(data: Any) -> Any:
    """Data with members as their bare values, as earlier formats and people write it."""
    return _members_as(data, 0) if has_members(data) else data


def _members_as(data: Any, part: int | slice) -> Any:
    if member := member_of(data):
        return member[part]
    if type(data := as_object(data, part)) is dict:
        return {key: _members_as(item, part) for key, item in data.items()}
    return [_members_as(item, part) for item in data] if type(data) is list else data


def as_object(data: Any, part: int | slice = 0) -> Any:
    """The object for pairs that are pairs only to name the members in their keys, else data."""
    if tag_of(data) != PAIRS or type(pairs := data.get(CONTENT)) is not list:
        return data
    keys = [pair[0] for pair in pairs if type(pair) is list and len(pair) == 2]
    if len(keys) < len(pairs) or not has_members(keys) or is_privileged(keys):
        return data
    keys = _members_as(keys, part)
    entries = {key_text(key): pair[1] for key, pair in zip(keys, pairs, strict=True)}
    is_mixed = len({type(key) is str for key in keys}) > 1
    return data if is_mixed or len(entries) < len(pairs) or TAG in entries else entries


def key_text(data: Any) -> str:
    return data if type(data) is str else to_json(data).decode()


def has_tags(data: Any) -> bool:
    # Searching the text is far quicker than walking the data, and tags are rare.
    return type(data) in (list, dict) and _TAG_BYTES in to_json(data)


def replace_tagged(data: Any, replace: Callable[[dict[str, Any]], Any]) -> Any:
    """Data with its numbers unescaped, and what ``replace`` makes of every other tagged object."""
    if type(data) is list:
        return [replace_tagged(item, replace) for item in data]
    if type(data) is not dict:
        return data
    if (tag := tag_of(data)) is None:
        return {key: replace_tagged(item, replace) for key, item in data.items()}
    if tag == NON_FINITE:
        return NON_FINITE_FLOATS[untagged(data)]
    return int(untagged(data), 16) if tag == BIG_INT else replace(data)


def drop_tag(data: dict[str, Any], replace: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """The content of a tagged object as plain JSON, but for what ``replace`` makes of its parts."""
    if tag_of(data) != PAIRS:
        content = member[0] if (member := member_of(data)) else untagged(data)
        return replace_tagged(content, replace or drop_tag)
    for_keys = _mask if replace is _mask else drop_tag
    return {
        key_text(replace_tagged(key, for_keys)): replace_tagged(item, replace or drop_tag)
        for key, item in untagged(data)
    }


def without_tags(data: Any) -> Any:
    return replace_tagged(data, drop_tag) if has_tags(data) else data


def unescaped(data: Any) -> Any:
    """Data with its escapes undone, as a hook wrote it. The names of types stay."""
    return replace_tagged(data, _unescape) if has_tags(data) else data


def _unescape(data: dict[str, Any]) -> Any:
    if tag_of(data) == SECRET:
        return replace_tagged(untagged(data), _unescape)
    if tag_of(data) == PAIRS:
        # Keys that a dict can't hold, or would mistake for others, stay as pairs.
        with contextlib.suppress(TypeError):
            entries = {_frozen(replace_tagged(key, _unescape)): v for key, v in data[CONTENT]}
            if TAG not in entries and len(entries) == len(data[CONTENT]):
                data = entries
    return {key: replace_tagged(item, _unescape) for key, item in data.items()}


def _frozen(key: Any) -> Any:
    return tuple(map(_frozen, key)) if type(key) is list else key


def plain(data: bytes, replace: Callable[[dict[str, Any]], Any] = drop_tag) -> Any:
    """The stored value as dicts, lists, strings, numbers, booleans and None."""
    try:
        return replace_tagged(parse(data), replace) if _TAG_BYTES in data else parse(data)
    except SerializationError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError):
        raise SerializationError(f"the value misuses the reserved key {TAG!r}") from None


def masked(data: bytes) -> Any:
    """`plain` for a person's eyes: each secret is a row of stars."""
    return plain(data, _mask)


def masked_text(data: bytes) -> str:
    """`masked` as JSON, for a message."""
    try:
        return to_json(masked(data)).decode()
    except (SerializationError, ValueError):
        return "<unreadable>"


def _mask(data: dict[str, Any]) -> Any:
    return "**********" if tag_of(data) in _SECRETS else drop_tag(data, _mask)


def digest_of(data: bytes) -> bytes:
    """16 bytes that stand for a value, then 16 that go by its members' names if it has any.

    They are stored. `same_digest` finds them equal for two values that `same_plain` does.
    """
    parsed = parse(data)
    has_names = _MEMBER_BYTES in data
    views = [_members_as(parsed, part) for part in (0, _NAMES)] if has_names else [parsed]
    return b"".join(hashlib.blake2b(canonical(_normal(v)), digest_size=16).digest() for v in views)


def same_digest(a: bytes, b: bytes) -> bool:
    return a[16:] == b[16:] if len(a) == len(b) > 16 else a[:16] == b[:16]


def _normal(data: Any) -> Any:
    if type(data) is list:
        return [_normal(item) for item in data]
    if is_named(data):
        return _normal(untagged(data))
    if type(data) is dict:
        return {key: _normal(item) for key, item in data.items()}
    return int(data) if type(data) is float and data.is_integer() else data


def same_plain(a: bytes, b: bytes) -> bool:
    """Whether two stored values are equal as data. Key order doesn't count; true is not 1."""
    return a == b or same_data(parse(a), parse(b))


def same_json(a: Any, b: Any) -> bool:
    """Whether two pieces of data differ at most in the order of their keys."""
    return canonical(a) == canonical(b)


def same_data(a: Any, b: Any, same_object: Callable[[Any, Any], bool] | None = None) -> bool:
    """``same_object`` may vouch for a part of ``b`` that names its class."""
    pending = [(a, b)]
    while pending:
        a, b = pending.pop()
        tag_a, tag_b = tag_of(a), tag_of(b)
        if tag_b and same_object is not None and same_object(a, b):
            continue
        if is_named(a) or is_named(b):
            # A type's name counts only when both sides give one.
            names = {tag for tag in (tag_a, tag_b) if tag and not tag.startswith((CLASS, CALL))}
            if is_named(a) and is_named(b) and len(names) > 1:
                return False
            pending.append((bare(a), bare(b)))
        elif (tag_a or tag_b) and (comparable := _comparable(a, b)):
            pending.append(comparable)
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


def _comparable(a: Any, b: Any) -> tuple[Any, Any] | None:
    """What to compare for members, or dicts keyed by them: names if both have them, else values."""
    x, y = member_of(a), member_of(b)
    if x or y:
        return (x[1:], y[1:]) if x and y else (x[0] if x else a, y[0] if y else b)
    if tag_of(a) != tag_of(b):
        x, y = as_object(a), as_object(b)
        return None if x is a and y is b else (x, y)
    named_a, named_b = as_object(a, _NAMES), as_object(b, _NAMES)
    # If a member was renamed, only the pairs can show that.
    return (named_a, named_b) if named_a is not a and named_a.keys() == named_b.keys() else None

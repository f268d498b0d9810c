"""Names that stored data may still use, as `durable.renamed` declares them.

They are looked up only when data doesn't fit as it is. So they cost the usual value nothing, and a
declaration on a library's class counts even after that class's form has been built.
"""

import difflib
import enum
import inspect
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, product
from typing import Any

from typing_extensions import is_typeddict

from .annotations import annotations_of, declared_fields, has_fields, origin_of, signature_of
from .refusals import Mismatch, brief
from .tags import parse, to_json

#: Each old name's new one, or None if it is dropped.
Renames = Mapping[str, str | None]

_ATTRIBUTE = "__durable_renamed__"

# The old names of each field or parameter, of whichever class or function.
_earlier_names: dict[str, set[str]] = {}
_MOST_SPELLINGS = 64


def declare_renames(target: Any, renames: Renames) -> None:
    """:raises TypeError: if a new name isn't the target's, or an old one still is."""
    kind, names = _names_of(target)
    label = target.__name__
    for old, new in renames.items():
        if old in names:
            raise TypeError(
                f"{label} still has the {kind} {old!r}, so stored data can't say which is meant; "
                f"give that {kind} a name that was never stored"
            )
        if new is None and kind == "member":
            raise TypeError(f"a stored {old!r} must be read as some member of {label}; name one")
        if new is not None and (type(new) is not str or new not in names):
            raise TypeError(
                f"{label} has no {kind} {brief(new)} for {old!r} to be read as; give today's name, "
                f"one of {', '.join(names)}"
            )
        if new is not None and kind != "member":
            _earlier_names[new] = {old, *_earlier_names.get(new, ())}
    setattr(target, _ATTRIBUTE, {**vars(target).get(_ATTRIBUTE, {}), **renames})


def _names_of(target: Any) -> tuple[str, list[str]]:
    if inspect.isfunction(target):
        return "parameter", list(signature_of(target).parameters)
    if not isinstance(target, type):
        raise TypeError(f"@renamed goes on a class or a function, not a {type(target).__name__}")
    if issubclass(target, enum.Enum):
        # An alias such as OLD = NEW isn't a member of its own.
        return "member", [name for name, each in target.__members__.items() if each.name == name]
    if hasattr(target, "model_fields"):
        return "field", [*target.model_fields, *getattr(target, "__private_attributes__", ())]
    # Under @dataclass or @attrs.define, it gets the class before they have made its fields.
    names = [field.name for field in declared_fields(target)] if has_fields(target) else []
    return "field", list(dict.fromkeys([*names, *annotations_of(target), *_attributes(target)]))


def _attributes(cls: type) -> list[str]:
    is_finished = has_fields(cls) or is_typeddict(cls)
    return [] if is_finished else [name for name in vars(cls) if not name.startswith("__")]


def renames_of(target: Any) -> Renames:
    """What is declared on a function, or on a class and its bases."""
    if not isinstance(target, type):
        return dict(getattr(target, _ATTRIBUTE, {}))
    found: dict[str, str | None] = {}
    # A TypedDict's bases are only in __orig_bases__.
    for base in (*target.__bases__, *vars(target).get("__orig_bases__", ())):
        if isinstance(base := origin_of(base), type):
            found |= renames_of(base)
    return {**found, **vars(target).get(_ATTRIBUTE, {})}


def apply_renames(data: dict[str, Any], renames: Renames, known: Collection[str]) -> dict[str, Any]:
    """An object under today's names. ``known`` are those, which are never renamed."""
    result: dict[str, Any] = {}
    for key, item in data.items():
        if (name := key if key in known else renames.get(key, key)) is None:
            continue
        if name in result:
            raise Mismatch(f"{brief(name)} is given twice, once under an earlier name")
        result[name] = item
    return result


def remedy(label: str, unknown: Collection[str], absent: Collection[str]) -> str:
    """The declaration that would mend data with these unknown keys, which lacks those others."""
    left, pairs = list(absent), []
    for old in (olds := list(unknown)[:10]):
        # When as many went as came, each has most likely become one of them.
        close = difflib.get_close_matches(old, left, 1, 0 if len(olds) <= len(absent) else 0.6)
        new = f'"{left.pop(left.index(close[0]))}"' if close else "None"
        is_keyword = old.isidentifier() and len(old) < 100
        pairs.append(f"{old}={new}" if is_keyword else f"**{{{brief(old)}: {new}}}")
    declaration = f"@durable.renamed({', '.join(pairs)})"
    return f"; if that was renamed or removed, put {declaration} on {label}"


def spellings(data: bytes) -> Iterator[bytes]:
    """A value as it is, and then as code from before the declared renames may have stored it.

    They are for comparing it with a digest, to which no rename can be applied.
    """
    # A place is a key in the objects that have certain keys, which stand for one class.
    choices: dict[object, list[str]] = {}

    def spelt(item: Any, chosen: dict[object, str]) -> Any:
        if type(item) is not dict:
            return [spelt(each, chosen) for each in item] if type(item) is list else item
        keys = frozenset(item)
        for key in sorted(keys & _earlier_names.keys()):
            choices[keys, key] = [*sorted(_earlier_names[key] - keys), key]
        return {chosen.get((keys, key), key): spelt(each, chosen) for key, each in item.items()}

    yield data
    spelt(parsed := parse(data), {})
    for names in islice(product(*choices.values()), _MOST_SPELLINGS):
        yield to_json(spelt(parsed, dict(zip(choices, names, strict=True))))

"""Whether stored data means the same as a value now, and what it left to a default."""

from collections.abc import Collection
from typing import Any

import msgspec

from .data import TAG, is_named, tag_of, untagged
from .form import Form, Walk, all_parts
from .hooks import Hooked, alike

_canonical = msgspec.json.Encoder(order="deterministic").encode


def same_json(a: Any, b: Any) -> bool:
    """Whether two pieces of data differ at most in the order of their keys."""
    return _canonical(a) == _canonical(b)


def class_parts(form: Form) -> set[Form]:
    """Every form inside one, and those that say which fields its hooked classes have."""
    found = all_parts(form)
    pending = list(found)
    while pending:
        if isinstance(part := pending.pop(), Hooked) and part.fields_from is not None:
            fresh = all_parts(part.fields_from) - found
            found |= fresh
            pending += fresh
    return found


def same_value(form: Form, limit: int, old: Any, new: Any, old_data: Any = None) -> bool:
    """Whether two values of a form are equal, or would be stored alike.

    If ``old`` was read from ``old_data``, generated fields that the data omits don't count:
    they were added to the class later, so there is nothing to compare them with.
    """
    try:
        data = [form.dump(value, Walk(limit)) for value in (old, new)]
        if old_data is not None:
            names = {name for part in class_parts(form) for name in part.generated}
            data = [without_added(each, old_data, names) for each in data] if names else data
        return same_json(*data) or alike(old, new)
    except Exception:
        # A parameter's default may be one that no caller could pass, and the user's __eq__ may
        # fail, as a dataclass's does if it holds an array.
        return False


def without_added(data: Any, earlier: Any, names: Collection[str]) -> Any:
    """Data without those of the named keys that the earlier data lacks in the same place."""
    if is_named(earlier):
        return without_added(data, untagged(earlier), names)
    if is_named(data):
        # A model's mark is left out, since it has a bit for each key.
        return {TAG: tag_of(data), "": without_added(untagged(data), earlier, names)}
    if type(data) is list and type(earlier) is list and len(data) == len(earlier):
        return [without_added(*pair, names) for pair in zip(data, earlier, strict=True)]
    if type(data) is dict and type(earlier) is dict:
        return {
            key: without_added(item, earlier.get(key, item), names)
            for key, item in data.items()
            if key in earlier or key not in names
        }
    return data


def adds_any(data: Any, earlier: Any, names: Collection[str]) -> bool:
    """Whether data has one of the named keys where the earlier data lacks it."""
    return not same_json(without_added(data, earlier, names), without_added(data, earlier, ()))

"""Which stored arguments to pass by position, and which as keywords.

A decorator's wrapper can tell one from the other. So for a function that has one, or might because
it is called by name, the tag of the stored arguments says how the call was written: "call 2 3 2" is
two arguments by position, then the stored keys 3 and 2 as keywords. It is neither shown nor
compared.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from .annotations import signature_of
from .data import CALL

_CALL_TAG = re.compile(CALL + r"([0-9]{1,9}(?: [0-9]{1,9})*)")
_TAKES_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def is_position(key: str) -> bool:
    return key.isascii() and key.isdigit()


def wrappers_of(fn: Callable[..., Any]) -> list[inspect.Signature]:
    """What each decorator's wrapper around a function really takes, outermost first."""
    layers: list[Any] = []
    inspect.unwrap(fn, stop=layers.append)
    if not layers and hasattr(fn, "__signature__"):
        layers.append(fn)
    return [
        signature_of(each, follow_wrapped=False) if inspect.isfunction(each) else _TAKES_ANYTHING
        for each in layers
    ]


def _takes(wrapper: inspect.Signature, count: int, keywords: list[str]) -> bool:
    try:
        wrapper.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def call_tag(keys: Iterable[str], count: int, keywords: Iterable[str]) -> str:
    """The tag of a call that passed ``count`` arguments by position, and then these keywords."""
    places = {key: index for index, key in enumerate(keys)}
    return CALL + " ".join([str(count), *(str(places[key]) for key in keywords)])


def how_passed(
    tag: str | None,
    keys: list[str],
    positional: Sequence[str],
    required: Collection[str],
    wrappers: list[inspect.Signature],
    skipped: int,
) -> tuple[int, list[str]]:
    """How many arguments to pass by position, and the order of the keywords.

    ``positional`` names the parameters that may be passed so, after the ``skipped`` first one
    that takes a Context or Info.
    """
    least = most = max((int(key) + 1 for key in keys if is_position(key)), default=0)
    while most < len(positional) and positional[most] in keys:
        most += 1
    if not wrappers:
        return most, keys
    if passed := _CALL_TAG.fullmatch(tag or ""):
        usual, *places = map(int, passed[1].split())
        order = [keys[place] for place in places if place < len(keys)]
    else:
        # The call was stored in format 1, or before its function had a wrapper. A wrapper looks
        # for what every call has in args, and for an option such as dry_run=True in kwargs.
        usual, order = sum(name in required for name in positional), keys
    # A wrapper that can't take the call so gets the nearest that it can. The last resort is every
    # parameter by position, defaults included, which wrappers written for format 1 may rely on.
    counts = sorted(range(least, most + 1), key=lambda count: abs(count - usual))
    for count in (*counts, max(most, len(positional))):
        keywords = [key for key in keys if not is_position(key) and key not in positional[:count]]
        if all(_takes(wrapper, skipped + count, keywords) for wrapper in wrappers):
            return count, order
    return counts[0], order

"""Generating the functions that convert a class's fields, or a container's items.

A Python call costs more than checking a string or a number, so the usual values are checked in
line. Any other value, and so every refusal, goes to its form's own method. cattrs.gen can't do
that: it calls a hook for each field, which takes a third longer, and it has no way to pass on the
depth and size so far. Only names from the user's code reach the source, and never stored data.
The source is straight-line: whatever needs a decision is an ordinary function that it calls.
"""

from collections.abc import Mapping
from textwrap import indent
from typing import Any, Literal, NamedTuple

from .mismatch import MAX_DEPTH, Mismatch, too_big, too_deep

Direction = Literal["dump", "load"]

_FIELDS = {
    "dump": """
def dump(value, walk):
    {check_depth}
    if {unusual}: return slowly(value, walk)
    try: {reads}
    except (AttributeError, KeyError): return slowly(value, walk)
    size = {size}
{conversions}
    walk.room -= size
    if walk.room < 0: raise too_big(walk.limit)
{ending}
""",
    "load": """
def load(data):
    if type(data) is not dict or {unusual}: return slowly(data)
    try: {reads}
    except KeyError: return slowly(data)
{conversions}
{ending}
""",
}

_ITEMS = {
    "dump": """
def dump(items, walk):
    done, size = [], 0
    for item in items:
{conversion}
        done.append(item)
        if size and size > walk.room: break
    walk.room -= size
    if walk.room < 0: raise too_big(walk.limit)
    return done
""",
    "load": """
def load(items):
    done = []
    for item in items:
{conversion}
        done.append(item)
    return done
""",
}


class Shortcut(NamedTuple):
    """Source that does, for some values, exactly what a form's method would.

    ``{it}`` is the variable, which holds a value that is its own data. In a dump, the action adds
    to ``size`` what the method would have charged.
    """

    test: str
    action: str = "pass"


def fields_function(
    direction: Direction,
    label: str,
    forms: Mapping[str, Any],
    *,
    unusual: str,
    read: str,
    ending: str,
    is_flat: bool,
    **names: Any,
) -> Any:
    """A function that converts a class's fields in the variables ``v0``, ``v1`` and so on.

    :param unusual: A test for what must be left to the function ``slowly``.
    :param read: An expression for a field, with a place for its name.
    :param ending: The lines that make the result.
    :param is_flat: Whether a dump is called directly, and so must check the depth itself.
    :param names: The globals that these use.
    """
    reads, conversions = [], []
    for index, (name, form) in enumerate(forms.items()):
        # The method is looked up on each call, since in a recursive type it may be this function.
        it, method = f"v{index}", f"form{index}.{direction}"
        names[f"form{index}"] = form
        reads.append(f"{it} = {read.format(name)}")
        conversions.append(_conversion(direction, it, form, method, f"at_field({name!r})"))
    source = _FIELDS[direction].format(
        check_depth="if walk.depth >= MAX_DEPTH: raise too_deep()" if is_flat else "",
        unusual=unusual,
        reads="; ".join(reads) or "pass",
        size=sum(len(name) + 4 for name in forms),
        conversions=indent("\n".join(conversions), " " * 4),
        ending=indent(ending, " " * 4),
    )
    return _compile(direction, label, source, names)


def items_function(direction: Direction, form: Any) -> Any:
    """A function that converts each of a collection of one form's values, and gives a list."""
    conversion = _conversion(direction, "item", form, "method", "at_item(len(done))")
    source = _ITEMS[direction].format(conversion=indent(conversion, " " * 8))
    return _compile(direction, f"each {form.label}", source, {"method": getattr(form, direction)})


def _conversion(direction: Direction, it: str, form: Any, method: str, place: str) -> str:
    """Source that converts a variable in place. ``place`` adds it to the path of a refusal."""
    call = f"{it} = {method}({it}, walk)" if direction == "dump" else f"{it} = {method}({it})"
    lines = ["try:"]
    for index, (test, action) in enumerate(shortcuts := form.shortcuts(direction)):
        lines.append(f"    {'elif' if index else 'if'} {test.format(it=it)}:")
        lines.append(indent(action.format(it=it), " " * 8))
    lines.append(f"    else: {call}" if shortcuts else f"    {call}")
    return "\n".join([*lines, "except Mismatch as mismatch:", f"    mismatch.{place}", "    raise"])


def _compile(direction: Direction, label: str, source: str, names: dict[str, Any]) -> Any:
    names |= {"__name__": __name__, "Mismatch": Mismatch}
    names |= {"MAX_DEPTH": MAX_DEPTH, "too_big": too_big, "too_deep": too_deep}
    exec(compile(source, f"<{direction} {label[:100]}>", "exec"), names)
    return names[direction]

"""Generating the functions that convert a class's fields, or a container's items.

A Python call costs more than checking a string or a number, so the usual values are checked in
line. Any other value, and so every refusal, goes to its form's own method. Only names from the
user's code reach the source, and never stored data.
"""

import textwrap
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from ..mismatch import MAX_DEPTH, Mismatch, too_big, too_deep

Direction = Literal["dump", "load"]


class Shortcut(NamedTuple):
    """Source that does, for some values, exactly what a form's method would.

    ``{it}`` is the variable to convert in place, and ``{form}`` the form. In a dump, the action
    adds to ``size`` what the method would have charged.
    """

    test: str
    action: str = "pass"


class Source:
    """One function, written line by line. ``names`` are its globals."""

    def __init__(self, direction: Direction, **names: Any) -> None:
        self._direction = direction
        self._lines = ["def dump(value, walk):" if direction == "dump" else "def load(data):"]
        self._names = names | {"Decimal": Decimal, "Mismatch": Mismatch, "MAX_DEPTH": MAX_DEPTH}
        self._names |= {"too_big": too_big, "too_deep": too_deep}

    def add(self, *lines: str, indent: int = 1) -> None:
        self._lines += [textwrap.indent(line, "    " * indent) for line in lines]

    def convert(
        self, variable: str, form: Any, place: str, indent: int = 1, method: str = ""
    ) -> None:
        """Convert a variable in place. ``place`` is the call that adds it to a refusal's path."""
        name = f"form_of_{variable}"
        self._names[name] = form
        self.add("try:", indent=indent)
        keyword = "if"
        for test, action in form.shortcuts(self._direction):
            self.add(f"{keyword} {test.format(it=variable)}:", indent=indent + 1)
            self.add(action.format(it=variable, form=name), indent=indent + 2)
            keyword = "elif"
        method = method or f"{name}.{self._direction}"
        call = (
            f"{method}({variable}, walk)" if self._direction == "dump" else f"{method}({variable})"
        )
        otherwise = "" if keyword == "if" else "else: "
        self.add(f"{otherwise}{variable} = {call}", indent=indent + 1)
        self.add(
            "except Mismatch as mismatch:", f"    mismatch.{place}", "    raise", indent=indent
        )

    def read(self, variables: Iterable[str], expressions: Iterable[str], otherwise: str) -> None:
        """Assign each expression to its variable, or if a part is missing return ``otherwise``."""
        pairs = zip(variables, expressions, strict=True)
        self.add("try: " + ("; ".join(f"{name} = {text}" for name, text in pairs) or "pass"))
        self.add(f"except (AttributeError, KeyError): return {otherwise}")

    def charge(self) -> None:
        self.add("walk.room -= size", "if walk.room < 0: raise too_big(walk.limit)")

    def compile(self, label: str) -> Any:
        code = compile("\n".join(self._lines), f"<{self._direction} {label[:100]}>", "exec")
        self._names["__name__"] = __name__
        exec(code, self._names)
        return self._names[self._direction]


def loop(form: Any, direction: Direction) -> Any:
    """A function that converts each of a collection of one form's values, and gives a list."""
    source = Source(direction, method=getattr(form, direction))
    source.add("done, size = [], 0", f"for item in {'value' if direction == 'dump' else 'data'}:")
    source.convert("item", form, "at_item(len(done))", indent=2, method="method")
    source.add("done.append(item)", indent=2)
    if direction == "dump" and form.shortcuts(direction):
        source.add("if size > walk.room: break", indent=2)
        source.charge()
    source.add("return done")
    return source.compile(f"each {form.label}")

"""Reading JSON values and durations from the command line."""

import math
import re
import sys
from pathlib import Path
from typing import Any

import click

from .._operator.json_input import MAX_JSON_BYTES, read_json

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_WORDS = {
    "sec": "s",
    "second": "s",
    "min": "m",
    "minute": "m",
    "hour": "h",
    "day": "d",
    "week": "w",
}
_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")

# So that a negative number is a value and not an option.
TAKES_JSON = {"ignore_unknown_options": True}


class Json(click.ParamType):  # type: ignore[type-arg]
    """JSON itself, ``@FILE``, or ``-`` for stdin."""

    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Give the parsed value, in a tuple because click takes None for a missing one."""
        if value == "-":
            return (read_json(sys.stdin.buffer.read(MAX_JSON_BYTES + 1), "stdin"),)
        if value.startswith("--"):
            raise click.NoSuchOption(value, ctx=ctx)
        if not value.startswith("@"):
            return (read_json(value, f"the argument {value[:40]!r}"),)
        try:
            with Path(value[1:]).expanduser().open("rb") as file:
                return (read_json(file.read(MAX_JSON_BYTES + 1), f"the file {value[1:]}"),)
        except OSError as error:
            raise click.ClickException(f"can't read {value[1:]}: {error.strerror}") from None


class Seconds(click.ParamType):  # type: ignore[type-arg]
    """A duration such as ``90``, ``15m`` or ``1d12h``."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Give seconds."""
        text = str(value).lower()
        parts = _PART.findall(text)
        units = [_WORDS.get(unit.removesuffix("s"), unit) for _, unit in parts]
        units = ["s"] if units == [""] else units
        if parts and not _PART.sub("", text) and all(unit in _UNITS for unit in units):
            total = sum(float(n) * _UNITS[unit] for (n, _), unit in zip(parts, units, strict=True))
            if math.isfinite(total):
                return total
        self.fail(f"{value!r} isn't a duration; write seconds, or such as 15m, 12h or 30d")

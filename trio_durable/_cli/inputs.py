"""Reading JSON values and durations from the command line."""

import sys
from pathlib import Path
from typing import Any

import click

from .._operator.durations import read_duration
from .._operator.json_input import MAX_JSON_BYTES, read_json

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
        if (seconds := read_duration(str(value))) is None:
            self.fail(f"{value!r} isn't a duration; write seconds, or such as 15m, 12h or 30d")
        return seconds


# Passes ``keywords``, for `read_keywords`.
keywords_option = click.option(
    "--kwarg", "keywords", type=(str, Json()), multiple=True, metavar="NAME JSON"
)


def read_keywords(keywords: list[tuple[str, tuple[Any]]]) -> dict[str, Any]:
    """The keyword arguments of a call."""
    kwargs = {name: value for name, (value,) in keywords}
    if len(kwargs) < len(keywords):
        raise click.UsageError("a --kwarg is given twice; keep one")
    return kwargs

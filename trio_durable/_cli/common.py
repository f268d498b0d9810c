"""What several commands share: options, reading values, opening the store, and output."""

import functools
import json
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import trio
from click.core import ParameterSource
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from .._api.engine import Engine, open_existing
from .._operator.text import jsonable, printable
from .._operator.typed import MAX_JSON_BYTES, read_duration, read_json
from .._records.execution import Status

STATE_STYLES = {
    "queued": "cyan",
    "running": "blue",
    "pending": "yellow",
    "suspended": "yellow",
    "blocked": "bold magenta",
    "resolved": "green",
    "rejected": "red",
    "timed out": "red",
    "cancelled": "dim",
    "terminated": "dim",
    "paused": "yellow",
}


def _check_store(context: click.Context, parameter: click.Parameter, store: str | None) -> str:
    if context.get_parameter_source("store") is not ParameterSource.COMMANDLINE:
        before_command = context.find_root().params.get("store")
        store = store if before_command is None else before_command
    if store is None or not store.strip():
        raise click.UsageError("no store is named; give --store or set TRIO_DURABLE_STORE")
    return store


# Passes ``store: str``.
store_option = click.option(
    "--store",
    envvar="TRIO_DURABLE_STORE",
    show_envvar=True,
    metavar="PATH_OR_URL",
    callback=_check_store,
    help="An LMDB directory or a postgresql:// URL.",
)

# Passes ``as_json: bool``.
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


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


def with_engine(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Add ``--store``, and run the command in trio with a client of that store."""

    @store_option
    @functools.wraps(command)
    def run(store: str, **parameters: Any) -> None:
        async def main() -> None:
            async with open_existing(store) as engine:
                await command(engine, **parameters)

        trio.run(main)

    return run


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that choose executions. They pass what `read_filter` takes."""
    statuses = click.Choice([str(each) for each in Status], case_sensitive=False)
    options = [
        click.option("--status", type=statuses),
        click.option("--function", help="Only those of the function with this name."),
        click.option("--target", help="Only those for this target."),
        click.option("--error", metavar="CLASS", help="Only those that this exception rejected."),
        click.option("--reason", metavar="TEXT", help="Only those whose block begins so."),
        click.option("--prefix", help="Only ids that begin so."),
        click.option("--tag", "tags", multiple=True, metavar="NAME=VALUE", help="May be repeated."),
        click.option("--since", metavar="TIME", help="Created since: 2030-01-31T09:30, or 2h."),
        click.option("--until", metavar="TIME", help="Created before."),
        click.option("--finished", is_flag=True, help="Only those that have ended, by when."),
        click.option("--finished-since", metavar="TIME", help="Ended since."),
        click.option("--finished-until", metavar="TIME", help="Ended before."),
        click.option("--roots", is_flag=True, help="Leave out children that a parent awaits."),
        click.option("--retrying", is_flag=True, help="Only those with a step between attempts."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


async def report_status(engine: Engine, id: str, as_json: bool, news: str = "") -> None:
    """Say where an action has left an execution."""
    status = await (await engine.get(id)).status()
    if as_json:
        print_json({"id": id, "status": status})
    else:
        click.echo(printable(f"{news}{id} is {status}"))


def json_text(value: Any) -> str:
    """JSON that is all ASCII, so that no terminal obeys any of it."""
    return json.dumps(jsonable(value))


def print_json(value: Any) -> None:
    """Write one JSON document to stdout."""
    click.echo(json_text(value))


def console() -> Console:
    """Stdout. Nothing is read as markup, and lines that go to a pipe aren't wrapped."""
    screen = Console(markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 10_000
    return screen


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], if_none: str) -> None:
    """Write a table to stdout, with each status in its colour."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        styles = [STATE_STYLES[cell] if isinstance(cell, Status) else "" for cell in row]
        table.add_row(*map(Text, map(printable, row), styles))
    console().print(table if table.row_count else if_none)


def progress() -> Progress:
    """Bars on stderr, if that is a terminal, which go when the work is done."""
    screen = Console(stderr=True)
    return Progress(
        console=screen, transient=True, redirect_stdout=False, disable=not screen.is_terminal
    )

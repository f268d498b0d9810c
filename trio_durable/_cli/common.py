"""What the commands share: their group, options, opening the store, and output."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import iscoroutinefunction
from typing import Any

import click
import trio
from click.core import ParameterSource
from click.exceptions import NoArgsIsHelpError
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from .._api.engine import open_existing
from .._errors import DurableError
from .._operator.text import jsonable, printable
from .._operator.typed import read_duration
from .._processes.loading import LoadError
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


class _Group(click.Group):
    """It turns each mistake, whether click's or the engine's, into one line on stderr."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _one_line():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line():
            return super().invoke(ctx)


@contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except NoArgsIsHelpError:
        raise
    except click.ClickException as error:
        message = error.format_message()
        if isinstance(error, click.UsageError) and error.ctx is not None:
            message = f"{message.rstrip('.')} (see {error.ctx.command_path} --help)"
        failure = click.ClickException(printable(message))
        failure.exit_code = error.exit_code  # type: ignore[misc]
        raise failure from None
    except LoadError as error:
        # It may hold the traceback of the user's own module.
        raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None
    except (DurableError, ValueError) as error:
        raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trio-durable")
@click.option("--store", metavar="PATH_OR_URL", help="As after the command.")
def main(store: str | None) -> None:
    """Run, inspect and steer durable executions."""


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


class Seconds(click.ParamType):  # type: ignore[type-arg]
    """A duration such as ``90``, ``15m`` or ``1d12h``."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Give seconds."""
        if (seconds := read_duration(str(value))) is None:
            self.fail(f"{value!r} isn't a duration; write seconds, or such as 15m, 12h or 30d")
        return seconds


def command(name: str | None = None, *, takes_json: bool = False) -> Callable[[Any], click.Command]:
    """A command with ``--store`` and ``--json``. An async one is given an engine for the store."""

    def make(fn: Any) -> click.Command:
        async def with_engine(store: str, parameters: dict[str, Any]) -> None:
            async with open_existing(store) as engine:
                await fn(engine, **parameters)

        # Unknown options are let through so that a negative number is a value.
        @main.command(name, context_settings={"ignore_unknown_options": takes_json})
        @click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
        @store_option
        @functools.wraps(fn)
        def run(store: str, as_json: bool, **parameters: Any) -> None:
            if iscoroutinefunction(fn):
                trio.run(with_engine, store, parameters)
            else:
                fn(store, **parameters)

        return run

    return make


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that choose executions. They pass what `read_filter` takes."""
    statuses = click.Choice([str(each) for each in Status], case_sensitive=False)
    options = [
        click.option("--status", type=statuses),
        click.option("--function", help="Only those of the function with this name."),
        click.option("--version", metavar="N", help="Only those on this version of it."),
        click.option("--target", help="Only those for this target."),
        click.option("--error", metavar="CLASS", help="Only those that this exception rejected."),
        click.option("--reason", metavar="TEXT", help="Only those whose block begins so."),
        click.option("--prefix", help="Only ids that begin so."),
        click.option("--tag", multiple=True, metavar="NAME=VALUE", help="May be repeated."),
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


def wants_json() -> bool:
    """Whether the command was given ``--json``."""
    return bool(click.get_current_context().params["as_json"])


def report(data: object, text: str | Text | Table) -> None:
    """Write the data for a script, or else the text for a person. A string is one line."""
    if wants_json():
        return click.echo(json_text(data))
    screen = Console(markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 10_000
    shown = printable(text) if isinstance(text, str) else text
    screen.print(shown, soft_wrap=not isinstance(text, Table))


def json_text(value: Any) -> str:
    """JSON that is all ASCII, so that no terminal obeys any of it."""
    return json.dumps(jsonable(value))


def table(rows: Sequence[dict[str, str]], if_none: str) -> Table | str:
    """Rows, each by its headings, with each status in its colour."""
    if not rows:
        return if_none
    made = Table(*(Column(it.upper(), overflow="fold") for it in rows[0]), box=None, pad_edge=False)
    for row in rows:
        styles = [STATE_STYLES[cell] if name == "status" else "" for name, cell in row.items()]
        made.add_row(*map(Text, map(printable, row.values()), styles))
    return made


@contextmanager
def working(doing: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Show a bar on stderr meanwhile, if that is a terminal. Gives the function that updates it."""
    screen = Console(stderr=True)
    with Progress(
        console=screen, transient=True, redirect_stdout=False, disable=not screen.is_terminal
    ) as bars:
        yield functools.partial(bars.update, bars.add_task(doing, total=total))

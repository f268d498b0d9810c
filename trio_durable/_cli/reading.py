"""Commands that list and export what is stored."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from .._api.engine import Engine
from .._checks import check_name
from .._inspect.history import moment
from .._inspect.listing import Filter
from .._inspect.views import ExecutionInfo
from .._operator.text import printable, relative, stamp
from .._records.execution import Status
from .._transitions import queries
from .._values import plain
from .common import (
    STATE_STYLES,
    console,
    inspector_of,
    json_option,
    json_text,
    print_json,
    with_engine,
)

_SCREEN = 50
_PAGE = 1000


@click.command("list")
@click.option("--status", type=click.Choice([str(each) for each in Status], case_sensitive=False))
@click.option("--function", default="", help="Only those of the function with this name.")
@click.option("--prefix", default="", help="Only ids that begin so, in order of id.")
@click.option("--limit", type=click.IntRange(min=1), help="50 by default, and all with --json.")
@click.option("--after", default="", metavar="ID", help="Go on from this execution.")
@json_option
@with_engine
async def list_executions(
    engine: Engine, status: str | None, limit: int | None, as_json: bool, **filters: str
) -> None:
    """List executions, newest first."""
    for name, text in filters.items():
        filters[name] = text and check_name(text, f"--{name}")
    left = limit or (math.inf if as_json else _SCREEN)
    inspector = inspector_of(engine)
    wanted = Filter(
        status=Status(status) if status else None,
        function=filters["function"] or None,
        prefix=filters["prefix"],
    )
    shown: list[ExecutionInfo] = []
    opening, more = "[", True
    while more and left:
        found, more = await inspector.page(
            wanted, size=int(min(left, _PAGE)), after=filters["after"]
        )
        left -= len(found)
        for each in found:
            filters["after"] = each.id
            if as_json:
                click.echo(opening + json_text(each), nl=False)
                opening = ",\n"
            else:
                shown.append(each)
    if as_json:
        click.echo("[]" if opening == "[" else "]")
    else:
        now = inspector.now()
        rows = [
            (e.id, e.function, e.status, stamp(e.created_at), relative(e.updated_at, now))
            for e in shown
        ]
        _print_table(("ID", "FUNCTION", "STATUS", "CREATED", "CHANGED"), rows, "No executions.")
    if more:
        click.echo(f"There are more: add --after {filters['after']!r}", err=True)


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], if_none: str) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        styles = [STATE_STYLES[cell] if isinstance(cell, Status) else "" for cell in row]
        table.add_row(*map(Text, map(printable, row), styles))
    console().print(table if table.row_count else if_none)


@click.command()
@json_option
@with_engine
async def schedules(engine: Engine, as_json: bool) -> None:
    """List cron schedules."""
    found = await inspector_of(engine).read(queries.schedules)
    names = ("name", "cron", "timezone", "function", "overlap", "catch_up")
    if as_json:
        print_json(
            [
                {name: getattr(each, name) for name in (*names, "target", "priority", "last_id")}
                | {
                    "arguments": plain(each.arguments),
                    "next_at": each.next_at and moment(each.next_at),
                }
                for each in found
            ]
        )
        return
    rows = [
        [*(getattr(each, name) for name in names), stamp(moment(at)) if at else "never"]
        for each in found
        for at in [each.next_at]
    ]
    _print_table([*(name.upper() for name in names), "NEXT"], rows, "No schedules.")


@click.command()
@click.argument("id")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A file, in place of stdout.")
@json_option
@with_engine
async def export(engine: Engine, id: str, output: Path | None, as_json: bool) -> None:
    """Write a history as JSON, for testing.replay."""
    text = (await (await engine.get(id)).history()).export()
    # Control characters can stand only in strings, where JSON's own escapes mean the same.
    if not text.isprintable():
        text = "".join(char if char.isprintable() else json_text(char)[1:-1] for char in text)
    if output is None:
        click.echo(text.encode())
        return
    try:
        output.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"can't write {output}: {error.strerror}") from None


COMMANDS = [list_executions, schedules, export]

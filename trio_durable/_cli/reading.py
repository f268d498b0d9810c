"""Commands that list and export executions."""

import math
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from .._api.engine import Engine, inspector_of
from .._checks import check_name
from .._inspect.views import ExecutionInfo
from .._operator.filters import read_filter, tag_line
from .._operator.reasons import row_reason
from .._operator.text import jsonable, printable, relative, stamp
from .common import filter_options, json_option, json_text, print_table, with_engine

_SCREEN = 50
_PAGE = 1000


@click.command("list")
@filter_options
@click.option("--oldest-first", is_flag=True)
@click.option("--why", is_flag=True, help="Say what each waits for, or why it failed.")
@click.option("--limit", type=click.IntRange(min=1), help="50 by default, and all with --json.")
@click.option("--after", default="", metavar="ID", help="Go on from this execution.")
@json_option
@with_engine
async def list_executions(
    engine: Engine,
    oldest_first: bool,
    why: bool,
    limit: int | None,
    after: str,
    as_json: bool,
    **filters: Any,
) -> None:
    """List executions, newest first or, given --prefix, by id."""
    inspector = inspector_of(engine)
    wanted = read_filter(inspector.now(), **filters)
    after = after and check_name(after, "--after")
    workers = await inspector.workers() if why else None
    left = limit or (math.inf if as_json else _SCREEN)
    shown: list[tuple[ExecutionInfo, str | None]] = []
    opening, more = "[", True
    while more and left:
        rows, more, now = await inspector.page(
            wanted, size=int(min(left, _PAGE)), after=after, oldest_first=oldest_first, explain=why
        )
        left -= len(rows)
        for row in rows:
            after = row.execution.id
            reason = None if workers is None else row_reason(row, workers, now)
            if as_json:
                item = jsonable(row.info) | ({"why": reason} if why else {})
                click.echo(opening + json_text(item), nl=False)
                opening = ",\n"
            else:
                shown.append((row.info, reason))
    if as_json:
        click.echo("[]" if opening == "[" else "]")
    else:
        _print_executions(shown, inspector.now())
    if more:
        # It will be pasted into a shell, where only single quotes keep any id as it is.
        word = after.replace("'", r"'\''")
        click.echo(printable(f"There are more: add --after '{word}'"), err=True)


def _print_executions(shown: list[tuple[ExecutionInfo, str | None]], now: datetime) -> None:
    columns = {
        "ID": [it.id for it, _ in shown],
        "FUNCTION": [it.function for it, _ in shown],
        "STATUS": [it.status for it, _ in shown],
        "CREATED": [stamp(it.created_at) for it, _ in shown],
        "CHANGED": [relative(it.updated_at, now) for it, _ in shown],
    }
    if any(it.tags for it, _ in shown):
        columns["TAGS"] = [tag_line(it.tags) for it, _ in shown]
    if any(reason is not None for _, reason in shown):
        del columns["CREATED"]
        columns["WHY"] = [reason or "" for _, reason in shown]
    print_table(list(columns), zip(*columns.values(), strict=True), "No executions.")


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


COMMANDS = [list_executions, export]

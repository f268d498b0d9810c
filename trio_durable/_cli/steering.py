"""Commands that start, resume, fork and purge executions."""

from typing import Any

import click

from .._api.engine import Engine
from .._errors import DurableError
from .._operator.filters import read_tags
from .common import json_option, print_json, progress, report_status, with_engine
from .inputs import TAKES_JSON, Json, Seconds, keywords_option, read_keywords


@click.command(context_settings=TAKES_JSON)
@click.argument("id")
@click.argument("function")
@click.argument("arguments", nargs=-1, type=Json(), metavar="[JSON]...")
@keywords_option
@click.option("--tag", "tags", multiple=True, metavar="NAME=VALUE", help="May be repeated.")
@click.option("--priority", type=click.IntRange(0, 10), help="Higher first; 5 by default.")
@click.option("--target", help="The target that a worker must serve.")
@click.option("--timeout", type=Seconds(), help="The execution's deadline.")
@click.option("--delay", type=Seconds(), help="Start it this much later.")
@click.option("--wait", is_flag=True, help="Wait for the result, and print it as JSON.")
@json_option
@with_engine
async def start(
    engine: Engine,
    id: str,
    function: str,
    arguments: list[tuple[Any]],
    keywords: list[tuple[str, tuple[Any]]],
    tags: list[str],
    wait: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Start an execution, unless the same one exists. JSON may be @FILE, or - for stdin."""
    starting = engine.start(
        id, function, *[value for (value,) in arguments], **read_keywords(keywords)
    )
    starting.tags(**read_tags(tags))
    for name, value in options.items():
        if value is not None:
            getattr(starting, name)(value)
    handle = await starting
    if not wait:
        await report_status(engine, id, as_json)
        return
    try:
        print_json(await handle.result())
    except DurableError:
        raise
    except Exception as error:
        raise click.ClickException(f"{id} failed: {type(error).__name__}: {error}") from None


@click.command()
@click.argument("id")
@json_option
@with_engine
async def resume(engine: Engine, id: str, as_json: bool) -> None:
    """Try a blocked execution again."""
    await engine.resume(id)
    await report_status(engine, id, as_json)


@click.command()
@click.argument("id")
@click.argument("new_id")
@click.option("--before", required=True, metavar="CALL", help="The first call to make afresh.")
@json_option
@with_engine
async def fork(engine: Engine, id: str, new_id: str, before: str, as_json: bool) -> None:
    """Start a new execution from the history before a call."""
    await engine.fork(id, new_id, before=before)
    await report_status(engine, new_id, as_json)


@click.command()
@click.option("--older-than", required=True, type=Seconds(), help="Since they ended; such as 30d.")
@json_option
@with_engine
async def purge(engine: Engine, older_than: float, as_json: bool) -> None:
    """Delete finished executions."""
    with progress() as bars:
        bars.add_task("Purging", total=None)
        deleted = await engine.purge(older_than=older_than)
    if as_json:
        print_json({"deleted": deleted})
    else:
        click.echo(f"Executions deleted: {deleted:,}")


COMMANDS = [start, resume, fork, purge]

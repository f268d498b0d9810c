"""Commands that start, fork and purge executions, and that steer one or all that match."""

import signal
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

import click
import trio

from .._api.engine import Engine, inspector_of
from .._errors import DurableError
from .._operator.actions import Action, Bulk
from .._operator.text import counted, printable
from .._operator.typed import read_filter, read_tags
from .._transitions.find import Filter
from .common import (
    TAKES_JSON,
    Json,
    Seconds,
    filter_options,
    json_option,
    keywords_option,
    print_json,
    progress,
    read_keywords,
    report_status,
    with_engine,
)

_INTERRUPTED = 130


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


def _steering(action: Action, help: str, own: Sequence[click.Option] = ()) -> click.Command:
    """A command for one execution or many. Its ``own`` options go to the action."""

    @click.command(
        action.replace("_", "-"), help=f"{help}\n\nGive an ID, or filters and --yes.", params=[*own]
    )
    @click.argument("id", required=False)
    @filter_options
    @click.option("--yes", is_flag=True, help="Act on all that match. Without it, only count them.")
    @json_option
    @with_engine
    async def command(
        engine: Engine, id: str | None, yes: bool, as_json: bool, **filters: Any
    ) -> None:
        options = {str(each.name): filters.pop(str(each.name)) for each in own}
        # Most likely a shell variable that isn't set, and it would widen the search.
        if "" in (*filters.values(), *filters["tags"]):
            raise click.UsageError("a filter is empty; give it a value, or leave it out")
        inspector = inspector_of(engine)
        wanted = read_filter(now := inspector.now(), **filters)
        if (id is None) == (wanted == Filter()):
            raise click.UsageError("give either an ID or filters, such as --function or --tag")
        if id is None:
            await _in_bulk(Bulk(engine, action, wanted, now.timestamp(), options), yes, as_json)
            return
        await getattr(engine, action)(id, **options)
        await report_status(engine, id, as_json)
        if action == "cancel" and (await inspector.record(id)).status == "blocked":
            click.echo(
                "Its cleanup can't run while it is blocked. Mend it, or terminate it.", err=True
            )

    return command


async def _in_bulk(bulk: Bulk, yes: bool, as_json: bool) -> None:
    await bulk.choose(sys.maxsize)
    total = len(bulk.chosen)
    matching = f"The filter matches {counted(total, f'{bulk.steering.adjective} execution')}"
    if total and not yes:
        if as_json:
            print_json({"matched": total, "done": 0, "skipped": [], "finished": False})
        raise click.ClickException(f"{matching}, and nothing was done; add --yes to go ahead")
    if not as_json:
        click.echo(f"{matching}.")
    try:
        if total:
            await _work_through(bulk, total)
    finally:
        _report(bulk, total, as_json)
    if bulk.chosen:
        click.echo("Interrupted. Run the same command again for the rest.", err=True)
        raise click.exceptions.Exit(_INTERRUPTED)


async def _work_through(bulk: Bulk, total: int) -> None:
    """A signal stops it between batches, so that the report is exact."""
    stopping = trio.Event()

    async def listen(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        stopping.set()

    failure = None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, progress() as bars:
        bar = bars.add_task(bulk.action.capitalize(), total=total)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen, signals)
            try:
                while bulk.chosen and not stopping.is_set():
                    await bulk.advance()
                    bars.update(bar, completed=total - len(bulk.chosen))
            except DurableError as error:
                failure = error  # Raised outside, where no nursery wraps it in a group.
            nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


def _report(bulk: Bulk, total: int, as_json: bool) -> None:
    if as_json:
        skipped = [{"id": id, "reason": reason} for id, reason in bulk.skipped.items()]
        print_json(
            {"matched": total, "done": bulk.done, "skipped": skipped, "finished": not bulk.chosen}
        )
        return
    for id, reason in bulk.skipped.items():
        click.echo(printable(f"Skipped {id}: {reason}"))
    done = bulk.steering.participle.capitalize()
    click.echo(f"{done} {bulk.done:,}, skipped {len(bulk.skipped):,}.")


_TRUST = click.Option(
    ["--trust-history"], is_flag=True, help="Let recorded calls stand, whatever their arguments."
)

COMMANDS = [
    start,
    fork,
    purge,
    _steering("retry", "Run a rejected execution again from the call that failed."),
    _steering("resume", "Try a blocked execution again.", [_TRUST]),
    _steering("cancel", "Ask an execution to stop. Its cleanup runs."),
    _steering("terminate", "End an execution at once, with no cleanup."),
]

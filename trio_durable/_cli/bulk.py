"""``retry``, ``cancel`` and ``terminate``: of one execution, or of all that a filter matches."""

import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import click
import trio

from .._api.engine import Engine, inspector_of
from .._errors import DurableError
from .._inspect.listing import Filter
from .._operator.bulk import DONE, Action, Bulk
from .._operator.filters import read_filter
from .._operator.text import counted, printable
from .common import filter_options, json_option, print_json, progress, report_status, with_engine

_INTERRUPTED = 130


def _command(action: Action, help: str) -> click.Command:
    @click.command(action, help=f"{help}\n\nGive an ID, or filters and --yes.")
    @click.argument("id", required=False)
    @filter_options
    @click.option("--yes", is_flag=True, help="Act on all that match. Without it, only count them.")
    @json_option
    @with_engine
    async def command(
        engine: Engine, id: str | None, yes: bool, as_json: bool, **filters: Any
    ) -> None:
        # Most likely a shell variable that isn't set, and it would widen the search.
        if "" in (*filters.values(), *filters["tags"]):
            raise click.UsageError("a filter is empty; give it a value, or leave it out")
        inspector = inspector_of(engine)
        wanted = read_filter(now := inspector.now(), **filters)
        if (id is None) == (wanted == Filter()):
            raise click.UsageError("give either an ID or filters, such as --function or --tag")
        if id is None:
            await _in_bulk(Bulk(engine, action, wanted, now.timestamp()), yes, as_json)
            return
        await getattr(engine, action)(id)
        await report_status(engine, id, as_json)
        if action == "cancel" and (await inspector.record(id)).status == "blocked":
            click.echo(
                "Its cleanup can't run while it is blocked. Mend it, or terminate it.", err=True
            )

    return command


async def _in_bulk(bulk: Bulk, yes: bool, as_json: bool) -> None:
    total = (await bulk.count(most=sys.maxsize - 1)).number
    kind = "rejected" if bulk.action == "retry" else "unfinished"
    matching = f"The filter matches {counted(total, f'{kind} execution')}"
    if total and not yes:
        if as_json:
            print_json({"matched": total, "done": 0, "skipped": [], "finished": False})
        raise click.ClickException(f"{matching}, and nothing was done; add --yes to {bulk.action}")
    if not as_json:
        click.echo(f"{matching}.")
    try:
        if total:
            await _work_through(bulk, total)
        else:
            bulk.finished = True
    finally:
        _report(bulk, total, as_json)
    if not bulk.finished:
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
                while not (bulk.finished or stopping.is_set()):
                    await bulk.advance()
                    bars.update(bar, completed=bulk.done + len(bulk.skipped))
            except DurableError as error:
                failure = error  # Raised outside, where no nursery wraps it in a group.
            nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


def _report(bulk: Bulk, total: int, as_json: bool) -> None:
    if as_json:
        skipped = [{"id": id, "reason": reason} for id, reason in bulk.skipped.items()]
        print_json(
            {"matched": total, "done": bulk.done, "skipped": skipped, "finished": bulk.finished}
        )
        return
    for id, reason in bulk.skipped.items():
        click.echo(printable(f"Skipped {id}: {reason}"))
    click.echo(f"{DONE[bulk.action].capitalize()} {bulk.done:,}, skipped {len(bulk.skipped):,}.")


COMMANDS = [
    _command("retry", "Run a rejected execution again from the call that failed."),
    _command("cancel", "Ask an execution to stop. Its cleanup runs."),
    _command("terminate", "End an execution at once, with no cleanup."),
]

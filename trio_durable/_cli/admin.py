"""Commands about schedules, and those that work on a whole store."""

from collections.abc import Awaitable, Callable
from contextlib import closing

import click

from .._api.engine import Engine, inspector_of
from .._inspect.views import schedule_infos
from .._operator.reasons import schedule_trouble
from .._operator.text import counted, quoted, stamp
from .._operator.typed import read_time
from .._records.execution import FORMAT
from .._stores import bulk
from .._stores.lmdb import back_up
from .._stores.location import is_url, open_raw_store, open_store
from .acting import report_status
from .common import Seconds, command, report, table, working

_COLUMNS = ("name", "cron", "timezone", "function", "overlap", "catch_up")


@command()
async def schedules(engine: Engine) -> None:
    """List cron schedules, and say what is wrong with any."""
    found = await inspector_of(engine).read(schedule_infos)
    rows = [
        {
            **{name: getattr(each, name) for name in _COLUMNS},
            "next": stamp(each.next_at) if each.next_at else "paused" if each.paused else "never",
            "dropped": f"{each.dropped:,}",
        }
        for each in found
    ]
    report(found, table(rows, "No schedules."))
    for each in found:
        if trouble := schedule_trouble(each):
            click.echo(f"Schedule {quoted(each.name)}: {' '.join(trouble)}", err=True)


def _by_name(act: Callable[[Engine, str], Awaitable[None]], outcome: str, help: str) -> None:
    @command(act.__name__.replace("_", "-"))
    @click.argument("name")
    async def by_name(engine: Engine, name: str) -> None:
        await act(engine, name)
        report({"name": name, "status": outcome}, f"Schedule {quoted(name)} is {outcome}")

    by_name.help = help


_by_name(Engine.pause_schedule, "paused", "Drop a schedule's ticks until it is resumed.")
_by_name(Engine.resume_schedule, "resumed", "End a schedule's pause.")
_by_name(Engine.unschedule, "deleted", "Delete a schedule. Its executions go on.")


@command()
@click.argument("name")
@click.option("--key", help="Makes it safe to repeat.")
async def trigger(engine: Engine, name: str, key: str | None) -> None:
    """Start one execution of a schedule now, even in a pause."""
    await report_status(engine, (await engine.trigger(name, key=key)).id)


@command()
@click.argument("name")
@click.argument("start")
@click.argument("end")
async def backfill(engine: Engine, name: str, start: str, end: str) -> None:
    """Run a schedule's past ticks from START up to END, each once.

    Each is a time such as 2030-01-31 or 2030-01-31T09:30, in UTC; how long ago, such as 7d; or now.
    """
    now = inspector_of(engine).now()
    since, until = read_time(start, now, "START"), read_time(end, now, "END")
    with working("Adding ticks"):
        added = await engine.backfill(name, since, until)
    if until > now:
        click.echo("Ticks that are still to come are left to the schedule.", err=True)
    report({"added": added}, f"Added {counted(added, 'tick')}.")


@command()
@click.option("--older-than", required=True, type=Seconds(), help="Since they ended; such as 30d.")
async def purge(engine: Engine, older_than: float) -> None:
    """Delete finished executions."""
    with working("Purging"):
        deleted = await engine.purge(older_than=older_than)
    report({"deleted": deleted}, f"Executions deleted: {deleted:,}")


@command()
@click.argument("destination")
def backup(store: str, destination: str) -> None:
    """Copy an LMDB store, as of one commit, to a new directory. Workers may go on."""
    if is_url(store) or is_url(destination):
        raise click.ClickException("backup copies directories; for PostgreSQL use pg_dump")
    with working("Copying"):
        back_up(store, destination)
    report({"destination": destination}, f"Copied to {destination}, which is a store too.")


@command()
@click.argument("url")
def migrate(store: str, url: str) -> None:
    """Copy a stopped LMDB store into an empty PostgreSQL one."""
    if is_url(store) or not is_url(url):
        raise click.UsageError("give the LMDB directory as --store, and a postgresql:// URL")
    with (
        closing(open_raw_store(store, create=False)) as source,
        closing(open_raw_store(url, create=True)) as destination,
        working("Copying") as update,
    ):
        copied = bulk.migrate(
            source, destination, lambda done, total: update(completed=done, total=total)
        )
    advice = "Start workers on the URL only, from now on."
    report({"copied": copied}, f"Executions copied: {copied:,}. {advice}")


@command()
def rekey(store: str) -> None:
    """Rewrite a store under the first key in TRIO_DURABLE_KEYS.

    Workers that have that key may go on. If it is interrupted, run it again.
    """
    with closing(open_store(store, create=False)) as opened, working("Rewriting") as update:
        rewritten = bulk.rekey(opened, lambda seen: update(description=f"Read {seen:,}"))
    caution = "Free pages, the write-ahead log and older backups may still hold the old bytes."
    report({"rewritten": rewritten}, f"Values rewritten: {rewritten:,}. {caution}")


@command()
def upgrade(store: str) -> None:
    """Bring a store to this release's format, after which older releases can't use it.

    Stop the older release's workers first. An encrypted store needs TRIO_DURABLE_KEYS.
    """
    with working("Upgrading"):
        open_store(store, create=False, upgrade=True).close()
    report({"format": FORMAT}, f"The store is in format {FORMAT}, which is this release's.")

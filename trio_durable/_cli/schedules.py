"""Commands about cron schedules."""

from collections.abc import Awaitable, Callable

import click

from .._api.engine import Engine, inspector_of
from .._inspect.schedules import schedule_infos
from .._operator.reasons import schedule_trouble
from .._operator.text import counted, quoted, stamp
from .._operator.typed import read_time
from .common import json_option, print_json, print_table, progress, report_status, with_engine

_COLUMNS = ("name", "cron", "timezone", "function", "overlap", "catch_up")


@click.command()
@json_option
@with_engine
async def schedules(engine: Engine, as_json: bool) -> None:
    """List cron schedules, and say what is wrong with any."""
    found = await inspector_of(engine).read(schedule_infos)
    if as_json:
        print_json(found)
        return
    rows = [
        [
            *(getattr(each, name) for name in _COLUMNS),
            stamp(each.next_at) if each.next_at else "paused" if each.paused else "never",
            f"{each.dropped:,}",
        ]
        for each in found
    ]
    print_table([*map(str.upper, _COLUMNS), "NEXT", "DROPPED"], rows, "No schedules.")
    for each in found:
        if trouble := schedule_trouble(each):
            click.echo(f"Schedule {quoted(each.name)}: {' '.join(trouble)}", err=True)


def _by_name(
    action: Callable[[Engine, str], Awaitable[None]], outcome: str, help: str
) -> click.Command:
    @click.command(action.__name__.replace("_", "-"), help=help)
    @click.argument("name")
    @json_option
    @with_engine
    async def command(engine: Engine, name: str, as_json: bool) -> None:
        await action(engine, name)
        if as_json:
            print_json({"name": name, "status": outcome})
        else:
            click.echo(f"Schedule {quoted(name)} is {outcome}")

    return command


@click.command()
@click.argument("name")
@click.option("--key", help="Makes it safe to repeat.")
@json_option
@with_engine
async def trigger(engine: Engine, name: str, key: str | None, as_json: bool) -> None:
    """Start one execution of a schedule now, even in a pause."""
    await report_status(engine, (await engine.trigger(name, key=key)).id, as_json)


@click.command()
@click.argument("name")
@click.argument("start")
@click.argument("end")
@json_option
@with_engine
async def backfill(engine: Engine, name: str, start: str, end: str, as_json: bool) -> None:
    """Run a schedule's past ticks from START up to END, each once.

    Each is a time such as 2030-01-31 or 2030-01-31T09:30, in UTC; how long ago, such as 7d; or now.
    """
    now = inspector_of(engine).now()
    since, until = read_time(start, now, "START"), read_time(end, now, "END")
    with progress() as bars:
        bars.add_task("Adding ticks", total=None)
        added = await engine.backfill(name, since, until)
    if until > now:
        click.echo("Ticks that are still to come are left to the schedule.", err=True)
    if as_json:
        print_json({"added": added})
    else:
        click.echo(f"Added {counted(added, 'tick')}.")


COMMANDS = [
    schedules,
    _by_name(Engine.pause_schedule, "paused", "Drop a schedule's ticks until it is resumed."),
    _by_name(Engine.resume_schedule, "resumed", "End a schedule's pause."),
    _by_name(Engine.unschedule, "deleted", "Delete a schedule. Its executions go on."),
    trigger,
    backfill,
]

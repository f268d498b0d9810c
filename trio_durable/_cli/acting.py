"""Commands that start executions, give them input, and steer one or all that match."""

import math
import signal
import sys
from collections.abc import Awaitable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import trio

from .._api.engine import Engine, inspector_of
from .._errors import DurableError, NotFound, RemoteError, SerializationError
from .._operator.actions import Bulk, check_input, served, steer
from .._operator.text import counted, printable, quoted, standing
from .._operator.typed import MAX_JSON_BYTES, read_filter, read_json, read_tags
from .._records.execution import FINAL
from .._records.journal import Kind
from .._transitions.find import Filter
from .common import Seconds, command, filter_options, json_text, report, wants_json, working

_INTERRUPTED = 130


class _Json(click.ParamType):  # type: ignore[type-arg]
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


_json_value = click.argument("value", type=_Json(), metavar="JSON")
_json_arguments = click.argument("arguments", nargs=-1, type=_Json(), metavar="[JSON]...")
_keywords = click.option("--kwarg", type=(str, _Json()), multiple=True, metavar="NAME JSON")
_force = click.option("--force", is_flag=True, help="Skip the check against the recorded wait.")
_hold = click.option(
    "--hold", type=Seconds(), help="If the id doesn't exist yet, keep the input this long for it."
)


def _call(method: Any, id: str, name: str, arguments: Any, kwarg: Any, **options: Any) -> Any:
    """Call `Engine.start` or `Engine.ask`, and chain the options that were given."""
    keywords = {keyword: value for keyword, (value,) in kwarg}
    if len(keywords) < len(kwarg):
        raise click.UsageError("a --kwarg is given twice; keep one")
    call = method(id, name, *[value for (value,) in arguments], **keywords)
    for option, value in options.items():
        if value is not None:
            getattr(call, option)(value)
    return call


async def _print_outcome(what: str, outcome: Awaitable[object]) -> None:
    try:
        click.echo(json_text(await outcome))
    except DurableError:
        raise
    except Exception as error:
        raise click.ClickException(f"{what} failed: {type(error).__name__}: {error}") from None


async def report_status(engine: Engine, id: str, news: str = "") -> None:
    """Say where an action has left an execution."""
    it = await inspector_of(engine).record(id)
    pausing = ", and pauses before its next step" if it.paused and it.status != "paused" else ""
    report({"id": id, "status": it.status}, f"{news}{id} is {standing(it)}{pausing}")


@command(takes_json=True)
@click.argument("id")
@click.argument("name", metavar="FUNCTION")
@_json_arguments
@_keywords
@click.option("--tag", multiple=True, metavar="NAME=VALUE", help="May be repeated.")
@click.option("--priority", type=click.IntRange(0, 10), help="Higher first; 5 by default.")
@click.option("--target", help="The target that a worker must serve.")
@click.option("--timeout", type=Seconds(), help="The execution's deadline.")
@click.option("--delay", type=Seconds(), help="Start it this much later.")
@click.option("--wait", is_flag=True, help="Wait for the result, and print it as JSON.")
async def start(engine: Engine, id: str, tag: list[str], wait: bool, **call: Any) -> None:
    """Start an execution, unless the same one exists. JSON may be @FILE, or - for stdin."""
    handle = await _call(engine.start, id, **call).tags(**read_tags(tag))
    await (_print_outcome(id, handle.result()) if wait else report_status(engine, id))


@command()
@click.argument("id")
@click.argument("new_id")
@click.option("--before", required=True, metavar="CALL", help="The first call to make afresh.")
async def fork(engine: Engine, id: str, new_id: str, before: str) -> None:
    """Start a new execution from the history before a call."""
    await report_status(engine, (await engine.fork(id, new_id, before=before)).id)


# Input.


async def _check(engine: Engine, id: str, kind: Kind, name: str, value: object) -> str:
    """Refuse a value that doesn't fit. Give the warning for one that can't be checked."""
    try:
        checked = await check_input(engine, id, kind, name, value)
    except SerializationError as misfit:
        raise click.ClickException(f"{misfit}; nothing was stored, and --force overrides") from None
    why = f"the workflow hasn't waited on {quoted(name)} since its code could last have changed"
    return "" if checked else f"The value wasn't checked: {why}."


async def _report_input(engine: Engine, id: str, news: str, warning: str = "") -> None:
    try:
        await report_status(engine, id, news)
    except NotFound:
        report({"id": id, "status": None}, f"{id} doesn't exist yet, so the input is held for it")
    if warning:
        click.echo(warning, err=True)


@command(takes_json=True)
@click.argument("id")
@click.argument("name")
@_json_value
@_force
@_hold
async def resolve(engine: Engine, id: str, name: str, value: Any, force: bool, hold: Any) -> None:
    """Give a value to a promise. JSON may be @FILE, or - for stdin."""
    warning = "" if force else await _check(engine, id, Kind.PROMISE, name, value[0])
    await engine.resolve(id, name, value[0], hold=hold)
    await _report_input(engine, id, f"Promise {quoted(name)} is resolved; ", warning)


@command()
@click.argument("id")
@click.argument("name")
@click.argument("message")
@_hold
async def reject(engine: Engine, id: str, name: str, message: str, hold: float | None) -> None:
    """Make a promise raise a RemoteError with this message."""
    await engine.reject(id, name, RemoteError(message), hold=hold)
    await _report_input(engine, id, f"Promise {quoted(name)} is rejected; ")


@command(takes_json=True)
@click.argument("id")
@click.argument("topic")
@_json_value
@click.option("--key", help="Makes a repeat of this send harmless.")
@_force
@_hold
async def send(engine: Engine, id: str, topic: str, value: Any, force: bool, **how: Any) -> None:
    """Put a message in a mailbox. JSON may be @FILE, or - for stdin."""
    warning = "" if force else await _check(engine, id, Kind.RECEIVE, topic, value[0])
    await engine.send(id, topic, value[0], **how)
    await _report_input(engine, id, "The message is stored; ", warning)


@command(takes_json=True)
@click.argument("id")
@click.argument("name")
@_json_arguments
@_keywords
@click.option("--key", help="Asking again under the same key gives the same answer.")
@click.option("--timeout", type=Seconds(), help="Stop waiting after this long. The request stays.")
async def ask(engine: Engine, id: str, name: str, timeout: float | None, **call: Any) -> None:
    """Run one of an execution's handlers, and print its answer as JSON."""
    asking, inspector = _call(engine.ask, id, name, **call), inspector_of(engine)
    if (await inspector.record(id)).status not in FINAL:
        if name not in (names := (await served(engine, id))[0]):
            others = f", only {', '.join(map(quoted, names))}" if names else ""
            click.echo(f"It doesn't serve {quoted(name)} just now{others}; waiting.", err=True)
        elif not await inspector.read_with_workers(lambda _, workers: workers.names):
            click.echo("No worker is up; waiting.", err=True)
    with trio.move_on_after(math.inf if timeout is None else timeout):
        return await _print_outcome(name, asking)
    again = "ask again under the same --key" if call["key"] else "only --key makes a repeat safe"
    raise click.ClickException(f"no answer came in time, and the request may still run; {again}")


# Steering.


def _steering(action: str, help: str, *own: click.Parameter) -> None:
    """A command for one execution or many. Its ``own`` parameters go to the action."""

    @command(action.replace("_", "-"))
    @click.argument("ids", nargs=-1, metavar="[ID]")
    @filter_options
    @click.option("--yes", is_flag=True, help="Act on all that match, without asking.")
    async def steering(engine: Engine, ids: list[str], yes: bool, **terms: Any) -> None:
        options = {str(each.name): terms.pop(str(each.name)) for each in own}
        # Most likely a shell variable that isn't set, and it would widen the search.
        if "" in (*terms.values(), *terms["tag"]):
            raise click.UsageError("a filter is empty; give it a value, or leave it out")
        inspector = inspector_of(engine)
        wanted = read_filter(now := inspector.now(), terms)
        if len(ids) != (wanted == Filter()):
            raise click.UsageError("give either an ID or filters, such as --function or --tag")
        if not ids:
            return await _in_bulk(Bulk(engine, action, wanted, now.timestamp(), options), yes)
        await steer(engine, action, id := ids[0], options)
        await report_status(engine, id)
        if action == "cancel" and (await inspector.record(id)).status == "blocked":
            warning = "Its cleanup can't run while it is blocked. Mend it, or terminate it."
            click.echo(warning, err=True)

    steering.help = f"{help}\n\nGive an ID, or filters."
    steering.params += own


def _is_at_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


async def _in_bulk(bulk: Bulk, yes: bool) -> None:
    await bulk.choose(sys.maxsize)
    total = len(bulk.chosen)
    matching = f"The filter matches {counted(total, f'{bulk.steering.adjective} execution')}"
    if total and not yes and (wants_json() or not _is_at_terminal()):
        if wants_json():
            _report_bulk(bulk, total)
        raise click.ClickException(f"{matching}, and nothing was done; add --yes to go ahead")
    if not wants_json():
        click.echo(f"{matching}.")
    # Running the command again with --yes would take in whatever has come to match since.
    if total and not yes and not click.confirm("Go ahead?"):
        raise click.ClickException("nothing was done")
    signals: list[int] = []
    with ExitStack() as stack:
        stack.callback(_report_bulk, bulk, total)
        update = stack.enter_context(working("Working", total))
        # A signal stops it between batches, so that the report is exact.
        for each in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, each, signal.signal(each, lambda n, _: signals.append(n)))
        while bulk.chosen and not signals:
            await bulk.advance()
            update(completed=total - len(bulk.chosen))
    if bulk.chosen:
        click.echo("Interrupted. Run the same command again for the rest.", err=True)
        raise click.exceptions.Exit(_INTERRUPTED)


def _report_bulk(bulk: Bulk, total: int) -> None:
    for id, reason in () if wants_json() else bulk.skipped.items():
        click.echo(printable(f"Skipped {id}: {reason}"))
    skipped = [{"id": id, "reason": reason} for id, reason in bulk.skipped.items()]
    report(
        {"matched": total, "done": bulk.done, "skipped": skipped, "finished": not bulk.chosen},
        f"{bulk.steering.participle.capitalize()} {bulk.done:,}, skipped {len(skipped):,}.",
    )


_TRUST = click.Option(
    ["--trust-history"], is_flag=True, help="Let recorded calls stand, whatever their arguments."
)
_PRIORITY = click.Argument(["priority"], type=click.IntRange(0, 10))

_steering("retry", "Run a rejected execution again from the call that failed.")
_steering("pause", "Start no new step of an execution, or of its children, until it is resumed.")
_steering("resume", "End a pause, or try a blocked execution again.", _TRUST)
_steering("set_priority", "Give an execution and its children a priority, 0 to 10.", _PRIORITY)
_steering("cancel", "Ask an execution to stop. Its cleanup runs.")
_steering("terminate", "End an execution at once, with no cleanup.")

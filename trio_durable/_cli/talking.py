"""Commands that give an execution a value, or ask it for one."""

import math
from typing import Any

import click
import trio

from .._api.engine import Engine, check_hold, codec_of, inspector_of
from .._errors import DurableError, NotFound, RemoteError, SerializationError
from .._operator.actions import offer
from .._operator.text import printable, quoted, span
from .._records.execution import FINAL
from .._records.journal import Kind
from .common import (
    TAKES_JSON,
    Json,
    Seconds,
    json_option,
    keywords_option,
    print_json,
    read_keywords,
    report_status,
    with_engine,
)

_force_option = click.option(
    "--force", is_flag=True, help="Skip the check against the recorded wait."
)
_hold_option = click.option(
    "--hold", type=Seconds(), help="If the id doesn't exist yet, keep the input this long for it."
)


async def _give(
    engine: Engine, id: str, kind: Kind, name: str, value: object, *, force: bool, **options: Any
) -> None:
    """``options`` are those of `Engine.resolve` or `Engine.send`."""
    hold = check_hold(options["hold"])
    if not force:
        data = codec_of(engine).encode_untyped(value)
        try:
            if not await offer(engine, id, kind, name, data, options.get("key")):
                warning = f"The value wasn't checked: the workflow hasn't waited on {quoted(name)}."
                click.echo(warning, err=True)
            return
        except SerializationError as misfit:
            remedy = "" if kind is Kind.PROMISE else ", and --force overrides"
            raise click.ClickException(f"{misfit}; nothing was stored{remedy}") from None
        except NotFound:
            if hold is None:
                raise
    await (engine.resolve if kind is Kind.PROMISE else engine.send)(id, name, value, **options)


async def _report(engine: Engine, id: str, as_json: bool, news: str, hold: float | None) -> None:
    try:
        await report_status(engine, id, as_json, news)
    except NotFound:
        if hold is None:
            raise
        if as_json:
            print_json({"id": id, "status": None})
        else:
            click.echo(printable(f"{id} doesn't exist yet; the input is held for {span(hold)}"))


@click.command(context_settings=TAKES_JSON)
@click.argument("id")
@click.argument("name")
@click.argument("value", type=Json(), metavar="JSON")
@_force_option
@_hold_option
@json_option
@with_engine
async def resolve(
    engine: Engine, id: str, name: str, value: tuple[Any], as_json: bool, **options: Any
) -> None:
    """Give a value to a promise. JSON may be @FILE, or - for stdin."""
    await _give(engine, id, Kind.PROMISE, name, *value, **options)
    await _report(engine, id, as_json, f"Promise {quoted(name)} is resolved; ", options["hold"])


@click.command()
@click.argument("id")
@click.argument("name")
@click.argument("message")
@_hold_option
@json_option
@with_engine
async def reject(
    engine: Engine, id: str, name: str, message: str, hold: float | None, as_json: bool
) -> None:
    """Make a promise raise a RemoteError with this message."""
    await engine.reject(id, name, RemoteError(message), hold=hold)
    await _report(engine, id, as_json, f"Promise {quoted(name)} is rejected; ", hold)


@click.command(context_settings=TAKES_JSON)
@click.argument("id")
@click.argument("topic")
@click.argument("value", type=Json(), metavar="JSON")
@click.option("--key", help="Makes a repeat of this send harmless.")
@_force_option
@_hold_option
@json_option
@with_engine
async def send(
    engine: Engine, id: str, topic: str, value: tuple[Any], as_json: bool, **options: Any
) -> None:
    """Put a message in a mailbox. JSON may be @FILE, or - for stdin."""
    await _give(engine, id, Kind.RECEIVE, topic, *value, **options)
    await _report(engine, id, as_json, "The message is stored; ", options["hold"])


@click.command(context_settings=TAKES_JSON)
@click.argument("id")
@click.argument("name")
@click.argument("arguments", nargs=-1, type=Json(), metavar="[JSON]...")
@keywords_option
@click.option("--key", help="Asking again under the same key gives the same answer.")
@click.option("--timeout", type=Seconds(), help="Stop waiting after this long. The request stays.")
@json_option
@with_engine
async def ask(
    engine: Engine,
    id: str,
    name: str,
    arguments: list[tuple[Any]],
    keywords: list[tuple[str, tuple[Any]]],
    key: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Run one of an execution's handlers, and print its answer as JSON."""
    inspector, id = inspector_of(engine), (await engine.get(id)).id
    if (await inspector.record(id)).status not in FINAL:
        if name not in (served := await inspector.handlers(id)):
            others = f", only {', '.join(map(quoted, served))}" if served else ""
            click.echo(f"It doesn't serve {quoted(name)} just now{others}; waiting.", err=True)
        elif not (await inspector.workers()).names:
            click.echo("No worker is up; waiting.", err=True)
    asking = engine.ask(id, name, *[value for (value,) in arguments], **read_keywords(keywords))
    if key is not None:
        asking.key(key)
    try:
        with trio.move_on_after(math.inf if timeout is None else timeout):
            print_json(await asking)
            return
    except DurableError:
        raise
    except Exception as error:
        raise click.ClickException(f"{name} failed: {type(error).__name__}: {error}") from None
    again = "ask again under the same --key" if key else "with --key it would be safe to ask again"
    raise click.ClickException(f"no answer came in time, and the request may still run; {again}")


COMMANDS = [resolve, reject, send, ask]

"""The commands that run until they are stopped: a worker, and the web page."""

import secrets
import socket
from functools import partial
from typing import Any

import click

from .._api.engine import open_existing
from .._pool import run_worker
from .._processes.stopping import Stop, run_until_signalled
from .common import Seconds, main, store_option

_PORT = click.IntRange(0, 65535)
_references = partial(click.option, metavar="MODULE:NAME", multiple=True)


@main.command(context_settings={"show_default": True})
@click.argument("functions", metavar="MODULE:FUNCTIONS")
@click.option("--processes", type=click.IntRange(min=1), help="Supervise so many child processes.")
@click.option("--target", "targets", multiple=True, default=["default"], help="May be repeated.")
@click.option("--dependencies", metavar="MODULE:NAME", help="A list, or a function that gives one.")
@click.option("--converter", metavar="MODULE:NAME", help="One, or a function that gives one.")
@click.option("--concurrency", type=click.IntRange(min=1), default=1000, help="For each process.")
@click.option("--linger", type=Seconds(), default="5s", help="Before an idle execution suspends.")
@click.option("--grace", type=Seconds(), default="5s", help="For running steps, when it stops.")
@click.option("--retention", type=Seconds(), help="Purge executions this long after they end.")
@click.option("--threads", type=click.IntRange(min=1), help="For def steps, in each process.")
@click.option(
    "--loop",
    type=click.Choice(["trio", "asyncio"], case_sensitive=False),
    default="trio",
    help="For dependencies, and async steps that name none.",
)
@_references(
    "--propagate", help="A context variable that starts carry, or a list. May be repeated."
)
@_references("--around-step", help="A hook that wraps every step, or a list. May be repeated.")
@click.option("--health-port", type=_PORT, help="Serve /livez, /readyz and /metrics on this port.")
@click.option("--health-host", default="127.0.0.1", help="The address of that port.")
@store_option
def worker(store: str, functions: str, **options: Any) -> None:
    """Run executions until SIGTERM or Ctrl-C. It makes the store if there is none."""
    run_worker(store, functions, **options)


@main.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=_PORT, default=8765, help="0 picks a free one.")
@click.option("--token", envvar="TRIO_DURABLE_TOKEN", show_envvar=True, help="Else it makes one.")
@click.option("--allow-host", "hosts", multiple=True, help="A name that browsers reach it by.")
@click.option("--read-only", is_flag=True, help="Show everything, and refuse every action.")
@store_option
def ui(
    store: str, host: str, port: int, token: str | None, hosts: list[str], read_only: bool
) -> None:
    """Serve the web page."""
    try:
        import hypercorn.trio

        from ..web import create_app
    except ImportError as error:
        raise click.ClickException(f"{error}; install trio-durable[web]") from None
    secret = token or secrets.token_urlsafe(24)
    address = host.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET

    async def work(stop: Stop) -> None:
        async with open_existing(store) as engine:
            app: Any = create_app(engine, token=secret, hosts=[host, *hosts], read_only=read_only)
            # Bound here, so that a port in use is a plain OSError.
            listener = socket.create_server((address, port), family=family)
            name = f"[{address}]" if ":" in address else address
            # A token that was given stays out of the terminal and its logs.
            query = "" if token else f"?token={secret}"
            click.echo(f"Serving http://{name}:{listener.getsockname()[1]}/{query}")
            config = hypercorn.Config.from_mapping(
                bind=f"fd://{listener.detach()}", loglevel="WARNING", graceful_timeout=1
            )
            await hypercorn.trio.serve(app, config, shutdown_trigger=stop.wait)

    try:
        run_until_signalled(work, grace=5)
    except OSError as error:
        raise click.ClickException(
            f"can't listen on {host}, port {port}: {error.strerror}; try another --host or --port"
        ) from None

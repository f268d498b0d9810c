"""``ui``: the web page, on Hypercorn's trio worker."""

import secrets
import socket
from typing import Any

import click

from .._api.engine import open_existing
from .._processes.stopping import Stop, run_until_signalled
from .common import store_option


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, help="0 picks a free one.")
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
            await hypercorn.trio.serve(app, config, shutdown_trigger=stop.event.wait)

    try:
        run_until_signalled(work, grace=5)
    except OSError as error:
        raise click.ClickException(
            f"can't listen on {host}, port {port}: {error.strerror}; try another --host or --port"
        ) from None

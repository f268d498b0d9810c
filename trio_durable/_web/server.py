"""Serving an application on Hypercorn's trio worker."""

import socket
from collections.abc import Callable
from typing import Any

import hypercorn.trio
import trio


async def serve_page(
    app: Any, host: str, port: int, stop: trio.Event, announce: Callable[[str], None]
) -> None:
    """Serve until the event is set, having announced the URL."""
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Bound here, so that a port in use is a plain OSError.
    listener = socket.create_server((host, port), family=family)
    name = f"[{host}]" if ":" in host else host
    announce(f"http://{name}:{listener.getsockname()[1]}/")
    config = hypercorn.Config.from_mapping(
        bind=f"fd://{listener.detach()}", loglevel="WARNING", graceful_timeout=1
    )
    await hypercorn.trio.serve(app, config, shutdown_trigger=stop.wait)

"""Serving an ASGI application on a loopback port, so that the examples run offline."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import httpx
import hypercorn.trio
import trio


@asynccontextmanager
async def serve(app: Any) -> AsyncIterator[httpx.AsyncClient]:
    """Run the application on Hypercorn until the block ends, and give a client of it."""
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", loglevel="WARNING")
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(partial(hypercorn.trio.serve, app, config))
        # Without trust_env=False, a proxy in the environment would get the requests.
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as client:
            yield client
        nursery.cancel_scope.cancel()

"""An asyncio application with the page under ``/staff/ops``, for those who have its cookie."""

import asyncio
import socket
import sys

import hypercorn.asyncio
from starlette.applications import Starlette
from starlette.routing import Mount

from trio_durable import aio
from trio_durable.web import create_app


async def main(store):
    async with aio.open_engine(store) as engine:
        page = create_app(engine, authorize=lambda request: request.cookies.get("role") == "staff")
        listener = socket.create_server(("127.0.0.1", 0))
        print(f"Serving http://127.0.0.1:{listener.getsockname()[1]}/staff/ops/", flush=True)
        config = hypercorn.Config.from_mapping(bind=f"fd://{listener.detach()}")
        await hypercorn.asyncio.serve(Starlette(routes=[Mount("/staff/ops", page)]), config)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

"""DBOS's async API as a contender, on SQLite."""

import asyncio
import sqlite3
import sys
from contextlib import closing

from dbos import DBOS

from .on_asyncio import serve

# As many as `peer_dbos` has. More than that in flight makes it slower.
IN_FLIGHT = asyncio.Semaphore(4)


@DBOS.step()
async def increment(n):
    return n + 1


@DBOS.workflow()
async def chain(steps):
    n = 0
    for _ in range(steps):
        n = await increment(n)
    return n


@DBOS.workflow()
async def fan_out(width):
    return sum(await asyncio.gather(*(increment(0) for _ in range(width))))


async def run_chain(steps):
    async with IN_FLIGHT:
        return await chain(steps)


if __name__ == "__main__":
    with closing(sqlite3.connect(sys.argv[1])) as database:
        database.execute("PRAGMA journal_mode=WAL")
    config = {"run_admin_server": False, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{sys.argv[1]}", **config})
    DBOS.launch()
    asyncio.run(serve(run_chain, fan_out))
    DBOS.destroy()

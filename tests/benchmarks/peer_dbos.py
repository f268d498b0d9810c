"""DBOS as a contender. Its `def` steps are in `def` workflows, each on a thread."""

import asyncio
import inspect
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from dbos import DBOS

from . import orders
from .contender import STEP_SECONDS, TIMEOUT_SECONDS, serve


@DBOS.step(retries_allowed=True, timeout_seconds=TIMEOUT_SECONDS)
async def amend(order):
    await asyncio.sleep(STEP_SECONDS)
    return orders.changed(order)


@DBOS.step(retries_allowed=True)
def amend_in_thread(order):
    time.sleep(STEP_SECONDS)
    return orders.changed(order)


# A step that never waits is quicker here as a `def`.
@DBOS.step()
def increment(n):
    return n + 1


@DBOS.workflow()
async def async_steps(order, length):
    for _ in range(length):
        order = await amend(order)
    return order


@DBOS.workflow()
def def_steps(order, length):
    for _ in range(length):
        order = amend_in_thread(order)
    return order


@DBOS.workflow()
async def children(order, length):
    for _ in range(length):
        order = await async_steps(order, 1)
    return order


@DBOS.workflow()
def integers(n, length):
    for _ in range(length):
        n = increment(n)
    return n


WORKFLOWS = {each.__name__: each for each in (async_steps, def_steps, children, integers)}
THREADS = ThreadPoolExecutor(64)


def run(name, *args):
    if inspect.iscoroutinefunction(workflow := WORKFLOWS[name]):
        return workflow(*args)
    return asyncio.get_running_loop().run_in_executor(THREADS, workflow, *args)


if __name__ == "__main__":
    url = sys.argv[1]
    if not url.startswith("postgresql:"):
        with closing(sqlite3.connect(url)) as database:
            database.execute("PRAGMA journal_mode=WAL")
        url = f"sqlite:///{url}"
    config = {"enable_otlp": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": url, **config})
    DBOS.launch()
    asyncio.run(serve(run))
    DBOS.destroy()

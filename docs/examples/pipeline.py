"""A nightly import of thousands of items from an API that rate-limits and sometimes fails.

Each item is an execution of its own. So when 200 fail for one cause, one command finishes them.

Run it with ``python docs/examples/pipeline.py``. It needs ``trio-durable[examples]``.
"""

import json
import logging
import os
import signal
import sqlite3
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path

import httpx
import trio
from rich.progress import MofNCompleteColumn, Progress
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import trio_durable as durable
from loopback import serve

# The application

REQUESTS_PER_SECOND = 1000
CONNECTIONS = 8


@dataclass
class Report:
    saved: int = 0
    failed: dict[int, int] = field(default_factory=dict)  # An item, and its last HTTP status.


class ApiError(Exception):
    """Exceptions are stored as data, so this keeps what matters of a response and no more."""

    def __init__(self, status: int, retry_after: str = "") -> None:
        super().__init__(f"the API answered {status}")
        self.status = status
        self.retry_after = retry_after


def when_to_retry(error: Exception) -> bool | int | timedelta:
    """False gives up, True backs off as usual, and a duration is how long to wait."""
    if not isinstance(error, ApiError):
        return isinstance(error, httpx.TransportError)
    if error.status != 429 and error.status < 500:
        return False
    if error.retry_after.isdecimal():
        return int(error.retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(error.retry_after) - datetime.now(UTC)
    return True


RETRY = durable.Retry(on=when_to_retry, attempts=4)


async def get(info: durable.Info, path: str) -> httpx.Response:
    response = await info.dependency(httpx.AsyncClient).get(path)
    if not response.is_success:
        raise ApiError(response.status_code, response.headers.get("retry-after", ""))
    return response


@durable.function(retry=RETRY)
async def list_items(info: durable.Info) -> list[int]:
    return (await get(info, "/items")).json()


# It returns nothing, because the item belongs in the database and not in the history.
@durable.function(retry=RETRY, timeout=30)
async def import_item(info: durable.Info, id: int) -> None:
    response = await get(info, f"/items/{id}")
    with info.dependency(sqlite3.Connection) as database:
        database.execute("INSERT OR REPLACE INTO items VALUES (?, ?)", (id, response.text))


@durable.function
async def import_all(ctx: durable.Context) -> Report:
    ids = await ctx.run(list_items)
    report = Report()

    # Branches may share state: replay runs them in the order of the first run.
    async def import_one(id: int) -> None:
        try:
            await ctx.rpc(import_item, id).throttle("catalogue", REQUESTS_PER_SECOND)
            report.saved += 1
        except ApiError as error:
            report.failed[id] = error.status
        done = report.saved + len(report.failed)
        if done % 50 == 0 or done == len(ids):
            await ctx.publish({"completed": done, "total": len(ids)})

    await ctx.gather(*(partial(import_one, id) for id in ids), limit=CONNECTIONS)
    return report


@durable.function(heartbeat=30)
async def write_feed(info: durable.Info, path: str) -> int:
    """One long step. It notes how far it has come, so a crash doesn't send it back to the top."""
    database = info.dependency(sqlite3.Connection)
    last_id, size = info.last_checkpoint(tuple[int, int]) or (0, 0)
    await info.publish({"started after item": last_id})
    query = "SELECT id, json FROM items WHERE id > ? ORDER BY id LIMIT 50"
    with open(path, "ab") as feed:
        feed.truncate(size)  # What came after the checkpoint is written again.
        while rows := database.execute(query, (last_id,)).fetchall():
            size += feed.write("".join(f"{text}\n" for _, text in rows).encode())
            feed.flush()
            os.fsync(feed.fileno())
            last_id = rows[-1][0]
            await info.checkpoint((last_id, size))
            await info.publish({"written": last_id})
            await trio.sleep(0.05)  # As if it were slow work.
    return last_id


functions = [import_all, import_item, write_feed]


async def schedule_nightly(engine: durable.Engine) -> None:
    """Safe to call at every start. The schedule is in the store, and any worker fires it."""
    await engine.schedule("import", "30 2 * * *", import_all).timezone("Europe/Paris")


def open_database(path: str) -> closing[sqlite3.Connection]:
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, json TEXT)")
    return closing(database)


@asynccontextmanager
async def dependencies() -> AsyncIterator[list[object]]:
    """What each worker process opens for its steps."""
    logging.getLogger("trio_durable").setLevel(logging.ERROR)  # Each retry logs a warning.
    with open_database(os.environ["PIPELINE_DATABASE"]) as database:
        async with httpx.AsyncClient(base_url=os.environ["PIPELINE_API"], trust_env=False) as http:
            yield [http, database]


# The demonstration


class Catalogue:
    """Stands in for the API. Some items fail once, and one in five needs a permission."""

    RATE_LIMITED = 7

    def __init__(self, size: int) -> None:
        self.size = size
        self.permitted = False
        self.requests: Counter[int] = Counter()
        self.answers: Counter[int] = Counter()
        self.app = Starlette(
            routes=[Route("/items", self.listing), Route("/items/{id:int}", self.item)]
        )

    async def listing(self, request: Request) -> Response:
        return JSONResponse(list(range(1, self.size + 1)))

    async def item(self, request: Request) -> Response:
        response = self.respond(request.path_params["id"])
        self.answers[response.status_code] += 1
        return response

    def respond(self, id: int) -> Response:
        self.requests[id] += 1
        first_time = self.requests[id] == 1
        if id % 5 == 0 and not self.permitted:
            return Response(status_code=403)
        if first_time and id % 100 == 2:
            return Response(status_code=503)
        if first_time and id % 500 == self.RATE_LIMITED:
            return Response(status_code=429, headers={"retry-after": "1"})
        return JSONResponse({"id": id, "name": f"item {id}"})


async def run_import(engine: durable.Engine) -> None:
    await schedule_nightly(engine)
    print("The import is scheduled for 02:30 each night. Here is one run now.")
    handle = await engine.start("first-import", import_all).tags(batch="first")
    # The stream is in the store, so any process could draw this bar.
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("Importing", total=None)
        async for entry in engine.subscribe(handle.id):
            progress.update(bar, **entry.value)
    report = await handle.result()
    print(f"Saved {report.saved} items. Failed, by status: {dict(Counter(report.failed.values()))}")


async def mend(engine: durable.Engine, store: str) -> None:
    failed = [each.id async for each in engine.executions(status="rejected")]
    command = ["retry", "--status", "rejected", "--tag", "batch=first", "--yes"]
    print("The permission has been granted. Now: trio-durable", *command, flush=True)
    await trio.run_process([sys.executable, "-m", "trio_durable", *command, "--store", store])
    for id in failed:
        await (await engine.get(id)).result()
    print(f"{len(failed)} items finished under the ids that they had.")


async def kill_during_feed(engine: durable.Engine, pool: durable.WorkerPool, path: Path) -> None:
    handle = await engine.start("feed", write_feed, str(path))
    async for entry in engine.subscribe(handle.id):
        if entry.run == 1 and entry.value.get("written") == 300:
            print("Killing the worker in the middle of the feed.")
            os.kill(pool.pids[0], signal.SIGKILL)
        elif "started after item" in entry.value:
            print(
                f"Run {entry.run} of the step began after item {entry.value['started after item']}."
            )
    await handle.result()
    ids = [json.loads(line)["id"] for line in path.read_text().splitlines()]
    print(f"The feed has {len(ids)} lines, for {len(set(ids))} items.")


async def demonstrate(directory: Path) -> None:
    catalogue, store = Catalogue(size=1000), str(directory / "state")
    async with serve(catalogue.app) as http:
        os.environ["PIPELINE_API"] = str(http.base_url)
        os.environ["PIPELINE_DATABASE"] = str(directory / "items.sqlite")
        async with (
            durable.open_worker_pool(
                store, "pipeline:functions", dependencies="pipeline:dependencies", size=1
            ) as pool,
            durable.open_engine(store) as engine,
        ):
            await run_import(engine)
            catalogue.permitted = True
            await mend(engine, store)
            await kill_during_feed(engine, pool, directory / "feed.jsonl")
    print(f"The API's answers, by status: {dict(sorted(catalogue.answers.items()))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="pipeline-") as name:
        trio.run(demonstrate, Path(name))

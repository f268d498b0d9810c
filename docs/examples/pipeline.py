"""A nightly import of thousands of items from an API that rate-limits and sometimes fails.

Run it with ``python docs/examples/pipeline.py``. It needs ``trio-durable[examples]``.
"""

import logging
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial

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


# Deferred, because importing an item twice does no harm. It returns nothing, because the item
# belongs in the database and not in the workflow's history.
@durable.function(retry=RETRY, timeout=30, durability="deferred")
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
            await ctx.run(import_item, id).throttle("catalogue", REQUESTS_PER_SECOND)
            report.saved += 1
        except ApiError as error:
            report.failed[id] = error.status
        done = report.saved + len(report.failed)
        if done % 50 == 0 or done == len(ids):
            await ctx.publish({"completed": done, "total": len(ids)})

    await ctx.gather(*(partial(import_one, id) for id in ids), limit=CONNECTIONS)
    return report


async def schedule_nightly(engine: durable.Engine) -> None:
    """Safe to call at every start. The schedule is in the store, and any worker fires it."""
    await engine.schedule("import", "30 2 * * *", import_all).timezone("Europe/Paris")


def open_database(path: str) -> closing[sqlite3.Connection]:
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, json TEXT)")
    return closing(database)


# The demonstration


class Catalogue:
    """Stands in for the API. Some items fail once, one is gone, and one never works."""

    GONE, BROKEN, RATE_LIMITED = 3, 5, 7

    def __init__(self, size: int) -> None:
        self.size = size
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
        if id == self.GONE:
            return Response(status_code=404)
        if id == self.BROKEN or (first_time and id % 100 == 2):
            return Response(status_code=503)
        if first_time and id % 500 == self.RATE_LIMITED:
            return Response(status_code=429, headers={"retry-after": "1"})
        return JSONResponse({"id": id, "name": f"item {id}"})


async def demonstrate(store: str) -> None:
    catalogue = Catalogue(size=2000)
    with open_database(":memory:") as database:
        async with (
            serve(catalogue.app) as http,
            durable.open_engine(store, [import_all], dependencies=[http, database]) as engine,
        ):
            await schedule_nightly(engine)
            print("The import is scheduled for 02:30 each night. Here is one run now.")
            handle = await engine.start("first-import", import_all)
            # The stream is in the store, so any process could draw this bar.
            with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
                bar = progress.add_task("Importing", total=None)
                async for entry in engine.subscribe(handle.id):
                    progress.update(bar, **entry.value)
            report = await handle.result()
        [(rows,)] = database.execute("SELECT count(*) FROM items")

    print(f"The API's answers, by status: {dict(sorted(catalogue.answers.items()))}")
    print(f"Saved {report.saved} items, and the database has {rows}.")
    for id, status in sorted(report.failed.items()):
        print(f"Gave up on item {id}: status {status}, requests made: {catalogue.requests[id]}")


if __name__ == "__main__":
    logging.getLogger("trio_durable").setLevel(logging.ERROR)  # Each retry logs a warning.
    with tempfile.TemporaryDirectory(prefix="pipeline-") as directory:
        trio.run(demonstrate, directory)

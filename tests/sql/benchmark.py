"""How soon the outbox is read, and what it costs. Run ``python -m tests.sql.benchmark [URL]``."""

import multiprocessing
import random
import statistics
import sys
import tempfile
import time

import sqlalchemy as sa
import trio
from sqlalchemy.orm import Session

import trio_durable as durable
from trio_durable import sql

from .support import make_engine, result_of

ROWS = 100


@durable.function
async def arrive() -> float:
    return time.time()


def write(url, commits):
    db = sql.Database(engine := sa.create_engine(url))
    for number in range(ROWS):
        time.sleep(random.uniform(0.02, 0.08))
        with Session(engine) as session, session.begin():
            db.start(session, str(number), arrive)
        commits.put(time.time())


async def measure(url, store):
    db = sql.Database(make_engine(url))
    db.create_tables()
    context = multiprocessing.get_context("spawn")
    plain_url = url.replace("+aiosqlite", "").replace("+asyncpg", "+psycopg")
    writer = context.Process(target=write, args=(plain_url, commits := context.SimpleQueue()))
    async with durable.open_engine(store, [arrive], dependencies=[db]) as engine:
        await trio.sleep(0.5)
        before = time.process_time()
        await trio.sleep(3)
        idle = (time.process_time() - before) / 3
        writer.start()
        await trio.to_thread.run_sync(writer.join)
        delays = [await result_of(engine, str(n)) - commits.get() for n in range(ROWS)]
    median, worst = statistics.median(delays), statistics.quantiles(delays, n=100)[-1]
    print(f"{sa.make_url(url).drivername}: from another process's commit to the first step,")
    print(f"  median {median * 1e3:.0f} ms, p99 {worst * 1e3:.0f} ms; idle, {idle:.1%} of a core")


if __name__ == "__main__":
    for url in sys.argv[1:] or ["sqlite:///{}/app.db", "sqlite+aiosqlite:///{}/app.db"]:
        with tempfile.TemporaryDirectory() as directory:
            trio.run(measure, url.replace("{}", directory), f"{directory}/store")

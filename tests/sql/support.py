"""An application's database behind each driver, and steps that suit either kind of engine."""

import asyncio
import functools
import inspect
import time

import sqlalchemy as sa
import trio
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import trio_durable as durable
from trio_durable import sql
from trio_durable._steps.loops import run_on_asyncio

KEY, OTHER_KEY = "A" * 43 + "=", "B" * 42 + "A="
# All but the row that says that the engines have keys.
RECEIPTS = "FROM durable_receipts WHERE call <> ''"


def make_engine(url, **options):
    is_async = sa.make_url(url).get_dialect().is_async
    return (create_async_engine if is_async else sa.create_engine)(url, **options)


class App:
    """``engine`` uses the driver under test. The test itself looks on through ``plain``."""

    def __init__(self, url):
        self.url = url
        backend = sa.make_url(url).get_backend_name()
        driver = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg"}[backend]
        self.plain = sa.create_engine(sa.make_url(url).set(drivername=driver))
        self._engines = []
        self.db = self.database()
        self.engine = self._engines[0]
        self.is_async = self.engine.dialect.is_async
        self.db.create_tables()
        self.query("CREATE TABLE ledger (entry TEXT)")

    def database(self, *, keys=None, **options):
        self._engines.append(make_engine(self.url, **options))
        return sql.Database(self._engines[-1], keys=keys)

    def close(self):
        self.plain.dispose()
        for engine in self._engines:
            if self.is_async:
                trio.run(run_on_asyncio, engine.dispose)
            else:
                engine.dispose()

    def query(self, statement, **parameters):
        with self.plain.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return result.all() if result.returns_rows else None

    def ledger(self):
        return sorted(entry for (entry,) in self.query("SELECT entry FROM ledger"))

    def count(self, table):
        rows = {"outbox": "FROM durable_outbox", "receipts": RECEIPTS}[table]
        return self.query(f"SELECT count(*) {rows}")[0][0]

    def step(self, body=None, **options):
        """`sql.transaction`, for a plain function and whichever kind of engine this is."""
        if body is None:
            return functools.partial(self.step, **options)
        return step_for(self.is_async, body, **options)

    def commit(self, *calls):
        """Make calls of the outbox, each a method and its arguments, in one transaction."""
        with Session(self.plain) as session, session.begin():
            for method, *arguments in calls:
                method(session, *arguments)


def step_for(is_async, body, **options):
    options.setdefault("name", body.__name__)
    if not is_async:
        return sql.transaction(body, **options)

    async def step(session, *args, **kwargs):
        return await session.run_sync(body, *args, **kwargs)

    written = inspect.signature(body)
    first, *rest = written.parameters.values()
    step.__signature__ = written.replace(parameters=[first.replace(annotation=AsyncSession), *rest])
    return sql.transaction(step, **options)


async def in_session(db, work):
    """Call a function with the application's own kind of session, and commit if it says so."""

    async def on_asyncio():
        async with AsyncSession(db._async_engine) as session:
            await (session.commit() if work(session) else session.rollback())

    if db._async_engine is not None:
        return await run_on_asyncio(on_asyncio)
    with Session(db._engine) as session:
        session.commit() if work(session) else session.rollback()


def sleep(app, seconds):
    """In a step or a listener, on either kind of engine."""
    if app.is_async:
        (getattr(sa.util, "await_", None) or sa.util.await_only)(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


def note(session, entry):
    session.execute(sa.text("INSERT INTO ledger VALUES (:entry)"), {"entry": entry})


def workflow_of(step):
    @durable.function(name="flow")
    async def flow(ctx: durable.Context) -> object:
        return await ctx.run(step)

    return flow


@durable.function
async def collect(ctx: durable.Context, count: int) -> list[int]:
    return [await ctx.receive("numbers", int) for _ in range(count)]


async def eventually(condition):
    """Poll in real time, as the outbox does. The limit is there to end a hang."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await trio.sleep(0.005)


async def result_of(engine, id):
    with trio.fail_after(60):
        while True:
            try:
                return await (await engine.get(id)).result()
            except durable.NotFound:
                await trio.sleep(0.005)

"""Both tables, and the store's marks, stay bounded. These sweep as if it were later."""

import pytest
import trio
from sqlalchemy.orm import Session

import trio_durable as durable
from tests.internals import runtime_of
from trio_durable._appdb import outbox, receipts
from trio_durable.testing import open_test_engine

from .support import KEY, OTHER_KEY, collect, eventually, result_of

HOUR, DAY = 3600, 86400


async def sweep_after(seconds, engine, db):
    runtime = runtime_of(engine)
    relay, later = db._relay(runtime), runtime.batcher.store.now() + seconds
    while relay._sweep_at <= later:
        await trio.to_thread.run_sync(relay._turn, later)


def executions_with_receipts(app):
    return sorted(id for (id,) in app.query("SELECT execution_id FROM durable_receipts"))


async def test_a_receipt_stays_for_as_long_as_its_call_could_run_again(app, store, monkeypatch):
    monkeypatch.setattr(receipts, "_PAGE", 2)

    @app.step
    def pay(session: Session) -> None: ...

    @durable.function
    async def flow(ctx: durable.Context, then: str) -> None:
        if then != "idle":
            await ctx.run(pay)
        if then == "fail":
            raise KeyError
        if then == "continue":
            await ctx.continue_as_new("idle")
        await ctx.publish("waiting")
        if then != "return":
            await ctx.promise("never", None)

    async with durable.open_engine(store, [flow], dependencies=[app.db]) as engine:
        for then in "fail", "continue", "return", "wait":
            await engine.start(then, flow, then)
            async for _ in engine.subscribe(then):
                break
        await result_of(engine, "return")
        await sweep_after(2 * 60, engine, app.db)
        assert executions_with_receipts(app) == ["fail", "wait"]
        await engine.purge(older_than=0)
        await sweep_after(400 * DAY, engine, app.db)
        assert executions_with_receipts(app) == ["wait"]
    async with open_test_engine(dependencies=[app.db]) as another_store:
        await sweep_after(800 * DAY, another_store, app.db)
    assert executions_with_receipts(app) == ["wait"]


async def test_a_receipt_follows_a_failed_execution_whose_id_is_reused(sqlite_app, location):
    app = sqlite_app

    @app.step
    def pay(session: Session) -> None: ...

    @durable.function
    async def flow(ctx: durable.Context, divisor: int) -> float:
        await ctx.run(pay)
        return 1 / divisor

    async with durable.open_engine(location, [flow], dependencies=[app.db]) as engine:
        with pytest.raises(ZeroDivisionError):
            await engine.run("one", flow, 0).reuse()
        [failed] = app.query("SELECT call FROM durable_receipts")
        await engine.run("one", flow, 1).reuse()
        await sweep_after(2 * 60, engine, app.db)
        assert app.query("SELECT call FROM durable_receipts") == [failed]  # It may be retried.
        await engine.purge(older_than=0)
        await sweep_after(2 * HOUR, engine, app.db)
    assert app.count("receipts") == 0


async def test_an_engine_sweeps_by_itself(sqlite_app, world):
    @sqlite_app.step
    def pay(session: Session) -> None: ...

    async with world.engine([pay], dependencies=[sqlite_app.db]) as engine:
        await engine.run("one", pay)
        await trio.sleep(2 * 60)
        await eventually(lambda: sqlite_app.count("receipts") == 0)


async def test_a_row_outlasts_the_lack_of_its_key_and_then_goes_by_itself(app, store, caplog):
    early, late = app.database(keys=[KEY]), app.database(keys=[OTHER_KEY])
    app.commit(
        (early.start, "one", collect, 1),
        (late.send, "one", "numbers", 5),
        (late.start, "another", collect, 0),
    )
    async with durable.open_engine(store, dependencies=[app.db], keys=[OTHER_KEY]) as engine:
        await eventually(lambda: "until an engine has the key" in caplog.text)
        await eventually(lambda: app.count("outbox") == 2)
        await sweep_after(400 * DAY, engine, app.db)
        assert app.query("SELECT failures FROM durable_outbox ORDER BY id") == [(1,), (0,)]
    both = {"dependencies": [app.db], "keys": [OTHER_KEY, KEY]}
    async with durable.open_engine(store, [collect], **both) as engine:
        assert await result_of(engine, "one") == [5]


async def test_failed_rows_and_stray_marks_expire(app, store, caplog):
    app.commit((app.db.send, "nobody", "numbers", 1), (app.db.start, "one", collect, 0))
    async with durable.open_engine(store, dependencies=[app.db]):
        await eventually(lambda: "NotFound" in caplog.text)
    async with durable.open_engine(store) as engine:
        batcher = runtime_of(engine).batcher
        await batcher.write(outbox._Delivery(b"stray", "id", lambda txn: None).take)
        for days, rows, has_marks in [(6, 1, True), (8, 0, True), (31, 0, False)]:
            await sweep_after(days * DAY, engine, app.db)
            marks = await batcher.read(lambda reader: outbox._marks_before(float("inf"), reader))
            assert (app.count("outbox"), bool(marks)) == (rows, has_marks)

import asyncio
import contextlib
import contextvars
import socket
import threading
import time

import msgspec
import pytest
import sqlalchemy as sa
import trio
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from opentelemetry.sdk.trace import TracerProvider
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import trio_durable as durable
from tests.internals import inspector_of, runtime_of
from trio_durable import aio, otel, sql
from trio_durable._api.starts import StartKeywords
from trio_durable._appdb import outbox
from trio_durable._lazy import Lazy
from trio_durable._stores.interface import Damaged
from trio_durable.testing import advance, open_test_engine, run

from .support import OTHER_KEY, App, collect, eventually, in_session, make_engine, note, result_of


@durable.function
async def approval(ctx: durable.Context) -> bool:
    return await ctx.promise("approved", bool)


async def test_calls_happen_in_order_if_and_only_if_the_transaction_commits(app, store):
    db = app.db

    def calls(name, commit):
        def work(session):
            db.start(session, name, collect, 3)
            for number, key in [(3, "k"), (3, "k"), (1, None), (2, None)]:
                db.send(session, name, "numbers", number, key=key)
            db.start(session, f"{name} approval", "approval")
            db.resolve(session, f"{name} approval", "approved", True)
            return commit

        return work

    await in_session(db, calls("before", True))
    async with durable.open_engine(store, [collect, approval], dependencies=[db]) as engine:
        await in_session(db, calls("dropped", False))
        await in_session(db, calls("during", True))
        for name in "before", "during":
            assert await result_of(engine, name) == [3, 1, 2]
            assert await result_of(engine, f"{name} approval") is True
        await eventually(lambda: app.count("outbox") == 0)
        assert len([each async for each in engine.executions()]) == 4


async def test_a_start_takes_the_engines_options(sqlite_app, location):
    app, db = sqlite_app, sqlite_app.db
    options = set(StartKeywords.__annotations__)
    assert options == {name for name in set(dir(durable.Start)) - set(dir(Lazy)) if name[0] != "_"}
    urgent = db.with_options(priority=9, tags={"team": "blue"}).with_options(target="gpu")
    app.commit(
        (urgent.start, "urgent", approval),
        (db.with_options(delay=3600).start, "later", approval),
        (db.with_options(timeout=0.01).start, "brief", approval),
        (db.start, "usual", collect, 0),
    )
    async with durable.open_engine(location, [approval, collect], dependencies=[db]) as engine:
        await result_of(engine, "usual")
        with pytest.raises(trio.TooSlowError, match="deadline of execution"):
            await result_of(engine, "brief")
        listed = [(e.priority, e.target, e.tags, e.status) async for e in engine.executions()]
        assert listed[0] == (9, "gpu", {"team": "blue"}, "queued")
        assert listed[1] == (5, "default", {}, "suspended")
        for number in 1, 2:
            bringing = db.with_options(reuse=True, with_message=("numbers", number))
            app.commit((bringing.start, "reused", collect, 1))
            await eventually(lambda: app.count("outbox") == 0)
            assert await result_of(engine, "reused") == [number]
        resolved = [each.id async for each in engine.executions(status="resolved")]
        assert resolved == ["usual", "reused"]
        assert sum((await inspector_of(engine).counts()).values()) == 5
        assert [each.id async for each in engine.executions()][3:] == resolved


async def test_input_can_be_held_for_an_execution_that_has_yet_to_start(sqlite_app, location):
    app, db = sqlite_app, sqlite_app.db
    with Session(app.plain) as session, session.begin():
        for number in 1, 2:
            db.send(session, "one", "numbers", number, hold=60)
        db.start(session, "one", collect, 2)
        db.resolve(session, "two", "approved", True, hold=60)
    async with durable.open_engine(location, [approval, collect], dependencies=[db]) as engine:
        assert await result_of(engine, "one") == [1, 2]
        assert await engine.run("two", approval) is True


async def test_a_step_can_use_the_outbox_and_a_savepoint_takes_its_calls_along(app, store):
    @app.step
    def pay(session: Session) -> None:
        note(session, "paid")
        app.db.start(session, "kept", collect, 0)
        with contextlib.suppress(KeyError), session.begin_nested():
            app.db.start(session, "dropped", collect, 0)
            session.flush()
            raise KeyError

    async with durable.open_engine(store, [pay, collect], dependencies=[app.db]) as engine:
        await engine.run("one", pay)
        await result_of(engine, "kept")
        assert [each.id async for each in engine.executions()] == ["one", "kept"]


@pytest.mark.slow
async def test_several_engines_carry_out_each_row_once_and_in_order(app, store, monkeypatch):
    monkeypatch.setattr(outbox, "_BATCH_ROWS", 7)
    monkeypatch.setattr(outbox, "_MOST_SPENT_MARKS", 10)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(3):
            opening = durable.open_engine(store, [collect], dependencies=[app.database()])
            engine = await stack.enter_async_context(opening)
        app.commit((app.db.start, "one", collect, 100))
        for first in range(0, 100, 20):
            calls = [(app.db.send, "one", "numbers", n) for n in range(first, first + 20)]
            await trio.to_thread.run_sync(app.commit, *calls)
        assert await result_of(engine, "one") == list(range(100))
        await eventually(lambda: app.count("outbox") == 0)


async def test_an_engine_that_stalls_with_rows_in_hand_neither_blocks_nor_repeats(
    sqlite_app, location, monkeypatch
):
    app, slow = sqlite_app, sqlite_app.database()
    stalled, go_on, polls = threading.Event(), threading.Event(), []
    transact = slow._relay_connector().transact

    def stalling(work, **options):
        rows = transact(work, **options)
        if work is outbox._read_batch and not stalled.is_set():
            stalled.set()
            go_on.wait(60)
            sa.event.listen(slow._engine, "engine_connect", polls.append)
        return rows

    connector = slow._relay_connector()
    connector.transact, slow._relay_connector = stalling, lambda: connector
    monkeypatch.setattr(outbox, "_MOST_SPENT_MARKS", 1)
    app.commit((app.db.start, "one", collect, 2), (app.db.send, "one", "numbers", 1))
    async with durable.open_engine(location, dependencies=[slow]):
        await eventually(stalled.is_set)
        async with durable.open_engine(location, [collect], dependencies=[app.db]) as engine:
            await eventually(lambda: runtime_of(engine).batcher.read_here(outbox._generation))
            go_on.set()
            await eventually(lambda: polls)
            await engine.send("one", "numbers", 2)
            assert await result_of(engine, "one") == [1, 2]


async def test_bad_rows_are_set_aside_and_can_be_tried_again(app, store, caplog):
    db, stranger, long = app.db, app.database(keys=[OTHER_KEY]), "x" * 999
    app.commit(
        (db.start, "one", collect, 1),
        (db.start, "one", "collect", 1),
        (db.start, "one", collect, 2),
        (db.start, "one", approval),
        (db.send, "later", "numbers", 5),
        (db.start, "misfit", "collect", "many"),
        (db.start, "garbled", collect, 0),
        (stranger.start, "locked", collect, 0),
        (db.start, "renamed", collect, 0),
        (db.start, "later", collect, 1),
        (db.send, "one", "numbers", 7),
    )
    app.query("UPDATE durable_outbox SET payload = :p WHERE execution_id = 'garbled'", p=b"\xff")
    app.query(
        "UPDATE durable_outbox SET execution_id = :id WHERE execution_id = 'renamed'", id=long
    )
    async with durable.open_engine(store, [collect, approval], dependencies=[db]) as engine:
        assert await result_of(engine, "one") == [7]
        await eventually(lambda: caplog.text.count("It stays there") == 7)
        rows = app.query("SELECT execution_id, error FROM durable_outbox ORDER BY id")
        assert [(id, error.partition(":")[0]) for id, error in rows] == [
            ("one", "Conflict"),
            ("one", "Conflict"),
            ("later", "NotFound"),
            ("misfit", "SerializationError"),
            ("garbled", "SerializationError"),
            ("locked", "MissingKey"),
            (long, "LimitExceeded"),
        ]
        app.query("UPDATE durable_outbox SET failed_at = NULL WHERE execution_id = 'later'")
        assert await result_of(engine, "later") == [5]


async def test_a_key_that_is_repeated_with_another_value_is_set_aside(sqlite_app, location, caplog):
    app, db = sqlite_app, sqlite_app.db
    with Session(app.plain) as session, session.begin():
        db.start(session, "one", collect, 2)
        for number, key in [(10, "pay"), (999, "pay"), (10, "pay"), (1, None)]:
            db.send(session, "one", "numbers", number, key=key)
    async with durable.open_engine(location, [collect], dependencies=[db]) as engine:
        assert await result_of(engine, "one") == [10, 1]
        await eventually(lambda: "a send of execution 'one', failed with Conflict" in caplog.text)
    assert app.count("outbox") == 1


async def test_a_start_may_be_repeated_under_the_functions_new_name(sqlite_app, tmp_path, caplog):
    @durable.function(aliases=["collect"])
    async def gather(ctx: durable.Context, count: int) -> None: ...

    app, db = sqlite_app, sqlite_app.db
    app.commit((db.start, "one", collect, 0), (db.start, "one", gather, 0))
    async with durable.open_engine(tmp_path / "store", [gather], dependencies=[db]) as engine:
        await result_of(engine, "one")
        await eventually(lambda: app.count("outbox") == 0 or caplog.text)
    assert caplog.text == ""


async def test_a_row_that_meets_damage_changes_nothing_and_stops_no_other(
    sqlite_app, location, monkeypatch, caplog
):
    def half_done(txn, id, *_):
        txn.put(b"Ohalf", b"done")
        raise Damaged("a record is unreadable")

    app, db = sqlite_app, sqlite_app.db
    monkeypatch.setattr(outbox.held, "send", half_done)
    app.commit((db.start, "a", collect, 0), (db.send, "a", "t", 1), (db.start, "b", collect, 0))
    async with durable.open_engine(location, [collect], dependencies=[db]) as engine:
        assert await result_of(engine, "a") == await result_of(engine, "b") == []
        await eventually(lambda: "failed with Damaged" in caplog.text)
        assert await runtime_of(engine).batcher.read(lambda it: it.get(b"Ohalf")) is None
    assert "has to wait" not in caplog.text


async def test_the_rows_of_the_last_release_are_carried_out(sqlite_app, tmp_path):
    options = [7, None, "default", 0, {"shop": "north"}, False]
    for key, payload in enumerate(
        [
            ["start", "collect", 1, b'{"count":2}', b"", options, [["numbers", b"4", None]]],
            ["send", "numbers", b"5", "key", None],
        ]
    ):
        sqlite_app.query(
            "INSERT INTO durable_outbox (key, kind, execution_id, payload, created_at, failures) "
            "VALUES (:key, :kind, 'one', :payload, '2026-01-01 00:00:00.000000', 0)",
            key=str(key),
            kind=payload[0],
            payload=msgspec.msgpack.encode(payload),
        )
    async with durable.open_engine(tmp_path / "s", [collect], dependencies=[sqlite_app.db]) as it:
        assert await result_of(it, "one") == [4, 5]
        assert [(e.priority, e.tags) async for e in it.executions()] == [(7, {"shop": "north"})]


@durable.function
async def approval_within_a_day(ctx: durable.Context) -> bool:
    with ctx.move_on_after(86400):
        return await ctx.promise("approved", bool)
    return False


@pytest.mark.parametrize("driver", ["sqlite", "sqlite+aiosqlite"])
@pytest.mark.parametrize("how", ["advance on trio", "result on asyncio", "from a step"])
def test_virtual_time_waits_for_the_outbox(tmp_path, monkeypatch, driver, how):
    monkeypatch.setattr(outbox, "_POLL_SECONDS", 3600)
    app = App(f"{driver}:///{tmp_path}/app.db")
    options = {"dependencies": [app.db]}

    @app.step
    def approve(session: Session, id: str) -> None:
        app.db.resolve(session, id, "approved", True)

    @durable.function
    async def approves_itself(ctx: durable.Context) -> bool:
        await ctx.sleep(60)
        await ctx.run(approve, ctx.id)
        return await ctx.run(approval_within_a_day)

    async def main():
        async with open_test_engine([approval_within_a_day], **options) as engine:
            handle = await engine.start("one", approval_within_a_day)
            await advance(engine, 3600)
            app.commit((app.db.resolve, "one", "approved", True))
            if how == "advance on trio":
                await advance(engine, 86400)
            answer = await handle.result()
        if app.is_async and how == "result on asyncio":
            await app.engine.dispose()
        return answer

    with contextlib.closing(app):
        if how == "advance on trio":
            assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        else:
            assert run(approves_itself, **options) if how == "from a step" else asyncio.run(main())


def test_bad_arguments_are_refused_at_the_call(sqlite_app):
    db = sqlite_app.db
    with Session(sqlite_app.plain) as session:
        for error, call in [
            (durable.SerializationError, lambda: db.start(session, "one", collect, "many")),
            (durable.SerializationError, lambda: db.send(session, "one", "topic", object())),
            (TypeError, lambda: db.start(session, "one", collect)),
            (TypeError, lambda: db.start(session, 17, collect, 1)),
            (TypeError, lambda: db.start(session, "one", print)),
            (TypeError, lambda: db.resolve(session.connection(), "one", "name", 1)),
            (ValueError, lambda: db.resolve(session, "one", "", 1)),
            (ValueError, lambda: db.resolve(Session(), "one", "name", 1)),
            (durable.LimitExceeded, lambda: db.send(session, "one", "topic", 1, key="k" * 999)),
            (durable.LimitExceeded, lambda: db.send(session, "one", "topic", 1, hold=1e9)),
            (TypeError, lambda: db.resolve(session, "one", "name", 1, hold="long")),
            (ValueError, lambda: db.with_options(priority=11)),
            (ValueError, lambda: db.with_options(delay=-1)),
            (TypeError, lambda: db.with_options(tags={"count": 1})),
            (TypeError, lambda: db.with_options(with_message="topic")),
            (ValueError, lambda: db.with_options(with_message=("", 1)).start(session, "id", "fn")),
        ]:
            with pytest.raises(error):
                call()
        session.commit()
    assert sqlite_app.count("outbox") == 0


def test_an_engine_that_cannot_work_is_refused():
    with pytest.raises(TypeError, match="create_engine"):
        sql.Database("sqlite:///app.db")
    for url in "sqlite://", "sqlite+aiosqlite://":
        with pytest.raises(ValueError, match="use a SQLite file"):
            sql.Database(make_engine(url))


async def test_creating_the_tables_can_be_repeated_raced_and_awaited(app):
    sql.Database.metadata.drop_all(app.plain)
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(trio.to_thread.run_sync, app.database().create_tables)
    await app.db.create_tables()
    assert app.count("outbox") == app.count("receipts") == 0


def test_alembic_finds_the_tables_in_the_metadata(app):
    def differences():
        with app.plain.connect() as connection:
            return compare_metadata(MigrationContext.configure(connection), sql.Database.metadata)

    app.query("DROP TABLE ledger")
    assert differences() == []
    sql.Database.metadata.drop_all(app.plain)
    added = {change[1].name for change in differences() if change[0] == "add_table"}
    assert added == {"durable_outbox", "durable_receipts"}


async def test_a_database_in_trouble_stops_nothing_else_and_is_logged_once(app, store, caplog):
    sql.Database.metadata.drop_all(app.plain)
    async with durable.open_engine(store, [collect], dependencies=[app.db]) as engine:
        await eventually(lambda: "create_tables()" in caplog.text)
        assert await engine.run("direct", collect, 0) == []
        app.db.create_tables()
        app.commit((app.db.start, "one", collect, 0))
        assert await result_of(engine, "one") == []
        await eventually(lambda: "works again" in caplog.text)
    assert caplog.text.count("has to wait") == 1


def test_an_application_that_cancels_every_task_stops_neither_engine_nor_outbox(tmp_path):
    async def main():
        shop = make_engine(f"sqlite+aiosqlite:///{tmp_path}/app.db")
        db = sql.Database(shop)
        db.create_tables()
        async with aio.open_engine(tmp_path / "store", [collect], dependencies=[db]) as engine:
            await engine.start("one", collect, 1)
            await asyncio.sleep(0.06)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            async with AsyncSession(shop) as session, session.begin():
                db.send(session, "one", "numbers", 7)
            assert await engine.run("one", collect, 1) == [7]
        await shop.dispose()

    asyncio.run(main())


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.slow
async def test_leaving_does_not_wait_for_a_database_that_never_answers(driver, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        url = f"postgresql+{driver}://app@127.0.0.1:{silent.getsockname()[1]}/app"
        db = sql.Database(make_engine(url))
        async with durable.open_engine(tmp_path / "store", [collect], dependencies=[db]) as engine:
            accepted, _ = await trio.to_thread.run_sync(silent.accept)
            assert await engine.run("direct", collect, 0) == []
            began = time.monotonic()
        assert time.monotonic() - began < 20
        accepted.close()


@pytest.mark.parametrize("writer", ["with the engine", "with no engine"])
async def test_a_start_carries_the_context_of_its_request(sqlite_app, location, writer):
    app, tenant = sqlite_app, contextvars.ContextVar("tenant", default="nobody")

    @sql.transaction
    def whose(session: Session) -> str:
        return tenant.get()

    db = app.db if writer == "with the engine" else sql.Database(app.plain, propagate=[tenant])
    options = {"dependencies": [app.db], "propagate": [tenant]}
    async with durable.open_engine(location, [whose], **options) as engine:
        token = tenant.set("north")
        app.commit((db.start, "one", whose))
        tenant.reset(token)
        app.commit((db.start, "two", whose))
        assert [await result_of(engine, id) for id in ("one", "two")] == ["north", "nobody"]


async def test_a_start_joins_the_trace_of_its_request(sqlite_app, tmp_path):
    app, provider = sqlite_app, TracerProvider()
    otel.instrument(tracer_provider=provider)
    try:
        async with durable.open_engine(tmp_path / "s", [collect], dependencies=[app.db]) as engine:
            with provider.get_tracer("test").start_as_current_span("request") as span:
                app.commit((app.db.start, "one", collect, 0))
            await result_of(engine, "one")
            record = await runtime_of(engine).batcher.read(lambda it: it.execution("one"))
    finally:
        otel.uninstrument()
    assert int.from_bytes(record.origin.trace[:16]) == span.get_span_context().trace_id

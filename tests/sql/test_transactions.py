import asyncio
import contextlib
import functools
import sys
import threading

import pytest
import sqlalchemy as sa
import trio
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import trio_durable as durable
from tests.internals import lifecycle, runtime_of
from tests.world import crash
from trio_durable import sql
from trio_durable.sql import _database
from trio_durable.testing import crash_test, open_test_engine

from .support import KEY, eventually, note, result_of, sleep, workflow_of


async def run_once(store, db, step):
    flow = workflow_of(step)
    async with durable.open_engine(store, [flow], dependencies=[db]) as engine:
        return await engine.run("one", flow)


async def take_over(engine, id):
    """As when the owner's lease has lapsed. An owner with one slot can't claim it back."""
    await runtime_of(engine).batcher.write(
        lambda txn: lifecycle.release(txn, txn.execution(id), crashed=False), id
    )


async def test_changes_and_result_commit_together(app, store):
    @app.step
    def pay(session: Session, who: str, *, amount: int = 1) -> tuple[str, int]:
        note(session, who)
        return who, amount

    async with durable.open_engine(store, [pay], dependencies=[app.db]) as engine:
        assert await engine.run("one", pay, "ann", amount=3) == ("ann", 3)
    assert (app.ledger(), app.count("receipts")) == (["ann"], 1)


@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}], ids=["usual", "auto"])
async def test_a_refused_result_rolls_back_even_what_the_session_committed(app, store, options):
    @app.step
    def pay(session: Session) -> int:
        session.execute(sa.text("CREATE TABLE extra (n INTEGER)"))
        note(session, "paid")
        session.commit()
        return "three"

    with pytest.raises(durable.SerializationError, match="the result of pay"):
        await run_once(store, app.database(**options), pay)
    assert (app.ledger(), app.count("receipts")) == ([], 0)
    assert not sa.inspect(app.plain).has_table("extra")


async def test_the_sessions_commit_and_rollback_act_on_savepoints(app, store):
    @app.step
    def pay(session: Session) -> None:
        with session.begin():
            note(session, "a")
        note(session, "undone")
        session.rollback()
        note(session, "b")
        session.commit()
        with pytest.raises(sa.exc.DBAPIError), session.begin_nested():
            session.execute(sa.text("SELECT * FROM nowhere"))
        note(session, "c")
        assert app.ledger() == []

    await run_once(store, app.db, pay)
    assert (app.ledger(), app.count("receipts")) == (["a", "b", "c"], 1)


@pytest.mark.parametrize("mode", ["own BEGIN", True, False])
async def test_each_way_of_setting_up_sqlite3_works(sqlite_app, tmp_path, mode):
    app = sqlite_app
    if mode == "own BEGIN":
        db = app.database(connect_args={"isolation_level": None})
        sa.event.listen(db._engine, "begin", lambda it: it.exec_driver_sql("BEGIN"))
    elif sys.version_info >= (3, 12):
        db = app.database(connect_args={"autocommit": mode})
    else:
        db = app.database(connect_args={"isolation_level": None if mode else "DEFERRED"})

    @sql.transaction
    def pay(session: Session, result: int | str) -> int:
        note(session, str(result))
        session.commit()
        return result

    app.commit((db.start, "good", pay, 1))
    async with durable.open_engine(tmp_path / "store", [pay], dependencies=[db]) as engine:
        with pytest.raises(durable.SerializationError):
            await engine.run("bad", pay, "one")
        assert await result_of(engine, "good") == 1
        await eventually(lambda: app.count("outbox") == 0)
    assert (app.ledger(), app.count("receipts")) == (["1"], 1)


ENDINGS = [
    lambda session: session.connection().commit(),
    lambda session: session.connection().rollback(),
    lambda session: session.execute(sa.text(" commit")),
    lambda session: session.execute(sa.text("ROLLBACK")),
]


async def test_going_around_the_session_commits_nothing_even_if_the_error_is_caught(app, store):
    @app.step
    def pay(session: Session, ending: int) -> None:
        note(session, "paid")
        with pytest.raises(RuntimeError):
            ENDINGS[ending](session)

    @app.step
    def next_on_that_connection(session: Session) -> None:
        note(session, "next")

    steps = [pay, next_on_that_connection]
    db = app.database(pool_size=1, max_overflow=0, pool_reset_on_return=None)
    left_open = []

    @sa.event.listens_for(db._engine, "checkin")
    def _(connection, record):
        driver = record.driver_connection
        if "psycopg" in app.url:
            left_open.append(driver.info.transaction_status.name != "IDLE")
        else:
            left_open.append(getattr(driver, "in_transaction", False))

    async with durable.open_engine(store, steps, dependencies=[db]) as engine:
        for ending in range(len(ENDINGS)):
            with pytest.raises(RuntimeError, match="can't end its connection's transaction"):
                await engine.run(f"pay {ending}", pay, ending)
            await engine.run(f"next {ending}", next_on_that_connection)
    assert (app.ledger(), app.count("receipts")) == (["next"] * 4, 4)
    assert not any(left_open)


async def test_a_retry_and_a_retry_in_place_leave_one_effect_and_a_fork_another(app, store):
    attempts = []

    @app.step(retry=durable.Retry(on=KeyError, attempts=2, initial=0.001))
    def pay(session: Session) -> int:
        attempts.append(None)
        note(session, f"attempt {len(attempts)}")
        if len(attempts) < 4:
            raise KeyError("not yet")
        return len(attempts)

    flow = workflow_of(pay)
    async with durable.open_engine(store, [flow], dependencies=[app.db]) as engine:
        with pytest.raises(KeyError):
            await engine.run("one", flow)
        handle = await engine.retry("one")
        assert (await handle.result(), app.ledger()) == (4, ["attempt 4"])
        fork = await engine.fork("one", "two", before=(await handle.history())[0].id)
        assert (await fork.result(), app.ledger()) == (5, ["attempt 4", "attempt 5"])


async def test_a_step_that_times_out_is_rolled_back(app, store):
    @app.step(timeout=0.05)
    def pay(session: Session) -> None:
        note(session, "paid")
        sleep(app, 0.3)

    with pytest.raises(trio.TooSlowError):
        await run_once(store, app.db, pay)
    assert (app.ledger(), app.count("receipts")) == ([], 0)


async def test_a_cancel_during_the_commit_comes_too_late(app, store):
    committing, cancelled = threading.Event(), threading.Event()

    def slow_commit(connection):
        committing.set()
        while not cancelled.is_set():
            sleep(app, 0.005)
        sleep(app, 0.1)

    @app.step
    def pay(session: Session) -> int:
        note(session, "paid")
        sa.event.listen(session.connection(), "commit", slow_commit)
        return 7

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await ctx.run(pay)

    async with durable.open_engine(store, [flow], dependencies=[app.db]) as engine:
        handle = await engine.start("one", flow)
        await eventually(committing.is_set)
        await engine.cancel("one")
        cancelled.set()
        with contextlib.suppress(durable.ExecutionCancelled):
            await handle.result()
        assert (app.ledger(), (await handle.history())[0].result) == (["paid"], 7)


async def test_a_cancel_just_after_the_commit_comes_too_late(app, tmp_path):
    returning, cancelled = threading.Event(), threading.Event()

    @app.step
    def pay(session: Session) -> int:
        note(session, "paid")
        session.connection().info["paid"] = True
        return 7

    @sa.event.listens_for(app.db._engine, "reset")
    def slow_return_to_the_pool(connection, record, state):
        if record.info.pop("paid", False):
            returning.set()
            while not cancelled.is_set():
                sleep(app, 0.005)
            sleep(app, 0.1)

    flow = workflow_of(pay)
    async with durable.open_engine(tmp_path / "store", [flow], dependencies=[app.db]) as engine:
        handle = await engine.start("one", flow)
        await eventually(returning.is_set)
        await engine.cancel("one")
        cancelled.set()
        with contextlib.suppress(durable.ExecutionCancelled):
            await handle.result()
        assert (app.ledger(), (await handle.history())[0].result) == (["paid"], 7)


@pytest.mark.slow
async def test_many_at_once_wait_for_a_busy_database_and_a_small_pool(app, store, monkeypatch):
    # As if other processes and the application competed, which no engine's limit holds back.
    monkeypatch.setattr(_database, "_steps_at_once", lambda engine: 20)

    @app.step
    def pay(session: Session, number: int) -> None:
        note(session, f"{number:02}")

    impatient = {"timeout": 0.001} if app.url.startswith("sqlite") else {}
    if impatient:
        app.query("PRAGMA journal_mode=WAL")
    db = app.database(pool_size=3, max_overflow=0, pool_timeout=0.01, connect_args=impatient)
    async with durable.open_engine(store, [pay], dependencies=[db]) as engine:
        for handle in [await engine.start(str(n), pay, n) for n in range(20)]:
            await handle.result()
    assert app.ledger() == [f"{n:02}" for n in range(20)]


async def test_a_crowd_of_steps_leaves_the_application_a_connection(app, tmp_path):
    entered, go_on = [], threading.Event()
    at_once = 1 if app.url.startswith("sqlite") else 2

    @app.step
    def pay(session: Session) -> None:
        entered.append(None)
        while not go_on.is_set():
            sleep(app, 0.005)

    @durable.function
    async def crowd(ctx: durable.Context) -> None:
        await ctx.gather(*(ctx.run(pay) for _ in range(6)))

    db = app.database(pool_size=2, max_overflow=1)
    async with durable.open_engine(tmp_path / "store", [pay, crowd], dependencies=[db]) as engine:
        try:
            handle = await engine.start("crowd", crowd)
            await eventually(lambda: len(entered) >= at_once)
            with pytest.raises(trio.TooSlowError):
                await engine.run("in the queue", pay).timeout(0.1)
            await eventually(lambda: db._engine.pool.checkedout() == at_once)
            assert len(entered) == at_once
        finally:
            go_on.set()
        await handle.result()
    assert len(entered) == 6


async def test_of_two_workers_in_one_call_only_the_first_runs_its_code(app, store):
    entered, racing = [], threading.Event()

    @app.step
    def pay(session: Session) -> int:
        entered.append(None)
        note(session, "paid")
        while not racing.is_set():
            sleep(app, 0.005)
        return len(entered)

    flow, second = workflow_of(pay), app.database()

    @sa.event.listens_for(second._engine, "before_cursor_execute")
    def _(connection, cursor, statement, *rest):
        if statement.startswith(("INSERT INTO durable_receipts", "BEGIN IMMEDIATE")):
            racing.set()

    async with durable.open_engine(store, [flow], dependencies=[app.db], concurrency=1) as first:
        await first.start("one", flow)
        await eventually(lambda: entered)
        async with durable.open_engine(store, [flow], dependencies=[second]) as engine:
            await take_over(engine, "one")
            assert await result_of(engine, "one") == 1
    assert (app.ledger(), len(entered)) == (["paid"], 1)


async def test_a_lock_timeout_does_not_fail_the_second_of_two_workers(postgres_app, tmp_path):
    app, store = postgres_app, tmp_path / "store"
    entered, timed_out = threading.Event(), threading.Event()

    @app.step
    def pay(session: Session) -> int:
        note(session, "paid")
        entered.set()
        while not timed_out.is_set():
            sleep(app, 0.005)
        return 7

    flow, second = workflow_of(pay), app.database()
    impatient = "SET LOCAL lock_timeout = 20"
    sa.event.listen(second._engine, "begin", lambda it: it.exec_driver_sql(impatient))
    sa.event.listen(second._engine, "handle_error", lambda _: timed_out.set())
    async with durable.open_engine(store, [flow], dependencies=[app.db], concurrency=1) as first:
        await first.start("one", flow)
        await eventually(entered.is_set)
        async with durable.open_engine(store, [flow], dependencies=[second]) as engine:
            await take_over(engine, "one")
            assert await result_of(engine, "one") == 7
    assert app.ledger() == ["paid"]


@pytest.mark.parametrize("change", ["key", "return type"])
async def test_a_receipt_that_cannot_be_read_blocks_until_it_can(app, tmp_path, change):
    store, crashed = tmp_path / "store", threading.Event()

    @app.step
    def pay(session: Session) -> int:
        note(session, "paid")
        sa.event.listen(session.connection(), "commit", crash_meanwhile)
        return 7

    def crash_meanwhile(connection):
        token.run_sync_soon(crash, engine)
        while not crashed.is_set():
            sleep(app, 0.005)

    @app.step(name="pay")
    def changed(session: Session) -> str:
        raise AssertionError

    token, flow = trio.lowlevel.current_trio_token(), workflow_of(pay)
    old = app.database(keys=[KEY])
    async with durable.open_engine(store, [flow], dependencies=[old]) as engine:
        try:
            await engine.start("one", flow)
            await trio.sleep_forever()
        finally:
            crashed.set()
    await eventually(app.ledger)
    fn, db = (flow, app.db) if change == "key" else (workflow_of(changed), old)
    async with durable.open_engine(store, [fn], dependencies=[db]) as engine:
        with pytest.raises(durable.Blocked, match="has committed, but its result"):
            await result_of(engine, "one")
    async with durable.open_engine(store, [flow], dependencies=[old]) as engine:
        assert (await result_of(engine, "one"), app.ledger()) == (7, ["paid"])


@pytest.mark.parametrize("as_execution", [False, True])
@pytest.mark.parametrize("durability", ["strict", "deferred"])
async def test_a_renamed_step_finds_its_receipt(sqlite_app, tmp_path, as_execution, durability):
    app, committing, crashed = sqlite_app, threading.Event(), threading.Event()

    @app.step(durability=durability)
    def pay(session: Session) -> None:
        note(session, "paid")
        sa.event.listen(session.connection(), "commit", crash_meanwhile)

    def crash_meanwhile(connection):
        committing.set()
        crashed.wait(60)

    @app.step(durability=durability, aliases=["pay"])
    def charge(session: Session) -> None:
        note(session, "charged")

    old, new = (step if as_execution else workflow_of(step) for step in (pay, charge))
    async with durable.open_engine(tmp_path / "store") as client:
        await client.start("one", old)
    try:
        async with durable.open_engine(tmp_path / "store", [old], dependencies=[app.db]) as engine:
            await eventually(committing.is_set)
            crash(engine)
    finally:
        crashed.set()
    await eventually(app.ledger)
    async with durable.open_engine(tmp_path / "store", [new], dependencies=[app.db]) as engine:
        await result_of(engine, "one")
    assert app.ledger() == ["paid"]


async def test_a_worker_that_comes_after_the_receipt_has_gone_runs_no_code(app, store):
    @app.step
    def pay(session: Session) -> None:
        note(session, "paid")

    flow, late = workflow_of(pay), app.database()
    stalled, go_on, came = threading.Event(), threading.Event(), threading.Event()

    @sa.event.listens_for(late._engine, "before_cursor_execute")
    def _(connection, cursor, statement, *rest):
        if statement.startswith(("INSERT INTO durable_receipts", "BEGIN IMMEDIATE")):
            stalled.set()
            while not go_on.is_set():
                sleep(app, 0.005)
            sa.event.listen(connection, "commit", lambda _: came.set())
            sa.event.listen(connection, "rollback", lambda _: came.set())

    async with durable.open_engine(store, [flow], dependencies=[late], concurrency=1) as first:
        await first.start("one", flow)
        await eventually(stalled.is_set)
        async with durable.open_engine(store, [flow], dependencies=[app.db]) as engine:
            await take_over(engine, "one")
            await result_of(engine, "one")
            app.query("DELETE FROM durable_receipts")
            go_on.set()
            await eventually(came.is_set)
    assert (app.ledger(), app.count("receipts")) == (["paid"], 0)


@pytest.mark.parametrize("arrives", [True, False])
async def test_a_commit_that_gets_no_answer_is_looked_up(postgres_app, tmp_path, arrives):
    app, calls = postgres_app, []
    dialect = app.engine.dialect
    commit = dialect.do_commit

    @app.step
    def pay(session: Session) -> int:
        calls.append(session.scalar(sa.text("SELECT pg_backend_pid()")))
        note(session, "paid")
        dialect.do_commit = lose_connection
        return 7

    def lose_connection(connection):
        dialect.do_commit = commit
        if arrives:
            commit(connection)
            connection.cursor().execute("SELECT 1")
        app.query("SELECT pg_terminate_backend(:pid, 10000)", pid=calls[0])
        connection.cursor().execute("SELECT 1")

    if arrives:
        assert await run_once(tmp_path / "store", app.db, pay) == 7
    else:
        with pytest.raises(sa.exc.DBAPIError):
            await run_once(tmp_path / "store", app.db, pay)
    assert (app.ledger(), len(calls)) == (["paid"] * arrives, 1)


@pytest.mark.slow
async def test_it_survives_every_crash_of_the_test_tool(sqlite_app):
    app = sqlite_app

    @sql.transaction
    def pay(session: Session, entry: str) -> str:
        note(session, entry)
        return entry

    @durable.function
    async def flow(ctx: durable.Context) -> str:
        return await ctx.run(pay, "a") + await ctx.run(pay, "b")

    def check(result):
        ledger = app.ledger()
        app.query("DELETE FROM ledger")
        return (result, ledger) == ("ab", ["a", "b"])

    await crash_test(flow, check=check, dependencies=[app.db])


async def test_without_a_database_of_its_kind_it_is_blocked(sqlite_app, tmp_path):
    @sql.transaction
    async def pay(session: AsyncSession) -> None: ...

    with pytest.raises(durable.Blocked, match=r"sql.Database\(create_async_engine"):
        await run_once(tmp_path / "store", sqlite_app.db, pay)


async def test_a_missing_table_is_explained(app, store):
    @app.step
    def pay(session: Session) -> None: ...

    app.query("DROP TABLE durable_receipts")
    with pytest.raises(sa.exc.DBAPIError) as caught:
        await run_once(store, app.db, pay)
    assert "create_tables()" in caught.value.__notes__[0]


async def test_a_wrapper_sees_keywords_as_passed_and_a_subclass_of_session(sqlite_app):
    seen = []

    class Mine(Session):
        pass

    def watched(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            seen.append((type(args[0]), args[1:], kwargs))
            return fn(*args, **kwargs)

        return wrapper

    @sql.transaction
    @watched
    def pay(session: Mine, who: str, dry_run: bool = False) -> None: ...

    async with open_test_engine([pay], dependencies=[sqlite_app.db]) as engine:
        await engine.run("one", pay, "ann", dry_run=True)
        await engine.run("two", pay, "ann", True)
    assert seen == [(Mine, ("ann",), {"dry_run": True}), (Mine, ("ann", True), {})]


def test_called_directly_it_is_the_plain_function(sqlite_app):
    @sql.transaction
    def pay(session: Session, who: str) -> str:
        note(session, who)
        return who

    @sql.transaction
    async def echo(session: AsyncSession, who: str) -> str:
        return who

    with Session(sqlite_app.plain) as session, session.begin():
        assert pay(session, "ann") + pay(session=session, who="bob") == "annbob"
    assert (sqlite_app.ledger(), sqlite_app.count("receipts")) == (["ann", "bob"], 0)
    assert asyncio.run(echo(None, "ann")) == "ann"


async def test_a_replacement_gets_a_session_if_there_is_a_database(app, autojump_clock):
    @app.step
    def pay(session: Session) -> str:
        raise AssertionError

    def fake(session):
        return type(session).__name__

    flow = workflow_of(pay)
    for dependencies, name in [([], "NoneType"), ([app.db], "Async" * app.is_async + "Session")]:
        async with open_test_engine([flow], replace={pay: fake}, dependencies=dependencies) as it:
            assert await it.run("one", flow) == name


def test_what_cannot_be_a_transaction_is_refused():
    def no_session(who: str) -> None: ...
    def no_parameters() -> None: ...
    def not_async(session: AsyncSession) -> None: ...
    async def not_sync(session: Session) -> None: ...

    for fn in no_session, no_parameters, not_async, not_sync:
        with pytest.raises(TypeError, match="must be its session"):
            sql.transaction(fn)
    with pytest.raises(TypeError, match="in place of @function"):
        sql.transaction(durable.function(no_session))
    with pytest.raises(ValueError, match="only on asyncio"):
        sql.transaction(loop="trio")

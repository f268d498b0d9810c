"""The application's connections are taken as it set them up, and given back the same."""

import sqlite3
import sys
import threading
import time

import pytest
import sqlalchemy as sa
import trio
from sqlalchemy.orm import Session

import trio_durable as durable
from trio_durable import sql
from trio_durable._steps.loops import run_on_asyncio

from .support import KEY, OTHER_KEY, collect, eventually, in_session, note, result_of, sleep


async def on_connection(db, work):
    """Call a function with one of the application's connections, and commit nothing."""

    async def on_asyncio():
        async with db._async_engine.connect() as connection:
            return await connection.run_sync(work)

    if db._async_engine is not None:
        return await run_on_asyncio(on_asyncio)
    with db._engine.connect() as connection:
        return work(connection)


async def use_everything(app, db, store, body=lambda session: None):
    """Make the tables, run a step that fails and one that commits, use the outbox, and rekey."""

    @app.step
    def pay(session: Session, entry: str) -> None:
        body(session)
        note(session, entry)
        session.commit()
        if entry == "undone":
            raise KeyError

    db.create_tables()
    async with durable.open_engine(store, [pay], dependencies=[db], keys=[KEY]) as engine:
        with pytest.raises(KeyError):
            await engine.run("bad", pay, "undone")
        await in_session(db, lambda session: db.start(session, "good", pay, "paid") or True)
        await result_of(engine, "good")
        waiting = sa.select(sa.func.count()).select_from(db.metadata.tables["durable_outbox"])
        with trio.fail_after(60):
            while await on_connection(db, lambda it: it.scalar(waiting)):
                await trio.sleep(0.01)
    assert sql.Database(db._async_engine or db._engine, keys=[OTHER_KEY, KEY]).rekey() == 1


@pytest.mark.parametrize("by", ["driver", "engine", "copy of the engine"])
async def test_a_connection_that_was_set_to_autocommit_stays_so(postgres_app, tmp_path, by):
    app, one = postgres_app, {"pool_size": 1, "max_overflow": 0}
    if by == "driver" and "asyncpg" in app.url:
        db = app.database(**one)
        sa.event.listen(db._engine, "connect", lambda it, _: setattr(it, "autocommit", True))
    elif by == "driver":
        db = app.database(connect_args={"autocommit": True}, **one)
    elif by == "engine":
        db = app.database(isolation_level="AUTOCOMMIT", skip_autocommit_rollback=True, **one)
    else:
        db = app.database(**one)
        engine = db._async_engine or db._engine
        db = sql.Database(engine.execution_options(isolation_level="AUTOCOMMIT"))
    sql.Database.metadata.drop_all(app.plain)
    await use_everything(app, db, tmp_path / "store")
    await on_connection(db, lambda it: note(it, "the application's own"))
    assert app.ledger() == ["paid", "the application's own"]


# SQLAlchemy 2.0 says this of the application's own session.
@pytest.mark.filterwarnings("ignore:The engine provided as bind produced a connection")
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("event", ["engine_connect", "begin"])
async def test_listeners_set_up_every_transaction(postgres_app, tmp_path, event, level):
    app, seen = postgres_app, []
    db = app.database(isolation_level=level)
    app.query("CREATE SCHEMA tenant")
    settings = sa.text("SELECT current_schema(), current_setting('transaction_isolation')")

    @sa.event.listens_for(db._engine, event)
    def _(connection):
        connection.execute(sa.text("SELECT set_config('search_path', 'tenant,public', true)"))

    try:
        sql.Database.metadata.drop_all(app.plain)
        await use_everything(
            app, db, tmp_path / "store", lambda it: seen.append(it.execute(settings).one())
        )
        assert len(sa.inspect(app.plain).get_table_names("tenant")) == 2
    finally:
        app.query("DROP SCHEMA tenant CASCADE")
    assert (app.ledger(), seen) == (["paid"], [("tenant", level.lower())] * 2)


async def test_the_tables_follow_a_schema_translate_map(postgres_app, tmp_path):
    app = postgres_app
    app.query('CREATE SCHEMA "Our Shop"')
    sql.Database.metadata.drop_all(app.plain)
    try:
        db = app.database(execution_options={"schema_translate_map": {None: "Our Shop"}})
        await use_everything(app, db, tmp_path / "store")
    finally:
        app.query('DROP SCHEMA "Our Shop" CASCADE')
    assert app.ledger() == ["paid"]


@pytest.mark.parametrize(
    "setting", ["search_path TO tenant", "ROLE tenant", "SESSION AUTHORIZATION tenant"]
)
async def test_a_step_may_choose_its_tenant_and_commits_as_that(postgres_app, tmp_path, setting):
    app = postgres_app
    who = "SELECT concat_ws(' ', session_user, current_user, current_setting('search_path'))"
    for statement in [
        "CREATE ROLE tenant",
        "CREATE SCHEMA tenant AUTHORIZATION tenant",
        "CREATE TABLE tenant.orders (n int)",
        "GRANT ALL ON tenant.orders, ledger TO tenant",
        "CREATE FUNCTION tenant.audit() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN INSERT INTO public.ledger {who}; RETURN NULL; END $$",
        "CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON tenant.orders INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION tenant.audit()",
    ]:
        app.query(statement)

    @app.step
    def pay(session: Session) -> str:
        session.execute(sa.text(f"SET LOCAL {setting}"))
        session.execute(sa.text("INSERT INTO tenant.orders VALUES (1)"))
        return session.scalar(sa.text(who))

    db = app.database(pool_size=1, max_overflow=0)
    try:
        async with durable.open_engine(tmp_path / "store", [pay], dependencies=[db]) as engine:
            assert [await engine.run("one", pay)] == app.ledger()
        assert "tenant" in app.ledger()[0]
        assert "tenant" not in await on_connection(db, lambda it: it.scalar(sa.text(who)))
    finally:
        app.query("DROP OWNED BY tenant CASCADE")
        app.query("DROP ROLE tenant")


async def test_at_serializable_nothing_of_ours_reads_what_another_writes(postgres_app, tmp_path):
    app = postgres_app

    @app.step
    def pay(session: Session, number: int) -> None:
        note(session, str(number))
        sleep(app, 0.01)

    app.query("ANALYZE")  # The planner now reads the small tables whole.
    dbs = [app.database(isolation_level="SERIALIZABLE") for _ in range(2)]
    writer = app.database(isolation_level="SERIALIZABLE", keys=[KEY])
    options = {"keys": [KEY], "concurrency": 10}
    # While this is open, the server keeps the predicate locks of all that overlap it.
    with app.plain.connect().execution_options(isolation_level="SERIALIZABLE") as onlooker:
        onlooker.execute(sa.text("SELECT 1"))
        async with (
            durable.open_engine(tmp_path / "store", [pay], dependencies=dbs[:1], **options),
            durable.open_engine(tmp_path / "store", [pay], dependencies=dbs[1:], **options) as it,
        ):
            await in_session(writer, lambda s: [writer.start(s, str(n), pay, n) for n in range(30)])
            for number in range(30):
                await result_of(it, str(number))
        assert app.query("SELECT * FROM pg_locks WHERE mode = 'SIReadLock'") == []
    assert len(app.ledger()) == 30


@pytest.mark.parametrize("listener", [False, True])
async def test_tables_can_be_made_by_many_at_once_at_serializable(postgres_app, listener):
    app = postgres_app
    sql.Database.metadata.drop_all(app.plain)
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            db = app.database(isolation_level="SERIALIZABLE")
            if listener:
                sa.event.listen(db._engine, "begin", lambda it: it.exec_driver_sql("SELECT 1"))
            nursery.start_soon(trio.to_thread.run_sync, db.create_tables)
    assert app.count("outbox") == app.count("receipts") == 0


@pytest.mark.parametrize("recipe", ["begin listener", "autocommit=False"])
def test_on_sqlite_each_write_waits_for_the_lock(sqlite_app, tmp_path, recipe):
    app = sqlite_app

    def database(**options):
        if recipe == "autocommit=False" and sys.version_info >= (3, 12):
            return app.database(connect_args={"autocommit": False}, **options)
        db = app.database(connect_args={"isolation_level": None}, **options)
        sa.event.listen(db._engine, "begin", lambda it: it.exec_driver_sql("BEGIN"))
        return db

    def start(db=database()):  # noqa: B008
        with Session(db._engine) as session, session.begin():
            db.start(session, "one", collect, 0)

    sql.Database.metadata.drop_all(app.plain)
    for call in database().create_tables, start, database(keys=[KEY]).rekey:
        other = sqlite3.connect(tmp_path / "app.db", check_same_thread=False)
        other.execute("BEGIN IMMEDIATE")
        (timer := threading.Timer(0.1, other.close)).start()
        result = call()
        timer.join()
    assert result == 1


async def test_without_a_pool_the_outbox_keeps_one_connection(app, tmp_path):
    db, opened, closed, looks = app.database(poolclass=sa.NullPool), [], [], []
    sa.event.listen(db._engine, "connect", lambda *_: opened.append(None))
    sa.event.listen(db._engine, "close", lambda *_: closed.append(None))
    sa.event.listen(db._engine, "engine_connect", looks.append)
    async with durable.open_engine(tmp_path / "store", [collect], dependencies=[db]) as engine:
        app.commit((app.db.start, "one", collect, 0))
        await result_of(engine, "one")
        await eventually(lambda: len(looks) > 12)
        assert len(opened) == 1
        if app.url.startswith("postgres"):
            others = "pg_stat_activity WHERE datname = 'postgres' AND pid <> pg_backend_pid()"
            app.query(f"SELECT pg_terminate_backend(pid) FROM {others}")
            app.plain.dispose()
            app.commit((app.db.start, "two", collect, 0))
            await result_of(engine, "two")
    assert len(closed) >= len(opened)


@pytest.mark.slow
async def test_a_step_on_a_silent_server_is_soon_given_up(postgres_app, postgres_proxy, tmp_path):
    app, asking = postgres_app, threading.Event()
    plain = {"ssl": "disable"} if "asyncpg" in app.url else {"sslmode": "disable"}
    app.url = sa.make_url(app.url).set(port=postgres_proxy.port, query=plain)

    @app.step
    def pay(session: Session) -> None:
        postgres_proxy.hang()
        asking.set()
        note(session, "paid")

    options = {"dependencies": [app.database()], "grace": 0}
    async with durable.open_engine(tmp_path / "store", [pay], **options) as engine:
        await engine.start("one", pay)
        await eventually(asking.is_set)
        began = time.monotonic()
    took = time.monotonic() - began
    postgres_proxy.disconnect()
    app.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state ~ '^idle in'")
    assert took < 9  # Left to itself, psycopg waits ten seconds for the server to cancel.

"""The store as a database's owner meets it: tables, poolers, replication, snapshots and TLS."""

import re
import select
import socket
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from datetime import timedelta

import pytest
import trio

import trio_durable as durable
from tests.internals import runtime_of
from tests.postgres import PASSWORD, USER
from tests.programs import ROOT
from trio_durable._records import keys
from trio_durable._records.execution import Status
from trio_durable._stores.interface import ORPHANS

from .test_conformance import ROUTE, WAIT, Ear, add, increment, open_at, put, queues, sample
from .test_encryption import KEY
from .test_postgres_locks import idle_round
from .test_postgres_opening import schema_of


class Declined(Exception):
    pass


@durable.function(retry=durable.Retry(on=Declined, attempts=2, initial=0.01))
async def charge(amount: int) -> int:
    if amount > 100:
        raise Declined
    return amount


@durable.function
async def ship(ctx: durable.Context) -> None:
    await ctx.promise("delivered", None)


@durable.function
async def order(ctx: durable.Context, amount: int) -> None:
    await ctx.run(charge, amount)
    await ctx.rpc(ship)


async def place_orders(url, **options):
    async with durable.open_engine(url, [order, ship], linger=0, **options) as engine:
        with pytest.raises(Declined):
            await engine.run("order-1", order, 999).tags(customer="Zoë")
        await engine.start("order-2", order, 5).tags(customer="acme")
        while len([each async for each in engine.executions(status="suspended")]) < 2:
            await trio.sleep(0.01)
        await engine.start("order-3", "order", 5).target("elsewhere")


@pytest.fixture
def sql(postgres_cluster, postgres_url):
    """Run a query of the manual, which names the default schema."""
    schema = schema_of(postgres_url)
    return lambda query: postgres_cluster.sql(query.replace("trio_durable.", f"{schema}."))


async def test_the_columns_and_the_calls(postgres_url, sql):
    await place_orders(postgres_url)
    rejected, waiting, child, queued = sql(
        "SELECT id, function, status, target, parent_id, error, tags, finished_at - created_at "
        "FROM trio_durable.executions ORDER BY created_at"
    )
    assert rejected[:5] == ("order-1", "order", "rejected", "default", None)
    assert rejected[5].endswith("Declined") and rejected[6] == {"customer": "Zoë"}
    assert timedelta(0) < rejected[7] < timedelta(seconds=WAIT)
    assert waiting[2:] == ("suspended", "default", None, None, {"customer": "acme"}, None)
    assert (child[1], child[4], child[6]) == ("ship", "order-2", {"customer": "acme"})
    assert queued[2:4] == ("queued", "elsewhere")
    assert sql(
        "SELECT execution_id, kind, function, status, attempts, finished_at >= created_at "
        "FROM trio_durable.calls ORDER BY created_at"
    ) == [
        ("order-1", "step", "charge", "rejected", 2, True),
        ("order-2", "step", "charge", "resolved", 1, True),
        ("order-2", "rpc", "ship", "pending", 1, None),
        (child[0], "promise", "delivered", "pending", 1, None),
    ]


async def test_the_calls_follow_a_retry_and_a_purge(postgres_url, sql):
    await place_orders(postgres_url)
    query = "SELECT status FROM trio_durable.calls WHERE execution_id = 'order-1'"
    async with durable.open_engine(postgres_url) as client:
        await client.retry("order-1")
        assert sql(query) == [("pending",)]
        assert sql(
            "SELECT error, finished_at FROM trio_durable.executions WHERE id = 'order-1'"
        ) == [(None, None)]
        await client.terminate("order-1")
        await client.purge(older_than=0)
    assert sql(query) == []


async def test_an_encrypted_store_shows_no_users_data(postgres_url, sql):
    await place_orders(postgres_url, keys=[KEY])
    assert sql("SELECT DISTINCT tags, error FROM trio_durable.executions") == [(None, None)]
    names = sql("SELECT DISTINCT kind, function FROM trio_durable.calls ORDER BY 1")
    assert names == [("promise", None), ("rpc", "ship"), ("step", "charge")]


async def test_every_query_in_the_manual_finds_something(postgres_url, sql):
    await place_orders(postgres_url)
    queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/postgres.md").read_text(), re.DOTALL)
    assert queries
    for query in queries:
        assert sql(query), query


@pytest.fixture
def database(postgres_cluster, postgres_url):
    """Make a database with some options and settings, and give a store's URL in it."""
    import psycopg

    name = schema_of(postgres_url)
    url = f"{postgres_cluster.url.rpartition('/')[0]}/{name}"

    def database(options="", *commands):
        postgres_cluster.sql(f"CREATE DATABASE {name} {options}")
        with psycopg.connect(url, autocommit=True) as connection:
            for command in commands:
                connection.execute(command.format(name))
        return url

    return database


async def test_it_lives_beside_a_publication_of_all_tables(database):
    url = database("", "CREATE PUBLICATION changes FOR ALL TABLES")
    await place_orders(url)
    async with durable.open_engine(url) as client:
        assert await client.purge(older_than=0) == 1


def test_every_table_has_a_primary_key(direct, postgres_url, sql):
    assert not sql(
        "SELECT relname FROM pg_class "
        f"WHERE relnamespace = '{schema_of(postgres_url)}'::regnamespace "
        "AND relkind = 'r' AND oid NOT IN (SELECT indrelid FROM pg_index WHERE indisprimary)"
    )


def test_any_id_fits_a_database_that_is_not_in_utf_8(database):
    execution = sample("☃ é", tags={"☃": "é"})
    with closing(open_at(database("ENCODING 'LATIN1' TEMPLATE template0"))) as store:
        add(store, execution)
        assert store.read(lambda reader: reader.executions(limit=9, prefix="☃")) == [execution]


def test_a_commit_is_over_before_it_notifies(database, postgres_url):
    """Or it would keep the server's one lock for notifying while it waits for the disk."""
    role = schema_of(postgres_url)
    url = database(
        "",
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'",
        f"GRANT CREATE ON DATABASE {role} TO {role}",
        "REVOKE EXECUTE ON FUNCTION pg_notify FROM PUBLIC",
    )
    with closing(open_at(url.replace(USER, role, 1))) as store:
        for expected in 1, 2:
            assert store.write(lambda txn: txn.topics.add(42) or increment(txn)) == expected


def test_the_databases_own_timeouts_are_lifted(database, postgres_cluster):
    settings = ["statement_timeout"]
    if int(postgres_cluster.sql("SHOW server_version_num")[0][0]) >= 170000:
        settings.append("transaction_timeout")
    url = database("", *[f"ALTER DATABASE {{}} SET {each} = '500ms'" for each in settings])
    attempts = []

    def change(txn):
        attempts.append(txn.run(("SELECT pg_sleep(0.7)::text",)))
        return increment(txn)

    with closing(open_at(url)) as store:
        assert (store.write(change), len(attempts)) == (1, 1)


async def test_it_works_through_a_pooler_and_leaves_nothing_in_its_sessions(
    postgres_cluster, postgres_url, opened
):
    import psycopg

    left = (
        "SELECT (SELECT count(*) FROM pg_prepared_statements), current_setting('search_path'), "
        "current_setting('enable_seqscan'), ARRAY(SELECT pg_listening_channels())"
    )
    with postgres_cluster.pgbouncer("transaction") as route:
        await place_orders(route(postgres_url))
        with closing(open_at(route(postgres_url))) as store:
            ear, other = Ear(store), opened(postgres_url)
            other.write(lambda txn: txn.topics.add(42))
            other.unregister(other.register())
            assert ear.until(42, ORPHANS) == {42, ORPHANS}
        with psycopg.connect(route(postgres_cluster.url), autocommit=True) as application:
            for _ in range(8):
                found = application.execute(left, prepare=False).fetchall()
                assert found == postgres_cluster.sql(left)


def test_an_open_snapshot_does_not_make_a_sweep_walk_dead_rows(
    direct, postgres_cluster, postgres_url, monkeypatch
):
    import psycopg

    monkeypatch.setattr("trio_durable._stores.postgres.transaction._SEARCH_SECONDS", 1e9)
    worker, schema, ear = direct.register(), schema_of(postgres_url), Ear(direct)
    entries = (
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int8 FROM pg_class "
        f"WHERE relnamespace = '{schema}'::regnamespace AND relkind = 'i'",
    )

    def entries_read(txn):
        [[(before,)]] = txn.run(entries)
        idle_round(txn)
        txn.run(txn.premises.check(txn._session))
        return txn.run(entries)[0][0][0] - before

    def move(status, owner):
        def change(txn):
            for execution in filter(None, map(txn.execution, ids)):
                execution.status, execution.owner = status, owner
                txn.save(execution)
            for key in listed:
                txn.delete(key)

        direct.write(change, ids)

    ids = [str(n) for n in range(1000)]
    listed = {list + id.encode(): b"" for list in (keys.ALARM, keys.NOTICE) for id in ids}
    with psycopg.connect(postgres_cluster.url) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        add(direct, *[sample(id, int(id)) for id in ids])
        put(direct, listed)
        move(Status.RUNNING, worker)
        move(Status.RESOLVED, None)
        direct.unregister(worker)
        ear.until(ORPHANS)
        assert direct.write(entries_read) > 1000
        for _ in range(2):
            assert direct.write(entries_read) < 20
            direct._cache.heard_news = True
        for finished in [], ids, []:
            put(direct, {keys.FINISHED + id.encode(): b"" for id in finished})
            direct.write(lambda txn: (idle_round(txn), increment(txn)))
        assert direct.write(entries_read) < 20
        add(direct, sample("next"))
        assert direct.write(queues) == {2: ["next"]}


@durable.function
async def busy(ctx: durable.Context) -> None:
    async with ctx.limit("door", 2):
        await ctx.run(charge, 1).throttle("api", 3, per=0.001)


async def test_an_open_snapshot_does_not_make_busy_workers_slower(postgres_url, postgres_cluster):
    """Each use of a limiter and each claim among peers replaces a record, as each commit does."""
    import psycopg

    def entries_read():
        while postgres_cluster.sql(sessions) != [(0,)]:  # A session reports as it ends.
            pass
        return postgres_cluster.sql(entries)[0][0]

    async def work(count):
        async with (
            durable.open_engine(postgres_url, [busy]) as engine,
            durable.open_engine(postgres_url + "&lease=16", [busy]),
        ):
            for n in range(count // 5):
                async with trio.open_nursery() as nursery:
                    for each in range(5):
                        nursery.start_soon(engine.run, f"{count} {n} {each}", busy)
                await runtime_of(engine).inspector.counts()
        return entries_read()

    schema = schema_of(postgres_url)
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'trio_durable'"
    entries = (
        "SELECT sum(idx_tup_read)::int8 FROM pg_stat_user_indexes "
        f"WHERE schemaname = '{schema}' AND relname IN ('contents', 'writers')"
    )
    with psycopg.connect(postgres_cluster.url) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        few = await work(20)
        many = await work(200) - few
    assert many / 200 < 4 * few / 20, (few, many)  # Walking the old rows makes it 8 or 9.


@pytest.mark.parametrize("crash", [True, False], ids=["a crash", "a start from a backup"])
def test_floors_are_forgotten_when_transaction_ids_may_come_again(
    direct, postgres_url, postgres_cluster, opened, crash
):
    def alarms(txn):
        return txn.scan(keys.ALARM)

    put(opened(postgres_url), {keys.ALARM + b"1": b""})
    direct.write(alarms)
    # This row seems to be from before the floor's snapshot, as one does whose id is used again.
    table = f"{schema_of(postgres_url)}.contents"
    postgres_cluster.sql(f"INSERT INTO {table} VALUES ('A0', '', NULL, '3')")
    assert len(direct.write(alarms)) == 1
    postgres_cluster.restart(crash=crash)
    assert len(direct.write(alarms)) == 2


def test_how_long_each_queue_is(direct):
    add(direct, sample("a", 3 * 10**9), sample("b", 2 * 10**9), sample("c", status=Status.BLOCKED))
    assert direct.read(lambda reader: reader.queues()) == {ROUTE: (2, 2.0)}


def relay_in_full_records(listener, tls, port):
    """Answer TLS for one client, and send it each answer in records of the largest size."""
    client, _ = listener.accept()
    client.recv(8)
    client.sendall(b"S")
    with (
        suppress(OSError),
        tls.wrap_socket(client, server_side=True) as near,
        socket.create_connection(("127.0.0.1", port)) as far,
    ):
        answer = b""
        while True:
            readable = select.select([near, far], [], [], 0.02 if answer else None)[0]
            if not readable:
                near.sendall(answer)
                answer = b""
            for end in readable:
                if not (data := end.recv(1 << 16)):
                    return
                answer += data * (end is far)
                far.sendall(data * (end is near))


@pytest.mark.slow
def test_reads_return_through_a_tls_proxy_with_large_records(
    direct, postgres_cluster, postgres_url, tmp_path, monkeypatch
):
    """Only an older libpq would hang here, such as the one that `nox -s lowest` installs."""
    pem = tmp_path / "localhost.pem"
    options = ["-x509", "-nodes", "-subj", "/CN=localhost", "-keyout", pem, "-out", pem]
    subprocess.run(["openssl", "req", *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    monkeypatch.setattr("trio_durable._stores.postgres.connector.TIMEOUT_SECONDS", WAIT / 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = postgres_url.replace(f":{postgres_cluster.port}/", f":{listener.getsockname()[1]}/")
        for size in range(3060, 3280, 40):
            put(direct, items := {b"%d" % n: bytes(size) for n in range(10)})
            for _ in range(2):
                arguments = listener, tls, postgres_cluster.port
                threading.Thread(target=relay_in_full_records, args=arguments, daemon=True).start()
            with closing(open_at(f"{url}&sslmode=require&gssencmode=disable")) as store:
                assert store.read(lambda it: it.get_many(list(items))) == [*items.values()]

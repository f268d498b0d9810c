"""URLs, passwords and the schema."""

import logging
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.postgres import PASSWORD, USER, need_psycopg
from trio_durable._errors import StoreError
from trio_durable._records import keys
from trio_durable._records.execution import FORMAT, Status
from trio_durable._stores.damage import ORIGINAL, is_stand_in

from .test_conformance import add, ids, increment, open_at, queues, sample


@pytest.fixture
def store_class():
    need_psycopg()
    from trio_durable._stores.postgres import PostgresStore

    return PostgresStore


@pytest.fixture
def dead_address():
    """A loopback address of our own where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def schema_of(url):
    return url.rpartition("schema=")[2]


def tables(cluster, url):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = %s ORDER BY 1"
    return [name for (name,) in cluster.sql(query, [schema_of(url)])]


def everything_said(error):
    said = []
    while error:
        said += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return " ".join(said)


def test_many_openers_make_one_store(postgres_cluster, postgres_url):
    def join(_):
        with closing(open_at(postgres_url)) as store:
            return store.write(lambda txn: (txn.lock(b"n"), increment(txn))[1])

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(join, range(8))) == list(range(1, 9))
    marker = f"{schema_of(postgres_url)}.trio_durable_format"
    assert postgres_cluster.sql(f"TABLE {marker}") == [(FORMAT,)]


def test_a_newer_format_is_refused_untouched(postgres_cluster, postgres_url):
    schema = schema_of(postgres_url)
    postgres_cluster.sql(
        f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.trio_durable_format AS SELECT 99 AS version"
    )
    with pytest.raises(StoreError, match=r"format 99.*Upgrade"):
        open_at(postgres_url)
    assert tables(postgres_cluster, postgres_url) == ["trio_durable_format"]


def test_someone_elses_schema_is_refused_untouched(postgres_cluster, postgres_url):
    schema = schema_of(postgres_url)
    postgres_cluster.sql(f"CREATE SCHEMA {schema} CREATE TABLE items (price int)")
    with pytest.raises(StoreError, match="not a trio_durable store"):
        open_at(postgres_url)
    assert tables(postgres_cluster, postgres_url) == ["items"]


def test_a_missing_store_is_not_made_unless_asked(postgres_cluster, postgres_url, store_class):
    with pytest.raises(StoreError, match="no store"):
        store_class(postgres_url, create=False)
    assert postgres_cluster.sql("SELECT to_regnamespace(%s)", [schema_of(postgres_url)]) == [
        (None,)
    ]
    store_class(postgres_url).close()
    store_class(postgres_url, create=False).close()


def test_owning_an_empty_schema_is_privilege_enough(postgres_cluster, postgres_url):
    role = schema_of(postgres_url)
    postgres_cluster.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD 'a@b/c?'; CREATE SCHEMA AUTHORIZATION {role}"
    )
    url = postgres_url.replace(f"{USER}:{PASSWORD}", f"{role}:a%40b%2Fc%3F")
    with closing(open_at(url)) as store:
        store.register()
        assert store.write(increment) == 1


def test_a_url_may_be_typed_loosely(postgres_url, store_class):
    url = postgres_url.replace("postgresql://", " Postgres://") + "-Mixed&lease=2.5&\n"
    with closing(store_class(url)) as store:
        assert store.write(increment) == 1


def test_schemas_share_neither_data_nor_locks(postgres_cluster, postgres_url):
    other_url = postgres_cluster.new_url()
    with closing(open_at(postgres_url)) as one, closing(open_at(other_url)) as other:
        one.write(increment)

        def look(txn):
            return txn.try_lock(b"n"), txn.get(b"n")

        assert one.write(lambda txn: txn.try_lock(b"n") and other.write(look)) == (True, None)


def test_the_servers_defaults_do_not_weaken_a_write(postgres_url):
    lax = "-c%20synchronous_commit%3Doff%20-c%20default_transaction_isolation%3Dserializable"
    shown = ("SHOW synchronous_commit",), ("SHOW transaction_isolation",)
    with closing(open_at(f"{postgres_url}&options={lax}")) as store:
        assert store.write(lambda txn: txn.run(*shown)) == [[("on",)], [("read committed",)]]


@pytest.mark.parametrize("meet", ["execution", "queued", "orphans"])
def test_a_write_that_meets_a_damaged_record_replaces_it(postgres_cluster, postgres_url, meet):
    state = {"status": Status.RUNNING, "owner": "0" * 16} if meet == "orphans" else {}
    meetings = {
        "execution": lambda txn: ids([txn.execution("a"), txn.execution("b")])[1:],
        "queued": lambda txn: queues(txn)[2],
        "orphans": lambda txn: ids(txn.orphans()),
    }
    with closing(open_at(postgres_url)) as store:
        add(store, damaged := sample("a", 1, **state), sample("b", 2, **state))
        postgres_cluster.sql(
            f"UPDATE {schema_of(postgres_url)}.executions SET record = 'junk' WHERE id = 'a'"
        )
        assert ids(store.read(lambda reader: reader.executions(limit=9))) == ["a", "b"]
        assert store.write(meetings[meet]) == ["b"]
        [blocked] = store.read(lambda reader: reader.executions(limit=9, status=Status.BLOCKED))
        assert is_stand_in(blocked) and "damaged" in blocked.blocked_reason
        assert store.read(lambda reader: reader.get(keys.of(damaged.serial, ORIGINAL))) == b"junk"
        counts = store.read(lambda reader: reader.counts())
        assert (counts[Status.BLOCKED], sum(counts.values())) == (1, 2)


def test_a_dropped_table_is_a_store_error(postgres_cluster, postgres_url):
    with closing(open_at(postgres_url)) as store:
        postgres_cluster.sql(f"DROP TABLE {schema_of(postgres_url)}.contents CASCADE")
        for _ in range(2):
            with pytest.raises(StoreError, match=r"contents.* does not exist"):
                store.write(lambda txn: txn.put(b"k", b"v"))


def test_an_unreachable_server_is_named(store_class, dead_address):
    with pytest.raises(StoreError, match=rf"{dead_address.partition(':')[2]}.*refused"):
        store_class(f"postgresql://me@{dead_address}/db")


@pytest.mark.parametrize(
    "option", ["lease=", "lease=0", "lease=nan", "lease=15s", "schema=", "schema=a%22b"]
)
def test_a_bad_option_is_named(store_class, dead_address, option):
    with pytest.raises(StoreError, match=f"{option.partition('=')[0]} option must"):
        store_class(f"postgresql://me@{dead_address}/db?{option}")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@{}/db",
        "postgresql://me@{}/db?password=hunter2",
        "postgresql://me:hunter2@{}/db?nonsense=1",
        "postgresql://me:hunter2@{}/db?sslmode=hunter2",
        "postgresql://me:hunter2@{}/db?connect_timeout=hunter2",
        "postgresql://me:hunter2%zz@{}/db",
        "postgresql://me:hunter2%ff@{}/db",
        "postgresql://me:hunter2\udc80@{}/db",
        "postgresql://me:hunter2\0@{}/db",
        "postgresql://me:x@hunter2@{}/db",
        "postgresql://me:hunter2/x@{}/db",
        "postgresql://me:12/hunter2@{}/db",
        "postgresql://me:x?hunter2@{}/db",
        "postgresql://me%3Ahunter2@{}/db",
        "postgresql://me:hunter2@[{}/db",
        "postgresql://127.0.0.1:hunter2/db",
        "postgresql://{}/db&password=hunter2",
        "postgresql://{}/db?password=x&hunter2",
        "postgresql://{}/db?lease=1?password=hunter2",
        "postgresql:/me:hunter2@{}/db",
        "postgresql+psycopg://me:hunter2@{}/db",
    ],
)
def test_no_error_or_log_shows_a_password(store_class, dead_address, caplog, url):
    with caplog.at_level(logging.DEBUG), pytest.raises(StoreError) as caught:
        store_class(url.format(dead_address))
    assert "hunter2" not in everything_said(caught.value) + caplog.text


def test_a_wrong_password_is_reported_but_not_shown(postgres_url):
    with pytest.raises(StoreError, match="authentication failed") as caught:
        open_at(postgres_url.replace(PASSWORD, "hunter2"))
    assert "hunter2" not in everything_said(caught.value)


def test_no_repr_shows_the_password(postgres_url):
    with closing(open_at(postgres_url)) as store:
        assert PASSWORD not in repr([store, vars(store), vars(store._connector)])

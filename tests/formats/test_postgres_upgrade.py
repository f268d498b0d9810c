"""Upgrading a PostgreSQL store: whole or not at all, once, and in bounded memory."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec import msgpack

from tests.postgres import PASSWORD, USER
from tests.programs import line_with, running
from tests.stores.test_conformance import open_at
from trio_durable import StoreError
from trio_durable._records import keys
from trio_durable._records.execution import FORMAT
from trio_durable._stores.damage import ORIGINAL

pytestmark = pytest.mark.parametrize("kept", ["1.sql.gz"], indirect=True)

STALLING = """
import sys, time
from trio_durable._stores.cipher import Cipher
from trio_durable._stores.postgres import PostgresStore
from trio_durable._stores.postgres.transaction import PostgresTransaction

def spill_and_stall(txn, spill=PostgresTransaction.spill):
    spill(txn)
    print("spilled", flush=True)
    time.sleep(100)

PostgresTransaction.spill = spill_and_stall
PostgresStore(sys.argv[1], upgrade=Cipher())
"""


def format_of(cluster):
    return cluster.sql("TABLE kept.trio_durable_format")[0][0]


def test_a_killed_upgrade_leaves_nothing(kept, postgres_cluster):
    before = postgres_cluster.dump(kept)
    with running(sys.executable, "-c", STALLING, kept) as process:
        line_with(process, "spilled")
    assert postgres_cluster.dump(kept) == before
    open_at(kept).close()
    assert format_of(postgres_cluster) == FORMAT


def test_many_openers_upgrade_once(kept, postgres_cluster, caplog):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: open_at(kept).close(), range(6)))
    assert caplog.text.count(f"from format 1 to {FORMAT}") == 1
    assert format_of(postgres_cluster) == FORMAT


def test_a_role_that_may_not_upgrade_is_told_who_may(kept, postgres_cluster):
    postgres_cluster.sql(
        "CREATE ROLE guest LOGIN PASSWORD 'pass'; GRANT USAGE ON SCHEMA kept TO guest;"
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA kept TO guest"
    )
    as_guest = kept.replace(f"{USER}:{PASSWORD}", "guest:pass")
    with pytest.raises(StoreError, match="role that owns its tables"):
        open_at(as_guest)
    assert format_of(postgres_cluster) == 1
    open_at(kept).close()
    open_at(as_guest).close()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_store(kept, postgres_cluster):
    dump = postgres_cluster.dump(kept)

    def peak_with(copies):
        postgres_cluster.sql(f"DROP SCHEMA kept CASCADE; {dump}; RESET ALL")
        [(record,)] = postgres_cluster.sql(
            "SELECT record FROM kept.executions WHERE id = 'resolved'"
        )
        ids = [f"{n:0200}" for n in range(copies)]
        serials = [n.to_bytes(12) for n in range(1, copies + 1)]
        rest = msgpack.decode(record)[2:]
        records = [msgpack.encode([*each, *rest]) for each in zip(ids, serials, strict=True)]
        postgres_cluster.sql(
            "INSERT INTO kept.executions "
            "SELECT 1, 5, 0, id, serial, 'resolved', '', '', NULL, record "
            "FROM unnest(%s::bytea[], %s::bytea[], %s::bytea[]) copy (id, serial, record)",
            [[id.encode() for id in ids], serials, records],
        )
        tracemalloc.start()
        try:
            store = open_at(kept)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        with closing(store):
            assert len(store.read(lambda reader: reader.scan(keys.INDEX))) >= copies
        return peak

    assert peak_with(1000) * 1.5 > peak_with(4000)


def test_a_damaged_record_is_kept_and_counted(kept, postgres_cluster):
    [(total,)] = postgres_cluster.sql("SELECT count(*) FROM kept.executions")
    postgres_cluster.sql("UPDATE kept.executions SET record = 'junk' WHERE id = 'resolved'")
    with closing(open_at(kept)) as store:
        stand_in = store.write(lambda txn: txn.execution("resolved"))
        assert store.read(lambda it: it.get(keys.of(stand_in.serial, ORIGINAL))) == b"junk"
        assert sum(store.read(lambda reader: reader.counts()).values()) == total


def test_the_tables_are_those_of_a_new_store_and_are_filled(kept, postgres_cluster, postgres_url):
    def shape(url):
        return postgres_cluster.sql(
            "SELECT relname, attname, atttypid FROM pg_class JOIN pg_attribute ON attrelid = oid "
            "WHERE relnamespace = %s::regnamespace AND relname <> 'items' ORDER BY 1, 2",
            [url.rpartition("=")[2]],
        )

    for url in kept, postgres_url:
        open_at(url).close()
    assert shape(kept) == shape(postgres_url)
    rejected = "SELECT error, finished_at IS NOT NULL FROM kept.executions WHERE id = 'rejected'"
    [(error, has_finished)] = postgres_cluster.sql(rejected)
    assert error.endswith("Declined") and has_finished
    assert postgres_cluster.sql("SELECT 1 FROM kept.calls WHERE execution_id = 'everything'")

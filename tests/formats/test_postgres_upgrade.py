"""Upgrading a PostgreSQL store: whole or not at all, once, and in bounded memory."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.postgres import PASSWORD, USER
from tests.programs import line_with, running
from tests.stores.test_conformance import add, open_at, sample
from trio_durable import StoreError
from trio_durable._records import keys
from trio_durable._records.execution import FORMAT

pytestmark = pytest.mark.parametrize("kept", ["1.sql.gz"], indirect=True)

STALLING = """
import sys, time
from trio_durable._stores.postgres import PostgresStore
from trio_durable._stores.postgres.transaction import PostgresTransaction

def spill_and_stall(txn, spill=PostgresTransaction.spill):
    spill(txn)
    print("spilled", flush=True)
    time.sleep(100)

PostgresTransaction.spill = spill_and_stall
PostgresStore(sys.argv[1])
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
    def peak_with(numbers):
        with closing(open_at(kept)) as store:
            add(store, *[sample(f"{n:0200}", n) for n in numbers])
            store.write(lambda txn: txn.clear(keys.INDEX))
        for table in ("receipts", "workers"):
            postgres_cluster.sql(f"ALTER TABLE kept.{table} DROP COLUMN format")
        postgres_cluster.sql("UPDATE kept.trio_durable_format SET version = 1")
        tracemalloc.start()
        try:
            store = open_at(kept)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        with closing(store):
            assert len(store.read(lambda reader: reader.scan(keys.INDEX))) >= numbers.stop
        return peak

    assert peak_with(range(1, 1000)) * 1.5 > peak_with(range(1000, 4000))

"""Writers on several connections at once, and what a write costs the server."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from trio_durable._records import keys
from trio_durable._records.execution import Status

from .test_conformance import ROUTE, WAIT, Ear, add, ids, increment, open_at, put, queues, sample
from .test_postgres_opening import schema_of

LOCKS = {
    "name": lambda txn: txn.lock(b"name"),
    "stored": lambda txn: txn.execution("stored"),
    "absent": lambda txn: txn.execution("absent"),
}


@pytest.fixture
def stores(postgres_url):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(open_at(postgres_url))) for _ in range(3)]


@contextmanager
def holding(store, change):
    """Keep a write open after its change, until the event is set or the block ends."""
    ready, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        write = pool.submit(store.write, lambda txn: (change(txn), ready.set(), release.wait(WAIT)))
        assert ready.wait(WAIT)
        try:
            yield release
        finally:
            release.set()
        write.result(WAIT)


@pytest.mark.parametrize("lock", LOCKS.values(), ids=LOCKS)
def test_a_late_lock_that_is_taken_makes_the_write_start_over(stores, lock):
    add(stores[0], sample("stored"))
    attempts = []
    with holding(stores[0], lambda txn: (lock(txn), increment(txn))) as release:

        def change(txn):
            lock(txn)
            attempts.append(increment(txn))
            release.set()
            return attempts[-1]

        assert stores[1].write(change) == 2
    assert attempts == [1, 2]


def test_one_discovery_pass_learns_every_lock(stores):
    names = [str(n) for n in range(20)]
    add(stores[0], *[sample(name, int(name)) for name in names])
    attempts = []
    with holding(stores[0], lambda txn: txn.execution("0")) as release:

        def change(txn):
            attempts.append(txn)
            if len(attempts) == 2:
                assert stores[2].write(queues) == {}
            for name in names:
                txn.execution(name)
            release.set()

        stores[1].write(change)
    assert len(attempts) == 2


def test_a_discovery_pass_reads_its_own_changes_and_leaves_none(stores):
    seen = []
    with holding(stores[0], LOCKS["name"]) as release:

        def change(txn):
            for n in range(100):
                txn.put(bytes([len(seen), n]), b"")
            txn.scan(b"")
            txn.lock(b"name")
            seen.append(len(txn.scan(b"")))
            release.set()
            assert len(seen) == 2, "what a discovery pass raises is ignored"

        stores[1].write(change)
    assert seen == [100, 100]
    assert stores[1].read(lambda r: (len(r.scan(b"\0")), len(r.scan(b"\1")))) == (0, 100)


def test_a_discovery_pass_that_goes_round_in_circles_is_ended(stores, monkeypatch):
    monkeypatch.setattr("trio_durable._stores.postgres.locking._LONGEST_DISCOVERY", 0.05)
    with holding(stores[0], lambda txn: (txn.lock(b"name"), increment(txn))) as release:

        def change(txn):
            txn.lock(b"name")
            while txn.get(b"n") is None:
                release.set()
            return increment(txn)

        assert stores[1].write(change) == 2


def test_a_taken_name_is_given_up(stores):
    with holding(stores[0], LOCKS["name"]):
        tried = stores[1].write(lambda txn: (txn.try_lock(b"name"), txn.try_lock(b"other")))
    assert tried == (False, True)


def test_the_queue_passes_over_what_is_locked(stores):
    add(stores[0], *[sample(str(n), n) for n in range(300)])
    with holding(stores[0], lambda txn: queues(txn, limit=200)):
        assert stores[1].write(lambda txn: queues(txn, limit=2)) == {2: ["200", "201"]}


def test_the_queue_locks_little_more_than_is_taken(stores):
    add(stores[0], *[sample(str(n), n) for n in range(300)])
    with holding(stores[0], lambda txn: next(txn.queued([ROUTE], 300)[2])):
        assert 280 <= len(stores[1].write(queues)[2]) < 300


def test_no_execution_is_claimed_twice(stores):
    add(stores[0], *[sample(str(n), n, priority=n % 3) for n in range(600)])

    def claim(txn):
        claimed = [each for lane in txn.queued([ROUTE], 5).values() for each in lane]
        for each in claimed:
            each.status = Status.RESOLVED
            txn.save(each)
        return ids(claimed)

    def drain(store):
        return [id for batch in iter(lambda: store.write(claim), []) for id in batch]

    with ThreadPoolExecutor() as pool:
        claimed = [int(id) for share in pool.map(drain, stores) for id in share]
    assert sorted(claimed) == list(range(600))
    assert stores[0].read(lambda r: r.counts())[Status.RESOLVED] == 600


def test_locks_in_any_order_neither_deadlock_nor_lose_a_change(stores, postgres_cluster):
    deadlocks = postgres_cluster.log().count("deadlock detected")

    def work(store, seed):
        rng = random.Random(seed)
        for _ in range(15):
            numbers = rng.sample(range(150), 30)

            def change(txn, numbers=numbers):
                for n in numbers:
                    execution = txn.execution(str(n)) or sample(str(n), n)
                    execution.position += 1
                    txn.save(execution)
                    txn.lock(b"%d" % (n % 50))
                    increment(txn, b"%d" % (n % 50))

            store.write(change, [str(n) for n in numbers[:10]])

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, stores, range(3)))
    executions, items, counts = stores[0].read(
        lambda r: (r.executions(limit=999), r.scan(b""), r.counts())
    )
    assert sum(each.position for each in executions) == 3 * 15 * 30
    assert sum(int(value) for _, value in items) == 3 * 15 * 30
    assert counts[Status.QUEUED] == len(executions)
    assert postgres_cluster.log().count("deadlock detected") == deadlocks


def test_new_ids_take_no_room_in_the_lock_table(stores, postgres_cluster, postgres_url):
    def change(txn):
        txn.save(sample("0"))
        return postgres_cluster.sql("SELECT count(*) FROM pg_locks")[0][0]

    assert stores[0].write(change, [str(n) for n in range(5000)]) < 100
    assert postgres_cluster.sql(f"TABLE {schema_of(postgres_url)}.reservations") == []


def idle_round(txn):
    return txn.scan(b"A", limit=1), txn.scan(b"N"), txn.try_lock(b"A"), queues(txn), txn.orphans()


def test_an_idle_round_takes_no_transaction_id_and_so_logs_nothing(stores):
    add(stores[0], sample("elsewhere", function="other"))
    put(stores[0], {b"A1": b""})
    xid = ("SELECT pg_current_xact_id_if_assigned()::text",)
    assert stores[0].write(lambda txn: idle_round(txn) and txn.run(xid)) == [[(None,)]]


def test_plans_made_for_an_empty_store_do_not_scan_a_full_one(
    stores, postgres_cluster, postgres_url
):
    store, schema = stores[0], schema_of(postgres_url)
    postgres_cluster.sql(
        f"ALTER TABLE {schema}.executions SET (autovacuum_enabled = off);"
        f"ANALYZE {schema}.executions, {schema}.items"
    )
    worker = store.register()
    pages = (
        "SELECT sum(pg_stat_get_xact_blocks_fetched(oid))::int8 FROM pg_class "
        f"WHERE relnamespace = '{schema}'::regnamespace",
    )

    def pages_read(txn):
        [[(before,)]] = txn.run(pages)
        txn.counts()
        for status in (None, Status.QUEUED, Status.BLOCKED):
            txn.executions(limit=1, status=status, newest_first=True)
            txn.executions(limit=1, status=status, prefix="z")
        idle_round(txn)
        txn.owned_by(worker)
        txn.execution("zz")
        txn.save(txn.execution("zzz"))
        txn.get(b"zz")
        for _ in range(9):  # Often enough to be read ahead.
            txn.get(keys.of(txn.execution("zzz").serial, keys.WAITS))
        txn.run(*txn.final_statements())
        return txn.run(pages)[0][0][0] - before

    add(store, sample("zzz", 10**6))
    small = store.write(pages_read)
    add(store, *[sample(f"z{n:0200}", n, function="f" * 200) for n in range(5000)])
    put(store, {b"k%0200d" % n: b"" for n in range(5000)})
    assert store.write(pages_read) < small + 120


def test_more_topics_than_fit_one_payload_all_arrive(stores):
    ear = Ear(stores[1])
    topics = set(range(2**32 - 3000, 2**32))
    stores[0].write(lambda txn: txn.topics.update(topics))
    assert ear.until(*topics) == topics

"""Writers on several connections at once, and what a write costs the server."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import trio

import trio_durable as durable
from tests.internals import runtime_of
from trio_durable._commit.writer import Batch, commit
from trio_durable._records import keys
from trio_durable._records.execution import Status
from trio_durable._stores.cipher import MissingKey
from trio_durable._stores.interface import Busy

from .test_conformance import ROUTE, WAIT, Ear, add, ids, increment, open_at, put, queues, sample
from .test_encryption import KEY, keyed
from .test_postgres_opening import schema_of

# Each of these opens the write's transaction, which then holds the lock.
LOCKS = {
    "name": lambda txn: (txn.lock(b"name"), txn.scan(b"anything")),
    "stored": lambda txn: txn.execution("stored"),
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
def test_a_write_that_finds_a_lock_taken_starts_over_once_it_is_free(stores, lock):
    add(stores[0], sample("stored"))
    with holding(stores[0], lambda txn: (lock(txn), increment(txn))) as release:

        def change(txn):
            lock(txn)
            release.set()
            return increment(txn)

        assert stores[1].write(change) == 2


def test_two_writes_that_find_an_id_free_do_not_both_stand(stores):
    def start(txn):
        if not (taken := txn.execution("job")):
            txn.save(sample("job"))
        return bool(taken)

    outcomes = []
    with holding(stores[0], lambda txn: outcomes.append(start(txn))):
        assert stores[1].write(start) is False
    assert (outcomes[0], outcomes[-1]) == (False, True)
    assert stores[0].read(lambda reader: reader.counts())[Status.QUEUED] == 1


@pytest.mark.parametrize("lock", LOCKS.values(), ids=LOCKS)
def test_only_the_operations_that_need_a_held_lock_are_busy(stores, lock):
    def needs_it(txn):
        txn.put(b"half done", b"")
        lock(txn)

    add(stores[0], sample("stored"))
    batch = Batch([increment, needs_it, increment, needs_it], increment, ["stored"])
    with holding(stores[0], lock):
        for before in 0, 3:
            commit(stores[1], [batch])
            assert list(map(type, batch.results)) == [int, Busy, int, Busy]
            assert (*batch.results[::2], batch.swept) == (before + 1, before + 2, before + 3)
        assert stores[1].read(lambda reader: reader.get(b"half done")) is None
    commit(stores[1], [batch])
    assert batch.results == [7, None, 8, None]


def test_an_item_that_is_locked_by_hand_holds_up_only_its_writer(stores, by_hand):
    put(stores[0], {b"item": b""})
    by_hand("SELECT FROM contents FOR UPDATE")
    commit(stores[0], [batch := Batch([increment, lambda txn: txn.delete(b"item")], None, [])])
    assert list(map(type, batch.results)) == [int, Busy]


@durable.function
async def wait(ctx: durable.Context, seconds: float) -> str:
    with ctx.move_on_after(seconds):
        return await ctx.promise("go", str)
    return "late"


@durable.function
async def other() -> int:
    return 1


@pytest.mark.parametrize(
    ("linger", "seconds", "expected"),
    [(0, 999, "go"), (999, 999, "go"), (0, 1, "late"), (999, 1, "late")],
    ids=["suspended", "in memory", "with an alarm due", "with a timer due"],
)
async def test_a_locked_row_holds_up_only_its_own_execution(
    postgres_url, by_hand, linger, seconds, expected, caplog
):
    async with durable.open_engine(postgres_url, [wait, other], linger=linger) as engine:
        handle = await engine.start("locked", wait, seconds)
        while not await handle.history() or (not linger and await handle.status() == "running"):
            await trio.sleep(0.01)
        connection = by_hand("SELECT FROM executions WHERE id = 'locked' FOR UPDATE")
        async with trio.open_nursery() as nursery:
            if expected == "go":
                nursery.start_soon(engine.resolve, "locked", "go", "go")
            await trio.sleep(0.2 if expected == "go" else seconds)
            with trio.fail_after(WAIT):
                for n in range(5):
                    assert await engine.run(f"at once {n}", other) == 1
                    assert await engine.run(f"by an alarm {n}", other).delay(0.01) == 1
            connection.rollback()
        assert await handle.result() == expected
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("owner", ["dead", "unsure of what it owns"])
async def test_a_locked_row_that_nobody_runs_stops_no_sweep(postgres_url, stores, by_hand, owner):
    def strand(txn):
        for execution in map(txn.execution, ["locked", "free"]):
            execution.status, execution.owner = Status.RUNNING, name
            txn.save(execution)
            txn.put(keys.NOTICE + name.encode() + execution.serial, execution.id.encode())

    async with durable.open_engine(postgres_url, [other]) as engine:
        handles = [await engine.start(id, "wait", 1) for id in ("locked", "free")]
        sweeper = runtime_of(engine).worker.sweeper
        name = stores[0].register() if owner == "dead" else sweeper.name
        stores[0].write(strand)
        connection = by_hand("SELECT FROM executions WHERE id = 'locked' FOR UPDATE")
        if owner == "dead":
            stores[0].unregister(name)
        else:
            sweeper.failed(durable.StoreError("the outcome is unknown"))
        with trio.fail_after(WAIT):
            for n in range(3):
                assert await engine.run(f"by an alarm {n}", other).delay(0.1) == 1
            connection.rollback()
            while {await handle.status() for handle in handles} != {"queued"}:
                await trio.sleep(0.05)


def test_a_plain_write_that_holds_no_lock_yet_gives_way_to_the_first_key(stores):
    plain, encrypted = keyed(stores[0]), keyed(stores[1], KEY)
    plain.write(increment)

    def change(txn):
        if not encrypted.read(lambda reader: reader.get(b"other")):
            put(encrypted, {b"other": b"value"})
        txn.put(b"plain", b"value")

    with pytest.raises(MissingKey):
        plain.write(change)
    assert encrypted.read(lambda reader: reader.get(b"plain")) is None


def test_a_taken_name_is_given_up(stores):
    with holding(stores[0], LOCKS["name"]):
        tried = stores[1].write(lambda txn: (txn.try_lock(b"name"), txn.try_lock(b"other")))
    assert tried == (False, True)


def test_the_queue_passes_over_what_is_locked(stores):
    add(stores[0], *[sample(str(n), n) for n in range(300)])
    with holding(stores[0], lambda txn: queues(txn, limit=200)):
        assert stores[1].write(lambda txn: queues(txn, limit=2)) == {2: ["200", "201"]}


def test_the_queue_locks_no_more_than_may_be_taken(stores):
    add(stores[0], *[sample(str(n), n, priority=n % 2) for n in range(300)])
    with holding(stores[0], lambda txn: txn.queued([ROUTE], 20)):
        assert sum(map(len, stores[1].write(queues).values())) == 280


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


def test_new_ids_take_little_room_in_the_lock_table(stores):
    def locks_of_a_commit(txn):
        for n in range(5000):
            txn.execution(str(n))
        return txn.run(txn.premises.check(txn._session), ("SELECT count(*) FROM pg_locks",))[1][0][
            0
        ]

    assert stores[0].write(locks_of_a_commit, [str(n) for n in range(5000)]) < 1200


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
        f"ANALYZE {schema}.executions, {schema}.contents"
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
        txn.get(keys.of(txn.execution("zzz").serial, keys.WAITS))
        edits = txn.edits.statements([None] * 3, [], patient=True)
        txn.run(("SAVEPOINT it",), txn.premises.check(txn._session), *edits, ("ROLLBACK TO it",))
        return txn.run(pages)[0][0][0] - before

    add(store, sample("zzz", 10**6))
    small = store.write(pages_read)
    add(store, *[sample(f"z{n:0200}", n, function="f" * 200) for n in range(5000)])
    put(store, {b"k%0200d" % n: b"" for n in range(5000)})
    store.write(idle_round)  # It looks once at all that is newly queued.
    assert store.write(pages_read) < small + 120


def test_more_topics_than_fit_one_payload_all_arrive(stores):
    ear = Ear(stores[1])
    topics = set(range(2**32 - 3000, 2**32))
    stores[0].write(lambda txn: txn.topics.update(topics))
    assert ear.until(*topics) == topics

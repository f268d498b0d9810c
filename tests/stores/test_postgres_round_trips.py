"""Round trips, counted on the wire, and that a write that guesses still sees what is there."""

import random

import pytest
import trio

import trio_durable as durable
from trio_durable._records import keys
from trio_durable._records.execution import Status
from trio_durable._transitions import activity
from trio_durable._transitions.purge import purge

from .test_conformance import WAIT, add, increment, put, queues, sample

PARTS = (keys.REPLY, keys.MAIL, keys.CLEANUP, keys.WAITS, keys.STREAM)


@durable.function
async def step(n: int) -> int:
    return n + 1


@durable.function
async def chain(ctx: durable.Context, steps: int) -> int:
    for n in range(steps):
        await ctx.run(step, n)
    return steps


@durable.function
async def parent(ctx: durable.Context, children: int) -> int:
    return sum([await ctx.rpc(chain, 1) for _ in range(children)])


@durable.function
async def nap(ctx: durable.Context) -> None:
    await ctx.sleep(9999)


@durable.function
async def crowd(ctx: durable.Context, children: int) -> None:
    await ctx.gather(*[ctx.rpc(nap) for _ in range(children)])


FUNCTIONS = [chain, parent, nap, crowd]


@pytest.fixture
def counted(postgres_url, postgres_proxy):
    return postgres_proxy.route(postgres_url)


@pytest.fixture
def fewest(postgres_proxy, monkeypatch):
    """The round trips of some work. A heartbeat may fall into any try, so it takes the best."""
    monkeypatch.setattr("trio_durable._stores.postgres.PostgresStore.poll_interval", 60)

    async def fewest(work):
        counts = []
        for n in range(5):
            before = postgres_proxy.round_trips
            await work(f"try {before} {n}")
            counts.append(postgres_proxy.round_trips - before)
        return min(counts)

    return fewest


@pytest.mark.parametrize("encrypted", [False, True])
async def test_the_round_trips_of_a_workflow_a_step_and_a_child(counted, fewest, encrypted):
    secrets = ["A" * 43 + "="] * encrypted
    async with durable.open_engine(counted, FUNCTIONS, keys=secrets or None) as engine:

        async def start_then_wait(id):
            await (await engine.start(id, chain, 1)).result()

        assert await fewest(start_then_wait) <= 3
        assert await fewest(lambda id: engine.run(id, chain, 1)) <= 3
        assert await fewest(lambda id: engine.run(id, chain, 6)) <= 3 + 5
        assert await fewest(lambda id: engine.run(id, parent, 1)) <= 6
        assert await fewest(lambda id: engine.run(id, parent, 2)) <= 6 + 4


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_a_wide_cancel_is_batched_and_lets_other_work_through(
    counted, postgres_proxy, direct, how
):
    def count(status):
        return direct.read(lambda reader: reader.counts())[status]

    async with durable.open_engine(counted, FUNCTIONS, linger=0) as engine:

        async def until_all_are(status):
            while count(status) < 2001:
                await trio.sleep(0.05)

        await engine.start("crowd", crowd, 2000)
        await until_all_are("suspended")
        before = postgres_proxy.round_trips
        async with trio.open_nursery() as nursery:
            # A terminate returns only when it has reached every child.
            nursery.start_soon(getattr(engine, how), "crowd")
            while count("suspended") == 2001:
                await trio.sleep(0.01)
            urgent = await engine.start("urgent", chain, 1).priority(10)
            assert count("cancelled") < 2001
        assert await urgent.result() == 1
        await until_all_are("cancelled")
        assert postgres_proxy.round_trips - before <= 200


async def test_one_look_serves_all_who_wait_though_news_is_lost(counted, postgres_url, monkeypatch):
    from trio_durable._stores.postgres import PostgresStore
    from trio_durable._stores.postgres.reader import PostgresReader

    async def until_it_is_cancelled(handle):
        with pytest.raises(durable.ExecutionCancelled):
            await handle.result()

    def counting(reader, ids, look=PostgresReader.execution_many):
        looks.append(len(ids))
        return look(reader, ids)

    looks = []
    monkeypatch.setattr(PostgresStore, "poll_interval", 0.05)
    monkeypatch.setattr(PostgresStore, "listen", lambda store, callback: None)
    monkeypatch.setattr(PostgresReader, "execution_many", counting)
    async with durable.open_engine(counted) as engine, trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(until_it_is_cancelled, await engine.start(str(n), "elsewhere"))
        with trio.fail_after(WAIT):
            while looks[-3:] != [20] * 3:
                await trio.sleep(0.01)
        async with durable.open_engine(postgres_url) as other:
            for n in range(20):
                await other.cancel(str(n))


def test_a_read_of_one_query_is_one_round_trip(proxied, postgres_proxy):
    proxied.read(lambda reader: reader.counts())
    counts = []
    for _ in range(5):  # A heartbeat may fall into any try.
        before = postgres_proxy.round_trips
        proxied.read(lambda reader: (reader.execution("job"), reader.get(keys.KEYRING)))
        counts.append(postgres_proxy.round_trips - before)
    assert min(counts) == 1


def test_a_wide_batch_loads_what_it_needs_together(proxied, postgres_proxy):
    executions = [sample(str(n), n) for n in range(500)]
    add(proxied, *executions)
    put(proxied, {b"link %d" % n: b"%d" % (499 - n) for n in range(500)})
    put(proxied, {keys.of(executions[400].serial, keys.promise("go")): b"yes"})

    def change(txn):
        linked = [txn.execution((txn.get(b"link %d" % n) or b"").decode()) for n in range(500)]
        promises = [each and txn.get(keys.of(each.serial, keys.promise("go"))) for each in linked]
        return promises.index(b"yes")

    before = postgres_proxy.round_trips
    assert proxied.write(change) == 99
    assert postgres_proxy.round_trips - before < 12


def test_a_purge_loads_its_executions_together(proxied, postgres_proxy):
    executions = [sample(str(n), n, status=Status.RESOLVED) for n in range(1, 101)]
    add(proxied, *executions)
    put(proxied, {keys.finished(1.5, each.serial): each.id.encode() for each in executions})
    before = postgres_proxy.round_trips
    assert proxied.write(lambda txn: purge(txn, 2)).deleted == 100
    assert postgres_proxy.round_trips - before < 20


def test_stores_count_their_activity_without_meeting(proxied, direct, postgres_proxy):
    def start(txn):
        attempts.append(txn)
        activity.count(txn, started=1)

    attempts = []
    for store in [proxied, direct] * 10:
        store.write(start)
    assert len(attempts) == 20
    minutes = direct.read(lambda reader: activity.read(reader, 0))
    assert sum(counts.started for _, counts in minutes) == 20


@pytest.fixture
def owned(direct):
    """An execution that the store ``direct`` runs, and so remembers."""
    add(direct, job := sample("job", status=Status.RUNNING, owner=direct.register()))
    return job


def test_a_remembered_record_that_another_has_changed_is_not_trusted(
    direct, owned, postgres_url, opened
):
    def advance(txn):
        execution = txn.execution("job")
        execution.position += 1
        txn.save(execution)
        return execution.position

    other = opened(postgres_url)
    stores = [direct, other, direct, *[direct] * 10, other, direct]
    assert [store.write(advance, ["job"]) for store in stores] == list(range(1, 16))


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("part", [keys.REPLY, keys.WAITS, keys.ALARM, keys.KEYRING + b"2"])
def test_an_item_that_another_has_added_is_seen(direct, owned, postgres_url, opened, part, raises):
    prefix = part if part[:1].isupper() else keys.of(owned.serial, part)

    def look(txn):
        txn.execution("job")
        found = txn.scan(prefix)
        assert found or not raises
        return found

    direct.write(lambda txn: (txn.execution("job"), txn.scan(prefix)))
    put(opened(postgres_url), {prefix + b"new": b"value"})
    assert direct.write(look) == [(b"new", b"value")]


def test_a_guess_is_checked_though_the_truth_is_loaded_later(direct, postgres_url, opened):
    put(direct, {b"p1": b"", b"p2": b""})
    direct.write(lambda txn: txn.scan(b"p", limit=1))
    put(opened(postgres_url), {b"p0": b""})
    first, _, _ = direct.write(lambda txn: [txn.scan(b"p", limit=n) for n in (1, 9, 1)])
    assert first == [(b"0", b"")]


def test_an_item_that_was_loaded_before_its_lock_is_checked(direct, postgres_url, opened):
    add(direct, job := sample("job"))
    key, other = keys.of(job.serial, keys.STREAM), opened(postgres_url)
    late = [lambda: put(other, {key: b"new"})]

    def look(txn):
        txn.get(key)
        while late:
            late.pop()()
        txn.execution("job")
        txn.execution("never started")  # This brings a second pass, on what the first loaded.
        return txn.get(key)

    assert direct.write(look, ["never started"]) == b"new"


def test_what_another_has_queued_or_listed_below_a_floor_is_seen(direct, postgres_url, opened):
    def look(txn):
        return queues(txn).get(2), [key for key, _ in txn.scan(keys.ALARM)]

    other = opened(postgres_url)
    assert direct.write(look) == direct.write(look) == (None, [])
    for n in 9, 5, 1:
        add(other, sample(str(n), n))
        put(other, {keys.ALARM + b"%d" % n: b""})
        expected = [each for each in "159" if each >= str(n)]
        assert direct.write(look) == (expected, [each.encode() for each in expected])


def test_an_id_that_was_taken_for_free_is_not_overwritten(direct, postgres_url, opened):
    add(opened(postgres_url), sample("job", position=7))

    def start(txn):
        if taken := txn.execution("job"):
            return taken.position
        txn.save(sample("job"))

    assert direct.write(start, ["job"]) == 7


@pytest.mark.parametrize("seed", range(2))
def test_what_is_remembered_or_loaded_ahead_is_what_is_stored(direct, postgres_url, opened, seed):
    rng, owner = random.Random(seed), direct.register()
    executions = [sample(str(n), n, status=Status.RUNNING, owner=owner) for n in range(4)]
    groups = [keys.of(each.serial, part) for each in executions for part in PARTS] + [keys.ALARM]
    names = [b"", *[bytes([n]) for n in range(40)], b"\xff\xff"]
    stored = {
        group + name: rng.randbytes(rng.choices([0, 5, 20_000], [5, 60, 1])[0])
        for group in groups
        for name in rng.sample(names, rng.choice([0, 1, 3, 8, 35]))
    }
    add(direct, *executions)
    put(direct, stored)
    stores = [opened(postgres_url), *[direct] * 11]
    for _ in range(60):
        group, edited = rng.choice(groups), rng.choice(names)
        value = rng.choice([None, rng.randbytes(2)])
        asked = [group + name for name in rng.sample(names, 3)]

        def change(txn, group=group, edited=edited, value=value, asked=asked):
            for each in executions:
                txn.execution(each.id)
            txn.delete(group + edited) if value is None else txn.put(group + edited, value)
            scans = [{}, {"after": b"\5", "limit": 2}, {"backwards": True, "limit": 1}]
            return [txn.scan(group, **options) for options in scans], txn.get_many(asked)

        stored.pop(group + edited, None)
        stored |= {} if value is None else {group + edited: value}
        below = sorted((k[len(group) :], v) for k, v in stored.items() if k.startswith(group))
        scans = [below, [item for item in below if item[0] > b"\5"][:2], below[-1:]]
        assert rng.choice(stores).write(change) == (scans, [*map(stored.get, asked)])


def test_an_open_store_has_three_connections(postgres_url, postgres_cluster, opened):
    store = opened(f"{postgres_url}&application_name=counted")

    async def use():
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(trio.to_thread.run_sync, store.write, increment)
                nursery.start_soon(trio.to_thread.run_sync, store.read, lambda it: it.scan(b""))
                nursery.start_soon(trio.to_thread.run_sync, store.register)

    trio.run(use)
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'counted'"
    assert postgres_cluster.sql(query) == [(3,)]

"""What a write spares itself on the way to the server, and that it still sees what is there."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from trio_durable._records import keys
from trio_durable._records.execution import Status

from .test_conformance import WAIT, add, increment, put, sample
from .test_postgres_opening import schema_of

PARTS = (keys.REPLY, keys.MAIL, keys.CLEANUP, keys.WAITS, keys.STREAM)


class Wire:
    """Stands between a store's writer and libpq, and lists the calls that pass."""

    def __init__(self, store):
        store.write(increment)
        self._libpq, store._writer._pgconn = store._writer._pgconn, self
        self.calls = []
        self.before_call = lambda name: None

    def __getattr__(self, name):
        self.before_call(name)
        self.calls.append(name)
        return getattr(self._libpq, name)


@pytest.fixture
def trips(direct, monkeypatch):
    """The statements of each round trip that the store's writer makes."""
    direct.write(increment)
    trips, run = [], direct._writer.run
    monkeypatch.setattr(direct._writer, "run", lambda *sent: trips.append(sent) or run(*sent))
    return trips


def test_a_small_write_is_sent_in_two_packets(direct):
    def step(txn):
        txn.save(txn.execution("job"))
        txn.put(b"entry", bytes(100))

    add(direct, sample("job"))
    direct.write(step, ["job"])
    wire = Wire(direct)
    direct.write(step, ["job"])
    assert wire.calls.count("pipeline_sync") == 2


def test_a_writer_that_freezes_within_a_large_batch_loses_its_locks(postgres_url, direct, opened):
    frozen, thawed, attempts = threading.Event(), threading.Event(), []
    store = opened(f"{postgres_url}&lease=0.3")

    def freeze_after_a_statement(name):
        if name == "send_query_prepared" and name in wire.calls and not frozen.is_set():
            frozen.set()
            thawed.wait(WAIT)

    def change(txn):
        # Too much for libpq to keep back until the batch ends.
        txn.put(b"large", bytes(1 << 20))
        attempts.append(increment(txn))
        wire.calls.clear()
        wire.before_call = freeze_after_a_statement

    add(direct, sample("job"))
    store.write(increment, ["job"])
    wire = Wire(store)
    with ThreadPoolExecutor() as pool:
        write = pool.submit(store.write, change, ["job"])
        assert frozen.wait(WAIT)
        try:
            direct.write(increment, ["job"])
        finally:
            thawed.set()
        write.result(WAIT)
    assert attempts == [3, 4]


@pytest.mark.parametrize(
    ("field", "value"),
    {
        "serial": bytes(range(12)),
        "status": Status.BLOCKED,
        "target": "other",
        "function": "other",
        "version": 7,
        "priority": 7,
        "ticket": 7,
        "owner": "other",
        "position": 7,
    }.items(),
)
def test_a_rows_columns_follow_its_record(direct, postgres_cluster, postgres_url, field, value):
    add(direct, sample("job"))

    def change(txn):
        setattr(execution := txn.execution("job"), field, value)
        txn.save(execution)

    direct.write(change)
    saved = direct.read(lambda reader: reader.execution("job"))
    columns = "serial, status, target, function, version, priority, ticket, owner"
    [row] = postgres_cluster.sql(f"SELECT {columns} FROM {schema_of(postgres_url)}.executions")
    route = saved.target.encode(), saved.function.encode(), saved.version
    assert row == (saved.serial, saved.status, *route, saved.priority, saved.ticket, saved.owner)
    assert getattr(saved, field) == value


def test_a_batch_reads_its_executions_small_items_together(direct, trips):
    executions = [sample(str(n), n) for n in range(500)]
    add(direct, *executions)
    put(direct, {keys.of(executions[400].serial, keys.promise("go")): b"yes"})

    def change(txn):
        promises = [txn.get(keys.of(each.serial, keys.promise("go"))) for each in executions]
        mail = [txn.scan(keys.of(each.serial, keys.mailbox("in"))) for each in executions]
        return promises.index(b"yes"), any(mail)

    trips.clear()
    assert direct.write(change, [each.id for each in executions]) == (400, False)
    assert len(trips) < 50


@pytest.mark.parametrize("seed", range(2))
def test_what_is_read_ahead_is_what_is_stored(direct, seed):
    rng = random.Random(seed)
    executions = [sample(str(n), n) for n in range(12)]
    groups = [keys.of(each.serial, part) for each in executions for part in PARTS]
    names = [b"", *[bytes([n]) for n in range(40)], b"\xff\xff"]
    stored = {
        group + name: rng.randbytes(rng.choices([0, 5, 2000], [5, 30, 1])[0])
        for group in groups
        for name in rng.sample(names, rng.choice([0, 1, 3, 8, 9, 12]))
    }
    add(direct, *executions)
    put(direct, stored)

    def change(txn):
        for _ in range(600):
            group, action = rng.choice(groups), rng.random()
            if action < 0.05:  # Enough changes that a scan sends them early.
                for name in names:
                    txn.put(group + name, b"new")
                    stored[group + name] = b"new"
            elif action < 0.1:
                txn.delete(key := group + rng.choice(names))
                stored.pop(key, None)
            prefix = rng.choice([group, group, group[:-1]])
            below = sorted((k[len(prefix) :], v) for k, v in stored.items() if k.startswith(prefix))
            assert txn.scan(prefix) == below
            assert txn.scan(prefix, after=b"\5", limit=2) == [i for i in below if i[0] > b"\5"][:2]
            assert txn.scan(prefix, backwards=True, limit=1) == below[-1:]
            asked = [rng.choice(groups) + name for name in rng.sample(names, 3)]
            assert txn.get_many(asked) == [*map(txn.get, asked)] == [*map(stored.get, asked)]

    direct.write(change, [each.id for each in executions[:9]])


def test_a_named_record_comes_with_its_lock(direct, trips):
    put(direct, {b"name": b"record"})

    def change(txn):
        txn.lock(b"name")
        trips.clear()
        return txn.get(b"name"), len(trips)

    assert direct.write(change) == (b"record", 0)


def test_what_is_held_for_free_ids_comes_with_their_locks(direct, trips):
    ids = [f"id {n}" for n in range(50)]
    direct.write(lambda txn: txn.put(keys.held("id 7"), b"input"))

    def change(txn):
        trips.clear()
        found = {id: value for id in ids if (value := txn.get(keys.held(id)))}
        assert not trips
        for id in ids:
            txn.put(keys.held(id), b"changed")
        # A scan over so many changes sends them to the server, and holds them back no longer.
        txn.scan(keys.HELD)
        return found, {txn.get(keys.held(id)) for id in ids}

    assert direct.write(change, ids) == ({"id 7": b"input"}, {b"changed"})

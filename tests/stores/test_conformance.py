"""The rules of the store interface, on every store."""

import copy
import queue
import random
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import lmdb
import pytest

from trio_durable._records import keys
from trio_durable._records.execution import Calls, Execution, Route, Status
from trio_durable._stores import damage
from trio_durable._stores.cipher import Cipher
from trio_durable._stores.interface import MAX_KEY_BYTES, ORPHANS, WORK, topic_of
from trio_durable._stores.lmdb import LmdbStore

ROUTE = Route("default", "work", 1)
WAIT = 20


def sample(id, number=0, **fields):
    """A queued execution on `ROUTE`, whose serial and ticket follow ``number``."""
    usual = {
        "serial": number.to_bytes(8) + b"salt",
        "ticket": number,
        "token": b"token",
        "priority": 2,
        "status": Status.QUEUED,
        "created_at": 1.5,
        "starts_at": 1.5,
        "updated_at": 1.5,
    }
    return Execution(id=id, **(usual | ROUTE._asdict() | fields))


def add(store, *executions):
    def change(txn):
        for execution in executions:
            txn.execution(execution.id)
            txn.save(copy.copy(execution))

    store.write(change, [execution.id for execution in executions])


def put(store, items):
    store.write(lambda txn: [txn.put(key, value) for key, value in items.items()])


def ids(executions):
    return [execution.id for execution in executions]


def queues(txn, routes=(ROUTE,), limit=1000):
    found = {priority: ids(lane) for priority, lane in txn.queued(routes, limit).items()}
    return {priority: lane for priority, lane in found.items() if lane}


def increment(txn, key=b"n"):
    value = int(txn.get(key) or 0) + 1
    txn.put(key, b"%d" % value)
    return value


class Ear:
    """Collects what a store reports."""

    def __init__(self, store):
        self.topics = set()
        self._reports = queue.SimpleQueue()
        store.listen(self._reports.put)

    def until(self, *topics):
        while not self.topics >= set(topics):
            self.topics |= self._reports.get(timeout=WAIT)
        return self.topics


def open_at(place):
    if place.startswith("postgresql://"):
        from trio_durable._stores.postgres import PostgresStore

        return PostgresStore(place, upgrade=Cipher())
    return LmdbStore(place)


def run_elsewhere(place, code):
    """Run code on ``store`` in another process, and give what it prints."""
    module, name = ("postgres", "PostgresStore") if "://" in place else ("lmdb", "LmdbStore")
    opening = f"from trio_durable._stores.{module} import {name}\nstore = {name}({place!r})\n"
    command = [sys.executable, "-c", opening + code]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=WAIT).stdout.strip()


@pytest.fixture(params=["lmdb", "postgres"])
def place(request, tmp_path):
    if request.param == "lmdb":
        return str(tmp_path / "store")
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def store(place):
    with closing(open_at(place)) as store:
        yield store


def test_a_new_store_is_empty(store):
    found = store.read(lambda r: (r.execution("a"), r.executions(limit=9), r.scan(b""), r.counts()))
    assert found == (None, [], [], dict.fromkeys(Status, 0))


def test_what_is_written_outlives_the_store(place):
    execution = sample("naïve ☃ '; --", 1, error="a\0b", deadline=2.5, calls=Calls((1, 2)))
    with closing(open_at(place)) as store:
        add(store, execution)
        put(store, {b"\0\xff": b"\0", b"empty": b""})
    with closing(open_at(place)) as store:
        assert store.read(lambda r: r.execution(execution.id)) == execution
        values = store.read(lambda r: r.get_many([b"empty", b"absent", b"\0\xff", b"empty"]))
        assert values == [b"", None, b"\0", b""]


def test_the_longest_keys_ids_and_names_fit(store):
    execution = sample("é" * 128, function="f" * 256, target="t" * 256)
    key = b"\xff" * MAX_KEY_BYTES
    add(store, execution)
    put(store, {key: b"v"})
    assert store.write(lambda txn: queues(txn, [execution.route])) == {2: [execution.id]}
    assert store.read(lambda r: r.scan(b"")) == [(key, b"v")]


def test_a_longer_key_is_refused(store):
    with pytest.raises(ValueError, match="400 bytes"):
        put(store, {b"k" * (MAX_KEY_BYTES + 1): b""})


def test_a_large_value_comes_back_whole(store):
    items = {b"a": random.Random(0).randbytes(1 << 20) * 17, b"b": b"small"}
    put(store, items)
    assert dict(store.read(lambda r: r.scan(b""))) == items


def test_a_change_that_raises_stores_nothing(store):
    def change(txn):
        txn.execution("a")
        txn.save(sample("a"))
        for n in range(100):
            txn.put(b"%d" % n, b"v")
        txn.scan(b"")
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        store.write(change)
    assert store.read(lambda r: (r.execution("a"), r.scan(b""))) == (None, [])
    assert not any(store.read(lambda r: r.counts()).values())


def test_an_execution_is_one_object_throughout_a_transaction(store):
    add(store, sample("a"))

    def change(txn):
        first = txn.execution("a")
        return first is txn.execution("a") is next(txn.queued([ROUTE], 1)[2])

    assert store.write(change)


def test_a_change_that_is_not_saved_is_not_stored(store):
    add(store, sample("a"))

    def change(txn):
        txn.execution("a").epoch = 7
        txn.put(b"k", b"v")

    store.write(change)
    assert store.write(lambda txn: txn.execution("a").epoch) == 0


def test_an_execution_is_stored_as_it_stands_at_the_commit(store):
    def change(txn):
        txn.execution("a")
        txn.save(execution := sample("a"))
        execution.epoch = 7

    store.write(change)
    assert store.read(lambda r: r.execution("a").epoch) == 7


def test_a_reader_sees_one_moment(store):
    put(store, {b"n": b"1"})

    def query(reader):
        before = reader.get(b"n")
        with ThreadPoolExecutor() as pool:
            pool.submit(store.write, increment).result(WAIT)
        return before, reader.get(b"n")

    before, after = store.read(query)
    assert before == after
    assert int(store.read(lambda r: r.get(b"n"))) == int(before) + 1


def test_a_reader_neither_waits_for_a_write_nor_sees_it_early(store):
    add(store, sample("a"))

    def change(txn):
        txn.remove(txn.execution("a"))
        with ThreadPoolExecutor() as pool:
            return pool.submit(store.read, lambda r: r.execution("a")).result(WAIT)

    assert store.write(change) == sample("a")


def test_many_threads_read_at_once(store):
    put(store, {b"%d" % n: b"%d" % n for n in range(200)})
    with ThreadPoolExecutor(16) as pool:
        values = pool.map(lambda n: store.read(lambda r: r.get(b"%d" % n)), range(200))
        assert list(map(int, values)) == list(range(200))


def test_a_scan_keeps_to_its_prefix(store):
    keys = [b"a", b"a\xfe", b"a\xff", b"a\xff\0", b"a\xff\xff", b"b"]
    put(store, dict.fromkeys(keys, b""))

    def scan(**options):
        return [key for key, _ in store.read(lambda r: r.scan(b"a\xff", **options))]

    assert scan() == [b"", b"\0", b"\xff"]
    assert scan(after=b"") == [b"\0", b"\xff"]
    assert scan(after=b"", limit=1) == [b"\0"]
    assert scan(limit=0) == []


def test_a_range_can_be_drained_an_item_at_a_time(store):
    put(store, {b"q" + n.to_bytes(2): b"" for n in range(200)})

    def drain(txn):
        drained = []
        while head := txn.scan(b"q", limit=1):
            txn.delete(b"q" + head[0][0])
            drained.append(int.from_bytes(head[0][0]))
        return drained

    assert store.write(drain) == list(range(200))
    assert store.read(lambda r: r.scan(b"")) == []


def test_a_prefix_of_ids_is_plain_text(store):
    add(store, *[sample(id, n) for n, id in enumerate(["a%b", "axb", "a_", "A%"])])
    assert ids(store.read(lambda r: r.executions(limit=9, prefix="a%"))) == ["a%b"]


def test_a_long_queue_comes_in_ticket_order_across_routes(store):
    routes = [ROUTE, ROUTE._replace(version=2), ROUTE._replace(target="other")]
    add(store, *[sample(str(n), n, **routes[n % 3]._asdict()) for n in range(2400)])
    expected = [str(n) for n in range(2400) if n % 3 != 2]
    assert store.write(lambda txn: queues(txn, routes[:2], 1500)) == {2: expected[:1500]}


def test_executions_may_be_changed_as_they_are_taken_from_the_queue(store):
    add(store, *[sample(str(n), n) for n in range(50)])

    def claim(txn):
        for execution in txn.queued([ROUTE], 40)[2]:
            execution.status, execution.owner = Status.RUNNING, "0" * 16
            txn.save(execution)
        return queues(txn)

    assert store.write(claim) == store.write(queues) == {2: [str(n) for n in range(40, 50)]}


def spoil_record(request, place, id):
    """Replace an execution's record in a closed store with bytes that aren't one."""
    if "://" in place:
        command = f"UPDATE {place.rpartition('=')[2]}.executions SET record = 'junk' WHERE id = %s"
        request.getfixturevalue("postgres_cluster").sql(command, [id])
    else:
        with lmdb.open(place) as env, env.begin(write=True) as txn:
            txn.put(b"e" + id.encode(), b"junk")


OWNED = {"status": Status.RUNNING, "owner": "0" * 16}


@pytest.mark.parametrize(
    ("state", "serve"),
    [
        ({}, lambda txn: queues(txn)[2]),
        (OWNED, lambda txn: ids(txn.owned_by("0" * 16))),
        (OWNED, lambda txn: ids(txn.orphans())),
    ],
    ids=["queued", "owned_by", "orphans"],
)
def test_a_damaged_record_becomes_a_stand_in_and_stops_no_other(
    request, place, state, serve, caplog
):
    damage.report.cache_clear()
    first, harmed, last = (sample(id, number, **state) for number, id in enumerate("abc"))
    with closing(open_at(place)) as store:
        add(store, first, harmed, last)
        put(store, {keys.of(harmed.serial, keys.JOURNAL + keys.number(7)): b"chunk"})
    spoil_record(request, place, "b")
    with closing(open_at(place)) as store:
        stand_in = store.read(lambda r: r.execution("b"))
        assert damage.is_stand_in(stand_in) and stand_in.status is Status.BLOCKED
        assert (stand_in.serial, stand_in.position) == (harmed.serial, 7)
        assert re.search("damaged.*terminate", stand_in.blocked_reason)
        for prefix, expected in [("", [first, stand_in, last]), ("b", [stand_in])]:
            assert store.read(lambda r, p=prefix: r.executions(limit=9, prefix=p)) == expected

        assert store.write(serve) == store.write(serve) == ["a", "c"]
        assert store.read(lambda r: r.executions(limit=9, status=Status.BLOCKED)) == [stand_in]
        assert store.read(lambda r: r.get(keys.of(harmed.serial, damage.ORIGINAL))) == b"junk"

        store.write(lambda txn: txn.remove(txn.execution("b")))
        assert store.read(lambda r: r.executions(limit=9)) == [first, last]
        assert store.read(lambda r: r.counts()) == dict.fromkeys(Status, 0) | {first.status: 2}
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_workers_have_distinct_names_of_sixteen_hex_digits(store):
    names = {store.register() for _ in range(3)}
    assert len(names) == 3
    assert all(re.fullmatch("[0-9a-f]{16}", name) for name in names)


def test_only_an_unregistered_workers_executions_are_orphans(store):
    stays, goes = store.register(), store.register()
    add(store, sample("a", 1, status=Status.RUNNING, owner=stays))
    add(store, sample("b", 2, status=Status.RUNNING, owner=goes))
    assert store.write(lambda txn: txn.orphans()) == []
    store.unregister(goes)
    assert ids(store.write(lambda txn: txn.orphans())) == ["b"]
    assert store.write(lambda txn: txn.dead_workers([stays, goes])) == {goes}
    assert store.workers() == {stays}


def test_unregistering_never_raises(place):
    with closing(open_at(place)) as store:
        worker = store.register()
        store.unregister(worker)
        store.unregister(worker)
        store.unregister("0" * 16)
        last = store.register()
    assert store.unregister(last) is None


def test_a_killed_workers_executions_are_reported_and_orphaned(place, store):
    ear = Ear(store)
    store.register()
    brief = place + "&lease=0.3" if "://" in place else place
    code = "import os\nprint(store.register(), flush=True)\nos.kill(os.getpid(), 9)"
    add(store, sample("a", status=Status.RUNNING, owner=run_elsewhere(brief, code)))
    ear.until(ORPHANS)
    assert ids(store.write(lambda txn: txn.orphans())) == ["a"]


def test_only_committed_topics_are_announced_and_only_to_others(place, store):
    ear = Ear(store)
    own, lost, last = map(topic_of, ["own", "lost", "last"])
    store.write(lambda txn: (txn.put(b"k", b""), txn.topics.add(own)))
    code = f"""
import contextlib
with contextlib.suppress(ZeroDivisionError):
    store.write(lambda txn: (txn.put(b"k", b"1"), txn.topics.add({lost}), 1 / 0))
store.write(lambda txn: txn.topics.add({WORK}))
store.write(lambda txn: (txn.put(b"k", b"2"), txn.topics.add({last})))
store.close()
"""
    run_elsewhere(place, code)
    assert ear.until(WORK, last) - {ORPHANS} == {WORK, last}


@pytest.mark.parametrize(
    "guard", ["txn.lock(b'name')", "txn.execution('stored')", "txn.execution('absent')"]
)
@pytest.mark.slow
def test_a_lock_guards_other_keys_across_processes(place, store, guard):
    add(store, sample("stored"))
    code = f"""
import time
def change(txn):
    {guard}
    value = int(txn.get(b"n") or 0)
    time.sleep(0.001)
    txn.put(b"n", b"%d" % (value + 1))
store.write(lambda txn: txn.put(b"ready" + txn.tickets.salt, b""))
while len(store.read(lambda reader: reader.scan(b"ready"))) < 2:
    time.sleep(0.001)
for _ in range(40):
    store.write(change)
store.close()
"""
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_elsewhere, [place] * 2, [code] * 2))
    assert store.read(lambda r: r.get(b"n")) == b"80"


def test_a_free_name_can_be_tried_again_and_again(store):
    assert store.write(lambda txn: txn.try_lock(b"n") and txn.try_lock(b"n"))
    assert store.write(lambda txn: txn.try_lock(b"n"))


def test_views_carry_the_stores_clock(store):
    moments = [store.now(), store.read(lambda r: r.now), store.write(lambda t: t.now), store.now()]
    assert moments == sorted(moments)
    assert moments[0] == pytest.approx(time.time(), abs=WAIT)


def test_tickets_rise_from_one_transaction_to_the_next(store):
    tickets = [store.write(lambda txn: txn.tickets.take(1.0)) for _ in range(3)]
    assert tickets == sorted(set(tickets))


def test_closing_stops_the_stores_threads(place):
    before = set(threading.enumerate())
    with closing(open_at(place)) as store:
        Ear(store)
        store.register()
    assert set(threading.enumerate()) <= before


class Model:
    """The interface's meaning, in two dictionaries."""

    def __init__(self, dead):
        self.records, self.items, self.dead = {}, {}, dead

    def execution(self, id):
        return self.records.get(id)

    def execution_many(self, ids):
        return list(map(self.execution, ids))

    def save(self, execution):
        self.records[execution.id] = execution

    def remove(self, execution):
        del self.records[execution.id]

    def executions(self, *, limit, status, prefix, after, newest_first):
        def order(id, serial):
            return id.encode() if prefix else serial

        found = sorted(self.records.values(), key=lambda e: order(e.id, e.serial))
        if after and newest_first:
            found = [e for e in found if order(e.id, e.serial) < order(*after)]
        elif after:
            found = [e for e in found if order(e.id, e.serial) > order(*after)]
        found = [e for e in found if status in (None, e.status)]
        found = [e for e in found if e.id.startswith(prefix)]
        return found[:: -1 if newest_first else 1][:limit]

    def counts(self):
        return {each: sum(e.status == each for e in self.records.values()) for each in Status}

    def get(self, key):
        return self.items.get(key)

    def get_many(self, keys):
        return list(map(self.get, keys))

    def scan(self, prefix, *, after=None, limit=None, backwards=False):
        under = [(k[len(prefix) :], v) for k, v in self.items.items() if k.startswith(prefix)]
        if after is not None:
            under = [(k, v) for k, v in under if (k < after if backwards else k > after)]
        return sorted(under, reverse=backwards)[:limit]

    def salvage_many(self, wanted):
        return [self.scan(prefix, limit=limit) for prefix, limit in wanted]

    def put(self, key, value):
        self.items[key] = value

    def delete(self, key):
        self.items.pop(key, None)

    def clear(self, prefix, limit=None):
        return len([self.delete(prefix + key) for key, _ in self.scan(prefix, limit=limit)])

    def queued(self, routes, limit):
        lanes = {}
        for each in sorted(self.records.values(), key=lambda e: e.ticket):
            if each.status == Status.QUEUED and each.route in routes:
                lanes.setdefault(each.priority, []).append(each)
        return {priority: iter(lane[:limit]) for priority, lane in lanes.items()}

    def owned_by(self, worker):
        return [each for each in self.records.values() if each.owner == worker]

    def orphans(self):
        return self.owned_by(self.dead)


IDS = [a + b for a in ("a", "b", "é", "\U0001f600") for b in ("", "a", "Z", "/1", "\uffff")]
ROUTES = [Route(t, f, v) for t in ("default", "gpu") for f in ("f", "ff") for v in (0, 1)]


def random_key(rng, shortest=1):
    return bytes(rng.choices(b"\0ab\xff", k=rng.randint(shortest, shortest + 2)))


def random_query(rng, view):
    limit = rng.choice([1, 3, 100])
    match rng.randrange(6):
        case 0:
            return view.execution(rng.choice(IDS)), view.execution_many(rng.choices(IDS, k=3))
        case 1:
            return view.counts()
        case 2:
            return view.get(random_key(rng)), view.get_many([random_key(rng) for _ in range(3)])
        case 3:
            after = rng.choice([None, random_key(rng, 0)])
            options = {"limit": rng.choice([None, limit]), "backwards": rng.random() < 0.3}
            return view.scan(random_key(rng, 0), after=after, **options)
        case 4:
            return view.salvage_many([(random_key(rng, 0), limit), (random_key(rng), None)])
    mark = view.execution(rng.choice(IDS))
    return view.executions(
        limit=limit,
        status=rng.choice([None, None, Status.QUEUED, Status.RUNNING, Status.RESOLVED]),
        prefix=rng.choice(["", "", "a", "é", "a/"]),
        after=(mark.id, mark.serial) if mark and rng.random() < 0.5 else None,
        newest_first=rng.random() < 0.5,
    )


def random_save(rng, txn, number, workers):
    id = rng.choice(IDS)
    execution = txn.execution(id) or sample(id, number, **rng.choice(ROUTES)._asdict())
    execution.status = rng.choice([*Status, Status.RUNNING, *[Status.QUEUED] * 5])
    execution.owner = rng.choice(workers) if execution.status == Status.RUNNING else None
    execution.priority, execution.ticket = rng.randrange(3), number
    execution.version = rng.randrange(2)
    txn.save(execution)


def random_change(rng, txn, number, workers):
    match rng.randrange(14):
        case 0 | 1 | 2:
            random_save(rng, txn, number, workers)
        case 3:
            if execution := txn.execution(rng.choice(IDS)):
                txn.remove(execution)
        case 4:
            for _ in range(rng.choice([1, 1, 80])):
                txn.put(random_key(rng), rng.randbytes(rng.randrange(3)))
        case 5:
            txn.delete(random_key(rng))
        case 6:
            return txn.clear(random_key(rng, 0), rng.choice([None, 1, 3]))
        case 7 | 8:
            return queues(txn, rng.sample(ROUTES, rng.randrange(9)), rng.choice([1, 2, 50]))
        case 9:
            return sorted(ids(txn.owned_by(rng.choice(workers)))), sorted(ids(txn.orphans()))
        case _:
            return random_query(rng, txn)


@pytest.mark.parametrize("seed", range(3))
def test_a_store_agrees_with_the_model(store, seed):
    workers = [store.register() for _ in range(3)]
    store.unregister(workers[0])
    model = Model(dead=workers[0])
    for batch in range(60):

        def change(txn, batch=batch):
            rng = random.Random(f"{seed} {batch}")
            numbers = range(batch * 100, batch * 100 + rng.randrange(40))
            return [copy.deepcopy(random_change(rng, txn, n, workers)) for n in numbers]

        def query(reader, batch=batch):
            rng = random.Random(f"{seed} {batch}")
            return [random_query(rng, reader) for _ in range(10)]

        if batch % 10 == 9:
            with suppress(ZeroDivisionError):
                store.write(lambda txn, change=change: (change(txn), 1 / 0))
        else:
            assert store.write(change, IDS[batch % 20 :: 3]) == change(model)
        assert store.read(query) == query(model)

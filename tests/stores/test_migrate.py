"""Copying LMDB into PostgreSQL."""

import tracemalloc
from contextlib import closing

import pytest

from trio_durable._errors import StoreError
from trio_durable._records.execution import Status
from trio_durable._stores.bulk import migrate

from .test_conformance import add, ids, open_at, put, queues, sample

COUNT = 1200


def contents(store):
    return store.read(lambda r: (r.executions(limit=10**6), r.scan(b""), r.counts()))


def is_empty(store):
    return contents(store) == ([], [], dict.fromkeys(Status, 0))


@pytest.fixture
def source(tmp_path):
    with closing(open_at(str(tmp_path / "source"))) as store:
        worker = store.register()
        statuses = [Status.QUEUED, Status.SUSPENDED, Status.RESOLVED]
        add(store, *[sample(str(n), n, status=statuses[n % 3]) for n in range(1, COUNT)])
        add(store, sample("in flight", status=Status.RUNNING, owner=worker))
        put(store, {n.to_bytes(2): bytes(n % 7) for n in range(COUNT)})
        store.unregister(worker)
        yield store


@pytest.fixture
def destination(postgres_url):
    with closing(open_at(postgres_url)) as store:
        yield store


def test_everything_is_copied_and_the_source_is_unchanged(source, destination):
    before = contents(source)
    assert migrate(source, destination) == COUNT
    assert contents(destination) == contents(source) == before


def test_work_in_flight_can_go_on(source, destination):
    migrate(source, destination)
    assert destination.write(queues) == source.write(queues) != {}
    assert ids(destination.write(lambda txn: txn.orphans())) == ["in flight"]


def test_progress_runs_from_nothing_to_the_total(source, destination):
    reports = []
    migrate(source, destination, lambda *report: reports.append(report))
    assert reports == [(0, COUNT), (1000, COUNT), (COUNT, COUNT)]


def test_live_workers_are_refused(source, destination):
    source.register()
    with pytest.raises(StoreError, match="live workers"):
        migrate(source, destination)
    assert is_empty(destination)


def test_a_worker_that_starts_meanwhile_undoes_the_copy(source, destination):
    with pytest.raises(StoreError, match="live workers"):
        migrate(source, destination, lambda *_: source.register())
    assert is_empty(destination)


@pytest.mark.parametrize("fill", [lambda s: add(s, sample("a")), lambda s: put(s, {b"k": b""})])
def test_a_destination_that_holds_anything_is_refused(source, destination, fill):
    fill(destination)
    before = contents(destination)
    with pytest.raises(StoreError, match="isn't empty"):
        migrate(source, destination)
    assert contents(destination) == before


def test_stores_of_the_wrong_kind_are_refused(source, destination):
    with pytest.raises(StoreError, match="must be an LMDB store"):
        migrate(destination, source)
    with pytest.raises(StoreError, match="must be a postgresql"):
        migrate(source, source)


def test_an_interrupted_copy_leaves_nothing(source, destination):
    def interrupt(copied, total):
        if copied:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        migrate(source, destination, interrupt)
    assert is_empty(destination)


def test_a_lost_connection_starts_the_copy_again(source, postgres_url, postgres_proxy):
    reports = []

    def cut_once(copied, total):
        reports.append(copied)
        if len(reports) == 2:
            postgres_proxy.disconnect()

    with closing(open_at(postgres_proxy.route(postgres_url))) as destination:
        assert migrate(source, destination, cut_once) == COUNT
        assert contents(destination) == contents(source)
    assert reports.count(0) == 2


def test_the_store_is_never_all_in_memory(source, destination):
    put(source, {b"big %d" % n: bytes(100_000) for n in range(400)})
    tracemalloc.start()
    try:
        migrate(source, destination)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20_000_000


def test_a_damaged_value_stops_the_copy(tmp_path, destination):
    with closing(open_at(str(path := tmp_path / "damaged"))) as store:
        put(store, {b"key": b"a distinctive value"})
    data = (path / "data.mdb").read_bytes()
    (path / "data.mdb").write_bytes(data.replace(b"distinctive", b"DISTINCTIVE"))
    with closing(open_at(str(path))) as store, pytest.raises(StoreError, match="checksum"):
        migrate(store, destination)
    assert is_empty(destination)

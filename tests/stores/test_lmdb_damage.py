"""Damage to one value, record or index entry stays with it."""

import lmdb
import pytest
import trio

import trio_durable as durable
from trio_durable._records.execution import Status
from trio_durable._stores.damage import is_stand_in, report
from trio_durable._stores.interface import Damaged
from trio_durable._stores.lmdb import layout

from .test_lmdb_support import add, execution, get, opened, put

DEAD = "0" * 16
RECORDS = [execution(1), execution(2), execution(3, owner=DEAD), execution(4, owner=DEAD)]


@pytest.fixture
def path(tmp_path):
    report.cache_clear()
    with opened(tmp_path) as store:
        add(store, *RECORDS)
        for key in (b"a1", b"a2", b"a3"):
            put(store, key, b"value")
    return tmp_path


def flip(path, key, at=0):
    with lmdb.open(str(path)) as env, env.begin(write=True) as txn:
        value = bytearray(txn.get(key))
        value[at] ^= 1
        txn.put(key, value)


def move(path, key, new_key=None):
    with lmdb.open(str(path)) as env, env.begin(write=True) as txn:
        value = txn.pop(key)
        if new_key:
            txn.put(new_key, value)


def serve(txn):
    """The ids that a worker would claim and recover."""
    queued = [each.id for lane in txn.queued([RECORDS[0].route], 9).values() for each in lane]
    return queued + sorted(each.id for each in txn.orphans())


def assert_indexes_agree_with_records(path):
    with opened(path) as store:
        records = store.read(lambda view: view.executions(limit=9, prefix="x"))
        counts = store.read(lambda view: view.counts())
    assert counts == {status: sum(each.status is status for each in records) for status in Status}
    with lmdb.open(str(path)) as env, env.begin() as txn:
        found = {key for key, _ in txn.cursor() if key[:1] in b"oqs"}
    assert found == {key for each in records for key in layout.index_keys(each)}


def test_a_damaged_value_raises_alone_and_can_be_deleted(path, caplog):
    flip(path, b"ka2")

    def change(txn):
        for query in (lambda: txn.get(b"a2"), lambda: txn.scan(b"a")):
            with pytest.raises(Damaged, match="checksum"):
                query()
        assert txn.salvage(b"a") == [(b"1", b"value"), (b"2", None), (b"3", b"value")]
        assert txn.salvage(b"a", after=b"1", limit=1) == [(b"2", None)]
        txn.delete(b"a2")

    with opened(path) as store:
        with pytest.raises(Damaged):
            get(store, b"a2")
        store.write(change)
        assert store.read(lambda view: view.scan(b"a")) == [(b"1", b"value"), (b"3", b"value")]
    assert len(caplog.records) == 1


@pytest.mark.parametrize("id", ["x1", "x3"])
@pytest.mark.parametrize(
    "at", [0, 4, 12, 40, -1], ids=["header", "id", "serial", "field", "checksum"]
)
def test_a_flipped_bit_anywhere_in_a_record_blocks_only_its_execution(path, id, at):
    flip(path, b"e" + id.encode(), at)
    with opened(path) as store:
        assert store.write(serve) == [each.id for each in RECORDS if each.id != id]
        [blocked] = store.read(lambda view: view.executions(limit=9, status=Status.BLOCKED))
    assert (blocked.id, blocked.serial) == (id, int(id[1]).to_bytes(12))
    assert_indexes_agree_with_records(path)


@pytest.mark.parametrize("id", ["x1", "x3"])
def test_a_lost_record_that_a_worker_would_serve_gets_a_stand_in(path, id):
    move(path, b"e" + id.encode())
    with opened(path) as store:
        assert len(store.read(lambda view: view.executions(limit=9))) == 3
        assert store.write(serve) == [each.id for each in RECORDS if each.id != id]
        assert is_stand_in(store.read(lambda view: view.execution(id)))
    assert_indexes_agree_with_records(path)


@pytest.mark.parametrize("key", [b"c", *[layout.index_keys(RECORDS[n])[0] for n in (0, 2)]])
def test_damaged_counts_and_listings_are_made_up_from_the_rest(path, key, caplog):
    flip(path, key)
    with opened(path) as store:
        assert store.read(lambda view: view.executions(limit=9)) == RECORDS
        assert store.write(serve) == ["x1", "x2", "x3", "x4"]
    assert_indexes_agree_with_records(path)
    assert len(caplog.records) == 1


@pytest.mark.parametrize("number", [0, 2], ids=["queue", "owner"])
def test_an_index_entry_with_a_damaged_key_is_put_back(path, number):
    key = layout.index_keys(RECORDS[number])[-1]
    move(path, key, key[:20] + b"\1" + key[21:])
    with opened(path) as store:
        store.write(serve)
        assert store.write(serve) == ["x1", "x2", "x3", "x4"]
    assert_indexes_agree_with_records(path)


@durable.function
async def echo(number: int) -> int:
    return number


async def test_the_queue_runs_past_a_damaged_record_which_can_then_be_removed(tmp_path):
    async with durable.open_engine(tmp_path) as engine:
        for number in range(20):
            await engine.start(f"j{number}", echo, number)
    flip(tmp_path, b"ej7", 10)
    async with durable.open_engine(tmp_path, [echo]) as engine:
        with trio.fail_after(60):
            for number in set(range(20)) - {7}:
                assert await (await engine.get(f"j{number}")).result() == number
            with pytest.raises(durable.Blocked, match=r"damaged.*terminate"):
                await (await engine.get("j7")).result()
        await engine.terminate("j7")
        assert await engine.purge(older_than=0) == 20
    with lmdb.open(str(tmp_path)) as env, env.begin() as txn:
        assert not [key for key, _ in txn.cursor() if key.startswith((b"e", b"ke", b"q", b"s"))]

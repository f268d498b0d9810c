"""The buffers, cache and indexes of a transaction, against a plain model."""

import random
from contextlib import suppress

import pytest
from msgspec.structs import replace

from trio_durable._records.execution import Route, Status
from trio_durable._records.keys import KEYRING
from trio_durable._stores.interface import MAX_KEY_BYTES

from .test_lmdb_support import add, execution, get, opened, put

IDS = [first + second for first in "abé" for second in ("", "a", "b", "ab", "\0")]
KEYS = [first + second for first in (b"", b"a", b"\xff") for second in (b"", b"\0", b"b", b"\xff")]
KEYS.append(KEYRING)
ROUTES = [Route("default", function, 1) for function in "fgh"]


@pytest.fixture
def store(tmp_path):
    with opened(tmp_path, throwaway=True) as store:
        yield store


class Model:
    """Does one random thing to a transaction and to two dictionaries, and compares them."""

    def __init__(self, random, rows, items):
        self.random, self.rows, self.items = random, dict(rows), dict(items)

    def save(self, txn):
        pick = self.random.choice
        id = pick(IDS)
        row = txn.execution(id)
        assert row == self.rows.get(id)
        row = row or execution(self.random.getrandbits(60), id=id, function=pick("fgh"))
        row.position += 1
        if pick([True, False]):
            row.status = pick([*Status, Status.QUEUED, Status.QUEUED, Status.RUNNING])
            row.owner = pick("vw") if row.status is Status.RUNNING else None
            row.priority, row.ticket = pick([0, 10]), self.random.getrandbits(60)
        txn.save(row)
        self.rows[id] = replace(row)

    def remove(self, txn):
        if row := txn.execution(self.random.choice(IDS)):
            txn.remove(row)
            del self.rows[row.id]

    def claim(self, txn):
        routes, limit = self.random.sample(ROUTES, 2), self.random.randint(1, 3)
        lanes = txn.queued(routes, limit)
        for priority in (0, 10):
            expected = [
                row
                for row in sorted(self.rows.values(), key=lambda row: row.ticket)
                if (row.status, row.priority) == (Status.QUEUED, priority) and row.route in routes
            ]
            for row, wanted in zip(lanes.get(priority, ()), expected[:limit], strict=True):
                assert row == wanted
                if self.random.random() < 0.5:
                    row.status, row.owner = Status.RUNNING, "w"
                    txn.save(row)
                    self.rows[row.id] = replace(row)
                if self.random.random() < 0.2:
                    self.count(txn)

    def find_orphans(self, txn):
        owned = {id: row for id, row in self.rows.items() if row.owner}
        assert {row.id: row for row in txn.orphans()} == owned

    def put(self, txn):
        key = self.random.choice(KEYS)
        self.items[key] = self.random.randbytes(self.random.randrange(3))
        txn.put(key, self.items[key])

    def delete(self, txn):
        key = self.random.choice(KEYS)
        self.items.pop(key, None)
        txn.delete(key)

    def clear(self, txn):
        prefix, limit = self.random.choice(KEYS), self.random.choice([None, 0, 1])
        keys = sorted(key for key in self.items if key.startswith(prefix))[:limit]
        assert txn.clear(prefix, limit) == len(keys)
        for key in keys:
            del self.items[key]

    def scan(self, view):
        prefix, after = self.random.choice(KEYS), self.random.choice([None, b"", b"a"])
        assert view.get(prefix) == self.items.get(prefix)
        assert view.scan(prefix, after=after) == sorted(
            (key[len(prefix) :], value)
            for key, value in self.items.items()
            if key.startswith(prefix) and (after is None or key > prefix + after)
        )

    def count(self, view):
        statuses = [row.status for row in self.rows.values()]
        assert view.counts() == {status: statuses.count(status) for status in Status}

    def list(self, view):
        pick = self.random.choice
        status = pick([None, pick([*Status])])
        prefix, backwards, limit = pick(["", "a", "é"]), pick([True, False]), pick([2, 99])
        last = pick([None, pick([None, *self.rows.values()])])
        order = (lambda row: row.id.encode()) if prefix else (lambda row: row.serial)
        expected = [
            row
            for row in sorted(self.rows.values(), key=order, reverse=backwards)
            if status in (None, row.status)
            if row.id.startswith(prefix)
            if last is None or (order(row) < order(last) if backwards else order(row) > order(last))
        ]
        assert expected[:limit] == view.executions(
            limit=limit,
            status=status,
            prefix=prefix,
            after=last and (last.id, last.serial),
            newest_first=backwards,
        )

    def query(self, view):
        for check in (self.scan, self.count, self.list, self.list):
            check(view)

    def change(self, txn):
        actions = [self.save, self.claim, self.put] * 4 + [self.save] * 6
        actions += [self.remove, self.find_orphans, self.delete, self.clear, self.scan, self.list]
        for action in self.random.choices(actions, k=self.random.randrange(12)):
            action(txn)
        if self.random.random() < 0.1:
            self.count(txn)
            raise InterruptedError


@pytest.mark.parametrize("seed", range(5))
def test_random_transactions_agree_with_a_model(store, seed):
    model = Model(random.Random(seed), {}, {})
    for _ in range(600):
        attempt = Model(model.random, model.rows, model.items)
        with suppress(InterruptedError):
            store.write(attempt.change)
            model = attempt
        store.read(model.query)


def test_a_change_to_an_execution_that_is_not_saved_is_forgotten(store):
    kept = execution(1, owner="w")
    add(store, kept)
    kept.position = 1
    store.write(lambda txn: setattr(txn.execution("x1"), "epoch", 1))
    assert store.write(lambda txn: txn.execution("x1")) == execution(1, owner="w")


def test_changes_that_cancel_out_leave_the_file_alone(store, tmp_path):
    def change(txn):
        txn.put(b"key", b"value")
        txn.delete(b"key")
        txn.save(txn.execution("x1"))

    add(store, execution(1))
    before = (tmp_path / "data.mdb").read_bytes()
    store.write(change)
    assert (tmp_path / "data.mdb").read_bytes() == before


def test_the_longest_names_and_keys_fit(store):
    name = "é" * 128
    longest = execution(1, id=name, function=name, target=name, version=2**62, ticket=2**63)
    add(store, longest)
    put(store, b"k" * MAX_KEY_BYTES, b"value")
    assert store.write(lambda txn: list(txn.queued([longest.route], 1)[5])) == [longest]
    assert get(store, b"k" * MAX_KEY_BYTES) == b"value"


def test_looking_for_an_impossibly_long_id_finds_nothing(store):
    assert store.read(lambda view: view.execution("x" * 5000)) is None
    assert store.read(lambda view: view.executions(limit=1, prefix="x" * 5000)) == []


def test_the_file_stops_growing_under_steady_churn(store, tmp_path):
    def churn(txn):
        for number in range(step * 20, step * 20 + 20):
            txn.execution(f"x{number}")
            txn.save(execution(number))
            txn.put(number.to_bytes(8), bytes(number % 7 * 1000))
            if old := txn.execution(f"x{number - 500}"):
                txn.remove(old)
                txn.delete((number - 500).to_bytes(8))

    sizes = []
    for step in range(1000):  # noqa: B007
        store.write(churn)
        sizes.append((tmp_path / "data.mdb").stat().st_size)
    assert sizes[-1] < sizes[300] * 1.1


def test_each_route_has_a_count_of_its_queue_and_its_longest_wait(tmp_path):
    with opened(tmp_path / "store") as store:
        add(store, execution(3, priority=1), execution(2), execution(7, function="g"))
        add(store, execution(1, owner="w"))
        for use in (store.read, store.write):
            assert use(lambda view: view.queues()) == {
                ("default", "f", 1): (2, 2e-9),
                ("default", "g", 1): (1, 7e-9),
            }

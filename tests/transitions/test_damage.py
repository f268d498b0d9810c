"""A damaged or missing neighbour stops nobody else."""

import pytest

from trio_durable import Conflict
from trio_durable._records import keys, requests
from trio_durable._records.execution import Status
from trio_durable._stores.damage import stand_in
from trio_durable._transitions import lifecycle, limiters
from trio_durable._transitions.rerun import fork

from .support import acquire, finish, items, record, start, start_child, write

DOOR = keys.LIMIT + keys.digest("door")
JUNK = b"\xc1"


def damage(txn, id):
    txn.save(stand_in(txn, id, txn.execution(id).serial, "is unreadable"))


def lose(txn, id):
    txn.remove(txn.execution(id))


def spoil(txn, prefix):
    key, _ = txn.scan(prefix, limit=1)[0]
    txn.put(prefix + key, JUNK)


def queue_up(txn):
    for id in "abc":
        start(txn, id)
        acquire(txn, id)


def holders(world):
    return world.store.read(lambda reader: limiters.usage(reader, "door").holders)


@pytest.mark.parametrize("harm", [damage, lose, lambda txn, _: spoil(txn, DOOR + keys.QUEUE)])
def test_a_permit_passes_over_a_damaged_waiter(world, harm):
    world.store.write(queue_up)
    world.store.write(lambda txn: harm(txn, "b"))
    world.store.write(lambda txn: finish(txn, "a"))
    assert holders(world) == ["c"]
    world.store.write(lambda txn: txn.execution("b") and lifecycle.terminate(txn, "b"))
    world.store.write(lambda txn: finish(txn, "c"))
    assert items(world, keys.LIMIT) == []


@pytest.mark.parametrize(
    "harm",
    [
        lambda txn: damage(txn, "a"),
        lambda txn: spoil(txn, DOOR + keys.LIMITER),
        lambda txn: spoil(txn, keys.of(txn.execution("a").serial, keys.CLEANUP)),
    ],
)
def test_terminating_a_holder_frees_its_permit_whatever_is_damaged(world, harm):
    world.store.write(queue_up)
    world.store.write(harm)
    world.store.write(lambda txn: lifecycle.terminate(txn, "a"))
    assert holders(world) == ["b"]


@pytest.mark.parametrize("harm", [damage, lose])
def test_a_family_goes_on_without_a_damaged_member(world, harm):
    def family(txn):
        start(txn, "top")
        for n, id in enumerate(["first", "second", "whole"]):
            start_child(txn, "top", id, f"0.{n}")
        start_child(txn, "first", "grandchild")

    world.store.write(family)
    world.store.write(lambda txn: [harm(txn, "first"), harm(txn, "second")])
    world.store.write(lambda txn: finish(txn, "grandchild"))
    world.store.write(lambda txn: write(txn, "top", requests.CancelChild(keys.reply("0.0"))))
    assert items(world, keys.of(record(world, "top").serial, keys.reply("0.0")))
    world.store.write(lambda txn: finish(txn, "top"))
    assert record(world, "whole").status is Status.CANCELLED


def test_a_tick_ends_although_its_schedule_is_damaged(world):
    world.store.write(lambda txn: start(txn, "tick", schedule="daily"))
    world.store.write(lambda txn: txn.put(keys.SCHEDULE + b"daily", JUNK))
    world.store.write(lambda txn: finish(txn, "tick"))
    assert record(world, "tick").status is Status.RESOLVED


def test_a_stand_in_never_runs_but_can_be_terminated(world):
    world.store.write(lambda txn: start(txn, "it"))
    world.store.write(lambda txn: damage(txn, "it"))
    world.store.write(lambda txn: spoil(txn, keys.of(txn.execution("it").serial, keys.JOURNAL)))
    world.store.write(lambda txn: [lifecycle.retry_blocked(txn, ["it"]), start(txn, "it")])
    world.store.write(lambda txn: lifecycle.cancel(txn, "it"))
    assert record(world, "it").status is Status.BLOCKED
    for change in (lifecycle.resume, lambda txn, id: fork(txn, id, "new", "0.1", b"")):
        with pytest.raises(Conflict, match="damaged"):
            world.store.write(lambda txn, change=change: change(txn, "it"))
    world.store.write(lambda txn: lifecycle.terminate(txn, "it"))
    assert record(world, "it").status is Status.CANCELLED

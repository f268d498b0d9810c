"""Checkpoints, and the runs of a progress stream."""

from trio_durable._records import keys
from trio_durable._records.journal import Called, Kind, OutcomeKind, Settled
from trio_durable._records.requests import Checkpoint, Publish
from trio_durable._transitions import lifecycle, queries

from .support import claim, items, record, start, write


def test_only_the_latest_checkpoint_is_kept_until_its_call_or_execution_ends(world):
    def saved():
        return world.store.read(lambda r: queries.saved(r, r.execution("it")).checkpoints)

    calls = [Called(0, id, Kind.STEP, "load", b"{}") for id in ("0.1", "0.2")]
    world.store.write(lambda txn: start(txn, "it"))
    world.store.write(lambda txn: write(txn, "it", entries=calls, open_calls=(1, 2)))
    for id, data in [("0.1", b"1"), ("0.2", b"2"), ("0.1", b"3")]:
        world.store.write(lambda txn, command=Checkpoint(id, data): write(txn, "it", command))  # noqa: B008
    assert record(world, "it").progress.has_saved and saved() == {"0.1": b"3", "0.2": b"2"}
    ended = [Settled(0, "0.1", 1, OutcomeKind.VALUE, b"0")]
    last = Checkpoint("0.1", b"4")
    world.store.write(lambda txn: write(txn, "it", last, entries=ended, open_calls=(2,)))
    assert saved() == {"0.2": b"2"}
    world.store.write(lambda txn: lifecycle.terminate(txn, "it"))
    assert items(world, keys.of(record(world, "it").serial, keys.SAVED)) == []


def test_a_run_rises_with_each_attempt_and_each_claim(world):
    def story(txn):
        start(txn, "it")
        write(txn, "it", Publish(b"0", "0.1", 1), Publish(b"0", "0.1", 1))
        write(txn, "it", Publish(b"0", "0.1", 1))
        claim(txn, "it")
        write(txn, "it", Publish(b"0", "0.1", 1), Publish(b"0", "0.1", 2), Publish(b"0", "0.2", 1))
        return [item.run for _, item in queries.stream(txn, "it", 0, 10)[1]]

    assert world.store.write(story) == [1, 1, 1, 2, 3, 1]

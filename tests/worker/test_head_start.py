"""The event loop waits for the writer thread to reach its flush, and for nothing longer."""

import threading
from contextlib import closing

from trio_durable._commit import shared_writer
from trio_durable._commit.batch import Batch
from trio_durable._stores.location import open_store


class Member:
    def __init__(self):
        self.answered = threading.Event()

    def committed(self, batch, topics, alone):
        self.answered.set()


def test_a_batch_is_applied_before_the_loop_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_writer, "_HEAD_START_SECONDS", None)
    applied = []
    with closing(shared_writer.SharedWriter(open_store(tmp_path, create=True))) as writer:
        writer.submit(Member(), Batch([applied.append] * 10, None, []))
        assert len(applied) == 10


def test_a_write_that_is_stuck_does_not_hold_the_loop(tmp_path):
    member, go = Member(), threading.Event()
    with closing(shared_writer.SharedWriter(open_store(tmp_path, create=True))) as writer:
        writer.submit(member, batch := Batch([lambda txn: go.wait(3)] * 4, None, []))
        go.set()
        member.answered.wait()
    assert batch.results == [True] * 4

"""A run on its own: no trio, no store, and a script in place of workflow code."""

from pathlib import Path

import pytest

import trio_durable
from trio_durable._core import waits
from trio_durable._core.journal import checked
from trio_durable._core.recorder import Unwind
from trio_durable._core.run import Run
from trio_durable._core.states import RunState
from trio_durable._records import keys, requests
from trio_durable._records.execution import Route, draft
from trio_durable._records.items import Signal
from trio_durable._records.journal import Called, Kind, OutcomeKind, Settled, Started
from trio_durable._values import Codec

CODEC = Codec()
KEY = keys.promise("go")


class Stage:
    """The run's host, its branches, and the one branch that waits."""

    def __init__(self, entries=(), stored=None):
        self.time, self.slot_free, self.woken, self.asked = 0, True, 0, []
        execution = draft("it", Route("t", "f", 1), token=b"", priority=5, now=0)
        journal = [Started(0, b"{}"), *entries]
        execution.position = stored or len(journal)
        self.run = Run(self, CODEC, execution, checked(journal, execution.position))
        self.run.begin(self, None)

    def now(self):
        return self.time

    def write_soon(self):
        self.asked.append("write")

    def wake_at(self, at):
        self.asked.append(at)

    def idle(self):
        self.asked.append("idle")

    def take_slot(self):
        return self.slot_free

    def advance(self):
        while self.run.state is not RunState.UNWINDING and not self.woken and self.run.deliver():
            pass

    def close(self):
        pass

    def wake(self):
        self.woken += 1

    def wait_for_promise(self, timeout=None):
        call = self.run.recorder.call("0.1", Kind.PROMISE, "go", b"{}", timeout=timeout)
        pending = waits.InputWait(self.run.calls, call, KEY, CODEC.shape(int), CODEC)
        pending.wake = self.wake
        self.advance()
        return pending

    def write(self, resolved_at=None, data=b"7"):
        request = self.run.take_append(lambda position, entries: entries)
        signals = [] if resolved_at is None else [(KEY, b"", Signal(resolved_at, data=data))]
        self.run.acknowledge(request, requests.Ack(self.time, signals, None, True))
        return request


def idle_stage(timeout=None):
    stage = Stage()
    stage.pending = stage.wait_for_promise(timeout)
    assert stage.run.state is RunState.LIVE
    stage.write()
    assert stage.run.state is RunState.IDLE and stage.asked[-1] == "idle"
    return stage


def test_replay_gives_the_recorded_outcome_and_asks_for_nothing():
    called = Called(0, "0.1", Kind.PROMISE, "go", b"{}")
    stage = Stage([called, Settled(1, "0.1", 1, OutcomeKind.VALUE, b"7")])
    assert stage.wait_for_promise().outcome.data == b"7"
    assert stage.run.state is RunState.REPLAYING and stage.asked == []


@pytest.mark.parametrize(
    ("entries", "stored", "reason"),
    [([Called(0, "0.1", Kind.STEP, "other", b"{}")], 2, "no longer matches"), ([], 3, "only 1 of")],
)
def test_another_history_or_a_short_one_blocks_and_records_nothing(entries, stored, reason):
    stage = Stage(entries, stored)
    with pytest.raises(Unwind):
        stage.wait_for_promise()
    assert reason in stage.run.exit_reason.reason and stage.run.journal.entries == []


def test_an_idle_run_delivers_nothing_until_it_has_a_slot():
    stage = idle_stage()
    stage.slot_free = False
    stage.write(resolved_at=0)
    assert stage.run.state is RunState.IDLE and not stage.woken
    stage.run.grant_slot()
    assert stage.run.state is RunState.LIVE and stage.woken


def test_a_suspension_that_meets_news_is_called_off():
    stage = idle_stage()
    stage.run.suspend()
    assert stage.run.state is RunState.SUSPENDING
    assert isinstance(stage.write(resolved_at=0).exit_reason, requests.Suspend)
    assert stage.run.state is RunState.LIVE and stage.pending.outcome.data == b"7"


@pytest.mark.parametrize(("at", "ending"), [(10, OutcomeKind.VALUE), (11, OutcomeKind.TIMED_OUT)])
def test_a_late_timer_asks_the_store_what_came_before_it(at, ending):
    stage = idle_stage(timeout=10)
    stage.time = 20
    stage.run.on_alarm()
    assert not stage.woken
    stage.write(resolved_at=at)
    assert stage.pending.outcome.ending is ending


def test_a_value_that_a_write_on_its_way_brings_again_is_set_aside_once():
    stage, unfit = idle_stage(), Signal(0, data=b'"seven"')
    stage.slot_free = False
    stage.write(resolved_at=0, data=unfit.data)
    on_its_way = stage.run.take_append(lambda position, entries: entries)
    stage.run.grant_slot()
    stage.run.acknowledge(on_its_way, requests.Ack(0, [(KEY, b"", unfit)], None, True))
    assert [type(each) for each in stage.write(resolved_at=1).commands] == [requests.SetAside]
    stage.run.grant_slot()
    assert stage.pending.outcome.data == b"7"


def test_an_effect_waits_for_the_write_that_carries_its_cause():
    stage, done = Stage(), []
    stage.wait_for_promise()
    earlier = stage.run.take_append(lambda position, entries: entries)
    stage.run.recorder.patched("later")
    stage.run.effects.after_flush(lambda: done.append(1))
    stage.run.acknowledge(earlier, requests.Ack(0, [], None, True))
    assert done == []
    stage.write()
    assert done == [1]


def test_a_draining_run_suspends_if_it_only_waits_and_else_goes_back_to_the_queue():
    waiting, working = idle_stage(), idle_stage()
    working.pending.needs_worker = True
    for stage in (waiting, working):
        stage.run.drain(requests.Release())
    assert waiting.run.state is RunState.SUSPENDING
    assert working.run.state is RunState.UNWINDING
    assert working.write().exit_reason is None, "the exit waits until the code has left"
    working.run.unwound()
    assert working.write().exit_reason == requests.Release()


def test_the_core_imports_neither_trio_nor_a_store():
    for module in (Path(trio_durable.__file__).parent / "_core").glob("*.py"):
        imports = [line for line in module.read_text().splitlines() if "import " in line]
        assert not [line for line in imports if " trio" in line or "_stores" in line], module

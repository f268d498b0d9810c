import inspect
import textwrap

import pytest

from trio_durable._core.journal import Journal
from trio_durable._transitions import append
from trio_durable._worker.sweeper import Sweeper

from .simulate import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_the_guarantees_hold(first):
    for seed in range(first, first + 25):
        assert simulate(seed)[0] == [], f"python -m tests.simulation --first {seed} --seeds 1"


def test_a_crash_stops_a_suspect_that_was_claimed_again_before_its_trial():
    assert simulate(4323)[0] == []


def test_a_seed_replays_commit_for_commit():
    for seed in range(5):
        assert simulate(seed) == simulate(seed)


BUGS = {
    "a skipped epoch check": (
        append.append,
        "execution.epoch != request.epoch",
        "False",
        "only the owner writes",
    ),
    "an early acknowledgement": (
        Journal.write_needed,
        "return self.writes_taken + bool(self.entries or self.commands)",
        "return 0",
        "no effect precedes its flush",
    ),
    "suspending without a last look": (
        append._part,
        "not has_signals and",
        "",
        "everything finishes",
    ),
    "a message that is never deleted": (
        append._apply_command,
        "case requests.Consume(key):",
        "case requests.Consume(key):\n            return",
        "each message arrives once",
    ),
    "a send that is repeated on recovery": (
        append._already_applied,
        "any(txn.get_many([answer, tie]))",
        "txn.get(tie) is not None",
        "each message arrives once",
    ),
    "one permit too many": (
        append._begin,
        "limiters.acquire(txn, execution, command)",
        "limiters.acquire(txn, execution, requests.Acquire(command.key, command.name, 5, 2))",
        "a limit holds",
    ),
    "forgetting a failed write": (
        Sweeper.failed,
        "self._lost_track = self._recover = True",
        "pass",
        "everything finishes",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_planted_bug(bug, monkeypatch):
    function, right, wrong, guarantee = BUGS[bug]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    planted = {}
    exec(source.replace(right, wrong), function.__globals__, planted)
    monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)
    assert any(guarantee in each for seed in range(200) for each in simulate(seed)[0])

"""The three life cycles: a run's, a claim's and an attempt's. Each has one table of legal moves.

This module says only which moves exist. `Run`, `Claim` and `Step` decide when to make them, and
each changes its state through `move` alone, so an impossible one fails where it is made.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import TypeVar


class RunState(StrEnum):
    """Where one pass of an execution's code through this process stands."""

    # The journal supplies every outcome, and open calls do nothing.
    REPLAYING = "replaying"
    # Open calls act, and outcomes are delivered and recorded. The run holds a slot.
    LIVE = "live"
    # Only remote waits are left. The run needs a slot again before it delivers anything.
    IDLE = "idle"
    # A write that gives the execution up is on its way. Nothing is delivered until its answer,
    # because the store may already show the execution as suspended.
    SUSPENDING = "suspending"
    # Like live, but no step starts. The run closes once its running steps are recorded.
    DRAINING = "draining"
    # The journal takes no more entries, and the code is being made to leave.
    UNWINDING = "unwinding"
    # The code has left and every step has stopped, so the exit may be written.
    CLOSED = "closed"


class ClaimState(StrEnum):
    """Where a worker's hold on one execution stands."""

    # An earlier claim on the same execution has yet to end.
    WAITING = "waiting"
    # It waits while executions that may be killing their process are tried, itself perhaps too.
    QUARANTINED = "quarantined"
    LOADING = "loading"
    RUNNING = "running"
    # The run has closed, and its exit is on the way to the store.
    FINAL_WRITE = "final write"
    # Nothing more is written: the store has taken the exit, or the execution is lost to it.
    DROPPED = "dropped"
    DONE = "done"


class AttemptState(StrEnum):
    """Where the current attempt of a step stands."""

    # It waits for its time: for replay to end, or for a pause before it is tried again.
    BACKOFF = "backoff"
    THROTTLED = "throttled"
    AWAITING_FLUSH = "awaiting flush"
    # A task has it. It may still wait for a thread, and be sent back without having started.
    RUNNING = "running"
    # What came of it is in the event queue.
    FINISHED = "finished"
    SETTLED = "settled"


State = TypeVar("State", RunState, ClaimState, AttemptState)

_R, _C, _A = RunState, ClaimState, AttemptState

RUN_MOVES = {
    _R.REPLAYING: {_R.LIVE, _R.UNWINDING},
    _R.LIVE: {_R.IDLE, _R.DRAINING, _R.UNWINDING},
    _R.IDLE: {_R.LIVE, _R.SUSPENDING, _R.DRAINING, _R.UNWINDING},
    _R.SUSPENDING: {_R.IDLE, _R.DRAINING, _R.UNWINDING},
    _R.DRAINING: {_R.SUSPENDING, _R.UNWINDING},
    _R.UNWINDING: {_R.CLOSED},
    _R.CLOSED: set(),
}

CLAIM_MOVES = {
    _C.WAITING: {_C.QUARANTINED, _C.LOADING, _C.RUNNING, _C.DROPPED},
    _C.QUARANTINED: {_C.LOADING, _C.DROPPED},
    _C.LOADING: {_C.RUNNING, _C.DROPPED},
    _C.RUNNING: {_C.FINAL_WRITE, _C.DROPPED},
    _C.FINAL_WRITE: {_C.DROPPED},
    _C.DROPPED: {_C.DONE},
    _C.DONE: set(),
}

ATTEMPT_MOVES = {
    _A.BACKOFF: {_A.THROTTLED, _A.AWAITING_FLUSH, _A.FINISHED, _A.SETTLED},
    _A.THROTTLED: {_A.AWAITING_FLUSH, _A.FINISHED},
    _A.AWAITING_FLUSH: {_A.RUNNING, _A.FINISHED},
    _A.RUNNING: {_A.FINISHED, _A.BACKOFF, _A.AWAITING_FLUSH},
    _A.FINISHED: {_A.SETTLED, _A.BACKOFF},
    _A.SETTLED: set(),
}

RUN_OVER = frozenset({RunState.UNWINDING, RunState.CLOSED})
CLAIM_OVER = frozenset({ClaimState.DROPPED, ClaimState.DONE})


class IllegalMove(AssertionError):
    """The engine has a bug."""


def move(moves: Mapping[State, set[State]], old: State, new: State) -> State:
    """The new state, if the table allows it."""
    if new not in moves[old]:
        raise IllegalMove(f"{type(old).__name__} can't go from {old} to {new}")
    return new

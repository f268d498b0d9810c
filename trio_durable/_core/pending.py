"""Calls that have no outcome yet.

During replay a pending call only takes what the journal gives it. `Pending.update` is where it
acts, and that is called only after replay, so a call that was in flight picks up where it was.
"""

from collections.abc import Callable
from functools import partial

import attrs

from .._records.items import Signal
from .._records.journal import Called, Kind, OutcomeKind, Retried, Settled
from .events import AT_ONCE, Action, Timer, TimerHeap
from .inbox import Inbox
from .journal import Journal


class OpenCalls:
    """A run's pending calls, and the parts of the run that they work with."""

    def __init__(self, journal: Journal, now: Callable[[], float]) -> None:
        self.journal = journal
        self.now = now
        self.inbox = Inbox()
        # The event queue, which alone decides the order of delivery. An arrival counts at the time
        # when it was stored, and not when this process heard of it. A timer counts at its deadline,
        # and loses ties. So a promise that was resolved in time beats its timeout, even if no
        # worker was up at either moment.
        self.arrivals, self.timers = TimerHeap(), TimerHeap()
        # By the position of their `Called` entry, which is how an outcome names its call.
        self.by_position: dict[int, Pending] = {}
        # Those that are new or have been asked to stop. They act between turns, in this order.
        self.to_update: dict[Pending, None] = {}
        # Calls before this position were made by an earlier run.
        self.first_new = journal.flushed
        # By call id, what succeeded before a retry or a block, and must not be done again.
        self.kept: dict[str, Signal] = {}
        # The wait keys of promises whose value the code has been given.
        self.promises_taken: set[bytes] = set()
        # If it is a list, each call that gets its outcome in this run is added, for telemetry.
        self.settled: list[tuple[Called, Settled]] | None = None


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Pending:
    """A call that settles once, through the journal. A cancel or timeout only asks it to stop."""

    calls: OpenCalls = attrs.field()
    call: Called = attrs.field()

    deferred = False
    attempt = 1
    # Whether it has work for a worker to do, so that suspending would leave it stuck.
    needs_worker = False
    # Wakes the branch that is parked on it.
    wake: Action | None = None
    stopping: OutcomeKind | None = None
    outcome: Settled | None = None
    # The value that is queued for delivery.
    arrived: bytes | None = None
    _deadline: Timer | None = None
    _arrival: Timer | None = None

    def __attrs_post_init__(self) -> None:
        calls = self.calls
        # Where its `Called` entry is, and its latest entry of any kind.
        self.position = self.latest = calls.journal.last_call
        calls.by_position[self.position] = self
        calls.to_update[self] = None

    @property
    def old(self) -> bool:
        """Whether an earlier run of the execution made the call."""
        return self.position < self.calls.first_new

    def on_cancel(self, branch: object) -> None:
        """The waiting branch was cancelled."""
        self._request_stop(OutcomeKind.CANCELLED)

    def on_deadline(self) -> None:
        """The call has run out of time."""
        self._request_stop(OutcomeKind.TIMED_OUT)

    def _request_stop(self, ending: OutcomeKind) -> None:
        if self.stopping is None:
            self.stopping = ending
            self.calls.to_update[self] = None

    def update(self) -> None:
        """Begin, or heed a request to stop."""
        if self.calls.kept and (kept := self.calls.kept.get(self.call.id)):
            # It has happened, so it is too late to stop. Recorded as cancelled, it would be done
            # again by the next retry.
            if self._arrival is None:
                # This class's own `record`, as the call's command was applied the first time.
                record = partial(Pending.record, self, OutcomeKind.VALUE, kept.data)
                self._arrival = self.calls.arrivals.add(kept.at, record)
            return
        if self.stopping is not None:
            self.stop(self.stopping)
            return
        if self.call.deadline is not None:
            self._deadline = self.calls.timers.add(self.call.deadline, self.on_deadline)
        self.begin()

    def begin(self) -> None:
        """Set about getting an outcome."""

    def stop(self, ending: OutcomeKind) -> None:
        """Give up, whether or not `begin` was called."""
        self.arrive(AT_ONCE, ending)

    def arrive(self, at: float, ending: OutcomeKind, data: bytes = b"") -> None:
        """Queue an outcome for delivery, in place of any other."""
        arrivals = self.calls.arrivals
        if self._arrival is not None:
            arrivals.cancel(self._arrival)
        self.arrived = data if ending is OutcomeKind.VALUE else None
        self._arrival = arrivals.add(at, partial(self.record, ending, data))

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """Append the outcome, and deliver it."""
        calls = self.calls
        entry = Settled(calls.now(), self.call.id, self.position, ending, data, self.attempt)
        calls.journal.record(entry, self.deferred)
        self.settle(entry)

    def replay(self, entry: Settled | Retried) -> bool:
        """Take an entry from the journal, unless it can't belong to this call."""
        if not isinstance(entry, Settled):
            return False
        # Only a child execution can be cancelled by anyone but the code that waits for it.
        cancelled = entry.ending is OutcomeKind.CANCELLED
        if cancelled and not self.stopping and self.call.kind != Kind.RPC:
            return False
        self.settle(entry)
        return True

    def settle(self, entry: Settled) -> None:
        """Close the call, and wake its branch."""
        calls = self.calls
        self.outcome = entry
        del calls.by_position[self.position]
        calls.to_update.pop(self, None)
        if calls.settled is not None and entry in calls.journal.entries[-1:]:
            calls.settled.append((self.call, entry))
        if self._deadline is not None:
            calls.timers.cancel(self._deadline)
        if self.wake is not None:
            self.wake()

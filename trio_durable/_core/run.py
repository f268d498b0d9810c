"""One pass of an execution through memory: replaying its journal, then delivering and recording.

A run decides what happens next whenever no branch of the workflow is ready, and when the execution
is idle, suspends or leaves. It knows neither trio nor the store: `Branches` and `RunHost` act for
it.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import Protocol

from .._records import requests
from .._records.execution import OPEN_CALLS_LISTED, Execution
from .._records.journal import Entry, Interrupted, Kind, OutcomeKind, Retried, Settled, Started
from .._values import Codec
from .events import Action, TimerHeap
from .journal import DEFERRED_ENTRIES, Journal, Recorded
from .pending import OpenCalls
from .recorder import Recorder, mismatch
from .states import RUN_MOVES, RUN_OVER, RunState, move


class RunHost(Protocol):
    """The worker's side of one run. Nothing here blocks."""

    now: Callable[[], float]
    """Unix time on the store's clock."""

    def write_soon(self) -> None:
        """Call `Run.take_append` when the next batch is made, and then `Run.acknowledge`."""

    def wake_at(self, at: float) -> None:
        """Call `Run.on_alarm` at this time, in place of any time given before."""

    def idle(self) -> None:
        """The run has only remote waits left, and gives up its slot. The host may suspend it."""

    def take_slot(self) -> bool:
        """Give an idle run a slot now or, failing that, call `Run.grant_slot` later."""


class Branches(Protocol):
    """The workflow code of one run."""

    def advance(self) -> None:
        """If no branch has the turn, call `Run.deliver` until one is ready or nothing is left."""

    def cancel_all(self) -> None:
        """Cancel the scope that covers the whole workflow."""

    def close(self) -> None:
        """Make every branch unwind."""


class Effects:
    """Starting a step is an effect, and so is cancelling one.

    An effect waits here for the write that carries everything recorded before it. If it ran sooner,
    a crash could leave the world changed by a call that the history doesn't have.
    """

    def __init__(self, journal: Journal, host: RunHost) -> None:
        self._journal = journal
        self._host = host
        # By the number of the write that they wait for.
        self.waiting: dict[int, list[Action]] = {}
        # Those whose write is flushed. The run starts them once it has delivered the news that it
        # had by `due_since`, as that may cancel them.
        self.due: list[Action] = []
        self.due_since = 0.0
        # What abandons each attempt that is under way. Until there is none, the run may neither
        # suspend nor write its exit.
        self.running: dict[Action, None] = {}

    def after_flush(self, effect: Action, deferred: bool = False) -> None:
        """Do something once everything that it depends on is on the disk."""
        write = self._journal.write_needed(deferred)
        if write <= self._journal.writes_flushed:
            self.due_since = self.due_since if self.due else self._host.now()
            self.due.append(effect)
            return
        self.waiting.setdefault(write, []).append(effect)
        if write > self._journal.writes_taken:
            self._host.write_soon()

    def after_new_write(self, effect: Action) -> None:
        """Do something once the store has accepted a write that has not been sent yet."""
        self.waiting.setdefault(self._journal.writes_taken + 1, []).append(effect)
        self._host.write_soon()

    def flushed(self) -> None:
        """The journal's latest write is on the disk."""
        if effects := self.waiting.pop(self._journal.writes_flushed, None):
            self.due_since = self.due_since if self.due else self._host.now()
            self.due += effects

    def start_due(self) -> None:
        """Carry out those that are due."""
        effects, self.due = self.due, []
        for effect in effects:
            effect()


# How long the entries of deferred steps may stay unsent while another step runs.
_DEFERRED_SECONDS = 0.05

_latest = attrgetter("latest")

_DEADLOCK = (
    "every branch waits for another branch, on a channel, semaphore or future, so none can ever "
    "go on; close the channel or release the semaphore in the workflow's code"
)


class Run:
    """The state of one run. Other modules read its attributes, but never assign to them."""

    branches: Branches
    # The calls that it leaves to the next run. The store drops what is saved if it hears of none.
    _left_open: tuple[tuple[int, ...], int] | None = None

    def __init__(
        self, host: RunHost, codec: Codec, execution: Execution, recorded: Iterator[Recorded]
    ) -> None:
        self.state = RunState.REPLAYING
        # The record as it was claimed. Its position and status go out of date.
        self.execution = execution
        self.journal = Journal(recorded, execution.position)
        self.effects = Effects(self.journal, host)
        self.calls = OpenCalls(self.journal, host.now)
        self.recorder = Recorder(
            self.journal, codec, host.now, self.close, execution.mending.trusted, self.calls.kept
        )
        # Why the whole execution was cancelled, once that has been delivered.
        self.interrupted: OutcomeKind | None = None
        # While it drains, how it means to leave. From then on how it did: None writes nothing.
        self.exit_reason: requests.ExitReason | None = None
        self._host = host
        self._cancel_seen = False
        # The time that the host was last asked to wake it at.
        self._alarm = math.inf

    def begin(self, branches: Branches, arguments: bytes | None) -> Started | None:
        """Give the first entry, or block. Pass ``arguments`` if the start is not stored yet."""
        self.branches = branches
        self._see_cancel(self.execution.cancelled_at)
        if arguments is not None:
            self.journal.record(started := Started(self.execution.created_at, arguments))
            return started
        if isinstance(first := self.journal.upcoming, Started):
            self.journal.consume()
            return first
        assert first is not None
        self.close(mismatch(first, "the code has yet to start"))
        return None

    def _enter(self, state: RunState) -> None:
        self.state = move(RUN_MOVES, self.state, state)

    # Between turns.

    def deliver(self) -> bool:
        """Act on the next thing that happened, and say whether a branch may be ready."""
        if self.state is RunState.REPLAYING:
            if (recorded := self.journal.upcoming) is not None:
                self._replay(recorded)
                return True
            self._enter(RunState.LIVE)
        elif self.state is RunState.SUSPENDING:
            return False
        calls, effects = self.calls, self.effects
        while calls.to_update:
            updates, calls.to_update = calls.to_update, {}
            for pending in updates:
                pending.update()
        timers, arrivals = calls.timers, calls.arrivals
        timer_first = timers.first_at < arrivals.first_at and timers.first_at <= calls.now()
        if timer_first:
            calls.inbox.check_before(timers.first_at, calls.now())
        if calls.inbox.unsure:
            self._host.write_soon()
            return False
        if not timer_first and arrivals.first_at == math.inf:
            if effects.due:
                effects.start_due()
            self._rest()
            return False
        if self.state is RunState.IDLE:
            if not self._host.take_slot():
                return False
            self._enter(RunState.LIVE)
        if len(self.journal.entries) > DEFERRED_ENTRIES // 2:
            self._host.write_soon()
        # News from before a step was due comes first, as it may cancel the step. Later news
        # doesn't, or a run that is always busy would never start it.
        since = effects.due_since
        if effects.due and (timers.first_at >= since if timer_first else arrivals.first_at > since):
            effects.start_due()
        (timers if timer_first else arrivals).take()()
        return True

    def _replay(self, recorded: Recorded) -> None:
        open = self.calls.by_position
        if isinstance(recorded, Interrupted):
            self._interrupt(recorded.ending)
        elif not (
            isinstance(recorded, Settled | Retried)
            and recorded.called in open
            and open[recorded.called].replay(recorded)
        ):
            waits = ", ".join(f"call {each.call.id}" for each in islice(open.values(), 5))
            self.close(mismatch(recorded, f"the code waits for {waits or 'itself'}"))
            return
        self.journal.consume()

    def _rest(self) -> None:
        """Nothing can be delivered. Send what is unsent, set the alarm, and perhaps go idle."""
        journal, calls, effects = self.journal, self.calls, self.effects
        if self.state is RunState.DRAINING and not effects.running and not self._can_suspend():
            self.close(self.exit_reason)
            return
        timer = calls.timers.first_at
        busy = bool(effects.running or effects.waiting)
        if journal.entries and busy and journal.barrier <= journal.writes_taken:
            timer = min(timer, calls.now() + _DEFERRED_SECONDS)
        elif journal.entries or journal.commands:
            if journal.writes_taken + 1 not in effects.waiting:  # Or it has been asked for.
                self._host.write_soon()
            busy = True
        if calls.inbox.to_watch:
            self._host.write_soon()
            busy = True
        if timer < self._alarm:
            self._alarm = timer
            self._host.wake_at(timer)
        if busy or journal.writes_flushed < journal.writes_taken:
            return
        if timer == math.inf and not any(each.wake for each in calls.by_position.values()):
            self.block(_DEADLOCK)
        elif self.state is RunState.DRAINING:
            self.suspend()
        else:
            if self.state is RunState.LIVE:
                self._enter(RunState.IDLE)
            self._host.idle()

    def _can_suspend(self) -> bool:
        """Whether a draining run has only remote waits. If not, it goes back to the queue."""
        if isinstance(self.exit_reason, requests.Block) or self.effects.waiting:
            return False
        return not any(each.needs_worker for each in self.calls.by_position.values())

    def report(self, command: requests.Command) -> None:
        """Send a running step's command. No other step need wait for it, deferred or not."""
        self.journal.commands.append(command)
        self._host.write_soon()

    # Cancelling the whole execution.

    def set_deadline(self, at: float) -> None:
        """Time the whole execution out then."""
        self.calls.timers.add(at, lambda: self._record_interrupt(OutcomeKind.TIMED_OUT))

    def _see_cancel(self, at: float | None) -> None:
        if at is not None and not self._cancel_seen:
            self._cancel_seen = True
            arrivals = self.calls.arrivals
            arrivals.add(at, lambda: self._record_interrupt(OutcomeKind.CANCELLED))

    def _record_interrupt(self, ending: OutcomeKind) -> None:
        if self.interrupted is None:
            self.journal.record(Interrupted(self.calls.now(), ending))
            self._interrupt(ending)

    def _interrupt(self, ending: OutcomeKind) -> None:
        self.interrupted = ending
        self.branches.cancel_all()

    # What the host does.

    def take_append(self, shrink: Callable[[int, list[Entry]], list[Entry]]) -> requests.Append:
        """Everything that the run has for the store. ``shrink`` is `Deltas.shrink`."""
        execution = self.execution
        suspending = self.state is RunState.SUSPENDING
        exit_reason = self.exit_reason if self.state is RunState.CLOSED else None
        if suspending:
            timer = self.calls.timers.first_at
            exit_reason = requests.Suspend(None if timer == math.inf else timer, self._cancel_seen)
        position, entries, commands = self.journal.take()
        return requests.Append(
            execution.id,
            execution.token,
            execution.epoch,
            position,
            shrink(position, entries),
            commands,
            self.calls.inbox.take_watches(everything=suspending),
            *(self._left_open or self._open_calls()),
            exit_reason,
            None if position else execution,
        )

    def _open_calls(self) -> tuple[tuple[int, ...], int]:
        open = self.calls.by_position
        return tuple(map(_latest, islice(open.values(), OPEN_CALLS_LISTED))), len(open)

    def acknowledge(self, request: requests.Append, ack: requests.Ack) -> None:
        """An append is on the disk, and the execution is still this run's."""
        self.journal.acknowledge()
        if self.state in RUN_OVER:
            return
        if ack.cancelled_at is not None:
            self._see_cancel(ack.cancelled_at)
        if ack.signals or self.calls.inbox.unsure:
            self.calls.inbox.answer(ack.signals)
        if self.state is RunState.SUSPENDING and (request.exit_reason or self._holds_news()):
            self._enter(RunState.IDLE if self.exit_reason is None else RunState.DRAINING)
        self.effects.flushed()
        self.branches.advance()

    def notice(self, key: bytes) -> None:
        """The store has news under this wait key or, with none, of the execution itself."""
        inbox = self.calls.inbox
        inbox.notice(key)
        if not key or key in inbox.to_watch:
            self._host.write_soon()

    def on_alarm(self) -> None:
        """The time given to `RunHost.wake_at` has come."""
        self._alarm = math.inf
        if self.journal.entries:
            self._host.write_soon()
        self.branches.advance()

    def grant_slot(self) -> None:
        """The slot that `RunHost.take_slot` put off has come."""
        if self.state is RunState.IDLE:
            self._enter(RunState.LIVE)
            self.branches.advance()

    def suspend(self) -> None:
        """Have a run with only remote waits give up its execution, unless there is news for it."""
        if self.state in (RunState.IDLE, RunState.DRAINING) and not self._holds_news():
            self._enter(RunState.SUSPENDING)
            self._host.write_soon()

    def _holds_news(self) -> bool:
        # The store wouldn't wake a suspended execution for what it has handed over already.
        return self.calls.arrivals.first_at != math.inf

    # How it ends.

    def drain(self, exit_reason: requests.Release | requests.Block) -> None:
        """Start no more steps, and close once the running ones are recorded."""
        if self.exit_reason is not None or self.state in RUN_OVER:
            return
        if self.state is RunState.REPLAYING:
            self.close(exit_reason)
            return
        self.exit_reason = exit_reason
        if self.state is not RunState.SUSPENDING:
            self._enter(RunState.DRAINING)
            self.branches.advance()

    def block(self, reason: str, *, portable: bool = True) -> None:
        """Close, and have the execution set aside. It is ``portable`` if other code might go on."""
        self.close(requests.Block(reason, portable))

    def close(self, exit_reason: requests.ExitReason | None) -> None:
        """Take no more entries, and unwind. The exit is written once everything has stopped.

        Running steps are cancelled. A `Block` lets them finish, until a close with anything else.
        """
        if self.state not in RUN_OVER:
            self._enter(RunState.UNWINDING)
            self.exit_reason = exit_reason
            self.branches.close()
            for each in self.calls.by_position.values():
                if each.arrived is not None and each.call.kind is Kind.STEP:
                    self.keep(each.call.id, each.arrived)
        if not isinstance(exit_reason, requests.Block):
            for abandon in self.effects.running:
                abandon()

    def keep(self, call_id: str, result: bytes) -> None:
        """If the run has blocked, save a step's result for the next, so that it isn't repeated.

        It can't go in the journal: mended code will make its next call before it hears of this.
        """
        if isinstance(self.exit_reason, requests.Block):
            self.journal.commands.append(requests.Checkpoint(call_id, result, done=True))

    def unwound(self) -> None:
        """The code has left, and every step has stopped."""
        self._enter(RunState.CLOSED)
        if isinstance(self.exit_reason, requests.Block | requests.Release):
            self._left_open = self._open_calls()
        # These point back at the run, and cycles would keep its memory until a full collection.
        del self.recorder
        calls = self.calls
        calls.by_position.clear()
        calls.to_update.clear()
        calls.inbox.listeners.clear()
        calls.arrivals = calls.timers = TimerHeap()

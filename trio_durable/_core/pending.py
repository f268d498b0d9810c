"""Calls that have no outcome yet, and what each kind does to get one.

During replay a pending call only takes what the journal gives it. `Pending.update` is where it
acts, and the run calls that only when live, so a call that was in flight picks up where it was.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import trio

from .._errors import ExecutionCancelled, LimitExceeded, SerializationError
from .._records import keys, requests
from .._records.items import PASSED, Signal
from .._records.journal import Called, Kind, OutcomeKind, Retried, Settled
from .._values import Shape
from .._workflow.turns import Branch
from .events import AT_ONCE, Plan, call_off
from .run import Run


class Throttle(NamedTuple):
    """What one ``.throttle()`` asked for."""

    name: str
    rate: float
    per: float
    cost: float


class Pending:
    """A call that settles once, through the journal. A cancel or timeout only asks it to stop."""

    deferred = False
    attempt = 1
    branch: Branch | None = None
    stopping: OutcomeKind | None = None
    outcome: Settled | None = None
    _begun = False
    _deadline: Plan | None = None
    _arrival: Plan | None = None

    def __init__(self, run: Run, call: Called, position: int) -> None:
        self.run = run
        self.call = call
        self.position = self.latest = position
        run.open[position] = self
        if run.live:
            run.to_update.append(self)

    @property
    def old(self) -> bool:
        """Whether an earlier run of the execution made the call."""
        return self.position < self.run.execution.position

    async def wait(self, branch: Branch) -> bytes:
        """Park until the outcome is delivered, and give its value or raise its error."""
        self.branch = branch
        await self.run.turns.park(branch, self)
        outcome = self.outcome
        assert outcome is not None
        if outcome.ending is OutcomeKind.VALUE:
            return outcome.data
        call = self.call
        if outcome.ending is OutcomeKind.ERROR:
            raise self.run.decode(call, self.run.codec.decode_error, outcome.data)
        if branch.cancelled:
            await self.run.turns.raise_cancelled(branch)
        if outcome.ending is OutcomeKind.TIMED_OUT:
            raise trio.TooSlowError(f"{call.kind} {call.name!r} timed out")
        raise ExecutionCancelled(f"child execution {call.child} of {call.name!r} was cancelled")

    def on_cancel(self, branch: Branch) -> None:
        """The waiting branch was cancelled."""
        self._request_stop(OutcomeKind.CANCELLED)

    def on_deadline(self) -> None:
        """The call has run out of time."""
        self._request_stop(OutcomeKind.TIMED_OUT)

    def _request_stop(self, ending: OutcomeKind) -> None:
        if self.stopping is None:
            self.stopping = ending
            if self.run.live:
                self.run.to_update.append(self)

    def update(self) -> None:
        """Begin, or heed a request to stop."""
        if self.outcome is not None:
            return
        if self.stopping is not None:
            self.stop(self.stopping)
        elif not self._begun:
            self._begun = True
            if self.call.deadline is not None:
                self._deadline = self.run.agenda.timer(self.call.deadline, self.on_deadline)
            self.begin()

    def begin(self) -> None:
        """Set about getting an outcome."""

    def stop(self, ending: OutcomeKind) -> None:
        """Give up, whether or not `begin` was called. It may be asked more than once."""
        self.arrive(AT_ONCE, ending)

    def arrive(self, at: float, ending: OutcomeKind, data: bytes = b"") -> None:
        """Put an outcome on the agenda, in place of any other."""
        call_off(self._arrival)
        self._arrival = self.run.agenda.arrive(at, lambda: self.record(ending, data))

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """Append the outcome, and deliver it."""
        run = self.run
        entry = Settled(run.host.now(), self.call.id, self.position, ending, data, self.attempt)
        run.journal.record(entry, self.deferred)
        self.settle(entry)

    def replay(self, entry: Settled | Retried) -> bool:
        """Take an entry from the journal, unless it can't belong to this call."""
        if not isinstance(entry, Settled):
            return False
        if (
            entry.ending is OutcomeKind.CANCELLED
            and not self.stopping
            and self.call.kind != Kind.RPC
        ):
            return False
        self.settle(entry)
        return True

    def settle(self, entry: Settled) -> None:
        """Close the call, and wake its branch."""
        self.outcome = entry
        del self.run.open[self.position]
        if self.run.settled_calls is not None and entry in self.run.journal.entries[-1:]:
            self.run.settled_calls[self.position] = self.call
        if self._begun:
            call_off(self._deadline)
            call_off(self._arrival)
        if self.branch is not None:
            self.run.turns.wake(self.branch)


class Value(Pending):
    """A call whose outcome is at hand, and which may carry a command."""

    data = b"null"
    command: requests.Command | None = None

    def begin(self) -> None:
        """Its outcome is due now."""
        self.arrive(self.run.host.now(), OutcomeKind.VALUE, self.data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The command goes in the same write as the outcome, so it is obeyed once."""
        if self.command is not None and ending is OutcomeKind.VALUE:
            self.run.journal.command(self.command)
        super().record(ending, data)


class Sleep(Pending):
    """A timer that a branch waits for."""

    def begin(self) -> None:
        """Set the timer."""
        assert self.call.wake_at is not None
        agenda = self.run.agenda
        self._arrival = agenda.timer(
            self.call.wake_at, lambda: self.record(OutcomeKind.VALUE, b"null")
        )


class Enclosing(Pending):
    """A call that the code ends itself, by leaving a block or returning from a sub-workflow."""

    def replay(self, entry: Settled | Retried) -> bool:
        """Nothing is delivered to it."""
        return False

    def end(self, ending: OutcomeKind, data: bytes = b"") -> None:
        """Close the call, unless something else has."""
        run = self.run
        if self.outcome is None and not run.turns.closed:
            entry = Settled(run.host.now(), self.call.id, self.position, ending, data)
            run.note(entry)
            self.settle(entry)


class Deadline(Enclosing):
    """A timer whose delivery cancels a scope."""

    scope: trio.CancelScope

    def replay(self, entry: Settled | Retried) -> bool:
        """Only its firing is delivered."""
        if not isinstance(entry, Settled) or entry.ending is not OutcomeKind.TIMED_OUT:
            return False
        self.settle(entry)
        return True

    def settle(self, entry: Settled) -> None:
        """Cancel the scope if the timer fired."""
        super().settle(entry)
        if entry.ending is OutcomeKind.TIMED_OUT:
            self.run.turns.cancel(self.scope)


class Input(Pending):
    """A wait for a promise or a message."""

    key: bytes
    shape: Shape

    def begin(self) -> None:
        """Listen."""
        self.run.inbox.listen(self.key, self, outside=True, old=self.old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """It counts from when it was stored."""
        if self.stopping is None:
            self.arrive(signal.at, signal.ending, signal.data)

    def on_deadline(self) -> None:
        """A timeout of 0 takes what is there, even if the clocks differ by a hair."""
        if self.old or self._arrival is None or self.call.deadline != self.call.at:
            super().on_deadline()

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """A value that doesn't fit is used up too, and recorded as an error."""
        run = self.run
        if ending is OutcomeKind.VALUE:
            if self.call.kind is Kind.RECEIVE:
                run.journal.command(requests.Consume(run.inbox.take_message(self.key)))
            try:
                self.shape.decode(data)
            except (SerializationError, LimitExceeded) as error:
                unfit = SerializationError(f"{self.call.kind} {self.call.name!r}: {error}")
                ending, data = OutcomeKind.ERROR, run.codec.encode_error(unfit)
        run.inbox.leave(self.key, self)
        super().record(ending, data)


class Request(Pending):
    """A command that the store answers. Once made it is seen through."""

    command: requests.Send | requests.StartChild | requests.Acquire
    _asked = False

    def begin(self) -> None:
        """Send the command, unless this run has."""
        if not self._asked:
            self._asked = True
            self.run.journal.command(self.command)
            self.run.inbox.listen(self.command.key, self, outside=False, old=self.old)

    def stop(self, ending: OutcomeKind) -> None:
        """An earlier run may have sent the command, so the only safe course is to finish."""
        Request.begin(self)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """The answer is the outcome."""
        self.run.inbox.leave(key, self)
        stopped = signal.ending is OutcomeKind.CANCELLED and self.stopping
        self.arrive(signal.at, stopped or signal.ending, signal.data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The answer moves from the inbox to the journal."""
        self.run.journal.command(requests.Consume(self.command.key))
        super().record(ending, data)


class Permit(Request):
    """A wait for a limit's permit."""

    def stop(self, ending: OutcomeKind) -> None:
        """Leave the queue, or hand the permit straight back."""
        self.run.inbox.leave(self.command.key, self)
        self.run.journal.command(requests.LeaveLimiter(self.command.key))
        self.arrive(AT_ONCE, ending)


class Throttles:
    """Takes one attempt of a call through its throttles, one after another."""

    def __init__(
        self,
        pending: Pending,
        throttles: Sequence[Throttle],
        priority: int,
        passed: Callable[[], None],
    ) -> None:
        self._pending = pending
        self._passed = passed
        self._arrival: Plan | None = None
        self._index = 0
        self._requests = [
            requests.Acquire(
                keys.throttle(pending.call.id, pending.attempt, each.name),
                each.name,
                priority,
                each.rate,
                each.per,
                each.cost,
            )
            for each in throttles
        ]

    def begin(self) -> None:
        """Queue at the next throttle, or call back if there is none."""
        if self._index == len(self._requests):
            self._passed()
        else:
            self._ask(self._requests[self._index])

    def _accept(self) -> None:
        self._ask(requests.Accept(self._requests[self._index]))

    def _ask(self, command: requests.Acquire | requests.Accept) -> None:
        run = self._pending.run
        run.journal.command(command)
        key = self._requests[self._index].key
        run.inbox.listen(key, self, outside=False, old=self._pending.old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """One throttle has let the attempt pass, or has invited it to ask once it has a slot."""
        run = self._pending.run
        run.inbox.leave(key, self)
        passed = signal.data == PASSED
        self._index += passed
        self._arrival = run.agenda.arrive(signal.at, self.begin if passed else self._accept)

    def end(self) -> None:
        """Use up the grants, and leave any queue."""
        run = self._pending.run
        call_off(self._arrival)
        for request in self._requests:
            run.inbox.leave(request.key, self)
            run.journal.command(requests.LeaveLimiter(request.key))
        self._requests = []


class Child(Request):
    """A child execution that its caller waits for, even after cancelling it."""

    throttles: Throttles | None = None

    def begin(self) -> None:
        """Start the child, once the throttles allow."""
        if self.throttles is None:
            super().begin()
        else:
            self.throttles.begin()

    def stop(self, ending: OutcomeKind) -> None:
        """A child that is started and cancelled in one commit never runs."""
        if self.throttles is not None:
            self.throttles.end()
        super().stop(ending)
        self.run.journal.command(requests.CancelChild(self.command.key))

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The grants were kept until now so that a later run isn't charged again."""
        if self.throttles is not None:
            self.throttles.end()
        super().record(ending, data)

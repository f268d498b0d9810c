"""The pending calls that send the store a command, and wait for its answer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._records import keys, requests
from .._records.items import PASSED, Signal
from .._records.journal import Called, OutcomeKind
from .events import AT_ONCE, Action, Timer
from .pending import OpenCalls, Pending

Answerable = requests.Send | requests.StartChild | requests.Acquire | requests.Tag


class Throttle(NamedTuple):
    """What one ``.throttle()`` asked for."""

    name: str
    rate: float
    per: float
    cost: float


class Answered(Pending):
    """A command that the store answers. Once made it is seen through.

    Each run that finds the call open sends the command again, and the store ignores a repeat. So
    the answer must stay in the store until the write that records it, which consumes it.
    """

    _sent = False

    def __init__(self, calls: OpenCalls, call: Called, command: Answerable) -> None:
        super().__init__(calls, call)
        self.command = command

    def begin(self) -> None:
        """Send the command."""
        self._send()

    def stop(self, ending: OutcomeKind) -> None:
        """An earlier run may have sent the command, so the only safe course is to finish."""
        self._send()

    def _send(self) -> None:
        if not self._sent:
            self._sent = True
            self.calls.journal.command(self.command)
            self.calls.inbox.listen(self.command.key, self, outside=False, old=self.old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """The answer is the outcome."""
        self.calls.inbox.leave(key, self)
        stopped = signal.ending is OutcomeKind.CANCELLED and self.stopping
        self.arrive(signal.at, stopped or signal.ending, signal.data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The answer moves from the inbox to the journal."""
        self.calls.journal.command(requests.Consume(self.command.key))
        super().record(ending, data)


class Permit(Answered):
    """A wait for a limit's permit."""

    def stop(self, ending: OutcomeKind) -> None:
        """Leave the queue, or hand the permit straight back."""
        self.calls.inbox.leave(self.command.key, self)
        self.calls.journal.command(requests.LeaveLimiter(self.command.key))
        self.arrive(AT_ONCE, ending)


class Throttles:
    """Takes one attempt of a call through its throttles, one after another."""

    def __init__(
        self, pending: Pending, throttles: Sequence[Throttle], priority: int, passed: Action
    ) -> None:
        self._calls = pending.calls
        self._old = pending.old
        # Dropped at the end, as it refers back to the call, and the cycle would outlive the run.
        self._passed: Action | None = passed
        self._arrival: Timer | None = None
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
            assert self._passed is not None
            self._passed()
        else:
            self._ask(self._requests[self._index])

    def _accept(self) -> None:
        self._ask(requests.Accept(self._requests[self._index]))

    def _ask(self, command: requests.Acquire | requests.Accept) -> None:
        self._calls.journal.command(command)
        key = self._requests[self._index].key
        self._calls.inbox.listen(key, self, outside=False, old=self._old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """One throttle has let the attempt pass, or has invited it to ask once it has a slot."""
        self._calls.inbox.leave(key, self)
        passed = signal.data == PASSED
        self._index += passed
        action = self.begin if passed else self._accept
        self._arrival = self._calls.events.arrivals.add(signal.at, action)

    def end(self) -> None:
        """Use up the grants, and leave any queue."""
        calls = self._calls
        calls.events.arrivals.cancel(self._arrival)
        for request in self._requests:
            calls.inbox.leave(request.key, self)
            calls.journal.command(requests.LeaveLimiter(request.key))
        self._requests, self._passed = [], None


class Child(Answered):
    """A child execution that its caller waits for, even after cancelling it."""

    def __init__(
        self,
        calls: OpenCalls,
        call: Called,
        command: requests.StartChild,
        throttles: Sequence[Throttle],
    ) -> None:
        super().__init__(calls, call, command)
        self._throttles = Throttles(self, throttles, command.child.priority, self._send)

    def begin(self) -> None:
        """Start the child, once the throttles allow."""
        self._throttles.begin()

    def stop(self, ending: OutcomeKind) -> None:
        """A child that is started and cancelled in one commit never runs."""
        self._throttles.end()
        super().stop(ending)
        self.calls.journal.command(requests.CancelChild(self.command.key))

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The grants were kept until now so that a later run isn't charged again."""
        self._throttles.end()
        super().record(ending, data)


class Asking(Pending):
    """A request to an execution. A cancel or timeout ends only the wait for its answer."""

    def __init__(
        self,
        calls: OpenCalls,
        call: Called,
        question: requests.Question,
        misfit: Callable[[bytes], bytes | None],
    ) -> None:
        """``misfit`` gives the error to record for an answer that isn't of the wanted type."""
        super().__init__(calls, call)
        self._misfit = misfit
        self._command = requests.PutQuestion(keys.reply(call.id), question)

    def begin(self) -> None:
        """Send the request. The store ignores it if an earlier run did."""
        self.calls.journal.command(self._command)
        self.calls.inbox.listen(self._command.key, self, outside=True, old=self.old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """The answer counts from when it was stored."""
        if self.stopping is None:
            self.arrive(signal.at, signal.ending, signal.data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """An answer moves from the inbox to the journal. One that came late stays, for a retry."""
        self.calls.inbox.leave(self._command.key, self)
        if ending in (OutcomeKind.VALUE, OutcomeKind.ERROR):
            self.calls.journal.command(requests.Consume(self._command.key))
        if ending is OutcomeKind.VALUE and (error := self._misfit(data)) is not None:
            ending, data = OutcomeKind.ERROR, error
        super().record(ending, data)

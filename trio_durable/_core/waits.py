"""The kinds of pending call: those that wait for time, for input, or for the store's answer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from .._errors import LimitExceeded, SerializationError
from .._records import keys, requests
from .._records.items import PASSED, Request, Signal, decode_request, decode_whole_mailbox
from .._records.journal import Called, Kind, OutcomeKind, Retried, Settled
from .._values import Codec, Shape, expectation_of
from .events import AT_ONCE, Action, Timer
from .pending import OpenCalls, Pending


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Value(Pending):
    """A call whose outcome is at hand, and which may carry a command."""

    _data: bytes = attrs.field(default=b"null")
    _command: requests.Command | None = attrs.field(default=None)

    def begin(self) -> None:
        """Its outcome is due now."""
        self.arrive(self.calls.now(), OutcomeKind.VALUE, self._data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The command goes in the same write as the outcome, so it is applied once."""
        if self._command is not None and ending is OutcomeKind.VALUE:
            self.calls.journal.command(self._command)
        super().record(ending, data)


class Unrunnable(Pending):
    """A trusted call whose recorded arguments no longer fit. It can be replayed, but not run."""

    def __init__(self, calls: OpenCalls, call: Called, block: Action) -> None:
        super().__init__(calls, call)
        self._block = block

    def begin(self) -> None:
        """It was in flight."""
        self._block()

    def replay(self, entry: Settled | Retried) -> bool:
        """Its failed attempts change nothing."""
        return isinstance(entry, Retried) or super().replay(entry)


class Sleep(Pending):
    """A timer that a branch waits for."""

    _timer: Timer | None = None

    def begin(self) -> None:
        """Set the timer."""
        assert self.call.wake_at is not None
        self._timer = self.calls.timers.add(
            self.call.wake_at, lambda: self.record(OutcomeKind.VALUE, b"null")
        )

    def stop(self, ending: OutcomeKind) -> None:
        """Drop the timer."""
        self.calls.timers.cancel(self._timer)
        super().stop(ending)


class Enclosing(Pending):
    """A call that the code ends itself, by leaving a block or returning from a sub-workflow."""

    def replay(self, entry: Settled | Retried) -> bool:
        """Nothing is delivered to it."""
        return False

    def end(self, note: Callable[[Settled], bool], ending: OutcomeKind, data: bytes = b"") -> None:
        """Close the call, unless something else has. ``note`` is `Recorder.note`."""
        if self.outcome is None:
            entry = Settled(self.calls.now(), self.call.id, self.position, ending, data)
            note(entry)
            self.calls.arrivals.cancel(self._arrival)
            self.settle(entry)


class Deadline(Enclosing):
    """A timer whose delivery cancels a scope."""

    def __init__(self, calls: OpenCalls, call: Called, cancel: Action) -> None:
        super().__init__(calls, call)
        self._cancel = cancel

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
            self._cancel()


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class InputWait(Pending):
    """A wait for a promise or a message. A value that doesn't fit is set aside, and it waits on."""

    _key: bytes = attrs.field()
    shape: Shape = attrs.field()
    _codec: Codec = attrs.field()
    # Whether its timeout has been put off for the input at hand.
    _overdue = False

    def begin(self) -> None:
        """Listen, and tell the store what this code accepts, so that a sender can be refused."""
        expects = expectation_of(self.shape)
        if self.call.kind is Kind.PROMISE or expects != self.call.expects:
            self.calls.journal.command(requests.Expect(self._key, self.call.id, expects))
        self.calls.inbox.listen(self._key, self, outside=True, old=self.old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """The input counts from when it was stored."""
        if self.stopping is None:
            self.arrive(signal.at, signal.ending, signal.data)

    def withdraw_offer(self) -> None:
        """What it was offered has gone, so it waits again."""
        if self.stopping is None:
            self.calls.arrivals.cancel(self._arrival)
            self._arrival = None
            if self._overdue:
                self._overdue = False
                self._deadline = self.calls.timers.add(self.call.at, self.on_deadline)

    def on_deadline(self) -> None:
        """A timeout of 0 takes what is there, even if the clocks differ by a hair."""
        if self.old or self._arrival is None or self.call.deadline != self.call.at:
            super().on_deadline()
        else:
            self._overdue = True

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """The command that deletes a message shares a write with the entry that delivers it."""
        calls, inbox, call = self.calls, self.calls.inbox, self.call
        if ending is OutcomeKind.VALUE and self._key in calls.promises_taken:
            # The workflow has acted on this value, so it can't change. The two types disagree.
            if reason := misfit(self.shape, data):
                unfit = SerializationError(f"promise {call.name!r}: {reason}")
                ending, data = OutcomeKind.ERROR, self._codec.encode_error(unfit)
        elif ending is OutcomeKind.VALUE:
            if reason := self._objection(data):
                key = inbox.pass_over(self._key)
                calls.journal.command(requests.SetAside(key, call.name, reason))
                return
            if call.kind is Kind.RECEIVE:
                calls.journal.command(requests.Consume(inbox.take_message(self._key)))
        inbox.leave(self._key, self)
        super().record(ending, data)

    def _objection(self, data: bytes) -> str | None:
        """A message goes to this wait alone, and a promise's value to every wait on it."""
        waits = self.calls.inbox.listeners[self._key] if self.call.kind is Kind.PROMISE else [self]
        for shape in dict.fromkeys(each.shape for each in waits if isinstance(each, InputWait)):
            if reason := misfit(shape, data):
                return reason
        return None

    def settle(self, entry: Settled) -> None:
        """A promise whose value has been delivered keeps it."""
        if self.call.kind is Kind.PROMISE and entry.ending is OutcomeKind.VALUE:
            self.calls.promises_taken.add(self._key)
        super().settle(entry)


def misfit(shape: Shape, data: bytes) -> str | None:
    """Why a value from outside doesn't fit a type, if it doesn't."""
    try:
        shape.decode(data)
    except (SerializationError, LimitExceeded) as error:
        return str(error)
    return None


class Closing(Pending):
    """Closes a mailbox, and takes what is in it. If it is cancelled, it takes nothing.

    ``shape`` is that of one message.
    """

    def __init__(self, calls: OpenCalls, call: Called, shape: Shape) -> None:
        super().__init__(calls, call)
        self._key = keys.closed(call.name)
        self._shape = shape

    def begin(self) -> None:
        """The write that closes the mailbox also reads it, so no message falls between the two."""
        self.calls.journal.command(requests.CloseMailbox(self.call.name))
        self.calls.inbox.listen(self._key, self, outside=False, old=self.old)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """The mailbox is closed, and these are its messages."""
        self.calls.inbox.leave(key, self)
        if self.stopping is None:
            self.arrive(signal.at, OutcomeKind.VALUE, signal.data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """A message that doesn't fit is set aside."""
        calls, name = self.calls, self.call.name
        mailbox = keys.mailbox(name)
        calls.inbox.leave(self._key, self)
        if ending is OutcomeKind.VALUE:
            values = []
            for number, value in calls.inbox.take_rest(mailbox, decode_whole_mailbox(data)):
                if reason := misfit(self._shape, value):
                    calls.journal.command(requests.SetAside(mailbox + number, name, reason))
                else:
                    calls.journal.command(requests.Consume(mailbox + number))
                    values.append(value)
            data = b"[%b]" % b",".join(values)
        super().record(ending, data)


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class NextRequest(Pending):
    """A wait on the queues of several handlers, for the request that was stored first."""

    _queues: Sequence[bytes] = attrs.field()
    _check: Callable[[Request], object] = attrs.field()
    _codec: Codec = attrs.field()
    # The number and queue of the oldest request on offer.
    _oldest: tuple[bytes, bytes] | None = None

    def begin(self) -> None:
        """Listen."""
        self.calls.inbox.listen_for_requests(self._queues, self)

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """A request counts from when it was stored."""
        offer = self.calls.inbox.number_on_offer(key), key
        if self.stopping is None and (self._oldest is None or offer < self._oldest):
            self._oldest = offer
            self.arrive(signal.at, OutcomeKind.VALUE, signal.data)

    def record(self, ending: OutcomeKind, data: bytes) -> None:
        """Arguments that don't fit are refused here, and recorded as an error.

        So the history says which requests reached their handlers. If one of those stops fitting,
        replay blocks, rather than quietly skipping what the handler did.
        """
        calls = self.calls
        if ending is OutcomeKind.VALUE:
            assert self._oldest is not None
            calls.journal.command(requests.Consume(calls.inbox.take_message(self._oldest[1])))
            request = decode_request(data)
            try:
                self._check(request)
            except (SerializationError, LimitExceeded) as error:
                ending = OutcomeKind.ERROR
                data = self._codec.encode_error(SerializationError(str(error)))
                calls.journal.command(answer_to(request, ending, data))
        for key in self._queues:
            calls.inbox.leave(key, self)
        super().record(ending, data)


def answer_to(request: Request, ending: OutcomeKind, data: bytes) -> requests.Answer:
    """The command that answers a request. It must share a write with the outcome's entry."""
    return requests.Answer(bytes.fromhex(request.id), request.name, ending, data)


Answerable = requests.Send | requests.StartChild | requests.Acquire | requests.Tag


class Throttle(NamedTuple):
    """What one ``.throttle()`` asked for."""

    name: str
    rate: float
    per: float
    cost: float


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Answered(Pending):
    """A command that the store answers. Once made it is seen through.

    Each run that finds the call open sends the command again, and the store ignores a repeat. So
    the answer must stay in the store until the write that records it, which consumes it.
    """

    command: Answerable = attrs.field()
    _sent = False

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
        self._arrival = self._calls.arrivals.add(signal.at, action)

    def end(self) -> None:
        """Use up the grants, and leave any queue."""
        calls = self._calls
        calls.arrivals.cancel(self._arrival)
        for request in self._requests:
            calls.inbox.leave(request.key, self)
            calls.journal.command(requests.LeaveLimiter(request.key))
        self._requests, self._passed = [], None


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Child(Answered):
    """A child execution that its caller waits for, even after cancelling it."""

    command: requests.StartChild = attrs.field()
    _wanted: Sequence[Throttle] = attrs.field()

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._throttles = Throttles(self, self._wanted, self.command.child.priority, self._send)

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


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Asking(Pending):
    """A request to an execution. A cancel or timeout ends only the wait for its answer."""

    _command: requests.PutQuestion = attrs.field()
    # Gives the error to record for an answer that isn't of the wanted type.
    _misfit: Callable[[bytes], bytes | None] = attrs.field()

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

"""The pending calls of requests: a serving block's wait for the next one, and a workflow's own."""

from collections.abc import Callable, Sequence

from .._errors import LimitExceeded, SerializationError
from .._records import keys, requests
from .._records.asks import Request, decode_request
from .._records.items import Signal
from .._records.journal import Called, OutcomeKind
from .._values import Codec
from .pending import OpenCalls, Pending


class NextRequest(Pending):
    """A wait on the queues of several handlers, for the request that was stored first."""

    # The number and queue of the oldest request on offer.
    _oldest: tuple[bytes, bytes] | None = None

    def __init__(
        self,
        calls: OpenCalls,
        call: Called,
        queues: Sequence[bytes],
        check: Callable[[Request], object],
        codec: Codec,
    ) -> None:
        super().__init__(calls, call)
        self._queues = queues
        self._check = check
        self._codec = codec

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
        self._command = requests.Ask(keys.reply(call.id), question)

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

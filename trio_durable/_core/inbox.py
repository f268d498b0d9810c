"""A run's remote waits: who listens on which key, and which keys to ask the store about."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from .._records import keys
from .._records.items import Signal


class Listener(Protocol):
    """A call that waits for a signal."""

    def on_signal(self, key: bytes, signal: Signal) -> None:
        """The signal is there. For a mailbox it is an offer, until `Inbox.take_message`."""


@runtime_checkable
class InputListener(Protocol):
    """A listener on a mailbox or a promise."""

    def withdraw_offer(self) -> None:
        """What it was offered has gone."""


class Inbox:
    """A mailbox offers one message at a time, so a cancelled receive can't reorder them."""

    def __init__(self) -> None:
        self.listeners: dict[bytes, OrderedDict[Listener, None]] = {}
        # Messages that were fetched and not used up, oldest first, and the last number fetched.
        # They stay in the store until a `Consume` shares a write with the entry that took them.
        self._messages: dict[bytes, deque[tuple[bytes, Signal]]] = {}
        self._fetched: dict[bytes, bytes] = {}
        self._taken: dict[bytes, bytes] = {}
        # Promises whose value the next write will set aside. One on its way may bring it again.
        self._passed_over: set[bytes] = set()
        # An execution's requests are numbered across all its queues. For each queue, a number up to
        # which none of its requests is still unfetched; and the empty queues last asked about.
        self._complete_to: dict[bytes, bytes] = {}
        self._asked_queues: list[bytes] = []
        self._serves = False
        # Keys on which applications answer, and not the store. Only these can beat a timer unseen.
        self._outside: dict[bytes, None] = {}
        self.to_watch: dict[bytes, None] = {}
        # While this is set the run delivers nothing: the store may hold something older than
        # anything in hand, and delivering now would put the two out of order.
        self.unsure = False
        # Whether the question that will end that has yet to be sent.
        self._must_ask = False
        self._checked_at = 0.0

    def listen(self, key: bytes, listener: Listener, *, outside: bool, old: bool) -> None:
        """Begin a wait. It is ``old`` if an earlier run of the execution began it."""
        self.listeners.setdefault(key, OrderedDict())[listener] = None
        if outside:
            self._outside[key] = None
        if key not in self._messages:
            self.to_watch[key] = None
            if outside or old:
                self.unsure = self._must_ask = True
        elif len(self.listeners[key]) == 1:
            self._offer(key)

    def listen_for_requests(self, queues: Sequence[bytes], listener: Listener) -> None:
        """Wait on several queues. The store is asked first only if it may have an older request."""
        self._serves = True
        at_hand = [self.number_on_offer(key) for key in queues if key in self._messages]
        oldest = min(at_hand, default=None)
        for key in queues:
            before = self.unsure, self._must_ask
            self.listen(key, listener, outside=True, old=False)
            if oldest is not None and self._complete_to.get(key, b"") >= oldest:
                self.unsure, self._must_ask = before

    def leave(self, key: bytes, listener: Listener) -> None:
        """End a wait, if it has begun."""
        listeners = self.listeners.get(key)
        if listeners is None or listener not in listeners:
            return
        was_first = next(iter(listeners)) is listener
        del listeners[listener]
        if not listeners:
            del self.listeners[key]
            self._outside.pop(key, None)
        elif was_first and key in self._messages:
            self._offer(key)
        elif was_first and key.startswith((keys.MAIL, keys.REQUEST)):
            self.to_watch[key] = None
            self.unsure = self._must_ask = True

    def number_on_offer(self, key: bytes) -> bytes:
        """The number of the message or request on offer."""
        return self._messages[key][0][0]

    def take_message(self, key: bytes) -> bytes:
        """Use up the message on offer, and give its key in the store."""
        number, _ = self._messages[key].popleft()
        if not self._messages[key]:
            del self._messages[key]
        self._taken[key] = number
        return key + number

    def take_rest(
        self, key: bytes, mailbox: Sequence[tuple[bytes, bytes]]
    ) -> list[tuple[bytes, bytes]]:
        """Of all that a closed mailbox held, use up and give what no receive has taken since."""
        rest = [each for each in mailbox if each[0] > self._taken.get(key, b"")]
        if rest:
            self._taken[key] = self._fetched[key] = rest[-1][0]
        if self._messages.pop(key, None) and key in self.listeners:
            self._withdraw(key)
        return rest

    def pass_over(self, key: bytes) -> bytes:
        """Take back the message or value on offer, and give its key in the store. All wait on."""
        self._withdraw(key)
        if key not in self._messages:
            self._passed_over.add(key)
            return key
        stored = self.take_message(key)
        if key in self._messages:
            self._offer(key)
        else:
            self.to_watch[key] = None
            self.unsure = self._must_ask = True
        return stored

    def _withdraw(self, key: bytes) -> None:
        for listener in self.listeners[key]:
            assert isinstance(listener, InputListener)
            listener.withdraw_offer()
            if key.startswith(keys.MAIL):
                break  # Only the first had an offer.

    def notice(self, key: bytes) -> None:
        """The store has something new under this key."""
        if key in self.listeners and key not in self._messages:
            self.to_watch[key] = None
            if key.startswith(keys.REQUEST):
                # Another queue may have an older one, whose notice is still on its way.
                self.to_watch |= {k: None for k in self._outside if k.startswith(keys.REQUEST)}

    def check_before(self, timer: float, now: float) -> None:
        """Before a timer fires, ask whether anything beat it whose notice is still on its way."""
        if self._outside and self._checked_at < timer:
            self._checked_at = now
            self.to_watch.update(self._outside)
            self.unsure = self._must_ask = True

    def take_watches(self, everything: bool) -> dict[bytes, bytes]:
        """The keys to ask about in the next write."""
        self._must_ask = False
        self._passed_over.clear()
        if not (everything or self.to_watch):
            return {}
        wanted, self.to_watch = self.listeners if everything else self.to_watch, {}
        watches = {key: self._fetched.get(key, b"") for key in wanted if key in self.listeners}
        if self._serves:
            self._asked_queues = [
                key for key in watches if key.startswith(keys.REQUEST) and key not in self._messages
            ]
        return watches

    def answer(self, signals: Sequence[tuple[bytes, bytes, Signal]]) -> None:
        """Hand out what the store found."""
        self.unsure = self._must_ask
        if self._asked_queues:
            self._note_complete(signals)
        for key, number, signal in signals:
            if number:
                if number <= self._fetched.get(key, b""):
                    continue
                self._fetched[key] = number
                messages = self._messages.setdefault(key, deque())
                messages.append((number, signal))
                if len(messages) == 1 and key in self.listeners:
                    self._offer(key)
            elif key not in self._passed_over:
                for listener in list(self.listeners.get(key, ())):
                    listener.on_signal(key, signal)

    def _note_complete(self, signals: Sequence[tuple[bytes, bytes, Signal]]) -> None:
        # A queue that gave some may have more behind them. One that gave none had none.
        last = {key: number for key, number, _ in signals if key.startswith(keys.REQUEST)}
        newest = max((*last.values(), *self._complete_to.values()), default=b"")
        for key in self._asked_queues:
            self._complete_to[key] = last.get(key, newest)
        self._asked_queues = []

    def _offer(self, key: bytes) -> None:
        next(iter(self.listeners[key])).on_signal(key, self._messages[key][0][1])

"""Getting each claim's writes into batches, the urgent ones first, and its answers back."""

import functools
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Protocol

import attrs

from .._backoff import Backoff
from .._commit.batcher import BATCH_LIMIT, Batcher
from .._commit.writer import Batch
from .._core.events import Action
from .._errors import StoreError
from .._records.execution import Execution
from .._records.requests import Ack, Append, StartChild
from .._steps.timers import Timers
from .._stores.interface import Busy, CommitInDoubt
from .._transitions.append import append
from ..scheduling._policy import DEFAULT_PRIORITY

logger = logging.getLogger("trio_durable")

# A lock that another session holds is mostly gone in a moment, so at first nobody is told.
_QUIET_SECONDS = 5
_BUSY_PAUSE = 0.05

# How many executions a batch may claim, or start out of turn, and still be quick.
FEW = 8

_LONG_WRITE_SECONDS = 0.1
# How long to wait for the next write of urgent work, as while a quick step runs.
_GAP_SECONDS = 0.05


class Precedence:
    """After a long write, work of a higher priority has the batches to itself for a while.

    Otherwise each of its writes would wait for one long write and share the next. The rest is held
    back only while such work is writing, and for no longer than the long write took.
    """

    def __init__(self, now: Callable[[], float], timers: Timers, wake: Callable[[], None]) -> None:
        self._now = now
        self._timers = timers
        self._wake = wake
        # The lowest priority in the last long write, and the highest to stir since the last batch.
        self._bulk = DEFAULT_PRIORITY
        self._highest = -math.inf
        self._quiet_at = self._ends_at = -math.inf
        # When the batch on its way was made, unless it holds anything back.
        self._sent_at = math.inf
        self._was_long = False

    def note(self, priority: int) -> None:
        """Work of this priority is about to write, or has just been answered."""
        if priority > self._highest:
            self._highest = priority

    def held_back(self, starts: int) -> int | None:
        """The highest priority that must stay out of a batch with so many starts, if any."""
        self._sent_at = now = self._now()
        if self._highest > self._bulk:
            self._quiet_at = now + _GAP_SECONDS
        self._highest = -math.inf
        until = min(self._quiet_at, self._ends_at)
        follows_long, self._was_long = self._was_long, False
        if now < until <= now + _GAP_SECONDS:  # The clock may have been set back.
            self._timers.set(self._wake, until)
        elif follows_long and 0 < starts <= FEW:
            self._wake()  # They go ahead, and their claims show whether they are urgent.
        else:
            return None
        self._sent_at = math.inf
        return self._bulk

    def answered(self, priorities: Collection[int]) -> None:
        """The batch is done. It wrote or claimed executions of these priorities."""
        for priority in priorities:
            self.note(priority)
        now = self._now()
        if (took := now - self._sent_at) >= _LONG_WRITE_SECONDS:
            self._bulk, self._ends_at = min(priorities, default=DEFAULT_PRIORITY), now + took
            self._was_long = True


class Appender(Protocol):
    """A claim."""

    execution: Execution

    def take_append(self) -> Append | None:
        """What it has for the store, if it may still write."""

    def accepted(self, request: Append, ack: Ack, tenure: int | None) -> None:
        """The append is on the disk. It was sent during this `Store.tenure`."""

    def held_up(self, error: StoreError) -> None:
        """The append was not stored, and will be sent again."""

    def try_again(self) -> None:
        """It is time to call `Appends.send_again`."""

    def refused(self, error: Exception) -> None:
        """The append was not stored, or may not have been, and won't be sent again."""


@attrs.define
class _Held:
    request: Append
    on_timer: Action
    since: float
    backoff: Backoff = attrs.Factory(Backoff)
    doubt: CommitInDoubt | None = None
    logged: bool = False
    due: bool = False


class Appends:
    """Each claim has at most one append unanswered, so its journal reaches the store in order."""

    def __init__(self, batcher: Batcher, timers: Timers) -> None:
        self._batcher = batcher
        self._timers = timers
        self.precedence = Precedence(batcher.store.now, timers, batcher.wake)
        self._waiting: OrderedDict[Appender, None] = OrderedDict()
        self._sent: dict[Appender, Append] = {}
        # Appends that the store couldn't take, as for lack of room. Dropping one would run its
        # steps again, so it is kept and sent again, and nothing newer from that claim goes first.
        self._held: dict[Appender, _Held] = {}
        self._retrying = True

    @property
    def held(self) -> int:
        """How many wait until the store can take them."""
        return len(self._held)

    def add(self, claim: Appender) -> None:
        """Have a claim's next append go in the next batch."""
        self._batcher.wake()
        self.precedence.note(claim.execution.priority)
        self._waiting[claim] = None

    def discard(self, claim: Appender) -> None:
        """Send nothing more for a claim."""
        self._waiting.pop(claim, None)
        if (held := self._held.pop(claim, None)) is not None:
            self._timers.drop(held.on_timer)

    def stop_retrying(self) -> None:
        """The worker is stopping. Each held append gets one more try."""
        self._retrying = False
        for claim in self._held:
            self.send_again(claim)

    def fill(self, batch: Batch, held_back: int | None) -> None:
        """Add to a batch that is about to go. See `Precedence.held_back`."""
        self._sent = {}
        ready = (
            each
            for each in self._waiting
            if held_back is None or each.execution.priority > held_back
        )
        taken = list(islice(ready, BATCH_LIMIT))
        for claim in taken:
            del self._waiting[claim]
            if (held := self._held.get(claim)) is None:
                request = claim.take_append()
            else:
                request, held.due = held.request if held.due else None, False
            if request is not None:
                self._sent[claim] = request
                batch.operations.append(functools.partial(append, request=request))
                batch.ids.append(request.id)
                for command in request.commands:
                    if type(command) is StartChild:
                        batch.ids.append(command.child.id)
        if self._waiting and len(taken) == BATCH_LIMIT:
            self._batcher.wake()

    def absorb(self, results: Sequence[Ack | Exception], tenure: int | None) -> set[int]:
        """Take the results of what `fill` added, and give the priorities that it had."""
        sent, self._sent = self._sent, {}
        for (claim, request), result in zip(sent.items(), results, strict=True):
            if isinstance(result, Ack):
                if claim in self._held:
                    self.discard(claim)
                    self.add(claim)
                claim.accepted(request, result, tenure)
            elif isinstance(result, StoreError) and self._may_resend(request, result):
                self._hold(claim, request, result)
            else:
                # If an earlier try was stored after all, this one is refused as a stranger's.
                doubt = self._held[claim].doubt if claim in self._held else None
                claim.refused(doubt or result)
        return {claim.execution.priority for claim in sent}

    def _may_resend(self, request: Append, error: StoreError) -> bool:
        if request.create is not None:  # Its caller is told instead.
            return False
        if isinstance(error, Busy) or not self._retrying:
            return isinstance(error, Busy)
        # Only entries move the position, by which the store tells a repeat.
        return bool(request.entries) or not isinstance(error, CommitInDoubt)

    def _hold(self, claim: Appender, request: Append, error: StoreError) -> None:
        now = self._batcher.store.now()
        held = self._held.setdefault(claim, _Held(request, claim.try_again, now))
        if isinstance(error, CommitInDoubt):
            held.doubt = error
        if isinstance(error, Busy) and now < held.since + _QUIET_SECONDS:
            self._timers.set(held.on_timer, now + _BUSY_PAUSE)
            return
        if not held.logged:
            held.logged = True
            logger.error("execution %r waits until it can be written: %s", request.id, error)
        if self._retrying:
            self._timers.set(held.on_timer, now + held.backoff.next())
            claim.held_up(error)
        else:
            claim.refused(error)

    def send_again(self, claim: Appender) -> None:
        """Have a claim's held append go in the next batch."""
        if (held := self._held.get(claim)) is not None:
            held.due = True
            self.add(claim)

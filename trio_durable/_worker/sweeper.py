"""When a worker sweeps the store, and what it asks of each sweep."""

import logging
import math
from collections.abc import Iterable

from .._commit.batcher import Batcher
from .._records import keys
from .._records.items import WorkerLoad
from .._stores.interface import ORPHANS, WORK
from .._transitions.sweep import Sweep, Swept
from .claim import Claim
from .options import Options
from .slots import Slots
from .timers import Timers

logger = logging.getLogger("trio_durable")

_FIRST_BACKOFF = 0.1
_LONGEST_BACKOFF = 10


class Sweeper:
    """A sweep rides on every batch, and does nothing unless forced or the batch made work."""

    def __init__(
        self, name: str, batcher: Batcher, options: Options, slots: Slots, timers: Timers
    ) -> None:
        self.name = name
        self.has_peers = False
        self._batcher = batcher
        self._routes = options.routes
        self._group = keys.digest(repr(sorted(options.routes)))
        self._slots = slots
        self._timers = timers
        self._forced = self._recover = self._recount = True
        self._lost_track = False
        self._passed_over = 0
        self._backoff = 0.0
        self._failed_at = -math.inf
        self._resting = False

    def force(self) -> None:
        """Sweep soon, whether or not there is anything else to write."""
        self._forced = True
        self._batcher.wake()

    def hear(self, topics: set[int]) -> None:
        """Others have changed the store."""
        if ORPHANS in topics:
            self._recount = True
            self.poll()
        elif WORK in topics:
            self.force()

    def poll(self) -> None:
        """Look for everything, in case its announcement was lost."""
        self._recover = True
        self.force()

    def slot_freed(self) -> None:
        """Sweep if anyone may want the slot, or should know of it."""
        if self._slots.backlog or self._slots.woken or self.has_peers:
            self.force()

    def request(self, stays: Iterable[Claim]) -> Sweep | None:
        """The sweep for the batch that is about to go."""
        if self._resting:
            return None
        slots = self._slots
        claims = ((stay.execution.token, stay.execution.epoch) for stay in stays)
        request = Sweep(
            worker=self.name,
            routes=self._routes,
            load=WorkerLoad(self._group, slots.busy, slots.capacity),
            slots=slots.offer(),
            woken=slots.heads() if slots.woken else {},
            passed_over=self._passed_over,
            forced=self._forced,
            recover=self._recover,
            recount=self._recount,
            in_memory=frozenset(claims) if self._lost_track else None,
        )
        self._forced = self._recover = self._recount = self._lost_track = False
        return request

    def absorb(self, request: Sweep, swept: Swept) -> None:
        """Plan the next sweep, once this one's claims have their slots."""
        slots = self._slots
        self._passed_over, self.has_peers = swept.passed_over, swept.has_peers
        slots.backlog = swept.backlog
        self._timers.set(self.force, swept.again_at)
        if swept.recovered:
            logger.warning(
                "recovering %d executions whose worker died, among them %r",
                *(len(swept.recovered), swept.recovered[0]),
            )
        # With slots left over, a backlog is work that was left for a peer.
        filled = len(swept.claims) + len(swept.granted) == request.slots
        if slots.free > 0 and (slots.woken or (slots.backlog and filled)):
            self.force()

    def failed(self, error: Exception) -> None:
        """A write has failed, so the store may show as running here what no longer is."""
        self._lost_track = self._recover = True
        if self._resting:
            return
        now = self._batcher.store.now()
        again = now - self._failed_at < 2 * _LONGEST_BACKOFF
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF) if again else _FIRST_BACKOFF
        self._failed_at, self._resting = now, True
        logger.error("a write failed; what it held up resumes in %g s: %s", self._backoff, error)
        self._timers.set(self._try_again, now + self._backoff)

    def _try_again(self) -> None:
        self._resting = False
        self.force()

"""When a worker sweeps the store, and what it asks of each sweep."""

import functools
import logging
import math
from collections.abc import Iterable

from .._commit.batch import Batch
from .._commit.batcher import Batcher
from .._records import keys
from .._records.execution import Execution
from .._records.items import WorkerLoad
from .._stores.interface import ORPHANS, WORK
from .._transitions.setbacks import Setbacks
from .._transitions.sweep import Sweep, Swept, sweep
from .._transitions.workers import own_profile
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
        # What the next sweep must do. See `Sweep`.
        self._forced = self._recover = self._recount = True
        # Set after a write whose outcome is unknown. The store may then show an execution as this
        # worker's that no claim holds, and nobody else would recover it while the worker lives.
        self._lost_track = False
        self._sent: Sweep | None = None
        slots.on_room = self._on_room
        self._passed_over = 0
        self._backoff = 0.0
        self._failed_at = -math.inf
        self._resting = False
        self._setbacks = Setbacks()
        self._profile = own_profile(name, options.routes, options.concurrency, batcher.store.now())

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

    def _on_room(self) -> None:
        """Sweep if anyone may want a free slot, or should know of it."""
        if self._slots.backlog or self._slots.woken or self.has_peers:
            self.force()

    def fill(self, batch: Batch, held: Iterable[Execution]) -> None:
        """Add a sweep to the batch that is about to go. ``held`` are the worker's claims."""
        if self._resting or not (batch.operations or self._forced):
            return
        slots = self._slots
        claims = ((each.token, each.epoch) for each in held)
        self._sent = Sweep(
            worker=self.name,
            routes=self._routes,
            load=WorkerLoad(self._group, len(slots.holders), slots.capacity),
            slots=slots.offer(),
            woken=slots.heads() if slots.woken else {},
            passed_over=self._passed_over,
            forced=self._forced,
            recover=self._recover,
            recount=self._recount,
            in_memory=frozenset(claims) if self._lost_track else None,
            caution=self._setbacks.caution,
            profile=self._profile,
        )
        self._forced = self._recover = self._recount = self._lost_track = False
        batch.sweep = functools.partial(sweep, request=self._sent)

    def absorb(self, swept: Swept) -> None:
        """Plan the next sweep, once this one's claims have their slots."""
        slots, request = self._slots, self._sent
        assert request is not None
        self._passed_over, self.has_peers = swept.passed_over, swept.has_peers
        slots.backlog = swept.backlog
        self._timers.set(self.force, swept.again_at)
        for line in self._setbacks.swept(swept.problems, swept.nominee, self._batcher.store.now()):
            logger.error("%s", line)
        if swept.recovered:
            logger.warning(
                "recovering %d executions whose worker died, among them %r",
                *(len(swept.recovered), swept.recovered[0]),
            )
        # With slots left over, a backlog is work that was left for a peer.
        filled = len(swept.claims) + len(swept.granted) == request.slots
        if slots.free > 0 and (slots.woken or (slots.backlog and filled)):
            self.force()

    def sweep_failed(self, error: Exception) -> None:
        """A sweep has failed. If one schedule is to blame, the rest needn't wait."""
        self._recount = True
        if (lines := self._setbacks.failed(error, self._batcher.store.now())) is None:
            self.failed(error)
            return
        for line in lines:
            logger.error("%s", line)
        self._lost_track = True
        self.poll()

    def failed(self, error: Exception) -> None:
        """The store has failed a sweep or a claim. Pause, then take stock."""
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

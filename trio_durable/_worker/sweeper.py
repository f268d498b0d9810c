"""When a worker sweeps the store, and what it asks of each sweep."""

import functools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

from .._backoff import Backoff
from .._commit.batcher import Batcher
from .._commit.writer import Batch
from .._records import keys
from .._records.execution import Execution
from .._records.items import WorkerLoad
from .._steps.timers import Timers
from .._stores.interface import ORPHANS, WORK, Busy, CommitInDoubt, Unavailable
from .._transitions import activity, schedules
from .._transitions.schedules import UnusableTiming
from .._transitions.sweep import Chore, Sweep, Swept, do_chore, sweep
from .._transitions.workers import own_profile
from .appends import FEW
from .options import Options
from .slots import Slots

logger = logging.getLogger("trio_durable")

_OUTAGE = (Unavailable, CommitInDoubt)
# How soon to try again what another session has locked.
_BUSY_SECONDS = 0.25
_LONGEST_BUSY_SECONDS = 5
_FOLD_SECONDS = 60
_LONGEST_DELAY = 60.0
_REPEAT_LOG_SECONDS = 3600
_LINES_AT_ONCE = 10
_LONGEST_REASON = 500


class Setbacks:
    """The chores that this worker failed at. They stay in the store, for a worker that can."""

    def __init__(self) -> None:
        # When to try each again. It is replaced, not changed, as the writer may be reading it.
        self.until: dict[bytes, float] = {}
        self._waiting: dict[bytes, Chore] = {}
        self._backoffs: dict[bytes, Backoff] = {}
        self._logged_at: dict[str, float] = {}

    def due(self, now: float) -> list[Chore]:
        """Take out the chores that are to be tried again."""
        due = [key for key in self._waiting if self.until.get(key, now) <= now]
        return [self._waiting.pop(key) for key in due]

    def pause(self, chore: Chore, until: float) -> None:
        """Set a chore aside."""
        self.until = self.until | {chore.key: until}
        self._waiting[chore.key] = chore

    def take(self, failed: Sequence[tuple[Chore, str]], done: set[bytes], now: float) -> None:
        """Set aside and log the chores that failed, each with its reason, and forget the rest."""
        # One that is long overdue, and hasn't failed again, was done by another worker.
        self.until = {
            key: at
            for key, at in self.until.items()
            if key not in done and at + _LONGEST_DELAY > now
        }
        self._backoffs = {key: each for key, each in self._backoffs.items() if key in self.until}
        for chore, _ in failed:
            backoff = self._backoffs.setdefault(chore.key, Backoff(1, _LONGEST_DELAY))
            self.pause(chore, now + backoff.next())
        if failed:
            self.log([f"{chore.subject} is held up: {reason}" for chore, reason in failed], now)

    def log(self, lines: list[str], now: float, level: int = logging.ERROR) -> None:
        """Log each once an hour. Those that don't fit now get their turn at a retry."""
        logged = {k: at for k, at in self._logged_at.items() if at + _REPEAT_LOG_SECONDS > now}
        news = [line for line in dict.fromkeys(lines) if line not in logged]
        for line in news[:_LINES_AT_ONCE]:
            logger.log(level, "%s", line)
            logged[line] = now
        if len(news) > _LINES_AT_ONCE:
            logger.log(level, "%d more are held up", len(news) - _LINES_AT_ONCE)
        self._logged_at = logged


def _reason(error: Exception) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, UnusableTiming) else error
    return str(cause)[:_LONGEST_REASON].encode(errors="replace").decode()


def _note_problem(name: str, reason: str) -> Chore:
    """A chore with no key, which isn't tried again."""
    return Chore(b"", "", lambda txn, _: schedules.note_problem(txn, name, reason))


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
        self._passed_over = self._left = 0
        self._backoff = Backoff()
        self._failed_at = -math.inf
        self._resting = False
        self._folded_at = -math.inf
        self._setbacks = Setbacks()
        self._careful = self._owes_sweep = False
        # For the next batch, and in the one that is on its way.
        self._chores: list[Chore] = []
        self._chores_sent: list[Chore] = []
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
        if abs((now := self._batcher.store.now()) - self._folded_at) >= _FOLD_SECONDS:
            self._folded_at = now
            self._chores.append(Chore(b"", "", lambda txn, _: activity.fold(txn)))
        self.force()

    def _on_room(self) -> None:
        """Sweep if anyone may want a free slot, or should know of it."""
        if self._slots.backlog or self._slots.woken or self.has_peers:
            self.force()

    def fill(self, batch: Batch, held: Iterable[Execution], *, brief: bool) -> None:
        """Add a sweep, or the last one's chores, to a batch. ``held`` are the worker's claims.

        A ``brief`` sweep only rides along, claims a few, and leaves the alarms to the next.
        """
        if self._resting or not (batch.operations or (self._forced and not brief)):
            return
        if not self._owes_sweep:  # Or chores that fall due in turn would keep every sweep out.
            self._chores += self._setbacks.due(self._batcher.store.now())
        self._chores_sent, self._chores = self._chores, []
        batch.operations += [functools.partial(do_chore, chore=each) for each in self._chores_sent]
        self._owes_sweep = any(each.key for each in self._chores_sent)
        if self._owes_sweep:
            return  # The next sweep is to know which of them failed.
        slots = self._slots
        claims = ((each.token, each.epoch) for each in held)
        self._sent = Sweep(
            worker=self.name,
            routes=self._routes,
            load=WorkerLoad(self._group, len(slots.holders), slots.capacity),
            slots=slots.offer(FEW if brief else slots.capacity),
            woken=slots.heads() if slots.woken else {},
            passed_over=self._passed_over,
            forced=self._forced or self._lost_track,
            recover=self._recover,
            recount=self._recount,
            in_memory=frozenset(claims) if self._lost_track else None,
            careful=self._careful,
            set_aside=self._setbacks.until,
            left=self._left,
            profile=self._profile,
            brief=brief,
        )
        self._forced = self._recover = self._recount = self._lost_track = False
        batch.sweep = functools.partial(sweep, request=self._sent)

    def absorb_chores(self, results: Sequence[Any]) -> Sequence[Any]:
        """Take the results of the chores, which come last, and give the rest."""
        chores, self._chores_sent = self._chores_sent, []
        rest = len(results) - len(chores)
        failed: list[tuple[Chore, str]] = []
        done: set[bytes] = set()
        # Trying many that are locked must not take up the worker's time.
        pause = min(_BUSY_SECONDS * max(1, len(self._setbacks.until) / 50), _LONGEST_BUSY_SECONDS)
        for chore, result in zip(chores, results[rest:], strict=True):
            if isinstance(result, Swept):
                done.add(chore.key)
                self._report(result)
                self._recount |= bool(result.recovered)
                continue
            self._recover = True
            if chore.key and isinstance(result, Busy):
                self._setbacks.pause(chore, self._batcher.store.now() + pause)
            elif chore.key and not isinstance(result, _OUTAGE):
                failed.append((chore, _reason(result)))
                if chore.schedule is not None:
                    self._chores.append(_note_problem(chore.schedule, _reason(result)))
        if chores or self._setbacks.until:
            self._setbacks.take(failed, done, self._batcher.store.now())
        if any(each.key for each in chores):
            self.force()
        return results[:rest]

    def absorb(self, swept: Swept) -> None:
        """Plan the next sweep, once this one's claims have their slots."""
        slots, request = self._slots, self._sent
        assert request is not None
        self._passed_over, self.has_peers = swept.passed_over, swept.has_peers
        self._lost_track |= swept.lost_track
        slots.backlog = swept.backlog
        self._timers.set(self.force, swept.again_at)
        self._report(swept)
        self._left = swept.left
        self._careful = request.careful and bool(swept.chores)
        if swept.chores:
            self._chores += swept.chores
            self._setbacks.due(self._batcher.store.now())  # Those are among them.
            self.force()
        # With slots left over, a backlog is work that was left for a peer.
        filled = len(swept.claims) + len(swept.granted) == request.slots
        if slots.free > 0 and (slots.woken or (slots.backlog and filled)):
            self.force()

    def _report(self, swept: Swept) -> None:
        if swept.recovered:
            logger.warning(
                "recovering %d executions whose worker died, among them %r",
                *(len(swept.recovered), swept.recovered[0]),
            )
        if swept.dropped:
            self._setbacks.log(swept.dropped, self._batcher.store.now(), logging.WARNING)
        for id, count in swept.expired:
            logger.warning(
                "%d inputs held for %r are dropped, as it didn't start in time", count, id
            )
        for each in swept.timed_out:
            logger.error("execution %r of %r timed out in the queue", each.id, each.function)

    def sweep_failed(self, error: Exception) -> None:
        """A sweep has failed. Unless the store is away, one of its members may be to blame."""
        request = self._sent
        assert request is not None
        self._careful |= not isinstance(error, _OUTAGE)
        if isinstance(error, Busy):
            self._recover |= request.recover
            self._recount |= request.recount
            self._lost_track |= request.in_memory is not None
            self._timers.set(
                self.force, self._batcher.store.now() + _BUSY_SECONDS * request.careful
            )
        else:
            self._recount = True
            self.failed(error)

    def failed(self, error: Exception) -> None:
        """The store has failed a sweep or a claim. Pause, then take stock."""
        self._lost_track = self._recover = True
        if self._resting:
            return
        now = self._batcher.store.now()
        if now - self._failed_at >= 2 * self._backoff.longest:
            self._backoff.reset()
        self._failed_at, self._resting, pause = now, True, self._backoff.next()
        logger.error("a write failed; what it held up resumes in %g s: %s", pause, error)
        self._timers.set(self._try_again, now + pause)

    def _try_again(self) -> None:
        self._resting = False
        self.force()

"""The gate: it decides whose coroutine takes the next step. It knows nothing of a job's life.

Trio runs every task that it has woken, in an order of its own. So a job's coroutine is driven from
here, and whenever trio wakes its task, the task joins a queue and takes no step until it holds the
*turn*. There is no dispatcher task: whoever finishes a step picks the next turn.

Waking one task per turn would cost a whole trio tick per step. So the turns of a *window* are
planned ahead, and their tasks are woken together. One that trio runs too early yields and tries
again on the next tick; one whose window has closed goes back to sleep. Trio reverses half of its
ticks at random, so on average a task is run too early once for each step.
"""

import types
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Generator, Mapping
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

import attrs
import outcome
import trio
from trio.lowlevel import Abort, disable_ki_protection, enable_ki_protection, reschedule

from ._policy import FAIR_SHARE, PRIORITIES, Policy

T = TypeVar("T")

# Seconds of job code after which trio gets to poll I/O and timers.
SLICE = 0.001
_WIDEST_WINDOW = 256
# Seconds on trio's clock for which a plan holds. After that, waiting may have changed the order.
_PLAN_SECONDS = 0.005


def _message_of(trap: Coroutine[Any, Any, object]) -> object:
    message = trap.send(None)
    trap.close()
    return message


# What two of trio's public primitives yield to its run loop; opaque to us. Sleeping at the gate
# can't be aborted: like any runnable task, the job meets its cancellation at its next checkpoint.
_YIELD = _message_of(trio.lowlevel.cancel_shielded_checkpoint())
_SLEEP = _message_of(trio.lowlevel.wait_task_rescheduled(lambda _: Abort.FAILED))


class _Nothing(outcome.Outcome[None]):
    """A reusable ``Value(None)``. Making one for each wake-up would be a tenth of a switch."""

    def unwrap(self) -> None:
        return None

    def send(self, gen: Generator[T, None, object]) -> T:
        return gen.send(None)

    async def asend(self, agen: AsyncGenerator[T, None]) -> T:
        return await agen.asend(None)


_NOTHING = _Nothing()


@attrs.define(eq=False)
class Seat:
    """One task's standing at the gate."""

    priority: int
    # Called after each step with its priority, and the seconds that it waited and ran.
    on_step: Callable[[int, float, float], None] | None = None
    task: trio.lowlevel.Task = attrs.field(init=False, repr=False)
    ready: bool = False  # It wants a step or is in one, and is in its level unless it is held.
    held: bool = False
    asleep: bool = False  # At the gate, so that waking it is up to us.
    window: int = -1
    # When it began to wait: in real time for the statistics, and on trio's clock for the policy.
    queued_at: float = 0.0
    since: float = 0.0


@attrs.define
class Totals:
    """What the steps at one priority have added up to."""

    steps: int = 0
    total_wait: float = 0.0
    max_wait: float = 0.0
    run_time: float = 0.0

    def add_step(self, waited: float, ran: float) -> None:
        self.steps += 1
        self.run_time += ran
        self.total_wait += waited
        if waited > self.max_wait:
            self.max_wait = waited


def plan_turns(
    policy: Policy,
    levels: Mapping[int, Collection[Seat]],
    now: float,
    passed_over: int,
    widths: list[int],
) -> tuple[list[Seat], list[int]]:
    """Return the next seats in order, and ``passed_over`` before them and after each.

    There is at least one, and at most the width for the first one's priority. The plan ends where
    a level runs out, since what follows depends on whether its seats come back for more.

    These are the turns that `Policy.choose` would give one by one. Asking it at every turn would
    cost more than a trio checkpoint.
    """
    top = max(levels)
    if len(levels) == 1:
        turns = list(islice(levels[top], widths[top]))
        return turns, [passed_over] + [0] * len(turns)

    def score(level: int) -> tuple[float, int]:
        return policy.effective(level, now - heads[level].since), level

    rest = {level: iter(seats) for level, seats in levels.items()}
    heads = {level: next(seats) for level, seats in rest.items()}
    # Later seats of a level have gained less than its first, so this holds for the whole plan.
    top_always_wins = all(score(level)[0] <= top for level in heads if level != top)
    turns, counts, width = [], [passed_over], 0
    while True:
        # The real time orders them while a mock clock stands still.
        oldest = min([(seat.since, seat.queued_at, level) for level, seat in heads.items()])[2]
        best = top if top_always_wins else max(heads, key=score)
        level, passed_over = policy.share(best, oldest, counts[-1])
        width = width or widths[level]
        turns.append(heads[level])
        if top_always_wins and passed_over:  # The longest waiter stays so until its share is due.
            turns += islice(rest[top], min(FAIR_SHARE - 1 - passed_over, width - len(turns)))
        counts += range(passed_over, passed_over + 1 + len(turns) - len(counts))
        if len(turns) >= width or (following := next(rest[level], None)) is None:
            return turns, counts
        heads[level] = following


@disable_ki_protection
async def _interruptible(coro: Coroutine[Any, Any, T]) -> T:
    # Without this frame the user's code would inherit the gate's protection from Ctrl-C.
    return await coro


class Gate:
    """Callers protect these methods from :exc:`KeyboardInterrupt`.

    While any level holds a seat, one of them has the turn and its task is awake. If that were not
    so, nothing would ever wake the rest.
    """

    def __init__(self, policy: Policy) -> None:
        self.totals = [Totals() for _ in PRIORITIES]
        self._policy = policy
        self._now = trio.lowlevel.current_clock().current_time
        # The non-empty levels, each in order. A seat stays at the front during its step.
        self._levels: dict[int, OrderedDict[Seat, None]] = {}
        self._turn: Seat | None = None
        self._step_started = 0.0  # Or 0.0 between steps.
        self._slice_left = SLICE
        self._window = 0
        # The window's turns after the present one, last first. Whatever could change their order
        # must empty this, and the next turn is then planned afresh.
        self._upcoming: list[Seat] = []
        # The policy's passed_over before the window, then after each of its turns.
        self._passed_over = [0]
        self._window_priority = 0
        self._window_expires = 0.0
        self._widths = [1 for _ in PRIORITIES]

    def queued(self, priority: int) -> int:
        """How many are waiting for a turn at this priority."""
        level = self._levels.get(priority, ())
        return len(level) - (bool(self._step_started) and self._turn in level)

    def arrive(self, seat: Seat) -> None:
        """Ask for a step."""
        seat.ready, seat.queued_at, seat.since = True, perf_counter(), self._now()
        if seat.held:
            return
        if (level := self._levels.get(seat.priority)) is None:
            level = self._levels[seat.priority] = OrderedDict()
            self._drop_upcoming()
        level[seat] = None
        if not self._step_started and (self._turn is None or seat.priority > self._turn.priority):
            self._open_window(seat.since, turn_taken=False)

    def change(self, seat: Seat, *, priority: int, held: bool) -> None:
        """Move a seat to the back of another level, or out of the queue, or back into it."""
        if (priority, held) == (seat.priority, seat.held):
            return
        if seat.ready and not seat.held:
            self._leave(seat)
            self._drop_upcoming()
        seat.priority, seat.held, seat.window = priority, held, -1
        if self._turn is seat:
            if self._step_started:
                seat.ready = False  # It joins its new level when its step ends.
            else:
                self._open_window(self._now(), turn_taken=False)
        if seat.ready:
            self.arrive(seat)

    def may_continue(self, seat: Seat) -> bool:
        """Whether the seat is in a step that nothing has a reason to end."""
        levels = self._levels
        return (
            self._turn is seat
            and not seat.held
            and perf_counter() - self._step_started < self._slice_left
            and (not levels or max(levels) <= seat.priority)
        )

    def _leave(self, seat: Seat) -> None:
        level = self._levels[seat.priority]
        del level[seat]
        if not level:
            del self._levels[seat.priority]

    def _drop_upcoming(self) -> None:
        if self._upcoming:
            del self._passed_over[-len(self._upcoming) :]
            self._upcoming.clear()

    def _open_window(self, now: float, *, turn_taken: bool) -> None:
        """Plan the next turns, and wake their tasks."""
        self._drop_upcoming()
        taken = len(self._passed_over) - 1
        if taken and not turn_taken:
            taken -= 1
        # A level's next window will probably get about as far as its last, or else further. One
        # that was cut short only by the age of its plan says nothing about that.
        if self._turn is not None and (now < self._window_expires or self._slice_left <= 0.0):
            filled = taken >= self._widths[self._window_priority]
            width = 2 * taken if filled else taken + 1
            self._widths[self._window_priority] = min(width, _WIDEST_WINDOW)
        self._window = window = self._window + 1
        if not self._levels:
            self._turn, self._passed_over = None, [0]
            return
        seats, self._passed_over = plan_turns(
            self._policy, self._levels, now, self._passed_over[taken], self._widths
        )
        self._turn = turn = seats[0]
        self._upcoming = seats[:0:-1]
        self._window_priority, self._window_expires = turn.priority, now + _PLAN_SECONDS
        if turn.asleep:  # It can't run before the next tick.
            self._slice_left = SLICE
        for seat in seats:
            seat.window = window
            if seat.asleep:
                seat.asleep = False
                reschedule(seat.task, _NOTHING)

    @enable_ki_protection  # Outermost: it marks the code object, which types.coroutine replaces.
    @types.coroutine
    def drive(self, seat: Seat, coro: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await ``coro`` in the current task, one step per turn. The seat has already arrived.

        This loop is the whole cost of a switch, so its commonest path calls none of our methods.
        """
        seat.task = trio.lowlevel.current_task()
        coro = _interruptible(coro)
        send, clock, on_step = coro.send, self._now, seat.on_step
        resume: Callable[[Any], object] = send
        reply: Any = None
        while True:
            while self._turn is not seat or self._slice_left <= 0.0:
                if self._turn is seat:
                    self._slice_left = SLICE
                if seat.window == self._window:
                    yield _YIELD
                else:
                    seat.asleep = True
                    yield _SLEEP

            priority = seat.priority
            self._step_started = started = perf_counter()
            try:
                message = resume(reply)
            except StopIteration as stop:
                self._end_step(seat, priority, wants_more=False)
                return stop.value  # type: ignore[no-any-return]
            except BaseException:
                self._end_step(seat, priority, wants_more=False)
                raise
            finally:
                resume = send
                reply = None  # A sleeping job must not keep its last value alive.

            if message is not _YIELD:
                self._end_step(seat, priority, wants_more=False)
                try:
                    reply = yield message
                except GeneratorExit:
                    coro.close()
                    raise
                except BaseException as error:  # Trio's answer to another library's awaitable.
                    resume, reply = coro.throw, error
                self.arrive(seat)
                if self._turn is seat:
                    yield _YIELD  # Something more urgent may have been woken in this same tick.
                continue

            # A checkpoint goes straight back into the queue, which saves a round trip through trio.
            ended = perf_counter()
            ran = ended - started
            if (
                self._upcoming
                and on_step is None
                and ran < self._slice_left
                and (now := clock()) < self._window_expires
            ):
                # What _end_step does when the plan stands.
                waited = started - seat.queued_at
                totals = self.totals[priority]
                totals.steps += 1
                totals.run_time += ran
                totals.total_wait += waited
                if waited > totals.max_wait:
                    totals.max_wait = waited
                self._slice_left -= ran
                self._step_started = 0.0
                seat.queued_at = ended
                seat.since = now
                self._levels[priority].move_to_end(seat)
                self._turn = self._upcoming.pop()
                seat.asleep = True
                reply = yield _SLEEP
            else:
                self._end_step(seat, priority, wants_more=True)
                seat.asleep = seat.window != self._window
                reply = yield _SLEEP if seat.asleep else _YIELD

    def _end_step(self, seat: Seat, priority: int, *, wants_more: bool) -> None:
        started, ended = self._step_started, perf_counter()
        waited, ran = started - seat.queued_at, ended - started
        self._slice_left -= ran
        self.totals[priority].add_step(waited, ran)
        if seat.on_step is not None:
            seat.on_step(priority, waited, ran)
        now, in_level = self._now(), seat.ready and not seat.held
        seat.ready, seat.window, seat.queued_at, seat.since = wants_more, -1, ended, now
        if in_level and wants_more:
            self._levels[seat.priority].move_to_end(seat)
        elif in_level:
            self._leave(seat)
        elif wants_more:
            self.arrive(seat)
        self._step_started = 0.0
        if self._upcoming and self._slice_left > 0.0 and now < self._window_expires:
            self._turn = self._upcoming.pop()
        else:
            self._open_window(now, turn_taken=True)

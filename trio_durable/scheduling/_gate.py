"""The gate: it decides whose coroutine takes the next step. It knows nothing of a job's life.

Trio runs every task that it has woken, in an order of its own. So a job's coroutine is driven from
here, and whenever trio wakes its task, the task joins a queue and takes no step until it holds the
*turn*. There is no dispatcher task: whoever finishes a step picks the next turn.

Waking one task per turn would cost a whole trio tick per step. So the turn is woken together with
a *window* of those behind it. One that trio runs too early yields and tries again on the next
tick; one whose window has closed goes back to sleep.
"""

import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

import attrs
import outcome
import trio
from trio.lowlevel import Abort, disable_ki_protection, enable_ki_protection, reschedule

from ._policy import PRIORITIES, Policy
from ._queue import WaitQueue

T = TypeVar("T")

# Seconds of job code after which trio gets to poll I/O and timers.
SLICE = 0.001
_WIDEST_WINDOW = 128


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
    ready: bool = False  # It wants a step, and is in the queue unless it is held.
    held: bool = False
    asleep: bool = False  # At the gate, so that waking it is up to us.
    window: int = -1
    queued_at: float = 0.0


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


@disable_ki_protection
async def _interruptible(coro: Coroutine[Any, Any, T]) -> T:
    # Without this frame the user's code would inherit the gate's protection from Ctrl-C.
    return await coro


class Gate:
    """Callers protect these methods from :exc:`KeyboardInterrupt`."""

    def __init__(self, policy: Policy) -> None:
        self.queue: WaitQueue[Seat] = WaitQueue(policy)
        self.totals = [Totals() for _ in PRIORITIES]
        self._now = trio.lowlevel.current_clock().current_time
        self._running: Seat | None = None
        self._turn: Seat | None = None
        self._turn_passed_over = 0
        self._step_started = 0.0
        self._slice_left = SLICE
        self._window = 0
        self._upcoming: list[Seat] = []  # The rest of the window, last first.
        self._window_priority = 0
        self._window_steps = 0
        self._widths = [1 for _ in PRIORITIES]

    def arrive(self, seat: Seat) -> None:
        """Ask for a step."""
        seat.ready, seat.queued_at = True, perf_counter()
        if seat.held:
            return
        now = self._now()
        self.queue.add(seat, seat.priority, now)
        if self._running is None and (self._turn is None or seat.priority > self._turn.priority):
            self._pick(now)

    def change(self, seat: Seat, *, priority: int, held: bool) -> None:
        """Move a seat to the back of another level, or out of the queue, or back into it."""
        if (priority, held) == (seat.priority, seat.held):
            return
        if seat.ready and not seat.held:
            self.queue.remove(seat, seat.priority)
        seat.priority, seat.held, seat.window = priority, held, -1
        if self._turn is seat:
            self._pick(self._now())
        if seat.ready:
            self.arrive(seat)

    def may_continue(self, seat: Seat) -> bool:
        """Whether the seat is in a step that nothing has a reason to end."""
        levels = self.queue.levels
        return (
            self._running is seat
            and not seat.held
            and perf_counter() - self._step_started < self._slice_left
            and (not levels or max(levels) <= seat.priority)
        )

    def _pick(self, now: float) -> None:
        if not self.queue.levels:
            self._turn = None
            self._window += 1
            self._upcoming.clear()
            return
        turn, self._turn_passed_over = self.queue.peek(now)
        self._turn = turn
        if turn.window != self._window or self._slice_left <= 0.0:
            self._open_window(turn)

    def _open_window(self, turn: Seat) -> None:
        # A level's next run of turns will probably be about as long as its last.
        if self._window_steps:
            self._widths[self._window_priority] = min(self._window_steps + 1, _WIDEST_WINDOW)
        self._window = window = self._window + 1
        self._window_priority, self._window_steps = turn.priority, 0
        if turn.asleep:  # It can't run before the next tick.
            self._slice_left = SLICE
        seats = list(islice(self.queue.levels[turn.priority], self._widths[turn.priority]))
        self._upcoming = seats[:0:-1]
        for seat in seats:
            seat.window = window
            if seat.asleep:
                seat.asleep = False
                reschedule(seat.task, _NOTHING)

    @enable_ki_protection  # Outermost: it marks the code object, which types.coroutine replaces.
    @types.coroutine
    def drive(self, seat: Seat, coro: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await ``coro`` in the current task, one step per turn. The seat has already arrived."""
        seat.task = trio.lowlevel.current_task()
        coro = _interruptible(coro)
        queue, send = self.queue, coro.send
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
            queue.remove(seat, priority)
            queue.passed_over = self._turn_passed_over
            self._running, self._turn = seat, None
            seat.ready, seat.window = False, -1
            self._step_started = perf_counter()
            try:
                message = resume(reply)
            except StopIteration as stop:
                self._end_step(seat, priority, False)
                return stop.value  # type: ignore[no-any-return]
            except BaseException:
                self._end_step(seat, priority, False)
                raise
            finally:
                resume, reply = send, None  # A sleeping job must not keep its last value alive.

            if message is _YIELD:
                # Straight back into the queue, which saves a round trip through trio.
                self._end_step(seat, priority, True)
                seat.asleep = seat.window != self._window
                reply = yield _SLEEP if seat.asleep else _YIELD
                continue
            self._end_step(seat, priority, False)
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

    def _end_step(self, seat: Seat, priority: int, wants_more: bool) -> None:
        started, ended = self._step_started, perf_counter()
        waited, ran = started - seat.queued_at, ended - started
        self._slice_left -= ran
        self._window_steps += 1
        totals = self.totals[priority]
        totals.steps += 1
        totals.run_time += ran
        totals.total_wait += waited
        if waited > totals.max_wait:
            totals.max_wait = waited
        if seat.on_step is not None:
            seat.on_step(priority, waited, ran)
        self._running = None
        now, queue = self._now(), self.queue
        if wants_more:
            seat.ready, seat.queued_at = True, ended
            if not seat.held:
                queue.add(seat, seat.priority, now)
        # The commonest pick, with nothing to decide and nobody to wake.
        if self._upcoming and len(queue.levels) == 1 and self._slice_left > 0.0:
            turn = self._upcoming.pop()
            if turn.window == self._window:
                self._turn, self._turn_passed_over = turn, 0
                return
        self._pick(now)

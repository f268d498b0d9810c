"""A step's call: taking each attempt through its throttles and its flush, and judging its end."""

import contextlib
import logging
from collections.abc import Callable, Sequence

import attrs
import trio

from .._core.events import AT_ONCE, Timer
from .._core.pending import Pending
from .._core.states import ATTEMPT_MOVES, RUN_OVER, AttemptState, RunState, move
from .._core.waits import Throttle, Throttles
from .._errors import LimitExceeded, SerializationError
from .._functions.function import Definition
from .._functions.retry import Retry, delay_after
from .._records.journal import OutcomeKind, Retried, Settled
from .._records.requests import Block, Release
from .._values import Shape
from .attempt import Arguments, Attempt
from .loops import LoopEnding
from .steps import Steps, program_was_stopped, stops_process

logger = logging.getLogger("trio_durable")

# So that a worker that can write but can't renew its lease doesn't ask without a pause.
_CONFIRM_SECONDS = 0.1


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Step(Pending):
    """A step's open call. Between attempts it needs no worker, so the execution may suspend."""

    _steps: Steps = attrs.field()
    _fn: Definition = attrs.field()
    _decode: Callable[[bytes], Arguments] = attrs.field()
    _result: Shape = attrs.field()
    _retry: Retry | None = attrs.field()
    _throttles: Sequence[Throttle] = attrs.field()
    _priority: int = attrs.field()
    deferred: bool = attrs.field()

    state = AttemptState.BACKOFF
    _retry_at: float | None = None
    # Each is set only in the state of its name.
    _backoff: Timer | None = None
    _throttled: Throttles | None = None
    _running: Attempt | None = None

    @property
    def needs_worker(self) -> bool:  # type: ignore[override]
        """Whether an attempt is due, so that the execution can't suspend."""
        return self.state is AttemptState.AWAITING_FLUSH

    def _enter(self, state: AttemptState) -> None:
        self.state = move(ATTEMPT_MOVES, self.state, state)

    # On the way to an attempt.

    def begin(self) -> None:
        """Start the next attempt, after its backoff."""
        if self._retry_at is not None:
            at, self._retry_at = self._retry_at, None
            self._backoff = self.calls.timers.add(at, self.begin)
        elif self._throttles:
            self._enter(AttemptState.THROTTLED)
            self._throttled = Throttles(self, self._throttles, self._priority, self._passed)
            self._throttled.begin()
        else:
            self._passed()

    def _passed(self) -> None:
        # The grants go before the attempt starts, so one that a crash cuts short pays again.
        self._leave_throttles()
        self._enter(AttemptState.AWAITING_FLUSH)
        self._steps.run.effects.after_flush(self._launch, self.deferred)

    def _leave_throttles(self) -> None:
        if self._throttles:
            # An earlier run may have joined the queues, even if this one hasn't.
            (self._throttled or Throttles(self, self._throttles, 0, self._passed)).end()
            self._throttled = None

    def _launch(self) -> None:
        steps = self._steps
        if self.stopping is not None or steps.run.state is RunState.DRAINING:
            return
        self._enter(AttemptState.RUNNING)
        self._running = attempt = Attempt(
            steps, self._fn, self.call, self.attempt, self._priority, self._decode, self._ended
        )
        steps.run.effects.running[attempt.abandon] = None
        attempt.start()

    def stop(self, ending: OutcomeKind) -> None:
        """Ask a running attempt to stop, once the cause is on the disk; start no other."""
        if self._running is not None:
            self._steps.run.effects.after_flush(self._running.cancel)
        elif self.state is not AttemptState.FINISHED:
            self.calls.timers.cancel(self._backoff)
            self._leave_throttles()
            self._finish(AT_ONCE, ending)

    # After an attempt.

    def _ended(self, attempt: Attempt) -> None:
        steps, failure = self._steps, attempt.failure
        # The failure's traceback leads back to the attempt, and a cycle would keep the whole run
        # in memory until a full collection.
        run, self._running, attempt.failure = steps.run, None, None
        del run.effects.running[attempt.abandon]
        if attempt.missing_dependency is not None:
            self._put_back()
            run.drain(
                Block(
                    f"step {self.call.name!r} (call {self.call.id}) needs a dependency of type "
                    f"{attempt.missing_dependency}, and the engine has none; pass one in "
                    "open_engine(dependencies=...)"
                )
            )
        elif isinstance(failure, LoopEnding):
            self._put_back()
            run.drain(Release())
        elif failure is not None and not isinstance(failure, Exception):
            self._put_back()
            steps.exited(f"step {self.call.name!r} (call {self.call.id})", failure, run.drain)
        elif run.state in RUN_OVER:
            if failure is None and attempt.started and not attempt.cut_short:
                with contextlib.suppress(SerializationError, LimitExceeded):
                    run.keep(self.call.id, self._result.encode(attempt.value))
        elif failure is not None:
            self._failed(failure)
        elif attempt.started and not attempt.cut_short:
            self._succeeded(attempt.value)
        elif self.stopping is not None:
            self._finish(self.calls.now(), self.stopping)
        elif attempt.cut_short:
            self._failed(self._timeout_error(attempt))
        elif run.state is RunState.DRAINING:
            self._put_back()
        else:
            self._enter(AttemptState.BACKOFF)
            at = self.calls.now() + _CONFIRM_SECONDS
            self._backoff = self.calls.timers.add(at, self._confirm_ownership)
        steps.stopped()

    def _put_back(self) -> None:
        """Record nothing of the attempt, and leave the step to the execution's next run."""
        self._enter(AttemptState.AWAITING_FLUSH)

    def _confirm_ownership(self) -> None:
        """The lease may have lapsed. If the store accepts a write, the execution is still ours."""
        self._enter(AttemptState.AWAITING_FLUSH)
        self._steps.run.effects.after_new_write(self._launch)

    def _timeout_error(self, attempt: Attempt) -> Exception:
        if attempt.deadline < attempt.timeout_at:
            return trio.TooSlowError(
                f"step {self.call.name!r} neither checkpointed nor published within its heartbeat "
                f"of {self._fn.heartbeat:g} s"
            )
        return trio.TooSlowError(
            f"step {self.call.name!r} took over its timeout of {self._fn.timeout:g} s"
        )

    def _finish(self, at: float, ending: OutcomeKind, data: bytes = b"") -> None:
        self._enter(AttemptState.FINISHED)
        self.arrive(at, ending, data)

    def _succeeded(self, value: object) -> None:
        try:
            ending, data = OutcomeKind.VALUE, self._result.encode(value)
        except (SerializationError, LimitExceeded) as error:
            # The effect has happened, so it must not be tried again.
            unstorable = type(error)(f"the result of step {self.call.name!r}: {error}")
            ending, data = OutcomeKind.ERROR, self._steps.codec.encode_error(unstorable)
        self._finish(self.calls.now(), ending, data)

    def _failed(self, failure: Exception) -> None:
        steps, now = self._steps, self.calls.now()
        draining = steps.run.state is RunState.DRAINING
        if steps.host.options.signalled() or (draining and program_was_stopped(failure)):
            # A signal to the process group also ends the programs that steps run. That is the
            # worker's shutdown, which is never an outcome.
            self._put_back()
            steps.run.drain(Release())
            return
        delay = self._delay_after(failure)
        data = steps.codec.encode_error(failure)
        if delay is None:
            self._finish(now, OutcomeKind.ERROR, data)
            return
        logger.warning(
            "execution %r: attempt %d of step %r failed with %.200r; the next is in %.3g s",
            *(steps.run.execution.id, self.attempt, self.call.name, failure, delay),
        )
        self._enter(AttemptState.FINISHED)
        entry = Retried(now, self.call.id, self.position, self.attempt, data, now + delay)
        self.calls.arrivals.add(now, lambda: self._record_retry(entry))

    def _delay_after(self, failure: Exception) -> float | None:
        if self._retry is None:
            return None
        try:
            return delay_after(self._retry, self.attempt, failure)
        except BaseException as error:
            if not isinstance(error, Exception) and stops_process(error):
                raise
            failure.add_note(f"It was not retried, because the retry rule raised {error!r}")
            return None

    def _record_retry(self, entry: Retried) -> None:
        self.replay(entry)
        self.calls.journal.record(entry, self.deferred)
        self._enter(AttemptState.BACKOFF)
        if self.stopping is None:
            self.begin()
        else:
            self.stop(self.stopping)

    def replay(self, entry: Settled | Retried) -> bool:
        """A failed attempt moves the count and the backoff on."""
        if type(entry) is not Retried:
            return Pending.replay(self, entry)
        self.latest = self.calls.journal.position
        self.attempt, self._retry_at = entry.attempt + 1, entry.retry_at
        return True

    def settle(self, entry: Settled) -> None:
        """Its checkpoint ends with it."""
        self._enter(AttemptState.SETTLED)
        self._steps.checkpoints.pop(self.call.id, None)
        Pending.settle(self, entry)

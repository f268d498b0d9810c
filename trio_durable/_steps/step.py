"""Running a step: its attempts, each outside the turn and after the flush that it depends on."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import trio

from .._core.events import AT_ONCE, Plan, call_off
from .._core.pending import Pending, Throttle, Throttles
from .._core.run import Run
from .._errors import LimitExceeded, SerializationError
from .._functions.function import AnyFunction
from .._functions.retry import Retry, delay_after
from .._records.journal import Called, OutcomeKind, Retried, Settled
from .._records.requests import Block
from .._values import Signature
from .info import Info

logger = logging.getLogger("trio_durable")


class Step(Pending):
    """A step's call. Between attempts it is a remote wait, so the execution may suspend."""

    _retry_at: float | None = None
    _backoff: Plan | None = None
    _throttling: Throttles | None = None
    _scope: trio.CancelScope | None = None
    _info: Info | None = None
    # An attempt has ended, and what came of it is on the agenda.
    _ended = False

    def __init__(
        self,
        run: Run,
        call: Called,
        position: int,
        fn: AnyFunction,
        signature: Signature,
        arguments: bytes,
        retry: Retry | None,
        throttles: Sequence[Throttle],
        priority: int,
    ) -> None:
        Pending.__init__(self, run, call, position)
        self.deferred = fn._deferred
        self._fn = fn
        self._signature = signature
        self._arguments = arguments
        self._retry = retry
        self._throttles = throttles
        self._priority = priority

    def begin(self) -> None:
        """Start the next attempt, after its backoff."""
        if self._retry_at is None:
            self._throttle()
        else:
            self._backoff = self.run.agenda.timer(self._retry_at, self._throttle)

    def _throttle(self) -> None:
        if self._throttles:
            self._throttling = Throttles(self, self._throttles, self._priority, self._passed)
            self._throttling.begin()
        else:
            self.run.after_flush(self._launch, self.deferred)

    def _passed(self) -> None:
        # The grants go before the attempt starts, so one that a crash cuts short pays again.
        self._leave_throttles()
        self.run.after_flush(self._launch, self.deferred)

    def _leave_throttles(self) -> None:
        if self._throttles:
            # An earlier run may have joined the queues, even if this one hasn't.
            throttling = self._throttling or Throttles(self, self._throttles, 0, self._passed)
            throttling.end()
            self._throttling = None

    def stop(self, ending: OutcomeKind) -> None:
        """Ask a running attempt to stop, once the cause is on the disk; start no other."""
        if self._scope is not None:
            self.run.after_flush(self._scope.cancel)
        elif not self._ended:
            call_off(self._backoff)
            self._leave_throttles()
            self.arrive(AT_ONCE, ending)

    def abandon(self) -> None:
        """The run is closed, so whatever the attempt does will not be recorded."""
        assert self._scope is not None and self._info is not None
        self._scope.cancel()
        self._info._abandon()

    def _launch(self) -> None:
        run = self.run
        if self.stopping is not None:
            return
        if run.leaving is not None:
            run.hold_back()
            return
        timeout = self._fn._timeout
        self._scope = trio.CancelScope(relative_deadline=math.inf if timeout is None else timeout)
        self._info = Info(run, self.call.id, self.attempt)
        run.running_steps[self] = None
        run.host.spawn(self._attempt)

    @trio.lowlevel.enable_ki_protection
    async def _attempt(self) -> None:
        run, scope, info = self.run, self._scope, self._info
        assert scope is not None and info is not None
        value: Any = None
        failure: BaseException | None = None
        try:
            with scope:
                if not run.turns.closed:
                    args, kwargs = self._signature.decode(self._arguments)
                    value = await run.host.invoke(self._fn, info, args, kwargs)
        except BaseException as error:
            failure = error
        info._over = True
        self._scope = self._info = None
        del run.running_steps[self]
        if info._missing is not None:
            self._lacks(info._missing)
        elif failure is not None and not isinstance(failure, Exception):
            run.interrupt_process(failure)
        elif not run.turns.closed:
            self._ended = True
            self._conclude(value, failure, scope.cancelled_caught)
        run.step_stopped()

    def _lacks(self, dependency: str) -> None:
        self.run.hold_back()
        self.run.leave(
            Block(
                f"step {self.call.name!r} (call {self.call.id}) needs a dependency of type "
                f"{dependency}, and the engine has none; pass one in open_engine(dependencies=...)"
            )
        )

    def _conclude(self, value: object, failure: Exception | None, cancelled: bool) -> None:
        run = self.run
        now = run.host.now()
        if failure is None and cancelled:
            if self.stopping is not None:
                self.arrive(now, self.stopping)
                return
            failure = trio.TooSlowError(
                f"step {self.call.name!r} took over its timeout of {self._fn._timeout:g} s"
            )
        if failure is None:
            try:
                self.arrive(now, OutcomeKind.VALUE, self._signature.result.encode(value))
            except (SerializationError, LimitExceeded) as error:
                # The effect has happened, so it must not be tried again.
                unstorable = type(error)(f"the result of step {self.call.name!r}: {error}")
                self.arrive(now, OutcomeKind.ERROR, run.codec.encode_error(unstorable))
            return
        delay = self._delay_after(failure)
        data = run.codec.encode_error(failure)
        if delay is None:
            self.arrive(now, OutcomeKind.ERROR, data)
            return
        logger.warning(
            "execution %r: attempt %d of step %r failed with %.200r; the next is in %.3g s",
            *(run.execution.id, self.attempt, self.call.name, failure, delay),
        )
        entry = Retried(now, self.call.id, self.position, self.attempt, data, now + delay)
        run.agenda.arrive(now, lambda: self._record_retry(entry))

    def _delay_after(self, failure: Exception) -> float | None:
        if self._retry is None:
            return None
        try:
            return delay_after(self._retry, self.attempt, failure)
        except Exception as error:
            failure.add_note(f"It was not retried, because the retry rule raised {error!r}")
            return None

    def _record_retry(self, entry: Retried) -> None:
        self.replay(entry)
        self.run.journal.record(entry, self.deferred)
        self._ended = False
        if self.stopping is None:
            self.begin()
        else:
            self.stop(self.stopping)

    def replay(self, entry: Settled | Retried) -> bool:
        """A failed attempt moves the count and the backoff on."""
        if type(entry) is not Retried:
            return Pending.replay(self, entry)
        self.latest = self.run.journal.position
        self.attempt, self._retry_at = entry.attempt + 1, entry.retry_at
        return True

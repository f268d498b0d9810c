"""A worker's plain ``def`` jobs: one at a time, by priority, in a thread beside its event loop."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from time import perf_counter

import trio

from .._nursery import is_cancellation
from .._policy import Policy
from .._queue import WaitQueue
from .._status import JobStatus
from .functions import Functions
from .messages import Ended, Start
from .wakeup import Wakeup

# A trip to the thread costs more than a tiny job does, so one trip runs jobs for this long.
_TRIP_SECONDS = 0.002


class ThreadedJobs:
    """Its methods are for the trio thread.

    :param on_ended: Called in the trio thread with each job, its outcome and the seconds it waited.
    """

    def __init__(
        self,
        functions: Functions,
        policy: Policy,
        on_ended: Callable[[Start, Ended, float], None],
    ) -> None:
        self._functions = functions
        self._on_ended = on_ended
        self._token = trio.lowlevel.current_trio_token()
        self._wakeup = Wakeup()
        # The lock covers the next four. A job is in `_waiting` and `_queue`, or is `_running`.
        self._lock = threading.Lock()
        self._waiting: dict[int, Start] = {}
        self._queue: WaitQueue[int] = WaitQueue(policy)
        self._running: int | None = None
        # Set for the rest of a trip, whose scope would cancel any further job as well.
        self._cancelled = False
        self._trip = trio.CancelScope()
        self._ended: deque[tuple[Start, Ended, float]] = deque()
        self._delivery_due = False

    def add(self, job: Start) -> None:
        """Queue a job."""
        with self._lock:
            self._waiting[job.id] = job
            self._queue.add(job.id, job.priority, perf_counter())
        self._wakeup.set()

    def take(self, id: int) -> Start | None:
        """Remove a job from the queue, if it has not begun."""
        with self._lock:
            if (job := self._waiting.pop(id, None)) is not None:
                self._queue.remove(id, job.priority)
        return job

    def take_half(self) -> list[int]:
        """Remove every other job that has not begun."""
        with self._lock:
            ids = list(self._waiting)[::2]
        return [id for id in ids if self.take(id)]

    def interrupt(self, id: int) -> None:
        """If this job is running, have `trio.from_thread.check_cancelled` raise in it."""
        with self._lock:
            if self._running == id:
                self._cancelled = True
                self._trip.cancel()

    def queued(self, priority: int) -> int:
        """How many wait at this priority."""
        return len(self._queue.levels.get(priority, ()))

    async def run(self) -> None:
        """Run jobs as they come, for ever."""
        own_thread = trio.CapacityLimiter(1)  # Async jobs may have used up the default limiter.
        while True:
            await self._wakeup.wait()
            while self._waiting:
                self._cancelled = False
                with trio.CancelScope() as self._trip:
                    await trio.to_thread.run_sync(self._run_some, limiter=own_thread)
                self._deliver()

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._ended:
            self._on_ended(*self._ended.popleft())

    def _run_some(self) -> None:
        until = perf_counter() + _TRIP_SECONDS
        while (began := perf_counter()) < until and (job := self._next(began)):
            # The job about to run may be long, and the results so far mustn't wait for it.
            if self._ended and not self._delivery_due:
                self._delivery_due = True
                self._token.run_sync_soon(self._deliver)
            status, data = copy_context().run(self._call, job)
            with self._lock:
                self._running = None
            if self._cancelled and status is JobStatus.COMPLETED:
                status, data = JobStatus.CANCELLED, b""
            ended = Ended(job.id, status, data, perf_counter() - began)
            self._ended.append((job, ended, began - job.queued_at))

    def _next(self, now: float) -> Start | None:
        with self._lock:
            if self._cancelled or not self._waiting:
                return None
            id, self._queue.passed_over = self._queue.peek(now)
            job = self._waiting.pop(id)
            self._queue.remove(id, job.priority)
            self._running = id
            return job

    def _call(self, job: Start) -> tuple[JobStatus, bytes]:
        try:
            function = self._functions.by_name[job.function]
            args, kwargs = function.signature.decode(job.arguments)
            value = function.fn(*args, **kwargs)
            return JobStatus.COMPLETED, function.signature.result.encode(value)
        except BaseException as error:  # Even sys.exit() ends only its own job.
            if is_cancellation(error):
                return JobStatus.CANCELLED, b""
            return JobStatus.FAILED, self._functions.codec.encode_error(error)

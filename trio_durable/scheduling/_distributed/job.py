"""The parent's side of a job that runs in another process. It has no task of its own."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol, TypeVar

from trio.lowlevel import enable_ki_protection

from ..._errors import DurableError
from .._job import Job
from .._status import JobStatus
from .._tree import JobNode, Registry
from .functions import Call, Functions

T = TypeVar("T")


class WorkerDied(DurableError):
    """The process that had the job has ended. The job may have done some or all of its work."""


class Runner(Protocol):
    """What runs a job's function, and calls `RemoteJob.call_ended` exactly once."""

    functions: Functions
    registry: Registry

    def submit(self, job: "RemoteJob[Any]") -> None:
        """Have the function called."""

    def update(self, job: "RemoteJob[Any]") -> None:
        """Act on a new priority or pause."""

    def cancel(self, job: "RemoteJob[Any]") -> None:
        """Stop the call, or keep it from beginning."""


class RemoteJob(JobNode[T]):
    """It finishes when its call has ended and so have its children, as a task with a nursery does.

    :param on_finish: Called when it has finished.
    """

    def __init__(
        self,
        runner: Runner,
        call: Call,
        name: str | None,
        priority: int | None,
        parent: JobNode[Any] | None,
        on_finish: "Callable[[RemoteJob[Any]], None] | None" = None,
    ) -> None:
        super().__init__(runner.registry, str(name or call.function.name), priority, parent)
        self.call: Call | None = call  # None once the call has ended.
        self.queued_at = perf_counter()
        self._runner = runner
        self._on_finish = on_finish
        self._outcome = JobStatus.COMPLETED
        self._child_errors: list[BaseException] = []

    def start(self) -> None:
        """Join the scheduler, and queue the call."""
        self._runner.submit(self)
        self.register()

    @enable_ki_protection
    def spawn(  # type: ignore[override]  # It takes names and plain functions as well.
        self, fn: Any, /, *args: Any, priority: int | None = None, name: str | None = None
    ) -> Job[Any]:
        """Start a child, which may run in any of the processes."""
        if self.finished:
            raise RuntimeError(f"job {self.name!r} has finished, so it can't have a new child")
        call = self._runner.functions.call(fn, args)
        child: RemoteJob[Any] = RemoteJob(self._runner, call, name, priority, self, self._collect)
        child.start()
        if self.unwinding:
            child.cancel()
        return child

    @enable_ki_protection
    def cancel(self) -> None:
        """Cancel its call and those of its descendants."""
        family = [self]
        for job in family:
            family.extend(child for child in job.children if isinstance(child, RemoteJob))
        # All are marked first, or a child would show as resumed when its parent's pause lifts.
        family = [job for job in family if not job.finished and not job.unwinding]
        for job in family:
            job.unwinding = True
        for job in family:
            job.stop_call()
        self.refresh()

    def stop_call(self) -> None:
        """The part of `cancel` that concerns this job alone."""
        if self.call is None or self.children:
            self._outcome = JobStatus.CANCELLED
        if self.call is not None:
            self._runner.cancel(self)

    def apply_controls(self) -> None:
        """Pass a change on."""
        if self.call is not None:
            self._runner.update(self)

    def call_ended(self, status: JobStatus, outcome: Any = None) -> None:
        """Take the value or the error of its own call."""
        self.call = None
        if status is JobStatus.COMPLETED:
            self.value = outcome
        else:
            self.error, self._outcome = outcome, status
            if self.children:
                self.cancel()
        # A loop and not recursion, as each of a long line of parents may wait only for its child.
        job: JobNode[Any] | None = self
        while isinstance(job, RemoteJob):
            job = job.finish_if_done()

    def finish_if_done(self) -> JobNode[Any] | None:
        """If nothing is left to wait for, finish, and give the parent."""
        if self.finished or self.call is not None or self.children:
            return None
        if self._child_errors:
            errors = [*self._child_errors, *([] if self.error is None else [self.error])]
            self.error = BaseExceptionGroup(f"errors in the children of {self.name!r}", errors)
        parent = self.parent
        self.finish(self._outcome if self.error is None else JobStatus.FAILED)
        if self._on_finish is not None:
            self._on_finish(self)
        return parent

    def _collect(self, child: "RemoteJob[Any]") -> None:
        if child.error is not None:
            self._child_errors.append(child.error)
            self.cancel()

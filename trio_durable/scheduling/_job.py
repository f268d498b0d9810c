"""What users hold of a job, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar, TypeVarTuple

from ._status import JobStatus

T = TypeVar("T")
U = TypeVar("U")
Args = TypeVarTuple("Args")


class JobCancelled(Exception):
    """The job whose result was asked for has been cancelled."""


class Job(ABC, Generic[T]):
    """A call that takes its turns by priority. :meth:`Scheduler.spawn` makes one.

    Its methods are for the trio thread. Those that change it do nothing once it has finished.
    """

    @property
    @abstractmethod
    def id(self) -> int:
        """A number that no other job in this process has, for :meth:`Scheduler.job`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The ``name`` that it was given, or else its function's."""

    @property
    @abstractmethod
    def priority(self) -> int:
        """Its base priority, from 0 (last) to 10 (first)."""

    @property
    @abstractmethod
    def status(self) -> JobStatus:
        """Where it is in its life."""

    @abstractmethod
    def changes(self) -> AsyncIterator[JobStatus]:
        """Iterate over the present status and every later one, up to the final one."""

    @abstractmethod
    async def result(self) -> T:
        """Wait for the job and its children, then return its value or raise its error.

        :raises JobCancelled: if it was cancelled.
        """

    @abstractmethod
    def spawn(
        self,
        fn: Callable[[*Args], Awaitable[U]],
        /,
        *args: *Args,
        priority: int | None = None,
        name: str | None = None,
    ) -> "Job[U]":
        """Start a child, which this job waits for, pauses and cancels. If it fails, so does this.

        Without a ``priority`` of its own the child follows this job's.

        :raises RuntimeError: if this job has finished.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Cancel it and its children, as a cancel scope would. A paused job wakes to unwind."""

    @abstractmethod
    def pause(self) -> None:
        """Stop it and its children at their next await. They keep any locks that they hold."""

    @abstractmethod
    def resume(self) -> None:
        """Undo :meth:`pause`. A child stays paused for as long as its parent is."""

    @abstractmethod
    def set_priority(self, priority: int) -> None:
        """Change its base priority, and that of the children that have none of their own.

        If it is waiting for a turn or a :class:`PriorityLimiter`, it joins the back of that level.
        """

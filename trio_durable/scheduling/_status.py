"""A job's statuses, and following them as they change."""

import enum
from collections.abc import AsyncIterator

import attrs
import trio


class JobStatus(enum.StrEnum):
    """Where a job is in its life. ``running`` includes waiting, for its turn or anything else."""

    IDLE = "idle"  #: A slot that has not been started.
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


FINAL = frozenset({JobStatus.COMPLETED, JobStatus.FAILED, JobStatus.CANCELLED})


@attrs.define(eq=False)
class Change:
    """A link in a chain. A job holds only the last, so history lives only as long as a reader."""

    status: JobStatus
    following: "Change | None" = None
    superseded: trio.Event = attrs.Factory(trio.Event)

    def append(self, status: JobStatus) -> "Change":
        self.following = Change(status)
        self.superseded.set()
        return self.following


class Changes(AsyncIterator[JobStatus]):
    """Not a generator, so that it is safe to ``break`` from."""

    def __init__(self, first: Change) -> None:
        self._seen = Change(JobStatus.IDLE, first)
        self._seen.superseded.set()

    async def __anext__(self) -> JobStatus:
        if self._seen.status in FINAL:
            raise StopAsyncIteration
        await self._seen.superseded.wait()
        assert self._seen.following is not None
        self._seen = self._seen.following
        return self._seen.status

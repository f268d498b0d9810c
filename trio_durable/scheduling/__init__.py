"""Priorities, pausing, channels, limiters, arenas and pools for any trio code."""

from ._channel import ChannelStatistics, ReceiveChannel, SendChannel, open_channel
from ._job import Job, JobCancelled, JobEvent, JobStatus, PriorityStatistics, SchedulerStatistics
from ._limiter import PriorityLimiter
from ._memory import Arena, ArenaFull, Pool, PoolStatistics
from ._remote import ProcessScheduler, WorkerDied, open_process_scheduler
from ._scheduler import (
    Scheduler,
    Slot,
    current_arena,
    current_job,
    gather,
    open_scheduler,
    open_slot,
    race,
    yield_every,
    yield_now,
)

__all__ = [
    "Arena",
    "ArenaFull",
    "ChannelStatistics",
    "Job",
    "JobCancelled",
    "JobEvent",
    "JobStatus",
    "Pool",
    "PoolStatistics",
    "PriorityLimiter",
    "PriorityStatistics",
    "ProcessScheduler",
    "ReceiveChannel",
    "Scheduler",
    "SchedulerStatistics",
    "SendChannel",
    "Slot",
    "WorkerDied",
    "current_arena",
    "current_job",
    "gather",
    "open_channel",
    "open_process_scheduler",
    "open_scheduler",
    "open_slot",
    "race",
    "yield_every",
    "yield_now",
]

"""Priorities, pausing, channels, limiters, arenas and pools for any trio code."""

from ._channel import ChannelStatistics, ReceiveChannel, SendChannel, open_channel
from ._distributed.dispatch import WorkerDied
from ._distributed.scheduler import ProcessScheduler, open_process_scheduler
from ._job import Job, JobCancelled, JobEvent, JobStatus, PriorityStatistics, SchedulerStatistics
from ._limiter import PriorityLimiter
from ._memory import Arena, ArenaFull, Pool, PoolStatistics
from ._scheduler import (
    Scheduler,
    current_arena,
    current_job,
    gather,
    open_scheduler,
    race,
    yield_every,
    yield_now,
)
from ._slot import Slot, open_slot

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

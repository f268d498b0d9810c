"""Ordinary trio code that survives ``kill -9``."""

from ._client import Client, connect
from ._engine.engine import Engine, open_engine
from ._engine.handle import Handle
from ._engine.history import History, HistoryEntry
from ._engine.schedules import Scheduling
from ._engine.starts import Start
from ._engine.views import Description, ExecutionInfo, StreamEntry
from ._errors import (
    Blocked,
    Conflict,
    DurableError,
    ExecutionCancelled,
    LimitExceeded,
    NotFound,
    RemoteError,
    SerializationError,
    StoreError,
)
from ._pool.supervisor import WorkerPool, open_worker_pool
from ._records.execution import Status
from ._replay.calls import Call
from ._replay.context import Context
from ._replay.decorator import function
from ._replay.functions import Function
from ._replay.info import Info
from ._replay.nursery import Future, Nursery
from ._replay.retry import Retry
from ._values import make_converter

__all__ = [
    "Blocked",
    "Call",
    "Client",
    "Conflict",
    "Context",
    "Description",
    "DurableError",
    "Engine",
    "ExecutionCancelled",
    "ExecutionInfo",
    "Function",
    "Future",
    "Handle",
    "History",
    "HistoryEntry",
    "Info",
    "LimitExceeded",
    "NotFound",
    "Nursery",
    "RemoteError",
    "Retry",
    "Scheduling",
    "SerializationError",
    "Start",
    "Status",
    "StoreError",
    "StreamEntry",
    "WorkerPool",
    "connect",
    "function",
    "make_converter",
    "open_engine",
    "open_worker_pool",
]

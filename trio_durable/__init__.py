"""Ordinary trio code that survives ``kill -9``."""

from . import _platform as _platform

# isort: split
from trio import TooSlowError

from ._api.decorator import function, renamed
from ._api.engine import Engine, open_engine
from ._api.handle import Ask, Handle
from ._api.schedules import Scheduling
from ._api.starts import Start
from ._client import Client, connect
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
from ._functions.function import Function
from ._functions.retry import Retry
from ._inspect.history import History, HistoryEntry
from ._inspect.views import (
    Activity,
    Description,
    ExecutionInfo,
    FailureGroup,
    Health,
    ScheduleInfo,
    SetAsideInput,
    StreamEntry,
)
from ._pool import WorkerPool, open_worker_pool
from ._records.execution import Status
from ._steps.attempt import Info
from ._values import ErrorSummary, Lenient, make_converter
from ._workflow.calls import AskCall, Call
from ._workflow.context import Context
from ._workflow.groups import Compensation, Nursery
from ._workflow.scopes import Future
from ._workflow.sync import ReceiveChannel, Semaphore, SendChannel

__all__ = [
    "Activity",
    "Ask",
    "AskCall",
    "Blocked",
    "Call",
    "Client",
    "Compensation",
    "Conflict",
    "Context",
    "Description",
    "DurableError",
    "Engine",
    "ErrorSummary",
    "ExecutionCancelled",
    "ExecutionInfo",
    "FailureGroup",
    "Function",
    "Future",
    "Handle",
    "Health",
    "History",
    "HistoryEntry",
    "Info",
    "Lenient",
    "LimitExceeded",
    "NotFound",
    "Nursery",
    "ReceiveChannel",
    "RemoteError",
    "Retry",
    "ScheduleInfo",
    "Scheduling",
    "Semaphore",
    "SendChannel",
    "SerializationError",
    "SetAsideInput",
    "Start",
    "Status",
    "StoreError",
    "StreamEntry",
    "TooSlowError",
    "WorkerPool",
    "connect",
    "function",
    "make_converter",
    "open_engine",
    "open_worker_pool",
    "renamed",
]

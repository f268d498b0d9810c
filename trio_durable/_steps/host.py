"""What the steps of every run in one engine share."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

import attrs

from .._functions.function import Definition, Loop
from .._records.execution import Execution
from .._records.journal import Called
from .._stores.interface import Store
from .loops import AsyncioRunners
from .runners import Runners
from .threads import Threads


class AttemptView(Protocol):
    """An attempt, as telemetry and the testing tools see it."""

    execution: Execution
    call: Called
    number: int
    fn: Definition


# Runs an attempt's code, which is its second argument, and gives its result.
Around = Callable[[AttemptView, Callable[[], Awaitable[Any]]], Awaitable[Any]]


@attrs.define(kw_only=True)
class StepHost:
    """Where steps run, and what they are given."""

    # None only in a dry replay, which runs no step.
    store: Store | None = None
    runners: Runners
    asyncio: AsyncioRunners
    threads: Threads
    # The event loop of an `async def` step that names none.
    loop: Loop = "trio"
    find_dependency: Callable[[Any], object | None] = lambda kind: None
    # Code to call in place of a step's own, in tests.
    replacements: Mapping[Definition, Definition] = attrs.Factory(dict)
    around: Around | None = None
    # Whether this process has been told to stop, though its engine may not have begun to.
    signalled: Callable[[], bool] = lambda: False
    # Leaves the engine's block with an error that is no workflow's outcome.
    stop_process: Callable[[BaseException], None]

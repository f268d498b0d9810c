"""Everything on the first screen about one execution."""

from datetime import datetime
from typing import Any

import attrs

from .._records.execution import FINAL, Execution
from .._stores.interface import Reader
from .._transitions import asks, queries, state
from .._transitions.basics import existing
from .._transitions.limit_usage import LimitUsage, usage
from .._values import plain
from .history import moment
from .inputs import Argument, Input, handlers, has_arrived, inputs, recent_calls
from .views import Description, StreamEntry, describe, stream_entry
from .window import Calls, Window
from .workers import Workers

_PROGRESS_SHOWN = 10
# Awaited children are followed so many levels down, and so many in all.
_DEPTH = 5
_CHILDREN = 20


@attrs.frozen
class Situation:
    """What holds an execution up."""

    execution: Execution
    description: Description
    # The ids of its pending calls whose promise or message is there, but has yet to be taken.
    answered: set[str]
    # The limits that it waits for, by name, and the children that it awaits, by id.
    limits: dict[str, LimitUsage]
    children: dict[str, "Situation"]


@attrs.frozen
class Overview:
    """Its cost doesn't grow with the store or, if its `Calls` are bounded, with the history."""

    now: datetime
    workers: Workers
    situation: Situation
    inputs: list[Input]
    handlers: dict[str, list[Argument]]
    # How many requests have no answer yet, by their handler's name.
    unanswered: dict[str, int]
    state: dict[str, Any]
    window: Window
    progress: list[StreamEntry]

    @property
    def description(self) -> Description:
        """That of the execution itself."""
        return self.situation.description


def overview(reader: Reader, id: str, workers: Workers, calls: Calls) -> Overview:
    """An execution's overview."""
    execution = existing(reader, id)
    first = max(0, execution.progress.published - _PROGRESS_SHOWN)
    _, progress = queries.stream(reader, id, first, _PROGRESS_SHOWN)
    recent = recent_calls(reader, execution)
    return Overview(
        moment(reader.now),
        workers,
        _situation(reader, execution),
        inputs(reader, execution, recent),
        handlers(recent),
        asks.waiting(reader, execution),
        {name: plain(data) for name, data in state.read(reader, execution).items()},
        calls.read(reader, execution),
        [stream_entry(*item) for item in progress],
    )


def _situation(reader: Reader, root: Execution) -> Situation:
    followed = 0

    def follow(execution: Execution, depth: int) -> Situation:
        nonlocal followed
        found = Situation(execution, describe(reader, execution.id), set(), {}, {})
        for call in found.description.waiting_for:
            if call.kind in ("promise", "receive"):
                if has_arrived(reader, execution, call.kind, call.function):
                    found.answered.add(call.id)
            elif call.kind == "limit" and call.function not in found.limits:
                if (limit := usage(reader, call.function)) is not None:
                    found.limits[call.function] = limit
            elif call.kind == "rpc" and depth < _DEPTH and followed < _CHILDREN:
                followed += 1
                child = reader.execution(call.child_id or "")
                if child is not None and child.status not in FINAL:
                    found.children[child.id] = follow(child, depth + 1)
        return found

    return follow(root, 0)

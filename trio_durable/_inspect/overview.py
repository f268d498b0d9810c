"""Everything on the first screen about one execution."""

from collections.abc import Collection
from datetime import datetime

import attrs

from .._records.execution import FINAL, Execution
from .._stores.interface import Reader
from .._transitions import queries
from .._transitions.basics import existing
from .history import moment
from .views import Description, StreamEntry, describe, stream_entry
from .window import Window, window

_PROGRESS_SHOWN = 10
# Awaited children are followed so many levels down, and so many in all.
_DEPTH = 5
_CHILDREN = 20


@attrs.frozen
class Situation:
    """What holds an execution up, and the same for the children that it awaits, by their ids."""

    execution: Execution
    description: Description
    orphaned: bool
    children: dict[str, "Situation"]


@attrs.frozen
class Overview:
    """Its cost doesn't grow with the store, or with the history."""

    now: datetime
    situation: Situation
    window: Window
    progress: list[StreamEntry]

    @property
    def description(self) -> Description:
        """That of the execution itself."""
        return self.situation.description


def overview(
    reader: Reader, id: str, orphans: Collection[str], before: int | None, size: int | None
) -> Overview:
    """An execution's overview, with the ``size`` journal entries before a position, or all."""
    execution = existing(reader, id)
    first = max(0, execution.published - _PROGRESS_SHOWN)
    _, progress = queries.stream(reader, id, first, _PROGRESS_SHOWN)
    return Overview(
        moment(reader.now),
        _situation(reader, execution, orphans),
        window(reader, execution, before, size),
        [stream_entry(*item) for item in progress],
    )


def _situation(reader: Reader, root: Execution, orphans: Collection[str]) -> Situation:
    followed = 0

    def follow(execution: Execution, depth: int) -> Situation:
        nonlocal followed
        description = describe(reader, execution.id)
        children = {}
        for call in description.waiting_for:
            if call.kind == "rpc" and depth < _DEPTH and followed < _CHILDREN:
                followed += 1
                child = reader.execution(call.child_id or "")
                if child is not None and child.status not in FINAL:
                    children[child.id] = follow(child, depth + 1)
        return Situation(execution, description, execution.id in orphans, children)

    return follow(root, 0)

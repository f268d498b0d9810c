"""Everything on the first screen about one execution, and above all why it hasn't finished."""

from datetime import datetime

import attrs

from .._commit.batcher import Batcher
from .._inspect.history import HistoryEntry, moment
from .._inspect.views import Description, StreamEntry, describe, stream_entry
from .._records.execution import FINAL, Execution, Status
from .._stores.interface import Reader
from .._transitions import queries
from .._transitions.basics import existing
from .text import brief_error, printable, relative, stamp
from .window import WINDOW_ENTRIES, Window, window

_PROGRESS_SHOWN = 10
# Children are followed so many levels down, and so many in all.
_DEPTH = 5
_CHILDREN = 20
# A worker wakes an execution well within this.
_OVERDUE_SECONDS = 2


@attrs.frozen
class Reason:
    """A sentence about execution ``id``, which is ``depth`` children away from the one shown."""

    id: str
    depth: int
    text: str


@attrs.frozen
class Overview:
    """Its cost doesn't grow with the store, or with the history."""

    now: datetime
    description: Description
    reasons: list[Reason]
    window: Window
    progress: list[StreamEntry]


async def overview(
    batcher: Batcher, id: str, *, before: int | None = None, size: int | None = WINDOW_ENTRIES
) -> Overview:
    """Read an execution's overview, with ``size`` journal entries or with all."""
    orphans: set[str] = set()
    if (await batcher.peek(lambda reader: reader.counts())).get(Status.RUNNING):
        orphans = await batcher.write(lambda txn: {each.id for each in txn.orphans()})

    def read(reader: Reader) -> Overview:
        execution, description = existing(reader, id), describe(reader, id)
        first = max(0, execution.published - _PROGRESS_SHOWN)
        _, progress = queries.stream(reader, id, first, _PROGRESS_SHOWN)
        diagnosis = _Diagnosis(reader, orphans)
        diagnosis.explain(execution, description, 0)
        return Overview(
            moment(reader.now),
            description,
            diagnosis.reasons,
            window(reader, execution, before, size),
            [stream_entry(*item) for item in progress],
        )

    return await batcher.read(read)


class _Diagnosis:
    def __init__(self, reader: Reader, orphans: set[str]) -> None:
        self.reasons: list[Reason] = []
        self._reader = reader
        self._now = moment(reader.now)
        self._orphans = orphans
        self._children = 0

    def explain(self, execution: Execution, description: Description, depth: int) -> None:
        def say(text: str | None) -> None:
            if text is not None:
                self.reasons.append(Reason(execution.id, depth, printable(text)))

        if execution.status in FINAL:
            return
        say(self._state(execution))
        if description.cancel_requested:
            say("It has been asked to cancel, and ends once its cleanup has run.")
        for call in sorted(description.waiting_for, key=lambda call: call.kind == "deadline"):
            say(self._wait(execution, call))
            if call.kind == "rpc" and depth < _DEPTH and self._children < _CHILDREN:
                self._children += 1
                if (child := self._reader.execution(call.child_id or "")) is not None:
                    self.explain(child, describe(self._reader, child.id), depth + 1)
        if (more := description.waiting_count - len(description.waiting_for)) > 0:
            say(f"{more:,} more calls are pending.")
        if description.deadline is not None:
            say(f"The execution times out {self._at(description.deadline)}.")

    def _state(self, execution: Execution) -> str | None:
        now = self._reader.now
        if execution.status is Status.BLOCKED:
            return f"Blocked: {execution.blocked_reason}."
        if execution.status is Status.QUEUED:
            version = f", version {execution.version}," if execution.version else ""
            return (
                f"Queued for a worker that lists {execution.function!r}{version} and serves "
                f"target {execution.target!r}. Either none is up, or its slots are full."
            )
        if execution.id in self._orphans:
            return "Its worker has died, and no other is up to take over."
        if execution.status is Status.RUNNING:
            return None if execution.open_count else "A worker is running it."
        if execution.alarm_at is not None and execution.alarm_at < now - _OVERDUE_SECONDS:
            return f"It was due to wake {self._at(moment(execution.alarm_at))}; no worker is up."
        if execution.starts_at > now:
            return f"Delayed: it starts {self._at(moment(execution.starts_at))}."
        return "It waits for permits that its history holds." if execution.permits_owed else None

    def _wait(self, execution: Execution, call: HistoryEntry) -> str | None:
        name = repr(call.function)
        due = "" if call.due_at is None else self._at(call.due_at)
        if call.kind == "sleep":
            return f"Sleeping; it wakes {due}."
        if call.kind == "deadline":
            return f"Its {call.function} expires {due}."
        if call.kind == "step" and call.error is not None:
            failed = f"Step {name} failed on attempt {call.attempts - 1}"
            return f"{failed} with {brief_error(call.error)}; the next is due {due}."
        if call.kind == "step":
            began = relative(call.started_at, self._now)
            return {
                Status.RUNNING: f"Step {name} was called {began}, and hasn't ended.",
                Status.SUSPENDED: f"Step {name} waits for its throttle.",
            }.get(execution.status, f"Step {name} has yet to end.")
        what = {
            "promise": f"promise {name} to be resolved",
            "receive": f"a message on topic {name}",
            "limit": f"a permit of limit {name}",
            "rpc": f"its child {name}",
        }.get(call.kind)
        return what and f"Waiting for {what}{due and f'; it times out {due}'}."

    def _at(self, when: datetime) -> str:
        return f"{relative(when, self._now)} ({stamp(when)})"

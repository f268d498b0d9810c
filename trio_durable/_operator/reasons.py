"""Saying why an execution hasn't finished."""

from collections.abc import Iterator
from datetime import datetime

import attrs

from .._inspect.history import HistoryEntry, moment
from .._inspect.overview import Overview, Situation
from .._records.execution import FINAL, Execution, Status
from .text import brief_error, printable, relative, stamp

# A worker wakes an execution well within this.
_OVERDUE_SECONDS = 2


@attrs.frozen
class Reason:
    """A sentence about execution ``id``, which is ``depth`` children away from the one shown."""

    id: str
    depth: int
    text: str


def reasons(seen: Overview) -> list[Reason]:
    """Why an execution hasn't finished, and why the children that it awaits haven't."""
    return [] if seen.description.status in FINAL else list(_explain(seen.situation, seen.now, 0))


def _explain(situation: Situation, now: datetime, depth: int) -> Iterator[Reason]:
    def say(text: str | None) -> list[Reason]:
        return [Reason(it.id, depth, printable(text))] if text else []

    it = situation.description
    yield from say(_state(situation, now))
    if it.cancel_requested:
        yield from say("It has been asked to cancel, and ends once its cleanup has run.")
    for call in sorted(it.waiting_for, key=lambda call: call.kind == "deadline"):
        yield from say(_wait(situation.execution, call, now))
        if (child := situation.children.get(call.child_id or "")) is not None:
            yield from _explain(child, now, depth + 1)
    if (more := it.waiting_count - len(it.waiting_for)) > 0:
        yield from say(f"{more:,} more calls are pending.")
    if it.deadline is not None:
        yield from say(f"The execution times out {_at(it.deadline, now)}.")


def _state(situation: Situation, now: datetime) -> str | None:
    execution = situation.execution
    if execution.status is Status.BLOCKED:
        return f"Blocked: {execution.blocked_reason}."
    if execution.status is Status.QUEUED:
        version = f", version {execution.version}," if execution.version else ""
        return (
            f"Queued for a worker that lists {execution.function!r}{version} and serves "
            f"target {execution.target!r}. Either none is up, or its slots are full."
        )
    if situation.orphaned:
        return "Its worker has died, and no other is up to take over."
    if execution.status is Status.RUNNING:
        return None if execution.open_count else "A worker is running it."
    if execution.alarm_at is not None and execution.alarm_at < now.timestamp() - _OVERDUE_SECONDS:
        return f"It was due to wake {_at(moment(execution.alarm_at), now)}; no worker is up."
    if execution.starts_at > now.timestamp():
        return f"Delayed: it starts {_at(moment(execution.starts_at), now)}."
    return "It waits for permits that its history holds." if execution.permits_owed else None


def _wait(execution: Execution, call: HistoryEntry, now: datetime) -> str | None:
    name = repr(call.function)
    due = "" if call.due_at is None else _at(call.due_at, now)
    if call.kind == "sleep":
        return f"Sleeping; it wakes {due}."
    if call.kind == "deadline":
        return f"Its {call.function} expires {due}."
    if call.kind == "step" and call.error is not None:
        failed = f"Step {name} failed on attempt {call.attempts - 1}"
        return f"{failed} with {brief_error(call.error)}; the next is due {due}."
    if call.kind == "step":
        began = relative(call.started_at, now)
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


def _at(when: datetime, now: datetime) -> str:
    return f"{relative(when, now)} ({stamp(when)})"

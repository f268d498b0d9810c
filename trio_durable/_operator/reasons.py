"""Saying why an execution hasn't finished, and what is wrong with a schedule."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import attrs

from .._inspect.history import HistoryEntry, moment
from .._inspect.listing import Listed, Workers
from .._inspect.overview import Overview, Situation
from .._inspect.views import ScheduleInfo
from .._records.execution import FINAL, Execution, Status
from .text import brief_error, clip, counted, printable, quoted, relative, span, stamp

# A worker wakes an execution well within this.
_OVERDUE_SECONDS = 2
_ROW_WIDTH = 600


@attrs.frozen
class Reason:
    """A sentence about execution ``id``, which is ``depth`` children away from the one shown."""

    id: str
    depth: int
    text: str
    function: str
    # The executions that hold the permits which it waits for.
    holders: Sequence[str] = ()
    # The step that it is about, if that is running.
    running: HistoryEntry | None = None


def schedule_trouble(it: ScheduleInfo) -> list[str]:
    """A sentence for each thing that is wrong with a schedule."""
    found = [f"It is stuck: {it.problem}."] if it.problem else []
    if it.failed_in_a_row == 1:
        found.append("Its last tick failed.")
    elif it.failed_in_a_row:
        found.append(f"Its last {it.failed_in_a_row} ticks failed.")
    if it.dropped_in_a_row and not it.paused:
        found.append(f"It has dropped {counted(it.dropped_in_a_row, 'tick')} since one started.")
    return list(map(printable, found))


def is_running(execution: Execution, call: HistoryEntry, workers: Workers, now: datetime) -> bool:
    """Whether a call is a step with an attempt under way."""
    return (
        (call.kind, call.state, execution.status) == ("step", "pending", Status.RUNNING)
        and not workers.have_lost(execution)
        and (call.error is None or (call.due_at is not None and call.due_at <= now))
    )


def reasons(seen: Overview) -> list[Reason]:
    """Why an execution hasn't finished, and why the children that it awaits haven't."""
    if seen.description.status in FINAL:
        return []
    return list(_Wording(seen.workers, seen.now, exact=True).explain(seen.situation, 0))


def row_reason(row: Listed, workers: Workers, now: datetime) -> str:
    """The one thing most worth knowing about an execution in a list. It may be empty."""
    wording, execution = _Wording(workers, now, exact=False), row.execution
    if row.error is not None:
        return brief_error(row.error, _ROW_WIDTH)
    if execution.status in FINAL:
        return ""
    state = wording.state(execution)
    wait = row.call and wording.wait(execution, row.call, answered=row.answered)
    if row.call and row.call.error and execution.status is not Status.BLOCKED:
        state = f"{wait} {state or ''}".strip()
    cancelling = "Asked to cancel. " if execution.cancelled_at is not None else ""
    return clip(cancelling + (state or wait or ""), _ROW_WIDTH)


def _no_worker(execution: Execution) -> str:
    version = f", version {execution.version}," if execution.version else ""
    return (
        f"no worker is up that lists {quoted(execution.function)}{version} "
        f"and serves target {quoted(execution.target)}"
    )


@attrs.frozen
class _Wording:
    workers: Workers
    now: datetime
    # Whether times come with their date.
    exact: bool

    def explain(self, situation: Situation, depth: int) -> Iterator[Reason]:
        def say(text: str | None, **more: Any) -> list[Reason]:
            return [Reason(it.id, depth, printable(text), it.function, **more)] if text else []

        it, execution = situation.description, situation.execution
        yield from say(self.state(execution))
        if it.cancel_requested and it.status is Status.BLOCKED:
            yield from say(
                "It has been asked to cancel, but its cleanup can't run while it is blocked. "
                "Put right what blocks it, or terminate it."
            )
        elif it.cancel_requested:
            yield from say("It has been asked to cancel, and ends once its cleanup has run.")
        for call in sorted(it.waiting_for, key=lambda call: call.kind == "deadline"):
            text = self.wait(execution, call, answered=call.id in situation.answered)
            if call.kind == "limit" and (limit := situation.limits.get(call.function)):
                taken = f"{limit.used:,.0f} of {limit.capacity:,.0f} in use"
                yield from say(
                    f"{text} It has {taken}, and {limit.waiting:,} waiting.", holders=limit.holders
                )
            elif is_running(execution, call, self.workers, self.now):
                yield from say(text, running=call)
            else:
                yield from say(text)
            if (child := situation.children.get(call.child_id or "")) is not None:
                yield from self.explain(child, depth + 1)
        if (more := it.waiting_count - len(it.waiting_for)) > 0:
            yield from say(f"{more:,} more {'call is' if more == 1 else 'calls are'} pending.")
        if it.deadline is not None:
            yield from say(f"The execution times out {self._at(it.deadline)}.")

    def state(self, execution: Execution) -> str | None:
        now = self.now.timestamp()
        if execution.status is Status.BLOCKED:
            return f"Blocked: {execution.blocked_reason}."
        if execution.status is Status.PAUSED:
            return "Paused: nothing starts until it is resumed."
        if execution.paused and execution.cancelled_at is None:
            return "Asked to pause: nothing more starts until it is resumed."
        if execution.status is Status.QUEUED and self.workers.serve(execution.route):
            return "Queued until a worker has a free slot."
        if execution.status is Status.QUEUED:
            return f"Queued, but {_no_worker(execution)}."
        if self.workers.have_lost(execution):
            return "Its worker has died, and no other has taken over."
        if execution.status is Status.RUNNING:
            return None if execution.calls.count else "A worker is running it."
        if execution.alarm_at is not None and execution.alarm_at < now - _OVERDUE_SECONDS:
            why = "the workers are behind" if self.workers.names else "no worker is up"
            return f"It was due to wake {self._at(moment(execution.alarm_at))}; {why}."
        if execution.calls.retrying and not self.workers.serve(execution.route):
            return f"It can't go on while {_no_worker(execution)}."
        if execution.starts_at > now:
            return f"Delayed: it starts {self._at(moment(execution.starts_at))}."
        return (
            "It waits for permits that its history holds." if execution.holds.permits_owed else None
        )

    def wait(self, execution: Execution, call: HistoryEntry, *, answered: bool) -> str | None:
        name = quoted(call.function)
        due = "" if call.due_at is None else self._at(call.due_at)
        if answered and call.kind == "promise":
            return f"Promise {name} is settled, and the workflow has yet to see that."
        if answered:
            return f"A message has come on topic {name}, and the workflow has yet to read it."
        if call.kind == "sleep":
            return f"Sleeping; it wakes {due}."
        if call.kind == "deadline":
            return f"Its {call.function} expires {due}."
        if is_running(execution, call, self.workers, self.now):
            if call.error is None or call.due_at is None:
                # After a retry in place, the call is older than the attempt.
                began = max(call.started_at, moment(execution.starts_at))
                return f"Step {name} has been running for {self._since(began)}."
            return (
                f"Attempt {call.attempts} of step {name} has been running for "
                f"{self._since(call.due_at)}. The last failed with {brief_error(call.error)}."
            )
        if call.kind == "step" and call.error is not None:
            failed = f"Step {name} failed on attempt {call.attempts - 1}"
            error = brief_error(call.error)
            tense = "was" if call.due_at and call.due_at < self.now else "is"
            return f"{failed} with {error}; the next {tense} due {due}."
        if call.kind == "step":
            throttled = execution.status is Status.SUSPENDED
            return f"Step {name} {'waits for its throttle' if throttled else 'has yet to end'}."
        what = {
            "promise": f"promise {name} to be resolved",
            "receive": f"a message on topic {name}",
            "limit": f"a permit of limit {name}",
            "request": f"a request for {name}",
            "ask": f"the answer to its request {name}",
            "rpc": f"its child {name}",
        }.get(call.kind)
        return what and f"Waiting for {what}{due and f'; it times out {due}'}."

    def _since(self, when: datetime) -> str:
        return span((self.now - when).total_seconds())

    def _at(self, when: datetime) -> str:
        return relative(when, self.now) + (f" ({stamp(when)})" if self.exact else "")

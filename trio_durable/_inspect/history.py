"""A journal as people read it: one entry for each call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import attrs

from .._records.execution import FINAL, Execution
from .._records.export import write_export
from .._records.journal import (
    Called,
    Completed,
    Entry,
    Failure,
    Finished,
    Kind,
    OutcomeKind,
    Retried,
    Settled,
)
from .._values import ErrorSummary, describe_error, masked

CallState = Literal["pending", "resolved", "rejected", "cancelled", "timed out"]

_STATE_OF: dict[OutcomeKind, CallState] = {
    OutcomeKind.VALUE: "resolved",
    OutcomeKind.ERROR: "rejected",
    OutcomeKind.CANCELLED: "cancelled",
    OutcomeKind.TIMED_OUT: "timed out",
}
_LATEST = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


def moment(at: float) -> datetime:
    """A stored time in UTC. A sleep may end later than a datetime can."""
    return datetime.fromtimestamp(min(max(at, 0), _LATEST), UTC)


@attrs.frozen(kw_only=True)
class HistoryEntry:
    """One call of an execution. Values are plain data with secrets masked. Times are in UTC."""

    id: str
    """The call's id, as `Engine.fork` takes it. Those of its branch's calls begin with it."""
    function: str
    """The function's name or, for other kinds of call, the promise, topic, limit or method."""
    kind: str
    """``step``, ``workflow``, ``rpc``, ``detach``, ``sleep``, ``deadline``, ``promise``,
    ``receive``, ``send``, ``limit``, ``publish``, ``value``, ``tag``, ``state``, ``close``,
    ``ask``, ``serve``, ``request`` or ``handler``."""
    state: CallState
    """``pending``, ``resolved``, ``rejected``, ``cancelled`` or ``timed out``."""
    arguments: Any
    """By parameter name or, in a call by name, by position."""
    started_at: datetime
    """When the call was made."""
    ended_at: datetime | None = None
    """When its outcome was delivered."""
    due_at: datetime | None = None
    """While it is pending: when it next wakes, is retried or times out."""
    attempts: int = 1
    """How many it took or, while it is pending, the number of the current or next one. Those from
    before an `Engine.retry` count."""
    result: Any = None
    """Its value, if it is resolved."""
    error: ErrorSummary | None = None
    """Why it was rejected or, while it is pending, why the last attempt failed."""
    errors: tuple[ErrorSummary, ...] = ()
    """Why each failed attempt failed, oldest first, with those from before an `Engine.retry`.
    In `Description.waiting_for` it has only the last."""
    child_id: str | None = None
    """The execution that it started."""


def error_of(entry: Entry | None) -> ErrorSummary | None:
    """The error that an entry records, if it records one."""
    if isinstance(entry, Retried):
        return describe_error(entry.error)
    if not isinstance(entry, Settled | Finished):
        return None
    if entry.ending is OutcomeKind.TIMED_OUT and not entry.data:
        whose = "call" if isinstance(entry, Settled) else "execution"
        return ErrorSummary("TooSlowError", f"the {whose}'s deadline passed", "")
    failed = entry.ending in (OutcomeKind.ERROR, OutcomeKind.TIMED_OUT)
    return describe_error(entry.data) if failed else None


class Stretch(NamedTuple):
    """A part of a call's time: an attempt, by how it ended, or the ``backoff`` after one."""

    start: float
    end: float
    state: CallState | Literal["backoff"]


@attrs.define
class RecordedCall:
    """All that some entries say of one call. No value is parsed until `entry` is asked for."""

    call: Called
    # Its failed attempts and then its outcome, as far as there are any.
    outcomes: list[Settled | Retried] = attrs.Factory(list)
    # For each retry in place that found it open: when the execution had ended, when it began
    # again, and what was taken out about this call.
    retries: list[tuple[float, float, list[Settled | Retried]]] = attrs.Factory(list)
    # The value as the code read it. Only then are the secrets in input from outside marked.
    completed: bytes | None = None

    @property
    def settled(self) -> Settled | None:
        """Its outcome."""
        return last if self.outcomes and isinstance(last := self.outcomes[-1], Settled) else None

    def entry(self, *, finished: bool = False) -> HistoryEntry:
        """As users see it. If its execution has finished while it was open, it was cut off."""
        call, settled = self.call, self.settled
        earlier = [error_of(each) for _, _, removed in self.retries for each in removed]
        errors = tuple(filter(None, [*earlier, *map(error_of, self.outcomes)]))
        before = len(earlier) - earlier.count(None)
        arguments, known = call.arguments, dict[str, Any](attempts=before + 1)
        if self.completed and call.kind is Kind.WORKFLOW:
            arguments = self.completed
        if settled is not None:
            is_own = self.completed and call.kind not in (Kind.WORKFLOW, Kind.VALUE, Kind.REQUEST)
            data = self.completed if self.completed and is_own else settled.data
            known = {
                "state": _STATE_OF[settled.ending],
                "ended_at": moment(settled.at),
                "attempts": before + settled.attempts,
                "result": masked(data) if settled.ending is OutcomeKind.VALUE else None,
                "error": errors[-1] if settled.ending is OutcomeKind.ERROR else None,
            }
        else:
            times = [call.deadline, call.wake_at]
            if self.outcomes and isinstance(failed := self.outcomes[-1], Retried):
                times.append(failed.retry_at)
                known = {"attempts": before + failed.attempt + 1, "error": errors[-1]}
            due = min((at for at in times if at is not None), default=None)
            known["state"] = "cancelled" if finished else "pending"
            known["due_at"] = None if finished or due is None else moment(due)
        return HistoryEntry(
            id=call.id,
            function=call.name,
            kind=call.kind.value,
            arguments=masked(arguments),
            started_at=moment(call.at),
            errors=errors,
            child_id=call.child,
            **known,
        )

    def stretches(self, until: float) -> list[Stretch]:
        """Its time up to ``until``, without the time for which its execution lay rejected."""
        found: list[Stretch] = []
        start = self.call.at
        for ended, resumed, removed in self.retries:
            found += _stretches(start, removed, ended, "cancelled")
            start = resumed
        return found + list(_stretches(start, self.outcomes, until, "pending"))


def _stretches(
    start: float, outcomes: list[Settled | Retried], until: float, if_open: CallState
) -> Iterator[Stretch]:
    for each in outcomes:
        if isinstance(each, Settled):
            # It may have been cut off before its next attempt was due.
            yield Stretch(min(start, each.at), each.at, _STATE_OF[each.ending])
            return
        yield Stretch(min(start, each.at), each.at, "rejected")
        last = outcomes[-1]
        start = max(each.at, min(each.retry_at, last.at if isinstance(last, Settled) else until))
        yield Stretch(each.at, start, "backoff")
    if start < until or not outcomes:
        yield Stretch(start, max(start, until), if_open)


def gather(
    entries: Iterable[tuple[int, Entry]], failures: Iterable[Failure] = ()
) -> dict[int, RecordedCall]:
    """The calls among some entries, by position."""
    calls: dict[int, RecordedCall] = {}
    completed: dict[str, bytes] = {}
    for position, entry in entries:
        if isinstance(entry, Called):
            calls[position] = RecordedCall(entry)
        elif isinstance(entry, Settled | Retried) and entry.called in calls:
            calls[entry.called].outcomes.append(entry)
        elif isinstance(entry, Completed):
            completed.setdefault(entry.id, entry.data)
    for each in calls.values() if completed else ():
        each.completed = completed.get(each.call.id)
    add_retries(calls.values(), failures)
    return calls


def add_retries(calls: Iterable[RecordedCall], failures: Iterable[Failure]) -> None:
    """Fill in `RecordedCall.retries`. ``calls`` must allow more than one pass."""
    for failure in failures:
        removed: defaultdict[str, list[Settled | Retried]] = defaultdict(list)
        ended = failure.at
        for entry in failure.entries:
            if isinstance(entry, Settled | Retried):
                removed[entry.id].append(entry)
            elif isinstance(entry, Finished):
                ended = entry.at
        for each in calls:
            settled = each.settled
            was_open = each.call.at <= ended and (settled is None or settled.at > ended)
            if was_open or each.call.id in removed:
                each.retries.append((ended, failure.at, removed.get(each.call.id, [])))


def fold(
    entries: Iterable[tuple[int, Entry]], *, finished: bool, failures: Iterable[Failure] = ()
) -> list[HistoryEntry]:
    """The calls among some entries, as users see them."""
    return [each.entry(finished=finished) for each in gather(entries, failures).values()]


def open_call(call: Called, failed: Retried | None) -> RecordedCall:
    """A call as `queries.open_calls` gives it."""
    return RecordedCall(call, [] if failed is None else [failed])


class History(list[HistoryEntry]):
    """An execution's calls, in the order that they were made. `testing.replay` takes it."""

    def __init__(
        self, execution: Execution, journal: Sequence[Entry], failures: Iterable[Failure] = ()
    ) -> None:
        finished = execution.status in FINAL
        super().__init__(fold(enumerate(journal), finished=finished, failures=failures))
        self._execution = execution
        self._journal = journal

    def export(self) -> str:
        """The history as JSON, for `testing.replay`. It has every value, secrets included."""
        return write_export(self._execution, self._journal)


def records_of(history: History) -> tuple[Execution, Sequence[Entry]]:
    """The record and the journal that a history was made from, which users don't see."""
    return history._execution, history._journal  # noqa: SLF001

"""A journal as people read it: one entry for each call."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import attrs

from .._records.execution import FINAL, Execution
from .._records.export import write_export
from .._records.journal import Called, Entry, Failure, Finished, OutcomeKind, Retried, Settled
from .._values import ErrorSummary, describe_error, plain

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
    """One call of an execution. Values are plain data, and times are in UTC."""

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
    """How many it took or, while it is pending, the number of the current or next one."""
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


def history_entry(
    call: Called, latest: Settled | Retried | None, earlier: Iterable[Settled | Retried] = ()
) -> HistoryEntry:
    """A call, given the last thing that the journal says of it, and what it said before."""
    errors = tuple(filter(None, map(error_of, [*earlier, latest])))
    known: dict[str, Any]
    if isinstance(latest, Settled):
        known = {
            "state": _STATE_OF[latest.ending],
            "ended_at": moment(latest.at),
            "attempts": latest.attempts,
            "result": plain(latest.data) if latest.ending is OutcomeKind.VALUE else None,
            "error": errors[-1] if latest.ending is OutcomeKind.ERROR else None,
        }
    else:
        times = [call.deadline, call.wake_at, None if latest is None else latest.retry_at]
        due = min((at for at in times if at is not None), default=None)
        known = {"state": "pending", "due_at": None if due is None else moment(due)}
        if latest is not None:
            known |= {"attempts": latest.attempt + 1, "error": errors[-1]}
    return HistoryEntry(
        id=call.id,
        function=call.name,
        kind=call.kind.value,
        arguments=plain(call.arguments),
        started_at=moment(call.at),
        errors=errors,
        child_id=call.child,
        **known,
    )


def fold(
    entries: Iterable[tuple[int, Entry]], *, finished: bool, failures: Iterable[Failure] = ()
) -> list[HistoryEntry]:
    """The calls among some entries. In a finished execution, those left open were cut off."""
    before_retry: defaultdict[str, list[Settled | Retried]] = defaultdict(list)
    for failure in failures:
        for removed in failure.entries:
            if isinstance(removed, Settled | Retried):
                before_retry[removed.id].append(removed)
    calls: dict[int, Called] = {}
    outcomes: defaultdict[int, list[Settled | Retried]] = defaultdict(list)
    for position, entry in entries:
        if isinstance(entry, Called):
            calls[position] = entry
        elif isinstance(entry, Settled | Retried):
            outcomes[entry.called].append(entry)
    folded = []
    for position, call in calls.items():
        own = outcomes.pop(position, [])
        latest = own.pop() if own else None
        folded.append(history_entry(call, latest, [*before_retry.get(call.id, ()), *own]))
    return [
        attrs.evolve(each, state="cancelled", due_at=None)
        if finished and each.state == "pending"
        else each
        for each in folded
    ]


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
        """The history as JSON, for `testing.replay`. It has every argument and result."""
        return write_export(self._execution, self._journal)


def records_of(history: History) -> tuple[Execution, Sequence[Entry]]:
    """The record and the journal that a history was made from, which users don't see."""
    return history._execution, history._journal  # noqa: SLF001

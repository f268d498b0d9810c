"""Blocks that a workflow enters and leaves: deadlines and limits."""

import math
from types import TracebackType

import trio

from .._core import pending
from .._core.run import Run
from .._records import keys, requests
from .._records.journal import Called, Kind, OutcomeKind, Released
from . import guards


class DeadlineScope:
    """A trio cancel scope that a durable timer cancels."""

    def __init__(
        self, run: Run, seconds: float, *, fail: bool, shield: bool = False, id: str | None = None
    ) -> None:
        self._run = run
        self._seconds = seconds
        self._fail = fail
        self._id = id
        self._scope = trio.CancelScope(shield=shield)

    def __enter__(self) -> trio.CancelScope:
        run = self._run
        branch, position = run.turns.holder(), run.journal.position
        call = run.call(
            self._id or branch.next_id(),
            Kind.DEADLINE,
            "fail_after" if self._fail else "move_on_after",
            run.codec.encode_untyped({"seconds": self._seconds}),
            timeout=None if self._seconds == math.inf else self._seconds,
        )
        self._timer = pending.Deadline(run, call, position)
        self._timer.scope = self._scope
        return self._scope.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            swallowed = self._scope.__exit__(kind, error, traceback)
        finally:
            self._timer.end(OutcomeKind.VALUE, b"null")
        if self._fail and self._scope.cancelled_caught and not self._run.turns.closed:
            raise trio.TooSlowError(f"the deadline of {self._seconds:g} s has passed") from None
        return swallowed


class Limit:
    """Holds one permit of a shared limit for the length of an ``async with`` block."""

    def __init__(self, run: Run, name: str, capacity: int) -> None:
        self._run = run
        self._name = name
        self._capacity = capacity
        # The call that took each branch's permit, as one object may be entered by several.
        self._held: dict[trio.lowlevel.Task, list[str]] = {}

    async def __aenter__(self) -> None:
        run = self._run
        branch = run.turns.enter() or await run.turns.refuse()
        id, position = branch.next_id(), run.journal.position
        arguments = b'{"n":%d}' % self._capacity
        recorded = run.journal.upcoming
        if isinstance(recorded, Called) and recorded.kind is Kind.LIMIT:
            arguments = recorded.arguments  # A limit may be resized while executions are in flight.
        permit = pending.Permit(run, run.call(id, Kind.LIMIT, self._name, arguments), position)
        permit.command = requests.Acquire(
            keys.reply(id), self._name, branch.priority, self._capacity
        )
        await permit.wait(branch)
        self._held.setdefault(trio.lowlevel.current_task(), []).append(id)

    async def __aexit__(self, *_: object) -> None:
        run = self._run
        if run.turns.closed:
            return
        held = self._held.get(trio.lowlevel.current_task())
        if not held:
            run.block(guards.stray_limit(self._name))
            return
        id = held.pop()
        run.turns.holder()
        if run.note(Released(run.host.now(), id)):
            run.journal.command(requests.LeaveLimiter(keys.reply(id)))

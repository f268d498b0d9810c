"""Retrying, cancelling or terminating everything that a filter matches, a batch at a time."""

from collections.abc import Callable
from typing import Literal

import attrs

from .._api.engine import Engine, inspector_of
from .._errors import Conflict, DurableError, NotFound, StoreError
from .._inspect.inspector import Inspector
from .._inspect.listing import Count, Filter, Page, Row
from .._records.execution import FINAL, Execution, Status
from .._stores.interface import Damaged, Transaction
from .._transitions import lifecycle
from .._transitions.basics import UNREADABLE
from .._transitions.find import find
from .._transitions.retry import retry
from .text import counted
from .writing import transact_each

Action = Literal["retry", "cancel", "terminate"]

DONE: dict[Action, str] = {
    "retry": "retried",
    "cancel": "asked to cancel",
    "terminate": "terminated",
}

# Small enough that workers' own commits never wait long behind one.
_BATCH = 100


@attrs.define
class Bulk:
    """One pass over the executions that match. It may stop after any batch, and be made again.

    It leaves alone those created after it ``began``, which whoever confirmed it never counted.
    """

    engine: Engine
    action: Action
    wanted: Filter
    began: float
    # The id and serial of the last execution that was looked at.
    after: tuple[str, bytes] | None = None
    finished: bool = False
    done: int = 0
    # Why each of these was left as it was, by id.
    skipped: dict[str, str] = attrs.Factory(dict)

    @property
    def _inspector(self) -> Inspector:
        return inspector_of(self.engine)

    @property
    def statuses(self) -> list[Status]:
        """Those of the filter's statuses that the action applies to."""
        fitting = (
            [Status.REJECTED] if self.action == "retry" else [s for s in Status if s not in FINAL]
        )
        return [each for each in fitting if self.wanted.status in (None, each)]

    async def count(self, *, most: int) -> Count:
        """How many executions the action applies to."""
        counts = [
            await self._inspector.count(attrs.evolve(self.wanted, status=status), most=most)
            for status in self.statuses
        ]
        return Count(sum(each.number for each in counts), all(each.exact for each in counts))

    async def refuse_if_more_than(self, confirmed: int) -> None:
        """Raise `Conflict` if older executions have come to match since these were counted."""
        wanted = self.wanted
        if wanted.until is None or wanted.until > self.began:
            wanted = attrs.evolve(wanted, until=self.began)
        if (await attrs.evolve(self, wanted=wanted).count(most=confirmed + 1)).number > confirmed:
            raise Conflict(
                f"by now more than the {counted(confirmed, 'execution')} that you confirmed match, "
                "so nothing was done; reload the page to see them"
            )

    async def sample(self, size: int) -> Page:
        """A few of the executions that the action applies to."""
        rows: list[Row] = []
        for status in self.statuses:
            wanted = attrs.evolve(self.wanted, status=status)
            rows += (await self._inspector.page(wanted, size=size + 1, oldest_first=True)).rows
        return Page(rows[:size], len(rows) > size, self._inspector.now())

    async def advance(self) -> None:
        """Do the next batch.

        :raises StoreError: If the store fails. What was done stays done.
        """
        statuses = self.statuses
        # One walk and not one for each status, which an execution could slip between.
        walked = (
            attrs.evolve(self.wanted, status=statuses[0]) if len(statuses) == 1 else self.wanted
        )
        found = await self._inspector.read(
            lambda reader: find(reader, walked, after=self.after, limit=_BATCH) if statuses else []
        )
        due = {e.id: e for e in found if e.status in statuses and e.created_at <= self.began}
        results = await transact_each(
            self.engine, list(due), lambda txn, id: self._apply(txn, due[id])
        )
        failure: DurableError | None = None
        for id, result in results.items():
            if result is None:
                self.done += 1
            elif isinstance(result, StoreError) and not isinstance(result, Damaged):
                failure = result
            else:
                self.skipped[id] = str(result)
        if failure is not None:
            raise failure
        if found:
            self.after = found[-1].id, found[-1].serial
        # Without a prefix they come oldest first, so only newer ones are left.
        self.finished = len(found) < _BATCH or (
            not self.wanted.prefix and found[-1].created_at > self.began
        )

    def _apply(self, txn: Transaction, listed: Execution) -> str | None:
        """Act, or say why not. The execution may have changed since it was listed."""
        execution = txn.execution(listed.id)
        if execution is None or execution.serial != listed.serial:
            return "it has been purged"
        if execution.status not in self.statuses:
            return f"it is {execution.status} by now"
        if self.wanted.retrying and not execution.calls.retrying:
            return "it is no longer retrying"
        if self.action == "cancel" and execution.cancelled_at is not None:
            return "it has been asked to cancel already"
        # A child that was retried with its parent must not be retried again in the same pass.
        if (
            self.action == "retry"
            and execution.mending.retries
            and execution.updated_at > self.began
        ):
            return "it has failed again since this began"
        try:
            _TRANSITIONS[self.action](txn, execution.id)
        except (Conflict, NotFound) as refusal:
            return str(refusal)
        except UNREADABLE as error:
            # Raised, so that whatever the transition had changed is undone.
            raise Damaged(f"its records are damaged ({error})") from error
        return None


_TRANSITIONS: dict[Action, Callable[[Transaction, str], object]] = {
    "retry": retry,
    "cancel": lifecycle.cancel,
    "terminate": lifecycle.terminate,
}

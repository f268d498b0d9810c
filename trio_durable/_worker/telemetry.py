"""Telling an `Observer` of one run."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._inspect.observing import Observer
from .._records.journal import Called, Settled
from .._records.requests import Ack, Append, Continue
from .._steps.host import AttemptView
from .._workflow.workflow import Workflow


class RunTelemetry:
    """It exists only while the engine has an observer."""

    def __init__(self, observer: Observer, workflow: Workflow, began_at: float) -> None:
        self._observer = observer
        self._execution = workflow.run.execution
        self._began_at = began_at
        self._workflows: set[str] = set()
        self._settled: list[tuple[Called, Settled]] = []
        self._inner = workflow.steps.around
        workflow.entered = self._workflows
        workflow.calls.settled = self._settled
        workflow.steps.around = self._attempt

    def _attempt(self, attempt: AttemptView, code: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        inner = self._inner
        return self._observer.attempt(
            self._execution,
            attempt.call,
            attempt.number,
            code if inner is None else lambda: inner(attempt, code),
            self._workflows,
        )

    def flushed(self, request: Append, ack: Ack) -> None:
        """An append is on the disk. Its outcomes are the oldest that haven't been reported."""
        count = sum(isinstance(entry, Settled) for entry in request.entries)
        settled = self._settled[:count]
        del self._settled[:count]
        # A reused execution that begins again for its unread messages has not finished.
        exit_reason = Continue(b"", b"") if ack.restarted else request.exit_reason
        self._observer.flushed(
            self._execution, self._began_at, settled, exit_reason, self._workflows
        )

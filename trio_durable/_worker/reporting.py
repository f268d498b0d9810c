"""What a worker says of its executions: to the log, to callers that wait, and to telemetry."""

import logging
from collections.abc import Container
from contextlib import AbstractContextManager

from .._commit.watches import Watches
from .._inspect.inspector import Observer
from .._records.execution import Execution, Route
from .._records.journal import Called, OutcomeKind, Settled
from .._records.requests import Ack, Append, Block, Continue, Finish, SetAside, StartChild
from .._steps.attempt import Info, attempt_of
from .._values import describe_error
from .._workflow.workflow import Workflow
from .options import Options

logger = logging.getLogger("trio_durable")


class Reporter:
    """It is told only of what is on the disk."""

    def __init__(self, watches: Watches, options: Options) -> None:
        self._watches = watches
        self._routes: Container[Route] = options.routes
        self._targets = options.targets if options.warns_of_unlisted else []
        self._contexts = options.contexts
        self._warned_of: set[Route] = set()

    def written(self, execution: Execution, request: Append, ack: Ack) -> None:
        """An append has been accepted."""
        for command in request.commands:
            if isinstance(command, StartChild):
                self.started(command.child)
            elif isinstance(command, SetAside):
                text = f"set aside a value for {command.name!r}, and goes on waiting"
                self._log(logging.WARNING, execution, f"{text}: {command.reason}")
        for name, holders in ack.self_waits:
            logger.warning(
                "execution %r waits for limit %r, whose permits are all held by itself or by "
                "executions that wait for it (%s), so it may wait for ever",
                *(execution.id, name, ", ".join(map(repr, holders))),
            )
        if ack.unread:
            logger.warning("%s", ack.unread)
        if isinstance(request.exit_reason, Finish) and not ack.restarted:
            self._watches.finished(execution.id, ack.serial, request.exit_reason)
            if not ack.reached_parent:
                self._log_rejection(execution, request.exit_reason)
        elif isinstance(request.exit_reason, Block) and ack.passed_on:
            self._log(logging.INFO, execution, f"is left to others: {request.exit_reason.reason}")
        elif isinstance(request.exit_reason, Block):
            self._log(logging.ERROR, execution, f"is blocked: {request.exit_reason.reason}")

    def _log_rejection(self, execution: Execution, finish: Finish) -> None:
        if finish.ending is OutcomeKind.ERROR:
            error = describe_error(finish.data)
            text = error.traceback or f"{error.type}: {error.message}"
            self._log(logging.ERROR, execution, f"of {execution.function!r} failed:\n{text}")
        elif finish.ending is OutcomeKind.TIMED_OUT:
            self._log(logging.ERROR, execution, f"of {execution.function!r} timed out")

    def _log(self, level: int, execution: Execution, text: str) -> None:
        """Log in the execution's context, so that users' filters see what was propagated."""
        context = self._contexts.fresh(execution.context)
        context.run(logger.log, level, "execution %r %s", execution.id, text)

    def started(self, new: Execution) -> None:
        """Say, once, that a function on one of this worker's targets isn't among its own."""
        route = new.route
        if (
            route not in self._routes
            and new.target in self._targets
            and route not in self._warned_of
        ):
            self._warned_of.add(route)
            logger.warning(
                "this engine doesn't list function %r (version %d), so its executions wait for a "
                "worker that does",
                *(new.function, new.version),
            )


class RunTelemetry:
    """It exists only while the engine has an observer."""

    def __init__(self, observer: Observer, workflow: Workflow, began_at: float) -> None:
        self._observer = observer
        self._execution = workflow.run.execution
        self._began_at = began_at
        self._workflows: set[str] = set()
        self._settled: list[tuple[Called, Settled]] = []
        workflow.entered = self._workflows
        workflow.calls.settled = self._settled
        workflow.steps.span = self._around
        workflow.steps.hooks = (self._around, *workflow.steps.hooks)

    def _around(self, info: Info) -> AbstractContextManager[None]:
        call = attempt_of(info).call
        return self._observer.attempt(self._execution, call, info.attempt, self._workflows)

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

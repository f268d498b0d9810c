"""One attempt of a step: the wait for a thread, the last check, and the call of the user's code."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import outcome
import trio

from .._core.states import RUN_OVER
from .._functions.function import Definition
from .._records.journal import Called
from .._records.requests import Checkpoint, Command
from .._values import Signature
from .exits import program_was_stopped
from .info import Info
from .invoke import call_elsewhere
from .loops import AsyncioCall, explain_wrong_loop
from .steps import Steps
from .threads import Thread

# A step that publishes faster than the disk takes it is slowed down here.
_UNSENT_VALUES = 1000
_SIGNAL_SECONDS = 0.25


class MissingDependency(BaseException):
    """Leaves a step that can't run on this engine. It is not the step's failure."""


class Attempt:
    """One try of a step, outside the turn. Only ``on_end`` turns it into a journal entry."""

    # What came of it. One that hasn't ``started`` called none of the user's code.
    started = False
    value: Any = None
    failure: BaseException | None = None
    # Whether a cancel or a time limit stopped it.
    cut_short = False
    missing_dependency: str | None = None
    # When its own timeout runs out. The scope's deadline is sooner only for a heartbeat.
    timeout_at = math.inf
    missed_heartbeat = False

    _scope: trio.CancelScope | None = None
    _thread: Thread | None = None
    _on_asyncio: AsyncioCall[Any] | None = None
    _cancelled = False
    _over = False
    # How many of its reports wait for the disk. A slow store is no sign of a hung step, so the
    # heartbeat doesn't run while any does.
    _flushing = 0

    def __init__(
        self,
        steps: Steps,
        fn: Definition,
        signature: Signature,
        call: Called,
        arguments: bytes,
        number: int,
        priority: int,
        on_end: Callable[["Attempt"], None],
    ) -> None:
        self.steps = steps
        self.execution = steps.run.execution
        self.fn = steps.host.replacements.get(fn, fn)
        self.call = call
        self.number = number
        self._signature = signature
        self._arguments = arguments
        self._priority = priority
        self._on_end = on_end

    def start(self) -> None:
        """Have it run soon."""
        fn, host = self.fn, self.steps.host
        simple = fn.timeout is None and fn.heartbeat is None and self.steps.around is None
        if simple and fn.on_loop and (fn.loop or host.loop) == "asyncio":
            # It needs no trio task of its own, which would cost as much as the rest of the step.
            self._on_asyncio = host.asyncio.start(self._perform_on_asyncio, self._ended_on_asyncio)
        else:
            host.runners.run(self._perform)

    def cancel(self) -> None:
        """Ask the code to stop or, if it hasn't started, keep it from starting."""
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()
        elif self._on_asyncio is not None:
            self._on_asyncio.cancel()

    def abandon(self) -> None:
        """See `Running.abandon`."""
        self.cancel()
        if self._thread is not None:
            self._thread.abandon()

    @trio.lowlevel.enable_ki_protection
    async def _perform(self, scope: trio.CancelScope) -> bool:
        """See `Job`. The scope is this attempt's alone until it returns."""
        self._scope, fn, host = scope, self.fn, self.steps.host
        timed = fn.timeout is not None or fn.heartbeat is not None
        try:
            if not (fn.on_loop or self._cancelled):
                self._thread = await host.threads.reserve(self._priority)
            args, kwargs = self._signature.decode(self._arguments)
            if not self._cancelled and self.steps.may_start():
                if timed:
                    self.timeout_at = trio.current_time() + (
                        math.inf if fn.timeout is None else fn.timeout
                    )
                    self._reset_deadline()
                if (around := self.steps.around) is None:
                    self.value = await self._invoke(args, kwargs)
                else:
                    self.value = await around(self, partial(self._invoke, args, kwargs))
        except BaseException as error:
            self._caught(error, scope)
            if program_was_stopped(error):
                # A supervisor signals a worker's processes one by one, and ours may be next.
                with trio.CancelScope(shield=True):
                    await trio.sleep(_SIGNAL_SECONDS)
        self._scope, self._over = None, True
        if self._thread is not None:
            self._thread.give_back()
        try:
            self._on_end(self)
        except BaseException as error:
            self.steps.could_not_record(error)
        return not (timed or self._cancelled)

    async def _perform_on_asyncio(self) -> Any:
        args, kwargs = self._signature.decode(self._arguments)
        if self.fn.role == "step with info":
            args = (Info(self), *args)
        result = self._call_if_owner(args, kwargs)
        return await result if hasattr(result, "__await__") else result

    def _ended_on_asyncio(self, result: outcome.Outcome[Any]) -> None:
        if not isinstance(result, outcome.Error):
            self.value = result.unwrap()
        elif self._cancelled and isinstance(result.error, asyncio.CancelledError):
            self.cut_short = True
        else:
            self.failure = result.error
            if isinstance(result.error, Exception):
                explain_wrong_loop(result.error, self.call.name, "asyncio")
        self._on_asyncio, self._over = None, True
        try:
            self._on_end(self)
        except BaseException as error:
            self.steps.could_not_record(error)

    def _caught(self, error: BaseException, scope: trio.CancelScope) -> None:
        self.failure = error
        if scope.cancel_called and isinstance(error, trio.Cancelled):
            self.cut_short, self.failure = True, None
        elif scope.cancel_called and isinstance(error, BaseExceptionGroup):
            cancels, rest = error.split(trio.Cancelled)
            if cancels is not None:
                self.cut_short, self.failure = True, rest
        self.missed_heartbeat = scope.deadline < self.timeout_at

    def _reset_deadline(self) -> None:
        # Once the scope is cancelled its deadline must stay, as that tells which limit ran out.
        if (scope := self._scope) is not None and not scope.cancel_called:
            heartbeat = self.fn.heartbeat
            silence = math.inf if heartbeat is None or self._flushing else heartbeat
            scope.deadline = min(self.timeout_at, trio.current_time() + silence)

    # Ctrl-C must be able to stop a step that hogs the event loop.
    @trio.lowlevel.disable_ki_protection
    async def _invoke(self, args: Any, kwargs: dict[str, Any]) -> Any:
        fn = self.fn
        if fn.role == "step with info":
            args = (Info(self), *args)
        loop = fn.loop or self.steps.host.loop
        try:
            if self._thread is None and loop == "trio":
                self.started = True
                result = fn.plain(*args, **kwargs)
                return await result if hasattr(result, "__await__") else result
            call = partial(self._call_if_owner, args, kwargs)
            return await call_elsewhere(fn, call, loop, self._thread)
        except Exception as error:
            if fn.on_loop:
                explain_wrong_loop(error, self.call.name, loop)
            raise

    def _call_if_owner(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Check once more, as reaching another thread or event loop may take any time."""
        # A wrapper's second call may be refused after its first was allowed.
        self.started = self.steps.may_start()
        return self.fn.plain(*args, **kwargs) if self.started else None

    # What the step's own code asks for, through its `Info`.

    def dependency(self, kind: object) -> object:
        """See `Reporting.dependency`."""
        found = self.steps.host.find_dependency(kind)
        if found is None:
            self.missing_dependency = getattr(kind, "__qualname__", repr(kind))
            raise MissingDependency(self.missing_dependency)
        return found

    async def report(self, command: Command, *, flush: bool) -> None:
        """See `Reporting.report`."""
        run = self.steps.run
        if self._over:
            raise RuntimeError("this step has ended; use its Info while it runs")
        if run.state in RUN_OVER:
            if flush:
                raise trio.ClosedResourceError("the engine has let this execution go")
            return
        self._beat()
        if isinstance(command, Checkpoint):
            self.steps.checkpoints[command.call_id] = command.data
        run.report(command)
        if flush or len(run.journal.commands) >= _UNSENT_VALUES:
            await self._wait_flushed()

    def _beat(self) -> None:
        if self.fn.heartbeat is not None:
            self._reset_deadline()

    async def _wait_flushed(self) -> None:
        # A thread's call runs in a task that no cancel reaches, so `abandon` must end this too.
        flushed = trio.Event()
        waiter = _FlushWaiter(flushed)
        effects = self.steps.run.effects
        effects.after_flush(flushed.set)
        effects.running[waiter] = None
        self._flushing += 1
        self._beat()
        try:
            await flushed.wait()
        finally:
            self._flushing -= 1
            self._beat()
            del effects.running[waiter]
            self.steps.stopped()
        if waiter.abandoned:
            await trio.lowlevel.checkpoint()
            raise trio.ClosedResourceError("the engine has let this execution go")


class _FlushWaiter:
    """Stands in `Effects.running` for a report that waits, so that closing the run wakes it."""

    def __init__(self, flushed: trio.Event) -> None:
        self._flushed = flushed
        self.abandoned = False

    def abandon(self) -> None:
        self.abandoned = not self._flushed.is_set()
        self._flushed.set()

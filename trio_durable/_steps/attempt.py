"""One attempt of a step: where it runs, the call of the user's code, and the `Info` that gets."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar, cast

import outcome
import trio
from typing_extensions import TypeForm

from .._core.states import RUN_OVER
from .._functions.function import Definition, is_async
from .._portal import block_on_trio, portable, running_asyncio_loop
from .._records import keys
from .._records.journal import Called
from .._records.requests import Checkpoint, Command, Publish
from ..scheduling._gate import Seat
from ..scheduling._policy import DEFAULT_PRIORITY
from .loops import AsyncioCall, note_other_loop, run_on_asyncio
from .steps import Steps, program_was_stopped
from .threads import Thread

T = TypeVar("T")

logger = logging.getLogger("trio_durable")

# A step that publishes faster than the disk takes it is slowed down here.
_UNSENT_VALUES = 1000
_SIGNAL_SECONDS = 0.25

_NO_HOOKS = contextlib.nullcontext()
_ENDED = "this step has ended; use its Info while it runs"
_LET_GO = "the engine has let this execution go"
_LEFT_OPEN = (
    "a step left a cancel scope or a nursery open, which has been cancelled; if the step leaves an "
    "async generator early, wrap that in contextlib.aclosing"
)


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

    _scope: trio.CancelScope | AsyncioCall[None] | None = None
    _thread: Thread | None = None
    _cancelled = False
    _over = False
    # Its reports that wait for the disk. A slow store is no sign of a hung step, so the heartbeat
    # doesn't run while any does.
    _flushing: frozenset[trio.Event] = frozenset()

    def __init__(
        self,
        steps: Steps,
        fn: Definition,
        call: Called,
        number: int,
        priority: int,
        decode: Callable[[bytes], tuple[Any, dict[str, Any]]],
        on_end: Callable[["Attempt"], None],
    ) -> None:
        self.steps = steps
        self.execution = steps.run.execution
        self.fn = fn = steps.host.replacements.get(fn, fn)
        self.call = call
        self.number = number
        self._loop = fn.loop or steps.host.loop
        # A `def` wrapper around async code may block, as one that calls `asyncio.run` does. Only
        # one whose step names a loop is known to belong there.
        self._on_loop = fn.on_loop or (fn.loop is not None and is_async(fn.plain))
        self._priority = priority
        self._decode = decode
        self._on_end = on_end

    def start(self) -> None:
        """Have it run soon."""
        host = self.steps.host
        context = host.contexts.fresh(self.execution.context)
        if self._on_loop and self._loop == "asyncio" and host.is_guest:
            self._scope = AsyncioCall(self._perform, self._asyncio_task_ended, context)
        else:
            context.run(host.nursery.start_soon, self._in_trio_task)

    def cancel(self) -> None:
        """Ask the code to stop or, if it hasn't started, keep it from starting."""
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    def abandon(self) -> None:
        """Cancel it, and don't wait for a thread, since its result can't be recorded."""
        self.cancel()
        self._wake_reports()
        if self._thread is not None:
            self._thread.abandon()

    @trio.lowlevel.enable_ki_protection
    async def _in_trio_task(self) -> None:
        try:
            with trio.CancelScope(shield=True) as self._scope:
                try:
                    if not (self._on_loop or self._cancelled):
                        self._thread = await self.steps.host.threads.reserve(self._priority)
                    await self._perform()
                except BaseException as error:
                    if pause := self._caught(error, trio.Cancelled):
                        with trio.CancelScope(shield=True):
                            await trio.sleep(pause)
                self._end()
        except RuntimeError:
            logger.exception(_LEFT_OPEN)

    def _asyncio_task_ended(self, result: outcome.Outcome[None]) -> None:
        if isinstance(result, outcome.Error) and (
            pause := self._caught(result.error, asyncio.CancelledError)
        ):
            asyncio.get_running_loop().call_later(pause, self._end)
        else:
            self._end()

    async def _perform(self) -> None:
        fn, intercept = self.fn, self.steps.intercept
        args, kwargs = self._decode(self.call.arguments)
        if self._cancelled or not self.steps.may_start():
            return
        if fn.timeout is not None:
            self.timeout_at = trio.current_time() + fn.timeout
        if fn.timeout is not None or fn.heartbeat is not None:
            self._reset_deadline()
        if intercept is None:
            self.value = await self._invoke(args, kwargs)
        else:
            self.value = await intercept(self, partial(self._invoke, args, kwargs))

    def _caught(self, error: BaseException, cancel: type[BaseException]) -> float:
        """Note how it failed, and give the seconds to wait before that is judged."""
        assert self._scope is not None
        self.failure = error
        if self._scope.cancel_called and isinstance(error, cancel):
            self.cut_short, self.failure = True, None
        elif self._scope.cancel_called and isinstance(error, BaseExceptionGroup):
            cancels, rest = error.split(cancel)
            if cancels is not None:
                self.cut_short, self.failure = True, rest
        self.missed_heartbeat = self._scope.deadline < self.timeout_at
        # A supervisor signals a worker's processes one by one, and ours may be next.
        return _SIGNAL_SECONDS if program_was_stopped(error) else 0

    def _end(self) -> None:
        self._scope, self._over = None, True
        if self._flushing:
            self._wake_reports()
        if self._thread is not None:
            self._thread.give_back()
        try:
            self._on_end(self)
        except BaseException as error:
            self.steps.could_not_record(error)

    def _reset_deadline(self) -> None:
        # Once the scope is cancelled its deadline must stay, as that tells which limit ran out.
        if (scope := self._scope) is not None and not scope.cancel_called:
            heartbeat = self.fn.heartbeat
            silence = math.inf if heartbeat is None or self._flushing else heartbeat
            scope.deadline = min(self.timeout_at, trio.current_time() + silence)

    # Calling the user's code.

    # Ctrl-C must be able to stop a step that hogs the event loop.
    @trio.lowlevel.disable_ki_protection
    async def _invoke(self, args: Any, kwargs: dict[str, Any]) -> Any:
        fn, thread = self.fn, self._thread
        if fn.role == "step with info":
            args = (Info(self), *args)
        call = partial(self._call_if_owner, args, kwargs)
        if thread is None:
            return await self._on_its_loop(partial(self._hooked_and_awaited, call))
        if is_async(fn.plain):
            with self._enter_hooks():
                result = await self._call_wrapper(call, thread)
                return await self._finish_on_its_loop(result)
        return await self._finish_on_its_loop(await thread.run(lambda: self._hooked(call), fn.name))

    def _call_if_owner(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Check once more, as the wait for a thread, a loop or a turn may take any time."""
        self.started = not self._cancelled and self.steps.may_start()
        if not self.started:
            return None
        if self.fn.caller is not None:
            return self.fn.caller(Info(self), self.fn.plain, *args, **kwargs)
        return self.fn.plain(*args, **kwargs)

    async def _call_wrapper(self, call: Callable[[], Any], thread: Thread) -> Any:
        """Call a ``def`` that wraps async code. What it sets in its context reaches that code."""
        try:
            result, context = await thread.run(
                lambda: (call(), contextvars.copy_context()), self.fn.name
            )
        except RuntimeError as error:
            error.add_note(
                f"Step {self.call.name!r} has a plain `def` wrapper, which ran in a thread. If the "
                "wrapper needs the event loop, make it `async def`, or give the step a loop="
            )
            raise
        for variable, value in context.items():
            variable.set(value)
        return result

    async def _on_its_loop(self, work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            if self._loop == "asyncio":
                there = isinstance(self._scope, AsyncioCall)
                return await (work() if there else run_on_asyncio(work))
            return await (self._in_turns(work) if self._priority < DEFAULT_PRIORITY else work())
        except Exception as error:
            note_other_loop(error, self.call.name, self._loop)
            raise

    @trio.lowlevel.enable_ki_protection
    async def _in_turns(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Take turns as a job of the scheduler does, but in this task.

        A job has a nursery of its own, and trio can't survive a step that leaves one open in it.
        """

        async def code() -> Any:
            return await work()

        gate, seat = self.steps.host.gate, Seat(self._priority)
        gate.arrive(seat)
        return await gate.drive(seat, code())

    async def _finish_on_its_loop(self, result: Any) -> Any:
        return await self._on_its_loop(lambda: result) if inspect.isawaitable(result) else result

    def _hooked(self, call: Callable[[], Any]) -> Any:
        with self._enter_hooks():
            return call()

    async def _hooked_and_awaited(self, call: Callable[[], Any]) -> Any:
        with self._enter_hooks():
            result = call()
            return await result if hasattr(result, "__await__") else result

    def _enter_hooks(self) -> contextlib.AbstractContextManager[object, None]:
        if not (hooks := self.steps.host.around_step):
            return _NO_HOOKS
        stack: contextlib.ExitStack[None] = contextlib.ExitStack()
        with stack:
            for hook in hooks:
                manager = hook(Info(self))
                if not isinstance(manager, contextlib.AbstractContextManager):
                    raise TypeError(f"around_step's {hook!r} must give a context manager")
                manager.__enter__()
                stack.push(partial(_leave_hook, manager))
            return stack.pop_all()

    # What the step's own code asks for, through its `Info`.

    def dependency(self, kind: object) -> object:
        """The dependency of this type. Without one, the attempt is cut short."""
        found = self.steps.host.find_dependency(kind)
        if found is None:
            self.missing_dependency = getattr(kind, "__qualname__", repr(kind))
            raise MissingDependency(self.missing_dependency)
        return found

    def check_cancelled(self) -> None:
        """On any thread, raise if a step that runs in a thread has been told to stop."""
        if self._thread is not None and self._thread.cancelled is not None:
            raise self._thread.cancelled.with_traceback(None)

    async def report(self, command: Command, *, flush: bool) -> None:
        """Send the store a sign of life."""
        run = self.steps.run
        if self._over:
            raise RuntimeError(_ENDED)
        if run.state in RUN_OVER:
            if flush:
                raise trio.ClosedResourceError(_LET_GO)
            return
        self._reset_deadline()
        if isinstance(command, Checkpoint):
            self.steps.checkpoints[command.call_id] = command.data
        run.report(command)
        if flush or len(run.journal.commands) >= _UNSENT_VALUES:
            await self._wait_flushed()

    async def _wait_flushed(self) -> None:
        flushed = trio.Event()
        self.steps.run.effects.after_flush(flushed.set)
        self._flushing |= {flushed}
        self._reset_deadline()
        try:
            await flushed.wait()
        finally:
            in_vain = flushed not in self._flushing
            self._flushing -= {flushed}
            self._reset_deadline()
        if in_vain:
            await trio.lowlevel.checkpoint()
            raise trio.ClosedResourceError(_LET_GO) if self._cancelled else RuntimeError(_ENDED)

    def _wake_reports(self) -> None:
        """A report from a thread waits in a task that no cancel reaches."""
        unflushed = {each for each in self._flushing if not each.is_set()}
        self._flushing -= unflushed
        for each in unflushed:
            each.set()


def _leave_hook(manager: contextlib.AbstractContextManager[object], *raised: Any) -> None:
    """The step has had its effect, so a hook can neither swallow its outcome nor replace it."""
    try:
        manager.__exit__(*raised)
    except Exception as error:
        if error is not raised[1]:
            logger.exception("an around_step hook failed after its step")


@portable(lambda self: attempt_of(self).steps.token)
class Info:
    """Given to a step whose first parameter is annotated with it, and to ``around_step``."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def id(self) -> str:
        """The idempotency key: the same across retries and crashes, and unique to this call.

        It differs in a fork, and after ``continue_as_new``.
        """
        return keys.call_key(self._attempt.call.id, self._attempt.steps.run.execution.token)

    @property
    def function(self) -> str:
        """The step's name."""
        return self._attempt.call.name

    @property
    def execution_id(self) -> str:
        """The id of the execution that made the call."""
        return self._attempt.steps.run.execution.own_id

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1. One that a crash cut short keeps its number."""
        return self._attempt.number

    @property
    def tags(self) -> Mapping[str, str]:
        """The execution's tags."""
        return MappingProxyType(self._attempt.steps.run.execution.tags)

    def dependency(self, kind: TypeForm[T], /) -> T:
        """The object of this type among the engine's ``dependencies``.

        If there is none the execution is blocked, and goes on when an engine has one.
        """
        return cast(T, self._attempt.dependency(kind))

    async def publish(self, value: object, /) -> None:
        """Add a value to the execution's progress stream, without waiting for the disk.

        An attempt that runs again publishes again.
        """
        attempt = self._attempt
        await trio.lowlevel.checkpoint()
        data = attempt.steps.codec.encode_untyped(value)
        await attempt.report(Publish(data, attempt.call.id, attempt.number), flush=False)

    async def checkpoint(self, value: object, /) -> None:
        """Store this call's progress for `last_checkpoint`, and return once it is on the disk.

        Only the latest is kept, and only until the call ends. The wait for the disk counts against
        the step's ``timeout``, but not against its ``heartbeat``.
        """
        attempt = self._attempt
        await trio.lowlevel.checkpoint()
        data = attempt.steps.codec.encode_untyped(value)
        await attempt.report(Checkpoint(attempt.call.id, data), flush=True)

    def publish_sync(self, value: object, /) -> None:
        """`publish`, for a plain ``def`` step."""
        self._from_thread(self.publish, value)

    def checkpoint_sync(self, value: object, /) -> None:
        """`checkpoint`, for a plain ``def`` step."""
        self._from_thread(self.checkpoint, value)

    def _from_thread(self, method: Callable[[object], Awaitable[None]], value: object) -> None:
        if trio.lowlevel.in_trio_run() or running_asyncio_loop() is not None:
            raise RuntimeError(
                f"{method.__name__}_sync would block the event loop; in async code, use "
                f"`await info.{method.__name__}(...)`"
            )
        block_on_trio(self._attempt.steps.token, lambda: method(value))

    def check_cancelled(self) -> None:
        """Stop a plain ``def`` step here, if it has been cancelled or has timed out.

        What it raises then is no `Exception`: let that pass. Any thread may call it.
        """
        self._attempt.check_cancelled()

    def last_checkpoint(self, type: TypeForm[T], /) -> T | None:
        """What this call last gave `checkpoint`, in an earlier attempt or before a crash, or None.

        :raises SerializationError: If it doesn't fit the type.
        """
        steps = self._attempt.steps
        data = steps.checkpoints.get(self._attempt.call.id)
        return None if data is None else cast(T, steps.codec.shape(type).decode(data))


def attempt_of(info: Info) -> Attempt:
    """The attempt that an `Info` describes."""
    return info._attempt  # noqa: SLF001

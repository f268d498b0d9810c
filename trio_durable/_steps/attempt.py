"""One attempt of a step: where it runs, the call of the user's code, and the `Info` that gets."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar, cast

import attrs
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
from .loops import CANCELS, AsyncioCall, OnEnd, note_other_loop, run_on_asyncio, wait_for_call
from .steps import Intercept, Steps, program_was_stopped
from .threads import ThreadCall

T = TypeVar("T")
Arguments = tuple[Sequence[Any], dict[str, Any]]

logger = logging.getLogger("trio_durable")

# A step that publishes faster than the disk takes it is slowed down here.
_UNSENT_VALUES = 1000
_SIGNAL_SECONDS = 0.25
_SLOW_STOP_SECONDS = 10

_NO_HOOKS = contextlib.nullcontext()
_ENDED = "this step has ended; use its Info while it runs"
_LET_GO = "the engine has let this execution go"
_LEFT_OPEN = (
    "a step left a cancel scope or a nursery open, which has been cancelled; if the step leaves an "
    "async generator early, wrap that in contextlib.aclosing"
)


class MissingDependency(BaseException):
    """Leaves a step that can't run on this engine. It is not the step's failure."""


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Attempt:
    """One try of a step, outside the turn. Only ``on_end`` turns it into a journal entry.

    Its code runs in a trio task, an asyncio task or a thread, and needs no other. Only a ``def``
    that gives something to await has a thread and a trio task both.
    """

    steps: Steps = attrs.field()
    fn: Definition = attrs.field()
    call: Called = attrs.field()
    number: int = attrs.field()
    _priority: int = attrs.field()
    _decode: Callable[[bytes], Arguments] = attrs.field()
    _on_end: Callable[["Attempt"], None] = attrs.field()

    # What came of it. One that hasn't ``started`` called none of the user's code.
    started = False
    value: Any = None
    failure: BaseException | None = None
    # Whether a cancel or a time limit stopped it.
    cut_short = False
    missing_dependency: str | None = None
    # When its own timeout runs out, and when it is stopped, which is sooner only for a heartbeat.
    timeout_at = deadline = math.inf

    _task: trio.CancelScope | AsyncioCall | None = None
    _thread: ThreadCall | None = None
    # Set as it ends, for an `Intercept` that waits.
    _ended: trio.Event | None = None
    _refused = _stopped = _over = False
    # Its reports that wait for the disk. A slow store is no sign of a hung step, so the heartbeat
    # doesn't run while any does.
    _flushing: frozenset[trio.Event] = frozenset()

    def __attrs_post_init__(self) -> None:
        options, self.execution = self.steps.host.options, self.steps.run.execution
        self.fn = fn = options.replacements.get(self.fn, self.fn)
        self._loop = fn.loop or options.loop
        # A `def` wrapper around async code may block, as one that calls `asyncio.run` does. Only
        # one whose step names a loop is known to belong there.
        self._is_async = fn.on_loop or (hasattr(fn.plain, "__wrapped__") and is_async(fn.plain))
        self._on_loop = fn.on_loop or (fn.loop is not None and self._is_async)

    def start(self) -> None:
        """Have it run soon."""
        host = self.steps.host
        context = host.options.contexts.fresh(self.execution.context)
        if host.options.intercept is None:
            self._launch(context)
        else:
            context.run(host.nursery.start_soon, self._intercepted, host.options.intercept)

    def cancel(self) -> None:
        """Ask the code to stop or, if it hasn't started, keep it from starting."""
        if not (self._stopped or self._over):
            self.steps.host.timers.set(self._warn, trio.current_time() + _SLOW_STOP_SECONDS)
        self._stopped = True
        for each in (self._task, self._thread):
            if each is not None:
                each.cancel()

    def _warn(self) -> None:
        logger.warning(
            "step %r was cancelled or timed out, but has not stopped, and execution %r waits%s",
            *(self.call.name, self.execution.id),
            "" if self._on_loop else "; its thread goes on, so have it call info.check_cancelled()",
        )

    def abandon(self) -> None:
        """Cancel it, and don't wait for a thread, since its result can't be recorded."""
        self.cancel()
        self._wake_reports()
        if self._thread is not None:
            self._thread.abandon()

    def _launch(self, context: contextvars.Context) -> None:
        if self._on_loop and self._loop == "asyncio":
            self._task = AsyncioCall(self._perform, self._judge, context)
        elif self._is_async:
            code = self._perform if self._on_loop else self._call_wrapper
            context.run(self.steps.host.nursery.start_soon, self._in_trio_task, code)
        else:
            self._to_thread(self._in_thread, self._thread_returned, context)

    @trio.lowlevel.enable_ki_protection
    async def _intercepted(self, intercept: Intercept) -> None:
        async def code() -> None:
            self._launch(contextvars.copy_context())
            await ended.wait()

        self._ended = ended = trio.Event()
        with trio.CancelScope(shield=True):
            await intercept(self, code) if self._may_start() else self._end()

    @trio.lowlevel.enable_ki_protection
    async def _in_trio_task(self, code: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        try:
            with trio.CancelScope(shield=True) as scope:
                self._task = scope
                if self._stopped:
                    scope.cancel()
                try:
                    if self._priority < DEFAULT_PRIORITY and self._loop == "trio":
                        # As a job of the scheduler does, but with no nursery of its own: trio
                        # can't survive a step that leaves one open in that.
                        gate, seat = self.steps.host.gate, Seat(self._priority)
                        gate.arrive(seat)
                        self.value = await gate.drive(seat, code())
                    else:
                        self.value = await code()
                except BaseException as error:
                    self._stopped |= scope.cancel_called
                    self._failed(error)
                else:
                    self._end()
        except RuntimeError:
            logger.exception(_LEFT_OPEN)

    def _to_thread(
        self, work: Callable[[], Any], on_end: OnEnd, context: contextvars.Context
    ) -> ThreadCall:
        threads = self.steps.host.threads
        self._thread = ThreadCall(work, on_end, context, self.fn.name, self._priority, threads)
        threads.submit(self._thread)
        return self._thread

    def _thread_returned(self, result: outcome.Outcome[Any]) -> None:
        if self._on_loop and isinstance(result, outcome.Value):
            rest = partial(self._await_rest, result.value)
            self.steps.host.nursery.start_soon(self._in_trio_task, rest)
        else:
            self._judge(result)

    def _judge(self, result: outcome.Outcome[Any]) -> None:
        if isinstance(result, outcome.Error):
            self._failed(result.error)
        else:
            self.value = result.unwrap()
            self._end()

    def _failed(self, error: BaseException) -> None:
        self.failure = error
        if self._on_loop and isinstance(error, Exception):
            with contextlib.suppress(Exception):  # A frozen exception takes no note.
                note_other_loop(error, self.call.name, self._loop)
        if self._stopped and isinstance(error, CANCELS):
            self.cut_short, self.failure = True, None
        elif self._stopped and isinstance(error, BaseExceptionGroup):
            cancels, rest = error.split(CANCELS)
            if cancels is not None:
                self.cut_short, self.failure = True, rest
        if program_was_stopped(error):
            # A supervisor signals a worker's processes one by one, and ours may be next.
            end = partial(contextvars.copy_context().run, self._end)
            self.steps.host.timers.set(end, trio.current_time() + _SIGNAL_SECONDS)
        else:
            self._end()

    def _end(self) -> None:
        self._task, self._thread, self._over = None, None, True
        if self.deadline != math.inf:
            self.steps.host.timers.drop(self.cancel)
        if self._stopped:
            self.steps.host.timers.drop(self._warn)
        if self._flushing:
            self._wake_reports()
        if self._ended is not None:
            self._ended.set()
        try:
            self._on_end(self)
        except BaseException as error:
            self.steps.could_not_record(error)

    def _start_clock(self) -> None:
        if self.fn.timeout is not None:
            self.timeout_at = trio.current_time() + self.fn.timeout
        self._reset_deadline()

    def _reset_deadline(self) -> None:
        scope = self._task if isinstance(self._task, trio.CancelScope) else None
        # Once it is stopped its deadline must stay, as that tells which limit ran out.
        if self._over or self._stopped or (scope is not None and scope.cancel_called):
            return
        self.deadline = self.timeout_at
        if self.fn.heartbeat is not None and not self._flushing:
            self.deadline = min(self.deadline, trio.current_time() + self.fn.heartbeat)
        if scope is not None:
            scope.deadline = self.deadline  # Which trio code can then see.
        self.steps.host.timers.set(self.cancel, self.deadline)

    # Calling the user's code.

    def _may_start(self) -> bool:
        """A refusal is final, so that the code never runs without its hooks."""
        self._refused = self._refused or self._stopped or not self.steps.may_start()
        return not self._refused

    # Ctrl-C must be able to stop a step that hogs the event loop.
    @trio.lowlevel.disable_ki_protection
    async def _perform(self) -> Any:
        with self._enter_hooks():
            result = self._call()
            return await result if hasattr(result, "__await__") else result

    def _in_thread(self) -> Any:
        with self._enter_hooks():
            result = self._call()
        self._on_loop = inspect.isawaitable(result)
        return result

    async def _await_rest(self, result: Awaitable[Any]) -> Any:
        """Hooks belong to the thread, so a second span has this part's time and error."""
        with self.steps.span(Info(self)) if self.steps.span else _NO_HOOKS:
            return await self._await_on_its_loop(result)

    def _call(self) -> Any:
        fn = self.fn
        args, kwargs = self._decode(self.call.arguments)
        if fn.role == "step with info":
            args = (Info(self), *args)
        # The wait for a thread, a loop or a turn may have taken any time.
        self.started = self._may_start()
        if not self.started:
            return None
        if fn.timeout is not None or fn.heartbeat is not None:
            self.steps.host.soon(self._start_clock)
        if fn.caller is not None:
            return fn.caller(Info(self), fn.plain, *args, **kwargs)
        return fn.plain(*args, **kwargs)

    @trio.lowlevel.disable_ki_protection
    async def _call_wrapper(self) -> Any:
        """Call a ``def`` that wraps async code. What it sets in its context reaches that code."""
        with self._enter_hooks():
            context = contextvars.copy_context()
            try:
                result = await wait_for_call(partial(self._to_thread, self._call, context=context))
            except RuntimeError as error:
                error.add_note(
                    f"Step {self.call.name!r} has a plain `def` wrapper, which ran in a thread. If "
                    "it needs the event loop, make it `async def`, or give the step a loop="
                )
                raise
            for variable, value in context.items():
                variable.set(value)
            return await self._await_on_its_loop(result) if inspect.isawaitable(result) else result

    @trio.lowlevel.disable_ki_protection
    async def _await_on_its_loop(self, result: Awaitable[Any]) -> Any:
        self._on_loop = True
        return await (run_on_asyncio(lambda: result) if self._loop == "asyncio" else result)

    def _enter_hooks(self) -> contextlib.AbstractContextManager[object, None]:
        if not ((hooks := self.steps.hooks) and self._may_start()):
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
        if self._stopped and not self._on_loop:
            raise asyncio.CancelledError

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
            raise trio.ClosedResourceError(_LET_GO) if self._stopped else RuntimeError(_ENDED)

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

"""The way into an engine's trio run from asyncio tasks and plain threads.

`Engine`, `Handle` and the rest are written once, as trio code. `portable` marks such a class, and
a call of it that is awaited outside trio is then carried over, and its answer carried back.
`hosted` keeps a trio run going for the length of a block of asyncio code.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeVar

import outcome
import trio
from trio.lowlevel import RunVar, TrioToken, current_trio_token, in_trio_run, in_trio_task

T = TypeVar("T")
ClassT = TypeVar("ClassT", bound=type)

# Entered in trio for as long as a call from outside lasts. A test's clock learns so that it waits.
around_outside_call = RunVar[Callable[[], AbstractContextManager[object]]](
    "around_outside_call", contextlib.nullcontext
)


def running_asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """The asyncio loop that runs on this thread, if one does."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _is_this_run(token: TrioToken) -> bool:
    return in_trio_run() and current_trio_token() is token


def _soon_in_trio(token: TrioToken, action: Callable[[], object]) -> bool:
    """Have a trio run call ``action``, unless it has ended. On its own thread, that is at once."""
    with contextlib.suppress(trio.RunFinishedError):
        action() if _is_this_run(token) else token.run_sync_soon(action)
        return True
    return False


def soon_in_asyncio(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """Have an asyncio loop call ``action``, from any thread. On its own thread, that is at once."""
    if running_asyncio_loop() is loop:
        action()
    else:
        loop.call_soon_threadsafe(action)


def new_event() -> trio.Event | asyncio.Event:
    """An event that the calling task can wait for, and that trio's thread may set."""
    return trio.Event() if in_trio_task() else asyncio.Event()


async def checkpoint_if_cancelled() -> None:
    """Trio's, and nothing in an asyncio task, which would have been told by now."""
    if in_trio_task():
        await trio.lowlevel.checkpoint_if_cancelled()


def _start_in_trio(
    token: TrioToken,
    call: Callable[[], Awaitable[T]],
    deliver: Callable[[outcome.Outcome[T]], None],
) -> Callable[[], object]:
    """Make a call in a task of a trio run, with this context, and give what cancels it.

    ``deliver`` is called exactly once, on either thread, even if the run has ended.
    """
    context, scope = contextvars.copy_context(), trio.CancelScope()

    def refuse() -> None:
        closed = trio.ClosedResourceError("this engine is closed; use it inside its block")
        deliver(outcome.Error(closed))

    async def run() -> None:
        with scope, around_outside_call.get()():
            result = await outcome.acapture(call)
        # If so, either the run is ending, or the caller gave up and will ignore the answer.
        cancelled = isinstance(result, outcome.Error) and isinstance(result.error, trio.Cancelled)
        refuse() if cancelled else deliver(result)

    def spawn() -> None:
        try:
            trio.lowlevel.spawn_system_task(run, context=context)
        except RuntimeError:  # The run is ending, and takes no more tasks.
            refuse()

    if not _soon_in_trio(token, spawn):
        refuse()
    return functools.partial(_soon_in_trio, token, scope.cancel)


async def _wait_through_cancellation(done: asyncio.Event, on_cancel: Callable[[], object]) -> None:
    """Wait for ``done``. If cancelled, call ``on_cancel``, and still wait before raising."""
    try:
        await done.wait()
    except asyncio.CancelledError:
        on_cancel()
        # A scope of anyio's cancels again at every turn of the loop, unless it meets a shield.
        anyio = sys.modules.get("anyio")
        with contextlib.nullcontext() if anyio is None else anyio.CancelScope(shield=True):
            while not done.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await done.wait()
        raise


async def call_in_trio(token: TrioToken, call: Callable[[], Awaitable[T]]) -> T:
    """Await trio code from a task of either library.

    A cancelled asyncio caller cancels that code and waits for it to unwind, so none of it is
    still running when the caller makes its next call.
    """
    if in_trio_task():
        return await call()
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    results: list[outcome.Outcome[T]] = []

    def deliver(result: outcome.Outcome[T]) -> None:
        results.append(result)
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            soon_in_asyncio(loop, done.set)

    await _wait_through_cancellation(done, _start_in_trio(token, call, deliver))
    return results.pop().unwrap()


def block_on_trio(token: TrioToken, call: Callable[[], Awaitable[T]]) -> T:
    """Run trio code from another thread, and block until it ends. Ctrl-C cancels it."""
    results: queue.SimpleQueue[outcome.Outcome[T]] = queue.SimpleQueue()
    cancel = _start_in_trio(token, call, results.put)
    try:
        result = results.get()
    except BaseException:
        cancel()
        raise
    return result.unwrap()


class Portable:
    """The base of builders and iterators, whose work comes after the call that made them."""

    # Set when a method of a `portable` class returns this object.
    _token: TrioToken | None = None
    # Whether its work waits only through `new_event` and `call_in_trio`. The asyncio tasks of a
    # guest's host then do it themselves, as each waking of an idle guest takes a second thread.
    _works_on_host = False

    def _in_trio(self, call: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
        """What to await in place of ``call()``."""
        if self._token is None or in_trio_task():
            return call()
        on_host = self._works_on_host and _is_this_run(self._token)
        if on_host and around_outside_call.get() is contextlib.nullcontext:
            return call()
        return call_in_trio(self._token, call)


def portable(token_of: Callable[[Any], TrioToken]) -> Callable[[ClassT], ClassT]:
    """Make the public methods of a class work from asyncio as they do from trio.

    An ``async def`` method runs in the trio run that ``token_of(self)`` names. A plain method
    runs on the caller's thread, so it must only check and encode, and leave the rest to a
    `Portable` that it returns.
    """

    def carry(method: Callable[..., Any]) -> Callable[..., Any]:
        async def carried(self: object, /, *args: Any, **kwargs: Any) -> Any:
            if in_trio_task():
                return await method(self, *args, **kwargs)
            return await call_in_trio(token_of(self), lambda: method(self, *args, **kwargs))

        def bound(self: object, /, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            if isinstance(result, Portable):
                result._token = token_of(self)  # noqa: SLF001, RUF100
            return result

        return functools.wraps(method)(carried if inspect.iscoroutinefunction(method) else bound)

    def decorate(cls: ClassT) -> ClassT:
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, carry(member))
        return cls

    return decorate


# A trio run for a block of asyncio code.


# Set in a trio run that `hosted` started, whose asyncio steps then run on the application's loop.
application_loop = RunVar["HostedRun[Any] | None"]("application_loop", None)


def host_loop() -> asyncio.AbstractEventLoop | None:
    """The loop whose guest this trio run is. Its callbacks may use trio's state directly."""
    application = application_loop.get()
    return application.loop if application and application.thread == threading.get_ident() else None


def caller_from_threads() -> Callable[..., object]:
    """Gives `TrioToken.run_sync_soon` or, as a guest hears of that by one more thread, its host's.

    Both raise `RuntimeError` once their loop has ended.
    """
    loop = host_loop()
    return current_trio_token().run_sync_soon if loop is None else loop.call_soon_threadsafe


def hosted(
    opening: AbstractAsyncContextManager[T], clock: trio.abc.Clock | None = None
) -> AbstractAsyncContextManager[T]:
    """Hold a context manager of trio's open, in a run of its own, around a block of asyncio code.

    As on trio, one that stops by itself cancels the block, and raises its reason.
    """
    return HostedRun(opening, clock).open()


class HostedRun(Generic[T]):
    """Only `_main` runs in trio. The rest is asyncio's."""

    loop: asyncio.AbstractEventLoop
    _bystander: asyncio.Task[Any] | None = None

    def __init__(self, opening: AbstractAsyncContextManager[T], clock: trio.abc.Clock | None):
        self._opening = opening
        self._clock = clock
        self._scope = trio.CancelScope()
        self._token: TrioToken | None = None
        self._stopping = False
        self._opened: list[T] = []
        self._opened_or_ended = asyncio.Event()
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None
        # The task that is inside the block, and whether the run's end has cancelled it.
        self._body: asyncio.Task[Any] | None = None
        self._cancelled_body = False

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[T]:
        """Start the run, and stop it at the end of the block."""
        loop = running_asyncio_loop()
        if loop is None or in_trio_task():
            raise RuntimeError("aio.open_engine needs asyncio; under trio, use durable.open_engine")
        self.loop, self.thread = loop, threading.get_ident()
        # A thread has room for one trio run.
        self._start_on_thread() if in_trio_run() else self._start_as_guest()
        body = asyncio.current_task()
        assert body is not None
        earlier_cancels = body.cancelling()
        try:
            await self._opened_or_ended.wait()
            if not self._opened or self._ended.is_set():
                raise self._failure or trio.ClosedResourceError("the engine stopped as it opened")
            self._body = body
            yield self._opened[0]
        except asyncio.CancelledError:
            if not self._cancelled_body or body.cancelling() > earlier_cancels + 1:
                raise
        finally:
            self._body = None
            if self._cancelled_body:
                body.uncancel()
            self._stop()
            await _wait_through_cancellation(self._ended, self._stop)
            if self._failure is not None:
                raise self._failure

    def bystander(self) -> asyncio.Task[Any]:
        """An idle task, which only one who cancels every task will cancel."""
        if self._bystander is None or self._bystander.cancelling():
            waiting = self._ended.wait()
            self._bystander = asyncio.Task(waiting, loop=self.loop, name="trio-durable engine")
        return self._bystander

    def _start_on_thread(self) -> None:
        def run() -> None:
            result = context.run(outcome.capture, lambda: trio.run(self._main, clock=self._clock))
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self._on_end, result)

        context = contextvars.copy_context()
        threading.Thread(target=run, name="trio-durable engine", daemon=True).start()

    def _start_as_guest(self) -> None:
        """Share the loop's thread, so that calls cross with no switch of threads."""
        on_interrupt, hosts_hooks = signal.getsignal(signal.SIGINT), sys.get_asyncgen_hooks()
        trios_hooks = hosts_hooks

        # asyncio installs its hooks for async generators each time that its loop is run, so
        # trio's are put in place for each of trio's turns.
        def turn(work: Callable[[], object]) -> None:
            nonlocal trios_hooks
            outside = sys.get_asyncgen_hooks()
            sys.set_asyncgen_hooks(*trios_hooks)
            try:
                work()
            finally:
                trios_hooks = sys.get_asyncgen_hooks()
                sys.set_asyncgen_hooks(*outside)

        trio.lowlevel.start_guest_run(
            self._main,
            run_sync_soon_threadsafe=lambda work: self.loop.call_soon_threadsafe(turn, work),
            run_sync_soon_not_threadsafe=lambda work: self.loop.call_soon(turn, work),
            done_callback=self._on_end,
            host_uses_signal_set_wakeup_fd=True,
            clock=self._clock,
        )
        trios_hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(*hosts_hooks)
        # Trio replaces Python's default handler, but signals are the application's business.
        if signal.getsignal(signal.SIGINT) is not on_interrupt:
            signal.signal(signal.SIGINT, on_interrupt)

    async def _main(self) -> None:
        application_loop.set(self)
        self._token = current_trio_token()
        if self._stopping:  # `_stop` found no token.
            return
        with self._scope:
            async with self._opening as opened:
                self._opened.append(opened)
                soon_in_asyncio(self.loop, self._opened_or_ended.set)
                await trio.sleep_forever()

    def _stop(self) -> None:
        self._stopping = True
        if self._token is not None:
            _soon_in_trio(self._token, self._scope.cancel)

    def _on_end(self, result: outcome.Outcome[None]) -> None:
        if isinstance(result, outcome.Error):
            self._failure = result.error
        self._opened_or_ended.set()
        self._ended.set()
        if self._body is not None:
            self._cancelled_body = self._body.cancel()

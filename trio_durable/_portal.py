"""Letting asyncio tasks and plain threads call code that must run in an engine's trio run.

`Engine`, `Handle` and the rest are written once, as trio code. `portable` marks such a class, and
a call of it that is awaited outside trio is then carried over, and its answer carried back.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

import outcome
import trio
from trio.lowlevel import TrioToken, current_trio_token, in_trio_run, in_trio_task

T = TypeVar("T")
ClassT = TypeVar("ClassT", bound=type)


def running_asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """The asyncio loop that runs on this thread, if one does."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def soon_in_trio(token: TrioToken, action: Callable[[], object]) -> None:
    """Have a trio run call ``action``, from any thread. A guest on this thread does so at once."""
    if in_trio_run() and current_trio_token() is token:
        action()
    else:
        token.run_sync_soon(action)


def soon_in_asyncio(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    """Have an asyncio loop call ``action``, from any thread. On its own thread, that is at once."""
    if running_asyncio_loop() is loop:
        action()
    else:
        loop.call_soon_threadsafe(action)


class _TrioCall(Generic[T]):
    """One call, as a task of a trio run, with the caller's context variables.

    ``deliver`` is called exactly once, on either thread, even if the run has ended.
    """

    def __init__(
        self,
        token: TrioToken,
        call: Callable[[], Awaitable[T]],
        deliver: Callable[[outcome.Outcome[T]], None],
    ) -> None:
        self._token = token
        self._call = call
        self._deliver = deliver
        self._context = contextvars.copy_context()
        self._scope = trio.CancelScope()
        try:
            soon_in_trio(token, self._spawn)
        except trio.RunFinishedError:
            self._refuse()

    def cancel(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            soon_in_trio(self._token, self._scope.cancel)

    def _spawn(self) -> None:
        try:
            trio.lowlevel.spawn_system_task(self._run, context=self._context)
        except RuntimeError:  # The run is ending, and takes no more tasks.
            self._refuse()

    async def _run(self) -> None:
        with self._scope:
            result = await outcome.acapture(self._call)
        # Either the run is ending, or the caller gave up and will ignore the answer.
        if isinstance(result, outcome.Error) and isinstance(result.error, trio.Cancelled):
            self._refuse()
        else:
            self._deliver(result)

    def _refuse(self) -> None:
        closed = trio.ClosedResourceError("this engine is closed; use it inside its block")
        self._deliver(outcome.Error(closed))


async def wait_through_cancellation(done: asyncio.Event, on_cancel: Callable[[], object]) -> None:
    """Wait for ``done``. If cancelled, call ``on_cancel``, and still wait before raising."""
    try:
        await done.wait()
    except asyncio.CancelledError:
        on_cancel()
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

    await wait_through_cancellation(done, _TrioCall(token, call, deliver).cancel)
    return results.pop().unwrap()


def block_on_trio(token: TrioToken, call: Callable[[], Awaitable[T]]) -> T:
    """Run trio code from another thread, and block until it ends. Ctrl-C cancels it."""
    results: queue.SimpleQueue[outcome.Outcome[T]] = queue.SimpleQueue()
    running = _TrioCall(token, call, results.put)
    try:
        result = results.get()
    except BaseException:
        running.cancel()
        raise
    return result.unwrap()


class Deferred:
    """The base of builders and iterators, whose work comes after the call that made them."""

    # Set when a method of a `portable` class returns this object.
    _token: TrioToken | None = None

    def _in_trio(self, call: Callable[[], Coroutine[Any, Any, T]]) -> Coroutine[Any, Any, T]:
        """What to await in place of ``call()``."""
        if self._token is None or in_trio_task():
            return call()
        return call_in_trio(self._token, call)


def portable(token_of: Callable[[Any], TrioToken]) -> Callable[[ClassT], ClassT]:
    """Make the public methods of a class work from asyncio as they do from trio.

    An ``async def`` method runs in the trio run that ``token_of(self)`` names. A plain method
    runs on the caller's thread, so it must only check and encode, and leave the rest to a
    `Deferred` that it returns.
    """

    def carry(method: Callable[..., Any]) -> Callable[..., Any]:
        async def carried(self: object, /, *args: Any, **kwargs: Any) -> Any:
            if in_trio_task():
                return await method(self, *args, **kwargs)
            return await call_in_trio(token_of(self), lambda: method(self, *args, **kwargs))

        def bound(self: object, /, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            if isinstance(result, Deferred):
                result._token = token_of(self)  # noqa: SLF001, RUF100
            return result

        return functools.wraps(method)(carried if inspect.iscoroutinefunction(method) else bound)

    def decorate(cls: ClassT) -> ClassT:
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, carry(member))
        return cls

    return decorate

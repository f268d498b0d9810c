"""Keeping an engine open, in a trio run of its own, for the length of a block of asyncio code."""

import asyncio
import contextlib
import functools
import inspect
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec

import outcome
import trio

from .._api import engine as on_trio
from .._api.engine import Engine
from .._portal import running_asyncio_loop, soon_in_asyncio, soon_in_trio, wait_through_cancellation
from .._steps.loops import application_loop

P = ParamSpec("P")

_Opener = Callable[P, AbstractAsyncContextManager[Engine]]


def _start_trio(
    loop: asyncio.AbstractEventLoop,
    main: Callable[[], Awaitable[None]],
    on_end: Callable[[outcome.Outcome[None]], None],
) -> None:
    """Start a trio run as the loop's guest, where calls cross with no switch of threads."""
    if trio.lowlevel.in_trio_run():
        # A thread has room for one trio run, so this one gets a thread of its own.
        def run() -> None:
            result = outcome.capture(trio.run, main)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(on_end, result)

        threading.Thread(target=run, name="trio-durable engine", daemon=True).start()
        return
    on_interrupt = signal.getsignal(signal.SIGINT)
    trio.lowlevel.start_guest_run(
        main,
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        run_sync_soon_not_threadsafe=loop.call_soon,
        done_callback=on_end,
        host_uses_signal_set_wakeup_fd=True,
    )
    # Trio replaces Python's default handler, but signals are the application's business.
    if signal.getsignal(signal.SIGINT) is not on_interrupt:
        signal.signal(signal.SIGINT, on_interrupt)


class _Host:
    """The trio run that holds one engine open. Only `_main` runs there; the rest is asyncio's."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self, opening: AbstractAsyncContextManager[Engine]) -> None:
        self._opening = opening
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._stopping = False
        self._engine: Engine | None = None
        self._opened_or_ended = asyncio.Event()
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None
        # The task that is inside the block, and whether the engine's end has cancelled it.
        self._body: asyncio.Task[Any] | None = None
        self._cancelled_body = False

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Engine]:
        """As on trio, an engine that stops by itself cancels the block, and raises its reason."""
        loop = running_asyncio_loop()
        if loop is None or trio.lowlevel.in_trio_task():
            raise RuntimeError("aio.open_engine needs asyncio; under trio, use durable.open_engine")
        self._loop = loop
        _start_trio(loop, self._main, self._on_end)
        body = asyncio.current_task()
        assert body is not None
        earlier_cancels = body.cancelling()
        try:
            await self._opened_or_ended.wait()
            if self._engine is None or self._ended.is_set():
                raise self._failure or trio.ClosedResourceError("the engine stopped as it opened")
            self._body = body
            yield self._engine
        except asyncio.CancelledError:
            if not self._cancelled_body or body.cancelling() > earlier_cancels + 1:
                raise
        finally:
            self._body = None
            if self._cancelled_body:
                body.uncancel()
            self._stop()
            await wait_through_cancellation(self._ended, self._stop)
            if self._failure is not None:
                raise self._failure

    async def _main(self) -> None:
        application_loop.set(self._loop)
        token = trio.lowlevel.current_trio_token()
        soon_in_asyncio(self._loop, functools.partial(self._on_start, token))
        with self._scope:
            async with self._opening as engine:
                soon_in_asyncio(self._loop, functools.partial(self._on_open, engine))
                await trio.sleep_forever()

    def _stop(self) -> None:
        self._stopping = True
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                soon_in_trio(self._token, self._scope.cancel)

    def _on_start(self, token: trio.lowlevel.TrioToken) -> None:
        self._token = token
        if self._stopping:
            self._stop()

    def _on_open(self, engine: Engine) -> None:
        self._engine = engine
        self._opened_or_ended.set()

    def _on_end(self, result: outcome.Outcome[None]) -> None:
        if isinstance(result, outcome.Error):
            self._failure = result.error
        self._opened_or_ended.set()
        self._ended.set()
        if self._body is not None:
            self._cancelled_body = self._body.cancel()


def _for_asyncio(open_on_trio: _Opener[P]) -> _Opener[P]:
    """Derive the asyncio form, so that its options and their types can't drift from trio's."""

    def open_engine(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[Engine]:
        """`trio_durable.open_engine` for asyncio, with the same options, calls and errors.

        ``loop`` is ``"asyncio"`` by default, and such steps run on the application's own loop.
        Leaving the block gives running steps their ``grace``, even if its task is cancelled.
        """
        kwargs.setdefault("loop", "asyncio")
        return _Host(open_on_trio(*args, **kwargs)).open()

    signature = inspect.signature(open_on_trio)
    parameters = [
        each.replace(default="asyncio") if each.name == "loop" else each
        for each in signature.parameters.values()
    ]
    vars(open_engine)["__signature__"] = signature.replace(parameters=parameters)
    open_engine.__qualname__ = open_engine.__name__
    return open_engine


open_engine = _for_asyncio(on_trio.open_engine)

"""A blocking client, for code that runs no event loop.

Its calls are derived from those of `Engine` and `Handle`, which it awaits on a thread of its own.
"""

import contextlib
import inspect
import math
import os
import threading
import zoneinfo
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

import attrs
import cattrs
import trio

from ._api.engine import Engine, open_engine, runtime_of
from ._api.handle import Handle
from ._api.starts import StartKeywords, StartOptions
from ._checks import Duration, check_duration
from ._functions.function import AnyFunction, Function, check_function
from ._lazy import Lazy
from ._portal import block_on_trio, running_asyncio_loop
from ._records.execution import FINAL, Status
from ._records.items import CatchUp, Overlap
from ._stores.location import Location

P = ParamSpec("P")
T = TypeVar("T")

_CLOSED = "this client is closed; use it inside its block"
_END: Any = object()


@attrs.frozen
class _EngineThread:
    """An engine, on the thread that the client keeps for it."""

    engine: Engine
    token: trio.lowlevel.TrioToken
    pid: int = attrs.field(factory=os.getpid)
    stop: trio.Event = attrs.field(factory=trio.Event)


@overload
def _blocking(
    method: Callable[Concatenate[Engine, P], Awaitable[Handle[Any]]],
) -> "Callable[Concatenate[Client, P], str]": ...
@overload
def _blocking(
    method: Callable[Concatenate[Engine, P], AsyncIterator[T]],
) -> "Callable[Concatenate[Client, P], Iterator[T]]": ...
@overload
def _blocking(
    method: Callable[Concatenate[Engine, P], Awaitable[T]],
) -> "Callable[Concatenate[Client, P], T]": ...
def _blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """The client's form of a method of `Engine`."""

    def blocking(self: "Client", /, *args: Any, **kwargs: Any) -> Any:
        if "key" in signature.parameters:
            kwargs.setdefault("key", self._options.get("key"))
        return self._call(lambda engine: method(engine, *args, **kwargs))

    signature = inspect.signature(method).replace(return_annotation=inspect.Signature.empty)
    vars(blocking)["__signature__"] = signature
    return _named_after("Engine", method, blocking)


def _by_id(method: Callable[[Handle[Any]], Awaitable[T]]) -> "Callable[[Client, str], T]":
    """The client's form of a method of `Handle`, which takes the execution's id."""

    def blocking(self: "Client", id: str, /) -> Any:
        async def call(engine: Engine) -> T:
            return await method(await engine.get(id))

        return self._call(call)

    return _named_after("Handle", method, blocking)


def _named_after(
    owner: str, method: Callable[..., Any], blocking: Callable[P, T]
) -> Callable[P, T]:
    blocking.__name__, blocking.__qualname__ = method.__name__, f"Client.{method.__name__}"
    blocking.__doc__ = f"`{owner}.{method.__name__}`, blocking."
    return blocking


@attrs.frozen(eq=False, repr=False)
class Client:
    """From `connect`: every call of `Engine` and `Handle`, for any thread, with the same errors.

    An execution's id stands for its handle, both as an argument and as a result. What the engine
    chains on a call is given beforehand, to `with_options`.
    """

    _thread: _EngineThread
    # The arguments of `with_options`, but for ``wait``.
    _options: dict[str, Any] = attrs.field(factory=dict)
    _wait: float = math.inf

    def with_options(
        self,
        *,
        timezone: str | zoneinfo.ZoneInfo | None = None,
        overlap: Overlap | None = None,
        catch_up: CatchUp | None = None,
        returns: object = None,
        key: str | None = None,
        wait: Duration | None = None,
        **start: Unpack[StartKeywords],
    ) -> Self:
        """The same connection, whose calls each apply those of these options that they have.

        They are what the engine chains on `start`, `run`, `schedule` and `ask`, and one more.

        :param start: ``priority``, ``timeout``, ``target``, ``delay``, ``tags`` as a dict,
            ``reuse``, and ``with_message`` as a topic, a value and, optionally, a key.
        :param key: For `ask`, and for any call that takes a key and is given none.
        :param wait: How long any call blocks before it raises :exc:`TimeoutError`. That gives up
            only the wait: an execution goes on.
        """
        StartOptions().changed(**start)
        given = dict(
            start, timezone=timezone, overlap=overlap, catch_up=catch_up, returns=returns, key=key
        )
        options = {name: value for name, value in given.items() if value is not None}
        seconds = self._wait if wait is None else check_duration(wait, "wait")
        return type(self)(self._thread, self._options | options, seconds)

    @overload
    def start(self, id: str, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> str: ...
    @overload
    def start(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> str: ...
    def start(self, id: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Start an execution unless it exists, and give its id once it is on the disk."""
        return self._call(lambda engine: _knowing(engine, fn).start(id, fn, *args, **kwargs))

    @overload
    def run(self, id: str, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def run(self, id: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`start` an execution, and wait for its result."""
        return self._call(lambda engine: _knowing(engine, fn).run(id, fn, *args, **kwargs))

    @overload
    def schedule(
        self, name: str, cron: str, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    def schedule(self, name: str, cron: str, fn: str, /, *args: Any, **kwargs: Any) -> None: ...
    def schedule(self, name: str, cron: str, fn: Any, /, *args: Any, **kwargs: Any) -> None:
        """Create or replace a schedule, as `Engine.schedule` does."""
        self._call(lambda engine: engine.schedule(name, cron, fn, *args, **kwargs))

    def ask(self, id: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Wait for `Engine.ask`'s answer: plain data, unless `with_options` gave ``returns``."""
        return self._call(lambda engine: engine.ask(id, name, *args, **kwargs))

    def result(self, id: str, /, *, timeout: Duration | None = None) -> Any:
        """Wait as `Handle.result` does.

        The result is plain data, unless the function was given to `connect` or to `start`.

        :raises TimeoutError: If ``timeout`` passes first. The execution goes on. A ``wait`` from
            `with_options` is added to that while the store doesn't answer.
        """
        seconds = math.inf if timeout is None else check_duration(timeout, "timeout")

        async def result(engine: Engine) -> Any:
            handle = await engine.get(id)
            with trio.move_on_after(seconds):
                return await handle.result()
            # However short the time, an execution that has ended gives its result.
            if await handle.status() in {*FINAL, Status.BLOCKED}:
                return await handle.result()
            raise TimeoutError(f"execution {id!r} has no result after {seconds:g} s; it goes on")

        return self._call(result, longer=0 if timeout is None else seconds)

    status = _by_id(Handle.status)
    state = _by_id(Handle.state)
    describe = _by_id(Handle.describe)
    history = _by_id(Handle.history)

    get = _blocking(Engine.get)
    resolve = _blocking(Engine.resolve)
    reject = _blocking(Engine.reject)
    send = _blocking(Engine.send)
    cancel = _blocking(Engine.cancel)
    terminate = _blocking(Engine.terminate)
    pause = _blocking(Engine.pause)
    resume = _blocking(Engine.resume)
    set_priority = _blocking(Engine.set_priority)
    fork = _blocking(Engine.fork)
    retry = _blocking(Engine.retry)
    executions = _blocking(Engine.executions)
    failures = _blocking(Engine.failures)
    activity = _blocking(Engine.activity)
    subscribe = _blocking(Engine.subscribe)
    health = _blocking(Engine.health)
    purge = _blocking(Engine.purge)

    schedules = _blocking(Engine.schedules)
    unschedule = _blocking(Engine.unschedule)
    pause_schedule = _blocking(Engine.pause_schedule)
    resume_schedule = _blocking(Engine.resume_schedule)
    trigger = _blocking(Engine.trigger)
    backfill = _blocking(Engine.backfill)

    def _call(self, work: Callable[[Engine], Any], *, longer: float = 0) -> Any:
        """Make a call of the engine, and give the blocking form of what that gives."""

        async def call() -> Any:
            pending = work(self._thread.engine)
            if isinstance(pending, AsyncIterator):
                return self._iterate(pending)
            if isinstance(pending, Lazy):
                _chain(pending, self._options)
            with _give_up_after(self._wait + longer):
                result = await pending
            return result.id if isinstance(result, Handle) else result

        return self._block_on(call)

    def _iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        ready: deque[T] = deque()

        async def fetch() -> None:
            with _give_up_after(self._wait), trio.CancelScope() as scope:
                async for item in items:
                    ready.append(item)
                    # Take the rest of this page too, which needs no wait, but not the next.
                    scope.cancel()

        def take() -> Any:
            if not ready:
                self._block_on(fetch)
            return ready.popleft() if ready else _END

        # Unlike a generator, this can go on after a TimeoutError.
        return iter(take, _END)

    def _block_on(self, call: Callable[[], Awaitable[T]]) -> T:
        thread = self._thread
        if os.getpid() != thread.pid:
            raise RuntimeError("a client doesn't survive a fork; connect in each process, after it")
        if trio.lowlevel.in_trio_task():
            raise RuntimeError("a client would block trio; use `async with durable.open_engine`")
        if running_asyncio_loop() is not None:
            raise RuntimeError(
                "a client would block the running asyncio loop; use `async with aio.open_engine`, "
                "or call the client through asyncio.to_thread"
            )
        try:
            return block_on_trio(thread.token, call)
        except trio.ClosedResourceError:
            if thread.stop.is_set():
                raise trio.ClosedResourceError(_CLOSED) from None
            raise


@contextlib.contextmanager
def _give_up_after(seconds: float) -> Iterator[None]:
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise TimeoutError(f"no answer after {seconds:g} s; what the call began may go on")


def _chain(builder: Lazy[Any], options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if (option := getattr(builder, name, None)) is None:
            continue
        match name:
            case "tags":
                option(**value)
            case "with_message":
                option(value[0], value[1], key=value[2] if len(value) > 2 else None)
            case "reuse":
                if value:
                    option()
            case _:
                option(value)


def _knowing(engine: Engine, fn: object) -> Engine:
    """Have results of this function decoded. The engine has no worker, so it still runs none."""
    if isinstance(fn, Function):
        runtime_of(engine).options.registry.know(fn)
    return engine


def connect(
    store: Location,
    functions: Iterable[AnyFunction] = (),
    *,
    converter: cattrs.Converter | None = None,
    keys: Sequence[str] | None = None,
    propagate: Iterable[ContextVar[Any]] = (),
) -> contextlib.AbstractContextManager[Client]:
    """Open a store from code without an event loop. The client runs nothing; workers do.

    Opening costs a few threads, so keep one client for the life of the process.

    :param functions: Those whose results `Client.result` should give in their declared types.
    :param keys: As for `open_engine`.
    :param propagate: As for `open_engine`. The values are those of the thread that calls.
    """
    return client_of(
        lambda: open_engine(store, converter=converter, keys=keys, propagate=propagate), functions
    )


@contextlib.contextmanager
def client_of(
    opening: Callable[[], contextlib.AbstractAsyncContextManager[Engine]],
    functions: Iterable[AnyFunction] = (),
) -> Iterator[Client]:
    """A client of the engine that ``opening`` gives, which it keeps open on a thread."""
    known = list(map(check_function, functions))
    opened: Future[_EngineThread] = Future()

    async def keep_open() -> None:
        async with opening() as engine:
            for fn in known:
                _knowing(engine, fn)
            opened.set_result(held := _EngineThread(engine, trio.lowlevel.current_trio_token()))
            await held.stop.wait()

    def run() -> None:
        try:
            trio.run(keep_open)
        except BaseException as error:
            if opened.done():
                raise
            opened.set_exception(error)

    thread = threading.Thread(target=run, name="trio-durable client", daemon=True)
    thread.start()
    held = opened.result()
    try:
        yield Client(held)
    finally:
        if os.getpid() == held.pid:
            with contextlib.suppress(trio.RunFinishedError):
                held.token.run_sync_soon(held.stop.set)
            thread.join()

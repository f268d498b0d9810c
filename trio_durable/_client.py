"""A blocking client, for code that doesn't run trio."""

import contextlib
import math
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, Self, TypeVar, overload

import attrs
import cattrs
import trio

from ._api.engine import Engine, open_engine
from ._checks import Duration, check_duration
from ._functions.function import AnyFunction, Function, check_function
from ._records.execution import Status
from ._stores.location import Location

P = ParamSpec("P")
T = TypeVar("T")

_CLOSED = "this client is closed; use it inside its block"


@attrs.frozen
class _Loop:
    """An engine, on the thread that the client keeps for it."""

    engine: Engine
    token: trio.lowlevel.TrioToken
    pid: int = attrs.field(factory=os.getpid)
    stop: trio.Event = attrs.field(factory=trio.Event)


@attrs.frozen(eq=False, repr=False)
class Client:
    """From `connect`. Any thread may use it, and each call raises as the `Engine`'s does."""

    _loop: _Loop
    _options: dict[str, Any] = attrs.field(factory=dict)

    def with_options(
        self,
        *,
        priority: int | None = None,
        timeout: Duration | None = None,
        target: str | None = None,
        delay: Duration | None = None,
    ) -> Self:
        """The same connection, whose `start` applies these options of `Start`."""
        given = {"priority": priority, "timeout": timeout, "target": target, "delay": delay}
        options = {name: value for name, value in given.items() if value is not None}
        return type(self)(self._loop, self._options | options)

    @overload
    def start(self, id: str, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> str: ...
    @overload
    def start(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> str: ...
    def start(self, id: str, fn: Any, /, *args: Any, **kwargs: Any) -> str:
        """Start an execution unless it exists, and give its id once it is on the disk."""

        async def start(engine: Engine) -> str:
            starting = engine.start(id, fn, *args, **kwargs)
            for name, value in self._options.items():
                getattr(starting, name)(value)
            if isinstance(fn, Function):
                _know(engine, fn)
            return (await starting).id

        return self._call(start)

    def status(self, id: str, /) -> Status:
        """An execution's status now."""

        async def status(engine: Engine) -> Status:
            return await (await engine.get(id)).status()

        return self._call(status)

    def result(self, id: str, /, *, timeout: Duration | None = None) -> Any:
        """Wait as `Handle.result` does.

        The result is plain data, unless the function was given to `connect` or to `start`.

        :raises TimeoutError: If ``timeout`` passes first. The execution goes on.
        """
        patience = math.inf if timeout is None else check_duration(timeout, "timeout")

        async def result(engine: Engine) -> Any:
            handle = await engine.get(id)
            with trio.move_on_after(patience):
                return await handle.result()
            if await engine._batcher.peek(handle._outcome) is not None:
                return await handle.result()
            raise TimeoutError(f"execution {id!r} has no result after {patience:g} s; it goes on")

        return self._call(result)

    def resolve(self, id: str, name: str, value: object, /) -> None:
        """See `Engine.resolve`."""
        self._call(lambda engine: engine.resolve(id, name, value))

    def reject(self, id: str, name: str, error: Exception, /) -> None:
        """See `Engine.reject`."""
        self._call(lambda engine: engine.reject(id, name, error))

    def send(self, id: str, topic: str, value: object, /, *, key: str | None = None) -> None:
        """See `Engine.send`."""
        self._call(lambda engine: engine.send(id, topic, value, key=key))

    def cancel(self, id: str, /) -> None:
        """See `Engine.cancel`."""
        self._call(lambda engine: engine.cancel(id))

    def _call(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        loop = self._loop
        if os.getpid() != loop.pid:
            raise RuntimeError("a client doesn't survive a fork; connect in each process, after it")
        if trio.lowlevel.in_trio_run():
            raise RuntimeError("a client would block trio; use `async with durable.open_engine`")

        async def call() -> T:
            return await work(loop.engine)

        try:
            return trio.from_thread.run(call, trio_token=loop.token)
        except (trio.RunFinishedError, trio.Cancelled):
            raise trio.ClosedResourceError(_CLOSED) from None


def _know(engine: Engine, fn: AnyFunction) -> None:
    """Have results of this function decoded. The engine has no worker, so it still runs none."""
    engine._registry.functions.setdefault((fn.name, fn.version), fn)


@contextlib.contextmanager
def connect(
    store: Location,
    functions: Iterable[AnyFunction] = (),
    *,
    converter: cattrs.Converter | None = None,
) -> Iterator[Client]:
    """Open a store from code without trio. The client runs nothing; workers do.

    Opening costs a few threads, so keep one client for the life of the process.

    :param functions: Those whose results `Client.result` should give in their declared types.
    """
    known = [check_function(fn) for fn in functions]
    opened: Future[_Loop] = Future()

    async def keep_open() -> None:
        async with open_engine(store, converter=converter) as engine:
            for fn in known:
                _know(engine, fn)
            opened.set_result(loop := _Loop(engine, trio.lowlevel.current_trio_token()))
            await loop.stop.wait()

    def run() -> None:
        try:
            trio.run(keep_open)
        except BaseException as error:
            if opened.done():
                raise
            opened.set_exception(error)

    thread = threading.Thread(target=run, name="trio-durable client", daemon=True)
    thread.start()
    loop = opened.result()
    try:
        yield Client(loop)
    finally:
        if os.getpid() == loop.pid:
            with contextlib.suppress(trio.RunFinishedError):
                loop.token.run_sync_soon(loop.stop.set)
            thread.join()

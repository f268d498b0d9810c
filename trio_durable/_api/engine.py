"""The engine as users see it."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, ParamSpec, TypeVar, overload

import cattrs

from .._checks import Duration, check_duration, check_name
from .._commit.watches import Watch
from .._commit.writer import open_writer
from .._functions.function import AnyFunction, Function
from .._inspect import views
from .._inspect.paging import Pages, execution_pages
from .._records.execution import FINAL, Status, new_token
from .._records.journal import OutcomeKind
from .._stores.interface import Transaction
from .._stores.location import Location
from .._transitions import lifecycle, queries, schedules, signals
from .._transitions.basics import existing
from .._transitions.fork import fork
from .._values import plain
from .._worker.options import Options
from .handle import Handle
from .runtime import Runtime, open_runtime
from .schedules import Scheduling
from .starts import Invocation, Start

P = ParamSpec("P")
T = TypeVar("T")

_STREAM_PAGE = 256


class Engine:
    """Starts, steers and inspects executions. Get one from `open_engine`.

    A call that writes returns once that is on the disk. Each raises :exc:`NotFound` for an
    unknown id, and :exc:`StoreError` if the store fails.
    """

    __slots__ = ("_batcher", "_registry", "_runtime")

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._batcher = runtime.batcher
        self._registry = runtime.options.registry

    @overload
    def run(
        self, id: str, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Start[T]: ...
    @overload
    def run(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> Start[Any]: ...
    def run(self, id: str, fn: object, /, *args: Any, **kwargs: Any) -> Start[Any]:
        """`start` an execution, then wait as `Handle.result` does."""
        return Start(self._runtime, id, Invocation(self._registry, fn, args, kwargs), wait=True)

    @overload
    def start(
        self, id: str, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Start[Handle[T]]: ...
    @overload
    def start(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> Start[Handle[Any]]: ...
    def start(self, id: str, fn: object, /, *args: Any, **kwargs: Any) -> Start[Handle[Any]]:
        """Start an execution, or attach to the one that has this id, and give its handle.

        Any worker that lists the function may run it. By name, the result is plain data.

        :raises SerializationError: If an argument doesn't fit. Nothing is stored.
        :raises Conflict: If the id was used with another function or other arguments.
        """
        return Start(self._runtime, id, Invocation(self._registry, fn, args, kwargs), wait=False)

    async def get(self, id: str, /) -> Handle[Any]:
        """An execution's handle. Its result is plain data unless this engine lists the function."""
        id = _check_id(id)
        execution = await self._batcher.peek(lambda reader: existing(reader, id))
        fn = self._registry.functions.get((execution.function, execution.version))
        decode = plain if fn is None else fn._signature(self._registry.codec).result.decode
        return Handle(self._runtime, id, decode)

    async def resolve(self, id: str, name: str, value: object, /) -> None:
        """Give a value to a `Context.promise`, whether or not the wait has begun.

        :raises Conflict: If it is settled differently, or the execution has finished without it.
        """
        await self._settle(id, name, OutcomeKind.VALUE, self._registry.codec.encode_untyped(value))

    async def reject(self, id: str, name: str, error: Exception, /) -> None:
        """Like `resolve`, but the wait raises this exception."""
        if not isinstance(error, Exception):
            raise TypeError(f"error must be an exception, such as ValueError('why'); got {error!r}")
        await self._settle(id, name, OutcomeKind.ERROR, self._registry.codec.encode_error(error))

    async def _settle(self, id: str, name: str, ending: OutcomeKind, data: bytes) -> None:
        name = check_name(name, "a promise's name")
        await self._steer(id, signals.settle_promise, name, ending, data)

    async def send(self, id: str, topic: str, value: object, /, *, key: str | None = None) -> None:
        """Add a message for `Context.receive`. Only the first under each ``key`` is kept.

        :raises Conflict: If the execution has finished.
        """
        topic = check_name(topic, "a topic")
        key = None if key is None else check_name(key, "a send key")
        await self._steer(id, signals.send, topic, self._registry.codec.encode_untyped(value), key)

    async def cancel(self, id: str, /) -> None:
        """Have the workflow see :exc:`trio.Cancelled`. If it has finished, nothing happens."""
        await self._steer(id, lifecycle.cancel)

    async def terminate(self, id: str, /) -> None:
        """End an execution as cancelled, with no cleanup. The children it awaits are cancelled."""
        await self._steer(id, lifecycle.terminate)

    async def resume(self, id: str, /) -> None:
        """Try a blocked execution again.

        :raises Conflict: If it has finished.
        """
        await self._steer(id, lifecycle.resume)

    async def fork(self, id: str, new_id: str, /, *, before: str) -> Handle[Any]:
        """Start a new execution with this one's history up to a call, which it makes afresh.

        :param before: The `HistoryEntry.id` of the first call that is not kept.
        :raises Conflict: If ``new_id`` is taken, other than by the same fork.
        """
        if not isinstance(before, str):
            raise TypeError(f"before must be the id of an entry in the history, got {before!r}")
        await self._steer(id, fork, _check_id(new_id), before, new_token())
        return await self.get(new_id)

    async def _steer(self, id: str, transition: Callable[..., None], *args: object) -> None:
        def operation(txn: Transaction) -> None:
            transition(txn, id, *args)

        id = _check_id(id)
        await self._batcher.write(operation, id)

    def executions(
        self,
        *,
        status: Status | str | None = None,
        function: AnyFunction | str | None = None,
        prefix: str = "",
    ) -> AsyncIterator[views.ExecutionInfo]:
        """The executions that match, oldest first or, given a ``prefix`` of ids, by id."""
        name = function.name if isinstance(function, Function) else function
        fetch = execution_pages(
            self._batcher,
            status=None if status is None else check_status(status),
            function=None if name is None else check_name(name, "a function's name"),
            prefix=check_name(prefix, "a prefix") if prefix else "",
        )

        async def page() -> Iterable[views.ExecutionInfo]:
            return map(views.execution_info, await fetch())

        return Pages(page)

    def subscribe(self, id: str, /, *, after: int = 0) -> AsyncIterator[views.StreamEntry]:
        """What an execution publishes after entry number ``after``, until it ends."""
        id = _check_id(id)
        if isinstance(after, bool) or not isinstance(after, int) or not 0 <= after < 2**63:
            raise ValueError(f"after must be 0 or the seq of an entry, got {after!r}")

        async def page() -> Iterable[views.StreamEntry]:
            nonlocal after
            query = functools.partial(queries.stream, id=id, after=after, limit=_STREAM_PAGE)
            with Watch(self._batcher.watches, id) as watch:
                execution, items = await self._batcher.peek(query)
                while not items and execution.status not in FINAL:
                    await watch.wait()
                    execution, items = await self._batcher.peek(query)
            after = items[-1][0] if items else after
            return [views.stream_entry(seq, item) for seq, item in items]

        return Pages(page)

    @overload
    def schedule(
        self, name: str, cron: str, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Scheduling: ...
    @overload
    def schedule(
        self, name: str, cron: str, fn: str, /, *args: Any, **kwargs: Any
    ) -> Scheduling: ...
    def schedule(
        self, name: str, cron: str, fn: object, /, *args: Any, **kwargs: Any
    ) -> Scheduling:
        """Create or replace a schedule, which starts one execution for each tick.

        Their ids are the name and the tick in UTC: ``nightly@2030-01-31T02:00:00Z``.

        :raises ValueError: If the expression or time zone is bad.
        """
        return Scheduling(self._batcher, name, cron, Invocation(self._registry, fn, args, kwargs))

    async def unschedule(self, name: str, /) -> None:
        """Delete a schedule. The executions that it has started go on."""
        name = check_name(name, "a schedule's name")
        await self._batcher.write(lambda txn: schedules.remove(txn, name))

    async def purge(self, *, older_than: Duration) -> int:
        """Delete the executions that finished at least so long ago, and say how many.

        Their ids are then free, so a repeated start would run again.
        """
        return (await self._runtime.purge(check_duration(older_than, "older_than"))).deleted


def _check_id(id: str) -> str:
    return check_name(id, "an execution's id")


def check_status(status: str) -> Status:
    """A status, from its name."""
    try:
        return Status(str(status).strip().lower())
    except ValueError:
        raise ValueError(f"status must be one of {', '.join(Status)}; got {status!r}") from None


@asynccontextmanager
async def open_engine(
    store: Location,
    functions: Iterable[AnyFunction] = (),
    *,
    dependencies: Iterable[object] | Mapping[Any, object] = (),
    targets: Iterable[str] = ("default",),
    concurrency: int = 1000,
    linger: Duration = 5,
    grace: Duration = 5,
    retention: Duration | None = None,
    converter: cattrs.Converter | None = None,
) -> AsyncIterator[Engine]:
    """Open a store, resume whatever was interrupted, and run executions until the block ends.

    :param store: A directory for LMDB, made if it is missing, or a ``postgresql://`` URL.
    :param functions: Those to run as executions. Steps and sub-workflows that `Context.run`
        reaches need no listing. With none, the engine is only a client.
    :param dependencies: Objects for `Info.dependency`, or a mapping from types to them.
    :param targets: The targets whose executions it takes.
    :param concurrency: How many executions do work at once. One that waits doesn't count.
    :param linger: How long an idle execution stays in memory before it suspends.
    :param grace: How long running steps get to finish, and be recorded, when the block ends.
    :param retention: Purge executions this long after they finish. By default they are kept.
    :param converter: From `make_converter`, with your own hooks.
    :raises SerializationError: If a function has an annotation that can't be stored.
    :raises StoreError: If the store can't be opened.
    """
    options = Options(
        functions,
        dependencies=dependencies,
        targets=targets,
        concurrency=concurrency,
        linger=linger,
        grace=grace,
        retention=retention,
        converter=converter,
    )
    async with open_writer(store) as writer, open_runtime(writer, options) as runtime:
        yield Engine(runtime)


@asynccontextmanager
async def open_existing(store: Location) -> AsyncIterator[Engine]:
    """Open a client of a store that must be there already, so that a typo makes nothing."""
    async with (
        open_writer(store, create=False) as writer,
        open_runtime(writer, Options()) as runtime,
    ):
        yield Engine(runtime)

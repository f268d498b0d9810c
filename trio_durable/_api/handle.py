"""A reference to one execution."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, cast

import trio

from .._commit.batcher import fresh
from .._commit.watches import Watch
from .._errors import Blocked, ExecutionCancelled, NotFound
from .._inspect import views
from .._inspect.history import History
from .._portal import portable
from .._records.execution import Execution, Status
from .._records.journal import OutcomeKind
from .._records.requests import Finish
from .._stores.interface import Reader
from .._transitions import progress, queries, reuse
from .._transitions.basics import existing
from .._values import plain
from .runtime import Runtime

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Pinned:
    """A reader in which an id stands for a given execution, whichever has the id now."""

    def __init__(self, reader: Reader, execution: Execution) -> None:
        self._reader = reader
        self._execution = execution

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def execution(self, id: str) -> Execution | None:
        return self._execution if id == self._execution.id else self._reader.execution(id)


class Reference:
    """One execution, as distinct from any later one that has the same id."""

    __slots__ = ("_decode", "_listed_as", "_serial", "id", "runtime")

    def __init__(
        self, runtime: Runtime, id: str, serial: bytes, decode: Callable[[bytes], Any] | None = None
    ) -> None:
        """Without ``decode``, the result is read as its function declares, if that is known."""
        self.runtime = runtime
        self.id = self._listed_as = id
        self._serial = serial
        self._decode = decode

    def record(self, reader: Reader) -> Execution:
        """Its record, or `NotFound` if it is gone."""
        execution = reader.execution(self.id)
        if execution is None or execution.serial != self._serial:
            execution = reuse.replaced(reader, self._serial)
        if execution is None:
            existing(reader, self.id)
            raise NotFound(
                f"this execution was purged, and its id {self.id!r} has been used again; get a "
                "handle to the new one with engine.get"
            )
        self._listed_as = execution.id
        return execution

    async def read(self, query: Callable[[Reader, str], T]) -> T:
        """Run a query of its id, on a view in which the id is still its own."""

        def run(reader: Reader) -> T:
            execution = self.record(reader)
            return query(cast(Reader, _Pinned(reader, execution)), execution.id)

        return await self.runtime.batcher.read(run)

    async def result(self, watch: Watch, *, look_first: bool) -> Any:
        """Wait for its end. The watch must be older than any look at the store."""
        batcher, watch.end_of = self.runtime.batcher, self._serial
        if look_first and not batcher.store.local:
            await self._wait_while_it_runs_here(watch)
        outcome = watch.finishes.get(self._serial)
        if outcome is None and look_first:
            outcome = await batcher.peek(self._outcome)
        while outcome is None:
            if self._listed_as != watch.id:  # A reuse has relisted it, and it is being retried.
                with Watch(batcher.watches, self._listed_as) as moved:
                    return await self.result(moved, look_first=True)
            await watch.wait()
            outcome = watch.finishes.get(self._serial)
            if outcome is None and watch.error is not None:
                raise fresh(watch.error)
            outcome = outcome or await batcher.peek(self._outcome)
        if outcome.ending is OutcomeKind.VALUE:
            return (self._decode or await self._decoder())(outcome.data)
        if outcome.ending is OutcomeKind.ERROR:
            raise self.runtime.options.registry.codec.decode_error(outcome.data)
        if outcome.ending is OutcomeKind.TIMED_OUT:
            raise trio.TooSlowError(f"the deadline of execution {self.id!r} passed")
        raise ExecutionCancelled(f"execution {self.id!r} was cancelled, so it has no result")

    async def _wait_while_it_runs_here(self, watch: Watch) -> None:
        """An end that this engine sees at first hand saves a round trip."""
        worker = self.runtime.worker
        if worker is None or not worker.holds(self.id):
            return
        claim = worker.claims[self.id]
        if claim.execution.serial != self._serial:
            return
        async with trio.open_nursery() as nursery:

            async def end_at(event: Callable[[], Awaitable[None]]) -> None:
                await event()
                nursery.cancel_scope.cancel()

            # It may have been terminated before the watch began, and its run not know yet.
            nursery.start_soon(end_at, claim.done.wait)
            await end_at(watch.wait)
        if watch.error is not None and self._serial not in watch.finishes:
            raise fresh(watch.error)

    async def _decoder(self) -> Callable[[bytes], Any]:
        # It is looked up after the end, since a start by name has no version until it is claimed.
        registry = self.runtime.options.registry
        execution = await self.runtime.batcher.peek(self.record)
        fn = registry.functions.get((execution.function, execution.version))
        return plain if fn is None else fn.signature(registry.codec).result.decode

    def _outcome(self, reader: Reader) -> Finish | None:
        execution = self.record(reader)
        if execution.status is Status.BLOCKED:
            raise Blocked(f"execution {self.id!r} is blocked: {execution.blocked_reason}")
        finished = queries.outcome(reader, execution)
        return None if finished is None else Finish(finished.ending, finished.data)


@portable(lambda self: self._reference.runtime.batcher.token)
class Handle(Generic[T_co]):
    """An execution, from `Engine.start` or `Engine.get`.

    It stays with that execution if `Start.reuse` gives the id to another. Every method raises
    :exc:`NotFound` once the execution has been purged.
    """

    __slots__ = ("_reference",)

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def __repr__(self) -> str:
        return f"<durable handle of {self.id!r}>"

    @property
    def id(self) -> str:
        """The execution's id."""
        return self._reference.id

    async def result(self) -> T_co:
        """Wait for the end, and give the result or raise the execution's own exception.

        Giving up the wait doesn't affect the execution.

        :raises Blocked: If it is or becomes blocked.
        :raises ExecutionCancelled: If it was cancelled or terminated.
        :raises trio.TooSlowError: If its deadline passed.
        :raises StoreError: If this engine can't record its progress. It resumes when it can.
        """
        with Watch(self._reference.runtime.batcher.watches, self.id) as watch:
            value: T_co = await self._reference.result(watch, look_first=True)
        return value

    async def status(self) -> Status:
        """Its status now. One that waits in memory, as ``linger`` allows, is still running."""
        return (await self._reference.runtime.batcher.peek(self._reference.record)).status

    async def state(self) -> dict[str, Any]:
        """What `Context.set_state` has set, as plain data. It needs no worker."""
        stored = await self._reference.read(
            lambda view, id: progress.read_state(view, existing(view, id))
        )
        return {name: plain(data) for name, data in stored.items()}

    async def history(self) -> History:
        """Its recorded calls, since it last continued as new."""
        return await self._reference.read(views.history)

    async def describe(self) -> views.Description:
        """What it waits for, why it is blocked, what it last published and how it ended."""
        return await self._reference.read(views.describe)

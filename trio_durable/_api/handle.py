"""Waiting on one execution from outside: for its end, or for its answer to a request."""

import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

import trio
from typing_extensions import TypeForm

from .._checks import check_name
from .._commit.batcher import fresh
from .._commit.watches import Watch, Watches
from .._errors import Blocked, ExecutionCancelled, NotFound
from .._inspect import views
from .._inspect.history import History
from .._lazy import Lazy
from .._portal import call_in_trio, portable
from .._records import keys
from .._records.execution import Execution, Status
from .._records.items import Signal
from .._records.journal import OutcomeKind
from .._records.requests import Finish, Question
from .._stores.interface import Reader
from .._transitions import asks, progress, queries, reuse
from .._transitions.basics import existing
from .._values import Shape, plain
from .runtime import Runtime

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@portable(lambda self: self._batcher.token)
class Handle(Generic[T_co]):
    """An execution, from `Engine.start` or `Engine.get`.

    It stays with that execution if `Start.reuse` gives the id to another. Every method raises
    :exc:`NotFound` once the execution has been purged.
    """

    __slots__ = ("_batcher", "_decode", "_id", "_listed_as", "_runtime", "_serial")

    def __init__(
        self, runtime: Runtime, id: str, serial: bytes, decode: Callable[[bytes], Any] | None = None
    ) -> None:
        self._runtime, self._batcher = runtime, runtime.batcher
        self._id = self._listed_as = id
        self._serial = serial
        # Without it, the result is read as its function declares, if that is known.
        self._decode = decode

    def __repr__(self) -> str:
        return f"<durable handle of {self.id!r}>"

    @property
    def id(self) -> str:
        """The execution's id."""
        return self._id

    async def result(self) -> T_co:
        """Wait for the end, and give the result or raise the execution's own exception.

        Giving up the wait doesn't affect the execution.

        :raises Blocked: If it is or becomes blocked.
        :raises ExecutionCancelled: If it was cancelled or terminated.
        :raises trio.TooSlowError: If its deadline passed.
        :raises StoreError: If this engine can't record its progress. It resumes when it can.
        """
        with Watch(self._batcher.watches, self.id) as watch:
            value: T_co = await self._result(watch, look_first=True)
        return value

    async def status(self) -> Status:
        """Its status now. One that waits in memory, as ``linger`` allows, is still running."""
        return (await self._batcher.peek(self._record)).status

    async def state(self) -> dict[str, Any]:
        """What `Context.set_state` has set, as plain data. It needs no worker."""
        stored = await self._read(progress.read_state)
        return {name: plain(data) for name, data in stored.items()}

    async def history(self) -> History:
        """Its recorded calls, since it last continued as new."""
        return await self._read(views.history)

    async def describe(self) -> views.Description:
        """What it waits for, why it is blocked, what it last published and how it ended."""
        return await self._read(views.describe)

    def _record(self, reader: Reader) -> Execution:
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

    async def _read(self, query: Callable[[Reader, Execution], T]) -> T:
        return await self._batcher.read(lambda reader: query(reader, self._record(reader)))

    async def _result(self, watch: Watch, *, look_first: bool) -> Any:
        """Wait for its end. The watch must be older than any look at the store."""
        batcher, watch.end_of = self._batcher, self._serial
        if look_first and not batcher.store.local:
            await call_in_trio(batcher.token, lambda: self._wait_while_it_runs_here(watch))
        outcome = watch.finishes.get(self._serial)
        if outcome is None and look_first:
            outcome = await batcher.peek(self._outcome)
        while outcome is None:
            if self._listed_as != watch.id:  # A reuse has relisted it, and it is being retried.
                with Watch(batcher.watches, self._listed_as) as moved:
                    return await self._result(moved, look_first=True)
            await watch.wait()
            outcome = watch.finishes.get(self._serial)
            if outcome is None and watch.error is not None:
                raise fresh(watch.error)
            outcome = outcome or await batcher.peek(self._outcome)
        if outcome.ending is OutcomeKind.VALUE:
            return (self._decode or await self._decoder())(outcome.data)
        if outcome.ending is OutcomeKind.ERROR:
            raise self._runtime.options.registry.codec.decode_error(outcome.data)
        if outcome.ending is OutcomeKind.TIMED_OUT:
            raise trio.TooSlowError(f"the deadline of execution {self.id!r} passed")
        raise ExecutionCancelled(f"execution {self.id!r} was cancelled, so it has no result")

    async def _wait_while_it_runs_here(self, watch: Watch) -> None:
        """An end that this engine sees at first hand saves a round trip."""
        worker = self._runtime.worker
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
        registry = self._runtime.options.registry
        execution = await self._batcher.peek(self._record)
        fn = registry.functions.get((execution.function, execution.version))
        return plain if fn is None else fn.signature(registry.codec).result.decode

    def _outcome(self, reader: Reader) -> Finish | None:
        execution = self._record(reader)
        if execution.status is Status.BLOCKED:
            raise Blocked(f"execution {self.id!r} is blocked: {execution.blocked_reason}")
        finished = queries.outcome(reader, execution)
        return None if finished is None else Finish(finished.ending, finished.data)


async def result_of(handle: Handle[Any], watch: Watch, *, look_first: bool) -> Any:
    """`Handle.result`, for a caller whose watch is older than the execution."""
    return await handle._result(watch, look_first=look_first)  # noqa: SLF001


class _PassedOn(Watch):
    """A watch that wakes another, so that one task can wait for news of two kinds."""

    def __init__(self, watches: Watches, id: str, other: Watch) -> None:
        super().__init__(watches, id)
        self._other = other

    def wake(self) -> None:
        self._other.wake()


class Ask(Lazy[T_co]):
    """What `Engine.ask` gives: chain options on it, then await it."""

    _shape: Shape | None = None
    _key: str | None = None

    def __init__(
        self, runtime: Runtime, id: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._runtime = runtime
        self._codec = runtime.options.registry.codec
        self._id = check_name(id, "an execution's id")
        self._name = check_name(name, "a handler's name")
        self._arguments = self._codec.encode_untyped_arguments(args, kwargs)
        self._what = f"the request {self._name!r} to {self._id!r}"
        self._forgettable = False

    def returns(self, type: TypeForm[T], /) -> "Ask[T]":
        """Read the answer as this type, and not as plain data."""
        self._shape = self._option(lambda: self._codec.shape(type))
        retyped: Ask[Any] = self
        return retyped

    def key(self, key: str, /) -> Self:
        """Make it safe to repeat: asking this name under this key again gives the same answer.

        The answer is kept for at least 30 days, or until the execution is purged. Meanwhile the
        same key with other arguments raises :exc:`Conflict`.
        """
        self._key = self._option(lambda: check_name(key, "a request's key"))
        return self

    async def _perform(self) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._runtime.batcher.check_open()
        key = self._key
        request_id = os.urandom(16) if key is None else keys.request_id(self._name, key)
        answer = await self._answer(
            Question(self._id, self._name, self._arguments, request_id, key is not None)
        )
        if answer.ending is not OutcomeKind.VALUE:
            raise self._codec.decode_error(answer.data)
        return plain(answer.data) if self._shape is None else self._shape.decode(answer.data)

    async def _answer(self, question: Question) -> Signal:
        batcher, id = self._runtime.batcher, question.id
        with (
            Watch(batcher.watches, asks.news_of(id, question.request_id)) as watch,
            _PassedOn(batcher.watches, id, watch) as of_execution,
        ):
            asked = await self._store(question)
            if isinstance(asked, Signal):
                return asked
            while True:
                await watch.wait()
                answer = await batcher.peek(lambda view: asks.find_answer(view, question, asked))
                if answer is not None:
                    return answer
                if of_execution.error is not None:
                    raise fresh(of_execution.error)

    async def _store(self, question: Question) -> asks.Asked | Signal:
        """If this engine has the execution in memory, its run is told directly, and twice."""
        worker, queue = self._runtime.worker, keys.request_queue(question.name)

        def tell_run() -> None:
            if worker is not None and (claim := worker.claims.get(question.id)) is not None:
                claim.notice(queue)

        ask = functools.partial(asks.ask, question=question, told=worker.name if worker else None)
        # The run's look at its queue then nearly always rides in the commit that stores the
        # request, which saves a commit.
        tell_run()
        try:
            return await self._runtime.batcher.write(ask, question.id)
        finally:
            # In case it didn't. Even if the asker has given up, this look follows the write.
            tell_run()

"""A reference to one execution."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import trio

from .._commit.batcher import fresh
from .._commit.watches import Watch
from .._errors import Blocked, ExecutionCancelled
from .._inspect import views
from .._inspect.history import History
from .._records.execution import Status
from .._records.journal import OutcomeKind
from .._records.requests import Finish
from .._stores.interface import Reader
from .._transitions import queries
from .._transitions.basics import existing
from .runtime import Runtime

T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """An execution, from `Engine.start` or `Engine.get`.

    Every method raises :exc:`NotFound` once the execution has been purged.
    """

    __slots__ = ("_decode", "_id", "_runtime")

    def __init__(self, runtime: Runtime, id: str, decode: Callable[[bytes], Any]) -> None:
        self._runtime = runtime
        self._id = id
        self._decode = decode

    def __repr__(self) -> str:
        return f"<durable handle of {self._id!r}>"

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
        with Watch(self._runtime.batcher.watches, self._id) as watch:
            return await self._result(watch, look_first=True)

    async def _result(self, watch: Watch, *, look_first: bool) -> T_co:
        batcher = self._runtime.batcher
        outcome = watch.known
        if outcome is None and look_first:
            outcome = await batcher.peek(self._outcome)
        while outcome is None:
            await watch.wait()
            outcome = watch.known or await batcher.peek(self._outcome)
        if isinstance(outcome, Exception):
            raise fresh(outcome)
        if outcome.ending is OutcomeKind.VALUE:
            value: T_co = self._decode(outcome.data)
            return value
        if outcome.ending is OutcomeKind.ERROR:
            raise self._runtime.options.registry.codec.decode_error(outcome.data)
        if outcome.ending is OutcomeKind.TIMED_OUT:
            raise trio.TooSlowError(f"the deadline of execution {self._id!r} passed")
        raise ExecutionCancelled(f"execution {self._id!r} was cancelled, so it has no result")

    def _outcome(self, reader: Reader) -> Finish | None:
        execution = existing(reader, self._id)
        if execution.status is Status.BLOCKED:
            raise Blocked(f"execution {self._id!r} is blocked: {execution.blocked_reason}")
        finished = queries.outcome(reader, execution)
        return None if finished is None else Finish(finished.ending, finished.data)

    async def status(self) -> Status:
        """Its status now. One that waits in memory, as ``linger`` allows, is still running."""
        return (await self._runtime.batcher.peek(lambda reader: existing(reader, self._id))).status

    async def history(self) -> History:
        """Its recorded calls, since it last continued as new."""
        return await self._runtime.batcher.read(lambda reader: views.history(reader, self._id))

    async def describe(self) -> views.Description:
        """What it waits for, why it is blocked, what it last published and how it ended."""
        return await self._runtime.batcher.read(lambda reader: views.describe(reader, self._id))

"""Putting a request to an execution from outside, and waiting for its answer."""

import functools
import os
from typing import Any, Self, TypeVar

import trio
from typing_extensions import TypeForm

from .._checks import check_name
from .._commit.batcher import fresh
from .._commit.watches import Watch, Watches
from .._lazy import Lazy
from .._records import keys
from .._records.items import Signal
from .._records.journal import OutcomeKind
from .._records.requests import Question
from .._transitions import asks
from .._values import Shape, plain
from .runtime import Runtime

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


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

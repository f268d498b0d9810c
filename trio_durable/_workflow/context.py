"""Everything that a workflow can do."""

import functools
import logging
import math
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import UTC, datetime
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload
from uuid import UUID, uuid4

import trio
from typing_extensions import TypeForm

from .._checks import Duration, check_count, check_duration, check_name
from .._core import pending
from .._core.run import Run
from .._functions.function import AnyFunction, Function
from .._records import keys, requests
from .._records.journal import Called, Kind
from . import groups, sync
from .calls import Call, ChildCall, SimpleCall, local_call, open_nursery
from .nursery import ContinueAsNew, Nursery
from .scopes import DeadlineScope, Limit

P = ParamSpec("P")
T = TypeVar("T")

ROOT_BRANCH = "0"

_Item = Awaitable[T] | Callable[[], Awaitable[T]]


class _ReplayAwareLogger(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, run: Run) -> None:
        super().__init__(
            logging.getLogger("trio_durable.workflow"), {"execution_id": run.execution.id}
        )
        self._run = run

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}

    def isEnabledFor(self, level: int) -> bool:
        return not self._run.silent and super().isEnabledFor(level)


class Context:
    """A workflow's first parameter, and the only thing that its code may wait on.

    It works in that workflow's branches alone; from a step, or after the end, a call raises
    :exc:`RuntimeError`.
    """

    __slots__ = ("_fn", "_run")

    def __init__(self, run: Run, fn: AnyFunction) -> None:
        self._run = run
        self._fn = fn

    @property
    def id(self) -> str:
        """The execution's id."""
        return self._run.execution.id

    @property
    def scheduled_at(self) -> datetime | None:
        """The tick that a schedule started this execution for, in UTC; otherwise None."""
        tick = self._run.execution.scheduled_at
        return None if tick is None else datetime.fromtimestamp(tick, UTC)

    @property
    def logger(self) -> "logging.LoggerAdapter[logging.Logger]":
        """The ``trio_durable.workflow`` logger, silent in replay. Records get ``execution_id``."""
        return _ReplayAwareLogger(self._run)

    def run(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Call a step or sub-workflow in this process. On replay a step gives what it gave.

        :raises SerializationError: If an argument doesn't fit its annotation.
        """
        return local_call(self._run, fn, args, kwargs)

    @overload
    def rpc(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]: ...
    @overload
    def rpc(self, fn: str, /, *args: Any, **kwargs: Any) -> Call[Any]: ...
    def rpc(self, fn: object, /, *args: Any, **kwargs: Any) -> Call[Any]:
        """Run a child execution on any worker that lists the function, and give its result.

        A cancelled caller cancels the child and waits for it. By name, the result is plain data.

        :raises ExecutionCancelled: If someone else cancels the child.
        """
        return ChildCall(self._run, Kind.RPC, fn, args, kwargs)

    @overload
    def detach(self, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Call[str]: ...
    @overload
    def detach(self, fn: str, /, *args: Any, **kwargs: Any) -> Call[str]: ...
    def detach(self, fn: object, /, *args: Any, **kwargs: Any) -> Call[str]:
        """Start an independent execution, and give its id."""
        return ChildCall(self._run, Kind.DETACH, fn, args, kwargs)

    def sleep(self, duration: Duration, /) -> Call[None]:
        """Wait, across any number of restarts."""
        seconds = check_duration(duration, "a sleep")
        return self._timer("sleep", {"seconds": seconds}, sleep=seconds)

    def sleep_until(self, when: datetime, /) -> Call[None]:
        """Wait until an aware datetime, or not at all if it has passed."""
        if not isinstance(when, datetime):
            raise TypeError(f"expected an aware datetime, got {when!r}")
        if when.utcoffset() is None:
            raise ValueError(f"{when} has no time zone, so it is ambiguous; give it a tzinfo")
        until = when.astimezone(UTC).isoformat()
        return self._timer("sleep_until", {"until": until}, wake_at=when.timestamp())

    def _timer(self, name: str, arguments: object, **when: float) -> Call[None]:
        run = self._run
        data = run.codec.encode_untyped(arguments)
        open = functools.partial(pending.Sleep, run)
        return SimpleCall(run, Kind.SLEEP, name, open, _nothing, arguments=data, **when)

    def promise(self, name: str, type: TypeForm[T], /) -> Call[T]:
        """Wait for the value that `Engine.resolve` gives this name, before or after now.

        :raises SerializationError: If the value doesn't fit the type.
        """
        name = check_name(name, "a promise's name")
        return self._input(Kind.PROMISE, name, keys.promise(name), type)

    def receive(self, topic: str, type: TypeForm[T], /) -> Call[T]:
        """Take the oldest message on a topic. A receive that is cancelled takes nothing.

        :raises SerializationError: If the message doesn't fit the type. It is used up.
        """
        topic = check_name(topic, "a topic")
        return self._input(Kind.RECEIVE, topic, keys.mailbox(topic), type)

    def _input(self, kind: Kind, name: str, key: bytes, type: object) -> Call[Any]:
        shape = self._run.codec.shape(type)

        def open(call: Called, position: int) -> pending.Pending:
            wait = pending.Input(self._run, call, position)
            wait.key, wait.shape = key, shape
            return wait

        return SimpleCall(self._run, kind, name, open, shape.decode)

    def send(self, id: str, topic: str, value: object, /) -> Call[None]:
        """Put a message in an execution's mailbox, exactly once.

        :raises NotFound: If there is no such execution.
        :raises Conflict: If it has finished.
        """
        run = self._run
        id, topic = check_name(id, "an execution's id"), check_name(topic, "a topic")
        data = run.codec.encode_untyped(value)
        arguments = b'{"id":%b,"value":%b}' % (run.codec.encode_untyped(id), data)

        def open(call: Called, position: int) -> pending.Pending:
            wait = pending.Request(run, call, position)
            wait.command = requests.Send(keys.reply(call.id), id, topic, data)
            return wait

        return SimpleCall(run, Kind.SEND, topic, open, _nothing, arguments=arguments)

    def publish(self, value: object, /) -> Call[None]:
        """Add a value to the execution's progress stream, exactly once."""
        run = self._run
        data = run.codec.encode_untyped(value)

        def open(call: Called, position: int) -> pending.Pending:
            wait = pending.Value(run, call, position)
            wait.command = requests.Publish(data, call.id, 1)
            return wait

        arguments = b'{"value":%b}' % data
        return SimpleCall(run, Kind.PUBLISH, "publish", open, _nothing, arguments=arguments)

    def now(self) -> Call[datetime]:
        """The time in UTC. Replay gives the time of the first run."""
        clock = self._run.host.now
        return self._value("now", datetime, lambda: datetime.fromtimestamp(clock(), UTC))

    def random(self) -> Call[float]:
        """A float from 0 up to 1, the same on replay."""
        return self._value("random", float, random.random)

    def uuid(self) -> Call[UUID]:
        """A random UUID, the same on replay."""
        return self._value("uuid", UUID, uuid4)

    def _value(self, name: str, type: type[T], make: Callable[[], T]) -> Call[T]:
        run = self._run
        shape = run.codec.shape(type)

        def open(call: Called, position: int) -> pending.Pending:
            wait = pending.Value(run, call, position)
            wait.data = shape.encode(make())
            return wait

        return SimpleCall(run, Kind.VALUE, name, open, shape.decode)

    def open_nursery(self) -> AbstractAsyncContextManager[Nursery]:
        """Open a nursery, which ends after its children. Failures come in an `ExceptionGroup`."""
        return open_nursery(self._run)

    @overload
    async def gather(
        self, *calls: _Item[T], limit: int | None = None, return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    async def gather(
        self, *calls: _Item[T], limit: int | None = None, return_exceptions: bool
    ) -> list[T | Exception]: ...
    async def gather(
        self, *calls: _Item[Any], limit: int | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        """Run calls, futures or async functions in a nursery, and give their results in order.

        :param limit: How many run at once.
        :param return_exceptions: Put failures in the list, rather than cancelling the rest and
            raising an `ExceptionGroup`.
        """
        limit = None if limit is None else check_count(limit, "limit")
        return await groups.gather(self._run, calls, limit, return_exceptions)

    async def race(self, *calls: _Item[T]) -> T:
        """Give or raise the first outcome. The others are cancelled, and have settled by then."""
        winner: T = await groups.race(self._run, calls)
        return winner

    def move_on_after(
        self, duration: Duration, /, *, shield: bool = False
    ) -> AbstractContextManager[trio.CancelScope]:
        """Like :func:`trio.move_on_after`, with a deadline that holds across restarts."""
        seconds = check_duration(duration, "a deadline")
        return DeadlineScope(self._run, seconds, fail=False, shield=shield)

    def fail_after(
        self, duration: Duration, /, *, shield: bool = False
    ) -> AbstractContextManager[trio.CancelScope, None]:
        """Like `move_on_after`, but raise :exc:`trio.TooSlowError` if the block is cut short."""
        seconds = check_duration(duration, "a deadline")
        # It never swallows an exception, which tells type checkers that a `return` in it returns.
        return DeadlineScope(self._run, seconds, fail=True, shield=shield)  # type: ignore[return-value]

    def compensation(self) -> AbstractAsyncContextManager[groups.Compensation, None]:
        """Open a block whose pushed actions run if it fails or is cancelled: last first, shielded.

        Calls that the block spawned are cancelled first, and waited for. Suspension and shutdown
        run no action. If some fail the rest still run, and their errors are raised in a group
        with the original one.
        """
        return groups.Compensation(self._run)

    def open_channel(
        self, size: float, /
    ) -> tuple[sync.SendChannel[Any], sync.ReceiveChannel[Any]]:
        """Open a channel between this workflow's branches, buffering ``size`` values."""
        if size != math.inf:
            check_count(size, "a channel's size", minimum=0)
        return sync.open_channel(self._run.turns, size)

    def semaphore(self, value: int, /) -> sync.Semaphore:
        """Make a semaphore for this workflow's branches."""
        return sync.Semaphore(self._run.turns, check_count(value, "a semaphore", minimum=0))

    def limit(self, name: str, n: int, /) -> AbstractAsyncContextManager[None, None]:
        """Hold one of ``n`` permits that all executions share, across sleeps and crashes.

        Waiters go by priority and may suspend. The latest ``n`` given for a name holds.
        """
        return Limit(self._run, check_name(name, "a limit's name"), check_count(n, "a limit"))

    async def patched(self, name: str, /) -> bool:
        """False while replaying history from before this patch, else true; then always the same."""
        self._run.turns.holder()
        return self._run.patched(check_name(name, "a patch's name"))

    async def continue_as_new(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Leave the workflow, and run it again under the same id with a fresh history.

        Unread messages, send keys and the progress stream carry over; promises don't.
        """
        run = self._run
        branch = run.turns.enter() or await run.turns.refuse()
        if branch.id != ROOT_BRANCH:
            raise RuntimeError(
                "continue_as_new works only in the execution's own workflow, not in a branch or "
                "sub-workflow; return to it and continue from there"
            )
        raise ContinueAsNew(self._fn._signature(run.codec).encode(args, kwargs))


def _nothing(_: bytes) -> None:
    return None

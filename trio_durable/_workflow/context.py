"""Everything that a workflow can do."""

import functools
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import UTC, datetime
from types import GenericAlias, MappingProxyType
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, overload
from uuid import UUID

import trio
from typing_extensions import TypeForm

from .._checks import Duration, check_count, check_duration, check_name, check_time
from .._core import waits
from .._core.pending import Pending
from .._core.recorder import whole
from .._functions.function import Definition, Function
from .._records import keys, requests
from .._records.indexes import check_tags
from .._records.items import encode_json
from .._records.journal import Called, Kind
from .._values import expectation_of, plain
from ..scheduling._channel import Overflow
from . import checks, groups, sync
from .calls import AskCall, Call, ChildCall, SimpleCall, ValueCall, field_of, local_call
from .groups import Nursery
from .scopes import ContinueAsNew, DeadlineScope, Limit
from .turns import ROOT_BRANCH
from .workflow import Workflow

P = ParamSpec("P")
T = TypeVar("T")

# The id under which the journal keeps the tags that the code first read.
_TAGS = "tags"

_Item = Awaitable[T] | Callable[[], Awaitable[T]]


class _ReplayAwareLogger(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, workflow: Workflow) -> None:
        super().__init__(
            logging.getLogger("trio_durable.workflow"), {"execution_id": workflow.run.execution.id}
        )
        self._workflow = workflow

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}

    def isEnabledFor(self, level: int) -> bool:
        return not self._workflow.silent and super().isEnabledFor(level)


class Context:
    """A workflow's first parameter, and the only thing that its code may wait on.

    It works in that workflow's branches alone; from a step, or after the end, a call raises
    :exc:`RuntimeError`.
    """

    __slots__ = ("_fn", "_workflow")

    def __init__(self, workflow: Workflow, fn: Definition) -> None:
        self._workflow = workflow
        self._fn = fn

    @property
    def id(self) -> str:
        """The execution's id."""
        return self._workflow.run.execution.own_id

    @property
    def tags(self) -> Mapping[str, str]:
        """The execution's tags. Replay gives those that it had at this point of the first run."""
        workflow = self._workflow
        if workflow.tags is None:
            workflow.tags = workflow.run.execution.tags
            if not workflow.turns.closed:
                workflow.tags = plain(workflow.recorder.first(_TAGS, encode_json(workflow.tags)))
        return MappingProxyType(workflow.tags)

    @property
    def scheduled_at(self) -> datetime | None:
        """The tick that a schedule started this execution for, in UTC; otherwise None."""
        tick = self._workflow.run.execution.origin.scheduled_at
        return None if tick is None else datetime.fromtimestamp(tick, UTC)

    @property
    def logger(self) -> "logging.LoggerAdapter[logging.Logger]":
        """The ``trio_durable.workflow`` logger, silent in replay. Records get ``execution_id``."""
        return _ReplayAwareLogger(self._workflow)

    def run(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Call a step or sub-workflow in this process. On replay a step gives what it gave.

        :raises SerializationError: If an argument doesn't fit its annotation.
        :raises LimitExceeded: If sub-workflows nest past Python's recursion limit, about 900 deep.
        """
        with checks.in_engine:
            return local_call(self._workflow, fn, args, kwargs)

    @overload
    def rpc(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]: ...
    @overload
    def rpc(self, fn: str, /, *args: Any, **kwargs: Any) -> Call[Any]: ...
    def rpc(self, fn: object, /, *args: Any, **kwargs: Any) -> Call[Any]:
        """Run a child execution on any worker that lists the function, and give its result.

        A cancelled caller cancels the child and waits for it. By name, the result is plain data.

        :raises ExecutionCancelled: If someone else cancels the child.
        """
        with checks.in_engine:
            return ChildCall(self._workflow, Kind.RPC, fn, args, kwargs)

    @overload
    def detach(self, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Call[str]: ...
    @overload
    def detach(self, fn: str, /, *args: Any, **kwargs: Any) -> Call[str]: ...
    def detach(self, fn: object, /, *args: Any, **kwargs: Any) -> Call[str]:
        """Start an independent execution, and give its id."""
        with checks.in_engine:
            return ChildCall(self._workflow, Kind.DETACH, fn, args, kwargs)

    def sleep(self, duration: Duration, /) -> Call[None]:
        """Wait, across any number of restarts."""
        seconds = check_duration(duration, "a sleep")
        return self._timer("sleep", {"seconds": seconds}, sleep=seconds)

    def sleep_until(self, when: datetime, /) -> Call[None]:
        """Wait until an aware datetime, or not at all if it has passed."""
        wake_at = check_time(when, "the end of a sleep")
        until = when.astimezone(UTC).isoformat()
        return self._timer("sleep_until", {"until": until}, wake_at=wake_at)

    def _timer(self, name: str, arguments: object, **when: float) -> Call[None]:
        workflow = self._workflow
        data = workflow.codec.encode_untyped(arguments)
        open = functools.partial(waits.Sleep, workflow.calls)
        return SimpleCall(workflow, Kind.SLEEP, name, open, _nothing, arguments=data, **when)

    def promise(self, name: str, type: TypeForm[T], /) -> Call[T]:
        """Wait for the value that `Engine.resolve` gives this name, before or after now.

        A value that doesn't fit the type never comes here. It is refused or set aside, and the
        promise can be resolved again.
        """
        name = check_name(name, "a promise's name")
        return self._input(Kind.PROMISE, name, keys.promise(name), type)

    def receive(self, topic: str, type: TypeForm[T], /) -> Call[T]:
        """Take the oldest message on a topic. A receive that is cancelled takes nothing.

        A message that doesn't fit the type is set aside, and the wait goes on.
        """
        topic = check_name(topic, "a topic")
        return self._input(Kind.RECEIVE, topic, keys.mailbox(topic), type)

    def _input(self, kind: Kind, name: str, key: bytes, type: object) -> Call[Any]:
        workflow = self._workflow
        shape = workflow.codec.shape(type)

        def open(call: Called) -> Pending:
            return waits.InputWait(workflow.calls, call, key, shape, workflow.codec)

        decode, expects = shape.decode_completed, expectation_of(shape)
        return SimpleCall(workflow, kind, name, open, decode, expects=expects, reads=shape)

    def close_mailbox(self, topic: str, type: TypeForm[T], /) -> Call[list[T]]:
        """Take every unread message on a topic, and make each later send a :exc:`Conflict`.

        A message that doesn't fit the type is set aside.
        """
        workflow, topic = self._workflow, check_name(topic, "a topic")
        shape = workflow.codec.shape(GenericAlias(list, (type,)))
        open = functools.partial(waits.Closing, workflow.calls, shape=workflow.codec.shape(type))
        return SimpleCall(workflow, Kind.CLOSE, topic, open, shape.decode_completed, reads=shape)

    def serve(
        self, *handlers: Callable[..., Awaitable[object]]
    ) -> AbstractAsyncContextManager[None, None]:
        """Answer `Engine.ask` while the block is open, with the async function of that name.

        Handlers run as branches, one at a time, in the order of their requests. A result or an
        exception goes to the asker alone. The end of the block waits for the handler in hand; an
        exception or a cancel that leaves the block cancels it first, as in a nursery.
        """
        # The block swallows no exception, which tells type checkers that a `return` in it returns.
        return groups.Serving(self._workflow, handlers)  # type: ignore[return-value]

    def ask(self, id: str, name: str, /, *args: Any, **kwargs: Any) -> AskCall[Any]:
        """Put a request to an execution exactly once, and wait for its answer. See `Engine.ask`.

        A cancel or timeout ends only the wait. If that execution is blocked, the wait goes on.
        """
        with checks.in_engine:
            return AskCall(self._workflow, id, name, args, kwargs)

    def set_state(self, name: str, value: object, /) -> Call[None]:
        """Set a named value for `Handle.state`, which outlasts `continue_as_new` and the end."""
        workflow, name = self._workflow, check_name(name, "a state's name")
        with checks.in_engine:
            data = workflow.codec.encode_untyped(value)

        def open(call: Called) -> Pending:
            command = requests.SetState(name, field_of(call, "value"))
            return waits.Value(workflow.calls, call, command=command)

        arguments = b'{"value":%b}' % data
        return SimpleCall(workflow, Kind.STATE, name, open, _nothing, arguments=arguments)

    def send(self, id: str, topic: str, value: object, /) -> Call[None]:
        """Put a message in an execution's mailbox, exactly once.

        :raises NotFound: If there is no such execution.
        :raises Conflict: If it has finished, or has closed that mailbox.
        """
        workflow = self._workflow
        id, topic = check_name(id, "an execution's id"), check_name(topic, "a topic")
        with checks.in_engine:
            data = workflow.codec.encode_untyped(value)
        arguments = b'{"id":%b,"value":%b}' % (workflow.codec.encode_untyped(id), data)

        def open(call: Called) -> Pending:
            to, value = plain(field_of(call, "id")), field_of(call, "value")
            command = requests.Send(keys.reply(call.id), to, topic, value)
            return waits.Answered(workflow.calls, call, command)

        return SimpleCall(workflow, Kind.SEND, topic, open, _nothing, arguments=arguments)

    def publish(self, value: object, /) -> Call[None]:
        """Add a value to the execution's progress stream, exactly once."""
        workflow = self._workflow
        with checks.in_engine:
            data = workflow.codec.encode_untyped(value)

        def open(call: Called) -> Pending:
            command = requests.Publish(field_of(call, "value"), call.id, 1, once=True)
            return waits.Value(workflow.calls, call, command=command)

        arguments = b'{"value":%b}' % data
        return SimpleCall(workflow, Kind.PUBLISH, "publish", open, _nothing, arguments=arguments)

    def tag(self, /, **tags: str) -> Call[None]:
        """Add tags to the execution, or change them. Children started from now on inherit them.

        :raises LimitExceeded: If it would have more than 20.
        """
        workflow, checked = self._workflow, check_tags(tags)
        execution = workflow.run.execution

        def open(call: Called) -> Pending:
            nonlocal checked
            checked = plain(call.arguments)
            command = requests.Tag(keys.reply(call.id), checked)
            return waits.Answered(workflow.calls, call, command)

        def stored(_: bytes) -> None:
            execution.tags = execution.tags | checked
            if workflow.tags is not None:
                workflow.tags = workflow.tags | checked

        arguments = workflow.codec.encode_untyped(checked)
        return SimpleCall(workflow, Kind.TAG, "tag", open, whole(stored), arguments=arguments)

    def now(self) -> Call[datetime]:
        """The time in UTC. Replay gives the time of the first run."""
        return ValueCall(self._workflow, "now", datetime, _datetime_of)

    def random(self) -> Call[float]:
        """A float from 0 up to 1, the same on replay."""
        return ValueCall(self._workflow, "random", float, _fraction_of)

    def uuid(self) -> Call[UUID]:
        """A random UUID, the same on replay."""
        return ValueCall(self._workflow, "uuid", UUID, _uuid_of)

    def open_nursery(self) -> AbstractAsyncContextManager[Nursery]:
        """Open a nursery, which ends after its children. Failures come in an `ExceptionGroup`."""
        return Nursery(self._workflow)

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
        return await groups.gather(self._workflow, calls, limit, return_exceptions)

    async def race(self, *calls: _Item[T]) -> T:
        """Give or raise the first outcome. The others, futures too, are cancelled and awaited."""
        winner: T = await groups.race(self._workflow, calls)
        return winner

    def move_on_after(
        self, duration: Duration, /, *, shield: bool = False
    ) -> AbstractContextManager[trio.CancelScope]:
        """Like :func:`trio.move_on_after`, with a deadline that holds across restarts."""
        seconds = check_duration(duration, "a deadline")
        return DeadlineScope(self._workflow, seconds, fail=False, shield=shield)

    def fail_after(
        self, duration: Duration, /, *, shield: bool = False
    ) -> AbstractContextManager[trio.CancelScope, None]:
        """Like `move_on_after`, but raise :exc:`trio.TooSlowError` if the block is cut short."""
        seconds = check_duration(duration, "a deadline")
        # It never swallows an exception, which tells type checkers that a `return` in it returns.
        return DeadlineScope(self._workflow, seconds, fail=True, shield=shield)  # type: ignore[return-value]

    def compensation(self) -> AbstractAsyncContextManager[groups.Compensation, None]:
        """Open a block whose pushed actions run if it fails or is cancelled: last first, shielded.

        Calls that the block spawned are cancelled first, and waited for. Children of a nursery from
        outside the block are not, so open nurseries inside it. Suspension and shutdown run no
        action. If some fail the rest still run, and their errors are raised in a group with the
        original one.
        """
        return groups.Compensation(self._workflow)

    def open_channel(
        self, size: float, /, *, overflow: Overflow = "block"
    ) -> tuple[sync.SendChannel[Any], sync.ReceiveChannel[Any]]:
        """Open a channel between this workflow's branches, buffering ``size`` values.

        :param overflow: When the buffer is full, ``"block"`` makes the sender wait, ``"slide"``
            evicts the oldest value and ``"drop"`` discards the new one.
        """
        if size != math.inf:
            check_count(size, "a channel's size", minimum=0)
        return sync.open_channel(self._workflow.turns, size, overflow)

    def semaphore(self, value: int, /) -> sync.Semaphore:
        """Make a semaphore for this workflow's branches."""
        return sync.Semaphore(self._workflow.turns, check_count(value, "a semaphore", minimum=0))

    def limit(
        self, name: str, n: int, /, *, fair_by: str | None = None
    ) -> AbstractAsyncContextManager[None, None]:
        """Hold one of ``n`` permits that all executions share, across sleeps and crashes.

        Waiters go by priority and may suspend. The latest ``n`` given for a name holds.

        :param fair_by: Such as a tenant. Within a priority, waiters with different keys take turns.
        """
        name, n = check_name(name, "a limit's name"), check_count(n, "a limit")
        key = None if fair_by is None else check_name(fair_by, "fair_by")
        return Limit(self._workflow, name, n, key)

    def unchecked(self) -> AbstractContextManager[None, None]:
        """Let the code in this block read the clock, touch files and so on. Each replay repeats it.

        It covers branches and sub-workflows that begin in the block. A wait that isn't durable
        still blocks the execution.
        """
        return checks.unchecked()  # type: ignore[return-value]

    async def patched(self, name: str, /) -> bool:
        """False while replaying history from before this patch, else true; then always the same."""
        self._workflow.turns.holder()
        return self._workflow.recorder.patched(check_name(name, "a patch's name"))

    async def continue_as_new(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """Leave the workflow, and run it again under the same id with a fresh history.

        Like a ``return``, it first waits for spawned calls. Tags, unread messages, waiting
        requests, keys, state and the progress stream carry over; promises don't.

        :raises RuntimeError: In a branch or a sub-workflow.
        """
        workflow = self._workflow
        branch = await workflow.turns.enter()
        if branch.id != ROOT_BRANCH:
            raise RuntimeError(
                "continue_as_new works only in the execution's own workflow, not in a branch or "
                "sub-workflow; return to it and continue from there"
            )
        raise ContinueAsNew(self._fn.signature(workflow.codec).encode_input(args, kwargs))


def _datetime_of(time: float, _: bytes) -> datetime:
    return datetime.fromtimestamp(time, UTC)


def _fraction_of(_: float, entropy: bytes) -> float:
    return (int.from_bytes(entropy[:7]) >> 3) / 2**53


def _uuid_of(_: float, entropy: bytes) -> UUID:
    return UUID(bytes=entropy, version=4)


def _nothing(_: bytes) -> tuple[None, None]:
    return None, None

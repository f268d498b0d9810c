"""Durable calls: their options, and what each kind records and then waits for.

Every call is made by `Call._perform`. It takes the branch's next id, has the `Recorder` add or
match a `Called` entry, opens the `Pending` that gets the outcome, and parks in `Workflow.wait`.
"""

import inspect
import os
from collections.abc import Callable, Coroutine, Generator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import attrs
import msgspec
import trio
from msgspec.structs import replace
from typing_extensions import TypeForm

from .._checks import Duration, check_duration, check_name, check_positive, check_timeout, shown
from .._core import waits
from .._core.pending import Pending
from .._core.recorder import Decode, Unwind, unfit, whole
from .._core.waits import Throttle
from .._errors import LimitExceeded, SerializationError
from .._functions.function import Definition
from .._functions.registry import namesakes
from .._functions.retry import Retry
from .._lazy import Builder
from .._records import keys, requests
from .._records.execution import ANY_VERSION, Parent, Route, draft, new_token
from .._records.journal import Called, Kind, OutcomeKind
from .._records.requests import Question
from .._steps.attempt import Arguments
from .._steps.step import Step
from .._values import Shape, Signature, plain
from ..scheduling._policy import check_priority
from . import checks, hazards
from .scopes import BranchNursery, DeadlineScope, Future
from .turns import Body, Branch, Numbering
from .workflow import Workflow, decode_arguments

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


DEFAULT_TARGET = "default"


class Call(Builder, Coroutine[Any, Any, T_co]):
    """A durable call that has not been made. Await it or `spawn` it, once.

    Options chain, and one that makes no sense for the call raises :exc:`TypeError`. A call that
    is dropped unused gives a :exc:`RuntimeWarning`.
    """

    _options: tuple[str, ...] = ()
    _timeout: float | None = None
    _retry: Retry | None = None
    _priority: int | None = None
    _target = DEFAULT_TARGET
    _throttles: tuple[Throttle, ...] = ()
    _driven: Generator[Any, Any, Any] | None = None

    _workflow: Workflow
    _kind: Kind
    _name: str
    _arguments: bytes

    def timeout(self, duration: Duration, /) -> Self:
        """Raise :exc:`trio.TooSlowError` if the whole call, retries included, takes longer.

        A promise or message that is already there is taken even with 0. On `Context.detach`
        it is the new execution's deadline.
        """
        self._timeout = self._set("timeout", lambda: check_timeout(duration))
        return self

    def retry(self, policy: Retry, /) -> Self:
        """Use this policy, in place of its own, for a step run by `Context.run`."""
        self._retry = self._set("retry", lambda: _check_retry(policy))
        return self

    def priority(self, priority: int, /) -> Self:
        """Set the priority, 0 to 10, for this call and all that it starts."""
        self._priority = self._set("priority", lambda: check_priority(priority))
        return self

    def target(self, name: str, /) -> Self:
        """Have a child execution run on a worker that serves this target."""
        self._target = self._set("target", lambda: check_name(name, "a target"))
        return self

    def throttle(self, name: str, rate: float, per: Duration = 1, cost: float = 1) -> Self:
        """Let a cost of at most ``rate`` start in any ``per``, across all executions.

        It is charged for each attempt of a step, or once for `Context.rpc`. Waiters go by
        priority and may suspend. Chain it again to pass several throttles.
        """

        def check() -> Throttle:
            if any(each.name == name for each in self._throttles):
                raise ValueError(f"throttle {name!r} is given twice; give each rate its own name")
            return Throttle(
                check_name(name, "a throttle's name"),
                check_positive(rate, "rate"),
                check_positive(check_duration(per, "per"), "per"),
                check_positive(cost, "cost"),
            )

        self._throttles = (*self._throttles, self._set("throttle", check))
        return self

    def spawn(self) -> Future[T_co]:
        """Start the call in this branch's innermost open nursery, and give its future.

        A failure cancels nothing. It is raised by awaiting the future or, if nobody does, when
        that nursery closes.
        """
        if (loop := self._workflow.asyncio_loop) is not None:
            future: Future[T_co] = loop.spawn(self)
            return future
        body, turns = body_of(self), self._workflow.turns
        parent = turns.holder()
        nursery = parent.opened[-1] if parent.opened else parent.nursery
        assert nursery is not None
        id, scope = parent.next_id(), trio.CancelScope()
        branch = nursery.start(body, id, parent.priority, fatal=False, scope=scope)
        if parent.spawned is not None:
            parent.spawned.append(branch)
        return Future(turns, branch)

    def __await__(self) -> Generator[Any, None, T_co]:
        if (loop := self._workflow.asyncio_loop) is not None:
            waiting: Generator[Any, None, T_co] = loop.call(self).__await__()
            return waiting
        return self._perform(None).__await__()

    # It is a coroutine, so that asyncio's task groups take it.

    def send(self, value: Any, /) -> Any:
        """:meta private:"""
        self._driven = self._driven or self.__await__()
        return self._driven.send(value)

    def throw(self, *error: Any) -> Any:
        """:meta private:"""
        if self._driven is None:
            # A task that is cancelled before its first step makes no call.
            self._forgettable = True
            self._driven = _at_hand(None).__await__()
        return self._driven.throw(*error)

    def close(self) -> None:
        """:meta private:"""
        self._forgettable = True
        if self._driven is not None:
            self._driven.close()

    @property
    def _what(self) -> str:  # type: ignore[override]
        return f"{self._kind} {self._name!r}"

    def _warn(self, never: str = "awaited or spawned") -> None:
        if not self._workflow.closed_early:
            super()._warn(never)

    def _set(self, option: str, check: Callable[[], T]) -> T:
        if option not in self._options:
            self._forgettable = True
            takes = ", ".join(f".{each}()" for each in self._options) or "no options"
            raise TypeError(f".{option}() makes no sense for {self._what}, which takes {takes}")
        return self._option(check)

    def _use(self) -> None:
        if self._used:
            raise RuntimeError(
                f"this call of {self._name!r} has been made already; make a new one, or spawn it "
                "and await the future as often as you like"
            )
        self._used = self._forgettable = True

    async def _perform(self, id: str | None) -> T_co:
        """Make the call, under its branch's next id or, as `body_of` has it, under this one."""
        with checks.in_engine:
            if id is None:
                self._use()
            branch = await self._workflow.turns.enter()
            if id is None and (value := self._stand_in(branch)) is not None:
                return value
            return await self._make(id or branch.next_id(), branch)

    def _stand_in(self, caller: Branch) -> T_co | None:
        """A value that is the same in every replay, for a call that trusted history lacks."""
        return None

    async def _make(self, id: str, branch: Branch) -> T_co:
        """Record the call, and wait for its outcome."""
        raise NotImplementedError

    def _unrunnable(self, call: Called, signature: Signature | None) -> Pending | None:
        """What stands for the call if the history's arguments are trusted, but don't fit."""
        if signature is None or call.arguments == self._arguments:
            return None
        try:
            signature.decode(call.arguments)
        except (SerializationError, LimitExceeded) as error:
            block = partial(self._workflow.run.close, unfit(call, error))
            return waits.Unrunnable(self._workflow.calls, call, block)
        return None


def _check_retry(policy: object) -> Retry:
    if not isinstance(policy, Retry):
        raise TypeError(f"expected a durable.Retry(on=...), got {shown(policy)}")
    return policy


def body_of(call: Call[Any]) -> Body:
    """Use a call up as the whole of a new branch, whose id it takes."""
    call._use()  # noqa: SLF001
    return lambda branch: call._perform(branch.id)  # noqa: SLF001


def forgive(call: Call[Any]) -> Call[Any]:
    """Let a call be dropped unused without a warning."""
    call._forgettable = True  # noqa: SLF001
    return call


def local_call(
    workflow: Workflow, given: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call[Any]:
    """The call that ``ctx.run`` stands for."""
    fn, signature = workflow.registry.prepare(given)
    first = workflow.called.setdefault((fn.name, fn.version), fn)
    is_new = first is not fn and workflow.run.journal.upcoming is None
    if is_new and (reason := namesakes(first, fn)):
        workflow.run.block(reason)
        raise Unwind
    if fn.role == "workflow":
        return WorkflowCall(workflow, fn, signature, signature.encode_input(args, kwargs))
    twin, workflow.twin = workflow.twin, None
    return StepCall(workflow, fn, signature, *signature.encode_step(args, kwargs, twin))


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class _LocalCall(Call[Any]):
    _workflow: Workflow = attrs.field()
    _fn: Definition = attrs.field()
    _signature: Signature = attrs.field()
    _arguments: bytes = attrs.field()
    _decode: Callable[[bytes], Arguments] | None = attrs.field(default=None)

    def __attrs_post_init__(self) -> None:
        self._name, self._forgettable = self._fn.name, False


class StepCall(_LocalCall):
    """A step in this process."""

    _kind = Kind.STEP
    _options = ("timeout", "retry", "priority", "throttle")

    async def _make(self, id: str, branch: Branch) -> Any:
        workflow, fn, signature = self._workflow, self._fn, self._signature
        call = workflow.recorder.call(
            id,
            Kind.STEP,
            fn.name,
            self._arguments,
            signature=signature,
            timeout=self._timeout,
            reads=signature.result,
            deferred=fn.deferred,
        )
        step = self._unrunnable(call, signature) or Step(
            workflow.calls,
            call,
            workflow.steps,
            fn,
            self._decode or signature.decode,
            signature.result,
            self._retry or fn.retry,
            self._throttles,
            branch.priority if self._priority is None else self._priority,
            fn.deferred,
        )
        data = await workflow.wait(step, branch)
        value = workflow.recorder.decode(call, signature.result.decode_completed, data)
        if data is step.arrived:  # A replayed result may have another release's spelling.
            workflow.twin = signature.result.twin(value, data)
        return value


class WorkflowCall(_LocalCall):
    """A sub-workflow: a branch of this execution, whose code is replayed with the rest."""

    _kind = Kind.WORKFLOW
    _options = ("timeout", "priority")

    async def _make(self, id: str, branch: Branch) -> Any:
        workflow, signature = self._workflow, self._signature
        call = workflow.recorder.call(
            id, Kind.WORKFLOW, self._name, self._arguments, signature=signature
        )
        decode = partial(decode_arguments, signature)
        arguments = workflow.recorder.decode(call, decode, call.arguments)
        record = waits.Enclosing(workflow.calls, call)
        if workflow.entered is not None:
            workflow.entered.add(id)
        try:
            value = await self._within_timeout(id, branch, arguments)
            data = signature.result.encode(value, workflow.twin)
        except Exception as error:
            if workflow.turns.closed:
                raise
            data = workflow.codec.encode_error(error)
            record.end(workflow.recorder.note, OutcomeKind.ERROR, data)
        except BaseException:
            if not workflow.turns.closed:
                record.end(workflow.recorder.note, OutcomeKind.CANCELLED)
            raise
        else:
            record.end(workflow.recorder.note, OutcomeKind.VALUE, data)
            return signature.result.decode(data)
        # The stored copy, which is what a parent in another process would get.
        raise workflow.codec.decode_error(data)

    async def _within_timeout(self, id: str, parent: Branch, arguments: Arguments) -> Any:
        limits = [each for each in (self._timeout, self._fn.timeout) if each is not None]
        if not limits:
            return await self._in_own_nursery(id, parent, arguments)
        with DeadlineScope(self._workflow, min(limits), fail=True, id=f"{id}.0"):
            return await self._in_own_nursery(id, parent, arguments)

    async def _in_own_nursery(self, id: str, parent: Branch, arguments: Arguments) -> Any:
        workflow = self._workflow
        priority = parent.priority if self._priority is None else self._priority
        hazards.adopt(self._fn.plain)
        async with BranchNursery(workflow, "bare") as nursery:
            branch = nursery.start(
                lambda _: call_workflow(workflow, self._fn, *arguments), id, priority
            )
        return branch.value


def call_workflow(
    workflow: Workflow, fn: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """An awaitable of a workflow's result. A plain wrapper may answer without calling the code."""
    if fn.loop == "asyncio":
        return workflow.run_asyncio(fn, args, kwargs)
    result = fn.plain(workflow.context, *args, **kwargs)
    return result if inspect.isawaitable(result) else _at_hand(result)


async def _at_hand(value: object) -> object:
    return value


class ChildCall(Call[Any]):
    """Another execution: awaited if the kind is rpc, else independent."""

    def __init__(
        self,
        workflow: Workflow,
        kind: Kind,
        fn: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._name, self._fn, self._arguments = workflow.registry.bind(fn, args, kwargs)
        self._workflow, self._kind, self._forgettable = workflow, kind, False
        self._options = ("timeout", "priority", "target", *["throttle"] * (kind is Kind.RPC))

    async def _make(self, id: str, branch: Branch) -> Any:
        workflow, awaited = self._workflow, self._kind is Kind.RPC
        signature = self._fn.signature(workflow.codec) if self._fn else None
        child_id = keys.call_key(id, workflow.run.execution.token)
        call = workflow.recorder.call(
            id,
            self._kind,
            self._name,
            self._arguments,
            signature=signature,
            timeout=self._timeout if awaited else None,
            aliases=() if signature else workflow.registry.names_of(self._name),
            child=child_id,
            reads=signature.result if signature and awaited else None,
        )
        priority = branch.priority if self._priority is None else self._priority
        command = self._start_command(call, child_id, priority)
        if unrunnable := self._unrunnable(call, signature):
            pending = unrunnable
        elif awaited:
            pending = waits.Child(workflow.calls, call, command, self._throttles)
        else:
            pending = waits.Answered(workflow.calls, call, command)
        decode = signature.result.decode_completed if signature and awaited else whole(plain)
        return workflow.recorder.decode(call, decode, await workflow.wait(pending, branch))

    def _start_command(self, call: Called, child_id: str, priority: int) -> requests.StartChild:
        key = keys.reply(call.id)
        execution, awaited = self._workflow.run.execution, self._kind is Kind.RPC
        child = draft(
            child_id,
            Route(self._target, self._name, self._fn.version if self._fn else ANY_VERSION),
            token=new_token(),
            priority=priority,
            now=self._workflow.calls.now(),
            by_name=self._fn is None,
            timeout=None if awaited else self._timeout,
            trace=execution.origin.trace if awaited else b"",
        )
        if awaited:
            child.origin = replace(child.origin, parent=Parent(execution.id, execution.token, key))
        return requests.StartChild(key, child, call.arguments)


class SimpleCall(Call[T]):
    """Any other call. ``open`` makes its pending form, and ``decode`` makes its value."""

    def __init__(
        self,
        workflow: Workflow,
        kind: Kind,
        name: str,
        open: Callable[[Called], Pending],
        decode: Decode[T],
        *,
        arguments: bytes = b"{}",
        **recorded: Any,
    ) -> None:
        self._workflow, self._kind, self._name = workflow, kind, name
        self._open, self._decode, self._arguments = open, decode, arguments
        self._recorded = recorded
        self._forgettable = False
        if kind in (Kind.SLEEP, Kind.PROMISE, Kind.RECEIVE):
            self._options = ("timeout",)

    async def _make(self, id: str, branch: Branch) -> T:
        workflow = self._workflow
        call = workflow.recorder.call(
            id, self._kind, self._name, self._arguments, timeout=self._timeout, **self._recorded
        )
        data = await workflow.wait(self._open(call), branch)
        return workflow.recorder.decode(call, self._decode, data)


class ValueCall(SimpleCall[T]):
    """The time, a random number or a UUID, which ``make`` derives from a time and 16 bytes."""

    def __init__(
        self, workflow: Workflow, name: str, type: type[T], make: Callable[[float, bytes], T]
    ) -> None:
        self._derive, shape, calls = make, workflow.codec.shape(type), workflow.calls

        def open(call: Called) -> Pending:
            return waits.Value(calls, call, shape.encode(make(calls.now(), os.urandom(16))))

        super().__init__(workflow, Kind.VALUE, name, open, shape.decode_completed)

    def _stand_in(self, caller: Branch) -> T | None:
        return self.stand_in(caller, is_next=True)

    def stand_in(self, caller: Numbering, *, is_next: bool) -> T | None:
        """What a branch or a task gets in place of the call, if trusted history lacks that."""
        workflow = self._workflow
        if not workflow.recorder.lacks_value(caller.peek_id(), self._name, is_next):
            return None
        caller.stand_ins += 1
        execution = workflow.run.execution
        seed = f"{execution.own_id} {execution.created_at} {caller.id} {caller.stand_ins}"
        return self._derive(workflow.run.journal.time, keys.digest(seed))


_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def field_of(call: Called, name: str) -> bytes:
    """One of a call's arguments, as JSON."""
    return bytes(_decode_fields(call.arguments)[name])


class AskCall(Call[T_co]):
    """The `Call` that `Context.ask` gives. It takes `returns`, `key` and ``timeout``."""

    _kind = Kind.ASK
    _options = ("returns", "key", "timeout")
    _shape: Shape | None = None
    _key: str | None = None

    def __init__(
        self, workflow: Workflow, id: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._workflow = workflow
        self._id = check_name(id, "an execution's id")
        self._name = check_name(name, "a handler's name")
        self._arguments = workflow.codec.encode_untyped_arguments(args, kwargs)
        self._forgettable = False

    def returns(self, type: TypeForm[T], /) -> "AskCall[T]":
        """Read the answer as this type, and not as plain data."""
        self._shape = self._set("returns", lambda: self._workflow.codec.shape(type))
        retyped: AskCall[Any] = self
        return retyped

    def key(self, key: str, /) -> Self:
        """Share one request, and its answer, with everyone who asks this name under this key."""
        self._key = self._set("key", lambda: check_name(key, "a request's key"))
        return self

    async def _make(self, id: str, branch: Branch) -> Any:
        workflow, codec = self._workflow, self._workflow.codec
        recorded = b'{"id":%b,"arguments":%b}' % (codec.encode_untyped(self._id), self._arguments)
        call = workflow.recorder.call(
            id, Kind.ASK, self._name, recorded, timeout=self._timeout, reads=self._shape
        )
        if self._key is None:
            request_id = keys.digest(f"ask {id}", workflow.run.execution.token)
        else:
            request_id = keys.request_id(self._name, self._key)
        to, arguments = plain(field_of(call, "id")), field_of(call, "arguments")
        question = Question(to, self._name, arguments, request_id, bool(self._key))
        command = requests.PutQuestion(keys.reply(call.id), question)
        asking = waits.Asking(workflow.calls, call, command, self._misfit)
        data = await workflow.wait(asking, branch)
        decode = whole(plain) if self._shape is None else self._shape.decode_completed
        return workflow.recorder.decode(call, decode, data)

    def _misfit(self, answer: bytes) -> bytes | None:
        if self._shape is None or (reason := waits.misfit(self._shape, answer)) is None:
            return None
        error = SerializationError(f"the answer to {self._name!r}: {reason}")
        return self._workflow.codec.encode_error(error)

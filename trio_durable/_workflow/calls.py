"""The lazy `Call`, and what each kind of call does when it is awaited."""

import functools
import warnings
from collections.abc import Callable, Generator
from typing import Any, Generic, Literal, Self, TypeVar

import trio

from .._checks import Duration, check_duration, check_name, check_positive, check_timeout
from .._core import pending
from .._core.run import Run
from .._functions.function import AnyFunction, Function, check_function
from .._functions.retry import Retry
from .._records import keys, requests
from .._records.execution import ANY_VERSION, Parent, Route, draft, new_token
from .._records.journal import Called, Kind, OutcomeKind
from .._steps.step import Step
from .._values import Signature, plain
from ..scheduling._policy import check_priority
from .nursery import Body, Future, Nursery
from .scopes import DeadlineScope
from .turns import Branch

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_TARGET = "default"


class Call(Generic[T_co]):
    """A durable call that has not been made. Await it or `spawn` it, once.

    Options chain, and one that makes no sense for the call raises :exc:`TypeError`. A call that
    is dropped unused gives a :exc:`RuntimeWarning`.
    """

    _options: tuple[str, ...] = ()
    _used = False
    _timeout: float | None = None
    _retry: Retry | None = None
    _priority: int | None = None
    _target = DEFAULT_TARGET
    _throttles: tuple[pending.Throttle, ...] = ()

    _run: Run
    _kind: Kind
    _name: str

    def timeout(self, duration: Duration, /) -> Self:
        """Raise :exc:`trio.TooSlowError` if the whole call, retries included, takes longer.

        A promise or message that is already there is taken even with 0. On `Context.detach`
        it is the new execution's deadline.
        """
        self._timeout = self._option("timeout", check_timeout, duration)
        return self

    def retry(self, policy: Retry, /) -> Self:
        """Use this policy, in place of its own, for a step run by `Context.run`."""
        self._retry = self._option("retry", _check_retry, policy)
        return self

    def priority(self, priority: int, /) -> Self:
        """Set the priority, 0 to 10, for this call and all that it starts."""
        self._priority = self._option("priority", check_priority, priority)
        return self

    def target(self, name: str, /) -> Self:
        """Have a child execution run on a worker that serves this target."""
        self._target = self._option("target", lambda name: check_name(name, "a target"), name)
        return self

    def throttle(self, name: str, rate: float, per: Duration = 1, cost: float = 1) -> Self:
        """Let a cost of at most ``rate`` start in any ``per``, across all executions.

        It is charged for each attempt of a step, or once for `Context.rpc`. Waiters go by
        priority and may suspend. Chain it again to pass several throttles.
        """

        def check(name: str) -> pending.Throttle:
            if any(each.name == name for each in self._throttles):
                raise ValueError(f"throttle {name!r} is given twice; give each rate its own name")
            return pending.Throttle(
                check_name(name, "a throttle's name"),
                check_positive(rate, "rate"),
                check_positive(check_duration(per, "per"), "per"),
                check_positive(cost, "cost"),
            )

        self._throttles = (*self._throttles, self._option("throttle", check, name))
        return self

    def spawn(self) -> Future[T_co]:
        """Start the call in this branch's innermost open nursery, and give its future.

        A failure cancels nothing. It is raised by awaiting the future or, if nobody does, when
        that nursery closes.
        """
        body = self._body()
        branch = self._run.turns.holder()
        nursery = branch.opened[-1] if branch.opened else branch.nursery
        assert nursery is not None
        id, scope = branch.next_id(), trio.CancelScope()
        future = nursery._start(body, id, branch.priority, fatal=False, scope=scope)
        if branch.spawned is not None:
            branch.spawned.append(future)
        return future

    def __await__(self) -> Generator[Any, None, T_co]:
        self._use()
        return self._make(None).__await__()

    def __del__(self) -> None:
        if not self._used and not self._run.cut_short:
            warnings.warn(
                f"{self._kind} {self._name!r} was never awaited or spawned, so it did nothing",
                RuntimeWarning,
                stacklevel=2,
            )

    def _option(self, option: str, check: Callable[[Any], T], value: object) -> T:
        # A refused option has its own error, and needs no warning on top.
        self._use()
        if option not in self._options:
            takes = ", ".join(f".{each}()" for each in self._options) or "no options"
            raise TypeError(
                f".{option}() makes no sense for {self._kind} {self._name!r}, which takes {takes}"
            )
        checked = check(value)
        self._used = False
        return checked

    def _use(self) -> None:
        if self._used:
            raise RuntimeError(
                f"this call of {self._name!r} has been made already; make a new one, or spawn it "
                "and await the future as often as you like"
            )
        self._used = True

    def _body(self) -> Body[T_co]:
        """Use the call up as the whole of a new branch, whose id it takes."""
        self._use()
        return lambda branch: self._make(branch.id)

    async def _make(self, id: str | None) -> T_co:
        raise NotImplementedError

    def _priority_in(self, branch: Branch) -> int:
        return branch.priority if self._priority is None else self._priority


def _check_retry(policy: object) -> Retry:
    if not isinstance(policy, Retry):
        raise TypeError(f"expected a durable.Retry(on=...), got {policy!r}")
    return policy


def local_call(run: Run, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call[Any]:
    """The call that ``ctx.run`` stands for."""
    fn = check_function(fn)
    signature = fn._signature(run.codec)
    arguments = signature.encode(args, kwargs)
    call = WorkflowCall() if fn._role == "workflow" else StepCall()
    call._run, call._name = run, fn.name
    call._fn, call._signature, call._arguments = fn, signature, arguments
    return call


def bind(run: Run, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Body[Any]:
    """The body of a branch that runs a durable function, or any async function."""
    if isinstance(fn, Function):
        return local_call(run, fn, args, kwargs)._body()
    if isinstance(fn, Call):
        fn._used = True
        raise TypeError("pass the function and its arguments here, or call .spawn() on the call")
    if not callable(fn):
        check_function(fn)
    return lambda _: fn(*args, **kwargs)


def open_nursery(run: Run, lone_error: Literal["grouped", "bare"] = "grouped") -> Nursery:
    """A nursery that can start durable functions."""
    return Nursery(run, functools.partial(bind, run), lone_error)


class _LocalCall(Call[Any]):
    _fn: AnyFunction
    _signature: Signature
    _arguments: bytes


class StepCall(_LocalCall):
    """A step in this process."""

    _kind = Kind.STEP
    _options = ("timeout", "retry", "priority", "throttle")

    async def _make(self, id: str | None) -> Any:
        run, fn, signature = self._run, self._fn, self._signature
        branch = run.turns.enter() or await run.turns.refuse()
        position = run.journal.position
        call = run.call(
            id or branch.next_id(),
            Kind.STEP,
            fn.name,
            self._arguments,
            signature=signature,
            timeout=self._timeout,
            deferred=fn._deferred,
        )
        retry, priority = self._retry or fn._retry, self._priority_in(branch)
        step = Step(
            run, call, position, fn, signature, self._arguments, retry, self._throttles, priority
        )
        return run.decode(call, signature.result.decode, await step.wait(branch))


class WorkflowCall(_LocalCall):
    """A sub-workflow: a branch of this execution, whose code is replayed with the rest."""

    _kind = Kind.WORKFLOW
    _options = ("timeout", "priority")

    async def _make(self, id: str | None) -> Any:
        run, signature = self._run, self._signature
        branch = run.turns.enter() or await run.turns.refuse()
        id, position = id or branch.next_id(), run.journal.position
        call = run.call(id, Kind.WORKFLOW, self._name, self._arguments, signature=signature)
        record = pending.Enclosing(run, call, position)
        try:
            data = signature.result.encode(await self._within_timeout(id, branch))
        except Exception as error:
            if run.turns.closed:
                raise
            data = run.codec.encode_error(error)
            record.end(OutcomeKind.ERROR, data)
        except BaseException:
            record.end(OutcomeKind.CANCELLED)
            raise
        else:
            record.end(OutcomeKind.VALUE, data)
            return signature.result.decode(data)
        raise run.codec.decode_error(data)

    async def _within_timeout(self, id: str, parent: Branch) -> Any:
        limits = [each for each in (self._timeout, self._fn._timeout) if each is not None]
        if not limits:
            return await self._in_own_nursery(id, parent)
        with DeadlineScope(self._run, min(limits), fail=True, id=f"{id}.0"):
            return await self._in_own_nursery(id, parent)

    async def _in_own_nursery(self, id: str, parent: Branch) -> Any:
        args, kwargs = self._signature.decode(self._arguments)
        context = self._run.context
        async with open_nursery(self._run, "bare") as nursery:
            future = nursery._start(
                lambda _: self._fn._plain(context, *args, **kwargs), id, self._priority_in(parent)
            )
        return future._value


class ChildCall(Call[Any]):
    """Another execution: awaited if the kind is rpc, else independent."""

    def __init__(
        self, run: Run, kind: Kind, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._used = True
        self._name, self._fn, self._arguments = run.host.registry.bind(fn, args, kwargs)
        self._run, self._kind, self._used = run, kind, False
        self._options = ("timeout", "priority", "target", *["throttle"] * (kind is Kind.RPC))

    async def _make(self, id: str | None) -> Any:
        run, awaited = self._run, self._kind is Kind.RPC
        branch = run.turns.enter() or await run.turns.refuse()
        id, position = id or branch.next_id(), run.journal.position
        signature = self._fn._signature(run.codec) if self._fn else None
        child_id = keys.call_key(id, run.execution.token)
        call = run.call(
            id,
            self._kind,
            self._name,
            self._arguments,
            signature=signature,
            timeout=self._timeout if awaited else None,
            child=child_id,
        )
        priority = self._priority_in(branch)
        wait = (pending.Child if awaited else pending.Request)(run, call, position)
        wait.command = self._start_command(keys.reply(id), child_id, priority)
        if isinstance(wait, pending.Child) and self._throttles:
            start = functools.partial(pending.Request.begin, wait)
            wait.throttles = pending.Throttles(wait, self._throttles, priority, start)
        data = await wait.wait(branch)
        return run.decode(call, signature.result.decode if signature and awaited else plain, data)

    def _start_command(self, key: bytes, child_id: str, priority: int) -> requests.StartChild:
        run, awaited = self._run, self._kind is Kind.RPC
        child = draft(
            child_id,
            Route(self._target, self._name, self._fn.version if self._fn else ANY_VERSION),
            token=new_token(),
            priority=priority,
            now=run.host.now(),
            by_name=self._fn is None,
            timeout=None if awaited else self._timeout,
            trace=run.execution.trace if awaited else b"",
        )
        if awaited:
            child.parent = Parent(run.execution.id, run.execution.token, key)
        return requests.StartChild(key, child, self._arguments)


class SimpleCall(Call[T]):
    """Any other call. ``open`` makes its pending form; ``decode`` makes its value."""

    def __init__(
        self,
        run: Run,
        kind: Kind,
        name: str,
        open: Callable[[Called, int], pending.Pending],
        decode: Callable[[bytes], T],
        *,
        arguments: bytes = b"{}",
        sleep: float | None = None,
        wake_at: float | None = None,
    ) -> None:
        self._run, self._kind, self._name = run, kind, name
        self._open, self._decode, self._arguments = open, decode, arguments
        self._sleep, self._wake_at = sleep, wake_at
        if kind in (Kind.SLEEP, Kind.PROMISE, Kind.RECEIVE):
            self._options = ("timeout",)

    async def _make(self, id: str | None) -> T:
        run = self._run
        branch = run.turns.enter() or await run.turns.refuse()
        position = run.journal.position
        call = run.call(
            id or branch.next_id(),
            self._kind,
            self._name,
            self._arguments,
            timeout=self._timeout,
            sleep=self._sleep,
            wake_at=self._wake_at,
        )
        return run.decode(call, self._decode, await self._open(call, position).wait(branch))

"""What workflow code does with several branches: nurseries, gather, race, compensation, serve."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar, TypeVarTuple, overload

import msgspec
import trio

from .._checks import check_name, shown
from .._core import waits
from .._core.recorder import Unwind
from .._core.waits import NextRequest, answer_to
from .._functions.function import Function, definition_of, is_async
from .._records import keys
from .._records.items import HandlerParameter, Request, decode_request, encode_json
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._steps.attempt import Arguments
from .._values import Signature
from . import checks
from .calls import Call, body_of, forgive, local_call
from .scopes import BranchNursery, Future, branch_of, is_outcome, stop_branches
from .turns import Body, Branch, ParkingLot
from .workflow import Workflow, decode_arguments

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_LONGEST_LABEL = 100


class Nursery:
    """A trio nursery whose children are branches of a workflow. See `Context.open_nursery`."""

    cancel_scope: trio.CancelScope
    """Covers the block and every child."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._branches = BranchNursery(workflow)

    @overload
    def start_soon(self, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    @overload
    def start_soon(self, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> Future[T]: ...
    def start_soon(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:  # type: ignore[misc]
        """Start a durable function as `Context.run` would, or any async function as a branch.

        If it fails, the rest of the nursery is cancelled.
        """
        turns = self._workflow.turns
        parent = turns.holder()
        if self._branches.closed:
            raise RuntimeError("this nursery is closed; start its children inside its block")
        body = bind(self._workflow, fn, args, kwargs)
        id, scope = parent.next_id(), trio.CancelScope()
        return Future(turns, self._branches.start(body, id, parent.priority, scope=scope))

    async def __aenter__(self) -> Self:
        self.cancel_scope = (await self._branches.__aenter__()).cancel_scope
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        return await self._branches.__aexit__(kind, error, None)


def bind(workflow: Workflow, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Body:
    """The body of a branch that runs a durable function, or any async function."""
    if isinstance(fn, Function):
        with checks.in_engine:
            return body_of(local_call(workflow, fn, args, kwargs))
    if isinstance(fn, Call):
        forgive(fn)
        raise TypeError("pass the function and its arguments here, or call .spawn() on the call")
    if not callable(fn):
        definition_of(fn)
    return lambda _: fn(*args, **kwargs)


@contextmanager
def taking(items: Sequence[Any]) -> Iterator[None]:
    """Check what `gather` or `race` is given. What never starts isn't reported as forgotten."""
    try:
        for item in items:
            if not (inspect.isawaitable(item) or callable(item)):
                raise TypeError(
                    f"expected calls, futures or async functions, got {type(item).__name__}; "
                    "unpack a list with *"
                )
        yield
    finally:
        for item in items:
            if isinstance(item, Call):
                forgive(item)
            elif inspect.iscoroutine(item) and not item.cr_suspended:
                item.close()


def _body(workflow: Workflow, item: Any) -> Body:
    if isinstance(item, Call):
        return body_of(item)
    return bind(workflow, item, (), {}) if callable(item) else lambda _: item


async def gather(
    workflow: Workflow, items: Sequence[Any], limit: int | None, return_exceptions: bool
) -> list[Any]:
    """Run items as branches, at most ``limit`` at once, and give their results in order."""
    turns = workflow.turns
    room = ParkingLot(turns)
    running = 0

    def counted(body: Body) -> Body:
        async def run_one(branch: Branch) -> Any:
            nonlocal running
            try:
                value = await body(branch)
            except Exception as error:
                if not return_exceptions:
                    raise
                value = error
            running -= 1
            room.wake_one()
            return value

        return run_one if limit or return_exceptions else body

    with taking(items):
        bodies = [_body(workflow, item) for item in items]
        parent = await turns.enter()
        branches = []
        async with BranchNursery(workflow) as nursery:
            for body in bodies:
                if running == limit:
                    await room.park(await turns.enter())
                running += 1
                branches.append(nursery.start(counted(body), parent.next_id(), parent.priority))
                await turns.maybe_yield(parent)
    return [branch.value for branch in branches]


async def race(workflow: Workflow, items: Sequence[Any]) -> Any:
    """Give the first outcome, once the other items have been cancelled and have settled."""
    if not items:
        raise ValueError("race needs at least one call")
    first: list[tuple[Any, Exception | None]] = []

    def entrant(body: Body, item: object) -> Body:
        async def run_one(branch: Branch) -> None:
            try:
                first.append((await body(branch), None))
            except Exception as error:
                first.append((None, error))
            except trio.Cancelled:
                if isinstance(item, Future):
                    await stop_branches(workflow.turns, [loser := branch_of(item)])
                    loser.seen = True  # Its outcome is dropped.
                raise
            nursery.cancel_scope.cancel()

        return run_one

    with taking(items):
        bodies = [_body(workflow, item) for item in items]
        parent = await workflow.turns.enter()
        async with BranchNursery(workflow, "bare") as nursery:
            for body, item in zip(bodies, items, strict=True):
                nursery.start(entrant(body, item), parent.next_id(), parent.priority)
    value, error = first[0]
    if error is not None:
        raise error
    return value


class Compensation:
    """What to undo if a block fails or is cancelled. See `Context.compensation`."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._undo: list[Callable[[], Awaitable[object]]] | None = None

    @overload
    def push(self, fn: Function[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None: ...
    @overload
    def push(self, fn: Callable[[*Ts], Awaitable[object]], /, *args: *Ts) -> None: ...
    def push(self, fn: Any, /, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        """Add a durable function, or any async function, to run on failure.

        A durable function's arguments are checked and copied now. Push before the step that it
        undoes, because a step that is cancelled or fails may still have taken effect.
        """
        self._workflow.turns.holder()
        if self._undo is None:
            raise RuntimeError("push inside the `async with ctx.compensation()` block")
        if isinstance(fn, Function):
            call = forgive(local_call(self._workflow, fn, args, kwargs))
            self._undo.append(lambda: call)
        else:
            bind(self._workflow, fn, args, kwargs)
            self._undo.append(lambda: fn(*args, **kwargs))

    async def __aenter__(self) -> "Compensation":
        self._branch = branch = self._workflow.turns.holder()
        self._spawned_outside, branch.spawned = branch.spawned, []
        self._undo = []
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        undo, self._undo = self._undo or [], None
        spawned, self._branch.spawned = self._branch.spawned or [], self._spawned_outside
        if error is None or not is_outcome(error) or self._workflow.turns.closed:
            if self._spawned_outside is not None:
                self._spawned_outside += spawned
            return
        # First, or an effect could land after its undoing.
        await stop_branches(self._workflow.turns, spawned)
        with trio.CancelScope(shield=True):
            failures = await undo_all(undo)
        if failures:
            raise BaseExceptionGroup("compensation failed", [error, *failures]) from None


async def undo_all(undo: Sequence[Callable[[], Awaitable[object]]]) -> list[BaseException]:
    """Run every action, the last first, and give their failures."""
    failures: list[BaseException] = []
    for action in reversed(undo):
        try:
            await action()
        except Exception as failure:
            failures.append(failure)
    return failures


# ``ctx.serve``: a nursery with one branch that takes requests and runs their handlers.


class _Handler(NamedTuple):
    function: Callable[..., Awaitable[object]]
    signature: Signature


def _name_of(function: Any) -> str:
    if isinstance(function, Function):
        raise TypeError(
            f"a handler is a plain async function, and {function.name!r} is a durable one; write "
            "a handler that calls it with ctx.run"
        )
    if inspect.iscoroutine(function):
        function.close()
        raise TypeError(f"pass the handler itself, not a call of {function.__qualname__}")
    if not (callable(function) and is_async(function) and hasattr(function, "__name__")):
        raise TypeError(
            f"a handler must be a function or method made by `async def`, got {shown(function)}"
        )
    return check_name(function.__name__, "a handler's name")


class Serving:
    """In the journal it is a call that encloses the block, and then two calls for each request:
    the wait that took it, and its handler, whose outcome shares a write with the answer.
    """

    # Covers the wait for the next request, and never a handler.
    _idle: trio.CancelScope | None = None
    _leaving = False
    _entered = False

    def __init__(
        self, workflow: Workflow, functions: Sequence[Callable[..., Awaitable[object]]]
    ) -> None:
        self._workflow = workflow
        self._handlers: dict[str, _Handler] = {}
        for function in functions:
            if (name := _name_of(function)) in self._handlers:
                raise ValueError(f"two handlers are named {name!r}; give each a name of its own")
            signature = workflow.codec.signature(function, skip_first=False, name=name)
            self._handlers[name] = _Handler(function, signature)
        if not functions:
            raise TypeError("ctx.serve needs at least one handler")
        self._queues = [keys.request_queue(name) for name in self._handlers]
        self._label = ", ".join(self._handlers)[:_LONGEST_LABEL]
        self._nursery = BranchNursery(workflow, "bare")

    async def __aenter__(self) -> None:
        workflow = self._workflow
        branch = workflow.turns.holder()
        if self._entered:
            raise RuntimeError("this block has been entered already; call ctx.serve again")
        self._entered = True
        is_new = workflow.run.journal.upcoming is None
        call = self._call(branch, Kind.SERVE, self._parameters() if is_new else b"")
        self._block = waits.Enclosing(workflow.calls, call)
        await self._nursery.__aenter__()
        self._nursery.start(self._serve, call.id, branch.priority)

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        workflow = self._workflow
        self._leaving = True
        if self._idle is not None:
            self._idle.cancel()
        try:
            return await self._nursery.__aexit__(kind, error, None)
        finally:
            if not workflow.turns.closed:
                self._block.end(workflow.recorder.note, OutcomeKind.VALUE, b"null")

    def _parameters(self) -> bytes:
        """Those of each handler, for a person who has no code at hand. See `decode_handlers`."""
        described = {
            name: [
                HandlerParameter(key, required, msgspec.Raw(expects))
                for key, required, expects in handler.signature.describe()
            ]
            for name, handler in self._handlers.items()
        }
        return encode_json(described)

    def _call(self, branch: Branch, kind: Kind, expects: bytes = b"") -> Called:
        # Handlers may be added while executions are in flight, so the label isn't compared.
        recorded = self._workflow.run.journal.upcoming
        label = recorded.name if type(recorded) is Called and recorded.kind is kind else self._label
        return self._workflow.recorder.call(branch.next_id(), kind, label, b"{}", expects=expects)

    async def _serve(self, branch: Branch) -> None:
        while not self._leaving:
            with trio.CancelScope() as self._idle:
                taken = await self._next_request(branch)
            if not self._idle.cancelled_caught and taken is not None:
                await self._handle(branch, *taken)

    async def _next_request(self, branch: Branch) -> tuple[Request, _Handler, Arguments] | None:
        """Give None for a request that was refused."""
        workflow = self._workflow
        await workflow.turns.enter()
        call = self._call(branch, Kind.REQUEST)
        wait = NextRequest(workflow.calls, call, self._queues, self._check, workflow.codec)
        try:
            request = decode_request(await workflow.wait(wait, branch))
        except Exception:
            if wait.outcome is not None and wait.outcome.ending is OutcomeKind.ERROR:
                return None
            raise
        if (handler := self._handlers.get(request.name)) is None:
            workflow.run.block(
                f"the code no longer matches its history: call {call.id} took a request for "
                f"{request.name!r}, which its ctx.serve block no longer has. Restore the handler"
            )
            raise Unwind
        decode = partial(decode_arguments, handler.signature)
        arguments = workflow.recorder.decode(call, decode, bytes(request.arguments))
        return request, handler, arguments

    def _check(self, request: Request) -> None:
        self._handlers[request.name].signature.decode(bytes(request.arguments))

    async def _handle(
        self, server: Branch, request: Request, handler: _Handler, arguments: Arguments
    ) -> None:
        workflow, (args, kwargs) = self._workflow, arguments
        call = workflow.recorder.call(server.next_id(), Kind.HANDLER, request.name, b"{}")
        record = waits.Enclosing(workflow.calls, call)

        def note(entry: Settled) -> bool:
            if is_new := workflow.recorder.note(entry):
                workflow.run.journal.command(answer_to(request, entry.ending, entry.data))
            return is_new

        if workflow.entered is not None:
            workflow.entered.add(call.id)
        ending, data = OutcomeKind.CANCELLED, b""
        try:
            async with BranchNursery(workflow, "bare") as nursery:
                branch = nursery.start(
                    lambda _: handler.function(*args, **kwargs), call.id, server.priority
                )
            ending, data = OutcomeKind.VALUE, handler.signature.result.encode(branch.value)
        except Exception as error:
            if workflow.turns.closed:
                raise
            ending, data = OutcomeKind.ERROR, workflow.codec.encode_error(error)
        finally:
            if not workflow.turns.closed:
                record.end(note, ending, data)

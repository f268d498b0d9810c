"""``ctx.serve``: a nursery with one branch that takes requests and runs their handlers."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any

import attrs
import msgspec
import trio

from .._checks import check_name, shown
from .._core import waits
from .._core.recorder import Unwind
from .._core.waits import NextRequest, answer_to
from .._functions.function import Function, is_async
from .._records import keys
from .._records.items import HandlerParameter, Request, decode_request, encode_json
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._values import Codec, Signature
from .scopes import BranchNursery
from .turns import Branch
from .workflow import Arguments, Workflow, decode_arguments

_LONGEST_LABEL = 100


@attrs.frozen
class Handler:
    """A function, and how its arguments and its result are stored."""

    function: Callable[..., Awaitable[object]]
    signature: Signature


def handlers_by_name(
    functions: Sequence[Callable[..., Awaitable[object]]], codec: Codec
) -> dict[str, Handler]:
    """Check what `Context.serve` was given."""
    if not functions:
        raise TypeError("ctx.serve needs at least one handler")
    handlers: dict[str, Handler] = {}
    for function in functions:
        name = _name_of(function)
        if name in handlers:
            raise ValueError(f"two handlers are named {name!r}; give each a name of its own")
        signature = codec.signature(function, skip_first=False, name=name)
        handlers[name] = Handler(function, signature)
    return handlers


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


def describe_handlers(handlers: dict[str, Handler]) -> bytes:
    """Their parameters, for a person who has no code at hand. See `decode_handlers`."""
    described = {name: handler.signature.describe() for name, handler in handlers.items()}
    return encode_json(
        {
            name: [
                HandlerParameter(key, required, msgspec.Raw(expects))
                for key, required, expects in rows
            ]
            for name, rows in described.items()
        }
    )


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
        self._handlers = handlers_by_name(functions, workflow.codec)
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
        expects = describe_handlers(self._handlers) if is_new else b""
        call = self._call(branch, Kind.SERVE, expects)
        self._block = waits.Enclosing(workflow.calls, call)
        await self._nursery.__aenter__()
        self._nursery.start(self._serve, call.id, branch.priority)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        workflow = self._workflow
        self._leaving = True
        if self._idle is not None:
            self._idle.cancel()
        try:
            return await self._nursery.__aexit__(kind, error, traceback)
        finally:
            if not workflow.turns.closed:
                self._block.end(workflow.recorder.note, OutcomeKind.VALUE, b"null")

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

    async def _next_request(self, branch: Branch) -> tuple[Request, Handler, Arguments] | None:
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
        self, server: Branch, request: Request, handler: Handler, arguments: Arguments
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

"""The engine as users see it."""

import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

import cattrs
import trio
from msgspec.structs import replace

from .._checks import Duration, check_count, check_duration, check_name, check_time, shown
from .._commit.writer import open_writer
from .._errors import LimitExceeded
from .._functions.function import AnyFunction, Function, Loop, definition_of
from .._inspect import views
from .._inspect.history import moment
from .._inspect.inspector import Inspector
from .._portal import portable
from .._records.execution import FINAL, Status, new_token
from .._records.indexes import check_tags
from .._records.journal import OutcomeKind
from .._steps.attempt import Info
from .._steps.loops import STUCK_SECONDS, stuck_seconds
from .._stores.cipher import Cipher
from .._stores.interface import Transaction
from .._stores.location import Location
from .._transitions import activity, held, lifecycle, signals
from .._transitions.basics import existing
from .._transitions.find import Filter
from .._transitions.rerun import fork, retry
from .._values import Codec
from .._worker.options import Options
from ..scheduling._policy import check_priority
from .handle import Ask, Handle
from .runtime import Runtime, open_runtime, purge_older_than
from .schedules import ScheduleCalls
from .starts import Invocation, Start, message

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("trio_durable")


class Filters(TypedDict, total=False):
    """The keywords by which `Engine.executions` and `Engine.failures` select. None keeps all."""

    status: Status | str | None
    """They have this status."""
    function: AnyFunction | str | None
    """They run this function, under its name or an alias. A string finds that one name alone."""
    version: int | None
    """They run this version of their function."""
    target: str | None
    """They have this target."""
    error: type[BaseException] | str | None
    """This very class rejected them, and not a subclass. Its name, without its module, will do."""
    reason: str | None
    """They are blocked, for a reason that begins with this."""
    prefix: str
    """Their ids begin with this."""
    tags: Mapping[str, str] | None
    """They have all these tags."""
    since: datetime | None
    """They were started at this aware datetime, or later."""
    until: datetime | None
    """They were started before this one."""
    finished_since: datetime | None
    """They ended at this one, or later."""
    finished_until: datetime | None
    """They ended before this one."""
    roots: bool
    """Leave out the children that `Context.rpc` started."""
    retrying: bool
    """They have a step that has failed and will be tried again."""


def _wanted(filters: Filters) -> Filter:
    known = Filters.__annotations__
    if unknown := [name for name in filters if name not in known]:
        raise TypeError(f"there is no filter {unknown[0]!r}; use {', '.join(known)}")
    checked = {name: _check_filter(name, it) for name, it in filters.items() if it is not None}
    fn = filters.get("function")
    return Filter(**checked, aliases=definition_of(fn).aliases if isinstance(fn, Function) else ())


def _check_filter(name: str, value: Any) -> Any:
    match name:
        case "status":
            return check_status(value)
        case "function" if isinstance(value, Function):
            return value.name
        case "error" if isinstance(value, type):
            return value.__qualname__.rpartition("<locals>.")[2]
        case "function" | "target" | "error":
            return check_name(value, name)
        case "version":
            return check_count(value, name)
        case "reason" if not isinstance(value, str):
            raise TypeError(f"reason must be how a blocked_reason begins, got {shown(value)}")
        case "reason":
            return value
        case "prefix":
            return value and check_name(value, "a prefix")
        case "tags":
            return check_tags(value)
        case "roots" | "retrying":
            return bool(value)
    return check_time(value, name)


@portable(lambda self: runtime_of(self).batcher.token)
class Engine(ScheduleCalls):
    """Starts, steers and inspects executions. Get one from `open_engine`.

    A call that writes returns once that is on the disk. Each raises :exc:`NotFound` for an
    unknown id, and :exc:`StoreError` if the store fails. An action such as `retry` that is
    repeated with the same ``key`` does nothing, whatever has happened since; with other arguments
    it raises :exc:`Conflict`. Ids, names and keys have at most 256 bytes.
    """

    __slots__ = ("_batcher", "_registry", "_runtime")

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._batcher = runtime.batcher
        self._registry = runtime.options.registry

    @overload
    def run(
        self, id: str, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Start[T]: ...
    @overload
    def run(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> Start[Any]: ...
    def run(self, id: str, fn: object, /, *args: Any, **kwargs: Any) -> Start[Any]:
        """`start` an execution, then wait as `Handle.result` does."""
        return Start(self._runtime, id, Invocation.of(self._registry, fn, args, kwargs), wait=True)

    @overload
    def start(
        self, id: str, fn: Function[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Start[Handle[T]]: ...
    @overload
    def start(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> Start[Handle[Any]]: ...
    def start(self, id: str, fn: object, /, *args: Any, **kwargs: Any) -> Start[Handle[Any]]:
        """Start an execution, or attach to the one that has this id, and give its handle.

        Any worker that lists the function may run it. By name, the result is plain data.

        :raises SerializationError: If an argument doesn't fit. Nothing is stored.
        :raises Conflict: If the id was used with another function or other arguments.
        """
        return Start(self._runtime, id, Invocation.of(self._registry, fn, args, kwargs), wait=False)

    async def get(self, id: str, /) -> Handle[Any]:
        """An execution's handle. Its result is plain data unless this engine lists the function."""
        id = _check_id(id)
        execution = await self._batcher.peek(lambda reader: existing(reader, id))
        return Handle(self._runtime, id, execution.serial)

    async def resolve(
        self, id: str, name: str, value: object, /, *, hold: Duration | None = None
    ) -> None:
        """Give a value to a `Context.promise`, whether or not the wait has begun.

        Every wait on the name gets it. If the workflow continues as new without having read it,
        it is set aside.

        :param hold: If no execution has the id yet, keep the value this long, at most 365 days,
            for the one that starts. An id holds up to 1,000 inputs. One that expires is logged.
        :raises SerializationError: If the wait is known to refuse the value. Nothing is stored.
        :raises Conflict: If it is settled differently, or the execution has finished without it.
        """
        data = self._registry.codec.encode_untyped(value)
        await self._settle(id, name, OutcomeKind.VALUE, data, hold)

    async def reject(
        self, id: str, name: str, error: Exception, /, *, hold: Duration | None = None
    ) -> None:
        """Like `resolve`, but the wait raises this exception."""
        if not isinstance(error, Exception):
            raise TypeError(
                f"error must be an exception, such as ValueError('why'); got {shown(error)}"
            )
        data = self._registry.codec.encode_error(error)
        await self._settle(id, name, OutcomeKind.ERROR, data, hold)

    async def _settle(
        self, id: str, name: str, ending: OutcomeKind, data: bytes, hold: Duration | None
    ) -> None:
        name = check_name(name, "a promise's name")
        same = functools.partial(self._registry.codec.same_untyped, replay=False)
        await self._write(id, held.settle_promise, name, ending, data, check_hold(hold), same)

    async def send(
        self,
        id: str,
        topic: str,
        value: object,
        /,
        *,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        """Add a message for `Context.receive`. Repeating it under a ``key`` does nothing.

        :param hold: As for `resolve`.
        :raises Conflict: If the execution has finished or has closed that mailbox, or the key was
            used with another value.
        """
        sent = message(self._registry.codec, topic, value, key)
        await self._write(id, held.send, *sent, check_hold(hold))

    def ask(self, id: str, name: str, /, *args: Any, **kwargs: Any) -> Ask[Any]:
        """Run an execution's handler of this name, and give its result or raise its exception.

        The request waits until a `Context.serve` block has the name. Giving up the wait doesn't
        withdraw it, so chain `Ask.key` on a request that you might repeat. The answer comes once
        it is on the disk, with all that the handler did. If the handler raises, the variables
        that it changed stay changed.

        :raises SerializationError: If the arguments don't fit the handler, which then doesn't run.
        :raises Conflict: If the key was used with other arguments. If the execution ends first,
            and then no `retry` applies the request. Or if the handler is cancelled part of the way;
            should a `retry` finish it, the same key gives its answer.
        :raises Blocked: If the execution is or becomes blocked. Only a request that was waiting
            already is kept.
        :raises LimitExceeded: If 10,000 requests are waiting, 100 of them for this handler.
        """
        return Ask(self._runtime, id, name, args, kwargs)

    async def cancel(self, id: str, /, *, key: str | None = None) -> None:
        """Have the workflow see :exc:`trio.Cancelled`. If it has finished, nothing happens."""
        await self._stop(id, "cancel", key, lifecycle.cancel)

    async def terminate(self, id: str, /, *, key: str | None = None) -> None:
        """End an execution with no cleanup, free its permits, and cancel the children it awaits."""
        await self._stop(id, "terminate", key, lifecycle.terminate)

    async def _stop(
        self, id: str, action: str, key: str | None, transition: Callable[[Transaction, str], None]
    ) -> None:
        def operation(txn: Transaction, id: str) -> tuple[str, bool]:
            before = replace(existing(txn, id))
            transition(txn, id)
            execution = existing(txn, id)
            if before.status in FINAL or execution.status not in FINAL:
                return "", False
            is_wide = before.holds.cleanups > lifecycle.CHILDREN_AT_ONCE
            return signals.unread_warning(txn, execution), is_wide

        unread, more = await self._act(id, action, key, operation) or ("", False)
        if unread:
            logger.warning("%s", unread)
        await self._steer_the_rest(more)

    async def pause(self, id: str, /, *, key: str | None = None) -> None:
        """Start no new step of an execution, or of the children it awaits, until `resume`.

        It stays running until the steps that had begun are recorded. Input is kept, and timers
        that fall due fire at the resume. It keeps its permits, but not its places in the queues
        of limits and throttles. If it has finished, nothing happens.

        It can still be cancelled. A child that it shields from that stays paused until `resume`.
        """
        await self._steer_the_rest(await self._act(id, "pause", key, lifecycle.pause))

    async def set_priority(self, id: str, priority: int, /, *, key: str | None = None) -> None:
        """Change the priority of an execution and of the children it awaits, wherever they wait.

        Later calls inherit it, unless they have a priority of their own. An attempt that has been
        launched keeps the old one. If the execution has finished, nothing happens.
        """
        check_priority(priority)
        more = await self._act(id, "set_priority", key, lifecycle.set_priority, priority=priority)
        await self._steer_the_rest(more)

    async def resume(
        self, id: str, /, *, trust_history: bool = False, key: str | None = None
    ) -> None:
        """End a pause, or try a blocked execution again.

        :param trust_history: Where the code calls the recorded function with other arguments, let
            the recorded call stand. That covers the history up to now, in every later replay too.
        :raises Conflict: If it has finished, or its record is damaged.
        """
        options = {"trust_history": True} if trust_history else {}
        await self._steer_the_rest(await self._act(id, "resume", key, lifecycle.resume, **options))

    async def fork(self, id: str, new_id: str, /, *, before: str) -> Handle[Any]:
        """Start a new execution with this one's history up to a call, which it makes afresh.

        The fork has the state that the copied calls set, and that from before the last
        `Context.continue_as_new` unless it has been changed since. It has no waiting requests, keys
        or answers. Inside `Context.limit` it first waits for its own permits, even if cancelled.

        :param before: The `HistoryEntry.id` of the first call that is not kept.
        :raises Conflict: If ``new_id`` is taken, other than by the same fork.
        """
        if not isinstance(before, str):
            raise TypeError(
                f"before must be the id of an entry in the history, got {shown(before)}"
            )
        await self._write(id, fork, _check_id(new_id), before, new_token())
        return await self.get(new_id)

    async def retry(self, id: str, /, *, key: str | None = None) -> Handle[Any]:
        """Run a rejected execution again from the call that failed, and give its handle.

        It keeps its id and its idempotency keys, and what succeeded isn't done again. A failed
        `Context.rpc` child is retried too; a parent keeps the failure of a child that is retried
        alone. Checkpoints are gone, a rejected promise stays rejected, and earlier errors stay in
        the history. Inside `Context.limit` it first waits for its permits. While it is under way,
        a repeat does nothing.

        :raises Conflict: If it wasn't rejected, a failed child has been purged, or either made
            calls after the failure, such as compensation. Use `fork` then.
        """
        await self._act(id, "retry", key, retry)
        return await self.get(id)

    async def _act(
        self, id: str, action: str, key: str | None, transition: Callable[..., T], **options: int
    ) -> T | None:
        """Make an operator's change, once for each key."""
        key = None if key is None else check_name(key, "an action's key")
        how = " ".join(f"{name}={value:d}" for name, value in options.items())

        def once(txn: Transaction, id: str) -> T | None:
            return lifecycle.once(txn, id, action, key, lambda: transition(txn, id, **options), how)

        return await self._write(id, once)

    async def _write(self, id: str, transition: Callable[..., T], *args: object) -> T:
        id = _check_id(id)
        return await self._batcher.write(lambda txn: transition(txn, id, *args), id)

    async def _steer_the_rest(self, more: bool | None) -> None:
        """A worker would see to the other children, but might start some of them meanwhile."""
        while more:
            more = await self._batcher.write(lifecycle.steer_the_rest)

    def executions(
        self, *, newest_first: bool = False, **filters: Unpack[Filters]
    ) -> AsyncIterator[views.ExecutionInfo]:
        """The executions that match all the `Filters`, oldest first.

        Given a ``prefix`` they come in order of id, and given ``finished_since`` or
        ``finished_until``, in order of ending. ``newest_first`` reverses any of these.
        """
        wanted = _wanted(filters)
        return self._runtime.inspector.executions(wanted, views.execution_info, bool(newest_first))

    async def failures(self, **filters: Unpack[Filters]) -> list[views.FailureGroup]:
        """The rejected executions that match the `Filters`, by function and error, most first."""
        wanted = _wanted(filters)
        if wanted.status not in (None, Status.REJECTED):
            raise ValueError(f"failures are rejected, not {wanted.status}; leave status out")
        return await self._runtime.inspector.failures(wanted)

    async def activity(self, *, since: datetime | Duration = 3600) -> list[views.Activity]:
        """How many executions started, ended and were queued in each minute, for up to a week.

        :param since: An aware datetime, or how long ago.
        """
        if isinstance(since, datetime):
            at = check_time(since, "since")
        else:
            at = self._batcher.store.now() - check_duration(since, "since")
        minutes = await self._batcher.read(lambda reader: activity.read(reader, at))
        return [views.Activity(at=moment(start), **counts._asdict()) for start, counts in minutes]

    def subscribe(self, id: str, /, *, after: int = 0) -> AsyncIterator[views.StreamEntry]:
        """What an execution publishes after entry number ``after``, until it ends."""
        id = _check_id(id)
        if isinstance(after, bool) or not isinstance(after, int) or not 0 <= after < 2**63:
            raise ValueError(f"after must be 0 or the seq of an entry, got {shown(after)}")
        return self._runtime.inspector.subscribe(id, after)

    async def health(self) -> views.Health:
        """Whether the store answers, and the event loops run. It answers within two seconds."""
        problems = await self._runtime.store_problems()
        if (seconds := stuck_seconds()) >= STUCK_SECONDS:
            problems.append(
                f"An event loop has been stuck for {seconds:.0f} s; the log has its stack."
            )
        return views.Health(not problems, problems)

    async def purge(self, *, older_than: Duration) -> int:
        """Delete the executions that finished at least so long ago, and say how many.

        Their ids are then free, so a repeated start would run again.
        """
        seconds = check_duration(older_than, "older_than")
        return (await purge_older_than(self._batcher, seconds)).deleted


def runtime_of(engine: Engine) -> Runtime:
    """What is behind an engine, for the packages that are built on it."""
    return engine._runtime  # noqa: SLF001


def inspector_of(engine: Engine) -> Inspector:
    """The door through which everything outside the engine reads its store."""
    return runtime_of(engine).inspector


def codec_of(engine: Engine) -> Codec:
    """How an engine stores values."""
    return runtime_of(engine).options.registry.codec


def _check_id(id: str) -> str:
    return check_name(id, "an execution's id")


def check_hold(hold: Duration | None) -> float | None:
    """How long to hold input, in seconds."""
    seconds = None if hold is None else check_duration(hold, "hold")
    if seconds is not None and seconds > held.MAX_SECONDS:
        raise LimitExceeded(f"input is held for at most 365 days, got {shown(hold)}; hold it less")
    return seconds


def check_status(status: str) -> Status:
    """A status, from its name."""
    try:
        return Status(str(status).strip().lower())
    except ValueError:
        raise ValueError(
            f"status must be one of {', '.join(Status)}; got {shown(status)}"
        ) from None


@asynccontextmanager
async def open_engine(
    store: Location,
    functions: Iterable[AnyFunction] = (),
    *,
    dependencies: Iterable[object] | Mapping[Any, object] = (),
    targets: Iterable[str] = ("default",),
    concurrency: int = 1000,
    linger: Duration = 5,
    grace: Duration = 5,
    retention: Duration | None = None,
    converter: cattrs.Converter | None = None,
    threads: int | None = None,
    loop: Loop = "trio",
    keys: Sequence[str] | None = None,
    propagate: Iterable[ContextVar[Any]] = (),
    around_step: Iterable[Callable[[Info], AbstractContextManager[object]]] = (),
) -> AsyncIterator[Engine]:
    """Open a store, resume whatever was interrupted, and run executions until the block ends.

    :param store: A directory for LMDB, made if it is missing, or a ``postgresql://`` URL.
    :param functions: Those to run as executions. Steps and sub-workflows that `Context.run`
        reaches need no listing. With none, the engine is only a client.
    :param dependencies: Objects for `Info.dependency`, or a mapping from types to them.
    :param targets: The targets whose executions it takes. One that names none has ``"default"``.
    :param concurrency: How many executions do work at once. One that waits doesn't count.
    :param linger: How long an idle execution stays in memory before it suspends.
    :param grace: How long running steps get to finish, and be recorded, when the block ends.
    :param retention: Purge executions this long after they finish. By default they are kept.
    :param converter: From `make_converter`, with your own hooks.
    :param threads: How many plain ``def`` steps run at once, the most urgent first. By default as
        many as trio's default limiter allows, though they don't count against it.
    :param loop: The event loop of the ``async def`` steps that name none.
    :param keys: Encrypt the stored values with the first of these, and read with any. Each is 32
        bytes in base64. By default they come from ``TRIO_DURABLE_KEYS``.
    :param propagate: Context variables that are stored with each start, by name, as plain JSON.
        Its workflow, steps and children see those values.
    :param around_step: Each is called with a step's `Info`, and gives a context manager that wraps
        the attempt.
    :raises SerializationError: If a function has an annotation that can't be stored.
    :raises StoreError: If the store can't be opened.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "this is not a trio task; under asyncio, use trio_durable.aio.open_engine"
        )
    options = Options(
        functions,
        dependencies=dependencies,
        targets=targets,
        concurrency=concurrency,
        linger=linger,
        grace=grace,
        retention=retention,
        converter=converter,
        threads=threads,
        loop=loop,
        propagate=propagate,
        around_step=around_step,
    )
    async with (
        open_writer(store, Cipher.from_keys(keys), upgrade=bool(options.routes)) as writer,
        open_runtime(writer, options) as runtime,
    ):
        yield Engine(runtime)


@asynccontextmanager
async def open_existing(store: Location) -> AsyncIterator[Engine]:
    """Open a client of a store that must be there already, so that a typo makes nothing."""
    async with (
        open_writer(store, Cipher.from_keys(None), create=False, upgrade=False) as writer,
        open_runtime(writer, Options()) as runtime,
    ):
        yield Engine(runtime)

"""Starting an execution, or attaching to the one that has the id."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Self, TypedDict, TypeVar, Unpack

import msgspec
import trio

from .._checks import Duration, check_duration, check_name, check_timeout, check_with_message
from .._commit.watches import Watch
from .._core.recorder import show_arguments
from .._errors import Conflict, SerializationError
from .._functions.function import Definition
from .._functions.registry import Registry
from .._inspect.inspector import current_trace
from .._lazy import Lazy
from .._portal import call_in_trio, checkpoint_if_cancelled
from .._records.execution import ANY_VERSION, Execution, Mail, Route, draft, new_token
from .._records.indexes import check_tags
from .._stores.interface import Reader, Transaction
from .._transitions import queries, reuse
from .._values import Codec, plain
from .._worker.worker import Worker
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY, check_priority
from .handle import Handle, result_of
from .runtime import Runtime

T_co = TypeVar("T_co", covariant=True)


class StartKeywords(TypedDict, total=False):
    """What the engine chains on a start, for those who take it as keywords. None is left out."""

    priority: int | None
    timeout: Duration | None
    target: str | None
    delay: Duration | None
    tags: Mapping[str, str] | None
    reuse: bool | None
    with_message: tuple[str, object] | tuple[str, object, str | None] | None


_CHECKS: dict[str, Callable[[Any], object]] = {
    "priority": check_priority,
    "timeout": check_timeout,
    "target": functools.partial(check_name, what="a target"),
    "delay": functools.partial(check_duration, what="a delay"),
    "tags": check_tags,
    "reuse": bool,
}


class StartOptions(msgspec.Struct, array_like=True, frozen=True):
    """The options of one start, checked. Outbox rows store them, so add fields at the end."""

    priority: int = DEFAULT_PRIORITY
    timeout: float | None = None
    target: str = DEFAULT_TARGET
    delay: float = 0
    tags: dict[str, str] = {}
    reuse: bool = False

    def with_one(self, name: str, value: object) -> Self:
        """A copy with one option checked and set."""
        if name not in _CHECKS:
            raise TypeError(f"there is no option {name!r}; a start has {', '.join(_CHECKS)}")
        return msgspec.structs.replace(self, **{name: _CHECKS[name](value)})

    def changed(self, **given: Unpack[StartKeywords]) -> Self:
        """A copy with these options. ``with_message`` is only checked, as it needs a codec."""
        check_with_message(given.pop("with_message", None))
        options = self
        for name, value in given.items():
            if value is not None or name not in _CHECKS:
                options = options.with_one(name, value)
        return options

    def draft(
        self, id: str, call: "Invocation", now: float, trace: bytes, context: bytes
    ) -> Execution:
        """The execution that a start with these options stores."""
        new = draft(
            id,
            Route(self.target, call.name, call.version),
            token=new_token(),
            priority=self.priority,
            now=now,
            by_name=call.version == ANY_VERSION,
            delay=self.delay,
            timeout=self.timeout,
            trace=trace,
        )
        new.tags, new.context, new.mail = self.tags, context, Mail(reusable=self.reuse)
        return new


def message(codec: Codec, topic: str, value: object, key: str | None = None) -> reuse.Message:
    """A message, checked and encoded."""
    return reuse.Message(
        check_name(topic, "a topic"),
        codec.encode_untyped(value),
        None if key is None else check_name(key, "a send key"),
    )


class Invocation:
    """A function or its name, with arguments that are checked as far as this engine can."""

    def __init__(
        self,
        registry: Registry,
        name: str,
        version: int,
        arguments: bytes,
        fn: Definition | None = None,
    ) -> None:
        self._registry, self.name, self.version, self.arguments = registry, name, version, arguments
        fn = fn or registry.functions.get((name, version))
        self._signature = None if fn is None else fn.signature(registry.codec)
        self.decode: Callable[[bytes], Any] = plain
        if self._signature is not None and version == ANY_VERSION:
            self._signature.decode(arguments)
        elif self._signature is not None:
            self.decode = self._signature.result.decode

    @classmethod
    def of(cls, registry: Registry, fn: object, args: Any, kwargs: Any) -> Self:
        """The call as a user wrote it."""
        name, given, arguments = registry.bind(fn, args, kwargs)
        return cls(registry, name, given.version if given else ANY_VERSION, arguments, given)

    def check_repeat(self, taken: Execution, first: bytes) -> None:
        """Refuse it if its id was taken by another call, which had the arguments ``first``."""
        names = self._signature.names if self._signature else self._registry.names_of(self.name)
        if taken.function != self.name and taken.function not in names:
            was, now = f"function {taken.function!r}", repr(self.name)
        elif first != self.arguments and not self._matches(first):
            was, now = f"the arguments {show_arguments(first)}", show_arguments(self.arguments)
        else:
            return
        raise Conflict(
            f"execution {taken.id!r} was started with {was}, not {now}; repeat the same call to "
            "attach to it, or use another id"
        )

    def _matches(self, stored: bytes) -> bool:
        if self._signature is None:
            return self._registry.codec.same_untyped_arguments(stored, self.arguments)
        try:
            return self._signature.same(stored, self.arguments, replay=False)
        except SerializationError:
            return False


class Start(Lazy[T_co]):
    """What `Engine.run` and `Engine.start` give: chain options on it, then await it.

    Options apply only if the execution is new, but for `with_message` and `reuse`.
    """

    _works_on_host = True
    _options = StartOptions()
    _messages: tuple[reuse.Message, ...] = ()

    def __init__(self, runtime: Runtime, id: str, call: Invocation, *, wait: bool) -> None:
        self._runtime = runtime
        self._id = check_name(id, "an execution's id")
        self._call = call
        self._wait = wait
        self._context = runtime.options.contexts.capture()
        self._what = f"the start of {self._id!r}"
        self._forgettable = False

    def priority(self, priority: int, /) -> Self:
        """Set the priority, 0 to 10, of the execution and all that it starts."""
        return self._set("priority", priority)

    def timeout(self, duration: Duration, /) -> Self:
        """Cancel the execution this long after its start, which ends it with a `TooSlowError`."""
        return self._set("timeout", duration)

    def target(self, name: str, /) -> Self:
        """Have it run on a worker that serves this target."""
        return self._set("target", name)

    def delay(self, duration: Duration, /) -> Self:
        """Store it now, suspended, and start it after this long."""
        return self._set("delay", duration)

    def tags(self, /, **tags: str) -> Self:
        """Label it with up to 20 strings of 256 bytes, which its children and forks inherit."""
        return self._set("tags", self._options.tags | tags)

    def with_message(self, topic: str, value: object, /, key: str | None = None) -> Self:
        """Also `Engine.send` this, in the same commit. If either is refused, neither happens."""
        codec = self._runtime.options.registry.codec
        self._messages += (self._option(lambda: message(codec, topic, value, key)),)
        return self

    def reuse(self) -> Self:
        """If the id has finished, start it afresh, with the messages that were left unread.

        Such an execution loses no message. If it returns with some unread, having read at least
        one, it begins again with its first arguments, a fresh timeout and open mailboxes, and its
        result is that of its last pass.

        A fresh start may have another function or other arguments. It gets no state or promises,
        but send keys and keyed answers last, so a repeated message starts nothing. The execution
        that it replaces leaves the listings if it resolved. Any other stays, as ``id~suffix``, and
        can be retried or forked under that id, with `Context.id` as it was.
        """
        return self._set("reuse", True)

    def _set(self, name: str, value: object) -> Self:
        self._options = self._option(lambda: self._options.with_one(name, value))
        return self

    async def _perform(self) -> Any:
        await checkpoint_if_cancelled()
        runtime, decode = self._runtime, self._call.decode
        runtime.batcher.check_open()
        if not self._wait:
            serial, _ = await self._store()
            return Handle(runtime, self._id, serial, decode)
        with Watch(runtime.batcher.watches, self._id) as watch:
            serial, is_new = await self._store()
            handle: Handle[Any] = Handle(runtime, self._id, serial, decode)
            return await result_of(handle, watch, look_first=not is_new)

    async def _store(self) -> tuple[bytes, bool]:
        """Once the id is on the disk, give its execution's serial, and whether that is new."""
        call, batcher, worker = self._call, self._runtime.batcher, self._runtime.worker
        now, trace = batcher.store.now(), current_trace()
        new = self._options.draft(self._id, call, now, trace, self._context)
        is_plain = not (self._options.reuse or self._options.delay or self._messages)
        # To ask a server whether the id is free takes a round trip. That pays if it saves a whole
        # commit, for a caller who waits for the end.
        if (
            worker is not None
            and is_plain
            and (
                batcher.store.local or (self._wait and batcher.idle and worker.may_start_here(new))
            )
        ):
            if (taken := await self._look(worker)) is not None:
                await call_in_trio(batcher.token, trio.lowlevel.checkpoint)
                call.check_repeat(*taken)
                return taken[0].serial, False
            first_write = worker.start_here(new, call.arguments)
            if first_write is not None and (serial := await batcher.wait_for(first_write)):
                return serial, True
        return await self._queue(new)

    async def _look(self, worker: Worker) -> tuple[Execution, bytes] | None:
        if worker.batcher.store.local:
            return worker.batcher.read_here(self._holder)
        with worker.slots.expecting():
            return await worker.batcher.peek(self._holder)

    def _holder(self, reader: Reader) -> tuple[Execution, bytes] | None:
        taken = reader.execution(self._id)
        return None if taken is None else (taken, queries.first_arguments(reader, taken))

    async def _queue(self, new: Execution) -> tuple[bytes, bool]:
        def start(txn: Transaction) -> tuple[bytes, bool]:
            return reuse.start(txn, new, call.arguments, self._messages, call.check_repeat)

        call, runtime, worker = self._call, self._runtime, self._runtime.worker
        served = new.route in runtime.options.routes
        if not served and worker is not None:
            worker.reporter.started(new)
        is_due = served and not self._options.delay
        with worker.slots.expecting() if worker and is_due else nullcontext():
            return await runtime.batcher.write(start, new.id)

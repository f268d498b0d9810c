"""Starting an execution, or attaching to the one that has the id."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import trio

from .._checks import Duration, check_duration, check_name, check_timeout
from .._commit.watches import Watch
from .._core.mismatch import show_arguments
from .._errors import Conflict, SerializationError
from .._functions.registry import Registry
from .._lazy import Lazy
from .._records.execution import ANY_VERSION, Execution, Mail, Route, draft, new_token
from .._records.tags import check_tags
from .._stores.interface import Reader, Transaction
from .._transitions import lifecycle, queries, reuse
from .._transitions.basics import existing
from .._values import plain
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY, check_priority
from .handle import Handle, Reference
from .runtime import Runtime

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# The execution that has an id, and the arguments that it was started with.
_Taken = tuple[Execution, bytes]


class Invocation:
    """A function or its name, with arguments that are checked as far as this engine can."""

    def __init__(
        self, registry: Registry, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.name, given, self.arguments = registry.bind(fn, args, kwargs)
        self._codec = registry.codec
        self.by_name = given is None
        self.version = ANY_VERSION if given is None else given.version
        known = given or registry.functions.get((self.name, ANY_VERSION))
        self.signature = None if known is None else known.signature(registry.codec)
        self.decode: Callable[[bytes], Any] = plain
        if self.signature is not None and self.by_name:
            self.signature.decode(self.arguments)
        elif self.signature is not None:
            self.decode = self.signature.result.decode

    def matches(self, stored: bytes) -> bool:
        """Whether stored arguments are equal to these, however they are spelt."""
        if self.signature is None:
            return self._codec.same_untyped_arguments(stored, self.arguments)
        try:
            return self.signature.same(stored, self.arguments, replay=False)
        except SerializationError:
            return False


class Start(Lazy[T_co]):
    """What `Engine.run` and `Engine.start` give: chain options on it, then await it.

    Options apply only if the execution is new, but for `with_message` and `reuse`.
    """

    _priority = DEFAULT_PRIORITY
    _timeout: float | None = None
    _target = DEFAULT_TARGET
    _delay = 0.0
    _reuse = False
    _messages: tuple[reuse.Message, ...] = ()

    def __init__(self, runtime: Runtime, id: str, call: Invocation, *, wait: bool) -> None:
        self._runtime = runtime
        self._id = check_name(id, "an execution's id")
        self._call = call
        self._wait = wait
        self._tags: dict[str, str] = {}
        self._what = f"the start of {self._id!r}"
        self._forgettable = False

    def priority(self, priority: int, /) -> Self:
        """Set the priority, 0 to 10, of the execution and all that it starts."""
        self._priority = self._option(lambda: check_priority(priority))
        return self

    def timeout(self, duration: Duration, /) -> Self:
        """Cancel the execution this long after its start, which ends it with a `TooSlowError`."""
        self._timeout = self._option(lambda: check_timeout(duration))
        return self

    def target(self, name: str, /) -> Self:
        """Have it run on a worker that serves this target."""
        self._target = self._option(lambda: check_name(name, "a target"))
        return self

    def delay(self, duration: Duration, /) -> Self:
        """Store it now, suspended, and start it after this long."""
        self._delay = self._option(lambda: check_duration(duration, "a delay"))
        return self

    def tags(self, /, **tags: str) -> Self:
        """Label it with up to 20 short strings, for `Engine.executions`. Children inherit them."""
        self._tags = self._option(lambda: check_tags(self._tags | tags))
        return self

    def with_message(self, topic: str, value: object, /, key: str | None = None) -> Self:
        """Also `Engine.send` this, in the same commit. If either is refused, neither happens."""

        def check() -> reuse.Message:
            return reuse.Message(
                check_name(topic, "a topic"),
                self._runtime.options.registry.codec.encode_untyped(value),
                None if key is None else check_name(key, "a send key"),
            )

        self._messages = (*self._messages, self._option(check))
        return self

    def reuse(self) -> Self:
        """If the id has finished, start it afresh, with the messages that were left unread.

        Such an execution loses no message. If it returns with some unread, having read at least
        one, it begins again with its first arguments, and its result is that of its last pass.
        Send keys and keyed answers last across reuses, so a repeated message starts nothing.
        """
        self._reuse = self._option(lambda: True)
        return self

    async def _perform(self) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        runtime, decode = self._runtime, self._call.decode
        runtime.batcher.check_open()
        if not self._wait:
            serial, _ = await self._store()
            return Handle(Reference(runtime, self._id, serial, decode))
        with Watch(runtime.batcher.watches, self._id) as watch:
            serial, is_new = await self._store()
            reference = Reference(runtime, self._id, serial, decode)
            return await reference.result(watch, look_first=not is_new)

    def _draft(self) -> Execution:
        call, observer = self._call, self._runtime.observer
        new = draft(
            self._id,
            Route(self._target, call.name, call.version),
            token=new_token(),
            priority=self._priority,
            now=self._runtime.batcher.store.now(),
            by_name=call.by_name,
            delay=self._delay,
            timeout=self._timeout,
            trace=b"" if observer is None else observer.trace(),
        )
        new.tags, new.mail = self._tags, Mail(reusable=self._reuse)
        return new

    async def _store(self) -> tuple[bytes, bool]:
        """Once the id is on the disk, give its execution's serial, and whether that is new."""
        new, batcher, worker = self._draft(), self._runtime.batcher, self._runtime.worker
        if self._reuse or self._messages:
            start = functools.partial(
                reuse.start,
                draft=new,
                arguments=self._call.arguments,
                messages=self._messages,
                check_repeat=self._check_repeat,
            )
            return await self._queue(new, start)
        # Only a local store can be asked whether the id is free without a wait.
        if worker is not None and batcher.store.local and not self._delay:
            if worker.slots.uncontested and self._priority <= DEFAULT_PRIORITY:
                await worker.pacer.admit()
                batcher.check_open()
            if (taken := batcher.read_here(self._holder)) is not None:
                await trio.lowlevel.checkpoint()
                return self._check_repeat(*taken), False
            first_write = worker.start_here(new, self._call.arguments)
            if first_write is not None and (serial := await batcher.wait_for(first_write)):
                return serial, True
        serial, taken = await self._queue(new, functools.partial(self._start, new))
        return (serial, True) if taken is None else (self._check_repeat(*taken), False)

    def _holder(self, reader: Reader) -> _Taken | None:
        taken = reader.execution(self._id)
        return None if taken is None else (taken, queries.first_arguments(reader, taken))

    def _start(self, new: Execution, txn: Transaction) -> tuple[bytes, _Taken | None]:
        taken = lifecycle.start(txn, new, self._call.arguments)
        return existing(txn, new.id).serial, taken

    async def _queue(self, new: Execution, start: Callable[[Transaction], T]) -> T:
        runtime, worker = self._runtime, self._runtime.worker
        served = new.route in runtime.options.routes
        if not served and worker is not None:
            worker.reporter.started(new)
        slots = worker.slots if worker and served and not self._delay else None
        if slots is not None:
            slots.arriving += 1
        try:
            return await runtime.batcher.write(start, new.id)
        finally:
            if slots is not None:
                slots.arriving -= 1

    def _check_repeat(self, taken: Execution, arguments: bytes) -> bytes:
        """The serial of the execution that has the id, if this is the call that started it."""
        check_repeat(self._call.name, self._call.arguments, self._call.matches, taken, arguments)
        return taken.serial


def check_repeat(
    name: str, arguments: bytes, matches: Callable[[bytes], bool], taken: Execution, first: bytes
) -> None:
    """Refuse a start whose id was taken by another call, which had the arguments ``first``."""
    if taken.function != name:
        was, now = f"function {taken.function!r}", repr(name)
    elif first != arguments and not matches(first):
        was, now = f"the arguments {show_arguments(first)}", show_arguments(arguments)
    else:
        return
    raise Conflict(
        f"execution {taken.id!r} was started with {was}, not {now}; repeat the same call to "
        "attach to it, or use another id"
    )

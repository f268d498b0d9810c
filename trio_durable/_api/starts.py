"""Starting an execution, or attaching to the one that has the id."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import trio

from .._checks import Duration, check_duration, check_name, check_timeout
from .._commit.batcher import fresh
from .._commit.watches import Watch
from .._errors import Conflict, SerializationError, StoreError
from .._functions.function import Registry
from .._lazy import Lazy
from .._records.execution import ANY_VERSION, Execution, Route, draft, new_token
from .._stores.interface import Reader
from .._transitions import lifecycle, queries
from .._values import plain, same_untyped_arguments
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY, check_priority
from .handle import Handle
from .runtime import Runtime

T_co = TypeVar("T_co", covariant=True)

_SHOWN_BYTES = 200


class Invocation:
    """A function or its name, with arguments that are checked as far as this engine can."""

    def __init__(
        self, registry: Registry, fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.name, given, self.arguments = registry.bind(fn, args, kwargs)
        self.by_name = given is None
        self.version = ANY_VERSION if given is None else given.version
        known = given or registry.functions.get((self.name, ANY_VERSION))
        self.signature = None if known is None else known._signature(registry.codec)
        self.decode: Callable[[bytes], Any] = plain
        if self.signature is not None and self.by_name:
            self.signature.decode(self.arguments)
        elif self.signature is not None:
            self.decode = self.signature.result.decode

    def matches(self, stored: bytes) -> bool:
        """Whether stored arguments are the same as these."""
        if stored == self.arguments:
            return True
        if self.signature is None:
            return same_untyped_arguments(stored, self.arguments)
        try:
            return self.signature.same(stored, self.arguments)
        except SerializationError:
            return False


class Start(Lazy[T_co]):
    """What `Engine.run` and `Engine.start` give: chain options on it, then await it.

    Options apply only if the execution is new.
    """

    _priority = DEFAULT_PRIORITY
    _timeout: float | None = None
    _target = DEFAULT_TARGET
    _delay = 0.0

    def __init__(self, runtime: Runtime, id: str, call: Invocation, *, wait: bool) -> None:
        self._runtime = runtime
        self._id = check_name(id, "an execution's id")
        self._call = call
        self._wait = wait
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

    async def _perform(self) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._runtime.batcher.check_open()
        handle: Handle[Any] = Handle(self._runtime, self._id, self._call.decode)
        if not self._wait:
            await self._store()
            return handle
        with Watch(self._runtime.batcher.watches, self._id) as watch:
            is_new = await self._store()
            return await handle._result(watch, look_first=not is_new)

    async def _store(self) -> bool:
        """Return once the id is on the disk, and say whether it is new there."""
        call, batcher, worker = self._call, self._runtime.batcher, self._runtime.worker
        new = draft(
            self._id,
            Route(self._target, call.name, call.version),
            token=new_token(),
            priority=self._priority,
            now=batcher.store.now(),
            by_name=call.by_name,
            delay=self._delay,
            timeout=self._timeout,
        )
        taken = None
        if worker is not None and batcher.store.local and not self._delay:
            if (stay := worker.stays.get(new.id)) is not None and stay.answered is not None:
                await stay.answered.wait()
            taken = batcher.read_here(self._holder)
            if taken is None and (stay := worker.start_here(new, call.arguments)) is not None:
                assert stay.answered is not None
                await stay.answered.wait()
                if not stay.refused:
                    return True
                if isinstance(stay.failure, StoreError):
                    raise fresh(stay.failure)
        if taken is None:
            taken = await self._queue(new)
        else:
            await trio.lowlevel.checkpoint()
        if taken is not None:
            self._check_repeat(*taken)
        return taken is None

    def _holder(self, reader: Reader) -> tuple[Execution, bytes] | None:
        taken = reader.execution(self._id)
        return None if taken is None else (taken, queries.first_arguments(reader, taken))

    async def _queue(self, new: Execution) -> tuple[Execution, bytes] | None:
        runtime, arguments = self._runtime, self._call.arguments
        served = new.route in runtime.options.routes
        if not served and runtime.worker is not None:
            runtime.worker.warn_if_unlisted(new)
        slots = runtime.worker.slots if runtime.worker and served and not self._delay else None
        if slots is not None:
            slots.arriving += 1
        try:
            return await runtime.batcher.write(
                lambda txn: lifecycle.start(txn, new, arguments), new.id
            )
        finally:
            if slots is not None:
                slots.arriving -= 1

    def _check_repeat(self, taken: Execution, arguments: bytes) -> None:
        if taken.function != self._call.name:
            was, now = f"function {taken.function!r}", repr(self._call.name)
        elif not self._call.matches(arguments):
            was, now = f"the arguments {_shown(arguments)}", _shown(self._call.arguments)
        else:
            return
        raise Conflict(
            f"execution {self._id!r} was started with {was}, not {now}; repeat the same call to "
            "attach to it, or use another id"
        )


def _shown(arguments: bytes) -> str:
    text = arguments[:_SHOWN_BYTES].decode(errors="ignore")
    return text + "..." if len(arguments) > _SHOWN_BYTES else text

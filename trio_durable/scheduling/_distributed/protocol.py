"""What the parent and a worker share: the listed functions, and the messages on their socket."""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import msgspec
import trio

from ..._processes.loading import LoadError, load_converter, load_list
from ..._values import Codec, Signature, make_converter
from .._job import JobEvent, JobStatus, SchedulerStatistics
from .._memory import Arena, name_to_send
from .._scheduler import check_function, name_of

T = TypeVar("T")


@attrs.frozen(eq=False)
class ListedFunction:
    """A function that jobs may name."""

    name: str
    fn: Callable[..., Any]
    signature: Signature
    is_async: bool


@attrs.frozen
class EncodedCall:
    """A call of a listed function, ready to send."""

    function: ListedFunction
    arguments: bytes
    # The arguments as given. A shared arena among them must stay open until it has been attached.
    kept_alive: object


class Functions:
    """Everything that the references name.

    :raises ImportError: if one can't be loaded.
    :raises SerializationError: if a function has an annotation whose values can't cross.
    """

    def __init__(self, reference: str, converter: str | None) -> None:
        hooks = make_converter() if converter is None else load_converter(converter).copy()
        hooks.register_unstructure_hook(Arena, name_to_send)
        hooks.register_structure_hook(Arena, lambda name, _: Arena.attach(name))
        self.codec = Codec(hooks)
        self.by_name: dict[str, ListedFunction] = {}
        self._reference = reference
        for fn in load_list(reference, _is_named_function, "name a list of functions"):
            name = fn.__name__
            if name in self.by_name and self.by_name[name].fn != fn:
                raise LoadError(f"{reference} holds two functions named {name!r}; rename one")
            signature = self.codec.signature(fn, skip_first=False, name=name)
            is_async = any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn))))
            self.by_name[name] = ListedFunction(name, fn, signature, is_async)

    def call(self, fn: object, args: tuple[Any, ...]) -> EncodedCall:
        """Encode a call of a name, a function, or a partial of a function."""
        kwargs: dict[str, Any] = {}
        while isinstance(fn, partial):
            args, kwargs = (*fn.args, *args), fn.keywords | kwargs
            fn = fn.func
        function = self._find(fn)
        return EncodedCall(function, function.signature.encode(args, kwargs), (args, kwargs))

    def _find(self, fn: object) -> ListedFunction:
        if isinstance(fn, str):
            if fn in self.by_name:
                return self.by_name[fn]
        elif isinstance(fn, Coroutine):
            check_function(fn)
        elif not callable(fn):
            raise TypeError(f"expected a listed function or its name, got {type(fn).__name__}")
        elif (listed := self.by_name.get(getattr(fn, "__name__", ""))) and _same(listed.fn, fn):
            return listed
        shown = fn if isinstance(fn, str) else name_of(fn)
        raise LookupError(
            f"{shown[:100]!r} is not listed in {self._reference}: add it there, or use one of "
            f"{', '.join(self.by_name)}"
        )


def _is_named_function(found: object) -> bool:
    return callable(found) and not isinstance(found, type) and hasattr(found, "__name__")


def _same(listed: Callable[..., Any], given: Callable[..., Any]) -> bool:
    """A script that names its own module has two copies of each function, one in ``__main__``."""
    if listed == given:
        return True
    ours, theirs = (getattr(inspect.unwrap(fn), "__code__", None) for fn in (listed, given))
    return given.__module__ == "__main__" and ours is not None and ours == theirs


class Settings(msgspec.Struct):
    """What a worker is started with."""

    functions: str
    converter: str | None
    boost: float
    rate: float
    traced: bool
    arena_size: int
    shared_arenas: bool


class _Frame(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class StartJob(_Frame):
    """Run a job. ``queued_at`` is on `time.perf_counter`, which all processes share."""

    id: int
    function: str
    arguments: bytes
    name: str
    priority: int
    queued_at: float


class Control(_Frame):
    """Give a job this priority and pause."""

    id: int
    priority: int
    held: bool


class Cancel(_Frame):
    """Cancel a job."""

    id: int


class Recall(_Frame):
    """Hand back half of the plain jobs that have not begun, since another process is idle."""


Command: TypeAlias = StartJob | Control | Cancel | Recall


class Ended(_Frame):
    """A job's encoded value or error, and for a plain job the seconds that it ran."""

    id: int
    status: JobStatus
    data: bytes = b""
    ran: float | None = None


class Changed(_Frame):
    """A job has changed its own priority or pause, after applying so many `Control` messages."""

    id: int
    priority: int
    held: bool
    controls: int


class HandedBack(_Frame):
    """These plain jobs have not begun, and are the parent's again."""

    ids: list[int]


class Traced(_Frame):
    """An event that the parent can't see for itself."""

    event: JobEvent


News: TypeAlias = Ended | Changed | HandedBack | Traced


class Report(msgspec.Struct, array_like=True):
    """A worker's news, and its totals so far."""

    news: list[News]
    # By the priority that each was sent with. One that has had a Control counts too.
    async_jobs_begun: list[int]
    # Its counts of jobs take in only those that the worker's jobs have started themselves.
    statistics: SchedulerStatistics


def sendable(name: str) -> str:
    """A job's name, without the lone surrogates that a file's name can bring."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


_LENGTH_BYTES = 8
_encode = msgspec.msgpack.Encoder().encode


async def send(stream: trio.SocketStream, batch: list[Command] | Report) -> None:
    """Send one batch, after its length."""
    data = _encode(batch)
    await stream.send_all(len(data).to_bytes(_LENGTH_BYTES) + data)


class Batches(AsyncIterator[T], Generic[T]):
    """The batches that arrive, until the other side has gone."""

    def __init__(self, stream: trio.SocketStream, kind: type[T]) -> None:
        self._stream = stream
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._buffer = bytearray()

    async def __anext__(self) -> T:
        buffer = self._buffer
        while len(buffer) < (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            try:
                more = await self._stream.receive_some()
            except trio.BrokenResourceError:
                more = b""
            if not more:
                raise StopAsyncIteration
            buffer += more
        batch = self._decode(buffer[_LENGTH_BYTES:end])
        del buffer[:end]
        return batch


class Wakeup:
    """Wakes the one task that waits on it. Wake-ups that come while it is busy count as one."""

    def __init__(self) -> None:
        self._due = False
        self._lot = trio.lowlevel.ParkingLot()

    def set(self) -> None:
        """Wake the task, now or when it next waits."""
        if not self._due:
            self._due = True
            self._lot.unpark()

    async def wait(self) -> None:
        """Return once `set` has been called since the last return. It may not be a checkpoint."""
        if not self._due:
            await self._lot.park()
        self._due = False

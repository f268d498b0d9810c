"""What the parent and a worker say to each other, in batches over their socket."""

from collections.abc import AsyncIterator
from typing import Generic, TypeAlias, TypeVar

import msgspec
import trio

from .._status import JobStatus
from .._tracing import JobEvent, SchedulerStatistics

T = TypeVar("T")


class Settings(msgspec.Struct):
    """What a worker is started with."""

    functions: str
    converter: str | None
    boost: float
    rate: float
    traced: bool
    arena_size: int
    shared_arenas: bool


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Start(_Message):
    """Run a job. ``queued_at`` is on `time.perf_counter`, which all processes share."""

    id: int
    function: str
    arguments: bytes
    name: str
    priority: int
    queued_at: float


class Control(_Message):
    """Give a job this priority and pause."""

    id: int
    priority: int
    held: bool


class Cancel(_Message):
    """Cancel a job."""

    id: int


class Recall(_Message):
    """Hand back half of the plain jobs that have not begun, since another process is idle."""


Command: TypeAlias = Start | Control | Cancel | Recall


class Ended(_Message):
    """A job's encoded value or error, and for a plain job the seconds that it ran."""

    id: int
    status: JobStatus
    data: bytes = b""
    ran: float | None = None


class Changed(_Message):
    """A job has changed its own priority or pause, after applying so many `Control` messages."""

    id: int
    priority: int
    held: bool
    controls: int


class HandedBack(_Message):
    """These plain jobs have not begun, and are the parent's again."""

    ids: list[int]


class Traced(_Message):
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

"""What a step is told about the call that it serves."""

from typing import TypeVar, cast

import trio
from typing_extensions import TypeForm

from .._core.run import Run
from .._records import keys
from .._records.requests import Publish

T = TypeVar("T")

# A step that publishes faster than the disk takes it is slowed down here.
_UNSENT_VALUES = 1000


class MissingDependency(BaseException):
    """Leaves a step that can't run on this engine. It is not the step's failure."""


class Info:
    """Given to a step whose first parameter is annotated with it."""

    __slots__ = ("_attempt", "_call_id", "_missing", "_over", "_run", "_waiting")

    def __init__(self, run: Run, call_id: str, attempt: int) -> None:
        self._run = run
        self._call_id = call_id
        self._attempt = attempt
        self._missing: str | None = None
        self._over = False
        self._waiting: trio.CancelScope | None = None

    def _patience(self) -> trio.CancelScope:
        """A scope in which to wait for the step's thread, for as long as the run is open."""
        self._waiting = trio.CancelScope(shield=not self._run.turns.closed)
        return self._waiting

    def _abandon(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()

    @property
    def id(self) -> str:
        """The idempotency key: the same across retries and crashes, and unique to this call."""
        return keys.call_key(self._call_id, self._run.execution.token)

    @property
    def execution_id(self) -> str:
        """The id of the execution that made the call."""
        return self._run.execution.id

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1. One that a crash cut short keeps its number."""
        return self._attempt

    def dependency(self, kind: TypeForm[T], /) -> T:
        """The object of this type among the engine's ``dependencies``.

        If there is none the execution is blocked, and goes on when an engine has one.
        """
        found = self._run.host.dependency(cast(type, kind))
        if found is None:
            self._missing = getattr(kind, "__qualname__", repr(kind))
            raise MissingDependency(self._missing)
        return cast(T, found)

    async def publish(self, value: object, /) -> None:
        """Add a value to the execution's progress stream, without waiting for the disk.

        An attempt that runs again publishes again. From a plain ``def`` step, call
        ``trio.from_thread.run(info.publish, value)``.
        """
        run = self._run
        await trio.lowlevel.checkpoint()
        if self._over:
            raise RuntimeError("this step has ended; publish from the step while it runs")
        if run.turns.closed:
            return
        data = run.codec.encode_untyped(value)
        run.journal.commands.append(Publish(data, self._call_id, self._attempt))
        run.host.write_soon(run)
        if len(run.journal.commands) >= _UNSENT_VALUES:
            flushed = trio.Event()
            run.after_flush(flushed.set)
            await flushed.wait()

"""What a step is told about the call that it serves."""

from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import Protocol, TypeVar, cast

import trio
from typing_extensions import TypeForm

from .._portal import block_on_trio, portable, running_asyncio_loop
from .._records import keys
from .._records.journal import Called
from .._records.requests import Checkpoint, Command, Publish
from .steps import Steps

T = TypeVar("T")


class Reporting(Protocol):
    """The attempt behind an `Info`."""

    steps: Steps
    call: Called
    number: int

    def dependency(self, kind: object) -> object:
        """The dependency of this type. Without one, the attempt is cut short."""

    def check_cancelled(self) -> None:
        """Raise if a step that runs in a thread has been told to stop."""

    async def report(self, command: Command, *, flush: bool) -> None:
        """Send the store a sign of life."""


@portable(lambda self: attempt_of(self).steps.token)
class Info:
    """Given to a step whose first parameter is annotated with it, and to ``around_step``."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Reporting) -> None:
        self._attempt = attempt

    @property
    def id(self) -> str:
        """The idempotency key: the same across retries and crashes, and unique to this call."""
        return keys.call_key(self._attempt.call.id, self._attempt.steps.run.execution.token)

    @property
    def function(self) -> str:
        """The step's name."""
        return self._attempt.call.name

    @property
    def execution_id(self) -> str:
        """The id of the execution that made the call."""
        return self._attempt.steps.run.execution.own_id

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1. One that a crash cut short keeps its number."""
        return self._attempt.number

    @property
    def tags(self) -> Mapping[str, str]:
        """The execution's tags."""
        return MappingProxyType(self._attempt.steps.run.execution.tags)

    def dependency(self, kind: TypeForm[T], /) -> T:
        """The object of this type among the engine's ``dependencies``.

        If there is none the execution is blocked, and goes on when an engine has one.
        """
        return cast(T, self._attempt.dependency(kind))

    async def publish(self, value: object, /) -> None:
        """Add a value to the execution's progress stream, without waiting for the disk.

        An attempt that runs again publishes again.
        """
        attempt = self._attempt
        await trio.lowlevel.checkpoint()
        data = attempt.steps.codec.encode_untyped(value)
        await attempt.report(Publish(data, attempt.call.id, attempt.number), flush=False)

    async def checkpoint(self, value: object, /) -> None:
        """Store this call's progress for `last_checkpoint`, and return once it is on the disk.

        Only the latest is kept, and only until the call ends.
        """
        attempt = self._attempt
        await trio.lowlevel.checkpoint()
        data = attempt.steps.codec.encode_untyped(value)
        await attempt.report(Checkpoint(attempt.call.id, data), flush=True)

    def publish_sync(self, value: object, /) -> None:
        """`publish`, for a plain ``def`` step."""
        self._from_thread(self.publish, value)

    def checkpoint_sync(self, value: object, /) -> None:
        """`checkpoint`, for a plain ``def`` step."""
        self._from_thread(self.checkpoint, value)

    def _from_thread(self, method: Callable[[object], Awaitable[None]], value: object) -> None:
        if trio.lowlevel.in_trio_run() or running_asyncio_loop() is not None:
            raise RuntimeError(
                f"{method.__name__}_sync would block the event loop; in async code, use "
                f"`await info.{method.__name__}(...)`"
            )
        block_on_trio(self._attempt.steps.token, lambda: method(value))

    def check_cancelled(self) -> None:
        """Stop a plain ``def`` step here, if it has been cancelled or has timed out.

        What it raises then is no `Exception`: let that pass. Any thread may call it.
        """
        self._attempt.check_cancelled()

    def last_checkpoint(self, type: TypeForm[T], /) -> T | None:
        """What this call last gave `checkpoint`, in an earlier attempt or before a crash, or None.

        :raises SerializationError: If it doesn't fit the type.
        """
        steps = self._attempt.steps
        data = steps.checkpoints.get(self._attempt.call.id)
        return None if data is None else cast(T, steps.codec.shape(type).decode(data))


def attempt_of(info: Info) -> Reporting:
    """The attempt that an `Info` describes."""
    return info._attempt  # noqa: SLF001

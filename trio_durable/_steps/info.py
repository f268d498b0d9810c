"""What a step is told about the call that it serves."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Protocol, TypeVar, cast

import trio
from typing_extensions import TypeForm

from .._portal import portable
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

    async def report(self, command: Command, *, flush: bool) -> None:
        """Send the store a sign of life."""


@portable(lambda self: attempt_of(self).steps.token)
class Info:
    """Given to a step whose first parameter is annotated with it.

    A plain ``def`` step reaches its async methods through :func:`trio.from_thread.run`.
    """

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Reporting) -> None:
        self._attempt = attempt

    @property
    def id(self) -> str:
        """The idempotency key: the same across retries and crashes, and unique to this call."""
        return keys.call_key(self._attempt.call.id, self._attempt.steps.run.execution.token)

    @property
    def execution_id(self) -> str:
        """The id of the execution that made the call."""
        return self._attempt.steps.run.execution.id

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

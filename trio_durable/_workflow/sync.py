"""Channels and semaphores between the branches of one workflow.

They record nothing. Their state follows from the order of turns, which replay reproduces.
"""

import contextlib
from typing import Any, Generic, Self, TypeVar, cast

import attrs
import trio

from ..scheduling import _channel
from .turns import Branch, ParkingLot, Turns

T = TypeVar("T")
Inner = TypeVar("Inner", bound=_channel.SendChannel[Any] | _channel.ReceiveChannel[Any])


class Semaphore:
    """Like :class:`trio.Semaphore`, between branches. See `Context.semaphore`."""

    def __init__(self, turns: Turns, value: int) -> None:
        self._turns = turns
        self._value = value
        self._waiters = ParkingLot(turns)

    @property
    def value(self) -> int:
        """How many more may acquire it without waiting."""
        return self._value

    def acquire_nowait(self) -> None:
        """Take one, or raise :exc:`trio.WouldBlock`."""
        self._turns.holder()
        if not self._value:
            raise trio.WouldBlock
        self._value -= 1

    async def acquire(self) -> None:
        """Take one, first come first served."""
        branch = await self._turns.enter()
        if self._value:
            self._value -= 1
            await self._turns.maybe_yield(branch)
        else:
            await self._waiters.park(branch)

    def release(self) -> None:
        """Give one back."""
        if not self._turns.closed:
            self._turns.holder()
            if self._waiters.wake_one() is None:
                self._value += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


class _Waiting:
    """The branches that wait on one channel. The scheduler's channel has the rest of its state."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self.senders, self.receivers = ParkingLot(turns), ParkingLot(turns)
        # What each parked sender offers, and on which end.
        self.offers: dict[Branch, tuple[Any, _channel.SendChannel[Any]]] = {}
        # What each receiver that has been woken was given.
        self.given: dict[Branch, Any] = {}


class _BranchEnd(Generic[Inner]):
    def __init__(self, waiting: _Waiting, inner: Inner) -> None:
        self._waiting = waiting
        self._inner: Inner = inner
        self._lot = waiting.senders if isinstance(self, SendChannel) else waiting.receivers
        self._closed = False
        self._parked: dict[Branch, None] = {}

    def clone(self) -> Self:
        """Another such end, to be closed separately."""
        self._waiting.turns.holder()
        return type(self)(self._waiting, cast(Inner, self._inner.clone()))

    def statistics(self) -> _channel.ChannelStatistics:
        """A trio memory channel's figures, and how many values a full buffer has dropped."""
        return attrs.evolve(
            self._inner.statistics(),
            tasks_waiting_send=len(self._waiting.senders),
            tasks_waiting_receive=len(self._waiting.receivers),
        )

    def close(self) -> None:
        """Close this end. The channel's side is closed once all its clones are."""
        waiting = self._waiting
        if self._closed or waiting.turns.closed:
            return
        waiting.turns.holder()
        self._closed = True
        self._inner.close()
        for branch in self._parked:
            self._lot.wake(branch)
        figures = self._inner.statistics()
        if not figures.open_send_channels:
            waiting.receivers.wake_all()
        if not figures.open_receive_channels:
            waiting.senders.wake_all()

    async def aclose(self) -> None:
        """The same as `close`."""
        self.close()

    async def _park(self, branch: Branch) -> None:
        self._parked[branch] = None
        try:
            await self._lot.park(branch)
        finally:
            del self._parked[branch]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SendChannel(_BranchEnd[_channel.SendChannel[T]], trio.abc.SendChannel[T]):
    """Like :class:`trio.MemorySendChannel`, between branches. See `Context.open_channel`."""

    def send_nowait(self, value: T) -> None:
        """Send, or raise :exc:`trio.WouldBlock`."""
        waiting = self._waiting
        waiting.turns.holder()
        if not self._closed and (receiver := waiting.receivers.wake_one()):
            waiting.given[receiver] = value
        else:
            self._inner.send_nowait(value)

    async def send(self, value: T) -> None:
        """Send, waiting for room."""
        waiting = self._waiting
        branch = await waiting.turns.enter()
        with contextlib.suppress(trio.WouldBlock):
            self.send_nowait(value)
            return await waiting.turns.maybe_yield(branch)
        waiting.offers[branch] = value, self._inner
        try:
            await self._park(branch)
            if branch in waiting.offers:
                raise trio.ClosedResourceError if self._closed else trio.BrokenResourceError
        finally:
            waiting.offers.pop(branch, None)


class ReceiveChannel(_BranchEnd[_channel.ReceiveChannel[T]], trio.abc.ReceiveChannel[T]):
    """Like :class:`trio.MemoryReceiveChannel`, between branches. ``async for`` works on it."""

    def receive_nowait(self) -> T:
        """Receive, or raise :exc:`trio.WouldBlock`."""
        waiting = self._waiting
        waiting.turns.holder()
        if self._closed or (sender := waiting.senders.wake_one()) is None:
            return self._inner.receive_nowait()
        offered, end = waiting.offers.pop(sender)
        try:
            value = self._inner.receive_nowait()
        except trio.WouldBlock:  # It has no buffer.
            return cast(T, offered)
        end.send_nowait(offered)
        return value

    async def receive(self) -> T:
        """Receive, or raise :exc:`trio.EndOfChannel` once every send end is closed."""
        waiting = self._waiting
        branch = await waiting.turns.enter()
        await waiting.turns.maybe_yield(branch)
        with contextlib.suppress(trio.WouldBlock):
            return self.receive_nowait()
        await self._park(branch)
        if branch not in waiting.given:
            raise trio.ClosedResourceError if self._closed else trio.EndOfChannel
        return cast(T, waiting.given.pop(branch))


def open_channel(
    turns: Turns, size: float, overflow: _channel.Overflow
) -> tuple[SendChannel[Any], ReceiveChannel[Any]]:
    """Both ends of a new channel."""
    waiting, (send, receive) = _Waiting(turns), _channel.open_channel[Any](size, overflow)
    return SendChannel(waiting, send), ReceiveChannel(waiting, receive)

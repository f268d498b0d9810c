"""Channels and semaphores between the branches of one workflow.

They record nothing. Their state follows from the order of turns, which replay reproduces.
"""

import contextlib
from collections import deque
from typing import Any, Generic, Self, TypeVar

import trio

from ..scheduling._channel import ChannelStatistics, Overflow, OverflowPolicy
from .turns import Branch, ParkingLot, Turns

T = TypeVar("T")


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


class _Buffer:
    def __init__(self, turns: Turns, size: float, overflow: Overflow) -> None:
        self.turns = turns
        self.size = size
        self.policy = OverflowPolicy(size, overflow)
        self.peak = 0
        self.buffer: deque[Any] = deque()
        self.senders, self.receivers = ParkingLot(turns), ParkingLot(turns)
        # What each parked sender offers and, once woken, what each receiver was given.
        self.in_hand: dict[Branch, Any] = {}
        self.open_senders = self.open_receivers = 0


class _BranchEnd:
    def __init__(self, channel: _Buffer, lot: ParkingLot) -> None:
        self._channel = channel
        self._lot = lot
        self._closed = False
        self._parked: dict[Branch, None] = {}

    def statistics(self) -> ChannelStatistics:
        """A trio memory channel's figures, and how many values a full buffer has dropped."""
        channel = self._channel
        return ChannelStatistics(
            current_buffer_used=len(channel.buffer),
            max_buffer_size=channel.size,
            open_send_channels=channel.open_senders,
            open_receive_channels=channel.open_receivers,
            tasks_waiting_send=len(channel.senders),
            tasks_waiting_receive=len(channel.receivers),
            dropped=channel.policy.dropped,
            peak_buffer_used=channel.peak,
        )

    def close(self) -> None:
        """Close this end. The channel's side is closed once all its clones are."""
        if self._closed or self._channel.turns.closed:
            return
        self._channel.turns.holder()
        self._closed = True
        for branch in self._parked:
            self._lot.wake(branch)
        self._on_close()

    def _on_close(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        """The same as `close`."""
        self.close()

    def _check_open(self) -> None:
        self._channel.turns.holder()
        if self._closed:
            raise trio.ClosedResourceError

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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class SendChannel(_BranchEnd, Generic[T]):
    """Like :class:`trio.MemorySendChannel`, between branches. See `Context.open_channel`."""

    def __init__(self, channel: _Buffer) -> None:
        super().__init__(channel, channel.senders)
        channel.open_senders += 1

    def clone(self) -> "SendChannel[T]":
        """Another send end, to be closed separately."""
        self._check_open()
        return SendChannel(self._channel)

    def send_nowait(self, value: T) -> None:
        """Send, or raise :exc:`trio.WouldBlock`."""
        channel = self._channel
        self._check_open()
        if not channel.open_receivers:
            raise trio.BrokenResourceError
        if receiver := channel.receivers.wake_one():
            channel.in_hand[receiver] = value
        elif len(channel.buffer) < channel.size or channel.policy.make_room(channel.buffer.popleft):
            channel.buffer.append(value)
            channel.peak = max(channel.peak, len(channel.buffer))

    async def send(self, value: T) -> None:
        """Send, waiting for room."""
        channel = self._channel
        branch = await channel.turns.enter()
        try:
            self.send_nowait(value)
        except trio.WouldBlock:
            channel.in_hand[branch] = value
        else:
            await channel.turns.maybe_yield(branch)
            return
        try:
            await self._park(branch)
            if branch in channel.in_hand:
                raise trio.ClosedResourceError if self._closed else trio.BrokenResourceError
        finally:
            channel.in_hand.pop(branch, None)

    def _on_close(self) -> None:
        self._channel.open_senders -= 1
        if not self._channel.open_senders:
            self._channel.receivers.wake_all()


class ReceiveChannel(_BranchEnd, Generic[T]):
    """Like :class:`trio.MemoryReceiveChannel`, between branches. ``async for`` works on it."""

    def __init__(self, channel: _Buffer) -> None:
        super().__init__(channel, channel.receivers)
        channel.open_receivers += 1

    def clone(self) -> "ReceiveChannel[T]":
        """Another receive end, to be closed separately."""
        self._check_open()
        return ReceiveChannel(self._channel)

    def receive_nowait(self) -> T:
        """Receive, or raise :exc:`trio.WouldBlock`."""
        channel = self._channel
        self._check_open()
        if sender := channel.senders.wake_one():
            channel.buffer.append(channel.in_hand.pop(sender))
        if not channel.buffer:
            raise trio.WouldBlock if channel.open_senders else trio.EndOfChannel
        value: T = channel.buffer.popleft()
        return value

    async def receive(self) -> T:
        """Receive, or raise :exc:`trio.EndOfChannel` once every send end is closed."""
        channel = self._channel
        branch = await channel.turns.enter()
        await channel.turns.maybe_yield(branch)
        with contextlib.suppress(trio.WouldBlock):
            return self.receive_nowait()
        await self._park(branch)
        if branch not in channel.in_hand:
            raise trio.ClosedResourceError if self._closed else trio.EndOfChannel
        value: T = channel.in_hand.pop(branch)
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def _on_close(self) -> None:
        self._channel.open_receivers -= 1
        if not self._channel.open_receivers:
            self._channel.buffer.clear()
            self._channel.senders.wake_all()


def open_channel(
    turns: Turns, size: float, overflow: Overflow
) -> tuple[SendChannel[Any], ReceiveChannel[Any]]:
    """Both ends of a new channel."""
    channel = _Buffer(turns, size, overflow)
    return SendChannel(channel), ReceiveChannel(channel)

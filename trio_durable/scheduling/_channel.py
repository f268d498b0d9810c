"""Trio's memory channels, with a choice of what a full buffer does."""

from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, cast

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .._checks import check_choice

T = TypeVar("T")
Inner = TypeVar("Inner", bound=trio.MemorySendChannel[Any] | trio.MemoryReceiveChannel[Any])
Overflow: TypeAlias = Literal["block", "slide", "drop"]


@attrs.frozen
class ChannelStatistics:
    """A memory channel's figures, and how many items a full buffer has ``dropped`` or evicted."""

    current_buffer_used: int
    max_buffer_size: int | float
    open_send_channels: int
    open_receive_channels: int
    tasks_waiting_send: int
    tasks_waiting_receive: int
    dropped: int
    peak_buffer_used: int = 0


@attrs.define
class _Shared:
    overflow: Overflow
    dropped: int = 0
    # Evicting borrows one of these. A clone of our own would hide that all of them have closed.
    receivers: set[trio.MemoryReceiveChannel[Any]] = attrs.Factory(set)


class _End(Generic[Inner]):
    def __init__(self, inner: Inner, shared: _Shared) -> None:
        self._inner: Inner = inner
        self._shared = shared
        if isinstance(inner, trio.MemoryReceiveChannel):
            shared.receivers.add(inner)

    @enable_ki_protection
    def clone(self) -> Self:
        """Return another such end. A side of the channel is closed once all its ends are."""
        return type(self)(cast(Inner, self._inner.clone()), self._shared)

    def statistics(self) -> ChannelStatistics:
        """Return the channel's figures."""
        inner = self._inner.statistics()
        return ChannelStatistics(
            inner.current_buffer_used,
            inner.max_buffer_size,
            inner.open_send_channels,
            inner.open_receive_channels,
            inner.tasks_waiting_send,
            inner.tasks_waiting_receive,
            self._shared.dropped,
            inner.peak_buffer_used,
        )

    @enable_ki_protection
    def close(self) -> None:
        """Close this end."""
        self._shared.receivers.discard(self._inner)
        self._inner.close()

    @enable_ki_protection
    async def aclose(self) -> None:
        """Close this end, then pass a checkpoint."""
        self.close()
        await trio.lowlevel.checkpoint()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class SendChannel(_End[trio.MemorySendChannel[T]], trio.abc.SendChannel[T]):
    """The sending end from :func:`open_channel`, used like :class:`trio.MemorySendChannel`."""

    @enable_ki_protection
    def send_nowait(self, value: T) -> None:
        """Send at once. Only a full ``"block"`` channel raises :exc:`trio.WouldBlock`."""
        try:
            self._inner.send_nowait(value)
        except trio.WouldBlock:
            if self._shared.overflow == "block":
                raise
            self._shared.dropped += 1
            if self._shared.overflow == "slide":
                next(iter(self._shared.receivers)).receive_nowait()
                self._inner.send_nowait(value)

    @enable_ki_protection
    async def send(self, value: T) -> None:
        """Send, waiting for room only in a ``"block"`` channel. If cancelled, it sent nothing."""
        if self._shared.overflow == "block":
            await self._inner.send(value)
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
            self.send_nowait(value)
            await trio.lowlevel.cancel_shielded_checkpoint()


class ReceiveChannel(_End[trio.MemoryReceiveChannel[T]], trio.abc.ReceiveChannel[T]):
    """The receiving end from :func:`open_channel`, used like :class:`trio.MemoryReceiveChannel`."""

    @enable_ki_protection
    def receive_nowait(self) -> T:
        """Take the oldest item, or raise :exc:`trio.WouldBlock`."""
        return self._inner.receive_nowait()

    @enable_ki_protection
    async def receive(self) -> T:
        """Wait for the oldest item. If cancelled, it took nothing."""
        return await self._inner.receive()


# A class so that, as in trio, the item type can be given: open_channel[int](10).
class open_channel(tuple[SendChannel[T], ReceiveChannel[T]], Generic[T]):
    """Return the sending and receiving ends of a channel that buffers ``max_buffer_size`` items.

    When the buffer is full, ``overflow="block"`` makes the sender wait, ``"slide"`` evicts the
    oldest item and ``"drop"`` discards the new one.
    """

    def __new__(cls, max_buffer_size: int | float, overflow: Overflow = "block") -> Self:
        shared = _Shared(check_choice(overflow, "overflow", Overflow))
        if overflow == "slide" and max_buffer_size == 0:
            raise ValueError("a sliding channel needs room for an item: use a size of 1 or more")
        send, receive = trio.open_memory_channel[T](max_buffer_size)
        return super().__new__(cls, (SendChannel(send, shared), ReceiveChannel(receive, shared)))

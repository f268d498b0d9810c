"""Bump allocation from one block of memory, which other processes can share."""

import mmap
from typing import Self

from ._shared_memory import Segment

_ALIGNMENTS = frozenset(1 << power for power in range(mmap.PAGESIZE.bit_length()))


class ArenaFull(MemoryError):
    """An allocation doesn't fit in what is left of its arena, which is unchanged."""


def check_size(size: object) -> int:
    """Return an arena's ``size``, or raise :exc:`TypeError` or :exc:`ValueError`."""
    expected = "an arena's size must be a whole number of bytes, 1 or more"
    if not isinstance(size, int):
        raise TypeError(f"{expected}, got {size!r}")
    if size < 1:
        raise ValueError(f"{expected}, got {size!r}")
    return size


class Arena:
    """A block of ``size`` bytes, handed out in order and taken back all at once. For one thread.

    Pages take up memory only once they are touched. With ``shared=True``, other processes of the
    same user can :meth:`attach` to it, and all can allocate at once. A ``with`` block closes it.
    """

    def __init__(self, size: int, *, shared: bool = False) -> None:
        check_size(size)
        if shared:
            self._use(*Segment.create(size))
        else:
            self._use(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), None)

    def _use(self, memory: mmap.mmap, segment: Segment | None) -> None:
        self._bytes = memoryview(memory)
        self._segment = segment
        self._name = None if segment is None else segment.name
        self._size = len(memory)
        self._closed = False
        self._top = 0  # The number of bytes in use, or a copy of the segment's number.
        # Where this holder's last shared allocation ended, until mark() has said so.
        self._unmarked_end: int | None = None
        # This holder's views, in order, each with the offset of its end.
        self._allocations: list[tuple[int, memoryview]] = []

    @classmethod
    def attach(cls, name: str) -> Self:
        """Open the shared arena with this :attr:`name`, to read, write and allocate.

        :raises FileNotFoundError: if its creator has closed it or has exited.
        """
        arena = cls.__new__(cls)
        cls._use(arena, *Segment.attach(name))
        return arena

    def __eq__(self, other: object) -> bool:
        """Holders of one shared arena are equal."""
        if not isinstance(other, Arena):
            return NotImplemented
        return self is other or (self.name is not None and self.name == other.name)

    def __hash__(self) -> int:
        return hash(self.name or id(self))

    def __repr__(self) -> str:
        return f"<Arena of {self._size} bytes{', shared' if self.name else ''}>"

    @property
    def size(self) -> int:
        """Its capacity in bytes."""
        return self._size

    @property
    def name(self) -> str | None:
        """What to pass to :meth:`attach`, or ``None`` if it is not shared."""
        return self._name

    @property
    def closed(self) -> bool:
        """Whether :meth:`close` has been called."""
        return self._closed

    def alloc(self, n: int, align: int = 8) -> memoryview:
        """Return ``n`` writable bytes, not zeroed, at an address that is a multiple of ``align``.

        Their offset is ``mark() - n`` straight afterwards.

        :param align: A power of two, up to the page size.
        :raises ArenaFull: if they don't fit.
        :raises TimeoutError: if a process that shares it is stopped while it allocates.
        """
        if align not in _ALIGNMENTS:
            raise ValueError(f"align must be a power of two up to {mmap.PAGESIZE}, got {align!r}")
        if not isinstance(n, int):
            raise TypeError(f"expected a whole number of bytes to allocate, got {n!r}")
        if n < 0 or self._closed:
            self._check_open()
            raise ValueError(f"expected 0 or more bytes to allocate, got {n}")
        if self._segment is None:
            start = (self._top + align - 1) & -align
            if (end := start + n) > self._size:
                raise self._full(n, start)
            self._top = end
        else:
            start, end = self._reserve(self._segment, n, align)
        view = self._bytes[start:end]
        if n:
            self._allocations.append((end, view))
        return view

    def _reserve(self, segment: Segment, n: int, align: int) -> tuple[int, int]:
        with segment.top as top:
            # Any views beyond the top were freed by another holder's reset.
            self._top = used = top.read()
            self._rewind(used)
            start = (used + align - 1) & -align
            if (end := start + n) > self._size:
                raise self._full(n, start)
            top.write(end)
        self._unmarked_end = end
        return start, end

    def _full(self, n: int, start: int) -> ArenaFull:
        return ArenaFull(
            f"the arena is full: {n} bytes were asked for, and {max(self._size - start, 0)} of "
            f"{self._size} are free; reset() it sooner or make it larger"
        )

    def view(self, offset: int, n: int) -> memoryview:
        """Return the ``n`` bytes at ``offset``, allocated or not. A reset leaves it usable."""
        self._check_open()
        if not 0 <= offset <= offset + n <= self._size:
            raise ValueError(f"{n} bytes at offset {offset} lie outside the arena's {self._size}")
        return self._bytes[offset : offset + n]

    def mark(self) -> int:
        """Return the number of bytes in use, which is a point to :meth:`reset` to.

        The first call after :meth:`alloc` gives the end of that allocation, even if another
        process has allocated since.
        """
        if self._segment is None:
            return self._top
        end, self._unmarked_end = self._unmarked_end, None
        if end is not None:
            return end
        with self._segment.top as top:
            return top.read()

    def reset(self, mark: int = 0) -> None:
        """Free what was allocated since ``mark``. Using those views then raises :exc:`ValueError`.

        Slices and casts of them are not invalidated. If it is shared, this frees what every
        process allocated, so the others must be done with theirs.

        :raises BufferError: if something holds the buffer of one, which then stays allocated.
        """
        if self._segment is None:
            self._rewind(mark)
            return
        self._unmarked_end = None
        with self._segment.top as top:
            self._top = top.read()
            try:
                self._rewind(mark)
            finally:
                top.write(self._top)

    def _rewind(self, mark: int) -> None:
        if not isinstance(mark, int) or not 0 <= mark <= self._top:
            raise ValueError(
                f"expected a mark() from 0 to {self._top}, got {mark!r}: "
                "a mark is void once the arena has been reset to before it"
            )
        allocations = self._allocations
        while allocations and allocations[-1][0] > mark:
            end, view = allocations[-1]
            try:
                view.release()
            except BufferError:
                self._top = end
                raise BufferError(
                    f"the allocation that ends at offset {end} is still held by another object, "
                    "such as an array: delete that before the reset"
                ) from None
            allocations.pop()
        self._top = mark

    def close(self) -> None:
        """Give the memory back, at once or when the last slice of it is gone.

        Other processes that hold a shared arena keep it, with all that was allocated.
        """
        self._rewind(0)
        self._closed = True
        self._bytes.release()  # The mapping goes with the last view of it.
        if self._segment is not None:
            self._segment.close()
            self._segment = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this arena is closed")


def name_to_send(arena: Arena) -> str:
    """The name by which a job in another process finds its argument."""
    if arena.closed or arena.name is None:
        raise ValueError("only an open Arena(size, shared=True) can go to another process")
    arena.mark()  # So that the next mark() counts what that process allocates.
    return arena.name

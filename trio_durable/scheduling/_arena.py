"""Bump allocation from one block of memory, which other processes can share."""

import mmap
import os
import re
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Self

_ALIGNMENTS = frozenset(1 << power for power in range(mmap.PAGESIZE.bit_length()))
_SHARED_NAME = re.compile(r"arena-(\d+)-(\d+)-([0-9a-f]{16})")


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

    Pages take up memory only once they are touched. With ``shared=True`` (Linux), other processes
    of the same user can :meth:`attach` to it. A ``with`` block closes it.
    """

    def __init__(self, size: int, *, shared: bool = False) -> None:
        check_size(size)
        if not shared:
            self._use(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), None)
            return
        # Unlike a named segment, a memfd can't be left behind by a killed process.
        token = secrets.token_hex(8)
        fd = os.memfd_create(token)
        close_fd = weakref.finalize(self, os.close, fd)
        os.ftruncate(fd, size)
        self._use(mmap.mmap(fd, size), f"arena-{os.getpid()}-{fd}-{token}")
        self._close_fd: Callable[[], object] | None = close_fd

    def _use(self, memory: mmap.mmap, name: str | None, *, attached: bool = False) -> None:
        self._bytes = memoryview(memory)
        self._name = name
        self._size = len(memory)
        self._attached = attached
        self._closed = False
        self._close_fd = None
        self._limit = -1 if attached else self._size  # -1 sends every alloc() to its error path.
        self._top = 0
        self._allocations: list[tuple[int, memoryview]] = []  # Each with the offset of its end.

    @classmethod
    def attach(cls, name: str) -> Self:
        """Open the shared arena with this :attr:`name`, to read and write it with :meth:`view`.

        Only its creator allocates.

        :raises FileNotFoundError: if its creator has closed it or has exited.
        """
        match = _SHARED_NAME.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f"expected the .name of an Arena(size, shared=True), got {name!r}")
        pid, fd, token = match.groups()
        path = f"/proc/{pid}/fd/{fd}"
        # Numbers are reused, so check before opening a stranger's file, and again once it is open.
        with suppress(FileNotFoundError):
            if token in os.readlink(path):
                with open(path, "r+b", buffering=0) as file:
                    if token in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                        arena = cls.__new__(cls)
                        arena._use(mmap.mmap(file.fileno(), 0), name, attached=True)
                        return arena
        raise FileNotFoundError(
            f"{name} is gone: its creator must keep it open while others attach"
        )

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
        """
        if align not in _ALIGNMENTS:
            raise ValueError(f"align must be a power of two up to {mmap.PAGESIZE}, got {align!r}")
        if not isinstance(n, int):
            raise TypeError(f"expected a whole number of bytes to allocate, got {n!r}")
        start = (self._top + align - 1) & -align
        end = start + n
        if n < 0 or end > self._limit:
            raise self._refusal(n, start)
        view = self._bytes[start:end]
        self._top = end
        if n:
            self._allocations.append((end, view))
        return view

    def _refusal(self, n: int, start: int) -> Exception:
        self._check_open()
        if self._attached:
            return RuntimeError("only an arena's creator allocates: use view(offset, n) here")
        if n < 0:
            return ValueError(f"expected 0 or more bytes to allocate, got {n}")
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
        """Return the number of bytes in use, which is a point to :meth:`reset` to."""
        return self._top

    def reset(self, mark: int = 0) -> None:
        """Free what was allocated since ``mark``. Using those views then raises :exc:`ValueError`.

        Slices and casts of them are not invalidated.

        :raises BufferError: if something holds the buffer of one, which then stays allocated.
        """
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
        """Reset it and give the memory back, at once or when the last slice of it is gone."""
        self.reset()
        self._closed, self._limit = True, -1
        self._bytes.release()  # The mapping goes with the last view of it.
        if self._close_fd is not None:
            self._close_fd()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this arena is closed")

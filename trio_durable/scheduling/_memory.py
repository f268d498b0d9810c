"""Reusing memory: arenas of bytes, which other processes can share, and pools of objects."""

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, Self, TypeVar

import attrs

from .._checks import check_count
from ._shared_memory import Segment

T = TypeVar("T")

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

    A shared arena is a mapped file in the temporary directory: set ``TMPDIR`` to a file system in
    memory to keep it off the disk. One small helper process removes the files when this one ends.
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


@attrs.frozen
class PoolStatistics:
    """How many objects a pool has ``created``, and how many are now ``leased`` and ``idle``."""

    created: int
    leased: int
    idle: int


class Pool(Generic[T]):
    """Hands out objects from ``create()``, and takes them back for reuse. For one thread.

    :param reset: Called with each released object. If it raises, the object is discarded.
    :param max_idle: The most objects kept for reuse; any more are discarded on release.
    """

    def __init__(
        self,
        create: Callable[[], T],
        reset: Callable[[T], object] | None = None,
        *,
        max_idle: int = 1024,
    ) -> None:
        if not callable(create):
            raise TypeError(f"create must be a function that makes an object, got {create!r}")
        if reset is not None and not callable(reset):
            raise TypeError(f"reset must be a function that takes an object, got {reset!r}")
        self._create = create
        self._reset = reset
        self._max_idle = check_count(max_idle, "max_idle", minimum=0)
        self._created = 0
        self._idle: list[T] = []
        # By identity, since pooled objects are often equal or unhashable.
        self._leased: dict[int, T] = {}

    def acquire(self) -> T:
        """Return an idle object, or else a new one. It never waits."""
        if self._idle:
            obj = self._idle.pop()
        else:
            obj = self._create()
            if id(obj) in self._leased:
                raise RuntimeError("create() returned an object that is in use: make a new one")
            self._created += 1
        self._leased[id(obj)] = obj
        return obj

    def release(self, obj: T) -> None:
        """Reset ``obj`` and keep it for reuse.

        :raises RuntimeError: if it was already released, or is not from this pool.
        """
        try:
            del self._leased[id(obj)]
        except KeyError:
            raise RuntimeError(
                f"this {type(obj).__name__} was already released, or is not from this pool: "
                "release each acquired object once"
            ) from None
        if self._reset is not None:
            self._reset(obj)
        if len(self._idle) < self._max_idle:
            self._idle.append(obj)

    def lease(self) -> AbstractContextManager[T, None]:
        """Acquire an object for the length of a ``with`` block."""
        return _Loan(self)

    def statistics(self) -> PoolStatistics:
        """Return the pool's figures."""
        return PoolStatistics(self._created, len(self._leased), len(self._idle))


class _Loan(Generic[T]):
    """Several times cheaper than a ``contextmanager`` generator."""

    __slots__ = ("_obj", "_pool")

    def __init__(self, pool: Pool[T]) -> None:
        self._pool = pool

    def __enter__(self) -> T:
        self._obj = self._pool.acquire()
        return self._obj

    def __exit__(self, *exc_info: object) -> None:
        self._pool.release(self._obj)

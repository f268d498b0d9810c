"""Reusing memory: arenas of bytes, which other processes can share, and pools of objects."""

import contextlib
import fcntl
import mmap
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

import attrs

from .._backoff import Backoff
from .._checks import check_count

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

    _name: str | None = None
    _shared_top: "Top | None" = None
    # The creator's, which removes the files' names.
    _remove: Callable[[], object] | None = None

    def __init__(self, size: int, *, shared: bool = False) -> None:
        check_size(size)
        if not shared:
            self._use(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
            return
        name = os.path.join(_own_directory(), secrets.token_hex(8))
        self._remove = weakref.finalize(self, _remove, name, os.getpid())
        with open(name, "xb") as file, open(f"{name}.top", "xb"):
            file.truncate(size)
        self._open(name)

    @classmethod
    def attach(cls, name: str) -> Self:
        """Open the shared arena with this :attr:`name`, to read, write and allocate.

        :raises FileNotFoundError: if its creator has closed it or has exited.
        """
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"expected the .name of an Arena(size, shared=True), got {name!r}")
        try:
            cls._open(arena := cls.__new__(cls), name)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{name} is gone: its creator must keep it open while others attach"
            ) from None
        return arena

    def _open(self, name: str) -> None:
        with open(name, "r+b") as file, _process.mutex:
            self._use(mmap.mmap(file.fileno(), 0))
            self._shared_top = _tops.get(name) or _tops.setdefault(name, Top(f"{name}.top"))
        self._name = name

    def _use(self, memory: mmap.mmap) -> None:
        self._bytes = memoryview(memory)
        self._size = len(memory)
        self._closed = False
        self._top = 0  # The number of bytes in use, or a copy of the shared number.
        # Whether that copy is the end of this holder's last allocation, which mark() must give.
        self._unmarked = False
        # This holder's views, in order, each with the offset of its end.
        self._allocations: list[tuple[int, memoryview]] = []

    @contextlib.contextmanager
    def _sharing(self, top: "Top") -> Iterator[None]:
        """Make this holder's copy of the top the real one, for the length of the block."""
        self._unmarked = False
        with top.locked():
            self._top = top.read()
            try:
                yield
            finally:
                top.write(self._top)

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
        if self._shared_top is None:
            return self._take(n, align)
        with self._sharing(self._shared_top):
            self._rewind(self._top)  # Any views beyond it were freed by another holder's reset.
            view = self._take(n, align)
        self._unmarked = True
        return view

    def _take(self, n: int, align: int) -> memoryview:
        start = (self._top + align - 1) & -align
        if (end := start + n) > self._size:
            raise ArenaFull(
                f"the arena is full: {n} bytes were asked for, and {max(self._size - start, 0)} of "
                f"{self._size} are free; reset() it sooner or make it larger"
            )
        self._top, view = end, self._bytes[start:end]
        if n:
            self._allocations.append((end, view))
        return view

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
        if self._shared_top is None or self._unmarked:
            self._unmarked = False
            return self._top
        with self._sharing(self._shared_top):
            return self._top

    def reset(self, mark: int = 0) -> None:
        """Free what was allocated since ``mark``. Using those views then raises :exc:`ValueError`.

        Slices and casts of them are not invalidated. If it is shared, this frees what every
        process allocated, so the others must be done with theirs.

        :raises BufferError: if something holds the buffer of one, which then stays allocated.
        """
        if self._shared_top is None:
            return self._rewind(mark)
        with self._sharing(self._shared_top):
            self._rewind(mark)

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
        self._shared_top = None
        if self._remove is not None:
            self._remove()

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


# Behind a shared arena are a mapped file of its bytes, and a file that holds its top. Both are in a
# private directory under the system's temporary one, which goes when the process that made it ends,
# however it ends. Those who have the files open then keep their contents.

#: How long to wait for a process that holds the lock, which it needs for microseconds.
LOCK_SECONDS = 10

_DIRECTORY_PREFIX = "trio-durable-arenas-"
_NAME = re.compile(rf"/(.*/)?{_DIRECTORY_PREFIX}\w+/[0-9a-f]{{16}}", re.DOTALL)

# It waits for the end of its input, which comes when the process that started it has gone. It
# forks so as to be nobody's child to wait for, and outlasts a service manager's SIGTERM.
_CLEANER = """
import os, shutil, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    sys.stdin.read()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@attrs.define
class _ProcessState:
    # A record lock belongs to a whole process, so this keeps its threads apart. It is reentrant
    # because the garbage collector may close a file while it is held.
    mutex: threading.RLock = attrs.Factory(threading.RLock)
    directory: str = ""
    cleaner_pipes: list[int] = attrs.Factory(list)


_process = _ProcessState()


def _start_afresh_in_fork() -> None:
    global _process
    for pipe in _process.cleaner_pipes:
        os.close(pipe)
    _process = _ProcessState()


os.register_at_fork(after_in_child=_start_afresh_in_fork)


def _own_directory() -> str:
    with _process.mutex:
        # The system may sweep up a temporary directory that has long been idle.
        if not os.path.isdir(_process.directory):
            directory = os.path.abspath(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
            read, write = os.pipe()
            _process.cleaner_pipes.append(write)
            with open(read, "rb") as pipe:
                subprocess.run(
                    [sys.executable, "-I", "-S", "-c", _CLEANER, directory],
                    stdin=pipe,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                    check=True,
                    timeout=60,
                )
            _process.directory = directory
        return _process.directory


class Top:
    """The number of bytes in use. Read and write it only while it is `locked`.

    The kernel drops a record lock when its holder dies, and forks don't inherit one. The number
    changes in a single write. So a process that is killed at any point leaves the rest in order.

    Closing *any* descriptor of a file drops the process's lock on it. That is why the number has
    a file apart from the mapped one, and why a process has one `Top` for each file.
    """

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDWR)
        weakref.finalize(self, _close_unlocked, self._fd)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _process.mutex:
            try:
                self._lock()
                yield
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _lock(self) -> None:
        deadline, backoff = time.monotonic() + LOCK_SECONDS, Backoff(1e-5, 0.002)
        while time.monotonic() <= deadline:
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except (BlockingIOError, PermissionError):
                time.sleep(backoff.next())
        raise TimeoutError(
            f"another process has had this arena locked for {LOCK_SECONDS} s, so it must be "
            "stopped or in a debugger: resume it or end it"
        )

    def read(self) -> int:
        return int.from_bytes(os.pread(self._fd, 8, 0))

    def write(self, top: int) -> None:
        os.pwrite(self._fd, top.to_bytes(8), 0)


def _close_unlocked(fd: int) -> None:
    with _process.mutex:
        os.close(fd)


_tops: weakref.WeakValueDictionary[str, Top] = weakref.WeakValueDictionary()


def _remove(name: str, creator: int) -> None:
    if os.getpid() == creator:  # A fork has a copy of the creator's object, and is only a holder.
        for path in (name, f"{name}.top"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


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

    @contextlib.contextmanager
    def lease(self) -> Iterator[T]:
        """Acquire an object for the length of a ``with`` block."""
        obj = self.acquire()
        try:
            yield obj
        finally:
            self.release(obj)

    def statistics(self) -> PoolStatistics:
        """Return the pool's figures."""
        return PoolStatistics(self._created, len(self._leased), len(self._idle))

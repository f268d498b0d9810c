"""Reuse of objects that are costly to make."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

import attrs

T = TypeVar("T")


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
        if not isinstance(max_idle, int) or max_idle < 0:
            raise ValueError(f"max_idle must be an integer, 0 or more, got {max_idle!r}")
        self._create = create
        self._reset = reset
        self._max_idle = max_idle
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
        return _Lease(self)

    def statistics(self) -> PoolStatistics:
        """Return the pool's figures."""
        return PoolStatistics(self._created, len(self._leased), len(self._idle))


class _Lease(Generic[T]):
    """Several times cheaper than a ``contextmanager`` generator."""

    __slots__ = ("_obj", "_pool")

    def __init__(self, pool: Pool[T]) -> None:
        self._pool = pool

    def __enter__(self) -> T:
        self._obj = self._pool.acquire()
        return self._obj

    def __exit__(self, *exc_info: object) -> None:
        self._pool.release(self._obj)

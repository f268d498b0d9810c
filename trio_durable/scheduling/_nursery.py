"""A nursery that adds no exception group of its own to what its body raises."""

from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from .._errors import leaves


class QuietNursery:
    """Failures of children come in a group. The body's own, or a cancellation, comes as itself."""

    __slots__ = ("_manager",)

    @enable_ki_protection
    async def __aenter__(self) -> trio.Nursery:
        self._manager = trio.open_nursery(strict_exception_groups=True)
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        own: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return await self._manager.__aexit__(kind, own, traceback)
        except BaseExceptionGroup as group:
            failures = [error for error in group.exceptions if not is_cancellation(error)]
            # Trio copies a nested group as it takes out the cancellations that end here, so the
            # body's error is known by its leaves.
            own_leaves = set() if own is None else _leaf_ids(own)
            if any(not _leaf_ids(error) <= own_leaves for error in failures):
                raise
            survivor = (failures or group.exceptions)[0]
            if own is not None and (not failures or _leaf_ids(survivor) == own_leaves):
                return False
        raise survivor


def _leaf_ids(error: BaseException) -> set[int]:
    return set(map(id, leaves(error)))


def is_cancellation(error: BaseException) -> bool:
    """Whether ``error`` is :exc:`trio.Cancelled`, or a group of nothing else."""
    return all(isinstance(each, trio.Cancelled) for each in leaves(error))

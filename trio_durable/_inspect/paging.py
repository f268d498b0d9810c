"""Async iterators that hold nothing between items, so they are safe to abandon."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from .._commit.batcher import Batcher
from .._portal import Portable
from .._records.execution import Execution
from .._transitions.find import Filter, find

T = TypeVar("T")

_PAGE = 200


class Pages(Portable, AsyncIterator[T]):
    """The items of each page that ``fetch`` gives, until it gives an empty one."""

    def __init__(self, fetch: Callable[[], Awaitable[Iterable[T]]]) -> None:
        self._fetch = fetch
        self._items: deque[T] = deque()

    async def __anext__(self) -> T:
        if not self._items:
            await self._in_trio(self._fill)
        if not self._items:
            raise StopAsyncIteration
        return self._items.popleft()

    async def _fill(self) -> None:
        # Kept on trio's side, so that an asyncio caller who gives up loses no page.
        self._items.extend(await self._fetch())


def record_pages(batcher: Batcher, wanted: Filter) -> Callable[[], Awaitable[list[Execution]]]:
    """A function that gives the next page of matching executions each time."""
    after: tuple[str, bytes] | None = None

    async def fetch() -> list[Execution]:
        nonlocal after
        page = await batcher.read(lambda reader: find(reader, wanted, limit=_PAGE, after=after))
        if page:
            after = page[-1].id, page[-1].serial
        return page

    return fetch

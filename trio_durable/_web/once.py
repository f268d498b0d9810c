"""Acting once on a form that is posted twice."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

import anyio
import attrs
from starlette.responses import Response

# A repeat follows its original within moments, or minutes if an answer was lost.
_REMEMBERED = 1000


@attrs.define
class _Posting:
    lock: anyio.Lock = attrs.Factory(anyio.Lock)
    answer: Response | None = None


class Once:
    """The answers to the latest forms that took effect, by key.

    They last as long as this process. A message, whose repeat would do most harm, also has its key
    in the store.
    """

    def __init__(self) -> None:
        self._postings: OrderedDict[str, _Posting] = OrderedDict()

    async def run(self, key: str | None, act: Callable[[], Awaitable[Response]]) -> Response:
        """Act, or give the answer that this key had before. After an exception it may act again."""
        if key is None:
            return await act()
        posting = self._postings.setdefault(key, _Posting())
        if len(self._postings) > _REMEMBERED:
            self._postings.popitem(last=False)
        async with posting.lock:
            if posting.answer is None:
                posting.answer = await act()
            return posting.answer

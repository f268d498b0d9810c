"""Requests that take chained options, and do nothing until they are awaited."""

import warnings
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Lazy(Coroutine[Any, Any, T_co]):
    """It is a coroutine, so that ``nursery.start_soon(engine.run, ...)`` works."""

    _what = ""
    _coroutine: Coroutine[Any, Any, T_co] | None = None
    # Until it is fully made, its own error says all that there is to say.
    _forgettable = True

    async def _perform(self) -> T_co:
        raise NotImplementedError

    def _begin(self) -> Coroutine[Any, Any, T_co]:
        if self._coroutine is None:
            self._coroutine, self._forgettable = self._perform(), True
        return self._coroutine

    def _option(self, check: Callable[[], T]) -> T:
        if self._coroutine is not None:
            raise RuntimeError(f"{self._what} has been awaited; chain options before that")
        self._forgettable = True
        checked = check()
        self._forgettable = False
        return checked

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._begin().__await__()

    def send(self, value: Any, /) -> Any:
        """:meta private:"""
        return self._begin().send(value)

    def throw(self, *error: Any) -> Any:
        """:meta private:"""
        return self._begin().throw(*error)

    def close(self) -> None:
        """:meta private:"""
        self._begin().close()

    def __del__(self) -> None:
        if not self._forgettable:
            message = f"{self._what} was never awaited, so it did nothing"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

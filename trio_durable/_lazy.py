"""Requests that take chained options, and do nothing until they are awaited."""

import warnings
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from ._portal import Portable

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Builder:
    """It takes options until it is used, and warns if it is dropped unused."""

    # What it is, for messages, such as "the start of 'order-17'".
    _what = ""
    _used = False
    # Whether dropping it needs no warning. A subclass clears this once it is fully made: until
    # then, and after a refused option, an error has said all that there is to say.
    _forgettable = True

    def _option(self, check: Callable[[], T]) -> T:
        if self._used:
            raise RuntimeError(f"{self._what} has been made already; chain options before that")
        self._forgettable = True
        checked = check()
        self._forgettable = False
        return checked

    def _warn(self, never: str = "awaited") -> None:
        message = f"{self._what} was never {never}, so it did nothing"
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __del__(self) -> None:
        if not self._forgettable:
            self._warn()


class Lazy(Builder, Portable, Coroutine[Any, Any, T_co]):
    """It is a coroutine, so that ``nursery.start_soon(engine.run, ...)`` works."""

    _coroutine: Coroutine[Any, Any, T_co]

    async def _perform(self) -> T_co:
        raise NotImplementedError

    def _begin(self) -> Coroutine[Any, Any, T_co]:
        if not self._used:
            self._used = self._forgettable = True
            self._coroutine = self._in_trio(self._perform)
        return self._coroutine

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

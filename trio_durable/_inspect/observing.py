"""Where telemetry attaches. An engine with no observer pays nothing."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from .._core.run import Run
from .._functions.function import AnyFunction
from .._records.requests import Append
from .._steps.info import Info
from .._stores.interface import Store


class Observer(Protocol):
    """Called on the event loop. It must not raise, or block."""

    def committed(self, operations: int, seconds: float) -> None:
        """A batch is back from the writer."""

    def flushed(self, run: Run, request: Append) -> None:
        """An append is on the disk. `Run.settled_calls` has the calls that its entries settle."""

    def attempt(
        self, fn: AnyFunction, info: Info, code: Callable[[], Awaitable[Any]]
    ) -> Awaitable[Any]:
        """Run one attempt of a step, by awaiting ``code()``."""

    def close(self) -> None:
        """The engine has stopped, and its store is about to close."""


# If set, each engine that opens calls it.
make_observer: Callable[[Store], Observer] | None = None

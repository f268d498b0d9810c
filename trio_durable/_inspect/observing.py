"""Where telemetry attaches. An engine with no observer pays nothing."""

from collections.abc import Awaitable, Callable, Container, Sequence
from typing import Any, Protocol

from .._records.execution import Execution
from .._records.journal import Called, Settled
from .._records.requests import ExitReason
from .._stores.interface import Store


class Observer(Protocol):
    """Called on the event loop. It must not raise, or block.

    ``workflows`` are the call ids of the sub-workflows that the execution has entered.
    """

    def committed(self, operations: int, seconds: float) -> None:
        """A batch is back from the writer."""

    def flushed(
        self,
        execution: Execution,
        began_at: float,
        settled: Sequence[tuple[Called, Settled]],
        exit_reason: ExitReason | None,
        workflows: Container[str],
    ) -> None:
        """An append is on the disk, with the outcomes of these calls."""

    def attempt(
        self,
        execution: Execution,
        call: Called,
        number: int,
        code: Callable[[], Awaitable[Any]],
        workflows: Container[str],
    ) -> Awaitable[Any]:
        """Run one attempt of a step, by awaiting ``code()``."""

    def close(self) -> None:
        """The engine has stopped, and its store is about to close."""


# If set, each engine that opens calls it.
make_observer: Callable[[Store], Observer] | None = None
# If set, it answers for `current_trace`.
find_trace: Callable[[], bytes] | None = None


def current_trace() -> bytes:
    """The trace that an execution which starts now should join, or nothing. Any thread may ask."""
    return b"" if find_trace is None else find_trace()

"""What a run needs from the engine that carries it."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from .._functions.function import AnyFunction, Registry

if TYPE_CHECKING:
    from .._steps.info import Info
    from .run import Run


class Host(Protocol):
    """Nothing here blocks, and nothing here calls back into the run before it returns."""

    registry: Registry

    def now(self) -> float:
        """Unix time on the store's clock."""

    def write_soon(self, run: "Run") -> None:
        """Call `Run.take_append` when the next batch is made, and then `Run.acknowledge`."""

    def wake_at(self, run: "Run", at: float) -> None:
        """Call `Run.on_alarm` at this time, in place of any time given before."""

    def idle(self, run: "Run") -> None:
        """The run has only remote waits left, and gives up its slot."""

    def take_slot(self, run: "Run") -> bool:
        """Give an idle run a slot now or, failing that, call `Run.grant_slot` later."""

    def spawn(self, attempt: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run an attempt of a step in a task that nothing cancels."""

    def invoke(
        self, fn: AnyFunction, info: "Info", args: Any, kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """Call a step's code."""

    def dependency(self, kind: type) -> object | None:
        """The dependency of this type."""

    def stop_process(self, error: BaseException) -> None:
        """Leave the engine's block with this error, which is not a workflow's outcome."""

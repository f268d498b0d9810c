"""The lazy `Call`: its options, and the two ways of making it."""

from collections.abc import Callable, Generator
from typing import Any, Generic, Self, TypeVar

import trio

from .._checks import Duration, check_duration, check_name, check_positive, check_timeout, shown
from .._core.commands import Throttle
from .._functions.retry import Retry
from .._lazy import Builder
from .._records.journal import Kind
from ..scheduling._policy import check_priority
from .branch import Body
from .future import Future
from .workflow import Workflow

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_TARGET = "default"


class Call(Builder, Generic[T_co]):
    """A durable call that has not been made. Await it or `spawn` it, once.

    Options chain, and one that makes no sense for the call raises :exc:`TypeError`. A call that
    is dropped unused gives a :exc:`RuntimeWarning`.
    """

    _options: tuple[str, ...] = ()
    _timeout: float | None = None
    _retry: Retry | None = None
    _priority: int | None = None
    _target = DEFAULT_TARGET
    _throttles: tuple[Throttle, ...] = ()

    _workflow: Workflow
    _kind: Kind
    _name: str

    def timeout(self, duration: Duration, /) -> Self:
        """Raise :exc:`trio.TooSlowError` if the whole call, retries included, takes longer.

        A promise or message that is already there is taken even with 0. On `Context.detach`
        it is the new execution's deadline.
        """
        self._timeout = self._set("timeout", lambda: check_timeout(duration))
        return self

    def retry(self, policy: Retry, /) -> Self:
        """Use this policy, in place of its own, for a step run by `Context.run`."""
        self._retry = self._set("retry", lambda: _check_retry(policy))
        return self

    def priority(self, priority: int, /) -> Self:
        """Set the priority, 0 to 10, for this call and all that it starts."""
        self._priority = self._set("priority", lambda: check_priority(priority))
        return self

    def target(self, name: str, /) -> Self:
        """Have a child execution run on a worker that serves this target."""
        self._target = self._set("target", lambda: check_name(name, "a target"))
        return self

    def throttle(self, name: str, rate: float, per: Duration = 1, cost: float = 1) -> Self:
        """Let a cost of at most ``rate`` start in any ``per``, across all executions.

        It is charged for each attempt of a step, or once for `Context.rpc`. Waiters go by
        priority and may suspend. Chain it again to pass several throttles.
        """

        def check() -> Throttle:
            if any(each.name == name for each in self._throttles):
                raise ValueError(f"throttle {name!r} is given twice; give each rate its own name")
            return Throttle(
                check_name(name, "a throttle's name"),
                check_positive(rate, "rate"),
                check_positive(check_duration(per, "per"), "per"),
                check_positive(cost, "cost"),
            )

        self._throttles = (*self._throttles, self._set("throttle", check))
        return self

    def spawn(self) -> Future[T_co]:
        """Start the call in this branch's innermost open nursery, and give its future.

        A failure cancels nothing. It is raised by awaiting the future or, if nobody does, when
        that nursery closes.
        """
        body, turns = body_of(self), self._workflow.turns
        parent = turns.holder()
        nursery = parent.opened[-1] if parent.opened else parent.nursery
        assert nursery is not None
        id, scope = parent.next_id(), trio.CancelScope()
        branch = nursery.start(body, id, parent.priority, fatal=False, scope=scope)
        if parent.spawned is not None:
            parent.spawned.append(branch)
        return Future(turns, branch)

    def __await__(self) -> Generator[Any, None, T_co]:
        self._use()
        return self._make(None).__await__()

    @property
    def _what(self) -> str:  # type: ignore[override]
        return f"{self._kind} {self._name!r}"

    def _warn(self, never: str = "awaited or spawned") -> None:
        if not self._workflow.closed_early:
            super()._warn(never)

    def _set(self, option: str, check: Callable[[], T]) -> T:
        if option not in self._options:
            self._forgettable = True
            takes = ", ".join(f".{each}()" for each in self._options) or "no options"
            raise TypeError(f".{option}() makes no sense for {self._what}, which takes {takes}")
        return self._option(check)

    def _use(self) -> None:
        if self._used:
            raise RuntimeError(
                f"this call of {self._name!r} has been made already; make a new one, or spawn it "
                "and await the future as often as you like"
            )
        self._used = self._forgettable = True

    async def _make(self, id: str | None) -> T_co:
        """Record the call, under this id or its branch's next, and wait for its outcome."""
        raise NotImplementedError


def _check_retry(policy: object) -> Retry:
    if not isinstance(policy, Retry):
        raise TypeError(f"expected a durable.Retry(on=...), got {shown(policy)}")
    return policy


def body_of(call: Call[Any]) -> Body:
    """Use a call up as the whole of a new branch, whose id it takes."""
    call._use()  # noqa: SLF001
    return lambda branch: call._make(branch.id)


def forgive(call: Call[Any]) -> Call[Any]:
    """Let a call be dropped unused without a warning."""
    call._forgettable = True  # noqa: SLF001
    return call

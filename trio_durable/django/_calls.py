"""What a project's views, steps and tests call."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, overload

from django.db.transaction import atomic

from .._api.decorator import function
from .._appdb.database import StartsWithOptions
from .._checks import Duration
from .._client import Client
from .._functions.function import AnyFunction, Function, definition_of, is_async
from .._steps.attempt import Info
from ._project import DJANGO, is_under_test, project

if TYPE_CHECKING:
    from ..testing._engine import Replacements

P = ParamSpec("P")


def transaction(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a ``def`` step whose changes through Django's ORM take effect exactly once.

    It runs in an atomic block. Its changes commit with its result when it returns, and a call that
    runs again gives that result. If it raises, or its result can't be stored, they are rolled back.
    It may take an :class:`~trio_durable.Info` first. Called directly, it is the plain function in
    an atomic block.

    :param options: Those of :func:`~trio_durable.function`.
    """
    make_step = function(**options)

    def decorate(written: Callable[..., Any]) -> AnyFunction:
        if not inspect.isroutine(written) or isinstance(written, Function) or is_async(written):
            raise TypeError(
                "@transaction takes a plain def, in place of @function, as Django has no async "
                f"transactions; got {written!r}"
            )

        @wraps(written)
        def directly(*args: Any, **kwargs: Any) -> Any:
            with atomic(project().alias):
                return written(*args, **kwargs)

        def by_engine(info: Info, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
            code = partial(written if plain is directly else plain, *args, **kwargs)
            return DJANGO.attempt(definition, info, plain, lambda _: code())

        step: AnyFunction = make_step(written)
        definition = definition_of(step)
        definition.plain, definition.caller = directly, by_engine
        return step

    return decorate if fn is None else decorate(fn)


class Starter(StartsWithOptions):
    """What `with_options` gives. It can be made as a module is imported, and kept."""

    @overload
    def start(
        self, id: str, fn: Function[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None: ...
    @overload
    def start(self, id: str, fn: str, /, *args: Any, **kwargs: Any) -> None: ...
    def start(self, id: str, fn: object, /, *args: Any, **kwargs: Any) -> None:
        """`Engine.start`, if and only if Django's current transaction commits.

        :raises SerializationError: If an argument doesn't fit. Nothing is written.
        :raises StoreError: If the workers have keys, and this process has none.
        """
        project().database.add(
            lambda rows: rows.start(id, fn, args, kwargs, self._options, self._message)
        )


def send(
    id: str, topic: str, value: object, /, *, key: str | None = None, hold: Duration | None = None
) -> None:
    """`Engine.send`, once, if and only if Django's current transaction commits."""
    project().database.add(lambda rows: rows.send(id, topic, value, key, hold))


def resolve(id: str, name: str, value: object, /, *, hold: Duration | None = None) -> None:
    """`Engine.resolve`, if and only if Django's current transaction commits."""
    project().database.add(lambda rows: rows.resolve(id, name, value, hold))


start, with_options = Starter().start, Starter().with_options


def client() -> Client:
    """This process's blocking client, for any thread. Its calls are no part of a transaction.

    Call this each time, since a fork closes the client and the next call opens another.
    In a test it is a client of that test's own store, on which `run_pending` works.
    """
    if not is_under_test():
        return project().client()
    from ._testing import sandbox

    return sandbox.client()


def run_pending(*, advance: Duration | None = None, replace: "Replacements | None" = None) -> None:
    """In a test, run what was started until it finishes or waits for input.

    Time is virtual: sleeps, delays, throttles and the pauses between retries take none. It isn't
    skipped for a workflow that waits for a promise or a message, but all of a test's executions
    share one clock. Steps run inside the test's own transaction, ``def`` steps one at a time. Each
    test has a store of its own, which lasts from call to call.

    :param advance: Instead, let exactly so much time pass, as when a wait for input is to time out.
    :param replace: For each step to replace, a function with the same parameters.
    :raises Blocked: If an execution is blocked.
    :raises NotFound: If one is on the worker's target, and its function isn't listed.
    :raises RuntimeError: Outside a test, where it would use up the rows of the real outbox.
    """
    if not is_under_test():
        raise RuntimeError(
            "run_pending() is for tests, under manage.py test or pytest-django; elsewhere run "
            "manage.py durable_worker"
        )
    from ._testing import sandbox

    sandbox.run_pending(advance, replace)

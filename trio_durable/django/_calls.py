"""What a project's views and tests call."""

from typing import TYPE_CHECKING, Any, ParamSpec, Self, Unpack, overload

from .._api.starts import StartKeywords, StartOptions
from .._checks import Duration
from .._client import Client
from .._functions.function import Function
from ._project import is_under_test, project

if TYPE_CHECKING:
    from ..testing._engine import Replacements

P = ParamSpec("P")


class Starter:
    """What `with_options` gives. It can be made as a module is imported, and kept."""

    def __init__(self, *options: StartKeywords) -> None:
        self._options = options

    def with_options(self, **options: Unpack[StartKeywords]) -> Self:
        """Have `start` apply what the engine chains on `Engine.start`.

        The options are ``priority``, ``timeout``, ``target``, ``delay``, ``tags``, ``reuse`` and
        ``with_message``, which is a topic, a value and, optionally, a key. ``timeout`` and
        ``delay`` count from when a worker carries the start out.
        """
        StartOptions().changed(**options)
        return type(self)(*self._options, options)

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
        database = project().database
        for options in self._options:
            database = database.with_options(**options)
        database.start(id, fn, args, kwargs)

    def send(
        self,
        id: str,
        topic: str,
        value: object,
        /,
        *,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        """`Engine.send`, once, if and only if Django's current transaction commits."""
        project().database.send(id, topic, value, key, hold)

    def resolve(
        self, id: str, name: str, value: object, /, *, hold: Duration | None = None
    ) -> None:
        """`Engine.resolve`, if and only if Django's current transaction commits."""
        project().database.resolve(id, name, value, hold)


_plain = Starter()
start, send, resolve, with_options = _plain.start, _plain.send, _plain.resolve, _plain.with_options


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

    Time is virtual: sleeps, delays and the pauses between retries take none. Steps run inside the
    test's own transaction. Each test has a store of its own, which lasts from call to call.

    :param advance: Instead, let exactly so much time pass, as when a wait for input is to time out.
    :param replace: For each step to replace, a function with the same parameters.
    :raises Blocked: If an execution is blocked.
    :raises RuntimeError: Outside a test, where it would use up the rows of the real outbox.
    """
    if not is_under_test():
        raise RuntimeError(
            "run_pending() is for tests, under manage.py test or pytest-django; elsewhere run "
            "manage.py durable_worker"
        )
    from ._testing import sandbox

    sandbox.run_pending(advance, replace)

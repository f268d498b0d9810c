"""``@transaction``: a step in an atomic block that commits once."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from django.db import connections
from django.db.transaction import atomic

from .._api.decorator import function
from .._appdb.database import admission_of, keys_for
from .._appdb.receipts import TransactionAttempt
from .._functions.function import AnyFunction, Definition, Function, definition_of, is_async
from .._steps.info import Info, attempt_of
from .._values import signature_of
from ._connections import OrmConnector
from ._project import ProjectDatabase, project

# Whether the caller is a transaction step's own code.
_is_inside = ContextVar("inside a transaction step", default=False)


class _WorkersDatabase(type):
    def __instancecheck__(cls, dependency: object) -> bool:
        return isinstance(dependency, ProjectDatabase)


# The reason of a blocked execution quotes this name.
_DATABASE = _WorkersDatabase(
    "ProjectDatabase, which manage.py durable_worker and run_pending() supply", (), {}
)


def transaction(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a ``def`` step whose changes through Django's ORM take effect exactly once.

    It runs in an atomic block. Its changes commit with its result when it returns, and a call that
    runs again gives that result. If it raises, or its result can't be stored, they are rolled back.
    Called directly, it is the plain function in an atomic block.

    :param options: Those of :func:`~trio_durable.function`.
    """
    make_step = function(**options)

    def decorate(plain: Callable[..., Any]) -> AnyFunction:
        if not inspect.isroutine(plain) or isinstance(plain, Function) or is_async(plain):
            raise TypeError(
                "@transaction takes a plain def, in place of @function, as Django has no async "
                f"transactions; got {plain!r}"
            )
        step: AnyFunction = make_step(plain)
        definition = definition_of(step)
        wrap = functools.partial(_once, definition, takes_info=definition.role != "step")
        definition.plain, definition.adapt = wrap(plain), functools.partial(wrap, in_test=True)
        if definition.role == "step":
            # The receipt needs the attempt's `Info`, whether or not the user's function does.
            written = signature_of(plain)
            info = inspect.Parameter("_info", inspect.Parameter.POSITIONAL_ONLY, annotation=Info)
            vars(definition.plain)["__signature__"] = written.replace(
                parameters=[info, *written.parameters.values()]
            )
            definition.role = "step with info"
        return step

    return decorate if fn is None else decorate(fn)


if TYPE_CHECKING:
    transaction = function  # type: ignore[assignment]


def _once(
    step: Definition, plain: Callable[..., Any], *, takes_info: bool, in_test: bool = False
) -> Callable[..., Any]:
    """Wrap a function, so that the engine's call of it has a receipt.

    A test's replacement needs no database.
    """
    if in_test and is_async(plain):
        raise TypeError(f"{step.name} is a transaction, so its replacement must be a plain `def`")

    @functools.wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        info = args[0] if args else None
        # Another step may call this one directly, and hand on its own `Info`.
        if type(info) is not Info or info.function != step.name or _is_inside.get():
            with atomic(project().alias):
                return plain(*args, **kwargs)
        code = functools.partial(plain, *args[0 if takes_info else 1 :], **kwargs)
        if in_test and attempt_of(info).steps.host.find_dependency(_DATABASE) is None:
            return code()
        token = _is_inside.set(True)
        try:
            return _attempt(info, step, code)
        finally:
            _is_inside.reset(token)

    return wrapper


def _attempt(info: Info, step: Definition, code: Callable[[], Any]) -> Any:
    database: Any = attempt_of(info).dependency(_DATABASE)
    connection, store = connections[database.alias], attempt_of(info).steps.host.store
    if connection.in_atomic_block and not database.in_test:
        raise RuntimeError(
            f"step {step.name!r} must commit by itself, but an around_step hook has opened an "
            "atomic block; take that out"
        )
    assert store is not None
    keys = keys_for(database, store)
    attempt = TransactionAttempt(info, step, OrmConnector(connection), keys, lambda _: code())
    return attempt.run(admission_of(database))

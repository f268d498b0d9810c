"""An engine on a throwaway store."""

import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import datetime
from typing import Any

import attrs

from .._api.engine import Engine
from .._api.runtime import open_runtime
from .._commit.writer import Writer
from .._functions.function import AnyFunction, Definition, Function, definition_of
from .._steps.steps import AttemptView
from .._stores.interface import Store
from .._stores.lmdb import LmdbStore
from .._worker.options import Options
from ._clock import trio_wall_clock, without_jumps

Replacements = Mapping[AnyFunction, Callable[..., Any]]


@contextmanager
def throwaway_store(clock: Callable[[], float]) -> Iterator[Store]:
    """A store that never flushes, and is deleted afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="trio-durable-") as path,
        closing(LmdbStore(path, clock=clock, throwaway=True)) as store,
    ):
        yield store


def options_for_tests(
    functions: Iterable[AnyFunction], replace: Replacements | None, options: dict[str, Any]
) -> Options:
    """Settings that swap some steps, and keep virtual time still for those on other threads."""
    settings = Options(functions, **options)

    async def around(attempt: AttemptView, code: Callable[[], Awaitable[Any]]) -> Any:
        in_trio = attempt.fn.on_loop and (attempt.fn.loop or settings.loop) == "trio"
        return await (code() if in_trio else without_jumps(code))

    steps = {definition_of(step): code for step, code in (replace or {}).items()}
    settings.replacements = {step: _stand_in(step, code) for step, code in steps.items()}
    set_intercept(settings, around)
    return settings


def set_intercept(settings: Options, intercept: Any) -> None:
    """MOVED."""
    setattr(settings, "intercept" if hasattr(settings, "intercept") else "around_step", intercept)


def _stand_in(step: Definition, code: Callable[..., Any]) -> Definition:
    if step.role == "workflow":
        raise TypeError(f"{step.name} is a workflow, and only steps can be replaced")
    if isinstance(code, Function):
        other = definition_of(code)
        return attrs.evolve(step, plain=other.plain, role=other.role, loop=other.loop)
    return attrs.evolve(step, plain=code if step.adapt is None else step.adapt(code))


@asynccontextmanager
async def open_test_engine(
    functions: Iterable[AnyFunction] = (),
    *,
    replace: Replacements | None = None,
    start: datetime | None = None,
    **options: Any,
) -> AsyncIterator[Engine]:
    """Open an engine on a throwaway store, whose time is trio's.

    Under pytest-trio's ``autojump_clock`` a sleep of 30 days takes milliseconds.

    :param replace: For each step to replace, a function with the same parameters. The step's
        own types, retry policy and timeout still apply.
    :param start: The aware datetime at which the store's clock begins; by default, now.
    :param options: As for :func:`~trio_durable.open_engine`.
    """
    settings = options_for_tests(functions, replace, options)
    with throwaway_store(trio_wall_clock(start)) as store:
        async with open_runtime(Writer(store), settings) as runtime:
            yield Engine(runtime)

"""An engine on a throwaway store."""

import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import datetime
from typing import Any

from .._api.engine import Engine
from .._api.runtime import open_runtime
from .._commit.writer import Writer
from .._functions.function import AnyFunction, Function, check_function
from .._steps.info import Info
from .._steps.invoke import Invoke, invoke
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


def step_caller(replace: Replacements) -> Invoke:
    """A way to call steps that swaps some, and keeps virtual time still for those in threads."""
    stand_ins = {check_function(step): _stand_in(step, code) for step, code in replace.items()}

    async def call_step(fn: AnyFunction, info: Info, args: Any, kwargs: dict[str, Any]) -> Any:
        fn = stand_ins.get(fn, fn)
        if fn._is_async:
            return await invoke(fn, info, args, kwargs)
        return await without_jumps(lambda: invoke(fn, info, args, kwargs))

    return call_step


def _stand_in(step: AnyFunction, code: Callable[..., Any]) -> AnyFunction:
    if step._role == "workflow":
        raise TypeError(f"{step.name} is a workflow, and only steps can be replaced")
    role = step._role
    if isinstance(code, Function):
        code, role = code._plain, code._role
    return Function(
        code, name=step.name, version=1, role=role, retry=None, timeout=None, deferred=False
    )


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
    settings = Options(functions, **options)
    settings.call_step = step_caller(replace or {})
    with throwaway_store(trio_wall_clock(start)) as store:
        async with open_runtime(Writer(store), settings) as runtime:
            yield Engine(runtime)

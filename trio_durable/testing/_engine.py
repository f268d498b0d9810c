"""An engine on a throwaway store, and stand-ins for steps and for what steps are given."""

import copy
import inspect
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import datetime
from types import MappingProxyType
from typing import Any, TypeVar, cast

import attrs
import cattrs
from typing_extensions import TypeForm

from .._api.engine import Engine, runtime_of
from .._api.runtime import open_runtime
from .._appdb.database import AppDatabase
from .._checks import Duration, check_count, check_timeout, shown
from .._commit.writer import Writer
from .._errors import NotFound
from .._functions.function import AnyFunction, Definition, Function, definition_of, is_async
from .._pool import refuse_unknown_options
from .._portal import call_in_trio
from .._steps.attempt import Attempt, Info
from .._stores.interface import Store
from .._stores.lmdb import LmdbStore
from .._values import Codec
from .._worker.options import Dependencies, Options
from .._workflow.review import review
from ._time import VirtualTime, default_loop, open_from_either

T = TypeVar("T")

Replacements = Mapping[AnyFunction, Callable[..., Any]]


@contextmanager
def throwaway_store(clock: Callable[[], float]) -> Iterator[Store]:
    """A store that never flushes, and is deleted afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="trio-durable-") as path,
        closing(LmdbStore(path, clock=clock, throwaway=True)) as store,
    ):
        yield store


def refuse_set_order(functions: Iterable[AnyFunction]) -> None:
    """Fail a test of code that depends on a set's order, which no run in one process can show."""
    __tracebackhide__ = True
    if reasons := review(functions):
        raise AssertionError("\n".join(reasons))


class _VirtualOptions(Options):
    time: VirtualTime


def options_for_tests(
    functions: Iterable[AnyFunction],
    replace: Replacements | None,
    options: dict[str, Any],
    time: VirtualTime | None = None,
) -> Options:
    """Settings that swap some steps, and have virtual time wait for those that take real time."""
    refuse_unknown_options("a test engine", options, inspect.signature(Options).parameters)
    settings = _VirtualOptions(functions, **options)
    settings.time = time = time or VirtualTime()

    async def intercept(attempt: Attempt, code: Callable[[], Awaitable[Any]]) -> Any:
        in_trio = attempt.fn.on_loop and (attempt.fn.loop or settings.loop) == "trio"
        try:
            return await time.wait_for(f"step {attempt.call.name!r}", code, in_trio=in_trio)
        finally:
            time.look_at_outbox()

    if any(isinstance(each, AppDatabase) for each in settings.dependencies.all):
        settings.dependencies.all.append(time)
    steps = {definition_of(step): code for step, code in (replace or {}).items()}
    settings.replacements = {step: _stand_in(step, code) for step, code in steps.items()}
    settings.intercept = intercept
    return settings


def _stand_in(step: Definition, code: Callable[..., Any]) -> Definition:
    if step.role == "workflow":
        raise TypeError(f"{step.name} is a workflow, and only steps can be replaced")
    if not callable(code):
        raise TypeError(
            f"the replacement of {step.name} must be a function, such as `lambda *_: result`; got "
            f"{shown(code)}"
        )
    if isinstance(code, Function):
        other = definition_of(code)
        return attrs.evolve(
            step, plain=other.plain, role=other.role, loop=other.loop, caller=other.caller
        )
    if step.caller is not None and is_async(code) and not is_async(step.plain):
        raise TypeError(f"{step.name} is a `def` transaction, so its replacement must be one too")
    return attrs.evolve(step, plain=code)


@asynccontextmanager
async def open_test_engine(
    functions: Iterable[AnyFunction] = (),
    *,
    replace: Replacements | None = None,
    start: datetime | None = None,
    **options: Any,
) -> AsyncIterator[Engine]:
    """Open an engine on a throwaway store, in virtual time.

    On trio its time is trio's, so under pytest-trio's ``autojump_clock`` a sleep of 30 days takes
    milliseconds, and a ``def`` or asyncio step holds the clock for up to two seconds. On asyncio,
    time skips while the test awaits a result and no step is running, and async steps run on the
    test's loop.

    :param replace: For each step to replace, a function with the same parameters. The step's
        own types, retry policy and timeout still apply.
    :param start: The aware datetime at which the store's clock begins; by default, now.
    :param options: As for :func:`~trio_durable.open_engine`.
    :raises AssertionError: If a workflow depends on the order of a set.
    """
    time = VirtualTime()
    functions = list(functions) if isinstance(functions, Iterable) else functions
    settings = options_for_tests(functions, replace, default_loop(options), time)
    refuse_set_order(functions)

    @asynccontextmanager
    async def on_trio() -> AsyncIterator[Engine]:
        with throwaway_store(time.clock(start)) as store:
            async with open_runtime(Writer(store), settings) as runtime:
                yield Engine(runtime)

    async with open_from_either(on_trio()) as engine:
        yield engine


async def advance(engine: Engine, duration: Duration) -> None:
    """Move a test engine's time on, and return when all that fell due has run.

    Time waits for a running step. After five real seconds the step is taken to hang, and time goes
    on without it, so that you can test a timeout.
    """
    if (seconds := check_timeout(duration, "duration")) is None:
        raise ValueError("duration must be finite; to wait for the end, await the result")
    runtime = runtime_of(engine) if isinstance(engine, Engine) else None
    if runtime is None or not isinstance(options := runtime.options, _VirtualOptions):
        raise TypeError("only a test engine's time can be moved; open it with open_test_engine")
    await call_in_trio(runtime.batcher.token, lambda: options.time.advance(runtime, seconds))


@attrs.define(eq=False)
class FakeInfo(Info):
    """What `fake_info` gives."""

    id: str
    function: str
    execution_id: str
    attempt: int
    tags: Mapping[str, str]
    _dependencies: Dependencies
    _codec: Codec

    published: list[Any] = attrs.Factory(list)
    """A copy of each value that was published, in order."""

    checkpoints: list[Any] = attrs.Factory(list)
    """A copy of each checkpoint. Append one to imitate an earlier attempt."""

    def dependency(self, kind: TypeForm[T], /) -> T:
        if (found := self._dependencies.find(kind)) is None:
            name = getattr(kind, "__qualname__", kind)
            raise NotFound(f"the step needs a {name}; pass one in fake_info(dependencies=[...])")
        return cast(T, found)

    async def publish(self, value: object, /) -> None:
        self.publish_sync(value)

    async def checkpoint(self, value: object, /) -> None:
        self.checkpoint_sync(value)

    def publish_sync(self, value: object, /) -> None:
        self.published.append(self._storable(value))

    def checkpoint_sync(self, value: object, /) -> None:
        self.checkpoints.append(self._storable(value))

    def _storable(self, value: object) -> object:
        self._codec.encode_untyped(value)
        return copy.deepcopy(value)

    def last_checkpoint(self, type: TypeForm[T], /) -> T | None:
        if not self.checkpoints:
            return None
        data = self._codec.encode_untyped(self.checkpoints[-1])
        return cast(T, self._codec.shape(type).decode(data))

    def check_cancelled(self) -> None:
        pass


def fake_info(
    *,
    id: str | None = None,
    attempt: int = 1,
    dependencies: Iterable[object] | Mapping[Any, object] = (),
    execution_id: str = "test",
    function: str = "step",
    tags: Mapping[str, str] | None = None,
    converter: cattrs.Converter | None = None,
) -> FakeInfo:
    """An :class:`~trio_durable.Info` for calling a step directly, on any loop or none.

    It keeps what was published and checkpointed, and refuses what an engine couldn't store.

    :param id: The idempotency key; by default a new one.
    """
    id, attempt = uuid.uuid4().hex if id is None else id, check_count(attempt, "attempt")
    tags, given = MappingProxyType(dict(tags or {})), Dependencies(dependencies)
    return FakeInfo(id, function, execution_id, attempt, tags, given, Codec(converter))

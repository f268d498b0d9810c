"""`run_pending`: an engine in virtual time, on the test's own connections and a store of its own.

The store must be rolled back when the test's database is. So each use of it leaves a new *stamp* in
the test's transaction, having kept a copy of the store as the previous stamp left it. If the next
use finds an older stamp, it goes back to that copy. If it finds none, another test has begun.
"""

import asyncio
import atexit
import contextlib
import contextvars
import itertools
import math
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import trio
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from .._api.engine import Engine
from .._api.runtime import Runtime, open_runtime
from .._appdb.receipts import name_store
from .._checks import Duration, check_duration
from .._client import Client, client_of
from .._commit.writer import Writer
from .._errors import Blocked, NotFound
from .._inspect.views import Description
from .._pool import open_dependencies
from .._records.execution import FINAL, Status
from .._steps.attempt import Info
from .._steps.loops import run_on_asyncio
from .._stores.lmdb import LmdbStore
from .._stores.lmdb.faults import DATA
from .._stores.lmdb.files import MARKER
from .._worker.options import Options
from ..testing._engine import Replacements, advance, options_for_tests
from ..testing._time import VirtualTime
from ._connections import is_in_thread, lent
from ._project import ProjectDatabase, model, project

# Nothing runs while a test waits for its client, so such a wait would never end.
_CLIENT_WAIT_SECONDS = 2
_MOST_TIMERS = 1000
# Each timer fires a microsecond late, and three sleeps of a day should still end in three days.
_ROUNDING = 0.005

_STAMP = {"call": "", "step": "test"}


class _TestDatabase(ProjectDatabase):
    """Its outbox is read only as the test's clock asks, on the thread of the async ORM."""

    in_test = True

    async def _attach(self, runtime: Runtime) -> None:
        pass

    async def _serve(self, runtime: Runtime) -> None:
        await runtime.batcher.write(name_store)

    async def _catch_up(self, runtime: Runtime) -> None:
        await run_on_asyncio(sync_to_async(self._relay(runtime).catch_up))


class Sandbox:
    """The store of the test that is running, and a client of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_running = False
        # Holds the store, and a copy of it for each earlier stamp.
        self._directory: Path | None = None
        self._open = contextlib.ExitStack()
        self._client: Client | None = None
        self._stamp: str | None = None
        self._time_at: dict[str, float] = {}
        atexit.register(self._delete)

    def client(self) -> Client:
        """A client of the test's store."""
        with self._lock:
            if not self._is_running:
                self._catch_up()
            if self._client is None:
                opening = client_of(self._open_client, **project().load("functions"))
                client = self._open.enter_context(opening)
                self._client = client.with_options(wait=_CLIENT_WAIT_SECONDS)
            return self._client

    @contextlib.asynccontextmanager
    async def _open_client(self) -> AsyncIterator[Engine]:
        options = Options(**project().load("converter", "propagate"))
        async with open_runtime(Writer(self._store), options) as runtime:
            yield Engine(runtime)

    def run_pending(self, duration: Duration | None, replace: Replacements | None) -> None:
        """Run an engine on the test's store."""
        seconds = None if duration is None else check_duration(duration, "advance")
        with self._lock:
            if self._is_running:
                raise RuntimeError("run_pending() is running already; call it from the test only")
            self._catch_up()
            self._is_running = True
        try:
            end = None if seconds is None else self._time.now() + seconds + _ROUNDING
            targets, wrappers = set(project().settings["targets"]), connections.all()
            work = partial(self._work, replace, end, targets, wrappers)
            with _workers_context(wrappers) as context:
                while more := context.run(trio.run, work):
                    targets |= more
        finally:
            self._is_running = False

    async def _work(
        self, replace: Replacements | None, end: float | None, targets: set[str], wrappers: Any
    ) -> set[str]:
        """Run an engine, and give the targets that another would have to serve."""
        settings, database = project().settings, _TestDatabase(project())
        options = project().load("converter", "propagate", "around_step", "functions")
        options["around_step"] = [partial(_sole_use, wrappers), *options["around_step"]]
        # One thread, as the steps share one connection.
        options |= {"loop": settings["loop"], "targets": targets, "threads": 1, "linger": 0}
        async with open_dependencies(settings["dependencies"], settings["loop"], [database]) as it:
            options["dependencies"] = it
            checked = options_for_tests(options.pop("functions"), replace, options, self._time)
            async with open_runtime(Writer(self._store), checked) as runtime:
                return await _pass_time(runtime, end)

    def _catch_up(self) -> None:
        """Bring the store to where the test's transaction is, and leave a new stamp."""
        receipts = model("ReceiptRow").objects.using(project().alias)
        found = receipts.filter(**_STAMP).values_list("run", flat=True).first()
        if found is not None and found == self._stamp:
            self._copy("store", found)
            self._time_at[found] = self._time.now()
        else:
            self._go_back_to(found if found in self._time_at else None)
        self._stamp = uuid.uuid4().hex
        receipts.filter(**_STAMP).delete()
        receipts.create(**_STAMP, run=self._stamp, check_at=timezone.now())

    def _go_back_to(self, stamp: str | None) -> None:
        if stamp is None:
            self._delete()
            self._directory = Path(tempfile.mkdtemp(prefix="trio-durable-"))
        else:
            self._open.close()
            self._copy(stamp, "store")
        assert self._directory is not None
        self._time = _StoppedTime(self._time_at.get(stamp or "", math.floor(time.time())))
        self._store = LmdbStore(self._directory / "store", clock=self._time.now, throwaway=True)
        self._client = None
        self._open.callback(self._store.close)

    def _copy(self, source: str, destination: str) -> None:
        assert self._directory is not None
        shutil.rmtree(self._directory / destination, ignore_errors=True)
        (self._directory / destination).mkdir(0o700)
        for name in DATA, MARKER:
            shutil.copy(self._directory / source / name, self._directory / destination)

    def _delete(self) -> None:
        self._open.close()
        self._time_at.clear()
        if self._directory is not None:
            shutil.rmtree(self._directory, ignore_errors=True)


sandbox = Sandbox()


@contextlib.contextmanager
def _workers_context(wrappers: Sequence[BaseDatabaseWrapper]) -> Iterator[contextvars.Context]:
    """A context with nothing of the test's, in which the async ORM uses these connections."""
    context, stack, lending = contextvars.Context(), contextlib.AsyncExitStack(), lent(wrappers)

    async def enter() -> None:
        await stack.enter_async_context(ThreadSensitiveContext())
        await sync_to_async(lending.__enter__)()
        stack.push_async_callback(sync_to_async(lending.__exit__), None, None, None)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(enter(), context=context)
        try:
            yield context
        finally:
            runner.run(stack.aclose(), context=context)


@contextlib.contextmanager
def _sole_use(wrappers: Sequence[BaseDatabaseWrapper], info: Info) -> Iterator[None]:
    """Give a ``def`` step the test's connections, and hold the async ORM's thread meanwhile."""
    if not is_in_thread():
        yield
        return
    paused, ended = threading.Event(), threading.Event()

    def pause() -> None:
        paused.set()
        ended.wait()

    arguments = asyncio.run, sync_to_async(pause)()
    thread = threading.Thread(target=contextvars.copy_context().run, args=arguments)
    thread.start()
    try:
        paused.wait()
        with lent(wrappers):
            yield
    finally:
        ended.set()
        thread.join()


class _StoppedTime(VirtualTime):
    """A store's time that moves only when it is advanced. Steps still take real time."""

    def __init__(self, start: float) -> None:
        super().__init__()
        self._start = start

    def now(self) -> float:
        return self._start + self._skipped


async def _pass_time(runtime: Runtime, end: float | None) -> set[str]:
    """Go on to ``end`` or, with none, while work waits for time. Give the targets that lack."""
    engine, now = Engine(runtime), runtime.batcher.store.now
    listed = {route.function for route in runtime.options.routes}
    await advance(engine, 0)
    for count in itertools.count():
        ids = [each.id async for each in engine.executions() if each.status not in FINAL]
        unfinished = [await (await engine.get(id)).describe() for id in ids]
        if more := {each.target for each in unfinished}.difference(runtime.options.targets):
            return more
        for each in unfinished:
            if each.status is Status.BLOCKED:
                raise Blocked(f"execution {each.id!r} is blocked: {each.blocked_reason}")
            if each.function not in listed and each.target in project().settings["targets"]:
                raise NotFound(
                    f"no worker would run execution {each.id!r}; add {each.function} to the list "
                    "in TRIO_DURABLE['functions']"
                )
        due = min(runtime.timers.next_due, end or math.inf)
        if due == math.inf or not (now() < end if end else _waits_for_time(unfinished, now())):
            break
        if end is None and count == _MOST_TIMERS:
            raise RuntimeError(
                f"after {count:,} timers there is no end; to test a workflow that goes on for "
                "ever, give run_pending(advance=...) a duration"
            )
        await advance(engine, max(0, due - now()))
    return set()


def _waits_for_time(executions: Sequence[Description], now: float) -> bool:
    """Whether any has work that only time holds up. A sleep beside a wait for input is a limit."""
    parents = {each.id: each.parent_id for each in executions}
    need_input: set[str | None] = set()
    for each in executions:
        id: str | None = each.id
        if any(call.kind in ("promise", "receive") for call in each.waiting_for):
            while id is not None:
                need_input.add(id)
                id = parents.get(id)
    return any(
        each.starts_at.timestamp() > now
        # No step is running, so this one waits for its retry or for a throttle.
        or any(call.kind == "step" for call in each.waiting_for)
        or (each.id not in need_input and any(call.kind == "sleep" for call in each.waiting_for))
        for each in executions
    )

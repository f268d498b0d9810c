"""One run of a workflow on a fresh store, with at most one crash in it."""

import functools
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, NamedTuple

import outcome
import trio
import trio.testing

from .._api.engine import Engine
from .._api.runtime import Runtime, open_runtime
from .._commit.batch import Batch
from .._commit.batcher import Batcher
from .._commit.writer import Member, Writer
from .._errors import Blocked
from .._functions.function import AnyFunction, Function
from .._inspect.history import History
from .._inspect.inspector import Inspector
from .._inspect.views import history
from .._records.execution import FINAL, Route, Status
from .._steps.steps import AttemptView, Intercept
from .._stores.interface import Store
from .._transitions.find import Filter
from .._worker.options import Options
from ._engine import Replacements, options_for_tests, refuse_set_order, throwaway_store
from ._time import VirtualTime

Drive = Callable[[Engine, str], Awaitable[object]]


class Point(NamedTuple):
    """Where the process dies: just before a commit reaches the disk, or just after."""

    commit: int
    after: bool

    def __str__(self) -> str:
        return f"{'after' if self.after else 'before'} commit {self.commit}"


class Stuck(AssertionError):
    """The workflow can't reach its end. The message says why."""


class WouldBlock(Blocked, Stuck):
    """A test fails with it, where an engine would block."""


class Subject:
    """A workflow under test, and what has been learned of the children that it starts."""

    def __init__(
        self,
        workflow: AnyFunction,
        args: tuple[Any, ...],
        functions: list[AnyFunction],
        replace: Replacements | None,
        drive: Drive | None,
        options: dict[str, Any],
    ) -> None:
        self.workflow = workflow
        self.args = args
        self._replace = replace
        self.drive = drive
        self.functions = dict.fromkeys([workflow, *functions])
        self._targets = {"default", *options_for_tests((), None, options).targets}
        self._options = options

    def client_options(self, time: VirtualTime) -> Options:
        """The settings of the engine that starts the workflow, and that ``drive`` is given."""
        shared = self._options.keys() & {"converter", "propagate"}
        return options_for_tests((), None, {name: self._options[name] for name in shared}, time)

    def options(self, linger: float, time: VirtualTime | None = None) -> Options:
        """The settings of a worker that serves everything known so far."""
        given: dict[str, Any] = {"linger": linger} | self._options | {"targets": self._targets}
        options = options_for_tests(self.functions, self._replace, given, time)
        refuse_set_order(self.functions)
        options.warns_of_unlisted = False  # The next worker will list them.
        bind = options.registry.bind

        def learning_bind(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            bound = bind(fn, args, kwargs)
            if isinstance(fn, Function):
                self.functions.setdefault(fn)
            return bound

        options.registry.bind = learning_bind  # type: ignore[method-assign, assignment]
        return options

    def serve(self, route: Route) -> None:
        """Have the next worker take the executions on a route."""
        if not any(fn.name == route.function for fn in self.functions):
            raise Stuck(f"it starts {route.function!r} by name; pass that in functions=[...]")
        self._targets.add(route.target)


class _Tripwire(Writer):
    """Tells its round of each commit."""

    def __init__(self, store: Store, round: "Round") -> None:
        super().__init__(store)
        self.client: Member | None = None
        self._round = round

    def submit(self, member: Member, batch: Batch) -> None:
        round = self._round
        # Claims, and the test's own writes, hold nothing that the workflow did.
        counted = bool(batch.ids) and member is not self.client
        round.commits += counted
        dies = counted and round.point is not None and round.point.commit == round.commits
        if dies and round.point is not None and not round.point.after:
            # Nothing is written, but a runtime that is still opening waits for an answer.
            batch.results = [None] * len(batch.operations)
            member.committed(batch, set(), True)
        else:
            super().submit(member, batch)
        if dies:
            assert isinstance(member, Batcher)
            round.crash(member)
        round.activity.set()


class Round:
    """After `run`, its attributes say what happened."""

    def __init__(
        self, subject: Subject, id: str, point: Point | None, seed: int, start: datetime | None
    ) -> None:
        self.id = id
        self.point = point
        self.commits = 0
        self.runtime: Runtime | None = None
        self.activity = trio.Event()
        # The history as the crash left it, and as it ended.
        self.at_crash: History | None = None
        self.at_end: History | None = None
        # How often each attempt of a step began, by execution, call id, name and attempt.
        self.attempts: Counter[tuple[str, str, str, int]] = Counter()
        self._subject = subject
        # The same in every round, so that a commit's number means much the same in each.
        self._random = random.Random(seed)
        self._driving = False
        self._time = VirtualTime()
        self._now = self._time.clock(start)

    async def run(self) -> outcome.Outcome[Any]:
        """The workflow's result or exception.

        :raises Stuck: If it has neither.
        """
        with throwaway_store(self._now) as self._store:
            writer = _Tripwire(self._store, self)
            async with open_runtime(writer, self._subject.client_options(self._time)) as runtime:
                writer.client, client = runtime.batcher, Engine(runtime)
                handle = await client.start(self.id, self._subject.workflow, *self._subject.args)
                try:
                    await self._work_and_drive(writer, client)
                finally:
                    self.at_end = self._history()
                ended: outcome.Outcome[Any] = await outcome.acapture(handle.result)
        return ended

    def crash(self, batcher: Batcher) -> None:
        """Kill the worker on a batcher."""
        self.at_crash = self._history()
        if self.runtime is not None and self.runtime.batcher is batcher:
            self.runtime.halt()
        else:
            batcher.contributor = None  # It is still opening: mute it now, and halt it once open.

    def _history(self) -> History:
        return self._store.read(lambda reader: history(reader, self.id))

    async def _work_and_drive(self, writer: Writer, client: Engine) -> None:
        async def drive(script: Drive) -> None:
            await script(client, self.id)
            self._driving = False
            self.activity.set()

        try:
            async with trio.open_nursery() as nursery:
                if self._subject.drive is not None:
                    self._driving = True
                    nursery.start_soon(drive, self._subject.drive)
                while not await self._work(writer):
                    # So that code which reads a virtual clock sees another time as well.
                    if isinstance(clock := trio.lowlevel.current_clock(), trio.testing.MockClock):
                        clock.jump(0.001)
                while self._driving:
                    await self._next_activity()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _work(self, writer: Writer) -> bool:
        """Run one worker, and say whether it saw the end."""
        options = self._subject.options(self._random.choice([0, 5]), self._time)
        options.intercept = functools.partial(self._intercept, options.intercept)
        ended = False
        async with open_runtime(writer, options) as self.runtime:
            self._time.worker = self.runtime
            if self.runtime.batcher.contributor is None:
                self.runtime.halt()
            ended = await self._watch(self.runtime)
        return ended

    async def _watch(self, runtime: Runtime) -> bool:
        assert runtime.worker is not None
        while True:
            await trio.testing.wait_all_tasks_blocked()
            self.activity = trio.Event()
            async for each in Inspector(runtime.batcher).records(Filter(status=Status.BLOCKED)):
                which = "it" if each.id == self.id else f"its child {each.function!r}"
                raise WouldBlock(f"{which} is blocked: {each.blocked_reason}")
            async for each in Inspector(runtime.batcher).records(Filter(status=Status.QUEUED)):
                if each.route not in runtime.options.routes:
                    self._subject.serve(each.route)
                    return False
            handle = await Engine(runtime).get(self.id)
            if await handle.status() in FINAL:
                return True
            # A step or a timer may have ended during those reads, with its write still to come.
            await trio.testing.wait_all_tasks_blocked()
            working = any(claim.has_running_steps for claim in runtime.worker.claims.values())
            if self.activity.is_set():
                continue
            if self._driving or working:
                await self.activity.wait()
            elif not self._time.skip_to_next_timer(runtime):
                raise Stuck(
                    "it waits for something that never comes. Settle its promises and send its "
                    "messages in drive=, an async function of the engine and the id"
                )

    async def _next_activity(self) -> None:
        self.activity = trio.Event()
        await self.activity.wait()

    async def _intercept(
        self, inner: Intercept | None, attempt: AttemptView, code: Callable[[], Awaitable[Any]]
    ) -> Any:
        # Steps that run side by side then end in an order that varies with the seed.
        for _ in range(self._random.choice([0, 0, 3, 9, 20])):
            await trio.lowlevel.cancel_shielded_checkpoint()
        self.attempts[attempt.execution.id, attempt.call.id, attempt.call.name, attempt.number] += 1
        assert inner is not None
        try:
            return await inner(attempt, code)
        finally:
            self.activity.set()

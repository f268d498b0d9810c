"""Running a workflow to its end: once, or with a crash at every commit."""

import functools
import inspect
import itertools
import reprlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from random import Random
from typing import Any, NamedTuple, TypeVar

import attrs
import outcome
import trio
import trio.testing

from .._api.engine import Engine
from .._api.runtime import Runtime, open_runtime
from .._commit.batcher import Batcher
from .._commit.writer import Batch, Member, Writer
from .._errors import Blocked
from .._functions.function import AnyFunction, Function, check_function, definition_of
from .._inspect.history import History, records_of
from .._inspect.inspector import Inspector
from .._inspect.views import history
from .._portal import running_asyncio_loop
from .._records.execution import FINAL, Route, Status
from .._records.journal import Finished, OutcomeKind
from .._records.requests import Block, Finish
from .._steps.attempt import Attempt
from .._steps.loops import run_on_asyncio
from .._steps.steps import Intercept
from .._stores.interface import Store
from .._transitions.basics import existing
from .._transitions.find import Filter
from .._values import plain, same_plain
from .._worker.options import Options
from .._workflow.execute import dry_replay
from ._engine import Replacements, options_for_tests, refuse_set_order, throwaway_store
from ._time import VirtualTime, call_from_either, default_loop

T = TypeVar("T")

_Hook = Callable[..., object] | None
Drive = Callable[[Engine, str], Awaitable[object]]

_CALLS_SHOWN = 20

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100

_ids = itertools.count(1)


class Point(NamedTuple):
    """Where the process dies: just before a commit reaches the disk, or just after."""

    commit: int
    after: bool

    def __str__(self) -> str:
        return f"{'after' if self.after else 'before'} commit {self.commit}"


class Failed(AssertionError):
    """The workflow fails its test. The message says why."""


class WouldBlock(Blocked, Failed):
    """A test fails with it, where an engine would block."""


@attrs.define
class Subject:
    """A workflow under test, and what has been learned of the children that it starts."""

    workflow: AnyFunction
    args: tuple[Any, ...]
    drive: Drive | None
    start: datetime | None
    _functions: list[AnyFunction]
    _replace: Replacements | None
    _options: dict[str, Any]
    _targets: set[str] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._functions = list(dict.fromkeys([check_function(self.workflow), *self._functions]))
        self._targets = {"default", *options_for_tests((), None, self._options).targets}

    def client_options(self, time: VirtualTime) -> Options:
        """The settings of the engine that starts the workflow, and that ``drive`` is given."""
        shared = self._options.keys() & {"converter", "propagate"}
        return options_for_tests((), None, {name: self._options[name] for name in shared}, time)

    def options(self, linger: float, time: VirtualTime | None = None) -> Options:
        """The settings of a worker that serves everything known so far."""
        given: dict[str, Any] = {"linger": linger} | self._options | {"targets": self._targets}
        options = options_for_tests(self._functions, self._replace, given, time)
        refuse_set_order(self._functions)
        options.warns_of_unlisted = False  # The next worker will list them.
        bind = options.registry.bind

        def learning_bind(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            bound = bind(fn, args, kwargs)
            if isinstance(fn, Function) and fn not in self._functions:
                self._functions.append(fn)
            return bound

        options.registry.bind = learning_bind  # type: ignore[method-assign, assignment]
        return options

    def serve(self, route: Route) -> None:
        """Have the next worker take the executions on a route."""
        if not any(fn.name == route.function for fn in self._functions):
            raise Failed(f"it starts {route.function!r} by name; pass that in functions=[...]")
        self._targets.add(route.target)


class _Tripwire(Writer):
    """Counts a round's commits, and has the worker die at one."""

    client: Member | None = None

    def __init__(self, store: Store, round: "Round") -> None:
        super().__init__(store)
        self._round = round

    def submit(self, member: Member, batch: Batch) -> None:
        round = self._round
        # Claims, and the test's own writes, hold nothing that the workflow did.
        counted = bool(batch.ids) and member is not self.client
        round.commits += counted
        if counted and round.point == Point(round.commits, after=False):
            # Nothing is written, but a runtime that is still opening waits for an answer.
            batch.results = [None] * len(batch.operations)
            member.committed(batch, set(), True)
        else:
            super().submit(member, batch)
        if counted and round.point and round.point.commit == round.commits:
            assert isinstance(member, Batcher)
            round.crash(member)
        round.activity.set()


@attrs.define(slots=False)
class Round:
    """A run of a workflow on a fresh store, with at most one crash. It keeps what happened."""

    _subject: Subject
    id: str
    point: Point | None
    # Seeded alike in every round, so that a commit's number means much the same in each.
    _random: Random
    commits: int = 0
    activity: trio.Event = attrs.Factory(trio.Event)
    # The history as the crash left it, and as it ended.
    at_crash: History | None = None
    at_end: History | None = None
    # How often each attempt of a step began, by execution, call id, name and attempt.
    attempts: Counter[tuple[str, str, str, int]] = attrs.Factory(Counter)
    _time: VirtualTime = attrs.Factory(VirtualTime)
    _driving: bool = False

    async def run(self) -> outcome.Outcome[Any]:
        """The workflow's result or exception.

        :raises Failed: If it has neither.
        """
        with throwaway_store(self._time.clock(self._subject.start)) as self._store:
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
        if (worker := self._time.worker) is not None and worker.batcher is batcher:
            worker.halt()
        else:
            batcher.contributor = None  # It is still opening: mute it now, and halt it once open.

    def _history(self) -> History:
        return self._store.read(lambda reader: history(reader, existing(reader, self.id)))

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
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _work(self, writer: Writer) -> bool:
        """Run one worker, and say whether it saw the end."""
        options = self._subject.options(self._random.choice([0, 5]), self._time)
        options.intercept = functools.partial(self._intercept, options.intercept)
        ended = False
        async with open_runtime(writer, options) as self._time.worker:
            if self._time.worker.batcher.contributor is None:
                self._time.worker.halt()
            ended = await self._watch(self._time.worker)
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
            await self._time.read_outbox(runtime)
            # A step or a timer may have ended during those reads, with its write still to come.
            await trio.testing.wait_all_tasks_blocked()
            working = any(claim.has_running_steps for claim in runtime.worker.claims.values())
            if self.activity.is_set():
                continue
            if self._driving or working:
                await self.activity.wait()
            elif not self._time.skip_to_next_timer(runtime):
                raise Failed(
                    "it waits for something that never comes. Settle its promises and send its "
                    "messages in drive=, an async function of the engine and the id"
                )

    async def _intercept(
        self, inner: Intercept | None, attempt: Attempt, code: Callable[[], Awaitable[Any]]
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


def run(
    workflow: Function[..., T],
    /,
    *args: Any,
    replace: Replacements | None = None,
    drive: Drive | None = None,
    functions: Iterable[AnyFunction] = (),
    start: datetime | None = None,
    **options: Any,
) -> T:
    """Run a workflow in virtual time, and give its result or raise its exception. It blocks.

    Its arguments go by position, and the options are those of `crash_test`. For async steps that
    are written for asyncio, pass ``loop="asyncio"``, where ``drive`` then runs too.

    :raises AssertionError: If the workflow can't finish. If it blocks, that is also a
        :exc:`~trio_durable.Blocked`.
    """
    __tracebackhide__ = True
    if trio.lowlevel.in_trio_run() or running_asyncio_loop() is not None:
        raise RuntimeError("run() blocks, so it is for plain tests; here, use open_test_engine")
    if options.get("loop") == "asyncio":
        drive = _on_asyncio(drive)
    subject = Subject(workflow, args, drive, start, list(functions), replace, options)
    try:
        ended: outcome.Outcome[T] = trio.run(
            Round(subject, f"test-{next(_ids)}", None, Random(0)).run
        )
    except Failed as failure:
        raise type(failure)(f"{workflow.name} can't finish: {failure}") from None
    return ended.unwrap()


async def crash_test(
    workflow: AnyFunction,
    /,
    *args: Any,
    check: Callable[[Any], object] | None = None,
    seed: int = 0,
    setup: Callable[[], object] | None = None,
    drive: Drive | None = None,
    functions: Iterable[AnyFunction] = (),
    replace: Replacements | None = None,
    start: datetime | None = None,
    **options: Any,
) -> int:
    """Crash a workflow just before and just after each commit, and say how many crashes that was.

    Each crash is a round of its own, with a fresh store and id, in which a new engine recovers
    the workflow and finishes it. The first round has no crash. Steps really run. Durable sleeps
    take no time, unless a step or ``drive`` is running meanwhile.

    :param check: Called after each round with the result or, if the workflow failed, with its
        exception. It fails the test by raising or by returning False. It may be async.
    :param seed: Varies the order in which steps end, and whether the workflow suspends.
    :param setup: Called before each round, to reset your fakes. It may be async.
    :param drive: ``async def drive(engine, id)``, run beside each round as the outside world:
        it settles promises and sends messages. It doesn't crash.
    :param functions: Those that the workflow starts by name.
    :param replace: As for `open_test_engine`.
    :param start: As for `open_test_engine`.
    :param options: As for :func:`~trio_durable.open_engine`, such as ``dependencies``.
    :raises AssertionError: Naming the crash and the seed, if replay diverges, ``check`` fails,
        or the workflow can't finish. With no ``check``, also if the workflow raises.
    """
    __tracebackhide__ = True
    if not trio.lowlevel.in_trio_task():
        check, setup, drive = _on_asyncio(check), _on_asyncio(setup), _on_asyncio(drive)
    subject = Subject(workflow, args, drive, start, list(functions), replace, default_loop(options))
    return await call_from_either(lambda: _all_rounds(subject, check, setup, seed))


def _on_asyncio(hook: _Hook) -> Callable[..., Awaitable[object]] | None:
    if hook is None:
        return None
    return lambda *args: run_on_asyncio(functools.partial(_call, hook, *args))


async def _all_rounds(subject: Subject, check: _Hook, setup: _Hook, seed: int) -> int:
    __tracebackhide__ = True
    crashes = most_commits = 0
    points = (Point(commit, after) for commit in itertools.count(1) for after in (False, True))
    for point in itertools.chain([None], points):
        round = Round(subject, f"crash-test-{next(_ids)}", point, Random(seed))
        await _call(setup)
        try:
            await _judge(await round.run(), check)
            await _replay_finished(subject, round)
        except Failed as failure:
            raise AssertionError(_report(subject, round, seed, str(failure))) from failure.__cause__
        if round.at_crash is not None:
            crashes += 1
            continue
        most_commits = max(most_commits, round.commits)
        if point is not None and point.commit > most_commits:
            break
    return crashes


async def _call(hook: _Hook, *args: object) -> object:
    answer = None if hook is None else hook(*args)
    return await answer if inspect.isawaitable(answer) else answer


async def _judge(ended: outcome.Outcome[Any], check: _Hook) -> None:
    try:
        result = ended.unwrap()
    except Exception as error:
        if check is None:
            advice = "If it is meant to, pass a check=, which gets it"
            raise Failed(f"it raised {error!r}. {advice}") from error
        result = error
    called = f"check({_short.repr(result)})"
    try:
        answer = await _call(check, result)
    except Exception as error:
        raise Failed(f"{called} raised {type(error).__name__}: {error}") from error
    if answer is False:
        raise Failed(f"{called} returned False")


async def _replay_finished(subject: Subject, round: Round) -> None:
    assert round.at_end is not None
    options, fn = subject.options(0), definition_of(subject.workflow)
    execution, journal = records_of(round.at_end)
    exit_reason = await dry_replay(options.registry, fn, execution, journal, options.contexts)
    if isinstance(exit_reason, Block):
        raise Failed(f"a replay of its finished history diverged: {exit_reason.reason}")
    last = journal[-1]
    if (
        isinstance(last, Finished)
        and isinstance(exit_reason, Finish)
        and last.ending is exit_reason.ending is OutcomeKind.VALUE
        and not same_plain(last.data, exit_reason.data)
    ):
        raise Failed(
            f"it returned {_short.repr(plain(last.data))}, and a replay of the same history "
            f"returned {_short.repr(plain(exit_reason.data))}. Workflow code must get times and "
            "random values from ctx.now(), ctx.random() and ctx.uuid(), and all else from steps"
        )


def _report(subject: Subject, round: Round, seed: int, problem: str) -> str:
    when = "with no crash" if round.at_crash is None else f"on a crash {round.point}"
    lines = [f"{subject.workflow.name} failed {when} (seed={seed}):", f"  {problem}"]
    if round.at_crash is not None:
        lines += ["", "On the disk at the crash:", *_calls(round.at_crash)]
    if repeated := [(key, count) for key, count in round.attempts.items() if count > 1]:
        lines += ["", "In flight at the crash, and so run again:"]
        for (execution, call, name, _), count in repeated[:_CALLS_SHOWN]:
            where = "" if execution == round.id else " of a child execution"
            lines.append(f"  {name}, call {call}{where}, ran {count} times")
        lines.append("A step with an outside effect should pass info.id as its idempotency key.")
    if round.at_end is not None:
        lines += ["", "At the end:", *_calls(round.at_end)]
    return "\n".join(lines)


def _calls(history: History) -> list[str]:
    lines = [f"  ({len(history) - _CALLS_SHOWN} earlier calls)"] * (len(history) > _CALLS_SHOWN)
    for call in history[-_CALLS_SHOWN:]:
        line = f"  {call.id:<8} {call.kind} {call.function}"
        if call.arguments:
            line += f" {_short.repr(call.arguments)}"
        line += f": {call.state}"
        if call.error is not None:
            line += f", {call.error.type}: {call.error.message[:200]}"
        elif call.state == "resolved":
            line += f", {_short.repr(call.result)}"
        lines.append(line)
    return lines or ["  (no calls)"]

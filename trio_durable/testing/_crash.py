"""Running a workflow to its end: once, or with a crash at every commit."""

import functools
import inspect
import itertools
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, TypeVar

import outcome
import trio

from .._functions.function import AnyFunction, Function, check_function, definition_of
from .._inspect.history import History, records_of
from .._portal import running_asyncio_loop
from .._records.journal import Finished, OutcomeKind
from .._records.requests import Block, Finish
from .._steps.loops import run_on_asyncio
from .._values import plain, same_plain
from .._workflow.dry_replay import dry_replay
from ._engine import Replacements
from ._round import Drive, Point, Round, Stuck, Subject
from ._time import call_from_either, default_loop

T = TypeVar("T")

_CALLS_SHOWN = 20

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100

_ids = itertools.count(1)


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
    subject = Subject(check_function(workflow), args, list(functions), replace, drive, options)

    async def once() -> outcome.Outcome[T]:
        return await Round(subject, f"test-{next(_ids)}", None, 0, start).run()

    try:
        ended = trio.run(once)
    except Stuck as stuck:
        raise type(stuck)(f"{workflow.name} can't finish: {stuck}") from None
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
    options = default_loop(options)
    subject = Subject(check_function(workflow), args, list(functions), replace, drive, options)
    return await call_from_either(lambda: _all_rounds(subject, check, setup, seed, start))


def _on_asyncio(hook: Callable[..., object] | None) -> Callable[..., Awaitable[object]] | None:
    if hook is None:
        return None
    return lambda *args: run_on_asyncio(functools.partial(_call, hook, *args))


async def _all_rounds(
    subject: Subject,
    check: Callable[[Any], object] | None,
    setup: Callable[[], object] | None,
    seed: int,
    start: datetime | None,
) -> int:
    __tracebackhide__ = True
    crashes = most_commits = 0
    for point in _points():
        round = Round(subject, f"crash-test-{next(_ids)}", point, seed, start)
        await _call(setup)
        if (problem := await _problem(subject, round, check)) is not None:
            raise AssertionError(_report(subject, round, seed, problem[0])) from problem[1]
        if round.at_crash is not None:
            crashes += 1
            continue
        most_commits = max(most_commits, round.commits)
        if point is not None and point.commit > most_commits:
            break
    return crashes


def _points() -> Iterator[Point | None]:
    yield None
    for commit in itertools.count(1):
        yield from (Point(commit, after=False), Point(commit, after=True))


async def _call(hook: Callable[..., object] | None, *args: object) -> object:
    answer = None if hook is None else hook(*args)
    return await answer if inspect.isawaitable(answer) else answer


async def _problem(
    subject: Subject, round: Round, check: Callable[[Any], object] | None
) -> tuple[str, BaseException | None] | None:
    """Run a round, and give what went wrong with the exception behind it."""
    try:
        ended = await round.run()
    except Stuck as stuck:
        return str(stuck), None
    if isinstance(ended, outcome.Error):
        result = ended.error
        if not isinstance(result, Exception):
            raise result
        if check is None:
            return f"it raised {result!r}. If it is meant to, pass a check=, which gets it", result
    else:
        result = ended.unwrap()
    try:
        if await _call(check, result) is False:
            return f"check({_short.repr(result)}) returned False", None
    except Exception as error:
        return f"check({_short.repr(result)}) raised {type(error).__name__}: {error}", error
    assert round.at_end is not None
    difference = await _replay_difference(subject, round.at_end)
    return None if difference is None else (difference, None)


async def _replay_difference(subject: Subject, history: History) -> str | None:
    options, fn = subject.options(0), definition_of(subject.workflow)
    execution, journal = records_of(history)
    exit_reason = await dry_replay(options.registry, fn, execution, journal, options.contexts)
    if isinstance(exit_reason, Block):
        return f"a replay of its finished history diverged: {exit_reason.reason}"
    last = journal[-1]
    if (
        isinstance(last, Finished)
        and isinstance(exit_reason, Finish)
        and last.ending is exit_reason.ending is OutcomeKind.VALUE
        and not same_plain(last.data, exit_reason.data)
    ):
        return (
            f"it returned {_short.repr(plain(last.data))}, and a replay of the same history "
            f"returned {_short.repr(plain(exit_reason.data))}. Workflow code must get times and "
            "random values from ctx.now(), ctx.random() and ctx.uuid(), and all else from steps"
        )
    return None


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

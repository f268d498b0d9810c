"""An asyncio workflow, as a part of its run.

Its branch runs a `ReplayLoop` within its own turn. Each durable call and each timer of the loop's
tasks becomes a child branch, whose end is delivered to the loop. So one thing runs at a time, and
the journal's order decides the rest, as for any workflow.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import math
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, TypeVar

import trio

from .._checks import check_count
from .._core.recorder import Unwind
from .._errors import ExecutionCancelled, leaves
from .._functions.function import Definition, Function, is_async
from .._records.journal import Called, Kind
from .._values import plain
from . import checks, hazards
from .asyncio_loop import FROM_OUTSIDE, ReplayLoop, ReplayTask, Stoppable
from .calls import Call, ValueCall, body_of, forgive, local_call
from .context import Context
from .groups import Compensation, taking, undo_all
from .scopes import NO_RESULT, BranchNursery, ContinueAsNew, DeadlineScope, Future, is_outcome
from .turns import ROOT_BRANCH, Body, Branch, ParkingLot
from .workflow import Workflow

T = TypeVar("T")

# The loop runs this many rounds before other executions get a chance.
_ROUNDS = 100
# Code that is still busy after this many such runs is taken to be polling for an outcome.
_BUSY_RUNS = 100
_FIRST_PAUSE_SECONDS = 0.005

# The id under which the journal keeps the time at which the loop began.
_BEGAN = "loop"

_TRIO_SCOPE = (
    "{name!r} is an asyncio workflow, and waits inside one of trio's cancel scopes or nurseries; "
    "use asyncio.timeout or asyncio.TaskGroup"
)

# Closing one of these would only set its code going again.
_abandoned: list[object] = []


async def run_asyncio(
    workflow: Workflow,
    root: Definition,
    fn: Definition,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Run a workflow's body on a loop of its own. ``root`` is the execution's function."""
    async with BranchNursery(workflow, "bare") as nursery:
        body = AsyncioBody(workflow, nursery, fn.name)
        context = AsyncioContext(body, root)
        return await body.run(lambda: fn.plain(context, *args, **kwargs))


def current_body() -> "AsyncioBody | None":
    """The asyncio workflow whose code is calling, if there is one."""
    return None if (workflow := checks.running()) is None else workflow.asyncio_loop


class AsyncioBody:
    """Joins a loop to a run. `run` and what it calls are trio code; the rest is for the tasks."""

    main: ReplayTask[Any]

    def __init__(self, workflow: Workflow, nursery: BranchNursery, name: str) -> None:
        self.workflow = workflow
        self.branch = workflow.turns.holder()
        assert isinstance(workflow.context, Context)
        self.context = workflow.context
        began = workflow.run.journal.time
        if self.branch.id == ROOT_BRANCH:
            # The time of the start won't do, as the execution may have waited in the queue since.
            began = float(workflow.recorder.first(_BEGAN, repr(workflow.calls.now()).encode()))
        self.loop = ReplayLoop(workflow, self.branch.id, began, self._start_timer)  # type: ignore[abstract]
        self._name = name
        self._nursery = nursery
        # Those of the child branches that have not ended.
        self._scopes: dict[trio.CancelScope, None] = {}
        self._spawned: list[ReplayTask[Any]] = []
        self._cancelled = False

    @property
    def closed(self) -> bool:
        """Whether the run is closed, so that the code must leave."""
        return self.workflow.turns.closed

    # The workflow's own branch.

    async def run(self, code: Callable[[], Any]) -> Any:
        """Run the code as the loop's main task, and give its outcome."""
        self.loop.deliver(self._begin, code)
        try:
            await self._run_loop()
        except BaseException as error:
            if not self.closed:
                self.workflow.exited(error)
            await self._unwind()
            raise Unwind from None
        for scope in list(self._scopes):
            scope.cancel()
        try:
            return self.main.result()
        except BaseException as error:
            failure = _without_cancellation(error)
        if failure is not None:
            raise failure
        await self.workflow.turns.enter()  # It raises trio's own cancellation, if that was why.
        raise ExecutionCancelled(f"{self._name!r} awaited a task that was cancelled")

    def _begin(self, code: Callable[[], Any]) -> None:
        self.main = self.loop.start(self._whole(code), self.branch.id)

    async def _run_loop(self) -> None:
        turns, busy_runs, pauses = self.workflow.turns, 0, 0
        while True:
            if not self._cancelled and trio.current_effective_deadline() == -math.inf:
                self._cancelled = True
                self.deliver(lambda: self.main.cancel())
            busy = await self._run_tasks()
            if self.main.done():
                return
            busy_runs = busy_runs + 1 if busy and self._scopes else 0
            if not busy:
                pauses = 0
                await turns.park(self.branch, self)
            elif busy_runs < _BUSY_RUNS:
                await turns.maybe_yield(self.branch)
            else:
                # Outcomes come only while this branch waits, and when it did must be on record.
                busy_runs, pauses = 0, pauses + 1
                sleep = self.context.sleep(_FIRST_PAUSE_SECONDS * pauses**2)
                pause = self._start(body_of(sleep), self.loop.next_id())
                await turns.park(self.branch, self)
                pause.cancel()

    async def _run_tasks(self) -> bool:
        """Let the loop run, and see that its tasks have left nothing of trio's open."""
        task = trio.lowlevel.current_task()
        nurseries = len(task.child_nurseries)
        probe = trio.CancelScope(shield=True)
        probe.__enter__()
        try:
            busy = await self._run_rounds()
            if len(task.child_nurseries) != nurseries:
                self.workflow.run.block(_TRIO_SCOPE.format(name=self._name))
            if self.closed:
                await self._unwind()
        finally:
            try:
                probe.__exit__(None, None, None)
            except RuntimeError:  # Trio objects to a scope that is still open inside it.
                self.workflow.run.block(_TRIO_SCOPE.format(name=self._name))
        if self.closed:
            raise Unwind
        return busy

    async def _run_rounds(self) -> bool:
        if self.loop.reached_from_outside:
            self.workflow.run.block(FROM_OUTSIDE)
        self.workflow.asyncio_loop = self
        try:
            busy = self.loop.run(_ROUNDS)
        finally:
            self.workflow.asyncio_loop = None
        if (stray := self.loop.stray) is not None:
            self.loop.stray = None
            self.workflow.run.block(hazards.foreign_wait(stray[0]))
            # Only trio can undo its own wait, which the guard of this branch has it do.
            with contextlib.suppress(Exception, Unwind, BaseExceptionGroup):
                await _go_on_with(*stray)
        return busy

    def on_cancel(self, branch: Branch) -> None:
        """Asyncio is told of a cancel once. From then on the branch waits as usual."""
        if not self._cancelled:
            branch.wake()

    async def _unwind(self) -> None:
        """Have every task leave by `Unwind`."""
        for _ in range(hazards.MOST_REFUSALS):
            self.loop.deliver(self._interrupt)
            with contextlib.suppress(KeyboardInterrupt, SystemExit):
                await self._run_rounds()
            if not self.loop.tasks:
                return
        _abandoned.append(self.loop)

    def _interrupt(self) -> None:
        for task in list(self.loop.tasks):
            task.cancel()

    # Its child branches.

    def _start(self, body: Body, id: str) -> trio.CancelScope:
        # Shielded, as what a cancel stops is for the tasks to say.
        scope = trio.CancelScope(shield=True)
        self._scopes[scope] = None

        async def carry(branch: Branch) -> None:
            try:
                await body(branch)
            finally:
                del self._scopes[scope]
                self._wake()

        self._nursery.start(carry, id, self.branch.priority, scope=scope)
        return scope

    def _wake(self) -> None:
        if self.branch.wait is self and not self.closed:
            self.branch.wake()

    def deliver(self, callback: Callable[..., object], *args: object) -> None:
        """Have the loop call this, for what the journal has just given."""
        if not self.closed:
            self.loop.now = max(self.loop.now, self.workflow.run.journal.time)
            self.loop.deliver(callback, *args)
            self._wake()

    def start(self, body: Body, id: str) -> Stoppable[Any]:
        """Run trio code of the workflow's as a child branch, for a task to wait for."""

        async def carry(branch: Branch) -> None:
            try:
                value = await body(branch)
            except Exception as error:
                self.deliver(wait.set_exception, _as_asyncio_would(error))
            except BaseException:
                if not self.closed:
                    self.loop.deliver(wait.stopped)
                raise
            else:
                self.deliver(wait.set_result, value)

        wait: Stoppable[Any] = Stoppable(self.loop, self._start(carry, id).cancel)
        return wait

    # What the tasks ask for.

    def check_caller(self) -> None:
        """Raise unless the calling code is one of this workflow's tasks, and may go on."""
        if not self.loop.is_running():
            raise hazards.misplaced_context()
        if self.closed:
            raise Unwind
        self.workflow.turns.holder()

    async def call(self, call: Call[T]) -> T:
        """Make a durable call, and wait for its outcome."""
        self.check_caller()
        task = self.loop.current_task()
        # A task that is nothing but the call gives it its own id, as a branch would.
        is_whole = task is not None and task.get_coro() is call
        if task and not is_whole and isinstance(call, ValueCall):
            # Its branch would begin only after those that other tasks have started.
            stand_in: T | None = call.stand_in(task.ids, is_next=False)
            if stand_in is not None:
                forgive(call)
                return stand_in
        id = task.id if task and is_whole else self.loop.next_id()
        value: T = await self.start(body_of(call), id).outcome()
        return value

    def spawn(self, call: Call[T]) -> Future[T]:
        """Start a call that the end of the workflow waits for."""
        self.check_caller()
        self._spawned.append(task := self.loop.create_task(call))
        return _Spawned(task)

    def _start_timer(
        self, seconds: float, fire: Callable[[], None], is_sleep: bool
    ) -> Callable[[], object]:
        self.check_caller()

        async def timer(branch: Branch) -> None:
            if is_sleep:
                await body_of(self.context.sleep(seconds))(branch)
            else:
                await self.workflow.turns.enter()
                length, recorded = seconds, self.workflow.run.journal.upcoming
                if isinstance(recorded, Called) and recorded.kind is Kind.DEADLINE:
                    # A library may have worked the length out from the real clock.
                    length = plain(recorded.arguments)["seconds"]
                with DeadlineScope(self.workflow, length, fail=False, id=branch.id):
                    await ParkingLot(self.workflow.turns).park(branch)
            self.deliver(fire)

        return self._start(timer, self.loop.next_id()).cancel

    async def finish(self, tasks: Iterable[asyncio.Future[Any]]) -> None:
        """Wait until these have ended. A cancel that comes meanwhile goes to the next await."""
        for task in tasks:
            if not task.done():
                ended: Stoppable[Any] = Stoppable(self.loop, lambda: None)
                task.add_done_callback(functools.partial(_set_unless_done, ended))
                await ended.outcome()

    async def stop(self, tasks: Iterable[asyncio.Task[Any]]) -> list[BaseException]:
        """Cancel the unfinished among these and wait for them. Give errors that nothing took."""
        me = asyncio.current_task()
        stopping = [task for task in tasks if task is not me and not task.done()]
        mine = me.undoing if isinstance(me, ReplayTask) else None
        for task in stopping:
            undoing = task.undoing if isinstance(task, ReplayTask) else None
            if undoing is None or undoing is mine or undoing.done():
                task.cancel()
        await self.finish(stopping)
        return _unseen_errors(stopping)

    async def _whole(self, code: Callable[[], Any]) -> Any:
        """The body, and then the end of all that it has left, as in a nursery."""
        value, errors = None, list[BaseException]()
        try:
            value = code()
            value = await value if inspect.isawaitable(value) else value
            while unfinished := [task for task in self._spawned if not task.done()]:
                await asyncio.wait(unfinished)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            errors.append(error)
        while not self.closed and (left := self._others()):
            errors += await self.stop(left)
        for generator in reversed(self.loop.take_generators()):
            try:
                await generator.aclose()
            except Exception as error:
                errors.append(error)
        errors += _unseen_errors(self._spawned)
        errors = list({id(error): error for error in errors}.values())
        if len(errors) > 1:
            raise BaseExceptionGroup("errors in the tasks of a workflow", errors)
        if errors:
            raise errors[0]
        return value

    def _others(self) -> list[ReplayTask[Any]]:
        return [task for task in self.loop.tasks if task is not self.main and not task.done()]


def _set_unless_done(future: asyncio.Future[Any], value: object) -> None:
    """Give a future its result, unless it has been cancelled or has one."""
    if not future.done():
        future.set_result(value)


@types.coroutine
def _go_on_with(code: Coroutine[Any, Any, Any], message: object) -> Generator[Any, Any, None]:
    """Drive a coroutine from the point where it has yielded this message."""
    with contextlib.suppress(StopIteration):
        while True:
            try:
                reply = yield message
            except BaseException as error:
                message = code.throw(error)
            else:
                message = code.send(reply)


def _as_asyncio_would(error: Exception) -> Exception:
    if not isinstance(error, trio.TooSlowError):
        return error
    timeout = TimeoutError(*error.args)
    timeout.__cause__ = error
    return timeout


def _without_cancellation(error: BaseException) -> BaseException | None:
    """What trio code is to see of a task's error. Failures outweigh a wish to continue as new."""
    if isinstance(error, asyncio.CancelledError):
        return None
    if isinstance(error, Exception) or not isinstance(error, BaseExceptionGroup):
        return error
    continuing, rest = error.split(ContinueAsNew)
    rest = None if rest is None else rest.split(asyncio.CancelledError)[1]
    return rest or (None if continuing is None else next(iter(leaves(continuing))))


def _unseen_errors(tasks: Iterable[asyncio.Task[Any]]) -> list[BaseException]:
    unseen = [task for task in tasks if task.done() and not getattr(task, "seen", False)]
    errors = (task.exception() for task in unseen if not task.cancelled())
    return [error for error in errors if error is not None]


class _Spawned(Future[Any]):
    def __init__(self, task: ReplayTask[Any]) -> None:
        self.task = task

    async def _wait(self) -> Any:
        if not self.task.done():
            await asyncio.wait([self.task])
        self.task.seen = True
        if self.task.cancelled():
            raise ExecutionCancelled(NO_RESULT)
        return self.task.result()


# As its code sees it: a `Context` whose blocks and groups are tasks.


class _HeldBlock:
    """One of the workflow's ``async with`` blocks, which a child branch keeps open for a task."""

    def __init__(self, body: AsyncioBody, block: AbstractAsyncContextManager[None, None]) -> None:
        self._body = body
        self._block = block
        self._held: dict[object, list[tuple[Stoppable[None], ParkingLot]]] = {}

    async def __aenter__(self) -> None:
        body, turns = self._body, self._body.workflow.turns
        body.check_caller()
        leave = ParkingLot(turns)

        async def hold(branch: Branch) -> None:
            async with self._block:
                await turns.enter()  # A cancel that came too late to stop the entering undoes it.
                body.deliver(entered.set_result, None)
                await leave.park(branch)

        def never_entered(_: object) -> None:
            if entered.done():
                return
            if held.cancelled():
                entered.stopped()
            elif (error := held.exception()) is not None:
                entered.set_exception(error)

        held = body.start(hold, body.loop.next_id())
        entered: Stoppable[None] = Stoppable(body.loop, held.cancel)
        held.add_done_callback(never_entered)
        await entered.outcome()
        self._held.setdefault(asyncio.current_task(), []).append((held, leave))

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._body.closed:
            return
        # A generator's block may be left by another task than entered it.
        task = asyncio.current_task()
        key = task if task in self._held else next(iter(self._held))
        held, leave = self._held[key].pop()
        if not self._held[key]:
            del self._held[key]
        if kind is None:
            leave.wake_all()
            await held.outcome()
            return
        held.cancel()
        await self._body.finish([held])
        if not held.cancelled():
            held.result()


class _AsyncioCompensation(Compensation):
    def __init__(self, body: AsyncioBody) -> None:
        super().__init__(body.workflow)
        self._body = body

    async def __aenter__(self) -> Compensation:
        self._body.check_caller()
        self._task = self._body.loop.current_task()
        if self._task is not None:
            self._task.blocks += (self,)
        self._undo = []
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        body, undo, self._undo = self._body, self._undo or [], None
        if self._task is not None:
            self._task.blocks = tuple(each for each in self._task.blocks if each is not self)
        if error is None or body.closed or not _is_failure_or_cancel(error):
            return
        # In a task of its own, which no cancel of this one reaches.
        task = body.loop.start(self._undo_all(undo), body.loop.next_id())
        task.undoing = task
        await body.finish([task])
        if failures := task.result():
            raise BaseExceptionGroup("compensation failed", [error, *failures]) from None

    async def _undo_all(self, undo: list[Callable[[], Awaitable[object]]]) -> list[BaseException]:
        # First, or an effect could land after its undoing. `asyncio.gather` leaves such tasks.
        tasks, failures = self._body.loop.tasks, list[BaseException]()
        while started := [task for task in tasks if self in task.blocks and not task.done()]:
            failures += await self._body.stop(started)
        return failures + await undo_all(undo)


def _is_failure_or_cancel(error: BaseException) -> bool:
    return all(
        isinstance(each, asyncio.CancelledError) or is_outcome(each) for each in leaves(error)
    )


class AsyncioContext(Context):
    """What an asyncio workflow is given. Its blocks and groups are made of tasks."""

    __slots__ = ("_body",)

    def __init__(self, body: AsyncioBody, root: Definition) -> None:
        super().__init__(body.workflow, root)
        self._body = body

    def open_nursery(self) -> NoReturn:
        self._body.loop.refuse("calls ctx.open_nursery", "use asyncio.TaskGroup")

    def move_on_after(self, *args: object, **kwargs: object) -> NoReturn:
        self._body.loop.refuse("calls ctx.move_on_after", "use asyncio.timeout")

    def fail_after(self, *args: object, **kwargs: object) -> NoReturn:
        self._body.loop.refuse("calls ctx.fail_after", "use asyncio.timeout")

    def open_channel(self, *args: object, **kwargs: object) -> NoReturn:
        self._body.loop.refuse("calls ctx.open_channel", "use asyncio.Queue")

    def semaphore(self, *args: object) -> NoReturn:
        self._body.loop.refuse("calls ctx.semaphore", "use asyncio.Semaphore")

    def compensation(self) -> AbstractAsyncContextManager[Compensation, None]:
        return _AsyncioCompensation(self._body)

    def limit(self, *args: Any, **kwargs: Any) -> AbstractAsyncContextManager[None, None]:
        return _HeldBlock(self._body, super().limit(*args, **kwargs))

    def serve(
        self, *handlers: Callable[..., Awaitable[object]]
    ) -> AbstractAsyncContextManager[None, None]:
        return _HeldBlock(self._body, super().serve(*map(self._as_task, handlers)))

    def _as_task(self, handler: Any) -> Any:
        """A handler for trio's side to call, which runs this one as a task."""
        if isinstance(handler, Function) or not (
            is_async(handler) and hasattr(handler, "__name__")
        ):
            return handler  # For `serve` to refuse.
        body, turns, context = self._body, self._workflow.turns, contextvars.copy_context()

        @functools.wraps(handler)
        async def handle(*args: Any, **kwargs: Any) -> object:
            branch, ended = await turns.enter(), ParkingLot(turns)
            tasks: list[asyncio.Task[object]] = []

            async def call() -> object:
                return await handler(*args, **kwargs)

            def begin() -> None:
                tasks.append(body.loop.start(call(), branch.id, context=context.copy()))
                tasks[0].add_done_callback(lambda _: None if body.closed else ended.wake_all())

            body.deliver(begin)
            try:
                await ended.park(branch)
            except trio.Cancelled:
                if not (tasks and tasks[0].done()):
                    body.deliver(lambda: tasks[0].cancel())
                    with trio.CancelScope(shield=True):
                        await ended.park(branch)
            if tasks[0].cancelled():
                await turns.enter()
                raise ExecutionCancelled(f"handler {handler.__name__!r} was cancelled")
            return tasks[0].result()

        return handle

    async def gather(
        self, *calls: Any, limit: int | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        room = asyncio.Semaphore(len(calls) if limit is None else check_count(limit, "limit"))

        async def run_one(item: Any) -> Any:
            try:
                async with room:
                    return await self._outcome_of(item)
            except Exception as error:
                if return_exceptions:
                    return error
                raise

        with taking(calls):
            self._body.check_caller()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run_one(item)) for item in calls]
        return [task.result() for task in tasks]

    async def race(self, *calls: Any) -> Any:
        if not calls:
            raise ValueError("race needs at least one call")
        first: asyncio.Future[asyncio.Task[Any]] = self._body.loop.create_future()

        with taking(calls):
            self._body.check_caller()
            tasks = []
            for item in calls:
                if isinstance(item, _Spawned):
                    item.task.seen, item = True, item.task
                is_task = isinstance(item, asyncio.Task)
                tasks.append(item if is_task else asyncio.create_task(self._outcome_of(item)))
                tasks[-1].add_done_callback(functools.partial(_set_unless_done, first))
            try:
                winner = await first
            finally:
                if not self._body.closed:
                    await self._body.stop(tasks)
        return winner.result()

    async def _outcome_of(self, item: Any) -> Any:
        if isinstance(item, Function):
            return await local_call(self._workflow, item, (), {})
        return await (item() if callable(item) else item)

    async def continue_as_new(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        self._body.check_caller()
        if self._body.loop.current_task() is not self._body.main:
            raise RuntimeError(
                "continue_as_new works only in the execution's own workflow, not in another task; "
                "return to it and continue from there"
            )
        await super().continue_as_new(*args, **kwargs)

"""An asyncio workflow as its code sees it: a `Context` whose blocks and groups are tasks."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, NoReturn

import trio

from .._checks import check_count
from .._errors import ExecutionCancelled, leaves
from .._functions.function import Definition, Function, is_async
from .asyncio_body import AsyncioBody, Spawned, set_unless_done
from .asyncio_loop import Stoppable
from .calls import Call, local_call
from .context import Context
from .groups import Compensation, undo_all
from .scopes import BranchNursery, is_outcome
from .turns import Branch, ParkingLot
from .workflow import Workflow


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

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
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
                    return await self._awaitable(item)
            except Exception as error:
                if return_exceptions:
                    return error
                raise

        with self._items(calls):
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(run_one(item)) for item in calls]
        return [task.result() for task in tasks]

    async def race(self, *calls: Any) -> Any:
        if not calls:
            raise ValueError("race needs at least one call")
        first: asyncio.Future[asyncio.Task[Any]] = self._body.loop.create_future()

        async def run_one(item: Any) -> Any:
            return await self._awaitable(item)

        with self._items(calls):
            tasks = []
            for item in calls:
                if isinstance(item, Spawned):
                    item.seen, item = True, item.task
                is_task = isinstance(item, asyncio.Task)
                tasks.append(item if is_task else asyncio.create_task(run_one(item)))
                tasks[-1].add_done_callback(functools.partial(set_unless_done, first))
            try:
                winner = await first
            finally:
                if not self._body.closed:
                    await self._body.stop(tasks)
        return winner.result()

    @contextlib.contextmanager
    def _items(self, items: Sequence[Any]) -> Generator[None]:
        """Items that never start aren't reported as forgotten."""
        try:
            self._body.check_caller()
            for item in items:
                if not (inspect.isawaitable(item) or callable(item)):
                    raise TypeError(
                        f"expected calls, futures or async functions, got {type(item).__name__}; "
                        "unpack a list with *"
                    )
            yield
        finally:
            for item in items:
                if isinstance(item, Call) or (inspect.iscoroutine(item) and not item.cr_suspended):
                    item.close()

    def _awaitable(self, item: Any) -> Any:
        if isinstance(item, Function):
            return local_call(self._workflow, item, (), {})
        return item if inspect.isawaitable(item) else item()

    async def continue_as_new(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        self._body.check_caller()
        if not self._body.in_main_task():
            raise RuntimeError(
                "continue_as_new works only in the execution's own workflow, not in another task "
                "or a sub-workflow; return to it and continue from there"
            )
        await super().continue_as_new(*args, **kwargs)

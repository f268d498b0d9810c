"""An asyncio event loop that does the same thing in every replay.

It has no I/O and reads no clock. Whoever owns it runs it until nothing is ready, and gives it each
outcome from outside through `ReplayLoop.deliver`, so the order of deliveries decides everything.
What else could differ between two runs is fixed here: the order of sets of tasks, and what the
garbage collector would finalize.

It uses the underscored hooks that asyncio gives to every third-party loop.
"""

# Mypy can't match an override to the variadic signatures of asyncio's loop.
# mypy: disable-error-code="override"

import asyncio
import itertools
import logging
import sys
import types
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import sniffio

from .._core.recorder import Unwind
from . import hazards
from .turns import Numbering
from .workflow import Workflow

logger = logging.getLogger("trio_durable.workflow")

T = TypeVar("T")

#: The loop calls this executor's functions itself, as part of the workflow's code.
INLINE = Executor()

_A_STEP = "move that into a @durable.function, and call it with ctx.run"
FROM_OUTSIDE = (
    "a workflow's tasks, futures, queues and events are for its own code alone, as a replay "
    "couldn't repeat anything else; have the step return a value, or use engine.send"
)


class ReplayFuture(asyncio.Future[T]):
    """It is hashed by a number and not by its address, so a set of them has one order."""

    def __init__(self, loop: "ReplayLoop") -> None:
        self._number = next(loop.numbers)
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


class Stoppable(ReplayFuture[T]):
    """A wait for work that a cancel only asks to stop. It ends when that work has."""

    # How often it has been cancelled, and with what message.
    cancels = 0
    message: object = None
    # Whether its canceller goes on cancelling by itself, as anyio does.
    insistent = False

    def __init__(self, loop: "ReplayLoop", stop: Callable[[], object]) -> None:
        super().__init__(loop)
        self._replay_loop = loop
        self._stop = stop

    def cancel(self, msg: object = None) -> bool:
        """Ask the work to stop. The waiting task sleeps on."""
        if self.done() or self._replay_loop.is_closed():
            return super().cancel(msg)
        self.cancels += 1
        # anyio swallows a cancellation that has its message, so a plain one must not be given it.
        if self.cancels == 1 or msg is None:
            self.message = msg
        if self.cancels == 1:
            self._stop()
        else:
            self._replay_loop.cancelled_again.append(self)
        return True

    def stopped(self) -> None:
        """The work has ended by being cancelled."""
        super().cancel(self.message)

    async def outcome(self) -> T:
        """Wait. If the work ends in spite of a cancel, that goes to the task's next await."""
        try:
            return await self
        finally:
            if self.cancels and self.done() and not (self.cancelled() or self.insistent):
                task = asyncio.current_task()
                assert task is not None
                earlier = task.cancelling() - self.cancels
                self._replay_loop.call_soon(_cancel_again, task, earlier, self.message)


def _cancel_again(task: asyncio.Task[Any], earlier: int, message: object) -> None:
    # A timeout whose block has ended meanwhile has taken its request back.
    if not task.done() and task.cancelling() > earlier:
        task.uncancel()
        task.cancel(message)


class _Watched(Coroutine[Any, Any, T]):
    """A task's coroutine. It notices waits that aren't this loop's, and unwinds a closed run."""

    def __init__(self, code: Coroutine[Any, Any, T], loop: "ReplayLoop") -> None:
        self._code = code
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._code, name)  # Such as cr_frame, for a task's repr.

    def __await__(self) -> Generator[Any, Any, T]:
        raise RuntimeError("await the task, and not its coroutine")

    def send(self, value: Any, /) -> Any:
        self._loop.stepped = True
        return self._checked(self._code.send(value))

    def throw(self, error: Any, /, *_: Any) -> Any:
        self._loop.stepped = True
        # Suspension is no cancellation, so the code's handlers of that must not run.
        return self._checked(self._code.throw(Unwind() if self._loop.is_closed() else error))

    def _checked(self, message: object) -> object:
        if message is None or (asyncio.isfuture(message) and message.get_loop() is self._loop):
            return message
        self._loop.stray = self._code, message
        raise Unwind

    def close(self) -> None:
        self._code.close()


class ReplayTask(asyncio.Task[T]):
    """A task that is hashed by its number, and has call ids of its own."""

    # Whether something has asked for its error, as `asyncio.gather` does for those that it leaves.
    seen = False

    def __init__(
        self, code: Coroutine[Any, Any, T], loop: "ReplayLoop", id: str, **options: Any
    ) -> None:
        self.number = next(loop.numbers)
        self.id, self.ids = id, Numbering(id)
        parent = loop.current_task()
        # The compensation blocks that it was started in, and the undoing that it is part of.
        self.blocks: tuple[object, ...] = parent.blocks if parent else ()
        self.undoing: ReplayTask[Any] | None = parent.undoing if parent else None
        self._code = code
        self._replay_loop = loop
        super().__init__(_Watched(code, loop), loop=loop, **options)

    def __hash__(self) -> int:
        return self.number

    def exception(self) -> BaseException | None:
        """Its error, which now counts as handled."""
        self.seen = True
        return super().exception()

    def get_coro(self) -> Coroutine[Any, Any, T]:
        """The coroutine that it was given."""
        return self._code

    def cancel(self, msg: object = None) -> bool:
        """Cancel it. Tasks that are cancelled together wake in the order that they were made."""
        loop = self._replay_loop
        outer, loop.cancelling = loop.cancelling, self
        try:
            return super().cancel(msg)
        finally:
            loop.cancelling = outer


class _Timer(asyncio.TimerHandle):
    stop: Callable[[], object] | None = None

    def cancel(self) -> None:
        super().cancel()
        if self.stop is not None:
            self.stop()
            self.stop = None


class ReplayLoop(asyncio.AbstractEventLoop):
    """The loop of one asyncio workflow.

    :param id: The id of the workflow's branch, under which its tasks number their calls.
    :param now: The recorded time at which it begins.
    :param start_timer: Given seconds, what to call then, and whether it is a sleep, it sets a
        durable timer and gives what stops that.
    """

    def __init__(
        self,
        workflow: Workflow,
        id: str,
        now: float,
        start_timer: Callable[[float, Callable[[], None], bool], Callable[[], object]],
    ) -> None:
        self._workflow = workflow
        self._start_timer = start_timer
        self.now = now
        # Unfinished tasks, and generators, are held so that the collector never ends one.
        self.tasks: dict[ReplayTask[Any], None] = {}
        self._generators: list[AsyncGenerator[Any, Any]] = []
        self._generators_kept = 0
        # A coroutine that has begun to wait for something of trio's, and what it yielded.
        self.stray: tuple[Coroutine[Any, Any, Any], object] | None = None
        self.reached_from_outside = False
        self._ready: deque[asyncio.Handle] = deque()
        self._callback_ids = Numbering(f"{id}.0")
        # The high bits keep apart the tasks of different loops, which asyncio has in one set.
        self.numbers = itertools.count((hash(now) % 65_521) << 44)
        self._ordered: dict[object, ReplayTask[Any]] = {}
        # What the callback that is running has done.
        self.cancelling: ReplayTask[Any] | None = None
        self._woken_by_cancel: list[tuple[int, int]] = []
        self.stepped = False
        self.cancelled_again: list[Stoppable[Any]] = []

    # For its owner.

    def deliver(self, callback: Callable[..., object], *args: object) -> None:
        """Have the next `run` call this."""
        self._ready.append(asyncio.Handle(callback, args, self))

    def run(self, rounds: int) -> bool:
        """Run what is ready, so many times over. Say whether it could go on with no delivery."""
        idle = 0
        with self._running():
            for _ in range(rounds):
                if not self._ready or self.stray:
                    return False
                idle = idle + 1 if self._run_round() else 0
                if idle == 2:
                    # anyio cancels a task at every round until it ends, which needs a delivery.
                    for wait in self.cancelled_again:
                        wait.insistent = True
                    return False
        return bool(self._ready)

    def _run_round(self) -> bool:
        """Say whether all it did was to cancel again what is stopping, and it will do so again."""
        ready, again = self._ready, self.cancelled_again
        again.clear()
        self.stepped, count, idle = False, len(ready), True
        for _ in range(count):
            if self.stray:
                return False
            handle, before = ready.popleft(), len(again)
            if not handle.cancelled():
                handle._run()  # noqa: SLF001
            if self._woken_by_cancel:
                self._sort_cancelled()
            idle = idle and len(again) > before
        return idle and not self.stepped and len(ready) == count

    def _sort_cancelled(self) -> None:
        # Task groups cancel in the order of sets that we can't reach, such as anyio's of scopes.
        woken, self._woken_by_cancel = self._woken_by_cancel, []
        handles = [self._ready[place] for _, place in sorted(woken)]
        for (_, place), handle in zip(woken, handles, strict=True):
            self._ready[place] = handle

    @contextmanager
    def _running(self) -> Iterator[None]:
        # Under `aio` the application's own loop is running on this thread.
        outer, library = asyncio._get_running_loop(), sniffio.thread_local.name  # noqa: SLF001
        hooks = sys.get_asyncgen_hooks()
        asyncio._set_running_loop(self)  # noqa: SLF001
        sniffio.thread_local.name = "asyncio"
        # Only a generator that would not unwind is ever finalized, and it is left as it is.
        sys.set_asyncgen_hooks(self._hold, lambda generator: None)
        try:
            yield
        finally:
            sys.set_asyncgen_hooks(*hooks)
            sniffio.thread_local.name = library
            asyncio._set_running_loop(outer)  # noqa: SLF001

    def _hold(self, generator: AsyncGenerator[Any, Any]) -> None:
        if len(self._generators) > 2 * self._generators_kept + 64:
            self._generators = self.take_generators()
            self._generators_kept = len(self._generators)
        self._generators.append(generator)

    def take_generators(self) -> list[AsyncGenerator[Any, Any]]:
        """The async generators that were begun and not finished, the oldest first."""
        held, self._generators = self._generators, []
        return [each for each in held if getattr(each, "ag_frame", None) is not None]

    def current_task(self) -> ReplayTask[Any] | None:
        """The task whose code is running, unless that is a plain callback's."""
        task = asyncio.current_task(self) if self.is_running() else None
        return task if isinstance(task, ReplayTask) else None

    def next_id(self) -> str:
        """The next call id of the code that is running."""
        task = self.current_task()
        return (task.ids if task else self._callback_ids).next_id()

    def start(self, code: Coroutine[Any, Any, T], id: str, **options: Any) -> ReplayTask[T]:
        """Make a task that numbers its calls under this id."""
        task = ReplayTask(code, self, id, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def refuse(self, what: str, remedy: str = _A_STEP) -> NoReturn:
        """Block the execution for what the calling code does."""
        if not self.is_running():
            raise hazards.misplaced_context()
        self._workflow.run.block(
            f"workflow code at {hazards.here()} {what}, which an asyncio workflow can't replay; "
            f"{remedy}"
        )
        raise Unwind

    # Asyncio's interface.

    def is_running(self) -> bool:
        """Whether the calling code is this loop's."""
        return asyncio._get_running_loop() is self  # noqa: SLF001

    def is_closed(self) -> bool:
        """Whether the run is closed."""
        return self._workflow.turns.closed

    def get_debug(self) -> bool:
        """Never."""
        return False

    def time(self) -> float:
        """The recorded time of the latest delivery."""
        return self.now

    def create_future(self) -> asyncio.Future[Any]:
        """Make a future."""
        return ReplayFuture(self)

    def get_task_factory(self) -> None:
        """It has none."""

    def create_task(self, coro: Any, **options: Any) -> ReplayTask[Any]:
        """Make a task."""
        if not asyncio.iscoroutine(coro):
            raise TypeError(f"a coroutine was expected, got {coro!r}")
        if coro not in self._ordered and (given := _given_to_as_completed()) is not None:
            self._start_in_order(coro, given)
        if (task := self._ordered.pop(coro, None)) is not None:
            return task
        given_options = {name: value for name, value in options.items() if value is not None}
        return self.start(coro, self.next_id(), **given_options)

    def _start_in_order(self, first: Coroutine[Any, Any, Any], given: object) -> None:
        """`asyncio.as_completed` starts coroutines in the order of their addresses."""
        if not isinstance(given, list | tuple | dict) or first not in given:
            first.close()
            self.refuse(
                "gives asyncio.as_completed what it would start in no fixed order",
                "give it a list of coroutines, or tasks",
            )
        for each in dict.fromkeys(filter(asyncio.iscoroutine, given)):
            self._ordered[each] = self.start(each, self.next_id())

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        """Have a callback run in the next round."""
        handle = asyncio.Handle(callback, args, self, context)
        if not self.is_running():
            if self.is_closed():
                return handle
            self.reached_from_outside = True
            raise RuntimeError(FROM_OUTSIDE)
        if self.cancelling is not None:
            woken = getattr(callback, "__self__", None)
            task = woken if isinstance(woken, ReplayTask) else self.cancelling
            self._woken_by_cancel.append((task.number, len(self._ready)))
        self._ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> _Timer:
        """Set a durable timer."""
        # Any other timer is a deadline, which starts over when the execution is retried.
        is_sleep = sys._getframe(1).f_code is asyncio.sleep.__code__  # noqa: SLF001
        return self._set(_Timer(self.now + delay, callback, args, self, context), delay, is_sleep)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> _Timer:
        """Set a durable timer, for a time on `time`'s clock."""
        # Rounding takes out what was lost in adding a delay to so large a number.
        delay = round(when - self.now, 5)
        return self._set(_Timer(when, callback, args, self, context), delay, False)

    def _set(self, timer: _Timer, delay: float, is_sleep: bool) -> _Timer:
        def fire() -> None:
            timer.stop = None
            if not timer.cancelled():
                self.now = max(self.now, timer.when())
                timer._run()  # noqa: SLF001

        # Even one that is due waits until the tasks are idle. Libraries work out delays from the
        # real clock, and how long the code took to get here must not change what it does next.
        timer.stop = self._start_timer(max(float(delay), 0.0), fire, is_sleep)
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def run_in_executor(self, executor: object, func: Any, *args: Any) -> asyncio.Future[Any]:
        """Refuse, as a thread's work isn't recorded."""
        if executor is not INLINE:
            self.refuse("uses a thread")
        future = self.create_future()
        future.set_result(func(*args))
        return future

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Log an error that nobody takes, unless an earlier run has."""
        if not self._workflow.silent:
            logger.error("%s", context.get("message"), exc_info=context.get("exception"))


def _given_to_as_completed() -> object:
    """If `asyncio.as_completed` is making the task, what it was given."""
    frame: types.FrameType | None = sys._getframe(2)  # noqa: SLF001
    while frame is not None and frame.f_globals is asyncio.as_completed.__globals__:
        if frame.f_code is asyncio.as_completed.__code__:
            return frame.f_locals["fs"]
        frame = frame.f_back
    return None


def _refusing(what: str) -> Callable[..., object]:
    return lambda loop, *args, **kwargs: loop.refuse(f"uses {what}")


_REFUSED = {
    "a socket": """
        add_reader add_writer connect_accepted_socket create_connection create_datagram_endpoint
        create_server create_unix_connection create_unix_server getaddrinfo getnameinfo sendfile
        sock_accept sock_connect sock_recv sock_recv_into sock_recvfrom sock_recvfrom_into
        sock_sendall sock_sendfile sock_sendto start_tls
    """,
    "a subprocess": "subprocess_exec subprocess_shell",
    "a pipe": "connect_read_pipe connect_write_pipe",
    "a signal": "add_signal_handler",
    "a loop of its own": "run_forever run_until_complete set_task_factory set_exception_handler",
}
for _what, _methods in _REFUSED.items():
    for _method in _methods.split():
        setattr(ReplayLoop, _method, _refusing(_what))

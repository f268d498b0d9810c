"""What steps share: those of one engine in a `StepHost`, and those of one run in `Steps`."""

import contextlib
import inspect
import logging
import math
import signal
import subprocess
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs
import trio

from .._checks import shown
from .._core.events import Action
from .._core.run import Run
from .._core.states import RunState
from .._errors import leaves
from .._functions.function import Definition, Loop
from .._records.requests import Block, Release
from .._stores.interface import Store
from .._values import Codec
from ..scheduling._gate import Gate
from ..scheduling._policy import Policy
from .contexts import Contexts
from .threads import Threads
from .timers import Timers

logger = logging.getLogger("trio_durable")

_WORKING = frozenset({RunState.LIVE, RunState.IDLE})


# The testing tools' way around each `Attempt`, in a trio task. The second argument runs it.
Intercept = Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]

# One of the user's `around_step`, which takes an `Info`.
Hook = Callable[[Any], contextlib.AbstractContextManager[object]]


def check_around_step(hooks: Iterable[Hook]) -> tuple[Hook, ...]:
    """Refuse now, as far as that can be told, a hook that would fail every step."""
    wanted = "around_step must be a list of functions that take an Info and give a context manager"
    if isinstance(hooks, str) or not isinstance(hooks, Iterable):
        raise TypeError(f"{wanted}; got {shown(hooks)}")
    checked = tuple(hooks)
    for hook in checked:
        if not callable(hook):
            raise TypeError(f"{wanted}; it holds {shown(hook)}")
        name, inner = getattr(hook, "__qualname__", shown(hook)), inspect.unwrap(hook)
        if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"{wanted}; {name} is async, but wraps plain `def` steps too")
        if inspect.isgeneratorfunction(hook):
            raise TypeError(f"{wanted}; decorate {name} with @contextlib.contextmanager")
        try:
            inspect.signature(hook).bind(None)
        except TypeError:
            raise TypeError(f"{wanted}; {name} must take exactly one argument") from None
        except ValueError:  # A builtin may not tell.
            pass
    return checked


class StepOptions:
    """The part of an engine's options that its steps follow."""

    threads: int | None = None
    # The event loop of an `async def` step that names none.
    loop: Loop = "trio"
    around_step: tuple[Hook, ...] = ()
    contexts: Contexts
    # The test tools set these. The first has code to call in place of a step's own.
    replacements: Mapping[Definition, Definition] = {}
    intercept: Intercept | None = None
    # Whether this process has been told to stop, though its engine may not have begun to.
    signalled: Callable[[], bool] = staticmethod(lambda: False)


@attrs.define
class StepHost:
    """Where an engine's steps run, and what they are given."""

    options: StepOptions
    # Leaves the engine's block with an error that is no workflow's outcome.
    stop_process: Callable[[BaseException], None]
    # None only in a dry replay, which runs no step.
    store: Store | None = None
    find_dependency: Callable[[Any], object | None] = lambda kind: None
    # Where trio steps below the default priority take turns, and leave room for all other tasks.
    gate: Gate = attrs.Factory(lambda: Gate(Policy()))
    # For the time limits of attempts.
    timers: Timers = attrs.Factory(lambda: Timers(trio.current_time, math.inf))
    nursery: trio.Nursery = attrs.field(init=False)
    threads: Threads = attrs.field(init=False)
    _thread: int = attrs.Factory(threading.get_ident)
    _until_closed: trio.CancelScope = attrs.Factory(lambda: trio.CancelScope(shield=True))

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Keep the nursery of attempts open, until `close`.

        Trio fails a task whose step left a nursery open as the task exits, where nothing can catch
        it. That cancels this nursery, so every task in it must be shielded.
        """
        with contextlib.suppress(ExceptionGroup):
            async with trio.open_nursery(strict_exception_groups=True) as self.nursery:
                self.threads = Threads(self.options.threads, self.nursery)
                with self._until_closed:
                    await self.timers.serve()
                self.threads.close()

    def soon(self, action: Action) -> None:
        """Have the engine's thread do something. On that thread, it is done at once."""
        action() if threading.get_ident() == self._thread else self.threads.post(action)

    def close(self) -> None:
        """No more attempts will start."""
        self._until_closed.cancel()


class Steps:
    """Says whether a step may start, and waits for the running ones when the run closes."""

    def __init__(
        self, host: StepHost, run: Run, codec: Codec, is_owner: Callable[[], bool]
    ) -> None:
        self.host = host
        self.run = run
        self.hooks = host.options.around_step
        # Telemetry's hook, if there is one, which is also the first of those.
        self.span: Hook | None = None
        self.codec = codec
        # The latest checkpoint of each open call, by its id.
        self.checkpoints: dict[str, bytes] = {}
        self.token = trio.lowlevel.current_trio_token()
        self._is_owner = is_owner
        self._all_stopped: trio.Event | None = None

    def may_start(self) -> bool:
        """Whether a step's code may be called at this very moment. Any thread may ask.

        It must be asked after the attempt's last wait, with nothing between the answer and the
        call. During any wait the lease may lapse, and another worker may undo the execution.
        """
        return self.run.state in _WORKING and self._is_owner()

    def stopped(self) -> None:
        """An attempt has left `Effects.running`."""
        if self._all_stopped is None:
            self.run.branches.advance()
        elif not self.run.effects.running:
            self._all_stopped.set()

    def exited(self, who: str, error: BaseException, block: Callable[[Block], None]) -> None:
        """User code raised what is neither an outcome nor a cancel, such as `SystemExit`."""
        if stops_process(error):
            self.run.close(Release())
            self.host.stop_process(error)
            return
        logger.error("execution %r: %s exited", self.run.execution.id, who, exc_info=error)
        frames = traceback.extract_tb(error.__traceback__)
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        reason = (
            f"{who} raised {type(error).__name__}({error!s:.200}){where}, which is neither a "
            "result nor an ordinary exception. Catch it there, then resume the execution"
        )
        block(Block(reason))

    def could_not_record(self, error: BaseException) -> None:
        """Judging or encoding an attempt's end raised. It must not reach the attempt's task."""
        if isinstance(error, Exception):
            logger.error("the end of a step could not be recorded", exc_info=error)
            self.run.block(f"the engine failed with {error!r}; resume it to try again")
        else:
            self.exited("recording a step's end", error, self.run.drain)
        self.stopped()

    async def wait_stopped(self) -> None:
        """After the run has closed, wait for its steps, so that two runs never overlap."""
        if self.run.effects.running:
            self._all_stopped = trio.Event()
            await self._all_stopped.wait()


# Telling a process that is being stopped from code that merely raised a `BaseException`.


def stops_process(error: BaseException) -> bool:
    """Whether it is Ctrl-C, or came from a signal handler that interrupted the user's code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {_code_of(each) for each in handlers if callable(each)}
    return any(
        isinstance(leaf, KeyboardInterrupt)
        or any(frame.f_code in codes for frame, _ in traceback.walk_tb(leaf.__traceback__))
        for leaf in leaves(error)
    )


def _code_of(handler: Any) -> object:
    called = getattr(handler, "func", handler)
    return getattr(called, "__code__", None) or getattr(called.__call__, "__code__", None)


def program_was_stopped(error: BaseException) -> bool:
    """Whether it says that a program got a signal by which a whole process group is stopped."""
    # A shell reports its command's signal as 128 plus the number.
    statuses = [status for n in (signal.SIGINT, signal.SIGTERM) for status in (-n, 128 + n)]
    return any(
        isinstance(leaf, subprocess.CalledProcessError) and leaf.returncode in statuses
        for leaf in leaves(error)
    )

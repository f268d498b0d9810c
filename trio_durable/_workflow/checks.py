"""Watching workflow code as it runs, to stop a mistake before it has an effect.

`drive` runs a branch's code and sees each of its yields to trio, so it catches a wait that isn't
durable. It also knows exactly when that code is running. Only then does a call of one of the
`hazards` count, and only past the end of the history: what is recorded is not judged again.

Calls are seen through `sys.monitoring`, which forgets each harmless call site after one look.
Python 3.11 has only the profile hook, which slows all the code that it sees, so there the hook is
on for no longer than it must be.
"""

import atexit
import contextlib
import dis
import functools
import gc
import inspect
import logging
import random
import signal
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any, ParamSpec, TypeVar

import outcome
import trio

from .._core.recorder import Unwind
from .._steps.loops import keep_debugger_out_of_trio
from . import guards, hazards
from .hazards import NAMES, Hazard, is_users, package_of
from .turns import Branch
from .workflow import Workflow

logger = logging.getLogger("trio_durable")

P = ParamSpec("P")
T = TypeVar("T")

_BY_PROFILE = sys.version_info < (3, 12)
_MOST_REMEMBERED = 4096
_CALL = dis.opmap["CALL"]
# The engine's own work, which may run the user's validators, hooks and default factories.
_ENGINE = ("trio_durable._core", "trio_durable._steps", "trio_durable._values")

_unchecked = ContextVar("unchecked", default=False)
# Closing one of these would only set its loop going again.
_abandoned: list[object] = []


class _ThisThread(threading.local):
    # Whose code is running, and whether that has been paused for the engine's own.
    workflow: Workflow | None = None
    branch: Branch | None = None
    collecting = False
    # On Python 3.11: whether the profile hook is ours, and the profiler that had it.
    hooked = False
    profiler: Any = None


_thread = _ThisThread()


@types.coroutine
def drive(
    workflow: Workflow, branch: Branch, code: Coroutine[Any, Any, T]
) -> Generator[Any, Any, T]:
    """Run a branch's code, and block the run if it waits on anything but a durable call."""
    _install()
    resume: Callable[[Any], Any] = code.send
    value: Any = None
    while branch.refusals <= guards.MOST_REFUSALS:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(*branch.generators.hooks(hooks.finalizer))
        _thread.workflow, _thread.branch = workflow, branch
        try:
            if _BY_PROFILE and not branch.in_engine and (hook := _take_hook()):
                sys.setprofile(hook)
            message = resume(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            if _thread.hooked:
                _unhook()
            _thread.workflow = _thread.branch = None
            sys.set_asyncgen_hooks(*hooks)
        if branch.trusted:
            keep_debugger_out_of_trio()
            resume, value = code.send, (yield message)
            continue
        branch.refusals += 1
        if message is guards.GIVE_UP:
            break
        workflow.run.block(guards.foreign_wait(code))
        branch.cancel_nurseries()
        try:
            # The wait has begun, so only trio can undo it: by cancelling, past any shield.
            with trio.CancelScope() as scope:
                scope.cancel()
                resume, value = code.send, (yield message)
        except TypeError:  # Trio's answer to another event loop's message.
            resume, value = code.throw, Unwind()
        if isinstance(value, outcome.Error):
            resume, value = code.throw, Unwind()
    # The code won't unwind, so it is left where it is, and never resumed.
    _abandoned.append(code)
    for nursery in reversed(branch.opened[:]):
        yield from nursery.close_tasks(None).__await__()
    raise Unwind


def pause() -> Branch | None:
    """The running branch enters the engine. Give the result to `resume` when it comes out."""
    if _thread.hooked:
        _unhook()
    if (branch := _thread.branch) is None or branch.in_engine:
        return None
    branch.in_engine = True
    return branch


def resume(branch: Branch | None) -> None:
    """Undo `pause`."""
    if branch is not None:
        branch.in_engine = False
        # Once the hook is on, even a return costs a call of it. So it goes on here, and last.
        if _BY_PROFILE and branch is _thread.branch and (hook := _take_hook()):
            sys.setprofile(hook)


def in_engine(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate what encodes the code's values, so that the profile hook doesn't slow it."""

    @functools.wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        branch = pause()
        try:
            return function(*args, **kwargs)
        finally:
            resume(branch)

    return paused


def running() -> Workflow | None:
    """The workflow whose code this thread is running."""
    return _thread.workflow


def caught_up() -> None:
    """Replay has reached the end of the history, perhaps in the middle of a turn."""
    if _BY_PROFILE and (hook := _take_hook()):
        sys.setprofile(hook)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Switch the checks off. Tasks inherit a context variable, so branches begun here do too."""
    before = _unchecked.get()
    _unchecked.set(True)
    if _thread.hooked:
        _unhook()
    try:
        yield
    finally:
        _unchecked.set(before)
        caught_up()


def adopt(plain: Callable[..., object]) -> None:
    """A workflow is about to run, so its package is the user's."""
    if hazards.adopt(plain) and sys.version_info >= (3, 12):
        module = sys.modules.get(plain.__module__)
        if module is not None and hazards.is_installed(vars(module)):
            sys.monitoring.restart_events()  # Its call sites have been passed over as a library's.


def _checked() -> Workflow | None:
    """The workflow whose code is running now, if that is to be checked."""
    workflow, branch = _thread.workflow, _thread.branch
    if workflow is None or branch is None or branch.in_engine or _unchecked.get():
        return None
    return workflow if workflow.run.journal.upcoming is None or workflow.turns.closed else None


# Judging a call.


def _see_start(frame: FrameType) -> None:
    """A Python function with a suspect name begins."""
    code = frame.f_code
    hazard, hides_factories = _suspicion(code, frame.f_globals)
    if hazard is not None:
        if code is not _SEED or frame.f_locals["a"] is None:
            _judge(hazard, frame.f_back)
    elif hides_factories:
        _see_constructor(frame)


# By the id of a code object, which the entry keeps alive.
_suspicions: dict[int, tuple[CodeType, tuple[Hazard | None, bool]]] = {}


def _suspicion(code: CodeType, globals: dict[str, Any]) -> tuple[Hazard | None, bool]:
    """The hazard that a function is, and whether it is a constructor that may hide one."""
    if (known := _suspicions.get(id(code))) is None:
        if len(_suspicions) > _MOST_REMEMBERED:
            _suspicions.clear()
        hides = code.co_name == "__init__" and _may_hide_factories(code, globals)
        known = _suspicions[id(code)] = code, (hazards.of_code(code, globals), hides)
    return known[1]


def _see_builtin(hazard: Hazard, owner: object, caller: FrameType) -> None:
    if isinstance(owner, random.Random) and not _is_shared(owner, caller):
        return
    opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    if not hazards.applies(hazard, owner, count if opcode == _CALL else None):
        return
    if package_of(caller.f_globals) != "trio":  # Which wakes its own loop through a socket.
        _judge(hazard, caller)


_SEED = random.Random.seed.__code__


def _is_shared(generator: random.Random, caller: FrameType | None) -> bool:
    """Whether a generator belongs to a module, so that other executions draw from it too."""
    while caller is not None and caller.f_globals is vars(random):
        caller = caller.f_back
    modules = [vars(random), *([] if caller is None else [caller.f_globals])]
    return any(value is generator for module in modules for value in module.values())


def _may_hide_factories(code: CodeType, globals: dict[str, Any]) -> bool:
    """Whether a constructor may call a default factory where no hook sees it."""
    if code.co_qualname == "BaseModel.__init__":
        return package_of(globals) == "pydantic"
    # A dataclass's is generated, and the profile hook doesn't see into a `functools.partial`.
    return _BY_PROFILE and code.co_filename.startswith("<") and bool(code.co_freevars)


def _see_constructor(frame: FrameType) -> None:
    given = frame.f_locals
    cls: Any = type(given.get(frame.f_code.co_varnames[0]))
    for field, hazard in hazards.in_default_factories(cls).items():
        parameter = inspect.signature(cls.__init__).parameters.get(field)
        if frame.f_code.co_qualname == "BaseModel.__init__":
            missing = hazards.names_of_field(cls, field).isdisjoint(given["data"])
        else:
            missing = parameter is None or given[field] is parameter.default
        if missing and is_users(vars(sys.modules.get(cls.__module__, cls))):
            _judge(hazard, frame.f_back)


def _judge(hazard: Hazard, caller: FrameType | None) -> None:
    """Block the run and leave its code, if it is the user's code that is behind this call."""
    workflow = _checked()
    if workflow is None or _thread.collecting or (hazard.only_reads and workflow.turns.closed):
        return
    on_asyncio = workflow.asyncio_loop is not None
    if on_asyncio and hazard.is_asyncios:
        return
    frames = []
    while caller is not None and caller.f_code is not drive.__code__:
        frames.append(caller)
        caller = caller.f_back
    if not _asked_for(hazard, frames) or _is_aside(frames):
        return
    mine = guards.users_frame(frames)
    below = frames[: frames.index(mine)] if mine is not None else []
    through = [each for each in below if not is_users(each.f_globals)]
    name = guards.name_of(through[-1]) if through and hazard.name != "os.environ" else None
    workflow.run.block(hazard.explain(guards.where(frames), name, on_asyncio))
    assert _thread.branch is not None
    _thread.branch.stopped += 1
    # Code that catches everything, and tries again at once, would never give the worker back.
    if _thread.branch.stopped <= guards.MOST_REFUSALS:
        if _BY_PROFILE:
            _hook_again_in(frames[0])
        raise Unwind


def _asked_for(hazard: Hazard, frames: list[FrameType]) -> bool:
    for frame in frames:
        if is_users(frame.f_globals):
            return True
        package = package_of(frame.f_globals)
        if package == "trio_durable":
            return False
        if package not in hazards.HELPERS:
            if not hazard.in_libraries:
                return False
            if package != "trio" and package not in sys.stdlib_module_names:
                return True
    return False


def _is_aside(frames: list[FrameType]) -> bool:
    """Whether the call comes from something that only happens to run within the workflow."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    interrupts = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    return any(
        package_of(frame.f_globals) in hazards.BYSTANDERS
        or str(frame.f_globals.get("__name__")).startswith(_ENGINE)
        or frame.f_code.co_name == "__del__"
        or frame.f_code in interrupts
        for frame in frames
    )


# Seeing calls.


@functools.cache
def _install() -> None:
    gc.callbacks.append(lambda phase, _: setattr(_thread, "collecting", phase == "start"))
    if sys.version_info >= (3, 12):
        monitoring, events = sys.monitoring, sys.monitoring.events
        # The others are set aside for debuggers, coverage, profilers and optimizers.
        tool = next((each for each in (4, 3) if monitoring.get_tool(each) is None), None)
        if tool is None:
            logger.warning("workflow code is not checked, as sys.monitoring has no free tool id")
            return
        monitoring.use_tool_id(tool, "trio_durable")
        monitoring.register_callback(tool, events.PY_START, _monitor_start)
        monitoring.register_callback(tool, events.CALL, _monitor_call)
        monitoring.set_events(tool, events.PY_START | events.CALL)
        atexit.register(monitoring.set_events, tool, 0)  # Before this module is taken apart.


if sys.version_info >= (3, 12):
    _DISABLE = sys.monitoring.DISABLE
    # The places that have called a hazard, and how often those that might have been looked at.
    _suspect_sites: dict[tuple[int, int], CodeType] = {}
    _looks: Counter[tuple[int, int]] = Counter()
    _MOST_LOOKS = 100

    def _monitor_start(code: CodeType, offset: int) -> object:
        if code.co_name not in NAMES:
            return _DISABLE
        frame = sys._getframe(1)  # noqa: SLF001
        if not any(_suspicion(code, frame.f_globals)):
            return _DISABLE
        if _thread.workflow is not None and _checked() is not None:
            _see_start(frame)
        return None

    def _monitor_call(code: CodeType, offset: int, function: Any, first: object) -> object:
        if _thread.workflow is None and (id(code), offset) in _suspect_sites:
            return None
        while type(function) is functools.partial:
            function = function.func
        hazard = owner = None
        if (
            type(function) in (BuiltinFunctionType, MethodDescriptorType)
            and function.__name__ in NAMES
        ):
            owner = first if type(function) is MethodDescriptorType else function.__self__
            hazard = hazards.of_builtin(function, owner)
        caller = sys._getframe(1)  # noqa: SLF001
        if hazard is None:
            return None if _may_vary(code, offset, function, caller) else _DISABLE
        globals = caller.f_globals
        if not (hazard.in_libraries or package_of(globals) in hazards.HELPERS or is_users(globals)):
            return _DISABLE
        _suspect_sites[id(code), offset] = code
        if _checked() is not None:
            _see_builtin(hazard, owner, caller)
        return None

    def _may_vary(code: CodeType, offset: int, function: Any, caller: FrameType) -> bool:
        """A call of a parameter, say, may be of something else next time, so look a few more."""
        if _thread.workflow is None or not is_users(caller.f_globals):
            return False
        named = inspect.isroutine(function) or inspect.isclass(function)
        if named and getattr(function, "__name__", None) in code.co_names:
            return False
        _looks[id(code), offset] += 1
        return _looks[id(code), offset] < _MOST_LOOKS


def _take_hook() -> Callable[..., None] | None:
    """The profile hook to put on now, if any."""
    if _thread.hooked or _checked() is None:
        return None
    profiler = sys.getprofile()
    if not (profiler is None or callable(profiler)):
        return None  # cProfile can't share the hook, so it keeps it.
    _thread.hooked, _thread.profiler = True, profiler
    return _profile if profiler is None else _profile_too


def _unhook() -> None:
    # The code may have started a profiler of its own meanwhile.
    if sys.getprofile() in (_profile, _profile_too, None):
        sys.setprofile(_thread.profiler)
    _thread.hooked = False


# The hook takes itself off as this is called, which spares it the calls that `_unhook` makes.
_PAUSE = pause.__code__


def _profile(frame: FrameType, event: str, function: Any) -> None:
    if event == "call":
        code = frame.f_code
        if code is _PAUSE:
            _thread.hooked = False
            sys.setprofile(_thread.profiler)
        elif code.co_name in NAMES:
            _see_start(frame)
    elif event == "c_call" and function.__name__ in NAMES:
        owner = function.__self__
        if (hazard := hazards.of_builtin(function, owner)) is not None:
            _see_builtin(hazard, owner, frame)


def _profile_too(frame: FrameType, event: str, function: Any) -> None:
    _profile(frame, event, function)
    _thread.profiler(frame, event, function)


def _hook_again_in(frame: FrameType) -> None:
    """Python drops a profile hook that raises. Put ours back as the exception reaches a frame, so
    that the code's ``except`` and ``finally`` blocks are checked too.
    """

    def trace(*_: object) -> None:
        sys.settrace(None)
        frame.f_trace = None
        sys.setprofile(_profile if _thread.profiler is None else _profile_too)

    if sys.gettrace() is None:
        frame.f_trace = trace
        sys.settrace(trace)

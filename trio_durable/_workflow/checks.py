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
import json
import logging
import random
import signal
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from contextvars import ContextVar
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any, TypeVar

import outcome
import trio

from .._core.recorder import Unwind
from .._steps.loops import keep_debugger_out_of_trio
from . import hazards
from .hazards import NAMES, Hazard, is_users, package_of
from .turns import Branch
from .workflow import Workflow

logger = logging.getLogger("trio_durable")

T = TypeVar("T")

_BY_PROFILE = sys.version_info < (3, 12)
_CALLS = [dis.opmap[name] for name in ("CALL", "CALL_KW") if name in dis.opmap]
_VALIDATORS = ("BaseModel.__init__", "BaseModel.model_validate", "BaseModel.model_validate_json")
_SEED = random.Random.seed.__code__
# The engine's own work, which may run the user's validators, hooks and default factories.
_ENGINE = ("trio_durable._core", "trio_durable._steps", "trio_durable._values")

_unchecked = ContextVar("unchecked", default=False)
# Closing one of these would only set its loop going again.
_abandoned: list[object] = []


class _ThisThread(threading.local):
    # Whose code is running.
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
    while branch.refusals <= hazards.MOST_REFUSALS:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(*branch.generators.hooks(hooks.finalizer))
        _thread.workflow, _thread.branch = workflow, branch
        try:
            if _BY_PROFILE and not branch.in_engine:
                _hook()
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
        if message is hazards.GIVE_UP:
            break
        workflow.run.block(hazards.foreign_wait(code))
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


class _InEngine:
    """Around the engine's own work within a branch, which the profile hook would only slow."""

    def __enter__(self, *_: object) -> None:
        if (branch := _thread.branch) is not None:
            branch.in_engine += 1

    def __exit__(self, *_: object) -> None:
        if (branch := _thread.branch) is not None:
            branch.in_engine -= 1
            if _BY_PROFILE and not branch.in_engine:
                _hook()


class _InWorkflow(_InEngine):
    """The reverse: around the user's code, within the engine's."""

    __enter__, __exit__ = _InEngine.__exit__, _InEngine.__enter__


in_engine, in_workflow = _InEngine(), _InWorkflow()


def running() -> Workflow | None:
    """The workflow whose code this thread is running."""
    return _thread.workflow


def caught_up() -> None:
    """Replay has reached the end of the history, perhaps in the middle of a turn."""
    if _BY_PROFILE:
        _hook()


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


def _checked() -> Workflow | None:
    """The workflow whose code is running now, if that is to be checked."""
    workflow, branch = _thread.workflow, _thread.branch
    if workflow is None or branch is None or branch.in_engine or _unchecked.get():
        return None
    return workflow if workflow.run.journal.upcoming is None or workflow.turns.closed else None


# Judging a call.


def _see_start(frame: FrameType) -> bool:
    """A Python function with a suspect name begins. Say whether it may ever be a mistake."""
    code = frame.f_code
    if (hazard := hazards.of_code(code, frame.f_globals)) is not None:
        if hazard.is_asyncios and _is_modules_own(frame):
            hazard = hazards.SHARED_WAIT
        if code is not _SEED or frame.f_locals["a"] is None:
            _judge(hazard, frame.f_back)
        return True
    # No hook sees pydantic call a default factory that is compiled, such as `datetime.now`.
    if code.co_qualname in _VALIDATORS:
        if _checked() is not None and package_of(frame.f_globals) == "pydantic":
            _see_validation(frame)
        return True
    # Nor does the profile hook see into a `functools.partial`, which a dataclass's closure holds.
    # Taking another generated `__init__` for a dataclass's costs only a look at its class.
    if _BY_PROFILE and code.co_name == "__init__" and code.co_filename.startswith("<"):
        names = frame.f_locals
        shared = {id(names[name]) for name in code.co_freevars}
        if any(type(names[name]) is functools.partial for name in code.co_freevars):
            given = [name for name in code.co_varnames if id(names.get(name)) not in shared]
            _see_defaults(type(names[code.co_varnames[0]]), given, frame)
            return True
    return False


def _is_modules_own(frame: FrameType) -> bool:
    """Whether an asyncio workflow is calling a method of a lock or a queue that is a global."""
    workflow = _checked()
    if workflow is None or workflow.asyncio_loop is None or "self" not in frame.f_code.co_varnames:
        return False
    module = _module_calling(frame, "asyncio", "contextlib")
    return is_users(module) and _holds(module, frame.f_locals["self"])


def _module_calling(frame: FrameType, *through: str) -> dict[str, Any]:
    modules = (each.f_globals for each in hazards.stack(frame))
    return next((each for each in modules if package_of(each) not in through), {})


def _holds(module: dict[str, Any], value: object) -> bool:
    return any(each is value for each in module.values())


def _see_validation(frame: FrameType) -> None:
    names = frame.f_locals
    model = names.get("cls") or type(names["self"])
    if hazards.has_hazardous_default(model):
        given = names.get("data", names.get("obj"))
        with contextlib.suppress(KeyError, TypeError, ValueError):  # Pydantic says what is wrong.
            given = json.loads(names["json_data"])
        if (hazard := hazards.taken_default(model, given, in_init="self" in names)) is not None:
            _judge(hazard, frame.f_back)


def _see_defaults(cls: type, given: Iterable[str], frame: FrameType) -> None:
    for default in hazards.defaults_of(cls):
        if default.hazard is not None and default.names.isdisjoint(given):
            _judge(default.hazard, frame.f_back)


def _see_builtin(hazard: Hazard, owner: object, caller: FrameType) -> None:
    # Other executions draw from a module's generator too, but not from a workflow's own.
    if isinstance(owner, random.Random) and not (
        _holds(vars(random), owner) or _holds(_module_calling(caller, "random"), owner)
    ):
        return
    if not hazards.applies(hazard, owner, _count_of_arguments(caller)):
        return
    if package_of(caller.f_globals) != "trio":  # Which wakes its own loop through a socket.
        _judge(hazard, caller)


def _judge(hazard: Hazard, caller: FrameType | None) -> None:
    """Block the run and leave its code, if it is the user's code that is behind this call."""
    workflow = _checked()
    if workflow is None or _thread.collecting or (hazard.only_reads and workflow.turns.closed):
        return
    on_asyncio = workflow.asyncio_loop is not None
    if on_asyncio and hazard.is_asyncios:
        return
    frames = list(takewhile(lambda each: each.f_code is not drive.__code__, hazards.stack(caller)))
    if not _asked_for(hazard, frames) or _is_aside(frames) or _is_seeding(hazard, frames):
        return
    through = [each for each in hazards.called_by_user(frames) if not is_users(each.f_globals)]
    through = [each for each in through if "<locals>" not in each.f_code.co_qualname]
    name = hazards.name_of(through[-1]) if through and hazard.name != "os.environ" else None
    workflow.run.block(hazard.explain(hazards.where(frames), name, on_asyncio))
    assert _thread.branch is not None
    _thread.branch.stopped += 1
    # Code that catches everything, and tries again at once, would never give the worker back.
    if _thread.branch.stopped <= hazards.MOST_REFUSALS:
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
        if hazard.through is None:
            if package != "trio" and package not in sys.stdlib_module_names:
                return True
        elif not hazard.counts_in(frame.f_globals):
            return False
    return False


def _is_seeding(hazard: Hazard, frames: list[FrameType]) -> bool:
    """Whether this is within numpy's ``RandomState(seed)``, which keeps nothing but its seed."""
    return hazard.only_reads and any(
        _count_of_arguments(frame) and "RandomState" in _callee_of(frame) for frame in frames
    )


def _callee_of(frame: FrameType) -> list[object]:
    """The parts of the dotted name that a frame is calling, which begin where its call does."""
    before = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    starts = [each.positions and each.positions[::2] for each in before]
    return [each.argval for each, start in zip(before, starts, strict=True) if start == starts[-1]]


def _count_of_arguments(caller: FrameType) -> int | None:
    """How many arguments the call that a frame is making has, if that shows."""
    opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    return count if opcode in _CALLS else None


def _is_aside(frames: list[FrameType]) -> bool:
    """Whether the call comes from something that only happens to run within the workflow."""
    handlers: list[Any] = [*gc.callbacks, *map(signal.getsignal, signal.valid_signals())]
    handlers += [type(each).__call__ for each in handlers if callable(each)]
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
    # The places that have called a hazard, and how often the user's others have been looked at.
    _suspect_sites: dict[tuple[int, int], CodeType] = {}
    _looks: Counter[tuple[int, int]] = Counter()
    _MOST_LOOKS = 100

    def _monitor_start(code: CodeType, offset: int) -> object:
        if code.co_name not in NAMES:
            return _DISABLE
        if _thread.workflow is None and (id(code), offset) in _suspect_sites:
            return None
        if not _see_start(sys._getframe(1)):  # noqa: SLF001
            return _DISABLE
        _suspect_sites[id(code), offset] = code
        return None

    def _monitor_call(code: CodeType, offset: int, function: Any, first: object) -> object:
        site = id(code), offset
        if _thread.workflow is None and site in _suspect_sites:
            return None
        while type(function) is functools.partial:
            function = function.func
        hazard = owner = None
        is_builtin = type(function) in (BuiltinFunctionType, MethodDescriptorType)
        if is_builtin and function.__name__ in NAMES:
            owner = first if type(function) is MethodDescriptorType else function.__self__
            hazard = hazards.of_builtin(function, owner)
        caller = sys._getframe(1)  # noqa: SLF001
        if hazard is None:
            if _thread.workflow is None or not is_users(caller.f_globals):
                return _DISABLE
            _looks[site] += 1  # A call of a parameter, say, may be of something else next time.
            return None if _looks[site] < _MOST_LOOKS else _DISABLE
        if not (hazard.counts_in(caller.f_globals) or is_users(caller.f_globals)):
            return _DISABLE
        _suspect_sites[site] = code
        if _checked() is not None:
            _see_builtin(hazard, owner, caller)
        return None


def _hook() -> None:
    """Put the profile hook on, if the running code is to be checked."""
    if not _thread.hooked and _checked() is not None:
        profiler = sys.getprofile()
        if profiler is None or callable(profiler):  # cProfile can't share it, and so keeps it.
            _thread.hooked, _thread.profiler = True, profiler
            sys.setprofile(_profile if profiler is None else _profile_too)


def _unhook() -> None:
    # The code may have started a profiler of its own meanwhile.
    if sys.getprofile() in (_profile, _profile_too, None):
        sys.setprofile(_thread.profiler)
    _thread.hooked = False


# The hook takes itself off as this is called, which spares it the calls that `_unhook` makes.
_PAUSE = _InEngine.__enter__.__code__
# By id, the harmless functions that have a suspect name.
_cleared: dict[int, CodeType] = {}
_MOST_CLEARED = 4096


def _profile(frame: FrameType, event: str, function: Any) -> None:
    if event == "call":
        code = frame.f_code
        if code is _PAUSE:
            _thread.hooked = False
            sys.setprofile(_thread.profiler)
        elif code.co_name in NAMES and id(code) not in _cleared and not _see_start(frame):
            if len(_cleared) > _MOST_CLEARED:  # Code that makes classes would fill it.
                _cleared.clear()
            _cleared[id(code)] = code
    elif event == "c_call" and function.__name__ in NAMES:
        owner = function.__self__
        if type(owner) is not dict and (hazard := hazards.of_builtin(function, owner)):
            _see_builtin(hazard, owner, frame)


def _profile_too(frame: FrameType, event: str, function: Any) -> None:
    _profile(frame, event, function)
    _thread.profiler(frame, event, function)


def _hook_again_in(frame: FrameType) -> None:
    """Python drops a profile hook that raises. Put ours back as the exception reaches a frame, so
    that the code's ``except`` and ``finally`` blocks are checked too.
    """

    tracer, local = sys.gettrace(), frame.f_trace

    def trace(frame: FrameType, event: str, arg: object) -> Any:
        sys.settrace(tracer)
        frame.f_trace = local
        sys.setprofile(_profile if _thread.profiler is None else _profile_too)
        return local and local(frame, event, arg)

    frame.f_trace = trace
    sys.settrace(trace)

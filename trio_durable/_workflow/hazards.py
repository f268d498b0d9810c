"""What workflow code must not call, what to write instead, and whose code is whose.

`checks` looks calls up here as they are made, and `review` as it reads the source.
"""

import dataclasses
import functools
import inspect
import io
import os
import random
import sys
import sysconfig
import typing
from collections.abc import Container, Generator, Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    MethodDescriptorType,
    ModuleType,
    NoneType,
    UnionType,
    coroutine,
)
from typing import Any, NamedTuple

import attrs
import msgspec
import trio
from trio.lowlevel import Task

A_STEP = "a step: move it into a @durable.function and call that with ctx.run"
_WAITS = "isn't durable"
_NOT_DURABLE = "a replay can't repeat"

# What these packages and modules do, they do for their caller. Any other has ends of its own.
_PLUMBING = """bz2 codecs collections configparser contextlib csv dataclasses datetime dbm email
    filecmp fileinput functools genericpath getpass glob gzip json lzma os pathlib posixpath queue
    random secrets shelve shutil socket statistics tarfile tempfile tomllib uuid xml zipfile
    decouple dotenv environ environs pydantic_settings django.utils.timezone django.utils.crypto
    django.db.models.base django.db.models.fields"""
# So do these, apart from reading their settings from the environment.
_DATA_LIBRARIES = " numpy pandas PIL pydantic"
# But here one looks the machine over, as to count its processors.
_HOUSEKEEPING = "pandas.compat"

# Nothing is stopped that happens under these: imports, logging, debuggers, tracing and metrics.
BYSTANDERS = frozenset(
    """_frozen_importlib _frozen_importlib_external importlib zipimport warnings _py_warnings
    traceback weakref platform ctypes logging structlog loguru rich tqdm bdb pdb ipdb pudb
    IPython debugpy pydevd coverage opentelemetry sentry_sdk ddtrace logfire newrelic datadog
    statsd prometheus_client""".split()  # noqa: SIM905
)


class Hazard(NamedTuple):
    """A function that workflow code must not call."""

    does: str
    remedy: str = A_STEP
    # If it only reads, it does no harm in code that is being unwound.
    only_reads: bool = False
    # The packages in which it counts, besides the user's own. None stands for all.
    through: frozenset[str] | None = frozenset((_PLUMBING + _DATA_LIBRARIES).split())
    # It is harmless when it is given more arguments than this, such as a time.
    most_arguments: int | None = None
    name: str = ""

    def counts_in(self, globals: Mapping[str, Any]) -> bool:
        """Whether a library's module calls it only because the module's own caller asks."""
        names = package_of(globals), str(globals.get("__name__"))
        if names[1].startswith(_HOUSEKEEPING):
            return self.through is None
        return self.through is None or not self.through.isdisjoint(names)

    @property
    def is_asyncios(self) -> bool:
        """Whether it is sound on the private loop of an asyncio workflow."""
        return self.name.startswith("asyncio.") and self.name != "asyncio.to_thread"

    def explain(self, where: str, name: str | None = None, on_asyncio: bool = False) -> str:
        """The reason to block the code that calls it, perhaps through the function ``name``."""
        verb, remedy = "awaits" if self.does is _WAITS else "calls", self.remedy
        if self.does not in (_WAITS, _NOT_DURABLE, SHARED_WAIT.does):
            remedy += ". If it is safe to repeat, put it inside `with ctx.unchecked():`"
        elif on_asyncio and self is not SHARED_WAIT:
            remedy = "asyncio's own sleep, timeout, TaskGroup, Queue and Semaphore"
        what = self.name if name is None or self is SHARED_WAIT else name
        return f"workflow code at {where} {verb} {what}, which {self.does}; use {remedy}"


_CLOCK = Hazard("reads the clock", "await ctx.now()", True)
_CHANCE = Hazard("is random", "await ctx.random(), or a random.Random that is seeded with it", True)
_ENVIRONMENT = Hazard(
    "depends on the process that runs it",
    "an argument, or " + A_STEP,
    only_reads=True,
    through=frozenset(_PLUMBING.split()),
)
_FILE = Hazard("touches a file")
_DATABASE = Hazard("uses a database", through=None)
SHARED_WAIT = Hazard(
    "binds itself to one run of one execution",
    "one that the workflow makes for itself or, to bound all executions, ctx.limit",
    through=None,
    name="a module's own asyncio lock, semaphore, event or queue",
)
_LOOP = Hazard(_NOT_DURABLE, 'ctx.open_nursery, or loop="asyncio" on the workflow')

# Each row is a module or a class, and its functions. One that only leads to these needs no row to
# be stopped, but does for `review` to find it.
_TABLE = {
    _CLOCK: """
        time: time time_ns monotonic monotonic_ns perf_counter perf_counter_ns clock_gettime
        time: clock_gettime_ns process_time process_time_ns thread_time thread_time_ns
        datetime.datetime: now utcnow
        datetime.date: today
        os: times
        trio: current_time
        django.utils.timezone: now
        pandas.Timestamp: now today utcnow
        pendulum: now today
        arrow: now utcnow""",
    _CLOCK._replace(most_arguments=0): "time: gmtime localtime ctime asctime",
    _CLOCK._replace(most_arguments=1): "time: strftime",
    _CHANCE: """
        os: urandom getrandom
        random.Random: random getrandbits seed
        secrets: token_bytes token_hex token_urlsafe randbelow""",
    _CHANCE._replace(remedy="await ctx.uuid()"): "uuid: uuid1 uuid4 uuid6 uuid7",
    _ENVIRONMENT: """
        os: getenv getcwd getpid getppid getuid geteuid getlogin uname cpu_count
        os.environ: __getitem__ __iter__
        platform: node
        socket: gethostname""",
    _ENVIRONMENT._replace(only_reads=False): """
        os: putenv unsetenv chdir
        builtins: input""",
    Hazard("holds up the whole worker", "await ctx.sleep"): """
        time: sleep
        select: select
        threading.Event: wait""",
    _FILE: """
        io: open
        io.IOBase: read readline readlines write writelines
        os: open read write stat lstat access listdir scandir readlink remove unlink rename replace
        os: mkdir makedirs rmdir chmod chown link symlink truncate utime statvfs
        os.path: exists isfile isdir getsize getmtime
        pathlib.Path: open read_text read_bytes write_text write_bytes exists touch unlink
        shutil: copy copyfile copytree move rmtree""",
    Hazard("uses the network"): "socket.socket: __init__",
    Hazard("uses the network", through=None): """
        socket: getaddrinfo gethostbyname gethostbyaddr create_connection
        socket.socket: bind connect connect_ex send sendall sendto sendmsg recv recv_into recvfrom
        ssl.SSLSocket: send read
        trio.SocketStream: send_all
        urllib.request: urlopen
        requests: get post put patch delete head request
        httpx: get post put patch delete head request""",
    _DATABASE: """
        sqlite3: connect
        sqlite3.Connection: execute executemany executescript commit
        sqlite3.Cursor: execute executemany executescript
        psycopg.Connection: connect
        psycopg.Cursor: execute executemany
        psycopg2: connect
        psycopg2.extensions.cursor: execute executemany""",
    Hazard("acts on a process", through=None): """
        os: system fork posix_spawn posix_spawnp execv execve kill killpg
        subprocess: run call check_call check_output
        subprocess.Popen: __init__
        multiprocessing.BaseProcess: start
        concurrent.futures.ProcessPoolExecutor: submit
        trio: run_process""",
    Hazard("uses a thread", through=None): """
        threading.Thread: start
        thread: start_new_thread
        concurrent.futures.ThreadPoolExecutor: submit
        trio.to_thread: run_sync
        trio.lowlevel: start_thread_soon
        anyio.to_thread: run_sync
        asgiref.SyncToAsync: __call__
        asgiref.AsyncToSync: __call__
        asyncio: to_thread""",
    _LOOP: """
        asyncio: run create_task ensure_future run_coroutine_threadsafe
        asyncio: get_event_loop get_running_loop new_event_loop
        asyncio.TaskGroup: __init__""",
    _LOOP._replace(through=None): """
        asyncio.BaseEventLoop: call_soon call_soon_threadsafe call_at
        asyncio.BaseEventLoop: create_task run_in_executor run_until_complete""",
    Hazard(_NOT_DURABLE, "ctx.open_nursery"): """
        trio: open_nursery run
        trio.Nursery: start_soon start
        trio.lowlevel: spawn_system_task""",
    Hazard(_NOT_DURABLE, "ctx.move_on_after or ctx.fail_after"): """
        trio: move_on_after move_on_at fail_after fail_at
        asyncio: timeout timeout_at""",
    Hazard(_WAITS, "ctx.sleep"): """
        trio: sleep sleep_until sleep_forever
        asyncio: sleep""",
    Hazard(_WAITS, "ctx.gather"): "asyncio: gather wait",
    Hazard(_WAITS, "ctx.fail_after"): "asyncio: wait_for",
    Hazard(_WAITS, "ctx.semaphore or ctx.limit"): """
        trio.Semaphore: acquire
        trio.Lock: acquire
        trio.CapacityLimiter: acquire
        asyncio.Semaphore: acquire
        asyncio.Lock: acquire""",
    Hazard(_WAITS, "ctx.promise or ctx.open_channel"): """
        trio.Event: wait
        asyncio.Event: wait
        trio.MemorySendChannel: send
        trio.MemoryReceiveChannel: receive
        asyncio.Queue: get put""",
}


def package_of(globals: Mapping[str, Any]) -> str:
    """The top-level package of a module."""
    return str(globals.get("__name__")).partition(".")[0]


def _key(package: str, qualname: str) -> str:
    # The package and not the module, which is often private, and moves between releases.
    return f"{package.partition('.')[0].lstrip('_')}.{qualname}"


def _key_of(function: Any) -> str | None:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isroutine(function) and hasattr(function, "__globals__"):  # Python's, or Cython's.
        name = function.__code__.co_qualname if inspect.isfunction(function) else None
        return _key(package_of(function.__globals__), name or function.__qualname__)
    if isinstance(function, BuiltinFunctionType) and function.__module__:
        return _key(function.__module__, function.__name__)
    return None


def _keys(owner: str, name: str) -> Iterator[str | None]:
    package, *path = *owner.split("."), name
    yield f"{owner}.{name}"
    yield _key(package, ".".join(path[-2:] if path[-2:][0][0].isupper() else path[-1:]))
    if package in ("os", "trio"):  # Their functions go by other names inside.
        found: object = os if package == "os" else trio
        for part in path:
            found = getattr(found, part, None)
        yield _key_of(found)


_BY_KEY = {
    key: hazard._replace(name=owner if name.startswith("__") else f"{owner}.{name}")
    for hazard, rows in _TABLE.items()
    for owner, names in (row.strip().split(":") for row in rows.strip().splitlines())
    for name in names.split()
    for key in _keys(owner, name)
    if key is not None
}
_BY_KEY["io.open"] = _FILE._replace(name="open")

# Only a function with one of these names can be a hazard, which spares most calls a look-up.
NAMES = {key.rpartition(".")[2] for key in _BY_KEY} | {"model_validate", "model_validate_json"}


@functools.cache
def _add_djangos_guard(async_unsafe: Any) -> None:
    """Under asyncio, what Django puts around its connections raises before a driver is reached."""
    guard = async_unsafe(print).__code__
    _BY_KEY[_key("django", guard.co_qualname)] = _DATABASE._replace(name="django.db.connection")
    NAMES.add(guard.co_name)
    if sys.version_info >= (3, 12):
        sys.monitoring.restart_events()


def of_code(code: CodeType, globals: Mapping[str, Any]) -> Hazard | None:
    """The hazard that a Python function is."""
    return _BY_KEY.get(_key(str(globals.get("__name__")), code.co_qualname))


def of_builtin(function: Any, owner: object) -> Hazard | None:
    """The hazard that a C function may be, given its ``__self__``. `applies` has the last word."""
    if owner is None or type(owner) is ModuleType:
        return _of_function(function.__module__, function.__name__)
    return _of_method(owner if isinstance(owner, type) else type(owner), function.__name__)


@functools.cache
def _of_function(module: str | None, name: str) -> Hazard | None:
    return _BY_KEY.get(_key(module or "", name))


@functools.lru_cache(maxsize=1024)
def _of_method(cls: type, name: str) -> Hazard | None:
    paths = (
        f"{str(each.__module__).lstrip('_')}.{each.__name__.lstrip('_')}" for each in cls.__mro__
    )
    return next(filter(None, (_BY_KEY.get(f"{path}.{name}") for path in paths)), None)


def applies(hazard: Hazard, owner: object, arguments: int | None) -> bool:
    """Whether a call is a mistake, on this object and with so many arguments if that is known."""
    if hazard.most_arguments is not None:
        return arguments is not None and arguments <= hazard.most_arguments
    if isinstance(owner, io.IOBase):
        try:
            return owner not in (sys.stdout, sys.stderr) and owner.fileno() not in (1, 2)
        except (OSError, ValueError):  # It is in memory.
            return False
    return True


def of_callable(function: Any, arguments: int | None) -> Hazard | None:
    """The hazard in calling an object, as far as that shows without the call."""
    while isinstance(function, functools.partial):
        arguments = None if arguments is None else arguments + len(function.args)
        function = function.func
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random"):
        # It was made outside the workflow, so executions share its state.
        return _CHANCE._replace(name="a shared generator")
    if owner is os.environ:
        return _BY_KEY["os.environ.__getitem__"]
    if function is random.Random:
        return _CHANCE._replace(name="random.Random with no seed") if arguments == 0 else None
    if isinstance(function, MethodDescriptorType) or function is random.Random.seed:
        return None
    if isinstance(function, BuiltinFunctionType):
        hazard = of_builtin(function, owner)
    else:
        key = _key_of(function.__init__ if inspect.isclass(function) else function)
        hazard = _BY_KEY.get(key or "")
    return hazard if hazard and applies(hazard, owner, arguments) else None


class Default(NamedTuple):
    """A field that has a default factory."""

    # The keywords by which a constructor may be given it.
    names: frozenset[str]
    factory: Any
    # If the factory is itself one. Compiled code, such as pydantic's, calls that unseen.
    hazard: Hazard | None


@functools.lru_cache(maxsize=1024)
def defaults_of(cls: type) -> list[Default]:
    """The default factories of a model, a struct, a dataclass or an attrs class of the user's."""
    if not is_users(vars(sys.modules.get(cls.__module__, sys))):
        return []
    fields: dict[str, Any] = {}
    if (pydantic := sys.modules.get("pydantic")) and issubclass(cls, pydantic.BaseModel):
        fields = cls.model_fields  # type: ignore[attr-defined]
    elif dataclasses.is_dataclass(cls):
        fields = {field.name: field for field in dataclasses.fields(cls)}
    elif issubclass(cls, msgspec.Struct):
        fields = {field.name: field for field in msgspec.structs.fields(cls)}
    elif attrs.has(cls):
        fields = {field.alias: field.default for field in attrs.fields(cls)}
    found = []
    for name, field in fields.items():
        if callable(factory := getattr(field, "default_factory", getattr(field, "factory", None))):
            if hazard := of_callable(factory, 0):
                what = f"{hazard.name} for the default of {cls.__name__}.{name}"
                hazard = hazard._replace(name=what)
            found.append(Default(_keywords(name, field), factory, hazard))
    return found


def _keywords(name: str, field: object) -> frozenset[str]:
    alias = getattr(field, "validation_alias", None) or name
    choices = getattr(alias, "choices", [alias])
    return frozenset([name, *(getattr(each, "path", [each])[0] for each in choices)])


def taken_default(hint: Any, given: object, *, in_init: bool = False) -> Hazard | None:
    """The hazard, if any, in a default that pydantic takes as it makes a value of plain data."""
    if not has_hazardous_default(hint):
        return None
    parts: list[tuple[Any, object]] = []
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        if len(options := [each for each in arguments if each is not NoneType]) == 1:
            parts = [(options[0], given)]
    elif origin is list and isinstance(given, list):
        parts = [(arguments[0], each) for each in given]
    elif origin is dict and isinstance(given, dict):
        parts = [(arguments[1], each) for each in given.values()]
    elif origin is None and isinstance(given, dict):
        # The model's own code may supply what the data lacks.
        own = hint.__pydantic_decorators__
        if _any_early(own.model_validators) or (hint.__pydantic_custom_init__ and not in_init):
            return None
        for default in defaults_of(hint):
            if default.hazard is not None and default.names.isdisjoint(given):
                return default.hazard
        for name, field in hint.model_fields.items():
            if not (field.metadata or _any_early(own.field_validators)):
                keywords = _keywords(name, field) & given.keys()
                parts += [(field.annotation, given[each]) for each in keywords]
    return next(filter(None, (taken_default(*part) for part in parts)), None)


def _any_early(validators: Mapping[str, Any]) -> bool:
    return any(each.info.mode != "after" for each in validators.values())


def has_hazardous_default(hint: Any) -> bool:
    """Whether a type is, or may hold, a pydantic model with a hazard as a default factory."""
    if typing.get_origin(hint) is not None:
        return any(map(has_hazardous_default, typing.get_args(hint)))
    return isinstance(hint, type) and _model_has_hazardous_default(hint)


@functools.lru_cache(maxsize=1024)
def _model_has_hazardous_default(cls: type) -> bool:
    models, hints = set(), list[Any]([cls])
    for hint in hints:
        hints += typing.get_args(hint)
        is_class = isinstance(hint, type) and hint not in models
        if is_class and issubclass(hint, sys.modules["pydantic"].BaseModel):
            models.add(hint)
            hints += [field.annotation for field in hint.model_fields.values()]
    return any(default.hazard for model in models for default in defaults_of(model))


# Whose code is whose.

# The top-level packages that have workflows. They are the user's, wherever they are installed.
_workflow_packages: set[str] = set()
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def adopt(workflow: Any) -> None:
    """A workflow is about to run. Count its package as the user's."""
    if async_unsafe := getattr(sys.modules.get("django.utils.asyncio"), "async_unsafe", None):
        _add_djangos_guard(async_unsafe)
    module = str(getattr(workflow, "__module__", None))
    if (package := module.partition(".")[0]) not in _workflow_packages:
        _workflow_packages.add(package)
        if sys.version_info >= (3, 12) and _is_installed(vars(sys.modules.get(module, sys))):
            sys.monitoring.restart_events()  # Its call sites have been passed over as a library's.


def is_users(globals: Mapping[str, Any]) -> bool:
    """Whether a module is the user's own, and not a library."""
    if (package := package_of(globals)) in ("trio", "trio_durable"):
        return False
    return package in _workflow_packages or not _is_installed(globals)


def _is_installed(globals: Mapping[str, Any]) -> bool:
    """Whether a module came with Python, or was put in place by an installer."""
    if not isinstance(file := globals.get("__file__"), str):
        return package_of(globals) in sys.stdlib_module_names
    return _is_installed_file(str(globals.get("__name__")), file)


@functools.lru_cache(maxsize=4096)
def _is_installed_file(module: str, file: str) -> bool:
    path = Path(file)
    if file.startswith(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & {*path.parts}:
        return True
    # As by `pip install --target`.
    root = path.parents[: module.count(".") + (path.stem == "__init__") + 1][-1:]
    return any(any(each.glob("*.dist-info")) for each in root)


# The other reasons to block workflow code, each with its line and its remedy.


# How often code may swallow the request to unwind before it is left where it is.
MOST_REFUSALS = 100

GIVE_UP = object()


@coroutine
def give_up() -> Generator[object, None, None]:
    """Tell `checks.drive` to stop driving the calling code."""
    yield GIVE_UP


def descends_from(task: Task, tasks: Container[Task]) -> bool:
    """Whether a task runs, at any depth, in a nursery of one of these."""
    while task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
        if task in tasks:
            return True
    return False


def misplaced_context() -> RuntimeError:
    """The error for a durable call from outside its workflow."""
    return RuntimeError(
        "a Context works only in its own workflow's code, while that runs; this call comes from a "
        "step, from another task or thread, or after the workflow ended. Have the step return a "
        "value, and make the call in the workflow"
    )


def plain_deadline() -> str:
    """The reason to block a durable call that is under one of trio's own deadlines."""
    return (
        f"the durable call at {here()} is under a plain trio deadline, which a restart "
        "would forget; use ctx.move_on_after or ctx.fail_after"
    )


def plain_nursery() -> str:
    """The reason to block a durable call that is in one of trio's own nurseries."""
    return (
        f"the durable call at {here()} is in a plain trio nursery, whose tasks run in "
        "no fixed order; use ctx.open_nursery"
    )


def direct_step(name: str) -> str:
    """The reason to block workflow code that calls a step as a plain function."""
    return (
        f"workflow code at {here()} calls step {name!r} directly, which records nothing "
        "and would run it again on every replay; use ctx.run(step, *args)"
    )


def abandoned_generator(generator: Any = None) -> str:
    """The reason to block a workflow that left a generator in the middle of a block."""
    which = "an async generator"
    if generator is not None:
        code = generator.ag_code
        which = f"the async generator at {code.co_filename}:{code.co_firstlineno} ({code.co_name})"
    return (
        f"{which} was left while it "
        "held a nursery, a scope or a limit, as happens when a loop breaks out of one. Open a "
        "nursery outside the generator, and otherwise wrap the generator in contextlib.aclosing"
    )


def foreign_wait(code: Any) -> str:
    """The reason to block a coroutine that has begun a wait which isn't durable."""
    frames: list[FrameType] = []
    while frame := getattr(code, "cr_frame", None) or getattr(code, "gi_frame", None):
        frames.insert(0, frame)
        code = getattr(code, "cr_await", None) or getattr(code, "gi_yieldfrom", None)
    inner = called_by_user(frames)
    what, remedy = name_of(inner[-1]) if inner else "something", A_STEP
    # `async with lock` reaches the function that has a remedy through one that hasn't.
    for frame in reversed(inner[-2:]):
        known = of_code(frame.f_code, frame.f_globals)
        if known is not None and package_of(inner[-1].f_globals) in ("trio", "asyncio"):
            what, remedy = known.name, known.remedy
            break
    return f"workflow code at {where(frames)} awaits {what}, which isn't durable; use {remedy}"


def here() -> str:
    """The file and line of the workflow code that is running."""
    frames = stack(inspect.currentframe())
    return where(takewhile(lambda frame: package_of(frame.f_globals) != "trio", frames))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def name_of(frame: FrameType) -> str:
    """A library's function, for a person."""
    return f"{package_of(frame.f_globals)}.{frame.f_code.co_qualname.removesuffix('.__init__')}"


def called_by_user(innermost_first: list[FrameType]) -> list[FrameType]:
    """The frames inside the last that the user wrote."""
    mine = _users_frame(innermost_first)
    return innermost_first[: innermost_first.index(mine)] if mine else []


def _users_frame(innermost_first: Iterable[FrameType]) -> FrameType | None:
    """The innermost frame that the user wrote. One that a dataclass generated has no line."""
    mine = [frame for frame in innermost_first if is_users(frame.f_globals)]
    written = [frame for frame in mine if not frame.f_code.co_filename.startswith("<")]
    return next(iter(written or mine), None)


def where(innermost_first: Iterable[FrameType]) -> str:
    """The file and line of the last frame that the user wrote."""
    if (frame := _users_frame(innermost_first)) is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename}:{frame.f_lineno} (in {frame.f_code.co_name})"

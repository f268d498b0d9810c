"""The application's database as one process has it: it writes rows, and engines depend on it."""

import contextvars
import copy
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Self, Unpack

import cattrs
import msgspec
import trio

from .._api.engine import check_hold
from .._api.runtime import Attachment, Runtime
from .._api.starts import Invocation, StartKeywords, StartOptions, message
from .._checks import Duration, check_name
from .._errors import StoreError
from .._functions.function import Definition
from .._functions.registry import Registry
from .._inspect.inspector import current_trace
from .._steps.attempt import Info, attempt_of
from .._steps.contexts import Contexts
from .._stores.cipher import KEYS_VARIABLE, Cipher
from .._values import Codec
from .connector import QUERY_SECONDS, AppConnector, AppTransaction
from .keys import TableKeys, ask_about_keys
from .outbox import Payload, Relay, ResolvePayload, SendPayload, StartPayload

# How long a process whose transactions are serializable goes without asking about keys again.
_ASKING_SECONDS = 60


class StartsWithOptions:
    """The base of what has a ``start`` that goes through the outbox."""

    _options = StartOptions()
    _message: tuple[Any, ...] | None = None

    def with_options(self, **options: Unpack[StartKeywords]) -> Self:
        """A copy whose ``start`` has what the engine chains on `Engine.start`.

        The options are ``priority``, ``timeout``, ``target``, ``delay``, ``tags``, ``reuse`` and
        ``with_message``, which is a topic, a value and, optionally, a key. ``timeout`` and
        ``delay`` count from when an engine carries the start out.
        """
        changed = copy.copy(self)
        changed._options = self._options.changed(**options)  # noqa: SLF001
        changed._message = options.get("with_message") or self._message  # noqa: SLF001
        return changed


class OutboxRows:
    """Checks a call, and gives the columns of its row.

    What it wasn't given it takes from the latest engine to have the database, even after that left.
    """

    def __init__(
        self,
        keys: Sequence[str] | None,
        converter: cattrs.Converter | None,
        propagate: Iterable[ContextVar[Any]] | None,
    ) -> None:
        self.given_keys = Cipher() if keys is None else Cipher.from_keys(keys)
        self.keys = TableKeys(Cipher.from_keys(keys))
        self._registry, self._has_converter = Registry((), Codec(converter)), converter is not None
        self._contexts, self._has_propagate = Contexts(propagate or ()), propagate is not None
        self._open_engines = 0
        self._ask_at = 0.0

    def follow(self, runtime: Runtime, keys: TableKeys) -> None:
        """Write as an engine does."""
        self._open_engines += 1
        self.keys = keys or self.keys
        if not self._has_converter:
            self._registry = runtime.options.registry
        if not self._has_propagate:
            self._contexts = runtime.options.contexts

    def forget(self, runtime: Runtime) -> None:
        """An engine leaves, and the next may have other functions under the same names."""
        self._open_engines -= 1
        if self._registry is runtime.options.registry:
            self._registry = Registry((), self._registry.codec)

    def start(
        self, id: str, fn: object, args: Any, kwargs: Any, options: StartOptions, with_message: Any
    ) -> dict[str, Any]:
        """The row of a start."""
        call = Invocation.of(self._registry, fn, args, kwargs)
        messages = [message(self._registry.codec, *with_message)] if with_message else []
        trace, context = current_trace(), self._contexts.capture()
        function = call.name, call.version, call.arguments
        return self._row(id, StartPayload(*function, trace, options, messages, context))

    def send(
        self, id: str, topic: str, value: object, key: str | None, hold: Duration | None
    ) -> dict[str, Any]:
        """The row of a message."""
        sent = message(self._registry.codec, topic, value, key)
        return self._row(id, SendPayload(*sent, check_hold(hold)))

    def resolve(self, id: str, name: str, value: object, hold: Duration | None) -> dict[str, Any]:
        """The row of a promise's value."""
        name = check_name(name, "a promise's name")
        data = self._registry.codec.encode_untyped(value)
        return self._row(id, ResolvePayload(name, data, check_hold(hold)))

    def _row(self, id: str, payload: Payload) -> dict[str, Any]:
        id, key = check_name(id, "an execution's id"), os.urandom(16).hex()
        return {
            "key": key,
            "kind": payload.__struct_config__.tag,
            "execution_id": id,
            "payload": self.keys.encrypt(msgspec.msgpack.encode(payload), key, id),
        }

    def may_lack_keys(self) -> bool:
        """Whether a row must pass `refuse_if_engines_have_keys` before it is added."""
        return not (self.keys or self._open_engines) and time.monotonic() >= self._ask_at

    def refuse_if_engines_have_keys(self, txn: AppTransaction) -> None:
        """Ask, in the application's own transaction."""
        have_keys, is_serializable = ask_about_keys(txn)
        if have_keys:
            raise StoreError(
                "the engines encrypt what they store, and this process has no key, so it would "
                f"write plain text to the outbox; give it their keys, in {KEYS_VARIABLE} or as keys"
            )
        if is_serializable:
            self._ask_at = time.monotonic() + _ASKING_SECONDS


class DatabaseKind(type):
    """Matches the databases that suit a step. Its name goes into the reason of a blocked one."""

    def __instancecheck__(cls, dependency: object) -> bool:
        return isinstance(dependency, AppDatabase) and dependency._kind is cls  # noqa: SLF001

    def attempt(cls, step: Definition, info: Info, plain: object, code: Any, *more: Any) -> Any:
        """Have the engine's database run a step's ``code``, which calls ``plain``.

        If that is a test's replacement it needs no database, and then ``code`` is given None.
        """
        attempt = attempt_of(info)
        if plain is not step.plain and attempt.steps.host.find_dependency(cls) is None:
            return code(None)
        database: Any = attempt.dependency(cls)
        return database._attempt(step, info, code, *more)  # noqa: SLF001


class AppDatabase(Attachment):
    """What `sql.Database` and Django's share. Each adds the ``_attempt`` of its kind of step."""

    def __init__(self, kind: DatabaseKind, rows: OutboxRows, steps_at_once: int) -> None:
        self._kind, self._rows = kind, rows
        # Steps queue here and not at the pool, where the application would be behind them.
        self._admission = threading.Semaphore(steps_at_once)

    @abstractmethod
    def _relay_connector(self) -> AppConnector:
        """A connector for the queries of an engine's relay, which come from one thread."""

    def _relay(self, runtime: Runtime) -> Relay:
        keys = TableKeys.of(self._rows.given_keys, runtime.batcher.store)
        return Relay(self._relay_connector(), keys, runtime)

    async def _attach(self, runtime: Runtime) -> None:
        relay = self._relay(runtime)
        self._rows.follow(runtime, relay.keys)
        if relay.keys:
            await _wait_briefly(_start_thread(relay.announce_keys))

    async def _serve(self, runtime: Runtime) -> None:
        stop = threading.Event()
        thread = _start_thread(self._relay(runtime).serve, stop)
        try:
            await trio.sleep_forever()
        finally:
            stop.set()
            self._rows.forget(runtime)
            await _wait_briefly(thread)

    async def _catch_up(self, runtime: Runtime) -> None:
        await trio.to_thread.run_sync(self._relay(runtime).catch_up)


async def catch_up(runtime: Runtime) -> None:
    """For a test's clock, which outruns the relay: carry out the rows that wait now."""
    for each in runtime.attachments:
        if isinstance(each, AppDatabase):
            await each._catch_up(runtime)  # noqa: SLF001


def _start_thread(work: Callable[..., None], *args: object) -> threading.Thread:
    run, name = contextvars.copy_context().run, "trio-durable outbox"
    thread = threading.Thread(target=run, args=[work, *args], name=name, daemon=True)
    thread.start()
    return thread


async def _wait_briefly(thread: threading.Thread) -> None:
    """A thread whose database is silent is left behind."""
    with trio.CancelScope(shield=True):
        await trio.to_thread.run_sync(thread.join, QUERY_SECONDS, limiter=trio.CapacityLimiter(1))

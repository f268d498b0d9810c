"""The application's database as one process has it: it writes rows, and engines depend on it."""

import copy
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, Unpack

import attrs
import cattrs
import msgspec

from .._api.engine import check_hold
from .._api.runtime import Attachment, Runtime
from .._api.starts import Invocation, StartKeywords, StartOptions, message
from .._checks import Duration, check_name
from .._errors import StoreError
from .._functions.registry import Registry
from .._inspect import observing
from .._steps.contexts import Contexts
from .._stores.cipher import KEYS_VARIABLE, Cipher
from .._stores.encryption import cipher_of
from .._stores.interface import Store
from .._values import Codec
from .connector import AppConnector, AppTransaction
from .keys import TableKeys, announce, ask_about_keys, rekey
from .outbox import Payload, Relay, ResolvePayload, SendPayload, StartPayload

# How long a process whose transactions are serializable goes without asking about keys again.
_ASKING_SECONDS = 60


@attrs.define
class _Writing:
    """How rows are written: as the latest engine to have the database does, even after it left."""

    registry: Registry
    keys: TableKeys
    contexts: Contexts
    open_engines: int = 0
    ask_at: float = 0


class AppDatabase(Attachment):
    """What `sql.Database` and Django's share. Each adds rows to a transaction in its own way."""

    def __init__(
        self,
        *,
        keys: Sequence[str] | None,
        converter: cattrs.Converter | None,
        propagate: Iterable[ContextVar[Any]] | None,
        steps_at_once: int,
    ) -> None:
        self._given_keys = Cipher() if keys is None else Cipher.from_keys(keys)
        self._has_converter = converter is not None
        self._has_propagate = propagate is not None
        # Steps queue here and not at the pool, where the application would be behind them.
        self._admission = threading.Semaphore(steps_at_once)
        # Shared with the copies that `with_options` makes.
        self._writing = _Writing(
            Registry((), Codec(converter)),
            TableKeys(Cipher.from_keys(keys)),
            Contexts(propagate or ()),
        )
        self._options = StartOptions()
        self._messages: list[tuple[Any, ...]] = []

    @abstractmethod
    def _relay_connector(self) -> AppConnector:
        """A connector for one engine's own queries, which are many."""

    def with_options(self, **options: Unpack[StartKeywords]) -> Self:
        """The same database, whose ``start`` has what the engine chains on `Engine.start`.

        The options are ``priority``, ``timeout``, ``target``, ``delay``, ``tags``, ``reuse`` and
        ``with_message``, which is a topic, a value and, optionally, a key. ``timeout`` and
        ``delay`` count from when an engine carries the start out.
        """
        changed = copy.copy(self)
        changed._options = self._options.changed(**options)  # noqa: SLF001
        if with_message := options.get("with_message"):
            changed._messages = [with_message]  # noqa: SLF001
        return changed

    # Each of these three checks a call, and gives the columns of its row.

    def _start_row(self, id: str, fn: object, args: Any, kwargs: Any) -> dict[str, Any]:
        registry = self._writing.registry
        call = Invocation(registry, fn, args, kwargs)
        messages = [message(registry.codec, *each) for each in self._messages]
        trace = observing.current_trace()
        function, context = (call.name, call.version), self._writing.contexts.capture()
        return self._row(
            id, StartPayload(*function, call.arguments, trace, self._options, messages, context)
        )

    def _send_row(
        self, id: str, topic: str, value: object, key: str | None, hold: Duration | None
    ) -> dict[str, Any]:
        codec = self._writing.registry.codec
        return self._row(id, SendPayload(*message(codec, topic, value, key), check_hold(hold)))

    def _resolve_row(
        self, id: str, name: str, value: object, hold: Duration | None
    ) -> dict[str, Any]:
        name = check_name(name, "a promise's name")
        data = self._writing.registry.codec.encode_untyped(value)
        return self._row(id, ResolvePayload(name, data, check_hold(hold)))

    def _row(self, id: str, payload: Payload) -> dict[str, Any]:
        id, key = check_name(id, "an execution's id"), os.urandom(16).hex()
        return {
            "key": key,
            "kind": payload.__struct_config__.tag,
            "execution_id": id,
            "payload": self._writing.keys.encrypt(msgspec.msgpack.encode(payload), key, id),
        }

    def _may_lack_keys(self) -> bool:
        """Whether a row must pass `_refuse_if_engines_have_keys` before it is added."""
        writing = self._writing
        return not (writing.keys or writing.open_engines) and time.monotonic() >= writing.ask_at

    def _refuse_if_engines_have_keys(self, txn: AppTransaction) -> None:
        have_keys, is_serializable = ask_about_keys(txn)
        if have_keys:
            raise StoreError(
                "the engines encrypt what they store, and this process has no key, so it would "
                f"write plain text to the outbox; give it their keys, in {KEYS_VARIABLE} or as keys"
            )
        if is_serializable:
            self._writing.ask_at = time.monotonic() + _ASKING_SECONDS

    def _rekey(self, connector: AppConnector) -> int:
        if not self._writing.keys:
            raise ValueError(
                f"there is no key to encrypt with; set {KEYS_VARIABLE}, or the option keys, to the "
                "new key followed by any old ones"
            )
        return rekey(connector, self._writing.keys)

    async def _attach(self, runtime: Runtime) -> None:
        writing, keys = self._writing, keys_for(self, runtime.batcher.store)
        writing.keys = keys or writing.keys
        if not self._has_converter:
            writing.registry = runtime.options.registry
        if not self._has_propagate:
            writing.contexts = runtime.options.contexts
        if keys:  # If this fails, the relay will see to it.
            connector = self._relay_connector()
            await connector.briefly(partial(announce, connector, has_keys=True))
            await connector.briefly(connector.close)

    async def _serve(self, runtime: Runtime) -> None:
        writing, connector = self._writing, self._relay_connector()
        writing.open_engines += 1
        try:
            await Relay(connector, keys_for(self, runtime.batcher.store), runtime).serve()
        finally:
            writing.open_engines -= 1
            if writing.registry is runtime.options.registry:
                # The next engine may have other functions under the same names.
                writing.registry = Registry((), runtime.options.registry.codec)
            await connector.briefly(connector.close)


def keys_for(database: AppDatabase, store: Store) -> TableKeys:
    """The keys with which an engine on this store reads and writes the tables."""
    return TableKeys(database._given_keys, cipher_of(store))  # noqa: SLF001


def admission_of(database: AppDatabase) -> threading.Semaphore:
    """What a ``def`` step holds while it uses the database."""
    return database._admission  # noqa: SLF001

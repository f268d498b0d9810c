"""What an outbox row asks for: how it is written, and what it does to the store."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from .._api.runtime import Runtime
from .._api.starts import check_repeat
from .._checks import check_name
from .._errors import SerializationError
from .._records.execution import ANY_VERSION, Execution, Mail, Route, draft, new_token
from .._records.journal import OutcomeKind
from .._stores.interface import Transaction
from .._transitions import held, reuse
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY
from ._keys import Keys
from ._tables import OutboxRow, timestamp

_Effect = Callable[[Transaction], object]


class Options(msgspec.Struct, array_like=True, frozen=True):
    """What `Database.with_options` gives a start."""

    priority: int = DEFAULT_PRIORITY
    timeout: float | None = None
    target: str = DEFAULT_TARGET
    delay: float = 0
    tags: dict[str, str] = {}
    reuse: bool = False


class Start(msgspec.Struct, array_like=True, frozen=True, tag="start"):
    """`Database.start`. A start by name has `ANY_VERSION`."""

    function: str
    version: int
    arguments: bytes
    trace: bytes
    options: Options
    messages: list[reuse.Message]

    def effect(self, id: str, runtime: Runtime) -> _Effect:
        """See `effect_of`."""
        registry = runtime.options.registry
        same = registry.codec.same_untyped_arguments
        if (fn := registry.functions.get((self.function, self.version))) is not None:
            signature = fn.signature(registry.codec)
            same = partial(signature.same, replay=False)
            if self.version == ANY_VERSION:
                signature.decode(self.arguments)
        if runtime.worker is not None:
            runtime.worker.reporter.started(self._draft(id, now=0))
        check = partial(
            check_repeat, self.function, self.arguments, lambda first: same(first, self.arguments)
        )
        return lambda txn: reuse.start(
            txn, self._draft(id, txn.now), self.arguments, self.messages, check
        )

    def _draft(self, id: str, now: float) -> Execution:
        options = self.options
        new = draft(
            id,
            Route(options.target, self.function, self.version),
            token=new_token(),
            priority=options.priority,
            now=now,
            by_name=self.version == ANY_VERSION,
            delay=options.delay,
            timeout=options.timeout,
            trace=self.trace,
        )
        new.tags, new.mail = options.tags, Mail(reusable=options.reuse)
        return new


class Send(msgspec.Struct, array_like=True, frozen=True, tag="send"):
    """`Database.send`."""

    topic: str
    value: bytes
    key: str | None
    hold: float | None

    def effect(self, id: str, runtime: Runtime) -> _Effect:
        """See `effect_of`."""
        return lambda txn: held.send(txn, id, self.topic, self.value, self.key, self.hold)


class Resolve(msgspec.Struct, array_like=True, frozen=True, tag="resolve"):
    """`Database.resolve`."""

    name: str
    value: bytes
    hold: float | None

    def effect(self, id: str, runtime: Runtime) -> _Effect:
        """See `effect_of`."""
        same = partial(runtime.options.registry.codec.same_untyped, replay=False)
        promise = self.name, OutcomeKind.VALUE, self.value
        return lambda txn: held.settle_promise(txn, id, *promise, self.hold, same)


Request = Start | Send | Resolve

_decode: Callable[[bytes], Request] = msgspec.msgpack.Decoder(Request).decode


def to_row(id: str, request: Request, keys: Keys) -> OutboxRow:
    """A new row for the application's session."""
    key = os.urandom(16).hex()
    return OutboxRow(
        key=key,
        kind=request.__struct_config__.tag,
        execution_id=id,
        payload=keys.encrypt(msgspec.msgpack.encode(request), key, id),
        created_at=timestamp(time.time()),
    )


def effect_of(row: Any, keys: Keys, runtime: Runtime) -> _Effect:
    """What a stored row does to the store. It raises if the row can't be read or can't be right."""
    id = check_name(row.execution_id, "an execution's id")
    try:
        request = _decode(keys.decrypt(row.payload, row.key, id))
    except msgspec.DecodeError as error:
        raise SerializationError(f"the row's payload can't be read ({error})") from None
    return request.effect(id, runtime)

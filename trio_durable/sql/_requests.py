"""What an outbox row asks for: how it is written, and what it does to the store."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from .._api.starts import Invocation
from .._core.mismatch import show_arguments
from .._errors import Conflict, SerializationError
from .._functions.registry import Registry
from .._records.execution import ANY_VERSION, Execution, Route, draft, new_token
from .._records.journal import OutcomeKind
from .._stores.interface import Transaction
from .._transitions import lifecycle, signals
from .._workflow.calls import DEFAULT_TARGET
from ..scheduling._policy import DEFAULT_PRIORITY
from ._keys import Keys
from ._tables import OutboxRow, timestamp


class Start(msgspec.Struct, array_like=True, frozen=True, tag="start"):
    """`Database.start`. A start by name has `ANY_VERSION`."""

    function: str
    version: int
    arguments: bytes
    trace: bytes = b""

    @classmethod
    def of(cls, call: Invocation, trace: bytes) -> "Start":
        """The request that starts this call."""
        return cls(call.name, call.version, call.arguments, trace)


class Send(msgspec.Struct, array_like=True, frozen=True, tag="send"):
    """`Database.send`."""

    topic: str
    value: bytes
    key: str | None = None


class Resolve(msgspec.Struct, array_like=True, frozen=True, tag="resolve"):
    """`Database.resolve`."""

    name: str
    value: bytes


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


def effect_of(
    row: Any, keys: Keys, registry: Registry, on_start: Callable[[Execution], None]
) -> Callable[[Transaction], None]:
    """What a stored row does to the store. It raises if the row can't be read or can't be right."""
    id = row.execution_id
    try:
        request = _decode(keys.decrypt(row.payload, row.key, id))
    except msgspec.DecodeError as error:
        raise SerializationError(f"the row's payload can't be read ({error})") from None
    if isinstance(request, Send):
        return lambda txn: signals.send(txn, id, request.topic, request.value, request.key)
    if isinstance(request, Resolve):
        same_value = partial(registry.codec.same_untyped, replay=False)
        promise = request.name, OutcomeKind.VALUE, request.value
        return lambda txn: signals.settle_promise(txn, id, *promise, same_value)
    new = draft(
        id,
        Route(DEFAULT_TARGET, request.function, request.version),
        token=new_token(),
        priority=DEFAULT_PRIORITY,
        now=0,
        by_name=request.version == ANY_VERSION,
        trace=request.trace,
    )
    same = registry.codec.same_untyped_arguments
    if (fn := registry.functions.get((request.function, request.version))) is not None:
        signature = fn.signature(registry.codec)
        same = partial(signature.same, replay=False)
        if new.by_name:
            signature.decode(request.arguments)
    on_start(new)
    return partial(_start, new, request.arguments, same)


def _start(
    new: Execution, arguments: bytes, same: Callable[[bytes, bytes], bool], txn: Transaction
) -> None:
    new = msgspec.structs.replace(new, created_at=txn.now, starts_at=txn.now, updated_at=txn.now)
    if (taken := lifecycle.start(txn, new, arguments)) is None:
        return
    holder, first = taken
    if holder.function != new.function:
        was, now = f"function {holder.function!r}", repr(new.function)
    elif first != arguments and not same(first, arguments):
        was, now = f"the arguments {show_arguments(first)}", show_arguments(arguments)
    else:
        return
    raise Conflict(f"execution {new.id!r} was started with {was}, not {now}; use another id")

"""Requests that are put to an execution's handlers, and what is kept of them.

A request is a message in a queue for its handler's name. It also has a `Receipt` from when it is
stored until it is answered, which outlasts the message: that is used up when the handler begins.
"""

import msgspec

from .execution import Parent


class Request(msgspec.Struct, frozen=True, gc=False):
    """As JSON, it is the data of the queued signal, and the outcome of the call that takes it."""

    # In hex. It is the digest of the asker's key, or else it is unique.
    id: str
    name: str
    arguments: msgspec.Raw


class Receipt(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A request that has no answer yet, and who wants one."""

    name: str
    # How long the answer is kept for askers that read it themselves; 0 if there are none.
    keep: float
    # The workflows that it is delivered to.
    askers: tuple[Parent, ...] = ()
    # If it has a key: its arguments with a digest for each value, which tell a repeat from a clash.
    arguments: bytes = b""


class Parameter(msgspec.Struct, frozen=True, gc=False):
    """One parameter of a handler. A serving block's `Called.expects` lists them by handler."""

    name: str
    required: bool
    expects: msgspec.Raw


encode_json = msgspec.json.encode
decode_request = msgspec.json.Decoder(Request).decode
decode_receipt = msgspec.msgpack.Decoder(Receipt).decode
decode_handlers = msgspec.json.Decoder(dict[str, list[Parameter]]).decode

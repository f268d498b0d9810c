"""An execution's journal as a JSON document that people keep, and replay in their tests."""

from collections.abc import Sequence
from typing import Any, get_args

import msgspec
from msgspec.structs import asdict

from .._errors import SerializationError
from .execution import FORMAT, Execution, Mending, Origin, Status
from .journal import Entry, OutcomeKind, Started

_ENTRY_TYPES = {kind.__name__.lower(): kind for kind in get_args(Entry)}
_JSON_FIELDS = ("arguments", "data", "error", "expects")


class _Header(msgspec.Struct):
    format: int


class _Document(_Header):
    """It leaves out the token, from which the execution's idempotency keys follow."""

    id: str
    function: str
    version: int
    status: Status
    target: str
    priority: int
    created_at: float
    starts_at: float
    deadline: float | None
    scheduled_at: float | None
    journal: list[dict[str, msgspec.Raw]]
    # Exports before format 3 have none of these.
    first_id: str | None = None
    trusted: int = 0
    context: msgspec.Raw = msgspec.Raw()


_COPIED = (
    *("id", "function", "version", "status", "target", "priority"),
    *("created_at", "starts_at", "deadline"),
)


def write_export(execution: Execution, journal: Sequence[Entry]) -> str:
    """One line of JSON."""
    document = {"format": FORMAT} | {name: getattr(execution, name) for name in _COPIED}
    document["scheduled_at"] = execution.origin.scheduled_at
    document["first_id"] = execution.origin.first_id
    document["trusted"] = execution.mending.trusted
    if execution.context:
        document["context"] = msgspec.Raw(execution.context)
    return msgspec.json.encode(document | {"journal": list(map(_write_entry, journal))}).decode()


def _write_entry(entry: Entry) -> dict[str, Any]:
    fields: dict[str, Any] = {"entry": type(entry).__name__.lower()}
    for name, value in asdict(entry).items():
        if isinstance(value, OutcomeKind):
            fields[name] = value.name.lower()
        elif value not in (None, b""):
            fields[name] = msgspec.Raw(value) if name in _JSON_FIELDS else value
    return fields


def read_export(text: str) -> tuple[Execution, list[Entry]]:
    """The inverse of `write_export`, with a blank token."""
    try:
        if not 1 <= (format := msgspec.json.decode(text, type=_Header).format) <= FORMAT:
            raise SerializationError(
                f"this history is in format {format}, and this release reads up to format "
                f"{FORMAT}; upgrade trio-durable"
            )
        document = msgspec.json.decode(text, type=_Document)
        journal = [_read_entry(fields) for fields in document.journal]
        if not journal or not isinstance(journal[0], Started):
            raise ValueError("its journal doesn't begin with the start")
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.MsgspecError) as error:
        raise SerializationError(
            f"this isn't one exported history ({type(error).__name__}: {error}); make one with "
            "`trio-durable export ID` or History.export()"
        ) from None
    execution = Execution(
        **{name: getattr(document, name) for name in _COPIED},
        serial=b"",
        token=b"",
        updated_at=journal[-1].at,
        position=len(journal),
        origin=Origin(scheduled_at=document.scheduled_at, first_id=document.first_id),
        mending=Mending(trusted=document.trusted),
        context=bytes(document.context),
    )
    return execution, journal


def _read_entry(raw: dict[str, msgspec.Raw]) -> Entry:
    fields: dict[str, Any] = {
        name: bytes(value) if name in _JSON_FIELDS else msgspec.json.decode(value)
        for name, value in raw.items()
    }
    kind = _ENTRY_TYPES[fields.pop("entry")]
    if "base" in fields:
        raise ValueError("a call's arguments aren't whole")
    if "ending" in fields:
        fields["ending"] = OutcomeKind[str(fields["ending"]).upper()]
    # A constructor checks no types, and the record's own decoder does.
    entry: Entry = msgspec.msgpack.decode(msgspec.msgpack.encode(kind(**fields)), type=kind)
    return entry

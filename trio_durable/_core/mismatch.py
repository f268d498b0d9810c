"""Saying how code and history differ."""

from .._records.journal import Called, Finished, Interrupted, OutcomeKind, Released
from .journal import Recorded, Unreadable

_SHOWN_BYTES = 200


def show_arguments(arguments: bytes) -> str:
    """The start of some stored arguments."""
    text = arguments[:_SHOWN_BYTES].decode(errors="ignore")
    return text + "..." if len(arguments) > _SHOWN_BYTES else text


def show_call(id: str, kind: str, name: str, arguments: bytes) -> str:
    """A call, for a person."""
    return f"call {id}, {kind} {name!r} with {show_arguments(arguments)}"


def show_entry(entry: Recorded) -> str:
    """What a journal entry says happened, for a person."""
    if isinstance(entry, Called):
        return show_call(entry.id, entry.kind, entry.name, entry.arguments)
    if isinstance(entry, Released):
        return f"the release of the permit from call {entry.id}"
    if isinstance(entry, Interrupted):
        return "a cancel of the execution"
    if isinstance(entry, Finished):
        return "the workflow to " + ("return" if entry.ending is OutcomeKind.VALUE else "raise")
    return f"an outcome of call {getattr(entry, 'id', '?')}"


def mismatch(expected: Recorded, came: str) -> str:
    """The reason to block when code and journal part ways."""
    if isinstance(expected, Unreadable):
        return (
            f"its history can't be read: {expected.problem}. Restore the store from a backup, or "
            "terminate the execution"
        )
    return (
        f"the code no longer matches its history: expected {show_entry(expected)}, but {came}. "
        "Restore the code, keep the old version listed, or guard the change with ctx.patched"
    )

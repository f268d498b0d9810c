"""The promises, mailboxes and handlers that an execution offers, and what each expects."""

from itertools import chain
from typing import Any, NamedTuple

import attrs

from .._records import keys
from .._records.asks import decode_handlers
from .._records.execution import FINAL, Execution
from .._records.items import decode_signal
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._stores.interface import Reader
from .._transitions import queries
from .._values import ErrorSummary, Expectation, describe_error, plain
from .window import REACH_ENTRIES, WINDOW_ENTRIES, backwards

_SHOWN = 20

# Calls, each with whether it is open.
RecentCalls = list[tuple[Called, bool]]


@attrs.frozen
class Input:
    """A promise that can still be settled, or a mailbox."""

    kind: Kind
    name: str
    # None if the wait was stored in format 1.
    expectation: Expectation | None
    # Whether a wait on it is open just now.
    awaited: bool


class Argument(NamedTuple):
    """One parameter of a handler."""

    name: str
    required: bool
    expectation: Expectation


class Answer(NamedTuple):
    """A handler's result, or its exception."""

    value: Any
    error: ErrorSummary | None


def expectation_in(call: Called) -> Expectation | None:
    """What a wait expects, if that was stored."""
    return Expectation(call.expects) if call.expects else None


def has_arrived(reader: Reader, execution: Execution, kind: str, name: str) -> bool:
    """Whether a promise is settled, or a mailbox has a message that is yet to be read."""
    if kind == Kind.PROMISE:
        return reader.get(keys.of(execution.serial, keys.promise(name))) is not None
    return bool(reader.scan(keys.of(execution.serial, keys.mailbox(name)), limit=1))


def inputs(reader: Reader, execution: Execution, recent: RecentCalls) -> list[Input]:
    """Those that it waits on now or did lately, by name, so that their order holds still."""
    found: dict[tuple[str, Kind], tuple[Called, bool]] = {}
    for call, is_open in recent:
        if call.kind in (Kind.PROMISE, Kind.RECEIVE):
            latest, awaited = found.get((call.name, call.kind), (call, False))
            found[call.name, call.kind] = latest, awaited or is_open
    chosen: list[Input] = []
    for call, awaited in sorted(found.values(), key=lambda each: not each[1]):
        if call.kind is Kind.RECEIVE or not has_arrived(reader, execution, call.kind, call.name):
            chosen.append(Input(call.kind, call.name, expectation_in(call), awaited))
            if len(chosen) == _SHOWN:
                break
    return sorted(chosen, key=lambda each: (each.name, each.kind))


def handlers(recent: RecentCalls) -> dict[str, list[Argument]]:
    """What each of the handlers that it serves just now takes, by the handler's name."""
    found = {
        name: [Argument(p.name, p.required, Expectation(bytes(p.expects))) for p in parameters]
        for call, is_open in recent
        if is_open and call.kind is Kind.SERVE and call.expects
        for name, parameters in decode_handlers(call.expects).items()
    }
    return dict(sorted(found.items()))


def answer_to(reader: Reader, execution: Execution, name: str, key: str) -> Answer | None:
    """The answer to the request that was made under a key, if it has one yet."""
    data = reader.get(keys.of(execution.key_space, keys.ANSWER + keys.request_id(name, key)))
    if data is None:
        return None
    if (signal := decode_signal(data)).ending is OutcomeKind.VALUE:
        return Answer(plain(signal.data), None)
    return Answer(None, describe_error(signal.data))


def recent_calls(reader: Reader, execution: Execution) -> RecentCalls:
    """The latest calls and then the oldest open ones, or none if the execution has ended."""
    if execution.status in FINAL:
        return []
    oldest = _oldest_open(reader, execution)
    open_ids = {call.id for call in oldest}
    settled: set[int] = set()
    found = []
    end = execution.position
    # The record names only the oldest open calls, so the others are looked for.
    for position, entry in backwards(reader, execution, end, max(0, end - REACH_ENTRIES)):
        if isinstance(entry, Settled):
            settled.add(entry.called)
        elif isinstance(entry, Called):
            if position not in settled:
                open_ids.add(entry.id)
            found.append((entry, position not in settled))
        if end - position >= WINDOW_ENTRIES and len(open_ids) >= execution.calls.count:
            break
    return found + [(call, True) for call in oldest]


def _oldest_open(reader: Reader, execution: Execution) -> list[Called]:
    return [call for call, _ in queries.open_calls(reader, execution, arguments=False)]


def wait_on(
    reader: Reader, execution: Execution, kind: Kind, name: str, start: int = 0
) -> Called | None:
    """An open wait on a promise or mailbox, or else the last among the entries from ``start`` on.

    It looks back without limit, because a wait that it missed could cost the execution.
    """
    earlier = (entry for _, entry in backwards(reader, execution, execution.position, start))
    for entry in chain(_oldest_open(reader, execution), earlier):
        if isinstance(entry, Called) and entry.kind is kind and entry.name == name:
            return entry
    return None

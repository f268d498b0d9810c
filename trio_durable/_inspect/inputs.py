"""The promises and mailboxes that an execution waits on, and what each expects."""

from collections.abc import Iterator

import attrs

from .._records import keys
from .._records.execution import FINAL, Execution
from .._records.journal import Called, Kind, Settled
from .._stores.interface import Reader
from .._transitions import queries
from .._values import Expectation
from .window import WINDOW_ENTRIES, backwards

_SHOWN = 20
# The record names only the oldest open calls. The others are looked for so far back.
_FARTHEST = 20_000


@attrs.frozen
class Input:
    """A promise that can still be settled, or a mailbox."""

    kind: Kind
    name: str
    # None if the wait was stored in format 1.
    expectation: Expectation | None
    # Whether a wait on it is open just now.
    awaited: bool


def expectation_in(call: Called) -> Expectation | None:
    """What a wait expects, if that was stored."""
    return Expectation(call.expects) if call.expects else None


def has_arrived(reader: Reader, execution: Execution, kind: str, name: str) -> bool:
    """Whether a promise is settled, or a mailbox has a message that is yet to be read."""
    if kind == Kind.PROMISE:
        return reader.get(keys.of(execution.serial, keys.promise(name))) is not None
    return bool(reader.scan(keys.of(execution.serial, keys.mailbox(name)), limit=1))


def inputs(reader: Reader, execution: Execution) -> list[Input]:
    """Those that it waits on now or did lately, by name, so that their order holds still."""
    if execution.status in FINAL:
        return []
    found: dict[tuple[str, Kind], tuple[Called, bool]] = {}
    for call, is_open in _recent_calls(reader, execution):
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


def _recent_calls(reader: Reader, execution: Execution) -> Iterator[tuple[Called, bool]]:
    """The latest calls and then the oldest open ones, each with whether it is open."""
    oldest = [call for call, _ in queries.open_calls(reader, execution, arguments=False)]
    open_ids = {call.id for call in oldest}
    settled: set[int] = set()
    end = execution.position
    for position, entry in backwards(reader, execution, end, max(0, end - _FARTHEST)):
        if isinstance(entry, Settled):
            settled.add(entry.called)
        elif isinstance(entry, Called):
            if position not in settled:
                open_ids.add(entry.id)
            yield entry, position not in settled
        if end - position >= WINDOW_ENTRIES and len(open_ids) >= execution.open_count:
            break
    for call in oldest:
        yield call, True


def latest_wait(
    reader: Reader, execution: Execution, kind: Kind, name: str, start: int = 0
) -> Called | None:
    """The last wait on a promise or mailbox, among the entries from ``start`` on."""
    for _, entry in backwards(reader, execution, execution.position, start):
        if isinstance(entry, Called) and entry.kind is kind and entry.name == name:
            return entry
    return None

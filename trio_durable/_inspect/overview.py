"""Everything on the first screen about one execution: what holds it up, and what it takes."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import attrs

from .._records import keys
from .._records.execution import FINAL, Execution, Status
from .._records.items import StreamItem, decode_handlers, decode_signal
from .._records.journal import Called, Kind, OutcomeKind, Settled
from .._stores.interface import Reader
from .._transitions import asks, progress, queries, rerun, signals
from .._transitions.basics import existing
from .._transitions.limiters import LimitUsage, usage
from .._values import ErrorSummary, Expectation, describe_error, masked
from .history import (
    WINDOW_ENTRIES,
    Timing,
    WantedCalls,
    Window,
    backwards,
    is_short,
    moment,
    timing,
)
from .listing import Workers
from .views import Description, describe, has_arrived

# Awaited children are followed so many levels down, and so many in all.
_DEPTH = 5
_CHILDREN = 20
_INPUTS = 20
# A screen of progress ends at whichever of these comes first.
_STREAM_ITEMS = 5000
_STREAM_BYTES = 500_000
_PASSAGES = 200
# Pieces of text that are shorter than this, on average, are parts of a line and not lines.
_TOKEN_LENGTH = 8

# Calls, each with whether it is open.
RecentCalls = list[tuple[Called, bool]]


class Input(NamedTuple):
    """A promise that can still be settled, or a mailbox."""

    kind: Kind
    name: str
    expectation: Expectation
    # Whether a wait on it is open just now.
    awaited: bool
    closed: bool


class Argument(NamedTuple):
    """One parameter of a handler."""

    name: str
    required: bool
    expectation: Expectation


class ShownOutcome(NamedTuple):
    """A handler's result, or its exception."""

    value: Any
    error: ErrorSummary | None


@attrs.frozen
class Situation:
    """What holds an execution up."""

    execution: Execution
    description: Description
    # The ids of its pending calls whose promise or message is there, but has yet to be taken.
    answered: set[str]
    # The limits that it waits for, by name, and the children that it awaits, by id.
    limits: dict[str, LimitUsage]
    children: dict[str, "Situation"]


class Overview(NamedTuple):
    """Its cost doesn't grow with the store or, if its calls are bounded, with the history."""

    now: datetime
    workers: Workers
    situation: Situation
    inputs: list[Input]
    handlers: dict[str, list[Argument]]
    # The promises that are settled, but that no recent call has waited on.
    early: dict[str, ShownOutcome]
    # How many requests have no answer yet, by their handler's name.
    unanswered: dict[str, int]
    state: dict[str, Any]
    window: Window
    timing: Timing
    # Why a retry would be refused, if it is rejected and that is quick to tell.
    no_retry: str | None

    @property
    def description(self) -> Description:
        """That of the execution itself."""
        return self.situation.description


def look_at(reader: Reader, id: str, workers: Workers, calls: WantedCalls) -> Overview:
    """An execution's overview."""
    execution = existing(reader, id)
    recent = recent_calls(reader, execution)
    may_retry = execution.status is Status.REJECTED and is_short(execution)
    return Overview(
        moment(reader.now),
        workers,
        _situation(reader, execution),
        inputs(reader, execution, recent),
        handlers(recent),
        _given_early(reader, execution),
        asks.waiting(reader, execution),
        state_of(reader, execution),
        calls.read(reader, execution),
        timing(reader, execution),
        rerun.refusal(reader, execution) if may_retry else None,
    )


def state_of(reader: Reader, execution: Execution) -> dict[str, Any]:
    """Its named values, for a person's eyes."""
    return {name: masked(data) for name, data in progress.read_state(reader, execution).items()}


def _situation(reader: Reader, root: Execution) -> Situation:
    followed = 0

    def follow(execution: Execution, depth: int) -> Situation:
        nonlocal followed
        found = Situation(execution, describe(reader, execution), set(), {}, {})
        for call in found.description.waiting_for:
            if call.kind in ("promise", "receive"):
                if has_arrived(reader, execution, call.kind, call.function):
                    found.answered.add(call.id)
            elif call.kind == "limit" and call.function not in found.limits:
                if (limit := usage(reader, call.function)) is not None:
                    found.limits[call.function] = limit
            elif call.kind == "rpc" and depth < _DEPTH and followed < _CHILDREN:
                followed += 1
                child = reader.execution(call.child_id or "")
                if child is not None and child.status not in FINAL:
                    found.children[child.id] = follow(child, depth + 1)
        return found

    return follow(root, 0)


# What it takes.


def _given_early(reader: Reader, execution: Execution) -> dict[str, ShownOutcome]:
    # In a long journal, the wait may be out of reach.
    settled = signals.settled_promises(reader, execution) if is_short(execution) else {}
    for _, entry in queries.stored_entries(reader, execution) if settled else ():
        if isinstance(entry, Called) and entry.kind is Kind.PROMISE:
            settled.pop(entry.name, None)
    return {name: _answer_in(each.ending, each.data) for name, each in settled.items()}


def _answer_in(ending: OutcomeKind, data: bytes) -> ShownOutcome:
    if ending is OutcomeKind.VALUE:
        return ShownOutcome(masked(data), None)
    return ShownOutcome(None, describe_error(data))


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
            mark = keys.of(execution.serial, keys.closed(call.name))
            closed = call.kind is Kind.RECEIVE and execution.mail.has_closed
            closed = closed and reader.get(mark) is not None
            # A wait that doesn't say what it accepts is shown as taking anything.
            expects = signals.expected_by(reader, execution, call) or b'[["any"]]'
            chosen.append(Input(call.kind, call.name, Expectation(expects), awaited, closed))
            if len(chosen) == _INPUTS:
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


def answer_to(reader: Reader, execution: Execution, name: str, key: str) -> ShownOutcome | None:
    """The answer to the request that was made under a key, if it has one yet."""
    data = reader.get(keys.of(execution.key_space, keys.ANSWER + keys.request_id(name, key)))
    if data is None:
        return None
    signal = decode_signal(data)
    return _answer_in(signal.ending, signal.data)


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
    for position, entry in backwards(reader, execution, end):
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


def wait_on(reader: Reader, execution: Execution, kind: Kind, name: str) -> Called | None:
    """An open wait on a promise or mailbox, or else the last one that is within reach."""
    latest = backwards(reader, execution, execution.position)
    for entry in chain(_oldest_open(reader, execution), (entry for _, entry in latest)):
        if isinstance(entry, Called) and entry.kind is kind and entry.name == name:
            return entry
    return None


# What it has published.


@attrs.define
class Passage:
    """One published value or, if it has ``pieces``, a run of text that one call streamed."""

    seq: int
    at: datetime
    call_id: str
    run: int
    # With ``pieces``: what each of them came with besides its text, if anything.
    value: Any
    pieces: list[str]

    @property
    def text(self) -> str:
        """Its pieces as one text."""
        short = sum(map(len, self.pieces)) < _TOKEN_LENGTH * len(self.pieces)
        spaced = any(each != each.strip() for each in self.pieces)
        return ("" if short or spaced or self.value else "\n").join(self.pieces)


class Published(NamedTuple):
    """A screen of a progress stream, and the number of its last entry."""

    passages: list[Passage]
    last: int


def published(reader: Reader, id: str, after: int) -> Published:
    """The entries that follow a number. Text is a string, or an object with one under ``text``."""
    passages: list[Passage] = []
    streaming: dict[tuple[str, int], Passage] = {}
    last = after
    for seq, item in _stream(reader, id, after):
        value, run, text = masked(item.data), item.run, None
        if isinstance(value, str):
            value, text = None, value
        elif isinstance(value, dict) and isinstance(value.get("text"), str):
            text = value.pop("text")
        passage = streaming.pop((item.call_id, run), None)
        if text is None or passage is None or passage.value != value:
            if len(passages) == _PASSAGES:
                break
            passages.append(passage := Passage(seq, moment(item.at), item.call_id, run, value, []))
        if text is not None:
            passage.pieces.append(text)
            streaming[item.call_id, run] = passage
        last = seq
    return Published(passages, last)


def _stream(reader: Reader, id: str, after: int) -> Iterator[tuple[int, StreamItem]]:
    end, room, size = after + _STREAM_ITEMS, _STREAM_BYTES, 4
    while after < end and (items := queries.stream(reader, id, after, min(size, end - after))[1]):
        for after, item in items:
            yield after, item
            if (room := room - len(item.data)) <= 0:
                return
        size *= 4

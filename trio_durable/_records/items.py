"""The smaller records in a store's ordered map."""

from typing import Literal

import msgspec

from .execution import Parent, Route
from .journal import Kind, OutcomeKind


class Signal(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An outcome that waits for its execution: a promise, a message or the answer to a call."""

    at: float
    ending: OutcomeKind = OutcomeKind.VALUE
    data: bytes = b"null"
    # A message's topic, or the name of a promise that was settled from outside.
    topic: str = ""
    # The `keys.send_key` of a message that was sent under one.
    send_key: bytes = b""
    # Of the answer to a request with a key: `Receipt.arguments`.
    arguments: bytes = b""


class Expected(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a wait accepts, in the code of the worker that last ran it."""

    worker: str
    call_id: str
    expects: bytes


class UnfitInput(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A promise's value or a message that didn't fit its wait. ``at`` is when it was given."""

    kind: Kind
    name: str
    data: bytes
    at: float
    reason: str


# The data of a throttle's signal that lets a call start. Any other is an invitation.
PASSED = b"null"


class Request(msgspec.Struct, frozen=True, gc=False):
    """A request. As JSON, it is a queued signal's data, and the outcome of the call that takes it.

    It is a message in a queue for its handler's name, and is used up when the handler begins. Its
    `Receipt` lasts until it is answered.
    """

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


class LateReply(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A child's outcome or a request's answer, for a workflow that was locked when it came."""

    link: Parent
    signal: Signal
    of_child: bool


class HandlerParameter(msgspec.Struct, frozen=True, gc=False):
    """One parameter of a handler. A serving block's `Called.expects` lists them by handler."""

    name: str
    required: bool
    expects: msgspec.Raw


class Cleanup(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Something to undo if the execution ends: a child, a place in a queue, or a permit."""

    child: str | None = None
    limiter: bytes = b""
    place: bytes | None = None


class Limiter(msgspec.Struct, array_like=True, gc=False):
    """A limit or, with ``per``, a throttle. It exists only while it is in use."""

    capacity: float
    per: float | None
    waiting: list[int]
    used: float = 0
    passed_over: int = 0
    last_expiry: float = 0
    alarm_at: float | None = None
    # The part of a throttle's ``used`` that isn't only an invitation.
    started: float = 0
    name: str = ""
    # For each priority that a limit has had waiters at: the turn that it served last, and the
    # latest turn taken without a ``fair_by`` key. See `_transitions.limiters`.
    served: dict[int, int] = {}
    unkeyed: dict[int, int] = {}
    served_key: bytes = b""


class KeyTurns(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The waiters of one ``fair_by`` key at one priority: how many, and the last one's turn."""

    waiting: int
    latest: int


class Charge(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Room in a throttle's window, for a call that has started or is invited to."""

    cost: float
    started: bool


class OwedPermit(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A permit that a fork's history says it holds, and which it has yet to ask for."""

    key: bytes
    name: str
    capacity: float
    fair_by: str | None = None
    call_id: str = ""


class LimiterWaiter(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A call in a limiter's queue."""

    id: str
    key: bytes
    cost: float
    call_id: str = ""


class Holder(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A call that has one of a limit's permits."""

    id: str
    call_id: str


class SavedCall(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A step's latest checkpoint or, if ``done``, a call's result that a retry in place kept."""

    call_id: str
    at: float
    data: bytes
    done: bool = False


class NamedValue(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One value of an execution's state, and the generation that set it."""

    name: str
    data: bytes
    generation: int


class HeldInput(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A signal that waits for its execution to start. ``key`` is its promise's, or its send key."""

    number: int
    expiry: float
    key: bytes


class StreamRun(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The claim and attempt in which a call last published, and the number that they were given."""

    epoch: int
    attempt: int
    run: int


class StreamItem(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One published value."""

    at: float
    data: bytes
    call_id: str
    attempt: int
    # Rises each time that the call's code starts again. Format 1 didn't count, and reads as 0.
    run: int = 0


Overlap = Literal["skip", "allow"]
CatchUp = Literal["latest", "all", "none"]


class Schedule(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """A cron schedule. Times are Unix seconds on the store's clock."""

    name: str
    cron: str
    timezone: str
    overlap: Overlap
    catch_up: CatchUp
    function: str
    version: int
    arguments: bytes
    by_name: bool
    target: str
    priority: int
    # The earliest tick that has been neither started nor dropped.
    next_at: float | None = None
    alarm_at: float | None = None
    # The execution that must finish before the next may start, under "skip".
    last_id: str | None = None
    # Ticks up to this time were missed, so they don't count as overlapping.
    missed_until: float = 0
    paused_at: float | None = None
    # The start and end of past pauses, kept while ticks from before them are still owed.
    pauses: tuple[tuple[float, float], ...] = ()
    # Whether a backfill started ``last_id``. Ticks that come during it are missed, not skipped.
    last_is_backfill: bool = False
    # Ticks that its overlap or catch-up policy has dropped: all, those since one last started, and
    # when the latest was.
    dropped: int = 0
    dropped_in_a_row: int = 0
    dropped_at: float | None = None

    @property
    def route(self) -> Route:
        """What an engine must serve to run its ticks."""
        return Route(self.target, self.function, self.version)


class WorkerProfile(msgspec.Struct, array_like=True, frozen=True, kw_only=True, gc=False):
    """Where a worker runs and what it serves. It may outlive the worker for a while."""

    name: str
    host: str
    pid: int
    started_at: float
    concurrency: int
    routes: tuple[Route, ...]


class Death(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A worker that ended without saying so, and when another found that out."""

    profile: WorkerProfile
    at: float


class WorkerLoad(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How busy a worker is: a hint for those of the same ``group``, which serve the same routes."""

    group: bytes
    busy: int
    capacity: int


decode_signal = msgspec.msgpack.Decoder(Signal).decode
decode_expected = msgspec.msgpack.Decoder(Expected).decode
decode_unfit_input = msgspec.msgpack.Decoder(UnfitInput).decode
decode_cleanup = msgspec.msgpack.Decoder(Cleanup).decode
decode_limiter = msgspec.msgpack.Decoder(Limiter).decode
decode_limiter_waiter = msgspec.msgpack.Decoder(LimiterWaiter).decode
decode_key_turns = msgspec.msgpack.Decoder(KeyTurns).decode
decode_holder = msgspec.msgpack.Decoder(Holder).decode
decode_saved_call = msgspec.msgpack.Decoder(SavedCall).decode
decode_named_value = msgspec.msgpack.Decoder(NamedValue).decode
decode_held_inputs = msgspec.msgpack.Decoder(list[HeldInput]).decode
# The data of the signal for a closed mailbox: the number and the value of each message.
decode_whole_mailbox = msgspec.msgpack.Decoder(list[tuple[bytes, bytes]]).decode
decode_stream_run = msgspec.msgpack.Decoder(StreamRun).decode
decode_charge = msgspec.msgpack.Decoder(Charge).decode
decode_owed_permit = msgspec.msgpack.Decoder(OwedPermit).decode
decode_stream_item = msgspec.msgpack.Decoder(StreamItem).decode
decode_schedule = msgspec.msgpack.Decoder(Schedule).decode
decode_death = msgspec.msgpack.Decoder(Death).decode
decode_worker_profile = msgspec.msgpack.Decoder(WorkerProfile).decode
decode_worker_load = msgspec.msgpack.Decoder(WorkerLoad).decode
encode_json = msgspec.json.encode
decode_request = msgspec.json.Decoder(Request).decode
decode_receipt = msgspec.msgpack.Decoder(Receipt).decode
decode_late_reply = msgspec.msgpack.Decoder(LateReply).decode
decode_handlers = msgspec.json.Decoder(dict[str, list[HandlerParameter]]).decode

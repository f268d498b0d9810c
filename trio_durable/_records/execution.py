"""The one mutable record that each execution has."""

import contextlib
import os
from enum import StrEnum
from typing import NamedTuple

import msgspec

from .._errors import SerializationError
from .._values import describe_error
from . import keys
from .journal import OutcomeKind

FORMAT = 3

# Started by name, so the first engine to claim it picks the version.
ANY_VERSION = 0

# The length that `Calls.positions` is cut to.
OPEN_CALLS_LISTED = 20


class Status(StrEnum):
    """Where an execution is in its life. The last three are final."""

    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
    PAUSED = "paused"
    BLOCKED = "blocked"
    RESOLVED = "resolved"
    REJECTED = "rejected"
    CANCELLED = "cancelled"


FINAL = frozenset({Status.RESOLVED, Status.REJECTED, Status.CANCELLED})


class Route(NamedTuple):
    """What an engine must serve to claim an execution."""

    target: str
    function: str
    version: int


class Parent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A history that awaits a child execution or an answer, and the key under which it does."""

    id: str
    token: bytes
    key: bytes


class _FieldGroup(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Fields of an `Execution` that change together. Copies share it, so it is replaced whole."""


class Origin(_FieldGroup, frozen=True):
    """Where an execution came from. Its start sets this."""

    parent: Parent | None = None
    started_by: str | None = None
    schedule: str | None = None
    scheduled_at: float | None = None
    forked_from: str | None = None
    # The serial, generation and call that a fork was cut at, which tell a repeat from a clash.
    fork_point: str | None = None
    # Shared with every execution that it starts: their trace id.
    trace: bytes = b""
    # If its id has been reused: stands for a serial in the keys that all the id's holders share.
    lineage: bytes = b""
    # The id that it was started under, if a reuse took that and listed it under another.
    first_id: str | None = None


class Calls(_FieldGroup, frozen=True):
    """The calls that have no outcome yet. Writing to the journal changes this."""

    # Positions of the latest entry of the oldest few, and how many there are in all.
    positions: tuple[int, ...] = ()
    count: int = 0
    # Steps that have had a failed attempt. It is in the retrying index while there are any.
    retrying: int = 0


class Progress(_FieldGroup, frozen=True):
    """What open calls have stored. Publishing and checkpoints change this."""

    published: int = 0
    # Whether there may be anything under `keys.SAVED`.
    has_saved: bool = False


class Holds(_FieldGroup, frozen=True):
    """What must be let go when it ends. Limits and children change this."""

    # Children awaited, and permits held or wanted.
    cleanups: int = 0
    # A fork waits for the permits that its copied history holds.
    permits_owed: int = 0


class Mail(_FieldGroup, frozen=True):
    """Its mailboxes. Sending, reading and closing change this."""

    messages: int = 0
    # Whether there may be anything under `keys.CLOSED`.
    has_closed: bool = False
    # Whether it was started with ``reuse``, and has read a message since it last began.
    reusable: bool = False
    has_read: bool = False


class Asks(_FieldGroup, frozen=True):
    """The requests put to it. Asking and answering change this."""

    # Requests so far, and those of them that have a receipt.
    requests: int = 0
    unanswered: int = 0
    # When the first of its kept answers may be deleted.
    answer_expiry: float | None = None


class Crashes(_FieldGroup, frozen=True):
    """Deaths of its process since it last made progress. Recovery changes this."""

    count: int = 0
    # How far it had come at the first: its position, and a digest of its steps' checkpoints.
    position: int = 0
    checkpoints: bytes = b""
    on_trial: bool = False


class Mending(_FieldGroup, frozen=True):
    """What has been tried to get it going. Blocking, resuming and retrying change this."""

    # Times that it has been retried in place, each of which rewrote its journal.
    retries: int = 0
    # Before this position, a recorded call stands even if the code gives other arguments.
    trusted: int = 0
    # The workers whose code couldn't go on with it.
    refused_by: tuple[str, ...] = ()


class Execution(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """An execution's state, apart from its values. Times are Unix seconds on the store's clock."""

    id: str
    # Unique, and ordered by creation. It prefixes the keys of the execution's other records.
    serial: bytes
    # Random, and new for each history: the seed of idempotency keys and child ids.
    token: bytes
    function: str
    version: int
    target: str
    priority: int

    # Its life cycle, by which the stores index it.
    status: Status
    created_at: float
    starts_at: float
    updated_at: float
    # Place in the queue: when it joined, in nanoseconds, made unique.
    ticket: int = 0
    # The worker that runs it. Set exactly while the status is running.
    owner: str | None = None
    epoch: int = 0
    # Journal entries so far, and the times that it has continued as new.
    position: int = 0
    generation: int = 0
    # Its arguments were stored without the annotations at hand.
    by_name: bool = False
    deadline: float | None = None
    alarm_at: float | None = None
    cancelled_at: float | None = None
    paused: bool = False

    # Users' data, which an encrypted store hides.
    blocked_reason: str | None = None
    # The name of the class that rejected it.
    error: str | None = None
    # Copies of a record share this dict, so replace it rather than change it.
    tags: dict[str, str] = {}
    # The propagated context variables, as a JSON object, or nothing.
    context: bytes = b""
    # As stored in an encrypted store: the fields above, which are then blank.
    sealed: bytes = b""

    origin: Origin = Origin()
    calls: Calls = Calls()
    progress: Progress = Progress()
    holds: Holds = Holds()
    mail: Mail = Mail()
    asks: Asks = Asks()
    crashes: Crashes = Crashes()
    mending: Mending = Mending()

    @property
    def own_id(self) -> str:
        """The id that its code knows it by."""
        return self.origin.first_id or self.id

    @property
    def finished_at(self) -> float | None:
        """When it ended, if it has."""
        return self.updated_at if self.status in FINAL else None

    @property
    def key_space(self) -> bytes:
        """The serial that its send keys and kept answers are under."""
        return self.origin.lineage or self.serial

    @property
    def route(self) -> Route:
        """What an engine must serve to claim it."""
        return Route(self.target, self.function, self.version)


def error_name(ending: OutcomeKind, data: bytes) -> str | None:
    """The `Execution.error` of one that ends so."""
    if ending is OutcomeKind.TIMED_OUT:
        return "TooSlowError"
    if ending is OutcomeKind.ERROR:
        with contextlib.suppress(SerializationError):  # Damaged, so it has no name.
            return describe_error(data).type
    return None


def new_token() -> bytes:
    """A history's random token."""
    return os.urandom(16)


def draft(
    id: str,
    route: Route,
    *,
    token: bytes,
    priority: int,
    now: float,
    by_name: bool = False,
    delay: float = 0,
    timeout: float | None = None,
    trace: bytes = b"",
) -> Execution:
    """An execution that has yet to be stored. Its timeout counts from the end of its delay."""
    return Execution(
        id=id,
        serial=b"",
        token=token,
        function=route.function,
        version=route.version,
        target=route.target,
        priority=priority,
        status=Status.QUEUED,
        created_at=now,
        starts_at=now + delay,
        updated_at=now,
        deadline=None if timeout is None else now + delay + timeout,
        by_name=by_name,
        # Traces leave the store, and the token must not.
        origin=Origin(trace=trace or keys.digest("trace", token)),
    )


encode_record = msgspec.msgpack.encode
decode_execution = msgspec.msgpack.Decoder(Execution).decode

"""The one mutable record that each execution has."""

import os
from enum import StrEnum
from typing import NamedTuple

import msgspec

from . import keys

FORMAT = 2

# Started by name, so the first engine to claim it picks the version.
ANY_VERSION = 0

# The length that `Execution.open_calls` is cut to.
OPEN_CALLS_LISTED = 20


class Status(StrEnum):
    """Where an execution is in its life. The last three are final."""

    QUEUED = "queued"
    RUNNING = "running"
    SUSPENDED = "suspended"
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
    """A run that awaits a child execution or an answer, and the key under which it does."""

    id: str
    token: bytes
    key: bytes


class Execution(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """An execution's state, apart from its values. Times are Unix seconds on the store's clock."""

    id: str
    # Unique, and ordered by creation. It prefixes the keys of the execution's other records.
    serial: bytes
    # Random, and new for each run: the seed of idempotency keys and child ids.
    token: bytes
    function: str
    version: int
    target: str
    priority: int
    status: Status
    created_at: float
    starts_at: float
    updated_at: float
    # Place in the queue: when it joined, in nanoseconds, made unique.
    ticket: int = 0
    # The worker that runs it. Set exactly while the status is running.
    owner: str | None = None
    epoch: int = 0
    # Journal entries so far.
    position: int = 0
    deadline: float | None = None
    alarm_at: float | None = None
    cancelled_at: float | None = None
    blocked_reason: str | None = None
    # Positions of the latest entry of the oldest few open calls, and how many are open in all.
    open_calls: tuple[int, ...] = ()
    open_count: int = 0
    # Deaths of its process since the journal last grew, and the position that they began at.
    crashes: int = 0
    crash_position: int = 0
    on_trial: bool = False
    # Its arguments were stored without the annotations at hand.
    by_name: bool = False
    # Times that it has continued as new.
    generation: int = 0
    messages: int = 0
    published: int = 0
    # Children awaited, and permits held or wanted.
    cleanups: int = 0
    # A fork waits for the permits that its copied history holds.
    permits_owed: int = 0
    parent: Parent | None = None
    schedule: str | None = None
    scheduled_at: float | None = None
    # The serial, generation and call that a fork was cut at, which tell a repeat from a clash.
    fork_point: str | None = None
    # Shared with every execution that it starts: their trace id.
    trace: bytes = b""
    # Copies of a record share this dict, so replace it rather than change it.
    tags: dict[str, str] = {}
    started_by: str | None = None
    forked_from: str | None = None
    # Open steps that have had a failed attempt. It is in the retrying index while there are any.
    retrying: int = 0
    # Times that it has been retried in place, each of which rewrote its journal.
    retries: int = 0
    # Whether there may be anything under `keys.SAVED`.
    has_saved: bool = False
    # Requests so far, and those of them that have a receipt.
    requests: int = 0
    unanswered: int = 0
    # When the first of its kept answers may be deleted.
    answer_expiry: float | None = None
    # Whether there may be anything under `keys.CLOSED`.
    has_closed: bool = False
    # Whether it was started with ``reuse``, and has read a message since it last began.
    reusable: bool = False
    has_read: bool = False
    # If its id has been reused: stands for a serial in the keys that all the id's holders share.
    lineage: bytes = b""
    # A digest of its steps' checkpoints as the latest death left them.
    crash_checkpoints: bytes = b""

    @property
    def key_space(self) -> bytes:
        """The serial that its send keys and kept answers are under."""
        return self.lineage or self.serial

    @property
    def route(self) -> Route:
        """What an engine must serve to claim it."""
        return Route(self.target, self.function, self.version)


def new_token() -> bytes:
    """A run's random token."""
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
        trace=trace or keys.digest("trace", token),
    )


encode_record = msgspec.msgpack.encode
decode_execution = msgspec.msgpack.Decoder(Execution).decode

"""What a running execution asks of the store, and what it hears back. None of it is stored.

A command with a ``key`` is answered by a signal under that key. Such a command is sent again
whenever the execution resumes with the call still open, and the repeat does nothing.
"""

from collections.abc import Sequence

import msgspec

from .execution import Execution
from .items import Signal
from .journal import Entry, OutcomeKind


class _Frozen(msgspec.Struct, frozen=True, gc=False):
    pass


class StartChild(_Frozen, frozen=True):
    """Start an execution. One with a parent answers with its result, any other with its id."""

    key: bytes
    child: Execution
    arguments: bytes


class CancelChild(_Frozen, frozen=True):
    """Ask the child behind a key to stop."""

    key: bytes


class Send(_Frozen, frozen=True):
    """Put a message in another execution's mailbox."""

    key: bytes
    id: str
    topic: str
    data: bytes


class Question(_Frozen, frozen=True):
    """A request for a handler of the execution with this id."""

    id: str
    name: str
    arguments: bytes
    request_id: bytes
    keyed: bool


class PutQuestion(_Frozen, frozen=True):
    """Put a request to an execution."""

    key: bytes
    question: Question


class Answer(_Frozen, frozen=True):
    """Give a handler's outcome to those who asked."""

    request_id: bytes
    name: str
    ending: OutcomeKind
    data: bytes


class CloseMailbox(_Frozen, frozen=True):
    """Refuse every later message on a topic."""

    topic: str


class SetState(_Frozen, frozen=True):
    """Set one of the execution's named values."""

    name: str
    data: bytes


class Acquire(_Frozen, frozen=True):
    """Queue for a limit's permit or, with ``per``, for a throttle."""

    key: bytes
    name: str
    priority: int
    capacity: float
    per: float | None = None
    cost: float = 1
    # Only for a limit: waiters with different keys take turns.
    fair_by: str | None = None
    call_id: str = ""


class Accept(_Frozen, frozen=True):
    """Answer a throttle's invitation: pass if there is still room, or else queue again."""

    request: Acquire


class LeaveLimiter(_Frozen, frozen=True):
    """Give up a permit, or the wait for one."""

    key: bytes


class Consume(_Frozen, frozen=True):
    """Delete a signal that has been used."""

    key: bytes


class Expect(_Frozen, frozen=True):
    """Say what the wait under a key accepts in this code, which its history may not show."""

    key: bytes
    call_id: str
    expects: bytes


class SetAside(_Frozen, frozen=True):
    """Take away a promise's value, or a message, that doesn't fit. ``key`` is as for `Consume`."""

    key: bytes
    name: str
    reason: str


class Publish(_Frozen, frozen=True):
    """Add to the progress stream; ``once`` if the call can never publish again."""

    data: bytes
    call_id: str
    attempt: int
    once: bool = False


class Checkpoint(_Frozen, frozen=True):
    """Keep a step's progress or, if ``done``, its result, until its call is settled."""

    call_id: str
    data: bytes
    done: bool = False


class Tag(_Frozen, frozen=True):
    """Add or replace tags. The answer is an error if that would make too many."""

    key: bytes
    tags: dict[str, str]


class BeginTrial(_Frozen, frozen=True):
    """The execution now runs alone, so the next death of its process is its own doing."""


Command = (
    StartChild
    | CancelChild
    | Send
    | PutQuestion
    | Answer
    | CloseMailbox
    | SetState
    | Acquire
    | Accept
    | LeaveLimiter
    | Consume
    | Expect
    | SetAside
    | Publish
    | Checkpoint
    | Tag
    | BeginTrial
)


class Suspend(_Frozen, frozen=True):
    """Sleep until ``wake_at`` or a signal on a watched key, unless there is news already."""

    wake_at: float | None
    cancel_seen: bool


class Release(_Frozen, frozen=True):
    """Go back to the queue; ``crashed`` if the execution's own code is ending the process."""

    crashed: bool = False


class Block(_Frozen, frozen=True):
    """Stop until someone puts right what the reason says."""

    reason: str
    # Whether other code might go on, and repeat no finished step in trying.
    portable: bool = True


class Finish(_Frozen, frozen=True):
    """End the execution."""

    ending: OutcomeKind
    data: bytes = b""


class Continue(_Frozen, frozen=True):
    """Start over with a fresh journal."""

    token: bytes
    arguments: bytes


ExitReason = Suspend | Release | Block | Finish | Continue


class Append(_Frozen, frozen=True):
    """One atomic write by an owner, refused unless token, epoch and position are as stored."""

    id: str
    token: bytes
    epoch: int
    position: int
    entries: Sequence[Entry]
    commands: Sequence[Command]
    # Wait keys to look under, each with the last message number already fetched.
    watches: dict[bytes, bytes]
    open_calls: tuple[int, ...]
    open_count: int
    exit_reason: ExitReason | None
    # Set on the first write of an execution that began to run before its start was stored.
    create: Execution | None = None


class Ack(_Frozen, frozen=True):
    """An append is on disk. ``signals`` are wait key, message number if any, and signal."""

    now: float
    signals: Sequence[tuple[bytes, bytes, Signal]]
    cancelled_at: float | None
    still_owned: bool
    # Limits that it has begun to wait for although it, or the ancestors that wait for it, hold
    # every permit: the name of each, and the ids of the holders.
    self_waits: Sequence[tuple[str, list[str]]] = ()
    serial: bytes = b""
    # After a `Finish`: whether it was begun again instead, for its unread messages.
    restarted: bool = False
    # After a `Finish` or a `Continue`: what to log about input that was never read.
    unread: str = ""
    # After a `Finish`: whether a waiting parent was told.
    reached_parent: bool = False
    # After a `Block`: whether it was queued instead, for a worker with other code.
    passed_on: bool = False
    # Whether it is to start nothing more, and its priority, which others may have changed.
    paused: bool = False
    priority: int | None = None

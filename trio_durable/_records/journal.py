"""The entries of a journal. Values, arguments and errors in them are JSON bytes."""

from enum import IntEnum, StrEnum

import msgspec

MAX_CALLS = 1_000_000


class Kind(StrEnum):
    """What a call does."""

    STEP = "step"
    WORKFLOW = "workflow"
    RPC = "rpc"
    DETACH = "detach"
    SLEEP = "sleep"
    DEADLINE = "deadline"
    PROMISE = "promise"
    RECEIVE = "receive"
    SEND = "send"
    LIMIT = "limit"
    PUBLISH = "publish"
    VALUE = "value"
    TAG = "tag"
    SERVE = "serve"
    REQUEST = "request"
    HANDLER = "handler"
    ASK = "ask"
    STATE = "state"
    CLOSE = "close"


class OutcomeKind(IntEnum):
    """How a call or an execution ended."""

    VALUE = 0
    ERROR = 1
    CANCELLED = 2
    TIMED_OUT = 3


class _Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    at: float


class Started(_Entry, tag=0, frozen=True):
    """The first entry of every journal."""

    arguments: bytes


class Called(_Entry, tag=1, frozen=True, omit_defaults=True):
    """A call was made. It times out at ``deadline``; a sleep ends at ``wake_at``."""

    id: str
    kind: Kind
    name: str
    arguments: bytes
    deadline: float | None = None
    wake_at: float | None = None
    # The execution that it started.
    child: str | None = None
    # JSON that describes what a promise, receive or serving block accepts. Replay ignores it.
    expects: bytes = b""
    # Only in the store: ``arguments`` is a difference from those of the call at this position.
    base: int | None = None


class Settled(_Entry, tag=2, frozen=True):
    """The call at position ``called`` got its one outcome."""

    id: str
    called: int
    ending: OutcomeKind
    data: bytes = b""
    attempts: int = 1


class Retried(_Entry, tag=3, frozen=True):
    """An attempt of the step at position ``called`` failed, and another follows."""

    id: str
    called: int
    attempt: int
    error: bytes
    retry_at: float


class Released(_Entry, tag=4, frozen=True):
    """The permit that call ``id`` took was given back."""

    id: str


class Patched(_Entry, tag=5, frozen=True):
    """``ctx.patched(name)`` is true from here on."""

    name: str


class Interrupted(_Entry, tag=6, frozen=True):
    """The whole execution was cancelled from outside, or ran out of time."""

    ending: OutcomeKind


class Finished(_Entry, tag=7, frozen=True):
    """The last entry: the execution's own outcome."""

    ending: OutcomeKind
    data: bytes = b""


class Completed(_Entry, tag=8, frozen=True):
    """The value of call ``id``, with its generated defaults filled in. It holds from here on.

    An empty id stands for the start's arguments, and "tags" for the tags that the code first read.
    "bytes ID" has where a step's result holds bytes, if its type changed while it was open.
    Like `Patched` it is no event, so replay skips it.
    """

    id: str
    data: bytes


Entry = (
    Started | Called | Settled | Retried | Released | Patched | Interrupted | Finished | Completed
)


class Failure(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a retry in place took out of a journal. Its positions no longer hold; its ids do."""

    at: float
    # The calls that were opened again, without their arguments, which the journal still has.
    calls: list[Called]
    entries: list[Entry]


decode_failure = msgspec.msgpack.Decoder(Failure).decode
# Arguments come out as they are stored. To read a journal, go through `deltas`.
decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode

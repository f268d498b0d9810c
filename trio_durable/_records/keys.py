"""The layout of a store's ordered map. Names go in as digests, so every key is short."""

import struct
from collections.abc import Callable
from hashlib import blake2b

from .._checks import MAX_NAME_BYTES

SERIAL_BYTES = 12
DIGEST_BYTES = 16

# Under `of(serial, ...)`, which one prefix deletes:
JOURNAL = b"j"  # + the position that follows a chunk of entries
FIRST_ARGUMENTS = b"a"
SAVED = b"c"  # + digest of the call id
FAILURE = b"f"  # + number of the retry
STREAM_RUN = b"p"  # + digest of the call id
REPLY = b"r"  # + digest. A promise or the answer to a call, for this history only.
MAIL = b"m"  # + digest of the topic + number
OWED = b"o"  # + number
STREAM = b"s"  # + number
CLEANUP = b"t"  # + reply key
WAITS = b"w"
EXPECTED = b"i"  # + wait key
REQUEST = b"q"  # + digest of the handler's name + number
RECEIPT = b"u"  # + request id
STATE = b"v"  # + digest of the name
CLOSED = b"x"  # + digest of the topic. As a wait key, it stands for all of that mailbox.
REPLACED = b"d"
# b"!" holds the bytes of a damaged record: see `_stores.damage`.

# Under `of(execution.key_space, ...)`:
SEND_KEY = b"k"  # + digest
ANSWER = b"y"  # + request id
EXPIRY = b"z"  # + time + request id
UNFIT = b"n"  # + number
ACTION = b"g"  # + digest of an action and its key

# Shared:
ALARM = b"A"  # + time + kind + name
BACKFILL = b"B"  # + digest of a schedule's name + serial
DEATH = b"D"  # + time + worker
FINISHED = b"F"  # + time + serial
HELD = b"H"  # + digest of the id; and that + number
INDEX = b"I"  # + list + serial: see `indexes`
KEYRING = b"K"
LIMIT = b"L"  # + digest
HOUR = b"Mh"  # + hour
TALLY = b"Mm"  # + minute + the salt of an open store
NOTICE = b"N"  # + worker + serial + wait key
PROBLEM = b"P"  # + a schedule's name
RATE = b"R"  # + digest
SCHEDULE = b"S"  # + name
TRASH = b"T"  # + serial
PROFILE = b"V"  # + worker
WORKER = b"W"  # + time + worker
LATE = b"Y"  # + digest of an id; and that + digest of a reply key

# Under a limit's or a throttle's own key:
LIMITER = b"v"  # + time. Each change has a new key, as PostgreSQL would walk one key's old values.
QUEUE = b"q"  # + place
HOLDER = b"h"  # + serial + reply key
TURNS = b"f"  # + priority + digest of a fair_by key
CHARGE = b"s"  # + expiry + ticket

# The kind of an alarm is one of these, HELD, LATE, LIMIT, RATE or SCHEDULE.
EXECUTION = b"e"
CHILD = b"C"  # + what it is to take from its parent + the number of the parent's retries + its id

_TIME = struct.Struct(">d")


def of(serial: bytes, part: bytes = b"") -> bytes:
    """The key, or key prefix, of one of an execution's records."""
    return EXECUTION + serial + part


def digest(text: str, token: bytes = b"") -> bytes:
    """Sixteen bytes that stand for a text, in the history that has this token."""
    return blake2b(text.encode(), digest_size=DIGEST_BYTES, key=token).digest()


def call_key(call_id: str, token: bytes) -> str:
    """A call's idempotency key, which is also the id of the execution that it starts."""
    return digest(call_id, token).hex()


def relisted_id(id: str, token: bytes) -> str:
    """The id that an execution gets when a reuse takes its own. Links to it can work it out."""
    suffix = "~" + digest("relisted", token)[:6].hex()
    return id.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def promise(name: str) -> bytes:
    """The wait key of a promise."""
    return REPLY + digest("promise " + name)


def reply(call_id: str) -> bytes:
    """The wait key under which the store answers a call."""
    return REPLY + digest("call " + call_id)


def throttle(call_id: str, attempt: int, name: str) -> bytes:
    """The wait key under which a throttle lets an attempt pass."""
    return REPLY + digest(f"throttle {call_id} {attempt} {name}")


def mailbox(topic: str) -> bytes:
    """The wait key of a topic."""
    return MAIL + digest(topic)


def closed(topic: str) -> bytes:
    """The key that marks a mailbox as closed."""
    return CLOSED + digest(topic)


def send_key(topic: str, key: str) -> bytes:
    """The key that marks a sender's key as used."""
    return SEND_KEY + digest(key, mailbox(topic))


def request_queue(name: str) -> bytes:
    """The wait key of the requests for a handler."""
    return REQUEST + digest(name)


def request_id(name: str, key: str) -> bytes:
    """The id of a request that has a key."""
    return digest(key, request_queue(name))


def held(id: str) -> bytes:
    """The key of the list of what is held for an id, which is also the prefix of the values."""
    return HELD + digest(id)


def saved(serial: bytes, call_id: str) -> bytes:
    """The key of what is saved for an open call."""
    return of(serial, SAVED + digest(call_id))


def schedule(name: str) -> bytes:
    """The key of a schedule's record, which is also the name of its lock and of its alarm."""
    return SCHEDULE + name.encode()


def backfill(name: str) -> bytes:
    """Under this, by serial, are the ids of a schedule's backfilled executions that take turns."""
    return BACKFILL + digest(name)


def problem(name: str) -> bytes:
    """The key of why a worker failed to fire a schedule, whose record may be past writing."""
    return PROBLEM + name.encode()


def finished(at: float, serial: bytes) -> bytes:
    """The key that lists a finished execution for purging."""
    return FINISHED + time(at) + serial


# A count in a form that sorts.
number: Callable[[int], bytes] = struct.Struct(">Q").pack


def time(value: float) -> bytes:
    """A time in a form that sorts."""
    return _TIME.pack(value if value > 0 else 0.0)


def time_at_start_of(key: bytes) -> float:
    """The inverse of `time`."""
    value: float = _TIME.unpack_from(key)[0]
    return value

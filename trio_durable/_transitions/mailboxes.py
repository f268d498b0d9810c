"""What is left in an execution's mailboxes."""

from typing import NamedTuple

from msgspec.structs import replace

from .._records import keys
from .._records.execution import Execution
from .._records.items import decode_signal
from .._stores.damage import is_stand_in
from .._stores.interface import Reader, Transaction
from .basics import pages

MOST_PER_TOPIC = 1000
# Past these, each further topic shows only its oldest message, and then no more topics are shown.
_MOST_BYTES = 4 << 20
_MOST_TOPICS = 1000

_DIGEST_BYTES = 16
_PAST_EVERY_NUMBER = b"\xff" * 9


class Unread(NamedTuple):
    """The oldest unread messages of a topic, and whether there are others."""

    values: list[bytes]
    more: bool


def unread(reader: Reader, execution: Execution) -> dict[str, Unread]:
    """The unread messages, by topic, at a cost that doesn't grow with a long backlog."""
    found: dict[str, Unread] = {}
    if not (execution.mail.messages or is_stand_in(execution)):
        return found
    prefix, after, room = keys.of(execution.serial, keys.MAIL), None, _MOST_BYTES
    while len(found) < _MOST_TOPICS and (first := reader.salvage(prefix, after=after, limit=1)):
        digest = first[0][0][:_DIGEST_BYTES]
        after = digest + _PAST_EVERY_NUMBER
        values: list[bytes] = []
        # Format 1 didn't store a message's topic.
        topic, more = f"#{digest.hex()}", False
        for _, message in pages(reader, prefix + digest, decode_signal):
            if message is None or (values and (room <= 0 or len(values) == MOST_PER_TOPIC)):
                more = True
                break
            topic = message.topic or topic
            values.append(message.data)
            room -= len(message.data)
        found[topic] = Unread(values, more)
    return dict(sorted(found.items()))


def warning(reader: Reader, execution: Execution) -> str:
    """What to log of an execution that has just ended, if it has left messages unread."""
    topics = unread(reader, execution)
    if not topics:
        return ""
    counts = [
        f"{'over ' * each.more}{len(each.values):,} on {topic!r}"
        for topic, each in list(topics.items())[:10]
    ]
    return (
        f"execution {execution.id!r} ended with unread messages: {', '.join(counts)}"
        f"{', ...' * (len(topics) > len(counts))}. Its description shows them; to leave none, "
        "use ctx.close_mailbox or start it with .reuse()"
    )


def has_unread(reader: Reader, execution: Execution) -> bool:
    """Whether any message is unread."""
    prefix = keys.of(execution.serial, keys.MAIL)
    return bool(execution.mail.messages and reader.salvage(prefix, limit=1))


def close(txn: Transaction, execution: Execution, topic: str) -> None:
    """Refuse every later send on a topic."""
    txn.put(keys.of(execution.serial, keys.closed(topic)), b"")
    execution.mail = replace(execution.mail, has_closed=True)
    txn.save(execution)


def reopen_all(txn: Transaction, execution: Execution) -> None:
    """Undo every `close`. The caller saves the record."""
    if execution.mail.has_closed:
        txn.clear(keys.of(execution.serial, keys.CLOSED))
        execution.mail = replace(execution.mail, has_closed=False)

"""Giving an execution a value that a person typed, unless its wait is sure to refuse it."""

import functools

from .._api.engine import Engine, codec_of, inspector_of
from .._checks import check_name
from .._errors import SerializationError
from .._inspect.inputs import expectation_in, wait_on
from .._records import keys
from .._records.execution import FINAL, Execution
from .._records.journal import Called, Kind, OutcomeKind
from .._records.requests import Question
from .._stores.interface import Reader, Transaction
from .._transitions import asks, signals
from .._transitions.basics import existing
from .text import quoted
from .writing import transact


async def offer(
    engine: Engine, id: str, kind: Kind, name: str, data: bytes, key: str | None = None
) -> bool:
    """Resolve a promise or send a message, and say whether there was a type to check it against.

    The type is that of an open wait on that name, or else the last. The check and the write share
    a commit, so no wait can begin between them.

    :raises SerializationError: If the value doesn't fit. Nothing is stored.
    """
    id = check_name(id, "an execution's id")
    name = check_name(name, "a promise's name" if kind is Kind.PROMISE else "a topic")
    key = None if key is None else check_name(key, "a send key")
    subject = f"{'promise' if kind is Kind.PROMISE else 'topic'} {quoted(name)}"

    def look(reader: Reader) -> tuple[Execution, Called | None]:
        execution = existing(reader, id)
        return execution, wait_on(reader, execution, kind, name)

    # A long journal is searched here, so that the commit needs to read only what has come since.
    seen, earlier_wait = await inspector_of(engine).read(look)

    def give(txn: Transaction) -> bool:
        execution = existing(txn, id)
        if _journal_of(execution) == _journal_of(seen):
            wait = wait_on(txn, execution, kind, name, seen.position) or earlier_wait
        else:
            wait = wait_on(txn, execution, kind, name)
            # Just after it continues as new it has no waits, and will likely wait as before.
            wait = wait or (earlier_wait if execution.serial == seen.serial else None)
        expectation = wait and expectation_in(wait)
        if expectation and execution.status not in FINAL:
            expectation.check(data, subject)
        if kind is Kind.PROMISE:
            same = functools.partial(codec_of(engine).same_untyped, replay=False)
            signals.settle_promise(txn, id, name, OutcomeKind.VALUE, data, same)
        else:
            signals.send(txn, id, name, data, key)
        return expectation is not None

    return await transact(engine, id, give)


async def put_request(engine: Engine, id: str, name: str, arguments: object, key: str) -> None:
    """Store a request without waiting for its answer, which `Inspector.answer` gives by its key.

    :raises SerializationError: If the arguments don't fit a handler that is served just now.
    """
    name = check_name(name, "a handler's name")
    if not isinstance(arguments, dict):
        raise SerializationError("the arguments must be a JSON object, by parameter name")
    codec = codec_of(engine)
    for each in (await inspector_of(engine).handlers(id)).get(name, ()):
        subject = f"argument {quoted(each.name)} of {quoted(name)}"
        if each.name in arguments:
            each.expectation.check(codec.encode_untyped(arguments[each.name]), subject)
        elif each.required:
            raise SerializationError(f"{subject} is missing")
    data = codec.encode_untyped_arguments((), arguments)
    question = Question(id, name, data, keys.request_id(name, key), True)
    await transact(engine, id, lambda txn: asks.ask(txn, question))


def _journal_of(execution: Execution) -> tuple[bytes, int]:
    """While this stays the same, the journal only grows."""
    return execution.token, execution.mending.retries

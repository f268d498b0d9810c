"""Actions that depend on what was seen: giving checked input, and steering many executions."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import attrs
import trio

from .._api.engine import Engine, codec_of, inspector_of, runtime_of
from .._checks import check_name
from .._errors import Conflict, DurableError, NotFound, SerializationError, StoreError
from .._inspect.overview import expectation_of, wait_on
from .._portal import call_in_trio
from .._records import keys
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Called, Kind, OutcomeKind
from .._records.requests import Question
from .._stores.damage import UNREADABLE
from .._stores.interface import Damaged, Reader, Transaction
from .._transitions import asks, lifecycle, signals
from .._transitions.basics import existing
from .._transitions.find import Filter, find
from .._transitions.index import find_listed
from .._transitions.retry import retry
from .text import quoted

T = TypeVar("T")

# Small enough that workers' own commits never wait long behind one.
_BATCH = 100
_PAGE = 2000
_UNFINISHED = tuple(each for each in Status if each not in FINAL)


async def transact(engine: Engine, id: str, change: Callable[[Transaction], T]) -> T:
    """Make a change to one execution, from trio or asyncio."""
    batcher = runtime_of(engine).batcher
    return await call_in_trio(batcher.token, lambda: batcher.write(change, id))


async def transact_each(
    engine: Engine, ids: Sequence[str], change: Callable[[Transaction, str], T]
) -> dict[str, T | DurableError]:
    """Make a change for each id, in as few commits as may be. One's failure stays its own."""
    batcher = runtime_of(engine).batcher
    results: dict[str, T | DurableError] = {}

    async def one(id: str) -> None:
        try:
            results[id] = await batcher.write(lambda txn: change(txn, id), id)
        except DurableError as error:
            results[id] = error

    async def each() -> None:
        batcher.check_open()
        async with trio.open_nursery() as nursery:
            for id in ids:
                nursery.start_soon(one, id)

    await call_in_trio(batcher.token, each)
    return {id: results[id] for id in ids}


# Giving input.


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
        if wait is not None and execution.status not in FINAL:
            expectation_of(wait).check(data, subject)
        if kind is Kind.PROMISE:
            same = functools.partial(codec_of(engine).same_untyped, replay=False)
            signals.settle_promise(txn, id, name, OutcomeKind.VALUE, data, same)
        else:
            signals.send(txn, id, name, data, key)
        return wait is not None

    return await transact(engine, id, give)


async def put_request(engine: Engine, id: str, name: str, arguments: object, key: str) -> None:
    """Store a request without waiting for its answer, which `answer_to` gives by its key.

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


# Steering many.

Action = Literal["retry", "resume", "cancel", "terminate"]


@attrs.frozen
class Steering:
    """What an action applies to, and the words for it."""

    transition: Callable[..., object]
    statuses: Sequence[Status]
    adjective: str
    participle: str


STEERING: dict[Action, Steering] = {
    "retry": Steering(retry, [Status.REJECTED], "rejected", "retried"),
    "resume": Steering(lifecycle.resume, [Status.BLOCKED], "blocked", "resumed"),
    "cancel": Steering(lifecycle.cancel, _UNFINISHED, "unfinished", "asked to cancel"),
    "terminate": Steering(lifecycle.terminate, _UNFINISHED, "unfinished", "terminated"),
}


@attrs.define
class Bulk:
    """An action on the executions that were chosen when it ``began``, and that still match.

    It may stop after any batch, and be made again.
    """

    engine: Engine
    action: Action
    wanted: Filter
    began: float
    # The keyword arguments of the action's transition.
    options: dict[str, object] = attrs.Factory(dict)
    # The serials of those that are yet to be dealt with, oldest first, so parents before children.
    chosen: list[bytes] = attrs.Factory(list)
    done: int = 0
    # Why each of these was left as it was, by id.
    skipped: dict[str, str] = attrs.Factory(dict)

    @property
    def steering(self) -> Steering:
        """What its action applies to."""
        return STEERING[self.action]

    async def choose(self, most: int) -> bool:
        """Choose up to ``most`` of those that match just now, and say whether there are more."""

        def matching(reader: Reader) -> list[bytes]:
            serials: list[bytes] = []
            for status in self.steering.statuses:
                if self.wanted.status not in (None, status):
                    continue
                wanted, after = attrs.evolve(self.wanted, status=status), None
                while len(serials) <= most and (page := find(reader, wanted, after, _PAGE)):
                    serials += [each.serial for each in page]
                    after = wanted.place_of(page[-1])
            return sorted(serials)

        found = await inspector_of(self.engine).read(matching)
        self.chosen = found[:most]
        return len(found) > most

    def next_few(self, reader: Reader, size: int) -> dict[bytes, Execution | None]:
        """The first of the chosen as they are now, by serial. One that has been purged is None."""
        return {serial: find_listed(reader, serial, None) for serial in self.chosen[:size]}

    async def advance(self) -> None:
        """Do the next batch.

        :raises StoreError: If the store fails. What was done stays done.
        """
        batch = await inspector_of(self.engine).read(lambda reader: self.next_few(reader, _BATCH))
        serials = {each.id: serial for serial, each in batch.items() if each}
        results = await transact_each(
            self.engine, list(serials), lambda txn, id: self._apply(txn, id, serials[id])
        )
        failure: DurableError | None = None
        for id, result in results.items():
            if result is None:
                self.done += 1
            elif isinstance(result, StoreError) and not isinstance(result, Damaged):
                failure = result
            else:
                self.skipped[id] = str(result)
        if failure is not None:
            raise failure
        del self.chosen[:_BATCH]

    def _apply(self, txn: Transaction, id: str, serial: bytes) -> str | None:
        """Act, or say why not. The execution may have changed since it was chosen."""
        execution = txn.execution(id)
        if execution is None or execution.serial != serial:
            return "it has been purged"
        statuses = self.steering.statuses
        if execution.status not in statuses or self.wanted.status not in (None, execution.status):
            return f"it is {execution.status} by now"
        if not self.wanted.matches(execution):
            return "it no longer matches"
        if self.action == "cancel" and execution.cancelled_at is not None:
            return "it has been asked to cancel already"
        # A child that was retried with its parent must not be retried again in the same pass.
        if self.action == "retry" and execution.starts_at > self.began:
            return "it has failed again since this began"
        try:
            self.steering.transition(txn, id, **self.options)
        except (Conflict, NotFound) as refusal:
            return str(refusal)
        except UNREADABLE as error:
            # Raised, so that whatever the transition had changed is undone.
            raise Damaged(f"its records are damaged ({error})") from error
        return None

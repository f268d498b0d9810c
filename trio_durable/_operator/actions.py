"""Actions that depend on what was seen: giving checked input, and steering many executions."""

from collections.abc import Callable, Collection
from typing import Any

import attrs
import trio

from .._api.engine import Engine, codec_of, inspector_of, runtime_of
from .._checks import check_name
from .._errors import Conflict, DurableError, NotFound, SerializationError, StoreError
from .._inspect.overview import Argument, handlers, recent_calls, wait_on
from .._portal import call_in_trio
from .._records import keys
from .._records.execution import FINAL, Execution, Status
from .._records.journal import Kind
from .._records.requests import Question
from .._stores.damage import UNREADABLE
from .._stores.interface import Damaged, Reader, Transaction
from .._transitions import asks, lifecycle, signals
from .._transitions.basics import existing, find_listed
from .._transitions.find import Filter, find
from .._transitions.rerun import retry
from .._transitions.workers import any_started_since
from .._values import Expectation
from .text import quoted

# Small enough that workers' own commits never wait long behind one.
_BATCH = 100
_PAGE = 2000
_UNFINISHED = frozenset(Status) - FINAL


async def check_input(engine: Engine, id: str, kind: Kind, name: str, value: object) -> bool:
    """Check a value against the wait of that name, and say whether its type could be known.

    It spares a person a slip. What gets past it and doesn't fit is set aside by the workflow.

    :raises SerializationError: If the value doesn't fit.
    """
    id, data = check_name(id, "an execution's id"), codec_of(engine).encode_untyped(value)

    def look(reader: Reader) -> tuple[bytes, bool]:
        it = reader.execution(id)
        if it is None or it.status in FINAL or not (wait := wait_on(reader, it, kind, name)):
            return b"", False
        return signals.expected_by(reader, it, wait), any_started_since(reader, it.route, wait.at)

    expects, may_have_changed = await inspector_of(engine).read(look)
    subject = f"{'promise' if kind is Kind.PROMISE else 'topic'} {quoted(name)}"
    try:
        if expects:
            Expectation(expects).check(data, subject)
    except SerializationError:
        # Only the new code can tell whether it has another type.
        if may_have_changed:
            return False
        raise
    return bool(expects)


async def served(engine: Engine, id: str) -> tuple[dict[str, list[Argument]], bool]:
    """What the handlers that an execution serves take, and whether a deploy may have changed it."""

    def look(reader: Reader) -> tuple[dict[str, list[Argument]], bool]:
        recent = recent_calls(reader, it := existing(reader, id))
        began = [call.at for call, is_open in recent if is_open and call.kind is Kind.SERVE]
        return handlers(recent), any_started_since(reader, it.route, min(began, default=0))

    return await inspector_of(engine).read(look)


async def put_request(engine: Engine, id: str, name: str, arguments: object, key: str) -> None:
    """Store a request without waiting for its answer, which `answer_to` gives by its key.

    :raises SerializationError: If the arguments are known not to fit the handler.
    """
    name = check_name(name, "a handler's name")
    if not isinstance(arguments, dict):
        raise SerializationError("the arguments must be a JSON object, by parameter name")
    codec, batcher = codec_of(engine), runtime_of(engine).batcher
    parameters, may_have_changed = await served(engine, id)
    for each in () if may_have_changed else parameters.get(name, ()):
        subject = f"argument {quoted(each.name)} of {quoted(name)}"
        if each.name in arguments:
            each.expectation.check(codec.encode_untyped(arguments[each.name]), subject)
        elif each.required:
            raise SerializationError(f"{subject} is missing")
    data = codec.encode_untyped_arguments((), arguments)
    question = Question(id, name, data, keys.request_id(name, key), True)
    await call_in_trio(batcher.token, lambda: batcher.write(lambda t: asks.ask(t, question), id))


@attrs.frozen
class Steering:
    """One of the engine's actions: what it applies to, and the words for it."""

    transition: Callable[..., object]
    adjective: str
    participle: str
    statuses: Collection[Status] = _UNFINISHED
    applies: Callable[[Execution], bool] = lambda execution: True


STEERING = {
    "retry": Steering(retry, "rejected", "retried", [Status.REJECTED]),
    # One that is paused has another status until its running steps have ended.
    "resume": Steering(
        lifecycle.resume,
        "paused or blocked",
        "resumed",
        applies=lambda it: it.paused or it.status is Status.BLOCKED,
    ),
    "pause": Steering(lifecycle.pause, "unpaused", "paused", applies=lambda it: not it.paused),
    "set_priority": Steering(lifecycle.set_priority, "unfinished", "given the priority"),
    "cancel": Steering(lifecycle.cancel, "unfinished", "asked to cancel"),
    "terminate": Steering(lifecycle.terminate, "unfinished", "terminated"),
}


async def steer(
    engine: Engine, action: str, id: str, options: dict[str, Any], key: str | None = None
) -> None:
    """Take an action on one execution, with the options that its transition takes."""
    if action == "set_priority":
        await engine.set_priority(id, options["priority"], key=key)
    else:
        await getattr(engine, action)(id, key=key, **options)


@attrs.define
class Bulk:
    """An action on the executions that were chosen when it ``began``, and that still match.

    It may stop after any batch, and be made again.
    """

    engine: Engine
    action: str
    wanted: Filter
    began: float
    # The keyword arguments of the action's transition.
    options: dict[str, Any] = attrs.Factory(dict)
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
            for status in sorted(self.steering.statuses):
                if self.wanted.status not in (None, status):
                    continue
                wanted, after = attrs.evolve(self.wanted, status=status), None
                while len(serials) <= most and (page := find(reader, wanted, after, _PAGE)):
                    serials += [each.serial for each in page if self.steering.applies(each)]
                    after = wanted.place_of(page[-1])
            return sorted(serials)

        found = await inspector_of(self.engine).read(matching)
        self.chosen = found[:most]
        return len(found) > most

    def next_few(self, reader: Reader, size: int = _BATCH) -> list[Execution]:
        """The first of the chosen as they are now, without any that have been purged."""
        return [it for serial in self.chosen[:size] if (it := find_listed(reader, serial, None))]

    async def advance(self) -> None:
        """Do the next batch.

        :raises StoreError: If the store fails. What was done stays done.
        """
        await call_in_trio(runtime_of(self.engine).batcher.token, self._advance)

    async def _advance(self) -> None:
        batcher, failures = runtime_of(self.engine).batcher, list[StoreError]()

        async def steer(it: Execution) -> None:
            try:
                await batcher.write(lambda txn: self._apply(txn, it.id, it.serial), it.id)
                self.done += 1
            except DurableError as error:
                if isinstance(error, StoreError) and not isinstance(error, Damaged):
                    failures.append(error)
                else:
                    self.skipped[it.id] = str(error)

        batch = await batcher.read(self.next_few)
        async with trio.open_nursery() as nursery:  # So that they share a commit.
            for each in batch:
                nursery.start_soon(steer, each)
        if failures:
            raise failures[0]
        while await batcher.write(lifecycle.steer_the_rest):
            pass
        del self.chosen[:_BATCH]

    def _apply(self, txn: Transaction, id: str, serial: bytes) -> None:
        """Act, or raise why not. The execution may have changed since it was chosen."""
        it = txn.execution(id)
        if it is None or it.serial != serial:
            raise NotFound("it has been purged")
        if it.status not in self.steering.statuses or self.wanted.status not in (None, it.status):
            raise Conflict(f"it is {it.status} by now")
        if not self.steering.applies(it):
            raise Conflict(f"it is no longer {self.steering.adjective}")
        if not self.wanted.matches(it):
            raise Conflict("it no longer matches")
        if self.action == "cancel" and it.cancelled_at is not None:
            raise Conflict("it has been asked to cancel already")
        # A child that was retried with its parent must not be retried again in the same pass.
        if self.action == "retry" and it.starts_at > self.began:
            raise Conflict("it has failed again since this began")
        try:
            self.steering.transition(txn, id, **self.options)
        except UNREADABLE as error:
            raise Damaged(f"its records are damaged ({error})") from error

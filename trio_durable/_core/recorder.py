"""What workflow code does, set against the journal: matched in replay, and recorded after it."""

import contextlib
from collections.abc import Callable, Container
from typing import NoReturn, TypeVar

import attrs
from msgspec.structs import replace

from .._errors import LimitExceeded, SerializationError
from .._records.journal import (
    MAX_CALLS,
    Called,
    Completed,
    Finished,
    Interrupted,
    Kind,
    OutcomeKind,
    Patched,
    Released,
    Settled,
)
from .._records.requests import Block
from .._values import (
    Codec,
    Shape,
    Signature,
    bytes_in,
    changed_bytes,
    masked_text,
    with_defaults_of,
)
from .journal import Journal, Recorded, Unreadable

T = TypeVar("T")


_SHOWN = 200
_TRUST = (
    ". If the recorded call should stand, as when its arguments came from uuid4() or the clock, "
    "resume with --trust-history"
)

# Gives a value and, if it had to generate defaults, the value encoded with them.
Decode = Callable[[bytes], tuple[T, bytes | None]]


def whole(decode: Callable[[bytes], T]) -> Decode[T]:
    """A `Decode` for values that have no defaults."""
    return lambda data: (decode(data), None)


class Unwind(BaseException):
    """Leaves the code of a run that is closed to writes. It is never an outcome."""


@attrs.define(eq=False, repr=False, slots=False, auto_attribs=False)
class Recorder:
    """Only the branch that has the turn calls it. Where code and history differ it blocks the run
    and raises `Unwind`, before anything is recorded, so the history is whole for corrected code.
    """

    _journal: Journal = attrs.field()
    _codec: Codec = attrs.field()
    _now: Callable[[], float] = attrs.field()
    _close: Callable[[Block], None] = attrs.field()
    # Before this position, the history stands where the code gives other arguments.
    _trusted: int = attrs.field()
    # The open calls whose results a retry has kept.
    _kept: Container[str] = attrs.field()
    _trusted_values: set[tuple[str, str]] | None = None
    _endings: dict[str, OutcomeKind] | None = None
    _calls = 0

    def call(
        self,
        id: str,
        kind: Kind,
        name: str,
        arguments: bytes,
        *,
        signature: Signature | None = None,
        aliases: Container[str] = (),
        timeout: float | None = None,
        sleep: float | None = None,
        wake_at: float | None = None,
        child: str | None = None,
        expects: bytes = b"",
        reads: Shape | None = None,
        deferred: bool = False,
    ) -> Called:
        """Record a call, or check it against the record, whose times then hold.

        The entry that it gives has the arguments to run with: the code's spelling of them, or the
        recorded ones where those differ and are trusted. The shape that ``reads`` the outcome
        must not take stored bytes for text, or the reverse.
        """
        if self._calls >= MAX_CALLS:
            raise LimitExceeded(
                f"a history holds at most {MAX_CALLS:,} calls; start a fresh one with "
                "ctx.continue_as_new, or move work into child executions"
            )
        self._calls += 1
        journal = self._journal
        recorded, journal.last_call = journal.upcoming, journal.position
        if recorded is None:
            now = self._now()
            deadline = None if timeout is None else now + timeout
            wake_at = wake_at if sleep is None else now + sleep
            expects = expects or (bytes_in(reads) if reads else b"")
            entry = Called(now, id, kind, name, arguments, deadline, wake_at, child, expects)
            journal.record(entry, deferred)
            return entry
        if not (
            type(recorded) is Called
            and recorded.id == id
            and recorded.kind is kind
            and (
                recorded.name == name
                or recorded.name in (signature.names if signature else aliases)
            )
        ):
            came = "the code made " + show_call(id, kind, name, arguments)
            self._stop(mismatch(recorded, came, _other_remedy(recorded, id, kind)))
        checks_type = recorded.expects and journal.position >= self._trusted
        if reads and checks_type and (why := changed_bytes(recorded.expects, reads)):
            self._retype(recorded, reads, why)
        if recorded.arguments != arguments:
            recorded = self._reconcile(recorded, arguments, signature)
        journal.consume()
        return recorded

    def _retype(self, call: Called, reads: Shape, why: str) -> None:
        """Bytes have become text, or the reverse. Block if a value of the old type may be read."""
        journal, id = self._journal, f"bytes {call.id}"
        if self._endings is None:
            self._endings = {it.id: it.ending for it in journal.rest() if type(it) is Settled}
        ending = OutcomeKind.VALUE if call.id in self._kept else self._endings.get(call.id)
        if ending is None and call.kind is Kind.STEP:  # Today's code will make its result.
            places = bytes_in(reads) or b"{}"
            if journal.completed(id)[-1:] != [places]:
                journal.complete(Completed(self._now(), id, places))
        elif ending in (None, OutcomeKind.VALUE) and (
            not (retyped := journal.completed(id)) or changed_bytes(retyped[-1], reads)
        ):
            remedy = ". If nothing has been sent as the old type, resume with --trust-history"
            self._stop(unfit(call, SerializationError(why), remedy if ending is None else ""))

    def _reconcile(self, recorded: Called, arguments: bytes, signature: Signature | None) -> Called:
        same = self._codec.same_untyped if signature is None else signature.same
        trusted = self._journal.position < self._trusted
        try:
            if same(recorded.arguments, arguments):
                return replace(recorded, arguments=with_defaults_of(arguments, recorded.arguments))
        except (SerializationError, LimitExceeded) as error:
            if not trusted:
                self._stop(unfit(recorded, error, _TRUST))
        if not trusted:
            came = "the code made " + show_call(
                recorded.id, recorded.kind, recorded.name, arguments
            )
            self._stop(mismatch(recorded, came, _TRUST))
        return recorded

    def lacks_value(self, id: str, name: str, is_next: bool) -> bool:
        """Whether trusted history has no ``ctx.now()`` or the like here, where the code has one.

        That is how code is mended that read the clock itself, so the call is let in unrecorded.
        Unless it ``is_next``, other calls may be recorded ahead of it.
        """
        journal = self._journal
        if journal.upcoming is None or journal.position >= self._trusted:
            return False
        if is_next:
            return (id, name) not in _values_among([journal.upcoming])
        if self._trusted_values is None:
            entries = [journal.upcoming, *journal.rest()]
            self._trusted_values = _values_among(entries[: self._trusted - journal.position])
        return (id, name) not in self._trusted_values

    def decode(self, call: Called, decode: Decode[T], data: bytes) -> T:
        """`read` a call's stored value, or block if it no longer fits."""
        try:
            return self.read(call.id, decode, data)
        except (SerializationError, LimitExceeded) as error:
            self._stop(unfit(call, error))

    def read(self, id: str, decode: Decode[T], data: bytes) -> T:
        """Decode a stored value. A default that it lacks is made once, and recorded."""
        journal = self._journal
        value, completed = decode(journal.just_completed.get(id, data))
        if completed is None:
            return value
        for later in reversed(journal.completed(id)):
            # One that doesn't fit was made by newer code, which has been rolled back.
            with contextlib.suppress(SerializationError):
                value, completed = decode(later)
                break
        if completed is not None:
            journal.complete(Completed(self._now(), id, completed))
        return value

    def first(self, id: str, data: bytes) -> bytes:
        """The data that was first given under an id, in this run or an earlier one."""
        if earlier := self._journal.completed(id):
            return earlier[0]
        self._journal.complete(Completed(self._now(), id, data))
        return data

    def note(self, entry: Settled | Released) -> bool:
        """Record something that the code itself did. False if it was on record already."""
        recorded = self._journal.upcoming
        if recorded is None:
            self._journal.record(entry)
            return True
        if not isinstance(recorded, type(entry)) or recorded.id != entry.id:
            self._stop(mismatch(recorded, "the code came to " + show_entry(entry)))
        self._journal.consume()
        return False

    def patched(self, name: str) -> bool:
        """Whether the history took the new path here."""
        journal = self._journal
        if name not in journal.patches:
            live = journal.patches[name] = journal.upcoming is None
            if live:
                journal.record(Patched(self._now(), name))
        return journal.patches[name]

    def _stop(self, block: Block) -> NoReturn:
        self._close(block)
        raise Unwind from None


def _values_among(entries: list[Recorded]) -> set[tuple[str, str]]:
    return {(x.id, x.name) for x in entries if type(x) is Called and x.kind is Kind.VALUE}


def _other_remedy(recorded: Recorded, id: str, kind: Kind) -> str:
    if kind is Kind.VALUE:
        return _TRUST
    is_function = kind in (Kind.STEP, Kind.WORKFLOW, Kind.RPC, Kind.DETACH)
    if is_function and type(recorded) is Called and (recorded.id, recorded.kind) == (id, kind):
        return f". If it was renamed, declare @durable.function(aliases=[{recorded.name!r}])"
    return ""


def show_arguments(arguments: bytes) -> str:
    """The start of some stored arguments, with secrets masked."""
    text = masked_text(arguments)
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."


def show_call(id: str, kind: str, name: str, arguments: bytes) -> str:
    """A call, for a person."""
    return f"call {id}, {kind} {name!r} with {show_arguments(arguments)}"


def show_entry(entry: Recorded) -> str:
    """What a journal entry says happened, for a person."""
    if isinstance(entry, Called):
        return show_call(entry.id, entry.kind, entry.name, entry.arguments)
    if isinstance(entry, Released):
        return f"the release of the permit from call {entry.id}"
    if isinstance(entry, Interrupted):
        return "a cancel of the execution"
    if isinstance(entry, Finished):
        return "the workflow to " + ("return" if entry.ending is OutcomeKind.VALUE else "raise")
    return f"an outcome of call {getattr(entry, 'id', '?')}"


def mismatch(expected: Recorded, came: str, other_remedy: str = "") -> Block:
    """The exit of a run whose code and journal part ways."""
    if isinstance(expected, Unreadable):
        return Block(
            f"its history can't be read: {expected.problem}. Restore the store from a backup, or "
            "terminate the execution",
            portable=False,
        )
    return Block(
        f"the code no longer matches its history: expected {show_entry(expected)}, but {came}. "
        "Restore the code, keep the old version listed, or guard the change with ctx.patched"
        + other_remedy
    )


def unfit(call: Called, error: Exception, other_remedy: str = "") -> Block:
    """The exit of a run that can't read a value in its journal."""
    return Block(
        f"a stored value of call {call.id}, {call.kind} {call.name!r}, no longer fits its "
        f"type: {error}. Restore the type, or give a new field a default{other_remedy}"
    )

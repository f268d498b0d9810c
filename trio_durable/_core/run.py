"""One stay of an execution in memory: replaying its journal, then delivering and recording."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NoReturn, TypeVar

import trio

from .._errors import LimitExceeded, SerializationError
from .._records import requests
from .._records.execution import Execution
from .._records.journal import (
    MAX_CALLS,
    Called,
    Entry,
    Interrupted,
    Kind,
    OutcomeKind,
    Patched,
    Released,
    Retried,
    Settled,
)
from .._values import Signature, same_plain
from .._workflow.turns import Turns, Unwind
from .events import EventQueue
from .host import Host
from .inbox import Inbox
from .journal import DEFERRED_ENTRIES, Journal, mismatch, show_call, show_entry

if TYPE_CHECKING:
    from .._steps.step import Step
    from .pending import Pending

T = TypeVar("T")

_OPEN_CALLS_LISTED = 20
# How long the entries of deferred steps may stay unsent while another step runs.
_DEFERRED_SECONDS = 0.05

_DEADLOCK = (
    "every branch waits for another branch, on a channel, semaphore or future, so none can ever "
    "go on; close the channel or release the semaphore in the workflow's code"
)


class Run:
    """Decides what happens next whenever no branch is ready."""

    def __init__(self, host: Host, execution: Execution, recorded: Iterator[Entry]) -> None:
        self.host = host
        self.codec = host.registry.codec
        self.execution = execution
        self.journal = Journal(recorded, execution.position)
        self.turns = Turns(self)
        self.agenda = EventQueue()
        self.inbox = Inbox()
        # Calls without an outcome, by position, and those of them that have something to do.
        self.open: dict[int, Pending] = {}
        self.to_update: list[Pending] = []
        self.running_steps: dict[Step, None] = {}
        self._steps_stopped: trio.Event | None = None
        self.root_scope: trio.CancelScope | None = None
        self.interrupted: OutcomeKind | None = None
        self.context: object = None
        self.began_at = execution.created_at
        # If an observer sets it, the calls that this run has given an outcome, by position.
        self.settled_calls: dict[int, Called] | None = None
        # Whether open calls act. They begin to when the journal has nothing more to give them.
        self.live = False
        self.has_slot = True
        # How it means to leave once its running steps have stopped, and how it did.
        self.leaving: requests.Release | requests.Block | None = None
        self.exit_reason: requests.ExitReason | None = None
        self.unwound = False
        self._calls = 0
        self._after_write: dict[int, list[Callable[[], None]]] = {}
        self._effects_due: list[Callable[[], None]] = []
        self._effects_due_since = 0.0
        self._held_back = False
        self._cancel_seen = False
        self._suspending = False
        self._alarm = math.inf
        self._see_cancel(execution.cancelled_at)

    @property
    def cut_short(self) -> bool:
        """Whether the run was closed before its code had ended."""
        return self.turns.closed and not isinstance(self.exit_reason, requests.Finish)

    @property
    def silent(self) -> bool:
        """Whether the code has been here before, or is only unwinding."""
        return self.journal.upcoming is not None or self.turns.closed

    # What the workflow's code does.

    def call(
        self,
        id: str,
        kind: Kind,
        name: str,
        arguments: bytes,
        *,
        signature: Signature | None = None,
        timeout: float | None = None,
        sleep: float | None = None,
        wake_at: float | None = None,
        child: str | None = None,
        deferred: bool = False,
    ) -> Called:
        """Record a call, or check it against the record, whose times then hold."""
        if self._calls >= MAX_CALLS:
            raise LimitExceeded(
                f"a history holds at most {MAX_CALLS:,} calls; start a fresh one with "
                "ctx.continue_as_new, or move work into child executions"
            )
        self._calls += 1
        recorded = self.journal.upcoming
        if recorded is None:
            now = self.host.now()
            deadline = None if timeout is None else now + timeout
            wake_at = wake_at if sleep is None else now + sleep
            entry = Called(now, id, kind, name, arguments, deadline, wake_at, child)
            self.journal.record(entry, deferred)
            return entry
        if not (
            type(recorded) is Called
            and recorded.id == id
            and recorded.name == name
            and recorded.kind is kind
            and (recorded.arguments == arguments or self._same(recorded, arguments, signature))
        ):
            self.diverge(recorded, "the code made " + show_call(id, kind, name, arguments))
        self.journal.consume()
        return recorded

    def _same(self, recorded: Called, arguments: bytes, signature: Signature | None) -> bool:
        if signature is None:
            return same_plain(recorded.arguments, arguments)
        return self.decode(recorded, lambda old: signature.same(old, arguments), recorded.arguments)

    def decode(self, call: Called, decode: Callable[[bytes], T], data: bytes) -> T:
        """Decode a stored value, or block if it no longer fits."""
        try:
            return decode(data)
        except (SerializationError, LimitExceeded) as error:
            self.block(
                f"a stored value of call {call.id}, {call.kind} {call.name!r}, no longer fits its "
                f"type: {error}. Restore the type, or give the new field a default"
            )
            raise Unwind from None

    def note(self, entry: Settled | Released) -> bool:
        """Record something that the code itself did. False if it was on record already."""
        recorded = self.journal.upcoming
        if recorded is None:
            self.journal.record(entry)
            return True
        if not isinstance(recorded, type(entry)) or recorded.id != entry.id:
            self.diverge(recorded, "the code came to " + show_entry(entry))
        self.journal.consume()
        return False

    def patched(self, name: str) -> bool:
        """Whether the history took the new path here."""
        if name not in self.journal.patches:
            live = self.journal.patches[name] = self.journal.upcoming is None
            if live:
                self.journal.record(Patched(self.host.now(), name))
        return self.journal.patches[name]

    def diverge(self, expected: Entry, came: str) -> NoReturn:
        """Block, from inside a branch, because code and history differ."""
        self.block(mismatch(expected, came))
        raise Unwind

    # What happens between turns.

    def deliver(self) -> bool:
        """Act on the next thing that happened, and say whether there was any."""
        if (recorded := self.journal.upcoming) is not None:
            if self.leaving is not None:
                self.close(self.leaving)
            elif not self._replay(recorded):
                waits = ", ".join(f"call {p.call.id}" for p in islice(self.open.values(), 5))
                self.block(mismatch(recorded, f"the code waits for {waits or 'itself'}"))
            return True
        if self._suspending:
            return False
        if not self.live:
            self.live = True
            self.to_update = list(self.open.values())
        while self.to_update:
            updates, self.to_update = self.to_update, []
            for pending in updates:
                pending.update()
        timer, arrival, now = self.agenda.next_timer, self.agenda.next_arrival, self.host.now()
        timer_first = timer <= now and timer < arrival
        if timer_first:
            self.inbox.check_before(timer, now)
        if self.inbox.unsure:
            self.host.write_soon(self)
        elif timer_first or arrival != math.inf:
            if not self.has_slot and not self.host.take_slot(self):
                return False
            self.has_slot = True
            if len(self.journal.entries) > DEFERRED_ENTRIES // 2:
                self.host.write_soon(self)
            # What piled up comes first, as it may cancel a step. A busy run mustn't starve one.
            since = self._effects_due_since
            if self._effects_due and (timer >= since if timer_first else arrival > since):
                self._start_effects()
            self.agenda.run_next(timer=timer_first)
            return True
        elif self._effects_due:
            self._start_effects()
            return True
        else:
            self._rest(timer, now)
        return False

    def _replay(self, recorded: Entry) -> bool:
        if isinstance(recorded, Interrupted):
            self._interrupt(recorded.ending)
        elif isinstance(recorded, Settled | Retried) and recorded.called in self.open:
            if not self.open[recorded.called].replay(recorded):
                return False
        else:
            return False
        self.journal.consume()
        return True

    def _rest(self, timer: float, now: float) -> None:
        journal = self.journal
        busy = bool(self.running_steps or self._after_write)
        if self.leaving is not None and not self.running_steps and (busy or self._held_back):
            self.close(self.leaving)
            return
        if journal.entries and busy and journal.barrier <= journal.writes_taken:
            timer = min(timer, now + _DEFERRED_SECONDS)
        elif journal.entries or journal.commands:
            self.host.write_soon(self)
            busy = True
        if self.inbox.to_watch:
            self.host.write_soon(self)
            busy = True
        if timer < self._alarm:
            self._alarm = timer
            self.host.wake_at(self, timer)
        if busy or journal.writes_flushed < journal.writes_taken:
            return
        if timer == math.inf and not any(pending.branch for pending in self.open.values()):
            self.block(_DEADLOCK)
        else:
            self.has_slot = False
            self.host.idle(self)

    def after_flush(self, effect: Callable[[], None], deferred: bool = False) -> None:
        """Do something outside once everything that it depends on is on the disk."""
        write = self.journal.write_needed(deferred)
        if write <= self.journal.writes_flushed:
            self._make_due([effect])
            return
        self._after_write.setdefault(write, []).append(effect)
        if write > self.journal.writes_taken:
            self.host.write_soon(self)

    def _make_due(self, effects: list[Callable[[], None]]) -> None:
        if not self._effects_due:
            self._effects_due_since = self.host.now()
        self._effects_due += effects

    def _start_effects(self) -> None:
        effects, self._effects_due = self._effects_due, []
        for effect in effects:
            effect()

    def step_stopped(self) -> None:
        """An attempt has ended."""
        if self._steps_stopped is not None and not self.running_steps:
            self._steps_stopped.set()
        self.turns.advance()

    def hold_back(self) -> None:
        """A step has work to do that must wait for another run, so this one can't just suspend."""
        self._held_back = True

    def set_deadline(self, at: float) -> None:
        """Time the whole execution out then."""
        self.agenda.timer(at, lambda: self._record_interrupt(OutcomeKind.TIMED_OUT))

    def _see_cancel(self, at: float | None) -> None:
        if at is not None and not self._cancel_seen:
            self._cancel_seen = True
            self.agenda.arrive(at, lambda: self._record_interrupt(OutcomeKind.CANCELLED))

    def _record_interrupt(self, ending: OutcomeKind) -> None:
        if self.interrupted is None:
            self.journal.record(Interrupted(self.host.now(), ending))
            self._interrupt(ending)

    def _interrupt(self, ending: OutcomeKind) -> None:
        assert self.root_scope is not None
        self.interrupted = ending
        self.turns.cancel(self.root_scope)

    # What the host does.

    def take_append(self) -> requests.Append:
        """Everything that the run has for the store."""
        exit_reason = self.exit_reason if self.unwound else None
        if self._suspending and not self.turns.closed:
            timer = self.agenda.next_timer
            exit_reason = requests.Suspend(None if timer == math.inf else timer, self._cancel_seen)
        execution = self.execution
        position, entries, commands = self.journal.take()
        return requests.Append(
            execution.id,
            execution.token,
            execution.epoch,
            position,
            entries,
            commands,
            self.inbox.take_watches(everything=self._suspending),
            tuple([pending.latest for pending in islice(self.open.values(), _OPEN_CALLS_LISTED)]),
            len(self.open),
            exit_reason,
            None if position else execution,
        )

    def acknowledge(self, request: requests.Append, ack: requests.Ack) -> None:
        """An append is on the disk."""
        self.journal.acknowledge()
        if not ack.still_owned:
            self.close(None)
        if self.turns.closed:
            return
        self._see_cancel(ack.cancelled_at)
        self.inbox.answer(ack.signals)
        if isinstance(request.exit_reason, requests.Suspend) or self._holds_news:
            self._suspending = False
        if effects := self._after_write.pop(self.journal.writes_flushed, None):
            self._make_due(effects)
        self.turns.advance()

    def notice(self, key: bytes) -> None:
        """The store has news under this wait key or, with none, of the execution itself."""
        self.inbox.notice(key)
        if not key or key in self.inbox.to_watch:
            self.host.write_soon(self)

    def on_alarm(self) -> None:
        """The time given to `Host.wake_at` has come."""
        self._alarm = math.inf
        if self.journal.entries:
            self.host.write_soon(self)
        self.turns.advance()

    def grant_slot(self) -> None:
        """The slot that `Host.take_slot` put off has come."""
        self.has_slot = True
        self.turns.advance()

    def suspend(self) -> None:
        """Have an idle run give up its execution, unless the store has news for it."""
        if not self._holds_news:
            self._suspending = True
            self.host.write_soon(self)

    @property
    def _holds_news(self) -> bool:
        # The store wouldn't wake a suspended execution for what it has handed over already.
        return self.agenda.next_arrival != math.inf

    def leave(self, exit_reason: requests.Release | requests.Block) -> None:
        """Start no more steps, and close once the running ones are recorded."""
        if self.leaving is None:
            self.leaving = exit_reason
            self.turns.advance()

    # How it ends.

    def block(self, reason: str) -> None:
        """Close, and have the execution set aside."""
        self.close(requests.Block(reason))

    def interrupt_process(self, error: BaseException) -> None:
        """Close, and take the engine down with an error that no workflow may see or record."""
        self.close(requests.Release(crashed=not isinstance(error, KeyboardInterrupt)))
        self.host.stop_process(error)

    def close(self, exit_reason: requests.ExitReason | None) -> None:
        """Take no more entries, and unwind. The exit_reason is sent once everything has stopped."""
        if self.turns.closed:
            return
        self.exit_reason = exit_reason
        self.turns.close()
        for step in self.running_steps:
            step.abandon()

    async def wait_unwound(self) -> None:
        """After the code has unwound, wait for the steps, so that two runs never overlap."""
        if self.running_steps:
            self._steps_stopped = trio.Event()
            await self._steps_stopped.wait()
        self.unwound = True
        # They point back at the run, and cycles would keep its memory until a full collection.
        self.open.clear()
        self.agenda, self.inbox = EventQueue(), Inbox()

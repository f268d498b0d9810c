"""A worker's hold on one execution, until its code has unwound and its last write is answered."""

from collections.abc import Callable, Iterator, Sequence

import attrs
import trio

from .._commit.batcher import Batcher, Reply
from .._core.journal import Recorded, Unreadable, checked
from .._core.run import Run
from .._core.states import CLAIM_MOVES, CLAIM_OVER, ClaimState, RunState, move
from .._errors import StoreError
from .._functions.registry import Registry
from .._inspect.observing import Observer
from .._records import requests
from .._records.deltas import Deltas
from .._records.execution import Execution
from .._records.journal import Started
from .._steps.steps import StepHost, Steps
from .._stores.interface import Busy, Damaged, Reader, Unavailable
from .._transitions import queries
from .._workflow.execute import execute
from .._workflow.workflow import Workflow
from .appends import Appends
from .quarantine import Quarantine, Trial
from .reporting import Reporter, RunTelemetry
from .slots import Lingering, Slots
from .timers import Timers

# A longer journal is read on a thread.
_SHORT_JOURNAL = 32


@attrs.frozen(kw_only=True)
class Services:
    """The parts of a worker that its claims use."""

    registry: Registry
    batcher: Batcher
    steps: StepHost
    slots: Slots
    lingering: Lingering
    appends: Appends
    timers: Timers
    quarantine: Quarantine
    reporter: Reporter
    observer: Observer | None
    # The worker's `Store.tenure` now.
    tenure: Callable[[], int | None]
    # Called when the store may show an execution as this worker's that no claim holds.
    lost_track: Callable[[StoreError], None]
    # Called with the execution's id and the claim, as that ends.
    on_done: Callable[[str, object], None]
    # Tells the claim on this id, if there is one, of news under a key.
    notice: Callable[[str, bytes], None]


class Claim:
    """It is its run's `Host`. The worker calls `carry` once, in a task of the claim's own."""

    _run: Run | None = None
    _telemetry: RunTelemetry | None = None
    _trial: Trial | None = None
    # Covers every wait before the code begins.
    _waiting: trio.CancelScope | None = None
    # Whether news came before there was a run to tell.
    _noticed = False
    # Whether it gave up its slot while the store had no room for its append.
    _lent_slot = False
    # The execution's serial once its first write is stored; else None or the `StoreError`. It
    # exists only if someone waits for that.
    first_write: Reply | None = None

    def __init__(self, services: Services, execution: Execution, tenure: int | None) -> None:
        self.state = ClaimState.WAITING
        self.execution = execution
        self.now = services.batcher.store.now
        self._services = services
        # The tenure in which the store last showed the execution as ours. If the worker's has
        # changed since, others may have taken it for dead, and the execution with it.
        self._tenure = tenure
        self._deltas = Deltas()
        self._dropped = trio.Event()
        self.done = trio.Event()
        self._trial = services.quarantine.admit(execution)
        services.slots.holders.add(self)

    def _enter(self, state: ClaimState) -> None:
        self.state = move(CLAIM_MOVES, self.state, state)

    def is_owner(self) -> bool:
        """Whether no other worker can have the execution now. It asks nobody, on any thread."""
        return self._tenure is not None and self._tenure == self._services.tenure()

    @property
    def _on_trial(self) -> bool:
        return self._trial is not None and not self._trial.over.is_set()

    @property
    def has_running_steps(self) -> bool:
        """Whether any of its steps is at work."""
        return self._run is not None and bool(self._run.effects.running)

    # From the claim to the end of the code.

    def begin_new(self, arguments: bytes) -> None:
        """Run an execution whose start will be stored by its own first write."""
        self.first_write = Reply()
        self._begin(iter(()), arguments)

    async def carry(self, journal: list[bytes] | None, previous: "Claim | None") -> None:
        """Run the execution. ``journal`` is its chunks, if the sweep brought those along."""
        if previous is not None:
            await previous.done.wait()
        if self.state is ClaimState.WAITING:
            await self._load(journal)
        if (run := self._run) is not None:
            if self._trial is not None:
                await self._begin_trial(run)
            fn = self._services.registry.functions[self.execution.function, self.execution.version]
            await execute(self._workflow, fn, self._started)
            await self._write_exit(run)
        self._end()

    async def _load(self, journal: list[bytes] | None) -> None:
        execution, services = self.execution, self._services
        calm = self._trial is None and services.quarantine.calm
        if calm and journal is not None and not execution.progress.has_saved:
            self._begin(self._entries(journal))
            return
        with trio.CancelScope() as self._waiting:
            if not calm:
                self._enter(ClaimState.QUARANTINED)
                await (self._trial.begun.wait() if self._trial else services.quarantine.wait_calm())
                await trio.lowlevel.checkpoint_if_cancelled()
            self._enter(ClaimState.LOADING)
            short = execution.position < _SHORT_JOURNAL
            try:
                chunks, saved = await (services.batcher.peek if short else services.batcher.read)(
                    self._read
                )
            except StoreError as error:
                if not isinstance(error, Damaged):
                    self.refused(error)
                elif self.state is ClaimState.LOADING:
                    self._begin(iter([Unreadable(str(error))]))
            else:
                if self.state is ClaimState.LOADING:
                    self._begin(self._entries(chunks), saved=saved)

    def _read(self, reader: Reader) -> tuple[list[bytes], queries.Saved | None]:
        execution = self.execution
        saved = queries.saved(reader, execution) if execution.progress.has_saved else None
        return queries.chunks(reader, execution), saved

    def _entries(self, chunks: Sequence[bytes]) -> Iterator[Recorded]:
        return checked(self._deltas.replay(chunks), self.execution.position)

    def _begin(
        self,
        recorded: Iterator[Recorded],
        arguments: bytes | None = None,
        saved: queries.Saved | None = None,
    ) -> None:
        services, codec = self._services, self._services.registry.codec
        self._enter(ClaimState.RUNNING)
        if self.execution.sealed:
            recorded = iter([Unreadable("its tags and context can't be decrypted")])
        self._run = run = Run(self, codec, self.execution, recorded)
        steps = Steps(services.steps, run, codec, self.is_owner)
        self._workflow = Workflow(run, services.registry, steps)
        self._started: Started | None = run.begin(self._workflow.turns, arguments)
        if saved is not None:
            steps.checkpoints, run.calls.kept = saved.checkpoints, saved.results
        if services.observer is not None and self._started is not None:
            self._telemetry = RunTelemetry(services.observer, self._workflow, self._started.at)
        if self._noticed:
            run.notice(b"")

    async def _begin_trial(self, run: Run) -> None:
        # The workflow's own code may be what kills, and it runs ahead of the disk.
        if self.state is ClaimState.RUNNING:
            self.first_write = Reply()
            run.report(requests.BeginTrial())
            await self.first_write.wait()

    async def _write_exit(self, run: Run) -> None:
        if self.state is ClaimState.RUNNING and run.exit_reason is not None:
            self._enter(ClaimState.FINAL_WRITE)
            self._give_up_slot()
            if self._lent_slot:
                self._send_held()  # A closed run starts no step, so it needs no slot for that.
            self._services.appends.add(self)
            if (parent := self.execution.origin.parent) is not None:
                # If the parent is here, it then looks for the result in the commit that stores it.
                self._services.notice(parent.id, parent.key)
            await self._dropped.wait()

    def _end(self) -> None:
        self.drop()
        self._enter(ClaimState.DONE)
        if self._run is not None:
            # They point back here, and cycles would keep their memory until a full collection.
            self._run = self._telemetry = None
            del self._workflow
        if self._trial is not None:
            self._trial.over.set()
        self._services.on_done(self.execution.id, self)
        self.done.set()

    # What the run asks for. See `Host`.

    def write_soon(self) -> None:
        """See `Host.write_soon`."""
        self._services.appends.add(self)

    def wake_at(self, at: float) -> None:
        """See `Host.wake_at`."""
        assert self._run is not None
        self._services.timers.set(self._run.on_alarm, at)

    def idle(self) -> None:
        """See `Host.idle`."""
        assert self._run is not None
        self._services.slots.release(self)
        if self._on_trial:
            self._run.suspend()  # Which shows the store that it didn't kill the process.
        else:
            self._services.lingering.add(self._run)

    def take_slot(self) -> bool:
        """See `Host.take_slot`."""
        assert self._run is not None
        self._services.lingering.discard(self._run)
        return self._services.slots.take(self, self.now())

    def _give_up_slot(self) -> None:
        self._services.slots.release(self)
        if self._run is not None:
            self._services.lingering.discard(self._run)

    # Writing. See `Appender`.

    def take_append(self) -> requests.Append | None:
        """See `Appender.take_append`."""
        run = self._run
        if run is None or self.state in CLAIM_OVER:
            return None
        return run.take_append(self._deltas.shrink)

    def accepted(self, request: requests.Append, ack: requests.Ack, tenure: int | None) -> None:
        """See `Appender.accepted`."""
        run, services = self._run, self._services
        if run is None:
            return
        if self.first_write is not None:
            self.first_write.give(ack.serial)
            self.first_write = None
        if self._telemetry is not None:
            self._telemetry.flushed(request, ack)
        if request.commands or request.exit_reason is not None:
            services.reporter.written(self.execution, request, ack)
        if self._trial is not None and (request.entries or _has_checkpoint(request)):
            self._trial.over.set()
        if not ack.still_owned:
            self.drop()
        elif self.state not in CLAIM_OVER:
            self._tenure = tenure
            self._follow(run, ack)
            run.acknowledge(request, ack)

    def _follow(self, run: Run, ack: requests.Ack) -> None:
        """Take up a new priority or a pause, before the write's steps start."""
        if ack.priority is not None and ack.priority != self.execution.priority:
            self._workflow.turns.reprioritize(self.execution.priority, ack.priority)
            self._services.slots.set_priority(self, ack.priority)
        if ack.paused:
            self._services.lingering.discard(run)
            run.drain(requests.Release())

    def held_up(self, error: StoreError) -> None:
        """The append was not stored, and will be sent again. Others may have its slot meanwhile."""
        services, run = self._services, self._run
        if self.state in CLAIM_OVER or run is None:
            services.appends.discard(self)
            return
        if services.appends.held > services.slots.capacity:
            # The store is full for many. More work would only add results that a stop would lose.
            if self.state is ClaimState.FINAL_WRITE:
                services.slots.holders.add(self)
        elif run.state is RunState.LIVE and not (
            run.effects.running
            or self._on_trial  # Whoever got the slot might wait for the end of the trial.
            or isinstance(error, Unavailable)  # An outage holds up all alike.
        ):
            # Without a tenure it starts no step, and only an accepted write gives it one again.
            self._lent_slot, self._tenure = True, None
            self._give_up_slot()
        if not isinstance(error, Busy):  # Those who wait for it need only wait longer.
            services.reporter.held_up(self.execution, error)

    def try_again(self) -> None:
        """Send the held append once it has a slot, since storing it starts steps."""
        if not self._lent_slot or self._services.slots.take(self, self.now()):
            self._send_held()

    def _send_held(self) -> None:
        self._lent_slot = False
        self._services.appends.send_again(self)

    def refused(self, error: Exception) -> None:
        """See `Appender.refused`."""
        if isinstance(error, StoreError):
            if self.first_write is not None:
                self.first_write.give(error)
            self._services.reporter.held_up(self.execution, error)
            self._services.lost_track(error)
        self.drop()

    # What the worker does.

    def grant_slot(self) -> None:
        """A sweep has chosen this claim from those that wait for a slot."""
        if self._run is None or not self._services.slots.grant(self):
            return
        if self._lent_slot:
            self._send_held()
        else:
            self._run.grant_slot()

    def notice(self, key: bytes) -> None:
        """See `Run.notice`."""
        if self._run is None:
            self._noticed = True
        else:
            self._run.notice(key)

    def drain(self) -> None:
        """Start nothing more, and hand the execution back once its running steps are recorded."""
        if self._run is None:
            self.drop()
            return
        self._give_up_slot()
        self._run.drain(requests.Release())

    def stop(self) -> None:
        """Cancel its running steps, and hand the execution back."""
        if self._run is None:
            self.drop()
        else:
            self._run.close(requests.Release())

    def drop(self) -> None:
        """Write nothing more, not even an exit, and stop the code wherever it is."""
        if self.state in CLAIM_OVER:
            return
        self._enter(ClaimState.DROPPED)
        self._give_up_slot()
        self._services.appends.discard(self)
        if self._run is not None:
            self._run.close(None)
            self._services.timers.drop(self._run.on_alarm)
        elif self._waiting is not None:
            self._waiting.cancel()
        if self.first_write is not None:
            self.first_write.give(None)
        self._dropped.set()


def _has_checkpoint(request: requests.Append) -> bool:
    return any(isinstance(command, requests.Checkpoint) for command in request.commands)

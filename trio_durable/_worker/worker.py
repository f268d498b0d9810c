"""The part of an engine that runs executions: it takes them on, and lets them go."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import trio
from msgspec.structs import replace

from .._commit.batcher import Batcher, Reply
from .._commit.writer import Batch
from .._core.journal import Recorded, Unreadable, checked
from .._core.run import Run
from .._core.states import CLAIM_MOVES, CLAIM_OVER, ClaimState, RunState, move
from .._errors import StoreError
from .._inspect.inspector import Observer
from .._records import requests
from .._records.deltas import Deltas
from .._records.execution import Execution, Status
from .._records.journal import Started
from .._steps.steps import StepHost, Steps
from .._steps.timers import Timers
from .._stores.interface import Busy, Damaged, Reader, Unavailable
from .._transitions import queries
from .._transitions.sweep import Swept
from .._workflow.execute import execute
from .._workflow.workflow import Workflow
from .appends import Appends
from .options import Options
from .reporting import Reporter, RunTelemetry
from .slots import Lingering, Quarantine, Slots
from .sweeper import Sweeper

# A longer journal is read on a thread.
_SHORT_JOURNAL = 32


class Worker:
    """Keeps the table of claims, and is its batcher's `Contributor`."""

    def __init__(
        self,
        name: str,
        batcher: Batcher,
        options: Options,
        timers: Timers,
        nursery: trio.Nursery,
        observer: Observer | None,
        stop_process: Callable[[BaseException], None],
    ) -> None:
        self.name = name
        # The newest claim on each execution in memory. An older one on the same id has been
        # dropped, and the newer waits for it to end, so two runs of one execution never overlap.
        self.claims: dict[str, Claim] = {}
        self.batcher = batcher
        self.options = options
        self.timers = timers
        self.observer = observer
        self.slots = Slots(options.concurrency)
        self.lingering = Lingering(options.linger, options.concurrency, batcher.store.now, timers)
        self.quarantine = Quarantine(nursery)
        self.appends = Appends(batcher, timers)
        self._precedence = self.appends.precedence
        self.sweeper = Sweeper(name, batcher, options, self.slots, timers)
        self.reporter = Reporter(batcher.watches, options)
        self.steps = StepHost(options, stop_process, batcher.store, options.dependencies.find)
        self.hear = self.sweeper.hear
        self.tenure = functools.partial(batcher.store.tenure, name)
        self._nursery = nursery
        self._draining = False
        # The tenure in which the batch that is on its way was made.
        self._tenure: int | None = None
        nursery.start_soon(self.steps.serve)

    # Taking executions on.

    def may_start_here(self, draft: Execution) -> bool:
        """Whether a new execution would be next anyway, and be this worker's fair share."""
        return (
            self.slots.uncontested
            and self.options.routes.get(draft.route) == draft.version
            and self.quarantine.calm
            and not (self.sweeper.has_peers and self.slots.holders)
            and not (self._draining or draft.id in self.claims)
        )

    def start_here(self, draft: Execution, arguments: bytes) -> Reply | None:
        """Run a new execution at once if it may, which saves it a commit.

        The reply is `Claim.first_write`. If that is None, the id may be taken.
        """
        if not self.may_start_here(draft):
            return None
        execution = replace(draft, status=Status.RUNNING, owner=self.name, epoch=1)
        claim = self._take_on(execution, None, None)
        claim.begin_new(arguments)
        return claim.first_write

    def _take_on(
        self, execution: Execution, journal: list[bytes] | None, tenure: int | None
    ) -> "Claim":
        previous = self.claims.get(execution.id)
        claim = self.claims[execution.id] = Claim(self, execution, tenure)
        if previous is not None:
            # Its run may not have learned yet that another worker took over, or started the id.
            previous.drop()
        if self._draining:
            claim.drop()
        context = self.options.contexts.fresh(execution.context)
        context.run(self._nursery.start_soon, claim.carry, journal, previous)
        return claim

    def holds(self, id: str) -> bool:
        """Whether it runs the execution, and so will see its end at first hand."""
        return id in self.claims and self.claims[id].state not in CLAIM_OVER

    def notice(self, id: str, key: bytes) -> None:
        """Tell the claim on this id, if there is one, of news under a key."""
        if id in self.claims:
            self.claims[id].notice(key)

    # Batches.

    def fill(self, batch: Batch) -> None:
        """Add the claims' appends and a sweep to a batch that is about to go."""
        # Read before the batch goes. If the store then shows an execution as ours, it stays ours
        # for as long as this tenure lasts.
        self._tenure = self.tenure()
        held_back = None if self._draining else self._precedence.held_back(self.slots.arriving)
        self.appends.fill(batch, held_back)
        if not self._draining:
            held = (each.execution for each in self.claims.values() if each.state not in CLAIM_OVER)
            self.sweeper.fill(batch, held, brief=held_back is not None)

    def absorb(self, results: Sequence[Any], swept: Swept | Exception | None) -> None:
        """Take the results of what `fill` added."""
        priorities = self.appends.absorb(self.sweeper.absorb_chores(results), self._tenure)
        self.slots.offered = 0
        if isinstance(swept, Exception):
            self.sweeper.sweep_failed(swept)
        elif swept is not None:
            for execution, journal in swept.claims:
                self._take_on(execution, journal, self._tenure)
                priorities.add(execution.priority)
            for id in swept.granted:
                if id in self.claims:
                    priorities.add(self.claims[id].execution.priority)
                    self.claims[id].grant_slot()
            for id, key in swept.notices:
                self.notice(id, key)
            self.sweeper.absorb(swept)
        self._precedence.answered(priorities)

    # Stopping.

    def drain(self) -> None:
        """Take on nothing more, and have every run come to a stop of its own."""
        self._each_claim(Claim.drain)

    def stop(self) -> None:
        """Stop every run where it is, and hand its execution back."""
        self._each_claim(Claim.stop)

    def halt(self) -> None:
        """Stop every run where it is, and write nothing more."""
        self._each_claim(Claim.drop)

    def _each_claim(self, stop: Callable[["Claim"], None]) -> None:
        self._draining = True
        self.appends.stop_retrying()
        for claim in list(self.claims.values()):
            stop(claim)

    async def wait_empty(self) -> None:
        """Wait until no execution is in memory."""
        while self.claims:
            await next(reversed(self.claims.values())).done.wait()

    def close(self) -> None:
        """Let its last tasks end."""
        self.steps.close()


class Claim:
    """A worker's hold on one execution, until its code has unwound and its last write is answered.

    The worker calls `carry` once, in a task of the claim's own.
    """

    _run: Run | None = None
    _telemetry: RunTelemetry | None = None
    # Covers every wait before the code begins.
    _waiting: trio.CancelScope | None = None
    # Whether news came before there was a run to tell.
    _noticed = False
    # Whether it gave up its slot while the store had no room for its append.
    _lent_slot = False
    # The execution's serial once its first write is stored; else None or the `StoreError`. It
    # exists only if someone waits for that.
    first_write: Reply | None = None

    def __init__(self, worker: Worker, execution: Execution, tenure: int | None) -> None:
        self.state = ClaimState.WAITING
        self.execution = execution
        self.now = worker.batcher.store.now
        self._worker = worker
        # The tenure in which the store last showed the execution as ours. If the worker's has
        # changed since, others may have taken it for dead, and the execution with it.
        self._tenure = tenure
        self._deltas = Deltas()
        self.done = trio.Event()
        self._trial = worker.quarantine.admit(execution)
        worker.slots.holders.add(self)

    def _enter(self, state: ClaimState) -> None:
        self.state = move(CLAIM_MOVES, self.state, state)

    def is_owner(self) -> bool:
        """Whether no other worker can have the execution now. It asks nobody, on any thread."""
        return self._tenure is not None and self._tenure == self._worker.tenure()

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
            fn = self._workflow.registry.functions[self.execution.function, self.execution.version]
            await execute(self._workflow, fn, self._started)
            if self.state is ClaimState.RUNNING and run.exit_reason is not None:
                self._write_exit()
                return
        self.drop()
        self._end()

    async def _load(self, journal: list[bytes] | None) -> None:
        execution, worker = self.execution, self._worker
        calm = self._trial is None and worker.quarantine.calm
        if calm and journal is not None and not execution.progress.has_saved:
            self._begin(self._entries(journal))
            return
        with trio.CancelScope() as self._waiting:
            if not calm:
                self._enter(ClaimState.QUARANTINED)
                await (self._trial.begun.wait() if self._trial else worker.quarantine.wait_calm())
                await trio.lowlevel.checkpoint_if_cancelled()
            self._enter(ClaimState.LOADING)
            short = execution.position < _SHORT_JOURNAL
            try:
                chunks, saved = await (worker.batcher.peek if short else worker.batcher.read)(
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
        worker, codec = self._worker, self._worker.options.registry.codec
        self._enter(ClaimState.RUNNING)
        if self.execution.sealed:
            recorded = iter([Unreadable("its tags and context can't be decrypted")])
        self._run = run = Run(self, codec, self.execution, recorded)
        steps = Steps(worker.steps, run, codec, self.is_owner)
        self._workflow = Workflow(run, worker.options.registry, steps)
        self._started: Started | None = run.begin(self._workflow.turns, arguments)
        if saved is not None:
            steps.checkpoints = saved.checkpoints
            run.calls.kept.update(saved.results)
        if worker.observer is not None and self._started is not None:
            self._telemetry = RunTelemetry(worker.observer, self._workflow, self._started.at)
        if self._noticed:
            run.notice(b"")

    async def _begin_trial(self, run: Run) -> None:
        # The workflow's own code may be what kills, and it runs ahead of the disk.
        if self.state is ClaimState.RUNNING:
            self.first_write = Reply()
            run.report(requests.BeginTrial())
            await self.first_write.wait()

    def _write_exit(self) -> None:
        """Its task is no longer needed: it ends when it is dropped."""
        self._enter(ClaimState.FINAL_WRITE)
        self._give_up_slot()
        if self._lent_slot:
            self._send_held()  # A closed run starts no step, so it needs no slot for that.
        self._worker.appends.add(self)
        if (parent := self.execution.origin.parent) is not None:
            # If the parent is here, it then looks for the result in the commit that stores it.
            self._worker.notice(parent.id, parent.key)

    def _end(self) -> None:
        self._enter(ClaimState.DONE)
        if self._run is not None:
            # They point back here, and cycles would keep their memory until a full collection.
            self._run = self._telemetry = None
            del self._workflow
        if self._trial is not None:
            self._trial.over.set()
        if self._worker.claims[self.execution.id] is self:
            del self._worker.claims[self.execution.id]
        self.done.set()

    # What the run asks for. It is the `RunHost`.

    def write_soon(self) -> None:
        """Have the run's next append go in the next batch."""
        self._worker.appends.add(self)

    def wake_at(self, at: float) -> None:
        """Set the run's one alarm."""
        assert self._run is not None
        self._worker.timers.set(self._run.on_alarm, at)

    def idle(self) -> None:
        """The run has only remote waits left."""
        assert self._run is not None
        if self._on_trial:
            # It keeps the slot, as news may call this off, and whoever got the slot meanwhile might
            # be waiting for the end of the trial.
            self._run.suspend()  # Which shows the store that it didn't kill the process.
        else:
            self._worker.slots.release(self)
            self._worker.lingering.add(self._run)

    def take_slot(self) -> bool:
        """Take a slot now, or else queue for one."""
        assert self._run is not None
        self._worker.lingering.discard(self._run)
        return self in self._worker.slots.holders or self._worker.slots.take(self, self.now())

    def _give_up_slot(self) -> None:
        self._worker.slots.release(self)
        if self._run is not None:
            self._worker.lingering.discard(self._run)

    # Writing, as an `Appender`.

    def take_append(self) -> requests.Append | None:
        """What the run has for the store, if it may still write."""
        run = self._run
        if run is None or self.state in CLAIM_OVER:
            return None
        return run.take_append(self._deltas.shrink)

    def accepted(self, request: requests.Append, ack: requests.Ack, tenure: int | None) -> None:
        """The append is on the disk."""
        run, worker = self._run, self._worker
        if run is None:
            return
        if self.first_write is not None:
            self.execution.serial = ack.serial
            self.first_write.give(ack.serial)
            self.first_write = None
        if self._telemetry is not None:
            self._telemetry.flushed(request, ack)
        if request.commands or request.exit_reason is not None:
            worker.reporter.written(self.execution, request, ack)
        if self._trial is not None and (
            request.entries or requests.Checkpoint in map(type, request.commands)
        ):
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
            self._worker.slots.set_priority(self, ack.priority)
        if ack.paused:
            self._worker.lingering.discard(run)
            run.drain(requests.Release())

    def held_up(self, error: StoreError) -> None:
        """The append was not stored, and will be sent again. Others may have its slot meanwhile."""
        worker, run = self._worker, self._run
        if self.state in CLAIM_OVER or run is None:
            worker.appends.discard(self)
            return
        if worker.appends.held > worker.slots.capacity:
            # The store is full for many. More work would only add results that a stop would lose.
            if self.state is ClaimState.FINAL_WRITE:
                worker.slots.holders.add(self)
        elif run.state is RunState.LIVE and not (
            run.effects.running
            or self._on_trial  # Whoever got the slot might wait for the end of the trial.
            or isinstance(error, Unavailable)  # An outage holds up all alike.
        ):
            # Without a tenure it starts no step, and only an accepted write gives it one again.
            self._lent_slot, self._tenure = True, None
            self._give_up_slot()
        if not isinstance(error, Busy):  # Those who wait for it need only wait longer.
            worker.batcher.watches.held_up(self.execution.id, error)

    def try_again(self) -> None:
        """Send the held append once it has a slot, since storing it starts steps."""
        if not self._lent_slot or self._worker.slots.take(self, self.now()):
            self._send_held()

    def _send_held(self) -> None:
        self._lent_slot = False
        self._worker.appends.send_again(self)

    def refused(self, error: Exception) -> None:
        """The append won't be stored, so the execution is lost to this claim."""
        # A new execution that met a lock is simply started the usual way.
        if isinstance(error, StoreError) and (self.execution.serial or not isinstance(error, Busy)):
            if self.first_write is not None:
                self.first_write.give(error)
            self._worker.batcher.watches.held_up(self.execution.id, error)
            # The store may show the execution as this worker's, though no claim holds it.
            self._worker.sweeper.failed(error)
        self.drop()

    # What the worker does.

    def grant_slot(self) -> None:
        """A sweep has chosen this claim from those that wait for a slot."""
        if self._run is None or not self._worker.slots.grant(self):
            return
        if self._lent_slot:
            self._send_held()
        else:
            self._run.grant_slot()

    def notice(self, key: bytes) -> None:
        """The store has news for the execution."""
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
        has_task = self.state is not ClaimState.FINAL_WRITE
        self._enter(ClaimState.DROPPED)
        self._give_up_slot()
        self._worker.appends.discard(self)
        if self._run is not None:
            self._run.close(None)
            self._worker.timers.drop(self._run.on_alarm)
        elif self._waiting is not None:
            self._waiting.cancel()
        if self.first_write is not None:
            self.first_write.give(None)
        if not has_task:
            self._end()

"""The part of an engine that runs executions: it claims them, carries them and lets them go."""

import contextvars
import functools
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import Any

import trio
from msgspec.structs import replace

from .._commit.batch import Batch
from .._commit.batcher import BATCH_LIMIT, Batcher
from .._core.run import Run
from .._errors import StoreError
from .._functions.function import AnyFunction
from .._records import requests
from .._records.execution import Execution, Route, Status
from .._records.journal import decode_entries
from .._steps.info import Info
from .._steps.runners import Runners
from .._transitions import queries
from .._transitions.append import append
from .._transitions.sweep import Sweep, Swept, sweep
from .._workflow.execute import execute
from .claim import Claim
from .options import Options
from .quarantine import Quarantine
from .slots import Slots
from .sweeper import Sweeper
from .timers import Timers

logger = logging.getLogger("trio_durable")

# So many idle executions may linger, or as many as there are slots if that is more.
_LINGERING = 1000


class Worker:
    """The `Host` of its runs, and its batcher's `Contributor`."""

    def __init__(
        self,
        name: str,
        batcher: Batcher,
        options: Options,
        timers: Timers,
        nursery: trio.Nursery,
        stop_process: Callable[[BaseException], None],
    ) -> None:
        self.registry = options.registry
        self.now = batcher.store.now
        self.dependency = options.dependencies.find
        self.stop_process = stop_process
        self._call_step = options.call_step
        self.slots = Slots(options.concurrency)
        self.sweeper = Sweeper(name, batcher, options, self.slots, timers)
        self.hear = self.sweeper.hear
        self.stays: dict[str, Claim] = {}
        self.draining = False
        self.runners = Runners(nursery)
        self.spawn = self.runners.run
        self._batcher = batcher
        self._options = options
        self._timers = timers
        self._nursery = nursery
        # Tasks copy it, and so see nobody's context variables.
        self._context = contextvars.Context()
        self._trials = Quarantine()
        self._stay_of: dict[Run, Claim] = {}
        self._lingering: OrderedDict[Run, float] = OrderedDict()
        self._to_write: OrderedDict[Run, None] = OrderedDict()
        self._sent: list[tuple[Run, requests.Append]] = []
        self._sweep: Sweep | None = None
        self._warned_of: set[Route] = set()

    # Taking executions on.

    def start_here(self, draft: Execution, arguments: bytes) -> Claim | None:
        """Run a new execution at once if it would be next anyway, which saves it a commit."""
        if not (
            self.slots.uncontested
            and self._batcher.store.local
            and self._options.routes.get(draft.route) == draft.version
            and self._trials.calm
            and not (self.draining or self.sweeper.has_peers or draft.id in self.stays)
        ):
            return None
        claimed = replace(draft, status=Status.RUNNING, owner=self.sweeper.name, epoch=1)
        stay = self.stays[draft.id] = Claim(claimed)
        stay.answered = trio.Event()
        self.slots.busy += 1
        self._context.run(self._nursery.start_soon, self._run, stay, (), arguments)
        return stay

    def warn_if_unlisted(self, new: Execution) -> None:
        """Say, once, that a function on one of this worker's targets isn't among its own."""
        options, route = self._options, new.route
        unlisted = route not in options.routes and new.target in options.targets
        if unlisted and options.warns_of_unlisted and route not in self._warned_of:
            self._warned_of.add(route)
            logger.warning(
                "this engine doesn't list function %r (version %d), so its executions wait for a "
                "worker that does",
                new.function,
                new.version,
            )

    def _take_on(self, claims: list[tuple[Execution, bytes | None]]) -> None:
        for execution, journal in claims:
            previous = self.stays.get(execution.id)
            stay = self.stays[execution.id] = Claim(execution)
            stay.waiting = trio.CancelScope()
            self.slots.busy += 1
            begun = None
            if self._trials.expect(execution):
                begun, stay.trial = trio.Event(), trio.Event()
                self._nursery.start_soon(self._trials.hold, execution, begun, stay.trial)
            if previous is not None:
                self._supersede(previous)
            self._context.run(
                self._nursery.start_soon, self._resume, stay, journal, previous, begun
            )

    def _supersede(self, stay: Claim) -> None:
        """It may not know yet that it had lost the execution, or the race to start it."""
        stay.refused = stay.run is None or not stay.run.journal.flushed
        if stay.run is not None:
            self._forsake(stay, stay.run)
        elif stay.waiting is not None:
            stay.waiting.cancel()

    async def _resume(
        self, stay: Claim, journal: bytes | None, previous: Claim | None, begun: trio.Event | None
    ) -> None:
        assert stay.waiting is not None
        chunks = [journal] if journal else []
        if previous is not None:
            await previous.done.wait()
        with stay.waiting:
            if begun is not None:
                await begun.wait()
            elif not self._trials.calm:
                await self._trials.wait_calm()
            try:
                chunks = chunks or await self._read_journal(stay.execution)
            except StoreError as error:
                stay.failure = error
        if chunks and not self.draining:
            await self._run(stay, chunks, None)
        else:
            self._end(stay)

    async def _read_journal(self, execution: Execution) -> list[bytes]:
        read = self._batcher.peek if execution.position < 32 else self._batcher.read
        return await read(lambda reader: queries.chunks(reader, execution))

    async def _run(self, stay: Claim, chunks: Sequence[bytes], arguments: bytes | None) -> None:
        if stay.refused:
            # It is no longer in `stays`, so nothing could stop its run.
            self._end(stay)
            return
        execution = stay.execution
        stay.run = run = Run(self, execution, chain.from_iterable(map(decode_entries, chunks)))
        self._stay_of[run] = stay
        if self._batcher.observer is not None:
            run.settled_calls = {}
        if stay.trial is not None:
            run.journal.command(requests.BeginTrial())
            self.write_soon(run)
            # The workflow's own code may be what kills, and it runs ahead of the disk.
            stay.answered = trio.Event()
            await stay.answered.wait()
        if stay.noticed:
            run.notice(b"")
        if self.draining:
            run.leave(requests.Release())
        await execute(
            run, self.registry.functions[execution.function, execution.version], arguments
        )
        self._free_slot(stay)
        if run.exit_reason is not None:
            self.write_soon(run)
            await stay.written.wait()
        self._end(stay)

    def _end(self, stay: Claim) -> None:
        self._free_slot(stay)
        if (run := stay.run) is not None:
            del self._stay_of[run]
            self._to_write.pop(run, None)
            self._timers.drop(run.on_alarm)
        if self.stays.get(stay.execution.id) is stay:
            del self.stays[stay.execution.id]
        for event in (stay.answered, stay.trial, stay.done):
            if event is not None:
                event.set()
        if isinstance(stay.failure, StoreError):
            self._batcher.watches.tell(stay.execution.id, stay.failure)
            self.sweeper.failed(stay.failure)

    # Slots and lingering.

    def idle(self, run: Run) -> None:
        """See `Host.idle`."""
        stay = self._stay_of[run]
        if run in self._lingering:
            return
        self._free_slot(stay)
        on_trial = stay.trial is not None and not stay.trial.is_set()
        if self.draining or not self._options.linger or on_trial:
            run.suspend()
            return
        self._lingering[run] = until = self.now() + self._options.linger
        if len(self._lingering) == 1:
            self._timers.set(self._suspend_overdue, until)
        elif len(self._lingering) > max(_LINGERING, self.slots.capacity):
            self._lingering.popitem(last=False)[0].suspend()

    def _suspend_overdue(self) -> None:
        now = self.now()
        while self._lingering:
            run, until = next(iter(self._lingering.items()))
            if until > now:
                self._timers.set(self._suspend_overdue, until)
                return
            del self._lingering[run]
            run.suspend()

    def take_slot(self, run: Run) -> bool:
        """See `Host.take_slot`."""
        self._lingering.pop(run, None)
        # A worker that is stopping starts no steps, so it has no need to ration.
        if self.slots.uncontested or self.draining:
            self.slots.busy += 1
            self._stay_of[run].has_slot = True
            return True
        self.slots.queue(run, self.now())
        if self.slots.busy < self.slots.capacity:
            self.sweeper.force()
        return False

    def _grant(self, run: Run | None) -> None:
        if run is not None and self.slots.unqueue(run):
            self.slots.busy += 1
            self._stay_of[run].has_slot = True
            run.grant_slot()

    def _free_slot(self, stay: Claim) -> None:
        if stay.run is not None:
            self._lingering.pop(stay.run, None)
            self.slots.unqueue(stay.run)
        if stay.has_slot:
            stay.has_slot = False
            self.slots.busy -= 1
            self.sweeper.slot_freed()

    # The rest of what runs ask for.

    def write_soon(self, run: Run) -> None:
        """See `Host.write_soon`."""
        if run in self._stay_of:
            self._to_write[run] = None
            self._batcher.wake()

    def wake_at(self, run: Run, at: float) -> None:
        """See `Host.wake_at`."""
        self._timers.set(run.on_alarm, at)

    def invoke(
        self, fn: AnyFunction, info: Info, args: Any, kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        """See `Host.invoke`."""
        if (observer := self._batcher.observer) is None:
            return self._call_step(fn, info, args, kwargs)
        return observer.attempt(fn, info, lambda: self._call_step(fn, info, args, kwargs))

    # Writing.

    def fill(self, batch: Batch) -> None:
        """See `Contributor.fill`."""
        self._sent = []
        while self._to_write and len(self._sent) < BATCH_LIMIT:
            run = self._to_write.popitem(last=False)[0]
            if run.turns.closed and (
                run.exit_reason is None or self._stay_of[run].written.is_set()
            ):
                continue
            request = run.take_append()
            for command in request.commands:
                if isinstance(command, requests.StartChild):
                    self.warn_if_unlisted(command.child)
            self._sent.append((run, request))
            batch.operations.append(functools.partial(append, request=request))
            batch.ids.append(request.id)
        if self._to_write:
            self._batcher.wake()
        self._sweep = None if self.draining else self.sweeper.request(self.stays.values())
        if self._sweep is not None and (batch.operations or self._sweep.forced):
            batch.sweep = functools.partial(sweep, request=self._sweep)
        else:
            self.slots.offered = 0

    def absorb(self, results: Sequence[Any], swept: Swept | Exception | None) -> None:
        """See `Contributor.absorb`."""
        sent, self._sent = self._sent, []
        for (run, request), result in zip(sent, results, strict=True):
            if (stay := self._stay_of.get(run)) is not None:
                self._answer(stay, run, request, result)
        self.slots.offered = 0
        if isinstance(swept, Exception):
            self.sweeper.failed(swept)
        elif swept is not None:
            assert self._sweep is not None
            self._take_on(swept.claims)
            for id in swept.granted:
                self._grant(self.stays[id].run if id in self.stays else None)
            for id, key in swept.notices:
                self._notice(self.stays.get(id), key)
            self.sweeper.absorb(self._sweep, swept)

    def _answer(
        self, stay: Claim, run: Run, request: requests.Append, result: requests.Ack | Exception
    ) -> None:
        if isinstance(result, Exception):
            stay.failure = result
            stay.refused = not request.position
            self._forsake(stay, run)
        else:
            if self._batcher.observer is not None:
                self._batcher.observer.flushed(run, request)
            run.acknowledge(request, result)
            if stay.trial is not None and request.entries:
                stay.trial.set()
            if not result.still_owned:
                self._parted(request)
                self._forsake(stay, run)
        if stay.answered is not None:
            stay.answered.set()

    def _forsake(self, stay: Claim, run: Run) -> None:
        """The store takes no more from this run, not even a exit_reason."""
        run.close(None)
        stay.written.set()
        if stay.trial is not None and stay.answered is not None:
            stay.answered.set()

    def _parted(self, request: requests.Append) -> None:
        if isinstance(request.exit_reason, requests.Finish):
            self._batcher.watches.tell(request.id, request.exit_reason)
        elif isinstance(request.exit_reason, requests.Block):
            logger.error("execution %r is blocked: %s", request.id, request.exit_reason.reason)

    def _notice(self, stay: Claim | None, key: bytes) -> None:
        if stay is None:
            return
        if stay.run is None:
            stay.noticed = True
        else:
            stay.run.notice(key)

    # Stopping.

    async def drain(self) -> None:
        """Take on nothing more, and wait until every run has come to a stop of its own."""
        self.draining = True
        self._lingering.clear()
        for stay in list(self.stays.values()):
            if stay.run is not None:
                stay.run.leave(requests.Release())
                self._grant(stay.run)
            elif stay.waiting is not None:
                stay.waiting.cancel()
        await self.wait_empty()

    def stop_runs(self, exit_reason: requests.Release | None) -> None:
        """Stop every run where it is. With no exit_reason, nothing more is written for them."""
        self.draining = True
        for stay in list(self.stays.values()):
            if stay.run is not None and exit_reason is None:
                self._forsake(stay, stay.run)
            elif stay.run is not None:
                stay.run.close(exit_reason)
            elif stay.waiting is not None:
                stay.waiting.cancel()

    async def wait_empty(self) -> None:
        """Wait until no execution is in memory."""
        while self.stays:
            for stay in list(self.stays.values()):
                await stay.done.wait()

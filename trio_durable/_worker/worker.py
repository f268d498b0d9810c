"""The part of an engine that runs executions: it takes them on, and lets them go."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import trio
from msgspec.structs import replace

from .._commit.batch import Batch
from .._commit.batcher import Batcher, Reply
from .._core.states import CLAIM_OVER
from .._inspect.observing import Observer
from .._portal import host_loop
from .._records.execution import Execution, Status
from .._steps.steps import StepHost
from .._steps.threads import Threads
from .._transitions.sweep import Swept
from .appends import Appends
from .claim import Claim, Services
from .options import Options
from .quarantine import Quarantine
from .reporting import Reporter
from .slots import Lingering, Slots
from .sweeper import Sweeper
from .timers import Timers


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
        self.slots = Slots(options.concurrency)
        self.sweeper = Sweeper(name, batcher, options, self.slots, timers)
        self.reporter = Reporter(batcher.watches, options)
        self.hear = self.sweeper.hear
        self._routes = options.routes
        self._contexts = options.contexts
        self._nursery = nursery
        self._draining = False
        # The tenure in which the batch that is on its way was made.
        self._tenure: int | None = None
        self._services = Services(
            registry=options.registry,
            batcher=batcher,
            steps=StepHost(
                store=batcher.store,
                is_guest=host_loop() is not None and options.intercept is None,
                contexts=options.contexts,
                around_step=options.around_step,
                threads=Threads(options.threads),
                loop=options.loop,
                find_dependency=options.dependencies.find,
                replacements=options.replacements,
                intercept=options.intercept,
                signalled=lambda: options.signalled(),
                stop_process=stop_process,
            ),
            slots=self.slots,
            lingering=Lingering(options.linger, options.concurrency, batcher.store.now, timers),
            appends=Appends(batcher, timers),
            timers=timers,
            quarantine=Quarantine(nursery),
            reporter=self.reporter,
            observer=observer,
            tenure=functools.partial(batcher.store.tenure, name),
            lost_track=self.sweeper.failed,
            on_done=self._forget,
            notice=self._notice,
        )
        nursery.start_soon(self._services.steps.serve)

    # Taking executions on.

    def start_here(self, draft: Execution, arguments: bytes) -> Reply | None:
        """Run a new execution at once if it would be next anyway, which saves it a commit.

        The reply is `Claim.first_write`. If that is None, the id may be taken.
        """
        if not (
            self.slots.uncontested
            and self._routes.get(draft.route) == draft.version
            and self._services.quarantine.calm
            and not (self._draining or self.sweeper.has_peers or draft.id in self.claims)
        ):
            return None
        execution = replace(draft, status=Status.RUNNING, owner=self.name, epoch=1)
        claim = self._take_on(execution, None, None)
        claim.begin_new(arguments)
        return claim.first_write

    def _take_on(
        self, execution: Execution, journal: list[bytes] | None, tenure: int | None
    ) -> Claim:
        previous = self.claims.get(execution.id)
        claim = self.claims[execution.id] = Claim(self._services, execution, tenure)
        if previous is not None:
            # Its run may not have learned yet that another worker took over, or started the id.
            previous.drop()
        if self._draining:
            claim.drop()
        context = self._contexts.fresh(execution.context)
        context.run(self._nursery.start_soon, claim.carry, journal, previous)
        return claim

    def holds(self, id: str) -> bool:
        """Whether it runs the execution, and so will see its end at first hand."""
        return id in self.claims and self.claims[id].state not in CLAIM_OVER

    def _notice(self, id: str, key: bytes) -> None:
        if id in self.claims:
            self.claims[id].notice(key)

    def _forget(self, id: str, claim: object) -> None:
        if self.claims[id] is claim:
            del self.claims[id]

    # Batches.

    def fill(self, batch: Batch) -> None:
        """See `Contributor.fill`."""
        # Read before the batch goes. If the store then shows an execution as ours, it stays ours
        # for as long as this tenure lasts.
        self._tenure = self._services.tenure()
        self._services.appends.fill(batch)
        if not self._draining:
            held = (each.execution for each in self.claims.values() if each.state not in CLAIM_OVER)
            self.sweeper.fill(batch, held)

    def absorb(self, results: Sequence[Any], swept: Swept | Exception | None) -> None:
        """See `Contributor.absorb`."""
        self._services.appends.absorb(self.sweeper.absorb_chores(results), self._tenure)
        self.slots.offered = 0
        if isinstance(swept, Exception):
            self.sweeper.sweep_failed(swept)
        elif swept is not None:
            for execution, journal in swept.claims:
                self._take_on(execution, journal, self._tenure)
            for id in swept.granted:
                if id in self.claims:
                    self.claims[id].grant_slot()
            for id, key in swept.notices:
                self._notice(id, key)
            self.sweeper.absorb(swept)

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

    def _each_claim(self, stop: Callable[[Claim], None]) -> None:
        self._draining = True
        self._services.appends.stop_retrying()
        for claim in list(self.claims.values()):
            stop(claim)

    async def wait_empty(self) -> None:
        """Wait until no execution is in memory."""
        while self.claims:
            await next(reversed(self.claims.values())).done.wait()

    def close(self) -> None:
        """Let its last tasks end."""
        self._services.steps.close()

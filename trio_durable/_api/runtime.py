"""An engine's life: its tasks, recovery on the way in, purging, and the drain on the way out."""

import contextlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from functools import partial

import trio

from .._commit.batcher import Batcher
from .._commit.watches import wake_ended
from .._commit.writer import Writer
from .._errors import StoreError
from .._inspect import inspector
from .._records.execution import Status
from .._steps.loops import watch_loops
from .._steps.steps import stops_process
from .._steps.timers import Timers
from .._stores.interface import CommitInDoubt, Unavailable
from .._transitions import lifecycle, sweep
from .._transitions.find import Filter
from .._transitions.purge import FULL_BATCH, Purged, postpone, purge
from .._worker.options import Options
from .._worker.worker import Worker

logger = logging.getLogger("trio_durable")

# So that retention deletes in batches, not once for each execution.
_PURGE_SPACING = 0.5
_LINES_PER_PURGE = 10
_HEALTH_SECONDS = 1.5


class Attachment(ABC):
    """A dependency for which each engine that has it runs a task."""

    @abstractmethod
    async def _attach(self, runtime: "Runtime") -> None:
        """Take note of an engine, before any of its user's code runs."""

    @abstractmethod
    async def _serve(self, runtime: "Runtime") -> None:
        """Work until cancelled, which happens before the engine drains."""


class Runtime:
    """Everything behind one `Engine`. Without functions it has no worker."""

    def __init__(self, writer: Writer, options: Options) -> None:
        self.options = options
        self.batcher = Batcher(writer, self._stop_process)
        self.inspector = inspector.Inspector(self.batcher)
        self.worker: Worker | None = None
        self.observer: inspector.Observer | None = None
        # Covers the user's block, which ends early only if the process is being stopped.
        self.body = trio.CancelScope()
        # Covers the drain, which the caller's cancellation doesn't reach.
        self.leaving = trio.CancelScope(shield=True)
        self.fatal: BaseException | None = None
        self.timers = Timers(writer.store.now, writer.poll_interval)
        self._polling = trio.CancelScope()
        self._upkeep = trio.CancelScope()
        self.attachments = [it for it in options.dependencies.all if isinstance(it, Attachment)]
        self._attached = trio.CancelScope()
        self._halted = False
        self.stopping = False

    def _stop_process(self, error: BaseException) -> None:
        self.fatal = self.fatal or error
        self.body.cancel()

    def halt(self) -> None:
        """Stop as a killed process would: write nothing more, and leave the block."""
        self._halted = self.stopping = True
        self._attached.cancel()
        self.batcher.contributor = None
        if self.worker is not None:
            self.worker.halt()
        self.body.cancel()

    async def serve(self, name: str | None, task_status: trio.TaskStatus[None]) -> None:
        """Run the engine's tasks, which the caller's cancellation doesn't reach."""
        batcher = self.batcher
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as nursery:
                if name is not None:
                    self.worker = batcher.contributor = Worker(
                        name,
                        batcher,
                        self.options,
                        self.timers,
                        nursery,
                        self.observer,
                        self._stop_process,
                    )
                nursery.start_soon(self._poll)
                nursery.start_soon(self._keep_up)
                task_status.started()
                try:
                    await batcher.serve()
                except BaseException:
                    # One of the engine's tasks has failed, so no write will be answered. Leave as
                    # a crash would, and let the error out, or the drain would wait for ever.
                    self.halt()
                    self.leaving.cancel()
                    raise
                self._polling.cancel()

    async def _poll(self) -> None:
        """Look for lost news and overdue waits, until the batcher has had its last answer."""
        with self._polling:
            async with trio.open_nursery() as looks:
                while True:
                    await trio.sleep(self.batcher.writer.poll_interval)
                    self.batcher.check_waits()
                    if awaiting := self.batcher.watches.poll(self._runs_here):
                        looks.start_soon(wake_ended, awaiting, self.batcher.peek)
                    if self.worker is not None:
                        self.worker.sweeper.poll()

    def _runs_here(self, id: str) -> bool:
        return self.worker is not None and self.worker.holds(id)

    async def _keep_up(self) -> None:
        """Run the tasks that write, until the engine takes no more writes."""
        with self._upkeep:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.timers.serve)
                if self.options.retention is not None:
                    nursery.start_soon(self._retain, self.options.retention)
                with self._attached:
                    async with trio.open_nursery() as attached:
                        for each in self.attachments:
                            attached.start_soon(each._serve, self)  # noqa: SLF001

    async def _retain(self, retention: float) -> None:
        now = self.batcher.store.now
        while True:
            try:
                oldest = (await purge_older_than(self.batcher, retention)).oldest_left
                due = (now() if oldest is None else oldest) + retention
            except StoreError as error:
                logger.error("old executions could not be purged: %s", error)
                due = now() + 10
            event = trio.Event()
            self.timers.set(event.set, max(due, now() + _PURGE_SPACING))
            await event.wait()

    async def recover(self) -> None:
        """Queue what is blocked, since the code may have changed, and do the first sweep."""
        if self.worker is None:
            return
        self.worker.sweeper.force()
        routes = self.options.routes
        blocked = [
            execution.id
            async for execution in self.inspector.records(Filter(status=Status.BLOCKED))
            if execution.route in routes
        ]
        # Even with none this waits for a batch, on which the sweep rides.
        for start in range(0, len(blocked) or 1, 200):
            ids = blocked[start : start + 200]
            await self.batcher.write(partial(lifecycle.retry_blocked, ids=ids))

    async def store_problems(self) -> list[str]:
        """What keeps it from working on its store, told quickly even if that doesn't answer."""
        if self.stopping:
            return ["The engine is stopping."]
        batcher, worker = self.batcher, self.worker
        try:
            with trio.fail_after(_HEALTH_SECONDS):
                await batcher.peek(lambda reader: reader.counts())
                # It stores nothing, but waits behind whatever holds real writes up.
                await batcher.write(lambda txn: None)
        except trio.TooSlowError:
            return [f"The store gave no answer within {_HEALTH_SECONDS} s."]
        except StoreError as error:
            return [f"The store failed: {str(error).rstrip('.')}."]
        except trio.ClosedResourceError:
            return ["The engine is stopping."]
        if worker is not None and batcher.store.tenure(worker.name) is None:
            return ["The worker's lease may have lapsed, so it starts no steps."]
        return []

    async def stop(self) -> None:
        """Give running steps their grace, then hand everything back."""
        self.stopping = True
        self._attached.cancel()
        try:
            if self.worker is not None:
                await self._stop_worker(self.worker)
        finally:
            if self.worker is not None:
                self.worker.close()
            self._upkeep.cancel()
            self.batcher.close()

    async def _stop_worker(self, worker: Worker) -> None:
        try:
            with trio.move_on_after(self.options.grace):
                worker.drain()
                await worker.wait_empty()
        finally:
            self.batcher.begin_leaving()
            worker.stop()
            await worker.wait_empty()
            if not self._halted:
                # If it can't be said, others find out as they would after a crash.
                with contextlib.suppress(StoreError):
                    await self.batcher.write(lambda txn: sweep.leave(txn, worker.name))


@contextlib.asynccontextmanager
async def open_runtime(writer: Writer, options: Options) -> AsyncIterator[Runtime]:
    """Run an engine for the length of a block, whose own exception comes out bare."""
    runtime = Runtime(writer, options)
    batcher, store = runtime.batcher, writer.store
    name = failure = None
    watched = contextlib.ExitStack()
    try:
        if options.routes and math.isfinite(writer.poll_interval):  # Or time is virtual.
            watched.enter_context(watch_loops())
        if options.routes:
            with trio.CancelScope(shield=True):
                name = await batcher.call(store.register)
        if inspector.make_observer is not None:
            runtime.observer = inspector.make_observer(store)
            batcher.on_commit = runtime.observer.committed
        for attachment in runtime.attachments:
            await attachment._attach(runtime)  # noqa: SLF001
        async with trio.open_nursery() as nursery:
            with trio.CancelScope(shield=True):
                await nursery.start(runtime.serve, name)
            try:
                with runtime.body:
                    await runtime.recover()
                    yield runtime
            except BaseException as error:
                failure = error
                if stops_process(error):
                    options.signalled = lambda: True
            try:
                with runtime.leaving:
                    await runtime.stop()
            except KeyboardInterrupt as impatience:
                failure = impatience
    finally:
        watched.close()
        if runtime.observer is not None:
            runtime.observer.close()
        if name is not None:
            await batcher.unregister(name)
    if failure := runtime.fatal or failure:
        raise failure


async def purge_older_than(batcher: Batcher, seconds: float) -> Purged:
    """Delete what finished at least so long ago, and log what couldn't be deleted."""
    finished_by = batcher.store.now() - seconds
    size, deleted, problems = FULL_BATCH, 0, 0
    while True:
        try:
            purged = await batcher.write(partial(purge, finished_by=finished_by, size=size))
        except (Unavailable, CommitInDoubt):
            raise
        except StoreError as error:
            # One of them may be to blame. And deleting takes room, which a full store lacks.
            if size == 1:
                name = await batcher.write(lambda txn: postpone(txn, finished_by))
                if name is None:
                    raise
                if (problems := problems + 1) <= _LINES_PER_PURGE:
                    logger.error("the purge of execution %r is held up: %s", name, error)
            size = max(1, size // 4)
            continue
        size = min(size + 1, FULL_BATCH)
        deleted += purged.deleted
        if not purged.more:
            if problems > _LINES_PER_PURGE:
                logger.error("%d more executions could not be purged", problems - _LINES_PER_PURGE)
            return purged._replace(deleted=deleted)

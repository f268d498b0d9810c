"""A generated asyncio program, of tasks, groups, timeouts and queues, which may be cancelled."""

import contextlib

import trio

import trio_durable as durable
from tests.asyncio_workflows.programs import generate, interpret_asyncio, traces

from ..scenario import Scenario, persist


class AsyncioTasks(Scenario):
    functions = (interpret_asyncio,)

    async def drive(self):
        traces.clear()
        program = [generate(self.random, 1) for _ in range(2)]
        await persist(lambda: self.client.start("asyncio", interpret_asyncio, program))
        if self.random.random() < 0.2:
            await trio.sleep(self.random.uniform(0, 3))
            with contextlib.suppress(durable.Conflict):
                await persist(lambda: self.client.cancel("asyncio"))

    def may_end_with(self, id, error):
        """A task that is left when the body ends may fail while it is cancelled."""
        if isinstance(error, ExceptionGroup):
            return all(self.may_end_with(id, each) for each in error.exceptions)
        return id == "asyncio" and isinstance(error, OSError)

"""One kind of work in the simulation, with the outside world that drives it."""

import contextlib
from contextvars import ContextVar

import trio

import trio_durable as durable

# Every engine propagates it.
tenant = ContextVar("tenant", default=None)


async def persist(request):
    """Repeat a request until it is acknowledged, as a careful client does."""
    while True:
        with contextlib.suppress(durable.StoreError):
            return await request()
        await trio.sleep(0.1)


class Scenario:
    """It is a dependency of every worker, so its steps can report to it."""

    functions = ()
    # What a worker of the last release lists instead. None stays up once the faults have ended.
    older = ()

    def __init__(self, simulation):
        self.simulation = simulation
        self.client = simulation.client
        self.random = simulation.random
        self.expect = simulation.referee.expect

    async def drive(self):
        """Start its executions and give them their input, while the faults go on."""

    def may_end_with(self, id, error):
        """Whether this is one of its executions, and its code can raise that."""
        return False

    async def judge(self):
        """Check what came of them. The simulation checks that each has finished and replays."""

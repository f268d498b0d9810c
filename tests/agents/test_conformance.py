"""pydantic-ai's own suite for durable engines."""

import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import trio_durable as durable
from trio_durable.pydantic_ai import Durability

pytestmark = pytest.mark.slow


class Engine:
    """It recovers a run by forking it, which replays the record in a new execution."""

    name = "trio-durable"

    def __init__(self):
        self.ids = map("run-{}".format, itertools.count())

        @durable.function(loop="asyncio")
        async def run_agent(ctx: durable.Context, prompt: str) -> str:
            try:
                return (await self.agent.run(prompt)).output
            finally:
                await ctx.now()  # A call to fork before, so as to keep all the rest.

        self.workflow = run_agent

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        self.agent = agent
        return await self.outcome(await self.engine.start(next(self.ids), self.workflow, prompt))

    async def recover(self, run, *, after=None):
        history = await (await self.engine.get(run.id)).history()
        steps = [call for call in history if call.kind == "step"]
        before = history[-1] if after is None else steps[after]
        return await self.outcome(await self.engine.fork(run.id, next(self.ids), before=before.id))

    async def outcome(self, handle):
        try:
            output = await handle.result()
        except Exception as error:
            output = error
        run = EngineRun(handle.id, output)
        for call in await handle.history():
            if call.kind == "step":
                unit = call.function.removeprefix(f"{self.agent.name}.")
                (run.units if call.state == "resolved" else run.failed).append(unit)
        return run


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    async def engine(self, tmp_path_factory):
        engine = Engine()
        async with durable.open_engine(
            tmp_path_factory.mktemp("store"), [engine.workflow]
        ) as opened:
            engine.engine = opened
            yield engine

"""An agent on the OpenAI Agents SDK, made durable with no adapter.

Run it with ``python docs/examples/openai_agent.py``. It needs ``openai-agents``. It kills its first
process in the middle of a tool, and a second one finishes without asking the model anything twice.

The SDK's own ``Runner`` runs in the workflow. Only what reaches outside is a step: the model, by
way of a ``Model`` that calls one, and the work of each tool.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from typing import Any, NoReturn

import agents
import httpx
from openai import AsyncOpenAI

import trio_durable as durable
from agent_stand_in import stand_in
from trio_durable import aio

agents.set_tracing_disabled(True)


@durable.function(loop="asyncio")
async def post_refund(info: durable.Info, order: str) -> str:
    # A crash in the middle of this step repeats it, and the key makes that harmless.
    headers = {"idempotency-key": info.id}
    async with httpx.AsyncClient(base_url=os.environ["SHOP_URL"], headers=headers) as shop:
        return (await shop.post("/refund", json={"order": order})).text


@agents.function_tool
async def refund(run: agents.RunContextWrapper[durable.Context], order: str) -> str:
    """Give the customer their money back."""
    # A tool is workflow code, so it may also wait for a person with `ctx.promise`.
    return await run.context.run(post_refund, order)


clerk = agents.Agent(name="clerk", instructions="You help a shop's customers.", tools=[refund])


@durable.function(loop="asyncio", timeout=120)
async def call_model(
    info: durable.Info, instructions: str | None, items: Any
) -> agents.ModelResponse:
    return await info.dependency(agents.Model).get_response(
        instructions,
        items,
        clerk.model_settings,
        clerk.tools,
        None,
        [],
        agents.ModelTracing.DISABLED,
    )


class ModelAsStep(agents.Model):
    def __init__(self, ctx: durable.Context) -> None:
        self.ctx = ctx

    async def get_response(
        self, system_instructions: str | None, input: Any, *args: Any, **kwargs: Any
    ) -> agents.ModelResponse:
        return await self.ctx.run(call_model, system_instructions, input)

    def stream_response(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("to stream, call info.publish in call_model")


@durable.function(loop="asyncio")
async def support(ctx: durable.Context, question: str) -> str:
    config = agents.RunConfig(model=ModelAsStep(ctx))
    return (await agents.Runner.run(clerk, question, context=ctx, run_config=config)).final_output


# The demonstration


async def serve(store: str) -> None:
    model = agents.OpenAIChatCompletionsModel("stand-in", AsyncOpenAI())
    async with aio.open_engine(store, [support], dependencies=[model]) as engine:
        print(f"agent: {await engine.run('ticket-1', support, 'Please refund order-17.')}")


def main() -> None:
    with stand_in() as outside, tempfile.TemporaryDirectory() as store:
        command, variables = [sys.executable, __file__, store], os.environ | outside.environment()
        with subprocess.Popen(command, env=variables) as first:
            outside.refunding.wait(120)
            first.kill()
        print(f"[The first process's exit status is {first.returncode}]", flush=True)
        subprocess.run(command, env=variables, check=True)
        print(f"Model calls: {outside.model_calls}")
        print(f"Refund requests: {len(outside.refund_keys)}, keys: {len(set(outside.refund_keys))}")


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(serve(sys.argv[1]))
    else:
        main()

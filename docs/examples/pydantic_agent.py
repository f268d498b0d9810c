"""A pydantic-ai agent whose every model call and tool call is a step of its own.

Run it with ``python docs/examples/pydantic_agent.py``. It needs ``pydantic-ai-slim``. It kills its
first process just after an approved refund, and a second one finishes without refunding again.

With the whole of ``agent.run`` in one step, a crash would repeat every tool that had run. So the
agent is told that its tools are external: it stops at each request, and the workflow runs them.

No language model runs here: ``scripted_model`` gives fixed replies. To use a real one, pass its
name, such as ``"openai:gpt-5"``, to ``make_agent``.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import trio
from pydantic import BaseModel, ValidationError
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolDefinition,
    ToolReturnPart,
    UsageLimits,
)
from pydantic_ai.models import Model
from pydantic_ai.models.function import AgentInfo, FunctionModel

import trio_durable as durable
from trio_durable import aio

# The application

MAX_MODEL_CALLS = 10


class Order(BaseModel):
    order_id: str


@durable.function(loop="asyncio")
async def look_up(info: durable.Info, order: Order) -> str:
    """Say what became of an order."""
    return await info.dependency(Shop).look_up(order.order_id)


@durable.function(loop="asyncio")
async def refund(info: durable.Info, order: Order) -> str:
    """Give the customer their money back."""
    # A crash in the middle of this very step repeats it, and the key makes that harmless.
    return await info.dependency(Shop).refund(order.order_id, idempotency_key=info.id)


TOOLS = {"look_up": look_up, "refund": refund}
NEEDS_APPROVAL = {"refund"}


def make_agent(model: Model | str) -> Agent[None, Any]:
    schema = Order.model_json_schema()
    tools = [
        ToolDefinition(name=name, description=step.__doc__, parameters_json_schema=schema)
        for name, step in TOOLS.items()
    ]
    return Agent(
        model,
        instructions="You help the customers of a shop.",
        toolsets=[ExternalToolset(tools)],
        output_type=[str, DeferredToolRequests],
    )


class Turn(BaseModel):
    """What one model call added to the conversation, and either its requests or its answer."""

    messages: list[ModelMessage]
    tool_calls: list[ToolCallPart] = []
    answer: str | None = None


@durable.function(loop="asyncio", timeout=120, retry=durable.Retry(on=(OSError, trio.TooSlowError)))
async def think(
    info: durable.Info, prompt: str | None, earlier: list[Turn], results: dict[str, str]
) -> Turn:
    """One call of the model. As a step, it is paid for once and is the same on replay."""
    run = await info.dependency(Agent).run(
        prompt,
        message_history=[message for turn in earlier for message in turn.messages],
        deferred_tool_results=DeferredToolResults(calls=dict(results)) if results else None,
        usage_limits=UsageLimits(request_limit=1),
    )
    if isinstance(run.output, DeferredToolRequests):
        return Turn(messages=run.new_messages(), tool_calls=run.output.calls)
    return Turn(messages=run.new_messages(), answer=run.output)


async def use_tool(ctx: durable.Context, call: ToolCallPart) -> str:
    try:
        order = Order.model_validate(call.args_as_dict())
    except ValidationError as error:
        return f"Those arguments are wrong: {error.errors(include_url=False)}"
    if call.tool_name in NEEDS_APPROVAL:
        # The name is new each time, so that an old answer can't approve a new call.
        promise = f"approval-{await ctx.uuid()}"
        await ctx.publish({"promise": promise, "question": f"{call.tool_name} {order.order_id}?"})
        with ctx.move_on_after(timedelta(days=3)) as deadline:
            approved = await ctx.promise(promise, bool)
        if deadline.cancelled_caught or not approved:
            return "A supervisor did not approve this."
    return await ctx.run(TOOLS[call.tool_name], order)


@durable.function
async def support(ctx: durable.Context, question: str) -> str:
    turns: list[Turn] = []
    results: dict[str, str] = {}
    while len(turns) < MAX_MODEL_CALLS:
        turn = await ctx.run(think, None if turns else question, turns, results)
        if turn.answer is not None:
            return turn.answer
        turns.append(turn)
        results = {call.tool_call_id: await use_tool(ctx, call) for call in turn.tool_calls}
    return "Sorry, I could not settle this. A person will write to you."


# What stands in for the outside world


class Shop:
    """A shop's API. It logs each request to a file, which outlives the process."""

    def __init__(self, log: Path) -> None:
        self.log = log

    def record(self, **request: str) -> None:
        with self.log.open("a") as file:
            print(json.dumps(request), file=file)

    def requests(self) -> list[dict[str, str]]:
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    async def look_up(self, order_id: str) -> str:
        await asyncio.sleep(0.01)
        self.record(action="look_up", order=order_id)
        return f"{order_id} was lost in the post"

    async def refund(self, order_id: str, idempotency_key: str) -> str:
        await asyncio.sleep(0.01)
        self.record(action="refund", order=order_id, key=idempotency_key)
        return f"{order_id} is refunded"


def scripted_model(*, die_after: str | None = None) -> FunctionModel:
    """It looks the order up, refunds it and says so, or dies on hearing from one tool."""

    async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        heard = messages[-1].parts[-1]
        if not isinstance(heard, ToolReturnPart):
            return ModelResponse([ToolCallPart("look_up", {"order_id": "order-17"})])
        if heard.tool_name == die_after:
            os.kill(os.getpid(), signal.SIGKILL)
        if heard.tool_name == "look_up":
            return ModelResponse([ToolCallPart("refund", {"order_id": "order-17"})])
        return ModelResponse([TextPart(f"Your parcel was lost. {heard.content}")])

    return FunctionModel(reply)


# The demonstration


async def serve(directory: Path, die_after: str | None = None) -> None:
    dependencies = [make_agent(scripted_model(die_after=die_after)), Shop(directory / "shop.log")]
    async with aio.open_engine(directory / "state", [support], dependencies=dependencies) as engine:
        handle = await engine.start("ticket-1", support, "Where is order-17?")
        # Play the supervisor. Giving the same approval again after a crash changes nothing.
        async for entry in engine.subscribe(handle.id):
            print(f"Approving: {entry.value['question']}", flush=True)
            await engine.resolve(handle.id, entry.value["promise"], True)
        print(f"The agent says: {await handle.result()}")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        first = subprocess.run([sys.executable, __file__, directory, "refund"])
        print(f"The first process was killed: its exit status is {first.returncode}", flush=True)
        asyncio.run(serve(Path(directory)))
        requests = Shop(Path(directory, "shop.log")).requests()
        print(f"Requests to the shop: {[request['action'] for request in requests]}")


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(serve(Path(sys.argv[1]), *sys.argv[2:]))
    else:
        main()

"""A pydantic-ai agent as a FastAPI service that survives kill -9.

Serve it with ``uvicorn agent_service:app``, with MODEL, its provider's key and SHOP_URL set. To try
it with none of them, run ``python docs/examples/agent_demo.py``.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls

import trio_durable as durable
from trio_durable import aio
from trio_durable.pydantic_ai import Durability, current_info


async def ask_a_person(run: RunContext[durable.Context], requests: DeferredToolRequests):
    ctx, results = run.deps, DeferredToolResults()
    for call in requests.approvals:
        name = str(await ctx.uuid())  # New each time, so that an old answer approves nothing.
        await ctx.publish({"event": "approval", "name": name, "arguments": call.args_as_dict()})
        results.approvals[call.tool_call_id] = await ctx.promise(name, bool)
    return results


capabilities = [HandleDeferredToolCalls(ask_a_person), Durability(stream=True)]
agent = Agent(os.environ["MODEL"], name="clerk", capabilities=capabilities)


@agent.tool_plain(requires_approval=True)
async def refund(order: str) -> str:
    """Give the customer their money back."""
    # A crash in the middle of this call repeats it, and the key makes that harmless.
    headers = {"idempotency-key": current_info().id}
    async with httpx.AsyncClient(base_url=os.environ["SHOP_URL"], headers=headers) as shop:
        return (await shop.post("/refund", json={"order": order})).text


@durable.function(loop="asyncio")
async def support(ctx: durable.Context, question: str) -> str:
    return (await agent.run(question, deps=ctx)).output


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with aio.open_engine("state", [support]) as engine:
        yield {"engine": engine}


app = FastAPI(lifespan=lifespan)


@app.put("/tickets/{id}")
async def ask(request: Request, id: str, question: str, after: int = 0) -> StreamingResponse:
    """Stream a ticket's progress. Ask again, with the last seq that you saw, to go on."""
    await request.state.engine.start(id, support, question)
    entries = request.state.engine.subscribe(id, after=after)
    lines = (json.dumps({"seq": entry.seq, **entry.value}) + "\n" async for entry in entries)
    return StreamingResponse(lines, media_type="application/x-ndjson")


@app.put("/tickets/{id}/approvals/{name}")
async def answer(request: Request, id: str, name: str, approved: bool) -> None:
    await request.state.engine.resolve(id, name, approved)

"""What a conversation of 200 turns with a pydantic-ai agent takes to store and to replay."""

import asyncio
import json
import random
import tempfile
import time
from pathlib import Path

import pydantic_ai
import trio
from pydantic_ai import (
    Agent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import UsageLimits

import trio_durable as durable
from trio_durable.pydantic_ai import Durability
from trio_durable.testing import replay

pydantic_ai.BANNER_ENABLED = False  # It would look for updates.

TURNS = 200
TURNS_A_HISTORY = 20


def text(seed, words):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("etaoinshrdlu", k=5)) for _ in range(words))


PROMPTS = [text(-turn, 30) for turn in range(TURNS)]


async def reply(messages, info):
    if info.function_tools and len(messages) < 2 * TURNS - 1:
        return ModelResponse([ToolCallPart("search", {"query": text(len(messages), 5)})])
    return ModelResponse([TextPart(text(len(messages), 150))])


async def search(query: str) -> str:
    return text(query, 150)


def agents(*capabilities):
    return [
        Agent(FunctionModel(reply), name="clerk", tools=tools, capabilities=capabilities)
        for tools in ([], [search])
    ]


async def converse(agent, with_tools):
    """Give the size of the conversation as JSON."""
    messages = []
    for prompt in PROMPTS[: 1 if with_tools else TURNS]:
        limits = UsageLimits(request_limit=None)
        result = await agent.run(prompt, message_history=messages, usage_limits=limits)
        messages = result.all_messages()
    return len(ModelMessagesTypeAdapter.dump_json(messages))


DURABLE = agents(Durability())


@durable.function(loop="asyncio")
async def chat(ctx: durable.Context, with_tools: bool) -> int:
    return await converse(DURABLE[with_tools], with_tools)


@durable.function(loop="asyncio")
async def renewed_chat(ctx: durable.Context, messages: list[ModelMessage]) -> int:
    done = len(messages) // 2
    for prompt in PROMPTS[done : done + TURNS_A_HISTORY]:
        messages = (await DURABLE[0].run(prompt, message_history=messages)).all_messages()
    if len(messages) < 2 * TURNS:
        await ctx.continue_as_new(messages)
    return len(ModelMessagesTypeAdapter.dump_json(messages))


@durable.function
async def answer(messages: list[dict[str, str]]) -> dict[str, str]:
    return {"role": "assistant", "content": text(len(messages), 150)}


@durable.function(loop="asyncio")
async def bare_chat(ctx: durable.Context) -> int:
    messages = []
    for prompt in PROMPTS:
        messages.append({"role": "user", "content": prompt})
        messages.append(await ctx.run(answer, messages))
    return len(json.dumps(messages))


def on_disk(path):
    return sum(file.stat().st_blocks * 512 for file in Path(path).rglob("*"))


async def measure(label, workflow, *args):
    with tempfile.TemporaryDirectory() as path:
        async with durable.open_engine(path, [answer]) as engine:
            await engine.run("first", answer, [])
        before = on_disk(path)
        async with durable.open_engine(path, [workflow]) as engine:
            size = await engine.run("it", workflow, *args)
            history = await (await engine.get("it")).history()
        stored = on_disk(path) - before
    began = time.process_time()
    await replay([workflow], history)
    print(
        f"{label}: {size / 1000:.0f} kB of messages, and the store's files grow by "
        f"{stored / size:.1f} times that. Replay takes {time.process_time() - began:.2f} s of CPU"
    )


def main():
    trio.run(measure, f"{TURNS} turns with no framework", bare_chat)
    label = f"pydantic-ai, {TURNS} runs, continued as new every {TURNS_A_HISTORY}"
    trio.run(measure, label, renewed_chat, [])
    for with_tools, label in enumerate(["runs that share a history", "requests in one run"]):
        trio.run(measure, f"pydantic-ai, {TURNS} {label}", chat, bool(with_tools))
        began = time.process_time()
        asyncio.run(converse(agents()[with_tools], with_tools))
        print(f"  with no engine, the agent takes {time.process_time() - began:.2f} s")


if __name__ == "__main__":
    main()

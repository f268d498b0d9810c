"""A support agent that chats for as long as you like, calls tools, and asks before it spends.

Run it with ``python docs/examples/agent.py``. It needs ``trio-durable[examples]``.

No language model runs here: ``ScriptedModel`` gives fixed replies. To use a real one, write a
class with the ``reply`` method of ``Model`` and pass that in ``dependencies``.
"""

import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, Protocol

import httpx
import trio
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

import trio_durable as durable
from loopback import serve

# The application

NEEDS_APPROVAL = {"refund"}
MAX_REPLIES_PER_TURN = 8
TURNS_PER_HISTORY = 2  # Small, to show it. A few hundred would do in earnest.
MESSAGES_KEPT = 40


@dataclass(frozen=True)
class ToolCall:
    name: Literal["look_up", "refund"]
    order: str


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str
    tool_calls: tuple[ToolCall, ...] = ()


Emit = Callable[[str], Awaitable[None]]


class Model(Protocol):
    async def reply(self, messages: list[Message], emit: Emit) -> Message:
        """Give the next message, passing each piece of its text to ``emit`` on the way."""


RETRY = durable.Retry(on=(httpx.TransportError, trio.TooSlowError))


@durable.function(retry=RETRY, timeout=120)
async def think(info: durable.Info, messages: list[Message]) -> Message:
    """A step, so a reply is paid for once and is the same on replay."""
    # An attempt that runs again streams again, and this tells a reader to start the text afresh.
    await info.publish({"event": "reply"})
    return await info.dependency(Model).reply(
        messages, lambda text: info.publish({"event": "text", "text": text})
    )


@durable.function(retry=RETRY, timeout=30)
async def use_tool(info: durable.Info, call: ToolCall) -> str:
    """The shop's refusals are results too: the model should read them."""
    response = await info.dependency(httpx.AsyncClient).post(
        f"/{call.name}", json={"order": call.order}, headers={"idempotency-key": info.id}
    )
    return response.text


async def approved(ctx: durable.Context, call: ToolCall) -> bool:
    """Ask a person. The name is new each time, so an old answer can't approve a new call."""
    name = f"approval-{await ctx.uuid()}"
    await ctx.publish({"event": "approval", "promise": name, "call": call})
    with ctx.move_on_after(timedelta(days=1)):
        return await ctx.promise(name, bool)
    return False


async def take_turn(ctx: durable.Context, messages: list[Message]) -> None:
    """Let the model call tools until it has an answer. A plain helper is workflow code too."""
    for _ in range(MAX_REPLIES_PER_TURN):
        reply = await ctx.run(think, messages)
        messages.append(reply)
        if not reply.tool_calls:
            return
        for call in reply.tool_calls:
            allowed = call.name not in NEEDS_APPROVAL or await approved(ctx, call)
            result = await ctx.run(use_tool, call) if allowed else "not approved"
            await ctx.publish({"event": "tool", "call": call, "result": result})
            messages.append(Message("tool", result))


@durable.function
async def chat(ctx: durable.Context, messages: list[Message]) -> list[Message]:
    """One conversation. It takes no memory between turns, and ends when it is sent None."""
    for _ in range(TURNS_PER_HISTORY):
        text = await ctx.receive("user", str | None)
        if text is None:
            return messages
        messages.append(Message("user", text))
        await take_turn(ctx, messages)
        await ctx.publish({"event": "your turn"})
    # A fresh history keeps replay short. Unread messages and the stream carry over.
    await ctx.continue_as_new(messages[-MESSAGES_KEPT:])


# The demonstration


class ScriptedModel:
    """Not a language model: a few fixed rules, so that the example runs offline."""

    async def reply(self, messages: list[Message], emit: Emit) -> Message:
        last = messages[-1]
        order = last.text.split()[-1].strip("?.")
        if last.role == "tool":
            reply = Message("assistant", f"Here is the outcome: {last.text}.")
        elif "refund" in last.text:
            reply = Message("assistant", "I'll ask for a refund.", (ToolCall("refund", order),))
        else:
            reply = Message("assistant", "Let me look.", (ToolCall("look_up", order),))
        for word in reply.text.split():
            await emit(f" {word}")
        return reply


class Shop:
    """Stands in for the service behind the tools."""

    def __init__(self) -> None:
        self.refunds: dict[str, str] = {}  # The order, by idempotency key.
        self.app = Starlette(
            routes=[
                Route("/look_up", self.look_up, methods=["POST"]),
                Route("/refund", self.refund, methods=["POST"]),
            ]
        )

    async def look_up(self, request: Request) -> Response:
        order = (await request.json())["order"]
        state = "refunded" if order in self.refunds.values() else "lost in the post"
        return PlainTextResponse(f"{order} is {state}")

    async def refund(self, request: Request) -> Response:
        order = (await request.json())["order"]
        self.refunds.setdefault(request.headers["idempotency-key"], order)
        return PlainTextResponse(f"{order} is refunded")


async def follow(engine: durable.Engine, id: str, after: int, *, approve: bool) -> int:
    """Show one turn as it streams, and give the place to go on from."""
    async for entry in engine.subscribe(id, after=after):
        match entry.value:
            case {"event": "reply"}:
                print("\n   agent    ", end="")
            case {"event": "text", "text": text}:
                print(text, end="", flush=True)
            case {"event": "approval", "promise": name, "call": call}:
                verdict = "allows" if approve else "refuses"
                print(f"\n   operator  {verdict} {call['name']}({call['order']})", end="")
                await engine.resolve(id, name, approve)
            case {"event": "tool", "call": call, "result": result}:
                print(f"\n   tool      {call['name']}({call['order']}): {result}", end="")
            case {"event": "your turn"}:
                print()
                return entry.seq
    raise RuntimeError("the conversation ended in the middle of a turn")


async def demonstrate(store: str) -> None:
    print("The model is scripted, and so are the people. Each turn gets a new engine.")
    shop, seen = Shop(), 0
    turns = [
        ("Where is order-1?", False),
        ("Please refund order-1.", True),
        ("And refund order-2.", False),
    ]
    async with serve(shop.app) as http:
        dependencies = [ScriptedModel(), http]
        for text, approve in turns:
            async with durable.open_engine(store, [chat], dependencies=dependencies) as engine:
                await engine.start("chat-1", chat, [])
                print(f"\n   customer  {text}", end="")
                await engine.send("chat-1", "user", text)
                seen = await follow(engine, "chat-1", seen, approve=approve)

        async with durable.open_engine(store, [chat], dependencies=dependencies) as engine:
            await engine.send("chat-1", "user", None)
            messages = await engine.run("chat-1", chat, [])
    print(f"\nThe chat ended with {len(messages)} messages. Refunds: {[*shop.refunds.values()]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="agent-") as directory:
        trio.run(demonstrate, directory)

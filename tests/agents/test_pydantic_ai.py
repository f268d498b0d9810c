import asyncio
import itertools
import json
import threading
import time
import types
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID, uuid4

import pydantic_ai
import pytest
import trio
from fastmcp import FastMCP
from pydantic import Field
from pydantic_ai import (
    Agent,
    FunctionToolset,
    ModelHTTPError,
    ModelMessage,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import DynamicToolset

import trio_durable as durable
from tests.support import DAY, status
from tests.world import crash
from trio_durable import aio
from trio_durable.pydantic_ai import Durability, current_info
from trio_durable.testing import crash_test, replay

workflow = durable.function(loop="asyncio")


@dataclass
class Script:
    """A model that makes these tool calls together, and then says what they gave."""

    calls: list = field(default_factory=list)
    requests: int = 0

    def parts(self, messages):
        self.requests += 1
        heard = messages[-1].parts
        if self.calls and heard[-1].part_kind == "user-prompt":
            return [ToolCallPart(name, arguments) for name, arguments in self.calls]
        return [TextPart(" ".join(str(part.content) for part in heard))]

    async def reply(self, messages, info):
        return ModelResponse(self.parts(messages))

    async def stream(self, messages, info):
        for number, part in enumerate(self.parts(messages)):
            if isinstance(part, ToolCallPart):
                yield {number: DeltaToolCall(part.tool_name, json.dumps(part.args))}
            else:
                for word in part.content.split():
                    yield f"{word} "

    def agent(self, *capabilities, toolsets=(), **options):
        model = FunctionModel(self.reply, stream_function=self.stream, model_name="script")
        capabilities = [*capabilities, Durability(**options)]
        return Agent(model, name="clerk", capabilities=capabilities, toolsets=toolsets)


def asking(agent, prompt="hello"):
    @durable.function(loop="asyncio", name="ask")
    async def ask(ctx: durable.Context) -> str:
        return (await agent.run(prompt, deps="Ada")).output

    return ask


async def run(path, fn, **options):
    """Run a workflow, see that its history replays, and give its result and that history."""
    async with durable.open_engine(path, [fn], linger=0, **options) as engine:
        handle = await engine.start("it", fn)
        result, history = await handle.result(), await handle.history()
    await replay([fn], history)
    return result, history


async def test_requests_and_parallel_tools_are_steps_with_the_agents_dependencies(location):
    agent = Script([("greet", {"word": "Hi"}), ("count", {"text": "four"})]).agent()
    both = asyncio.Barrier(2)

    @agent.instructions
    def plain_instructions(run: RunContext[str]) -> str:
        return f"You serve {run.deps}."

    @agent.tool
    async def greet(run: RunContext[str], word: str, key: UUID = Field(default_factory=uuid4)):  # noqa: B008
        await both.wait()
        return f"{word}, {run.deps}"

    @agent.tool_plain
    async def count(text: str) -> int:
        await both.wait()
        return len(text) * current_info().dependency(int)

    result, history = await run(location, asking(agent), dependencies=[10])
    assert result == "Hi, Ada 40"
    assert [(call.function, call.arguments["given"]) for call in history] == [
        ("clerk.model:script", {"prompts": ["hello"]}),
        ("clerk.tool:greet", {"word": "Hi"}),
        ("clerk.tool:count", {"text": "four"}),
        ("clerk.model:script", {"prompts": []}),
    ]


@durable.function
async def save(messages: list[ModelMessage]) -> int:
    return len(messages)


@pytest.mark.slow
async def test_the_frameworks_times_and_ids_are_the_same_after_every_crash():
    agent = Script([("blocking", {}), ("picky", {})]).agent()

    @agent.tool_plain
    def blocking() -> str:
        return "done"

    @agent.tool_plain
    async def picky() -> str:
        raise ModelRetry("again")

    @workflow
    async def chat(ctx: durable.Context) -> list[ModelMessage]:
        first = await agent.run("one")
        await ctx.run(save, first.all_messages())
        second = await agent.run("two", message_history=first.all_messages())
        assert first.run_id != second.run_id
        return second.all_messages()

    assert await crash_test(chat, check=lambda messages: len(messages) == 8) > 10


async def test_a_changed_prompt_is_a_change_of_code(tmp_path):
    agent = Script().agent()
    _, history = await run(tmp_path, asking(agent, "hello"))
    with pytest.raises(durable.Blocked, match="goodbye"):
        await replay([asking(agent, "goodbye")], history)


async def test_a_tool_waits_for_approval_while_no_process_is_up(location):
    tokens, refunds = [], []

    async def notify(run, requests, token):
        tokens.append((token, requests.approvals[0].tool_call_id))

    script = Script([("refund", {})])
    agent = script.agent(HandleDeferredToolCalls(notify, timeout=timedelta(days=3)))

    @agent.tool_plain(requires_approval=True)
    async def refund() -> str:
        refunds.append(current_info().id)
        return "refunded"

    ask = asking(agent)
    async with durable.open_engine(location, [ask], linger=0) as engine:
        await engine.start("a/b", ask)
        while await status(engine, "a/b") != "suspended":
            await trio.sleep(0.01)
    assert refunds == []
    [(token, call)] = tokens
    id, _, promise = token.rpartition("/")
    async with durable.open_engine(location, [ask]) as engine:
        await engine.resolve(id, promise, {"approvals": {call: True}})
        assert await engine.run(id, ask) == "refunded"
    assert (len(tokens), len(refunds), script.requests) == (1, 1, 2)


async def test_a_subscriber_can_tell_that_a_crash_began_a_reply_again(tmp_path):
    class Stalling(Script):
        async def stream(self, messages, info):
            async for piece in super().stream(messages, info):
                yield piece
                if self.requests == 2:
                    await asyncio.sleep(DAY)

    agent = Stalling([("look_up", {"order": 17})]).agent(stream=True)

    @agent.tool_plain
    async def look_up(order: int) -> str:
        return "in transit"

    ask = asking(agent)
    async with durable.open_engine(tmp_path, [ask]) as engine:
        await engine.start("it", ask)
        async for entry in engine.subscribe("it"):
            if entry.value["event"] == "text":
                crash(engine)
    async with durable.open_engine(tmp_path, [ask]) as engine:
        values = [entry.value async for entry in engine.subscribe("it")]
    first, again, call = values[0]["reply"], values[-1]["reply"], values[1]["call"]
    assert first != again
    assert values == [
        {"event": "reply", "reply": first},
        {"event": "tool_call", "tool": "look_up", "call": call, "arguments": {"order": 17}},
        {"event": "tool_result", "tool": "look_up", "call": call, "result": "in transit"},
        {"event": "reply", "reply": again},
        {"event": "text", "reply": again, "text": "in "},
        {"event": "reply", "reply": again},
        {"event": "text", "reply": again, "text": "in "},
        {"event": "text", "reply": again, "text": "transit "},
    ]


async def test_a_handler_of_events_still_gets_them_beside_the_stream(tmp_path):
    kinds = []

    async def handler(run, events):
        kinds.extend([event.event_kind async for event in events])

    agent = Script([("tool", {})]).agent(stream=True, event_stream_handler=handler)
    agent.tool_plain(name="tool")(lambda: "ok")
    await run(tmp_path, asking(agent))
    assert kinds.count("function_tool_result") == 1
    assert kinds.count("part_start") == 2


def test_mcp_calls_are_steps(tmp_path):
    server, calls = FastMCP("sums"), []

    @server.tool
    def add(a: int, b: int) -> int:
        calls.append((a, b))
        return a + b

    agent = Script([("add", {"a": 1, "b": 2})]).agent(toolsets=[MCPToolset(server, id="sums")])
    result, history = trio.run(run, tmp_path, asking(agent))
    assert (result, calls) == ("3", [(1, 2)])
    assert {"clerk.mcp_server.sums.get_tools", "clerk.tool:add"} <= {it.function for it in history}


async def test_a_toolset_that_is_made_for_each_run_is_entered_only_in_steps(tmp_path):
    agent, loops = Script([("made", {})]).agent, []

    class Connected(FunctionToolset):
        async def __aexit__(self, *_):
            loops.append(current_info().attempt)

    def make(run):
        return Connected([Tool(lambda: "ok", name="made")])

    toolset = DynamicToolset(make, per_run_step=False, id="made")
    assert (await run(tmp_path, asking(agent(toolsets=[toolset]))))[0] == "ok"
    assert loops


async def test_every_way_to_run_it_replays(tmp_path):
    agent = Script([("tool", {})]).agent()
    agent.tool_plain(name="tool")(lambda: "ok")

    @workflow
    async def flow(ctx: durable.Context) -> list[str]:
        async with agent.run_stream("one") as streamed:
            outputs = [await streamed.get_output()]
        async with agent.run_stream_events("two") as events:
            outputs += [[event async for event in events][-1].result.output]
        async with agent.iter("three") as nodes:
            async for _ in nodes:
                pass
        together = await asyncio.gather(agent.run("four", timeout=60), agent.run("five"))
        with pytest.raises(UserError, match="toolset"):
            await agent.run("six", toolsets=[FunctionToolset([Tool(lambda: 1, name="late")])])
        return [*outputs, *(result.output for result in (nodes.result, *together))]

    result, history = await run(tmp_path, flow)
    assert [text.strip() for text in result] == ["ok"] * 5
    assert sum(call.kind == "step" for call in history) == 15


async def test_debounced_text_does_not_depend_on_how_fast_the_machine_is(tmp_path, monkeypatch):
    agent = Script().agent()

    @workflow
    async def flow(ctx: durable.Context) -> None:
        async with agent.run_stream("one two three") as streamed:
            async for text in streamed.stream_text():
                await ctx.publish(text)

    _, history = await run(tmp_path, flow)
    slow = types.SimpleNamespace(**vars(time) | {"monotonic": itertools.count().__next__})
    monkeypatch.setattr("pydantic_ai._utils.time", slow)
    await replay([flow], history)


async def test_the_check_for_updates_on_a_terminal_blocks_nothing(tmp_path, monkeypatch):
    for variable in ("CI", "PYTEST_VERSION", "PYDANTIC_AI_NO_BANNER"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pydantic_ai, "BANNER_ENABLED", True)
    monkeypatch.setattr("pydantic_ai._display._banner_displayed", False)
    monkeypatch.setattr("pydantic_ai._display._stderr_is_terminal", lambda: True)
    monkeypatch.setattr(
        "pydantic_ai._version_check.start_version_check", lambda _: threading.Thread().start()
    )
    assert (await run(tmp_path, asking(Script().agent())))[0] == "hello"


async def test_a_tool_that_is_not_a_step_may_make_durable_calls(tmp_path):
    inner = Agent(TestModel(), name="inner", capabilities=[Durability()])
    agent = Script([("delegate", {})]).agent()

    @agent.tool(durable=False)
    async def delegate(run: RunContext[durable.Context]) -> str:
        await run.deps.sleep(0.01)
        return (await inner.run("hello")).output

    @workflow
    async def flow(ctx: durable.Context) -> str:
        return (await agent.run("hello", deps=ctx)).output

    _, history = await run(tmp_path, flow)
    assert [call.function for call in history][1:3] == ["sleep", "inner.model:test"]


async def test_models_and_tools_have_their_own_retries_and_timeouts(tmp_path):
    class Overloaded(Script):
        async def reply(self, messages, info):
            if current_info().attempt == 1:
                raise ModelHTTPError(503, "script")
            return await super().reply(messages, info)

    agent = Overloaded([("slow", {})]).agent(
        model_retry=durable.Retry(on=ModelHTTPError, initial=0),
        tool_retry=durable.Retry(on=trio.TooSlowError, initial=0),
        tool_timeout=0.3,
    )

    @agent.tool_plain
    async def slow() -> str:
        await asyncio.sleep(DAY if current_info().attempt < 3 else 0)
        return "at last"

    result, history = await run(tmp_path, asking(agent))
    assert (result, [call.attempts for call in history]) == ("at last", [2, 3, 2])


async def test_a_models_error_reaches_the_workflow_as_itself(tmp_path):
    class Refusing(Script):
        async def reply(self, messages, info):
            raise ModelHTTPError(429, "script", {"why": "quota"})

    agent = Refusing().agent()

    @workflow
    async def flow(ctx: durable.Context) -> list[object]:
        try:
            await agent.run("hello")
        except ModelHTTPError as error:
            return [error.status_code, error.body]

    assert (await run(tmp_path, flow))[0] == [429, {"why": "quota"}]


async def test_a_result_that_cannot_be_stored_is_not_retried(tmp_path):
    calls = []
    agent = Script([("odd", {})]).agent(tool_retry=durable.Retry(on=Exception, initial=0))
    agent.tool_plain(name="odd")(lambda: calls.append(1) or object())
    with pytest.raises(UserError, match="can't be stored"):
        await run(tmp_path, asking(agent))
    assert calls == [1]


async def test_a_cancel_stops_the_tool(tmp_path):
    agent, seen = Script([("slow", {})]).agent(), []

    @agent.tool_plain
    async def slow() -> None:
        try:
            await current_info().publish("begun")
            await asyncio.sleep(DAY)
        finally:
            seen.append("stopped")

    ask = asking(agent)
    async with durable.open_engine(tmp_path, [ask]) as engine:
        handle = await engine.start("it", ask)
        await anext(engine.subscribe("it"))
        await engine.cancel("it")
        with pytest.raises(durable.ExecutionCancelled):
            await handle.result()
        assert seen == ["stopped"]
        await replay([ask], await handle.history())


def test_it_runs_as_usual_outside_a_workflow_and_inside_a_tool(tmp_path):
    inner = Agent(TestModel(), name="inner", capabilities=[Durability(stream=True)])
    assert asyncio.run(inner.run("hello")).output.startswith("success")
    outer = Script([("delegate", {})]).agent()

    @outer.tool_plain
    async def delegate() -> str:
        return (await inner.run("hello")).output

    async def main():
        async with aio.open_engine(tmp_path, [ask := asking(outer)]) as engine:
            result = await engine.run("it", ask)
            return result, len(await (await engine.get("it")).history())

    assert asyncio.run(main()) == ("success (no tool calls)", 3)


async def test_what_a_tools_own_agent_uses_is_counted_again_in_replay(tmp_path):
    inner = Agent(TestModel(), name="inner", capabilities=[Durability(stream=True)])
    agent = Script([("delegate", {}), ("delegate", {})]).agent()

    @agent.tool
    async def delegate(run: RunContext) -> str:
        return (await inner.run("hello", usage=run.usage)).output

    async def usage():
        used = (await agent.run("hello")).usage
        return [used.requests, used.tool_calls, used.input_tokens]

    @workflow
    async def flow(ctx: durable.Context) -> list[int]:
        await ctx.set_state("usage", used := await usage())
        return used

    used, _ = await run(tmp_path, flow)
    assert used == await trio.to_thread.run_sync(asyncio.run, usage())
    assert used[:2] == [4, 2]
    async with durable.open_engine(tmp_path) as engine:
        assert [entry async for entry in engine.subscribe("it")] == []


async def test_in_a_trio_workflow_it_names_the_remedy(tmp_path):
    agent = (script := Script()).agent()

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        await agent.run("hello")

    with pytest.raises(durable.Blocked, match='loop="asyncio"'):
        await run(tmp_path, flow)
    assert script.requests == 0

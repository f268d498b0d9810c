import dataclasses
from typing import Any

import pydantic
import pytest
import trio

import trio_durable as durable
from tests.support import finish, start_and_crash, work
from tests.world import crash
from trio_durable._transitions import signals


@durable.function
async def listen(ctx: durable.Context) -> list:
    await ctx.run(work, "busy", 10)
    heard = [await ctx.promise("name", str).timeout(0), await ctx.receive("n", int).timeout(0)]
    with ctx.move_on_after(1):
        heard.append(await ctx.receive("n", int))
    return heard


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_what_came_early_is_given_once_and_at_once(world, log, worker_is_up):
    async with world.engine([listen] * worker_is_up, dependencies=[log]) as engine:
        await engine.start("it", listen)
        await trio.sleep(1)
        for _ in range(2):
            await engine.resolve("it", "name", "a")
            await engine.send("it", "n", 1, key="first")
        with pytest.raises(durable.Conflict):
            await engine.resolve("it", "name", "b")
    assert await finish(world, listen, dependencies=[log]) == ["a", 1]
    async with world.engine() as client:
        with pytest.raises(durable.Conflict):
            await client.send("it", "n", 2)


@dataclasses.dataclass
class Crate:
    bottles: int


@pytest.mark.parametrize("base", [object, pydantic.BaseModel])
async def test_a_key_still_marks_a_repeat_after_a_field_is_renamed(world, base):
    def load_of(name, **renames):
        fields = {"__annotations__": {name: int, "crates": list[Crate]}}
        cls = durable.renamed(**renames)(type("Load", (base,), fields))
        cls = dataclasses.dataclass(cls) if base is object else cls
        return lambda count: cls(**{name: count}, crates=[Crate(6)])

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        async def weigh(load: Any) -> float:
            return await ctx.random()

        async with ctx.serve(weigh):
            await ctx.promise("stop", None)

    async def give(load):
        await engine.send("it", "loads", load, key="k")
        await engine.start("it", flow).with_message("loads", load, key="k")
        await engine.send("later", "loads", load, key="k", hold=60)
        return await engine.ask("it", "weigh", load).key("k")

    async with world.engine([flow]) as engine:
        handle = await engine.start("it", flow)
        answer = await give(load_of("btls")(3))
        renamed = load_of("bottles", btls="bottles", b="bottles")
        assert await give(renamed(3)) == answer
        assert len((await handle.describe()).unread["loads"]) == 1
        with pytest.raises(durable.Conflict, match="another message"):
            await give(renamed(4))
        with pytest.raises(durable.Conflict, match="other arguments"):
            await engine.ask("it", "weigh", renamed(4)).key("k")


def set_aside(world):
    found = world.store.read(lambda reader: signals.set_aside(reader, reader.execution("it")))
    return [(each.name, each.data) for each in reversed(found)]


async def test_messages_that_do_not_fit_are_set_aside_and_the_wait_goes_on(world, log):
    @durable.function
    async def flow(ctx: durable.Context) -> list[int]:
        await ctx.run(work, "busy", 10)
        heard = [await ctx.receive("n", int).timeout(0)]
        with pytest.raises(trio.TooSlowError):
            await ctx.receive("n", int).timeout(0)
        return [*heard, await ctx.receive("n", int)]

    async with world.engine([flow], linger=0, dependencies=[log]) as engine:
        handle = await engine.start("it", flow)
        for value in [*["one"] * 40, 1, "two"]:
            await engine.send("it", "n", value)
        await trio.sleep(20)
        await engine.send("it", "n", "three")
        await trio.sleep(1)
        await engine.send("it", "n", 4)
        assert await handle.result() == [1, 4]
    assert set_aside(world) == [*[("n", b'"one"')] * 40, ("n", b'"two"'), ("n", b'"three"')]


@durable.function
async def approval(ctx: durable.Context) -> list[bool]:
    await ctx.sleep(5)
    return await ctx.gather(ctx.promise("ok", bool).timeout(100), ctx.promise("ok", bool))


@pytest.mark.parametrize("linger", [0, 1000])
async def test_a_promise_whose_value_does_not_fit_can_be_resolved_again(world, linger):
    async with world.engine([approval], linger=linger) as engine:
        handle = await engine.start("it", approval)
        await engine.resolve("it", "ok", "yes")
        await trio.sleep(10)
        assert set_aside(world) == [("ok", b'"yes"')]
        with pytest.raises(durable.SerializationError):
            await engine.resolve("it", "ok", "sure")
        await engine.resolve("it", "ok", True)
        assert await handle.result() == [True, True]


async def test_a_promise_that_was_taken_keeps_its_value_under_another_type(world):
    @durable.function
    async def flow(ctx: durable.Context) -> str:
        first = await ctx.promise("p", str)
        await ctx.sleep(10)
        with pytest.raises(durable.SerializationError):
            await ctx.promise("p", int)
        return first + await ctx.promise("p", str)

    async with world.engine([flow], linger=0) as engine:
        handle = await engine.start("it", flow)
        await engine.resolve("it", "p", "a")
        assert await handle.result() == "aa"
    assert set_aside(world) == []


async def test_messages_cross_continue_as_new_once_and_in_order(world, log):
    @durable.function
    async def actor(ctx: durable.Context, left: int) -> None:
        for _ in range(10):
            await ctx.run(work, str(await ctx.receive("n", int)))
        if left > 10:
            await ctx.continue_as_new(left - 10)

    async with world.engine([actor], dependencies=[log]) as engine:
        handle = await engine.start("it", actor, 200)
        for n in range(200):
            await engine.send("it", "n", n)
        await handle.result()
        assert len(await handle.history()) == 20
    assert log.done == [str(n) for n in range(200)] and len(set(log.keys)) == 200


async def test_a_stream_has_no_repeats_and_resumes_from_a_cursor(world):
    @durable.function
    async def flow(ctx: durable.Context) -> None:
        for n in range(5):
            await ctx.publish(n)
            await ctx.sleep(1)

    await start_and_crash(world, flow, after=2.5)
    async with world.engine([flow]) as engine:
        assert (await (await engine.get("it")).describe()).last_published == 2
        async for first in engine.subscribe("it"):
            cursor = first.seq
            break
        assert [e.value async for e in engine.subscribe("it", after=cursor)] == [1, 2, 3, 4]


async def test_a_send_between_workflows_happens_once(world):
    @durable.function
    async def sender(ctx: durable.Context) -> None:
        await ctx.send("it", "n", 1)
        await ctx.sleep(5)
        await ctx.send("it", "n", 2)

    @durable.function
    async def receiver(ctx: durable.Context) -> list[int]:
        return [await ctx.receive("n", int), await ctx.receive("n", int)]

    async with world.engine([sender, receiver]) as engine:
        await engine.start("it", receiver)
        await engine.start("sender", sender)
        await trio.sleep(1)
        crash(engine)
    async with world.engine([sender, receiver]) as engine:
        assert await engine.run("it", receiver) == [1, 2]

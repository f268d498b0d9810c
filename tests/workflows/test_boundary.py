"""Values and exceptions, as a workflow meets them live and on replay."""

import threading
from dataclasses import dataclass, field, make_dataclass
from typing import Any

import pytest
import trio

import trio_durable as durable
from tests.support import assert_blocked, finish, start_and_crash, work


@dataclass
class Animal:
    name: str


@dataclass
class Cat(Animal):
    pass


@dataclass
class Dog(Animal):
    pass


@dataclass
class Tree:
    children: "list[Tree]"


def giving(value, annotation, **options):
    """A step with this result and result type."""

    async def step():
        return value() if callable(value) else value

    step.__annotations__["return"] = annotation
    return durable.function(name="step", **options)(step)


def using(step, seen):
    @durable.function(name="flow")
    async def flow(ctx: durable.Context) -> None:
        try:
            seen.append(await ctx.run(step))
        except durable.DurableError as error:
            seen.append(type(error))
        await ctx.sleep(10)

    return flow


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ((1, "a"), tuple[int, str], (1, "a")),
        ({1: "a"}, dict[int, str], {1: "a"}),
        ((1, "a"), Any, durable.SerializationError),
        ({1: "a"}, Any, durable.SerializationError),
        (Dog("Rex"), Cat | Dog, Dog("Rex")),
        (Dog("Rex"), Animal, durable.SerializationError),
        (Tree([Tree([])]), Tree, Tree([Tree([])])),
    ],
)
async def test_a_result_is_the_same_live_and_on_replay_or_refused(
    world, value, annotation, expected
):
    flow = using(giving(value, annotation), seen := [])
    await start_and_crash(world, flow, after=1)
    await finish(world, flow, linger=100)
    assert seen == [expected, expected]


async def test_the_workflow_gets_a_copy(world):
    shared = [1]
    flow = using(giving(shared, list[int]), seen := [])
    await start_and_crash(world, flow, after=1)
    shared.append(2)
    await finish(world, flow, linger=100)
    assert seen == [[1], [1]]


async def test_a_new_required_field_blocks_and_one_with_a_default_resumes(world):
    def flow(*fields):
        receipt = make_dataclass("Receipt", [("number", int), *fields])
        return using(giving(lambda: receipt(1), receipt), seen)

    seen = []
    await start_and_crash(world, flow(), after=1)
    await assert_blocked(world, flow(("tax", int)), "step 'step'.*tax")
    async with world.engine() as client:
        assert [each.status async for each in client.executions()] == ["blocked"]
    await finish(world, flow(("tax", int, field(default=20))))
    assert seen[-1].tax == 20


async def test_an_annotation_that_cannot_be_resolved_fails_before_any_effect(world):
    ran = []
    step = giving(lambda: ran.append(1), "OnlyForTypeCheckers")
    with pytest.raises(durable.SerializationError, match="OnlyForTypeCheckers"):
        async with world.engine([step]):
            pass
    async with world.engine([flow := using(step, seen := [])]) as engine:
        await engine.run("it", flow)
    assert seen[0] is durable.SerializationError and not ran


async def test_a_wrong_argument_is_refused_before_anything_is_stored(world):
    async with world.engine([work]) as engine:
        with pytest.raises(durable.SerializationError, match="label"):
            await engine.start("it", work, 17)
        assert [each async for each in engine.executions()] == []


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (threading.Lock, durable.SerializationError),
        (lambda: "x" * 50_000_000, durable.LimitExceeded),
    ],
)
async def test_a_result_that_cannot_be_stored_fails_once(world, make, error):
    ran = []
    step = giving(lambda: ran.append(1) or make(), Any, retry=durable.Retry(on=Exception))
    async with world.engine([step]) as engine:
        with pytest.raises(error, match="the result of step 'step'"):
            await engine.run("it", step)
    assert ran == [1]


async def test_groups_match_alike_on_replay_and_the_retry_rule_sees_the_leaf(world):
    attempts, caught = [], []

    async def refuse():
        raise ConnectionError("refused")

    @durable.function(retry=durable.Retry(on=ConnectionError, attempts=3))
    async def wrapped(info: durable.Info) -> None:
        attempts.append(info.attempt)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refuse)

    @durable.function
    async def stubborn() -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        raise KeyError("late")

    @durable.function
    async def flow(ctx: durable.Context) -> None:
        try:
            async with ctx.open_nursery() as nursery:
                nursery.start_soon(wrapped)
                nursery.start_soon(stubborn)
        except* ConnectionError:
            caught.append("connection")
        except* KeyError as group:
            caught.append(group.exceptions[0].args)
        await ctx.sleep(10)

    await start_and_crash(world, flow, after=3)
    await finish(world, flow, linger=100)
    assert attempts == [1, 2, 3] and caught == ["connection", ("late",)] * 2

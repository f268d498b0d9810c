"""What reading a workflow's source finds. Each line that must be reported is marked."""

import asyncio
import dataclasses
import functools
import inspect
import os
import random
import re
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pydantic
import pytest
import trio

import trio_durable as durable
from trio_durable._workflow.review import review

SHOPS = {"near", "far"}
SIZES = frozenset({1, 2, 3})


@dataclasses.dataclass
class Team:
    members: set[str]
    numbers: set[int]

    def roll(self):
        return list(self.members)  # found: set

    @property
    def age(self):
        return time.time()  # found: clock


@dataclasses.dataclass
class Event:
    name: str
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Note(pydantic.BaseModel):
    at: datetime = pydantic.Field(default_factory=lambda: datetime.now(UTC))  # found: clock


@durable.function
async def step(value: object = None) -> frozenset[str]:
    return frozenset({str(time.time())})


async def each(ctx, items):
    for item in items:  # found: set
        await ctx.run(step, item)


def distinct(items):
    return set(items)


@durable.function
async def inner(ctx: durable.Context, names: set[str]) -> list[str]:
    return list(names)  # found: set


@durable.function(loop="asyncio")
async def gathering(ctx: durable.Context) -> None:
    await asyncio.gather(*(ctx.run(step, name) for name in SHOPS))  # found: set


@durable.function
async def by_order(ctx: durable.Context, team: Team, names: list[str], prices: dict) -> None:
    seats = {name: await ctx.run(step) for name in {"ann", "bob"}}  # found: set
    for shop in SHOPS:  # found: set
        await ctx.run(step, shop)
    await ctx.gather(*(ctx.run(step, name) for name in set(names)))  # found: set
    await ctx.run(step, ",".join(await ctx.run(step).timeout(1)))  # found: set
    await ctx.run(step, team.roll())
    await each(ctx, distinct(names))
    await ctx.publish(await ctx.run(inner, set(names)))
    await ctx.send("id", "topic", (await ctx.promise("p", set[str])).pop())  # found: set

    async def visit(shops):
        for shop in shops:  # found: set
            await visit([shop])

    await visit(SHOPS)
    first, _ = SHOPS  # found: set
    await ctx.run(step, first)
    for _, members in (await ctx.receive("teams", dict[int, set[str]])).items():
        await each(ctx, [*members])  # found: set
    seen, calls = set(), []
    seen.add(names[0])
    for name in seen:  # found: set
        calls.append(ctx.run(step, name))
    await ctx.gather(*calls)
    async with ctx.open_nursery() as nursery:
        for name in prices.keys() - seats.keys():  # found: set
            nursery.start_soon(step, name)


@durable.function
async def by_mistake(ctx: durable.Context, team: Team, rare: bool) -> None:
    if rare:
        datetime.now()  # found: clock
        ctx.run(step, 1).timeout(5)  # found: await
        ctx.sleep(1)  # found: await
        ctx.gather(ctx.run(step, 1))  # found: await
        ctx.continue_as_new(team, False)  # found: await
        ctx.run(step, 2).timeout(5).spawn()
    os.environ["HOME"]  # found: process
    os.environ.get("HOME")  # found: process
    random.choice("ab")  # found: random
    (Path("a") / "b").read_text()  # found: file
    subprocess.run(["true"], check=True)  # found: process
    Event("made")  # found: Event.id
    Note()
    await trio.sleep(team.age)  # found: ctx.sleep
    await asyncio.gather()  # found: ctx.gather

    async def branch():
        open("a").close()  # found: file

    await ctx.race(functools.partial(branch))


def recurse(n):
    return recurse(n - 1) if n else 0


@durable.function
async def sound(ctx: durable.Context, team: Team, names: list[str], ids: list[int]) -> list[str]:
    for name in sorted(team.members):
        await ctx.run(step, name)
    for number in [*team.numbers, *SIZES, *set(ids), *{n for n in ids}, *{1, 2}, *{"one"}]:  # noqa: C416
        await ctx.run(step, number)
    sizes: dict[int, str] = {}
    for number in sizes.keys() - SIZES:
        await ctx.run(step, number)
    total = 0
    for name in team.members:
        total += len(name)
    ordered = list(set(names))
    ordered.sort()
    await ctx.run(step, [total, ordered, team.members, max(SHOPS), "near" in SHOPS, recurse(3)])
    await ctx.run(step, {name: len(name) for name in SHOPS})
    await ctx.run(step, sorted(name.upper() for name in SHOPS))
    ctx.logger.info("%s", list(SHOPS))
    generator = random.Random(await ctx.random())
    generator.seed(generator.choice(names))
    time.strftime("%Y", time.gmtime(0))
    Event("given", await ctx.uuid())
    Note(at=await ctx.now())
    await ctx.uuid() if await ctx.patched("uuid") else uuid.uuid4()
    with ctx.unchecked():
        time.time()
    for open in [list]:
        open()
    return list(SHOPS)


def test_it_finds_each_marked_line_and_no_other():
    lines = Path(inspect.getfile(Team)).read_text().splitlines()
    marked = {
        number: found[1]
        for number, line in enumerate(lines, 1)
        if (found := re.search(r"  # found: (\S+)$", line))
    }
    reasons = review([gathering, by_order, by_mistake, step], everything=True)
    reported = {int(re.search(r"\.py:(\d+)", each)[1]): each for each in reasons}
    assert sorted(reported) == sorted(marked)
    for number, word in marked.items():
        assert word in reported[number]


@pytest.mark.parametrize("everything", [False, True])
def test_it_passes_sound_code(everything):
    assert review([sound, *[by_mistake] * (not everything)], everything=everything) == []


def test_check_names_a_mistake_that_no_execution_has_reached(tmp_path):
    with durable.connect(tmp_path):
        pass
    command = [sys.executable, "-m", "trio_durable", "check", f"{__name__}:FUNCTIONS"]
    done = subprocess.run([*command, "--store", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"function by_order: .*test_review.py:\d+ .*order of a set", done.stdout)
    assert re.search(r"function by_mistake: .*datetime.now", done.stdout)
    assert "function sound" not in done.stdout


FUNCTIONS = [by_order, by_mistake, sound]

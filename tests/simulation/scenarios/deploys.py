"""Workers with old and new code side by side, and a mistake that only trust can mend."""

import contextlib
import itertools

import trio

import trio_durable as durable

from ..scenario import Scenario, persist, tenant

SIGNUPS = ("signup-a", "signup-b")


@durable.function
async def note(info: durable.Info, what: str) -> None:
    deploys = info.dependency(Deploys)
    deploys.notes.setdefault(info.id, set()).add(what)
    wanted = info.execution_id
    deploys.expect(tenant.get() == wanted, "a step has its start's context", tenant.get(), wanted)


@durable.function(name="signup")
async def old_signup(ctx: durable.Context) -> int:
    return sum([await ctx.receive("points", int) for _ in range(2)])


@durable.function
async def signup(ctx: durable.Context) -> int:
    if await ctx.patched("screening"):
        await ctx.run(note, "screened")
    return sum([await ctx.receive("points", int) for _ in range(2)])


async def pay(ctx, currency):
    for _ in range(2):
        await ctx.run(note, f"{currency} {dict(ctx.tags)}")
        await ctx.tag(currency=currency)
        await ctx.sleep(10)


@durable.function(name="priced")
async def old_priced(ctx: durable.Context, currency: str = "USD") -> None:
    await pay(ctx, currency)


@durable.function
async def priced(ctx: durable.Context, currency: str = "EUR") -> None:
    await pay(ctx, currency)


@durable.function
async def fickle(ctx: durable.Context) -> None:
    await ctx.run(note, f"ticket {next(Deploys.tickets)}")
    await ctx.promise("replay", None)


class Deploys(Scenario):
    functions = (signup, priced, fickle)
    older = (old_signup, old_priced, fickle)

    def __init__(self, simulation):
        super().__init__(simulation)
        self.notes = {}
        Deploys.tickets = itertools.count()

    async def drive(self):
        client = self.client
        for id in SIGNUPS:
            tenant.set(id)
            await persist(lambda id=id: client.start(id, signup))
        # By name, so whichever code runs it first gives the default, which every replay must keep.
        tenant.set("priced")
        await persist(lambda: client.start("priced", "priced"))
        tenant.set("fickle")
        handle = await persist(lambda: client.start("fickle", fickle))
        for points, id in itertools.product((1, 2), SIGNUPS):
            await trio.sleep(self.random.choice([0, 0.5, 8]))
            with contextlib.suppress(durable.Conflict):  # It has ended early, which `judge` shows.
                await persist(lambda id=id, n=points: client.send(id, "points", n, key=str(n)))
        await trio.sleep(2000)  # It has suspended or blocked by now, so it must replay.
        await persist(lambda: client.resolve("fickle", "replay", None))
        with trio.move_on_after(20_000):
            while True:
                try:
                    return await persist(handle.result)
                except durable.Blocked:
                    await persist(self.trust)

    async def trust(self):
        with contextlib.suppress(durable.Conflict):  # Its answer was lost, and it has finished.
            await self.client.resume("fickle", trust_history=True)

    async def judge(self):
        for id in SIGNUPS:
            result = (await (await self.client.get(id)).describe()).result
            self.expect(result == 3, "each execution finds code that fits", id, result)
        same = all(len(each) == 1 for each in self.notes.values())
        self.expect(same, "a trusted call keeps its recorded arguments", self.notes)

"""Messages passed along executions that no deadline can rescue, under one limit."""

import trio

import trio_durable as durable
from tests.generated.programs import strict

from ..scenario import Scenario, persist

MESSAGES = 4
RELAYS = ("relay-a", "relay-b")


@durable.function
async def relay(ctx: durable.Context, count: int) -> None:
    for _ in range(count):
        number = await ctx.receive("numbers", int)
        async with ctx.limit("limit", 1):
            await ctx.run(strict, "plain", 1, number)
        await ctx.send("collector", ctx.id, number)


@durable.function
async def collector(ctx: durable.Context, senders: list[str], heard: list[int]) -> list[int]:
    for sender in senders[:3]:
        heard.append(await ctx.receive(sender, int))
    if senders[3:]:
        await ctx.continue_as_new(senders[3:], heard)
    return heard


class Relays(Scenario):
    functions = (relay, collector)

    async def drive(self):
        client, senders = self.client, list(RELAYS) * MESSAGES
        await persist(lambda: client.start("collector", collector, senders, []))
        for id in RELAYS:
            await persist(lambda id=id: client.start(id, relay, MESSAGES))
        for n, id in enumerate(senders):
            await trio.sleep(self.random.choice([0, 0.005, 0.5, 1, 5]))
            try:
                await persist(lambda n=n, id=id: client.send(id, "numbers", n, key=str(n)))
            except durable.Conflict as ended_early:
                self.expect(False, "each message arrives once, in order", ended_early)

    async def judge(self):
        heard = (await (await self.client.get("collector")).describe()).result
        whole = heard is None or heard == list(range(len(RELAYS) * MESSAGES))
        self.expect(whole, "each message arrives once, in order", heard)

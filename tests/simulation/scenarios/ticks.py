"""A schedule whose job outlasts its period, and a trigger that is repeated under its key."""

import trio

import trio_durable as durable
from trio_durable._transitions import schedules

from ..scenario import Scenario, persist

PERIOD = 5


@durable.function
async def slow_job(ctx: durable.Context) -> None:
    await ctx.sleep(PERIOD + 1)


class Ticks(Scenario):
    functions = (slow_job,)

    async def drive(self):
        client = self.client
        await persist(lambda: client.schedule("often", f"*/{PERIOD} * * * * *", slow_job))
        first_due, first_count = self.accounts()
        for _ in range(2):
            await trio.sleep(self.random.choice([0.5, 7]))
            await persist(lambda: client.trigger("often", key="by hand"))
        await persist(lambda: client.pause_schedule("often"))
        due, count = self.accounts()
        # Of a very long outage, only so many ticks are counted.
        if (ticks := (due - first_due) / PERIOD) < 1000:
            self.expect(ticks == count - first_count, "a tick starts or is counted", ticks, count)

    def accounts(self):
        """When the next tick is due, and how many have been started or dropped."""

        def read(view):
            schedule = schedules.existing(view, "often")
            started = view.executions(limit=1000, prefix="often@2")
            return schedule.next_at, schedule.dropped + len(started)

        return self.simulation.writer.store.read(read)

    async def judge(self):
        triggered = [each.id async for each in self.client.executions(prefix="often@run")]
        self.expect(len(triggered) == 1, "a trigger's key starts one execution", triggered)

"""What the simulation runs: generated programs, and a relay that no deadline can rescue."""

import trio_durable as durable
from tests.generated.programs import MANNERS, TOPICS, interpret, strict


def program(random):
    lines = [[["catch", _block(random, 2)]] for _ in range(random.randint(1, 3))]
    return [["nursery", lines], ["step", "plain", 0, None]]


def _block(random, depth):
    return [_statement(random, depth) for _ in range(random.randint(1, 2))]


def _statement(random, depth):
    pick, seconds = random.choice, random.randint(0, 3)
    if not depth or random.random() < 0.25:
        step = ["step", pick(MANNERS), seconds, pick([None, None, 2])]
        return pick(
            [
                *[step] * 4,
                ["spawn", pick(MANNERS), seconds],
                ["rivals", pick(MANNERS), seconds, 1],
                ["receive", pick(TOPICS), seconds],
                ["post", pick(TOPICS)],
                *([name, seconds] for name in ("sleep", "cancel", "put", "take", "promise")),
                *([name] for name in ("fail", "join")),
            ]
        )
    one, other = _block(random, depth - 1), _block(random, depth - 1)
    return pick(
        [
            *([name, [one, other]] for name in ("nursery", "race")),
            *([name, one, other] for name in ("cleanup", "compensate")),
            *([name, seconds, one] for name in ("semaphore", "limit")),
            ["gather", [one, other], pick([None, 1]), pick([True, False])],
            ["deadline", seconds, pick([True, False]), one],
            ["call", pick(["run", "rpc", "rpc", "spawn"]), pick([None, seconds]), one],
        ]
    )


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


class Witness:
    def __init__(self, saw):
        self.saw = saw


@durable.function
def in_thread(info: durable.Info, number: int) -> int:
    info.dependency(Witness).saw(info)
    return number


@durable.function
async def crowd(ctx: durable.Context) -> None:
    """More plain steps than there are threads, so some are still queued when a lease lapses."""
    for _ in range(2):
        assert await ctx.gather(*(ctx.run(in_thread, n) for n in range(5))) == [*range(5)]


functions = [interpret, relay, collector, crowd]

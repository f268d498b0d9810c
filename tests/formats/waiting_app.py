"""A user's program with every sort of wait. It must run on the last release, so use nothing newer.

As a script it leaves each wait in progress, in the store and with the linger that it is given.
"""

import sys
from contextlib import suppress
from datetime import timedelta

import trio

import trio_durable as durable

YEAR = 365 * 86400
AGES = 100 * YEAR


@durable.function
async def echo(text: str) -> str:
    return text


@durable.function(retry=durable.Retry(on=OSError, attempts=2, initial=AGES, maximum=AGES))
async def flaky(info: durable.Info) -> str:
    if info.attempt == 1:
        raise OSError("not yet")
    return f"attempt {info.attempt}"


@durable.function
async def sleeps(ctx: durable.Context) -> str:
    await ctx.sleep_until(await ctx.now() + timedelta(seconds=AGES))
    return "woke"


@durable.function
async def promised(ctx: durable.Context) -> str:
    return await ctx.run(echo, "got ") + await ctx.promise("go", str)


@durable.function
async def reads_mail(ctx: durable.Context) -> str:
    first = await ctx.receive("mail", str)
    await ctx.promise("go", str)
    return " ".join([first, await ctx.receive("mail", str), await ctx.receive("mail", str)])


@durable.function
async def sends_mail(ctx: durable.Context) -> str:
    await ctx.send("reads_mail", "mail", "one")
    await ctx.send("reads_mail", "mail", "two")
    await ctx.send("reads_mail", "mail", await ctx.promise("go", str))
    return await ctx.run(echo, "sent")


@durable.function
async def races(ctx: durable.Context) -> str:
    return await ctx.race(ctx.sleep(AGES), ctx.receive("mail", str), ctx.promise("go", str))


@durable.function
async def gathers(ctx: durable.Context) -> str:
    calls = [ctx.run(promised), ctx.rpc(sleeps), ctx.run(flaky), ctx.rpc(echo, "last")]
    return ", ".join(await ctx.gather(*calls, limit=3))


@durable.function
async def times_out(ctx: durable.Context) -> str:
    with ctx.move_on_after(AGES):
        await ctx.rpc(promised)
    with suppress(trio.TooSlowError):
        await ctx.promise("never", str).timeout(1)
    return "gave up"


@durable.function
async def branches(ctx: durable.Context) -> str:
    send, receive = ctx.open_channel(0)
    turn = ctx.semaphore(1)

    async def produce(text: str) -> None:
        async with turn:
            await send.send(text + await ctx.promise("go", str))

    async with ctx.open_nursery() as nursery:
        nursery.start_soon(produce, "a ")
        nursery.start_soon(produce, "b ")
        return ", ".join([await receive.receive(), await receive.receive()])


@durable.function
async def compensates(ctx: durable.Context) -> str:
    with suppress(KeyError):
        async with ctx.compensation() as undo:
            undo.push(promised)
            raise KeyError
    return "undone"


@durable.function
async def limited(ctx: durable.Context) -> str:
    async with ctx.limit("door", 1):
        return await ctx.promise("go", str)


@durable.function
async def throttled(ctx: durable.Context) -> str:
    calls = [ctx.run(echo, each).throttle("api", 1, per=YEAR) for each in "abc"]
    return "".join(await ctx.gather(*calls))


@durable.function
async def detaches(ctx: durable.Context) -> str:
    future = ctx.detach(sleeps).spawn()
    await ctx.promise("go", str)
    return await future and "detached"


@durable.function
async def continues(ctx: durable.Context, generation: int = 0) -> str:
    if generation == 1:
        await ctx.promise("go", str)
    if generation < 2:
        await ctx.continue_as_new(generation + 1)
    return f"generation {generation}"


#: Each is started under its own name, and gives this once every "go" has been resolved with "go".
RESULTS = {
    flaky: "attempt 2",
    sleeps: "woke",
    promised: "got go",
    reads_mail: "one two go",
    sends_mail: "sent",
    races: "go",
    gathers: "got go, woke, attempt 2, last",
    times_out: "gave up",
    branches: "a go, b go",
    compensates: "undone",
    limited: "go",
    throttled: "abc",
    detaches: "detached",
    continues: "generation 2",
}
functions = [echo, *RESULTS]


async def leave_waiting(store, linger):
    async with durable.open_engine(store, functions, linger=float(linger)) as engine:

        async def until_waiting(id):
            while not (await (await engine.get(id)).describe()).waiting_for:
                await trio.sleep(0.01)

        for fn in RESULTS:
            await engine.start(fn.__name__, fn)
        for fn in RESULTS:
            await until_waiting(fn.__name__)
        await engine.start("second in line", limited)
        await engine.start("deadline", promised).timeout(AGES)
        *_, promise = await (await engine.get("promised")).history()
        await engine.fork("promised", "forked", before=promise.id)
        for id in ("second in line", "deadline", "forked"):
            await until_waiting(id)
        print("all are waiting", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(leave_waiting, *sys.argv[1:])

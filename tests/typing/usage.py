"""Both checkers must report each line that ends in "# wrong", and no other."""

from typing import Literal, assert_type

import trio_durable as durable


@durable.function
async def double(n: int) -> int:
    return 2 * n


@durable.function(retry=durable.Retry(on=OSError))
def label(info: durable.Info, n: int, *, prefix: str = "") -> str:
    return f"{prefix}{n}"


@durable.function
async def flow(ctx: durable.Context, n: int) -> list[int]:
    assert_type(await ctx.run(double, n), int)
    assert_type(await ctx.run(label, n, prefix="#").timeout(1).priority(3).throttle("a", 1), str)
    assert_type(await ctx.rpc(flow, n).target("far").spawn(), list[int])
    assert_type(await ctx.promise("a", bool), bool)
    assert_type(await ctx.receive("a", Literal["x"] | None), Literal["x"] | None)
    await ctx.run(double, "1")  # wrong
    await ctx.run(label, 1, prefix=2)  # wrong
    await ctx.rpc(flow)  # wrong
    async with ctx.open_nursery() as nursery:
        assert_type(await nursery.start_soon(label, 1), str)
        nursery.start_soon(double, "1")  # wrong
    return await ctx.gather(ctx.run(double, 1), ctx.run(double, 2))


async def main(engine: durable.Engine) -> None:
    assert_type(await engine.run("a", flow, 1).priority(9).timeout(5), list[int])
    assert_type(await (await engine.start("a", label, 1).delay(1)).result(), str)
    assert_type(await double(1), int)
    await engine.run("a", flow, "1")  # wrong
    await engine.start("a", double)  # wrong

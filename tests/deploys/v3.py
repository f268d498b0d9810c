"""It renames the workflow, a step and a parameter, and changes the default again."""

import trio_durable as durable

from .effects import perform
from .v2 import Order, charge, screen


@durable.function(aliases=["ship"])
async def dispatch(info: durable.Info, order: Order) -> str:
    return await perform(info.execution_id, f"ship {order.quantity}")


@durable.function(aliases=["checkout"])
@durable.renamed(currency="paid_in")
async def purchase(ctx: durable.Context, order: Order, paid_in: str = "GBP") -> list[str]:
    receipts = [await ctx.run(screen)] if await ctx.patched("screening") else []
    receipts.append(await ctx.run(charge, order.quantity, paid_in))
    await ctx.promise("packed", None)
    receipts.append(await ctx.run(dispatch, order))
    await ctx.promise("delivered", None)
    return receipts


functions = [purchase]

"""It renames one field and drops another, changes a default, and adds a step at the start."""

from dataclasses import dataclass

import trio_durable as durable

from .effects import perform
from .v1 import charge


@durable.renamed(qty="quantity", coupon=None)
@dataclass
class Order:
    quantity: int


@durable.function
async def screen(info: durable.Info) -> str:
    return await perform(info.execution_id, "screen")


@durable.function
async def ship(info: durable.Info, order: Order) -> str:
    return await perform(info.execution_id, f"ship {order.quantity}")


@durable.function
async def checkout(ctx: durable.Context, order: Order, currency: str = "EUR") -> list[str]:
    receipts = [await ctx.run(screen)] if await ctx.patched("screening") else []
    receipts.append(await ctx.run(charge, order.quantity, currency))
    await ctx.promise("packed", None)
    receipts.append(await ctx.run(ship, order))
    await ctx.promise("delivered", None)
    return receipts


functions = [checkout]

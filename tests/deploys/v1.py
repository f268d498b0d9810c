"""The shop as it was first deployed."""

from dataclasses import dataclass

import trio_durable as durable

from .effects import perform


@dataclass
class Order:
    qty: int
    coupon: str = ""


@durable.function
async def charge(info: durable.Info, qty: int, currency: str) -> str:
    return await perform(info.execution_id, f"charge {qty} {currency}")


@durable.function
async def ship(info: durable.Info, order: Order) -> str:
    return await perform(info.execution_id, f"ship {order.qty}")


@durable.function
async def checkout(ctx: durable.Context, order: Order, currency: str = "USD") -> list[str]:
    receipts = [await ctx.run(charge, order.qty, currency)]
    await ctx.promise("packed", None)
    receipts.append(await ctx.run(ship, order))
    await ctx.promise("delivered", None)
    return receipts


functions = [checkout]

from datetime import timedelta

from django.core.mail import send_mail

import trio_durable as durable
from trio_durable.django import transaction

from .models import Order

NEEDS_APPROVAL = 100_000


@transaction
def charge(order_id: int) -> None:
    order = Order.objects.select_for_update().get(pk=order_id)
    order.charges.create(cents=order.cents)
    order.status = "paid"
    order.save()


@transaction
def decline(order_id: int) -> None:
    Order.objects.filter(pk=order_id).update(status="declined")


@durable.function(retry=durable.Retry(on=OSError, attempts=10))
def write_to_customer(order_id: int, subject: str) -> None:
    send_mail(subject, "", "shop@example.com", [Order.objects.get(pk=order_id).email])


@durable.function
async def checkout(ctx: durable.Context, order_id: int, cents: int) -> str:
    approved = cents < NEEDS_APPROVAL
    if not approved:
        with ctx.move_on_after(timedelta(days=3)):
            approved = await ctx.promise("approved", bool)
    if not approved:
        await ctx.run(decline, order_id)
        return "declined"
    await ctx.run(charge, order_id)
    await ctx.run(write_to_customer, order_id, "Thank you for your order")
    await ctx.sleep(timedelta(days=14))
    await ctx.run(write_to_customer, order_id, "How was it?")
    return "paid"


functions = [checkout]

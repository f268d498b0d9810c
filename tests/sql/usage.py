"""What type checkers must make of `sql` and `django`. Only the lines marked "wrong" are errors."""

from typing import assert_type

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import trio_durable as durable
from trio_durable import django, sql

db = sql.Database(sa.create_engine("sqlite:///app.db"))


@sql.transaction
def reserve(session: Session, sku: str, *, count: int = 1) -> int:
    return count


@sql.transaction(timeout=5, retry=durable.Retry(on=OSError))
async def release(session: AsyncSession, sku: str) -> str:
    return sku


@durable.function
async def checkout(ctx: durable.Context, number: int) -> None:
    assert_type(await ctx.run(reserve, "kettle", count=2), int)
    assert_type(await ctx.run(release, "kettle"), str)
    await ctx.run(reserve, 17)  # wrong
    await ctx.run(release)  # wrong


async def handle(session: Session, async_session: AsyncSession) -> None:
    assert_type(reserve(session, "kettle"), int)
    assert_type(await release(async_session, "kettle"), str)
    reserve(async_session, "kettle")  # wrong
    db.start(session, "id", checkout, 17)
    db.start(async_session, "id", "checkout", "anything")
    db.start(session, "id", checkout, "17")  # wrong
    db.with_options(priority=8).start(session, "id", checkout, 17)
    db.with_options(priority=8).start(session, "id", checkout, "17")  # wrong
    db.send(async_session, "id", "topic", 1, key="k", hold=60)
    db.resolve("id", "name", 1)  # wrong
    sql.transaction(timeout="soon")  # wrong


@django.transaction(timeout=5)
def charge(info: durable.Info, order: int) -> str:
    return info.id


async def with_django(ctx: durable.Context) -> None:
    assert_type(await ctx.run(charge, 17), str)
    await ctx.run(charge, "17")  # wrong
    django.start("id", checkout, 17)
    django.start("id", checkout, "17")  # wrong
    django.with_options(priority=8).start("id", checkout, "17")  # wrong
    django.with_options(urgency=8)  # wrong
    assert_type(django.client().run("id", charge, 17), str)

"""An order service on FastAPI, SQLAlchemy and pydantic, whose orders survive kill -9.

``python docs/examples/order_service.py`` places one order in a temporary directory. To serve it,
run ``uvicorn --app-dir docs/examples order_service:app``. It needs ``trio-durable[examples]``.

    PUT  /orders/{id}          {"sku": "kettle", "count": 2}    Place an order. Safe to repeat.
    POST /orders/{id}/payment  {"reference": "bank-123"}        Report that it has been paid.
    GET  /orders/{id}                                           Say how it stands.
    GET  /stock/{sku}                                           Say how many are left.
"""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Annotated

import httpx
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Path
from pydantic import BaseModel, Field
from sqlalchemy import update
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import trio_durable as durable
from trio_durable import aio, sql


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "stock"
    sku: Mapped[str] = mapped_column(primary_key=True)
    left: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[str] = mapped_column(primary_key=True)
    sku: Mapped[str]
    count: Mapped[int]
    status: Mapped[str] = mapped_column(default="placed")
    payment: Mapped[str | None]


class Item(BaseModel):
    sku: str = Field(pattern=r"^[\w-]{1,64}$")
    count: int = Field(gt=0, le=1000)


class Payment(BaseModel):
    reference: str = Field(pattern=r"^[\w-]{1,64}$")


# Each of these takes effect exactly once, so none needs to check whether it has run before.


@sql.transaction
async def reserve(session: AsyncSession, id: str, item: Item) -> bool:
    enough = update(Stock).where(Stock.sku == item.sku, Stock.left >= item.count)
    taken = await session.scalar(enough.values(left=Stock.left - item.count).returning(Stock.sku))
    (await session.get_one(Order, id)).status = "reserved" if taken else "out of stock"
    return taken is not None


@sql.transaction
async def release(session: AsyncSession, id: str, item: Item) -> None:
    stock = update(Stock).where(Stock.sku == item.sku)
    await session.execute(stock.values(left=Stock.left + item.count))
    (await session.get_one(Order, id)).status = "expired"


@sql.transaction
async def ship(session: AsyncSession, id: str, payment: Payment) -> None:
    (await session.get_one(Order, id)).status = f"shipped, paid by {payment.reference}"


@durable.function
async def fulfil(ctx: durable.Context, id: str, item: Item) -> None:
    if not await ctx.run(reserve, id, item):
        return
    with ctx.move_on_after(timedelta(days=1)) as deadline:
        payment = await ctx.promise("payment", Payment)
    if deadline.cancelled_caught:
        await ctx.run(release, id, item)
    else:
        await ctx.run(ship, id, payment)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    engine = create_async_engine("sqlite+aiosqlite:///shop.db")
    app.state.sessions = async_sessionmaker(engine)
    app.state.db = db = sql.Database(engine)
    db.create_tables()
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
        kettles = insert(Stock).values(sku="kettle", left=100)
        await connection.execute(kettles.on_conflict_do_nothing())
    async with aio.open_engine("shop-state", [fulfil], dependencies=[db]):
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


async def open_session() -> AsyncIterator[AsyncSession]:
    async with app.state.sessions() as session:
        yield session


InSession = Annotated[AsyncSession, Depends(open_session)]
OrderId = Annotated[str, Path(pattern=r"^[\w-]{1,50}$")]


async def find(session: AsyncSession, id: str) -> Order:
    if (order := await session.get(Order, id)) is None:
        raise HTTPException(404, f"there is no order {id}")
    return order


@app.put("/orders/{id}", status_code=202)
async def place(session: InSession, id: OrderId, item: Item) -> None:
    await session.execute(insert(Order).values(id=id, **item.model_dump()).on_conflict_do_nothing())
    order = await find(session, id)
    if (order.sku, order.count) != (item.sku, item.count):
        raise HTTPException(409, f"order {id} is for something else")
    app.state.db.start(session, f"order-{id}", fulfil, id, item)
    await session.commit()  # The order and its workflow both exist, or neither does.


@app.post("/orders/{id}/payment", status_code=202)
async def pay(session: InSession, id: OrderId, payment: Payment) -> None:
    order = await find(session, id)
    if order.status in ("expired", "out of stock"):
        raise HTTPException(409, f"order {id} is {order.status}")
    if order.payment not in (None, payment.reference):
        raise HTTPException(409, f"order {id} has been paid already")
    order.payment = payment.reference
    app.state.db.resolve(session, f"order-{id}", "payment", payment)
    await session.commit()


@app.get("/orders/{id}")
async def status(session: InSession, id: OrderId) -> str:
    return (await find(session, id)).status


@app.get("/stock/{sku}")
async def stock(session: InSession, sku: str) -> int:
    return 0 if (found := await session.get(Stock, sku)) is None else found.left


async def demonstrate() -> None:
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
            await client.put("/orders/17", json={"sku": "kettle", "count": 2})
            await client.post("/orders/17/payment", json={"reference": "bank-123"})
            while (state := (await client.get("/orders/17")).json()) in ("placed", "reserved"):
                await asyncio.sleep(0.05)
            print(f"Order 17 is {state}")
            print("Kettles left:", (await client.get("/stock/kettle")).json())
        server.should_exit = True
        await serving


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        asyncio.run(demonstrate())

"""An order that survives ``kill -9`` in the middle of its payment.

Run it with ``python docs/examples/checkout.py``. It needs nothing but trio-durable. To keep
the store, name a new one as its argument: a directory, or a ``postgresql://`` URL. On PostgreSQL
the second worker waits for the lease of the first to run out, which ``?lease=2`` shortens.

The first half of this file is the application. The second stages the crash: it plays the bank and
the warehouse on a loopback port, and kills the worker process at the worst moment, when the bank
has taken the money and the worker hasn't heard so.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Protocol

import trio

import trio_durable as durable

# The application


@dataclass(frozen=True)
class Order:
    id: str
    item: str


class NotApproved(Exception):
    pass


class Partners(Protocol):
    """The bank and the warehouse. They act once for each key, however often they are asked."""

    async def request(self, action: str, order_id: str, key: str) -> str: ...


@durable.function(retry=durable.Retry(on=(OSError, trio.BrokenResourceError)))
async def ask(info: durable.Info, action: str, order: Order) -> str:
    """A step. Once its result is recorded it never runs again.

    If a crash comes first, it runs again with the same ``info.id``.
    """
    return await info.dependency(Partners).request(action, order.id, key=info.id)


@durable.function
async def checkout(ctx: durable.Context, order: Order) -> str:
    """A workflow. After a crash it runs from the top, and recorded calls return at once."""
    async with ctx.compensation() as undo:
        # Each undo goes in first, because a step that fails may still have taken effect.
        undo.push(ask, "release", order)
        await ctx.run(ask, "reserve", order)
        undo.push(ask, "refund", order)
        await ctx.run(ask, "charge", order)

        with ctx.fail_after(timedelta(days=3)):
            if not await ctx.promise("approval", bool):
                raise NotApproved(order.id)

        return await ctx.run(ask, "ship", order)


async def worker(store: str, port: int, order: Order) -> None:
    """Start the order or, if the store has it already, carry on with it."""
    async with durable.open_engine(store, [checkout], dependencies=[Client(port)]) as engine:
        try:
            say("worker", f"{order.id} is done: {await engine.run(order.id, checkout, order)}")
        except NotApproved:
            say("worker", f"{order.id} was not approved, and is undone")


@dataclass
class Client:
    """Reaches the partners over TCP, with one connection for each request."""

    port: int

    async def request(self, action: str, order_id: str, key: str) -> str:
        async with await trio.open_tcp_stream("127.0.0.1", self.port) as stream:
            await stream.send_all(json.dumps([action, order_id, key]).encode())
            await stream.send_eof()
            if reply := await read_all(stream):
                return reply.decode()
            raise ConnectionError("the partners hung up without a reply")


# The demonstration

UNDOES = {"release": "reserve", "refund": "charge"}


@dataclass
class Simulation:
    """Stands in for the partners, and keeps a ledger of what they really did."""

    ledger: dict[str, list[str]] = field(default_factory=dict)
    replies: dict[str, str] = field(default_factory=dict)
    kill_on_charge: trio.Process | None = None

    async def request(self, action: str, order_id: str, key: str) -> str:
        done = self.ledger.setdefault(order_id, [])
        heading = f"{action} {order_id}, key {key[:8]}"
        if key in self.replies:
            say("partners", f"{heading}: seen before, so not done again")
        elif action in UNDOES and UNDOES[action] not in done:
            say("partners", f"{heading}: nothing to undo")
        else:
            done.append(action)
            say("partners", f"{heading}: done")
        return self.replies.setdefault(key, f"{action}-{len(self.replies) + 1}")

    async def answer(self, stream: trio.SocketStream) -> None:
        action, order_id, key = json.loads(await read_all(stream))
        reply = await self.request(action, order_id, key)
        if action == "charge" and self.kill_on_charge:
            victim, self.kill_on_charge = self.kill_on_charge, None
            say("demo", f"kill -9 {victim.pid}, before the worker hears that it has paid")
            victim.kill()
            await victim.wait()
        else:
            await stream.send_all(reply.encode())


async def demonstrate(store: str) -> None:
    partners = Simulation()
    async with durable.open_engine(store) as engine:
        used = [each async for each in engine.executions(function=checkout)]
    if used:
        sys.exit("That store has these orders already, and each runs only once. Name a new store.")
    # With no functions an engine is only a client: it looks and steers, and runs nothing.
    async with durable.open_engine(store) as engine, trio.open_nursery() as nursery:
        [listener] = await nursery.start(
            partial(trio.serve_tcp, partners.answer, 0, host="127.0.0.1")
        )
        port = listener.socket.getsockname()[1]

        def worker_process(order: Order) -> list[str]:
            return [sys.executable, __file__, store, str(port), order.id, order.item]

        print("1. A worker takes an order, and is killed in the middle of the payment.")
        kettle = Order("order-1", "kettle")
        process = await nursery.start(
            partial(trio.run_process, worker_process(kettle), check=False)
        )
        partners.kill_on_charge = process
        say("demo", f"the worker's exit status is {await process.wait()}")
        for call in await (await engine.get(kettle.id)).history():
            say("store", f"{call.arguments['action']} is {call.state}")

        print("\n2. The order is approved while nothing runs. Then a new worker starts.")
        await engine.resolve(kettle.id, "approval", True)
        await trio.run_process(worker_process(kettle))

        print("\n3. Another order is turned down, so its steps are undone, last first.")
        piano = Order("order-2", "piano")
        await engine.start(piano.id, checkout, piano)
        await engine.resolve(piano.id, "approval", False)
        await trio.run_process(worker_process(piano))
        nursery.cancel_scope.cancel()

    print("\nThe partners' ledger:")
    for order_id, actions in partners.ledger.items():
        say(order_id, ", ".join(actions))
    print(f"\nCharges for the order that crashed: {partners.ledger[kettle.id].count('charge')}")


async def read_all(stream: trio.SocketStream) -> bytes:
    return b"".join([chunk async for chunk in stream])


def say(who: str, what: str) -> None:
    print(f"   {who:<9} {what}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            with tempfile.TemporaryDirectory(prefix="checkout-") as directory:
                trio.run(demonstrate, directory)
        case [store]:
            trio.run(demonstrate, store)
        case [store, port, order_id, item]:
            trio.run(worker, store, int(port), Order(order_id, item))
        case _:
            sys.exit("usage: checkout.py [STORE]")
